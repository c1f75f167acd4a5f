"""Resize, one axis after another.

Coordinates are computed in ONNX Runtime's order of operations, because rounding decides which
pixel is nearest and which lies outside a crop.
"""

import functools
import math
from typing import NamedTuple

from .... import match, ops
from .... import primitives as P
from ....dtypes import FLOAT32, FLOAT64, Array, DType, is_float
from ....errors import ShapeError
from ....ir import sizes
from ....ir.sizes import Dim
from ....ir.tensor import Tensor
from ....ir.values import elements, known_array, note_read
from ...registry import Unsupported, importer
from .sampling import (
    CUBIC_COEFFICIENT,
    Taps,
    as_pixel,
    cubic_far,
    cubic_near,
    rounded_away,
    size_of,
    taps_around,
)
from .spatial import Ints, choice, written_as

_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
# How near to one half ONNX Runtime counts a fraction as a tie.
_TIE = 1e-6
# A scale whose numerator is no larger gives exact products with image sizes in float32.
_SHORT_FRACTION = 256


class _Axis(NamedTuple):
    old: Dim
    new: Dim
    scale: Tensor
    # The scale, where it is known to be a whole number.
    factor: int | None = None
    # Whether all agree on the new size. For 10 * 0.7, float32 gives 7 in ONNX Runtime, and float64
    # gives 6 in ONNX's shape inference.
    is_sure: bool = True


def _stored(scales: Tensor) -> Array | None:
    """Scales set the shape, so unlike other float weights an initializer counts as known."""
    scales = match.source(scales)
    if scales.node.op is not P.Weight:
        return known_array(scales)
    note_read(scales)
    array: Array = scales.node.attrs["storage"].array()
    return array


def _from_scales(old: Dim, scales: Tensor, i: int, dtype: DType) -> _Axis:
    scale, known = ops.take(scales, i, 0), _stored(scales)
    if known is None:
        return _Axis(old, size_of(ops.floor(scale * old)), ops.astype(scale, dtype), is_sure=False)
    if not 0 < known[i] < math.inf:
        raise ShapeError(f"the scales of Resize must be positive, not {known.tolist()}.")
    top, bottom = float(known[i]).as_integer_ratio()
    exact = new = old * top // bottom
    if top > _SHORT_FRACTION:
        new = size_of(ops.floor(ops.constant(known[i]) * old))
    return _Axis(old, new, ops.astype(scale, dtype), top if bottom == 1 else None, new == exact)


def _from_size(old: Dim, new: Dim, dtype: DType) -> _Axis:
    top, bottom = (ops.as_tensor(sizes.maximum(n, 1), dtype) for n in (new, old))
    factor = 1 if new == old else None if old == 0 else new // old
    whole = factor if isinstance(factor, int) and factor * old == new else None
    return _Axis(old, sizes.maximum(new, 0), top / bottom, whole)


def _keeping_ratio(axes: list[_Axis], policy: str) -> list[_Axis]:
    pick = ops.minimum if policy == "not_larger" else ops.maximum
    scale = functools.reduce(pick, (axis.scale for axis in axes))
    return [_Axis(each.old, size_of(rounded_away(scale * each.old)), scale) for each in axes]


def _copying(axes: list[_Axis], chosen: Ints, antialias: int, is_bicubic: bool) -> list[_Axis]:
    """ONNX Runtime ignores the scales if no size changes.

    With antialias, and in its cubic kernel for channels last, it does so on each such axis.
    """
    unchanged = [ops.equal(axis.old, axis.new) for axis in axes]
    decisive = ops.constant(True) if antialias else functools.reduce(ops.logical_and, unchanged)
    if is_bicubic and 1 in chosen:
        decisive = decisive | (axes[chosen.index(1)].scale != 1)
    may_copy = antialias or is_bicubic or not any(sizes.differ(a.old, a.new) for a in axes)
    return [
        axis._replace(scale=ops.where(same & decisive, 1, axis.scale))
        if may_copy and axis.factor is None and not sizes.differ(axis.old, axis.new)
        else axis
        for axis, same in zip(axes, unchanged, strict=True)
    ]


def _coordinates(axis: _Axis, transform: str, crop: tuple[Tensor, Tensor] | None) -> Tensor:
    scale, dtype = axis.scale, axis.scale.dtype
    place = ops.astype(ops.iota(axis.new), dtype)
    old, new = ops.as_tensor(axis.old, dtype), ops.as_tensor(axis.new, dtype)
    gaps = ops.as_tensor(sizes.maximum(axis.new - 1, 1), dtype)
    if crop is not None:
        start, end = (ops.astype(bound, dtype) for bound in crop)
        spaced = start * (old - 1) + place * (end - start) * (old - 1) / gaps
        cropped = ops.where(new > 1, spaced, (start + end) * 0.5 * (old - 1))
        return ops.where(ops.equal(scale, 1), place, cropped)
    if transform == "asymmetric":
        return place / scale
    if transform == "align_corners":
        return place * (old - 1) / gaps
    if transform == "tf_half_pixel_for_nn":
        return ops.where(ops.equal(scale, 1), place, (place + 0.5) / scale)
    if transform == "half_pixel_symmetric":
        offset = ops.astype(old / 2 * (1 - new / (scale * old)), FLOAT64)
        centre = (ops.astype(place, FLOAT64) + 0.5) / ops.astype(scale, FLOAT64)
        return ops.astype(offset + centre - 0.5, dtype)
    centred = (place + 0.5) / scale - 0.5
    return ops.where(new > 1, centred, 0) if transform == "pytorch_half_pixel" else centred


def _nearest(coordinate: Tensor, scale: Tensor, rounding: str) -> Tensor:
    down = ops.floor(coordinate)
    if rounding == "floor":
        return down
    if rounding == "ceil":
        return ops.ceil(coordinate)
    if rounding == "simple":
        return ops.where(scale < 1, ops.ceil(coordinate), down)
    excess = coordinate - down - 0.5
    goes_up = excess > _TIE if rounding == "round_prefer_floor" else excess >= -_TIE
    return down + ops.astype(goes_up, down.dtype)


def _repeats(axis: _Axis, transform: str, rounding: str) -> bool:
    """Whether the nearest pixels are each one `factor` times."""
    if axis.factor is None:
        return False
    if transform in ("half_pixel", "pytorch_half_pixel"):
        return rounding.startswith("round")
    return transform in ("asymmetric", "tf_half_pixel_for_nn") and rounding in ("floor", "simple")


def _smoothing_taps(coordinate: Tensor, scale: Tensor, mode: str, a: float) -> Taps:
    """The taps of a filter that widens as the image shrinks. Their weights do not add up to 1."""
    shrink = ops.where(scale < 1, scale, 1)
    reach = (2 if mode == "cubic" else 1) / shrink
    index = (
        as_pixel(ops.floor(coordinate - reach)) + ops.iota(size_of(ops.ceil(2 * reach)), 0, 2) + 1
    )
    offset = (coordinate - ops.astype(index, coordinate.dtype)) * shrink
    # Unlike abs, this keeps the derivative at 0.
    distance = ops.where(offset < 0, -offset, offset)
    if mode == "linear":
        return Taps(index, ops.where(distance <= 1, 1 - distance, 0))
    far = ops.where(distance <= 2, cubic_far(distance, a), 0)
    return Taps(index, ops.where(distance <= 1, cubic_near(distance, a), far))


def _normalized(taps: Taps, length: Dim, exclude_outside: int) -> Taps:
    assert taps.weight is not None
    weight = taps.weight
    if exclude_outside:
        weight = ops.where((taps.pixel >= 0) & (taps.pixel < length), weight, 0)
    total = ops.sum(weight, 0, keepdims=True)
    return Taps(taps.pixel, weight / ops.where(ops.equal(total, 0), 1, total))


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    return ops.reshape(values, values.shape + (1,) * (rank - axis - 1))


def _blended(x: Tensor, axis: int, taps: Taps) -> Tensor:
    index = ops.clip(taps.pixel, 0, x.shape[axis] - 1)
    if taps.weight is None:
        return ops.take(x, index, axis)
    return ops.sum(ops.take(x, index, axis) * _along(taps.weight, axis, x.ndim), axis)


def _given(tensor: Tensor | None, length: int) -> Tensor | None:
    return None if tensor is None or tensor.size == 0 else ops.reshape(tensor, [length])


@importer("Resize", keep=False)
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    new_sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = CUBIC_COEFFICIENT,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor | None:
    if not is_float(x.dtype):
        return None
    transform = choice(coordinate_transformation_mode, "coordinate transformation", *_TRANSFORMS)
    policy = choice(keep_aspect_ratio_policy, "policy", "stretch", "not_larger", "not_smaller")
    is_nearest = choice(mode, "mode", "nearest", "linear", "cubic") == "nearest"
    rounding = choice(nearest_mode, "nearest_mode", *_ROUNDINGS) if is_nearest else ""
    dtype = FLOAT64 if x.dtype == FLOAT64 and not is_nearest else FLOAT32
    chosen = ops.as_axes(axes or None, x.ndim)
    olds, count = [x.shape[i] for i in chosen], len(chosen)
    kernel = chosen, antialias, mode == "cubic" and x.ndim == 4
    if (new_sizes := _given(new_sizes, count)) is not None:
        plans = [_from_size(a, b, dtype) for a, b in zip(olds, elements(new_sizes), strict=True)]
        scales = None
        if policy != "stretch":
            if axes and min(axes) < 0:
                raise Unsupported(
                    "ONNX Runtime and the standard disagree on keep_aspect_ratio_policy with "
                    "negative axes. Count the axes from the front."
                )
            plans = _copying(_keeping_ratio(plans, policy), *kernel)
    elif (scales := _given(scales, count)) is not None:
        plans = [_from_scales(old, scales, i, dtype) for i, old in enumerate(olds)]
        plans = _copying(plans, *kernel)
    else:
        raise ShapeError("Resize needs scales or sizes.")
    roi = _given(roi, 2 * count) if transform == _CROP else None
    if transform == _CROP and roi is None:
        raise ShapeError(f"Resize needs a roi for {_CROP}.")

    y, outside = x if is_nearest else ops.astype(x, dtype), None
    for i, (axis, plan) in enumerate(zip(chosen, plans, strict=True)):
        if plan.factor == 1:
            continue
        if is_nearest and _repeats(plan, transform, rounding):
            y = ops.repeat_interleave(y, plan.factor or 0, axis)
            continue
        crop = None if roi is None else (ops.take(roi, i, 0), ops.take(roi, count + i, 0))
        coordinate = _coordinates(plan, transform, crop)
        if is_nearest:
            taps = Taps(as_pixel(_nearest(coordinate, plan.scale, rounding)), None)
        elif antialias:
            taps = _smoothing_taps(coordinate, plan.scale, mode, cubic_coeff_a)
        else:
            taps = taps_around(coordinate, mode, cubic_coeff_a)
        if not is_nearest and (antialias or exclude_outside):
            taps = _normalized(taps, plan.old, exclude_outside)
        y = _blended(y, axis, taps)
        if crop is not None:
            beyond = _along((coordinate < 0) | (coordinate > plan.old - 1), axis, x.ndim)
            outside = beyond if outside is None else outside | beyond
    y = ops.astype(y if outside is None else ops.where(outside, extrapolation_value, y), x.dtype)
    is_obsolete = transform == "tf_half_pixel_for_nn" or rounding == "simple"
    if y is x or is_obsolete or not all(plan.is_sure for plan in plans):
        return y
    return written_as(
        "Resize",
        [x, roi, scales] if new_sizes is None else [x, roi, None, new_sizes],
        y,
        opset=19 if transform == "half_pixel_symmetric" else P.BASE_OPSET,
        antialias=antialias,
        axes=axes,
        coordinate_transformation_mode=transform,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=exclude_outside,
        extrapolation_value=extrapolation_value,
        keep_aspect_ratio_policy=policy,
        mode=mode,
        nearest_mode=rounding or None,
    )
