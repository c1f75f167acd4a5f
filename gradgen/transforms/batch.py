"""Apply a graph to many values at once, for `vmap` and for Jacobians.

Each node that depends on an item is rebuilt by its batching rule, with the batch as axis 0. All
other nodes are shared between the items.
"""

from collections.abc import Container, Mapping, Sequence
from itertools import compress

from ...builder import ops
from ...builder import primitives as P
from ...builder.errors import UnknownRankError
from ...builder.ir.interpreter import Env, Interpreter
from ...builder.ir.node import Node, reapply
from ...builder.ir.sizes import Dim, leaves_of, maximum
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements, shape_of
from ...builder.ir.walk import Older, ancestors
from ...builder.substitution import Substitution
from ..registry import BATCH, BatchedOutput, Lengths, Shared, Tangent, Tangents


class Ragged(Exception):
    """A shape may differ from item to item, so no tensor can hold the batch."""


def batched(x: Tensor, many: Tangent, count: Dim) -> Tensor:
    """`many`, or where there is none, x for each item."""
    return ops.broadcast_to(x, (count, *x.shape)) if many is None else many


def aligned(many: Tensor, rank: int) -> Tensor:
    """A batch whose items have been given leading axes of size 1, up to `rank`."""
    count, *shape = many.shape
    return ops.reshape(many, [count, *[1] * (rank - len(shape)), *shape])


def item_of(many: Tensor) -> Tensor:
    """A stand-in for one item of a batch."""
    return P.placeholder(many, dims=many.shape[1:])


def broadcasting(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    """The rule of a primitive whose operands broadcast against each other."""
    rank, pairs = node.outputs[0].ndim, zip(node.inputs, inputs, strict=True)
    return node.op(*(x if many is None else aligned(many, rank) for x, many in pairs), **node.attrs)


class Batching(Interpreter):
    """`outputs` where each key of `batches` stands for one item of its value.

    What depends on no item is shared. Raises Ragged where a shape depends on one.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        batches: Mapping[Tensor, Tensor],
        count: Dim,
        stop: Container[Tensor] = (),
    ) -> None:
        self._batches, self._count = dict(batches), count
        nodes = ancestors(outputs, Older(batches, stop))
        self._read = {*outputs, *(operand for node in nodes for operand in node.inputs)}
        # An item is replaced only where its sizes are now read off the batch.
        env: Env = {}
        self.run(nodes, env)
        self.items = [env.get(output, output) for output in outputs]
        self.batches = list(map(self._batches.get, self.items))

    def stacked(self) -> list[Tensor]:
        pairs = zip(self.items, self.batches, strict=True)
        return [batched(item, many, self._count) for item, many in pairs]

    def run_body(self, body: P.Body, env: Env) -> None:
        # The rules of If and Loop build a body again before they batch it.
        Interpreter().run_body(body, env)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        operands = [env.get(operand, operand) for operand in node.inputs]
        inputs = list(map(self._batches.get, operands))
        if all(many is None for many in inputs):
            return super().visit(node, env)
        if node.op is P.Fused:
            return operands[-len(node.outputs) :]
        if node.op is P.RuntimeShape:
            return [shape_of(item_of(self._batches[operands[0]]))]
        wanted = [output in self._read for output in node.outputs]
        node = super().visit(node, env)[0].node
        inputs = list(map(self._batches.get, node.inputs))
        rule = BATCH.get(node.op, broadcasting if node.op.elementwise else None)
        results = rule(node, inputs, self._count) if rule else None
        listed = [results] if isinstance(results, Tensor) else results
        if listed is None or any(result is None for result in compress(listed, wanted)):
            listed = self._one_by_one(node, inputs, wanted)
        return [self._item(*pair) for pair in zip(node.outputs, listed, strict=True)]

    def _has_own_sizes(self, y: Tensor) -> bool:
        """Whether a size of y comes from its own node or from an item."""
        defining = (leaf.tensor for leaf in leaves_of(y.shape))
        return any(t.node is y.node or t in self._batches for t in defining)

    def _item(self, y: Tensor, result: BatchedOutput) -> Tensor:
        if isinstance(result, Shared):
            return result.tensor
        if result is None:
            return y
        if isinstance(result, Lengths):
            length = item_of(result.lengths)
            y = P.placeholder(y, dims=(maximum(elements(length)[0], 0),))
            self._batches[y] = self._batches[length] = result.lengths
            return y
        if not result.has_rank:
            raise Ragged
        if not y.has_rank or self._has_own_sizes(y):
            y = item_of(result)
        self._batches[y] = ops.assume_shape(result, (self._count, *y.shape))
        return y

    def _one_by_one(self, node: Node, inputs: Tangents, wanted: list[bool]) -> list[Tangent]:
        outputs = [y for y, flag in zip(node.outputs, wanted, strict=True) if flag]
        if any(not y.has_rank or self._has_own_sizes(y) for y in outputs):
            raise Ragged

        def step(index: Tensor) -> list[Tensor]:
            pairs = zip(node.inputs, inputs, strict=True)
            items = [x if many is None else ops.take(many, index, 0) for x, many in pairs]
            return [y for y, flag in zip(reapply(node, items), wanted, strict=True) if flag]

        stacked = iter(ops.counted_loop(self._count, step, ())[1])
        return [next(stacked) if flag else None for flag in wanted]


def batch(
    outputs: Tangents, batches: Mapping[Tensor, Tensor], count: Dim, stop: Container[Tensor] = ()
) -> list[Tangent]:
    """`outputs` for each of `count` values of the keys of `batches`, stacked along axis 0."""
    present = [output for output in outputs if output is not None]

    def step(index: Tensor) -> list[Tensor]:
        items = {item: ops.take(many, index, 0) for item, many in batches.items()}
        return Substitution(present, items).outputs

    try:
        stacked = iter(Batching(present, batches, count, stop).stacked())
    except (Ragged, UnknownRankError):
        stacked = iter(ops.counted_loop(count, step, ())[1])
    return [None if output is None else next(stacked) for output in outputs]
