"""The exported models of a check. They share one copy of each large weight.

A check has several sessions for each order, and each would hold all the weights in float64. So
large weights become inputs, and every session is fed the same arrays. A model that is run in its
own dtypes keeps its initializers, so that ONNX Runtime optimises it as it would a user's.
"""

import math
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from onnx import helper

from ...builder import primitives as P
from ...builder.dtypes import FLOAT64, Array, is_float, to_onnx_type
from ...builder.files.storage import Storage
from ...builder.ir.sizes import is_static
from ...builder.ir.tensor import Tensor
from ...builder.ranges import range_of
from ...export.drafts import scratch_folder
from ...export.model import Assembled, assemble, stored_bytes
from ...export.overwriting import overwritten_names
from ...export.write import write_model
from ..device import DeviceArray
from ..providers import Provider
from ..session import Session

# Sets the names that a check adds apart from the user's.
PREFIX = "onnxgrad.check/"
# A tensor of fewer elements is not worth sharing, and ONNX Runtime may need its value to plan.
_LEAST_SHARED = 2**12
# From this many bytes, weights reach ONNX Runtime through a file, which it maps into memory.
_LEAST_MAPPED = 2**24
# A check takes turns among many sessions. Their idle threads would starve the busy one, and each
# arena would keep the most memory that its session ever needed.
LEAN = {
    "session.intra_op.allow_spinning": False,
    "enable_cpu_mem_arena": False,
    "enable_mem_pattern": False,
}

# Convolutions in float64 read through tables of indices, which would be made once and kept.
_UNFOLDED = {**LEAN, "optimization.disable_specified_optimizers": "ConstantFolding"}


class _Widened(Storage):
    """The float64 values of a tensor that depends on no input. They are computed when read."""

    def __init__(self, shape: tuple[int, ...], compute: Callable[[], Array]) -> None:
        self.dtype, self.shape, self._compute = FLOAT64, shape, compute

    def array(self) -> Array:
        return self._compute().astype(FLOAT64, order="C")


class Weights:
    """Large weights as arrays. A session that is fed them makes no copy of its own."""

    def __init__(self) -> None:
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._arrays: dict[Storage, Array] = {}

    def in_float64(self, tensor: Tensor) -> Tensor | None:
        """A weight to read in place of `tensor`, which depends on no input, if it is large."""
        if not is_float(tensor.dtype) or tensor.dtype == FLOAT64 or not tensor.has_rank:
            return None
        shape: Any = tensor.shape
        if not is_static(shape) or math.prod(shape) < _LEAST_SHARED:
            return None

        def compute() -> Array:
            if tensor.node.op in (P.Weight, P.Constant):
                array: Array = tensor.node.attrs["storage"].array()
                return array
            return Program([tensor], "cpu", weights=Weights())({})[0]

        if tensor not in self._stand_ins:
            self._stand_ins[tensor] = P.Weight(storage=_Widened(shape, compute))
            # A mask holds -inf on purpose, which is not expected of a weight.
            self._stand_ins[tensor].range = range_of(tensor)
        return self._stand_ins[tensor]

    def array(self, storage: Storage) -> Array:
        if storage not in self._arrays:
            self._arrays[storage] = storage.array()
        return self._arrays[storage]

    def release(self) -> None:
        """Free the arrays until a program asks for them again."""
        self._arrays.clear()


def _is_large(storage: Storage) -> bool:
    return storage.dtype.kind in "fiub" and math.prod(storage.shape) >= _LEAST_SHARED


class Program:
    """Tensors as an exported model. It takes what it needs from the feeds.

    Args:
        inputs: as in `to_onnx`. Feeds for computed values among them have the Tensors as keys.
        weights: where to take large weights from. Without it the model holds them, as a user's
            does, and ONNX Runtime optimises it in the same way.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        provider: Provider,
        inputs: Sequence[Tensor] | None = None,
        weights: Weights | None = None,
    ) -> None:
        named = {f"{PREFIX}result{i}": tensor for i, tensor in enumerate(outputs)}
        model, stored = assemble(named, inputs, provider)
        # Inputs that stand for computed values have names of the exporter's choosing.
        names = [info.name for info in model.graph.input if info.name not in stored]
        self._keys: dict[str, Any] = dict(zip(names, inputs or names, strict=True))
        self._weights = weights
        private = stored if weights is None else overwritten_names(model.graph)
        self._shared = {n: s for n, s in stored.items() if n not in private and _is_large(s)}
        for name, storage in self._shared.items():
            del stored[name]
            code = to_onnx_type(storage.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, storage.shape))
        self.assembled = Assembled(model, stored)
        self._session = self._opened(self.assembled, provider)
        self.input_names = names

    def _opened(self, assembled: Assembled, provider: Provider) -> Session:
        model, stored = assembled
        options = LEAN if self._weights is None else _UNFOLDED
        if stored_bytes(stored) < _LEAST_MAPPED:
            for name, storage in stored.items():
                initializer = model.graph.initializer.add()
                initializer.CopyFrom(storage.proto())
                initializer.name = name
            return Session(model, provider, session_options=options)
        scratch = ExitStack()
        weakref.finalize(self, scratch.close)
        path = scratch.enter_context(scratch_folder()) / "model.onnx"
        write_model(model, stored, path, external_data=True)
        return Session(path, provider, session_options=options)

    def checked(self, feeds: Mapping[str, Any], declared: Container[str]) -> dict[str, Array]:
        """A user's feeds as arrays of the right dtypes. Of `declared`, it needs only some."""
        if isinstance(feeds, Mapping):
            feeds = {n: a for n, a in feeds.items() if n in self._keys or n not in declared}
        arrays = self._session._signature.checked(feeds)
        return {name: np.asarray(a) if type(a) is DeviceArray else a for name, a in arrays.items()}

    def __call__(self, feeds: Mapping[Any, Array]) -> list[Array]:
        given = {}
        for name, key in self._keys.items():
            key = key if key in feeds else getattr(key, "name", key)
            if key in feeds:
                given[name] = feeds[key]
        if self._weights is not None:
            given.update((n, self._weights.array(s)) for n, s in self._shared.items())
        return list(self._session.run(given).values())
