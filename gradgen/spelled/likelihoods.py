"""Losses that subtract two terms whose derivatives cancel where the prediction is confident.

The derivative of `logsumexp(x) - x[label]` at the label is `p - 1`, which rounds to 0 once the
probability p is close to 1. The replacement goes through `log_softmax`. Binary cross-entropies
become a weighted sum of `softplus(x)` and `softplus(-x)`, whose derivatives need no subtraction.
"""

from collections.abc import Callable

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.node import reapply
from ...builder.ir.tensor import Tensor
from ...builder.match import VIEWS, is_scalar
from .patterns import Scan, statement, widened_as

_LONGEST_PICK = 12


def _unguarded(scan: Scan, x: Tensor) -> Tensor:
    """x behind what `logsumexp` puts in the place of an empty sum."""
    x = scan.unreshaped(x)
    guard = scan.operands(x, P.Where)
    test = scan.operands(guard[0], P.Equal) if guard and is_scalar(guard[1]) else ()
    if test and is_scalar(test[1]) and (total := scan.operands(test[0], P.ReduceSum)):
        is_guard = bool(scan.operands(total[0], P.Exp)) and guard[2].dims == x.dims
        return scan.unreshaped(guard[2]) if is_guard else x
    return x


def _logsumexp(scan: Scan, y: Tensor) -> tuple[Tensor, int] | None:
    """x and the axis, if y is log(sum(exp(x))) along one axis, with or without a shift."""
    y = _unguarded(scan, y)
    for logarithm, *shifts in scan.either_way(y, P.Add) or [(y,)]:
        logged = scan.operands(scan.unreshaped(logarithm), P.Log)
        total = scan.node(_unguarded(scan, logged[0]), P.ReduceSum) if logged else None
        terms = scan.operands(total.inputs[0], P.Exp) if total else ()
        if not total or not terms or len(total.attrs["axes"]) != 1:
            continue
        (axis,) = total.attrs["axes"]
        if not shifts:
            return terms[0], axis
        (shift,) = shifts
        x, taken = scan.operands(terms[0], P.Sub) or (y, y)
        fits = x.dims == terms[0].dims and taken.dims == total.outputs[0].dims
        if fits and shift.size == y.size == taken.size:
            is_same = scan.same(scan.unreshaped(taken), scan.unreshaped(shift))
            return (x, axis) if is_same else None
    return None


def _pick(scan: Scan, y: Tensor, x: Tensor, depth: int) -> Callable[[Tensor], Tensor] | None:
    """The function that gives y from x, if it selects or weighs the elements of x."""
    if scan.same(y, x, 0):
        return lambda other: other
    if not depth or y.node.serial < scan.source(x, *VIEWS).node.serial:
        return None
    node = scan.node(y, *VIEWS, P.Where, P.Mul, P.ReduceSum)
    for position, operand in enumerate(node.inputs if node else ()):
        if node and operand in scan.active and (inner := _pick(scan, operand, x, depth - 1)):
            before, after = node.inputs[:position], node.inputs[position + 1 :]
            return lambda other: reapply(node, [*before, inner(other), *after])[0]
    return None


@statement(P.Sub, holding=[P.Log])
def _cross_entropy(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """logsumexp(x) - x[label], or its negative."""
    for total, picked in ((a, b), (b, a)):
        found = _logsumexp(scan, total) if total.has_rank and total in scan.active else None
        if found is None or found[0].dtype != y.dtype:
            continue
        x, axis = found
        if (pick := _pick(scan, picked, x, _LONGEST_PICK)) is not None:
            # With x as its log_softmax plus that same total, the large terms cancel exactly.
            kept = ops.reshape(total, P.replace_axes(x.shape, [axis], [1]))
            small = pick(ops.log_softmax(x, axis)) - pick(ops.zeros_like(x))
            loss = (total - pick(ops.broadcast_to(kept, x.shape))) - small
            return loss if total is a else -loss
    return None


@statement(P.Sub, holding=[P.Sigmoid])
def _binary_cross_entropy(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """k * x - log(sigmoid(x)), where k is 1 less the label."""
    logged = scan.operands(b, P.Log)
    found = scan.operands(logged[0], P.Sigmoid) if logged else ()
    for k, x in scan.either_way(a, P.Mul) if found else ():
        if scan.same(x, found[0]):
            k, x = widened_as(y, k), widened_as(y, x)
            return k * ops.softplus(x) + (1 - k) * ops.softplus(-x)
    return None


@statement(P.Sub, holding=[P.Softplus])
def _softplus_less_logit(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """softplus(x) - k * x, where k is the label."""
    found = scan.operands(a, P.Softplus)
    for k, same in [(ops.constant(1, y.dtype), b), *scan.either_way(b, P.Mul)] if found else ():
        if scan.same(same, found[0]):
            k, same = widened_as(y, k), widened_as(y, same)
            return k * ops.softplus(-same) + (1 - k) * ops.softplus(same)
    return None


def _ramp(scan: Scan, y: Tensor, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The function that gives y from x, if it is Relu, or as tf2onnx has it, x * mask + z."""
    if any(scan.same(operand, x) for operand in scan.operands(y, P.Relu)):
        return ops.relu
    for masked, other in scan.either_way(y, P.Add):
        for same, mask in scan.either_way(masked, P.Mul):
            if (
                scan.same(same, x)
                and mask not in scan.active
                and y.dtype == x.dtype == masked.dtype
            ):
                return lambda x: x * mask + other
    return None


@statement(P.Sub, holding=[P.Exp, P.Softplus])
def _ramp_less_logit(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """relu(x) - k * x. Its two cotangents must cancel before they meet that of the tail."""
    for k, x in scan.either_way(b, P.Mul):
        if x.dtype == y.dtype and (ramp := _ramp(scan, a, x)) is not None:
            scan.forget()
            # Unlike Identity, a product has a tangent of its own, on which the two meet.
            shared = x * 1
            return ramp(shared) - k * shared
    return None
