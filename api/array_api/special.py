"""Where SciPy looks for a namespace's special functions: ours, and some that follow from them."""

import math

from .. import special as _ours
from ..builder import ops
from ..builder.ir.tensor import Tensor
from ..builder.ops import Operand, where
from ..builder.ops import special as _special

erf, erfc, psi = ops.erf, ops.erfc, _special.digamma


def entr(x: Operand) -> Tensor:
    x = ops.as_float(x, "entr")
    return where(x < 0, -math.inf, -_special.xlogy(x, x))


def gamma(x: Operand) -> Tensor:
    x = ops.as_float(x, "gamma")
    size = ops.exp(_special.gammaln(ops.astype(x, "float64")))
    signed = where((x < 0) & (x % 2 > 1), -size, size)
    return ops.astype(where((x < 0) & (x == ops.floor(x)), math.nan, signed), x.dtype)


def log_expit(x: Operand) -> Tensor:
    return -ops.softplus(-ops.as_float(x, "log_expit"))


def xlog1py(x: Operand, y: Operand) -> Tensor:
    x, y = (ops.as_float(each, "xlog1py") for each in ops.common(x, y))
    return x * ops.log1p(where((x == 0) & ((y <= -1) | ops.isinf(y)), 0, y))


globals().update({name: getattr(_ours, name) for name in _special.__all__})
ops.publish(globals(), ["entr", "erf", "erfc", "gamma", "log_expit", "psi", "xlog1py"])
