"""Batching If and Loop. Where the items may take different paths or draw random
numbers, they run one by one.
"""

from itertools import compress
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir.node import Node
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from ...analysis.activity import active_in_loop, active_outputs, value_inputs
from ...registry import Shared, Tangents, batch_rule
from ...transforms.batch import Batching, Ragged, batched, item_of


def _given(node: Node, inputs: Tangents) -> dict[Tensor, Tensor]:
    return {x: many for x, many in zip(node.inputs, inputs, strict=True) if many is not None}


def _chosen(batching: Batching, flags: list[bool]) -> list[Tensor]:
    triples = zip(batching.stacked(), batching.items, flags, strict=True)
    return [many if flag else item for many, item, flag in triples]


@batch_rule(P.If)
def _if(node: Node, inputs: Tangents, count: Dim) -> list[Tensor | Shared] | None:
    if inputs[0] is not None or P.draws_random(node):
        return None
    given = _given(node, inputs)
    mapped = set(active_outputs(node, given, value_inputs))
    flags = [output in mapped for output in node.outputs]

    def results_of(body: P.Body) -> list[Tensor]:
        return _chosen(Batching(body.inline(()), given, count, set(body.captures)), flags)

    then, otherwise = node.attrs["branches"]
    results = P.branch(node.inputs[0], lambda: results_of(then), lambda: results_of(otherwise))
    return [y if flag else Shared(y) for y, flag in zip(results, flags, strict=True)]


@batch_rule(P.Loop)
def _loop(node: Node, inputs: Tangents, count: Dim) -> list[Tensor | Shared] | None:
    parts, given = P.LoopParts(node), _given(node, inputs)
    mapped = active_in_loop(parts, given, value_inputs)
    if mapped.steps or P.draws_random(node):
        return None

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
