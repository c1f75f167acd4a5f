"""Arrays in files: .npz, .npy and JSON. Pickles are never loaded or written."""

import json
import os
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ..builder.dtypes import Array
from ..builder.errors import Error
from ..export.atomic import replacing
from ..runtime.errors import FeedError
from .selection import listing

_FORMATS = 'Give an .npz file, an .npy file, or JSON such as {"x": [[1.0, 2.0]]}.'
_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError, TokenError)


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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise FeedError(f"the feed {name!r} is given twice. Keep one.")
    return dict(pairs)


def _read_file(path: str) -> Any:
    """A dict of arrays by name, or one array that has no name."""
    what = repr(path)
    try:
        with open(path, "rb") as file:
            start = file.peek(6)[:6]
            if not start:
                raise FeedError(f"{what} is empty. {_FORMATS}")
            if start == b"\x93NUMPY":
                return _read_npy(file, what)
            if start.startswith(b"\x80"):
                raise FeedError(f"{what} is a pickle, and those are never loaded. {_FORMATS}")
            if not start.startswith(b"PK"):
                return json.loads(file.read(), object_pairs_hook=_without_repeats)
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): _read_npy(archive.open(name), f"{name!r} in {what}")
                    for name in archive.namelist()
                }
            return arrays
    except FeedError:
        raise
    except OSError as error:
        raise FeedError(f"cannot read {what}: {error.strerror or error}. Check the path.") from None
    except _UNREADABLE as error:
        raise FeedError(f"cannot read feeds from {what} ({error!s:.200}). {_FORMATS}") from None


def _split(argument: str) -> tuple[str | None, str]:
    """NAME=FILE, where both may hold an equals sign of their own."""
    cuts = [i for i, character in enumerate(argument) if character == "="]
    if not cuts or os.path.exists(argument):
        return None, argument
    cut = next((i for i in cuts if os.path.exists(argument[i + 1 :])), cuts[0])
    return argument[:cut], argument[cut + 1 :]


def read_feeds(arguments: Sequence[str], input_names: Sequence[str]) -> dict[str, Any]:
    """The feeds in the files that --inputs names."""
    pairs: list[tuple[str, Any]] = []
    for argument in arguments:
        name, path = _split(argument)
        found = _read_file(path)
        # NumPy's name for an array that was saved without one.
        if isinstance(found, dict) and list(found) == ["arr_0"] and "arr_0" not in input_names:
            found = found["arr_0"]
        if isinstance(found, dict):
            if name is not None:
                raise FeedError(f"{path!r} names its own arrays. Leave out {name + '='!r}.")
            pairs += found.items()
        elif name is not None or len(input_names) == 1:
            pairs.append((input_names[0] if name is None else name, found))
        else:
            raise FeedError(
                f"{path!r} holds one array without a name, and the model's inputs are "
                f"{listing(input_names) or 'none'}. Give each as --inputs NAME=FILE."
            )
    # Editors and keyboards differ in how they encode an accented letter.
    spellings = {unicodedata.normalize("NFC", name): name for name in input_names}
    spellings.update(zip(input_names, input_names, strict=True))
    return _without_repeats(
        [
            (spellings.get(name) or spellings.get(unicodedata.normalize("NFC", name), name), value)
            for name, value in pairs
        ]
    )


def as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    """Results in types that NumPy saves without a pickle. A sequence becomes NAME/0, NAME/1, ..."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays |= as_arrays({f"{name}/{key}": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            if array.dtype.kind == "O":
                array = array.astype(str)
            elif array.dtype.type.__module__ != "numpy":
                array = array.astype(np.float32)
            arrays[name] = array
    return arrays


def write_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise Error(f"an .npy file holds one array, and there are {len(arrays)}. Write an .npz.")
    with replacing(path) as (file,):
        if suffix == ".json":
            file.write(json.dumps({n: array.tolist() for n, array in arrays.items()}).encode())
        elif suffix == ".npy":
            np.lib.format.write_array(file, next(iter(arrays.values())), allow_pickle=False)
        else:
            # np.savez takes names as keywords, so it has no room for an output called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
