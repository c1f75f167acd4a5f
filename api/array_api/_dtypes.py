"""The standard's dtypes, which are NumPy's, and what it says about them."""

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from ..builder import ops
from ..builder.dtypes import FLOAT32, INT64, DType, as_dtype, is_float
from ..builder.errors import DTypeError, Error
from ..builder.ir.tensor import Tensor

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64"
DTYPES = {name: np.dtype(name) for name in _NAMES.split()}
# The most axes that a NumPy array may have, and so a constant.
_MOST_AXES = 64


def check_device(device: Any) -> None:
    if device not in (None, Tensor.device):
        raise Error(
            f"a Tensor cannot be placed on {device!r}. Leave the device out, and choose a provider "
            "when you make the Session."
        )


def _dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else as_dtype(x)


def result_type(*arrays_and_dtypes: Any) -> DType:
    numbers = [each for each in arrays_and_dtypes if type(each) in (bool, int, float, complex)]
    others = [each for each in arrays_and_dtypes if type(each) not in (bool, int, float, complex)]
    tensors = [x if isinstance(x, Tensor) else ops.constant(0, _dtype_of(x)) for x in others]
    return ops.common(*tensors, *(type(number)(0) for number in numbers))[0].dtype


def can_cast(from_: Any, to: Any, /) -> bool:
    return bool(np.can_cast(_dtype_of(from_), as_dtype(to)))


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return bool(dtype == kind)
    # NumPy does not know that bfloat16 is a float.
    return np.isdtype(FLOAT32 if is_float(as_dtype(dtype)) else as_dtype(dtype), kind)


def finfo(type: Any, /) -> SimpleNamespace:
    if not is_float(dtype := _dtype_of(type)):
        raise DTypeError(f"finfo needs a float dtype, not {dtype}. For integers, use iinfo.")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    limits = {name: float(getattr(info, name)) for name in ("eps", "max", "min", "smallest_normal")}
    return SimpleNamespace(bits=info.bits, dtype=dtype, **limits)


def iinfo(type: Any, /) -> Any:
    return np.iinfo(_dtype_of(type))


class Info:
    """What `__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": _MOST_AXES,
        }

    def default_device(self) -> str:
        return Tensor.device

    def devices(self) -> list[str]:
        return [Tensor.device]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return {"real floating": FLOAT32, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        return {name: each for name, each in DTYPES.items() if kind is None or isdtype(each, kind)}
