"""Square weights that one product uses as they are, and another transposed.

OpenVINO repacks a weight for each product, and keeps the results under the weight's address and
shape. A square weight has the shape of its transpose, so the second product gets the first one's.
"""

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, FLOAT64, is_float
from ....builder.ir import sizes
from ....builder.ir.tensor import Tensor
from ..kernel import kernel
from ..marks import with_mark
from ..rewriter import Rules, current
from ..tables import in_derivative

RULES = Rules()

# From this many rows on, transposing a result costs little beside the product, and a copy much.
_LEAST_ROWS_TO_SWAP = 512


def _may_be_mixed_up(w: Tensor) -> bool:
    if current().target.shares_square_weights or w.is_fed or not in_derivative():
        return False
    return is_float(w.dtype) and len({node.op for node in current().readers(w)}) > 1


def _copy(w: Tensor, is_transposed: bool) -> Tensor:
    """One for each way of using w. Engines fold it as they load; an Identity they would delete."""
    held = with_mark(w, None)
    copy = kernel("Max" if is_transposed else "Min", held, held, shape=w.shape)
    return with_mark(copy, P.Identity.name, held)


def own_filters(w: Tensor, groups: int, is_transposed: bool) -> Tensor:
    """What a Conv, or a ConvTranspose, takes in place of the filters w."""
    is_square = w.shape[0] == groups * w.shape[1] and w.shape[1] != 1
    return _copy(w, is_transposed) if is_square and _may_be_mixed_up(w) else w


@RULES.register(P.MatMul)
def _product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if not b.has_rank or b.shape[-1] != b.shape[-2] or b.shape[-1] == 1:
        return None
    is_transposed = b.node.op is P.Transpose
    w = match.source(b, P.Transpose) if is_transposed else b
    if not _may_be_mixed_up(w) or (is_transposed and w is not b.node.inputs[0]):
        return None
    is_large = w.ndim == 2 and sizes.at_least(w.shape[0], _LEAST_ROWS_TO_SWAP)
    if not (is_large and y.has_rank and w.dtype in (FLOAT32, FLOAT64)):
        copy = _copy(w, is_transposed)
        return P.MatMul(a, P.Transpose(copy, **b.node.attrs) if is_transposed else copy)
    # Only a weight on the right is repacked.
    rows = ops.reshape(a, [sizes.product(a.shape[:-1]), a.shape[-1]])
    flags = {"transA": int(not is_transposed), "transB": 1}
    return ops.reshape(kernel("Gemm", w, rows, shape=rows.shape[::-1], **flags).mT, y.shape)
