"""The ONNX nodes that put an adapter beside a layer whose weight has to stay as it is."""

from collections.abc import Mapping
from typing import Any

from onnx import NodeProto, helper

from ...export.emit.naming import UniqueNames
from ...gradgen.analysis.parameters import ADAPTER_SCOPE, Product


class AdapterNodes:
    """Makes the nodes for one call of a layer, and connects the file's own nodes to them.

    Args:
        down, up: The names of the adapter's two weights.
    """

    def __init__(
        self, module: str, product: Product, down: str, up: str, names: UniqueNames
    ) -> None:
        self._scope, self._product, self._names = module + ADAPTER_SCOPE, product, names
        self._down, self._up = down, up
        self._nodes: list[NodeProto] = []

    def _add(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        name = self._names.claim(self._scope + op_type)
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attrs))
        return name

    def _floats(self, numbers: str, node: NodeProto, scale: int, zero: int) -> str:
        """DequantizeLinear takes a scale for each column only from opset 13 on."""
        to = helper.np_dtype_to_tensor_dtype(self._product.dtype)
        numbers = self._add("Cast", numbers, to=to)
        if any(node.input[zero : zero + 1]):
            numbers = self._add("Sub", numbers, self._add("Cast", node.input[zero], to=to))
        return self._add("Mul", numbers, node.input[scale])

    def before_attention(self, node: NodeProto) -> list[NodeProto]:
        """A fused attention hides its product, so it gets a matrix with the adapter added."""
        if node.op_type == "QAttention":
            x, matrix, bias, _, _, mask, _, _, past = [*node.input, *[""] * 4][:9]
            inputs = [self._floats(x, node, 3, 6), self._floats(matrix, node, 4, 7), bias]
            node.op_type, node.input[:] = "Attention", [*inputs, mask, past]
        node.input[1] = self._add("Add", node.input[1], self._add("MatMul", self._down, self._up))
        return self._nodes

    def _change(self, x: str) -> str:
        if (window := self._product.window) is None:
            x = self._add("Transpose", x) if self._product.transposes_x else x
            return self._add("MatMul", self._add("MatMul", x, self._down), self._up)
        inner = self._add("Conv", x, self._down, **window)
        return self._add("Conv", inner, self._up, group=window.get("group", 1))

    def after(
        self, kernel: NodeProto, last: NodeProto, makers: Mapping[str, NodeProto]
    ) -> list[NodeProto]:
        """`kernel` uses the weight, and `last` gives the layer's result. Often they are one."""
        product, x, result = self._product, kernel.input[0], last.output[0]
        if product.x_grid:
            x = self._floats(x, kernel, *product.x_grid.positions)
        elif x in makers and makers[x].op_type == "DynamicQuantizeLinear":
            x = makers[x].input[0]
        y = last.output[0] = self._names.claim(f"{result}/base")
        grid = product.y_grid.positions if product.y_grid else None
        y = self._add("Add", self._floats(y, kernel, *grid) if grid else y, self._change(x))
        if grid:
            self._add("QuantizeLinear", y, *kernel.input[grid[0] : grid[1] + 1])
        self._nodes[-1].output[0] = result
        return self._nodes
