"""Operators that read or write by index.

The primitives only gather and scatter-add, which are linear, and the other scatters are built from
them. Of several writes to one place the last wins, and only it has a derivative. In a maximum or a
minimum, ties share the derivative evenly. A product never divides, so it is exact at zeros.
"""

from ... import ops
from ... import primitives as P
from ...dtypes import INT64, is_float
from ...errors import ShapeError
from ...ir import sizes
from ...ir.sizes import Shape, product
from ...ir.tensor import Tensor
from ...ir.values import elements, shape_of
from ..registry import Unsupported, constant_ops, importer

constant_ops("ArgMax ArgMin Hardmax NonMaxSuppression")


@importer("Gather", keep=False)
def _gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return ops.take(x, index, axis)


@importer("GatherElements", keep=False)
def _gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    if index.ndim != x.ndim:
        raise ShapeError(f"GatherElements needs an index of the rank of {x!r}, not {index!r}.")
    return P.TakeAlong(x, ops.as_index(index, "GatherElements"), axis=ops.as_axis(axis, x.ndim))


@importer("GatherND", keep=False)
def _gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not isinstance(index.shape[-1], int):
        raise Unsupported("the last size of its indices is dynamic, so its rank is unknown.")
    columns = [
        ops.broadcast_to(ops.iota(index.shape[axis], axis, index.ndim), (*index.shape[:-1], 1))
        for axis in range(batch_dims)
    ]
    return ops.gather_nd(x, ops.concatenate([*columns, ops.as_index(index, "GatherND")], -1))


def _scatter_extreme(
    x: Tensor, index: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    """Ties between x and the updates split evenly."""
    (y,) = ops.constant_op("ScatterElements", x, index, updates, axis=axis, reduction=reduction)
    stays, wins = x == y, updates == P.TakeAlong(y, index, axis=axis)

    def total(own: Tensor, scattered: Tensor) -> Tensor:
        return own + P.TakeAlongAdd(scattered, index, shape_of(x), axis=axis)

    count = total(ops.astype(stays, x.dtype), ops.astype(wins, x.dtype))
    shares = total(ops.where(stays, x, 0), ops.where(wins, updates, 0))
    return P.Surrogate(y, P.Div(shares, ops.maximum(count, 1)))


def _scatter_product(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Sorted by index, the updates of one place are a run, whose product needs no division."""
    length = x.shape[axis]
    index, order = ops.topk(
        index % sizes.maximum(length, 1), index.shape[axis], axis, largest=False
    )
    factors = P.TakeAlong(updates, order, axis=axis)

    def same_run(earlier: Tensor) -> Tensor:
        return ops.equal(ops.take(index, earlier, axis), index)

    products = ops.running(ops.multiply, factors, axis, same_run)
    return x * ops.overwrite_along(ops.ones_like(x), index, products, axis)


@importer("ScatterElements", keep=False)
def _scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis, index = ops.as_axis(axis, x.ndim), ops.as_index(index, "ScatterElements")
    return _scattered(x, index, updates, axis, reduction)


def _scattered(x: Tensor, index: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    updates = ops.assume_shape(updates, index.shape)
    if reduction == "none":
        written = ops.overwrite_along(x, index, updates, axis)
        return P.Surrogate(
            ops.constant_op("ScatterElements", x, index, updates, axis=axis)[0], written
        )
    if reduction == "add":
        return x + P.TakeAlongAdd(updates, index, shape_of(x), axis=axis)
    wide, updates = ops.widened(x), ops.widened(updates)
    if reduction == "mean":
        # The element of x counts as one of the terms.
        total = _scattered(wide, index, updates, axis, "add")
        count = _scattered(ops.ones_like(wide), index, ops.ones_like(updates), axis, "add")
        return ops.astype(total / count if is_float(x.dtype) else total // count, x.dtype)
    if reduction == "mul":
        return ops.astype(_scatter_product(wide, index, updates, axis), x.dtype)
    if reduction in ("max", "min"):
        return ops.astype(_scatter_extreme(wide, index, updates, axis, reduction), x.dtype)
    raise Unsupported(f"there is no rule for its reduction {reduction!r}.")


@importer("ScatterND", keep=False)
def _scatter_nd(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    # The node is never kept: its kernel loses updates when threads meet at a repeated index.
    depth = x.ndim - (updates.ndim - (index.ndim - 1))
    index = ops.assume_shape(ops.astype(index, INT64), (*index.shape[:-1], depth))
    updates = ops.assume_shape(updates, index.shape[:-1] + x.shape[depth:])
    if reduction == "none":
        return ops.overwrite_nd(x, index, updates)
    if reduction == "add":
        return ops.scatter_nd_add(x, index, updates)
    rows: Shape = (product(index.shape[:-1]), product(x.shape[depth:]))
    flat = ops.broadcast_to(ops.reshape(ops.flat_index(index, x.shape), [rows[0], 1]), rows)
    table = ops.reshape(x, [product(x.shape[:depth]), rows[1]])
    scattered = _scattered(table, flat, ops.reshape(updates, rows), 0, reduction)
    return ops.reshape(scattered, x.shape)


@importer("TopK", keep=False)
def _top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    count = sizes.maximum(elements(ops.reshape(k, []))[0], 0)
    values, index = ops.topk(x, count, axis, bool(largest))
    if sorted or count == 0:
        return values, index
    # Only the kernel knows its order.
    found = ops.constant_op("TopK", x, k, outputs=2, axis=axis, largest=largest, sorted=0)[1]
    index = ops.assume_shape(found, index.dims)
    return P.TakeAlong(x, index, axis=ops.as_axis(axis, x.ndim)), index


@importer("Compress", keep=False)
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = ops.flatten(x) if axis is None else x
    return ops.take(x, ops.nonzero_rows(condition[: x.shape[axis or 0]])[0], axis or 0)
