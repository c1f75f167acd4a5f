"""What the proof knows about a tangent: which sample each of its elements comes from.

A state of None means that the tangent depends on no sample.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.node import Node
from ....builder.ir.sizes import Dim, Shape, product
from .facts import Facts, divides


class One(NamedTuple):
    """All elements come from one sample."""

    sample: Dim


class Rows(NamedTuple):
    """Reshaped to [outer, length, inner], row i of the middle axis is from sample first + step i.

    So a Reshape changes nothing. A row whose sample does not exist, as in padding, has none.
    """

    outer: Dim
    length: Dim
    inner: Dim
    first: Dim = 0
    step: int = 1

    def place(self, shape: Shape) -> "Place":
        start, stop = 0, len(shape)
        while start < stop and divides(product(shape[: start + 1]), self.outer):
            start += 1
        while start < stop and divides(product(shape[stop - 1 :]), self.inner):
            stop -= 1
        outer, inner = self.outer // product(shape[:start]), self.inner // product(shape[stop:])
        return Place(range(start, stop), self._replace(outer=outer, inner=inner))


class Place(NamedTuple):
    """The axes of a tensor that the samples run along, and how they lie within those."""

    axes: range
    rows: Rows

    @property
    def is_pure(self) -> bool:
        """Whether they are all that one axis holds."""
        return len(self.axes) == 1 and self.rows.outer == self.rows.inner == 1

    def within(self, shape: Shape) -> Rows:
        outer = product(shape[: self.axes.start]) * self.rows.outer
        return self.rows._replace(
            outer=outer, inner=self.rows.inner * product(shape[self.axes.stop :])
        )


def along(shape: Shape, axis: int, first: Dim = 0, step: int = 1) -> Rows:
    return Rows(product(shape[:axis]), shape[axis], product(shape[axis + 1 :]), first, step)


class Lost(NamedTuple):
    """The proof ended at `node`. `how` says what it plainly does; None, that it is unclear."""

    node: Node
    how: str | None = None


REORDERS = "selects or reorders them"
State: TypeAlias = One | Rows | Lost | None


def simplified(state: State, facts: Facts) -> State:
    if isinstance(state, One):
        state = Rows(1, 1, 1, state.sample)
    if not isinstance(state, Rows):
        return state
    outer, length, inner, first = map(facts.size, state[:4])
    low, high = (first, first + state.step * (length - 1))[:: 1 if state.step > 0 else -1]
    if 0 in (outer, length, inner) or sizes.at_least(low, facts.count) or sizes.at_least(-1, high):
        return None
    return One(first) if length == 1 else Rows(outer, length, inner, first, state.step)


def fitted(state: State, shape: Shape, facts: Facts) -> State:
    """The state of the same elements in `shape`, whose symbols may be others."""
    if not isinstance(state, Rows):
        return state
    total = product(shape)
    if total == 0:
        return None
    if divides(state.length * state.inner, total):
        return state._replace(outer=total // (state.length * state.inner))
    if divides(state.length * state.outer, total):
        return state._replace(inner=total // (state.length * state.outer))
    axes, rows = state.place(shape)
    if len(axes) == 1:
        facts.learn(shape[axes.start], product(rows[:3]))
    return simplified(state if axes else One(state.first), facts)


def worst(losses: Iterable[Lost]) -> Lost:
    return min(losses, key=lambda lost: lost.how is None)


def joined(states: Iterable[State], node: Node, facts: Facts) -> State:
    """The state of elements that come from all of `states`, which are of one shape."""
    present = [state for each in states if (state := simplified(each, facts)) is not None]
    if losses := [state for state in present if isinstance(state, Lost)]:
        return worst(losses)
    for other in present[1:]:
        if other != present[0]:
            # A selection may give each element only one of them.
            is_selection = node.op in (P.Where, P.If, P.Loop)
            return Lost(node, None if is_selection else _conflict(present[0], other, facts))
    return present[0] if present else None


def _conflict(a: State, b: State, facts: Facts) -> str | None:
    if not isinstance(a, Rows) or not isinstance(b, Rows):
        return "combines one sample with the others"
    if a.length != b.length:
        return None
    if a.outer != b.outer and a.inner != b.inner:
        return "pairs each sample with the others"
    if a.step != b.step:
        return "combines them in different orders"
    shift = a.first - b.first
    is_near = isinstance(shift, int) and shift != 0 and not sizes.at_least(abs(shift), facts.count)
    return "combines each with its neighbours" if is_near else None
