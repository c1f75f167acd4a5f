"""Where is ten times as slow as Mul on the CPU. These rewrites avoid it where no NaN can result."""

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import BOOL, is_float
from ....builder.ir.tensor import Tensor
from ....builder.ranges import range_of
from ..rewriter import current
from ..tables import in_derivative, is_for_cpu, is_small, tuning


def _expects_finite(condition: Tensor) -> bool:
    """False for a condition that may be there to find inf or NaN."""
    pending = [condition]
    for _ in range(16):
        if not pending:
            return True
        node = match.source(pending.pop(), "alias", *match.VIEWS).node
        numbers = [x for x in node.inputs if is_float(x.dtype)]
        if node.op in (P.IsNaN, P.Onnx) or not all(range_of(x).finite for x in numbers):
            return False
        pending += (x for x in node.inputs if node.op.elementwise and x.dtype == BOOL)
    return False


def _mask(condition: Tensor, like: Tensor) -> Tensor:
    return ops.astype(condition, like.dtype)


@tuning(P.Where)
def _multiply_by_mask(y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if not is_float(y.dtype) or not in_derivative() or is_small(y) or not is_for_cpu():
        return None
    # Past a sum, a NaN from a feed is in the function too, unless this Where is what drops it.
    is_kink, sides = match.is_kink(condition), (range_of(a), range_of(b))
    if not all(x.is_clean or (is_kink and x.finite and not x.is_fed) for x in sides):
        return None
    if not _expects_finite(condition):
        return None
    if match.constant(b) == 0:
        return a * _mask(condition, y)
    if match.constant(a) == 0:
        return b * _mask(~condition, y)
    mask = _mask(condition, y)
    return a * mask + b * (1 - mask)


@tuning(P.Add, P.Sub)
def _select_after_sum(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Two terms under one mask need one Where."""
    if a.node.op is not P.Where or b.node.op is not P.Where or not in_derivative():
        return None
    (condition, left, zero), (same, right, other) = a.node.inputs, b.node.inputs
    if condition is not same or match.constant(zero) != 0 or match.constant(other) != 0:
        return None
    if any(map(current().is_shared, (a, b))) or not y.dims == left.dims == right.dims:
        return None
    return ops.where(condition, y.node.op(left, right), 0)
