"""Reverse mode's second half: run a linear graph backwards.

Each linear primitive has an adjoint, such as Pad for Slice. Going from the last node to the first,
the adjoint turns the cotangent of a node's result into those of its operands, which are added up
where a value is used twice.
"""

from collections.abc import Container, Sequence

from ...builder import ops
from ...builder import primitives as P
from ...builder.errors import NotDifferentiableError
from ...builder.ir.node import Node, originating, scope
from ...builder.ir.tensor import Tensor
from ..analysis.activity import active_nodes
from ..registry import TRANSPOSE, Tangent, Tangents


def transpose(
    outputs: Tangents, cotangents: Tangents, wrt: Sequence[Tensor], stop: Container[Tensor] = ()
) -> list[Tangent]:
    """The cotangents of `wrt`, in which `outputs` are linear. Nothing before `stop` is followed."""
    pairs = [
        (output, ct)
        for output, ct in zip(outputs, cotangents, strict=True)
        if output is not None and ct is not None
    ]
    nodes, linear = active_nodes([output for output, _ in pairs], wrt, stop)
    found: dict[Tensor, Tensor] = {}

    def add(tensor: Tensor, ct: Tangent) -> None:
        if ct is not None and tensor in linear:
            ct = ops.assume_shape(ct, tensor.dims)
            found[tensor] = P.Add(found[tensor], ct) if tensor in found else ct

    for pair in pairs:
        add(*pair)
    with originating(scope.origin):
        for node in reversed(nodes):
            cts = list(map(found.get, node.outputs))
            if any(ct is not None for ct in cts):
                scope.origin = node.origin
                results = _transposed(node, cts, [operand in linear for operand in node.inputs])
                for operand, ct in zip(node.inputs, results, strict=False):
                    add(operand, ct)
    return list(map(found.get, wrt))


def _transposed(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
    if not node.op.linear or (node.op is P.Mul and all(linear)):
        raise NotDifferentiableError(
            f"the derivative rule of {node.origin.op} applies {node.op} to a tangent, so it is not "
            "linear. A rule may only scale, add and move its tangents."
        )
    return TRANSPOSE[node.op](node, cts, linear)
