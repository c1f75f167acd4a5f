"""The support of a tensor: a boolean mask of the elements that are no structural zeros.

A mask has size 1 along the axes on which it cannot vary, and may claim too much.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ...builder import match, ops
from ...builder import primitives as P
from ...builder.dtypes import BOOL, FLOAT32
from ...builder.ir.node import Node
from ...builder.ir.sizes import Dim, Shape, at_least, product
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of, sizes_tensor
from ...builder.ir.walk import ancestors
from ...builder.ops.gather import by_whole_slices
from ..analysis.indices import max_pool_of
from ..analysis.zeros import keeps_zeros, places_zeros, zeros_come_from
from .logic import Logic, Mask


def varies(mask: Mask, rank: int, axes: Iterable[int]) -> bool:
    if isinstance(mask, bool):
        return False
    shape = ops.with_rank(mask, rank).shape
    return any(shape[axis] != 1 for axis in axes)


def _counts(mask: Tensor) -> Tensor:
    return ops.astype(mask, FLOAT32)


def _spread(mask: Mask, shape: Shape, axes: Iterable[int]) -> Tensor:
    """The mask at the full size along `axes`."""
    ranked, axes = ops.with_rank(ops.as_tensor(mask), len(shape)), list(axes)
    return ops.broadcast_to(ranked, P.replace_axes(ranked.shape, axes, [shape[i] for i in axes]))


def _unmerged(mask: Tensor, shape: Shape) -> tuple[Tensor, Shape]:
    """The mask and its tensor's shape, with an axis that a reshape has merged split again.

    Einsum merges the rows with other axes for its matrix product, which fills a mask of rows out.
    """
    filled = match.source(mask, P.Reshape)
    varying = [axis for axis, size in enumerate(mask.shape) if size != 1]
    if filled.node.op is not P.Expand or len(varying) != 1 or filled.size != shape[varying[0]]:
        return mask, shape
    (axis,), small = varying, ops.with_rank(filled.node.inputs[0], filled.ndim)
    if any(own not in (1, full) for own, full in zip(small.shape, filled.shape, strict=True)):
        return mask, shape
    split = ops.reshape(small, mask.shape[:axis] + small.shape + mask.shape[axis + 1 :])
    return split, shape[:axis] + filled.shape + shape[axis + 1 :]


def _reshaped(mask: Tensor, old: Shape, new: Shape) -> tuple[Tensor, Shape]:
    """The mask, filled out along the runs of axes on which it varies, and the shape to give it."""
    before = {product(old[:axis]): axis for axis in range(len(old) + 1)}
    cuts = [(before[n], i) for i in range(len(new)) if (n := product(new[:i])) in before]
    cuts = [(0, 0), *(cuts if product(old) == product(new) != 0 else ()), (len(old), len(new))]
    filled: list[int] = []
    shape: list[Dim] = []
    for (start, first), (stop, last) in itertools.pairwise(cuts):
        is_filled = varies(mask, len(old), range(start, stop))
        filled += range(start, stop) if is_filled else ()
        shape += new[first:last] if is_filled else [1] * (last - first)
    return _spread(mask, old, filled), tuple(shape)


def through_conv(op: Any, mask: Mask, x: Shape, w: Shape, y: Shape, window: P.Window) -> Tensor:
    """The support of the Conv or ConvInput of shape y, on an operand of shape x."""
    groups = window.groups if varies(mask, len(x), [1]) else 1
    counts = _counts(_spread(mask, x, range(1 if groups > 1 else 2, len(x))))
    samples, channels = counts.shape[:2]
    counts = ops.sum(ops.reshape(counts, [samples, groups, channels // groups, *x[2:]]), 2)
    shape = [sizes_tensor([samples, groups, *y[2:]])] if op is P.ConvInput else []
    kernel = ops.ones([groups, 1, *w[2:]], FLOAT32)
    found = op(counts, kernel, *shape, window=window._replace(groups=groups)) > 0.5
    return found if groups == 1 else ops.repeat_interleave(found, y[1] // groups, 1)


def _worked_on(node: Node) -> list[int]:
    # The index of these two may be shorter than the data along any axis.
    is_along = node.op in (P.TakeAlong, P.TakeAlongAdd)
    return [i for i, axis in enumerate(P.kept_axes(node)) if axis is None or is_along]


def _is_steady(node: Node, mask: Tensor) -> bool:
    x, y = node.inputs[0], node.outputs[0]
    if mask.dims == () or mask.value is not None or not (x.has_rank and y.has_rank):
        return mask.dims == ()
    axes = _worked_on(node)
    if node.op is P.TakeAlongAdd:
        axes = [i for i in axes if i == node.attrs["axis"] or x.shape[i] != y.shape[i]]
    return not varies(mask, x.ndim, axes)


def _applied(node: Node, mask: Mask) -> Tensor:
    """The support of a primitive that picks, places or adds elements along some axes."""
    op, (x, *others), (y,), axes = node.op, node.inputs, node.outputs, _worked_on(node)
    full = _spread(mask, x.shape, axes)
    if op is P.GatherNDAdd:
        depth = y.ndim - x.ndim + len(axes)
        others[1] = sizes_tensor([*y.shape[:depth], *full.shape[len(axes) :]])
    if op.kind in match.VIEWS:
        return op(full, *others, **node.attrs)
    return op(_counts(full), *others, **node.attrs) > 0


def _summed_away(node: Node) -> Tensor | None:
    """If a ReduceSum adds up lines that each hold one scattered entry, those entries."""
    scatter = match.source(node.inputs[0], P.Neg, P.Assume).node
    if scatter.op is not P.TakeAlongAdd or node.attrs["axes"] != (scatter.attrs["axis"],):
        return None
    return scatter.inputs[0] if scatter.inputs[0].shape == node.outputs[0].shape else None


def _leaves_gaps(node: Node) -> bool:
    """Whether the windows of the convolution that a ConvInput undoes may miss some elements."""
    window: P.Window = node.attrs["window"]
    (positions, kernel, _), image = node.inputs, node.outputs[0].shape[2:]
    for axis, (size, step) in enumerate(zip(kernel.shape[2:], window.strides, strict=True)):
        end = (positions.shape[2 + axis] - 1) * step + size - window.before[axis]
        is_whole = window.after[axis] >= step - 1 or at_least(end, image[axis])
        if window.dilations[axis] > 1 or (step > 1 and not (is_whole and at_least(size, step))):
            return True
    return False


class Supports:
    """Builds masks as they are asked for.

    Args:
        through_sums: Whether a sum of structural zeros counts as one.
        only_discarded: Whether to count only the zeros that stand for elements whose NaN the
            function would not pass on. That leaves out kinks, and masks that multiply.
    """

    def __init__(self, logic: Logic, through_sums: bool = True, only_discarded: bool = False):
        self._logic, self._through_sums, self._only_discarded = logic, through_sums, only_discarded
        self._is_sparse: dict[Tensor, bool] = {}
        self._masks: dict[Tensor, Mask] = {}
        # For a mask, the scalar that says whether it holds anywhere.
        self._anywhere: dict[Tensor, Tensor] = {}
        # Whether it only predicts, for a body that has not been given masks yet.
        self._looks_inside = False

    def state(self, tensor: Tensor, mask: Mask) -> None:
        self._is_sparse[tensor], self._masks[tensor] = mask is not True, mask

    def selects(self, node: Node) -> bool:
        """Whether the node is a Where whose condition goes into the masks."""
        return node.op is P.Where and not (self._only_discarded and match.is_kink(node.inputs[0]))

    def _operands(self, node: Node) -> Sequence[Tensor]:
        """Those on whose support that of the node depends."""
        op = node.op
        if op.summing and not self._through_sums:
            return ()
        if op is P.ReduceSum and (entries := _summed_away(node)) is not None:
            return [entries]
        return node.inputs if self._looks_inside and P.bodies_of(node) else zeros_come_from(node)

    def is_sparse(self, tensor: Tensor) -> bool:
        """Whether it may have structural zeros. This builds nothing."""
        known = self._is_sparse
        for node in () if tensor in known else ancestors([tensor], known, self._operands):
            flags = [known[operand] for operand in self._operands(node)]
            if self._looks_inside and P.bodies_of(node):
                flags = self.sparse_outputs(node, node.inputs)
            elif node.op is P.Where and not self.selects(node):
                flags = [bool(flags) and all(flags)]
            elif node.op is not P.Fused:
                flags = [keeps_zeros(node, flags) or self.places_zeros(node)] * len(node.outputs)
            for output, flag in zip(node.outputs, flags, strict=True):
                known.setdefault(output, flag)
        return known[tensor]

    def sparse_outputs(self, node: Node, operands: Sequence[Tensor]) -> list[bool]:
        """Which outputs of an If or a Loop may have structural zeros, on these operands."""
        given = dict(zip(node.inputs, map(self.is_sparse, operands), strict=True))

        def results(body: P.Body, *params: bool) -> list[bool]:
            inside = Supports(self._logic, self._through_sums, self._only_discarded)
            inside._looks_inside = True
            inside._is_sparse = given | dict(zip(body.params, params, strict=True))
            return list(map(inside.is_sparse, body.results))

        if node.op is P.If:
            return list(map(any, zip(*map(results, node.attrs["branches"]), strict=True)))
        parts = P.LoopParts(node)
        state = [given[initial] for initial in parts.initial]
        while True:
            after, rows = parts.results(results(parts.body, False, *state))
            grown = [old or new for old, new in zip(state, after, strict=True)]
            if grown == state:
                return P.LoopOutputs(False, state, rows, state).flat()
            state = grown

    def places_zeros(self, node: Node) -> bool:
        if node.op is P.ConvInput:
            return self._through_sums and _leaves_gaps(node)
        if not places_zeros(node):
            return False
        is_pool = node.op.kind == "scatter" and max_pool_of(node.inputs[1]) is not None
        return not (self._only_discarded and (is_pool or node.op is P.Cast))

    def mask(self, tensor: Tensor) -> Mask:
        """False where `tensor` is structurally zero. It broadcasts to the shape of `tensor`."""
        if not self.is_sparse(tensor):
            return True

        def sparse_operands(node: Node) -> list[Tensor]:
            return [operand for operand in self._operands(node) if self._is_sparse[operand]]

        for node in ancestors([tensor], self._masks, sparse_operands):
            masks = [self._masks.get(operand, True) for operand in self._operands(node)]
            if node.op is not P.Fused:
                self._masks[node.outputs[0]] = self._combined(node, masks)
            else:
                self._masks.update(zip(node.outputs, masks, strict=True))
        return self._masks[tensor]

    def _condition(self, x: Tensor) -> Tensor:
        """One Tensor for a comparison, however often the function has spelled it out."""
        x = match.source(x, P.Expand, P.Kink)
        if x.node.op not in (P.Less, P.LessOrEqual, P.Equal):
            return x
        numbers = ((t.dims == () and match.constant(t) is not None, t) for t in x.node.inputs)
        key = x.node.op, *(repr(match.constant(t)) if known else id(t) for known, t in numbers)
        found: Tensor = self._logic.once(key, lambda: x)
        return found

    def _combined(self, node: Node, masks: list[Mask]) -> Mask:
        op, inputs, y = node.op, node.inputs, node.outputs[0]
        both, either = self._logic.both, self._logic.either
        if op is P.Constant:
            return both(y != 0, True)
        if op is P.Cast and inputs[0].dtype == BOOL:
            return both(self._condition(inputs[0]), True)
        if self.selects(node):
            chosen = self._condition(inputs[0])
            other = self._logic.opposite(chosen)
            return either(both(chosen, masks[0]), both(other, masks[1]))
        if op is P.Concat:
            return _concatenated(node, masks)
        if op is P.Mul:
            return both(*masks)
        if op.kind == "sum":
            return functools.reduce(either, (m for m in masks if not self._adds_nothing(m, masks)))
        if op is P.MatMul:
            rows, columns = (
                self.along_any(masks[0], y.ndim, [-1]),
                self.along_any(masks[1], y.ndim, [-2]),
            )
            return both(rows, columns)
        if op is P.Solve or op is P.Cofactors or op is P.Ties:
            return functools.reduce(
                both, (self.along_any(mask, y.ndim, [-2, -1]) for mask in masks)
            )
        if op is P.ReduceSum and _summed_away(node) is not None:
            return masks[0]
        masks = masks or [True]
        if op.kind in ("alias", "scaling") or op is P.Expand or masks[0] is False:
            return masks[0]
        if op.kind == "reduction" and op is not P.CumSum:
            return self.along_any(masks[0], y.ndim, _worked_on(node))
        if op in (P.TakeAlong, P.TakeAlongAdd) and (same := by_whole_slices(node)) is not None:
            return self._combined(same.node, masks)
        terms = self._logic.terms(masks[0]) if op.kind in match.VIEWS else masks[:1]
        return functools.reduce(either, (self._moved_by_factors(node, term) for term in terms))

    def _moved_by_factors(self, node: Node, mask: Mask) -> Mask:
        """A factor that is the same along the axes which the node works on stays a factor."""
        steady, rest = self._logic.factors(mask, functools.partial(_is_steady, node))
        if node.op.kind in match.VIEWS:
            moved = [self._moved(node, each) for each in (*steady, *self._logic.parts(rest))]
        else:
            moved = [*(self._carried(node, each) for each in steady), self._moved(node, rest)]
        return functools.reduce(self._logic.both, [True, *moved])

    def along_any(self, mask: Mask, rank: int, axes: Iterable[int]) -> Mask:
        """Whether it holds anywhere along `axes`, which keep a size of 1."""
        varying = tuple(axis for axis in axes if varies(mask, rank, [axis]))
        if isinstance(mask, bool) or not varying:
            return mask
        fed, fixed = self._logic.parts(mask)
        if fed is not True and fixed is not True and not varies(fed, rank, varying):
            return self._logic.both(fed, self.along_any(fixed, rank, varying))
        if not varies(mask, rank, set(range(rank)) - set(varying)):
            first = match.source(mask, P.Reshape)
            found = self._anywhere[first] = self._logic.once(
                first, lambda: ops.sum(_counts(first)) > 0
            )
            return self._logic.both(found, True)
        counts = _counts(ops.with_rank(mask, rank))
        found = self._logic.once((mask, rank, varying), lambda: ops.sum(counts, varying, True) > 0)
        return self._logic.both(found, True)

    def _adds_nothing(self, mask: Mask, others: Iterable[Mask]) -> bool:
        """Whether one of the others holds everywhere if this one holds anywhere."""
        whole = (
            None if isinstance(mask, bool) else self._anywhere.get(match.source(mask, P.Reshape))
        )
        return whole is not mask and any(other is whole for other in others)

    def _in_shape(self, mask: Tensor, shape: Shape) -> Tensor:
        """One Tensor for all the ways in which a mask comes to this shape."""
        first = match.source(mask, P.Reshape)
        reshaped: Tensor = self._logic.once((first, shape), lambda: ops.reshape(first, shape))
        return reshaped

    def _carried(self, node: Node, mask: Mask) -> Mask:
        """The mask on the axes of the result, where it varies only along axes that are kept."""
        if isinstance(mask, bool) or mask.dims == ():
            return mask
        own = ops.with_rank(mask, node.inputs[0].ndim).shape
        sizes = dict(zip(P.kept_axes(node), own, strict=True))
        return self._in_shape(mask, tuple(sizes.get(i, 1) for i in range(node.outputs[0].ndim)))

    def _moved(self, node: Node, mask: Mask) -> Mask:
        """The support of a primitive that is linear in its first operand, which has `mask`."""
        op, attrs, (x, *others), (y,) = node.op, node.attrs, node.inputs, node.outputs
        places = self.places_zeros(node)
        if not places and (isinstance(mask, bool) or mask.dims == ()):
            return mask

        def build() -> Mask:
            if op.kind == "product":
                return through_conv(op, mask, x.shape, others[0].shape, y.shape, attrs["window"])
            if not x.has_rank or not y.has_rank:
                filled = P.Expand(ops.as_tensor(mask), shape_of(x))
                return op.kind != "reshape" or P.Reshape(filled, shape_of(y))
            ranked = ops.with_rank(ops.as_tensor(mask), x.ndim)
            if op is P.Assume:
                # Another size than that of x may turn out to be 1.
                sizes = zip(ranked.shape, x.shape, y.shape, strict=True)
                return ops.assume_shape(
                    ranked, tuple(new if n == old else n for n, old, new in sizes)
                )
            if op is P.Reshape:
                return self._in_shape(*_reshaped(*_unmerged(ranked, x.shape), y.shape))
            if op is P.Transpose:
                moved = op(ranked, **attrs)
                return (
                    self._in_shape(ranked, moved.shape) if match.keeps_order(moved.node) else moved
                )
            if op.kind in match.VIEWS and not varies(mask, x.ndim, _worked_on(node)):
                return self._carried(node, mask)
            return _applied(node, mask)

        operands = (each.node.attrs.get("sizes", each) for each in others)
        key = op, mask, x.dims, y.dims, *operands, *sorted(attrs.items())
        found: Mask = self._logic.once(key, build)
        return found


def has_selections(outputs: Iterable[Tensor]) -> bool:
    """Whether there may be a structural zero anywhere before `outputs`."""
    places = Supports(Logic()).places_zeros
    # Each element of an elementwise operator's result stays in its place.
    nodes = (node for node in ancestors(outputs) if not node.op.elementwise or node.op is P.Cast)
    return any(node.op is P.If or node.op is P.Loop or places(node) for node in nodes)


def _concatenated(node: Node, masks: list[Mask]) -> Mask:
    axis, rank = node.attrs["axis"], node.outputs[0].ndim
    if all(mask is masks[0] for mask in masks) and not varies(masks[0], rank, [axis]):
        return masks[0]
    axes = [i for i in range(rank) if i == axis or any(varies(m, rank, [i]) for m in masks)]
    parts = (_spread(mask, x.shape, axes) for mask, x in zip(masks, node.inputs, strict=True))
    return P.Concat(*parts, axis=axis)
