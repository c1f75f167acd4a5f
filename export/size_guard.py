"""The run-time check of the sizes that loading took to be equal on the word of their names."""

from collections.abc import Sequence

from ..builder import ops
from ..builder.dtypes import CONTAINER, INT64, is_float
from ..builder.graph import Graph
from ..builder.ir.node import Origin, originating
from ..builder.ir.sizes import Dim, Leaf
from ..builder.ir.tensor import Tensor
from ..builder.ir.values import leaves_under
from .emit.emitter import Emitter
from .emit.steps import Block, Value

# ONNX Runtime's message quotes the name of the node that fails.
_ORIGIN = Origin("Reshape", "input_sizes_of_one_name_must_be_equal")


def _compared(
    graph: Graph, outputs: Sequence[Tensor], listed: Sequence[Tensor] | None
) -> list[tuple[Dim, Dim]]:
    fed = set(leaves_under(outputs) if listed is None else listed)
    pairs: list[tuple[Dim, Dim]] = []
    for group in graph._joined_axes:
        axes = [(graph.inputs[name], axis) for name, axis in group if graph.inputs[name] in fed]
        # New leaves, as the inputs' shapes hold one symbol for all of these.
        own = [Leaf(tensor, axis, is_dim=True).size() for tensor, axis in axes]
        pairs += [(own[0], other) for other in own[1:]]
    return pairs


def size_guard(
    outputs: Sequence[Tensor], graph: Graph | None, listed: Sequence[Tensor] | None
) -> list[Tensor]:
    """If there are such sizes, a zero that fails to be computed where they differ."""
    pairs = _compared(graph, outputs, listed) if graph is not None and graph._joined_axes else []
    with originating(_ORIGIN):
        return [ops.requiring_equal(ops.zeros([1], INT64), pairs)] if pairs else []


def depend_on(guard: Tensor, e: Emitter) -> None:
    """Make the last step read the guard, so that no tool drops the check as dead.

    It reads it through a Reshape of one operand, which is free. One of an output would be a copy.
    """
    block, zero, e.origin = e.block, e.value(guard), _ORIGIN
    own = Block(steps=block.steps, outputs=[zero])
    own.prune(set())
    block.prune(set())
    shared = set(own.steps)
    others = [step for step in block.steps if step not in shared]
    for position in reversed(range(len(others))):
        step = others[position]
        operands = [
            v for v in step.inputs if v and (v.tensor is None or v.tensor.dtype != CONTAINER)
        ]
        if operands:
            host = min(operands, key=_disturbance)
            block.steps = own.steps + others[:position]
            (shape,) = e.step("Shape", [host], [True], {}).outputs
            checked = e.op("Reshape", host, e.op("Add", shape, zero), allowzero=1)
            step.inputs[step.inputs.index(host)], checked.tensor = checked, host.tensor
            block.steps += others[position:]
            return


def _disturbance(operand: Value) -> tuple[bool, bool]:
    """The runtime packs stored operands ahead of time, and fuses steps that pass floats."""
    return operand.storage is not None, operand.tensor is None or is_float(operand.tensor.dtype)
