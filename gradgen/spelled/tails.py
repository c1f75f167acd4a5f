"""Functions that saturate, where a difference from the limit cancels: GELU, Mish and their kin.

In float32, `1 + tanh(z)` is 0 at z = -10, where it should be 4e-9. That hardly matters to the
model's value, but a derivative that has it as a factor loses all its digits. The patterns give the
derivative a form that does not cancel, here `2 * sigmoid(2 * z)`.
"""

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import FLOAT32
from ...builder.ir.node import Primitive
from ...builder.ir.tensor import Tensor
from ...builder.match import is_scalar
from .patterns import Scan, accurate_value, number, statement, widened_as

SIGMOIDS = (P.Sigmoid, P.Logistic)
# The most by which float32 Erf errs near -1.
_ERF_ERROR = 2.0**-24
# From t = 2.55 on, erfc(t) is _K * t * exp(-t * t) / (t * t + _C) within 0.25%, and before that it
# is more. The fit puts the slope of GELU within 2e-5.
_K, _C = 0.56237324, 0.42194336


@accurate_value(P.Sigmoid)
def _sigmoid(scan: Scan, y: Tensor, x: Tensor) -> Tensor:
    return P.Logistic(x)


@accurate_value(P.Sub, holding=SIGMOIDS)
def _complement(scan: Scan, y: Tensor, one: Tensor, p: Tensor) -> Tensor | None:
    found = scan.operands(p, *SIGMOIDS) if is_scalar(one) else ()
    return P.Logistic(-widened_as(y, found[0])) + (one - 1) if found else None


def _shifted(
    scan: Scan, y: Tensor, a: Tensor, b: Tensor, odd: Primitive
) -> tuple[Tensor, Tensor, Tensor] | None:
    """z, k and r such that y is k * (1 + odd(z)) + r, where r may be 0."""
    is_difference = y.node.op is P.Sub
    for shift, scaled in ((a, b),) if is_difference else ((a, b), (b, a)):
        if not is_scalar(shift):
            continue
        for curve, k in [(scaled, ops.constant(1, y.dtype)), *scan.either_way(scaled, P.Mul)]:
            found = scan.operands(curve, odd) if is_scalar(k) else ()
            rest = widened_as(y, shift) - widened_as(y, k) if found else None
            if rest is not None and not number(rest):
                z = widened_as(y, found[0])
                return -z if is_difference else z, widened_as(y, k), rest
    return None


def _one_plus_erf(z: Tensor) -> Tensor:
    if z.dtype != FLOAT32:
        return ops.erfc(-z)
    # The larger of two lower bounds. The slope of Erf needs the exponential anyway, and in the
    # slope of GELU it outweighs this term by 2 * z * z.
    exponent = -(z * z)
    tail = z * ops.exp(exponent) / (exponent - _C) * _K
    return ops.maximum(ops.erf(z) + (1 - _ERF_ERROR), tail)


@accurate_value(P.Add, P.Sub, holding=[P.Erf])
def _normal_distribution(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    found = _shifted(scan, y, a, b, P.Erf)
    return None if found is None else _one_plus_erf(found[0]) * found[1] + found[2]


@accurate_value(P.Add, P.Sub, holding=[P.Tanh])
def _one_plus_tanh(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    found = _shifted(scan, y, a, b, P.Tanh)
    return None if found is None else P.Logistic(found[0] * 2) * (found[1] * 2) + found[2]


@statement(P.Add, P.Sub, holding=[P.Tanh])
def _slope_of_one_plus_tanh(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    stated = _one_plus_tanh(scan, y, a, b)
    factors = (k for x in (a, b) for k in scan.operands(x, P.Mul) if is_scalar(k))
    if stated is not None and sum(k in scan.active for k in factors) <= is_scalar(y):
        # No slope would have read the Tanh.
        scan.forget()
    return stated


@statement(P.Tanh, holding=[P.Softplus])
def _mish(scan: Scan, y: Tensor, s: Tensor) -> Tensor | None:
    """Mish multiplies the error of 1 - tanh(s)**2 by x, which is as large as s."""
    sides = [s, *scan.operands(s, P.Where)[1:]]
    is_softplus = any(scan.node(side, P.Softplus) for side in sides)
    scan.forget()
    return P.Logistic(widened_as(y, s) * 2) * 2 if is_softplus else None


@statement(P.Div, holding=[P.Abs])
def _softsign(scan: Scan, y: Tensor, x: Tensor, denominator: Tensor) -> Tensor | None:
    for size, c in scan.either_way(denominator, P.Add):
        if any(scan.same(x, each) for each in scan.operands(size, P.Abs)):
            x, c = widened_as(y, x), widened_as(y, c)
            sign = ops.where(x < 0, -1, ops.constant(1, x.dtype))
            return -(sign * c) / (sign * x + c)
    return None


def shares(y: Tensor, z: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """t, m and d such that c + exp(z) is m * (1 + exp(t)) * d. For a positive c, d is 1."""
    z, c = widened_as(y, z), widened_as(y, c)
    if number(c) == 1:
        return z, c, c
    m = ops.stop_gradient(ops.where(c == 0, 1, ops.abs(c)))
    t = z - ops.log(m)
    return t, m, P.Logistic(t) + P.Logistic(-t) * (c / m)


@statement(P.Div, holding=[P.Exp])
def _logistic(scan: Scan, y: Tensor, top: Tensor, bottom: Tensor) -> Tensor | None:
    """a / (1 + exp(-x)) and exp(x) / (1 + exp(x)), which is also how export writes Logistic."""
    for grown, one in scan.either_way(bottom, P.Add):
        found = scan.operands(grown, P.Exp) if is_scalar(one) else ()
        if found and scan.same(top, grown):
            t, _, d = shares(y, found[0], one)
            return P.Logistic(t) / d
        if found:
            t, m, d = shares(y, found[0], one)
            return P.Logistic(-t) * (widened_as(y, top) / m) / d
    return None
