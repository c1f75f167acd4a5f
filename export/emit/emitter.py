"""Writes lowered primitives as ONNX steps, each distinct step once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import Array
from ...builder.files.storage import ArrayStorage
from ...builder.ir.node import Node, Origin, Primitive
from ...builder.ir.tensor import Tensor
from ..opsets import Versioned
from ..target import Target
from .size_steps import SizeSteps
from .steps import Block, Step, Value

# form(emitter, node) returns the value of each output, or of the only one.
EmitRule: TypeAlias = Callable[["Emitter", Node], Value | Sequence[Value | None]]


class Emitter:
    def __init__(
        self, forms: dict[Primitive, EmitRule], names: dict[Tensor, str], target: Target
    ) -> None:
        self._forms, self._names, self.target = forms, names, target
        self.block = Block()
        self.origin = Origin("Identity")
        # The tensors that are live in the block being written.
        self.live: set[Tensor] = set()
        # The opsets that suit each step which was kept in its ONNX form.
        self.versions: dict[Versioned, None] = {}
        self.leaves: dict[Tensor, Value] = {}
        # How many random nodes have been written, and how often each of those with a seed.
        self.draws = 0
        self.seeded: Counter[Any] = Counter()
        self.sizes = SizeSteps(self)
        self._values: dict[Tensor, Value] = {}
        self.constants: dict[Any, Value] = {}
        self._made: list[dict[Any, Value]] = [{}]

    def value(self, tensor: Tensor) -> Value:
        """The value of a tensor. Leaves and sizes are written when they are first asked for."""
        found = self._values.get(tensor)
        if found is not None:
            return found
        op, attrs = tensor.node.op, tensor.node.attrs
        if op is P.Sizes:
            shape = attrs["sizes"]
            return self.sizes.scalar(shape[0]) if attrs["scalar"] else self.sizes.vector(shape)
        if op is P.Constant:
            return self.constant(attrs["storage"].array())
        if tensor not in self.leaves:
            assert op in (P.Input, P.Weight), f"{tensor!r} is read before it is written"
            self.leaves[tensor] = Value(tensor, attrs.get("storage"))
        return self.leaves[tensor]

    def define(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor] = value
        if value.tensor is None:
            value.tensor = tensor
        if value.preferred_name is None:
            value.preferred_name = tensor.name or self._names.get(tensor)

    def constant(self, array: Array) -> Value:
        content = tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()
        key = array.dtype, array.shape, content
        if key not in self.constants:
            self.constants[key] = Value(storage=ArrayStorage(array))
        return self.constants[key]

    def ints(self, numbers: Iterable[int] | int) -> Value:
        listed = numbers if isinstance(numbers, int) else list(numbers)
        return self.constant(np.array(listed, np.int64))

    def step(
        self,
        op_type: str,
        inputs: Iterable[Tensor | Value | None],
        outputs: Sequence[bool],
        attrs: dict[str, Any],
    ) -> Step:
        """A new step, merged with no other. `outputs` says which of its outputs are present."""
        operands = [self.value(each) if isinstance(each, Tensor) else each for each in inputs]
        results = [Value() if present else None for present in outputs]
        step = Step(op_type, operands, results, attrs, self.origin)
        self.block.steps.append(step)
        return step

    def op(self, op_type: str, *inputs: Tensor | Value | None, **attrs: Any) -> Value:
        operands = [self.value(each) if type(each) is Tensor else each for each in inputs]
        key = (op_type, *operands, *attrs.items())
        for made in self._made:
            if key in made:
                return made[key]
        result = self._made[-1][key] = Value()
        self.block.steps.append(Step(op_type, operands, [result], attrs, self.origin))  # type: ignore[arg-type]
        return result

    def remembered(self, key: Any, make: Callable[[], Value]) -> Value:
        """What `make` wrote for `key` in this block or one around it; else run it."""
        for made in self._made:
            if key in made:
                return made[key]
        value = self._made[-1][key] = make()
        return value

    def emit(self, nodes: Iterable[Node], live: set[Tensor]) -> None:
        outer = self.live, self.origin
        self.live = live
        for node in nodes:
            if (
                node.op.kind == "leaf"
                or node.op in (P.Constant, P.Sizes)
                or live.isdisjoint(node.outputs)
            ):
                continue
            self.origin = node.origin
            results = self._forms[node.op](self, node)
            if isinstance(results, Value):
                self.define(node.outputs[0], results)
                continue
            for output, result in zip(node.outputs, results, strict=True):
                if result is not None:
                    self.define(output, result)
        self.live, self.origin = outer

    @contextmanager
    def subgraph(self) -> Iterator[Block]:
        outer, self.block = self.block, Block()
        self._made.append({})
        try:
            yield self.block
        finally:
            self._made.pop()
            self.block = outer

    def set_outputs(self, results: Iterable[tuple[Tensor, Value, Origin]]) -> None:
        """Each output must be a value of its own that a step of this block makes."""
        own = {output for step in self.block.steps for output in step.outputs}
        # OpenVINO takes an output that a body uses for an output of that body as well.
        bodies = (body for step in self.block.steps if step.attrs for body in step.blocks())
        own -= {value for body in bodies for step in body.all_steps() for value in step.inputs}
        for tensor, value, origin in results:
            if value not in own:
                self.origin = origin
                (value,) = self.step("Identity", [value], [True], {}).outputs  # type: ignore[assignment]
            own.discard(value)
            value.tensor = tensor
            self.block.outputs.append(value)
