"""Quick forms for the usual value of a constant that the exporter has stored as a weight.

A spelled-out LayerNorm, for example, stores its exponent 2. No rewrite may rest on the value of a
float weight, since users train and replace them. So the file asks instead: an If on the weight
chooses between the quick form and the plain one. ONNX Runtime settles that when it loads the file,
and our own loader keeps the plain one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64
from ....builder.ir.interpreter import Env, Interpreter
from ....builder.ir.node import Primitive, scope
from ....builder.ir.tensor import Tensor
from ....builder.ir.walk import ancestors
from ..kernel import kernel
from ..rewriter import current
from ..tables import in_derivative, is_for_cpu, is_small, tuning

# The identity on the condition of an If whose branches are equal where it holds.
Usual = Primitive("Usual", lambda condition: (condition.dtype, condition.dims))

# From here on softplus(x) rounds to x, and sigmoid(x) to 1.
_SATURATED = {FLOAT32: 17.5, FLOAT64: 37.5}
_USUAL_EXPONENTS = (2, 3)
_DEEPEST_EXPONENT = 12


class _Operands:
    """Ends a walk at x and at scalars."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __contains__(self, tensor: Any) -> bool:
        return tensor is self._x or match.is_scalar(tensor)


def _again(y: Tensor, x: Tensor) -> Tensor:
    """y, a function of x and of scalars, from nodes that are made where we stand."""
    interpreter, env = Interpreter(), Env()
    interpreter.in_body = True
    interpreter.run(ancestors([y], _Operands(x)), env)
    return env.get(y, y)


def either(holds: Tensor, quick: Callable[[], Tensor], plain: Callable[[], Tensor]) -> Tensor:
    """An If between two forms that are equal where `holds`. Loading keeps the plain one."""
    condition = Usual(ops.reshape(holds, []))
    # A branch that shared a node with the graph around it would have that node run in any case.
    rewriter, scope.interpreter = scope.interpreter, None
    try:
        return P.branch(condition, lambda: [quick()], lambda: [plain()])[0]
    finally:
        scope.interpreter = rewriter


def _is_worthwhile(y: Tensor) -> bool:
    return (
        y.dtype in _SATURATED
        and not is_small(y)
        and is_for_cpu()
        and current().target.folds_constants
    )


@tuning(P.Where)
def _needless_threshold(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """PyTorch writes softplus as where(x > 20, x, softplus(x)), and both sides are equal there."""
    compared = match.operands(condition, P.Less)
    if not compared or b.dims != y.dims or y.dtype not in _SATURATED:
        return None
    threshold, x = compared
    is_value = b.node.op is P.Softplus and a is x is b.node.inputs[0]
    is_slope = match.constant(a) == 1 and b.node.op is P.Logistic and b.node.inputs[0] is x
    if not (is_value or is_slope) or not match.is_scalar(threshold) or threshold.is_fed:
        return None
    if match.constant(threshold) is not None:
        return b if match.constant(threshold) >= _SATURATED[y.dtype] else None
    if y.dtype != FLOAT32 or not _is_worthwhile(y):
        # A sigmoid lies between 0 and 1, and Max takes a third of the time of Where.
        is_quicker = is_slope and is_for_cpu() and not is_small(y)
        return ops.maximum(b, ops.astype(condition, y.dtype)) if is_quicker else None

    def plain() -> Tensor:
        kept = kernel("Softplus", x, shape=x.shape) if is_value else _again(b, x)
        return ops.where(threshold < x, x if is_value else 1, kept)

    return either(threshold >= _SATURATED[y.dtype], lambda: _again(b, x), plain)


def _supposing(x: Tensor, number: int, read: set[Tensor], depth: int = _DEEPEST_EXPONENT) -> Any:
    """The number that would fill x if each scalar weight, noted in `read`, were `number`."""
    node, op = x.node, x.node.op
    if match.constant(x) is not None:
        return np.asarray(match.constant(x))
    if op is P.Weight and match.is_scalar(x):
        read.add(x)
        return np.asarray(number, x.dtype)
    if not depth or not op.elementwise:
        return None
    first = _supposing(node.inputs[0], number, read, depth - 1)
    if first is None or (op is P.And and not first):
        return first
    if op is P.Where:
        return _supposing(node.inputs[1 if first else 2], number, read, depth - 1)
    others = [_supposing(each, number, read, depth - 1) for each in node.inputs[1:]]
    is_known = op.fold is not None and all(each is not None for each in others)
    return np.asarray(op.fold(first, *others, **node.attrs)) if op.fold and is_known else None


def _is_function_of(y: Tensor, x: Tensor) -> bool:
    nodes = ancestors([y], _Operands(x), lambda node: node.inputs if node.op.elementwise else ())
    return all(node.op.elementwise for node in nodes)


@tuning(P.Pow)
def _slope_of_stored_power(y: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    """The kernel is quick for a scalar exponent of 2 or 3, and ten times as slow for any other."""
    if not in_derivative() or exponent.node.op is P.Weight or not _is_worthwhile(y):
        return None
    read: set[Tensor] = set()
    powers = {number: _supposing(exponent, number, read) for number in _USUAL_EXPONENTS}
    cases = [
        (n, int(power)) for n, power in powers.items() if power is not None and power in range(4)
    ]
    if len(read) != 1 or x.dims != y.dims or not cases or not _is_function_of(y, x):
        return None
    (weight,) = read

    def chosen(cases: list[tuple[int, int]]) -> Tensor:
        if not cases:
            return _again(y, x)
        number, power = cases[0]
        return either(ops.equal(weight, number), lambda: x**power, lambda: chosen(cases[1:]))

    return chosen(cases)
