"""The standard's reductions, which widen integers and pass NaN on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..builder import ops
from ..builder.dtypes import INT64, is_float
from ..builder.ir import sizes
from ..builder.ir.tensor import Tensor
from ..builder.ops import Axes, Operand

# fmt: off
__all__ = [
    "all", "any", "count_nonzero", "cumulative_prod", "cumulative_sum", "max", "mean", "min",
    "prod", "std", "sum", "var",
]
# fmt: on


def _accumulating(x: Operand, dtype: Any) -> Tensor:
    x = ops.as_tensor(x)
    if dtype is None:
        dtype = {"b": INT64, "i": INT64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return ops.astype(x, dtype)


def sum(x: Operand, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return ops.sum(_accumulating(x, dtype), axis, keepdims)


def prod(x: Operand, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return ops.prod(_accumulating(x, dtype), axis, keepdims)


def mean(x: Operand, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return ops.mean(x if dtype is None else ops.astype(x, dtype), axis, keepdims)


def var(x: Operand, /, *, axis: Axes = None, correction: Any = 0, keepdims: bool = False) -> Tensor:
    x = ops.as_float(x, "var")
    count = sizes.product(x.shape[i] for i in ops.as_axes(axis, x.ndim))
    variance = ops.var(x, axis, correction, keepdims)
    if correction <= 0 or sizes.at_least(count, math.floor(correction) + 1):
        return variance
    return ops.where(ops.greater(count, correction), variance, math.nan)


def std(x: Operand, /, *, axis: Axes = None, correction: Any = 0, keepdims: bool = False) -> Tensor:
    return ops.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def _with_nan(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ONNX Runtime's ReduceMax and ReduceMin pass a NaN on only if it comes first."""

    def function(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = ops.as_tensor(x)
        y = reduce(x, axis, keepdims)
        return (
            ops.where(ops.any(ops.isnan(x), axis, keepdims), math.nan, y)
            if is_float(x.dtype)
            else y
        )

    return function


max, min = _with_nan(ops.max), _with_nan(ops.min)


def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.any(ops.astype(x, bool), axis, keepdims)


def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.all(ops.astype(x, bool), axis, keepdims)


def count_nonzero(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.sum(ops.astype(x, bool), axis, keepdims)


def _cumulative(running: Callable[..., Tensor], initial: int) -> Callable[..., Tensor]:
    def function(
        x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Tensor:
        y = running(_accumulating(x, dtype), axis)
        if not include_initial:
            return y
        along = ops.as_axis(axis or 0, y.ndim)
        return ops.pad(y, [(int(i == along), 0) for i in range(y.ndim)], constant_values=initial)

    return function


cumulative_sum, cumulative_prod = _cumulative(ops.cumsum, 0), _cumulative(ops.cumprod, 1)
