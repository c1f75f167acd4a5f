"""Decompositions of matrices, and the functions that follow from them, as in NumPy and SciPy.

`eigh`, `svd`, `qr` and least squares are primitives with derivatives of their own, and this module
gives them NumPy's arguments. `expm` is not. It halves the matrix until its norm is at most 0.5,
sums Taylor's series in float64, and squares the result in a loop. Those steps are what is
differentiated.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import match
from .. import primitives as P
from ..dtypes import FLOAT64, INT64
from ..errors import Error, ShapeError
from ..ir import sizes
from ..ir.tensor import Tensor
from . import reductions
from .arithmetic import abs, ceil, isfinite, log, maximum, square, where, widened
from .control import fori_loop
from .creation import eye, ones
from .linalg import right_hand_side, solve, square_matrices
from .operands import Operand, as_float, astype, common
from .products import diagonal, tril, triu
from .shaping import expand_dims, squeeze

# Taylor's series of this degree, on a matrix of at most this norm, is exact in float64, and so are
# its first six derivatives. It is summed in powers of the fourth power.
_EXPM_DEGREE, _EXPM_NORM, _EXPM_STRIDE = 20, 0.5, 4


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def _matrices(a: Operand, what: str) -> Tensor:
    a = as_float(a, what)
    if a.ndim < 2:
        raise ShapeError(
            f"{what} needs matrices, of shape [..., m, n], not {a!r}. Make a vector a column with "
            "x[:, None]."
        )
    return a


def _mirrored(a: Tensor, what: str) -> Tensor:
    a = square_matrices(a, what)
    return where(tril(ones(a.shape[-2:], bool)), a, a.mT)


def eigh(a: Operand, UPLO: str = "L") -> EighResult:
    """Compute the eigenvalues and eigenvectors of symmetric matrices, like `numpy.linalg.eigh`.

    Args:
        a: Matrices of shape `[..., n, n]`. Only one triangle is used, so the gradient is 0 in the
            other.
        UPLO: "L" for the lower triangle, or "U" for the upper one.

    Returns:
        The pair `(eigenvalues, eigenvectors)`: rising values `[..., n]`, and unit vectors in the
        columns of `[..., n, n]`. The sign of a vector may differ from NumPy's.

    Example:
        >>> og.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
        [1.0, 3.0]
    """
    a = _matrices(a, "eigh")
    if UPLO not in ("L", "U", "l", "u"):
        raise Error(f"UPLO of eigh must be 'L' or 'U', not {UPLO!r}.")
    symmetric = _mirrored(widened(a if UPLO in "Ll" else a.mT), "eigh")
    return EighResult(*(astype(y, a.dtype) for y in P.Eigh.bind([symmetric], {"smooth": False})))


def eigvalsh(a: Operand, UPLO: str = "L") -> Tensor:
    """Compute only the eigenvalues of `eigh(a, UPLO)`, like `numpy.linalg.eigvalsh`."""
    return eigh(a, UPLO).eigenvalues


def svd(
    a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Compute the singular value decomposition, like `numpy.linalg.svd`.

    Args:
        a: Matrices of shape `[..., m, n]`.
        full_matrices: If false, `U` has only `k = min(m, n)` columns, and `Vh` only `k` rows.
        compute_uv: If false, return only `S`.
        hermitian: Use only the lower triangle of `a`, which stands for a symmetric matrix.

    Returns:
        `(U, S, Vh)`, with falling values `S` of shape `[..., k]`. The sign of a pair of vectors
        may differ from NumPy's.

    Example:
        >>> og.linalg.svd([[0.0, 2.0], [3.0, 0.0], [0.0, 0.0]]).S.tolist()
        [3.0, 2.0]
    """
    a = _matrices(a, "svd")
    wide = _mirrored(widened(a), "svd") if hermitian else widened(a)
    is_full = bool(full_matrices and compute_uv) and a.shape[-2] != a.shape[-1]
    s, u, v = (astype(y, a.dtype) for y in P.Svd.bind([wide], {"full": is_full, "smooth": False}))
    return SVDResult(u, s, v.mT) if compute_uv else s


def svdvals(a: Operand) -> Tensor:
    """Compute the singular values of each matrix, in falling order, like `numpy.linalg.svdvals`."""
    values: Tensor = svd(a, compute_uv=False)
    return values


def qr(a: Operand, mode: str = "reduced") -> Any:
    """Factor matrices into orthonormal columns and an upper triangle, like `numpy.linalg.qr`.

    Args:
        a: Matrices of shape `[..., m, n]`.
        mode: "reduced" gives `Q` only `min(m, n)` columns, "complete" gives it `m`, and "r" returns
            only the reduced `R`.

    Returns:
        The pair `(Q, R)`, with NumPy's signs.
    """
    a = _matrices(a, "qr")
    if mode not in ("reduced", "complete", "r"):
        raise Error(f"qr has no mode {mode!r}. Use 'reduced', 'complete' or 'r'.")
    q, r = (astype(y, a.dtype) for y in P.Qr.bind([widened(a)], {"full": mode == "complete"}))
    return r if mode == "r" else QRResult(q, r)


def relative_cutoff(a: Tensor, given: Operand | None) -> Tensor:
    """Of shape `[..., 1]`: the fraction of the largest singular value up to which others are 0."""
    if given is None:
        given = astype(sizes.maximum(*a.shape[-2:]), a.dtype) * float(np.finfo(a.dtype).eps)
    return expand_dims(astype(given, a.dtype), -1)


def rank_from(values: Tensor, cutoff: Tensor) -> Tensor:
    return reductions.sum(values > values[..., :1] * cutoff, -1)


def pinv(
    a: Operand,
    rcond: Operand | None = None,
    hermitian: bool = False,
    *,
    rtol: Operand | None = None,
) -> Tensor:
    """Compute the Moore-Penrose pseudo-inverse, like `numpy.linalg.pinv`.

    Args:
        a: Matrices of shape `[..., m, n]`.
        rcond: Singular values up to this fraction of the largest count as 0. The default is the
            array API's, `max(m, n)` times the dtype's epsilon.
        hermitian: Use only the lower triangle of `a`, which stands for a symmetric matrix.
        rtol: The array API's name for `rcond`.

    Returns:
        A Tensor of shape `[..., n, m]`. Its derivatives hold along changes that keep the rank.
    """
    a = _matrices(a, "pinv")
    wide = _mirrored(widened(a), "pinv") if hermitian else widened(a)
    cutoff = relative_cutoff(wide, rtol if rcond is None else rcond)
    return astype(P.Lstsq(wide, expand_dims(cutoff, -1)), a.dtype)


def lstsq(
    a: Operand, b: Operand, rcond: Operand | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find the shortest `x` that minimises `norm(a @ x - b)`, like `numpy.linalg.lstsq`.

    Args:
        a: Matrices of shape `[..., m, n]`.
        b: One vector, `[m]`, or matrices, `[..., m, k]`. The leading axes broadcast.
        rcond: As in `pinv`.

    Returns:
        `(x, residuals, rank, singular values)`. The sums of squared residuals have the shape
        `[..., k]`, also where NumPy would leave them out.

    Example:
        >>> np.asarray(og.linalg.lstsq(np.ones((2, 1)), [1.0, 3.0])[0])
        array([2.])
    """
    a, b = (as_float(each, "lstsq") for each in common(a, b))
    wide = widened(_matrices(a, "lstsq"))
    columns = widened(right_hand_side(a, b, "lstsq"))
    is_negative = isinstance(rcond, int | float) and rcond < 0
    cutoff = relative_cutoff(wide, float(np.finfo(wide.dtype).eps) if is_negative else rcond)
    x, values = P.Lstsq(wide, expand_dims(cutoff, -1), columns), svdvals(wide)
    residuals = reductions.sum(square(wide @ x - columns), -2)
    x = astype(squeeze(x, -1) if b.ndim == 1 else x, a.dtype)
    return x, astype(residuals, a.dtype), rank_from(values, cutoff), astype(values, a.dtype)


def solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solve `a @ x = b` for triangular matrices, like `scipy.linalg.solve_triangular`.

    Args:
        a: Matrices of shape `[..., n, n]`. The other triangle is not used.
        b: One vector, `[n]`, or matrices, `[..., n, k]`. The leading axes broadcast.
        trans: 1 or "T" solves `a.mT @ x = b`.
        lower: Use the lower triangle, and not the upper one.
        unit_diagonal: Take the diagonal to be ones.
        overwrite_b: Has no effect.
        check_finite: Has no effect. A 0 on the diagonal gives inf or NaN.

    Returns:
        `x`, which is `[..., n]` for a vector and otherwise `[..., n, k]`.

    Example:
        >>> a = og.Graph().input("a", "float64", [2, 2])
        >>> x = og.linalg.solve_triangular(a, [4, 8])
        >>> og.Session({"x": x}).run({"a": [[2, 1], [0, 4]]})["x"]
        array([1., 2.])
    """
    a, b = (as_float(each, "solve_triangular") for each in common(a, b))
    a = square_matrices(a, "solve_triangular")
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise Error(f"trans of solve_triangular must be 0, 1, 'N' or 'T', not {trans!r}.")
    # Elimination exchanges no rows of an upper triangle, and skips a result of cholesky altogether.
    upper = a.mT if lower else a
    if unit_diagonal:
        upper = triu(upper, 1) + eye(a.shape[-1], dtype=a.dtype)
    elif not match.node_of(upper.mT, P.Cholesky):
        upper = triu(upper)
    return solve(upper.mT if bool(lower) == (trans in (0, "N")) else upper, b)


def _taylor_less_identity(a: Tensor, identity: Tensor) -> Tensor:
    powers = [identity, a]
    while len(powers) <= _EXPM_STRIDE:
        powers.append(powers[-1] @ a)
    total = None
    for start in range(_EXPM_DEGREE - _EXPM_STRIDE, -1, -_EXPM_STRIDE):
        terms = [powers[i] / math.factorial(start + i) for i in range(_EXPM_STRIDE, 0, -1)]
        total = sum(terms, start=terms.pop(0) if total is None else total @ powers[-1])
    assert total is not None
    return total


def expm(a: Operand) -> Tensor:
    """Compute the matrix exponential, like `scipy.linalg.expm`.

    Args:
        a: Square matrices, `[..., n, n]`.

    Returns:
        A Tensor in the shape of `a`.

    Example:
        >>> og.linalg.expm([[0.0, 5.0], [0.0, 0.0]]).tolist()
        [[1.0, 5.0], [0.0, 1.0]]
    """
    a = as_float(a, "expm")
    wide = astype(square_matrices(a, "expm"), FLOAT64)
    identity = eye(wide.shape[-1], dtype=FLOAT64)
    norm = reductions.max(reductions.sum(abs(wide), -2, keepdims=True), -1, keepdims=True)
    halvings = ceil(log(where(isfinite(norm), maximum(norm / _EXPM_NORM, 1), 1)) / math.log(2))

    # The result is held as rest + diag(ones), so that a diagonal entry near 1 keeps the digits of
    # its distance from 1. One that decays gives its 1 back, and keeps its own digits.
    def squared(index: Tensor, rest: Tensor, ones: Tensor) -> list[Tensor]:
        moved = ones * (expand_dims(diagonal(rest, -2, -1), -1) < -0.5)
        rest, ones = rest + identity * moved, ones - moved
        is_due = astype(index, FLOAT64) < halvings
        return [where(is_due, rest @ rest + rest * (ones + ones.mT), rest), ones]

    start = [
        _taylor_less_identity(wide * 0.5**halvings, identity),
        ones((*wide.shape[:-1], 1), FLOAT64),
    ]
    most = astype(maximum(reductions.max(halvings), 0), INT64)
    rest, kept = fori_loop(most, squared, start)
    return astype(rest + identity * kept, a.dtype)


def tie_means(x: Tensor, values: Tensor) -> Tensor:
    """For rows `[..., 1, k]`, each element of x averaged over the places of equal `values`."""
    is_equal = (values == values.mT) | eye(values.shape[-1], dtype=bool)
    total = reductions.sum(where(is_equal, x.mT, 0), -2, keepdims=True)
    return total / astype(reductions.sum(is_equal, -2, keepdims=True), x.dtype)


def unless_ties_differ(x: Tensor, values: Tensor) -> Tensor:
    """Those means, but NaN where the elements that they average differ by more than rounding."""
    means = tie_means(x, values)
    spread = tie_means(abs(x - means), values)
    return where(spread > abs(means) * float(np.finfo(x.dtype).eps) ** 0.4, math.nan, means)
