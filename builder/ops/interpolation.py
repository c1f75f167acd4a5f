"""Piecewise linear functions, and the bisection that finds the piece."""

from collections.abc import Callable

from ..dtypes import INT64
from ..errors import ShapeError
from ..ir.tensor import Tensor
from .arithmetic import equal, less_equal, minimum, where, widened
from .control import fori_loop
from .creation import zeros_like
from .gather import take
from .operands import Operand, as_float, as_tensor, astype, common
from .reductions import doublings
from .shaping import checked_shape


def count_leading(
    points: Tensor, x: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """By bisection, for each element of x, how many of the sorted points precede it."""
    length = points.shape[0]

    def advance(found: Tensor, reach: Tensor | int) -> Tensor:
        tried = minimum(found + reach, length)
        return where(precedes(take(points, tried - 1, 0), x), tried, found)

    found = zeros_like(x, INT64)
    if isinstance(length, int):
        for exponent in reversed(range(length.bit_length())):
            found = advance(found, 2**exponent)
        return found
    reaches, rounds = doublings(length + 1)
    return fori_loop(rounds, lambda i, found: [advance(found, reaches[rounds - 1 - i])], [found])[0]


def interp(
    x: Operand, xp: Operand, fp: Operand, left: Operand | None = None, right: Operand | None = None
) -> Tensor:
    """Interpolate linearly between the points `(xp, fp)`, like `numpy.interp`.

    `xp` must not fall. Beyond the points the result is `left` or `right`, by default the nearest of
    `fp`. At a point, the derivative is that of the next piece, and at the last point that of the
    last piece.
    """
    given = [as_float(each, "interp") for each in common(x, xp, fp)]
    x, xp, fp = map(widened, given)
    if xp.ndim != 1 or xp.size == 0:
        raise ShapeError(
            f"xp of interp must be a vector of one or more points, not {xp!r}. To interpolate in a "
            "batch of tables, use og.vmap."
        )
    fp, last = checked_shape(fp, xp.shape, "fp of interp"), xp.shape[0] - 1
    low = count_leading(xp[1:-1], x, less_equal)
    high = minimum(low + 1, last)
    start, width = take(xp, low, 0), take(xp, high, 0) - take(xp, low, 0)
    is_before, is_after, is_step = x < xp[0], x > xp[-1], equal(width, 0)
    passed = where(is_before | is_after, 0, x - start)
    share = where(is_step, passed + 1, passed / where(is_step, 1, width))
    inside = take(fp, low, 0) + share * (take(fp, high, 0) - take(fp, low, 0))
    before = fp[0] if left is None else widened(as_tensor(left, x.dtype))
    after = fp[-1] if right is None else widened(as_tensor(right, x.dtype))
    return astype(where(is_before, before, where(is_after, after, inside)), given[0].dtype)
