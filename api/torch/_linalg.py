"""Translations of PyTorch's linear algebra."""

from typing import Any

import numpy as np

from ..builder import ops
from ..builder.dtypes import INT64
from ..builder.errors import Error
from ..builder.ir.sizes import minimum, product
from ..builder.ir.tensor import Tensor
from ._placeholders import translates
from ._steering import passing

translates("linalg_inv")(ops.inv)
translates("linalg_matrix_exp")(ops.expm)
translates("linalg_slogdet")(ops.slogdet)


def _failed(matrices: Tensor) -> Tensor:
    """For `info`. It is 0 or 1, where LAPACK would say at which row it gave up."""
    return ops.any(~ops.isfinite(matrices), (-2, -1))


def _triangle(a: Tensor, upper: bool) -> Tensor:
    return ops.triu(a) if upper else ops.tril(a)


def _symmetric(a: Tensor) -> Tensor:
    """PyTorch uses one triangle for the value, and both alike for the derivative."""
    return passing(a, (a + a.mT) / 2)


@translates("linalg_inv_ex")
def _inv_ex(a: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    return (inverse := ops.inv(a)), _failed(inverse)


@translates("linalg_tensorinv")
def _tensorinv(a: Tensor, count: int) -> Tensor:
    rows, columns = a.shape[:count], a.shape[count:]
    return ops.reshape(ops.inv(ops.reshape(a, [product(rows), product(columns)])), columns + rows)


@translates("linalg_solve")
def _solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return ops.solve(a, b[..., None])[..., 0]
    return ops.solve(a, b) if left else ops.solve(a.mT, b.mT).mT


@translates("linalg_solve_ex")
def _solve_ex(a: Tensor, b: Tensor, left: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    return _solve(a, b, left), ops.equal(ops.slogdet(a).sign, 0)


@translates("linalg_solve_triangular")
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    x = ops.solve_triangular(a, b if left else b.mT, int(not left), not upper, unit)
    return x if left else x.mT


@translates("triangular_solve")
def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Any:
    x = ops.solve_triangular(a, b, int(transpose), not upper, unit)
    return x, ops.broadcast_to(a, x.shape[:-2] + a.shape[-2:])


@translates("linalg_cholesky", "cholesky")
def _cholesky(a: Tensor, upper: bool) -> Tensor:
    return ops.cholesky(_symmetric(a), upper=upper)


@translates("linalg_cholesky_ex")
def _cholesky_ex(a: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    return (factor := _cholesky(a, upper)), _failed(factor)


@translates("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    # PyTorch gives a derivative also to the triangle that it does not use.
    whole = passing(_triangle(factor, upper), factor)
    lower = whole.mT if upper else whole
    return ops.solve(lower.mT, ops.solve(lower, b))


@translates("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return _cholesky_solve(ops.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@translates("linalg_eigh")
def _eigh(a: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    return ops.eigh(_symmetric(a), triangle)


@translates("linalg_eigvalsh")
def _eigvalsh(a: Tensor, triangle: str) -> Tensor:
    return _eigh(a, triangle)[0]


@translates("_linalg_eigh")
def _eigh_or_values(a: Tensor, triangle: str, compute_v: bool) -> tuple[Tensor, Tensor]:
    values, vectors = _eigh(a, triangle)
    return values, vectors if compute_v else ops.zeros([0], a.dtype)


@translates("_linalg_svd")
def _svd(a: Tensor, full_matrices: bool, compute_uv: bool, driver: str | None) -> Any:
    empty = ops.zeros([0], a.dtype)
    return ops.svd(a, full_matrices) if compute_uv else (empty, ops.svdvals(a), empty)


@translates("linalg_qr")
def _qr(a: Tensor, mode: str) -> Any:
    return (ops.zeros([0], a.dtype), ops.qr(a, mode)) if mode == "r" else ops.qr(a, mode)


@translates("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def _pinv(a: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    if hermitian:
        a = passing(ops.tril(a) + ops.tril(a, -1).mT, a)
    cutoff = ops.relative_cutoff(a, rtol)[..., 0]
    if atol is not None:
        atol, largest = ops.astype(atol, a.dtype), ops.max(ops.svdvals(a), -1)
        cutoff = ops.where(atol > 0, 0, cutoff) if rtol is None else cutoff
        cutoff = ops.maximum(cutoff, atol / ops.maximum(largest, np.finfo(a.dtype).tiny))
    return ops.pinv(a, ops.stop_gradient(cutoff))


@translates("linalg_matrix_sqrth")
def _matrix_root(a: Tensor) -> Tensor:
    values, vectors = _eigh(a, "L")
    return vectors * ops.sqrt(ops.maximum(values, 0))[..., None, :] @ vectors.mT


@translates("linalg_polar")
def _polar(a: Tensor) -> tuple[Tensor, Tensor]:
    u, values, vh = ops.svd(a, full_matrices=False)
    return u @ vh, vh.mT * values[..., None, :] @ vh


def _reflected(a: Tensor, tau: Tensor, x: Tensor, transpose: bool) -> Tensor:
    """The product of the Householder reflections below the diagonal of `a`, applied to x."""
    count, rows = tau.shape[-1], ops.iota(a.shape[-2], 0, 2)

    def reflect(step: Tensor, x: Tensor) -> list[Tensor]:
        i = step if transpose else count - 1 - step
        unit = ops.astype(ops.equal(rows, i), a.dtype)
        v = ops.where(rows > i, ops.take(a, i, -1)[..., None], unit)
        return [x - ops.take(tau, i, -1)[..., None, None] * v * (v.mT @ x)]

    start = ops.broadcast_to(x, a.shape[:-2] + x.shape[-2:])
    return start if count == 0 else ops.fori_loop(count, reflect, [start])[0]


@translates("linalg_householder_product")
def _householder_product(a: Tensor, tau: Tensor) -> Tensor:
    return _reflected(a, tau, ops.eye(a.shape[-2], a.shape[-1], a.dtype), False)


@translates("ormqr")
def _ormqr(a: Tensor, tau: Tensor, x: Tensor, left: bool, transpose: bool) -> Tensor:
    return _reflected(a, tau, x, transpose) if left else _reflected(a, tau, x.mT, not transpose).mT


def _exchanged(a: Tensor, i: Tensor, other: Tensor) -> Tensor:
    """The matrices with their rows `i` and `other[...]` in each other's places."""
    rows, other = ops.iota(a.shape[-2], 0, 2), other[..., None, None]
    order = ops.where(ops.equal(rows, i), other, ops.where(ops.equal(rows, other), i, rows))
    return ops.take_along_axis(a, ops.broadcast_to(order, a.shape), -2)


@translates("linalg_lu_factor")
def _lu_factor(a: Tensor, pivot: bool) -> tuple[Tensor, Tensor]:
    if not pivot:
        raise Error("an LU decomposition without pivots has no translation. Pass pivot=True.")
    count = minimum(*a.shape[-2:])
    rows, columns = ops.iota(a.shape[-2], 0, 2), ops.iota(a.shape[-1], 1, 2)

    def eliminate(i: Tensor, lu: Tensor, pivots: Tensor) -> list[Tensor]:
        best = ops.argmax(ops.where(rows[:, 0] >= i, abs(ops.take(lu, i, -1)), -1), -1)
        lu = _exchanged(lu, i, best)
        row, column = ops.take(lu, i, -2)[..., None, :], ops.take(lu, i, -1)[..., None]
        corner = ops.take(row, i, -1)[..., None]
        factors = column / ops.where(ops.equal(corner, 0), 1, corner)
        below = ops.where(columns > i, lu - factors * row, ops.where(columns < i, lu, factors))
        chosen = ops.where(ops.equal(ops.iota(count), i), best[..., None] + 1, pivots)
        return [ops.where(rows > i, below, lu), chosen]

    start = [a, ops.zeros((*a.shape[:-2], count), INT64)]
    lu, pivots = start if count == 0 else ops.fori_loop(count, eliminate, start)
    return lu, pivots


@translates("linalg_lu_factor_ex", "_lu_with_info")
def _lu_factor_ex(a: Tensor, pivot: bool, check_errors: bool) -> tuple[Tensor, ...]:
    lu, pivots = _lu_factor(a, pivot)
    return lu, pivots, ops.any(ops.equal(ops.diagonal(lu, -2, -1), 0), -1)


@translates("lu_unpack")
def _lu_unpack(lu: Tensor, pivots: Tensor, data: bool, permutation: bool) -> tuple[Tensor, ...]:
    m, count, empty = lu.shape[-2], minimum(*lu.shape[-2:]), ops.zeros([0], lu.dtype)
    rows, p = ops.astype(pivots, INT64) - 1, ops.eye(m, dtype=lu.dtype)
    p = ops.broadcast_to(p, (*lu.shape[:-2], m, m))
    if permutation and count != 0:
        (p,) = ops.fori_loop(count, lambda i, p: [_exchanged(p, i, ops.take(rows, i, -1))], [p])
    lower = ops.tril(ops.narrow(lu, lu.ndim - 1, 0, count), -1) + ops.eye(m, count, lu.dtype)
    upper = ops.triu(ops.narrow(lu, lu.ndim - 2, 0, count))
    return p.mT if permutation else empty, *((lower, upper) if data else (empty, empty))


@translates("linalg_lu")
def _lu(a: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    return _lu_unpack(*_lu_factor(a, pivot), True, True)


@translates("linalg_lu_solve")
def _lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    p, lower, upper = _lu_unpack(lu, pivots, True, True)
    a = p @ lower @ upper
    a = a if left != adjoint else a.mT
    return ops.solve(a, b) if left else ops.solve(a, b.mT).mT
