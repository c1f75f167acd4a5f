"""The tables of rewrites, and the questions that rules ask about their operands."""

from typing import Any

from ...builder import primitives as P
from ...builder.node import Primitive, Tensors, scope
from ...builder.tensor import Tensor
from ..rewriter import Rules

# These run in both passes.
SIMPLIFICATIONS = Rules()
# These run in the second pass, which knows how often each value is read.
TUNINGS = Rules()
simplification = SIMPLIFICATIONS.register
tuning = TUNINGS.register


def operands_of(op: Primitive, tensor: Tensor) -> Tensors:
    """The inputs of the node that made `tensor` if it is an `op`; else nothing."""
    return tensor.node.inputs if tensor.node.op is op else ()


def uniform(tensor: Tensor) -> Any:
    """The number that fills a constant, or None. Weights are never constants."""
    if tensor.node.op is P.Expand:
        tensor = tensor.node.inputs[0]
    value = tensor.value
    if value is None or not value.size or value.dtype == object:
        return None
    first = value.flat[0]
    return first if value.size == 1 or (value == first).all() else None


def in_derivative() -> bool:
    """Forward nodes keep their values, names and rounding, so some rules leave them alone."""
    return scope.origin is not None and scope.origin.order > 0
