"""Where the numbers of a weight or a constant are kept."""

import math
from abc import ABC, abstractmethod

import numpy as np
from onnx import TensorProto, numpy_helper

from .dtypes import Array, DType, from_onnx_type
from .errors import ModelError


class Storage(ABC):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def array(self) -> Array:
        """The numbers, which the caller must not change."""

    def proto(self) -> TensorProto:
        """The numbers as ONNX stores them, under any name. The caller must not change them."""
        return numpy_helper.from_array(self.array())


class ArrayStorage(Storage):
    def __init__(self, array: Array) -> None:
        self._array, self.dtype, self.shape = array, array.dtype, array.shape

    def array(self) -> Array:
        return self._array


class ProtoStorage(Storage):
    """A tensor of a loaded model, decoded only if someone asks for its numbers."""

    def __init__(self, proto: TensorProto) -> None:
        self._proto = proto
        self.dtype, self.shape = from_onnx_type(proto.data_type), tuple(proto.dims)

    def array(self) -> Array:
        try:
            return np.asarray(numpy_helper.to_array(self._proto))
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"the data of tensor {self._proto.name!r} does not fit its shape ({error}). "
                "The file is damaged: export or download it again."
            ) from None

    def proto(self) -> TensorProto:
        return self._proto
