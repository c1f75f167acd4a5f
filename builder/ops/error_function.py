"""The complementary error function, for which ONNX has no operator.

`1 - erf(x)` cancels in the tail, and is 0 in float32 from about x = 4. So the value is
`exp(-x * x)` times a smooth factor, which a polynomial fits at Chebyshev's points. The derivatives
are not those of the fit: a Surrogate node takes them from `-erf(x)`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .. import primitives as P
from ..dtypes import FLOAT32, FLOAT64, DType
from ..ir.tensor import Tensor
from .arithmetic import erf, exp, minimum, round, where, widened
from .operands import Operand, as_float, astype, constant

# For each dtype: the terms of the fit, its last point, and a point where erfc has underflowed.
_FITS = {FLOAT32: (12, 10.0, 11.0), FLOAT64: (23, 26.5, 28.0)}
# The fit starts below 0, so that its derivatives are right at 0 as well.
_FIRST_POINT = -0.5
_POLE = 4.0


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The polynomial with these coefficients, from the constant one up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def chebyshev_fit(function: Callable[[float], float], count: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at Chebyshev's points in [-1, 1]."""

    def wave(j: int, k: int) -> float:
        # Reducing the angle in integers keeps its rounding from growing with j.
        turn = j * (2 * k + 1) % (4 * count)
        return math.sin(math.pi * (count - min(turn, 4 * count - turn)) / (2 * count))

    values = [function(wave(1, k)) for k in range(count)]
    chebyshev = [
        math.fsum(value * wave(j, k) for k, value in enumerate(values)) * 2 / count
        for j in range(count)
    ]
    chebyshev[0] /= 2
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(chebyshev)]


@functools.cache
def _fit(dtype: DType) -> tuple[float, float, list[float]]:
    """a, b and p, such that erfc(x) = exp(-x * x) * p(a / (x + _POLE) + b) / (x + 1)."""
    count, last, _ = _FITS[dtype]
    a = 2 / (1 / (_FIRST_POINT + _POLE) - 1 / (last + _POLE))
    b = -1 - a / (last + _POLE)

    def scaled(variable: float) -> float:
        x = a / (variable - b) - _POLE
        short = math.floor(x * 64) / 64
        return (
            math.erfc(x) * math.exp(short * short) * math.exp((x - short) * (x + short)) * (x + 1)
        )

    return a, b, chebyshev_fit(scaled, count)


def _upper_tail(x: Tensor) -> Tensor:
    a, b, coefficients = _fit(x.dtype)
    x = minimum(x, _FITS[x.dtype][2])
    # exp would magnify the rounding of x * x, and the square of so few bits is exact.
    short = round(x * 64) / 64
    scaled = polynomial(coefficients, a / (x + _POLE) + b) / (x + 1)
    return scaled * exp((short - x) * (short + x)) * exp(-short * short)


def erfc(x: Operand) -> Tensor:
    """Compute `1 - erf(x)`, accurately also where it is tiny, like `scipy.special.erfc`.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> print(f"{float(og.erfc(5.0)):.3e}")
        1.537e-12
    """
    x = as_float(x, "erfc")
    wide = widened(x)
    # Not Abs, whose derivative at 0 would make the saved function look flat there.
    sign = where(wide < 0, -1, constant(1, wide.dtype))
    value = (1 - sign) + sign * _upper_tail(sign * wide)
    return P.Surrogate(astype(value, x.dtype), -erf(x))
