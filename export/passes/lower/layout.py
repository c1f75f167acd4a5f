"""Padding between elements, for which ONNX has no operator, and layouts that some engines lack."""

from ....builder import ops
from ....builder.dtypes import is_float
from ....builder.ir.sizes import Dim, at_least, maximum, minimum
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ....builder.primitives import Flip, Pad, replace_axes
from ..kernel import kernel
from ..rewriter import Rules, current
from ..tables import in_derivative

RULES = Rules()
lowering = RULES.register

# In elements. Each axis that is flipped so costs a copy, which is too much for large filters.
_MOST_TO_GATHER = 2**18


def lengthened(x: Tensor, axis: int, length: Dim) -> Tensor:
    """x with zeros at the end of an axis, up to `length`."""
    more = length - x.shape[axis]
    # CUDA has no Pad for integers.
    if (
        more == 0
        or current().target.has_free_sizes
        or (isinstance(more, int) and is_float(x.dtype))
    ):
        return ops.embed_axes(x, {axis: (0, length, 1)})
    zeros = ops.zeros(replace_axes(x.shape, [axis], [more]), x.dtype)
    return kernel("Concat", x, zeros, shape=replace_axes(x.shape, [axis], [length]), axis=axis)


@lowering(Pad)
def _strided_pad(
    y: Tensor,
    x: Tensor,
    starts: Tensor,
    totals: Tensor,
    axes: tuple[int, ...],
    steps: tuple[int, ...],
) -> Tensor | None:
    if set(steps) == {1}:
        return None
    windows = {}
    for axis, start, total, step in zip(
        axes, elements(starts), elements(totals), steps, strict=True
    ):
        if step > 1:
            length = x.shape[axis]
            spaced = ops.embed_axes(ops.expand_dims(x, axis + 1), {axis + 1: (0, step, 1)})
            x = ops.reshape(spaced, replace_axes(x.shape, [axis], [length * step]))
            # The zeros after the last element may reach past the end.
            x = ops.narrow(x, axis, 0, minimum(length * step, maximum(total - start, 0)))
        windows[axis] = (start, total, 1)
    return ops.embed_axes(x, windows)


@lowering(Flip)
def _flip_by_gathers(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if current().target.slices_backwards or not in_derivative():
        return None
    if not at_least(_MOST_TO_GATHER, x.size):
        return None
    for axis in axes:
        places = x.shape[axis] - 1 - ops.iota(x.shape[axis])
        x = kernel("Gather", x, places, shape=x.shape, axis=axis)
    return x
