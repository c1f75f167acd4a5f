"""From a path, bytes or a ModelProto to a model and the storage of its weights.

Parsing a whole file with protobuf would copy every weight. So the raw data of the main graph's
initializers is cut out of the bytes first, and only the rest is parsed. Those weights stay views of
the one buffer that the file was read into.
"""

import math
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, SparseTensorProto, TensorProto

from ..dtypes import Array, to_onnx_type
from ..errors import ModelError
from . import wire
from .external import DataFile, DataFolder
from .in_use import note_read
from .reclaiming import count_weights, reclaim
from .storage import ArrayStorage, BufferStorage, ProtoStorage, Storage, misfit
from .text import parse_model, text_form

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

PROTOBUF_LIMIT = 2**31 - 1
TEXT_SUFFIXES = frozenset(
    {".onnxtxt", ".onnxtext", ".textproto", ".txtpb", ".pbtxt", ".onnxjson", ".prototxt", ".json"}
)
_TOO_DEEP = "is nested deeper than protobuf reads. Export it with flatter control flow."
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Fetch it with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint, not an ONNX model. Unpack it, "
    "or export the model to ONNX",
    b"\x1f\x8b": "is compressed with gzip, not an ONNX model. Unpack it first",
    b"<!doctype html": "is a web page, not an ONNX model. Download the raw file",
    b"<html": "is a web page, not an ONNX model. Download the raw file",
}


class Contents(NamedTuple):
    """A model of our own to change. Its main graph's initializers are stubs; `weights` has them."""

    model: ModelProto
    weights: dict[str, Storage]
    folder: DataFolder


_Raw: TypeAlias = list[bytes | memoryview | None]


def read(source: Source) -> Contents:
    reclaim()
    path, origin, what, size = None, None, "the model", 0
    if isinstance(source, ModelProto):
        model, raw = _split_proto(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model, raw = _split_bytes(memoryview(bytes(source)), what)
    elif isinstance(source, str | os.PathLike):
        path, what = Path(source), repr(os.fspath(source))
        origin, data = _read_file(path, what)
        size = len(data)
        note_read(path, "the model")
        if form := text_form(path):
            model, raw = _split_proto(parse_model(bytes(data), form, what))
        else:
            model, raw = _split_bytes(data, what)
    else:
        raise ModelError(
            f"cannot load a model from a value of type {type(source).__name__}. Pass a path, bytes "
            "or a ModelProto."
        )
    if not model.graph.output:
        raise ModelError(
            f"{what} has no graph with outputs: it is empty, truncated or not an ONNX model. "
            "Export or download it again."
        )
    folder = DataFolder(path, origin)
    graph = model.graph
    stored = [storage_of(t, folder, data) for t, data in zip(graph.initializer, raw, strict=True)]
    for sparse in graph.sparse_initializer:
        stored.append(ArrayStorage(dense(sparse, folder)))
        graph.initializer.add(name=sparse.values.name)
    del graph.sparse_initializer[:]
    count_weights(max(size, sum(storage.nbytes for storage in stored)))
    names = [initializer.name for initializer in graph.initializer]
    del graph.initializer[:]
    for name in names:
        graph.initializer.add(name=name)
    return Contents(model, dict(zip(names, stored, strict=True)), folder)


def declared_model(source: Source) -> ModelProto:
    """The model as its file has it, to be looked at. Only small weights have their numbers."""
    model, weights, _ = read(source)
    del model.graph.initializer[:]
    for name, storage in weights.items():
        declared = TensorProto(dims=storage.shape, data_type=to_onnx_type(storage.dtype))
        model.graph.initializer.append(storage.proto() if storage.nbytes <= 1024 else declared)
        model.graph.initializer[-1].name = name
    return model


def _read_file(path: Path, what: str) -> tuple[DataFile, memoryview]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise ModelError(f"{what} is {kind}, not a model. Give the path of an .onnx file.")
        if status.st_size > PROTOBUF_LIMIT:
            raise ModelError(
                f"{what} is not an ONNX model: those stay under 2 GB. If it holds a model's "
                "external data, give the path of the .onnx file beside it."
            )
        origin = DataFile(path)
        with origin.opened() as file:
            # NumPy asks for huge pages, which makes this quicker than reading into bytes.
            return origin, np.fromfile(file, np.uint8).data.toreadonly()
    except FileNotFoundError:
        raise ModelError(f"there is no file {what}: it does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ModelError(f"cannot read {what:.200}: {cause}. Check the path.") from None


def _split_bytes(data: memoryview, what: str) -> tuple[ModelProto, _Raw]:
    if not data:
        raise ModelError(f"{what} is empty. Export or download it again.")
    raw: _Raw = []
    try:
        rest, graphs = wire.extract(data, wire.GRAPH)
        model = ModelProto.FromString(rest)
        for graph in graphs:
            rest, initializers = wire.extract(graph, wire.INITIALIZER)
            model.graph.MergeFromString(rest)
            for initializer in initializers:
                rest, found = wire.extract(initializer, wire.RAW_DATA)
                model.graph.initializer.add().MergeFromString(rest)
                raw.append(found[-1] if found else None)
    except DecodeError as error:
        start = bytes(data[:64]).lstrip().lower()
        for signature, explanation in _OTHER_FORMATS.items():
            if start.startswith(signature.lower()):
                raise ModelError(f"{what} {explanation}.") from None
        if "depth" in str(error).lower():
            raise ModelError(f"{what} {_TOO_DEEP}") from None
        raise ModelError(
            f"{what} is truncated, damaged or not an ONNX model ({error}). "
            "Export or download it again."
        ) from None
    return model, raw


def _copy_fields(source: Message, target: Message, skipped: str) -> None:
    for field in source.DESCRIPTOR.fields:
        if field.name == skipped:
            continue
        value: Any = getattr(source, field.name)
        if hasattr(value, "extend"):
            getattr(target, field.name).extend(value)
        elif source.HasField(field.name):
            if isinstance(value, Message):
                getattr(target, field.name).CopyFrom(value)
            else:
                setattr(target, field.name, value)


def _split_proto(source: ModelProto) -> tuple[ModelProto, _Raw]:
    model = ModelProto()
    raw: _Raw = []
    try:
        _copy_fields(source, model, "graph")
        _copy_fields(source.graph, model.graph, "initializer")
    except DecodeError:
        raise ModelError(f"the model {_TOO_DEEP}") from None
    for initializer in source.graph.initializer:
        if initializer.HasField("raw_data"):
            raw.append(initializer.raw_data)
            _copy_fields(initializer, model.graph.initializer.add(), "raw_data")
        else:
            raw.append(None)
            model.graph.initializer.add().CopyFrom(initializer)
    return model, raw


def storage_of(
    proto: TensorProto, folder: DataFolder, raw: bytes | memoryview | None = None
) -> Storage:
    """The numbers of a tensor, wherever they lie, checked against its shape."""
    if proto.data_location == TensorProto.EXTERNAL and not raw:
        return folder.storage(proto)
    if raw is not None or proto.HasField("raw_data"):
        return BufferStorage(proto, proto.raw_data if raw is None else raw)
    storage = ProtoStorage(proto)
    if storage.has_raw_form:
        return ArrayStorage(storage.array())
    if len(proto.string_data) != math.prod(storage.shape):
        raise misfit(proto.name, f"{len(proto.string_data)} strings for {list(storage.shape)}")
    own = TensorProto()
    own.CopyFrom(proto)
    return ProtoStorage(own)


def dense(sparse: SparseTensorProto, folder: DataFolder) -> Array:
    name, shape = sparse.values.name, tuple(sparse.dims)
    values, indices = (storage_of(each, folder).array() for each in (sparse.values, sparse.indices))
    if math.prod(shape) * values.itemsize > PROTOBUF_LIMIT:
        raise ModelError(
            f"the sparse tensor {name!r} of shape {list(shape)} passes 2 GB when it is made dense. "
            "Store it dense, as external data."
        )
    try:
        array = np.zeros(shape, values.dtype)
        if values.shape != indices.shape[:1] or indices.min(initial=0) < 0:
            raise ValueError("its indices do not match its values")
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        array.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise misfit(name, error) from None
    return array
