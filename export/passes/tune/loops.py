"""Merge a loop with the later loops that retrace its steps, so that it need not record them.

The tangent of a Loop is a second Loop, which takes each state from the first one's history and
computes the step again. Only reverse mode needs that history. In forward mode one loop can carry
the state and its tangents together, in constant memory.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

from ....builder import primitives as P
from ....builder.ir.interpreter import Env
from ....builder.ir.node import Node, Tensors, originating
from ....builder.ir.tensor import Tensor
from ....builder.ir.walk import ancestors
from ...target import Target
from ..rewriter import Rewriter, Rules
from ..tables import SIMPLIFICATIONS


def _records(loop: P.LoopParts, state: Sequence[Tensor], rows: Sequence[Tensor]) -> Env:
    """For each stacked output of the loop, the value that one step adds to it."""
    return dict(zip((*loop.history, *loop.stacked), (*state, *rows), strict=True))


def _row_reads(loop: P.LoopParts) -> list[Node]:
    """The nodes that take the row with the step's own number."""
    takes = (node for node in loop.body.nodes if node.op is P.Take and node.attrs["axis"] == 0)
    return [node for node in takes if node.inputs[1] is loop.body.params[0]]


def _follows(node: Node, group: Sequence[Node], later: set[Tensor]) -> bool:
    """Whether the Loop takes the group's steps, and needs nothing of `later` but their rows."""
    own, loops = P.LoopParts(node), list(map(P.LoopParts, group))
    if not P.is_counted(own.go, own.body) or own.steps.shape != loops[0].steps.shape:
        return False
    records = {stack for loop in loops for stack in (*loop.history, *loop.stacked)}
    reads = {read for read in _row_reads(own) if read.inputs[0] in records}
    others = (operand for each in own.body.nodes if each not in reads for operand in each.inputs)
    return bool(reads) and later.isdisjoint(chain(own.initial, own.body.results, others))


def _grouped(nodes: Iterable[Node], groups: dict[Node, list[Node]]) -> list[Node]:
    """Find the groups of loops, and order the nodes so that all that a group needs comes first."""
    # Each node's stage is the serial number of the last group that it depends on, or belongs to.
    stages: dict[Node, int] = {}
    leaders: dict[int, Node] = {}
    for node in nodes:
        stage = max((stages.get(operand.node, -1) for operand in node.inputs), default=-1)
        if node.op is P.Loop:
            later = {operand for operand in node.inputs if stages.get(operand.node) == stage}
            group = groups[leaders[stage]] if stage in leaders and node.origin.order else None
            if group and _follows(node, group, later):
                group.append(node)
            else:
                stage, leaders[node.serial], groups[node] = node.serial, node, [node]
        stages[node] = stage
    return sorted(stages, key=stages.__getitem__)


class _Merging(Rewriter):
    def __init__(self, target: Target, names: dict[Tensor, str]) -> None:
        super().__init__(Rules(), SIMPLIFICATIONS, target, names)
        self.groups: dict[Node, list[Node]] = {}

    def nodes_of(self, body: P.Body) -> list[Node]:
        return _grouped(body.nodes, self.groups)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if len(self.groups.get(node, ())) > 1:
            with originating(self.groups[node][-1].origin):
                self._merge(list(map(P.LoopParts, self.groups[node])), env)
        if node.outputs[0] in env:
            return [env[output] for output in node.outputs]
        return super().visit(node, env)

    def _merge(self, loops: list[P.LoopParts], env: Env) -> None:
        def renewed(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [env.get(tensor, tensor) for tensor in tensors]

        def step(index: Tensor, *joint: Tensor) -> list[Tensor]:
            states, known, found = iter(joint), Env(), list[Tensors]()
            for loop in loops:
                state = list(islice(states, len(loop.state)))
                given = dict(zip(loop.captures, renewed(loop.captures), strict=True))
                reads = ((read.outputs[0], read.inputs[0]) for read in _row_reads(loop))
                given |= {row: known[stack] for row, stack in reads if stack in known}
                found.append(loop.body.inline([index, *state], given))
                known |= _records(loop, state, loop.results(found[-1])[1])
            after, rows = zip(*map(P.LoopParts.results, loops, found), strict=True)
            return [found[0][0], *chain(*after, *rows)]

        limit, go = renewed([loops[0].limit, loops[0].go])
        initial = renewed(each for loop in loops for each in loop.initial)
        kept = list(map(P.invariant_dims, initial, chain(*(loop.invariants for loop in loops))))
        joint = P.LoopParts(P.loop(limit, go, initial, step, kept)[0].node)
        for role in ("final", "stacked", "history"):
            olds = (old for loop in loops for old in getattr(loop, role))
            env.update(zip(olds, getattr(joint, role), strict=True))
        env.update((loop.steps, joint.steps) for loop in loops)


def with_loops_merged(
    results: list[Tensor], target: Target, names: dict[Tensor, str]
) -> list[Tensor]:
    """`results`, computed with one Loop for each group of loops that take the same steps."""
    merging, nodes = _Merging(target, names), ancestors(results)
    ordered = _grouped(nodes, merging.groups)
    for body in (body for node in P.with_bodies(nodes) for body in P.bodies_of(node)):
        merging.nodes_of(body)
    if all(len(group) == 1 for group in merging.groups.values()):
        return results
    merging.run(ordered, merging.env)
    return [merging.env.get(result, result) for result in results]
