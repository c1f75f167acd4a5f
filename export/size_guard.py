"""The file's own check that the axes which it takes to be of one size are so.

ONNX Runtime does not compare the sizes of one name. Given 1 for one of them it would broadcast, and
a derivative, which counts on their being equal, would be wrong.
"""

from collections.abc import Iterable, Sequence

from ..builder.dtypes import CONTAINER, INT64, is_float, to_onnx_type
from ..builder.graph import Graph
from ..builder.ir.node import Origin
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ..builder.ir.values import leaves_under, sizes_tensor
from .emit.emitter import Emitter
from .emit.steps import Block, Value

# ONNX Runtime's message quotes the name of the node that fails.
_ORIGIN = Origin("Reshape", "input_sizes_of_one_name_must_be_equal")


def joined_inputs(outputs: Sequence[Tensor], graph: Graph | None) -> set[Tensor]:
    """The inputs under `outputs` with sizes that loading took to be equal, by their names.

    The file must take these to compare them, even if nothing else in it uses them.
    """
    if graph is None or not graph._joined_axes:
        return set()
    used = set(leaves_under(outputs))
    groups = ([graph.inputs[name] for name, _ in group] for group in graph._joined_axes)
    present = ([x for x in group if x in used] for group in groups)
    return {x for group in present if len(group) > 1 for x in group}


def guard_sizes(e: Emitter, inputs: Iterable[Value]) -> None:
    """Make the run fail if two axes of `inputs` that share a dynamic size differ."""
    firsts: dict[Dim, tuple[Value, int]] = {}
    pairs = []
    for value in inputs:
        assert value.tensor is not None
        for axis, size in enumerate(value.tensor.shape if value.tensor.has_rank else ()):
            if not isinstance(size, int) and firsts.setdefault(size, (value, axis)) != (
                value,
                axis,
            ):
                pairs.append((firsts[size], (value, axis)))
    if not pairs:
        return
    e.origin, sides = _ORIGIN, []
    for side in zip(*pairs, strict=True):
        parts = [e.op("Shape", value, start=axis, end=axis + 1) for value, axis in side]
        sides.append(e.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0])
    same = e.op("Cast", e.op("Equal", *sides), to=to_onnx_type(INT64))
    same = e.op("ReduceMin", same) if len(pairs) > 1 else same
    # One element cannot take the length 2. An engine that skips this step gets 1 for `zero`, and
    # fails where that is added to a shape.
    zero = e.op("Reshape", e.op("Sub", e.ints([1]), same), e.op("Sub", e.ints([2]), same))
    # IREE needs its type.
    zero.tensor = sizes_tensor([0])
    _depend_on(zero, e)


def _depend_on(zero: Value, e: Emitter) -> None:
    """Make the last step read the guard, so that no tool drops the check as dead.

    It reads it through a Reshape of one operand, which is free. One of an output would be a copy.
    """
    block = e.block
    own = Block(steps=block.steps, outputs=[zero])
    own.prune(set())
    block.prune(set())
    shared = set(own.steps)
    others = [step for step in block.steps if step not in shared]
    # A scalar has no size to add the guard to, and ONNX Runtime 1.17 then makes one up.
    for can_host in (_has_axes, _is_tensor):
        for position, step in reversed(list(enumerate(others))):
            if operands := [v for v in step.inputs if v and can_host(v)]:
                host = min(operands, key=_disturbance)
                block.steps = own.steps + others[:position]
                (shape,) = e.step("Shape", [host], [True], {}).outputs
                checked = e.op("Reshape", host, e.op("Add", shape, zero), allowzero=1)
                step.inputs[step.inputs.index(host)], checked.tensor = checked, host.tensor
                block.steps += others[position:]
                return


def _is_tensor(operand: Value) -> bool:
    return operand.tensor is None or operand.tensor.dtype != CONTAINER


def _has_axes(operand: Value) -> bool:
    return _is_tensor(operand) and operand.tensor is not None and operand.tensor.dims != ()


def _disturbance(operand: Value) -> tuple[bool, bool]:
    """The runtime packs stored operands ahead of time, and fuses steps that pass floats."""
    return operand.storage is not None, operand.tensor is None or is_float(operand.tensor.dtype)
