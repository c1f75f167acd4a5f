"""The tables of rewrites, and the questions that rules ask about their operands."""

import math

from ...builder.ir.node import scope
from ...builder.ir.sizes import is_static
from ...builder.ir.tensor import Tensor
from .rewriter import Rules, current

# These run in every pass.
SIMPLIFICATIONS = Rules()
# These run in the second pass, which knows what reads each value.
TUNINGS = Rules()
simplification = SIMPLIFICATIONS.register
tuning = TUNINGS.register
_LEAST_ELEMENTS = 512


def spread(*tensors: Tensor) -> frozenset[int]:
    """The axes, counted from the end, along which the broadcast of these tensors extends."""
    return frozenset(
        axis for t in tensors for axis, size in enumerate(t.shape[::-1], 1) if size != 1
    )


def is_small(tensor: Tensor) -> bool:
    """Whether the cost of a node outweighs that of its elements."""
    if not tensor.has_rank:
        return True
    return is_static(tensor.shape) and math.prod(map(int, tensor.shape)) < _LEAST_ELEMENTS


def is_for_cpu() -> bool:
    return current().target.is_tuned_for_cpu


def in_derivative() -> bool:
    """Forward nodes keep their values, names and rounding, so some rules leave them alone."""
    return scope.origin is not None and scope.origin.order > 0
