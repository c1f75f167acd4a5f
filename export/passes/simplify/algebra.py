"""Identities of elementwise arithmetic and logic."""

import operator
from typing import Any

import numpy as np

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import BOOL, DType, is_float
from ....builder.files.marks import CUSTOM_GRADIENT
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import shape_of
from ..marks import with_mark
from ..tables import in_derivative, simplification

_MAX_EXPANDED_POWER = 8


def _as(y: Tensor, x: Tensor) -> Tensor:
    """x, broadcast to the shape of y."""
    return x if x.dims == y.dims else P.Expand(x, shape_of(y))


@simplification(P.Identity, P.Residual)
def _operand(y: Tensor, x: Tensor) -> Tensor:
    return x


@simplification(P.StopGradient)
def _held(y: Tensor, x: Tensor, is_passing: bool = False) -> Tensor:
    return x if is_passing or not is_float(x.dtype) else with_mark(x, y.node.op.name)


@simplification(P.Surrogate)
def _value(y: Tensor, x: Tensor, smooth: Tensor) -> Tensor:
    op, attrs = smooth.node.op, smooth.node.attrs
    if op is not P.Custom and op is not P.LostGradient:
        return x
    ignores = attrs["gradient"].ignores_arguments if op is P.Custom else attrs["ignores_arguments"]
    return with_mark(x, CUSTOM_GRADIENT, ignores_arguments=ignores)


@simplification(P.Refined)
def _refined(y: Tensor, seen: Tensor, better: Tensor, *pairs: Tensor) -> Tensor:
    return _as(y, better) if all(map(operator.is_, pairs[::2], pairs[1::2])) else seen


@simplification(P.Bypass)
def _bypass(y: Tensor, *skipped: Tensor, dtype: DType) -> Tensor:
    return ops.constant(1, dtype)


@simplification(P.Add)
def _add(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    for x, other in ((a, b), (b, a)):
        if match.constant(other) == 0:
            return _as(y, x)
        if other.node.op is P.Neg and in_derivative():
            return x - other.node.inputs[0]
    return None


@simplification(P.Sub)
def _sub(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if match.constant(b) == 0:
        return _as(y, a)
    if not in_derivative():
        return None
    if b.node.op is P.Neg:
        return a + b.node.inputs[0]
    if a.node.op is P.Neg:
        return -(a.node.inputs[0] + b)
    return _as(y, -b) if match.constant(a) == 0 else None


def _scaling(x: Tensor) -> tuple[Tensor, Any] | None:
    """x as another tensor times a scalar constant."""
    if x.node.op is P.Neg:
        return x.node.inputs[0], -1
    for inner, factor in match.either_way(x, P.Mul):
        if factor.dims == () and factor.value is not None and factor.value.dtype != object:
            return inner, factor.value[()]
    return None


def _rescaled(x: Tensor, factor: Any) -> Tensor | None:
    """x * factor with a scaling inside x merged in, unless the factors leave the dtype's range."""
    scaling = _scaling(x) if is_float(x.dtype) and in_derivative() else None
    if scaling is None:
        return None
    merged = float(scaling[1]) * float(factor)
    limit = 1e4 if x.dtype.itemsize == 2 else 1e30
    return scaling[0] * merged if 1 / limit < abs(merged) < limit else None


@simplification(P.Mul)
def _mul(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    for x, other in ((a, b), (b, a)):
        factor = match.constant(other)
        if factor is None:
            continue
        if factor == 1:
            return _as(y, x)
        if factor == -1 and in_derivative():
            return _as(y, -x)
        if (merged := _rescaled(x, factor)) is not None:
            return _as(y, merged)
    return _sink_negation(y, a, b)


@simplification(P.Div)
def _div(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return _as(y, a) if match.constant(b) == 1 else _sink_negation(y, a, b)


def _sink_negation(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    # Moved outwards, a negation meets another, a constant or a sum, and vanishes.
    if a.node.op is P.Neg and in_derivative():
        return -y.node.op(a.node.inputs[0], b)
    if b.node.op is P.Neg and in_derivative():
        return -y.node.op(a, b.node.inputs[0])
    return None


@simplification(P.Neg)
def _neg(y: Tensor, x: Tensor) -> Tensor | None:
    return x.node.inputs[0] if x.node.op is P.Neg else _rescaled(x, -1)


@simplification(P.ReduceSum)
def _negate_after_sum(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    is_negated = x.node.op is P.Neg and in_derivative()
    return -P.ReduceSum(x.node.inputs[0], axes=axes) if is_negated else None


@simplification(P.Pow)
def _whole_power(y: Tensor, x: Tensor, e: Tensor) -> Tensor | None:
    # Pow is twenty times as slow as Mul, and ONNX Runtime's LayerNorm fusion ignores its exponent.
    exponent = match.constant(e)
    if exponent == 0.5 and in_derivative():
        return _as(y, ops.sqrt(x))
    if exponent is None or not 0 <= exponent <= _MAX_EXPANDED_POWER or exponent % 1:
        return None
    if exponent == 0:
        return ops.ones_like(y)
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return _as(y, result)


@simplification(P.Cast)
def _cast(y: Tensor, x: Tensor, dtype: DType) -> Tensor | None:
    if x.dtype == dtype:
        return x
    for source in match.operands(x, P.Cast):
        is_widening = (
            is_float(source.dtype)
            and is_float(x.dtype)
            and x.dtype.itemsize > source.dtype.itemsize
        )
        if is_widening or (source.dtype == BOOL and np.can_cast(BOOL, x.dtype)):
            return ops.astype(source, dtype)
    return None


@simplification(P.Not)
def _not(y: Tensor, x: Tensor) -> Tensor | None:
    return x.node.inputs[0] if x.node.op is P.Not else None


@simplification(P.And, P.Or)
def _connective(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    neutral = y.node.op is P.And
    for x, other in ((a, b), (b, a)):
        truth = match.constant(other)
        if truth is not None:
            return _as(y, x if truth == neutral else other)
    return a if a is b else None


@simplification(P.Where)
def _where(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    truth = match.constant(condition)
    if truth is not None:
        return _as(y, a if truth else b)
    if a is b or (match.constant(a) is not None and match.constant(a) == match.constant(b)):
        return _as(y, a)
    if condition.node.op is P.Not:
        return P.Where(condition.node.inputs[0], b, a)
    if a.node.op is P.Neg and match.constant(b) == 0 and in_derivative():
        return -P.Where(condition, a.node.inputs[0], b)
    if a.node.op is P.Where and a.node.inputs[0] is condition:
        return _as(y, P.Where(condition, a.node.inputs[1], b))
    if b.node.op is P.Where and b.node.inputs[0] is condition:
        return _as(y, P.Where(condition, a, b.node.inputs[2]))
    return None
