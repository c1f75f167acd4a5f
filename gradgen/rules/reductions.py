"""Rules of reductions, running sums, softmax and standardisation."""

from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.node import Node, Tensors
from ...builder.ir.sizes import product
from ...builder.ir.tensor import Tensor
from ..registry import JVP, Tangents, linear_rule, primitive_jvp

Axes = tuple[int, ...]
# Subtracting the mean a second time changes nothing in exact arithmetic. For a confident class,
# where 1 - p cancels, it puts the sum of the other classes in its place.
_CENTRINGS = 2


@linear_rule(P.ReduceSum)
def _sum(ct: Tensor, x: Tensor, axes: Axes) -> Tensor:
    return ops.broadcast_to(ct, x.shape)


@linear_rule(P.CumSum)
def _cumsum(ct: Tensor, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    return P.CumSum(ct, axis=axis, exclusive=exclusive, reverse=not reverse)


@primitive_jvp(P.ReduceMax, P.ReduceMin)
def _extreme(y: Tensor, tangents: Any, x: Tensor, axes: Axes) -> Tensor:
    # Ties split evenly. Beside a NaN, or over an empty axis, nothing may equal the result.
    wins = P.Kink(x == y)
    count = ops.sum(ops.astype(wins, y.dtype), axes, keepdims=True)
    return ops.sum(ops.where(wins, tangents[0], 0), axes, keepdims=True) / ops.maximum(count, 1)


def _products_before(rows: Tensor) -> Tensor:
    shifted = ops.concatenate([ops.ones([*rows.shape[:-1], 1], rows.dtype), rows], -1)
    return ops.cumprod(ops.narrow(shifted, -1, 0, rows.shape[-1]), -1)


@primitive_jvp(P.ReduceProd)
def _prod(y: Tensor, tangents: Any, x: Tensor, axes: Axes) -> Tensor:
    # The derivative is the product of the other elements. Dividing y by x would fail at zeros.
    last = range(x.ndim - len(axes), x.ndim)
    moved = ops.moveaxis(x, axes, last)
    rows = ops.reshape(moved, [*moved.shape[: last.start], product(moved.shape[last.start :])])
    others = _products_before(rows) * ops.flip(_products_before(ops.flip(rows, -1)), -1)
    slope = ops.moveaxis(ops.reshape(others, moved.shape), last, axes)
    return ops.sum(tangents[0] * slope, axes, keepdims=True)


@primitive_jvp(P.Softmax)
def _softmax(y: Tensor, tangents: Any, x: Tensor, axis: int) -> Tensor:
    # Of the two equal forms, this one transposes to y * (ct - sum(y * ct)).
    dy: Tensor = tangents[0] * y
    for _ in range(_CENTRINGS):
        dy = dy - y * ops.sum(dy, axis, keepdims=True)
    return dy


@primitive_jvp(P.LogSoftmax)
def _log_softmax(y: Tensor, tangents: Any, x: Tensor, axis: int) -> Tensor:
    dy: Tensor = tangents[0]
    p = ops.exp(y)
    for _ in range(_CENTRINGS):
        dy = dy - ops.sum(dy * p, axis, keepdims=True)
    return dy


def _normalize(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    (dx,), (y, inverse_deviation) = tangents, outputs
    scaled = dx * inverse_deviation
    along_y = ops.mean(scaled * y, -1, keepdims=True)
    dy = scaled - ops.mean(scaled, -1, keepdims=True) - y * along_y
    return [dy, along_y * -inverse_deviation]


JVP[P.Normalize] = _normalize
