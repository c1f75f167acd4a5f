"""Functions that ONNX Runtime's CPU provider lacks in float64, or has in a slow or coarse form."""

import functools
import math
from collections.abc import Callable

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64
from ....builder.ir.node import Primitive, Tensors
from ....builder.ir.tensor import Tensor
from ....builder.ops import cos, exp, log, sin, sqrt, where
from ..marks import marked
from ..rewriter import Rules, current
from ..tables import is_for_cpu, is_small

RULES = Rules()
lowering = RULES.register

_Function = Callable[[Tensor], Tensor]
# Short of where Exp overflows in float32, and far past where softplus(x) rounds to x.
_SOFTPLUS_IS_LINEAR = 80


def _in_float64(op: Primitive) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        lowering(op)(lambda y, x: marked(y.node, function, x) if x.dtype == FLOAT64 else None)
        return function

    return register


def _odd(function: _Function, x: Tensor) -> Tensor:
    # Not Abs and Sign, whose slopes at 0 would make the function look flat there.
    sign = where(x < 0, -1, ops.constant(1, x.dtype))
    return sign * function(sign * x)


@_in_float64(P.Tan)
def _tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


@_in_float64(P.Cosh)
def _cosh(x: Tensor) -> Tensor:
    # exp(x) overflows before cosh(x) does.
    up, down = exp(x * 0.5), exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


@_in_float64(P.Sinh)
def _sinh(x: Tensor) -> Tensor:
    return ops.tanh(x) * _cosh(x)


@_in_float64(P.Atan)
def _atan(x: Tensor) -> Tensor:
    # atan(x) is exactly guess + atan(rest), and a float32 guess leaves a tiny rest.
    x = ops.clip(x, -1e30, 1e30)
    guess = ops.astype(ops.arctan(ops.astype(x, FLOAT32)), FLOAT64)
    guess = ops.round(guess * 2**20) / 2**20
    rest = (x * cos(guess) - sin(guess)) / (cos(guess) + x * sin(guess))
    return guess + rest * ops.polynomial([(-1) ** k / (2 * k + 1) for k in range(4)], rest * rest)


@_in_float64(P.Asin)
def _asin(x: Tensor) -> Tensor:
    return 2 * _atan(x / (1 + sqrt((1 - x) * (1 + x))))


@_in_float64(P.Acos)
def _acos(x: Tensor) -> Tensor:
    return 2 * _atan(sqrt((1 - x) / (1 + x)))


@_in_float64(P.Asinh)
def _asinh(x: Tensor) -> Tensor:
    def positive(x: Tensor) -> Tensor:
        near = ops.log1p(x + x * x / (1 + sqrt(1 + x * x)))
        return where(x > 1e9, log(x) + math.log(2), near)

    return _odd(positive, x)


@_in_float64(P.Acosh)
def _acosh(x: Tensor) -> Tensor:
    near = ops.log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1))
    return where(x > 1e9, log(x) + math.log(2), near)


@_in_float64(P.Atanh)
def _atanh(x: Tensor) -> Tensor:
    return _odd(lambda x: 0.5 * ops.log1p(2 * x / (1 - x)), x)


@_in_float64(P.Sigmoid)
def _sigmoid(x: Tensor) -> Tensor:
    # The kernel is 0.1% off at -30, and moves in steps there.
    positive = x > 0
    decay = exp(where(positive, -x, x))
    return where(positive, 1, decay) / (decay + 1)


@_in_float64(P.Softplus)
def _softplus(x: Tensor) -> Tensor:
    positive = x > 0
    return where(positive, x, 0) + ops.log1p(exp(where(positive, -x, x)))


def _has_quick_softplus(x: Tensor) -> bool:
    return x.dtype == FLOAT32 and not is_small(x) and is_for_cpu()


def _capped_exp(x: Tensor) -> Tensor:
    return exp(ops.minimum(x, _SOFTPLUS_IS_LINEAR))


def _quick_softplus(x: Tensor) -> Tensor:
    """Three times as fast as the CPU kernel, and as accurate, also in the tail."""
    grown = _capped_exp(x)
    shifted = grown + 1
    rounding = grown - (shifted - 1)
    return ops.maximum(x, log(shifted) + rounding / shifted)


lowering(P.Softplus)(
    lambda y, x: marked(y.node, _quick_softplus, x) if _has_quick_softplus(x) else None
)


@lowering(P.Logistic)
def _logistic(y: Tensor, x: Tensor) -> Tensors | Tensor:
    if _has_quick_softplus(x) and any(node.op is P.Softplus for node in current().readers(x)):
        return marked(y.node, lambda x: _capped_exp(x) / (_capped_exp(x) + 1), x)
    return 1 / (exp(-x) + 1)


_ERF_IS_ONE = 6.0
_ERF_SCALE = 9.0


@functools.cache
def _erf_coefficients() -> list[float]:
    """Of the polynomial p with erf(x) = tanh(x * p(variable)), by Chebyshev interpolation."""

    def quotient(variable: float) -> float:
        x = math.sqrt(_ERF_SCALE * (1 + variable) / (1.5 - variable))
        return 0.5 * math.log1p(2 * math.erf(x) / math.erfc(x)) / x

    return ops.chebyshev_fit(quotient, 36)


@_in_float64(P.Erf)
def _erf(x: Tensor) -> Tensor:
    x = ops.clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    square = x * x
    # Maps squares from 0 to 36 onto -1 to 1.
    variable = (1.5 * square - _ERF_SCALE) / (square + _ERF_SCALE)
    return ops.tanh(x * ops.polynomial(_erf_coefficients(), variable))


@lowering(P.Clip)
def _clip_after_relu(y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor | None:
    # ONNX Runtime cannot load the pair in float64.
    if x.dtype != FLOAT64 or x.node.op is not P.Relu:
        return None
    raised = where(x <= low, low, x)
    return where(raised >= high, high, raised)
