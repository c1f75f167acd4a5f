"""What each linear primitive does to the samples.

Most primitives only carry the samples' axis along, which their `kept_axes` tells. The rules here
are for those that work along it. A slice, a pad or a flip renumbers the rows: in `dx[1:]`, row i is
from sample i + 1. A gather keeps them if its index counts 0, 1, 2 and so on, and a sum mixes them.
Whatever no rule covers is `Lost`, and never taken for independent.
"""

import numpy as np

from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.node import Node
from ....builder.ir.sizes import Dim, product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ..indices import index_column, max_pool_of, unaliased
from .facts import Facts, divides
from .states import REORDERS, Lost, One, Place, Rows, State, along, fitted, joined, simplified

_DEEPEST_INDEX = 16


def after(node: Node, states: list[State], facts: Facts) -> State:
    """The state of the node's result, from those of its inputs, none of which is lost."""
    y = node.outputs[0]
    if node.op.kind == "reshape":
        return fitted(states[0], facts.shape(y), facts) if y.has_rank else states[0]
    if node.op is P.Concat:
        return _concatenated(node, states, facts)
    results = [_from(node, position, state, facts) for position, state in enumerate(states)]
    return joined(results, node, facts)


def _from(node: Node, position: int, state: State, facts: Facts) -> State:
    x, y = node.inputs[position], node.outputs[0]
    if isinstance(state, One):
        return _put_back(node, state, facts)
    if not isinstance(state, Rows) or (node.op.elementwise and x.dims == y.dims):
        return state
    if not (x.has_rank and y.has_rank):
        return Lost(node)
    place = state.place(facts.shape(x))
    if not place.axes:
        return One(state.first)
    targets = [P.kept_axes(node, position)[axis] for axis in place.axes]
    if targets[0] is None or targets != list(range(targets[0], targets[0] + len(targets))):
        return _across(node, position, place, facts) if None in targets else Lost(node)
    may_broadcast = node.op.elementwise or node.op is P.Expand or node.op.summing
    for axis, target in enumerate(range(targets[0], targets[0] + len(targets)), place.axes.start):
        before, size = facts.size(x.shape[axis]), facts.size(y.shape[target])
        if before == size:
            continue
        if node.op in (P.TakeAlong, P.TakeAlongAdd):
            # The index may be shorter than the data.
            return along(facts.shape(y), target, *state[3:]) if place.is_pure else Lost(node)
        if may_broadcast and not (sizes.at_least(before, 2) or before == facts.count):
            return Lost(node)
        facts.learn(size, before)
    return Place(range(targets[0], targets[0] + len(targets)), place.rows).within(facts.shape(y))


def _across(node: Node, position: int, place: Place, facts: Facts) -> State:
    """The state after an operator that works along the samples."""
    op, shape = node.op, facts.shape(node.inputs[position])
    if op.kind in ("gather", "scatter"):
        if (pool := max_pool_of(node.inputs[1])) is not None:
            return _pooled(node, pool, place.within(shape), facts)
        return (_gathered if op.kind == "gather" else _scattered)(node, place, facts)
    if op.kind in ("selection", "placement"):
        return _moved(node, place, facts) if len(place.axes) == 1 else Lost(node)
    is_sure = len(place.axes) == 1 or sizes.is_static(shape[axis] for axis in place.axes)
    if is_sure and op in (P.Conv, P.ConvInput):
        axis, kernel = place.axes.start, node.inputs[1].shape
        if position == 0 and axis > 1 and place.is_pure and sizes.differ(kernel[axis], 1):
            return Lost(node, "slides a window over them")
        is_sure = position == 0 and axis == 1 and node.attrs["window"].groups == 1
    # The groups of a convolution may keep the samples apart.
    is_sure = is_sure and op.summing and op is not P.ConvKernel
    return Lost(node, "sums over them" if is_sure else None)


def _repeated(place: Place, length: Dim, facts: Facts, *offsets: Dim) -> State:
    """Whole copies of the samples, one after another, on an axis that gets a new length."""
    copy = place.rows.length * place.rows.inner
    if place.rows.length != facts.count or not all(divides(copy, n) for n in (length, *offsets)):
        return None
    return place.rows._replace(outer=length // copy)


def _moved(node: Node, place: Place, facts: Facts) -> State:
    axis, rows, shape = place.axes.start, place.rows, facts.shape(node.outputs[0])
    if node.op is P.Flip:
        flipped = rows._replace(first=rows.first + rows.step * (rows.length - 1), step=-rows.step)
        return Place(place.axes, flipped).within(shape)
    slot = node.attrs["axes"].index(axis)
    start, step = facts.size(elements(node.inputs[1])[slot]), node.attrs["steps"][slot]
    copies = _repeated(place, shape[axis], facts, start) if step == 1 else None
    if isinstance(copies, Rows):
        return Place(place.axes, copies).within(shape)
    if place.is_pure and node.op is P.Slice:
        return along(shape, axis, rows.first + rows.step * start, rows.step * step)
    if place.is_pure and rows.step % step == 0:
        return along(shape, axis, rows.first - rows.step // step * start, rows.step // step)
    return Lost(node)


def _put_back(node: Node, one: One, facts: Facts) -> State:
    """One sample stays so, unless it is put in its own row among zeros for all the others."""
    starts: dict[int, Dim] = {}
    if node.op is P.Pad:
        pairs = zip(node.attrs["axes"], elements(node.inputs[1]), strict=True)
        shape = facts.shape(node.inputs[0])
        starts = {axis: facts.size(start) for axis, start in pairs if shape[axis] == 1}
    elif node.op is P.TakeAdd and node.inputs[1].size == 1:
        starts = {node.attrs["axis"]: facts.position(node.inputs[1], facts.count)}
    for axis, start in starts.items():
        if start == one.sample and facts.size(node.outputs[0].shape[axis]) == facts.count:
            return along(facts.shape(node.outputs[0]), axis)
    return one


def _concatenated(node: Node, states: list[State], facts: Facts) -> State:
    axis, y = node.attrs["axis"], node.outputs[0]
    shape, lengths = facts.shape(y), [facts.size(part.shape[axis]) for part in node.inputs]
    # For each part whose samples run along the axis: how they do, and where the part starts.
    runs: list[tuple[Place, Dim]] = []
    others: list[State] = []
    start: Dim = 0
    is_single = len({state for state in states if state is not None}) == 1
    for position, (part, state) in enumerate(zip(node.inputs, states, strict=True)):
        place = state.place(facts.shape(part)) if isinstance(state, Rows) else None
        if isinstance(state, One) and lengths[position] == 1 and not is_single:
            place = Place(range(axis, axis + 1), Rows(1, 1, 1, state.sample))
        if place is not None and place.axes == range(axis, axis + 1):
            runs.append((place, start))
        else:
            others.append(_from(node, position, state, facts))
        start += lengths[position]
    copies = {_repeated(place, shape[axis], facts, start) for place, start in runs}
    if len(copies) == 1 and isinstance(rows := copies.pop(), Rows):
        return joined([Place(runs[0][0].axes, rows).within(shape), *others], node, facts)
    lines = {(place.rows.first - place.rows.step * n, place.rows.step) for place, n in runs}
    if len(lines) > 1 or not all(place.is_pure for place, _ in runs):
        return Lost(node, REORDERS if shape[axis] == facts.count else None)
    return joined([*(along(shape, axis, *line) for line in lines), *others], node, facts)


def _counter(index: Tensor, facts: Facts, column: int | None = None, depth: int = 0) -> State:
    """If the index, or a column of it, holds 0, 1, 2 and so on: how those numbers lie in it."""
    if column is not None:
        index, column = index_column(index, column)
    shape, source = facts.shape(index), unaliased(index)
    node, stored = source.node, source.node.attrs.get("storage")
    numbers = source.value if stored is None else stored.array()
    if numbers is not None and numbers.dtype != object:
        numbers = numbers if column is None else numbers[..., column]
        for axis, counter in enumerate(np.indices(numbers.shape, sparse=True)):
            if counter.size > 1 and (numbers == counter).all():
                return along(numbers.shape, axis)
    elif column is not None and shape[-1] != 1:
        return None
    elif node.op is P.Iota:
        return along(shape, 0)
    elif node.op in (P.Reshape, P.Expand, P.Transpose) and depth < _DEEPEST_INDEX:
        inner = _counter(node.inputs[0], facts, depth=depth + 1)
        return simplified(after(node, [inner], facts), facts)
    return None


def _index_for(node: Node, axis: int, facts: Facts) -> State:
    """How a counter that indexes `axis` lies in what is gathered, or in what is scattered."""
    index, is_nd = node.inputs[1], node.op in (P.GatherND, P.GatherNDAdd)
    counter = _counter(index, facts, axis if is_nd else None)
    if not isinstance(counter, Rows):
        return None
    shape = facts.shape(node.outputs[0] if node.op.kind == "gather" else node.inputs[0])
    start = axis if node.op in (P.Take, P.TakeAdd) else 0
    outer, inner = product(shape[:start]), product(shape[start + index.ndim - is_nd :])
    return counter._replace(outer=outer * counter.outer, inner=counter.inner * inner)


def _may_count(index: Tensor, depth: int = _DEEPEST_INDEX // 2) -> bool:
    """Whether arithmetic on a counter made the index, so that it may keep the order after all."""
    if index.value is not None or index.dtype.kind not in "iu" or not depth:
        return False
    is_counter = index.node.op in (P.Iota, P.Loop, P.Placeholder)
    return is_counter or any(_may_count(operand, depth - 1) for operand in index.node.inputs)


def _gathered(node: Node, place: Place, facts: Facts) -> State:
    index, rows = node.inputs[1], place.rows
    if not place.is_pure:
        return Lost(node)
    if node.op is P.Take and index.size == 1:
        return One(rows.first + rows.step * facts.position(index, rows.length))
    counter = _index_for(node, place.axes.start, facts)
    if isinstance(counter, Rows):
        return counter._replace(first=rows.first, step=rows.step)
    return Lost(node, None if _may_count(index) else REORDERS)


def _scattered(node: Node, place: Place, facts: Facts) -> State:
    index, shape = node.inputs[1], facts.shape(node.outputs[0])
    rows = place.within(facts.shape(node.inputs[0]))
    axes = range(int(index.shape[-1])) if node.op is P.GatherNDAdd else [node.attrs["axis"]]
    for axis in axes:
        counter = _index_for(node, axis, facts)
        if isinstance(counter, Rows) and counter[:3] == rows[:3]:
            return along(shape, axis, rows.first, rows.step)
    return Lost(node, REORDERS if place.is_pure and not _may_count(index) else None)


def _pooled(node: Node, pool: Node, rows: Rows, facts: Facts) -> State:
    """MaxPool indexes the flattened image, yet each winner lies in its own channel."""
    before, result = facts.shape(pool.inputs[0]), facts.shape(pool.outputs[-1])
    if node.op.kind == "scatter":
        before, result = result, before
    state = fitted(rows, before, facts)
    if node.inputs[0].ndim == 1 and isinstance(state, Rows):
        place = state.place(before)
        if place.axes.stop <= 2:
            shape = facts.shape(node.outputs[0])
            return fitted(place.within((*before[:2], *result[2:])), shape, facts)
    return Lost(node)
