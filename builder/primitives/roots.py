"""The solution of an equation, whose derivatives come from that equation."""

from ..ir.node import Node, Primitive, Tensors
from ..ir.tensor import Tensor
from ..ir.walk import Older, ancestors


def equation_of(unknown: Tensor, residual: Tensor) -> list[Node]:
    """The nodes that compute `residual` from `unknown`."""
    reached, nodes = {unknown}, []
    for node in ancestors([residual], Older([unknown], {unknown})):
        if not reached.isdisjoint(node.inputs):
            nodes.append(node)
            reached.update(node.outputs)
    return nodes


def root(unknown: Tensor, residual: Tensor, coupled: int) -> Tensor:
    nodes = equation_of(unknown, residual)
    inside = {unknown, *(y for node in nodes for y in node.outputs)}
    parameters = (x for node in nodes for x in node.inputs if x not in inside)
    return Root(unknown, residual, *dict.fromkeys(parameters), coupled=coupled)


def _rebind(node: Node, inputs: Tensors) -> Tensors:
    # A rewrite may have changed which Tensors the equation uses.
    return (root(inputs[0], inputs[1], **node.attrs) if node.attrs else Root(*inputs),)


# Root(solution) is the unknown: the solution's value, with no derivative, and a node of its own.
# Root(unknown, residual, *parameters, coupled) is that value too, with the derivative that keeps
# the residual 0 as the other Tensors in its equation move. The last `coupled` axes are one system.
Root = Primitive(
    "Root", lambda x, *_, **attrs: (x.dtype, x.dims), differentiable=slice(2, None), rebind=_rebind
)
