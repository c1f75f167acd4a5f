"""NumPy's functions that the array API standard lacks, or that take other arguments there."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from . import array_api as xp
from .array_api import _statistics, linalg
from .builder import ops
from .builder import primitives as P
from .builder.dtypes import is_float
from .builder.errors import DTypeError, ShapeError
from .builder.ir import sizes
from .builder.ir.sizes import Dim, Shape
from .builder.ir.tensor import Tensor
from .builder.ops import Axes, Operand, as_float, as_tensor, where

_DEFINED_ABOVE = set(globals())


def exp2(x: Operand) -> Tensor:
    return 2 ** as_float(x, "exp2")


def cbrt(x: Operand) -> Tensor:
    x = as_float(x, "cbrt")
    return xp.copysign(abs(x) ** (1 / 3), x)  # type: ignore[no-any-return]


def deg2rad(x: Operand) -> Tensor:
    return as_float(x, "deg2rad") * (math.pi / 180)


def rad2deg(x: Operand) -> Tensor:
    return as_float(x, "rad2deg") * (180 / math.pi)


radians, degrees = deg2rad, rad2deg


def sinc(x: Operand) -> Tensor:
    angle = as_float(x, "sinc") * math.pi
    # The quotient's derivatives cancel near 0, and the series' do not.
    is_small = abs(angle) < 0.5
    small, large = where(is_small, angle, 0), where(is_small, 1, angle)
    series = ops.polynomial(
        [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)], small * small
    )
    return where(is_small, series, ops.sin(large) / large)


def heaviside(x: Operand, at_zero: Operand) -> Tensor:
    x, at_zero = (as_float(each, "heaviside") for each in ops.common(x, at_zero))
    return where(x == 0, at_zero, (ops.sign(x) + 1) / 2)


def fmod(x: Operand, y: Operand) -> Tensor:
    return P.Mod(*ops.common(x, y), fmod=1)


def round(x: Operand, decimals: int = 0) -> Tensor:
    x, scale = as_tensor(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return ops.astype(ops.round(x / scale) * scale, x.dtype)
    return ops.round(x * scale) / scale if decimals and is_float(x.dtype) else ops.round(x)


def nan_to_num(x: Operand, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    x = as_tensor(x)
    if not is_float(x.dtype):
        return x
    most = xp.finfo(x).max
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    return where(ops.isnan(x), nan, where(x == math.inf, high, where(x == -math.inf, low, x)))


def isclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = (as_float(each, "isclose") for each in ops.common(a, b))
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & ops.isfinite(b)
    return is_near | (a == b) | (ops.isnan(a) & ops.isnan(b) & equal_nan)  # type: ignore[no-any-return]


def allclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return ops.all(isclose(a, b, rtol, atol, equal_nan))


def select(conditions: Sequence[Operand], choices: Sequence[Operand], default: Any = 0) -> Tensor:
    values = ops.common(*choices, default)
    result = values.pop()
    for condition, value in reversed(list(zip(conditions, values, strict=True))):
        result = where(condition, value, result)
    return result


def copy(x: Operand) -> Tensor:
    return ops.identity(x)


def array(x: Operand, dtype: Any = None) -> Tensor:
    return as_tensor(x) if dtype is None else ops.astype(x, dtype)


def ravel(x: Operand) -> Tensor:
    return ops.flatten(x)


def _at_least(x: Operand, rank: int) -> Tensor:
    x = as_tensor(x)
    return ops.with_rank(x, max(x.ndim, rank))


def atleast_1d(*arrays: Operand) -> Any:
    return _at_least(arrays[0], 1) if len(arrays) == 1 else tuple(map(atleast_1d, arrays))


def atleast_2d(*arrays: Operand) -> Any:
    return _at_least(arrays[0], 2) if len(arrays) == 1 else tuple(map(atleast_2d, arrays))


def hstack(arrays: Sequence[Operand]) -> Tensor:
    parts = [_at_least(each, 1) for each in ops.common(*arrays)]
    return ops.concatenate(parts, min(parts[0].ndim - 1, 1))


def vstack(arrays: Sequence[Operand]) -> Tensor:
    return ops.concatenate([_at_least(each, 2) for each in ops.common(*arrays)])


def column_stack(arrays: Sequence[Operand]) -> Tensor:
    return hstack([x if x.ndim > 1 else ops.reshape(x, [x.size, 1]) for x in ops.common(*arrays)])


def dstack(arrays: Sequence[Operand]) -> Tensor:
    parts = [_at_least(each, 2) for each in ops.common(*arrays)]
    return ops.concatenate([x if x.ndim > 2 else x[..., None] for x in parts], 2)


def block(arrays: Any) -> Tensor:
    return vstack(list(map(hstack, arrays))) if isinstance(arrays[0], list) else hstack(arrays)


def append(x: Operand, values: Operand, axis: int | None = None) -> Tensor:
    return xp.concat([x, values], axis=axis)  # type: ignore[no-any-return]


def fliplr(x: Operand) -> Tensor:
    return ops.flip(x, 1)


def flipud(x: Operand) -> Tensor:
    return ops.flip(x, 0)


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(ops.moveaxis(x, [axis1, axis2], [-2, -1]), offset=offset)


def trace(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return _statistics.sum(diagonal(x, offset, axis1, axis2), axis=-1, dtype=dtype)


def inner(a: Operand, b: Operand) -> Tensor:
    a, b = ops.common(a, b)
    return a * b if 0 in (a.ndim, b.ndim) else ops.tensordot(a, b, (-1, -1))


def vdot(a: Operand, b: Operand) -> Tensor:
    return ops.matmul(*map(ops.flatten, ops.common(a, b)))


def polyval(coefficients: Any, x: Operand) -> Tensor:
    x, *terms = ops.common(x, *coefficients)
    return functools.reduce(lambda total, term: total * x + term, terms, ops.zeros_like(x))


def vander(x: Operand, N: int | None = None, increasing: bool = False) -> Tensor:
    x = as_tensor(x)
    exponents = ops.iota(x.size if N is None else N)
    return ops.power(x[:, None], exponents if increasing else exponents[::-1])


def convolve(a: Operand, v: Operand, mode: str = "full") -> Tensor:
    a, v = (_at_least(each, 1) for each in ops.common(a, v))
    if sizes.at_least(v.size, a.size):
        a, v = v, a
    short, long = sizes.minimum(a.size, v.size), sizes.maximum(a.size, v.size)
    windows = {"full": (0, long + short - 1), "same": ((short - 1) // 2, long)}
    start, length = (windows | {"valid": (short - 1, long - short + 1)})[mode]
    places = ops.iota(length, 0, 2) + start + ops.iota(v.size, 1, 2)
    return ops.take(ops.pad(a, v.size - 1), places, 0) @ ops.flip(v)


def correlate(a: Operand, v: Operand, mode: str = "valid") -> Tensor:
    a, v = ops.common(a, v)
    if mode == "same" and not sizes.at_least(a.size, v.size):
        raise ShapeError("correlate with mode='same' needs v to be no longer than a. Use 'full'.")
    return convolve(a, ops.flip(v), mode)


def trapezoid(y: Operand, x: Operand | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    y = ops.moveaxis(as_float(y, "trapezoid"), axis, -1)
    if x is not None:
        x = ops.common(x, y)[0]
        dx = ops.diff(x if x.ndim == 1 else ops.moveaxis(x, axis, -1))
    return ops.sum((y[..., 1:] + y[..., :-1]) * dx, -1) / 2


def gradient(f: Operand, *spacings: Operand, axis: Axes = None) -> Any:
    f = as_float(f, "gradient")
    axes = ops.as_axes(axis, f.ndim)
    spacings = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)

    def along(axis: int, spacing: Operand) -> Tensor:
        h = ops.common(spacing, f)[0]
        h = ops.diff(h) if h.ndim else h
        slopes = ops.diff(ops.moveaxis(f, axis, -1)) / h
        share = h[:-1] / (h[:-1] + h[1:]) if h.ndim else 0.5
        middle = slopes[..., 1:] * share + slopes[..., :-1] * (1 - share)
        joined = ops.moveaxis(
            ops.concatenate([slopes[..., :1], middle, slopes[..., -1:]], -1), -1, axis
        )
        return ops.checked_shape(joined, f.shape, "the result of gradient")

    results = tuple(along(*pair) for pair in zip(axes, spacings, strict=True))
    return results[0] if len(results) == 1 else results


def ptp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _statistics.max(x, axis=axis, keepdims=keepdims) - ops.min(x, axis, keepdims)


def average(x: Operand, axis: Axes = None, weights: Any = None, keepdims: bool = False) -> Tensor:
    if weights is None:
        return ops.mean(x, axis, keepdims)
    x, weights = ops.common(as_float(x, "average"), weights)
    if weights.ndim != x.ndim:
        weights = ops.moveaxis(ops.with_rank(weights, x.ndim), range(-weights.ndim, 0), axis)  # type: ignore[arg-type]
    return ops.sum(x * weights, axis, keepdims) / ops.sum(weights, axis, keepdims)


def nansum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _statistics.sum(where(ops.isnan(x), 0, x), axis=axis, keepdims=keepdims)


def nanmean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return nansum(x, axis, keepdims) / ops.sum(~ops.isnan(x), axis, keepdims)


def nanmax(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    largest = ops.max(where(ops.isnan(x), -math.inf, x), axis, keepdims)
    return where(ops.all(ops.isnan(x), axis, keepdims), math.nan, largest)


def nanmin(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return -nanmax(-as_tensor(x), axis, keepdims)


def quantile(x: Operand, q: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, q = ops.common(as_float(x, "quantile"), q)
    axes = ops.as_axes(axis, x.ndim)
    count = sizes.product(x.shape[i] for i in axes)
    kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    rising = ops.sort(ops.reshape(ops.moveaxis(x, axes, range(len(axes))), [count, *kept]), 0)
    position = q * (count - 1)
    low = ops.astype(ops.floor(position), "int64")
    below, above = ops.take(rising, low, 0), ops.take(rising, ops.minimum(low + 1, count - 1), 0)
    share = ops.reshape(position - low, [*q.shape, *[1] * len(kept)])
    is_bad = ops.isnan(rising[-1]) | ops.reshape((q < 0) | (q > 1), share.shape)
    return where(is_bad, math.nan, below + (above - below) * share)


def percentile(x: Operand, q: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, q = ops.common(as_float(x, "percentile"), q)
    return quantile(x, q / 100, axis, keepdims)


def median(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return quantile(x, 0.5, axis, keepdims)


def cov(
    m: Operand, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Tensor:
    given = [as_float(each, "cov") for each in ops.common(*([m] if y is None else [m, y]))]
    rows = vstack([each if rowvar else each.T for each in given])
    centred = rows - ops.mean(rows, 1, keepdims=True)
    result = centred @ centred.T / (rows.shape[1] - (1 - bias if ddof is None else ddof))
    return ops.squeeze(result) if rows.shape[0] == 1 else result


def corrcoef(x: Operand, y: Any = None, rowvar: bool = True) -> Tensor:
    covariance = cov(x, y, rowvar)
    deviations = ops.sqrt(ops.diagonal(covariance) if covariance.ndim else covariance)
    return covariance / deviations / ops.expand_dims(deviations, range(1, covariance.ndim))


def unique(
    x: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    wanted = True, return_index, return_inverse, return_counts
    found = [part for part, flag in zip(xp.unique_all(x), wanted, strict=True) if flag]
    return found[0] if len(found) == 1 else tuple(found)


def isin(x: Operand, others: Operand) -> Tensor:
    x, others = ops.common(x, others)
    return ops.any(x[..., None] == ops.flatten(others), -1)


def flatnonzero(x: Operand) -> Any:
    return xp.nonzero(ops.flatten(x))[0]


def _where(condition: Operand, *sides: Operand) -> Any:
    return xp.where(condition, *sides) if sides else xp.nonzero(condition)


def _norm(x: Operand, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    axes = ops.as_axes(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise DTypeError(
            f"the norm of order {ord!r} needs one axis or two, not {len(axes)}. Choose them with "
            "axis=."
        )
    y = linalg.matrix_norm(ops.moveaxis(x, axes, (-2, -1)), ord=ord)
    return ops.expand_dims(y, axes) if keepdims else y


def _cond(x: Operand, p: Any = None) -> Tensor:
    if p in (None, 2, -2):
        values = ops.svdvals(x)
        return (values[..., 0] / values[..., -1]) ** (-1 if p == -2 else 1)
    return linalg.matrix_norm(x, ord=p) * linalg.matrix_norm(ops.inv(x), ord=p)


def _multi_dot(arrays: Sequence[Operand]) -> Tensor:
    return functools.reduce(ops.dot, ops.common(*arrays))


def _fill_diagonal(x: Tensor, value: Operand) -> None:
    x[(ops.iota(functools.reduce(sizes.minimum, x.shape)),) * x.ndim] = value


def _shape(x: Tensor) -> Shape:
    return x.shape


def _size(x: Tensor, axis: int | None = None) -> Dim:
    return x.size if axis is None else x.shape[axis]


_NEW = {name: value for name, value in globals().items() if name not in _DEFINED_ABOVE}
NUMPY: dict[str, Callable[..., Any]] = {
    name: ops.public(value, name) for name, value in _NEW.items() if name[0] != "_"
}
NUMPY.update(where=ops.public(_where), shape=_shape, size=_size, ndim=lambda x: x.ndim)
NUMPY.update(fill_diagonal=_fill_diagonal, iscomplexobj=lambda x: False, isrealobj=lambda x: True)
LINALG = {"norm": ops.public(_norm), "multi_dot": ops.public(_multi_dot), "cond": ops.public(_cond)}
