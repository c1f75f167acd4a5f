"""Arrays that stay in a provider's memory between runs."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..builder.dtypes import Array, DType, from_onnx_type, to_onnx_type
from .errors import FeedError, RunError, reason
from .providers import import_onnxruntime

_DLPACK_CPU = 1


class Place(NamedTuple):
    provider: str
    device_id: int


HOST = Place("cpu", 0)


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

    __slots__ = ("_place", "_value", "dtype", "shape")

    def __init__(self, value: Any, device_id: int = 0) -> None:
        self._value = value
        self._place = Place(str(value.device_name()).lower(), device_id)
        self.dtype: DType = from_onnx_type(value.element_type())
        self.shape: tuple[int, ...] = tuple(value.shape())

    @property
    def device(self) -> str:
        """Where the array is: "cpu", "cuda" or "webgpu"."""
        return self._place.provider

    def numpy(self) -> Array:
        """Copy the elements into a NumPy array."""
        if is_numpy_native(self.dtype):
            return np.array(self._value.numpy(), copy=True if self.device == "cpu" else None)
        if _is_packed(self.dtype):
            raise RunError(f"NumPy cannot hold packed {self.dtype}. Cast it in the graph.")
        array = np.empty(self.shape, self.dtype)
        _copy(self._value, shared_with_host(array))
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
        **ignored: Any,
    ) -> Any:
        own = self.__dlpack_device__()
        wanted = own if dl_device is None else tuple(dl_device)
        if wanted != own and (copy is False or wanted[0] != _DLPACK_CPU):
            raise BufferError(f"{self!r} cannot be shared with the DLPack device {wanted}.")
        source = self
        if copy or wanted != own:
            source = copied_to(self._place if wanted == own else HOST, self.numpy())
        return source._value._get_c_value().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        if self.device == "webgpu":
            raise BufferError("DLPack cannot share a WebGPU buffer. Copy it out with numpy().")
        return self._value._get_c_value().__dlpack_device__()

    def __reduce__(self) -> Any:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)} on {self.device})"


def shared_with_host(array: Array) -> Any:
    """An OrtValue that shares the memory of a contiguous array."""
    value_type = import_onnxruntime().OrtValue
    array = np.asarray(array, order="C")
    if is_numpy_native(array.dtype):
        return value_type.ortvalue_from_numpy(array)
    if _is_packed(array.dtype):
        raise RunError(f"NumPy cannot hold packed {array.dtype}. Feed a wider type, and cast it.")
    bits = array.view(f"u{array.dtype.itemsize}")
    return value_type.ortvalue_from_numpy_with_onnx_type(bits, to_onnx_type(array.dtype))


def _copy(source: Any, destination: Any) -> None:
    if not source.tensor_size_in_bytes():
        return
    # Each of these two works with one kind of provider.
    if "webgpu" in (source.device_name(), destination.device_name()):
        import_onnxruntime().copy_tensors([source], [destination])
    else:
        destination.update_inplace(source)


def copied_to(place: Place, array: Array) -> DeviceArray:
    """A copy in memory that ONNX Runtime owns."""
    value_type, source = import_onnxruntime().OrtValue, shared_with_host(array)
    value = value_type.ortvalue_from_shape_and_type(array.shape, source.element_type(), *place)
    _copy(source, value)
    return DeviceArray(value, place.device_id)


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
    return DeviceArray(onnxruntime.OrtValue(shared), value.__dlpack_device__()[1])
