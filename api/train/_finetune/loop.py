"""Epochs, validation, checkpoints and the choice of the best weights.

A resumed run sees the same batches as an unbroken one: the order of the rows follows from the seed
and the epoch alone, and the checkpoint counts the steps. After an epoch the checkpoint is written
first. The model, the history and the chart follow from it, so a run that is killed in between
writes them when it resumes.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...builder.dtypes import Array
from ...builder.errors import Error
from .._trainer import Trainer, progress_bar
from .batches import Batch
from .folder import RunFolder
from .history import Record, best_of, chart, described
from .rows import Rows
from .task import COUNT, RIGHT

# A kill loses at most this many seconds of an epoch.
_BETWEEN_CHECKPOINTS = 300.0


class Split(NamedTuple):
    """The rows to train on, or those to validate on."""

    rows: Rows
    indices: Array
    batch: Callable[[Array], Batch]

    def groups(self, size: int, order: Array | None = None) -> Iterator[Array]:
        indices = self.indices if order is None else self.indices[order]
        return (indices[start : start + size] for start in range(0, len(indices), size))

    def run(self, function: Callable[[Batch], Batch], indices: Array) -> Batch:
        batch = self.batch(indices)
        try:
            return function(batch)
        except Error as error:
            others = ", ".join(map(str, indices[1:].tolist()))
            rest = f" and the rows {others:.200}" * bool(others)
            raise Error(
                f"the batch of {self.rows.place(indices[0])}{rest} failed: {error}"
            ) from None


class Progress(NamedTuple):
    """What a checkpoint notes beside the state. It is replaced as a whole, for Ctrl-C's sake."""

    # A digest of the model and the data.
    inputs: str
    steps: int = 0
    history: tuple[Record, ...] = ()
    # Of the present epoch: the sum of the losses, each times its count, and that of the counts.
    total: float = 0.0
    counted: float = 0.0
    # The validation before training.
    start: Record | None = None


@dataclass
class Loop:
    trainer: Trainer
    progress: Progress
    folder: RunFolder
    training: Split
    validation: Split | None
    write_model: Callable[[], None]
    say: Callable[[str], None]
    batch_size: int
    epochs: int
    patience: int | None
    seed: int
    shows_bar: bool

    def __post_init__(self) -> None:
        self._per_epoch = math.ceil(len(self.training.indices) / self.batch_size)

    def _validated(self) -> Record:
        if (split := self.validation) is None:
            return {"validation_loss": None}
        total, counted, right = 0.0, 0.0, None
        batches = math.ceil(len(split.indices) / self.batch_size)
        with progress_bar("Validating", batches, self.shows_bar, is_kept=False) as advance:
            for indices in split.groups(self.batch_size):
                found = split.run(self.trainer.evaluate, indices)
                if not np.isfinite(found["loss"]):
                    raise Error(
                        f"the validation loss is {found['loss']} in the batch that starts with "
                        f"{split.rows.place(indices[0])}. Check those rows, or lower --lr."
                    )
                total += float(found["loss"]) * float(found[COUNT])
                counted += float(found[COUNT])
                right = (right or 0.0) + float(found[RIGHT]) if RIGHT in found else None
                advance(total / (counted or 1))
        accuracy = {} if right is None else {"accuracy": right / counted}
        return {"validation_loss": total / counted, **accuracy}

    def _checkpoint(self) -> None:
        self.trainer._save(self.folder.checkpoint, json.dumps(self.progress._asdict()))

    def _publish(self) -> None:
        """Write what follows from the checkpoint of a finished epoch. Twice does no harm."""
        history = self.progress.history
        if best_of(history) is history[-1]:
            self.write_model()
        self.folder.write("history.json", history)
        self.folder.write("loss.svg", chart(history))

    def _train(self, epoch: int) -> None:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.training.indices))
        end, saved = epoch * self._per_epoch, time.monotonic()
        title, all_steps = f"Epoch {epoch}/{self.epochs}", self.epochs * self._per_epoch

        def step(batch: Batch) -> Batch:
            return self.trainer.step(batch, update=self.progress.steps + 1 == end)

        with progress_bar(title, all_steps, self.shows_bar, self.progress.steps, False) as advance:
            done = self.progress.steps - end + self._per_epoch
            for indices in self.training.groups(self.batch_size, order[done * self.batch_size :]):
                found, old = self.training.run(step, indices), self.progress
                count = float(found[COUNT])
                total, counted = old.total + float(found["loss"]) * count, old.counted + count
                self.progress = old._replace(steps=old.steps + 1, total=total, counted=counted)
                advance(total / (counted or 1))
                if time.monotonic() - saved > _BETWEEN_CHECKPOINTS:
                    self._checkpoint()
                    saved = time.monotonic()

    def _epoch(self, epoch: int) -> None:
        started = time.monotonic()
        try:
            self._train(epoch)
            validated = self._validated()
        except (KeyboardInterrupt, SystemExit):
            # If the two differ, the signal came between a step and its count.
            if self.trainer.steps == self.progress.steps > 0:
                self._checkpoint()
            if self.folder.checkpoint.exists():
                self.say("Stopped. To go on, repeat the command with --resume.")
            raise
        old = self.progress
        record = {"epoch": epoch, "loss": old.total / (old.counted or 1), **validated}
        self.progress = old._replace(history=(*old.history, record), total=0.0, counted=0.0)
        self._checkpoint()
        self._publish()
        seconds = time.monotonic() - started
        self.say(f"Epoch {epoch}/{self.epochs}: {described(record)} ({seconds:.1f} s)")

    def _has_patience(self) -> bool:
        history = self.progress.history
        waited = len(history) - best_of(history)["epoch"] if history else 0
        return self.patience is None or waited < max(self.patience, 1)

    def run(self) -> list[Record]:
        steps, history = self.progress.steps, self.progress.history
        if not history:
            self.folder.require_no_output()
        if steps:
            self.say(f"Resuming after {steps} batches, of {self._per_epoch} in an epoch.")
        elif self.validation is not None:
            self.progress = self.progress._replace(start=self._validated())
            self.say(f"Before training: {described(self.progress.start or {})}")
        if history and steps == len(history) * self._per_epoch:
            self._publish()
        if history and not self.folder.output.exists():
            raise Error(
                f"cannot resume: {str(self.folder.output)!r} held the best weights so far, and is "
                "gone. Put it back, or choose another name to start again."
            )
        while len(self.progress.history) < self.epochs and self._has_patience():
            self._epoch(len(self.progress.history) + 1)
        history, start = self.progress.history, self.progress.start
        best = best_of(history)
        if len(history) < self.epochs:
            self.say(f"Stopped early: validation has not improved since epoch {best['epoch']}.")
        if start and start["validation_loss"] < best["validation_loss"]:
            self.say("No epoch validates as well as the model did before. Try a lower --lr.")
        self.say(f"Wrote {self.folder.output}, with the weights of epoch {best['epoch']}.")
        return list(history)
