"""eigh, svd, qr and least squares, from the steps in `rotations.py`.

As in NumPy, they compute in float64 whatever the dtype. Each result is marked, so that a file
which is loaded again is differentiated by the identities.
"""

import functools
import math

import numpy as np

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64, DType
from ....builder.ir import sizes
from ....builder.ir.node import Tensors
from ....builder.ir.sizes import Dim, Shape
from ....builder.ir.tensor import Tensor
from ....builder.ops import where
from ..marks import marked
from ..rewriter import Rules
from .rotations import diagonal_of, diagonalized, householder, is_small, orthogonalized

RULES = Rules()
lowering = RULES.register

# Values that differ by this fraction of themselves are taken to be one value, rounded twice.
_SAME = {FLOAT32: 4 * float(np.finfo(FLOAT32).eps), FLOAT64: 64 * float(np.finfo(FLOAT64).eps)}


# The batch moves in a transpose of rank 2. ONNX Runtime would push any other past the arithmetic.
def _batch_last(a: Tensor) -> Tensor:
    count, (m, n) = sizes.product(a.shape[:-2]), a.shape[-2:]
    moved = ops.astype(ops.transpose(ops.reshape(a, [count, m * n])), FLOAT64)
    return ops.reshape(ops.take(moved, _transposing(m, n), 0), [n, m, count])


def _batch_first(x: Tensor, batch: Shape, dtype: DType) -> Tensor:
    *item, count = x.shape
    flat = ops.reshape(ops.astype(x, dtype), [sizes.product(item), count])
    flat = ops.take(flat, _transposing(*item), 0) if len(item) == 2 else flat
    return ops.reshape(ops.transpose(flat), [*batch, *item[::-1]])


def _transposing(m: Dim, n: Dim) -> Tensor:
    return ops.flatten(ops.iota(m, 1, 2) * n + ops.iota(n, 0, 2))


def _product(x: Tensor, y: Tensor) -> Tensor:
    if is_small(x.shape[0]):
        return functools.reduce(P.Add, (column * y[:, i, None] for i, column in enumerate(x)))
    return _batch_last(P.MatMul(*(_batch_first(each, x.shape[2:], FLOAT64) for each in (x, y))))


def _scale(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A power of two that brings the entries to about 1, or NaN if one of them is not finite."""
    small = x * 2.0**-40
    size = ops.sum(ops.abs(small), axes, keepdims=True)
    exponent = ops.clip(ops.round(ops.log(size) / math.log(2)) + 40, -1000, 1000)
    # This 0 has a derivative of NaN. If a tool drops the marks, that of the steps would be wrong.
    total = ops.sum(small, axes, keepdims=True)
    return 0.5**exponent + ops.sqrt(total - total)


def _nan_unless_converged(scale: Tensor, failed: Tensor) -> Tensor:
    scale = ops.reshape(scale, failed.shape)
    return where(failed, math.nan, scale - scale)


def _sorted(values: Tensor, vectors: Tensor, dtype: DType, falling: bool) -> tuple[Tensor, Tensor]:
    """Both in the order of the values, of which those that differ only by rounding become equal."""
    values, order = ops.topk(values, values.shape[0], 0, largest=falling)
    reach = values + ops.abs(values) * (-_SAME[dtype] if falling else _SAME[dtype])
    is_within = values[:, None] >= reach if falling else values[:, None] <= reach
    values = ops.take_along_axis(values, ops.sum(is_within, 0) - 1, 0)
    return values, ops.take_along_axis(vectors, order[:, None], 0)


def _signs(vectors: Tensor) -> Tensor:
    """Signs that make each column continuous, unless it is normal to one arbitrary vector."""
    arbitrary = ops.sin(ops.astype(ops.iota(vectors.shape[1], 0, 2), FLOAT64) * 2.39996 + 1.1) + 0.3
    return ops.sign(ops.sign(ops.sum(vectors * arbitrary, 1, keepdims=True)) + 0.5)


@lowering(P.Eigh)
def _eigh(y: Tensor, a: Tensor, smooth: bool) -> Tensors:
    def steps(a: Tensor) -> list[Tensor]:
        x = _batch_last(a)
        scale = _scale(x, (0, 1))
        values, vectors, failed = diagonalized(x * scale)
        values, vectors = _sorted(values, vectors, a.dtype, falling=False)
        nan = _nan_unless_converged(scale, failed)
        results = values / (scale[0] + nan), vectors * (_signs(vectors) + nan)
        return [_batch_first(each, a.shape[:-2], a.dtype) for each in results]

    return P.Eigh.bind([a], {"smooth": False}) if smooth else marked(y.node, steps, a, smooth=False)


def _triangle(r: Tensor, rows: Dim) -> Tensor:
    r, is_lower = ops.narrow(r, 1, 0, rows), ops.iota(rows, 1, 3) > ops.iota(r.shape[0], 0, 3)
    # Quicker than Where, and unlike a product it leaves no -0.
    return r - r * ops.astype(is_lower, FLOAT64)


@lowering(P.Qr)
def _qr(y: Tensor, a: Tensor, full: bool) -> Tensors:
    def steps(a: Tensor) -> list[Tensor]:
        x, (m, n) = _batch_last(a), a.shape[-2:]
        scale, width = _scale(x, (1,)), m if full else sizes.minimum(m, n)
        q, r = householder(x * scale, width)
        q = q + ops.sum(scale - scale, 0)
        return [
            _batch_first(each, a.shape[:-2], a.dtype) for each in (q, _triangle(r, width) / scale)
        ]

    return marked(y.node, steps, a, full=full)


@lowering(P.Svd)
def _svd(y: Tensor, a: Tensor, full: bool, smooth: bool) -> Tensors:
    """Rotating the rows of R gives V times the values. A QR of that completes V at any rank."""

    def steps(a: Tensor) -> list[Tensor]:
        x, (m, n) = _batch_last(a), a.shape[-2:]
        scale, k = _scale(x, (0, 1)), sizes.minimum(m, n)
        x = x * scale
        rows, failed = orthogonalized(ops.swapaxes(_triangle(householder(x, k)[1], k), 0, 1))
        values, rows = _sorted(ops.sqrt(ops.sum(rows * rows, 1)), rows, a.dtype, falling=True)
        nan = _nan_unless_converged(scale, failed)
        v = householder(rows, n if full else k)[0]
        v = v * (_signs(v) + nan)
        image = _product(x, ops.narrow(v, 0, 0, k))
        u, r = householder(image, m if full else k)
        signs = ops.embed_axes(diagonal_of(r), {0: (0, u.shape[0], 1)})
        u = u * (ops.sign(ops.sign(signs) + 0.5) + nan)[:, None]
        return [
            _batch_first(each, a.shape[:-2], a.dtype) for each in (values / (scale[0] + nan), u, v)
        ]

    attrs = {"full": full, "smooth": False}
    return P.Svd.bind([a], attrs) if smooth else marked(y.node, steps, a, **attrs)


@lowering(P.Lstsq)
def _lstsq(y: Tensor, *operands: Tensor) -> Tensors:
    values, u, v = P.Svd.bind(operands[:1], {"full": False, "smooth": False})

    def steps(a: Tensor, cutoff: Tensor, *b: Tensor) -> Tensor:
        row = ops.expand_dims(values, -2)
        scaled = v * where(row <= row[..., :1] * cutoff, 0, 1 / row)
        # Forming the pseudo-inverse first would leave a residual that grows with the condition.
        return scaled @ (u.mT @ b[0] if b else u.mT)

    return marked(y.node, steps, *operands)


@lowering(P.Ties)
def _ties(y: Tensor, x: Tensor, row: Tensor, *others: Tensor, backward: bool) -> Tensor:
    shared = ops.unless_ties_differ if backward else ops.tie_means
    means = shared(ops.diagonal(x, -2, -1)[..., None, :], row)
    return ops.broadcast_to(where(ops.eye(row.shape[-1], dtype=bool), means, 0), y.shape)
