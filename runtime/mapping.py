"""Letting ONNX Runtime map the weights of a large file, where parsing it takes thrice its size.

It maps a private copy: writing over the user's file must not change a session that is open.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import TensorProto

from ..builder.files import wire
from ..builder.files.external import DataFile, point_at
from ..builder.files.references import MENTIONS_EXTERNAL
from ..export.drafts import scratch_folder

LEAST_FILE = 2**25
_LEAST_TENSOR = _ALIGNMENT = 2**16
_DATA = "weights"


def _rewritten(
    data: memoryview, start: int, end: int, number: int, change: Callable[[int, int], bytes]
) -> bytes:
    """The message between two offsets, with what `change` makes of each field of this number."""
    pieces, kept_from = [], start
    for field, before, content, after in wire.delimited_fields(data[start:end]):
        if field == number:
            pieces.append(bytes(data[kept_from : start + before]))
            pieces.append(change(start + content, start + after))
            kept_from = start + after
    return b"".join([*pieces, data[kept_from:end]])


def _field(number: int, content: bytes) -> bytes:
    return wire.header(number, len(content)) + content


class Outline:
    """The model in a file, with pointers to external data in the place of its large weights."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._size = file, 0
        # Where each of those weights starts and ends in the file, and where it starts in the data.
        self._spans: list[tuple[int, int, int]] = []
        with file.opened() as stream:
            self._data = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        try:
            self.model = _rewritten(self._data, 0, file.size, wire.GRAPH, self._graph)
        finally:
            del self._data

    @classmethod
    def of(cls, file: DataFile) -> "Outline | None":
        """None for a file that is small, has external data of its own, or cannot be parsed."""
        if file.size < LEAST_FILE:
            return None
        try:
            outline = cls(file)
        except (OSError, DecodeError):
            return None
        return outline if outline.model.count(MENTIONS_EXTERNAL) == len(outline._spans) else None

    def _graph(self, start: int, end: int) -> bytes:
        return _field(
            wire.GRAPH, _rewritten(self._data, start, end, wire.INITIALIZER, self._weight)
        )

    def _weight(self, start: int, end: int) -> bytes:
        return _field(
            wire.INITIALIZER, _rewritten(self._data, start, end, wire.RAW_DATA, self._raw)
        )

    def _raw(self, start: int, end: int) -> bytes:
        if end - start < _LEAST_TENSOR:
            return _field(wire.RAW_DATA, bytes(self._data[start:end]))
        offset = self._size + -self._size % _ALIGNMENT
        self._spans.append((start, end, offset))
        self._size = offset + end - start
        pointer = TensorProto()
        point_at(pointer, _DATA, offset, end - start)
        return pointer.SerializeToString()

    @contextmanager
    def staged(self, model: bytes) -> Iterator[Path | None]:
        """A path to load `model`, this outline, from. A mapping outlasts the file that it is of."""
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(scratch_folder())
                with Path(folder, _DATA).open("wb") as data:
                    for start, end, offset in self._spans:
                        data.seek(offset)
                        data.writelines(self._file.chunks(start, end))
                path = folder / "model.onnx"
                path.write_bytes(model)
            except OSError:
                # There is no room for the copy.
                path = None
            yield path
