"""Reductions and running sums."""

import builtins
import math
from collections.abc import Callable

from .. import primitives as P
from ..dtypes import BOOL, INT32, INT64
from ..ir import sizes
from ..ir.node import Primitive
from ..ir.sizes import Dim, Shape, product
from ..ir.tensor import Tensor, UnknownShape
from .arithmetic import (
    exp,
    isinf,
    log,
    logaddexp,
    maximum,
    multiply,
    sqrt,
    stop_gradient,
    where,
    widened,
)
from .control import fori_loop
from .creation import iota
from .gather import take
from .operands import Axes, Operand, as_axes, as_axis, as_bool, as_float, as_tensor, astype
from .shaping import assume_shape, flatten, reshape


def _axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    # As in NumPy, a scalar accepts axis 0 and -1.
    return () if x.ndim == 0 and axis in (0, -1) else tuple(sorted(as_axes(axis, x.ndim)))


def _dropping(kept: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return (
        kept if keepdims else reshape(kept, [n for i, n in enumerate(kept.shape) if i not in axes])
    )


def _reduce(op: Primitive, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    x = astype(x, INT64) if x.dtype == BOOL else x
    if not x.has_rank and axis is None and not keepdims:
        x = flatten(x)
    axes = _axes(x, axis)
    needed = tuple(axis for axis in axes if x.shape[axis] != 1)
    return _dropping(op(x, axes=needed) if needed else x, axes, keepdims)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Add up the elements over `axis`, or over all axes, like `numpy.sum`."""
    return _reduce(P.ReduceSum, x, axis, keepdims)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Multiply the elements over `axis`, like `numpy.prod`. The derivatives are exact at zeros."""
    return _reduce(P.ReduceProd, x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Find the largest element over `axis`, like `numpy.max`. Ties share the gradient evenly."""
    x = as_tensor(x)
    return astype(_reduce(P.ReduceMax, x, axis, keepdims), x.dtype)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Find the smallest element over `axis`, like `numpy.min`. Ties share the gradient evenly."""
    x = as_tensor(x)
    return astype(_reduce(P.ReduceMin, x, axis, keepdims), x.dtype)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Tell whether any element over `axis` is true, like `numpy.any`."""
    return sum(astype(as_bool(x, "any"), INT32), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Tell whether all elements over `axis` are true, like `numpy.all`."""
    return ~any(~as_bool(x, "all"), axis, keepdims)


def _count(x: Tensor, axis: Axes) -> Dim:
    return product(x.shape[i] for i in _axes(x, axis))


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute the mean over `axis`, or over all axes, like `numpy.mean`."""
    x = as_float(x, "mean")
    return astype(sum(widened(x), axis, keepdims) / _count(x, axis), x.dtype)


def var(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Compute the variance over `axis`, like `numpy.var`. The divisor is the count less `ddof`."""
    x = as_float(x, "var")
    centred = widened(x) - mean(widened(x), axis, keepdims=True)
    return astype(sum(centred * centred, axis, keepdims) / (_count(x, axis) - ddof), x.dtype)


def std(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Compute the standard deviation over `axis`, like `numpy.std`.

    Where all elements are equal, its gradient is 0 and its Hessian is NaN.
    """
    return sqrt(var(x, axis, ddof, keepdims))


def norm(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute the Euclidean norm, `sqrt(sum(x * x))`, over some axes.

    At 0 its gradient is 0 and its Hessian is NaN. For other norms, use `numpy.linalg.norm`.

    Args:
        x: A float Tensor or array.
        axis: An axis or a list of them. The default is all axes.
        keepdims: If true, those axes stay with size 1.

    Returns:
        A Tensor with the other axes of `x`.

    Example:
        >>> og.norm([[3.0, 4.0], [0.0, 1.0]], axis=1).tolist()
        [5.0, 1.0]
    """
    x = as_float(x, "norm")
    wide = widened(x)
    return astype(sqrt(sum(wide * wide, axis, keepdims)), x.dtype)


def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute `log(sum(exp(x)))` without overflow, like `scipy.special.logsumexp`.

    Args:
        x: A float Tensor or array.
        axis: An axis or a list of them. The default is all axes.
        keepdims: If true, those axes stay with size 1.

    Returns:
        A Tensor with the other axes of `x`.

    Example:
        >>> round(float(og.logsumexp([1000.0, 1000.0])), 3)
        1000.693
    """
    x = as_float(x, "logsumexp")
    wide = widened(x)
    # The result does not depend on the shift, so neither do its derivatives.
    peak = stop_gradient(max(wide, axis, keepdims=True))
    shift = where(isinf(peak), 0, peak)
    scaled = sum(exp(wide - shift), axis, keepdims=True)
    # A row that is empty, or all -inf, gets a derivative of 0.
    is_empty = scaled == 0
    total = where(is_empty, -math.inf, log(where(is_empty, 1, scaled)) + shift)
    return astype(_dropping(total, _axes(x, axis), keepdims), x.dtype)


def sum_to(x: Tensor, dims: Shape | UnknownShape) -> Tensor:
    """The adjoint of broadcasting a Tensor of `dims` to the shape of x."""
    if x.dims == dims:
        return x
    if not x.has_rank and dims == ():
        return sum(x)
    shape = dims.tensor.shape if isinstance(dims, UnknownShape) else dims
    spread: list[Dim] = []
    axes = []
    for size, target in zip(x.shape, (1,) * (x.ndim - len(shape)) + shape, strict=True):
        if target == 1:
            axes.append(len(spread))
            spread.append(size)
        elif size == target or sizes.differ(target, 1):
            spread.append(target)
        else:
            # Whether this axis was broadcast shows only at run time. Split in two, it is
            # (size, 1) if it was and (1, size) if not, and the first part is summed either way.
            axes.append(len(spread))
            spread += [size // sizes.maximum(target, 1), target]
    split = reshape(x, spread) if len(spread) > x.ndim else assume_shape(x, tuple(spread))
    return reshape(sum(split, axes, keepdims=True), shape)


def sum_batch_to(matrices: Tensor, like: Tensor) -> Tensor:
    """`sum_to` for matrices whose last two sizes are known to be those of `like`."""
    return sum_to(assume_shape(matrices, matrices.shape[:-2] + like.shape[-2:]), like.shape)


def _along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    x = flatten(x) if axis is None or x.ndim == 0 else x
    return x, as_axis(axis or 0, x.ndim)


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Compute running sums along `axis`, or along the flattened `x`, like `numpy.cumsum`."""
    x, axis = _along(x, axis)
    x = astype(x, INT64) if x.dtype == BOOL else x
    return P.CumSum(x, axis=axis, exclusive=False, reverse=False)


def doublings(length: Dim) -> tuple[Tensor, Tensor]:
    """The powers of two, and how many of them are less than `length`."""
    powers = as_tensor([2**exponent for exponent in range(48)])
    return powers, sum(powers < length)


def running(
    combine: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    axis: int,
    joins: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Running results of an associative function, in log2(n) rounds that double their reach.

    Given the earlier position for each element, `joins` says whether the two are in one run.
    """
    length = x.shape[axis]
    position = iota(length)

    def widen(reach: Tensor | int, partial: Tensor) -> Tensor:
        earlier = maximum(position - reach, 0)
        is_reached = iota(length, axis, x.ndim) >= reach
        is_reached = is_reached if joins is None else is_reached & joins(earlier)
        return where(is_reached, combine(take(partial, earlier, axis), partial), partial)

    if isinstance(length, int):
        for exponent in range(builtins.max(length - 1, 0).bit_length()):
            x = widen(2**exponent, x)
        return x
    reaches, rounds = doublings(length)
    return fori_loop(rounds, lambda i, partial: [widen(reaches[i], partial)], [x])[0]


def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Compute running products, like `numpy.cumprod`. The derivatives are exact at zeros."""
    x, axis = _along(x, axis)
    return astype(running(multiply, widened(x), axis), x.dtype)


def logcumsumexp(x: Operand, axis: int | None = None) -> Tensor:
    """Compute `log(cumsum(exp(x)))` without overflow or underflow, like `torch.logcumsumexp`.

    Args:
        x: A float Tensor or array.
        axis: The axis to add along. By default `x` is flattened first.

    Returns:
        A Tensor with the shape of `x`, or a vector if there is no `axis`.

    Example:
        >>> og.logcumsumexp([-1000.0, 0.0, 1000.0]).tolist()
        [-1000.0, 0.0, 1000.0]
    """
    x, axis = _along(as_float(x, "logcumsumexp"), axis)
    return astype(running(logaddexp, widened(x), axis), x.dtype)
