"""Fitting the data to the model: the loss, the rows to hold out, and how batches are made."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...builder.dtypes import Array
from ...builder.graph import Graph
from ...builder.ir.node import Origin, originating
from ...builder.ir.tensor import Tensor
from .._files import PathLike
from .._obstacles import naming_unread_operators
from .batches import Batch, Batches, Reading, target_column
from .checking import held_out
from .fields import Field
from .loop import Split
from .rows import Rows, open_rows
from .targets import Alphabet, Classes, chosen_loss, classes_of, is_soft
from .task import Model, class_axis_of, staged, supervised
from .teacher import Teacher


class Wishes(NamedTuple):
    """The arguments of `finetune` that bear on the loss."""

    loss: str | None
    class_axis: int | None
    of: Callable[[Graph], Tensor] | None
    teacher: PathLike | None
    alphabet: PathLike | None
    new_head: int | None
    seed: int
    provider: str
    threads: int | None


class Plan:
    def __init__(
        self,
        model: Model,
        data: Any,
        validation: Any,
        reading: Reading,
        wishes: Wishes,
        cache: Callable[[], Path],
    ) -> None:
        self._model, self._reading, self._wishes = model, reading, wishes
        rows = open_rows(data, list(model.graph.inputs), cache)
        self.teacher: Teacher | None = None
        self.target: Field | None = None
        self._names: Classes | Alphabet | None = None
        with naming_unread_operators(model.graph), originating(Origin("Loss", "loss")):
            if wishes.teacher is None:
                terms = [self._supervised(rows)]
            else:
                own = Teacher(
                    Path(wishes.teacher), model, wishes.of, wishes.loss, wishes.class_axis
                )
                self.teacher, terms, self._reason = own, own.terms, "against the teacher's outputs"
                self.loss = " and ".join(dict.fromkeys(own.losses))
            self.objective, inputs = staged(model, terms)
        targets = [
            *(self.teacher.targets if self.teacher else ()),
            self.target and self.target.name,
        ]
        self._fields = [model.field(x, self.loss == "ctc") for x in inputs if x.name not in targets]
        self.classes = self._names.names if isinstance(self._names, Classes) else None
        self._batches: list[Batches] = []
        self.training = self._split(rows)
        self.validation: Split | None = None
        if isinstance(validation, numbers.Real):
            kept, held = held_out(len(rows), float(validation), wishes.seed)
            self.validation = self.training._replace(indices=held)
            self.training = self.training._replace(indices=kept)
        elif validation is not None:
            self.validation = self._split(open_rows(validation, list(model.graph.inputs), cache))

    def _supervised(self, rows: Rows) -> Any:
        model, wishes, reading = self._model, self._wishes, self._reading
        column = target_column(rows, model, reading.columns)
        self.loss, self._reason = wishes.loss or "", ""
        if not self.loss:
            self.loss, reason = chosen_loss(model, rows, column, wishes.class_axis)
            self._reason = f"since {reason}"
        soft = self.loss == "cross_entropy" and column is not None
        soft = soft and is_soft(
            model.y, class_axis_of(model.y, wishes.class_axis), rows, str(column)
        )
        term, field = supervised(model, self.loss, soft, wishes.class_axis, reading.blank)
        self.target = field
        if field is None or column is None or not np.isfinite(field.limits[1]):
            return term
        count, cell = int(field.limits[1]) + 1, rows.first(column)
        if self.loss == "ctc" and isinstance(cell, str) and not cell.startswith("["):
            description = model.graph._description
            notes = (
                {each.key: each.value for each in description.metadata_props} if description else {}
            )
            path = None if wishes.alphabet is None else Path(wishes.alphabet)
            self._names = Alphabet(path, notes, count, reading.blank)
        elif self.loss in ("cross_entropy", "binary_cross_entropy") and set(field.shape) <= {1}:
            self._names = classes_of(rows, column, count, reading.model, bool(wishes.new_head))
        return term

    def _split(self, rows: Rows) -> Split:
        # With a teacher, a language model reads its chats as it would without.
        loss = "causal_lm" if self.teacher and self._model.predicts_tokens else self.loss
        reading = self._reading
        if self._batches:
            # Another table may have the columns of the first in another order.
            joined = {n: own for n, own in self._batches[0].joined.items() if n not in rows.columns}
            reading = replace(reading, columns={**reading.columns, **joined})
        own = Batches(rows, self._model, self._fields, self.target, loss, self._names, reading)
        self._batches.append(own)
        return Split(rows, np.arange(len(rows)), own)

    def unproven_causality(self) -> tuple[str, str] | None:
        """The inputs for the tokens and the target, if only the data has suggested causal_lm."""
        model, target = self._model, self.target
        is_guess = self.loss == "causal_lm" and not self._wishes.loss and not model.has_cache
        if is_guess and model.tokens is not None and target is not None:
            return str(model.tokens.name), target.name
        return None

    def notes(self) -> list[str]:
        """Say what was chosen. Call it after one pass over the data."""
        held = len(self.validation.indices) if self.validation else "none"
        notes = [f"Rows: {len(self.training.indices)} to train on, and {held} to validate on"]
        notes += dict.fromkeys(note for batches in self._batches for note in batches.notes)
        if cut := sum(batches.cut for batches in self._batches):
            notes.append(f"Cut short: {cut} texts, which pass the model's limit or --max-length")
        return [
            *notes,
            ", ".join(filter(None, [f"Loss: {self.loss.replace('_', '-')}", self._reason])),
        ]

    def started(self) -> tuple[Split, Split | None]:
        """The rows to train on and to validate on, with any teacher's targets in their batches."""
        if self.teacher is None:
            return self.training, self.validation
        fed = [field.name for field in self._fields]
        teach = self.teacher.opened(fed, self._wishes.provider, self._wishes.threads)

        def taught(split: Split) -> Split:
            def batch(indices: Array) -> Batch:
                own = split.batch(indices)
                return own | teach(own)

            return split._replace(batch=batch)

        return taught(self.training), self.validation and taught(self.validation)
