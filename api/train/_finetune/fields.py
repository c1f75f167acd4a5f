"""From the cells of a column to an array that the model takes, or to what is wrong with a cell."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...builder.dtypes import Array, DType, is_float
from .._losses import IGNORED
from .rows import CellError

_TRUTHS = {"true": 1, "false": 0}


class Field(NamedTuple):
    """An input of the step."""

    name: str
    dtype: DType
    # Of one row, with None for a size that may vary.
    shape: tuple[int | None, ...]
    # What fills up a row that is shorter than the others, or None if nothing may.
    padding: float | None = None
    # The range of its numbers, and what a message calls one of them.
    limits: tuple[float, float] = (-math.inf, math.inf)
    kind: str = "number"


def shown(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def as_numbers(cell: Any) -> Array:
    """Read a number, an array, or the text of either. Raises a ValueError that says why not."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise ValueError("is empty. Fill it in, or remove the row.")
    with suppress(ValueError, TypeError):
        if isinstance(cell, str):
            text = cell.strip()
            return np.array(
                json.loads(text) if text[0] == "[" else _TRUTHS.get(text.lower(), text), float
            )
        array = np.asarray(cell)
        return array.astype(float) if array.dtype.kind in "OSU" else array
    raise ValueError(
        f"is {cell!r:.60}, which is no number and no rectangular array. Write numbers plainly, as "
        "in 1234.5."
    )


def _shaped(rows: Array, field: Field) -> Array:
    """Axes of size 1 may be missing or added, and a flat row fills a shape that is fixed."""
    own, wanted = rows.shape[1:], field.shape
    if len(own) == len(wanted) and all(b in (a, None) for a, b in zip(own, wanted, strict=True)):
        return rows
    fixed = [size for size in wanted if size is not None]
    squeezed = [size for size in own if size != 1]
    fits = squeezed == [size for size in fixed if size != 1] or own == (math.prod(fixed),)
    if fits and len(fixed) == len(wanted):
        return rows.reshape(len(rows), *fixed)
    if len(own) > len(wanted) and own[0] == 1:
        with suppress(ValueError):
            return _shaped(rows[:, 0], field)
    raise ValueError(
        f"has the shape {shown(own)}, and the model takes {shown(wanted)} for each row. Reshape it."
    )


def _converted(rows: Array, field: Field) -> Array:
    rows = _shaped(rows, field)
    with np.errstate(all="ignore"):
        result = rows.astype(field.dtype, copy=False)
        is_bad = ~np.isfinite(result) if is_float(field.dtype) else result != rows
    if is_bad.any():
        wanted = "be finite" if is_float(field.dtype) else "be whole"
        raise ValueError(
            f"holds {rows[is_bad].flat[0]}, and each {field.kind} must {wanted} and fit "
            f"{field.dtype}. Correct it, or remove the row."
        )
    low, high = field.limits
    if math.isfinite(high):
        is_bad = ((result < low) | (result > high)) & (result != field.padding)
        if is_bad.any():
            left_out = ", or -100 to leave it out" * (field.padding == IGNORED)
            raise ValueError(
                f"holds the {field.kind} {result[is_bad].flat[0]}, which is out of range. Use "
                f"{low} to {high}{left_out}."
            )
    return result


def _padded(rows: list[Array], field: Field, column: str) -> Array:
    largest = np.max([row.shape for row in rows], 0)
    if field.padding is None:
        other = next(i for i, row in enumerate(rows) if row.shape != rows[0].shape)
        raise CellError(
            other,
            column,
            f"has the shape {shown(rows[other].shape)}, and another row has "
            f"{shown(rows[0].shape)}. The model has no attention_mask to hide padding. Give the "
            "rows one shape, or use --batch-size 1 with --accumulate.",
        )
    batch = np.full((len(rows), *largest), field.padding, field.dtype)
    for place, row in zip(batch, rows, strict=True):
        place[tuple(map(slice, row.shape))] = row
    return batch


def stacked(cells: Any, field: Field, column: str) -> Array:
    """Join the cells of some rows into a batch."""
    if field.dtype.kind == "O":
        return np.array(cells, object).reshape(len(cells), *(n or -1 for n in field.shape))
    with suppress(ValueError, TypeError):
        return _converted(as_numbers(cells), field)
    rows = []
    for position, cell in enumerate(cells):
        try:
            rows.append(_converted(as_numbers(cell)[None], field)[0])
        except ValueError as error:
            raise CellError(position, column, str(error)) from None
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else _padded(rows, field, column)
