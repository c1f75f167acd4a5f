"""Reading and writing elements by index.

All of it is built on three gathers and the scatter-adds that are their adjoints. Overwriting is no
primitive. An integer scatter first finds the last index that names each place, and `where` then
chooses between that update and the old value. So with repeated indices the result is always the
same, and only the update that wins has a derivative.
"""

import functools
from collections.abc import Sequence

import numpy as np

from .. import match
from .. import primitives as P
from ..dtypes import BOOL, INT64
from ..errors import DTypeError, Error, ShapeError
from ..ir import sizes
from ..ir.node import Node
from ..ir.sizes import Dim, Shape, Size, product
from ..ir.tensor import Tensor
from ..ir.values import elements, known_array, sizes_tensor
from .arithmetic import equal, where
from .creation import full, iota, ones
from .operands import Operand, as_axis, as_index, as_size, as_tensor, astype, common, constant
from .raw import constant_op
from .shaping import broadcast_arrays, broadcast_to, flatten, reshape, stack


def _check_bounds(index: Tensor, length: Dim, column: int | None = None) -> None:
    known = index.value
    if known is not None and known.dtype != object and known.size and isinstance(length, int):
        known = known if column is None else known[..., column]
        if known.min() < -length or known.max() >= length:
            worst = known.max() if known.max() >= length else known.min()
            raise ShapeError(
                f"index {worst} is out of range for a size of {length}. Indices count from 0, and "
                "negative ones from the end."
            )


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Pick the slices at `indices` along `axis`, like `numpy.take`.

    Without an axis, `x` is flattened first. If a slice is picked twice, its gradients add up.
    """
    x = flatten(x) if axis is None else as_tensor(x)
    axis, index = as_axis(axis or 0, x.ndim), as_index(indices, "take")
    _check_bounds(index, x.shape[axis])
    return P.Take(x, index, axis=axis, ordered=False)


def take_add(updates: Tensor, index: Tensor, length: Dim, axis: int = 0) -> Tensor:
    """The adjoint of `take`: zeros of `length` along `axis`, plus each update at its index."""
    return P.TakeAdd(updates, index, sizes_tensor([length]), axis=axis, ordered=False)


def _index_along(x: Tensor, indices: Operand, axis: int, what: str) -> tuple[Tensor, int]:
    index, axis = as_index(indices, what), as_axis(axis, x.ndim)
    if index.ndim != x.ndim:
        raise ShapeError(
            f"{what} needs indices of the rank of {x!r}, not {index!r}. Add axes of size 1 to "
            "them, as in indices[:, None]."
        )
    _check_bounds(index, x.shape[axis])
    return index, axis


def take_along_axis(x: Operand, indices: Operand, axis: int | None) -> Tensor:
    """Pick elements by their index along `axis`, like `numpy.take_along_axis`."""
    x = flatten(x) if axis is None else as_tensor(x)
    index, axis = _index_along(x, indices, axis or 0, "take_along_axis")
    others = sizes.broadcast_shapes(*(P.replace_axes(t.shape, [axis], [1]) for t in (x, index)))
    x, index = (
        broadcast_to(t, P.replace_axes(others, [axis], [t.shape[axis]])) for t in (x, index)
    )
    return P.TakeAlong(x, index, axis=axis)


def by_whole_slices(node: Node) -> Tensor | None:
    """A TakeAlong or TakeAlongAdd as a Take or TakeAdd, if its index repeats one vector.

    Graph networks write `scatter_add` so, as PyTorch wants an index in the shape of the updates.
    """
    (x, index, *_), (y,), axis = node.inputs, node.outputs, node.attrs["axis"]
    column = match.source(index, P.Expand)
    if not all(t.has_rank for t in (x, y, column)) or y.ndim < 2 or index.ndim != y.ndim:
        return None
    others = [P.replace_axes(t.shape, [axis], [1]) for t in (x, y)]
    wanted = P.replace_axes((1,) * y.ndim, [axis], [index.shape[axis]])
    if others[0] != others[1] or (1,) * (y.ndim - column.ndim) + column.shape != wanted:
        return None
    if node.op is P.TakeAlong:
        return P.Take(x, flatten(column), axis=axis, ordered=False)
    return take_add(x, flatten(column), y.shape[axis], axis) if x.dims == index.dims else None


def last_writer_along(index: Tensor, shape: Shape, axis: int) -> Tensor:
    """For each place in `shape`, the position of the last index that names it, or -1."""
    order = broadcast_to(iota(index.shape[axis], axis, index.ndim), index.shape)
    (last,) = constant_op(
        "ScatterElements", full(shape, -1, INT64), index, order, axis=axis, reduction="max"
    )
    return last


def overwrite_along(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    """ONNX's ScatterElements. Of repeated indices the last wins, and only it has a derivative."""
    last = last_writer_along(index, x.shape, axis)
    wins = equal(P.TakeAlong(last, index, axis=axis), iota(index.shape[axis], axis, index.ndim))
    kept = astype(where(wins, updates, 0), INT64 if x.dtype == BOOL else x.dtype)
    written = P.TakeAlongAdd(kept, index, sizes_tensor(x.shape), axis=axis)
    return where(last >= 0, astype(written, x.dtype), x)


def _in_dtype_of(x: Tensor, value: Operand) -> Tensor:
    same, value = common(x, value)
    if same is not x:
        raise DTypeError(f"cannot write {value.dtype} values into {x!r}. Convert with astype.")
    return value


def index_add(x: Operand, index: Operand, axis: int, value: Operand) -> Tensor:
    """Add slices to a copy of `x` at positions along one axis, like `paddle.index_add`.

    Args:
        x: The Tensor to add to.
        index: The position of each slice along `axis`. Slices with the same position add up.
        axis: The axis that `index` counts along.
        value: The slices. They broadcast to the shape of `take(x, index, axis)`.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> og.index_add([0, 0, 0], [2, 0, 2], 0, [1, 2, 3]).tolist()
        [2, 0, 4]
    """
    x = as_tensor(x)
    axis, index = as_axis(axis, x.ndim), as_index(index, "index_add")
    _check_bounds(index, x.shape[axis])
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    return x + take_add(broadcast_to(_in_dtype_of(x, value), shape), index, x.shape[axis], axis)


def put_along_axis(
    x: Operand, indices: Operand, values: Operand, axis: int, reduce: str = "assign"
) -> Tensor:
    """Write values into a copy of `x` by their index along an axis.

    Unlike `numpy.put_along_axis`, this returns the result and leaves `x` as it is.

    Args:
        x: The Tensor to copy.
        indices: Integers with the rank of `x`, as for `take_along_axis`.
        values: What to write. It broadcasts to the shape of the indices.
        axis: The axis that `indices` counts along.
        reduce: With "assign", the last value of a repeated index wins. With "add", all values are
            added to `x`.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> og.put_along_axis([[1, 2], [3, 4]], [[1], [0]], 9, axis=1).tolist()
        [[1, 9], [9, 4]]
    """
    if reduce not in ("assign", "add"):
        raise Error(
            f"put_along_axis can 'assign' or 'add', not {reduce!r}. For a product, maximum or "
            "minimum, use og.op('ScatterElements', ..., reduction=...)."
        )
    x = as_tensor(x)
    index, axis = _index_along(x, indices, axis, "put_along_axis")
    index = broadcast_to(index, P.replace_axes(x.shape, [axis], [index.shape[axis]]))
    updates = broadcast_to(_in_dtype_of(x, values), index.shape)
    if reduce == "add":
        return x + P.TakeAlongAdd(updates, index, sizes_tensor(x.shape), axis=axis)
    return overwrite_along(x, index, updates, axis)


def _nd_index(x: Tensor, index: Operand, what: str) -> Tensor:
    index = as_index(index, what)
    depth = index.shape[-1] if index.ndim else None
    if not isinstance(depth, int) or depth > x.ndim:
        raise ShapeError(
            f"the last axis of the index of {what} sets the rank of the result, so its size must "
            f"be static and at most {x.ndim}, the rank of x. The index is {index!r}."
        )
    for column in range(depth):
        _check_bounds(index, x.shape[column], column)
    return index


def gather_nd(x: Operand, index: Operand) -> Tensor:
    """Pick elements or slices of `x` by their coordinates, like `paddle.gather_nd`.

    Args:
        x: The Tensor to pick from.
        index: Integers of shape `[..., k]`. Each row holds coordinates on the first `k` axes of
            `x`. Negative ones count from the end.

    Returns:
        A Tensor with the axes of `index` but its last, followed by those of `x` after its first
        `k`. If an element is picked several times, its gradients add up.

    Example:
        >>> og.gather_nd([[1, 2], [3, 4]], [[0, 1], [1, 0]]).tolist()
        [2, 3]
    """
    x = as_tensor(x)
    index = _nd_index(x, index, "gather_nd")
    if index.shape[-1] == 0:
        return broadcast_to(x, index.shape[:-1] + x.shape)
    return P.GatherND(x, index)


def _nd_updates(x: Tensor, index: Tensor, updates: Operand) -> Tensor:
    return broadcast_to(
        _in_dtype_of(x, updates), index.shape[:-1] + x.shape[int(index.shape[-1]) :]
    )


def scatter_nd_add(x: Operand, index: Operand, updates: Operand) -> Tensor:
    """Add `updates` to a copy of `x` at the given coordinates, like `paddle.scatter_nd_add`.

    Args:
        x: The Tensor to add to.
        index: Integers of shape `[..., k]`. Each row holds coordinates on the first `k` axes of
            `x`. The updates of a repeated row add up.
        updates: Values that broadcast to `index.shape[:-1] + x.shape[k:]`.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> og.scatter_nd_add([[1, 2], [3, 4]], [[0, 1], [0, 1]], [10, 20]).tolist()
        [[1, 32], [3, 4]]
    """
    x = as_tensor(x)
    index = _nd_index(x, index, "scatter_nd_add")
    return x + P.GatherNDAdd(_nd_updates(x, index, updates), index, sizes_tensor(x.shape))


def flat_index(index: Tensor, shape: Shape) -> Tensor:
    """The rows of an N-d index as positions among the leading axes of `shape`, flattened."""
    depth = int(index.shape[-1])
    if depth == 1:
        return reshape(index, index.shape[:-1])
    columns = [take(index, axis, -1) for axis in range(depth)]
    return flat_positions(columns, shape) if columns else full(index.shape[:-1], 0, INT64)


def flat_positions(columns: Sequence[Tensor], shape: Shape) -> Tensor:
    """Likewise, from the coordinates along each of the leading axes."""
    # Looking the offset up wraps a negative index, and fails on one that is out of range,
    # which arithmetic would quietly move to another row.
    offsets = (
        take(iota(shape[axis]) * product(shape[axis + 1 : len(columns)]), column, 0)
        for axis, column in enumerate(columns)
    )
    return functools.reduce(P.Add, offsets)


def overwrite_nd(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    """ONNX's ScatterND. Of repeated indices the last wins, and only it has a derivative."""
    depth = int(index.shape[-1])
    rows, width = product(x.shape[:depth]), product(x.shape[depth:])
    flat = flatten(flat_index(index, x.shape))
    last = last_writer_along(flat, (rows,), 0)
    # A row that nothing writes reads the extra zero row, at -1, and then keeps its own value.
    source = reshape(updates, [flat.size, width])
    source = P.Concat(source, full([1, width], 0, x.dtype), axis=0)
    written = where(reshape(last >= 0, [rows, 1]), take(source, last, 0), reshape(x, [rows, width]))
    return reshape(written, x.shape)


def nonzero_rows(mask: Tensor) -> Tensor:
    """The coordinates of the true elements, as a matrix with one row for each axis."""
    if (known := known_array(mask)) is not None:
        return constant(np.array(np.nonzero(np.atleast_1d(known)), INT64))
    (found,) = constant_op("NonZero", mask if mask.ndim else reshape(mask, [1]))
    return found


def is_scalar_mask(index: Tensor) -> bool:
    """As in NumPy, such an index stands for a mask of length 1 on a new axis."""
    return index.dtype == BOOL and index.ndim == 0


def integer_indices(indices: Sequence[Operand], shape: Shape) -> list[Tensor]:
    """Indices for the leading axes of `shape`, each bool mask replaced by its coordinates."""
    result: list[Tensor] = []
    for each in indices:
        index = (
            as_index(each, "indexing") if isinstance(each, list) and not each else as_tensor(each)
        )
        if index.dtype != BOOL:
            result.append(as_index(index, "indexing"))
            continue
        covered = shape[len(result) : len(result) + index.ndim]
        if len(covered) < index.ndim or any(
            own != 0 and sizes.differ(size, own)
            for size, own in zip(covered, index.shape, strict=True)
        ):
            raise ShapeError(
                f"the mask {index!r} does not fit the sizes {list(covered)}. Give it the shape of "
                "the axes that it indexes."
            )
        found = nonzero_rows(index)
        result += [take(found, axis, 0) for axis in range(index.ndim)]
    return result


def index_put(
    x: Operand, indices: Sequence[Operand], value: Operand, accumulate: bool = False
) -> Tensor:
    """Make a copy of `x` in which `x[indices] = value` has been done, like `paddle.index_put`.

    Args:
        x: The Tensor to copy.
        indices: A list with integers or a bool mask for each leading axis. They broadcast.
        value: What to write. It broadcasts to the shape of `x[indices]`.
        accumulate: If true, the values are added, and those of a repeated index add up. Otherwise
            the last of them wins.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> og.index_put([[1, 2], [3, 4]], [[0, 1], [1, 0]], 0).tolist()
        [[1, 0], [0, 4]]
    """
    x = as_tensor(x)
    listed = [indices] if isinstance(indices, Tensor | np.ndarray) else indices
    if not isinstance(listed, Sequence) or not listed:
        raise ShapeError(
            "index_put needs a list of at least one index. Pass one for each leading axis, as in "
            "[rows, columns]."
        )
    axis = 0
    for position, each in enumerate(map(as_tensor, listed)):
        if is_scalar_mask(each):
            longer = [*listed[:position], reshape(each, [1]), *listed[position + 1 :]]
            spaced = reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            return reshape(index_put(spaced, longer, value, accumulate), x.shape)
        axis += each.ndim if each.dtype == BOOL else 1
    index = stack(broadcast_arrays(*integer_indices(listed, x.shape)), -1)
    if accumulate:
        return scatter_nd_add(x, index, value)
    index = _nd_index(x, index, "index_put")
    return overwrite_nd(x, index, _nd_updates(x, index, value))


def repeat_interleave(x: Operand, repeats: Operand, axis: int | None = None) -> Tensor:
    """Repeat each slice of `x` along an axis, like `numpy.repeat` and `torch.repeat_interleave`.

    Args:
        x: The Tensor to repeat.
        repeats: One count, or a vector with a count for each slice. A count may be 0, and may be
            known only at run time.
        axis: The axis to repeat along. By default `x` is flattened first.

    Returns:
        A Tensor whose size along `axis` is the sum of the counts.

    Example:
        >>> og.repeat_interleave([5, 6, 7], [2, 0, 1]).tolist()
        [5, 5, 7]
    """
    x = flatten(x) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not isinstance(repeats, int | Size | np.integer):
        repeats = as_index(repeats, "repeat_interleave")
        if repeats.size != 1:
            return P.Take(x, _repeated_positions(repeats, length), axis=axis, ordered=True)
    count = as_size(repeats)
    if sizes.at_least(-1, count):
        raise ShapeError(f"repeat_interleave needs a count of 0 or more, not {count}.")
    spaced = reshape(x, (*before, length, 1, *after))
    repeated = broadcast_to(spaced, (*before, length, count, *after))
    return reshape(repeated, (*before, length * count, *after))


def _repeated_positions(counts: Tensor, length: Dim) -> Tensor:
    """Each of 0 .. length - 1, as often as its count says."""
    if counts.ndim != 1 or (sizes.differ(counts.size, length) and sizes.differ(counts.size, 1)):
        raise ShapeError(
            f"repeat_interleave needs {length} counts or one, not {counts!r}. Give one count for "
            "each slice along the axis."
        )
    known = counts.value
    if known is not None and known.dtype != object and (known < 0).any():
        raise ShapeError(f"repeat_interleave needs counts of 0 or more, not {known.min()}.")
    counts = reshape(broadcast_to(counts, [length]), [length])
    total = sizes.maximum(elements(P.ReduceSum(counts, axes=(0,)))[0], 0)
    ends = P.CumSum(counts, axis=0, exclusive=False, reverse=False)
    # A negative count is sent out of range, so that the run fails.
    ends = where(counts < 0, total + 1, ends)
    # The position rises by one wherever a slice ends, and by more after counts of 0.
    rises = take_add(ones([length], INT64), ends, total + 1)
    rises = P.Slice(rises, sizes_tensor([0]), sizes_tensor([total]), axes=(0,), steps=(1,))
    return P.CumSum(rises, axis=0, exclusive=False, reverse=False)
