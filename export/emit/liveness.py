"""Which tensors a set of outputs needs, down to the single state of a loop."""

from collections.abc import Iterable, Sequence
from itertools import compress

from ...builder import primitives as P
from ...builder.ir.node import Node
from ...builder.ir.sizes import Dim, leaves_of
from ...builder.ir.tensor import Tensor
from ..passes.kernel import Kernel, kernel_inputs
from ..passes.marks import Marked


def live_tensors(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> set[Tensor]:
    """An input that is wanted only for its sizes is not live: another may have them too."""
    live = set(outputs)
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(_needs(node, live))
    return live


def _defining(shape: Iterable[Dim]) -> list[Tensor]:
    leaves = leaves_of(shape)
    return [leaf.tensor for leaf in leaves if not leaf.is_dim or leaf.tensor.node.op is not P.Input]


def _needs(node: Node, live: set[Tensor]) -> Iterable[Tensor]:
    op = node.op
    if op is P.Sizes:
        return _defining(node.attrs["sizes"])
    if op is P.Pad:
        # Its form also computes with the sizes of its operand.
        pairs = zip(node.outputs[0].shape, node.inputs[0].shape, strict=True)
        return [*node.inputs, *_defining([total - size for total, size in pairs])]
    if op is Kernel:
        return kernel_inputs(node)
    if op is P.Assume or op is Marked:
        return node.inputs[:1]
    if op is P.If:
        flags = [output in live for output in node.outputs]
        inside = [live_tensors(b.nodes, compress(b.results, flags)) for b in node.attrs["branches"]]
        return [node.inputs[0], *inside[0], *inside[1]]
    if op is P.Loop:
        parts = P.LoopParts(node)
        flags, needed = live_in_loop(parts, live)
        # Its form states the sizes of each row, which the runtime cannot know after zero steps.
        stacks = [t for t in (*parts.stacked, *parts.history) if t in live and t.has_rank]
        rows = _defining(size for stack in stacks for size in stack.shape[1:])
        return [parts.limit, parts.go, *compress(parts.initial, flags), *needed, *rows]
    return node.inputs


def live_in_loop(parts: P.LoopParts, live: set[Tensor]) -> tuple[list[bool], set[Tensor]]:
    """Which states the loop has to carry, and the live tensors of its body."""
    rows = [row for row, stacked in zip(parts.rows, parts.stacked, strict=True) if stacked in live]
    flags = [a in live or b in live for a, b in zip(parts.final, parts.history, strict=True)]
    while True:
        wanted = [parts.body.results[0], *rows, *compress(parts.next_state, flags)]
        inside = live_tensors(parts.body.nodes, wanted)
        grown = [flag or state in inside for flag, state in zip(flags, parts.state, strict=True)]
        if grown == flags:
            return flags, inside
        flags = grown
