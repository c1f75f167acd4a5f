"""Where the numbers of a weight or a constant are kept.

A `Storage` knows its dtype and shape without decoding any numbers. `array` gives those to code that
computes with them, and `chunks` gives the raw bytes to code that writes or hashes them. So a weight
can pass from one file to another without ever becoming an array.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, numpy_helper

from ..dtypes import Array, DType, from_onnx_type, to_onnx_type
from ..errors import ModelError

# Bits for each element of the types that ONNX packs into less than a byte.
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_PACKED_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}


def misfit(name: str, detail: object) -> ModelError:
    return ModelError(
        f"the data of tensor {name!r} does not fit its shape ({detail}). "
        "The file is damaged: export or download it again."
    )


class Storage(ABC):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The length of the numbers as ONNX's raw data."""
        bits = 8 * self.dtype.itemsize
        if bits == 8:
            bits = _PACKED_BITS.get(self.dtype.name, 8)
        return (math.prod(self.shape) * bits + 7) // 8

    @property
    def has_raw_form(self) -> bool:
        return self.dtype.kind not in "OSU"

    @abstractmethod
    def array(self) -> Array:
        """The numbers, which the caller must not change."""

    def proto(self) -> TensorProto:
        """The numbers as ONNX stores them, under any name. The caller must not change them."""
        return numpy_helper.from_array(self.array())

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The raw data in pieces, each valid until the next is asked for."""
        if self._is_laid_out_as_raw:
            yield np.ascontiguousarray(self.array()).reshape(-1).view(np.uint8).data
        else:
            yield numpy_helper.from_array(self.array()).raw_data

    @property
    def _is_laid_out_as_raw(self) -> bool:
        is_packed = self.dtype.itemsize == 1 and self.dtype.name in _PACKED_BITS
        return sys.byteorder == "little" and not is_packed


class ArrayStorage(Storage):
    def __init__(self, array: Array) -> None:
        self._array, self.dtype, self.shape = array, array.dtype, array.shape

    def array(self) -> Array:
        return self._array


class RoundedStorage(ArrayStorage):
    """A constant of a formula, such as 1 / sqrt(2). A copy in a wider dtype starts from `exact`."""

    def __init__(self, array: Array, exact: Array) -> None:
        super().__init__(array)
        self.exact = exact


class _DeclaredStorage(Storage):
    def __init__(self, proto: TensorProto) -> None:
        self.dtype, self.shape = from_onnx_type(proto.data_type), tuple(proto.dims)
        if min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) >= 2**56:
            raise misfit(proto.name, f"{list(self.shape)} is no shape")


class ProtoStorage(_DeclaredStorage):
    """A tensor of a loaded model, decoded only if someone asks for its numbers."""

    def __init__(self, proto: TensorProto) -> None:
        super().__init__(proto)
        # onnx would look for the file in the working directory.
        if proto.data_location == TensorProto.EXTERNAL:
            raise ModelError(
                f"cannot read the tensor {proto.name!r}, since its external data is in another "
                "file. Load the model by its path."
            )
        self._proto = proto

    def array(self) -> Array:
        try:
            return np.asarray(numpy_helper.to_array(self._proto))
        except (ValueError, TypeError) as error:
            raise misfit(self._proto.name, error) from None

    def proto(self) -> TensorProto:
        return self._proto


class RawStorage(_DeclaredStorage):
    """Raw data that lies outside the TensorProto which declares it."""

    def __init__(self, proto: TensorProto, length: int | None) -> None:
        super().__init__(proto)
        if not self.has_raw_form or length not in (None, self.nbytes):
            raise misfit(proto.name, f"{length} bytes for {self.dtype} {list(self.shape)}")

    @abstractmethod
    def raw(self) -> bytes | memoryview:
        """All of the raw data."""

    def array(self) -> Array:
        if self._is_laid_out_as_raw:
            return np.frombuffer(self.raw(), self.dtype).reshape(self.shape)
        return np.asarray(numpy_helper.to_array(self.proto()))

    def proto(self) -> TensorProto:
        data_type = to_onnx_type(self.dtype)
        return TensorProto(dims=self.shape, data_type=data_type, raw_data=bytes(self.raw()))


class BufferStorage(RawStorage):
    """Raw data in memory, as a rule a view of the file that was read."""

    def __init__(self, proto: TensorProto, data: bytes | memoryview) -> None:
        super().__init__(proto, len(data))
        self._data = data

    def raw(self) -> bytes | memoryview:
        return self._data

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield self._data
