"""Rules of elementwise primitives. x goes in, y comes out, dx is a tangent and ct a cotangent."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import DType, tangent_dtype
from ...builder.ir.node import Node, Tensors
from ...builder.ir.tensor import Tensor
from ...builder.ops import cos, exp, sin, sqrt, sum_to, where
from ..registry import (
    Tangent,
    Tangents,
    add_tangents,
    linear_rule,
    node_jvp,
    primitive_jvp,
    slope_rule,
    transpose_rule,
)

slope_rule(P.Exp, lambda y, x: y)
slope_rule(P.Sin, lambda y, x: cos(x))
slope_rule(P.Cos, lambda y, x: -sin(x))
slope_rule(P.Tan, lambda y, x: 1 + y * y)
slope_rule(P.Asin, lambda y, x: 1 / sqrt((1 - x) * (1 + x)))
slope_rule(P.Acos, lambda y, x: -1 / sqrt((1 - x) * (1 + x)))
slope_rule(P.Sinh, lambda y, x: ops.cosh(x))
slope_rule(P.Cosh, lambda y, x: ops.sinh(x))
slope_rule(P.Tanh, lambda y, x: 1 - y * y)
slope_rule(P.Asinh, lambda y, x: 1 / ops.cosh(y))
slope_rule(P.Acosh, lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)))
slope_rule(P.Atanh, lambda y, x: 1 / ((1 - x) * (1 + x)))
slope_rule(P.Erf, lambda y, x: exp(-(x * x)) * (2 / math.sqrt(math.pi)))
# Not from y: 1 - y cancels in one tail, and the kernel's y has no correct digit in the other.
slope_rule(P.Sigmoid, lambda y, x: P.Logistic(x) * P.Logistic(-x))
slope_rule(P.Logistic, lambda y, x: y * P.Logistic(-x))
slope_rule(P.Softplus, lambda y, x: P.Logistic(x))
slope_rule(P.Sqrt, lambda y, x: 0.5 / y)
slope_rule(P.Log, lambda y, x: 1 / x)


@primitive_jvp(P.Atan)
def _atan(y: Tensor, tangents: Any, x: Tensor) -> Tensor:
    # x * x overflows long before dx / (x * x) underflows, so x is first scaled by its inverse.
    is_far = P.Kink(ops.abs(x) > 1)
    inverse = P.Finite(1 / where(is_far, x, 1))
    near = where(is_far, inverse, x)
    return P.Mul(tangents[0] * inverse, inverse / (1 + near * near))


@primitive_jvp(P.Relu)
def _relu(y: Tensor, tangents: Any, x: Tensor) -> Tensor:
    # The slope at 0 is 0. Selecting keeps an infinite dx from becoming 0 * inf. Asking y, which
    # the next layer needs anyway, lets the runtime fuse Relu into the operator before it.
    return where(P.Kink(y > 0), tangents[0], 0)


@primitive_jvp(P.Abs)
def _abs(y: Tensor, tangents: Any, x: Tensor) -> Tensor:
    return where(P.Kink(x == 0), 0, tangents[0] * ops.sign(x))


@linear_rule(P.Identity, P.Finite, P.Residual)
def _identity(ct: Tensor, x: Tensor) -> Tensor:
    return ct


@node_jvp(P.Identity)
def _pass_on(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return tangents[-1:]


node_jvp(P.Finite)(_pass_on)
node_jvp(P.Residual)(_pass_on)
node_jvp(P.Surrogate)(_pass_on)


@node_jvp(P.Refined)
def _refined(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return tangents[:1]


@linear_rule(P.Neg)
def _neg(ct: Tensor, x: Tensor) -> Tensor:
    return -ct


@linear_rule(P.Cast)
def _cast_transpose(ct: Tensor, x: Tensor, dtype: DType) -> Tensor:
    return ops.astype(ct, x.dtype)


@node_jvp(P.Cast)
def _cast(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    return [ops.astype(tangents[0], tangent_dtype(outputs[0].dtype))]


@node_jvp(P.Add)
def _add(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return [add_tangents(*tangents)]


def _difference(a: Tangent, b: Tangent) -> Tangent:
    return a if b is None else -b if a is None else a - b


@node_jvp(P.Sub)
def _sub(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return [_difference(*tangents)]


@transpose_rule(P.Add)
def _add_transpose(ct: Tensor, linear: Sequence[bool], a: Tensor, b: Tensor) -> Tangents:
    return [sum_to(ct, a.dims) if linear[0] else None, sum_to(ct, b.dims) if linear[1] else None]


@transpose_rule(P.Sub)
def _sub_transpose(ct: Tensor, linear: Sequence[bool], a: Tensor, b: Tensor) -> Tangents:
    return [sum_to(ct, a.dims) if linear[0] else None, -sum_to(ct, b.dims) if linear[1] else None]


def _scaled(tangent: Tangent, factor: Tensor) -> Tangent:
    return None if tangent is None else P.Mul(tangent, factor)


@primitive_jvp(P.Mul)
def _mul(y: Tensor, tangents: Tangents, a: Tensor, b: Tensor) -> Tangent:
    if a is b:
        return _scaled(tangents[0], a * 2)
    return add_tangents(_scaled(tangents[0], b), _scaled(tangents[1], a))


@transpose_rule(P.Mul)
def _mul_transpose(ct: Tensor, linear: Sequence[bool], a: Tensor, b: Tensor) -> Tangents:
    if linear[0]:
        return [sum_to(P.Mul(ct, b), a.dims)]
    return [None, sum_to(P.Mul(ct, a), b.dims)]


@primitive_jvp(P.Div)
def _div(y: Tensor, tangents: Any, a: Tensor, b: Tensor) -> Tensor:
    numerator: Any = _difference(tangents[0], _scaled(tangents[1], y))
    return P.Div(numerator, b)


@transpose_rule(P.Div)
def _div_transpose(ct: Tensor, linear: Sequence[bool], a: Tensor, b: Tensor) -> Tangents:
    return [sum_to(P.Div(ct, b), a.dims)]


@primitive_jvp(P.Pow)
def _pow(y: Tensor, tangents: Tangents, x: Tensor, e: Tensor) -> Tangent:
    dx, de = tangents
    if dx is not None:
        # x**0 is constant also at x = 0, where 0 * x**-1 would be NaN.
        may_be_zero = e.value is None or not e.value.all()
        dx = dx * (e * x ** (where((e == 0) & (x == 0), 0, e - 1) if may_be_zero else e - 1))
    if de is not None:
        # x**e * log(x) tends to 0 at x = 0.
        de = de * (y * ops.log(where((x == 0) & (e >= 0), 1, x)))
    return add_tangents(dx, de)


@primitive_jvp(P.Mod)
def _mod(y: Tensor, tangents: Tangents, a: Tensor, b: Tensor, fmod: int) -> Tangent:
    whole_times = ops.stop_gradient(ops.round((a - y) / b))
    return _difference(tangents[0], _scaled(tangents[1], whole_times))


@primitive_jvp(P.Max, P.Min)
def _extreme(y: Tensor, tangents: Tangents, *operands: Tensor) -> Tangent:
    # A tie splits evenly. A NaN operand wins, and no comparison with it holds.
    wins = [(x == y) | ops.isnan(x) for x in operands]
    count: Any = add_tangents(*(ops.astype(mask, y.dtype) for mask in wins))
    shares = (
        None if dx is None else where(P.Kink(mask), dx, 0)
        for mask, dx in zip(wins, tangents, strict=True)
    )
    return _scaled(add_tangents(*shares), 1 / ops.maximum(count, 1))


@primitive_jvp(P.Clip)
def _clip(y: Tensor, tangents: Tangents, x: Tensor, low: Tensor, high: Tensor) -> Tangent:
    # On a bound the slope in x is 0. Where the bounds cross, the result is the upper one.
    dx, dlow, dhigh = tangents
    above_low, below_high = y > low, y < high
    return add_tangents(
        None if dx is None else where(P.Kink(above_low & below_high), dx, 0),
        None if dlow is None else where(P.Kink(~above_low & below_high), dlow, 0),
        None if dhigh is None else where(P.Kink(below_high), 0, dhigh),
    )


def _scalings(tangent: Tensor) -> list[tuple[Tensor, Tensor | int]]:
    """The tangent as a tangent times a slope. Rules put the tangent first in a product."""
    if tangent.node.op is not P.Mul:
        return [(tangent, 1)]
    dx, slope = tangent.node.inputs
    return [(tangent, 1), (dx.node.inputs[0], -slope) if dx.node.op is P.Neg else (dx, slope)]


@node_jvp(P.Where)
def _where(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    condition, (da, db) = inputs[0], tangents[1:]
    if da is not None and db is not None:
        # Where both sides scale one tangent, as in LeakyRelu, choosing the slope is less work.
        for (dx, left), (same, right) in itertools.product(_scalings(da), _scalings(db)):
            if dx is same:
                return [dx * where(condition, ops.as_tensor(left, dx.dtype), right)]
    return [where(inputs[0], *(0 if side is None else side for side in tangents[1:]))]


@transpose_rule(P.Where)
def _where_transpose(
    ct: Tensor, linear: Sequence[bool], condition: Tensor, a: Tensor, b: Tensor
) -> Tangents:
    return [
        None,
        sum_to(where(condition, ct, 0), a.dims) if linear[1] else None,
        sum_to(where(condition, 0, ct), b.dims) if linear[2] else None,
    ]
