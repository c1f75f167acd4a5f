"""Passing patterns along a linear graph, and through its branches and loops.

This is forward mode on sets: each element of a tangent carries the elements of the seed that it can
depend on. An If whose condition is unknown gives the union of its branches. A loop is followed step
by step, until it ends or its patterns stop changing. If its number of steps is unknown, the
patterns of all steps are united.
"""

import contextlib
import math
from collections.abc import Container, Iterable, Sequence
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import Array
from ...builder.errors import ShapeError
from ...builder.ir import sizes
from ...builder.ir.node import Node
from ...builder.ir.sizes import Leaf, Size
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements
from ..analysis.activity import active_nodes, value_inputs
from . import patterns
from .knowledge import Knowledge
from .patterns import Ints, Pattern, fitted, includes, union
from .rules import Patterns, passed_on

Found: TypeAlias = dict[Tensor, Pattern]

_STEPS_BEFORE_POOLING, _MOST_TIES_TO_POOL = 4, 10_000_000


def require_static(tensor: Tensor) -> None:
    """Refuse a size that an input brings, and which its user can therefore fix."""
    for leaf in sizes.leaves_of(tensor.shape if tensor.has_rank else ()):
        if leaf.is_dim and leaf.tensor.node.op is P.Input:
            name = leaf.tensor.name
            shape = ",".join(str(n) if isinstance(n, int) else "N" for n in leaf.tensor.shape)
            raise ShapeError(
                f"a sparse matrix needs static sizes, and axis {leaf.index} of {leaf.tensor!r} is "
                f"dynamic. Declare that input with ints, load the model with shapes={{{name!r}: "
                f"[{shape}]}}, or on the command line give --shape {name}={shape}."
            )


class _Plan(NamedTuple):
    """The nodes that a tangent reaches, and for each tensor the last one to read it."""

    nodes: list[Node]
    last_reader: dict[Tensor, Node | None]


def _plan(results: Sequence[Tensor], sources: Iterable[Tensor], stop: Container[Tensor]) -> _Plan:
    nodes, _ = active_nodes(results, sources, stop, value_inputs)
    readers: dict[Tensor, Node | None] = {x: node for node in nodes for x in node.inputs}
    return _Plan(nodes, readers | dict.fromkeys(results))


class _Propagation:
    def __init__(self) -> None:
        self._plans: dict[tuple[P.Body, frozenset[Tensor]], _Plan] = {}

    def run(self, known: Knowledge, plan: _Plan, found: Found) -> None:
        for node in plan.nodes:
            if found.keys().isdisjoint(value_inputs(node)):
                continue
            inputs = [found.get(operand) for operand in node.inputs]
            results: Patterns
            if node.op is P.Fused:
                results = inputs[-len(node.outputs) :]
            elif node.op is P.If and inputs[0] is None:
                results = self._if(known, node, found)
            elif node.op is P.Loop and inputs[0] is None and inputs[1] is None:
                results = self._loop(known, P.LoopParts(node), found, plan.last_reader)
            else:
                results = passed_on(known, node, inputs)
            for output, pattern in zip(node.outputs, results, strict=True):
                if pattern is not None and output in plan.last_reader:
                    found[output] = pattern
                    if known.shape(output) is None:
                        require_static(output)
            for operand in node.inputs:
                if plan.last_reader[operand] is node:
                    found.pop(operand, None)

    def _body(self, known: Knowledge, body: P.Body, outer: Found, state: Patterns) -> Patterns:
        found = {capture: outer[capture] for capture in body.captures if capture in outer}
        found.update((x, dx) for x, dx in zip(body.params[1:], state, strict=True) if dx)
        key = body, frozenset(found)
        if key not in self._plans:
            self._plans[key] = _plan(body.results, found, body)
        self.run(known, self._plans[key], found)
        return [found.get(result) for result in body.results]

    def _if(self, known: Knowledge, node: Node, found: Found) -> Patterns:
        condition, branches = known.value(node.inputs[0]), node.attrs["branches"]
        taken = branches if condition is None else [branches[not condition.all()]]
        results = [self._body(known.inside(body), body, found, ()) for body in taken]
        shapes = map(known.extent, node.outputs)
        return [
            union((fitted(side, shape) for side in sides), shape)
            for shape, *sides in zip(shapes, *results, strict=True)
        ]

    def _pooled(self, step: Knowledge, body: P.Body, state: Sequence[Pattern]) -> list[Pattern]:
        """Elements that read each other end with one set, to which diffusion would take long."""
        whole = patterns.concatenated([each.reshape((-1,)) for each in state], 0)
        cuts = np.cumsum([each.ids.size for each in state])[:-1]

        def pieces(pattern: Pattern) -> list[Pattern]:
            pairs = zip(np.split(pattern.ids, cuts), state, strict=True)
            return [pattern.with_ids(ids.reshape(like.ids.shape)) for ids, like in pairs]

        after = self._body(step, body, {}, pieces(patterns.identity(whole.ids.shape)))[1:]
        reads = [fitted(new, old.ids.shape) for new, old in zip(after, state, strict=False)]
        ties = patterns.concatenated([each.reshape((-1,)) for each in reads], 0)
        if ties.entries > _MOST_TIES_TO_POOL:
            return list(state)
        groups = _mutual_groups(*ties.coordinates(), whole.ids.size)
        pools = patterns.scattered(whole, groups, groups.shape)
        return pieces(pools.with_ids(pools.ids[groups]))

    def _loop(
        self, known: Knowledge, parts: P.LoopParts, found: Found, read: Container[Tensor]
    ) -> Patterns:
        body, steps = parts.body, known.steps(parts)
        shapes = [known.inside(body).extent(state) for state in parts.state]
        state = list(map(fitted, map(found.get, parts.initial), shapes))
        stacks = [*parts.stacked, *parts.history]
        is_read = [stack in read for stack in stacks]
        row_shapes = [shape[1:] for shape in map(known.extent, compress(stacks, is_read))]
        # Runs of equal steps: their number, and their rows.
        runs: list[tuple[int, list[Pattern]]] = []
        entries = 0
        most = _most_steps(known, parts) if steps is None else steps
        for index in range(most):
            if (
                steps is None
                and index == _STEPS_BEFORE_POOLING
                and most >= sum(map(math.prod, shapes))
            ):
                state = self._pooled(known.inside(body), body, state)
            step = known.inside(body, None if steps is None else np.array(index))
            results = self._body(step, body, found, state)
            if results[0] is not None:
                return passed_on(
                    known, parts.steps.node, [*map(found.get, parts.steps.node.inputs)]
                )
            after, made = parts.results(results)
            rows = list(map(fitted, compress([*made, *state], is_read), row_shapes))
            before, state = state, list(map(fitted, after, shapes))
            if steps is None:
                # The loop may end after any step, so all that a state has had counts.
                state = [union(pair, pair[0].ids.shape) for pair in zip(before, state, strict=True)]
            is_settled = not step.has_read_given and all(map(_is_same, before, state))
            if steps is None:
                runs = [(1, rows)]
            else:
                runs.append((steps - index if is_settled else 1, rows))
                entries += runs[-1][0] * sum(row.entries for row in rows)
                patterns.check_entries(entries)
            if is_settled:
                break
        stacked = iter(_stacked(runs, shape, slot) for slot, shape in enumerate(row_shapes))
        outputs = [None, *state, *(next(stacked) if flag else None for flag in is_read)]
        return list(map(fitted, outputs, map(known.extent, parts.steps.node.outputs)))


def _mutual_groups(readers: Array, read: Array, count: int) -> Array:
    """For each element the least one that it is joined to, by pairs that read each other."""
    is_mutual = np.isin(readers << 32 | read, read << 32 | readers, assume_unique=True)
    readers, read, groups = readers[is_mutual], read[is_mutual], np.arange(count)
    while (groups[readers] != groups[read]).any():
        np.minimum.at(groups, groups[readers], groups[read])
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups


def _is_same(a: Pattern, b: Pattern) -> bool:
    return a.entries == b.entries and includes(a, b)


def _stacked(runs: Sequence[tuple[int, list[Pattern]]], shape: Ints, slot: int) -> Pattern | None:
    parts = [rows[slot].broadcast((count, *shape)) for count, rows in runs]
    return patterns.concatenated(parts, 0) if parts else None


def _most_steps(known: Knowledge, parts: P.LoopParts) -> int:
    """A bound on the steps of a loop, which may take as many as a while loop before it did."""
    limit = known.value(parts.limit)
    if limit is not None:
        return int(limit.item())
    with contextlib.suppress(ShapeError):
        (size,) = elements(parts.limit)
        atom = size.atom if isinstance(size, Size) else None
        if isinstance(atom, Leaf) and atom.tensor.node.op is P.Loop:
            earlier = P.LoopParts(atom.tensor.node)
            if atom.is_dim and atom.tensor is earlier.steps:
                return _most_steps(known, earlier)
    return np.iinfo(np.int64).max


def pattern_of(result: Tensor, seed: Tensor, shape: Ints, known: Knowledge) -> Pattern:
    """Which elements of `seed`, whose shape is given, each of `result` can depend on."""
    found = {seed: patterns.identity(shape)}
    _Propagation().run(known, _plan([result], [seed], {seed}), found)
    return fitted(found.get(result), known.extent(result))
