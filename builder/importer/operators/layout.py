"""Operators that make constants, read shapes and move elements.

Axes may come at run time, as long as their number is static.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ... import primitives as P
from ...dtypes import FLOAT32, INT64, Array, is_integer
from ...files.storage import ArrayStorage
from ...ir import sizes
from ...ir.sizes import Dim, Shape, at_least, product
from ...ir.tensor import Tensor
from ...ir.values import elements, known_array, known_ints, shape_of, sizes_tensor
from ...limits import MAX_SHAPE_LENGTH
from ..registry import NodeInfo, Unsupported, constant_ops, importer

constant_ops("EyeLike NonZero")

_LARGEST = 2**31 - 1, 2**63 - 1


def by_axis(values: Tensor, axes: Tensor | None, defaults: Sequence[Dim]) -> Shape:
    """One size for each axis: its entry in `values` if `axes` names it, and else its default."""
    rank = len(defaults)
    static = tuple(range(len(elements(values)))) if axes is None else known_ints(axes)
    if static is not None:
        return P.replace_axes(tuple(defaults), ops.as_axes(static, rank), elements(values))
    assert axes is not None
    spread = ops.overwrite_along(
        sizes_tensor(defaults), ops.as_index(axes, "axes"), ops.astype(values, INT64), 0
    )
    return elements(spread)


def _has_static_length(shape: Tensor) -> bool:
    return shape.has_rank and isinstance(shape.size, int)


def _natural_sizes(shape: Tensor) -> Shape:
    """The elements of a tensor that must not be negative, as sizes known not to be."""
    if not _has_static_length(shape):
        raise Unsupported("the length of its shape input is dynamic, so its rank is unknown.")
    return tuple(sizes.maximum(size, 0) for size in elements(shape))


def _like_raw(
    op_type: str, x: Tensor, *others: Tensor | None, rank: int | None, **attrs: Any
) -> Tensor:
    """x in the shape that an operator which only reshapes gives it at run time."""
    (raw,) = ops.constant_op(op_type, x, *others, **attrs)
    if not raw.has_rank and rank is not None:
        found = ops.assume_shape(shape_of(raw), (rank,))
        return ops.reshape(x, _natural_sizes(found))
    return P.Reshape(x, shape_of(raw))


@importer("Constant", keep=False)
def _constant(**attrs: Any) -> Tensor:
    ((name, value),) = attrs.items()
    if name == "sparse_value":
        raise Unsupported("it is sparse.")
    dtypes: dict[str, Any] = {"float": FLOAT32, "int": INT64, "string": np.dtype(object)}
    array: Array = value if name == "value" else np.array(value, dtypes[name[6:].rstrip("s")])
    return P.Constant(storage=ArrayStorage(array))


@importer("Shape", keep=False)
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return sizes_tensor(x.shape[start:end]) if x.has_rank else shape_of(x)[start:end]


@importer("Size", keep=False)
def _size(x: Tensor) -> Tensor | None:
    return sizes_tensor([x.size], scalar=True) if x.has_rank else None


@importer("ConstantOfShape", keep=False)
def _constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor | None:
    fill = ops.constant(np.float32(0) if value is None else value.reshape(()))
    if shape.node.op is P.RuntimeShape:
        return P.Expand(fill, shape)
    return ops.broadcast_to(fill, _natural_sizes(shape)) if _has_static_length(shape) else None


@importer("Range", keep=False)
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (ops.reshape(each, []) for each in (start, limit, delta))
    step = known_array(delta)
    if is_integer(start.dtype) and step is not None:
        return ops.arange(start, limit, int(step), start.dtype)
    dtype = start.dtype
    start, limit, delta = map(ops.widened, (start, limit, delta))
    count = ops.constant_op("Range", start, limit, delta)[0].size
    return ops.astype(start + ops.astype(ops.iota(count), start.dtype) * delta, dtype)


@importer("Reshape", keep=False)
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    if shape.node.op is P.RuntimeShape:
        return P.Reshape(x, shape)
    if not _has_static_length(shape):
        return _like_raw("Reshape", x, shape, rank=None, allowzero=allowzero)
    target = elements(shape)
    # A symbolic size that turns out to be 0 is taken to mean 0, as the model's author did, and
    # not "copy this dim".
    is_plain = all(isinstance(size, int) or _is_computed_from_dims(size) for size in target)
    if is_plain and (x.has_rank or not {0, -1} & set(target)):
        copied = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(target)]
        return ops.reshape(x, copied)
    reshaped = _like_raw("Reshape", x, shape, rank=len(target), allowzero=allowzero)
    stated = zip(target, reshaped.shape, strict=True)
    return ops.assume_shape(reshaped, tuple(n if at_least(n, 1) else own for n, own in stated))


def _is_computed_from_dims(size: Dim) -> bool:
    if at_least(size, 0):
        return True
    return not at_least(-1, size) and all(leaf.is_dim for leaf in sizes.leaves_of([size]))


@importer("Flatten", keep=False)
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not x.has_rank:
        return _like_raw("Flatten", x, rank=2, axis=axis)
    return ops.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@importer("Squeeze", keep=False)
def _squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or axes.dims == (0,):
        is_known = x.has_rank and all(size == 1 or sizes.differ(size, 1) for size in x.shape)
        return ops.squeeze(x) if is_known else _like_raw("Squeeze", x, rank=None)
    static = known_ints(axes)
    if static is not None and x.has_rank:
        return ops.squeeze(x, static)
    rank = x.ndim - int(axes.size) if x.has_rank and _has_static_length(axes) else None
    return _like_raw("Squeeze", x, axes, rank=rank)


@importer("Unsqueeze", keep=False)
def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    static = known_ints(axes)
    if static is not None and x.has_rank:
        return ops.expand_dims(x, static)
    rank = x.ndim + int(axes.size) if x.has_rank and _has_static_length(axes) else None
    return _like_raw("Unsqueeze", x, axes, rank=rank)


@importer("Transpose", keep=False)
def _transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@importer("Expand", keep=False)
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    if shape.node.op is P.RuntimeShape and x.dims == ():
        return P.Expand(x, shape)
    target = elements(shape) if _has_static_length(shape) else _natural_sizes(shape)
    target = tuple(n if _is_computed_from_dims(n) else sizes.maximum(n, 0) for n in target)
    return ops.broadcast_to(x, sizes.broadcast_shapes(x.shape, target))


@importer("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, _natural_sizes(ops.assume_shape(repeats, (x.ndim,))))


@importer("Concat", keep=False)
def _concat(*parts: Tensor, axis: int) -> Tensor:
    is_shape = all(p.dtype == INT64 and p.has_rank and p.ndim == 1 for p in parts)
    length = sum(part.size for part in parts) if is_shape else None
    # What is known of a shape stays known beside what is not.
    if isinstance(length, int) and length <= MAX_SHAPE_LENGTH:
        known = [part.value is not None for part in parts]
        if any(known) and not all(known):
            return sizes_tensor(size for part in parts for size in elements(part))
    # ONNX Runtime lets an empty vector join tensors of any rank.
    filled = [part for part in parts if part.dims != (0,)] or parts
    joined, first = ops.concatenate(filled, axis), filled[0]
    # Export writes a short broadcast as copies.
    is_copies = len(filled) > 1 and first.value is None and all(part is first for part in filled)
    if is_copies and first.has_rank and first.shape[axis] == 1:
        return ops.broadcast_to(first, joined.shape)
    return joined


@importer("Split")
def _split(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: NodeInfo,
) -> list[Tensor]:
    count, size = len(node.outputs), x.shape[axis]
    if lengths is not None and lengths.dims != (0,):
        return ops.split_lengths(x, _natural_sizes(ops.assume_shape(lengths, (count,))), axis)
    piece = sizes.ceildiv(size, count)
    return ops.split_lengths(x, [*[piece] * (count - 1), size - piece * (count - 1)], axis)


def _slice_end(stop: Dim, step: Dim, length: Dim) -> Dim | None:
    """To ONNX Runtime the largest int32 or int64 means "to the end", also going backwards."""
    if isinstance(stop, int):
        return None if stop in _LARGEST else stop
    if all(leaf.is_dim for leaf in sizes.leaves_of([stop])):
        return stop
    end = ops.as_tensor(stop)
    is_open = ((end == _LARGEST[0]) | (end == _LARGEST[1])) & (ops.as_tensor(step) < 0)
    return elements(ops.where(is_open, -1 - length, end))[0]


def _filled(values: Tensor, count: int, default: int) -> Tensor:
    """A vector whose length is dynamic, with entries that leave the other axes as they are."""
    if _has_static_length(values):
        return values
    defaults = ops.constant([default] * count, INT64)
    return ops.narrow(ops.concatenate([ops.astype(values, INT64), defaults]), 0, 0, count)


@importer("Slice", keep=False)
def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    rank, to_end = x.ndim, 2**63 - 1
    if axes is None or _has_static_length(axes):
        count = int(min(rank, sizes.bounds((starts if axes is None else axes).size)[1]))
        starts, ends = _filled(starts, count, 0), _filled(ends, count, to_end)
        steps = None if steps is None else _filled(steps, count, 1)
    first, last = by_axis(starts, axes, [0] * rank), by_axis(ends, axes, [to_end] * rank)
    strides = (1,) * rank if steps is None else by_axis(steps, axes, [1] * rank)
    windows = {}
    for axis, (start, stop, step) in enumerate(zip(first, last, strides, strict=True)):
        if isinstance(step, int) and step > 0:
            windows[axis] = ops.slice_window(x.shape[axis], start, stop, step)
        else:
            # Unlike Python, ONNX moves a start before the first element onto it.
            start = sizes.maximum(start, -x.shape[axis]) if start != -1 else start
            x = ops.slice_axis(x, axis, start, _slice_end(stop, step, x.shape[axis]), step)
    if x.dtype == INT64 and rank == 1 and isinstance(x.size, int) and x.size <= MAX_SHAPE_LENGTH:
        # One entry of what may be a shape is the same size wherever it is read.
        position, length, _ = windows.get(0, (None, None, None))
        if isinstance(position, int) and length == 1:
            return sizes_tensor([elements(x)[position]])
    return ops.narrow_axes(x, windows)


@importer("Pad")
def _pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    count = x.ndim if axes is None else int(axes.size)
    amounts = elements(ops.assume_shape(pads, (2 * count,)))
    before = by_axis(sizes_tensor(amounts[:count]), axes, [0] * x.ndim)
    after = by_axis(sizes_tensor(amounts[count:]), axes, [0] * x.ndim)
    widths, windows = [], {}
    for axis, pair in enumerate(zip(before, after, strict=True)):
        widths.append([sizes.maximum(amount, 0) for amount in pair])
        low, high = (added - amount for added, amount in zip(widths[-1], pair, strict=True))
        windows[axis] = (low, x.shape[axis] - low - high, 1)
    fill: Any = 0 if value is None or value.dims == (0,) else ops.reshape(value, [])
    if mode == "constant":
        # Cropping last lets a negative pad reach into what the other side added.
        padded = ops.pad(x, widths, mode, fill)
        return ops.narrow_axes(
            padded,
            {a: (low, x.shape[a] + before[a] + after[a], 1) for a, (low, _, _) in windows.items()},
        )
    return ops.pad(ops.narrow_axes(x, windows), widths, mode)


@importer("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else ops.reshape(k, []))
