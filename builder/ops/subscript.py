"""`x[key]`, with NumPy's basic and advanced indexing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..dtypes import BOOL
from ..errors import DTypeError, ShapeError, UnknownRankError
from ..ir.sizes import Size, leaves_of
from ..ir.tensor import Tensor
from .gather import gather_nd, integer_indices, is_scalar_mask, take
from .operands import as_index, as_size, as_tensor
from .shaping import broadcast_arrays, expand_dims, moveaxis, stack
from .slicing import slice_axis


def _as_entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, bool | np.bool_):
        raise DTypeError("a Python bool is not an index. Use None to add an axis.")
    if isinstance(entry, list | tuple) and not entry:
        return as_index(entry, "indexing")
    return as_tensor(entry)


def _axes_used(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, Tensor) and entry.dtype == BOOL else 1


def _recency(cut: Tensor | list[Any]) -> int:
    """The serial number of the newest run-time value that an index or a window reads."""
    if isinstance(cut, Tensor) and cut.value is None:
        return cut.node.serial
    bounds = cut.value.flat if isinstance(cut, Tensor) and cut.value is not None else cut
    leaves = leaves_of(bound for bound in bounds if isinstance(bound, Size))
    return max((leaf.tensor.node.serial for leaf in leaves if not leaf.is_dim), default=-1)


def _axis_by_axis(x: Tensor, cuts: Mapping[int, Tensor | list[Any]]) -> Tensor:
    """What changes with a loop's step goes first, so that xs[i, 0] copies a row and no column."""
    places = {axis: axis for axis in cuts}
    for axis in sorted(
        cuts, key=lambda axis: (-_recency(cuts[axis]), isinstance(cuts[axis], Tensor), axis)
    ):
        cut = cuts[axis]
        if isinstance(cut, Tensor):
            x = take(x, cut, places[axis])
            places = {i: place + (cut.ndim - 1) * (i > axis) for i, place in places.items()}
        else:
            x = slice_axis(x, places[axis], *cut)
    return x


class _BadIndex(ShapeError, IndexError):
    """Also an IndexError, as code that was written for NumPy expects."""


def getitem(x: Tensor, key: Any) -> Tensor:
    try:
        return _subscripted(x, key)
    except UnknownRankError:
        raise
    except ShapeError as error:
        raise _BadIndex(str(error)) from None


def _subscripted(x: Tensor, key: Any) -> Tensor:
    entries = [_as_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    unused = x.ndim - sum(map(_axes_used, entries))
    if unused < 0 or sum(entry is Ellipsis for entry in entries) > 1:
        raise ShapeError(f"there are too many indices for {x!r}. Give at most one for each axis.")

    axis = 0
    indices: dict[int, Tensor] = {}
    windows: dict[int, list[Any]] = {}
    for entry in entries:
        if entry is None:
            x = expand_dims(x, axis)
        elif isinstance(entry, slice):
            step = 1 if entry.step is None else entry.step
            windows[axis] = [
                n if n is None else as_size(n) for n in (entry.start, entry.stop, step)
            ]
        elif entry is not Ellipsis:
            if is_scalar_mask(entry):
                x, entry = expand_dims(x, axis), expand_dims(entry, 0)
            indices.update(enumerate(integer_indices([entry], x.shape[axis:]), axis))
        axis += unused if entry is Ellipsis else 1 if entry is None else _axes_used(entry)

    # Two run-time numbers, as in the inner loop's xs[i, j], are read in one go.
    is_point = sum(_recency(indices[axis]) >= 0 for axis in (0, 1) if axis in indices) == 2
    if len(indices) <= 1 or (all(index.ndim == 0 for index in indices.values()) and not is_point):
        return _axis_by_axis(x, {**indices, **windows})
    x = _axis_by_axis(x, windows)
    # As in NumPy, the index axes take the place of adjacent indexed axes, and else come first.
    positions = [i for i, entry in enumerate(entries) if isinstance(entry, Tensor)]
    adjacent = positions[-1] - positions[0] == len(positions) - 1
    index = stack(broadcast_arrays(*indices.values()), -1)
    picked = gather_nd(moveaxis(x, list(indices), range(len(indices))), index)
    first, rank = min(indices) if adjacent else 0, index.ndim - 1
    return moveaxis(picked, range(rank), range(first, first + rank))
