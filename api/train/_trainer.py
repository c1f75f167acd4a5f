"""A driver for a step file.

The Trainer keeps two sets of the state's arrays in the provider's memory. A step takes one and
writes into the other, and they trade places only if it succeeds, so a failed step changes nothing.
`in_place` gives that up for the optimizer's sums, of which it keeps one set.
"""

import functools
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ..builder.dtypes import Array
from ..builder.errors import DTypeError, Error
from ..runtime.device import DeviceArray
from ..runtime.errors import FeedError
from ..runtime.options import SessionOptions
from ._evaluation import EvaluationSession, evaluation_in, gains_from_constants
from ._files import PathLike, read_state, read_step, write_state
from ._lora.peft import write_peft_folder
from ._names import (
    ACCEPTED,
    FINITE,
    NEXT,
    PENDING,
    RATE,
    STEP_COUNT,
    UPDATE_COUNT,
    is_weight,
    weight_of_sum,
)
from ._optimizers import check_range
from ._resuming import fitted
from ._seeds import random_nodes
from ._session import StepSession, naming_bad_labels, open_step
from ._write_back import write_back

Batch: TypeAlias = Mapping[str, Any]
_MOST_LISTED = 5


@contextmanager
def progress_bar(
    title: str, total: int | None, shown: bool, done: int = 0, is_kept: bool = True
) -> Iterator[Callable[[float | None], None]]:
    """On a terminal, show a bar. The function that this yields moves it on, and shows a loss."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda loss: None
        return
    from rich import console, progress

    terminal = console.Console(stderr=True)
    columns = [
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}"),
    ]
    with progress.Progress(
        *columns,
        console=terminal,
        refresh_per_second=4,
        transient=not is_kept,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda loss: bar.update(
            task, advance=1, description="" if loss is None else f"loss {loss:.4g}"
        )


class Trainer:
    """Run a step file, and keep its state in the provider's memory between steps.

    Threads may share it: their steps run one at a time, and each sees a whole state.

    Args:
        step: the file that `save_step` wrote, or what that call returned.
        state: a state to resume from. The default is the first state, beside the step file.
        provider, device_id, threads, session_options: as in `og.Session`.
        in_place: saves memory by updating the optimizer's sums where they lie. If ONNX Runtime
            then fails in a step, they are spoilt: the weights stay good, but training cannot go on.

    Example:
        >>> g = og.Graph()
        >>> loss = og.sum(g.weight("w", np.float32([3])) * g.input("x", "float32", [1]))
        >>> step = og.train.save_step(g, "step.onnx", loss, "w", og.train.SGD(1))
        >>> trainer = og.train.Trainer(step)
        >>> float(trainer.step({"x": [2]})["loss"]), float(trainer.evaluate({"x": [2]})["loss"])
        (6.0, 2.0)
    """

    def __init__(
        self,
        step: PathLike,
        state: PathLike | None = None,
        provider: str = "auto",
        device_id: int = 0,
        *,
        threads: int | None = None,
        in_place: bool = False,
        session_options: SessionOptions | None = None,
    ) -> None:
        source, model = open_step(step)
        self._step = read_step(model, step)
        path = self._step.first_state if state is None else state
        header, arrays = read_state(path)
        arrays = fitted(header, arrays, self._step, path)
        if spoilt := _not_finite(arrays):
            warnings.warn(
                f"{os.fspath(path)!r} holds numbers that are not finite for {_listed(spoilt)}, "
                "which training cannot change. Resume from an earlier state.",
                stacklevel=2,
            )
        self._is_random = any(random_nodes(model.graph))
        # How often the step has run, accepted or not, if it draws random numbers.
        self._runs = (int(arrays[STEP_COUNT]) + header.other_runs) * self._is_random
        self._session = StepSession(
            source,
            self._runs,
            provider,
            device_id,
            threads=threads,
            session_options=session_options,
        )
        self._evaluation = evaluation_in(model)
        self._open_evaluation = functools.partial(
            EvaluationSession,
            source,
            provider=provider,
            device_id=device_id,
            threads=threads,
            session_options=session_options,
        )
        # Opened when it is first needed, and again after a step if the weights are built into it.
        self._evaluating: EvaluationSession | None = None
        self._is_built_in = False
        self._lock = threading.RLock()
        self._in_place, self._is_spoilt = in_place, False
        # Each step reads `_state` and writes `_next`, and then the two trade places.
        self._state: dict[str, DeviceArray] = {}
        self._next: dict[str, DeviceArray] = {}
        for name in self._step.layout:
            array = arrays.pop(name)
            own = self._state[name] = self._session.to_device(name, array)
            # A sum is read before it is written. The backward pass may read a weight late.
            is_shared = in_place and weight_of_sum(name) is not None
            self._next[name] = own if is_shared else self._session.to_device(name, array)
        # What `step` and `fit` feed unless they are given a rate. It is saved with the state.
        self.learning_rate: float = header.learning_rate
        self.provider: str = self._session.provider

    @property
    def steps(self) -> int:
        """How many steps the state has been through."""
        with self._lock:
            return int(self._state[STEP_COUNT].numpy())

    @property
    def updates(self) -> int:
        """How many of those steps have changed the weights: with `accumulate=4`, a quarter."""
        self._require_format_2("count its updates")
        with self._lock:
            return int(self._state[UPDATE_COUNT].numpy())

    def _require_format_2(self, purpose: str) -> None:
        if self._step.header.format_version == 1:
            raise Error(
                f"a step file of format 1 cannot {purpose}. Write the step again with save_step; "
                "your saved states open with it."
            )

    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights and running statistics, by their names in the model."""
        with self._lock:
            return {name: array.numpy() for name, array in self._state.items() if is_weight(name)}

    def _feeds(self, batch: Batch, rate: float) -> Mapping[str, Any]:
        if not isinstance(batch, Mapping):
            raise DTypeError(
                f"a batch maps input names to arrays, and {batch!r:.60} does not. Write it as in "
                "{'x': x, 'target': y}."
            )
        if own := [name for name in batch if name in self._state or name == RATE]:
            raise Error(f"the Trainer feeds {own[0]!r} itself. Leave it out of the batch.")
        return {**self._session.check({**batch, RATE: np.float32(rate)}), **self._state}

    def _run(self, feeds: Mapping[str, Any], into: Mapping[str, DeviceArray]) -> dict[str, Array]:
        self._runs += self._is_random
        return self._session.run_into(feeds, {NEXT + name: array for name, array in into.items()})

    def evaluate(self, batch: Batch) -> dict[str, Array]:
        """Run the forward pass alone, without dropout and with the stored statistics.

        Args:
            batch: An array for each of the step's batch inputs, by name.

        Returns:
            `loss`, and the `outputs` that the step was written with, by name. Nothing changes.
        """
        with self._lock:
            feeds = self._feeds(batch, 0)
            if self._evaluation is None:
                # The step file of an earlier release can only be run as a whole.
                outputs = self._run(feeds, {})
                return {n: array for n, array in outputs.items() if n not in (ACCEPTED, FINITE)}
            if self._evaluating is None:
                sizes = {
                    n: t.itemsize * math.prod(s)
                    for n, (t, s) in self._step.layout.items()
                    if is_weight(n)
                }
                self._is_built_in = self.provider == "cpu" and gains_from_constants(
                    self._evaluation, sizes
                )
                built_in = self.weights() if self._is_built_in else {}
                self._evaluating = self._open_evaluation(self._evaluation, built_in)
            with naming_bad_labels():
                return self._evaluating.run({n: feeds[n] for n in self._evaluating.input_names})

    def step(
        self, batch: Batch, learning_rate: float | None = None, *, update: bool = False
    ) -> dict[str, Array]:
        """Train on one batch.

        Args:
            batch: An array for each of the step's batch inputs, by name.
            learning_rate: The rate for this step. The default is the attribute of that name.
            update: With `accumulate`, update now with the batches so far and this one, even if
                they are too few. Use it for the last batch of a run.

        Returns:
            `loss`, as it was before the update, and any other outputs, by name.

        Raises:
            Error: The step failed, or the loss or a part of the next state is not finite. The
                state stays as it was, so you can go on with another batch (but see `in_place`).
        """
        rate = self.learning_rate if learning_rate is None else learning_rate
        check_range("learning_rate", rate)
        with self._lock:
            self._require_sound()
            feeds = self._feeds(batch, rate)
            if update and PENDING in feeds:
                self._require_format_2("update early")
                feeds = {**feeds, PENDING: np.array(self._step.settings.accumulate, np.int64)}
            if self._is_built_in:
                self._evaluating = None
            self._is_spoilt = self._in_place
            try:
                outputs = self._run(feeds, self._next)
            except FeedError:
                # The update waits for the loss, which this batch has made fail.
                self._is_spoilt &= self._step.header.format_version == 1
                raise
            self._require_finite(outputs)
            self._state, self._next, self._is_spoilt = self._next, self._state, False
        return outputs

    def _require_finite(self, outputs: dict[str, Array]) -> None:
        """Take the step's flags out of its outputs, and raise if they say that it was refused."""
        if ACCEPTED in outputs:
            self._is_spoilt, flags = False, outputs.pop(FINITE)
            if outputs.pop(ACCEPTED):
                return
            names = [name for name, flag in zip(self._state, flags, strict=True) if not flag]
        else:
            # A step file of format 1 does not look at its results.
            names = _not_finite({name: array.numpy() for name, array in self._next.items()})
        shown: dict[str, Array] = {
            name: outputs[name] for name in ("loss", "gradient_norm") if name in outputs
        }
        causes = [f"gave a {name} of {shown[name]}" for name in _not_finite(shown)[:1]]
        if names:
            causes.append(f"would leave numbers that are not finite for {_listed(names)}")
        if causes:
            raise Error(
                f"step {self.steps + 1} {' and '.join(causes)}, so it was not applied. Check the "
                "batch, or start again with a lower learning rate or a clip_norm. To find the node "
                "at fault, save the batch with numpy.savez and the state with `save`, and run "
                "`onnxgrad debug STEP --inputs BATCH --state STATE`."
            )

    def _require_sound(self) -> None:
        if self._is_spoilt:
            raise Error(
                "a step of this in_place Trainer failed, which spoilt the optimizer's sums. Keep "
                "the weights with write_model, or resume from a saved state."
            )

    def fit(
        self,
        batches: Iterable[Batch],
        learning_rate: float | Callable[[int], float] | None = None,
        *,
        total: int | None = None,
        progress: bool = True,
    ) -> list[float]:
        """Take a step for each batch, and return the losses.

        Args:
            learning_rate: a number, or a schedule: a function of `steps`, the steps taken so far.
            total: the number of batches, for the progress bar, if `batches` has no length.
            progress: whether to show that bar when stderr is a terminal.
        """
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            raise DTypeError(
                "fit takes many batches, in a list or another iterable. To repeat one, pass "
                "[batch] * steps."
            )
        if total is None and hasattr(batches, "__len__"):
            total = batches.__len__()
        losses = []
        with progress_bar("Training", total, progress) as advance:
            for batch in batches:
                with self._lock:
                    rate = learning_rate(self.steps) if callable(learning_rate) else learning_rate
                    losses.append(float(self.step(batch, rate)["loss"]))
                advance(losses[-1])
        return losses

    def save(self, path: PathLike) -> None:
        """Write the state, from which `Trainer(step, path)` goes on exactly."""
        self._save(path, "")

    def _save(self, path: PathLike, progress: str) -> None:
        check_range("learning_rate", self.learning_rate)
        with self._lock:
            self._require_sound()
            header = self._step.header._replace(
                learning_rate=float(self.learning_rate), other_runs=max(self._runs - self.steps, 0)
            )
            write_state(
                path, {name: array.numpy() for name, array in self._state.items()}, header, progress
            )

    def write_model(self, model: PathLike, path: PathLike) -> None:
        """Copy the inference model in the file `model` to `path`, with the trained weights.

        An adapter is merged into a float matrix, and put beside a quantised or tied one. If the
        trained graph calls several models, each file gets its own weights.

        Args:
            model: The file that the step was made from, another export of the same weights, or
                a file that this method has written. Any other is refused.
            path: The file to write, which may be `model` itself.
        """
        write_back(model, self.weights(), self._step, path)

    def write_adapter(
        self, folder: PathLike, *, root: str | None = None, model_type: str | None = None
    ) -> None:
        """Write the LoRA adapter for `peft.PeftModel.from_pretrained`.

        Args:
            root: if a wrapper was exported, the path in it of the module that peft will adapt.
                The default is the module that holds `lm_head`, or else the whole.
            model_type: For a file of onnxruntime-genai's builder, its family, such as "phi3". The
                default is the type in the `genai_config.json` that lay beside the model.

        Raises:
            ModelError: peft could not compute the trained model from any adapter.
        """
        parts = self._step.parts if root is None else self._step.parts._replace(root=root)
        write_peft_folder(folder, self.weights(), parts, model_type)

    def __repr__(self) -> str:
        return f"Trainer(steps={self.steps}, provider={self.provider!r})"


def _not_finite(arrays: Mapping[str, Array]) -> list[str]:
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]


def _listed(tensors: Iterable[str]) -> str:
    """The weights that these tensors of a state belong to."""
    names = list(dict.fromkeys(weight_of_sum(name) or name for name in tensors))
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more
