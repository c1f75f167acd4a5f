"""How a quantised weight stands for floats."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....builder import match
from ....builder import primitives as P
from ....builder.dtypes import is_float
from ....builder.ir.node import Node
from ....builder.ir.tensor import Tensor
from .arrays import Arrays, form_of

# For each quantised input of an operator: its position, those of its scale and its zero point,
# and the axis along which the scales vary if there are several.
_INPUTS: dict[str, list[tuple[int, int | None, int | None, int]]] = {
    "DequantizeLinear": [(0, 1, 2, 1)],
    "MatMulInteger": [(1, None, 3, -1)],
    "ConvInteger": [(1, None, 3, 0)],
    "QLinearMatMul": [(3, 4, 5, -1)],
    "QLinearConv": [(3, 4, 5, 0)],
    "QGemm": [(3, 4, 5, -1)],
    "DynamicQuantizeMatMul": [(1, 2, 3, -1)],
    "MatMulIntegerToFloat": [(1, 3, 5, -1)],
    "QAttention": [(1, 4, 7, -1)],
    "DynamicQuantizeLSTM": [(1, 8, 9, -1), (2, 10, 11, -1)],
    "QEmbedLayerNormalization": [(2 + i, 8 + i, 13 + i, 0) for i in range(5)],
    "MatMulNBits": [(1, 2, 3, 1)],
    "MatMulBnb4": [(1, 2, None, 0)],
    "GatherBlockQuantized": [(0, None, 3, 1)],
    "QMoE": [(2, 3, 11, -1), (5, 6, 12, -1)],
}


class Quantisation(NamedTuple):
    """The floats are `(numbers - zero) * scale`, but for MatMulBnb4, whose numbers are codes."""

    # The operator that defines the layout, and its attributes, such as `bits` and `block_size`.
    op_type: str
    attributes: dict[str, Any]
    scale: Tensor
    zero: Tensor | None
    # The axis along which the scales vary, if there are several.
    axis: int
    # The node of that operator.
    node: Node


def kernel_behind(x: Tensor) -> Node:
    """The node that gives x its value."""
    return match.Matcher(ignores=lambda node: node.op in (P.Assume, P.Surrogate)).source(x).node


def operands_of(node: Node) -> list[Any]:
    """The inputs of a node that is kept as an operator, by position, with None for absent ones."""
    form = node.attrs["form"]
    return [*form.spread(node.inputs, form.inputs, None), *[None] * 18]


def rescalings(arrays: Arrays) -> Iterator[tuple[Node, Node, Tensor]]:
    """Each MatMulInteger or ConvInteger, the Mul that scales its result, and the weight's scale."""
    for node in arrays.nodes:
        for sums, scales in match.either_way(node.outputs[0], P.Mul) if node.op is P.Mul else ():
            if not (cast := match.operands(sums, P.Cast)) or is_float(cast[0].dtype):
                continue
            kernel = kernel_behind((match.operands(cast[0], P.Add) or cast)[0])
            form = form_of(kernel)
            stored = [t for t in match.operands(scales, P.Mul) or [scales] if not t.is_fed]
            if form and form.op_type in ("MatMulInteger", "ConvInteger") and stored:
                yield kernel, node, arrays.matcher.source(stored[-1], "reshape")


def quantisations(arrays: Arrays) -> dict[Tensor, Quantisation]:
    """For each quantised weight."""
    scales = {kernel.origin: scale for kernel, _, scale in rescalings(arrays)}
    for node in arrays.nodes:
        # The importer has taken the scales out of this kernel.
        if node.origin.op == "GatherBlockQuantized":
            stored = (x for x in node.inputs if x in arrays.names and is_float(x.dtype))
            scales.update((node.origin, x) for x in stored)
    found = {}
    for node in arrays.nodes:
        form = form_of(node)
        # Importers use kernels of their own too, before that of the file.
        if form is None or form.op_type != node.origin.op or form.op_type not in _INPUTS:
            continue
        inputs, attrs = operands_of(node), form.attribute_values()
        for position, scale_at, zero_at, axis in _INPUTS[form.op_type]:
            scale = scales.get(node.origin) if scale_at is None else inputs[scale_at]
            zero = None if zero_at is None else inputs[zero_at]
            axis = 0 if attrs.get("transB") and form.op_type == "QGemm" else axis
            axis = attrs.get("axis", attrs.get("quantize_axis", axis))
            numbers = inputs[position]
            if scale is not None and numbers is not None:
                weight = arrays.matcher.source(numbers, *match.VIEWS)
                if weight in arrays.names:
                    found[weight] = Quantisation(form.op_type, attrs, scale, zero, axis, node)
    # The importer reads a zero point of 4 bits with a DequantizeLinear of its own.
    zeros = {arrays.matcher.source(each.zero) for each in found.values() if each.zero is not None}
    return {weight: each for weight, each in found.items() if weight not in zeros}
