"""The Indices of MaxPool, which WebGPU lacks, and which make the CPU kernel thirty times slower."""

import math
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT64, INT64, is_float
from ....builder.ir import sizes
from ....builder.ir.node import Tensors
from ....builder.ir.sizes import Shape, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import sizes_tensor
from ..kernel import kernel, kernels
from ..marks import Positions
from ..rewriter import Rules, current
from ..tables import is_for_cpu
from .layout import lengthened
from .slots import is_wide

RULES = Rules()
lowering = RULES.register

# The patches take this many times the room of the image at most.
_MOST_OVERLAP = 9


def _margins(image: Shape, attrs: dict[str, Any]) -> tuple[Shape, Shape]:
    if "auto_pad" not in attrs:
        return attrs["pads"][: len(image)], attrs["pads"][len(image) :]
    axes = zip(image, attrs["kernel_shape"], attrs["strides"], strict=True)
    totals = [(sizes.ceildiv(n, step) - 1) * step + size - n for n, size, step in axes]
    before = tuple((n + (attrs["auto_pad"] == "SAME_LOWER")) // 2 for n in totals)
    return before, tuple(n - first for n, first in zip(totals, before, strict=True))


def _by_patches(x: Tensor, window: P.Window, taps: Shape, before: Shape, shape: Shape) -> Tensor:
    """ArgMax over the taps of each window. Planes come last, so that Gather copies long runs."""
    image, planes = x.shape[2:], product(x.shape[:2])
    table = ops.zeros([], INT64)
    for axis, places in enumerate(ops.tap_places(window, taps, shape[2:])):
        # A tap in the margin repeats its neighbour, which leaves the first largest the first.
        inside = ops.minimum(ops.maximum(places - before[axis], 0), image[axis] - 1)
        table = table + inside * product(image[axis + 1 :])
    table = ops.reshape(table, [product(taps), product(shape[2:])])
    patches = ops.take(ops.reshape(x, [planes, product(image)]).mT, table, 0)
    (tap,) = kernels("ArgMax", [patches], [(INT64, [1, *patches.shape[1:]])], axis=0)
    place = P.TakeAlong(table.mT, ops.squeeze(tap, 0), axis=1).mT
    return ops.reshape(place + ops.iota(planes, 0, 2) * product(image), shape)


def _by_kernel(x: Tensor, attrs: dict[str, Any], shape: Shape) -> Tensor:
    """WebGPU leaves float64 to the CPU. CUDA fails on an empty batch, so one sample is added."""
    batch = sizes.maximum(shape[0], 1)
    wide = lengthened(ops.astype(x, FLOAT64), 0, batch)
    outputs = [(dtype, (batch, *shape[1:])) for dtype in (FLOAT64, INT64)]
    index = ops.narrow(kernels("MaxPool", [wide], outputs, **attrs)[1], 0, 0, shape[0])
    # MNN counts within each plane, and ONNX through all of them.
    plane = sizes_tensor([sizes.maximum(product(x.shape[2:]), 1)])
    starts = ops.reshape(ops.iota(product(shape[:2])) * plane, [*shape[:2], *[1] * (x.ndim - 2)])
    return kernel("Mod", index, plane, shape=shape) + starts


@lowering(P.Onnx)
def _max_pool_indices(y: Tensor, *inputs: Tensor, form: P.Form) -> Tensors | None:
    if form.op_type != "MaxPool" or form.outputs != (True, True) or form.obstacle is not None:
        return None
    (x,), attrs = inputs, form.attribute_values()
    image, taps, strides = x.shape[2:], attrs["kernel_shape"], attrs["strides"]
    none = (0,) * len(image)
    window = P.Window(strides, attrs.get("dilations", (1,) * len(image)), none, none)
    before, after = _margins(image, attrs)
    padded = tuple(map(sum, zip(image, before, after, strict=True)))
    if "auto_pad" in attrs:
        shape = x.shape[:2] + window.positions(padded, taps)
    else:
        margined = window._replace(before=tuple(map(int, before)), after=tuple(map(int, after)))
        shape = x.shape[:2] + margined.pooled(image, taps)
    if (
        is_float(x.dtype)
        and "dilations" not in attrs
        and math.prod(taps) <= _MOST_OVERLAP * math.prod(strides)
        and (is_wide(x.shape[1]) or not is_for_cpu())
    ):
        index = _by_patches(x, window, taps, before, shape)
    elif current().target.has_pool_indices:
        return None
    else:
        index = _by_kernel(x, attrs, shape)
    apart = (
        int(sizes.ceildiv(n, step)) for n, step in zip(window.spans(taps), strides, strict=True)
    )
    return kernel("MaxPool", x, shape=shape, **attrs), Positions(index, periods=(1, 1, *apart))
