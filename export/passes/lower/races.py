"""Scatter-adds for engines whose threads lose updates where they meet at a repeated index.

OpenCV's ScatterElements does so, once it has enough elements to share out. Where it is known which
indices can repeat, the file keeps them apart. Otherwise it makes that engine refuse: merging the
repeats first takes a sort, which costs twenty times the scatter on every engine.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ....builder import match, ops
from ....builder.dtypes import INT64
from ....builder.ir import sizes
from ....builder.ir.node import Origin, originating
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import known_array
from ..kernel import kernel
from ..marks import Positions
from ..rewriter import current

# In elements times axes. OpenCV runs a smaller scatter on one thread.
_LEAST_SHARED = 1536
_MOST_GROUPS = 25
_MOST_SLOTS_PER_UPDATE = 4
_ORIGIN = Origin("ScatterElements", "refuse_where_threads_lose_updates")


def may_race(size: Dim, rank: int = 2) -> bool:
    return current().target.has_racing_scatter and not sizes.at_least(
        _LEAST_SHARED - 1, size * rank
    )


def guarded(index: Tensor, updates: Tensor) -> Tensor:
    """The index, plus a 0 that OpenCV refuses to compute if it would share these updates out.

    It refuses two updates for one element, which the standard allows.
    """
    if not may_race(updates.size, updates.ndim):
        return index
    none = ops.zeros([sizes.minimum(updates.size * updates.ndim // _LEAST_SHARED, 1) + 1], INT64)
    with originating(_ORIGIN):
        one = ops.zeros([1], INT64)
        zero = kernel("ScatterElements", one, none, none, shape=[1], reduction="add")
    return index + ops.astype(zero, index.dtype)


def distinct_groups(index: Tensor, updates: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The indices and updates of a pool, in groups whose windows do not overlap, or else none."""
    source = match.source(index, "reshape")
    periods = source.node.attrs.get("periods") if source.node.op is Positions else None
    if periods is None or math.prod(periods) > _MOST_GROUPS or index.dims != updates.dims:
        return []

    def groups(x: Tensor) -> Iterator[Tensor]:
        for starts in itertools.product(*map(range, periods)):
            yield ops.flatten(x[tuple(map(slice, starts, source.shape, periods))])

    return list(zip(groups(source), groups(ops.reshape(updates, source.shape)), strict=True))


def known_slots(index: Tensor, length: Dim) -> Tensor | None:
    """For a constant index, [slots, destinations]: the position of an update, or `index.size`."""
    places = known_array(index)
    if places is None or not isinstance(length, int) or not places.size:
        return None
    if places.min() < -length or places.max() >= length:
        return None
    places = places.reshape(-1) % length
    order = np.argsort(places, kind="stable")
    slots = np.arange(places.size) - np.searchsorted(places[order], places[order])
    if (slots.max() + 1) * length > _MOST_SLOTS_PER_UPDATE * places.size:
        return None
    table = np.full((slots.max() + 1, length), places.size, np.int64)
    table[slots, places[order]] = order
    return ops.constant(table)
