"""Scatter-adds. ScatterND loses updates when threads meet at a repeated index, so none uses it.

ScatterElements is safe but slow, so wide rows go through a table of slots instead.
"""

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import is_float
from ....builder.ir import sizes
from ....builder.ir.node import Node
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ..kernel import Kernel
from ..marks import marked
from ..rewriter import Rules, current
from ..tables import is_for_cpu
from ..tune.gathers import along_one_axis
from .races import distinct_groups, known_slots, may_race
from .slots import (
    LONG_TABLE,
    add_by_slots,
    add_sparsely,
    hashed_slots,
    is_wide,
    scatter_add,
    scatter_on_first_axis,
    scatter_rows,
    sorted_slots,
    with_zero_row,
)
from .sums import sum_axis

RULES = Rules()
lowering = RULES.register

# Sorting an index costs as much as scattering what hashing leaves over of rows this wide.
_MOST_WIDTH_TO_HASH = 160
_LEAST_UPDATES = 256
# A table has a row for each destination, which is wasted on an embedding that is read sparsely.
_MOST_STATIC_ROWS_PER_UPDATE = 2


def _is_scatter_add(form: P.Form) -> bool:
    return form.op_type == "ScatterElements" and any(a.s == b"add" for a in form.attribute_protos())


def _width(node: Node) -> Dim:
    shape, axis = node.outputs[0].shape, node.attrs["axis"]
    return product(shape[:axis] + shape[axis + 1 :])


def _is_sparse(count: Dim, length: Dim) -> bool:
    most = count * _MOST_STATIC_ROWS_PER_UPDATE if isinstance(count, int) else LONG_TABLE
    return sizes.at_least(length, most)


def _pays_to_sort(y: Tensor, index: Tensor) -> bool:
    # The runtime sorts a constant index once, when it loads the file.
    if not index.is_fed:
        return True
    # All scatters with this index share one table. A dynamic width counts as wide.
    scatters = [node for node in current().readers(index) if node.op is P.TakeAdd] or [y.node]
    return not sizes.at_least(_MOST_WIDTH_TO_HASH, sum(map(_width, scatters)))


@lowering(P.TakeAdd)
def _take_add(
    y: Tensor, updates: Tensor, index: Tensor, _length: Tensor, axis: int, ordered: bool
) -> Tensor:
    rows = ops.reshape(updates, P.replace_axes(y.shape, [axis], [index.size]))
    length, count = y.shape[axis], index.size
    may_gather = is_float(y.dtype) and is_for_cpu() and is_wide(_width(y.node))
    is_sparse = _is_sparse(count, length)
    is_large = sizes.at_least(length, LONG_TABLE)
    # Only sorting does without a scatter that takes maxima.
    may_claim = current().target.has_every_scatter
    by_rows = may_claim and is_sparse and is_large and is_wide(product(y.shape[axis + 1 :]))
    by_slots = not is_sparse and not sizes.at_least(_LEAST_UPDATES, count)
    # ReduceSum lacks most integer types.
    may_sum = is_float(y.dtype) and may_race(rows.size) and count != 1
    if may_sum and (table := known_slots(index, length)) is not None:
        return ops.squeeze(sum_axis(ops.take(with_zero_row(rows, axis), table, axis), axis), axis)
    if not may_gather or not (by_rows or by_slots):
        return scatter_rows(ops.zeros_like(y), index, rows, axis)

    def gathered(rows: Tensor, places: Tensor) -> Tensor:
        if by_rows:
            return add_sparsely(rows, places, length, axis)
        if ordered or not may_claim or _pays_to_sort(y, index):
            return add_by_slots(rows, sorted_slots(places, length, ordered), axis)
        return add_by_slots(rows, hashed_slots(places, length), axis)

    # The mark spares each further derivative a scatter for every gather of these forms.
    return marked(y.node, gathered, rows, ops.flatten(index), axis=axis)[0]


@lowering(P.TakeAlongAdd)
def _take_along_add(y: Tensor, updates: Tensor, index: Tensor, shape: Tensor, axis: int) -> Tensor:
    total = ops.zeros_like(y)
    groups = distinct_groups(index, updates) if y.ndim == 1 and may_race(updates.size, 1) else []
    for group in groups:
        total = scatter_on_first_axis(total, *group, is_distinct=True)
    return total if groups else scatter_add(total, index, updates, axis)


lowering(P.GatherNDAdd)(along_one_axis)


@lowering(P.Add)
def _scatter_onto(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A tensor plus a scatter into zeros is a scatter into that tensor."""
    for x, scattered in ((a, b), (b, a)):
        node = scattered.node
        if node.op is Kernel and _is_scatter_add(node.attrs["form"]) and x.dims == scattered.dims:
            zeros, *operands = node.inputs
            if match.constant(zeros) == 0 and not current().is_shared(scattered):
                return Kernel(x, *operands, **node.attrs)
    return None


@lowering(P.Take)
def _take_elements(y: Tensor, x: Tensor, index: Tensor, axis: int, ordered: bool) -> Tensor | None:
    # Gather calls memcpy for each element of a vector; GatherElements is four times as fast.
    if x.ndim != 1 or index.ndim != 1 or sizes.at_least(_LEAST_UPDATES, index.size):
        return None
    return P.TakeAlong(x, index, axis=0)
