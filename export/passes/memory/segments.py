"""Choosing where to cut a forward pass, so that the checkpoints and one segment take least room."""

import math
from collections.abc import Container, Iterator, Sequence

from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.node import Node
from ....builder.ir.tensor import Tensor
from ....builder.ir.walk import ancestors

# What a dynamic size counts as.
_NOMINAL_SIZE = 128
# Each attempt has about 1.4 times as many segments as the one before.
_ATTEMPTS = 17


def _bytes(tensor: Tensor) -> int:
    if not tensor.has_rank:
        return _NOMINAL_SIZE
    nominal: dict[sizes.Atom, sizes.Dim] = dict.fromkeys(
        sizes.leaves_of(tensor.shape), _NOMINAL_SIZE
    )
    shape = sizes.replace_atoms(tensor.shape, nominal) if nominal else tensor.shape
    return tensor.dtype.itemsize * math.prod(max(int(size), 1) for size in shape)


class _Planner:
    def __init__(self, nodes: Sequence[Node], residuals: Container[Tensor]) -> None:
        self._nodes = nodes
        self._bytes = {output: _bytes(output) for node in nodes for output in node.outputs}
        self._made = [sum(self._bytes[t] for t in node.outputs) for node in nodes]
        self._held = [sum(self._bytes[t] for t in n.outputs if t in residuals) for n in nodes]

    def _start(self, end: int, budget: float, stored: Container[Tensor]) -> int:
        """Of the starts that fill at least half the budget, the one with least to store."""
        reads: set[Tensor] = set()
        made, cost, best = 0, 0, (math.inf, 0)
        for position in reversed(range(end)):
            node = self._nodes[position]
            cost -= sum(self._bytes[output] for output in node.outputs if output in reads)
            for operand in node.inputs:
                if operand in self._bytes and operand not in reads and operand not in stored:
                    reads.add(operand)
                    cost += self._bytes[operand]
            made += self._made[position]
            if 2 * made >= budget:
                best = min(best, (cost, position))
            if made >= budget:
                break
        return best[1]

    def _plan(self, budget: float) -> tuple[int, int, list[int]]:
        """The peak memory, the number of segments and the start of each."""
        stored: set[Tensor] = set()
        starts, helds, end = [], [], len(self._nodes)
        while end:
            start = self._start(end, budget, stored)
            if held := sum(self._held[start:end]):
                segment = self._nodes[start:end]
                reads = {t for node in segment for t in node.inputs if t in self._bytes}
                stored |= reads.difference(t for node in segment for t in node.outputs)
            starts.append(start)
            helds.append(held)
            end = start
        # The last segment is not computed again, and its buffers seldom suit the others.
        largest = sum(helds[:1]) + max(helds[1:], default=0)
        return largest + sum(map(self._bytes.__getitem__, stored)), len(starts), starts[::-1]

    def best_starts(self) -> list[int]:
        total = sum(self._made)
        return min(self._plan(total / 2 ** (attempt / 2)) for attempt in range(_ATTEMPTS))[2]


def segments(nodes: Sequence[Node], residuals: Container[Tensor]) -> Iterator[Sequence[Node]]:
    """`nodes` in consecutive runs. `residuals` are the values that the backward pass reads."""
    starts = _Planner(nodes, residuals).best_starts()
    for start, end in zip(starts, [*starts[1:], len(nodes)], strict=False):
        yield nodes[start:end]


def _as_large(node: Node) -> list[Tensor]:
    if node.op is P.MatMul:
        return []
    alike = (t for t in node.inputs if t.dims == node.outputs[0].dims)
    return [t for t in alike if t.node.op.linear or t.node.op is P.Softmax]


def asked_for(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """For each value that asks to be computed again, the run from the matrix product before it."""
    asking = [node for node in nodes if node.origin.recomputes]
    inner = {operand.node for node in asking for operand in node.inputs}
    for node in asking:
        if node not in inner:
            run = ancestors(node.outputs, follow=_as_large)
            if any(each.op is P.MatMul for each in run):
                yield run
