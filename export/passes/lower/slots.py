"""Scatter-adds of rows as gathers: a table lists the updates of each destination.

ScatterElements takes 5 to 8 ns an element on one thread, and Gather with a sum a tenth of that.
Every table has a bounded size, and leaves the updates that find no slot to ScatterElements.
"""

from typing import NamedTuple

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import INT32, INT64
from ....builder.ir import sizes
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements, sizes_tensor
from ..kernel import kernel, kernels
from ..rewriter import current
from .sums import sum_axis

# Gather copies rows of this many elements quickly, and shorter ones slowly.
_LEAST_WIDTH = 8


def is_wide(width: Dim) -> bool:
    """A dynamic width counts as wide."""
    return not sizes.at_least(_LEAST_WIDTH - 1, width)


def scatter_add(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    attrs = {"axis": axis, "reduction": "add"}
    return kernel("ScatterElements", x, index, updates, shape=x.shape, **attrs)


def scatter_rows(x: Tensor, index: Tensor, rows: Tensor, axis: int) -> Tensor:
    column = ops.reshape(index, [index.size] + [1] * (x.ndim - axis - 1))
    if not current().target.fills_on_device:
        column = ops.astype(column, INT32)
    return scatter_add(x, ops.broadcast_to(column, rows.shape), rows, axis)


class Slots(NamedTuple):
    # [destinations, slots]: the position of an update, or that of an extra row of zeros.
    table: Tensor
    # The positions of the updates that found no slot, and their destinations.
    rest: Tensor
    rest_index: Tensor


def _positions(is_left: Tensor) -> Tensor:
    # Not Compress, whose CUDA kernel reads out of bounds when its input is empty.
    return ops.flatten(ops.constant_op("NonZero", is_left)[0])


def _at(index: Tensor, positions: Tensor) -> Tensor:
    return ops.take(ops.expand_dims(index, 1), positions, 0)


def sorted_slots(index: Tensor, length: Dim, ordered: bool) -> Slots:
    """Only the updates of crowded destinations are left over."""
    count, counter = index.size, ops.iota(index.size)
    given, order = index, counter
    if not ordered:
        # Looking the index up wraps a negative one, and fails on one that is out of range.
        inputs = [ops.take(ops.iota(length), index, 0), sizes_tensor([count])]
        index, order = kernels("TopK", inputs, [(INT64, [count])] * 2, largest=0)
    filled = scatter_add(ops.zeros([length], INT64), index, ops.ones([count], INT64), 0)
    starts = P.CumSum(filled, axis=0, exclusive=True, reverse=False)
    # Twice the mean at most, so that one crowded destination cannot blow the table up.
    width = ops.minimum(P.ReduceMax(filled, axes=(0,)), sizes_tensor([2 * count // (length + 1)]))
    slot = ops.iota(elements(width)[0])
    is_filled = slot < ops.expand_dims(filled, 1)
    table = ops.where(is_filled, ops.expand_dims(starts, 1) + slot, sizes_tensor([count]))
    if not ordered:
        table = ops.take(ops.concatenate([order, sizes_tensor([count])]), table, 0)
    rest = _positions(width <= counter - ops.take(starts, index, 0))
    rest = rest if ordered else ops.take(order, rest, 0)
    return Slots(table, rest, _at(given, rest))


def _claimed(table: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The table with the last position that names each place, and that one for each position."""
    last = kernel("ScatterElements", table, keys, positions, shape=table.shape, reduction="max")
    return last, P.TakeAlong(last, keys, axis=0)


def hashed_slots(index: Tensor, length: Dim) -> Slots:
    """Each update tries the two slots that its position gives, which saves the sort.

    A twentieth of random indices are left over, and none of sorted ones that are spread evenly.
    """
    counter, index = ops.iota(index.size), ops.astype(index, INT64)
    half = index.size // (2 * length + 1)
    # Indices often repeat with the mean as their period, so `first` shares no large factor with it.
    first, second = 3 * half + 1, half + 1
    shape = length, first + second
    row = index * sizes_tensor(shape[1:])
    # As a Kernel, which spares the nodes that would compute its size.
    table = kernel(
        "Reshape", ops.full(shape, -1, INT64), sizes_tensor([-1]), shape=[product(shape)]
    )
    table, winner = _claimed(table, row + counter % sizes_tensor([first]), counter)
    lost = _positions(counter < winner)
    slot = lost % sizes_tensor([second]) + sizes_tensor([first])
    table, winner = _claimed(table, P.TakeAlong(row, lost, axis=0) + slot, lost)
    rest = P.TakeAlong(lost, _positions(lost < winner), axis=0)
    return Slots(ops.reshape(table, shape), rest, _at(index, rest))


def with_zero_row(rows: Tensor, axis: int) -> Tensor:
    return ops.embed_axes(rows, {axis: (0, rows.shape[axis] + 1, 1)})


def add_by_slots(rows: Tensor, slots: Slots, axis: int) -> Tensor:
    inner = product(rows.shape[axis + 1 :])
    if axis and not is_wide(inner) and inner != 1:
        # Transposing short rows costs more than gathering them. Slots go first, for a long sum.
        gathered = ops.take(with_zero_row(rows, axis), slots.table.T, axis)
        total = ops.squeeze(sum_axis(gathered, axis), axis)
        return scatter_rows(total, slots.rest_index, ops.take(rows, slots.rest, axis), axis)
    if axis and inner == 1:
        return ops.moveaxis(add_by_slots(ops.moveaxis(rows, axis, 0), slots, 0), 0, axis)
    gathered = ops.take(with_zero_row(rows, axis), slots.table, axis)
    shape = gathered.shape[: axis + 1] + gathered.shape[axis + 2 :]
    if sizes.at_least(slots.table.shape[1], 1):
        total = kernel("ReduceSum", gathered, sizes_tensor([axis + 1]), shape=shape, keepdims=0)
    else:
        total = ops.reshape(sum_axis(gathered, axis + 1), shape)
    return scatter_rows(total, slots.rest_index, ops.take(rows, slots.rest, axis), axis)


def add_sparsely(rows: Tensor, index: Tensor, length: Dim, axis: int) -> Tensor:
    """For far more destinations than updates. The large result is written once, on all threads."""
    counter = ops.iota(index.size)
    last, winner = _claimed(ops.full([length], -1, INT64), index, counter)
    rest = _positions(counter < winner)
    winners = _at(winner, rest)
    merged = scatter_rows(with_zero_row(rows, axis), winners, ops.take(rows, rest, axis), axis)
    return ops.take(merged, last, axis)
