"""Rules of nodes that are kept in their ONNX form."""

from ...builder import primitives as P
from ...builder.errors import NotDifferentiableError
from ...builder.node import Node, Tensors
from ..registry import Tangents, node_jvp_rule


@node_jvp_rule(P.Fused)
def _fused(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return tangents[-len(outputs) :]


@node_jvp_rule(P.Onnx)
def _onnx(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    raise NotDifferentiableError(node.attrs["form"].obstacle)
