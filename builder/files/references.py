"""Which external data the models in a folder refer to, found without reading their weights.

A save must know this before it replaces or removes a data file. The model is not parsed: its fields
are walked by their lengths, large weights are skipped, and the rest is searched for the bytes with
which protobuf writes a `location` entry.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from ..errors import ModelError
from . import wire
from .text import MAX_TEXT_BYTES, parse_model, text_form

# The entry of a tensor's external data that names the file, up to the length of that name.
MENTIONS_EXTERNAL = b"\n\x08location"
_LOCATION = re.compile(MENTIONS_EXTERNAL + rb"\x12([\x80-\xff]?[\x00-\x7f])")
# Protobuf writes fields in the order of their numbers, so a model starts with its IR version.
_MODEL_START = b"\x08"
_MOST_READ_WHOLE = 2**22


class _Span:
    """A part of a file, which is read only where it is looked at."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self.file, self.start, self.end = file, start, end

    def __len__(self) -> int:
        return self.end - self.start

    def __getitem__(self, at: int) -> int:
        self.file.seek(self.start + at)
        return int.from_bytes(self.file.read(1))

    def pieces(self, skipped: Sequence[int]) -> Iterator[bytes]:
        """The content, without any large field that this chain of field numbers leads to."""
        if len(self) <= _MOST_READ_WHOLE:
            yield self.content()
            return
        for number, _, start, end in wire.delimited_fields(self):
            part = _Span(self.file, self.start + start, self.start + end)
            if number != skipped[0]:
                yield part.content()
            elif skipped[1:]:
                yield from part.pieces(skipped[1:])

    def content(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read(len(self))


def searchable_model(path: Path) -> bytes:
    """The bytes of the model at `path` without its large weights, or none if there is no model."""
    if not os.path.isfile(path):
        return b""
    # Any other failure must not pass for "no model": data that nothing refers to is removed.
    no_model = FileNotFoundError, PermissionError, DecodeError, ModelError
    with suppress(*no_model), path.open("rb") as file:
        whole = _Span(file, 0, os.fstat(file.fileno()).st_size)
        if file.read(1) == _MODEL_START:
            if any(field[0] == wire.GRAPH for field in wire.delimited_fields(whole)):
                return b"".join(whole.pieces((wire.GRAPH, wire.INITIALIZER, wire.RAW_DATA)))
        elif (form := text_form(path)) and len(whole) <= MAX_TEXT_BYTES:
            # Most JSON files are no models, and parsing them would be slow.
            text = whole.content()
            return parse_model(text, form, "").SerializeToString() if b"opset" in text else b""
    return b""


def data_files(model: Path) -> set[Path]:
    """The real paths of the files that `model` names as its external data, present or not."""
    content, locations = searchable_model(model), set()
    for found in _LOCATION.finditer(content):
        length = sum((byte & 127) << 7 * place for place, byte in enumerate(found[1]))
        locations.add(content[found.end() : found.end() + length])
    names = (os.fsdecode(location) for location in locations if b"\0" not in location)
    return {Path(os.path.realpath(model.parent / name)) for name in names}


def data_readers(models: Sequence[Path]) -> dict[Path, Path]:
    """For each data file that any of these files refers to, one that does."""
    return {data: model for model in models for data in data_files(model)}
