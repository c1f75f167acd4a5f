"""Finding the first NaN or infinity that reaches a model's outputs.

A node *makes* a bad element if it still gives it once the bad elements of its operands are replaced
by 1. Every other bad element is inherited. In the same way, a bad element stems from some marked
ones if it changes when those are put back. So no operator needs a rule, and a NaN that Where drops
or a mask of -inf that Softmax absorbs leads nowhere.

One run lists the places that make bad elements. Each further run marks all that were made up to
some place, and shows whether a mark reaches an output. Bisection finds the first that does.
"""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto

from ...builder.dtypes import Array, is_float
from ...builder.files.storage import Storage
from ..errors import RunError
from .stepping import Block, Plan, Step

# Orders what happens in a run: the position of a node, then for a body its step and the position
# in it, and last the number of the output. Inputs and weights come before all nodes.
Place: TypeAlias = tuple[int, ...]


class Value:
    """An array or a sequence of them, with its bad elements."""

    def __init__(self, array: Any, only_nan: bool) -> None:
        self.array, self._only_nan = array, only_nan
        # Which elements stem from the marked ones, or None if none do.
        self.marked: Array | None = None
        numbers = self.numbers
        has_floats = is_float(numbers.dtype) and numbers.size
        # Both are NaN if any element is, and finding them takes no memory.
        self.range = (float(numbers.min()), float(numbers.max())) if has_floats else None
        self.is_bad = self.range is not None and bool(self._test(np.array(self.range)).any())

    def _test(self, numbers: Array) -> Array:
        return np.isnan(numbers) if self._only_nan else ~np.isfinite(numbers)

    @property
    def numbers(self) -> Array:
        if isinstance(self.array, list):
            return np.concatenate([np.ravel(each) for each in self.array] or [np.zeros(0)])
        return np.asarray(self.array)

    @property
    def bad(self) -> Array:
        return self._test(self.numbers)

    def mark(self, elements: Array) -> None:
        self.marked = elements if elements.any() else None

    def _with_ones(self, where: Array) -> Any:
        numbers = np.where(where, np.ones((), self.numbers.dtype), self.numbers)
        if not isinstance(self.array, list):
            return numbers
        parts = np.split(numbers, np.cumsum([each.size for each in self.array])[:-1])
        return [part.reshape(each.shape) for part, each in zip(parts, self.array, strict=True)]

    # Cached, since each step of a loop may use the same large value.
    @functools.cached_property
    def healed(self) -> Any:
        return self._with_ones(self.bad) if self.is_bad else self.array

    @functools.cached_property
    def only_marked(self) -> Any:
        return self.healed if self.marked is None else self._with_ones(self.bad & ~self.marked)

    def drop_copies(self) -> None:
        for name in ("healed", "only_marked"):
            vars(self).pop(name, None)


class Birth(NamedTuple):
    """Where bad elements are made."""

    # None for an input or a weight.
    node: NodeProto | None
    operands: dict[str, Any]
    name: str
    numbers: Array
    # The flat indices of the elements.
    made: Array
    # The loops and branches around the node, from the outermost, each with its step.
    within: tuple[tuple[NodeProto, int], ...]


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


class Run:
    """One run of the model.

    Args:
        last: The last place whose bad elements are marked, and how many of its own are. Without
            it, the run lists all such places in `counts`.
        draws: The results of random nodes, which all runs share.
    """

    def __init__(
        self,
        plan: Plan,
        feeds: Mapping[str, Any],
        only_nan: bool,
        draws: dict[Place, list[Any]],
        last: tuple[Place, int] | None = None,
    ) -> None:
        self._only_nan, self._draws, self._last = only_nan, draws, last
        self._stored: dict[str, Storage] = dict(plan.stored)
        self._leaves = {name: i for i, name in enumerate([*feeds, *plan.stored])}
        self._within: tuple[tuple[NodeProto, int], ...] = ()
        self.counts: dict[Place, int] = {}
        self.birth: Birth | None = None
        # The lowest and highest element of each float value outside bodies.
        self.ranges: dict[str, tuple[float, float] | None] = {}
        # The outputs that are bad, and those that a mark reaches.
        self.spoilt: list[str] = []
        self.reached: list[str] = []
        scope = {name: self._leaf(name, array) for name, array in feeds.items()}
        self._steps(plan.main, scope, (), set(plan.main.outputs))

    def _leaf(self, name: str, array: Any) -> Value:
        value = Value(array, self._only_nan)
        if value.is_bad:
            place = (-1, self._leaves.setdefault(name, len(self._leaves)))
            value.mark(self._marks_of_made(place, value, value.bad, name))
        return value

    def _marks_of_made(
        self,
        place: Place,
        value: Value,
        made: Array,
        name: str,
        node: NodeProto | None = None,
        operands: Mapping[str, Value] | None = None,
    ) -> Array:
        if self._last is None and made.any():
            self.counts[place] = int(made.sum())
        if self._last is None or place != self._last[0]:
            return made & (self._last is not None and place < self._last[0])
        indices = np.flatnonzero(made)
        arrays = {key: each.numbers for key, each in (operands or {}).items()}
        self.birth = Birth(node, arrays, name, value.numbers, indices, self._within)
        marks = np.zeros(made.shape, bool)
        marks.flat[indices[: self._last[1]]] = True
        return marks

    def _value(self, name: str, scope: Mapping[str, Value]) -> Value:
        return scope[name] if name in scope else self._leaf(name, self._stored[name].array())

    def _steps(self, block: Block, scope: dict[str, Value], place: Place, ends: set[str]) -> None:
        for step in block.steps:
            operands = {name: self._value(name, scope) for name in step.reads}
            results = self._step(step, operands, (*place, step.position))
            scope.update(zip(step.outputs, results, strict=True))
            for name, value in operands.items():
                if not place or name not in block.captures:
                    value.drop_copies()
            if not place:
                self.ranges.update((name, value.range) for name, value in operands.items())
                self.spoilt += [n for n in step.outputs if n in ends and scope[n].is_bad]
                self.reached += [
                    n for n in step.outputs if n in ends and scope[n].marked is not None
                ]
            for name in step.frees:
                if not place or name not in ends:
                    scope.pop(name, None)

    def _values(self, arrays: Sequence[Any]) -> list[Value]:
        return [Value(array, self._only_nan) for array in arrays]

    def _step(self, step: Step, operands: dict[str, Value], place: Place) -> list[Value]:
        arrays = [value.array for value in operands.values()]
        entries = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}
        enter = entries.get(step.node.op_type)
        if step.is_random:
            if enter:
                return enter(step, operands, place)
            if place not in self._draws:
                self._draws[place] = step(arrays)
        results = self._values(self._draws[place] if step.is_random else step(arrays))
        if any(value.is_bad for value in results):
            if enter:
                return enter(step, operands, place)
            self._explain(step, operands, results, place)
        return results

    def _explain(
        self, step: Step, operands: dict[str, Value], results: list[Value], place: Place
    ) -> None:
        """Find which bad elements of a node's results it made, and which stem from marked ones."""
        given, last = operands.values(), self._last
        has_marks = any(value.marked is not None for value in given)
        if last is not None and not has_marks and place > last[0]:
            return

        def tried(arrays: list[Any]) -> list[Array] | None:
            try:
                found = [value.numbers for value in self._values(step(arrays))]
            except RunError:
                return None
            fits = all(a.shape == b.numbers.shape for a, b in zip(found, results, strict=True))
            return found if fits and not step.is_random else None

        inherits = any(value.is_bad for value in given)
        healed = tried([value.healed for value in given]) if inherits else None
        if healed is not None and has_marks:
            is_all = all(
                v.marked is not None and (v.marked == v.bad).all() for v in given if v.is_bad
            )
            kept = None if is_all else tried([value.only_marked for value in given])
        else:
            kept = None
        for i, (name, value) in enumerate(zip(step.outputs, results, strict=True)):
            if value.is_bad:
                bad = value.bad
                made = bad & (not inherits if healed is None else _same(healed[i], value.numbers))
                marks = bad & ~made & has_marks
                if kept is not None and healed is not None:
                    marks &= ~np.isfinite(kept[i]) & ~_same(kept[i], healed[i])
                own = self._marks_of_made((*place, i), value, made, name, step.node, operands)
                value.mark(marks | own)

    def _body(
        self, step: Step, body: Block, given: Mapping[str, Value], place: Place
    ) -> list[Value]:
        scope, outer = dict(given), self._within
        self._stored.update(body.stored)
        self._within = (*outer, (step.node, place[-1]))
        self._steps(body, scope, place, set(body.outputs))
        self._within = outer
        return [self._value(name, scope) for name in body.outputs]

    def _branch(self, step: Step, operands: dict[str, Value], place: Place) -> list[Value]:
        holds = operands[step.node.input[0]].array.all()
        body = step.bodies["then_branch" if holds else "else_branch"]
        results = self._body(step, body, operands, (*place, 0))
        return [value for name, value in zip(step.node.output, results, strict=True) if name]

    def _turn(
        self, step: Step, arguments: list[Value], operands: dict[str, Value], place: Place
    ) -> list[Value]:
        """One step of a loop. It goes node by node only if a result is bad."""
        body = step.bodies["body"]
        given = dict(zip(body.inputs, arguments, strict=True))
        given.update((name, operands[name]) for name in body.captures)
        if not step.is_random:
            results = self._values(body.whole([value.array for value in given.values()]))
            if not any(value.is_bad for value in results):
                return results
        return self._body(step, body, given, place)

    def _scan(self, step: Step, operands: dict[str, Value], place: Place) -> list[Value]:
        """Export writes Scan only over the numbers of its steps, and without a state."""
        rows = [
            self._turn(step, self._values([np.array(number)]), operands, (*place, int(number)))
            for number in operands[step.node.input[0]].array
        ]
        return list(map(self._stacked, zip(*rows, strict=True)))

    def _loop(self, step: Step, operands: dict[str, Value], place: Place) -> list[Value]:
        node = step.node
        limit = operands[node.input[0]].array.item() if node.input[0] else np.inf
        go = not node.input[1] or bool(operands[node.input[1]].array.all())
        state = [operands[name] for name in node.input[2:]]
        rows: list[list[Value]] = []
        while go and len(rows) < limit:
            arguments = [*self._values([np.array(len(rows)), np.array(True)]), *state]
            results = self._turn(step, arguments, operands, (*place, len(rows)))
            go = not node.input[1] or bool(results[0].array.all())
            state = results[1 : 1 + len(state)]
            rows.append(results[1 + len(state) :])
        stacks = list(map(self._stacked, zip(*rows, strict=True)))
        found = [value for name, value in zip(node.output, [*state, *stacks], strict=False) if name]
        if len(found) < len(step.outputs):
            # Only ONNX Runtime knows the shapes of stacks without rows.
            found += self._values(step([v.array for v in operands.values()])[len(found) :])
        return found

    def _stacked(self, rows: Sequence[Value]) -> Value:
        stack = Value(np.stack([row.array for row in rows]), self._only_nan)
        blank = np.zeros(rows[0].array.shape, bool)
        stack.mark(np.stack([blank if row.marked is None else row.marked for row in rows]))
        return stack


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """The least number below `count` for which `holds` does, as it does for all that follow.

    The last is known to hold. The answer is usually small, so the search starts from 0.
    """
    low, high = 0, 0
    while high < count - 1 and not holds(high):
        low, high = high + 1, min(4 * high + 1, count - 1)
    return bisect.bisect_left(range(high), True, low, key=holds)


class Culprit(NamedTuple):
    birth: Birth
    # The flat index of the first element that reaches an output.
    element: int
    reached: list[str]
    ranges: Mapping[str, tuple[float, float] | None]


def find_culprit(
    plan: Plan, feeds: Mapping[str, Any], draws: dict[Place, list[Any]], only_nan: bool = False
) -> Culprit | None:
    """The first bad element that reaches an output, or None if the outputs are finite."""
    run = functools.partial(Run, plan, feeds, only_nan, draws)
    survey = run()
    if not survey.spoilt:
        return None
    places, counts = sorted(survey.counts), survey.counts
    marking = functools.lru_cache(2)(run)
    place = places[
        _first(len(places), lambda i: bool(marking((places[i], counts[places[i]])).reached))
    ]
    position = _first(counts[place], lambda i: bool(marking((place, i + 1)).reached))
    found = marking((place, position + 1))
    assert found.birth is not None
    return Culprit(found.birth, int(found.birth.made[position]), found.reached, survey.ranges)
