"""Householder's reflections and Jacobi's rotations, on many float64 matrices at once.

Matrices are held as `[column, row, batch]`. With the batch last, every step is a few elementwise
operators on long runs, however small the matrices are. Their entries must be at most about 1.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ....builder import ops
from ....builder.dtypes import FLOAT64
from ....builder.ir import sizes
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from ....builder.ops import where

# Up to this size the steps are written out one by one, which saves the masks and the gathers.
_MOST_WRITTEN_OUT = 6
# Random matrices of 200 rows take about 10, and those graded over 100 decades about 45.
MOST_SWEEPS = 150
_EPSILON = 2.0**-52
# A square below this counts as 0. It is large enough that nothing near it underflows.
_NEGLIGIBLE = 1e-280

_Sweep = Callable[..., tuple[list[Tensor], Tensor]]


def is_small(n: Dim) -> bool:
    return isinstance(n, int) and 0 < n <= _MOST_WRITTEN_OUT


def _identity(columns: Dim, rows: Dim, count: Dim) -> Tensor:
    return ops.broadcast_to(ops.eye(columns, rows, FLOAT64)[..., None], [columns, rows, count])


def _reflected(x: Tensor, normal: Tensor, scaled: Tensor) -> Tensor:
    return x - ops.sum(x * normal, 1, keepdims=True) * scaled


def householder(x: Tensor, width: Dim) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q, and R with rounding errors below its diagonal."""
    n, m, count = x.shape
    steps, row = sizes.maximum(sizes.minimum(m - 1, n), 0), ops.iota(m, 0, 2)

    def reflect(j: Tensor, x: Tensor) -> list[Tensor]:
        column = ops.take(x, j, 0)
        head, tail = ops.take(column, j, 0), column * ops.astype(row > j, FLOAT64)
        squares = ops.sum(tail * tail, 0)
        # As in LAPACK, the head changes its sign, unless there is nothing under it.
        length = ops.sqrt(head * head + squares) * ops.sign(ops.sign(head) + 0.5)
        normal = tail + ops.astype(row == j, FLOAT64) * (head + length)
        scaled = normal * where(squares > _NEGLIGIBLE, 1 / (length * (head + length)), 0)
        return [_reflected(x, normal, scaled), normal, scaled]

    q = _identity(width, m, count)
    if isinstance(steps, int) and steps <= _MOST_WRITTEN_OUT:
        mirrors = []
        for j in range(steps):
            x, *mirror = reflect(ops.constant(j), x)
            mirrors.append(mirror)
        for mirror in reversed(mirrors):
            q = _reflected(q, *mirror)
        return q, x
    (x,), stacked = ops.counted_loop(steps, reflect, [x])

    def undo(index: Tensor, q: Tensor) -> list[Tensor]:
        return [_reflected(q, *(ops.take(each, steps - 1 - index, 0) for each in stacked))]

    return ops.fori_loop(steps, undo, [q])[0], x


def _excess(first: Tensor, second: Tensor, off: Tensor, tolerance: Any) -> Tensor:
    """Whether an entry off the diagonal matters beside its two on it. For NaN it does not."""
    return ops.greater(off * off, ops.abs(first * second) * tolerance + _NEGLIGIBLE)


def _tangent(first: Tensor, second: Tensor, off: Tensor, tolerance: Any, side: Any = 0.5) -> Tensor:
    """Of the smaller angle that clears `off`. For a diagonal of equals, `side` chooses its sign."""
    # Turning by noise would undo other work, and squaring it again and again would underflow.
    off = off * ops.astype(_excess(first, second, off, tolerance), FLOAT64)
    half = (first - second) * 0.5
    radius = ops.sqrt(half * half + off * off + _NEGLIGIBLE * _EPSILON)
    return ops.divide(off, half + radius * ops.sign(ops.sign(half) + side))


def _cosine_and_sine(tangent: Tensor) -> tuple[Tensor, Tensor]:
    cosine = 1 / ops.sqrt(tangent * tangent + 1)
    return cosine, tangent * cosine


def _turned(x: Tensor, y: Tensor, cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
    return x * cosine + y * sine, y * cosine - x * sine


def _until_converged(sweep: _Sweep, state: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    """`sweep` gives the next state and which matrices need more. Both are returned at the end."""

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        after, is_open = sweep(*state[:-1])
        pairs = zip([*after, is_open], state, strict=True)
        return [ops.any(is_open), *(ops.assume_shape(new, old.dims) for new, old in pairs)]

    is_open = ops.zeros(state[0].shape[-1:], bool)
    *final, is_open = ops.general_loop(MOST_SWEEPS, True, [*state, is_open], step)[0]
    return final, is_open


def _in_rounds(n: Dim, turn: Callable[..., list[Tensor]], state: Sequence[Tensor]) -> list[Tensor]:
    """One sweep, as a round-robin tournament: `turn` gets each column's partner, or itself."""
    rounds = sizes.maximum(n - 1 + n % 2, 1)
    number, own = ops.iota(rounds, 0, 2), ops.iota(n)
    # For an even n, the last column meets the one that would sit out.
    left_out = number + (n - rounds) * (rounds - number)
    partners = where(own == number, left_out, (2 * number + rounds - own) % rounds)
    partners = where(own == rounds, number, partners)
    sides = ops.astype(ops.sign(partners - own), FLOAT64)[..., None]

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        return turn(partners[index], sides[index], *state)

    return list(ops.fori_loop(rounds, step, state))


def _turned_with(x: Tensor, others: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    return x * cosine[:, None] + others * sine[:, None]


def diagonal_of(x: Tensor) -> Tensor:
    n, m, count = x.shape
    return ops.take(ops.reshape(x, [n * m, count]), ops.iota(sizes.minimum(n, m)) * (m + 1), 0)


def diagonalized(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues and eigenvectors of symmetric matrices, and which did not converge."""
    n, _, count = a.shape
    if is_small(n):
        return _diagonalized_by_entries(a, int(n))
    own, tolerance = ops.iota(n), _EPSILON**2

    def turn(partner: Tensor, side: Tensor, a: Tensor, v: Tensor) -> list[Tensor]:
        # Both columns of a pair use one entry, as rounding leaves the matrix not quite symmetric.
        places = ops.minimum(own, partner) * n + ops.maximum(own, partner)
        off, d = ops.take(ops.reshape(a, [n * n, count]), places, 0) * abs(side), diagonal_of(a)
        angle = _cosine_and_sine(_tangent(d, d[partner], off, tolerance, side * 0.5 + 0.25))
        a = ops.swapaxes(_turned_with(a, a[partner], *angle), 0, 1)
        is_kept = (partner[:, None] != own) | (partner == own)
        a = _turned_with(a, a[partner], *angle) * ops.astype(is_kept, FLOAT64)[..., None]
        return [a, _turned_with(v, v[partner], *angle)]

    def sweep(a: Tensor, v: Tensor) -> tuple[list[Tensor], Tensor]:
        a, v = _in_rounds(n, turn, [a, v])
        a, d = (a + ops.swapaxes(a, 0, 1)) * 0.5, diagonal_of(a)
        off = a * (1 - ops.eye(n, dtype=FLOAT64))[..., None]
        return [a, v], ops.any(_excess(d[:, None], d, off, tolerance), (0, 1))

    (a, v), failed = _until_converged(sweep, [a, _identity(n, n, count)])
    return diagonal_of(a), v, failed


def _diagonalized_by_entries(a: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    pairs, tolerance = list(itertools.combinations(range(n), 2)), _EPSILON**2
    zero = ops.zeros(a.shape[2:], FLOAT64)

    def sweep(*state: Tensor) -> tuple[list[Tensor], Tensor]:
        d, v = list(state[:n]), list(state[n : 2 * n])
        off = dict(zip(map(frozenset, pairs), state[2 * n :], strict=True))
        for p, q in pairs:
            entry = off[frozenset((p, q))]
            tangent = _tangent(d[p], d[q], entry, tolerance)
            angle, moved = _cosine_and_sine(tangent), tangent * entry
            d[p], d[q], off[frozenset((p, q))] = d[p] + moved, d[q] - moved, zero
            v[p], v[q] = _turned(v[p], v[q], *angle)
            for other in sorted(set(range(n)) - {p, q}):
                one, two = frozenset((other, p)), frozenset((other, q))
                off[one], off[two] = _turned(off[one], off[two], *angle)
        is_open = ops.zeros(zero.shape, bool)
        for p, q in pairs[:-1]:
            is_open = is_open | _excess(d[p], d[q], off[frozenset((p, q))], tolerance)
        return [*d, *v, *off.values()], is_open

    entries = [a[i][i] for i in range(n)], [a[p][q] for p, q in pairs]
    state, failed = _until_converged(
        sweep, [*entries[0], *_identity(n, n, a.shape[2]), *entries[1]]
    )
    return ops.stack(state[:n]), ops.stack(state[n : 2 * n]), failed


def orthogonalized(x: Tensor) -> tuple[Tensor, Tensor]:
    """x times the rotation that makes its columns orthogonal, and which did not converge."""
    n, m, _ = x.shape
    # A product of m terms has about this much rounding, squared.
    tolerance = ops.astype(4 * m, FLOAT64) * _EPSILON**2

    def by_columns(*state: Tensor) -> tuple[list[Tensor], Tensor]:
        columns, squares = list(state[: int(n)]), list(state[int(n) :])
        pairs, is_open = list(itertools.combinations(range(n), 2)), ops.zeros(x.shape[2:], bool)
        for p, q in pairs:
            off = ops.sum(columns[p] * columns[q], 0)
            tangent = _tangent(squares[p], squares[q], off, tolerance)
            columns[p], columns[q] = _turned(columns[p], columns[q], *_cosine_and_sine(tangent))
            squares[p], squares[q] = squares[p] + tangent * off, squares[q] - tangent * off
        # Those updates may cancel, so each sweep ends with new sums.
        squares = [ops.sum(column * column, 0) for column in columns]
        for p, q in pairs:
            off = ops.sum(columns[p] * columns[q], 0)
            is_open = is_open | _excess(squares[p], squares[q], off, tolerance)
        return columns + squares, is_open

    def turn(partner: Tensor, side: Tensor, x: Tensor, turns: Tensor) -> list[Tensor]:
        others, squares = x[partner], ops.sum(x * x, 1)
        entries = squares, squares[partner], ops.sum(x * others, 1) * abs(side), tolerance
        angle = _cosine_and_sine(_tangent(*entries, side * 0.5 + 0.25))
        return [_turned_with(x, others, *angle), turns | _excess(*entries)]

    def by_rounds(x: Tensor) -> tuple[list[Tensor], Tensor]:
        x, turns = _in_rounds(n, turn, [x, ops.zeros([n, x.shape[2]], bool)])
        return [x], ops.any(turns, 0)

    if is_small(n):
        state, failed = _until_converged(by_columns, [*x, *ops.sum(x * x, 1)])
        return ops.stack(state[: int(n)]), failed
    (x,), failed = _until_converged(by_rounds, [x])
    return x, failed
