"""The standard's `linalg`. The arguments that NumPy's has besides are accepted too."""

import math
from typing import Any

from .. import linalg as _ours
from ..builder import ops
from ..builder.errors import Error, ShapeError
from ..builder.ir.tensor import Tensor
from ..builder.ops import Axes, Operand
from . import _manipulation, _statistics

matmul, tensordot, outer, cross = ops.matmul, ops.tensordot, ops.outer, ops.cross
matrix_transpose, vecdot = _manipulation.matrix_transpose, _manipulation.vecdot


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    x = ops.as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"a diagonal needs a matrix, not {x!r}. Give it the shape [..., m, n].")
    return ops.diagonal(x[..., max(-offset, 0) :, max(offset, 0) :], -2, -1)


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return _statistics.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    x = ops.as_tensor(x)
    x = ops.inv(x) if n < 0 else ops.square_matrices(x, "matrix_power")
    result = None
    for bit in bin(abs(n))[2:] if n else "":
        result = x if result is None else result @ result @ x if bit == "1" else result @ result
    return (
        ops.broadcast_to(ops.eye(x.shape[-1], dtype=x.dtype), x.shape) if result is None else result
    )


def matrix_rank(
    x: Operand, /, *, rtol: Operand | None = None, tol: Operand | None = None
) -> Tensor:
    x = ops.widened(ops.as_float(x, "matrix_rank"))
    values = ops.svdvals(x)
    if tol is not None:
        return ops.sum(values > ops.expand_dims(ops.astype(tol, x.dtype), -1), -1)
    return ops.rank_from(values, ops.relative_cutoff(x, rtol))


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    x = ops.as_float(x, "vector_norm")
    if ord == 2:
        return ops.norm(x, axis, keepdims)
    if ord == 0:
        return ops.astype(ops.sum(x != 0, axis, keepdims), x.dtype)
    if math.isinf(ord):
        extreme = _statistics.max if ord > 0 else _statistics.min
        return extreme(abs(x), axis=axis, keepdims=keepdims)
    if ord == 1:
        return ops.sum(abs(x), axis, keepdims)
    return ops.sum(abs(x) ** ord, axis, keepdims) ** (1 / ord)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    x = ops.as_float(x, "matrix_norm")
    if ord == "fro":
        y = ops.norm(x, (-2, -1))
    elif ord in ("nuc", 2, -2):
        y = vector_norm(ops.svdvals(x), axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
    elif ord in (1, -1, math.inf, -math.inf):
        sums = ops.sum(abs(x), -1 if math.isinf(ord) else -2)
        y = vector_norm(sums, axis=-1, ord=ord * math.inf)
    else:
        raise Error(f"a matrix has no norm {ord!r}. Use 'fro', 'nuc', or ±1, ±2 or ±inf.")
    return ops.expand_dims(y, (-2, -1)) if keepdims else y


# fmt: off
_OWN = [
    "cross", "diagonal", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "outer", "tensordot", "trace", "vecdot", "vector_norm",
]
# fmt: on
globals().update({name: getattr(_ours, name) for name in _ours.__all__})
ops.publish(globals(), _OWN)
