"""Where an index can point, judging from how it was computed."""

from ...builder import primitives as P
from ...builder.dtypes import INT32, INT64
from ...builder.ir.node import Node
from ...builder.ir.tensor import Tensor
from ...builder.match import Matcher

_INDEX_DTYPES = {INT32, INT64}


def _keeps_indices(node: Node) -> bool:
    return node.op is P.Cast and {node.outputs[0].dtype, node.inputs[0].dtype} <= _INDEX_DTYPES


def unaliased(tensor: Tensor, reshaped: bool = False) -> Tensor:
    """The first Tensor that has these elements, in this shape or with `reshaped` in any."""
    matcher = Matcher(ignores=_keeps_indices)
    return matcher.source(tensor, "alias", "reshape" if reshaped else P.Assume)


def index_column(index: Tensor, column: int) -> tuple[Tensor, int]:
    """The part of a concatenated N-d index that holds a column, and the column's place in it."""
    joined = unaliased(index)
    if joined.node.op is P.Concat and joined.node.attrs["axis"] == index.ndim - 1:
        start = 0
        for part in joined.node.inputs:
            width = part.shape[-1]
            if not isinstance(width, int):
                break
            if column < start + width:
                return index_column(part, column - start)
            start += width
    return index, column


def max_pool_of(index: Tensor) -> Node | None:
    """The MaxPool whose winners these are, as positions in its flattened image."""
    winners = unaliased(index, reshaped=True)
    node = winners.node
    if node.op is not P.Onnx or node.outputs[-1] is not winners:
        return None
    form = node.attrs["form"]
    is_pool = (form.domain, form.op_type) == ("", "MaxPool")
    return node if is_pool and not form.attribute_values().get("storage_order") else None
