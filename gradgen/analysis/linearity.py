"""Whether a piece of graph that a user wrote is linear in some of its tensors."""

from collections.abc import Container, Iterable, Sequence

from ...builder import match
from ...builder import primitives as P
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from .activity import value_inputs


def stated_inputs(node: Node) -> Sequence[Tensor]:
    """`value_inputs`, but of a node with two forms only the one that derivatives follow."""
    return differentiable_inputs(node) if node.op in (P.Fused, P.Surrogate) else value_inputs(node)


def _is_zero(tensor: Tensor) -> bool:
    value = match.source(tensor, *match.VIEWS, P.Cast).value
    return value is not None and value.dtype != object and not value.any()


def _is_linear(node: Node, active: Container[Tensor]) -> bool:
    op, differentiable = node.op, differentiable_inputs(node)
    if op in (P.Fused, P.Surrogate):
        return True
    operands = [operand for operand in node.inputs if operand in active]
    if not set(differentiable).issuperset(operands):
        return False
    if op.kind == "sum":
        return all(operand in active or _is_zero(operand) for operand in differentiable)
    if op is P.Div:
        return node.inputs[1] not in active
    if op in (P.Solve, P.Cofactors) and node.inputs[0] in active:
        return False
    return op.linear and not P.bodies_of(node) and op is not P.Pullback and len(operands) == 1


def nonlinear_nodes(
    results: Sequence[Tensor], sources: Iterable[Tensor], stop: Container[Tensor]
) -> list[Node]:
    """The nodes that keep `results` from being provably linear in `sources`."""
    active, found = set(sources), []
    for node in ancestors(results, stop, stated_inputs):
        if not active.isdisjoint(stated_inputs(node)):
            if not _is_linear(node, active):
                found.append(node)
            active.update(node.outputs)
    return found + [y.node for y in results if y not in active and not _is_zero(y)]
