"""Convolution as matrix products with its patches, for where Conv has no kernel or no quick one."""

import functools
import math
from collections.abc import Callable

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.sizes import Dim, Shape, product
from ....builder.ir.tensor import Tensor
from ....builder.primitives import Window
from ..rewriter import current

# In times the image and the result together: what all patches may hold, and else those of a part.
_MOST_COPIES, _COPIES_IN_PART = 8, 2
_MOST_UNROLLED = 16
# A narrower matrix product is slow.
_LEAST_COLUMNS = 48
# In times the width of the filter. On wider images too much of the product of two rows is wasted.
_WIDEST_ROW = 24


def padded_shape(image: Shape, window: Window) -> Shape:
    return tuple(n + lo + hi for n, lo, hi in zip(image, window.before, window.after, strict=True))


def padded(x: Tensor, window: Window, first_axis: int) -> Tensor:
    spatial = enumerate(zip(window.before, window.after, strict=True), first_axis)
    return ops.embed_axes(x, {i: (low, low + x.shape[i] + high, 1) for i, (low, high) in spatial})


def _taps_in_part(w_shape: Shape, window: Window) -> int:
    outputs, inputs = w_shape[0] // window.groups, w_shape[1]
    widening = outputs // max(inputs, 1) if type(outputs) is type(inputs) is int else 1
    in_a_copy = math.prod(window.strides) + widening
    taps, usual = product(w_shape[2:]), in_a_copy * _COPIES_IN_PART
    if current().target.has_dynamic_filters:
        return in_a_copy * _MOST_COPIES if sizes.at_least(_MOST_COPIES * in_a_copy, taps) else usual
    if not isinstance(taps, int) or not isinstance(inputs, int):
        return usual
    # Where patches stand in for a Conv, they should take about as little memory as that.
    needed = math.ceil(max(_LEAST_COLUMNS / max(inputs, 1), taps / _MOST_UNROLLED))
    return min(usual, max(in_a_copy // 2, needed))


def is_one_part(w_shape: Shape, window: Window) -> bool:
    return sizes.at_least(_taps_in_part(w_shape, window), product(w_shape[2:]))


def _sum_over_taps(
    part: Callable[[Dim, Dim], Tensor],
    w_shape: Shape,
    window: Window,
    like: Tensor,
    side_by_side: bool = False,
) -> Tensor:
    """The sum of `part(first tap, number of taps)`, since all patches at once may not fit.

    With `side_by_side`, each part has its own taps along axis 1.
    """
    taps, most = product(w_shape[2:]), _taps_in_part(w_shape, window)
    count = sizes.ceildiv(taps, most)

    def numbered(i: Dim) -> Tensor:
        return part(i * most, sizes.maximum(sizes.minimum(most, taps - i * most), 0))

    def placed(found: Tensor, i: Dim) -> Tensor:
        return ops.embed_axes(found, {1: (i * most, taps, 1)}) if side_by_side else found

    def step(i: Tensor, total: Tensor) -> list[Tensor]:
        return [total + placed(numbered(ops.as_size(i)), ops.as_size(i))]

    if isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
        parts = list(map(numbered, range(count)))
        return ops.concatenate(parts, 1) if side_by_side else functools.reduce(P.Add, parts)
    return ops.fori_loop(count, step, [ops.zeros(placed(part(0, 1), 0).shape, like.dtype)])[0]


def _offsets(x_shape: Shape, w_shape: Shape, y_shape: Shape, window: Window) -> list[Tensor]:
    """The flat offsets into the padded image: of each tap, and of each position."""
    image = padded_shape(x_shape[2:], window)

    def offsets(counts: Shape, steps: tuple[int, ...]) -> Tensor:
        total = ops.zeros([], "int64")
        for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
            total = total + ops.iota(count, axis, len(counts)) * (step * product(image[axis + 1 :]))
        return ops.flatten(total)

    return [offsets(w_shape[2:], window.dilations), offsets(y_shape[2:], window.strides)]


def _kernel_matrices(w: Tensor, groups: int, first: Dim, count: Dim) -> Tensor:
    taps = ops.narrow(ops.reshape(w, [*w.shape[:2], product(w.shape[2:])]), 2, first, count)
    return ops.reshape(taps, [groups, w.shape[0] // groups, w.shape[1] * count])


def conv(y_shape: Shape, x: Tensor, w: Tensor, window: Window) -> Tensor:
    image = padded(x, window, 2)
    pixels = ops.reshape(image, [*x.shape[:2], product(image.shape[2:])])
    taps, places = _offsets(x.shape, w.shape, y_shape, window)

    def part(first: Dim, count: Dim) -> Tensor:
        patches = ops.take(pixels, ops.narrow(taps, 0, first, count)[:, None] + places, 2)
        patches = ops.reshape(patches, [x.shape[0], window.groups, w.shape[1] * count, places.size])
        return P.MatMul(_kernel_matrices(w, window.groups, first, count), patches)

    return ops.reshape(_sum_over_taps(part, w.shape, window, x), y_shape)


def conv_input(x_shape: Shape, y: Tensor, w: Tensor, window: Window) -> Tensor:
    image, groups = padded_shape(x_shape[2:], window), window.groups
    taps, places = _offsets(x_shape, w.shape, y.shape, window)
    rows = ops.reshape(y, [y.shape[0], groups, y.shape[1] // groups, places.size])

    def part(first: Dim, count: Dim) -> Tensor:
        index = ops.narrow(taps, 0, first, count)[:, None] + places
        patches = P.MatMul(_kernel_matrices(w, groups, first, count).mT, rows)
        return ops.take_add(
            ops.reshape(patches, x_shape[:2] + index.shape), index, product(image), 2
        )

    whole = ops.reshape(_sum_over_taps(part, w.shape, window, y), x_shape[:2] + image)
    margins = enumerate(zip(window.before, x_shape[2:], strict=True), 2)
    return ops.narrow_axes(whole, {axis: (before, n, 1) for axis, (before, n) in margins})


def conv_kernel(w_shape: Shape, x: Tensor, y: Tensor, window: Window) -> Tensor:
    """Channels come last, so that Gather copies long runs."""
    (batch, channels, *_), (outputs, inputs, *_), groups = x.shape, w_shape, window.groups
    pixels = padded(ops.moveaxis(x, 1, -1), window, 1)
    pixels = ops.reshape(pixels, [batch, product(pixels.shape[1:-1]), channels])
    taps, places = _offsets(x.shape, w_shape, y.shape, window)
    terms = batch * places.size

    def part(first: Dim, count: Dim) -> Tensor:
        patches = ops.take(pixels, places[:, None] + ops.narrow(taps, 0, first, count), 1)
        patches = ops.reshape(patches, [terms, count, groups, inputs])
        if groups > 1 and outputs == groups and inputs == 1:
            weighted = patches * ops.reshape(ops.moveaxis(y, 1, -1), [terms, 1, groups, 1])
            found = ops.swapaxes(ops.sum(weighted, 0), 0, 1)
        else:
            patches = ops.reshape(ops.moveaxis(patches, 2, 0), [groups, terms, count * inputs])
            rows = ops.reshape(ops.swapaxes(y, 0, 1), [groups, outputs // groups, terms])
            # A product of two matrices may have no terms on any provider.
            pair = [ops.squeeze(t, 0) for t in (rows, patches)] if groups == 1 else [rows, patches]
            found = ops.reshape(P.MatMul(*pair), [outputs, count, inputs])
        return found

    return ops.reshape(_sum_over_taps(part, w_shape, window, x, side_by_side=True).mT, w_shape)


def suits_rows(w_shape: Shape, x_shape: Shape, window: Window) -> bool:
    is_depthwise = len(w_shape) == 4 and w_shape[:2] == (window.groups, 1)
    if not is_depthwise or not sizes.is_static([*w_shape, x_shape[3]]):
        return False
    return sizes.at_least(_WIDEST_ROW * w_shape[3], x_shape[3])


def depthwise_kernel(w_shape: Shape, x: Tensor, y: Tensor, window: Window) -> Tensor:
    """For each row of taps, every column of y times every column of x. A tap sums one diagonal."""
    batch, channels, height, width = y.shape
    image, terms = ops.swapaxes(padded(x, window, 2), 0, 1), batch * height
    columns = ops.reshape(ops.swapaxes(y, 0, 1), [channels, terms, width]).mT
    starts = ops.iota(w_shape[3], 0, 2) * window.dilations[1]
    diagonals = starts + ops.iota(width) * (image.shape[3] + window.strides[1])
    found = []
    for tap in range(int(w_shape[2])):
        rows = ops.narrow_axes(image, {2: (tap * window.dilations[0], height, window.strides[0])})
        products = P.MatMul(columns, ops.reshape(rows, [channels, terms, image.shape[3]]))
        flat = ops.reshape(products, [channels, width * image.shape[3]])
        found.append(ops.sum(ops.take(flat, diagonals, 1), 2))
    return ops.reshape(ops.stack(found, 1), w_shape)
