"""Scatter-adds. ScatterND loses updates when threads meet at a repeated index, so none uses it."""

from ...builder import ops
from ...builder import primitives as P
from ...builder.sizes import product
from ...builder.tensor import Tensor
from ...builder.values import shape_of
from ..kernel import kernel
from .table import lowering


@lowering(P.GatherNDAdd)
def _gather_nd_add(y: Tensor, updates: Tensor, index: Tensor, shape: Tensor) -> Tensor:
    rows = product(y.shape[: int(index.shape[-1])])
    return ops.reshape(ops.take_add(updates, ops.flat_index(index, y.shape), rows), y.shape)


@lowering(P.TakeAdd)
def _take_add(
    y: Tensor, updates: Tensor, index: Tensor, length: Tensor, axis: int, ordered: bool
) -> Tensor:
    rows = ops.reshape(updates, P.replace_axes(y.shape, [axis], [index.size]))
    column = ops.reshape(index, [index.size] + [1] * (y.ndim - axis - 1))
    return P.TakeAlongAdd(rows, ops.broadcast_to(column, rows.shape), shape_of(y), axis=axis)


@lowering(P.TakeAlongAdd)
def _take_along_add(y: Tensor, updates: Tensor, index: Tensor, shape: Tensor, axis: int) -> Tensor:
    zeros = ops.zeros_like(y)
    return kernel(
        "ScatterElements", zeros, index, updates, shape=y.shape, axis=axis, reduction="add"
    )
