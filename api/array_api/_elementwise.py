"""The standard's elementwise functions that `onnxgrad` lacks, or has only for bools."""

import math
from collections.abc import Callable

from ..builder import ops
from ..builder import primitives as P
from ..builder.ir.tensor import Tensor
from ..builder.ops import Operand, where
from ._dtypes import finfo

# fmt: off
__all__ = [
    "copysign", "imag", "log2", "log10", "logical_and", "logical_not", "logical_or", "logical_xor",
    "nextafter", "signbit",
]
# fmt: on


def _of_truths(op: Callable[..., Tensor]) -> Callable[[Operand, Operand], Tensor]:
    return lambda x1, x2: op(ops.astype(x1, bool), ops.astype(x2, bool))


logical_and, logical_or, logical_xor = map(_of_truths, (P.And, P.Or, P.Xor))


def logical_not(x: Operand, /) -> Tensor:
    return ~ops.astype(x, bool)


def imag(x: Operand, /) -> Tensor:
    return ops.zeros_like(x)


def _in_base(x: Operand, base: int) -> Tensor:
    x = ops.as_float(x, f"log{base}")
    y = ops.log(x) / math.log(base)
    # Code such as floor(log10(1000)) counts on exact powers, and the quotient may be just off.
    whole = ops.round(y)
    return y + ops.stop_gradient(where(ops.isfinite(y) & (base**whole == x), whole - y, 0))


def log2(x: Operand, /) -> Tensor:
    return _in_base(x, 2)


def log10(x: Operand, /) -> Tensor:
    return _in_base(x, 10)


def signbit(x: Operand, /) -> Tensor:
    return ops.is_negative(ops.as_float(x, "signbit"))


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    x, y = (ops.as_float(each, "copysign") for each in ops.common(x1, x2))
    return x * where(signbit(x) ^ signbit(y), -1, ops.constant(1, x.dtype))


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """By the method of Rump, Zimmermann, Boldo and Melquiond, as ONNX has no view of the bits."""
    x, y = (ops.as_float(each, "nextafter") for each in ops.common(x1, x2))
    info, fixed = finfo(x), ops.stop_gradient(x)
    eps, tiny, most = info.eps, info.smallest_normal, info.max
    direction = where(y > x, 1, ops.constant(-1, x.dtype))
    # Scaled up where the gap itself would underflow.
    scale = where(abs(fixed) < 1, 4 / eps, ops.constant(1, x.dtype))
    scaled = fixed * scale
    moved = (scaled + direction * abs(scaled) * (eps / 2 * (1 + eps))) / scale
    step = where(abs(fixed) < 2 * tiny, direction * (tiny * eps), moved - fixed)
    after = where(ops.isinf(x), -direction * most, x + step)
    return where(x == y, y, where(ops.isnan(y), y, after))
