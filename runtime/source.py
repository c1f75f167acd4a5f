"""A model in the form that ONNX Runtime loads, and that a Session pickles.

A Source stands for one version of a model, even if its path is saved over later: it holds the
bytes, or keeps the file open. A pickle has the model's bytes, and only checksums of any external
data. Unpickling finds that data by its path, and refuses it if it has changed.
"""

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from zlib import crc32

from google.protobuf.message import DecodeError
from onnx import ModelProto

from ..builder.errors import DTypeError, ModelError
from ..builder.files.external import DataFile, DataFolder, external_tensors
from ..builder.files.in_use import note_read
from ..builder.files.reading import PROTOBUF_LIMIT, read
from ..builder.files.references import MENTIONS_EXTERNAL
from ..builder.files.text import text_form
from ..builder.importer.load import load
from ..builder.ir.tensor import Tensor
from ..export.drafts import clear_scratch_once, scratch_folder
from ..export.model import to_onnx
from ..export.target import TargetName
from ..export.write import save
from .errors import reason
from .mapping import LEAST_FILE, Outline

Model: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | Mapping[str, Tensor]
_T = TypeVar("_T")

# A Session's output may have the name of an input, as gradients in a dict do. ONNX's may not.
OUTPUT_SUFFIX = "/onnxgrad.output"


class Source:
    """Bytes, or a file. ONNX Runtime reads a file itself, so that no second copy stays in memory.

    Args:
        path: where the model lies or lay, with any external data beside it.
        unused: inputs of the Graph that the outputs turned out not to need.
    """

    def __init__(
        self, data: bytes | DataFile, path: Path | None = None, unused: tuple[str, ...] = ()
    ) -> None:
        # While they are open, files can be pickled even if they have been deleted or replaced.
        self._data, self.path, self.unused = data, path, unused
        self.is_scratch = False
        self._outline = None if isinstance(data, bytes) else Outline.of(data)
        self.folder = DataFolder(path, None if isinstance(data, bytes) else data)
        if self._outline is None and MENTIONS_EXTERNAL in (content := self.content()):
            # This refuses files outside the model's folder, which older runtimes would read.
            for tensor in external_tensors(self._parsed(content)):
                self.folder.storage(tensor)

    def _parsed(self, content: bytes) -> ModelProto:
        try:
            return ModelProto.FromString(content)
        except DecodeError:
            # Our reader says what is wrong with it.
            return read(self.path or content).model

    def content(self) -> bytes:
        return self._data if isinstance(self._data, bytes) else self._data.read(0, self._data.size)

    def structure(self) -> ModelProto:
        """The model, perhaps without the numbers of its large weights."""
        return self._parsed(self._outline.model if self._outline else self.content())

    def open(
        self,
        opener: Callable[[bytes | Path], _T],
        may_map: bool,
        edit: Callable[[bytes], bytes] | None = None,
    ) -> _T:
        """Have `opener` load this version of the model, whatever has been saved to its path since.

        Args:
            may_map: Whether `opener` may be given a copy that is soon gone.
            edit: Changes the nodes of the serialized model first.
        """
        data = self._data
        with ExitStack() as stack:
            # Windows would keep the copy, since it deletes no file that is mapped.
            if self._outline and may_map and os.name != "nt":
                model = edit(self._outline.model) if edit else self._outline.model
                if copy := stack.enter_context(self._outline.staged(model)):
                    return opener(copy)
        if edit or isinstance(data, bytes):
            opened = opener(edit(self.content()) if edit else self.content())
        else:
            opened = opener(data.path)
            if not data.is_in_place:
                opened = opener(self.content())
        for file in self.folder.files.values():
            file.require_in_place()
        return opened

    @property
    def is_large(self) -> bool:
        size = len(self._data) if isinstance(self._data, bytes) else self._data.size
        return size >= LEAST_FILE or bool(self.folder.files)

    @functools.cached_property
    def _checksums(self) -> dict[str, int]:
        """Of the external data. Another machine may hold the same files with other dates."""
        return {
            name: functools.reduce(lambda crc, more: crc32(more, crc), file.chunks(0, file.size), 0)
            for name, file in self.folder.files.items()
        }

    def __reduce__(self) -> Any:
        if self.is_scratch:
            raise ModelError(
                "a Session of over 2 GB pickles only if it was made from a file. Write the model "
                "with og.save to a folder that every machine can read."
            )
        return _unpickled, (self.content(), self.path, self.unused, self._checksums)


def _unpickled(
    data: bytes, path: Path | None, unused: tuple[str, ...], checksums: dict[str, int]
) -> Source:
    file = DataFile(path) if path is not None and os.path.isfile(path) else None
    is_still_there = file is not None and file.size == len(data) and file.read(0, file.size) == data
    source = Source(file if file and is_still_there else data, path, unused)
    if source._checksums != checksums:
        raise ModelError(
            f"cannot unpickle a Session of {str(path)!r}: its external data has changed since the "
            "Session was made. Make a new Session, and save each version under a name of its own."
        )
    return source


def _from_file(path: str | os.PathLike[str]) -> Source:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > PROTOBUF_LIMIT:
            # It cannot be a model, and the reader says what it is.
            read(path)
        file = DataFile(Path(path).absolute())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {os.fspath(path)!r}: {cause}. Check the path.") from None
    note_read(path, "the model")
    return Source(file, file.path)


def _serialized(model: ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception as failure:
        raise ModelError(
            f"the ModelProto cannot be serialized: {reason(failure)} If it is over 2 GB, save it "
            "with external data and pass the path."
        ) from None


def _from_tensors(outputs: Mapping[str, Tensor], target: TargetName) -> Source:
    graphs = {t.graph for t in outputs.values() if isinstance(t, Tensor) and t.graph}
    taken = {n: t for graph in graphs for n, t in {**graph.inputs, **graph.weights}.items()}
    outputs = {
        name if taken.get(name, y) is y else name + OUTPUT_SUFFIX: y for name, y in outputs.items()
    }
    try:
        source = Source(_serialized(to_onnx(outputs, target=target)))
    except ModelError:
        # Weights that a ModelProto cannot hold have to go through a file.
        with ExitStack() as stack:
            path = stack.enter_context(scratch_folder()) / "model.onnx"
            save(outputs, path, target=target)
            source = Source(DataFile(path), path)
            weakref.finalize(source, stack.pop_all().close)
        source.is_scratch = True
    source.unused = tuple(name for graph in graphs for name in graph.inputs)
    return source


def as_source(model: Model | Source, target: TargetName) -> Source:
    clear_scratch_once()
    if isinstance(model, Source):
        return model
    if isinstance(model, str | os.PathLike):
        return _from_tensors(load(model).outputs, target) if text_form(model) else _from_file(model)
    if isinstance(model, bytes | ModelProto):
        return Source(model if isinstance(model, bytes) else _serialized(model))
    if isinstance(model, Mapping):
        return _from_tensors(model, target)
    raise DTypeError(
        "a Session is made from a path, bytes, a ModelProto, or a mapping of names to "
        f"Tensors such as {{'y': y}} or g.outputs, not from a {type(model).__name__}."
    )
