"""Matrix products and the determinant."""

from ... import ops
from ...errors import ShapeError
from ...ir.tensor import Tensor
from ..registry import NodeInfo, importer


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
