"""Arrays in files: NumPy's, JSON, ONNX's tensors, safetensors and CSV. Pickles are never loaded."""

import csv
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from google.protobuf.message import DecodeError

from ..builder.dtypes import Array
from ..builder.errors import Error, ModelError
from ..builder.files.external import DataFolder
from ..builder.files.in_use import note_read
from ..builder.files.reading import storage_of
from ..export.atomic import replacing, writable_path
from ..runtime.errors import FeedError
from .tables import read_csv

Arrays: TypeAlias = Mapping[str, Array]

_FORMATS = 'Give an .npz, .npy, .pb, .safetensors, .csv or .tsv file, or JSON like {"x": [[1, 2]]}.'
_UNREADABLE = (
    *(ValueError, EOFError, RuntimeError, TypeError, TokenError, ModelError, DecodeError),
    *(zipfile.BadZipFile, zlib.error, csv.Error, safetensors.SafetensorError),
)
# JSON has no such numbers. These strings are protobuf's and JavaScript's names for them.
NOT_FINITE: dict[str, Callable[[Array], Array]] = {
    "NaN": np.isnan,
    "Infinity": np.isposinf,
    "-Infinity": np.isneginf,
}


def _read_npy(file: IO[bytes], what: str) -> Array:
    try:
        return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise FeedError(
            f"{what} holds pickled Python objects, which are never loaded, as they can run code. "
            "Save plain arrays of numbers."
        ) from None


def _read_npz(file: IO[bytes], what: str) -> Arrays:
    with zipfile.ZipFile(file) as archive:
        return {
            name.removesuffix(".npy"): _read_npy(archive.open(name), f"{name!r} in {what}")
            for name in archive.namelist()
        }


def _read_tensor(data: bytes, path: str) -> Array | Arrays:
    tensor = onnx.load_tensor_from_string(data)
    if not tensor.data_type:
        raise ValueError("it is not one ONNX tensor")
    array = storage_of(tensor, DataFolder(Path(path))).array()
    return {tensor.name: array} if tensor.name else array


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise FeedError(f"the feed {name!r} is given twice. Keep one.")
    return dict(pairs)


def read_arrays(path: str) -> Any:
    """A dict of arrays by name, or one array or Table that has no name."""
    what, suffix = repr(path), Path(path).suffix.lower()
    note_read(path, "the feeds")
    try:
        with open(path, "rb") as file:
            start = file.peek(6)[:6]
            if not start:
                raise FeedError(f"{what} is empty. {_FORMATS}")
            if suffix == ".safetensors":
                return safetensors.numpy.load_file(path)
            if suffix == ".pb":
                return _read_tensor(file.read(), path)
            # A pipe has no suffix, and these formats say what they are.
            if start == b"\x93NUMPY":
                return _read_npy(file, what)
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                return _read_npz(file, what)
            if start.startswith(b"\x80"):
                raise FeedError(f"{what} is a pickle, and those are never loaded. {_FORMATS}")
            if suffix in (".csv", ".tsv"):
                return read_csv(file.read(), what, "\t" if suffix == ".tsv" else None)
            return json.loads(file.read(), object_pairs_hook=without_repeats)
    except FeedError:
        raise
    except OSError as error:
        raise FeedError(f"cannot read {what}: {error.strerror or error}. Check the path.") from None
    except _UNREADABLE as error:
        is_json = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
        cause = f"as JSON: {error}" if is_json else error
        raise FeedError(f"cannot read feeds from {what} ({cause!s:.200}). {_FORMATS}") from None


def as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    """Results as plain arrays. A sequence becomes NAME/0, NAME/1, ..."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays |= as_arrays({f"{name}/{key}": item for key, item in items})
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def native(array: Array) -> Array:
    """In a type that NumPy saves without a pickle."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _only(arrays: Arrays, suffix: str) -> tuple[str, Array]:
    if len(arrays) != 1:
        raise Error(
            f"cannot write {len(arrays)} results to this file, since {suffix} files hold one "
            "array. Write an .npz file."
        )
    return next(iter(arrays.items()))


def _write_npy(file: IO[bytes], arrays: Arrays) -> None:
    np.lib.format.write_array(file, native(_only(arrays, ".npy")[1]), allow_pickle=False)


def _write_npz(file: IO[bytes], arrays: Arrays) -> None:
    # np.savez takes names as keywords, so it has no room for an output called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: array})


def _json_value(array: Array) -> Any:
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    spelt = array.astype(object)
    for name, is_it in NOT_FINITE.items():
        spelt[is_it(array)] = name
    return spelt.tolist()


def _write_json(file: IO[bytes], arrays: Arrays) -> None:
    values = {name: _json_value(native(array)) for name, array in arrays.items()}
    file.write(json.dumps(values, allow_nan=False).encode())


def _write_tensor(file: IO[bytes], arrays: Arrays) -> None:
    name, array = _only(arrays, ".pb")
    file.write(onnx.numpy_helper.from_array(array, name).SerializeToString())


def _write_safetensors(file: IO[bytes], arrays: Arrays) -> None:
    for name, array in arrays.items():
        if array.dtype.kind in "OU" or name == "__metadata__":
            raise Error(
                f"cannot write {name!r} as safetensors, which holds no text and keeps the name "
                "__metadata__ for itself. Write an .npz file."
            )
    # It writes the memory as it lies, whatever the strides.
    contiguous = {name: np.asarray(native(array), order="C") for name, array in arrays.items()}
    file.write(safetensors.numpy.save(contiguous))


_WRITERS: dict[str, Callable[[IO[bytes], Arrays], None]] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".json": _write_json,
    ".pb": _write_tensor,
    ".safetensors": _write_safetensors,
}


def check_results_path(path: Path) -> None:
    """Call it before long work, to fail early."""
    if writable_path(path).suffix.lower() not in _WRITERS:
        raise Error(
            f"the suffix of {str(path)!r} names no format for results. "
            f"Use one of {', '.join(_WRITERS)}."
        )


def write_arrays(arrays: Arrays, path: Path) -> None:
    check_results_path(path)
    with replacing(path) as (file,):
        _WRITERS[path.suffix.lower()](file, arrays)
