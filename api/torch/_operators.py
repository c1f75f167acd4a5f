"""Translations of other operators that PyTorch's exporter lacks, or gives another derivative."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..array_api import copysign
from ..builder import ops
from ..builder.dtypes import BOOL, FLOAT64, INT64, from_onnx_type, is_float
from ..builder.importer.nodes import inner_op
from ..builder.importer.single import op
from ..builder.ir.tensor import Tensor
from ..builder.ops import special
from ._placeholders import translates
from ._steering import passing

# ONNX's name for each reduction, and the number that leaves it as it is.
_REDUCTIONS = {
    "mean": ("add", 0.0),
    "prod": ("mul", 1.0),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}

translates("lgamma")(special.gammaln)
translates("digamma")(special.digamma)
translates("polygamma")(special.polygamma)
translates("erfinv")(special.erfinv)
translates("special_ndtri")(special.ndtri)
translates("special_log_ndtr")(special.log_ndtr)
translates("special_i0e")(special.i0e)
translates("special_i1e")(special.i1e)
translates("hypot")(ops.hypot)
translates("copysign.Tensor", "copysign.Scalar")(copysign)
# The exporter writes these as their definitions, which lose a small argument.
translates("log1p")(ops.log1p)
translates("expm1", "special_expm1")(ops.expm1)
translates("erfc", "special_erfc")(ops.erfc)


def _bessel(order: int, x: Tensor) -> Tensor:
    """Near 0 by its series, since the scaled function and its scale both have a kink there."""
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(16)]
    series = functools.reduce(lambda total, c: total * (x * x / 4) + c, terms[::-1], 0 * x)
    scaled = (special.i0e, special.i1e)[order](x)
    return ops.where(abs(x) < 1, series * x / 2 if order else series, scaled * ops.exp(abs(x)))


translates("i0")(functools.partial(_bessel, 0))
translates("special_i1")(functools.partial(_bessel, 1))


@translates("mvlgamma")
def _mvlgamma(x: Tensor, p: int) -> Tensor:
    terms = special.gammaln(x[..., None] - ops.constant(np.arange(p) / 2, x.dtype))
    return ops.sum(terms, -1) + p * (p - 1) / 4 * math.log(math.pi)


@translates("fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return ops.where((a >= b) | ops.isnan(b), a, b)


@translates("fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return ops.where((a <= b) | ops.isnan(b), a, b)


@translates("embedding")
def _embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    rows = ops.take(table, ids, 0)
    if by_frequency:
        flat = ops.flatten(ids)
        counts = ops.take_add(ops.ones(flat.shape, table.dtype), flat, table.shape[0])
        held = ops.stop_gradient(rows)
        rows = held + (rows - held) / ops.take(counts, ids, 0)[..., None]
    if padding < 0:
        return rows
    return ops.where(ops.equal(ids, padding)[..., None], ops.stop_gradient(rows), rows)


@translates("_native_batch_norm_legit_functional")
def _batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The exporter writes it with the running statistics, even in training mode."""
    scale, bias, mean, variance, is_training, momentum, epsilon = arguments
    scale = ops.ones(mean.shape, x.dtype) if scale is None else scale
    bias = ops.zeros(mean.shape, x.dtype) if bias is None else bias
    operands, axes = (x, scale, bias, mean, variance), [0, *range(2, x.ndim)]
    if not is_training:
        empty = ops.zeros([0], x.dtype)
        return op("BatchNormalization", *operands, epsilon=epsilon), empty, empty, mean, variance
    settings = {"epsilon": epsilon, "momentum": 1 - momentum, "training_mode": 1}
    y, *running = op("BatchNormalization", *operands, **settings)
    others = ops.mean(x, axes), ops.rsqrt(ops.var(x, axes) + epsilon), *running
    return y, *map(ops.stop_gradient, others)


def _along_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """From a function that works on the last axis, one that takes `dim`, also of a scalar."""

    def along(x: Tensor, dim: int, *args: Any) -> Any:
        if x.ndim == 0:
            return [y[0] for y in function(x[None], *args)]
        return [ops.moveaxis(y, -1, dim) for y in function(ops.moveaxis(x, dim, -1), *args)]

    return along


@translates("cumprod")
def _cumprod(x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x if dtype in (None, -1) else ops.astype(x, from_onnx_type(int(dtype)))
    return ops.cumprod(x, dim) if x.ndim else x


def _running_best(is_better: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    def choose(earlier: Tensor, later: Tensor) -> Tensor:
        old, new = (ops.take_along_axis(x, index, -1) for index in (earlier, later))
        return ops.where(is_better(new, old) | ops.isnan(new), later, earlier)

    places = ops.broadcast_to(ops.iota(x.shape[-1]), x.shape)
    index = ops.running(choose, places, x.ndim - 1)
    return ops.take_along_axis(x, index, -1), index


translates("cummax")(_along_last(functools.partial(_running_best, ops.greater_equal)))
translates("cummin")(_along_last(functools.partial(_running_best, ops.less_equal)))


def _picked(choose: Callable[[Tensor], Tensor], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The element at the index that `choose` finds on the last axis, and that index."""

    def pick(rows: Tensor) -> tuple[Tensor, Tensor]:
        index = choose(rows)
        return ops.take_along_axis(rows, index, -1), index

    return [y if keepdim or not x.ndim else ops.squeeze(y, dim) for y in _along_last(pick)(x, dim)]


def _order(x: Tensor) -> Tensor:
    """The indices that sort the last axis, with NaN at the end and equal elements in order."""
    by_value = ops.argsort(ops.where(ops.isnan(x), 0, x))
    is_nan = ops.astype(ops.take_along_axis(ops.isnan(x), by_value, -1), INT64)
    return ops.take_along_axis(by_value, ops.argsort(is_nan), -1)


@translates("sort.stable")
def _sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> Any:
    def ordered(rows: Tensor) -> tuple[Tensor, Tensor]:
        index = _order(rows)
        if descending:
            # Reversed twice, equal elements keep their order.
            index = rows.shape[-1] - 1 - ops.flip(_order(ops.flip(rows, -1)), -1)
        return ops.take_along_axis(rows, index, -1), index

    return _along_last(ordered)(x, dim)


@translates("kthvalue")
def _kthvalue(x: Tensor, k: Any, dim: int, keepdim: bool) -> list[Tensor]:
    return _picked(lambda rows: ops.take(_order(rows), k - 1, -1)[..., None], x, dim, keepdim)


def _middle(skips_nan: bool, x: Tensor) -> Tensor:
    """The index of the lower median, or else of the first NaN."""
    numbers = ops.sum(~ops.isnan(x), -1, keepdims=True)
    rank = ops.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else ops.where(numbers < x.shape[-1], numbers, rank)
    return ops.take_along_axis(_order(x), rank, -1)


def _median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    """Here PyTorch shares the derivative among equal elements."""
    flat = ops.flatten(x)
    value = ops.stop_gradient(ops.take(flat, _middle(skips_nan, flat))[0])
    is_equal = ops.equal(flat, value)
    count = ops.astype(ops.maximum(ops.sum(is_equal), 1), x.dtype)
    return passing(value, ops.sum(ops.where(is_equal, flat, 0)) / count)


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    translates(_name)(functools.partial(_median_of_all, _skips_nan))
    translates(f"{_name}.dim")(functools.partial(_picked, functools.partial(_middle, _skips_nan)))


def _most_frequent(x: Tensor) -> Tensor:
    """The last index of the least of the most frequent values."""
    order = _order(x)
    rising, places = ops.take_along_axis(x, order, -1), ops.iota(x.shape[-1])
    starts = ops.where(ops.equal(rising, ops.roll(rising, 1, -1)), 0, places)
    lengths = places - ops.running(ops.maximum, starts, x.ndim - 1)
    return ops.take_along_axis(order, ops.argmax(lengths, -1, keepdims=True), -1)


def _first(find: Callable[..., Tensor], x: Tensor) -> Tensor:
    """The index of the first NaN, or else the one that `find` gives."""
    if not is_float(x.dtype):
        return find(x, -1, keepdims=True)
    is_nan = ops.isnan(x)
    has_nan, place = ops.any(is_nan, -1, keepdims=True), ops.argmax(is_nan, -1, keepdims=True)
    return ops.where(has_nan, place, find(x, -1, keepdims=True))


translates("mode")(functools.partial(_picked, _most_frequent))
# At a tie, PyTorch gives the whole derivative to the index that it returns.
translates("max.dim")(functools.partial(_picked, functools.partial(_first, ops.argmax)))
translates("min.dim")(functools.partial(_picked, functools.partial(_first, ops.argmin)))


def _positions(x: Tensor) -> Tensor:
    return ops.reshape(ops.iota(x.size), x.shape)


def _written(x: Tensor, positions: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of x with the values at these positions in its flat form."""
    index, flat = [ops.flatten(positions)], ops.flatten(ops.astype(values, x.dtype))
    return ops.reshape(ops.index_put(ops.flatten(x), index, flat, accumulate), x.shape)


translates("put")(_written)


@translates("diagonal_scatter")
def _diagonal_scatter(x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices = ops.moveaxis(_positions(x), [first, second], [-2, -1])
    corner = matrices[..., offset:] if offset >= 0 else matrices[..., -offset:, :]
    return _written(x, ops.diagonal(corner, -2, -1), values)


@translates("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if x.ndim == 0:
        return _index_reduce(x[None], 0, index, values[None], reduce, include_self)[0]
    axis, index = dim % x.ndim, ops.astype(ops.flatten(index), INT64)
    counts = ops.take_add(ops.ones(index.shape, x.dtype), index, x.shape[axis])
    counts = ops.expand_dims(counts, [i for i in range(x.ndim) if i != axis])
    kind, neutral = _REDUCTIONS[reduce]
    start = x if include_self else ops.where(counts > 0, neutral, x)
    places = ops.broadcast_to(ops.take(index, ops.iota(index.size, axis, x.ndim)), values.shape)
    result = inner_op("ScatterElements", start, places, values, axis=axis, reduction=kind)
    return result / ops.maximum(counts + int(include_self), 1) if reduce == "mean" else result


@translates("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = map(ops.flatten, ops.broadcast_arrays(x, mask))
    return ops.take(x, ops.nonzero_rows(mask)[0])


@translates("nonzero_static")
def _nonzero_static(x: Tensor, size: Any, fill_value: int) -> Tensor:
    rows = ops.nonzero_rows(ops.not_equal(x, 0) if x.dtype != BOOL else x).T
    return ops.take(ops.pad(rows, [(0, size), (0, 0)], "constant", fill_value), ops.arange(size), 0)


def _lengths(gaps: Tensor, p: float) -> Tensor:
    if p == 0:
        return ops.sum(ops.not_equal(gaps, 0), -1)
    if p in (2, math.inf):
        return ops.norm(gaps, -1) if p == 2 else ops.max(abs(gaps), -1)
    total = ops.sum(ops.where(ops.equal(gaps, 0), 0, abs(gaps) ** p), -1)
    return ops.where(ops.equal(total, 0), 0, total ** (1 / p))


@translates("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    return _lengths(a[..., :, None, :] - b[..., None, :, :], p)


@translates("_pdist_forward")
def _pdist(x: Tensor, p: float) -> Tensor:
    n = x.shape[0]
    pairs = ops.nonzero_rows(ops.iota(n, 0, 2) < ops.iota(n, 1, 2))
    pairs = ops.assume_shape(pairs, (2, n * (n - 1) // 2))
    return _lengths(ops.take(x, pairs[0], 0) - ops.take(x, pairs[1], 0), p)


@translates("grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    return op(
        "GridSample",
        x,
        grid,
        opset=20,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(align_corners),
    )


@translates("frexp.Tensor")
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = ops.astype(x, FLOAT64)
    size = ops.where(ops.isfinite(x) & ops.not_equal(x, 0), abs(wide), 0.5)
    # The logarithm is rounded, so near a power of two this may be one too small or too large.
    near = ops.floor(ops.log(size) / math.log(2))
    scaled = size / 2.0**near
    exponent = ops.where(scaled >= 2, near + 2, ops.where(scaled >= 1, near + 1, near))
    return wide / 2.0 ** (exponent - 1) / 2, exponent
