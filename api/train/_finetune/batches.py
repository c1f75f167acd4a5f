"""Which columns feed which inputs of the step, and the batches that they make.

An input takes the columns that `--column` names, or else the column of its own name. Failing that,
token ids come from a column of texts, and an image from the only column of pictures. A vector `x`
comes from `x0`, `x1` and so on or, if no other input is left, from all unused columns of numbers.
Such a guess must give exactly as many numbers as the input takes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ...builder.dtypes import Array
from ...builder.errors import Error, suggestion
from .._losses import IGNORED
from .fields import Field, as_numbers, shown, stacked
from .pictures import Pictures, is_picture
from .rows import CellError, Cells, Rows
from .targets import Alphabet, Classes, check_sequences, holds_numbers, listed, missing_target
from .task import Model
from .texts import TEXT_COLUMNS, Texts

Batch: TypeAlias = dict[str, Array]
Columns: TypeAlias = Mapping[str, Sequence[str]]

_TARGETS = ("target", "labels", "label")
_FROM_TOKENIZER = ("attention_mask", "token_type_ids", "position_ids")
_NUMBERING = re.compile(r"id|index|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    """How to read the data. The fields are those of `finetune`."""

    model: Path
    columns: Columns
    tokenizer: str | None
    max_length: int | None
    pixels: str | None
    size: Any
    blank: int


def _given(rows: Rows, columns: Columns, name: str) -> list[str]:
    for column in columns.get(name, ()):
        if column not in rows.columns:
            raise Error(f"{rows.name} has no column {column!r}. {suggestion(column, rows.columns)}")
    return list(columns.get(name, ()))


def target_column(rows: Rows, model: Model, columns: Columns) -> str | None:
    names = [*_given(rows, columns, "target"), *_TARGETS, *model.graph.outputs]
    # A recogniser's data calls its target so.
    names += ["text"] * (model.tokens is None and model.y.ndim == 3)
    if len(columns.get("target", ())) > 1:
        raise Error(
            "--column target= names several columns, and the target must be one. Put each row's "
            "numbers into one cell as a list, such as [0.5, 2]."
        )
    free = (name for name in names if name not in model.graph.inputs or "target" in columns)
    capitalised = (name for name in rows.columns if not name.islower() and name.lower() in _TARGETS)
    return next((name for name in (*free, *capitalised) if name in rows.columns), None)


class Batches:
    """Makes the step's batch from the indices of some rows.

    Args:
        fields: The model's inputs that the step takes.
        target: The step's input for the target, unless it has none or a teacher feeds it.
        names: Turns the target's cells into numbers, if they are none.
    """

    def __init__(
        self,
        rows: Rows,
        model: Model,
        fields: Sequence[Field],
        target: Field | None,
        loss: str,
        names: Classes | Alphabet | None,
        reading: Reading,
    ) -> None:
        self.rows, self._model, self._loss, self._reading = rows, model, loss, reading
        self._target, self._names = target, names
        self._column = target_column(rows, model, reading.columns)
        # What was chosen, in words, and how many texts were too long so far.
        self.notes: list[str] = []
        self.cut = 0
        # For each input that is made of several columns, those in their order.
        self.joined: dict[str, list[str]] = {}
        self._used: list[str] = []
        self._readers: list[Callable[[Cells], Batch]] = []
        self._open = {field.name: field for field in fields}
        known = [*self._open, "target", "text"]
        for name in (name for name in reading.columns if name not in known):
            raise Error(f"--column {name}= names no input of the model. {suggestion(name, known)}")
        self._has_texts = self._read_texts()
        for field in fields:
            if field.name in self._open and (own := self._named(field)):
                self._read(field, own)
        for field in list(self._open.values()):
            self._read(field, self._unnamed(field))
        if target is not None and not (loss == "causal_lm" and self._has_texts):
            if self._column is None and loss != "causal_lm":
                raise missing_target(rows)
            self._used += filter(None, [self._column])
            if self._column not in (None, "target") or names is not None:
                self.notes.append(f"Target: {self._column!r}" + f", as {names}" * bool(names))

    def _free(self) -> list[str]:
        taken = (self._column, *self._used, *self._open)
        return [column for column in self.rows.columns if column not in taken]

    def _named(self, field: Field) -> list[str]:
        own = _given(self.rows, self._reading.columns, field.name)
        return own or [field.name] * (field.name in self.rows.columns)

    def _unnamed(self, field: Field) -> list[str]:
        """The columns for an input that none is named after."""
        rows, free = self.rows, self._free()
        numbered = re.compile(re.escape(field.name) + r"[_.\[]?(\d+)]?")
        own = sorted(filter(numbered.fullmatch, free), key=lambda c: int(numbered.sub(r"\1", c)))
        pictures = [c for c in free if len(field.shape) == 3 and is_picture(rows.first(c))]
        if len(pictures) == 1:
            return pictures
        size = None if None in field.shape else np.prod(np.array(field.shape, int))
        if not own and len(self._open) == 1:
            scalars = [
                c for c in free if not np.ndim(rows.first(c)) and not _NUMBERING.fullmatch(c)
            ]
            own = [c for c in scalars if holds_numbers(rows, c)]
            # Take those with a comma or a unit too, so that the error is about their cells.
            meant = [c for c in scalars if c in own or re.match(r"\W?\d", str(rows.first(c)))]
            own = meant if len(meant) == size != len(own) else own
        if own and len(own) == size:
            return own
        found = f", of which {len(own)} could be its numbers" * (len(own) > 1)
        raise Error(
            f"{rows.name} has no column {field.name!r} for the model's input of that name, which "
            f"takes {field.dtype} {shown(field.shape)} for each row. Its columns are "
            f"{listed(rows.columns)}{found}. Choose with --column {field.name}=NAME,NAME,..."
        )

    def _read(self, field: Field, columns: list[str]) -> None:
        del self._open[field.name]
        self._used += columns
        if len(columns) > 1:
            self.joined[field.name] = columns
        first, reading, folder = columns[0], self._reading, self.rows.folder
        note = listed(columns)
        if len(columns) > 1:
            one = field._replace(shape=())

            def read(cells: Cells) -> Array:
                return stacked(
                    np.stack([stacked(cells[c], one, c) for c in columns], 1), field, first
                )

        elif len(field.shape) == 3 and is_picture(self.rows.first(first)):
            x, are_lines = self._model.graph[field.name], self._loss == "ctc"
            own = Pictures(
                x, [self._model.y], reading.model, reading.pixels, reading.size, are_lines
            )
            note = str(own)

            def read(cells: Cells) -> Array:
                return own.batch(cells[first], first, folder)

        else:

            def read(cells: Cells) -> Array:
                return stacked(cells[first], field, first)

        self._readers.append(lambda cells: {field.name: read(cells)})
        if note != repr(field.name):
            self.notes.append(f"Input {field.name!r}: {note}")

    def _text_columns(self) -> list[str]:
        rows = self.rows
        known = (list(own) for own in TEXT_COLUMNS if set(own).issubset(rows.columns))
        if found := _given(rows, self._reading.columns, "text") or next(known, []):
            return found
        texts = [c for c in self._free() if isinstance(rows.first(c), str)]
        texts = [c for c in texts if not _NUMBERING.fullmatch(c) and not holds_numbers(rows, c)]
        return texts if len(texts) == 1 else []

    def _read_texts(self) -> bool:
        tokens, reading = self._model.tokens, self._reading
        field = None if tokens is None else self._open.get(str(tokens.name))
        if field is None or field.dtype.kind not in "iu" or self._named(field):
            return False
        if not (columns := self._text_columns()):
            if reading.tokenizer is None and field.name != "input_ids":
                return False
            raise Error(
                f"{self.rows.name} has no column {field.name!r}, 'text' or 'messages'. Its columns "
                f"are {listed(self.rows.columns)}. Choose one with --column text=NAME."
            )
        is_causal = self._loss == "causal_lm"
        texts = Texts(
            reading.tokenizer, reading.model, field.shape[0], reading.max_length, is_causal
        )
        made = {"input_ids": self._open.pop(field.name)}
        made |= {name: self._open.pop(name) for name in _FROM_TOKENIZER if name in self._open}
        made |= {"labels": self._target} if is_causal and self._target else {}

        def read(cells: Cells) -> Batch:
            arrays, cut = texts.batch(cells, columns)
            self.cut += cut
            return {own.name: stacked(arrays[key], own, columns[0]) for key, own in made.items()}

        self._used += columns
        self._readers.append(read)
        is_chat = is_causal and (len(columns) > 1 or isinstance(self.rows.first(columns[0]), list))
        counted = ", of which only the answers count" * is_chat
        self.notes.append(f"Input {field.name!r}: the tokens of {listed(columns)}{counted}")
        return True

    def _targets(self, field: Field, cells: Cells, batch: Batch) -> Array:
        if (column := self._column) is None:
            assert self._model.tokens is not None
            ids = batch[str(self._model.tokens.name)]
            return np.where(batch.get("attention_mask", 1), ids, IGNORED).astype(field.dtype)
        targets = (self._names.batch if self._names else stacked)(cells[column], field, column)
        if self._loss == "ctc":
            check_sequences(targets, column, self._reading.blank, self._model.y.shape[1])
        return targets

    def _check_lengths(self, cells: Cells) -> None:
        """Padding would hide that a row has more or fewer labels than tokens."""
        tokens, y = self._model.tokens, self._model.y
        if tokens is None or tokens.name not in self._used:
            return
        columns = [name for name in _FROM_TOKENIZER if name in self._used]
        is_per_token = self._loss == "causal_lm" or (y.ndim == 3 and y.shape[1] == tokens.shape[1])
        if is_per_token and self._loss != "ctc" and not self._names and self._column in self._used:
            columns.append(str(self._column))
        lengths = [as_numbers(cell).shape[-1:] for cell in cells[str(tokens.name)]]
        for column in columns:
            for position, (cell, wanted) in enumerate(zip(cells[column], lengths, strict=True)):
                own = as_numbers(cell).shape
                if own and wanted and wanted[0] not in own:
                    cause = (
                        f"has the shape {shown(own)}, and {tokens.name!r} has {wanted[0]} tokens"
                    )
                    raise CellError(position, column, f"{cause}. Give it an entry for each.")

    def __call__(self, indices: Array) -> Batch:
        cells, batch = self.rows.take(indices, self._used), dict[str, Array]()
        with self.rows.naming(indices):
            for read in self._readers:
                batch |= read(cells)
            if (target := self._target) is not None and target.name not in batch:
                batch[target.name] = self._targets(target, cells, batch)
            self._check_lengths(cells)
        return batch
