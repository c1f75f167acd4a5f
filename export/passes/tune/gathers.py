"""N-d gathers and scatters as ones along a single axis, which share the flat index."""

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir.sizes import Shape, product
from ....builder.ir.tensor import Tensor
from ....builder.ops.gather import by_whole_slices
from ..kernel import kernels
from ..marks import Positions
from ..rewriter import current
from ..tables import tuning


def _flat_index(index: Tensor, shape: Shape) -> Tensor:
    depth = int(index.shape[-1])
    if depth < 2:
        return ops.flat_index(index, shape)
    # Split copies the columns faster than Gather does.
    rows = ops.reshape(index, [product(index.shape[:-1]), depth])
    parts = [(rows.dtype, [rows.shape[0], 1])] * depth
    columns = kernels("Split", [rows], parts, axis=1, num_outputs=depth)
    flat = ops.flat_positions([ops.flatten(column) for column in columns], shape)
    return Positions(ops.reshape(flat, index.shape[:-1]))


@tuning(P.GatherNDAdd)
def along_one_axis(y: Tensor, updates: Tensor, index: Tensor, shape: Tensor) -> Tensor:
    rows = product(y.shape[: int(index.shape[-1])])
    return ops.reshape(ops.take_add(updates, _flat_index(index, y.shape), rows), y.shape)


@tuning(P.GatherND)
def _gather_nd(y: Tensor, x: Tensor, index: Tensor) -> Tensor | None:
    # Gather is two to seven times as fast, once a scatter needs the flat index anyway.
    if not any(reader.op is P.GatherNDAdd for reader in current().readers(index)):
        return None
    depth = int(index.shape[-1])
    rows = ops.reshape(x, [product(x.shape[:depth]), *x.shape[depth:]])
    return ops.take(rows, _flat_index(index, x.shape), 0)


@tuning(P.TakeAlong, P.TakeAlongAdd)
def _whole_slices(y: Tensor, *operands: Tensor, axis: int) -> Tensor | None:
    return by_whole_slices(y.node)
