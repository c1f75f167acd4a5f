"""Scatter-adds of rows as gathers: a table lists the updates of each destination.

ScatterElements takes 5 to 8 ns an element on one thread, and Gather with a sum a tenth of that.
Every table has a bounded size, and leaves the updates that find no slot to ScatterElements.
"""

from typing import NamedTuple

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, INT32, INT64, DType
from ....builder.ir import sizes
from ....builder.ir.node import Tensors
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements, sizes_tensor
from ..kernel import kernel, kernels
from ..marks import Positions
from ..rewriter import current
from .layout import lengthened
from .races import guarded
from .sums import sum_axis

# Gather copies rows of this many elements quickly, and shorter ones slowly.
_LEAST_WIDTH = 8
# In rows, as of an embedding.
LONG_TABLE = 8192


def is_wide(width: Dim) -> bool:
    """A dynamic width counts as wide."""
    return not sizes.at_least(_LEAST_WIDTH - 1, width)


def _is_positions(index: Tensor) -> bool:
    return match.source(index, *match.VIEWS).node.op is Positions


def _joined(x: Tensor, axes: int) -> Tensor:
    """A matrix whose rows are the first axes. Some engines cannot Reshape to no rows."""
    shape = product(x.shape[:axes]), product(x.shape[axes:])
    return kernel("Flatten", x, shape=shape, axis=axes)


def _own_zero(dtype: DType, *operands: Tensor) -> Tensor:
    """A 0 that is computed from the operands, so that no compiler takes it for another."""
    total = ops.zeros([], FLOAT32)
    for x in operands:
        first = P.replace_axes(x.shape, [0], [sizes.minimum(x.shape[0], 1)])
        row = kernel("Slice", x, sizes_tensor([0]), sizes_tensor([1]), shape=first)
        sums = kernel("ReduceSum", ops.astype(row, FLOAT32), shape=[1] * x.ndim)
        total = total + ops.reshape(sums, [])
    # Not a Cast, whose int64 results tract takes for sizes.
    return ops.where(P.Abs(total) < 0, ops.constant(1, dtype), ops.constant(0, dtype))


def scatter_on_first_axis(
    x: Tensor, index: Tensor, updates: Tensor, axis: int = 0, is_distinct: bool = False
) -> Tensor:
    """The one form that every engine gets right. `index` holds positions."""
    shape, is_zeros = x.shape, match.constant(x) == 0
    may_repeat = not is_distinct and updates.shape[axis] != 1
    if axis:
        axes = axis + 1 if shape[axis + 1 :] == updates.shape[axis + 1 :] else x.ndim
        strides = [product(shape[each + 1 : axes]) for each in range(axes)]
        others = (each for each in range(axes) if each != axis)
        offsets = (ops.iota(updates.shape[each], each, x.ndim) * strides[each] for each in others)
        index = ops.broadcast_to(index * strides[axis] + sum(offsets), updates.shape)
        x, index, updates = (_joined(each, axes) for each in (x, index, updates))
    length, count = x.shape[0], updates.shape[0]
    if is_zeros and not sizes.is_static(shape):
        # IREE lets two scatters into equal zeros of a dynamic shape write to one buffer.
        zero = _own_zero(x.dtype, index, updates)
        x = kernel("Expand", zero, sizes_tensor(x.shape), shape=x.shape)
    # OpenCV refuses more updates than rows. That is too rare in a long table to pay for a copy.
    if may_repeat and (isinstance(count, int) or not sizes.at_least(length, LONG_TABLE)):
        x = lengthened(x, 0, sizes.maximum(length, count))
    index = guarded(index, updates) if may_repeat else index
    # MNN reads only the first attribute, so `axis` must stay away.
    operands = x, ops.broadcast_to(index, updates.shape), updates
    total = kernel("ScatterElements", *operands, shape=x.shape, reduction="add")
    return ops.reshape(ops.narrow(total, 0, 0, length), shape)


def _as_positions(index: Tensor, length: Dim) -> Tensor:
    """Looking an index up wraps a negative one, and fails on one that is out of range."""
    if _is_positions(index):
        return index
    found = P.TakeAlong(ops.iota(length), ops.flatten(index), axis=0)
    return Positions(ops.reshape(found, index.shape))


def scatter_add(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`index` broadcasts to the shape of `updates`."""
    if not current().target.has_every_scatter:
        return scatter_on_first_axis(x, _as_positions(index, x.shape[axis]), updates, axis)
    index, attrs = ops.broadcast_to(index, updates.shape), {"axis": axis, "reduction": "add"}
    return kernel("ScatterElements", x, index, updates, shape=x.shape, **attrs)


def scatter_rows(x: Tensor, index: Tensor, rows: Tensor, axis: int) -> Tensor:
    column = ops.reshape(index, [index.size] + [1] * (x.ndim - axis - 1))
    if not current().target.fills_on_device:
        column = ops.astype(column, INT32)
    return scatter_add(x, column, rows, axis)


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


def _quotient(a: Dim, b: Dim) -> Tensor:
    """About a // b, as a vector of one element."""
    if isinstance(b, int) or current().target.has_free_sizes:
        return sizes_tensor([a // b])
    floats = (ops.astype(sizes_tensor([size]), FLOAT32) for size in (a, b))
    return ops.astype(P.Div(*floats), INT64)


def _sorted(places: Tensor) -> Tensors:
    """The places in ascending order, and where each one was."""
    count = places.size
    if isinstance(count, int) or current().target.has_free_sizes:
        return kernels("TopK", [places, sizes_tensor([count])], [(INT64, [count])] * 2, largest=0)
    # TopK takes no formula, so the places are counted. A gather gives the results their size back.
    counted = sum_axis(ops.astype(places >= 0, INT64), 0)
    found = ops.constant_op("TopK", places, counted, outputs=2, largest=0)
    return tuple(P.TakeAlong(each, ops.iota(count), axis=0) for each in found)


def sorted_slots(index: Tensor, length: Dim, ordered: bool) -> Slots:
    """Only the updates of crowded destinations are left over."""
    count, counter = index.size, ops.iota(index.size)
    given, order = index, counter
    if not ordered:
        # Looking the index up wraps a negative one, and fails on one that is out of range.
        index, order = _sorted(ops.take(ops.iota(length), index, 0))
    filled = scatter_add(ops.zeros([length], INT64), Positions(index), ops.ones([count], INT64), 0)
    starts = P.CumSum(filled, axis=0, exclusive=True, reverse=False)
    # Twice the mean at most, so that one crowded destination cannot blow the table up.
    width = ops.minimum(P.ReduceMax(filled, axes=(0,)), _quotient(2 * count, length + 1))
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
