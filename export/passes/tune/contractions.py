"""Sums of broadcast products as matrix products, which never hold the product in memory."""

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64
from ....builder.ir.sizes import at_least, product
from ....builder.ir.tensor import Tensor
from ..rewriter import current
from ..tables import in_derivative, is_for_cpu, is_small, spread, tuning
from .scales import factorings

_LONGEST_DOT = 64


def _matrix(x: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis not in rows + columns]
    shape = [product(x.shape[axis] for axis in axes) for axes in (rows, columns)]
    return ops.reshape(ops.transpose(x, others + rows + columns), shape)


@tuning(P.ReduceSum)
def _contract(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """The sum over all axes of a small factor, times a large one: the gradient of kron, for one."""
    if y.dtype not in (FLOAT32, FLOAT64) or not in_derivative() or is_small(x):
        return None
    summed = [axis for axis in axes if x.shape[axis] != 1]
    kept = [axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] != 1]
    for large, small in factorings(x):
        covered = tuple(size if axis in summed else 1 for axis, size in enumerate(x.shape))
        if (
            kept
            and large.shape == x.shape
            and (1,) * (x.ndim - small.ndim) + small.shape == covered
        ):
            vector = ops.with_rank(small, x.ndim)
            if max(summed) < min(kept):
                found = P.MatMul(_matrix(vector, [], summed), _matrix(large, summed, kept))
            else:
                found = P.MatMul(_matrix(large, kept, summed), _matrix(vector, summed, []))
            return ops.reshape(found, y.shape)
    return None


@tuning(P.Transpose)
def _transpose_factors(y: Tensor, x: Tensor, perm: tuple[int, ...]) -> Tensor | None:
    """An outer product, such as each sample's gradient in a matrix, is made in its final layout."""
    if x.node.op is not P.Mul or not in_derivative() or current().is_shared(x):
        return None
    if not all(spread(factor) < spread(x) for factor in x.node.inputs):
        return None
    return P.Mul(*(ops.transpose(ops.with_rank(each, x.ndim), perm) for each in x.node.inputs))


@tuning(P.MatMul)
def _short_dots(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """MatMul takes 100 ns for each matrix of a batch, however small it is."""
    if y.dtype not in (FLOAT32, FLOAT64) or is_small(y) or y.shape[-2:] != (1, 1):
        return None
    if a.shape[-1] != b.shape[-2] or b.ndim == 2 or not is_for_cpu():
        return None
    if not at_least(_LONGEST_DOT, a.shape[-1]):
        return None
    return ops.reshape(ops.sum(ops.squeeze(a, -2) * ops.squeeze(b, -1), -1, True), y.shape)


@tuning(P.ReduceSum)
def _sum_without_last_one(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """With a last axis of size 1 the kernel is twenty times as slow."""
    if is_small(x) or x.shape[-1] != 1 or not is_for_cpu():
        return None
    others = [axis for axis in axes if axis < x.ndim - 1]
    return ops.reshape(ops.sum(ops.squeeze(x, -1), others, keepdims=True), y.shape)
