"""What a column of targets holds, and which loss follows from that and the prediction."""

import itertools
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..._preprocessing import beside, settings_in
from ...builder.dtypes import Array
from ...builder.errors import Error, suggestion
from ...builder.ir.tensor import Tensor
from ...gradgen.analysis.outputs import prediction_of
from .._losses import IGNORED
from .fields import Field, as_numbers, stacked
from .rows import CellError, Rows
from .task import Model, class_axis_of

_LOOKED_AT = 256


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(map(repr, names[:most])) + more


def _numbers(cell: Any) -> Array | None:
    with suppress(ValueError):
        return as_numbers(cell)
    return None


def _sample(rows: Rows, column: str) -> list[Any]:
    """Cells from all over the column, which may be sorted."""
    indices = np.unique(np.linspace(0, len(rows) - 1, _LOOKED_AT).astype(np.int64))
    return list(rows.take(indices, [column])[column])


def holds_numbers(rows: Rows, column: str) -> bool:
    """Whether most of its cells do. The others are then mistakes."""
    cells = [cell for cell in _sample(rows, column) if not isinstance(cell, str) or cell.strip()]
    return 2 * sum(_numbers(cell) is not None for cell in cells) > len(cells)


def _repeats_tokens(rows: Rows, column: str, tokens: str) -> bool:
    """Whether the labels are the tokens themselves. A masked or a shifted one is not."""
    for ids, labels in zip(_sample(rows, tokens), _sample(rows, column), strict=True):
        a, b = _numbers(ids), _numbers(labels)
        if a is None or b is None or a.shape != b.shape:
            continue
        if ((a != b) & (b != IGNORED)).any():
            return False
    return True


def is_soft(y: Tensor, axis: int, rows: Rows, column: str) -> bool:
    """Whether a row of the target has the axis of the classes."""
    cell = _numbers(rows.first(column))
    return cell is not None and cell.ndim == y.ndim - 1 > 0 and cell.shape[axis - 1] > 1


def chosen_loss(
    model: Model, rows: Rows, column: str | None, class_axis: int | None
) -> tuple[str, str]:
    """The name of the loss, and the reason for it."""
    y, found = model.y, prediction_of(model.y)
    if model.predicts_tokens and model.tokens is not None:
        tokens = str(model.tokens.name)
        if column is None or tokens not in rows.columns or _repeats_tokens(rows, column, tokens):
            return "causal_lm", "the model predicts tokens"
    if column is None:
        raise missing_target(rows)
    axis, cell = class_axis_of(y, class_axis), rows.first(column)
    numbers = _numbers(cell)
    is_sequence = y.ndim == 3 and axis == 2 and y.shape[1] != 1
    if is_sequence and isinstance(cell, str) and not cell.startswith("["):
        return "ctc", "the target is a text, and the model gives classes for each frame"
    if found.meaning == "probabilities" and not found.is_exclusive:
        return "binary_cross_entropy", "the model ends in a sigmoid"
    if found.is_exclusive:
        return "cross_entropy", "the model ends in a softmax"
    has_one_output = y.ndim == 1 or y.shape[axis] == 1
    if not has_one_output and not is_soft(y, axis, rows, column):
        return "cross_entropy", "the target is a class"
    if rows.has_class_folders or not holds_numbers(rows, column):
        return "binary_cross_entropy", "the target is a class, and the model has one output"
    is_whole = numbers is not None and numbers.dtype.kind in "biu"
    is_binary, is_distribution = True, not has_one_output
    if found.meaning == "logits" or is_whole or (isinstance(cell, str) and "." not in cell):
        for own in (own for own in map(_numbers, rows.scan(column)) if own is not None):
            is_binary &= bool(((own == 0) | (own == 1)).all())
            is_distribution = is_distribution and own.ndim >= axis and own.min() >= 0
            is_distribution = is_distribution and np.allclose(own.sum(axis - 1), 1, atol=1e-3)
            if not (is_binary or is_distribution):
                break
        if is_distribution:
            return "cross_entropy", "each target adds up to 1"
        if is_binary:
            return "binary_cross_entropy", "each target is 0 or 1"
    return "mse", "the target holds numbers in the shape of the prediction"


def missing_target(rows: Rows) -> Error:
    if rows.has_class_folders:
        return Error(
            f"{rows.name} has no folder for each class. Sort the pictures into such folders, list "
            "them in a metadata.csv with the columns file_name and label, or give a --teacher."
        )
    return Error(
        f"{rows.name} has no column 'target', 'labels' or 'label'. Its columns are "
        f"{listed(rows.columns)}. Choose one with --column target=NAME, or give a --teacher."
    )


def _name(cell: Any) -> str:
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


class Classes:
    """Turns the names of classes into their indices."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._indices = list(names), {name: i for i, name in enumerate(names)}

    def __str__(self) -> str:
        return f"the classes {listed(self.names)}, numbered from 0"

    def batch(self, cells: Any, field: Field, column: str) -> Array:
        for position, name in enumerate(map(_name, cells)):
            if name not in self._indices:
                cause = f"is {name!r}, which is none of the classes" if name else "is empty"
                raise CellError(position, column, f"{cause}. {suggestion(name, self.names)}")
        return stacked([self._indices[_name(cell)] for cell in cells], field, column)


def classes_of(rows: Rows, column: str, count: int, model: Path, is_new: bool) -> Classes | None:
    """The classes, unless the column holds their indices.

    Args:
        count: How many the model has.
        is_new: Whether its head is new, so that its own names for them say nothing.
    """
    if not rows.has_class_folders and holds_numbers(rows, column):
        return None
    names: set[str] = set()
    for position, cell in enumerate(rows.scan(column)):
        if np.ndim(cell) or not _name(cell):
            with rows.naming(np.array([position])):
                shown = f"{cell!r:.60}" if _name(cell) else "empty"
                raise CellError(0, column, f"is {shown}. Give the name or the index of one class.")
        names.add(_name(cell))
    found = sorted(names, key=lambda name: name.zfill(12) if name.isdigit() else name)
    known = {} if is_new else settings_in(beside(model, "config.json")).get("id2label", {})
    own = [str(known.get(str(i))) for i in range(count)]
    if len(set(own)) == count and set(own).issuperset(found):
        return Classes(own)
    if len(found) != count:
        raise Error(
            f"{rows.name} has {len(found)} classes in {column!r}, {listed(found)}, and the model "
            f"has {count}. Use --new-head {len(found)}, or correct the labels."
        )
    return Classes(found)


class Alphabet:
    """Spells a text in the classes of a recogniser.

    Args:
        path: A file with a character on each line, or a vocab.json. Without one, the model's
            metadata `character` has such lines, as in PaddleOCR's files.
    """

    def __init__(self, path: Path | None, metadata: dict[str, str], count: int, blank: int) -> None:
        if path is not None and path.suffix.lower() == ".json":
            self._indices = settings_in(path)
            # wav2vec 2.0 writes a bar between words.
            self._indices.setdefault(" ", self._indices.get("|"))
            return
        if path is None and "character" not in metadata:
            raise Error(
                "the target is a text, and the model does not list its characters. Give --alphabet "
                "a file with one on each line, in the order of the classes, without the blank."
            )
        try:
            text = metadata["character"] if path is None else path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise Error(f"the alphabet '{path}' is not in UTF-8. Save it so.") from None
        characters = text.removesuffix("\n").split("\n")
        characters += [" "] * (len(characters) == count - 2 and " " not in characters)
        if len(characters) != count - 1:
            raise Error(
                f"the alphabet has {len(characters)} characters, and the model has {count - 1} "
                "classes besides the blank. Give --alphabet the model's own, or use --new-head "
                f"{len(characters) + 1}."
            )
        self._indices = {each: i + (i >= blank) for i, each in enumerate(characters)}

    def __str__(self) -> str:
        return f"texts in an alphabet of {len(self._indices)} characters"

    def batch(self, cells: Any, field: Field, column: str) -> Array:
        for position, text in enumerate(cells):
            if not isinstance(text, str):
                raise CellError(position, column, f"is {text!r:.60}, which is no text. Quote it.")
            for character in (each for each in text if self._indices.get(each) is None):
                raise CellError(
                    position, column, f"has {character!r}, which the alphabet lacks. Replace it."
                )
        return stacked([[self._indices[each] for each in text] for text in cells], field, column)


def check_sequences(labels: Array, column: str, blank: int, frames: object) -> None:
    """Refuse the rows that CTC cannot spell."""
    for position, row in enumerate(labels.tolist()):
        own = list(itertools.takewhile(lambda label: label != IGNORED, row))
        if blank in own or len(own) != len(row) - row.count(IGNORED):
            raise CellError(
                position,
                column,
                f"holds the blank, {blank}, or has a gap. Pad only on the right, with -100, or "
                "name another class with --blank.",
            )
        needed = len(own) + sum(a == b for a, b in itertools.pairwise(own))
        if isinstance(frames, int) and needed > frames:
            raise CellError(
                position,
                column,
                f"needs {needed} frames, and the model gives {frames}. Shorten it, or remove the "
                "row.",
            )
