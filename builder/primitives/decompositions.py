"""Decompositions of matrices, in float32 or float64. Leading axes are a batch, and broadcast."""

from typing import Any

from ..ir import sizes
from ..ir.node import Kept, Node, Primitive, Signature
from ..ir.sizes import Shape
from ..ir.tensor import Tensor


def _batch(*matrices: Tensor) -> Shape:
    return sizes.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))


def _eigh_signature(a: Tensor, smooth: bool) -> list[Signature]:
    return [(a.dtype, a.shape[:-1]), (a.dtype, (*a.shape[:-1], a.shape[-2]))]


def _svd_signature(a: Tensor, full: bool, smooth: bool) -> list[Signature]:
    *batch, m, n = a.shape
    k = sizes.minimum(m, n)
    shapes = (k,), (m, m if full else k), (n, n if full else k)
    return [(a.dtype, (*batch, *shape)) for shape in shapes]


def _qr_signature(a: Tensor, full: bool) -> list[Signature]:
    *batch, m, n = a.shape
    k = m if full else sizes.minimum(m, n)
    return [(a.dtype, (*batch, m, k)), (a.dtype, (*batch, k, n))]


def _lstsq_signature(a: Tensor, cutoff: Tensor, *b: Tensor) -> Signature:
    return a.dtype, (*_batch(a, cutoff, *b), a.shape[-1], b[0].shape[-1] if b else a.shape[-2])


def _ties_signature(x: Tensor, *others: Tensor, **attrs: Any) -> Signature:
    return x.dtype, _batch(x, *others) + x.shape[-2:]


def _batch_axes(node: Node, position: int) -> Kept:
    rank, own = node.outputs[0].ndim, node.inputs[position].ndim
    return [*range(rank - own, rank - 2), None, None]


# Eigh(a, smooth) is (rising values, vectors in columns) of a symmetric matrix. Svd(a, full, smooth)
# is (falling values, U, V). Values that differ only by rounding come out equal. Their vectors have
# no derivative, so it is NaN; with `smooth` they instead follow the subspace without turning in it.
Eigh = Primitive("Eigh", _eigh_signature, multiple_results=True, summing=True)
Svd = Primitive("Svd", _svd_signature, multiple_results=True, summing=True)
Qr = Primitive("Qr", _qr_signature, multiple_results=True, summing=True)
# Lstsq(a, cutoff, b) is pinv(a) @ b, and without b it is pinv(a). Singular values count as 0 up to
# the largest times `cutoff`, which has the shape [..., 1, 1].
Lstsq = Primitive("Lstsq", _lstsq_signature, summing=True)
# Ties(x, values, a, U, V, backward) keeps the diagonal of x, averaged over equal `values`, which
# are a row [..., 1, k] of the eigenvalues or singular values of a. Of U.T @ da @ V, it gives
# their tangents. `backward` is its transpose, which gives NaN where it would have to average.
Ties = Primitive(
    "Ties",
    _ties_signature,
    kept_axes=_batch_axes,
    differentiable=slice(0, 3, 2),
    linear=True,
    summing=True,
)
