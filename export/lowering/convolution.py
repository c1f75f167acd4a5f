"""The three bilinear forms of convolution."""

from typing import Any

from ...builder import ops, sizes
from ...builder import primitives as P
from ...builder.dtypes import FLOAT64
from ...builder.primitives import Window
from ...builder.sizes import Shape, product
from ...builder.tensor import Tensor
from ..kernel import kernel
from ..rewriter import current
from .table import lowering


def _attributes(window: Window, kernel_shape: Shape) -> dict[str, Any]:
    attrs = {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.before + window.after,
        "group": window.groups,
    }
    return {**attrs, "kernel_shape": kernel_shape} if sizes.is_static(kernel_shape) else attrs


def _lacks_kernel(x: Tensor) -> bool:
    return x.dtype == FLOAT64 and current().target != "cuda"


def _padded_shape(image: Shape, window: Window) -> Shape:
    return tuple(n + lo + hi for n, lo, hi in zip(image, window.before, window.after, strict=True))


def _patch_index(image: Shape, kernel_shape: Shape, positions: Shape, window: Window) -> Tensor:
    """For each tap and position, the flat offset into the padded image."""
    padded, rank = _padded_shape(image, window), len(image)
    offsets = ops.zeros([], "int64")
    for axis in range(rank):
        tap = ops.iota(kernel_shape[axis], axis, 2 * rank) * window.dilations[axis]
        position = ops.iota(positions[axis], rank + axis, 2 * rank) * window.strides[axis]
        offsets = offsets + (tap + position) * product(padded[axis + 1 :])
    return ops.reshape(offsets, [product(kernel_shape), product(positions)])


def _patches(x: Tensor, kernel_shape: Shape, positions: Shape, window: Window) -> Tensor:
    """[batch, group, channel and tap, position]"""
    batch, channels, *image = x.shape
    padded = ops.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    flat = ops.reshape(padded, [batch, channels, product(padded.shape[2:])])
    found = ops.take(flat, _patch_index(tuple(image), kernel_shape, positions, window), 2)
    depth = channels // window.groups * product(kernel_shape)
    return ops.reshape(found, [batch, window.groups, depth, product(positions)])


def _kernel_matrices(w: Tensor, groups: int) -> Tensor:
    return ops.reshape(w, [groups, w.shape[0] // groups, product(w.shape[1:])])


def _output_matrices(y: Tensor, groups: int) -> Tensor:
    return ops.reshape(y, [y.shape[0], groups, y.shape[1] // groups, product(y.shape[2:])])


@lowering(P.Conv)
def _conv(y: Tensor, x: Tensor, w: Tensor, window: Window) -> Tensor:
    if _lacks_kernel(x):
        patches = _patches(x, w.shape[2:], y.shape[2:], window)
        return ops.reshape(P.MatMul(_kernel_matrices(w, window.groups), patches), y.shape)
    return kernel("Conv", x, w, shape=y.shape, **_attributes(window, w.shape[2:]))


def _conv_input_by_patches(x_shape: Shape, y: Tensor, w: Tensor, window: Window) -> Tensor:
    image, padded = x_shape[2:], _padded_shape(x_shape[2:], window)
    index = _patch_index(image, w.shape[2:], y.shape[2:], window)
    patches = P.MatMul(_kernel_matrices(w, window.groups).mT, _output_matrices(y, window.groups))
    patches = ops.reshape(patches, x_shape[:2] + index.shape)
    whole = ops.reshape(ops.take_add(patches, index, product(padded), 2), x_shape[:2] + padded)
    return ops.narrow_axes(whole, {2 + i: (window.before[i], n, 1) for i, n in enumerate(image)})


@lowering(P.ConvInput)
def _conv_input(x: Tensor, y: Tensor, w: Tensor, shape: Tensor, window: Window) -> Tensor:
    if _lacks_kernel(y):
        return _conv_input_by_patches(x.shape, y, w, window)
    spans = window.spans(w.shape[2:])
    reached = [
        (n - 1) * s + span for n, s, span in zip(y.shape[2:], window.strides, spans, strict=True)
    ]
    # The rows that the stride leaves unused. Where their number is dynamic, add the most that it
    # can be and cut the result to size.
    unused = [full - n for full, n in zip(_padded_shape(x.shape[2:], window), reached, strict=True)]
    extra = tuple(
        n if isinstance(n, int) else s - 1 for n, s in zip(unused, window.strides, strict=True)
    )
    sizes_made = [n + more - left for n, more, left in zip(x.shape[2:], extra, unused, strict=True)]
    attrs = _attributes(window, w.shape[2:])
    full = kernel(
        "ConvTranspose", y, w, shape=(*x.shape[:2], *sizes_made), output_padding=extra, **attrs
    )
    return ops.narrow_axes(full, {2 + i: (0, n, 1) for i, n in enumerate(x.shape[2:])})


@lowering(P.ConvKernel)
def _conv_kernel(w: Tensor, x: Tensor, y: Tensor, shape: Tensor, window: Window) -> Tensor:
    patches = _patches(x, w.shape[2:], y.shape[2:], window)
    return ops.reshape(
        ops.sum(P.MatMul(_output_matrices(y, window.groups), patches.mT), 0), w.shape
    )
