"""Products of vectors, matrices and tensors."""

from collections.abc import Sequence

from .. import primitives as P
from ..dtypes import BOOL
from ..errors import DTypeError, ShapeError
from ..ir import sizes
from ..ir.sizes import Dim, product
from ..ir.tensor import Tensor
from .arithmetic import where
from .creation import iota
from .gather import take
from .operands import Axes, Operand, as_axes, as_axis, as_size, as_tensor, common
from .reductions import sum
from .shaping import checked_shape, interleave, moveaxis, reshape, squeeze, transpose, with_rank
from .slicing import embed_axes, slice_axis


def matmul(x: Operand, y: Operand) -> Tensor:
    """Compute the matrix product `x @ y`, like `numpy.matmul`. Leading axes broadcast."""
    x, y = common(x, y)
    if x.dtype == BOOL:
        raise DTypeError("matmul needs numbers, not bool. Convert its operands with astype.")
    if x.ndim == 0 or y.ndim == 0:
        raise ShapeError(
            f"matmul needs operands of rank 1 or more, not {x!r} and {y!r}. To multiply by a "
            "scalar, use *."
        )
    result = P.MatMul(with_rank(x, max(x.ndim, 2)), y if y.ndim > 1 else reshape(y, [y.size, 1]))
    added = [axis for axis, operand in ((-2, x), (-1, y)) if operand.ndim == 1]
    return squeeze(result, added) if added else result


def dot(x: Operand, y: Operand) -> Tensor:
    """Sum products over the last axis of `x` and the last but one of `y`, like `numpy.dot`."""
    x, y = common(x, y)
    if x.ndim == 0 or y.ndim == 0:
        return x * y
    if y.ndim <= 2:
        return matmul(x, y)
    inner, *outer = (y := moveaxis(y, -2, 0)).shape
    return reshape(matmul(x, reshape(y, [inner, product(outer)])), [*x.shape[:-1], *outer])


def tensordot(x: Operand, y: Operand, axes: int | Sequence[Axes] = 2) -> Tensor:
    """Sum products over some axes of `x` and of `y`, like `numpy.tensordot`.

    An int `axes` means the last so many axes of `x` and the first of `y`. A pair of axes, or of
    lists of them, names those of `x` and those of `y`.
    """
    x, y = common(x, y)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) and axes >= 0 else axes
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise ShapeError(f"axes of tensordot must be a count or a pair, not {axes!r}.")
    of_x, of_y = as_axes(pair[0], x.ndim), as_axes(pair[1], y.ndim)
    x = transpose(x, [*(axis for axis in range(x.ndim) if axis not in of_x), *of_x])
    y = transpose(y, [*of_y, *(axis for axis in range(y.ndim) if axis not in of_y)])
    rows, columns = x.shape[: x.ndim - len(of_x)], y.shape[len(of_y) :]
    inner = x.shape[len(rows) :]
    y = checked_shape(y, inner + columns, "y of tensordot, with its summed axes first,")
    left = reshape(x, [product(rows), product(inner)])
    return reshape(matmul(left, reshape(y, [product(inner), product(columns)])), rows + columns)


def cross(x: Operand, y: Operand, axis: int = -1) -> Tensor:
    """Compute the cross product of the vectors of length 3 along `axis`, like `numpy.cross`."""

    def turned(vectors: Tensor) -> tuple[Tensor, Tensor]:
        shape = P.replace_axes(vectors.shape, [as_axis(axis, vectors.ndim)], [3])
        vectors = moveaxis(checked_shape(vectors, shape, "an operand of cross"), axis, -1)
        return take(vectors, [1, 2, 0], -1), take(vectors, [2, 0, 1], -1)

    (x_next, x_last), (y_next, y_last) = map(turned, common(x, y))
    return moveaxis(x_next * y_last - x_last * y_next, -1, axis)


def outer(x: Operand, y: Operand) -> Tensor:
    """Multiply each element of `x` by each of `y`, to give a matrix, like `numpy.outer`."""
    x, y = common(x, y)
    return reshape(x, [x.size, 1]) * reshape(y, [1, y.size])


def kron(x: Operand, y: Operand) -> Tensor:
    """Compute the Kronecker product of `x` and `y`, like `numpy.kron`."""
    x, y = common(x, y)
    rank = max(x.ndim, y.ndim)
    left, right, ones = with_rank(x, rank).shape, with_rank(y, rank).shape, (1,) * rank
    blocks = reshape(x, interleave(left, ones)) * reshape(y, interleave(ones, right))
    return reshape(blocks, [a * b for a, b in zip(left, right, strict=True)])


def diagonal(x: Operand, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Take the main diagonal over two axes, like `numpy.diagonal` without its `offset`."""
    x = moveaxis(x, [axis1, axis2], [-2, -1])
    *batch, rows, columns = x.shape
    flat = reshape(x, [*batch, rows * columns])
    return take(flat, iota(sizes.minimum(rows, columns)) * (columns + 1), -1)


def diag(x: Operand, k: Dim | Tensor = 0) -> Tensor:
    """Take the k-th diagonal of a matrix, or put a vector there, like `numpy.diag`."""
    x, k = as_tensor(x), as_size(k)
    row, column = sizes.maximum(-k, 0), sizes.maximum(k, 0)
    if x.ndim == 2:
        return diagonal(slice_axis(slice_axis(x, 0, row, None), 1, column, None))
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, not {x!r}. For a batch, use diagonal.")
    side = x.shape[0] + row + column
    columns = embed_axes(x, {0: (column, side, 1)})
    return where(iota(side, 1, 2) - iota(side, 0, 2) == k, columns, as_tensor(0, x.dtype))


def trace(x: Operand, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Sum the main diagonal over two axes, like `numpy.trace` without its `offset`."""
    return sum(diagonal(x, axis1, axis2), -1)


def _above_diagonal(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"triu and tril need a matrix, not {x!r}. Give it the shape [..., m, n].")
    return iota(x.shape[-1], 1, 2) - iota(x.shape[-2], 0, 2)


def triu(x: Operand, k: Dim | Tensor = 0) -> Tensor:
    """Set the elements below the k-th diagonal to 0, like `numpy.triu`."""
    x = as_tensor(x)
    return where(_above_diagonal(x) >= k, x, as_tensor(0, x.dtype))


def tril(x: Operand, k: Dim | Tensor = 0) -> Tensor:
    """Set the elements above the k-th diagonal to 0, like `numpy.tril`."""
    x = as_tensor(x)
    return where(_above_diagonal(x) <= k, x, as_tensor(0, x.dtype))
