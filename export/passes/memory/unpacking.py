"""Unpacking quantised weights only when a derivative's product needs them.

ONNX Runtime would otherwise unpack them all as it loads the file, and keep them.
"""

from operator import is_not

from ....builder import primitives as P
from ....builder.dtypes import DType, is_float, is_integer
from ....builder.ir.node import Node, reapply
from ....builder.ir.tensor import Tensor
from ....builder.ir.walk import ancestors
from ..rewriter import Rules
from ..tables import in_derivative
from .delay import delayed, signal

RULES = Rules()
# Below this, the nodes that unpack at each run cost more than the memory is worth.
_LEAST_BYTES = 2**12


def _is_packed(weight: Tensor) -> bool:
    return not is_float(weight.dtype) and weight.node.attrs["storage"].nbytes >= _LEAST_BYTES


def _to_delay(node: Node) -> list[int]:
    """The positions of the operands that keep the runtime from computing the node as it loads."""
    if node.op is P.Onnx and node.attrs["form"].op_type == "DequantizeLinear":
        # Its scale alone. The optimizer needs a constant zero point, and no kernel reshapes int4.
        return [1]
    stored = (i for i, x in enumerate(node.inputs) if x.node.op is P.Weight and x.value is None)
    return [i for i in stored if node.inputs[i].ndim and _can_be_reshaped(node.inputs[i].dtype)]


def _can_be_reshaped(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def _unpacked_after(matrix: Tensor, other: Tensor) -> Tensor:
    if matrix.is_fed or not other.is_fed or not other.has_rank or not matrix.node.inputs:
        return matrix
    nodes = ancestors([matrix])
    weights = [node.outputs[0] for node in nodes if node.op is P.Weight]
    if not any(map(_is_packed, weights)):
        return matrix
    until = signal([other])
    env: dict[Tensor, Tensor] = {}
    for node in nodes:
        operands = [env.get(operand, operand) for operand in node.inputs]
        for position in _to_delay(node):
            operands[position] = delayed(operands[position], until)
        if any(map(is_not, operands, node.inputs)):
            env.update(zip(node.outputs, reapply(node, operands), strict=True))
    return env.get(matrix, matrix)


@RULES.register(P.MatMul)
def _unpack_late(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if not in_derivative():
        return None
    left, right = _unpacked_after(a, b), _unpacked_after(b, a)
    return None if left is a and right is b else P.MatMul(left, right)
