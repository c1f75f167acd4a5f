"""Fitting a saved state to a step, which may have other options or a later format.

A state fits if it has the model's fingerprint and exactly the step's arrays. One that was saved
right after an update holds no pending gradients, so it suits a step with any `accumulate`. Format 1
did not count updates. Their number is worked out from the steps and from Adam's sums.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..builder.dtypes import Array
from ..builder.errors import ModelError
from ._files import Header, PathLike, Step
from ._names import OPTIMIZER, PENDING, SHARES, STEP_COUNT, UPDATE_COUNT, is_unapplied, is_weight


def _updates_of_format_1(arrays: Mapping[str, Array], step: Step, path: PathLike) -> int:
    """Format 1 counted only steps, and did not say how many of them made an update."""
    pending = int(arrays.get(PENDING, 0))
    applied = int(arrays[STEP_COUNT]) - pending
    if PENDING not in arrays or applied <= 0:
        return max(applied, 0)
    small = [n for n in range(1, math.isqrt(applied) + 1) if applied % n == 0]
    sizes = {n for n in (*small, *(applied // n for n in small)) if n > max(pending, 1)}
    if (beta := step.settings.beta2) and OPTIMIZER + "count2" in arrays:
        # Adam adds up powers of beta2, one for each update.
        found = float(arrays[OPTIMIZER + "count2"]) * (1 - beta)
        fitting = {
            n for n in sizes if math.isclose(found, 1 - beta ** (applied // n), rel_tol=1e-3)
        }
        sizes = fitting or sizes
    if len(sizes) == 1:
        return applied // sizes.pop()
    if step.settings.accumulate not in sizes and step.settings.has_schedule:
        raise ModelError(
            f"cannot go on with the schedule from {os.fspath(path)!r}: the state has format 1, "
            f"which does not say how many updates its {applied} steps made. Open it once with a "
            "step that has the `accumulate` it was trained with, and save it again."
        )
    return applied // step.settings.accumulate


def _upgraded(arrays: dict[str, Array], step: Step, path: PathLike) -> dict[str, Array]:
    """A state of format 1 in format 2."""
    added = {UPDATE_COUNT: np.array(_updates_of_format_1(arrays, step, path), np.int64)}
    if PENDING in arrays and SHARES in step.layout:
        added |= {n: np.zeros(s, t) for n, (t, s) in step.layout.items() if is_unapplied(n)}
        # Its batches' counts are lost. With no unit, each weighs as much as the next batch will.
        added[SHARES] += arrays[PENDING]
    return added | arrays


def _difference(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    if PENDING in found and PENDING not in wanted:
        return "it holds accumulated gradients, which this step would drop"
    for name, (dtype, shape) in wanted.items():
        if name not in found:
            return f"it lacks {name!r}"
        if found[name] != (dtype, shape):
            own_dtype, own_shape = found[name]
            return f"its {name!r} is {own_dtype} {list(own_shape)}, not {dtype} {list(shape)}"
    for name in sorted(found.keys() - wanted.keys()):
        return f"this step has no {name!r}" + " (`trainable` can name it in full)" * is_weight(name)
    return "its model has other operators or other frozen weights"


def fitted(
    header: Header, arrays: dict[str, Array], step: Step, path: PathLike
) -> dict[str, Array]:
    """The arrays of the state at `path` as `step` takes them."""
    counters = [arrays.get(name) for name in (STEP_COUNT, PENDING, OPTIMIZER + "count2")]
    if counters[0] is None or any(each is not None and each.ndim for each in counters):
        raise ModelError(
            f"{os.fspath(path)!r} is damaged: it does not count its steps. Use an earlier copy of "
            "it."
        )
    if header.format_version < step.header.format_version and header.model == step.header.model:
        arrays = _upgraded(arrays, step, path)
    if PENDING not in arrays or not arrays[PENDING].any():
        # Right after an update, a state suits steps both with and without `accumulate`.
        arrays = {name: array for name, array in arrays.items() if not is_unapplied(name)}
        arrays |= {n: np.zeros(s, t) for n, (t, s) in step.layout.items() if is_unapplied(n)}
    found = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    if found != step.layout or header.model != step.header.model:
        raise ModelError(
            f"{os.fspath(path)!r} is the state of another step: "
            f"{_difference(found, step.layout)}. Use the step file that it was saved with."
        )
    return arrays
