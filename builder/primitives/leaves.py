"""Primitives without tensor inputs."""

import math
from typing import Any

from ..dtypes import DType, is_float
from ..files.storage import Storage
from ..ir.node import Node, Primitive, Signature, Tensors
from ..ir.tensor import Tensor
from ..limits import MAX_FOLDED_ELEMENTS


def _declared(dtype: DType, dims: Any, **notes: Any) -> list[Signature]:
    return [(dtype, dims)]


def _stored(storage: Storage) -> Signature:
    return storage.dtype, storage.shape


def _same_node(node: Node, inputs: Tensors) -> Tensors:
    return node.outputs


def _numbers(storage: Storage) -> Any:
    return None if storage.dtype.kind in "Oc" else storage.array()


Input = Primitive(
    "Input", _declared, kind="leaf", is_feed=True, multiple_results=True, rebind=_same_node
)
# A stand-in: the parameter of a body, or the tangent that a linear graph is built on.
Placeholder = Primitive(
    "Placeholder", _declared, kind="leaf", multiple_results=True, rebind=_same_node
)
Weight = Primitive("Weight", _stored, kind="leaf", rebind=_same_node)
Constant = Primitive("Constant", _stored, fold=_numbers)


def weight(storage: Storage) -> Tensor:
    tensor = Weight(storage=storage)
    # Small integer initializers hold the axes and shapes of a model.
    if not is_float(storage.dtype) and math.prod(storage.shape) <= MAX_FOLDED_ELEMENTS:
        tensor.value = _numbers(storage)
    return tensor


def placeholder(like: Tensor, dtype: DType | None = None, dims: Any = ...) -> Tensor:
    # `ops/hidden.py` fills the set with the Tensors that derivatives take it to be independent of.
    attrs = {"dtype": like.dtype if dtype is None else dtype, "independent_of": set()}
    (tensor,) = Placeholder.build((), {**attrs, "dims": like.dims if dims is ... else dims})
    tensor.graph, tensor.is_fed = like.graph, like.is_fed
    return tensor
