"""The inputs that a step carries over from one run to the next."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..builder import primitives as P
from ..builder.dtypes import Array, DType
from ..builder.graph import Graph
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ..builder.ranges import ANY
from ._names import is_weight, weight_of_sum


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

    def add(self, name: str, first: Array, tensor: Tensor | None = None) -> Tensor:
        """Carry over `tensor`, or else a new input."""
        if tensor is None:
            tensor = step_input(self._graph, name, first.dtype, first.shape)
            # Unlike a batch, the state holds no inf or NaN on purpose, so it needs no guards.
            tensor.range = ANY
        self.inputs[name], self.first[name] = tensor, first.astype(tensor.dtype, copy=False)
        return tensor

    def slot(self, name: str, like: Tensor) -> Tensor:
        """The optimizer's input of this name. It starts at 0, and is made when first asked for."""
        shape: Any = like.shape
        if name not in self.inputs:
            self.add(name, np.zeros(shape, like.dtype))
        return self.inputs[name]

    def list_sums_in_order_of(self, weights: Iterable[str]) -> None:
        position: dict[str | None, int] = {name: i for i, name in enumerate(weights)}
        sums = [name for name in self.inputs if not is_weight(name)]
        for name in sorted(sums, key=lambda name: position.get(weight_of_sum(name), -1)):
            self.inputs[name] = self.inputs.pop(name)
