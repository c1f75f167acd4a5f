"""The gamma function's logarithm with its derivatives, the inverse error functions, and roots.

Each result is marked, so that a file which is loaded again is differentiated by the identities.
"""

import functools
import math
from statistics import NormalDist

from numpy.polynomial import Polynomial

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir.node import Tensors
from ....builder.ir.tensor import Tensor
from ....builder.ops import log, polynomial, where
from ....builder.ops.special import BERNOULLI, STIRLING_FROM, stirling_rest, summed_over
from ..marks import marked
from ..rewriter import Rules

RULES = Rules()

# digamma's positive zero, as a float and what that leaves over.
_DIGAMMA_ZERO = 1.4616321449683622, 9.549995429965697e-17
_EULER = 0.5772156649015329
_ERFINV_TERMS = 23


def _shift(s: int) -> int:
    return STIRLING_FROM + 2 + s // 2


def _tail_factors(s: int) -> list[float]:
    """The Euler-Maclaurin terms of the sum of (z + j) ** -s, as factors of z ** (-s - 1 - 2k)."""
    return [b * math.comb(s + 2 * k - 2, s - 1) / (2 * k) for k, b in enumerate(BERNOULLI, 1)]


def _zeta(s: int, x: float) -> float:
    z = x + _shift(s)
    tail = (factor * z ** (-s - 1 - 2 * k) for k, factor in enumerate(_tail_factors(s)))
    head = ((x + j) ** -s for j in range(_shift(s)))
    return math.fsum([*head, z ** (1 - s) / (s - 1), z**-s / 2, *tail])


def _positive_gammaln(x: Tensor) -> Tensor:
    # The series about 2 keeps the relative accuracy at the zeros, 1 and 2.
    t = x - ops.round(x)
    about_two = [1 - _EULER, *((-1) ** k * _zeta(k, 2) / k for k in range(2, 26))]
    near = t * polynomial(about_two, t) - where(x - t < 2, ops.log1p(t), 0)
    near = near - log(where(x - t < 1, x, 1))
    # Six steps reach Stirling's range. Paired from both ends, their factors share one product.
    is_short = x < STIRLING_FROM
    pair, z = x * (x + 5), where(is_short, x + 6, x)
    steps = log(where(is_short, pair * (pair + 4) * (pair + 6), 1))
    far = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_rest(z) - steps
    return where(x < 2.5, near, far)


def _gammaln(x: Tensor) -> Tensor:
    y = _positive_gammaln(where(x < 0, 1 - x, x))
    sine = ops.abs(ops.sin((x - ops.round(x)) * math.pi))
    reflected = where(sine == 0, math.inf, math.log(math.pi) - log(sine) - y)
    return where(ops.isinf(x), x, where(x < 0, reflected, y))


def _positive_polygamma(n: int, x: Tensor) -> Tensor:
    """Hurwitz's zeta function: some terms of its sum, and then the Euler-Maclaurin formula."""
    count = _shift(n + 1)
    inverse = 1 / (x + count)
    # The factor n! is spread over the powers, which would underflow without it.
    root = math.factorial(n) ** (1 / (n + 1))
    head = summed_over(range(count), lambda x, j: (root / (x + j)) ** (n + 1), x)
    rest = inverse * (0.5 + inverse * polynomial(_tail_factors(n + 1), inverse * inverse))
    if n:
        tail = (root * inverse) ** n * root * (1 / n + rest)
        return ops.multiply(head + tail, (-1) ** (n + 1))
    zero, remainder = _DIGAMMA_ZERO
    t = (x - zero) - remainder
    near = t * polynomial([(-1) ** k * _zeta(k, zero) for k in range(2, 12)], t)
    return where(ops.abs(t) < 0.04, near, log(x + count) - rest - head)


def _polygamma(n: int, x: Tensor) -> Tensor:
    y = _positive_polygamma(n, where(x < 0, 1 - x, x))
    # Each derivative of pi * cot(pi x) is a polynomial in the cotangent.
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    t = x - ops.round(x)
    # A sine for the cosine, since pi / 2 is no float and the cotangent must be 0 there.
    cotangent = ops.sin((0.5 - ops.abs(t)) * math.pi) / ops.sin(t * math.pi)
    reflected = (-1) ** n * y - polynomial(list(map(float, derivative.coef.real)), cotangent)
    return where(x < 0, reflected if n else where(t == 0, math.nan, reflected), y)


def _erfinv_over_x(w: float) -> float:
    x = math.sqrt(-math.expm1(-w))
    return -NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x


@functools.cache
def _fit(low: float, high: float, in_logarithm: bool) -> list[float]:
    def sample(t: float) -> float:
        u = low + (t + 1) / 2 * (high - low)
        return _erfinv_over_x(math.exp(u)) * math.exp(-u / 2) if in_logarithm else _erfinv_over_x(u)

    return ops.chebyshev_fit(sample, _ERFINV_TERMS)


def _fitted(u: Tensor, low: float, high: float, in_logarithm: bool) -> Tensor:
    return polynomial(_fit(low, high, in_logarithm), (u - (low + high) / 2) * (2 / (high - low)))


def _erfinv(x: Tensor, one_less_square: Tensor) -> Tensor:
    """With Giles's variable w = -log(1 - x * x), erfinv(x) / x is smooth, and tends to sqrt(w)."""
    w = -log(one_less_square)
    # The last fit ends where floats stop being normal, and holds for the few beyond.
    first, second, last = map(math.log, (6, 24, 706))
    u = log(ops.clip(w, 6, 750))
    tail = where(u < second, _fitted(u, first, second, True), _fitted(u, second, last, True))
    return x * where(w < 6, _fitted(ops.minimum(w, 6), 0, 6, False), tail * ops.sqrt(w))


def _value(x: Tensor, name: str, order: int) -> Tensor:
    if name == "erfinv":
        return _erfinv(x, (1 - x) * (1 + x))
    if name == "ndtri":
        return _erfinv(2 * x - 1, 4 * x * (1 - x)) * math.sqrt(2)
    return _polygamma(order - 1, x) if order else _gammaln(x)


@RULES.register(P.Special)
def _special(y: Tensor, x: Tensor, name: str, order: int) -> Tensors:
    return marked(y.node, lambda x: _value(x, name, order), x, name=name, order=order)


@RULES.register(P.Root)
def _root(y: Tensor, *operands: Tensor, **attrs: int) -> Tensors:
    def steps(x: Tensor, *residual: Tensor) -> Tensor:
        # This also keeps the equation in the file, where loading finds it.
        return where(ops.isnan(residual[0]), math.nan, x) if residual else x

    return marked(y.node, steps, *operands[:2], **attrs)
