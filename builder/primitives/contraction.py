"""Matrix products, the three bilinear forms of convolution, and the Fourier transform.

`sum(ct * Conv(x, w))` is linear in each of `ct`, `x` and `w`. Its gradients with respect to them
are Conv, ConvInput and ConvKernel. So the transposes of each of the three are the other two, and no
order of derivative needs a further primitive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShapeError
from ..ir import sizes
from ..ir.node import Kept, Node, Primitive, Signature
from ..ir.sizes import Shape
from ..ir.tensor import Tensor
from ..ir.values import elements
from .axes import from_the_end


class Window(NamedTuple):
    """How a kernel moves over the spatial axes."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int = 1

    def spans(self, kernel: Shape) -> Shape:
        """How far the dilated kernel reaches along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True))

    def positions(self, image: Shape, kernel: Shape) -> Shape:
        """The spatial shape of the result."""
        axes = zip(image, self.spans(kernel), self.strides, self.before, self.after, strict=True)
        return tuple((n + lo + hi - span + step) // step for n, span, step, lo, hi in axes)

    def pooled(self, image: Shape, kernel: Shape) -> Shape:
        """The positions of a pool. ONNX Runtime rounds their number towards zero, so a window that
        is less than a stride too long for the image still has one. An image is never empty."""
        counts = []
        for axis, count in enumerate(self.positions(image, kernel)):
            step, margins = self.strides[axis], self.before[axis] + self.after[axis]
            needed = self.spans(kernel)[axis] - margins
            if step > 1 and not sizes.at_least(1, needed):
                fits = 1 if sizes.at_least(step, needed) else image[axis] + step - needed
                count = sizes.maximum(count, sizes.minimum(fits, 1))
            counts.append(count)
        return tuple(counts)


def _matmul_signature(a: Tensor, b: Tensor) -> Signature:
    left, right = a.shape, b.shape
    if left[-1] != right[-2] and sizes.differ(left[-1], right[-2]):
        raise ShapeError(
            f"cannot multiply matrices of shapes {list(left)} and {list(right)}: the inner sizes "
            f"{left[-1]} and {right[-2]} differ. Transpose or reshape one of them."
        )
    batch = left[:-2] if len(right) == 2 else sizes.broadcast_shapes(left[:-2], right[:-2])
    return a.dtype, (*batch, left[-2], right[-1])


def _conv_signature(x: Tensor, w: Tensor, window: Window) -> Signature:
    if x.ndim != w.ndim or x.ndim != len(window.strides) + 2:
        raise ShapeError(
            f"cannot convolve {x!r} with the kernel {w!r}: the ranks do not fit. Give the image "
            "the shape [batch, channels, ...], and the kernel as many axes."
        )
    sizes.agree(x.shape[1], w.shape[1] * window.groups, "the channels of a convolution")
    positions = window.positions(x.shape[2:], w.shape[2:])
    if any(isinstance(size, int) and size < 0 for size in positions):
        raise ShapeError(
            f"the kernel {w!r} is larger than the padded image {x!r}. Add padding, or use a larger "
            "image."
        )
    return x.dtype, (x.shape[0], w.shape[0], *positions)


def _given_shape(a: Tensor, b: Tensor, shape: Tensor, window: Window) -> Signature:
    return a.dtype, elements(shape)


def _fourier_signature(x: Tensor, lengths: Tensor, sign: int, parts: int) -> Signature:
    return x.dtype, (*x.shape[:-2], elements(lengths)[1], parts)


def _kept_by_conv(node: Node, position: int) -> Kept:
    kept: Kept = [None] * node.inputs[position].ndim
    if position == 0:
        window, kernel = node.attrs["window"], node.inputs[1].shape
        kept[:2] = 0, 1 if kernel[:2] == (window.groups, 1) else None
        steps = zip(kernel[2:], window.strides, window.before, window.after, strict=True)
        kept[2:] = (i if step == (1, 1, 0, 0) else None for i, step in enumerate(steps, 2))
    return kept


def _bilinear(name: str, infer: Callable[..., Signature], **traits: Any) -> Primitive:
    return Primitive(name, infer, kind="product", linear=True, summing=True, **traits)


# Both operands have rank 2 or more; their batch axes broadcast.
MatMul = _bilinear(
    "MatMul",
    _matmul_signature,
    fold=np.matmul,
    kept_axes=lambda node, position: from_the_end(node, position, [-1 - position]),
)

# With y = Conv(x, w), these are the adjoints with respect to x and to w:
# ConvInput(y, w, shape of x) and ConvKernel(x, y, shape of w).
Conv = _bilinear("Conv", _conv_signature, kept_axes=_kept_by_conv)
ConvInput = _bilinear("ConvInput", _given_shape, differentiable=slice(2), kept_axes=_kept_by_conv)
ConvKernel = _bilinear("ConvKernel", _given_shape, differentiable=slice(2))

# Fourier(x, [period, count]) is y[k] = the sum over j of x[j] * exp(sign * 2 pi i j k / period),
# for k below `count`, in float32 or float64. j and k run along the second to last axis, and stay
# below `period`. The last holds the real and imaginary parts, or the real one alone; y has `parts`.
# So padded, one-sided, real and inverse transforms are all this one, and so are their transposes.
Fourier = Primitive(
    "Fourier",
    _fourier_signature,
    kind="reduction",
    kept_axes=lambda node, position: from_the_end(node, position, [-2, -1]),
    differentiable=slice(1),
    linear=True,
    summing=True,
)
