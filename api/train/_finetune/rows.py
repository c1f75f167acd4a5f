"""The data as rows with named columns, which are read a few at a time.

Arrays, tables, PyTorch Datasets and folders of pictures all become a `Rows`, whose `take` gives the
cells at some indices. Code that meets a bad cell raises a `CellError` with its position in the
batch, and `Rows.naming` turns that into a message with the row or the picture's path.
"""

import csv
import glob
import json
import os
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from ..._preprocessing import library, pillow
from ...builder.dtypes import Array
from ...builder.errors import Error
from ...builder.files.in_use import note_read

# For each column, a list with a cell for each row, or an array whose first axis is the rows.
Cells: TypeAlias = Mapping[str, Any]

_KINDS = (
    "Give arrays (.npz, .safetensors), a table (.csv, .tsv, .parquet), texts or chats (.jsonl), or "
    "a folder of pictures."
)
_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".json")
# Rows, and bytes of JSON.
_SCANNED_AT_ONCE, _PARSED_AT_ONCE, _PARSED_AT_MOST = 256, 2**20, 2**28


class CellError(Exception):
    """What is wrong with a cell, in words that follow its column's name."""

    def __init__(self, position: int, column: str, cause: str) -> None:
        super().__init__(cause)
        # The position is that among the rows that were taken.
        self.position, self.column = position, column


class Rows(ABC):
    name = "the data"
    columns: Sequence[str]
    # Where the relative paths of pictures start.
    folder = Path()
    # False if a row may differ each time it is read, as with augmentation.
    is_repeatable = True
    # Whether the labels are the names of folders, even if those are numbers.
    has_class_folders = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Array, columns: Sequence[str]) -> Cells: ...

    def place(self, index: int) -> str:
        return f"row {index} (counted from 0) of {self.name}"

    @contextmanager
    def naming(self, indices: Array) -> Iterator[None]:
        """Turn a CellError about these rows into an error that names the row."""
        try:
            yield
        except CellError as error:
            place = self.place(int(indices[error.position]))
            raise Error(f"in {place}, {error.column!r} {error}") from None

    def scan(self, column: str) -> Iterator[Any]:
        for start in range(0, len(self), _SCANNED_AT_ONCE):
            indices = np.arange(start, min(start + _SCANNED_AT_ONCE, len(self)))
            yield from self.take(indices, [column])[column]

    def first(self, column: str) -> Any:
        return self.take(np.arange(1), [column])[column][0]


class _Arrays(Rows):
    def __init__(self, arrays: Mapping[str, Any], name: str) -> None:
        self.name, self.columns = name, list(arrays)
        self._arrays = {
            key: own if isinstance(own, list | tuple) else np.asarray(own)
            for key, own in arrays.items()
        }
        self._lengths = {k: len(a) for k, a in self._arrays.items() if getattr(a, "ndim", 1)}
        # An array that the model does not use, such as the names of the classes, may be shorter.
        counts = Counter(self._lengths.values())
        self._length = max(counts, key=lambda length: (counts[length], length), default=0)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: Array, columns: Sequence[str]) -> Cells:
        cells = {}
        for column in columns:
            own = self._arrays[column]
            if self._lengths.get(column) != self._length:
                other = next(key for key, length in self._lengths.items() if length == len(self))
                raise Error(
                    f"in {self.name}, {column!r} has {self._lengths.get(column, 'no')} rows, and "
                    f"{other!r} has {len(self)}. Give every array the rows as its first axis."
                )
            cells[column] = own[indices] if hasattr(own, "ndim") else [own[i] for i in indices]
        return cells


class _Table(Rows):
    """A `datasets.Dataset`. Its rows stay on the disk."""

    def __init__(self, dataset: Any, name: str = Rows.name, folder: Path = Rows.folder) -> None:
        self.name, self.folder, self._dataset = name, folder, dataset
        self.is_repeatable = dataset.format["type"] != "custom"
        has_transform = not self.is_repeatable and len(dataset)
        self.columns = list(dataset[:1] if has_transform else dataset.column_names)
        self._views: dict[tuple[str, ...], Any] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, indices: Array, columns: Sequence[str]) -> Cells:
        if (key := tuple(columns)) not in self._views:
            own = self._dataset
            self._views[key] = own.with_format(None, list(key)) if self.is_repeatable else own
        cells: Cells = self._views[key][indices.tolist()]
        return cells


class _Items(Rows):
    """A PyTorch Dataset, or a list. An item is a dict, or the inputs in order and the target."""

    is_repeatable = False

    def __init__(self, items: Any, inputs: Sequence[str]) -> None:
        self._items = items
        first = items[0] if len(items) else {}
        if isinstance(first, Mapping):
            self.columns = list(first)
        else:
            self.columns = [*inputs, "target"][: len(first) if isinstance(first, tuple) else 1]

    def __len__(self) -> int:
        return len(self._items)

    def _named(self, item: Any) -> Cells:
        if isinstance(item, Mapping):
            return item
        return dict(zip(self.columns, item if isinstance(item, tuple) else [item], strict=False))

    def take(self, indices: Array, columns: Sequence[str]) -> Cells:
        items = [self._named(self._items[index]) for index in indices.tolist()]
        return {column: [item.get(column) for item in items] for column in columns}


class _Pictures(Rows):
    """The pictures under a folder. Each one's label is the name of the top folder that holds it."""

    has_class_folders = True

    def __init__(self, folder: Path) -> None:
        self.name, self.folder = repr(str(folder)), folder
        suffixes = {
            s for s, kind in pillow().registered_extensions().items() if kind in pillow().OPEN
        }
        paths = []
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            paths += [
                os.fsencode(os.path.relpath(os.path.join(parent, name), folder))
                for name in files
                if Path(name).suffix.lower() in suffixes and not name.startswith(".")
            ]
        self._paths = np.sort(np.array(paths, bytes))
        self.columns = ["image", *["label"] * any(os.fsencode(os.sep) in path for path in paths)]

    def __len__(self) -> int:
        return len(self._paths)

    def place(self, index: int) -> str:
        return repr(str(self.folder / os.fsdecode(self._paths[index])))

    def take(self, indices: Array, columns: Sequence[str]) -> Cells:
        paths = [Path(os.fsdecode(path)) for path in self._paths[indices]]
        labels = [path.parts[0] if path.parent.name else None for path in paths]
        if "label" in columns and None in labels:
            raise Error(
                f"{self.place(indices[labels.index(None)])} lies in no folder of a class. Move it "
                "into one, or out of the data."
            )
        return {"image": paths, "label": labels}


def _read_csv(datasets: Any, path: Path, pattern: str, cache: str) -> Any:
    """Cells stay text, so that a bad one is reported by its row, and "007" is not read as 7."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, newline="") as file:
        line = next((line for line in file if line.strip()), "")
    separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=line.count)
    header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    names = [name.strip() or f"Unnamed: {i}" for i, name in enumerate(header)]
    table = datasets.Dataset.from_csv(
        pattern,
        features=datasets.Features(dict.fromkeys(names, datasets.Value("string"))),
        cache_dir=cache,
        sep=separator,
        encoding=encoding,
        skipinitialspace=True,
        na_filter=False,
        # Read as a row, the header makes a longer row an error. pandas would drop a cell.
        header=None,
        names=names,
    )
    return table.select(range(1, len(table)) if len(table) > 1 else []).filter(
        lambda cells: [any(row) for row in zip(*cells.values(), strict=True)], batched=True
    )


def _bad_line(path: Path) -> str | None:
    """`datasets` does not say which line it has failed on."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    json.loads(line, parse_constant=int)
            except ValueError:
                return (
                    f"line {number} is not valid JSON in UTF-8, or has a number that is not finite"
                )
    return None


def _read_table(path: Path, cache: Path) -> Any:
    datasets = library("datasets", "datasets", f"reading {path.name!r}")
    kind, pattern = datasets.Dataset, glob.escape(str(path.absolute()))
    suffix = path.suffix.lower()
    was_quiet, level = datasets.are_progress_bars_disabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        if suffix in (".csv", ".tsv"):
            return _read_csv(datasets, path, pattern, str(cache))
        if suffix == ".parquet":
            return kind.from_parquet(pattern, cache_dir=str(cache))
        with suppress(datasets.exceptions.DatasetGenerationError):
            return kind.from_json(pattern, cache_dir=str(cache), chunksize=_PARSED_AT_ONCE)
        # The first chunk fixes the columns and their types, and a later row has others.
        return kind.from_json(pattern, cache_dir=str(cache), chunksize=_PARSED_AT_MOST)
    except Exception as error:  # Each of its parsers has its own classes.
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".") or "it has no rows"
        cause = (suffix == ".jsonl" and _bad_line(path)) or cause
        raise Error(f"cannot read {str(path)!r}: {cause:.400}. Mend the file.") from None
    finally:
        datasets.logging.set_verbosity(level)
        if not was_quiet:
            datasets.enable_progress_bars()


def _read_arrays(path: Path) -> Mapping[str, Array]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (
        OSError,
        ValueError,
        TypeError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise Error(f"cannot read {str(path)!r}: {error}. Save plain arrays in it.") from None


def _in_path(path: Path, cache: Callable[[], Path]) -> Rows:
    if not path.exists():
        raise Error(f"there is no file or folder {str(path)!r}. Check the path.")
    if path.is_dir():
        tables = (path / f"metadata{suffix}" for suffix in _TABLES)
        table = next(filter(Path.is_file, tables), None)
        return _Pictures(path) if table is None else _in_path(table, cache)
    note_read(path, "the data")
    if path.suffix.lower() in (".npz", ".safetensors"):
        return _Arrays(_read_arrays(path), repr(str(path)))
    if path.suffix.lower() in _TABLES:
        return _Table(_read_table(path, cache()), repr(str(path)), path.parent)
    raise Error(f"the suffix of {str(path)!r} names no kind of data. {_KINDS}")


def open_rows(data: Any, inputs: Sequence[str], cache: Callable[[], Path]) -> Rows:
    """Open data of any kind.

    Args:
        inputs: The model's inputs, which name the members of an item that is a tuple.
        cache: Gives a folder for the form in which `datasets` keeps a table.
    """
    rows: Rows
    if isinstance(data, str | os.PathLike):
        rows = _in_path(Path(data), cache)
    elif isinstance(getattr(data, "column_names", None), Mapping):
        raise Error(f"the data has the splits {list(data)}. Give one, as in data['train'].")
    elif isinstance(data, Mapping):
        rows = _Arrays(data, Rows.name)
    elif not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise Error(
            f"cannot shuffle data of type {type(data).__name__}, which has no length or no index. "
            "Give a path, a dict of arrays, a datasets.Dataset or a PyTorch Dataset."
        )
    elif hasattr(data, "column_names"):
        rows = _Table(data)
    elif hasattr(data, "columns"):
        rows = _Arrays({str(name): data[name] for name in data.columns}, Rows.name)
    else:
        rows = _Items(data, inputs)
    if not len(rows):
        raise Error(f"{rows.name} has no rows, so there is nothing to learn from. {_KINDS}")
    return rows
