"""Element types."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import helper

from .errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
# The dtype of a sequence, map or optional, which are not tensors.
CONTAINER = np.dtype(np.void)

HALVES: frozenset[DType] = frozenset({FLOAT16, BFLOAT16})
FLOATS: frozenset[DType] = HALVES | {FLOAT32, FLOAT64}


class _WeakFloat(str):
    """A name for float32 that can be told from one that the user typed."""


# The dtype of floats that name none: float32, but float64 inside `in_float64`. See ops/weak.py.
WEAK_FLOAT = _WeakFloat("float32")
_weak_float: ContextVar[DType] = ContextVar("weak_float", default=FLOAT32)


@contextmanager
def in_float64() -> Iterator[None]:
    token = _weak_float.set(FLOAT64)
    try:
        yield
    finally:
        _weak_float.reset(token)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def tangent_dtype(dtype: DType) -> DType:
    """The type in which the derivative of a value accumulates."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def as_dtype(dtype: DTypeLike) -> DType:
    if dtype is WEAK_FLOAT:
        return _weak_float.get()
    try:
        if dtype is None:
            raise TypeError
        result = np.dtype(dtype)
        to_onnx_type(result)
    except (TypeError, ValueError, KeyError):
        raise DTypeError(
            f"{dtype!r} is not an ONNX element type. Use a name such as 'float32' or 'int64'."
        ) from None
    return result


def to_onnx_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def from_onnx_type(code: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise DTypeError(
            f"{code} is not the number of an ONNX element type. Use a constant of "
            "onnx.TensorProto, such as FLOAT, or export the model again."
        ) from None
