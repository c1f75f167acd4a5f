"""Logarithms of what underflows or overflows long before they do.

`log(sigmoid(x))` at x = -200 has the derivative 1, but in float32 the sigmoid is 0 and the chain
rule divides by it. So the logarithm is moved inwards: products become sums, sums become
`logsumexp`, and this example becomes `-softplus(-x)`. Other patterns mend the derivative at the tie
of a `logaddexp` that is written with `abs`.
"""

import math

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import FLOAT32
from ...builder.ir.tensor import Tensor
from ...builder.match import is_scalar
from .patterns import Scan, again, number, statement, widened_as
from .tails import SIGMOIDS, shares

_DEEPEST = 16
_DEEPEST_FACTOR = 2


def _minus_abs(scan: Scan, x: Tensor) -> Tensor | None:
    """d, if x is -abs(d)."""
    scaled = [a for a, k in scan.either_way(x, P.Mul) if number(k) == -1]
    negated = scaled or scan.operands(x, P.Neg)
    found = scan.operands(negated[0], P.Abs) if negated else ()
    return found[0] if found else None


def _exponential(scan: Scan, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor | int] | None:
    """z and k, if x is exp(z * k)."""
    if found := scan.operands(x, P.Exp):
        return found[0], 1
    found = scan.operands(x, P.Pow)
    if found and is_scalar(found[0]) and not is_scalar(found[1]) and found[1] in scan.active:
        return found[1], ops.log(widened_as(y, found[0]))
    return None


def _folded(scan: Scan, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor | int, Tensor | int] | None:
    """d, k and c, if x is log(c + exp(-k * abs(d))), the part of logaddexp that is not max."""
    node = x.node if x is y else scan.node(x, P.Softplus, P.Log, P.Surrogate)
    if node and node.op is P.Surrogate:
        return _folded(scan, y, node.inputs[1])
    if node and node.op is P.Softplus:
        d = _minus_abs(scan, node.inputs[0])
        return None if d is None else (d, 1, 1)
    for small, c in scan.either_way(node.inputs[0], P.Add) if node else ():
        found = _exponential(scan, y, small)
        if found and (d := _minus_abs(scan, found[0])) is not None:
            return d, found[1], widened_as(y, c)
    return None


def _at_zero(y: Tensor, d: Tensor) -> Tensor:
    """0, with the derivatives of d where d is 0, and none elsewhere."""
    return ops.where(d == 0, widened_as(y, d), 0)


@statement(P.Log, P.Softplus, holding=[P.Abs])
def _tie_of_logaddexp(scan: Scan, y: Tensor, x: Tensor) -> Tensor | None:
    """Max splits a tie evenly. With the mean of both sides here too, the two kinks cancel."""
    found = _folded(scan, y, y)
    if found is None:
        return None
    d, k, c = found
    c = c if isinstance(c, int) else ops.stop_gradient(c)
    grown = ops.exp(_at_zero(y, d) * k)
    return again(y) + ops.log((c + grown) * (c + 1 / grown)) * 0.5


@statement(P.Add, holding=[P.Abs])
def _tie_of_relu(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """relu(d) - d * label + log(1 + exp(-abs(d))), in which Relu must split its tie as Max does."""
    for kinked, rest in ((a, b), (b, a)):
        found = _folded(scan, y, rest)
        ramp = scan.operands([*scan.operands(kinked, P.Sub), kinked][0], P.Relu, P.Clip)
        if found and ramp and scan.same(ramp[0], found[0]):
            tie = _at_zero(y, found[0]) * 0.5
            return again(y) + (ops.where(ramp[1] == 0, tie, 0) if ramp[1:] else tie)
    return None


def _log_softplus(x: Tensor) -> Tensor:
    is_low = x < (-6 if x.dtype == FLOAT32 else -18)
    grown = ops.exp(ops.where(is_low, x, 0))
    series = x + grown * (grown * (grown * (-1 / 8) + 5 / 24) - 1 / 2)
    return ops.where(is_low, series, ops.log(ops.softplus(ops.where(is_low, 0, x))))


def _log_of_probability(scan: Scan, y: Tensor, p: Tensor) -> Tensor | None:
    if found := scan.operands(p, *SIGMOIDS):
        return -ops.softplus(-widened_as(y, found[0]))
    if found := scan.operands(p, P.Softplus):
        return _log_softplus(widened_as(y, found[0]))
    if node := scan.node(p, P.Softmax):
        return P.LogSoftmax(widened_as(y, node.inputs[0]), **node.attrs)
    one, other = scan.operands(p, P.Sub) or (p, p)
    found = scan.operands(other, *SIGMOIDS) if is_scalar(one) and other.dims == p.dims else ()
    if not found or number(one) not in (1, None):
        return None
    z = widened_as(y, found[0])
    if number(one) == 1:
        return -ops.softplus(z)
    # A stored 1 may be trained to anything.
    rest = widened_as(y, one) - 1
    is_one, share = rest == 0, P.Logistic(-z)
    return ops.where(
        is_one, ops.log1p(rest / ops.maximum(share, 1e-30)) - ops.softplus(z), ops.log(share + rest)
    )


def _logarithm(scan: Scan, y: Tensor, x: Tensor, depth: int) -> Tensor | None:
    """log(x), if x is made of exponentials and probabilities by sums, products and views."""
    source, viewed = scan.behind_views(x)
    node = scan.node(source, P.ReduceSum, P.Add, P.Mul, P.Div) if depth else None
    if node is None:
        exponential = _exponential(scan, y, source)
        if exponential is not None:
            return viewed(widened_as(y, exponential[0]) * exponential[1])
        found = _log_of_probability(scan, y, source)
        return None if found is None else viewed(found)
    parts = []
    for operand in node.inputs:
        if len(node.inputs) == 2 and _is_positive_number(operand):
            parts.append(ops.log(widened_as(y, operand)))
        elif (part := _logarithm(scan, y, operand, depth - 1)) is not None:
            parts.append(part)
        else:
            return None
    if node.op is P.ReduceSum:
        return viewed(ops.logsumexp(parts[0], node.attrs["axes"], keepdims=True))
    for operand, constant, other in zip(node.inputs, parts, parts[::-1], strict=True):
        if node.op is P.Add and 0 < (number(operand) or 0) < math.inf:
            # With one finite side, logaddexp needs none of its care for ties and infinities.
            return viewed(ops.softplus(other - constant) + constant)
    combine = {P.Add: ops.logaddexp, P.Mul: ops.add, P.Div: ops.subtract}[node.op]
    return viewed(combine(*parts))


def _is_positive_number(x: Tensor) -> bool:
    is_count = x.node.op is P.Cast and x.node.inputs[0].node.op is P.Sizes
    return is_count or (number(x) or 0) >= 2**-10


def _logarithm_of_factor(scan: Scan, y: Tensor, x: Tensor, depth: int) -> Tensor | None:
    """The same where its value is not read, so that the other factors may be of any sign."""
    if (whole := _logarithm(scan, y, x, _DEEPEST)) is not None:
        return whole
    source, viewed = scan.behind_views([x, *scan.operands(x, P.Abs)][-1])
    if matrix := scan.operands(source, P.Det):
        return viewed(P.LogAbsDet(widened_as(y, matrix[0])))
    node = scan.node(x, P.Mul, P.Div, P.Where) if depth else None
    if node is None:
        return None
    *condition, a, b = node.inputs
    parts = [_logarithm_of_factor(scan, y, side, depth - 1) for side in (a, b)]
    if all(part is None for part in parts):
        return None
    left, right = (
        ops.log(widened_as(y, side)) if part is None else part
        for side, part in zip((a, b), parts, strict=True)
    )
    if condition:
        return ops.where(condition[0], left, right)
    return left + right if node.op is P.Mul else left - right


@statement(P.Log, holding=[P.Det, P.Exp, P.Pow, P.Softmax, P.Softplus, *SIGMOIDS])
def _log(scan: Scan, y: Tensor, x: Tensor) -> Tensor | None:
    return None if scan.node(x, P.Exp) else _logarithm_of_factor(scan, y, x, _DEEPEST_FACTOR)


@statement(P.Log, holding=[P.Exp])
def _softplus(scan: Scan, y: Tensor, x: Tensor) -> Tensor | None:
    """log(1 + exp(z)), where the 1 is a weight."""
    for grown, one in scan.either_way(x, P.Add):
        if is_scalar(one) and (found := scan.operands(grown, P.Exp)):
            t, _, d = shares(y, found[0], one)
            return ops.softplus(t) + ops.log(d)
    return None


@statement(P.Div, holding=[P.ReduceSum])
def _softmax(scan: Scan, y: Tensor, top: Tensor, bottom: Tensor) -> Tensor | None:
    """exp(x) / sum(exp(x)), along one axis."""
    found, total = scan.operands(top, P.Exp), _kept_sum(scan, bottom)
    if not found or total is None or not scan.same(total[0], top):
        return None
    return ops.softmax(widened_as(y, found[0]), total[1])


def _kept_sum(scan: Scan, x: Tensor) -> tuple[Tensor, int] | None:
    """The terms and the axis, if x is a sum along one axis, which it keeps."""
    node = scan.node(scan.unreshaped(x), P.ReduceSum)
    is_kept = node and node.outputs[0].dims == x.dims and len(node.attrs["axes"]) == 1
    return (node.inputs[0], node.attrs["axes"][0]) if node and is_kept else None
