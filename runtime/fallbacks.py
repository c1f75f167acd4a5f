"""The nodes that a GPU provider leaves to the CPU, without those that belong there.

The answer comes from the model's nodes and types, and a function that says why the provider refuses
a node, so it needs no GPU. Two kinds are not reported: what follows from initializers alone, which
ONNX Runtime computes once at loading, and arithmetic on sizes, which it keeps on the CPU on
purpose.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, inliner, shape_inference

from ..builder.limits import MAX_SHAPE_LENGTH

_SHAPE_TYPES = frozenset({TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL})
# These turn sizes into arrays of that size.
_GROWING = frozenset({"Range", "ConstantOfShape", "Expand", "Tile", "OneHot"})


class Fallback(NamedTuple):
    node: str
    op_type: str
    reason: str


class Operand(NamedTuple):
    element_type: int = TensorProto.UNDEFINED
    # ONNX Runtime computes what follows from initializers alone once, when it loads the model.
    is_constant: bool = False
    # It keeps arithmetic on sizes on the CPU on purpose.
    is_sizes: bool = False


# Why the provider does not take a node, or None if it does.
Reason: TypeAlias = Callable[[NodeProto, list[Operand]], str | None]


def _declared(graph: GraphProto) -> dict[str, Operand]:
    values = {}
    for info in (*graph.input, *graph.value_info, *graph.output):
        tensor = info.type.tensor_type
        dims = [
            dim.dim_value if dim.HasField("dim_value") else math.inf for dim in tensor.shape.dim
        ]
        is_short = tensor.HasField("shape") and len(dims) < 2 and sum(dims) <= MAX_SHAPE_LENGTH
        is_sizes = is_short and tensor.elem_type in _SHAPE_TYPES
        values[info.name] = Operand(tensor.elem_type, False, is_sizes)
    for stored in graph.initializer:
        values[stored.name] = Operand(
            stored.data_type, True, math.prod(stored.dims) <= MAX_SHAPE_LENGTH
        )
    return values


def _fallbacks(graph: GraphProto, why: Reason, outer: dict[str, Operand]) -> Iterator[Fallback]:
    values = {**outer, **_declared(graph)}
    for node in graph.node:
        operands = [
            values.get(name, Operand()) if name else Operand(0, True, True) for name in node.input
        ]
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        is_plain = not bodies and not node.op_type.startswith("Random")
        is_constant = is_plain and all(each.is_constant for each in operands)
        is_sizes = node.op_type in ("Shape", "Size") or (
            is_plain and node.op_type not in _GROWING and all(each.is_sizes for each in operands)
        )
        if not is_constant and not is_sizes and (reason := why(node, operands)):
            yield Fallback(node.name or next(iter(node.output), ""), node.op_type, reason)
        for body in bodies:
            yield from _fallbacks(body, why, values)
        for name in node.output:
            value = values.get(name, Operand())
            values[name] = Operand(value.element_type, is_constant, is_sizes or value.is_sizes)


def with_types(model: ModelProto) -> ModelProto:
    if model.functions:
        model = inliner.inline_local_functions(model)
    try:
        return shape_inference.infer_shapes(model)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        # Operators are still checked by name, and by any types that the file declares.
        return model


def fallbacks(graph: GraphProto, why: Reason) -> list[Fallback]:
    """Those of subgraphs too. Arithmetic on sizes and on constants does not count."""
    return list(_fallbacks(graph, why, {}))
