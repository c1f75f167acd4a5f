"""Slicing, padding and splitting.

The Slice primitive takes a start, a length and a positive static step, all within bounds, and Pad
is its adjoint. Python's negative and clamped bounds are turned into that form here, by arithmetic
on sizes. A negative step flips the axis first. A dynamic step is a gather, and so is padding in any
mode but "constant".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import primitives as P
from ..dtypes import BOOL
from ..errors import ShapeError
from ..ir import sizes
from ..ir.node import scope
from ..ir.sizes import Dim, Size, at_least
from ..ir.tensor import Tensor
from ..ir.values import elements, sizes_tensor, written_out
from .arithmetic import minimum, where
from .creation import iota
from .gather import take
from .operands import Axes, Operand, ShapeLike, as_axis, as_shape, as_size, as_tensor, common
from .shaping import broadcast_to, concatenate, flatten, flip, reshape

# Exporters write "to the end" as a number near the limit of int64.
_FAR = 2**62
_MOST_SIZES_IN_A_SUM = 16


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    """`length` elements from `start`, which the caller knows to lie within bounds."""
    return narrow_axes(x, {as_axis(axis, x.ndim): (start, length, step)})


def narrow_axes(x: Tensor, windows: Mapping[int, tuple[Dim, Dim, int]]) -> Tensor:
    """`narrow` along several axes, each with its (start, length, step)."""
    cuts = {axis: cut for axis, cut in sorted(windows.items()) if cut != (0, x.shape[axis], 1)}
    if not cuts:
        return x
    starts, lengths, steps = zip(*cuts.values(), strict=True)
    return P.Slice(x, sizes_tensor(starts), sizes_tensor(lengths), axes=tuple(cuts), steps=steps)


def embed_axes(x: Tensor, windows: Mapping[int, tuple[Dim, Dim, int]]) -> Tensor:
    """The adjoint of `narrow_axes`: x among zeros, by (start, total length, step) for each axis."""
    pads = {axis: pad for axis, pad in sorted(windows.items()) if pad != (0, x.shape[axis], 1)}
    if not pads:
        return x
    starts, totals, steps = zip(*pads.values(), strict=True)
    return P.Pad(x, sizes_tensor(starts), sizes_tensor(totals), axes=tuple(pads), steps=steps)


def _position(index: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    """A slice bound, counted from the end if it is negative, and clamped."""
    if isinstance(index, int) and abs(index) >= _FAR:
        return high if index > 0 else low
    if at_least(-1, index):
        index = index + length
    elif not at_least(index, 0):
        index = index + length * sizes.minimum(sizes.maximum(-index, 0), 1)
    return sizes.minimum(sizes.maximum(index, low), high)


def slice_axis(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim = 1) -> Tensor:
    """x[start:stop:step] along one axis, with Python's meaning. All three may be symbolic."""
    length = x.shape[axis]
    if step == 0:
        raise ShapeError("the step of a slice cannot be 0. Leave it out to take every element.")
    if not isinstance(step, int):
        return _slice_with_dynamic_step(x, axis, start, stop, step)
    if step < 0:
        # Position p of x is position -1 - p of the flipped x, counting from the other end.
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        return slice_axis(flip(x, axis), axis, start, stop, -step)
    return narrow(x, axis, *slice_window(length, start, stop, step))


def slice_window(
    length: Dim, start: Dim | None, stop: Dim | None, step: int
) -> tuple[Dim, Dim, int]:
    """The (start, length, step) of a slice with a positive step."""
    first = 0 if start is None else _position(start, length, 0, length)
    last = length if stop is None else _position(stop, length, 0, length)
    # A start past the end gives nothing either way, and unclamped it keeps the size simple.
    is_plain = isinstance(start, int) and 0 <= start < _FAR
    count = sizes.ceildiv(sizes.maximum(last - (start if is_plain else first), 0), step)  # type: ignore[operator]
    if scope.traces and isinstance(start, Size) and isinstance(stop, Size):
        width = written_out(stop - start)
        if at_least(width, 0):
            # This changes no value. It shows a loop's derivative how much room each step needs.
            most = sizes.bounds(width)[1]
            width = int(most) if math.isfinite(most) else width
            count = sizes.minimum(count, sizes.ceildiv(width, step))
    return first, count, 1 if count in (0, 1) else step


def _slice_with_dynamic_step(
    x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim
) -> Tensor:
    length = x.shape[axis]
    backwards = as_tensor(step) < 0

    def bound(index: Dim | None, forwards_default: Dim, backwards_default: Dim) -> Tensor:
        if index is None:
            return where(backwards, backwards_default, forwards_default)
        value = as_tensor(index)
        value = where(value < 0, minimum(value, 0) + length, value)
        shift = backwards.astype("int64")
        return value.clip(-shift, length - shift)

    first, last, stride = bound(start, 0, length - 1), bound(stop, length, -1), as_tensor(step)
    count = sizes.maximum(elements(-((first - last) // stride))[0], 0)
    return take(x, first + iota(count) * stride, axis)


def _pad_index(length: Dim, before: Dim, after: Dim, mode: str) -> Tensor:
    position = iota(length + before + after) - before
    if mode == "edge":
        return position.clip(0, length - 1)
    if mode == "wrap":
        return position % length
    period = sizes.maximum(2 * length - 2, 1)
    folded = position % period
    return minimum(folded, period - folded)


def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: Operand = 0) -> Tensor:
    """Add a margin around `x`, like `numpy.pad`.

    `pad_width` is one size, one pair `(before, after)`, or a pair for each axis. `mode` is
    "constant", "edge", "reflect" or "wrap".
    """
    x = as_tensor(x)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ShapeError(f"pad has no mode {mode!r}. Use constant, edge, reflect or wrap.")
    pad_width = pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width
    nested = isinstance(pad_width, Sequence) and all(isinstance(p, Sequence) for p in pad_width)
    widths = [as_shape(pair) for pair in (pad_width if nested else [pad_width])]
    widths = [pair * 2 if len(pair) == 1 else pair for pair in widths]
    widths = widths * x.ndim if len(widths) == 1 else widths
    if len(widths) != x.ndim or any(len(p) != 2 or any(at_least(-1, n) for n in p) for p in widths):
        raise ShapeError(
            f"pad needs a pair of sizes of 0 or more for each axis of {x!r}. Write them as in [(1, "
            "1), (0, 2)], or give one size for all."
        )
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            if (before, after) != (0, 0):
                if x.shape[axis] == 0:
                    raise ShapeError(
                        f"the {mode} mode cannot pad an empty axis of {x!r}. Use the mode "
                        "'constant'."
                    )
                x = take(x, _pad_index(x.shape[axis], before, after, mode), axis)
        return x
    windows = {i: (lo, x.shape[i] + lo + hi, 1) for i, (lo, hi) in enumerate(widths)}
    if isinstance(constant_values, int | float) and constant_values == 0:
        return embed_axes(x, windows)
    inside = as_tensor(True)
    for axis, (start, total, _) in windows.items():
        if total != x.shape[axis]:
            position = iota(total, axis, x.ndim)
            inside = inside & (position >= start) & (position < start + x.shape[axis])
    return where(inside, embed_axes(x, windows), constant_values)


def split_lengths(x: Tensor, lengths: Sequence[Dim], axis: int) -> list[Tensor]:
    """Consecutive pieces whose lengths the caller knows to add up."""
    if len(sizes.atoms_of(lengths)) > _MOST_SIZES_IN_A_SUM and len(lengths) > _MOST_SIZES_IN_A_SUM:
        # Each start is a sum of all lengths before it. Cutting in stages keeps those sums short.
        count = -(-len(lengths) // _MOST_SIZES_IN_A_SUM)
        groups = [lengths[first : first + count] for first in range(0, len(lengths), count)]
        parts = zip(split_lengths(x, list(map(sizes.total, groups)), axis), groups, strict=True)
        return [piece for part, group in parts for piece in split_lengths(part, group, axis)]
    pieces = []
    start: Dim = 0
    for length in lengths:
        pieces.append(narrow(x, axis, start, length))
        start += length
    return pieces


def split(x: Operand, indices_or_sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """Split `x` into equal sections, or at the given positions, like `numpy.split`."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if isinstance(indices_or_sections, Sequence):
        cuts = [as_size(index) for index in indices_or_sections]
        bounds = zip([None, *cuts], [*cuts, None], strict=True)
        return [slice_axis(x, axis, start, stop) for start, stop in bounds]
    sections, length = indices_or_sections, x.shape[axis]
    if sections <= 0 or (isinstance(length, int) and length % sections):
        raise ShapeError(
            f"cannot split a size of {length} into {sections} equal sections. Pass the positions "
            "to split at instead, as a list."
        )
    # Reshaping fails at run time where a dynamic size does not divide.
    piece = length // sections
    grouped = x.reshape(*x.shape[:axis], sections, piece, *x.shape[axis + 1 :])
    return [take(grouped, section, axis) for section in range(sections)]


def unstack(x: Operand, axis: int = 0) -> list[Tensor]:
    """Split `x` into its slices along `axis`, like `numpy.unstack`. That size must be static."""
    x = as_tensor(x)
    count = x.shape[as_axis(axis, x.ndim)]
    if not isinstance(count, int):
        raise ShapeError(
            f"unstack needs a static size on axis {axis} of {x!r}. Reshape it to one, or use scan."
        )
    return [take(x, position, axis) for position in range(count)]


def roll(x: Operand, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Move the elements `shift` places on along `axis`, wrapping round, like `numpy.roll`."""
    x, shifts = as_tensor(x), as_shape(shift)
    if axis is None:
        return reshape(roll(flatten(x), sum(shifts), 0), x.shape)
    axes = list(axis) if isinstance(axis, Sequence) else [axis] * len(shifts)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if len(shifts) != len(axes):
        raise ShapeError(f"roll needs one shift, or one for each of the axes {axis}.")
    for each, places in zip(axes, shifts, strict=True):
        length = x.shape[as_axis(each, x.ndim)]
        wrapped = places % sizes.maximum(length, 1)
        x = concatenate(split_lengths(x, [length - wrapped, wrapped], each)[::-1], each)
    return x


def diff(
    x: Operand,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """Subtract each element from the next along `axis`, `n` times over, like `numpy.diff`."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if not isinstance(n, int) or n < 0:
        raise ShapeError(f"n of diff must be an int of 0 or more, not {n!r}.")
    if n == 0:
        return x
    edge = P.replace_axes(x.shape, [axis], [1])
    parts = common(*(part for part in (prepend, x, append) if part is not None))
    x = concatenate([broadcast_to(part, edge) if part.ndim == 0 else part for part in parts], axis)
    for _ in range(n):
        length = sizes.maximum(x.shape[axis] - 1, 0)
        later, earlier = narrow(x, axis, x.shape[axis] - length, length), narrow(x, axis, 0, length)
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x
