"""Eliminations written out for matrices of a few rows, with the batch as the last axis.

MatMul takes 100 ns for each matrix, however small. Here each node works on one entry or one row of
all the matrices at once, and rows are exchanged under a mask.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir.sizes import Shape, product
from ....builder.ir.tensor import Tensor


def _rows(a: Tensor) -> list[Tensor]:
    """Each as `[column, batch]`, or as `[column]` if there is one matrix."""
    count, (n, width) = product(a.shape[:-2]), a.shape[-2:]
    # A transpose of higher rank would be pushed past the arithmetic by ONNX Runtime.
    flat = ops.transpose(ops.reshape(a, [count, n * width]))
    return list(ops.reshape(flat, [n, width] if count == 1 else [n, width, count]))


def _matrices(parts: Sequence[Tensor], shape: Shape) -> Tensor:
    """From their entries in order, which are the rows of `parts`."""
    flat = ops.reshape(ops.concatenate(parts), [product(shape[-2:]), product(shape[:-2])])
    return ops.reshape(ops.transpose(flat), shape)


def _exchanged(is_larger: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # Exact for finite entries, and three times as quick as Where. An inf ends as NaN either way.
    return a * (1 - is_larger) + b * is_larger, a * is_larger + b * (1 - is_larger)


class _Step(NamedTuple):
    """The elimination of one column, with an entry in each list for each row below the pivot."""

    exchanges: list[Tensor]
    multipliers: list[Tensor]
    # The row of the upper factor, from its pivot on.
    upper: Tensor


def _eliminated(a: Tensor) -> list[_Step]:
    """With partial pivoting. Equal nodes are merged, so all functions of `a` share the work."""
    steps, rows = [], _rows(a)
    while rows:
        (top, *rows), exchanges = rows, []
        for i, row in enumerate(rows):
            exchanges.append(ops.astype(ops.abs(top[:1]) < ops.abs(row[:1]), a.dtype))
            top, rows[i] = _exchanged(exchanges[-1], top, row)
        # The largest entry is 0 only if all are.
        pivot = top[:1] + ops.astype(top[:1] == 0, a.dtype)
        steps.append(_Step(exchanges, [row[:1] / pivot for row in rows], top))
        rows = [row[1:] - m * top[1:] for row, m in zip(rows, steps[-1].multipliers, strict=True)]
    return steps


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x with a @ x = b, where b has the batch of x."""
    steps, rows = _eliminated(ops.broadcast_to(a, b.shape[:-2] + a.shape[-2:])), _rows(b)
    for j, (exchanges, multipliers, _) in enumerate(steps):
        for i, is_larger in enumerate(exchanges, j + 1):
            rows[j], rows[i] = _exchanged(is_larger, rows[j], rows[i])
        for i, multiplier in enumerate(multipliers, j + 1):
            rows[i] = rows[i] - multiplier * rows[j]
    for j, (_, _, upper) in reversed(list(enumerate(steps))):
        known = (upper[i : i + 1] * row for i, row in enumerate(rows[j + 1 :], 1))
        rows[j] = functools.reduce(P.Sub, known, rows[j]) / upper[:1]
    return _matrices(rows, b.shape)


def magnitudes(a: Tensor) -> list[Tensor]:
    """Those of the pivots, each in the shape of the batch."""
    return [ops.reshape(ops.abs(step.upper[:1]), a.shape[:-2]) for step in _eliminated(a)]


def det_sign(a: Tensor) -> Tensor:
    steps = _eliminated(a)
    signs = [ops.sign(step.upper[:1]) for step in steps]
    signs += [1 - each - each for step in steps for each in step.exchanges]
    return ops.reshape(functools.reduce(P.Mul, signs), a.shape[:-2])


def det(a: Tensor) -> Tensor:
    """The largest pivot times the smallest, and so on, so that no partial product overflows."""
    left = magnitudes(a)
    while len(left) > 1:
        largest, smallest, *left = left
        if left:
            largest, smallest = ops.maximum(largest, smallest), ops.minimum(largest, smallest)
        for i, each in enumerate(left):
            largest, each = ops.maximum(largest, each), ops.minimum(largest, each)
            smallest, left[i] = ops.minimum(smallest, each), ops.maximum(smallest, each)
        left.append(largest * smallest)
    return left[0] * det_sign(a)


def cholesky(a: Tensor) -> Tensor:
    rows, factor = _rows(a), list[list[Tensor]]()
    for i, row in enumerate(rows):
        factor.append([])
        for j in range(i + 1):
            known = map(P.Mul, factor[i], factor[j][:j])
            rest = functools.reduce(P.Sub, known, row[j : j + 1])
            # On the diagonal, 0 / 0 makes a singular matrix NaN too.
            factor[i].append(rest / (ops.sqrt(rest) if i == j else factor[j][j]))
    zero = ops.zeros_like(factor[0][0])
    return _matrices([x for row in factor for x in row + [zero] * (len(rows) - len(row))], a.shape)
