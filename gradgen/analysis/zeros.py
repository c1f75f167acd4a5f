"""Structural zeros: the elements that the graph's structure makes zero, whatever is fed.

Padding, a scatter, a constant 0 and a truth value that is cast to a number put them there, and
linear primitives pass them on. A zero that arithmetic happens to give is not one, or
`sqrt(x) * sqrt(x)` would get the derivative 0 at 0. Masks and sparse patterns both start from here.
"""

from collections.abc import Sequence

from ...builder import primitives as P
from ...builder.dtypes import BOOL, is_float
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.tensor import Tensor


def zeros_come_from(node: Node) -> Sequence[Tensor]:
    """The operands whose structural zeros can make elements of the node's result zero."""
    op = node.op
    if op is P.Fused:
        return differentiable_inputs(node)
    if op is P.Solve or op is P.Cofactors:
        return node.inputs[1:]
    if op is P.Ties:
        return node.inputs[:1]
    if op.kind in (None, "leaf", "step") or not is_float(node.outputs[0].dtype):
        return ()
    if op.kind == "sum" or op in (P.Mul, P.MatMul):
        return differentiable_inputs(node)
    return () if op is P.ConvKernel else node.inputs[:1]


def keeps_zeros(node: Node, flags: Sequence[bool]) -> bool:
    """Whether the result may have zeros if those of `zeros_come_from` do that are flagged."""
    return all(flags) if node.op in (P.Add, P.Sub) and flags else any(flags)


def places_zeros(node: Node) -> bool:
    """Whether the node may put zeros among the elements of its result."""
    op, y = node.op, node.outputs[0]
    if op is P.Constant:
        return is_float(y.dtype) and y.value is not None and not y.value.all()
    is_mask = op is P.Cast and node.inputs[0].dtype == BOOL
    return (is_mask or op.kind in ("placement", "scatter")) and is_float(y.dtype)
