"""Factors of square matrices by Gaussian elimination, in O(n^3) time and O(n^2) memory.

ONNX cannot change a tensor in place, so no row is ever exchanged: a step clears the row of its
pivot, and gives its part of the factors as a row of the loop.
"""

import math
from typing import NamedTuple

from ....builder import ops
from ....builder.dtypes import DType
from ....builder.ir import sizes
from ....builder.ir.tensor import Tensor
from .sums import growing_product
from .triangular import blocks_of, cropped, padded, rows_at, solve_block, stepped, window, with_size


class LU(NamedTuple):
    """a[order] = lower @ upper, where `lower` has ones on its diagonal and `upper` the pivots."""

    lower: Tensor
    upper: Tensor
    pivots: Tensor
    order: Tensor


class LDU(NamedTuple):
    """a[rows][:, columns] = lower @ diag(pivots) @ upper, with the smallest pivots last."""

    lower: Tensor
    upper: Tensor
    pivots: Tensor
    rows: Tensor
    columns: Tensor


def parity(order: Tensor, dtype: DType) -> Tensor:
    """The sign of each permutation."""
    is_inverted = ops.triu(ops.expand_dims(order, -1) > ops.expand_dims(order, -2))
    return ops.astype(1 - ops.sum(is_inverted, (-2, -1)) % 2 * 2, dtype)


def _choose(sizes: Tensor, is_free: Tensor) -> tuple[Tensor, Tensor]:
    """The place of the largest free entry in each row vector, and what is free after it."""
    place = ops.argmax(ops.where(is_free, sizes, -1), -1, keepdims=True)
    return place, is_free ^ (ops.iota(sizes.shape[-1]) == place)


def _all_free(a: Tensor) -> Tensor:
    return ops.full([*a.shape[:-2], 1, a.shape[-1]], True)


def _column_at(a: Tensor, place: Tensor) -> Tensor:
    return rows_at(a, ops.squeeze(place, -1), -1)


def _divided(entries: Tensor, pivot: Tensor) -> Tensor:
    # The largest entry is 0 only if all are.
    return entries / ops.where(pivot == 0, 1, pivot)


def _unit_lower(multipliers: Tensor, order: Tensor) -> Tensor:
    """The lower factor, from a row of multipliers for each step."""
    n = order.shape[-1]
    step, place = ops.iota(n, 0, 2), ops.iota(n, 1, 2)
    ones = ops.astype(step == place, multipliers.dtype)
    return ops.where(step < place, rows_at(multipliers, order, -1), ones).mT


def _with_nan_of(multipliers: Tensor, pivots: Tensor) -> Tensor:
    # ArgMax may pass NaN over.
    has_nan = ops.isnan(ops.sum(multipliers, (-2, -1)))
    return ops.where(ops.expand_dims(has_nan, -1), math.nan, pivots)


def lu(a: Tensor) -> LU:
    """With partial pivoting. Columns are held as rows, and a panel of them is done at a time."""
    n = a.shape[-1]
    count, width = blocks_of(n)
    side = count * width

    def eliminate(index: Tensor, panel: Tensor, is_free: Tensor) -> list[Tensor]:
        here = ops.reshape(index, [1])
        column = ops.take(panel, here, -2)
        place, is_free = _choose(ops.abs(column), is_free)
        row = _column_at(panel, place)
        pivot = ops.take(row, here, -2)
        multipliers = _divided(column, pivot)
        return [panel - row * multipliers, is_free, multipliers, pivot, place]

    def factor_panel(index: Tensor, rest: Tensor, is_free: Tensor) -> list[Tensor]:
        start = ops.as_size(index) * width
        rest = with_size(rest, side - start, side)
        panel = ops.where(is_free, ops.narrow(rest, -2, 0, width), 0)
        (_, is_free), (multipliers, pivots, places) = stepped(width, eliminate, panel, is_free)
        order = ops.squeeze(places, -1)
        upper = solve_block(_unit_lower(multipliers, order), rows_at(rest, order, -1).mT)
        later, beside = (ops.narrow(x, -2, width, side - start - width) for x in (rest, upper.mT))
        upper = ops.embed_axes(upper, {a.ndim - 1: (start, side, 1)})
        return [later - beside @ multipliers, is_free, multipliers, upper, pivots, places]

    whole = padded(a.mT, side)
    _, made = stepped(count, factor_panel, whole, _all_free(whole), changing=[-2])
    multipliers, upper, *columns = made
    multipliers, upper = cropped(multipliers, n), cropped(upper, n)
    pivots, order = (ops.narrow(ops.squeeze(column, -1), -1, 0, n) for column in columns)
    pivots = _with_nan_of(multipliers, pivots)
    on_diagonal = ops.iota(n, 0, 2) == ops.iota(n, 1, 2)
    upper = ops.where(on_diagonal, ops.expand_dims(pivots, -1), ops.triu(upper))
    return LU(_unit_lower(multipliers, order), upper, pivots, order)


def ldu(a: Tensor) -> LDU:
    """With complete pivoting, which shows the rank and keeps both triangles well conditioned."""

    def eliminate(index: Tensor, rest: Tensor, free_rows: Tensor, free: Tensor) -> list[Tensor]:
        i, rows_left = _choose(ops.max(ops.abs(rest), -1, keepdims=True).mT, free_rows)
        row = rows_at(rest, ops.squeeze(i, -1))
        j, columns_left = _choose(ops.abs(row), free)
        pivot = _column_at(row, j)
        column, row = ops.where(free_rows, _column_at(rest, j).mT, 0), _divided(row, pivot)
        made = [_divided(column, pivot), row, pivot, i, j]
        return [rest - column.mT * row, rows_left, columns_left, *made]

    _, (left, right, *others) = stepped(a.shape[-1], eliminate, a, _all_free(a), _all_free(a))
    pivots, rows, columns = (ops.squeeze(each, -1) for each in others)
    pivots = _with_nan_of(left + right, pivots)
    return LDU(_unit_lower(left, rows), _unit_lower(right, columns).mT, pivots, rows, columns)


def cholesky(a: Tensor) -> Tensor:
    """Columns are held as rows. A step finds a block of them from the parts of the earlier ones
    that lie below, and only its square on the diagonal goes column by column."""
    n = a.shape[-1]
    count, width = blocks_of(n)

    def eliminate(index: Tensor, square: Tensor) -> list[Tensor]:
        here = ops.reshape(index, [1])
        column = ops.take(square, here, -2)
        column = column / ops.sqrt(ops.take(column, here, -1))
        return [square - column.mT * column, column]

    def factor_panel(block: Tensor, earlier: Tensor) -> list[Tensor]:
        start = ops.as_size(block) * width
        rows = sizes.minimum(width, n - start)
        earlier, left = with_size(earlier, start, n - start), n - start - rows
        beside, below = window(earlier, 0, start, 0, rows), window(earlier, 0, start, rows, left)
        square = window(a, start, rows, start, rows).mT - growing_product(beside.mT, beside)
        _, (square,) = stepped(width, eliminate, padded(ops.triu(square), width))
        square = cropped(ops.triu(square), rows)
        rest = solve_block(
            square.mT,
            window(a, start + rows, left, start, rows).mT - growing_product(beside.mT, below),
        )
        places = {a.ndim - 2: (0, width, 1), a.ndim - 1: (start, n, 1)}
        columns = ops.embed_axes(ops.concatenate([square, rest], -1), places)
        return [ops.concatenate([below, rest], -2), columns]

    _, (columns,) = stepped(count, factor_panel, window(a, 0, 0, 0, n), changing=[-2, -1])
    return cropped(columns, n).mT
