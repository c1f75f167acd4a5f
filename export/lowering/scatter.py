"""Scatter-adds. ScatterND loses updates when threads meet at a repeated index, so none uses it.

ScatterElements is safe, but takes about 5 ns an element on one thread. So wide rows are instead
gathered into a table of slots for each destination and summed there, which is ten times as fast.
"""

from typing import NamedTuple

from ...builder import ops, sizes
from ...builder import primitives as P
from ...builder.dtypes import INT64, is_float
from ...builder.node import Node
from ...builder.sizes import Dim, product
from ...builder.tensor import Tensor
from ...builder.values import elements, sizes_tensor
from ..kernel import Kernel, kernel, kernels
from ..rewriter import current
from ..rewrites.gathers import along_one_axis
from ..rewrites.tables import is_for_cpu, uniform
from .table import lowering

# Sorting an index costs as much as scattering about this many elements with it.
_LEAST_WIDTH_TO_SORT = 48
_LEAST_WIDTH = 8
_LEAST_UPDATES = 256
# The table has a row for each destination, which is wasted on an embedding that is read sparsely.
_MOST_STATIC_ROWS_PER_UPDATE, _MOST_STATIC_ROWS = 2, 8192


def _scatter_add(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    return kernel("ScatterElements", x, index, updates, shape=x.shape, axis=axis, reduction="add")


def _is_scatter_add(form: P.Form) -> bool:
    return form.op_type == "ScatterElements" and any(a.s == b"add" for a in form.attribute_protos())


def _scatter_rows(x: Tensor, index: Tensor, rows: Tensor, axis: int) -> Tensor:
    column = ops.reshape(index, [index.size] + [1] * (x.ndim - axis - 1))
    return _scatter_add(x, ops.broadcast_to(column, rows.shape), rows, axis)


class _Slots(NamedTuple):
    # [destinations, slots]: the position of an update, or one past the last for an empty slot.
    table: Tensor
    # The positions of the updates that found no slot, and their destinations.
    rest: Tensor
    rest_index: Tensor


def _slots(index: Tensor, length: Dim, ordered: bool) -> _Slots:
    count, counter = index.size, ops.iota(index.size)
    order = counter
    if not ordered:
        # Looking the index up wraps a negative one, and fails on one that is out of range.
        inputs = [ops.take(ops.iota(length), index, 0), sizes_tensor([count])]
        index, order = kernels("TopK", inputs, [(INT64, [count])] * 2, largest=0)
    filled = _scatter_add(ops.zeros([length], INT64), index, ops.ones([count], INT64), 0)
    starts = P.CumSum(filled, axis=0, exclusive=True, reverse=False)
    # Twice the mean at most, so that one crowded destination cannot blow the table up.
    width = ops.minimum(P.ReduceMax(filled, axes=(0,)), sizes_tensor([2 * count // (length + 1)]))
    slot = ops.iota(elements(width)[0])
    is_filled = slot < ops.expand_dims(filled, 1)
    table = ops.where(is_filled, ops.expand_dims(starts, 1) + slot, sizes_tensor([count]))
    if not ordered:
        table = ops.take(ops.concatenate([order, sizes_tensor([count])]), table, 0)
    is_left = width <= counter - ops.take(starts, index, 0)
    (rest,) = ops.constant_op("Compress", order, is_left, axis=0)
    return _Slots(table, rest, kernel("Compress", index, is_left, shape=rest.shape, axis=0))


def _width(node: Node) -> Dim:
    shape, axis = node.outputs[0].shape, node.attrs["axis"]
    return product(shape[:axis] + shape[axis + 1 :])


def _pays_to_sort(y: Tensor, index: Tensor, length: Dim, ordered: bool) -> bool:
    if not is_float(y.dtype) or not is_for_cpu() or sizes.at_least(_LEAST_UPDATES, index.size):
        return False
    is_known = isinstance(index.size, int)
    most = index.size * _MOST_STATIC_ROWS_PER_UPDATE if is_known else _MOST_STATIC_ROWS
    if sizes.at_least(length, most):
        return False
    # All scatters with this index share one table. A dynamic width counts as wide.
    scatters = [node for node in current().readers(index) if node.op is P.TakeAdd] or [y.node]
    is_narrow = sizes.at_least(_LEAST_WIDTH - 1, _width(y.node))
    total = sum(map(_width, scatters))
    return not is_narrow and (ordered or not sizes.at_least(_LEAST_WIDTH_TO_SORT - 1, total))


def _add_by_slots(rows: Tensor, slots: _Slots, axis: int) -> Tensor:
    inner = product(rows.shape[axis + 1 :])
    if axis and sizes.at_least(_LEAST_WIDTH - 1, inner):
        # Gather copies whole rows quickly, and single elements slowly.
        return ops.moveaxis(_add_by_slots(ops.moveaxis(rows, axis, 0), slots, 0), 0, axis)
    with_zeros = ops.embed_axes(rows, {axis: (0, rows.shape[axis] + 1, 1)})
    gathered = ops.take(with_zeros, slots.table, axis)
    shape = gathered.shape[: axis + 1] + gathered.shape[axis + 2 :]
    total = kernel("ReduceSum", gathered, sizes_tensor([axis + 1]), shape=shape, keepdims=0)
    return _scatter_rows(total, slots.rest_index, ops.take(rows, slots.rest, axis), axis)


@lowering(P.TakeAdd)
def _take_add(
    y: Tensor, updates: Tensor, index: Tensor, length: Tensor, axis: int, ordered: bool
) -> Tensor:
    rows = ops.reshape(updates, P.replace_axes(y.shape, [axis], [index.size]))
    if _pays_to_sort(y, index, y.shape[axis], ordered):
        return _add_by_slots(rows, _slots(ops.flatten(index), y.shape[axis], ordered), axis)
    return _scatter_rows(ops.zeros_like(y), index, rows, axis)


@lowering(P.TakeAlongAdd)
def _take_along_add(y: Tensor, updates: Tensor, index: Tensor, shape: Tensor, axis: int) -> Tensor:
    return _scatter_add(ops.zeros_like(y), index, updates, axis)


lowering(P.GatherNDAdd)(along_one_axis)


@lowering(P.Add)
def _scatter_onto(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A tensor plus a scatter into zeros is a scatter into that tensor."""
    for x, scattered in ((a, b), (b, a)):
        node = scattered.node
        if node.op is Kernel and _is_scatter_add(node.attrs["form"]) and x.dims == scattered.dims:
            zeros, *operands = node.inputs
            if uniform(zeros) == 0 and not current().is_shared(scattered):
                return Kernel(x, *operands, **node.attrs)
    return None


@lowering(P.Take)
def _take_elements(y: Tensor, x: Tensor, index: Tensor, axis: int, ordered: bool) -> Tensor | None:
    # Gather calls memcpy for each element of a vector; GatherElements is four times as fast.
    if x.ndim != 1 or index.ndim != 1 or sizes.at_least(_LEAST_UPDATES, index.size):
        return None
    return P.TakeAlong(x, index, axis=0)
