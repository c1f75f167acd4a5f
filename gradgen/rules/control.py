"""Rules of If and Loop.

The tangent of either is a second node of its kind, whose body computes the forward values again
and then their tangents. A Loop's body starts from the forward loop's history. So the memory is one
state for each step, and bodies nest freely. Outputs whose tangent is not wanted come as None.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from operator import and_, or_
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.errors import NotDifferentiableError
from ...builder.ir.node import Node, Origin, Tensors, differentiable_inputs, next_serial, scope
from ...builder.ir.sizes import Shape, leaves_of, maximum
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements, shape_of
from ..analysis.activity import Follow, active_in_loop, active_outputs
from ..registry import TRANSPOSE, Tangent, Tangents, add_tangents, node_jvp, where_flagged
from ..transforms.linearize import (
    Blocked,
    linearize,
    tangent_placeholder,
    zero_tangent,
)
from ..transforms.transpose import transpose
from .updates import Update, separated


def _reject_randomness(body: P.Body) -> None:
    for node in body.nodes:
        if node.op is P.Onnx and node.attrs["form"].is_random:
            raise NotDifferentiableError(
                f"its body draws random numbers ({node.origin.op}), and the derivative would draw "
                "other ones. Draw them outside the body."
            )
        for inner in P.bodies_of(node):
            _reject_randomness(inner)


def _present(keys: Iterable[Tensor], values: Iterable[Tangent]) -> dict[Tensor, Tensor]:
    return {key: value for key, value in zip(keys, values, strict=True) if value is not None}


def _filled(tangents: Tangents, likes: Sequence[Tensor]) -> list[Tensor]:
    return [zero_tangent(x) if dx is None else dx for dx, x in zip(tangents, likes, strict=True)]


def _recomputed(body: P.Body, args: Sequence[Tensor]) -> tuple[Tensors, set[Tensor]]:
    """The body's results on `args`, and where a walk back from them must end."""
    return body.inline(args), {*args, *body.captures}


@node_jvp(P.If)
def _if(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    seeds = _present(inputs, tangents)
    active = set(active_outputs(node, set(seeds)))
    flags = [output in active for output in outputs]
    if not any(flags):
        return [None] * len(outputs)

    obstacles: list[tuple[Origin, str]] = []

    def tangents_of(body: P.Body) -> list[Tensor]:
        _reject_randomness(body)
        results, stop = _recomputed(body, ())
        results = tuple(compress(results, flags))
        try:
            found = _filled(linearize(results, seeds, stop), results)
        except Blocked as error:
            # Carry on, so that one message lists what is in the way in both branches.
            obstacles.extend(error.obstacles)
            found = list(map(zero_tangent, results))
        # Where the branches differ in rank, a real Reshape tells a reader of the file each one.
        return [
            ops.assume_shape(t, y.dims) if y.has_rank else P.Reshape(t, shape_of(y))
            for t, y in zip(found, compress(outputs, flags), strict=True)
        ]

    then, otherwise = node.attrs["branches"]
    results = P.branch(inputs[0], lambda: tangents_of(then), lambda: tangents_of(otherwise))
    if obstacles:
        raise Blocked(obstacles)
    return where_flagged(flags, results)


def _if_transpose(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
    wrt, start, is_nested = list(compress(node.inputs, linear)), next_serial(), bool(scope.traces)
    # For each branch, its Updates and the position in `wrt` of each.
    updates: list[list[tuple[int, Update]]] = []
    is_dense = [False] * len(wrt)

    def cotangents_of(body: P.Body) -> list[Tensor]:
        results, stop = _recomputed(body, ())
        found = transpose(results, cts, wrt, stop)
        updates.append([])
        for slot, ct in enumerate(found):
            found[slot], own = separated(ct, start) if is_nested else (ct, [])
            is_dense[slot] |= found[slot] is not None
            updates[-1] += [(slot, each.padded(each.room())) for each in own]
        return [*_filled(found, wrt), *(t for _, each in updates[-1] for t in each[:2])]

    bodies = [P.trace(partial(cotangents_of, body)) for body in node.attrs["branches"]]

    def completed(taken: P.Body) -> list[Tensor]:
        """The branch's results, and zeros for the Updates of the other."""
        results = taken.inline(())
        extras = (
            results[len(wrt) :] if body is taken else map(ops.zeros_like, body.results[len(wrt) :])
            for body in bodies
        )
        return [*results[: len(wrt)], *chain(*extras)]

    found = P.branch(node.inputs[0], *(partial(completed, body) for body in bodies))
    totals, extras = where_flagged(is_dense, compress(found, is_dense)), found[len(wrt) :]
    for (slot, each), values, index in zip(chain(*updates), extras[::2], extras[1::2], strict=True):
        placed = each._replace(values=values, positions=index).placed(wrt[slot])
        totals[slot] = add_tangents(totals[slot], placed)
    return where_flagged(linear, totals)


def _changes_shape(dims: Any) -> bool:
    return not isinstance(dims, tuple) or any(size is None for size in dims)


def _upstream(body: P.Body, results: Iterable[Tensor], follow: Follow) -> set[Tensor]:
    """The tensors that lie before `results`, told apart by output in inner branches."""
    found = set(results)
    for node in reversed(body.nodes):
        given = [output in found for output in node.outputs]
        if not any(given):
            continue
        if follow is differentiable_inputs and node.op is P.If:
            for branch in node.attrs["branches"]:
                found |= _upstream(branch, compress(branch.results, given), follow)
        else:
            found.update(follow(node))
    return found


def _states_before(parts: P.LoopParts, given: P.LoopOutputs[bool], follow: Follow) -> list[bool]:
    """Which states lie before the outputs that are flagged in `given`, over any number of steps."""
    flags = list(map(or_, given.final, given.history))
    while True:
        results = [*compress(parts.next_state, flags), *compress(parts.rows, given.stacked)]
        read = _upstream(parts.body, results, follow)
        grown = [flag or state in read for flag, state in zip(flags, parts.state, strict=True)]
        if grown == flags:
            return flags
        flags = grown


@node_jvp(P.Loop)
def _loop(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    parts = P.LoopParts(node)
    _reject_randomness(parts.body)
    seeds = _present(inputs, tangents)
    asked = parts.outputs([output is not None for output in outputs])
    active = active_in_loop(parts, seeds)
    state_flags = list(map(and_, active.final, _states_before(parts, asked, differentiable_inputs)))
    row_flags = list(map(and_, active.stacked, asked.stacked))
    flags = P.LoopOutputs(False, state_flags, row_flags, state_flags)
    if not any(flags.flat()):
        return [None] * len(outputs)
    needed = _states_before(parts, flags, lambda each: each.inputs)
    if any(map(_changes_shape, compress(parts.invariants, needed))):
        wanted = flags._replace(
            final=list(map(and_, state_flags, asked.final)), history=[False] * len(needed)
        )
        padded = _with_padded_state(parts, needed, row_flags)
        results = list(compress(padded, [*wanted.final, *row_flags]))
        return where_flagged(wanted.flat(), linearize(results, seeds, set(inputs)))
    histories = list(compress(parts.history, needed))
    captured = {capture: seeds[capture] for capture in parts.captures if capture in seeds}

    def step(index: Tensor, *state_tangents: Tensor) -> list[Tensor]:
        state = _among_state(parts, needed, [ops.take(h, index, 0) for h in histories])
        results, stop = _recomputed(parts.body, [index, *state])
        after, rows = parts.results(results)
        wanted = [*compress(after, state_flags), *compress(rows, row_flags)]
        state_seeds = dict(zip(compress(state, state_flags), state_tangents, strict=True))
        found = _filled(linearize(wanted, {**captured, **state_seeds}, stop), wanted)
        stacks = zip(found[len(state_seeds) :], compress(parts.stacked, row_flags), strict=True)
        return [*found[: len(state_seeds)], *(ops.assume_shape(t, y.shape[1:]) for t, y in stacks)]

    initial = _filled(
        list(compress(parts.inputs(tangents).initial, state_flags)),
        list(compress(parts.initial, state_flags)),
    )
    loop = P.counted(ops.as_tensor(parts.steps.shape[0]), initial, step)
    return where_flagged(flags.flat(), loop[1:])


def _among_state(
    parts: P.LoopParts, needed: Sequence[bool], given: Sequence[Tensor]
) -> list[Tensor]:
    """The needed states in their positions, between stand-ins that no result will depend on."""
    return [
        P.placeholder(param) if value is None else value
        for param, value in zip(parts.state, where_flagged(needed, given), strict=True)
    ]


def _with_padded_state(
    parts: P.LoopParts, needed: Sequence[bool], row_flags: Sequence[bool]
) -> list[Any]:
    """The flagged results of a loop whose state changes shape, from a loop whose state does not.

    A first run finds the largest shape of each state. The second carries the state in a buffer of
    that shape, beside its true shape.
    """
    initial, patterns = (list(compress(each, needed)) for each in (parts.initial, parts.invariants))
    if any(not state.has_rank for state in compress(parts.state, needed)):
        raise NotDifferentiableError("its state is not a tensor of one known rank in all steps.")
    trips, count = parts.steps.shape[0], len(initial)
    varying = [slot for slot, dims in enumerate(patterns) if _changes_shape(dims)]

    def advance(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = parts.body.inline([index, *_among_state(parts, needed, state)])
        after, rows = parts.results(results)
        return list(compress(after, needed)), list(compress(rows, row_flags))

    def measure(index: Tensor, *state: Tensor) -> list[Tensor]:
        after, _ = advance(index, state[:count])
        peaks = zip(varying, state[count:], strict=True)
        return [ops.constant(True), *after, *(ops.maximum(p, shape_of(after[i])) for i, p in peaks)]

    shapes = [shape_of(initial[slot]) for slot in varying]
    invariants = [*patterns, *(shape.dims for shape in shapes)]
    limit, go = ops.as_tensor(trips), ops.constant(True)
    measured = P.loop(limit, go, [*initial, *shapes], measure, invariants)
    peaks = zip(varying, P.LoopParts(measured[0].node).final[count:], strict=True)
    largest = {slot: _natural(ops.stop_gradient(peak)) for slot, peak in peaks}

    def open_axes(slot: int) -> list[int]:
        return [axis for axis, size in enumerate(patterns[slot]) if size is None]

    def packed(state: Sequence[Tensor]) -> list[Tensor]:
        buffers = list(state)
        for slot in varying:
            windows = {axis: (0, largest[slot][axis], 1) for axis in open_axes(slot)}
            buffers[slot] = ops.embed_axes(state[slot], windows)
        return [*buffers, *(shape_of(state[slot]) for slot in varying)]

    def unpacked(buffers: Sequence[Tensor]) -> list[Tensor]:
        state = list(buffers[:count])
        for slot, shape in zip(varying, buffers[count:], strict=True):
            windows = {axis: (0, _natural(shape)[axis], 1) for axis in open_axes(slot)}
            state[slot] = ops.narrow_axes(state[slot], windows)
        return state

    def step(index: Tensor, *buffers: Tensor) -> list[Tensor]:
        after, rows = advance(index, unpacked(buffers))
        return [*packed(after), *rows]

    final, stacked = ops.counted_loop(trips, step, packed(initial))
    return [*where_flagged(needed, unpacked(final)), *where_flagged(row_flags, stacked)]


def _natural(shape: Tensor) -> Shape:
    return tuple(maximum(size, 0) for size in elements(shape))


def _loop_transpose(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
    parts, start = P.LoopParts(node), next_serial()
    body, count, trips = parts.body, len(parts.state), parts.steps.shape[0]
    captures = list(compress(parts.captures, parts.inputs(linear).captures))
    if not P.is_counted(parts.go, body):
        raise NotDifferentiableError(
            "a derivative rule may not pass a tangent to a while loop. Give the loop a fixed "
            "number of steps, with og.scan."
        )
    _, ct_final, ct_stacked, ct_history = parts.outputs(cts)

    # A state with no cotangent gets no zeros either, as they could meet an infinite slope.
    reached = _states_before(
        parts, parts.outputs([ct is not None for ct in cts]), differentiable_inputs
    )
    # Each with its capture, and whether it is the row at the step's own number.
    updates: list[tuple[Tensor, Update, bool]] = []
    summed: set[Tensor] = set()

    def step(counter: Tensor, *carried: Tensor) -> list[Tensor]:
        index = trips - 1 - counter
        state = [tangent_placeholder(each) for each in carried[:count]]

        def at_step(stacked: Tangents) -> list[Tangent]:
            return [None if ct is None else ops.take(ct, index, 0) for ct in stacked]

        results, stop = _recomputed(body, [index, *state])
        seeds = [*where_flagged(reached, compress(carried, reached)), *at_step(ct_stacked)]
        wrt = [*state, *captures]
        found = transpose(results[1:], seeds, wrt, stop)
        for slot, capture in enumerate(captures, count):
            found[slot], own = separated(found[slot], start)
            summed.update(() if found[slot] is None else [capture])
            for each in own:
                is_fixed = all(
                    P.is_outer(leaf.tensor, start) for leaf in leaves_of(each.positions.shape)
                )
                each = each if is_fixed else each.padded(each.room())
                updates.append((capture, each, each.positions is index))
        totals = _filled(
            list(map(add_tangents, found, [*at_step(ct_history), *carried[count:]])), wrt
        )
        return [*totals, *(t for _, each, _ in updates for t in each[:2])]

    initial = [*_filled(ct_final, parts.initial), *map(zero_tangent, captures)]
    final, stacked = ops.counted_loop(trips, step, initial)
    sums = zip(captures, final[count:], strict=True)
    totals: dict[Tensor, Tangent] = {t: total for t, total in sums if t in summed}
    for (capture, each, is_row), rows, index in zip(
        updates, stacked[::2], stacked[1::2], strict=True
    ):
        rows, axis = ops.moveaxis(rows, 0, each.axis), each.axis
        if is_row:
            placed = ops.embed_axes(ops.flip(rows, axis), {axis: (0, each.view[axis], 1)})
        else:
            placed = ops.take_add(rows, index, each.view[axis], axis)
        total = add_tangents(totals.get(capture), ops.reshape(placed, capture.shape))
        totals[capture] = total
    ct_initial = where_flagged(reached, compress(final, reached))
    return P.LoopInputs(None, None, ct_initial, list(map(totals.get, parts.captures))).flat()


TRANSPOSE[P.If] = _if_transpose
TRANSPOSE[P.Loop] = _loop_transpose
