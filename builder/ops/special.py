"""Special functions, as in scipy.special.

All but expit, logit and xlogy compute in float64, whatever the dtype: near their zeros and in
their tails, float32 would lose most of its digits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import primitives as P
from ..dtypes import FLOAT64
from ..errors import DTypeError
from ..ir.tensor import Tensor
from ..ir.values import shape_of
from . import reductions
from .arithmetic import abs, exp, isinf, isnan, log, log1p, where, widened
from .error_function import erfc, polynomial
from .operands import Operand, as_float, astype, common, constant
from .shaping import flatten

# fmt: off
__all__ = [
    "betaln", "digamma", "erfinv", "expit", "gammaln", "i0e", "i1e", "log_ndtr", "logit", "ndtr",
    "ndtri", "polygamma", "xlogy",
]
# fmt: on

# B2, B4 and so on.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
# From here on, Stirling's series with those is exact in float64.
STIRLING_FROM = 8
# Its formula holds n!, which overflows at 171.
MAX_POLYGAMMA = 100
_MILLS_FROM, _MILLS_POINTS = 5, 48
_BESSEL_SERIES_FROM, _BESSEL_TERMS, _BESSEL_POINTS = 25, 20, 30


def _in_float64(what: str, function: Callable[..., Tensor], *operands: Operand) -> Tensor:
    given = [as_float(each, what) for each in common(*operands)]
    return astype(function(*(astype(each, FLOAT64) for each in given)), given[0].dtype)


def summed_over(points: Sequence[Any], term: Callable[..., Tensor], x: Tensor) -> Tensor:
    """The sum of `term(x, *point)` over the points, in a few nodes however many they are."""
    columns = np.array(points, FLOAT64).reshape(len(points), -1).T[..., None]
    return P.Reshape(reductions.sum(term(flatten(x), *map(constant, columns)), 0), shape_of(x))


def stirling_rest(x: Tensor) -> Tensor:
    """gammaln(x) less (x - 1/2) log(x) - x + log(2 pi) / 2."""
    inverse = 1 / x
    factors = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    return inverse * polynomial(factors, inverse * inverse)


def gammaln(x: Operand) -> Tensor:
    """Compute the logarithm of the absolute value of the gamma function, like SciPy's `gammaln`.

    Example:
        >>> round(float(og.grad(og.special.gammaln)(1.0)), 4)
        -0.5772
    """
    return _in_float64("gammaln", functools.partial(P.Special, name="gammaln", order=0), x)


def digamma(x: Operand) -> Tensor:
    """Compute the derivative of `gammaln`, like `scipy.special.digamma`."""
    return polygamma(0, x)


def polygamma(n: Any, x: Operand) -> Tensor:
    """Compute the n-th derivative of `digamma`, like `scipy.special.polygamma`.

    `n` is an int from 0 to 100, or an array of them that is known while the graph is built.
    """
    orders = np.asarray(n)
    if not orders.size or not np.isin(orders, range(MAX_POLYGAMMA + 1)).all():
        raise DTypeError(f"n of polygamma must be an int from 0 to {MAX_POLYGAMMA}, not {n!r:.60}.")

    def chosen(x: Tensor) -> Tensor:
        found = {k: P.Special(x, name="gammaln", order=int(k) + 1) for k in np.unique(orders)}
        y = found[orders.flat[0]]
        for k in found if orders.ndim else ():
            y = where(orders == k, found[k], y)
        return y

    return _in_float64("polygamma", chosen, x)


def _betaln(a: Tensor, b: Tensor) -> Tensor:
    a, b = where(a < b, a, b), where(a < b, b, a)
    # For a large b, gammaln(b) - gammaln(a + b) would cancel, so Stirling's series are subtracted.
    is_large = (b >= STIRLING_FROM) & (a + b >= STIRLING_FROM)
    low, high = where(is_large, a, 1), where(is_large, b, STIRLING_FROM)
    series = stirling_rest(high) - stirling_rest(low + high)
    series = series + (low - (high - 0.5) * log1p(low / high)) - low * log(low + high)
    large = where(isinf(high) & (low > 0), -math.inf, series)
    return gammaln(a) + where(is_large, large, gammaln(b) - gammaln(a + b))


def betaln(a: Operand, b: Operand) -> Tensor:
    """Compute the logarithm of the absolute value of the beta function, like SciPy's `betaln`."""
    return _in_float64("betaln", _betaln, a, b)


def ndtr(x: Operand) -> Tensor:
    """Compute the normal distribution function, like `scipy.special.ndtr`."""
    return _in_float64("ndtr", lambda x: erfc(x * -math.sqrt(0.5)) / 2, x)


def _log_ndtr(x: Tensor) -> Tensor:
    is_far, is_upper = x < -_MILLS_FROM, x > 0
    near, far = where(is_far, 0, x), where(is_far, -x, _MILLS_FROM)
    tail = ndtr(where(is_upper, -near, near))
    # Mills's ratio at z is the mean of 1 / (z + t * t / z) for a standard normal t. Its derivatives
    # do not cancel, as those of the density over ndtr would.
    nodes, weights = np.polynomial.hermite_e.hermegauss(_MILLS_POINTS)
    points = [(t * t, 2 * w / weights.sum()) for t, w in zip(nodes, weights, strict=True) if t > 0]
    mean = summed_over(points, lambda inverse, t2, w: w / (1 + t2 * inverse), (1 / far) ** 2)
    far = log(mean) - log(far) - far * (far / 2) - math.log(2 * math.pi) / 2
    return where(is_far, far, where(is_upper, log1p(-tail), log(where(is_upper, 1, tail))))


def log_ndtr(x: Operand) -> Tensor:
    """Compute the logarithm of `ndtr` without underflow, like `scipy.special.log_ndtr`."""
    return _in_float64("log_ndtr", _log_ndtr, x)


def ndtri(p: Operand) -> Tensor:
    """Compute the inverse of `ndtr`, like `scipy.special.ndtri`."""
    return _in_float64("ndtri", functools.partial(P.Special, name="ndtri", order=0), p)


def erfinv(y: Operand) -> Tensor:
    """Compute the inverse of `erf`, like `scipy.special.erfinv`."""
    return _in_float64("erfinv", functools.partial(P.Special, name="erfinv", order=0), y)


def expit(x: Operand) -> Tensor:
    """Compute 1 / (1 + exp(-x)). Unlike `sigmoid`, it keeps its relative accuracy for x < 0."""
    x = as_float(x, "expit")
    return astype(P.Logistic(widened(x)), x.dtype)


def logit(p: Operand) -> Tensor:
    """Compute log(p / (1 - p)), like `scipy.special.logit`."""
    p = as_float(p, "logit")
    wide = widened(p)
    is_central = abs(wide - 0.5) < 0.2
    central = log1p((2 * wide - 1) / (1 - wide))
    return astype(where(is_central, central, log(wide) - log1p(-wide)), p.dtype)


def xlogy(x: Operand, y: Operand) -> Tensor:
    """Compute x * log(y), which is 0 where x is, like `scipy.special.xlogy`."""
    x, y = (as_float(each, "xlogy") for each in common(x, y))
    return x * log(where((x == 0) & ((y <= 0) | isinf(y)) & ~isnan(y), 1, y))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """Both formulas differentiate to the same formulas for the derivatives, to any order."""
    size = abs(x)
    is_far = size > _BESSEL_SERIES_FROM
    near, far = where(is_far, 0, size), where(is_far, size, _BESSEL_SERIES_FROM)
    # The midpoint rule converges exponentially for Poisson's integral, which is periodic.
    angles = (np.arange(_BESSEL_POINTS) + 0.5) * np.pi / _BESSEL_POINTS
    points = [(-2 * np.sin(t / 2) ** 2, np.sin(t) ** (2 * order) / _BESSEL_POINTS) for t in angles]
    integral = summed_over(points, lambda x, rate, weight: exp(x * rate) * weight, near)
    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, _BESSEL_TERMS)]
    factors = np.cumprod([1 / math.sqrt(2 * math.pi), *ratios]).tolist()
    series = polynomial(factors, 1 / far) * far**-0.5
    if order:
        integral, series = integral * where(is_far, 0, x), where(x < 0, -series, series)
    return where(is_far, series, integral)


def i0e(x: Operand) -> Tensor:
    """Compute exp(-abs(x)) times the modified Bessel function I0, like `scipy.special.i0e`."""
    return _in_float64("i0e", functools.partial(_scaled_bessel, 0), x)


def i1e(x: Operand) -> Tensor:
    """Compute exp(-abs(x)) times the modified Bessel function I1, like `scipy.special.i1e`."""
    return _in_float64("i1e", functools.partial(_scaled_bessel, 1), x)
