"""Just enough of protobuf's wire format to pass weights by without parsing or copying them.

onnx and onnx-ir parse and serialize them, which takes four times their size in memory, not once
(docs/files.md has the measurement).
"""

from collections.abc import Iterator
from typing import Protocol

from google.protobuf.message import DecodeError

# Field numbers in ModelProto, GraphProto and TensorProto.
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class _Bytes(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, at: int, /) -> int: ...


def _varint(data: _Bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError("it ends in the middle of a number")


def delimited_fields(message: _Bytes) -> Iterator[tuple[int, int, int, int]]:
    """The number of each field that has a length, its start, that of its content, and its end."""
    at, size = 0, len(message)
    while at < size:
        start = at
        key, at = _varint(message, at)
        # No field has the number 0.
        kind = key & 7 if key >> 3 else None
        if kind == _DELIMITED:
            length, content = _varint(message, at)
            at = content + length
            if at > size:
                raise DecodeError("it ends in the middle of a field")
            yield key >> 3, start, content, at
        elif kind == _VARINT:
            at = _varint(message, at)[1]
        elif kind in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[kind]
        else:
            raise DecodeError("it is not in protobuf's format")


def extract(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without its fields of this number, and a view of the content of each."""
    rest, found, kept_from = [], [], 0
    for field, start, content, end in delimited_fields(message):
        if field == number:
            rest.append(message[kept_from:start])
            found.append(message[content:end])
            kept_from = end
    return b"".join([*rest, message[kept_from:]]), found


def header(number: int, length: int) -> bytes:
    """What goes before the content of a field whose number is under 16."""
    encoded = bytearray([number << 3 | _DELIMITED])
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length])
