"""The three bilinear forms of convolution."""

from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT64
from ....builder.ir import sizes
from ....builder.ir.sizes import Shape, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import sizes_tensor
from ....builder.primitives import Window
from ..kernel import kernel
from ..rewriter import Rules, current
from ..tables import in_derivative, is_for_cpu
from . import patches
from .square_weights import own_filters

RULES = Rules()
lowering = RULES.register

# In channels. Conv copies its patches in runs of this length, and short runs are slow.
_WIDEST_BUNDLE = 8


def _attributes(window: Window, kernel_shape: Shape) -> dict[str, Any]:
    attrs = {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.before + window.after,
        "group": window.groups,
    }
    return {**attrs, "kernel_shape": kernel_shape} if sizes.is_static(kernel_shape) else attrs


def _lacks_kernel(x: Tensor) -> bool:
    return x.dtype == FLOAT64 and not current().target.has_float64_conv


def _cannot_be_folded(x: Tensor, w: Tensor) -> bool:
    """As for the mask of the elements that some window uses."""
    return in_derivative() and not (current().target.folds_constants or x.is_fed or w.is_fed)


def _regrouped(x: Tensor, axis: int, groups: int, width: int) -> Tensor:
    """Each group of channels cut to `width`, or filled up with zeros."""
    split = ops.reshape(x, [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])
    resized = ops.narrow_axes if sizes.at_least(split.shape[axis + 1], width) else ops.embed_axes
    split = resized(split, {axis + 1: (0, width, 1)})
    return ops.reshape(split, P.replace_axes(x.shape, [axis], [groups * width]))


@lowering(P.Conv)
def _conv(y: Tensor, x: Tensor, w: Tensor, window: Window) -> Tensor:
    if _lacks_kernel(x) or _cannot_be_folded(x, w):
        return patches.conv(y.shape, x, w, window)
    groups, filters = window.groups, w.shape[0] // window.groups
    if groups > 1 and isinstance(filters, int) and filters > 4 and filters % 4:
        # WebGPU takes up to four filters at a time, and is wrong where those span two groups.
        filled = P.Conv(x, _regrouped(w, 0, groups, filters + -filters % 4), window=window)
        return _regrouped(filled, 1, groups, filters)
    may_fit = product(w.shape[2:]) == 1 or not any(map(sizes.differ, x.shape[2:], w.shape[2:]))
    if groups == 1 and may_fit and any(window.after) and not any(window.before):
        # WebGPU takes such a Conv for a matrix product, and overlooks the margins at the ends.
        # A Pad would be fused into it again, so one more row is computed, and dropped.
        early = window._replace(before=(window.strides[0], *window.before[1:]))
        return ops.narrow(P.Conv(x, w, window=early), 2, 1, y.shape[2])
    w = own_filters(w, groups, is_transposed=False)
    return kernel("Conv", x, w, shape=y.shape, **_attributes(window, w.shape[2:]))


def _mirrored(w: Tensor, groups: int) -> Tensor:
    """The kernel turned round, with the input and output channels of each group exchanged."""
    outputs, inputs, *taps = w.shape
    if groups == 1 and w.node.op is P.Weight:
        # The runtime folds these nodes when it loads the file, and holds the result of each.
        return ops.flip(ops.swapaxes(w, 0, 1), range(2, w.ndim))
    flat = ops.reshape(w, [groups, outputs // groups, inputs * product(taps)])
    # Flipping the last axis is slow, which counts where the kernel is fed, as in training.
    by_tap = ops.reshape(flat.mT, [groups * inputs, product(taps), outputs // groups])
    return ops.reshape(ops.flip(by_tap, 1).mT, [groups * inputs, outputs // groups, *taps])


def _conv_input_by_slices(shape: Shape, y: Tensor, w: Tensor, window: Window) -> Tensor:
    """WebGPU's ConvTranspose stops at two dimensions, and the CPU's is slow beyond them.

    So each slice of y becomes a sample, and each tap in depth a channel. Then those are added up.
    """
    (batch, channels, depth, *plane), taps, slices = shape, w.shape[2], y.shape[2]
    flat = Window(
        window.strides[1:], window.dilations[1:], window.before[1:], window.after[1:], window.groups
    )
    parts = P.ConvInput(
        ops.reshape(ops.swapaxes(y, 1, 2), [batch * slices, y.shape[1], *y.shape[3:]]),
        ops.reshape(w, [w.shape[0], w.shape[1] * taps, *w.shape[3:]]),
        sizes_tensor([batch * slices, channels * taps, *plane]),
        window=flat,
    )
    parts = ops.reshape(parts, [batch, slices, channels, taps, product(plane)])
    step, dilation, before = window.strides[0], window.dilations[0], window.before[0]
    padded = before + depth + window.after[0]
    if isinstance(taps, int):
        first, *others = (
            ops.embed_axes(ops.narrow(parts, 3, tap, 1), {1: (tap * dilation, padded, step)})
            for tap in range(taps)
        )
        total = sum(others, first)
    else:
        places = ops.expand_dims(ops.iota(slices) * step, 1) + ops.iota(taps) * dilation
        rows, length = ops.swapaxes(parts, 2, 3), sizes_tensor([padded])
        total = P.TakeAdd(rows, places, length, axis=1, ordered=False)
    total = ops.narrow(total, 1, before, depth)
    return ops.reshape(ops.swapaxes(total, 1, 2), shape)


def _conv_input_by_conv(shape: Shape, y: Tensor, w: Tensor, window: Window) -> Tensor:
    """A Conv of stride 1 over y, with zeros between its elements."""
    spans, steps = list(map(int, window.spans(w.shape[2:]))), window.strides
    spaced = {2 + i: (0, y.shape[2 + i] * step, step) for i, step in enumerate(steps)}
    before = [span - 1 - pad for span, pad in zip(spans, window.before, strict=True)]
    after = [max(span - 1 - pad, 0) for span, pad in zip(spans, window.after, strict=True)]
    full = window._replace(
        strides=(1,) * len(steps), before=tuple(max(n, 0) for n in before), after=tuple(after)
    )
    found = P.Conv(ops.embed_axes(y, spaced), _mirrored(w, window.groups), window=full)
    cuts = {2 + i: (max(-n, 0), shape[2 + i], 1) for i, n in enumerate(before)}
    return ops.narrow_axes(found, cuts)


@lowering(P.ConvInput)
def _conv_input(x: Tensor, y: Tensor, w: Tensor, shape: Tensor, window: Window) -> Tensor:
    spans = window.spans(w.shape[2:])
    if set(window.strides) == {1} and sizes.is_static(spans):
        pads = [
            int(span) - 1 - pad
            for span, pad in zip(spans * 2, window.before + window.after, strict=True)
        ]
        if min(pads) >= 0:
            # Conv has the better kernels, and the runtime folds the flipped weights when it loads.
            opposite = window._replace(
                before=tuple(pads[: len(spans)]), after=tuple(pads[len(spans) :])
            )
            return P.Conv(y, _mirrored(w, window.groups), window=opposite)
    if _lacks_kernel(y) or _cannot_be_folded(y, w):
        return patches.conv_input(x.shape, y, w, window)
    lacks_groups = window.groups > 1 and not current().target.has_grouped_conv_transpose
    if lacks_groups and sizes.is_static(spans):
        return _conv_input_by_conv(x.shape, y, w, window)
    if y.ndim > 4:
        return _conv_input_by_slices(x.shape, y, w, window)
    if window.groups > 1 and w.shape[1] == 1 and w.shape[0] != window.groups:
        # WebGPU's ConvTranspose is wrong where each group sums several channels into one.
        doubled = sizes_tensor(P.replace_axes(x.shape, [1], [2 * window.groups]))
        filled = P.ConvInput(y, _regrouped(w, 1, 1, 2), doubled, window=window)
        return _regrouped(filled, 1, window.groups, 1)
    reached = [
        (n - 1) * s + span for n, s, span in zip(y.shape[2:], window.strides, spans, strict=True)
    ]
    # The rows that the stride leaves unused. Where their number is dynamic, add the most that it
    # can be and cut the result to size.
    unused = [
        full - n for full, n in zip(patches.padded_shape(x.shape[2:], window), reached, strict=True)
    ]
    extra = tuple(
        n if isinstance(n, int) else s - 1 for n, s in zip(unused, window.strides, strict=True)
    )
    sizes_made = [n + more - left for n, more, left in zip(x.shape[2:], extra, unused, strict=True)]
    attrs, w = _attributes(window, w.shape[2:]), own_filters(w, window.groups, is_transposed=True)
    full = kernel(
        "ConvTranspose", y, w, shape=(*x.shape[:2], *sizes_made), output_padding=extra, **attrs
    )
    return ops.narrow_axes(full, {2 + i: (0, n, 1) for i, n in enumerate(x.shape[2:])})


def _read_part(x: Tensor, w_shape: Shape, y_shape: Shape, window: Window) -> Tensor:
    """x with as many samples as y, with its margins, and up to the last row that a window reads."""
    pads, cuts = {0: (0, y_shape[0], 1)}, {}
    for i, span in enumerate(window.spans(w_shape[2:])):
        axis, step, before = 2 + i, window.strides[i], window.before[i]
        reach = (y_shape[2 + i] - 1) * step + span
        # The stride may leave up to step - 1 rows unused.
        if window.after[i] >= step - 1:
            pads[axis] = (before, reach, 1)
        else:
            pads[axis], cuts[axis] = (
                (before, before + x.shape[axis] + window.after[i], 1),
                (0, reach, 1),
            )
    return ops.narrow_axes(ops.embed_axes(x, pads), cuts)


def _bundle(w_shape: Shape, groups: int) -> int:
    """How many narrow groups to treat as one, at the price of products that are thrown away."""
    outputs, inputs = w_shape[0] // groups, w_shape[1]
    if not (isinstance(outputs, int) and isinstance(inputs, int)):
        return 1
    most = min(_WIDEST_BUNDLE // max(inputs, outputs), groups)
    return max((n for n in range(1, most + 1) if groups % n == 0), default=1)


def _kernel_by_conv(w_shape: Shape, x: Tensor, y: Tensor, window: Window) -> Tensor:
    """A Conv of x with y as its filters, and the samples as their channels. It holds no patches.

    Its positions are the taps, which alone would make a narrow product. So the channels of x are
    interleaved along the last axis, and become positions too.
    """
    (outputs, inputs, *taps), rank = w_shape, len(window.strides)
    interleaves = isinstance(inputs, int) and window.dilations[-1] == 1
    bundle = _bundle(w_shape, window.groups) if interleaves else 1
    groups, run = window.groups // bundle, int(inputs) * bundle if interleaves else 1
    # Conv leaves its result unwritten where it has no channels.
    batch, apart = sizes.maximum(x.shape[0], 1), inputs * bundle // run
    y = ops.embed_axes(y, {0: (0, batch, 1)})
    x = ops.moveaxis(ops.reshape(x, [x.shape[0], groups * apart, run, *x.shape[2:]]), 2, -1)
    x = _read_part(x, w_shape, y.shape, window)
    image = [*x.shape[2:-2], x.shape[-2] * run]
    x = ops.swapaxes(ops.reshape(x, [batch, groups, apart, product(image)]), 0, 2)
    steps = (*window.strides[:-1], window.strides[-1] * run)
    swapped = Window(window.dilations, steps, (0,) * rank, (0,) * rank, groups)
    found = P.Conv(
        ops.reshape(x, [apart, groups * batch, *image]), ops.swapaxes(y, 0, 1), window=swapped
    )
    if not interleaves:
        return ops.assume_shape(ops.swapaxes(found, 0, 1), w_shape)
    found = ops.reshape(found, [outputs, product(taps), run]).mT
    if bundle > 1:
        filters = ops.iota(outputs)
        own = filters * bundle + filters // (outputs // window.groups) % bundle
        found = ops.take(ops.reshape(found, [outputs * bundle, inputs * product(taps)]), own, 0)
    return ops.reshape(found, w_shape)


def _pointwise_kernel(w_shape: Shape, x: Tensor, y: Tensor, window: Window) -> Tensor:
    steps = enumerate(zip(y.shape[2:], window.strides, strict=True), 2)
    x = ops.narrow_axes(patches.padded(x, window, 2), {i: (0, n, step) for i, (n, step) in steps})
    terms, groups = y.shape[0] * product(y.shape[2:]), window.groups
    batch = [groups] if groups > 1 else []
    rows, columns = (
        ops.reshape(ops.swapaxes(each, 0, 1), [*batch, each.shape[1] // groups, terms])
        for each in (y, x)
    )
    return ops.reshape(P.MatMul(rows, columns.mT), w_shape)


@lowering(P.ConvKernel)
def _conv_kernel(w: Tensor, x: Tensor, y: Tensor, shape: Tensor, window: Window) -> Tensor:
    if 0 in y.shape:
        return ops.zeros_like(w)
    if product(w.shape[2:]) == 1:
        return _pointwise_kernel(w.shape, x, y, window)
    # Beyond three dimensions Conv holds all its patches, and a GPU is slow at filters this large.
    suits_conv = x.ndim <= 5 and (is_for_cpu() or not patches.is_one_part(w.shape, window))
    if not current().target.has_dynamic_filters and not sizes.is_static(y.shape):
        by_rows = patches.suits_rows(w.shape, x.shape, window)
        return (patches.depthwise_kernel if by_rows else patches.conv_kernel)(w.shape, x, y, window)
    form = _kernel_by_conv if suits_conv and not _lacks_kernel(x) else patches.conv_kernel
    return form(w.shape, x, y, window)
