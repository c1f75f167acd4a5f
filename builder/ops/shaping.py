"""Operators that rearrange elements."""

import builtins
from collections.abc import Sequence

import numpy as np

from .. import primitives as P
from ..errors import DTypeError, ShapeError
from ..ir import sizes
from ..ir.sizes import Dim, Shape, Size, product
from ..ir.tensor import Tensor, UnknownShape
from ..ir.values import dims_tensor, elements, shape_of, sizes_tensor
from .operands import Axes, Operand, ShapeLike, as_axes, as_axis, as_shape, as_tensor, common
from .raw import constant_op


def _reject_negative(shape: Shape) -> None:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ShapeError(f"the shape {list(shape)} has a negative size. Use sizes of 0 or more.")


def reshape(x: Operand, shape: ShapeLike) -> Tensor:
    """Give the elements of `x` another `shape`, like `numpy.reshape`. One size may be -1."""
    x, target = as_tensor(x), as_shape(shape)
    if x.dims == target:
        return x
    if target.count(-1) == 1:
        others = product(size for size in target if size != -1)
        if others == 0:
            raise ShapeError(
                f"-1 in {list(target)} is ambiguous beside a size of 0. Write that size out."
            )
        target = tuple(x.size // others if size == -1 else size for size in target)
    _reject_negative(target)
    if x.has_rank and sizes.differ(x.size, product(target)):
        raise ShapeError(
            f"cannot reshape {list(x.shape)} to {list(as_shape(shape))}, since the number of "
            "elements must stay the same. Change a size, or write one as -1."
        )
    return P.Reshape(x, sizes_tensor(target))


def view(x: Operand, shape: ShapeLike) -> Tensor:
    """Give the elements of `x` another shape, like `paddle.view`.

    Args:
        x: A Tensor or an array.
        shape: The new sizes, of which one may be -1. Unlike in `reshape`, a 0 copies that size of
            `x`, unless `x` is known to be empty.

    Returns:
        A Tensor with the same elements in the same order.

    Example:
        >>> og.view(np.zeros((2, 3, 4)), [0, -1]).shape
        (2, 12)
    """
    if isinstance(shape, str | type | np.dtype):
        raise DTypeError(f"view takes a shape, not {shape!r}. To convert the values, use astype.")
    x, target = as_tensor(x), as_shape(shape)
    if 0 in target and x.size != 0:
        target = tuple(x.shape[i] if n == 0 and i < x.ndim else n for i, n in enumerate(target))
    return reshape(x, target)


def assume_shape(x: Tensor, dims: Shape | UnknownShape) -> Tensor:
    """x with dims that the caller knows to be its own at run time. Nothing checks that."""
    return x if x.dims == dims else P.Assume(x, dims_tensor(dims))


def given_rank(x: Tensor, rank: int) -> Tensor:
    """x with sizes that are read at run time. The run fails if it has another rank."""
    if x.has_rank:
        return x
    found = elements(reshape(shape_of(x), [rank]))
    return reshape(x, [sizes.maximum(size, 0) for size in found])


def checked_shape(x: Tensor, shape: Shape, what: str) -> Tensor:
    """x, which must have `shape`. Where that is not proven, the file checks it as it runs."""
    if x.has_rank and (x.ndim != len(shape) or any(map(sizes.differ, x.shape, shape))):
        raise ShapeError(f"{what} must have the shape {list(shape)}, and is {x!r}. Reshape it.")
    if x.dims == shape:
        return x
    target = list(shape)
    unproven = [i for i, size in enumerate(x.shape) if size != shape[i]] if x.has_rank else []
    # Reshape compares only the products, and fails on a size under -1.
    for axis in unproven[1:]:
        gap = sizes.maximum(x.shape[axis] - shape[axis], shape[axis] - x.shape[axis])
        target[axis] -= (shape[axis] + 2) * sizes.minimum(gap, 1)
    return assume_shape(P.Reshape(x, sizes_tensor(target), checked=True), shape)


def flatten(x: Operand) -> Tensor:
    """Put all elements of `x` into a vector, row after row, like `numpy.ravel`.

    Args:
        x: A Tensor or an array.

    Returns:
        A Tensor of shape `[x.size]`.

    Example:
        >>> og.flatten([[1, 2], [3, 4]]).tolist()
        [1, 2, 3, 4]
    """
    x = as_tensor(x)
    return reshape(x, [x.size if x.has_rank else elements(constant_op("Size", x)[0])[0]])


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes of `x`, or by default reverse them, like `numpy.transpose`."""
    x = as_tensor(x)
    perm = as_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(perm) != x.ndim:
        raise ShapeError(
            f"{axes} is not a permutation of the {x.ndim} axes of {x!r}. List each axis once."
        )
    return x if perm == tuple(range(x.ndim)) else P.Transpose(x, perm=perm)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes, like `numpy.swapaxes`."""
    x = as_tensor(x)
    perm = list(range(x.ndim))
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    perm[a], perm[b] = b, a
    return transpose(x, perm)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move the axes `source` to the positions `destination`, like `numpy.moveaxis`."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(
            f"moveaxis needs one destination for each of the axes {source}. Give both lists the "
            "same length."
        )
    perm = [axis for axis in range(x.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources, strict=True)):
        perm.insert(to, axis)
    return transpose(x, perm)


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Insert axes of size 1 at the positions `axis` of the result, like `numpy.expand_dims`."""
    x = as_tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, old = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if i in axes else next(old) for i in range(rank)])


def with_rank(x: Tensor, rank: int) -> Tensor:
    """x with leading axes of size 1, up to `rank`."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Drop axes of size 1, like `numpy.squeeze`. Without `axis`, the shape must be static."""
    x = as_tensor(x)
    if axis is None:
        if any(isinstance(size, Size) and not sizes.differ(size, 1) for size in x.shape):
            raise ShapeError(f"a dynamic size of {x!r} may be 1. Give squeeze the axes to drop.")
        axis = [i for i, size in enumerate(x.shape) if size == 1]
    axes = as_axes(axis, x.ndim)
    if any(sizes.differ(x.shape[i], 1) for i in axes):
        raise ShapeError(
            f"cannot squeeze axes {list(axes)} of {x!r}: their sizes must be 1. To keep one slice "
            "of an axis, index it."
        )
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])


def broadcast_to(x: Operand, shape: ShapeLike) -> Tensor:
    """Repeat axes of size 1, and add leading ones, to reach `shape`, like `numpy.broadcast_to`."""
    x, target = as_tensor(x), as_shape(shape)
    if x.dims == target:
        return x
    _reject_negative(target)
    pairs = list(zip(x.shape[::-1], target[::-1], strict=False))
    if x.ndim > len(target) or any(sizes.differ(a, b) and sizes.differ(a, 1) for a, b in pairs):
        raise ShapeError(
            f"cannot broadcast {list(x.shape)} to {list(target)}. Counted from the last axis, each "
            "size must be 1 or that of the target. Add axes first, as in x[:, None]."
        )
    return P.Expand(x, sizes_tensor(target))


def broadcast_arrays(*operands: Tensor) -> list[Tensor]:
    shape = sizes.broadcast_shapes(*(operand.shape for operand in operands))
    return [broadcast_to(operand, shape) for operand in operands]


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join `tensors` along an existing axis, like `numpy.concatenate`."""
    if not isinstance(tensors, Sequence | np.ndarray) or not len(tensors):
        raise ShapeError(
            "concatenate needs a list of one or more Tensors. Pass them together, as in "
            "concatenate([a, b])."
        )
    parts = common(*tensors)
    axis = as_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else P.Concat(*parts, axis=axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join `tensors` of one shape along a new axis, like `numpy.stack`."""
    if not isinstance(tensors, Sequence | np.ndarray) or not len(tensors):
        raise ShapeError(
            "stack needs a list of one or more Tensors. Pass them together, as in stack([a, b])."
        )
    return concatenate([expand_dims(part, axis) for part in common(*tensors)], axis)


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along `axis`, or along all axes, like `numpy.flip`."""
    x = as_tensor(x)
    axes = tuple(sorted(i for i in as_axes(axis, x.ndim) if x.shape[i] != 1))
    return P.Flip(x, axes=axes) if axes else x


def interleave(first: Sequence[Dim], second: Sequence[Dim]) -> Shape:
    return tuple(size for pair in zip(first, second, strict=True) for size in pair)


def tile(x: Operand, reps: ShapeLike) -> Tensor:
    """Repeat the whole of `x` along each axis, `reps` times, like `numpy.tile`."""
    x, counts = as_tensor(x), as_shape(reps)
    _reject_negative(counts)
    rank = builtins.max(x.ndim, len(counts))
    x, counts = with_rank(x, rank), (1,) * (rank - len(counts)) + counts
    spaced: list[Dim] = []
    repeated: list[Dim] = []
    for count, size in zip(counts, x.shape, strict=True):
        spaced += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    shape = [count * size for count, size in zip(counts, x.shape, strict=True)]
    return reshape(broadcast_to(reshape(x, spaced), repeated), shape)
