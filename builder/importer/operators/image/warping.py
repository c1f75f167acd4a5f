"""Operators that read an image at coordinates: grids, regions and deformed kernels.

Each works out its coordinates, and takes the pixels around them as `sampling.py` does. Regions
differ in size and tensors cannot, so all regions get as many samples as the largest needs. The
spare ones have a weight of 0 in a mean, and repeat another sample in a maximum.
"""

from .... import ops
from .... import primitives as P
from ....dtypes import FLOAT32, INT64
from ....errors import ShapeError
from ....ir import sizes
from ....ir.sizes import Dim, product
from ....ir.tensor import Tensor
from ....ir.values import elements
from ...registry import importer
from .convolution import sized_kernel
from .sampling import (
    Taps,
    as_pixel,
    interpolated,
    interpolated_inside,
    rounded_away,
    size_of,
    taps_around,
    weighted_pixels,
)
from .spatial import Ints, choice, per_axis, per_channel, window_of, written_as


def _reflected(index: Tensor, length: Dim, align_corners: int) -> Tensor:
    period = sizes.maximum(2 * length - 2 if align_corners else 2 * length, 1)
    folded = index % period
    return ops.minimum(folded, (period if align_corners else period - 1) - folded)


@importer("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = choice(mode.removeprefix("bi"), "mode", "linear", "nearest", "cubic")
    choice(padding_mode, "padding_mode", "zeros", "border", "reflection")
    wide = ops.widened(x)
    (batch, channels, *image), places = x.shape, grid.shape[1:-1]
    points = ops.reshape(ops.astype(grid, wide.dtype), [batch, product(places), len(image)])
    taps = []
    for axis, size in enumerate(image):
        # The grid lists its coordinates from the last axis to the first.
        shifted = ops.take(points, len(image) - 1 - axis, 2) + 1
        coordinate = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        index, weight = taps_around(coordinate, mode)
        if padding_mode == "reflection":
            index = _reflected(index, size, align_corners)
        taps.append(
            Taps(ops.clip(index, 0, size - 1) if padding_mode == "border" else index, weight)
        )
    y = interpolated(wide, taps) if padding_mode == "zeros" else interpolated_inside(wide, taps)
    return ops.astype(ops.reshape(y.mT, (batch, channels, *places)), x.dtype)


@importer("AffineGrid")
def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    length = sizes.agree(size.size, theta.shape[1] + 2, "the size of AffineGrid")
    places = tuple(sizes.maximum(n, 0) for n in elements(ops.reshape(size, [length]))[2:])
    batch, rank, wide = theta.shape[0], len(places), ops.widened(theta)
    columns = [ops.ones(places, wide.dtype)]
    for axis, n in enumerate(places):
        place = ops.astype(ops.iota(n, axis, rank), wide.dtype)
        # Counting from the end puts a lone aligned pixel at 1, as ONNX Runtime does.
        left = 2 * (n - 1 - place)
        spaced = left / sizes.maximum(n - 1, 1) if align_corners else (left + 1) / n
        columns.append(ops.broadcast_to(1 - spaced, places))
    base = ops.reshape(ops.stack(columns[::-1], -1), [product(places), rank + 1])
    grid = ops.matmul(base, ops.reshape(wide, [batch, rank, rank + 1]).mT)
    return ops.astype(ops.reshape(grid, (batch, *places, rank)), theta.dtype)


def _largest_count(counts: Tensor) -> Dim:
    """At least 1, also where there are no regions."""
    return sizes.maximum(size_of(ops.max(ops.pad(ops.flatten(counts), (0, 1)))), 1)


def _first_largest(x: Tensor) -> Tensor:
    return ops.squeeze(P.TakeAlong(x, ops.argmax(x, 0, keepdims=True), axis=0), 0)


def _bin_taps(
    start: Tensor, extent: Tensor, bins: int, length: Dim, sampling_ratio: int
) -> tuple[Taps, Tensor, Tensor]:
    """Along one axis: taps of [tap, sample, region, bin], the samples in use, and their number.

    Every region gets as many samples as the largest needs. Those left over repeat the first.
    """
    start, step = ops.expand_dims(start, 1), ops.expand_dims(extent, 1) / bins
    count = ops.full_like(step, sampling_ratio) if sampling_ratio > 0 else ops.ceil(step)
    most = sampling_ratio if sampling_ratio > 0 else _largest_count(as_pixel(count))
    sample = ops.astype(ops.iota(most, 0, 3), step.dtype)
    is_used, count = sample < count, ops.maximum(count, 1)
    within = (ops.where(is_used, sample, 0) + 0.5) * step / count
    coordinate = start + ops.astype(ops.iota(bins), step.dtype) * step + within
    index, weight = taps_around(ops.clip(coordinate, 0, length - 1), "linear")
    assert weight is not None
    is_near = (
        (coordinate >= -1) & (coordinate <= length) & (step > 0 if most != sampling_ratio else True)
    )
    return Taps(ops.clip(index, 0, length - 1), ops.where(is_near, weight, 0)), is_used, count


@importer("RoiAlign", keep=False)
def _roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform = coordinate_transformation_mode
    is_centred = (
        choice(transform, "transformation", "half_pixel", "output_half_pixel") == "half_pixel"
    )
    is_mean = choice(mode, "mode", "avg", "max") == "avg"
    regions, bins = rois.shape[0], (output_height, output_width)
    corners = ops.reshape(ops.widened(rois), [regions, 4]) * spatial_scale
    corners = corners - 0.5 if is_centred else corners
    taps = []
    for axis in range(2):
        start = ops.take(corners, 1 - axis, 1)
        extent = ops.take(corners, 3 - axis, 1) - start
        extent = extent if is_centred else ops.clip(extent, 1)
        (index, weight), is_used, count = _bin_taps(
            start, extent, bins[axis], x.shape[2 + axis], sampling_ratio
        )
        assert weight is not None
        weight = ops.where(is_used, weight / count, 0) if is_mean else weight
        merged = [2 * index.shape[1], regions, *P.replace_axes((1, 1), [axis], [bins[axis]])]
        taps.append(Taps(ops.reshape(index, merged), ops.reshape(weight, merged)))
    image = ops.reshape(ops.astype(batch_indices, INT64), [regions, 1, 1])
    terms = weighted_pixels(ops.widened(x), image, taps)
    # As the standard's tests expect, "max" is of the weighted pixels, not of their sums.
    pooled = ops.sum(terms, 0) if is_mean else _first_largest(terms)
    # ONNX Runtime has no kernel for the newest version, so the node is written at the base opset.
    return written_as(
        "RoiAlign",
        [x, rois, batch_indices],
        ops.astype(ops.moveaxis(pooled, -1, 1), x.dtype),
        coordinate_transformation_mode=transform,
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@importer("MaxRoiPool")
def _max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Tensor:
    regions = rois.shape[0]
    rows = ops.reshape(ops.widened(rois), [regions, 5])
    corners = as_pixel(rounded_away(rows * spatial_scale))
    taps, is_filled = [], ops.constant(True)
    for axis, bins in enumerate(per_axis(pooled_shape, 2, 1, "pooled_shape")):
        start, end = (ops.reshape(ops.take(corners, i - axis, 1), [regions, 1, 1]) for i in (2, 4))
        step = ops.astype(ops.maximum(end - start + 1, 1), FLOAT32) / bins
        place, length = ops.astype(ops.iota(bins, 1 + axis, 3), FLOAT32), x.shape[2 + axis]
        first = ops.clip(as_pixel(ops.floor(place * step)) + start, 0, length)
        stop = ops.clip(as_pixel(ops.ceil((place + 1) * step)) + start, 0, length)
        # A bin that is smaller than the largest repeats its last pixel.
        index = ops.minimum(first + ops.iota(_largest_count(stop - first), 0, 4), stop - 1)
        taps.append(Taps(ops.maximum(index, 0), None))
        is_filled = is_filled & (stop > first)
    image = ops.reshape(as_pixel(ops.take(rows, 0, 1)), [regions, 1, 1])
    pooled = _first_largest(weighted_pixels(ops.widened(x), image, taps))
    pooled = ops.where(ops.expand_dims(is_filled, -1), pooled, 0)
    return ops.astype(ops.moveaxis(pooled, -1, 1), x.dtype)


@importer("DeformConv")
def _deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if offset_group < 1:
        raise ShapeError(f"offset_group must be positive, not {offset_group}.")
    w, wide = ops.widened(sized_kernel(x, w, kernel_shape)), ops.widened(x)
    (batch, channels, *image), kernel = x.shape, w.shape[2:]
    window, rank = window_of(len(image), strides, dilations, pads, group), len(image)
    positions = window.positions(tuple(image), kernel)
    planes, points = batch * offset_group, product(kernel + positions)
    offsets = ops.reshape(ops.widened(offset), [planes, product(kernel), rank, product(positions)])
    taps = []
    for axis, places in enumerate(ops.tap_places(window, kernel, positions)):
        regular = ops.astype(places - window.before[axis], wide.dtype)
        regular = ops.reshape(ops.broadcast_to(regular, kernel + positions), [points])
        moved = regular + ops.reshape(ops.take(offsets, axis, 2), [planes, points])
        taps.append(taps_around(moved, "linear"))
    patches = interpolated(ops.reshape(wide, [planes, channels // offset_group, *image]), taps).mT
    if mask is not None:
        patches = patches * ops.reshape(ops.widened(mask), [planes, 1, points])
    depth = product(w.shape[1:])
    y = ops.matmul(
        ops.reshape(w, [group, w.shape[0] // group, depth]),
        ops.reshape(patches, [batch, group, depth, product(positions)]),
    )
    y = ops.reshape(y, (batch, w.shape[0], *positions))
    return ops.astype(y if bias is None else y + per_channel(ops.widened(bias), y), x.dtype)
