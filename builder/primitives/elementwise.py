"""Elementwise primitives. They broadcast, and each has the name of its ONNX operator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dtypes import BOOL, INT32, INT64, Array, DType
from ..ir import sizes
from ..ir.node import Node, Primitive, Signature, Tensors
from ..ir.sizes import Dim
from ..ir.tensor import Tensor

_NOTHING = slice(0)


def _broadcast_dims(operands: Tensors) -> Any:
    dims = operands[0].dims
    for operand in operands:
        other = operand.dims
        if other is dims or other == ():
            continue
        if dims == ():
            dims = other
        elif type(dims) is type(other) is tuple and dims[len(dims) - len(other) :] == other:
            continue
        elif other != dims:
            return sizes.broadcast_shapes(*(each.shape for each in operands))
    return dims


def _like_last(*operands: Tensor, **attrs: Any) -> Signature:
    return operands[-1].dtype, _broadcast_dims(operands)


def _same(x: Tensor, **attrs: Any) -> Signature:
    return x.dtype, x.dims


def _boolean(*operands: Tensor) -> Signature:
    return BOOL, _broadcast_dims(operands)


def _on_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a function of sizes, which returns None where it cannot tell, to arrays."""

    def fold(*arrays: Array, **attrs: Any) -> Any:
        operands = np.broadcast_arrays(*(array.astype(object) for array in arrays))
        items = [function(*row) for row in zip(*(each.flat for each in operands), strict=True)]
        if any(item is None for item in items):
            return None
        return np.array(items, dtype=object).reshape(operands[0].shape)

    return fold


def _unary(name: str, fold: Any = None, **options: Any) -> Primitive:
    return Primitive(name, _same, fold=fold, elementwise=True, **options)


def _nary(name: str, fold: Any, on_sizes: Any = None, **traits: Any) -> Primitive:
    lifted = _on_sizes(on_sizes) if on_sizes else None
    return Primitive(name, _like_last, fold=fold, fold_sizes=lifted, elementwise=True, **traits)


def _predicate(name: str, fold: Any, on_sizes: Any = None, **traits: Any) -> Primitive:
    traits |= {"fold_sizes": on_sizes and _on_sizes(on_sizes), "differentiable": _NOTHING}
    return Primitive(name, _boolean, fold=fold, elementwise=True, piecewise=True, **traits)


def _unchanged(x: Array, *others: Array, **attrs: Any) -> Array:
    return x


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    # ONNX rounds an integer quotient towards zero.
    return (a - np.fmod(a, b)) // b if b.all() else None


def _natural(a: Dim, b: Dim) -> bool:
    return sizes.at_least(a, 0) and sizes.at_least(b, 0) and b != 0


def _divide_sizes(a: Dim, b: Dim) -> Dim | None:
    return a // b if _natural(a, b) or (b != 0 and a % b == 0) else None


def _decide(holds: bool, fails: bool) -> bool | None:
    return holds if holds or fails else None


def _reducing(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _alias(name: str, **options: Any) -> Primitive:
    return _unary(name, _unchanged, kind="alias", **options)


def _step(name: str, fold: Any) -> Primitive:
    return _unary(name, fold, kind="step", differentiable=_NOTHING, piecewise=True)


Identity = _alias("Identity", fold_sizes=_unchanged, linear=True)
# A file keeps it as a mark, unless it has the attribute `is_passing`.
StopGradient = _alias("StopGradient", fold_sizes=_unchanged, differentiable=_NOTHING)
# The identity, and a promise that the operand is finite where its inputs are meaningful.
Finite = _alias("Finite", linear=True)
# The identity on a condition that chooses between the pieces of one function, as Relu's does. Such
# a function passes a NaN on, so a Where on this condition need not keep one out.
Kink = _alias("Kink", differentiable=_NOTHING)
# The value of the first operand with the derivative of the second.
Surrogate = Primitive(
    "Surrogate", lambda value, smooth: _same(value), kind="alias", differentiable=slice(1, 2)
)

# A node's result as the node's own derivative uses it. A derivative with respect to that result,
# or a substitution for it, changes what later nodes see, and passes this one by.
Residual = _alias("Residual", linear=True)


def residual(y: Tensor) -> Tensor:
    # Numbered right after y, so that it belongs to the same body as y wherever it is asked for.
    node = Node(Residual, (y,), {}, y.node.serial + 1)
    node.outputs = (Tensor(node, y.graph, y.dtype, y.dims, y.is_fed),)
    return node.outputs[0]


Neg = _unary("Neg", np.negative, fold_sizes=np.negative, kind="scaling", linear=True)
Abs = _unary("Abs", np.abs, piecewise=True)
Exp = _unary("Exp", np.exp)
Log = _unary("Log", np.log)
Sqrt = _unary("Sqrt", np.sqrt)
Sin = _unary("Sin", np.sin)
Cos = _unary("Cos", np.cos)
Tan = _unary("Tan", np.tan)
Asin = _unary("Asin", np.arcsin)
Acos = _unary("Acos", np.arccos)
Atan = _unary("Atan", np.arctan)
Sinh = _unary("Sinh", np.sinh)
Cosh = _unary("Cosh", np.cosh)
Tanh = _unary("Tanh", np.tanh)
Asinh = _unary("Asinh", np.arcsinh)
Acosh = _unary("Acosh", np.arccosh)
Atanh = _unary("Atanh", np.arctanh)
Erf = _unary("Erf")
Sigmoid = _unary("Sigmoid")
Softplus = _unary("Softplus")
Relu = _unary("Relu", lambda x: np.maximum(x, 0), piecewise=True)
Sign = _step("Sign", np.sign)
Floor = _step("Floor", np.floor)
Ceil = _step("Ceil", np.ceil)
Round = _step("Round", np.rint)

Add = _nary("Add", np.add, lambda a, b: a + b, kind="sum", linear=True, commutative=True)
Sub = _nary("Sub", np.subtract, lambda a, b: a - b, kind="sum", linear=True)
Mul = _nary("Mul", np.multiply, lambda a, b: a * b, kind="product", linear=True, commutative=True)
Div = _nary("Div", _divide, _divide_sizes, kind="scaling", linear=True)
Pow = _nary("Pow", lambda a, b: None if b.dtype.kind == "i" and (b < 0).any() else a**b)
# `fmod` as in ONNX: the result has the sign of the dividend if 1, of the divisor if 0.
Mod = _nary(
    "Mod",
    lambda a, b, fmod: np.fmod(a, b) if fmod else np.mod(a, b),
    lambda a, b: a % b if _natural(a, b) else None,
    piecewise=True,
)
# Max and Min take any number of operands, so that a tie splits evenly among all of them.
Max = _nary("Max", _reducing(np.maximum), _reducing(sizes.maximum), piecewise=True)
Min = _nary("Min", _reducing(np.minimum), _reducing(sizes.minimum), piecewise=True)
# Clip(x, low, high), with scalar bounds.
Clip = _nary("Clip", lambda x, low, high: np.minimum(np.maximum(x, low), high), piecewise=True)
Where = _nary(
    "Where",
    np.where,
    lambda pick, a, b: a if pick else b,
    kind="sum",
    differentiable=slice(1, None),
    linear=True,
)

Equal = _predicate(
    "Equal", np.equal, lambda a, b: _decide(a == b, sizes.differ(a, b)), commutative=True
)
Less = _predicate(
    "Less", np.less, lambda a, b: _decide(sizes.at_least(b, a + 1), sizes.at_least(a, b))
)
LessOrEqual = _predicate(
    "LessOrEqual",
    np.less_equal,
    lambda a, b: _decide(sizes.at_least(b, a), sizes.at_least(a, b + 1)),
)
And = _predicate("And", np.logical_and, commutative=True)
Or = _predicate("Or", np.logical_or, commutative=True)
Xor = _predicate("Xor", np.logical_xor)
Not = _predicate("Not", np.logical_not)
IsNaN = _predicate("IsNaN", np.isnan)


def _cast_signature(x: Tensor, dtype: DType) -> Signature:
    return dtype, x.dims


Cast = Primitive(
    "Cast",
    _cast_signature,
    kind="scaling",
    fold=lambda x, dtype: x.astype(dtype),
    fold_sizes=lambda x, dtype: x if dtype in (INT32, INT64) else None,
    # Truncating to an integer is piecewise constant. Between integer types a derivative passes,
    # since the integers may be quantised activations.
    differentiable=lambda node: (
        ()
        if node.attrs["dtype"] == BOOL
        or (node.attrs["dtype"].kind in "iu" and node.inputs[0].dtype.kind not in "iu")
        else node.inputs
    ),
    elementwise=True,
    linear=True,
)
