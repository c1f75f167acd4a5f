"""Writing a model to a file. Weights go from where they lie straight to the disk."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from ..builder.dtypes import to_onnx_type
from ..builder.errors import ModelError
from ..builder.files import wire
from ..builder.files.external import FileStorage, point_at
from ..builder.files.reading import PROTOBUF_LIMIT
from ..builder.files.storage import Storage
from ..builder.files.text import require_room, serialized, text_form
from ..builder.ir.tensor import Tensor
from .atomic import Transaction, writable_path, writing
from .emit.grouping import group_derivatives
from .model import assemble
from .target import TargetName

# Smaller tensors stay in the model, where shape inference can read them.
_LEAST_EXTERNAL = 1024
# ONNX Runtime maps a tensor into memory if it starts on a boundary that suits every system.
_ALIGNMENT, _LEAST_ALIGNED = 2**16, 2**20
# Room for the name, shape and location of one initializer.
_OVERHEAD = 1024

# The encoded start of an initializer, and the numbers that follow it.
_Entry = tuple[bytes, Storage | None]


def save(
    outputs: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    inputs: Sequence[Tensor | str] | None = None,
    *,
    target: TargetName = "portable",
    group: bool = False,
    external_data: bool | None = None,
) -> None:
    """Write the model that `to_onnx` gives. Whatever happens, `path` holds a whole model.

    Args:
        outputs: Names to Tensors.
        path: The file. A suffix such as `.textproto` gives text, as it does in `onnx.save`.
        inputs: As in `to_onnx`, and so are `target` and `group`.
        external_data: Put the weights in `<path>.data`. By default they go there if they pass 2 GB
            or were loaded from external data.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> og.save({"dx": og.grad(x * x, x)}, "gradient.onnx")
        >>> list(og.load("gradient.onnx").outputs)
        ['dx']
    """
    writable_path(path)
    write_model(*assemble(outputs, inputs, target), path, group=group, external_data=external_data)


def write_model(
    model: ModelProto,
    initializers: Mapping[str, Storage],
    path: str | os.PathLike[str],
    *,
    group: bool = False,
    external_data: bool | None = None,
) -> list[Path]:
    """Write a model that has no initializers of its own, with these. Returns the files."""
    if group:
        group_derivatives(model)
    with writing() as transaction:
        add_model(transaction, model, initializers, path, external_data)
    return transaction.written


def add_model(
    transaction: Transaction,
    model: ModelProto,
    initializers: Mapping[str, Storage],
    path: str | os.PathLike[str],
    external_data: bool | None = None,
) -> None:
    """Write such a model as one of the files of a transaction."""
    target = writable_path(path)
    refuse_own_data(target, initializers.values())
    try:
        skeleton = memoryview(model.SerializeToString())
    except EncodeError:
        raise ModelError(
            "the graph passes 2 GB without its weights, which is the most that ONNX holds. Store "
            "large constants with Graph.weight, or write repeated steps with og.scan."
        ) from None
    size = len(skeleton) + sum(storage.nbytes + _OVERHEAD for storage in initializers.values())
    if external_data is None:
        was_external = any(isinstance(each, FileStorage) for each in initializers.values())
        external_data = was_external or size > PROTOBUF_LIMIT
    moved = {
        name
        for name, storage in initializers.items()
        if external_data and storage.has_raw_form and storage.nbytes >= _LEAST_EXTERNAL
    }
    size -= sum(initializers[name].nbytes for name in moved)
    require_room(size - _OVERHEAD * len(initializers), path)
    if size > PROTOBUF_LIMIT:
        raise ModelError(
            "the model passes 2 GB, which one file cannot hold. Allow external data: leave "
            "external_data=False out."
        )
    places: dict[str, int] = {}

    def write(file: BinaryIO, location: str = "") -> None:
        entries = [
            _external(name, storage, location, places[name])
            if name in moved
            else _inline(name, storage)
            for name, storage in initializers.items()
        ]
        _write(file, target, skeleton, entries)

    if moved:
        data = transaction.model_data(path, write)
        places |= {n: append_data(data, s) for n, s in initializers.items() if n in moved}
    else:
        write(transaction.file(path))


def refuse_own_data(target: Path, storages: Iterable[Storage]) -> None:
    if Path(os.path.realpath(target)) in {
        s.file.path for s in storages if isinstance(s, FileStorage)
    }:
        raise ModelError(
            f"cannot write {str(target)!r}: it holds the weights of the model. Choose another path."
        )


def _declaration(name: str, storage: Storage) -> TensorProto:
    return TensorProto(dims=storage.shape, data_type=to_onnx_type(storage.dtype), name=name)


def _entry(start: bytes, storage: Storage | None = None) -> _Entry:
    length = len(start) + (storage.nbytes if storage else 0)
    return wire.header(wire.INITIALIZER, length) + start, storage


def _inline(name: str, storage: Storage) -> _Entry:
    proto = _declaration(name, storage)
    if not storage.has_raw_form:
        proto.string_data.extend(storage.proto().string_data)
        return _entry(proto.SerializeToString())
    return _entry(proto.SerializeToString() + wire.header(wire.RAW_DATA, storage.nbytes), storage)


def append_data(data: BinaryIO, storage: Storage) -> int:
    """Add the numbers to a file of external data, and return their offset."""
    data.write(bytes(-data.tell() % (_ALIGNMENT if storage.nbytes >= _LEAST_ALIGNED else 64)))
    offset = data.tell()
    data.writelines(storage.chunks())
    return offset


def _external(name: str, storage: Storage, location: str, offset: int) -> _Entry:
    proto = _declaration(name, storage)
    point_at(proto, location, offset, storage.nbytes)
    return _entry(proto.SerializeToString())


def _write(file: BinaryIO, target: Path, skeleton: memoryview, entries: Sequence[_Entry]) -> None:
    if text_form(target):
        binary = io.BytesIO()
        _splice(binary, skeleton, entries)
        file.write(serialized(ModelProto.FromString(binary.getvalue()), target))
    else:
        _splice(file, skeleton, entries)


def _splice(file: BinaryIO, skeleton: memoryview, entries: Sequence[_Entry]) -> None:
    """Splice the initializers in where protobuf would put them."""
    fields = wire.delimited_fields(skeleton)
    _, start, content, end = next(field for field in fields if field[0] == wire.GRAPH)
    graph_fields = wire.delimited_fields(skeleton[content:end])
    cut = content + next(at for number, at, _, _ in graph_fields if number > wire.INITIALIZER)
    added = sum(len(head) + (storage.nbytes if storage else 0) for head, storage in entries)
    graph_header = wire.header(wire.GRAPH, end - content + added)
    file.writelines([skeleton[:start], graph_header, skeleton[content:cut]])
    for head, storage in entries:
        file.write(head)
        if storage:
            file.writelines(storage.chunks())
    file.write(skeleton[cut:])
