"""Convolution and its transpose.

ConvTranspose is imported as ConvInput, the adjoint of Conv with respect to its image, so it needs
no derivative of its own. Both primitives hold only static margins of 0 or more. Any other margin,
as from `auto_pad` on a dynamic size, becomes a separate pad or crop.
"""

from .... import ops
from .... import primitives as P
from ....errors import ShapeError
from ....ir import sizes
from ....ir.sizes import Shape
from ....ir.tensor import Tensor
from ....ir.values import sizes_tensor
from ...registry import importer
from .spatial import (
    Ints,
    as_window,
    choice,
    per_axis,
    per_channel,
    reframed,
    same_padding,
    unpadded,
    window_of,
    with_margins,
)

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def sized_kernel(x: Tensor, w: Tensor, kernel_shape: Ints | None) -> Tensor:
    if x.ndim != w.ndim:
        raise ShapeError(f"cannot convolve {x!r} with the kernel {w!r}: the ranks differ.")
    if not kernel_shape:
        return w
    stated = zip(w.shape[2:], per_axis(kernel_shape, w.ndim - 2, 1, "kernel_shape"), strict=True)
    return ops.reshape(w, [*w.shape[:2], *(sizes.agree(a, b, "kernel_shape") for a, b in stated)])


def _halves(totals: Shape, auto_pad: str) -> tuple[Shape, Shape]:
    before = tuple((n if auto_pad == "SAME_UPPER" else n + 1) // 2 for n in totals)
    return before, tuple(n - first for n, first in zip(totals, before, strict=True))


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


@importer("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = sized_kernel(x, w, kernel_shape)
    window = window_of(x.ndim - 2, strides, dilations, pads, group)
    if choice(auto_pad or "NOTSET", "auto_pad", *AUTO_PADS) != "NOTSET":
        window = unpadded(window)
    if auto_pad.startswith("SAME"):
        totals = same_padding(x.shape[2:], window.spans(w.shape[2:]), window.strides)
        margins = _halves(tuple(sizes.maximum(n, 0) for n in totals), auto_pad)
        padded = as_window(window, *margins)
        x, window = (with_margins(x, *margins), window) if padded is None else (x, padded)
    return _biased(P.Conv(x, w, window=window), bias)


@importer("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank, w = x.ndim - 2, sized_kernel(x, w, kernel_shape)
    window = window_of(rank, strides, dilations, pads, group)
    if choice(auto_pad or "NOTSET", "auto_pad", *AUTO_PADS) != "NOTSET":
        window = unpadded(window)
    channels = sizes.agree(x.shape[1], w.shape[0], "the channels of ConvTranspose")
    x, w = (
        ops.reshape(t, P.replace_axes(t.shape, [axis], [channels])) for t, axis in ((x, 1), (w, 0))
    )
    axes, spans = range(rank), window.spans(w.shape[2:])
    extra = per_axis(output_padding, rank, 0, "output_padding")
    reach = tuple((x.shape[2 + i] - 1) * window.strides[i] + spans[i] for i in axes)
    before: Shape = window.before
    image: Shape = tuple(reach[i] + extra[i] - before[i] - window.after[i] for i in axes)
    if output_shape:
        image = per_axis(output_shape[-rank:], rank, 0, "output_shape")
    elif auto_pad.startswith("SAME"):
        image = tuple(sizes.minimum(x.shape[2 + i] * window.strides[i], image[i]) for i in axes)
    if output_shape or auto_pad.startswith("SAME"):
        totals = tuple(sizes.maximum(reach[i] + extra[i] - image[i], 0) for i in axes)
        before = _halves(totals, auto_pad)[0]

    # The adjoint of a convolution can end with rows that no window reaches, up to one stride.
    after = [reach[i] - before[i] - image[i] for i in axes]
    fits = all(sizes.at_least(after[i], 1 - window.strides[i]) for i in axes)
    padded = as_window(window, before, tuple(sizes.maximum(n, 0) for n in after))
    leading = (x.shape[0], w.shape[1] * group)
    if fits and padded is not None:
        return _biased(P.ConvInput(x, w, sizes_tensor(leading + image), window=padded), bias)
    whole = P.ConvInput(x, w, sizes_tensor(leading + reach), window=unpadded(window))
    return _biased(reframed(whole, {2 + i: (before[i], image[i]) for i in axes}), bias)
