"""The standard's functions that make arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..builder import ops
from ..builder.dtypes import FLOAT64, INT64, WEAK_FLOAT, as_dtype, is_float
from ..builder.errors import ShapeError
from ..builder.ir.tensor import Tensor
from ..builder.ir.trees import flat
from ..builder.ops import Operand, ShapeLike
from ._dtypes import check_device

# fmt: off
__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "ones", "ones_like",
    "zeros", "zeros_like",
]
# fmt: on


@ops.public
def _converted(obj: Any, dtype: Any) -> Tensor:
    if dtype is None:
        return ops.as_tensor(obj)
    is_exact = as_dtype(dtype).kind in "iu" and type(obj) in (int, list, tuple)
    # NumPy would read a list with an integer beyond int64 as floats.
    if is_exact and all(type(item) is int for item in flat(obj)):
        return ops.constant(np.array(obj, dtype))
    return ops.astype(obj, dtype)


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    check_device(device)
    if isinstance(obj, Tensor) and (dtype is None or obj.dtype == dtype) and not copy:
        return obj
    if copy is False:
        raise ShapeError(f"cannot convert {obj!r:.60} without a copy. Leave copy=False out.")
    return _converted(obj, dtype)


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    return asarray(x, as_dtype(dtype), device=device, copy=copy or None)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    return asarray(x if isinstance(x, Tensor) else np.from_dlpack(x), device=device, copy=copy)


def full(shape: ShapeLike, fill_value: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    check_device(device)
    return ops.full(shape, fill_value, dtype)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: Any = None,
    *,
    device: Any = None,
    shape: ShapeLike | None = None,
) -> Tensor:
    check_device(device)
    x = ops.as_tensor(x)
    like = x if shape is None else ops.zeros(shape, x.dtype)
    return ops.full_like(like, fill_value, dtype)


def _filled(number: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def of_shape(shape: ShapeLike, dtype: Any = None, *, device: Any = None) -> Tensor:
        return full(shape, number, WEAK_FLOAT if dtype is None else dtype, device=device)

    def like(x: Operand, /, dtype: Any = None, *, device: Any = None, shape: Any = None) -> Tensor:
        return full_like(x, number, dtype, device=device, shape=shape)

    return of_shape, like


zeros, zeros_like = empty, empty_like = _filled(0)
ones, ones_like = _filled(1)


def eye(
    n_rows: Any, n_cols: Any = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    check_device(device)
    rows, columns = ops.as_shape([n_rows, n_rows if n_cols is None else n_cols])
    ones = ops.iota(rows, 0, 2) + k == ops.iota(columns, 1, 2)
    return ops.astype(ones, WEAK_FLOAT if dtype is None else dtype)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    check_device(device)
    start, stop = (0, start) if stop is None else (start, stop)
    given = start, stop, step
    is_whole = not any(
        is_float(ops.as_tensor(each).dtype) for each in given if type(each) is not int
    )
    dtype = (INT64 if is_whole else WEAK_FLOAT) if dtype is None else dtype
    if all(isinstance(each, int | float | np.number) for each in given):
        count = max(-((start - stop) // step) if is_whole else math.ceil((stop - start) / step), 0)
    elif is_whole and isinstance(step, int):
        return ops.arange(start, stop, step, dtype)
    else:
        steps = (ops.astype(stop, FLOAT64) - start) / step
        count = ops.as_size(ops.maximum(ops.astype(ops.ceil(steps), INT64), 0))
    inner = INT64 if is_whole and not is_float(as_dtype(dtype)) else FLOAT64
    # Scaled in float64, so that no element is more than a rounding off.
    first, stride = (ops.astype(each, inner) for each in (start, step))
    return ops.astype(first + ops.astype(ops.iota(count), inner) * stride, dtype)


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: Any = 50,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    check_device(device)
    return ops.linspace(start, stop, num, endpoint, dtype)
