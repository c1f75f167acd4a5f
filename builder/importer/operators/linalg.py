"""Matrix products, the determinant, and the matrix functions that our own files mark."""

from ... import ops
from ... import primitives as P
from ...errors import ShapeError
from ...files.conventions import MARK_PREFIX
from ...ir.node import Primitive
from ...ir.tensor import Tensor
from ..registry import NodeInfo, importer

MARKED = {MARK_PREFIX + op.name: op for op in P.MATRIX_FUNCTIONS}


@importer("MatMul", keep=False)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@importer("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    node: NodeInfo | None = None,
) -> Tensor:
    is_general = node is not None and node.opset >= 29
    if b.ndim != 2 or (a.ndim != 2 and not is_general):
        raise ShapeError(f"Gemm needs two matrices, not {a!r} and {b!r}.")
    y = ops.matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    return y + ops.broadcast_to(c if beta == 1 else c * beta, y.shape)


@importer("Det", keep=False)
def _det(x: Tensor) -> Tensor:
    return ops.det(x)


@importer("Inverse", domain="com.microsoft", keep=False)
def _inverse(x: Tensor) -> Tensor:
    return ops.astype(ops.inv(ops.widened(x)), x.dtype)


def restored(op: Primitive, *matrices: Tensor) -> Tensor:
    """A marked function, on operands whose sizes were proven to fit when the file was written."""
    n = matrices[0].shape[-1]
    sides = [(n, n)] * len(matrices)
    if op is P.Solve:
        sides[1] = n, matrices[1].shape[-1]
    pairs = zip(matrices, sides, strict=True)
    return op(*(ops.assume_shape(matrix, matrix.shape[:-2] + side) for matrix, side in pairs))
