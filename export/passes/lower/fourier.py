"""The Fourier transform: one matrix product for a short signal, two for a length with two short
factors, and else ONNX's DFT. A dynamic length chooses at run time.

Signals are [rows, samples, parts] throughout.
"""

import math
from collections.abc import Callable

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT64, INT64, DType
from ....builder.ir import sizes
from ....builder.ir.node import Tensors
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ..kernel import kernel
from ..marks import marked
from ..rewriter import Rules
from ..tables import is_for_cpu

RULES = Rules()
lowering = RULES.register

# DFT takes 50 to 900 ns for each sample, on one thread. Up to this length MatMul is quicker.
_LONGEST_FACTOR = 512
# A matrix that is made at run time pays where there is a signal for this many of its rows.
_ROWS_FOR_A_SIGNAL = 4


def _phasors(turns: Tensor, period: Dim, dtype: DType) -> Tensor:
    """exp(2 pi i turns / period). Reducing the integers first keeps long signals accurate."""
    angle = ops.astype(turns % period, FLOAT64) * (2 * math.pi) / period
    # ONNX Runtime has had a float64 Cos only since 1.29.
    return ops.astype(ops.sin(ops.stack([math.pi / 2 - angle, angle], -1)), dtype)


def _times_i(z: Tensor) -> Tensor:
    return ops.flip(z, -1) * [-1, 1]


def _times(x: Tensor, z: Tensor, axis: int = -1) -> Tensor:
    """With the parts along `axis`. z is the smaller, and is laid out so that x is not broadcast."""
    if x.shape[axis] == 1:
        return x * z
    signs = ops.reshape(ops.constant([-1, 1], x.dtype), [2, *[1] * (-1 - axis)])
    return x * ops.take(z, [0, 0], axis) + ops.flip(x, axis) * (ops.take(z, [1, 1], axis) * signs)


def _size(number: Tensor) -> Dim:
    return sizes.maximum(ops.as_size(ops.astype(number, INT64)), 1)


def _matrix(like: Tensor, length: Dim, period: Dim, count: Dim, sign: int, parts: int) -> Tensor:
    """[length, the parts of `like`, count, parts]"""
    circle = _phasors(sign * ops.iota(period), period, like.dtype)
    turns = ops.iota(length, 0, 2) * ops.iota(count, 1, 2) % period
    tables = [circle, _times_i(circle)][: int(like.shape[-1])]
    return ops.stack([ops.take(ops.narrow(each, 1, 0, parts), turns, 0) for each in tables], 1)


def _by_matrix(x: Tensor, period: Dim, count: Dim, sign: int, parts: int) -> Tensor:
    rows, length, given = x.shape
    matrix = ops.reshape(
        _matrix(x, length, period, count, sign, parts), [length * given, count * parts]
    )
    return ops.reshape(
        P.MatMul(ops.reshape(x, [rows, length * given]), matrix), [rows, count, parts]
    )


def _by_factors(x: Tensor, a: Dim, b: Dim, sign: int) -> Tensor:
    """One step of Cooley and Tukey's algorithm, at the length a * b."""
    rows, _, given = x.shape
    columns = ops.swapaxes(ops.reshape(x, [rows, a, b, given]), 1, 2)
    first = ops.reshape(_matrix(x, a, a, a, sign, 2).mT, [a * given, 2 * a])
    half = P.MatMul(ops.reshape(columns, [rows * b, a * given]), first)
    twiddles = _phasors(sign * ops.iota(b, 0, 2) * ops.iota(a, 1, 2), a * b, x.dtype)
    half = _times(ops.reshape(half, [rows, b, 2, a]), twiddles.mT, -2)
    lines = ops.reshape(ops.reshape(half, [rows, 2 * b, a]).mT, [rows * a, b, 2])
    whole = ops.reshape(_by_matrix(lines, b, b, sign, 2), [rows, a, b, 2])
    return ops.reshape(ops.swapaxes(whole, 1, 2), [rows, a * b, 2])


def _by_kernel(x: Tensor, period: Dim, count: Dim, sign: int) -> Tensor:
    # With no attribute, and at rank 3, DFT means the same in every opset.
    y = kernel("DFT", ops.embed_axes(x, {1: (0, period, 1)}), shape=(x.shape[0], period, 2))
    return ops.narrow(y, 1, 0, count) if sign < 0 else ops.take(y, -ops.iota(count) % period, 1)


def _by_chirps(x: Tensor, period: Dim, count: Dim, sign: int) -> Tensor:
    """Bluestein's algorithm: any length, prime or not, as a convolution of a square length."""
    side = _size(ops.ceil(ops.sqrt(ops.as_tensor(2 * period, FLOAT64))))
    total = side * side

    def chirp(place: Tensor, sign: int) -> Tensor:
        return _phasors(sign * place * place, 2 * period, x.dtype)

    signal = ops.embed_axes(_times(x, chirp(ops.iota(x.shape[1]), sign)), {1: (0, total, 1)})
    taps = chirp(ops.minimum(ops.iota(total), total - ops.iota(total)), -sign) / total
    spectra = (_by_factors(each, side, side, -1) for each in (signal, ops.expand_dims(taps, 0)))
    convolved = _by_factors(_times(next(spectra), next(spectra)), side, side, 1)
    return _times(ops.narrow(convolved, 1, 0, count), chirp(ops.iota(count), sign))


def _either(
    condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]
) -> Tensor:
    if condition.value is not None:
        return then() if condition.value else otherwise()
    return P.branch(condition, lambda: [then()], lambda: [otherwise()])[0]


def _at_any_length(x: Tensor, period: Dim, count: Dim, sign: int) -> Tensor:
    """At a length n that is no power of two, DFT loses n units in the last place: 1% in float32."""
    if not is_for_cpu():
        return _by_chirps(x, period, count, sign)
    if x.dtype != FLOAT64:
        # The kernel is as quick in float64.
        return ops.astype(_by_kernel(ops.astype(x, FLOAT64), period, count, sign), x.dtype)
    return _either(
        ops.equal(ops.constant(2**62) % period, 0),
        lambda: _by_kernel(x, period, count, sign),
        lambda: _by_chirps(x, period, count, sign),
    )


def _largest_factor(period: Dim) -> Dim:
    """Among those up to its square root and up to `_LONGEST_FACTOR`."""
    if isinstance(period, int):
        return max(
            n for n in range(1, min(math.isqrt(period), _LONGEST_FACTOR) + 1) if period % n == 0
        )
    tried = ops.iota(_LONGEST_FACTOR) + 1
    return _size(
        ops.max(ops.where(ops.equal(period % tried, 0) & (tried * tried <= period), tried, 1))
    )


def _long(x: Tensor, period: Dim, count: Dim, sign: int) -> Tensor:
    a = _largest_factor(period)
    b = period // a

    def by_factors() -> Tensor:
        return ops.narrow(
            _by_factors(ops.embed_axes(x, {1: (0, a * b, 1)}), a, b, sign), 1, 0, count
        )

    return _either(
        ops.less_equal(ops.as_tensor(b), _LONGEST_FACTOR),
        by_factors,
        lambda: _at_any_length(x, period, count, sign),
    )


@lowering(P.Fourier)
def _fourier(y: Tensor, x: Tensor, lengths: Tensor, sign: int, parts: int) -> Tensors | Tensor:
    period, count = elements(lengths)
    if sizes.is_static([period, count, x.shape[-2]]):
        return _transformed(x, period, count, sign, parts)

    def steps(x: Tensor, *fed: Tensor) -> Tensor:
        found = (sizes.maximum(ops.as_size(each), 0) for each in fed)
        period, count = (next(found) if size is None else size for size in static)
        return _transformed(x, period, count, sign, parts)

    # Without a mark, each derivative of the saved file would multiply the branches.
    static = tuple(size if isinstance(size, int) else None for size in (period, count))
    fed = [ops.as_tensor(size) for size in (period, count) if not isinstance(size, int)]
    return marked(y.node, steps, x, *fed, lengths=static, given=x.shape[-1], sign=sign, parts=parts)


def _transformed(x: Tensor, period: Dim, count: Dim, sign: int, parts: int) -> Tensor:
    signals = ops.reshape(x, [product(x.shape[:-2]), *x.shape[-2:]])
    longest: Dim = _LONGEST_FACTOR
    if not sizes.is_static([period, count, x.shape[-2]]):
        longest = sizes.minimum(longest, _ROWS_FOR_A_SIGNAL * signals.shape[0])
    # A Reshape at the end of a branch would be a copy.
    flat = [signals.shape[0], count * parts]
    found = _either(
        ops.less_equal(ops.as_tensor(period), longest),
        lambda: ops.reshape(_by_matrix(signals, period, count, sign, parts), flat),
        lambda: ops.reshape(ops.narrow(_long(signals, period, count, sign), 2, 0, parts), flat),
    )
    return ops.reshape(found, [*x.shape[:-2], count, parts])
