"""Arrays that stay in a provider's memory between runs."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from ..builder.dtypes import Array, DType, from_onnx_type, to_onnx_type
from .errors import FeedError, RunError, reason
from .providers import import_onnxruntime

_DLPACK_CPU = 1


def is_numpy_native(dtype: DType) -> bool:
    """Whether ONNX Runtime converts arrays of this dtype itself; bfloat16 is one it does not."""
    return dtype.isbuiltin == 1


def _is_packed(dtype: DType) -> bool:
    """Whether ONNX Runtime holds several elements in a byte, where NumPy holds one."""
    info = ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo
    return bool(info(dtype).bits < 8)


class DeviceArray:
    """An array in the memory of a Session's provider.

    Feed it to a Session, copy it out with `numpy()`, or share it through DLPack, as in
    `torch.from_dlpack(array)`.
    """

    __slots__ = ("_value", "dtype", "shape")

    def __init__(self, value: Any) -> None:
        self._value = value
        self.dtype: DType = from_onnx_type(value.element_type())
        self.shape: tuple[int, ...] = tuple(value.shape())

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return str(self._value.device_name()).lower()

    def numpy(self) -> Array:
        """A copy on the host."""
        if is_numpy_native(self.dtype):
            return np.array(self._value.numpy(), copy=True if self.device == "cpu" else None)
        if self.device != "cpu":
            raise RunError(f"cannot copy {self.dtype} from the GPU. Read it through DLPack.")
        array = np.empty(self.shape, self.dtype)
        if _is_packed(self.dtype):
            raise RunError(f"NumPy cannot hold packed {self.dtype}. Cast it in the graph.")
        ctypes.memmove(array.ctypes.data, self._value.data_ptr(), array.nbytes)
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None, **ignored: Any) -> Any:
        return self._value._get_c_value().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self._value._get_c_value().__dlpack_device__()

    def __reduce__(self) -> Any:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)} on {self.device})"


def to_ort_value(array: Array, device: str = "cpu", device_id: int = 0) -> Any:
    """On the CPU the result shares the array's memory."""
    value_type = import_onnxruntime().OrtValue
    array = np.asarray(array, order="C")
    if is_numpy_native(array.dtype):
        return value_type.ortvalue_from_numpy(array, device, device_id)
    if _is_packed(array.dtype):
        raise RunError(f"NumPy cannot hold packed {array.dtype}. Feed a wider type, and cast it.")
    bits = array.view(f"u{array.dtype.itemsize}")
    return value_type.ortvalue_from_numpy_with_onnx_type(bits, to_onnx_type(array.dtype))


def needs_dlpack(value: Any) -> bool:
    """Whether `value` is another library's array that NumPy cannot take, or that is on a GPU."""
    if isinstance(value, DeviceArray | np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] != _DLPACK_CPU or not hasattr(value, "__array__")


def from_dlpack(value: Any, name: str) -> DeviceArray:
    onnxruntime = import_onnxruntime()
    try:
        shared = onnxruntime.capi._pybind_state.OrtValue.from_dlpack(value.__dlpack__())
    except Exception as failure:
        raise FeedError(
            f"the feed {name!r} cannot be shared through DLPack: {reason(failure)} Make it "
            "contiguous, or copy it to the host."
        ) from None
    return DeviceArray(onnxruntime.OrtValue(shared))
