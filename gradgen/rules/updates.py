"""Cotangents that touch a few slices of a large value.

A loop whose step reads a slice of a capture would add a capture-sized cotangent in every step, in
time quadratic in the steps. So a body returns the slices and their positions instead, and they are
scattered once, after it. An enclosing body finds that scatter in turn, so this nests.
"""

from typing import NamedTuple

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir import sizes
from ...builder.ir.node import Node
from ...builder.ir.sizes import Derived, Dim, Shape, Size, at_least, leaves_of, product
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements
from ...builder.ir.walk import ancestors
from ..registry import Tangent, add_tangents

# Rows that stay the same from step to step are worth stacking only among this many times as many.
_LEAST_SAVING = 16


class Update(NamedTuple):
    """Zeros of the shape `view`, plus `values` at `positions` along `axis`."""

    values: Tensor
    positions: Tensor
    axis: int
    view: Shape

    def placed(self, like: Tensor) -> Tensor:
        placed = ops.take_add(self.values, self.positions, self.view[self.axis], self.axis)
        return ops.reshape(placed, like.shape)

    def padded(self, count: Dim) -> "Update":
        """With exactly `count` slices, of which the new ones are zero."""
        values = ops.reshape(
            self.values, P.replace_axes(self.view, [self.axis], [self.positions.size])
        )
        return self._replace(
            values=ops.embed_axes(values, {self.axis: (0, count, 1)}),
            positions=ops.embed_axes(ops.flatten(self.positions), {0: (0, count, 1)}),
        )

    def room(self) -> Dim:
        """The most slices that it can have. There is no position for them on an empty axis."""
        most = product(map(_widest, self.positions.shape))
        return most * sizes.minimum(self.view[self.axis], 1)


def _is_read_off_shapes(size: Dim) -> bool:
    return all(leaf.is_dim for leaf in leaves_of([size]))


def _widest(size: Dim) -> Dim:
    """The width of a window that the end of its axis may cut short: see `slice_window`."""
    atom = size.atom if isinstance(size, Size) else None
    if isinstance(atom, Derived) and atom.kind == "min" and not _is_read_off_shapes(size):
        return next(filter(_is_read_off_shapes, atom.args), size)
    return size


def _raveled(columns: list[Tensor], shape: Shape) -> Tensor:
    position = ops.constant(0)
    for column, length in zip(columns, shape, strict=False):
        column = ops.astype(column, "int64")
        position = position * length + ops.where(column < 0, column + length, column)
    return position


def _as_update(node: Node) -> Update:
    op, (y,) = node.op, node.outputs
    values, where = node.inputs[:2]
    if op is P.TakeAdd:
        return Update(values, where, node.attrs["axis"], y.shape)
    if op is P.GatherNDAdd:
        depth = int(where.shape[-1])
        index = ops.broadcast_to(_raveled(ops.unstack(where, -1), y.shape), where.shape[:-1])
        return Update(values, index, 0, (product(y.shape[:depth]), *y.shape[depth:]))
    if op is P.TakeAlongAdd:
        columns = [ops.iota(length, axis, y.ndim) for axis, length in enumerate(where.shape)]
        columns[node.attrs["axis"]] = where
        return Update(values, _raveled(columns, y.shape), 0, (y.size,))
    windows = dict(
        zip(node.attrs["axes"], zip(elements(where), node.attrs["steps"], strict=True), strict=True)
    )
    axis = next(
        (axis for axis, (start, _) in windows.items() if isinstance(start, Size)), min(windows)
    )
    start, step = windows.pop(axis)
    rest = ops.embed_axes(values, {i: (at, y.shape[i], by) for i, (at, by) in windows.items()})
    return Update(rest, ops.iota(values.shape[axis]) * step + start, axis, y.shape)


def _is_worth_it(update: Update, where: Tensor, start: int) -> bool:
    count, length = product(map(_widest, update.positions.shape)), update.view[update.axis]
    leaves = leaves_of([count, *update.view])
    if not all(P.is_outer(leaf.tensor, start) for leaf in leaves) or at_least(count, length):
        return False
    is_few = isinstance(count, int) and (
        isinstance(length, Size) or length >= _LEAST_SAVING * count
    )
    if is_few and update.axis == 0:
        return True
    return any(node.op is P.Placeholder for node in ancestors([where]))


def separated(ct: Tangent, start: int) -> tuple[Tangent, list[Update]]:
    """A cotangent as a dense rest and Updates, of sizes known before the body began at `start`."""
    if ct is None or not ct.has_rank:
        return ct, []
    dense, updates, pending, seen = [], [], [ct], set()
    while pending:
        term = pending.pop()
        node, is_new = term.node, term not in seen and not P.is_outer(term, start)
        seen.add(term)
        if is_new and (node.op in (P.Add, P.Identity) or node.op.kind == "reshape"):
            operands = node.inputs[: 2 if node.op is P.Add else 1]
            if all(each.has_rank and each.size == ct.size for each in operands):
                pending += operands
                continue
        elif is_new and node.op.kind in ("placement", "scatter"):
            update = _as_update(node)
            if _is_worth_it(update, node.inputs[1], start):
                updates.append(update)
                continue
        dense.append(term)
    if not updates:
        return ct, []
    rest = None
    for term in dense:
        rest = add_tangents(rest, ops.reshape(term, ct.shape))
    return rest, updates
