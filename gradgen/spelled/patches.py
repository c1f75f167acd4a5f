"""Smooth functions whose formula fails at one point, which the exporter patches with a Where.

The derivative of the patch is not that of the function, so these patterns go around it.
"""

import math

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.tensor import Tensor
from ...builder.match import is_scalar
from .patterns import Scan, again, statement, widened_as

# Up to here the series of sin(t) / t is exact to rounding, where the quotient's derivatives cancel.
_SERIES_UP_TO = 1.0
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]


def _tested_for_zero(scan: Scan, condition: Tensor) -> list[Tensor]:
    """x, if the condition is that x equals a scalar. Exporters store that 0 as a weight."""
    return [x for x, zero in scan.either_way(condition, P.Equal) if is_scalar(zero)]


@statement(P.Where, holding=[P.Mul])
def _xlogy(scan: Scan, y: Tensor, is_zero: Tensor, patch: Tensor, rest: Tensor) -> Tensor | None:
    """where(x == 0, 0, x * log(u)). For a positive u, that is x * log(u) at x = 0 too."""
    product = [rest, *scan.operands(rest, P.Where)[2:]][-1]
    for x in _tested_for_zero(scan, is_zero):
        for factor, logarithm in scan.either_way(product, P.Mul):
            is_patch = is_scalar(patch) or scan.same(patch, x)
            if is_patch and scan.same(factor, x) and scan.node(logarithm, P.Log):
                is_needed = is_zero & ~((x == 0) & (patch == rest))
                flat = ops.stop_gradient(patch) if scan.same(patch, x) else patch
                scan.forget()
                return ops.where(is_needed, flat, rest)
    return None


@statement(P.Where, holding=[P.Sin])
def _sinc(scan: Scan, y: Tensor, is_zero: Tensor, one: Tensor, rest: Tensor) -> Tensor | None:
    """where(x == 0, 1, sin(t) / t), with t a multiple of x."""
    sine, t = scan.operands(rest, P.Div) or (y, y)
    if not any(scan.same(angle, t) for angle in scan.operands(sine, P.Sin)):
        return None
    # jax2onnx keeps the quotient finite with a second Where.
    guard = scan.operands(t, P.Where)
    t = guard[2] if guard and scan.same(guard[0], is_zero) else t
    factors = [t, *scan.operands(t, P.Mul)]
    if not any(scan.same(x, each) for x in _tested_for_zero(scan, is_zero) for each in factors):
        return None
    t = widened_as(y, t)
    is_near = (ops.abs(t) < _SERIES_UP_TO) & (~is_zero | ((t == 0) & (one == 1)))
    series = ops.polynomial(_SINC, ops.square(ops.where(is_near, t, 0)))
    return ops.where(is_near, series, again(y))
