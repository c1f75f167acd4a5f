"""Batching If and Loop.

Items that take different paths still go together: each branch or step is computed for all of them,
and `where` keeps what each has asked for. They run one by one only if they draw random numbers, or
if a shape differs between them.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import INT64, is_integer
from ....builder.errors import UnknownRankError
from ....builder.ir.node import Node
from ....builder.ir.sizes import Dim, leaves_of
from ....builder.ir.tensor import Tensor
from ...analysis.activity import active_in_loop, active_outputs, value_inputs
from ...registry import BatchedOutput, Lengths, Shared, Tangents, batch_rule
from ...transforms.batch import Batching, Ragged, batched, item_of
from .lockstep import inline_idling


def _given(node: Node, inputs: Tangents) -> dict[Tensor, Tensor]:
    return {x: many for x, many in zip(node.inputs, inputs, strict=True) if many is not None}


def _chosen(batching: Batching, flags: list[bool]) -> list[Tensor]:
    triples = zip(batching.stacked(), batching.items, flags, strict=True)
    return [many if flag else item for many, item, flag in triples]


def _selected(flags: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(ops.reshape(flags, [*flags.shape, *[1] * (then.ndim - 1)]), then, otherwise)


def _is_fixed(dims: Any) -> bool:
    return isinstance(dims, tuple) and None not in dims


def _in_lockstep(
    rule: Callable[..., list[BatchedOutput]], *args: Any
) -> list[BatchedOutput] | None:
    try:
        return rule(*args)
    except (Ragged, UnknownRankError):
        return None


def _for_those(
    running: Tensor, body: P.Body, args: Sequence[Tensor], given: dict[Tensor, Tensor]
) -> list[Tensor]:
    """The body's results for each item, right where `running`. All but the first of `args` vary."""
    is_running, items = item_of(running), list(map(item_of, args[1:]))
    results = inline_idling(body, [*args[:1], *items], is_running, [*given, *body.params[1:]])
    batches = given | dict(zip([is_running, *items], [running, *args[1:]], strict=True))
    return Batching(results, batches, running.shape[0], {*args, *body.captures}).stacked()


def _both_branches(node: Node, given: dict[Tensor, Tensor], count: Dim) -> list[BatchedOutput]:
    defining = (leaf.tensor for y in node.outputs for leaf in leaves_of(y.shape))
    if any(tensor.node is node or tensor in given for tensor in defining):
        raise Ragged
    chosen = ops.reshape(given[node.inputs[0]], [count])

    def results_of(body: P.Body, running: Tensor) -> Sequence[Tensor]:
        work = (each for each in body.nodes if each.inputs)
        if all(each.op.elementwise and not is_integer(each.outputs[0].dtype) for each in work):
            return _for_those(running, body, (), given)
        # A branch that no item takes may be costly, or fail on what the items share.
        return P.branch(
            ops.any(running),
            lambda: _for_those(running, body, (), given),
            lambda: [ops.zeros([count, *y.shape], y.dtype) for y in node.outputs],
        )

    then, otherwise = map(results_of, node.attrs["branches"], (chosen, ~chosen))
    return [_selected(chosen, *pair) for pair in zip(then, otherwise, strict=True)]


def _until_all_are_done(
    parts: P.LoopParts, given: dict[Tensor, Tensor], count: Dim
) -> list[BatchedOutput]:
    """An item that is done keeps its state. Its history has rows that no derivative asks for."""
    if not all(map(_is_fixed, parts.invariants)):
        raise Ragged
    limits = given.get(parts.limit)

    def step(index: Tensor, running: Tensor, taken: Tensor, *state: Tensor) -> list[Tensor]:
        go_on, *after = _for_those(running, parts.body, [index, *state], given)
        held = (_selected(running, *pair) for pair in zip(after, state, strict=False))
        going = running & ops.reshape(go_on, [count])
        going = going if limits is None else going & (index + 1 < limits)
        return [ops.any(going), going, taken + ops.astype(running, INT64), *held]

    go, *state = (batched(x, given.get(x), count) for x in (parts.go, *parts.initial))
    go = go if limits is None else go & (limits > 0)
    initial = [go, ops.zeros([count], INT64), *state]
    limit = parts.limit if limits is None else ops.constant(ops.UNLIMITED)
    new = P.LoopParts(P.loop(limit, ops.any(go), initial, step, [t.dims for t in initial])[0].node)
    history = (ops.moveaxis(each, 1, 0) for each in new.history[2:])
    return [Lengths(new.final[1]), *new.final[2:], *[None] * len(parts.rows), *history]


@batch_rule(P.If)
def _if(node: Node, inputs: Tangents, count: Dim) -> list[BatchedOutput] | None:
    if P.draws_random(node):
        return None
    given = _given(node, inputs)
    if inputs[0] is not None:
        return _in_lockstep(_both_branches, node, given, count)
    mapped = set(active_outputs(node, given, value_inputs))
    flags = [output in mapped for output in node.outputs]

    def results_of(body: P.Body) -> list[Tensor]:
        return _chosen(Batching(body.inline(()), given, count, set(body.captures)), flags)

    then, otherwise = node.attrs["branches"]
    results = P.branch(node.inputs[0], lambda: results_of(then), lambda: results_of(otherwise))
    return [y if flag else Shared(y) for y, flag in zip(results, flags, strict=True)]


@batch_rule(P.Loop)
def _loop(node: Node, inputs: Tangents, count: Dim) -> list[BatchedOutput] | None:
    parts, given = P.LoopParts(node), _given(node, inputs)
    mapped = active_in_loop(parts, given, value_inputs)
    if P.draws_random(node):
        return None
    if mapped.steps:
        return _in_lockstep(_until_all_are_done, parts, given, count)

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        items = [item_of(t) if flag else t for t, flag in zip(state, mapped.final, strict=True)]
        batches = given | dict(compress(zip(items, state, strict=True), mapped.final))
        stop = {index, *items, *parts.body.captures}
        batching = Batching(parts.body.inline([index, *items]), batches, count, stop)
        return _chosen(batching, [False, *mapped.final, *mapped.stacked])

    initial, invariants = list(parts.initial), list(parts.invariants)
    for slot in compress(range(len(initial)), mapped.final):
        if not isinstance(invariants[slot], tuple):
            raise Ragged
        initial[slot] = batched(initial[slot], given.get(initial[slot]), count)
        invariants[slot] = (count, *invariants[slot])
    new = parts.outputs(P.loop(parts.limit, parts.go, initial, step, invariants))

    def by_item(stacks: Any, flags: Any) -> list[Tensor]:
        return [ops.moveaxis(y, 1, 0) if flag else y for y, flag in zip(stacks, flags, strict=True)]

    stacked, history = by_item(new.stacked, mapped.stacked), by_item(new.history, mapped.history)
    outputs = new._replace(stacked=stacked, history=history).flat()
    return [y if flag else Shared(y) for y, flag in zip(outputs, mapped.flat(), strict=True)]
