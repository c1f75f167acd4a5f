"""Linear systems, determinants and factors of square matrices, as in numpy.linalg."""

from typing import NamedTuple

from .. import primitives as P
from ..errors import ShapeError
from ..ir import sizes
from ..ir.tensor import Tensor
from .arithmetic import widened
from .creation import eye
from .operands import Operand, as_float, astype, common
from .shaping import checked_shape, expand_dims, squeeze


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def square_matrices(a: Tensor, what: str) -> Tensor:
    """`a` with one symbol for its last two sizes."""
    if a.ndim < 2 or sizes.differ(*a.shape[-2:]):
        raise ShapeError(
            f"{what} needs square matrices, not {a!r}. Give it the shape [..., n, n]. For other "
            "matrices, use og.linalg.lstsq, pinv or svd."
        )
    n = sizes.agree(a.shape[-2], a.shape[-1], what)
    return checked_shape(a, (*a.shape[:-2], n, n), what)


def _square(a: Tensor, what: str) -> Tensor:
    return widened(square_matrices(a, what))


def right_hand_side(a: Tensor, b: Tensor, what: str) -> Tensor:
    """b as matrices with as many rows as those of a."""
    columns, n = expand_dims(b, 1) if b.ndim == 1 else b, a.shape[-2]
    if b.ndim == 0 or sizes.differ(columns.shape[-2], n):
        raise ShapeError(
            f"{what} needs b of shape [{n}] or [..., {n}, k] for {a!r}, not {b!r}. For a batch of "
            "vectors, pass b[..., None] and take [..., 0] of the result."
        )
    return checked_shape(columns, P.replace_axes(columns.shape, [columns.ndim - 2], [n]), "b")


def solve(a: Operand, b: Operand) -> Tensor:
    """Solve `a @ x = b` by elimination with partial pivoting, like `numpy.linalg.solve`.

    Args:
        a: Square matrices, `[..., n, n]`. A singular one gives inf or NaN.
        b: One vector, `[n]`, or matrices, `[..., n, k]`. The leading axes broadcast.

    Returns:
        `x`, which is `[..., n]` for a vector and otherwise `[..., n, k]`.

    Example:
        >>> a = og.Graph().input("a", "float64", ["n", "n"])
        >>> og.Session({"x": og.linalg.solve(a, [2, 8])}).run({"a": [[0, 2], [4, 0]]})["x"]
        array([2., 1.])
    """
    a, b = (as_float(each, "solve") for each in common(a, b))
    wide = _square(a, "solve")
    columns = right_hand_side(wide, b, "solve")
    x = astype(P.Solve(wide, widened(columns)), a.dtype)
    return squeeze(x, -1) if b.ndim == 1 else x


def inv(a: Operand) -> Tensor:
    """Invert each matrix, like `numpy.linalg.inv`.

    To multiply by the inverse, `solve` is quicker and more accurate.

    Args:
        a: Square matrices, `[..., n, n]`. A singular one gives inf or NaN.

    Returns:
        A Tensor in the shape of `a`.
    """
    a = as_float(a, "inv")
    wide = _square(a, "inv")
    return astype(P.Solve(wide, eye(wide.shape[-1], dtype=wide.dtype)), a.dtype)


def det(x: Operand) -> Tensor:
    """Compute the determinant of each matrix, like `numpy.linalg.det`.

    Its derivatives of every order are right at singular matrices too.

    Args:
        x: Square matrices, `[..., n, n]`.

    Returns:
        A Tensor of shape `[...]`. Where it may overflow, use `linalg.slogdet`.
    """
    x = as_float(x, "det")
    return astype(P.Det(_square(x, "det")), x.dtype)


def slogdet(a: Operand) -> SlogdetResult:
    """Compute the sign and the logarithm of each determinant, like `numpy.linalg.slogdet`.

    Args:
        a: Square matrices, `[..., n, n]`. A singular one gives 0 and -inf.

    Returns:
        The pair `(sign, logabsdet)`, each of shape `[...]`.

    Example:
        >>> a = og.Graph().input("a", "float64", [2, 2])
        >>> da = og.grad(og.linalg.slogdet(a).logabsdet, a)
        >>> og.Session({"da": da}).run({"a": [[2, 0], [0, 4]]})["da"].diagonal()
        array([0.5 , 0.25])
    """
    a = as_float(a, "slogdet")
    wide = _square(a, "slogdet")
    return SlogdetResult(astype(P.DetSign(wide), a.dtype), astype(P.LogAbsDet(wide), a.dtype))


def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    """Compute the lower triangular `L` with `L @ L.mT == a`, like `numpy.linalg.cholesky`.

    Args:
        a: Positive definite matrices, `[..., n, n]`; any other gives NaN. As in NumPy, only the
            lower triangle is read, so the gradient is 0 above it.
        upper: Read the upper triangle instead, and return `L.mT`.

    Returns:
        A Tensor in the shape of `a`.
    """
    a = as_float(a, "cholesky")
    wide = _square(a, "cholesky")
    return astype(P.Cholesky(wide.mT).mT if upper else P.Cholesky(wide), a.dtype)
