"""Rules of special functions."""

import math
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.tensor import Tensor
from ..registry import primitive_jvp


@primitive_jvp(P.Special)
def _special(y: Tensor, tangents: Any, x: Tensor, name: str, order: int) -> Tensor:
    if name == "gammaln":
        return P.Mul(tangents[0], P.Special(x, name=name, order=order + 1))
    if name == "erfinv":
        return P.Mul(tangents[0], ops.exp(y * y) * (math.sqrt(math.pi) / 2))
    return P.Mul(tangents[0], ops.exp(y * y / 2) * math.sqrt(2 * math.pi))
