"""External data: weights that stay in their file until they are written or asked for.

Loading notes only each tensor's file, offset and length. The first few files are kept open, except
on Windows, so that a Graph still has its weights after a save has replaced them. Each read compares
the file's inode, size and time of change with those at loading, and fails if they differ. A
location outside the model's folder is refused.
"""

import itertools
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from onnx import TensorProto

from ..errors import ModelError
from .in_use import note_read
from .storage import RawStorage

_CHUNK = 2**23
# Systems read less than 2 GB in one call.
_MOST_AT_ONCE = 2**30
# Some models have a file for every weight, and a process can keep only so many open.
_KEPT_OPEN = 16


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def point_at(proto: TensorProto, location: str, offset: int, length: int) -> None:
    """Make `proto` refer to external data."""
    del proto.external_data[:]
    proto.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        proto.external_data.add(key=key, value=str(value))


def external_tensors(message: Any) -> Iterator[TensorProto]:
    """Those of a model: also in its attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if field.message_type is not None and field.name != "value_info":
            for each in value if hasattr(value, "extend") else [value]:
                if not isinstance(each, TensorProto):
                    yield from external_tensors(each)
                elif each.data_location == TensorProto.EXTERNAL:
                    yield each


def _read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    if sys.platform == "win32":
        file.seek(offset)
        return file.read(length)
    # Threads and forked processes share the position of an open file, so it is never used.
    starts = range(offset, offset + length, _MOST_AT_ONCE)
    sizes = (min(_MOST_AT_ONCE, offset + length - start) for start in starts)
    return b"".join(map(os.pread, itertools.repeat(file.fileno()), sizes, starts))


class DataFile:
    """A file as it was when a model was loaded."""

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        self.path = path
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"the external data {str(path)!r} is not a file. Restore the file.")
        # An open file keeps its content when a save replaces it, but Windows would refuse the save.
        self._file = path.open("rb") if keep_open and sys.platform != "win32" else None
        if self._file:
            weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno()) if self._file else path.stat()
        self.size = self._status.st_size

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The open file, whose position others may share. The block fails if it has changed."""
        try:
            with nullcontext(self._file) if self._file else self.path.open("rb") as file:
                yield file
                if _identity(os.fstat(file.fileno())) == _identity(self._status):
                    return
            cause = "it has changed since the model was loaded"
        except OSError as error:
            cause = str(error.strerror)
        raise ModelError(f"cannot read {str(self.path)!r}: {cause}. Load the model again.")

    def read(self, offset: int, length: int) -> bytes:
        with self.opened() as file:
            return _read_at(file, offset, length)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _CHUNK):
            yield self.read(offset, min(_CHUNK, end - offset))

    @property
    def is_in_place(self) -> bool:
        """Whether its path has led to this very file all along."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        # A save that failed may have taken it away and put it back, which only ctime shows.
        is_unmoved = now.st_ctime_ns == self._status.st_ctime_ns
        return is_unmoved and _identity(now) == _identity(self._status)

    def require_in_place(self) -> None:
        if not self.is_in_place:
            raise ModelError(
                f"{str(self.path)!r} was replaced while it was being loaded, so its parts may "
                "belong to two versions. Load it again."
            )


class FileStorage(RawStorage):
    def __init__(self, proto: TensorProto, file: DataFile, offset: int, length: int | None) -> None:
        super().__init__(proto, length)
        if offset + self.nbytes > file.size:
            raise ModelError(
                f"the external data {str(file.path)!r} is truncated: it has {file.size} bytes, and "
                f"{proto.name!r} ends at {offset + self.nbytes}. Download it again (with "
                "`git lfs pull` if it comes from a Git repository)."
            )
        self.file, self._offset = file, offset

    def raw(self) -> bytes:
        return self.file.read(self._offset, self.nbytes)

    def chunks(self) -> Iterator[bytes]:
        return self.file.chunks(self._offset, self._offset + self.nbytes)


class DataFolder:
    """Finds the external data of the model at `model`; None stands for a model in memory.

    Args:
        origin: The file that the model was read from, which must stay while its data is opened.
    """

    def __init__(self, model: Path | None, origin: DataFile | None = None) -> None:
        self._model, self.origin = model, origin
        self.files: dict[str, DataFile] = {}

    def storage(self, proto: TensorProto) -> FileStorage:
        entries = {entry.key: entry.value for entry in proto.external_data}
        try:
            location, offset = entries["location"], int(entries.get("offset", 0))
            length = int(entries["length"]) if "length" in entries else None
            if offset < 0 or not location or "\0" in location:
                raise ValueError
        except (KeyError, ValueError, TypeError):
            raise ModelError(
                f"tensor {proto.name!r} has external data, but no valid location, offset and "
                "length. The file is damaged: export it again."
            ) from None
        if location not in self.files:
            try:
                self.files[location] = self._open(location)
            finally:
                # A save replaces a model before it touches the data that the model referred to.
                if self.origin:
                    self.origin.require_in_place()
        return FileStorage(proto, self.files[location], offset, length)

    def _open(self, location: str) -> DataFile:
        model = self._model
        if model is None:
            raise ModelError(
                f"the model has external data in {location!r}, which cannot be found from bytes "
                "or a ModelProto. Pass the path of the model's file."
            )
        folder = Path(os.path.realpath(model.parent))
        path = Path(os.path.realpath(folder / location))
        # In a Hugging Face cache, the model and its data are both links into one other folder.
        is_inside = path.is_relative_to(folder) or path.parent == model.resolve().parent
        climbs = os.path.normpath(location).split(os.sep)[0] == os.pardir
        if os.path.isabs(location) or climbs or not is_inside:
            raise ModelError(
                f"the external data {location!r} lies outside the model's folder, and is not "
                "read. Save the model with its data file beside it, as a file and not a link."
            )
        note_read(path, "the weights of the model")
        try:
            return DataFile(path, len(self.files) < _KEPT_OPEN)
        except OSError as error:
            raise ModelError(
                f"cannot read the model's external data {location!r}: {error.strerror}. Put that "
                f"file beside the model, in {str(folder)!r}."
            ) from None
