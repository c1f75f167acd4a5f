"""The ONNX graph before it has names.

A `Step` is an ONNX node whose operands are objects. Names are given last, once it is known which
steps are needed and which of them hold a value of the user's model.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...builder.files.marks import Mark
from ...builder.files.storage import Storage
from ...builder.ir.node import Origin
from ...builder.ir.tensor import Tensor

# In bytes.
_SHORT = 2**16


class Value:
    __slots__ = ("name", "preferred_name", "storage", "tensor")

    def __init__(self, tensor: Tensor | None = None, storage: Storage | None = None) -> None:
        # Gives the type, where the value stands for a tensor.
        self.tensor = tensor
        # The numbers of an initializer.
        self.storage = storage
        # The name that it had in the forward model.
        self.preferred_name: str | None = None
        self.name = ""


class Step:
    """An ONNX node. An attribute is a Python value, an AttributeProto or a Block."""

    __slots__ = ("attrs", "domain", "inputs", "mark", "name", "op_type", "origin", "outputs")

    def __init__(
        self,
        op_type: str,
        inputs: list[Value | None],
        outputs: list[Value | None],
        attrs: dict[str, Any],
        origin: Origin,
    ) -> None:
        self.op_type, self.inputs, self.outputs = op_type, inputs, outputs
        self.attrs, self.origin = attrs, origin
        self.domain = self.name = ""
        # Its operands are Values.
        self.mark: Mark | None = None

    def blocks(self) -> list[Block]:
        return [value for value in self.attrs.values() if isinstance(value, Block)]


@dataclass(eq=False)
class Block:
    """A graph or a subgraph."""

    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self, used: set[Value | None]) -> None:
        """Drop the steps that no output needs, and add what the others read to `used`."""
        used.update(self.outputs)
        kept = []
        for step in reversed(self.steps):
            if any(output in used for output in step.outputs if output is not None):
                kept.append(step)
                used.update(step.inputs)
                if step.attrs:
                    for block in step.blocks():
                        block.prune(used)
        self.steps = kept[::-1]

    def part_constants(self, constants: set[Value]) -> list[Value]:
        """Give each block within this one its own copies of the short constants, and return those.

        ONNX Runtime puts an initializer where its first reader runs. It makes no copy for a reader
        in another body that runs on another device.
        """
        made: list[Value] = []
        for block in (block for step in self.all_steps() if step.attrs for block in step.blocks()):
            own: dict[Value, Value] = {}
            for step in block.steps:
                for position, value in enumerate(step.inputs):
                    if value and value in constants and _is_short(value.storage):
                        copy = own.setdefault(value, Value(value.tensor, value.storage))
                        step.inputs[position] = copy
            made += own.values()
        return made

    def part_random_steps(self, spare: Value) -> None:
        """Give each random step without a seed a position that none in another block has.

        ONNX Runtime seeds it with the time and its position in its own graph, so two such steps in
        two bodies would draw alike. Copies of `spare` that nothing uses fill the gaps.
        """
        taken: set[int] = set()
        for block in [self, *(block for step in self.all_steps() for block in step.blocks())]:
            steps, block.steps = block.steps, []
            for step in steps:
                if _is_seeded_by_position(step):
                    while len(block.steps) in taken:
                        block.steps.append(Step("Identity", [spare], [Value()], {}, step.origin))
                    taken.add(len(block.steps))
                block.steps.append(step)

    def all_steps(self) -> list[Step]:
        """The steps of this block and of those within it."""
        found = []
        for step in self.steps:
            if step.attrs:
                found += [inner for block in step.blocks() for inner in block.all_steps()]
            found.append(step)
        return found


def _is_seeded_by_position(step: Step) -> bool:
    # The runtime may inline a branch, whose steps then follow those of the block around it.
    if any(_is_seeded_by_position(inner) for block in step.blocks() for inner in block.steps):
        return True
    return step.op_type.startswith(("Random", "Multinomial")) and "seed" not in step.attrs


def _is_short(storage: Storage | None) -> bool:
    return storage is not None and storage.nbytes <= _SHORT
