"""The inputs that a step carries over, and how each becomes its next value."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import INT64, Array, DType
from ..builder.graph import Graph
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ._files import GRADIENT, OPTIMIZER, PENDING


def step_input(graph: Graph, name: str, dtype: DType, shape: Sequence[Dim | None]) -> Tensor:
    """An input of the step. The Graph does not list it, so that it can serve for other steps."""
    tensor = P.Input(dtype=dtype, dims=shape)
    tensor.name, tensor.graph = name, graph
    return tensor


class State:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs: dict[str, Tensor] = {}
        self.first: dict[str, Array] = {}
        self.next: dict[str, Tensor] = {}

    def add(self, name: str, first: Array, tensor: Tensor | None = None) -> Tensor:
        """Carry over `tensor`, or else a new input."""
        if tensor is None:
            tensor = step_input(self._graph, name, first.dtype, first.shape)
        self.inputs[name], self.first[name] = tensor, first.astype(tensor.dtype, copy=False)
        return tensor

    def accumulate(self, slot: str, decay: float, term: Tensor) -> Tensor:
        name = OPTIMIZER + slot
        shape: Any = term.shape
        old = self.add(name, np.zeros(shape, term.dtype))
        self.next[name] = (old if decay == 1 else old * decay) + term
        return self.next[name]

    def averaged(
        self, gradients: Mapping[str, Tensor], every: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The mean gradients since the last update, and whether there are now enough of them."""
        count = self.accumulate(PENDING.removeprefix(OPTIMIZER), 1, ops.constant(1, INT64))
        is_due, means = count >= every, {}
        self.next[PENDING] = ops.where(is_due, 0, count)
        for name, gradient in gradients.items():
            total = self.accumulate(GRADIENT.removeprefix(OPTIMIZER) + name, 1, gradient)
            means[name] = total / ops.astype(count, total.dtype)
            self.next[GRADIENT + name] = total * ops.astype(~is_due, total.dtype)
        return means, is_due

    def hold_unless(self, is_due: Tensor, names: Iterable[str]) -> None:
        for name in names:
            self.next[name] = ops.where(is_due, self.next[name], self.inputs[name])

    def list_sums_in_order_of(self, weights: Iterable[str]) -> None:
        position = {name: i for i, name in enumerate(weights)}
        sums = [name for name in self.inputs if name.startswith(OPTIMIZER)]
        for name in sorted(sums, key=lambda name: position.get(name.split("/", 2)[-1], -1)):
            self.inputs[name] = self.inputs.pop(name)
