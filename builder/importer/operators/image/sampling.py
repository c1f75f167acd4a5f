"""Reading an image between its pixels.

A *tap* is a pixel near a coordinate, with its weight. In linear mode the coordinate 2.25 has the
taps 2 and 3, with the weights 0.75 and 0.25. The result is a gather of those pixels times their
weights, so the derivative reaches the image through the gather and the coordinate through the
weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .... import ops
from ....dtypes import INT64
from ....ir import sizes
from ....ir.sizes import Dim, product
from ....ir.tensor import Tensor

CUBIC_COEFFICIENT = -0.75
# Beyond any image, and within every integer type.
_FAR = 2.0**30


class Taps(NamedTuple):
    """The pixels around coordinates on one axis. Axis 0 runs over the taps."""

    pixel: Tensor
    # None for a single tap.
    weight: Tensor | None


def as_pixel(whole: Tensor) -> Tensor:
    return ops.astype(ops.clip(ops.stop_gradient(whole), -_FAR, _FAR), INT64)


def size_of(count: Tensor) -> Dim:
    """A count that may be computed at run time, as a size."""
    return sizes.maximum(ops.as_size(ops.astype(count, INT64)), 0)


def rounded_away(x: Tensor) -> Tensor:
    """The nearest whole number, with ties going away from 0."""
    return ops.where(ops.equal(x - ops.floor(x), 0.5), x + ops.sign(x) * 0.5, ops.round(x))


def cubic_near(distance: Tensor, a: float) -> Tensor:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Tensor, a: float) -> Tensor:
    return (((distance - 5) * distance + 8) * distance - 4) * a


def taps_around(coordinate: Tensor, mode: str, a: float = CUBIC_COEFFICIENT) -> Taps:
    """On a pixel, the derivative along a coordinate is the one towards the next pixel."""
    if mode == "nearest":
        return Taps(ops.expand_dims(as_pixel(ops.round(coordinate)), 0), None)
    whole = ops.floor(coordinate)
    part = coordinate - whole
    weights, first = [1 - part, part], 0
    if mode == "cubic":
        near = [cubic_near(part, a), cubic_near(1 - part, a)]
        weights, first = [cubic_far(1 + part, a), *near, cubic_far(2 - part, a)], -1
    offsets = ops.iota(len(weights), 0, coordinate.ndim + 1) + first
    return Taps(as_pixel(whole) + offsets, ops.stack(weights))


def weighted_pixels(x: Tensor, image: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Each combination of taps times its weight: [combination, *points, channel].

    `image` says which of the batch a point reads. It broadcasts with the taps, which must lie
    within x and have equal ranks.
    """
    rank, index, weight = len(taps), image, None
    for axis, (size, along) in enumerate(zip(x.shape[2:], taps, strict=True)):
        others = [i for i in range(rank) if i != axis]
        index = index * size + ops.expand_dims(along.pixel, others)
        if along.weight is not None:
            factor = ops.expand_dims(along.weight, others)
            weight = factor if weight is None else weight * factor
    # With the channels last, one index fetches a whole row.
    rows = ops.reshape(ops.moveaxis(x, 1, -1), [x.shape[0] * product(x.shape[2:]), x.shape[1]])
    found = ops.take(rows, index, 0)
    found = found if weight is None else found * ops.expand_dims(weight, -1)
    return ops.reshape(found, (product(found.shape[:rank]), *found.shape[rank:]))


def interpolated(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """[batch, point, channel] from taps of [tap, batch, point]. Outside x there are zeros."""
    framed = ops.pad(x, [(0, 0)] * 2 + [(1, 1)] * len(taps))
    inside = [
        each._replace(pixel=ops.clip(each.pixel + 1, 0, size + 1))
        for each, size in zip(taps, x.shape[2:], strict=True)
    ]
    return interpolated_inside(framed, inside)


def interpolated_inside(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    return ops.sum(weighted_pixels(x, ops.iota(x.shape[0], 0, 2), taps), 0)
