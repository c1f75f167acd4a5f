"""The standard's functions that sort, search and find distinct elements."""

from collections.abc import Callable
from typing import NamedTuple

from .._conversion import as_constant_if_possible
from ..builder import ops
from ..builder.dtypes import INT64, is_float
from ..builder.errors import Error, ShapeError
from ..builder.ir.tensor import Tensor
from ..builder.ops import Operand

# fmt: off
__all__ = [
    "argmax", "argmin", "argsort", "nonzero", "searchsorted", "sort", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]
# fmt: on


def _nan_first(position: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = ops.as_tensor(x)
        found = position(x, axis, keepdims)
        if not is_float(x.dtype):
            return found
        is_nan = ops.isnan(x)
        return ops.where(ops.any(is_nan, axis, keepdims), ops.argmax(is_nan, axis, keepdims), found)

    return function


argmax, argmin = _nan_first(ops.argmax), _nan_first(ops.argmin)


def sort(
    x: Operand, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    return ops.sort(x, axis, descending)


def argsort(
    x: Operand, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    return ops.argsort(x, axis, descending)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    mask = ops.astype(x, bool)
    if mask.ndim == 0:
        raise ShapeError("nonzero needs a Tensor with at least one axis. Use x[None].")
    return tuple(ops.unstack(ops.nonzero_rows(as_constant_if_possible(mask))))


def searchsorted(
    x1: Operand, x2: Operand, /, *, side: str = "left", sorter: Operand | None = None
) -> Tensor:
    points, x = ops.common(x1, x2)
    if side not in ("left", "right") or points.ndim != 1:
        raise Error(f"searchsorted needs a vector and 'left' or 'right', not {x1!r} and {side!r}.")

    def is_less(a: Tensor, b: Tensor) -> Tensor:
        return (a < b) | (ops.isnan(b) & ~ops.isnan(a)) if is_float(a.dtype) else a < b

    return ops.count_leading(
        points if sorter is None else ops.take(points, sorter, 0),
        x,
        is_less if side == "left" else lambda point, x: ~is_less(x, point),
    )


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Operand, /) -> UniqueAll:
    x = ops.as_tensor(x)
    order = ops.argsort(x, None)
    rising = ops.take(x, order)
    is_first = (rising != ops.roll(rising, 1, 0)) | (ops.iota(x.size) == 0)
    (starts,) = nonzero(is_first)
    inverse = ops.take_add(ops.cumsum(is_first) - 1, order, x.size)
    counts = ops.diff(starts, append=ops.as_tensor(x.size, INT64))
    return UniqueAll(
        ops.take(rising, starts),
        ops.take(order, starts),
        ops.reshape(inverse, x.shape),
        ops.assume_shape(counts, starts.shape),
    )


def unique_counts(x: Operand, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    return unique_all(x).values
