"""The support of a tensor: the elements that the graph's structure does not make zero.

A zero is structural if a selection put it there: Where, a mask cast to a number, a constant,
padding, a scatter. One that arithmetic happens to give is not, or sqrt(x) * sqrt(x) would get the
slope 0 at 0. A mask has size 1 along the axes on which it cannot vary, and may claim too much.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import BOOL, FLOAT32, is_float
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.sizes import Dim, Shape, product
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of, sizes_tensor
from ...builder.ir.walk import ancestors
from ...builder.ranges import Doubt, range_of
from .logic import Logic, Mask

_SAME = (P.Identity, P.Residual, P.Finite, P.StopGradient, P.Surrogate, P.Neg, P.Cast, P.Div)
_PLACING = frozenset({P.Pad, P.TakeAdd, P.TakeAlongAdd, P.GatherNDAdd})
# Each element of the result is one of the operand's, or a new zero.
MOVES = frozenset(
    {*_SAME, P.Expand, P.Reshape, P.Assume, P.Transpose, P.Flip, P.Slice, P.Pad}
    | {P.Take, P.TakeAlong, P.GatherND}
)
_OF_FIRST = MOVES | _PLACING | {P.ReduceSum, P.CumSum, P.Conv, P.ConvInput, P.Fourier}


def varies(mask: Mask, rank: int, axes: Iterable[int]) -> bool:
    if isinstance(mask, bool):
        return False
    shape = ops.with_rank(mask, rank).shape
    return any(shape[axis] != 1 for axis in axes)


def along_any(mask: Mask, rank: int, axes: Iterable[int]) -> Mask:
    """Whether it holds anywhere along `axes`, which keep a size of 1."""
    varying = [axis for axis in axes if varies(mask, rank, [axis])]
    if isinstance(mask, bool) or not varying:
        return mask
    return ops.sum(_counts(ops.with_rank(mask, rank)), varying, keepdims=True) > 0


def _counts(mask: Tensor) -> Tensor:
    return ops.astype(mask, FLOAT32)


def _spread(mask: Mask, shape: Shape, axes: Iterable[int]) -> Tensor:
    """The mask at the full size along `axes`."""
    ranked, axes = ops.with_rank(ops.as_tensor(mask), len(shape)), list(axes)
    return ops.broadcast_to(ranked, P.replace_axes(ranked.shape, axes, [shape[i] for i in axes]))


def _unrepeated(condition: Tensor) -> Tensor:
    while condition.node.op is P.Expand:
        condition = condition.node.inputs[0]
    return condition


def _reshaped(mask: Tensor, old: Shape, new: Shape) -> Tensor:
    """Only the runs of axes along which the mask varies are filled out."""
    before = {product(old[:axis]): axis for axis in range(len(old) + 1)}
    cuts = [(before[n], i) for i in range(len(new)) if (n := product(new[:i])) in before]
    cuts = [(0, 0), *(cuts if product(old) == product(new) != 0 else ()), (len(old), len(new))]
    filled: list[int] = []
    shape: list[Dim] = []
    for (start, first), (stop, last) in itertools.pairwise(cuts):
        is_filled = varies(mask, len(old), range(start, stop))
        filled += range(start, stop) if is_filled else ()
        shape += new[first:last] if is_filled else [1] * (last - first)
    return P.Reshape(_spread(mask, old, filled), sizes_tensor(shape))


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


def _indexed_axes(node: Node) -> range:
    """The axes of a gather's or a scatter's first operand that its index decides."""
    x, index = node.inputs[:2]
    if node.op in (P.TakeAlong, P.TakeAlongAdd):
        return range(x.ndim)
    if node.op in (P.GatherND, P.GatherNDAdd):
        return range(int(index.shape[-1]) if node.op is P.GatherND else index.ndim - 1)
    return range(node.attrs["axis"], node.attrs["axis"] + (1 if node.op is P.Take else index.ndim))


def _moved(node: Node, mask: Mask) -> Mask:
    """The support of a primitive that is linear in its first operand, which has `mask`."""
    op, attrs, (x, *others), (y,) = node.op, node.attrs, node.inputs, node.outputs
    if op in _SAME or op is P.Expand or mask is False:
        return mask
    if op is P.ConvInput or (op is P.Conv and mask is not True):
        return through_conv(op, mask, x.shape, others[0].shape, y.shape, attrs["window"])
    if op not in _PLACING and (mask is True or mask.dims == ()):
        return mask
    ranked = ops.as_tensor(mask)
    if not x.has_rank or not y.has_rank:
        return P.Reshape(P.Expand(ranked, shape_of(x)), shape_of(y)) if op in MOVES else True
    ranked = ops.with_rank(ranked, x.ndim)
    if op is P.Assume:
        # Another size than that of x may turn out to be 1.
        sizes = zip(ranked.shape, x.shape, y.shape, strict=True)
        return ops.assume_shape(ranked, tuple(new if n == old else n for n, old, new in sizes))
    if op is P.Reshape:
        return _reshaped(ranked, x.shape, y.shape)
    if op is P.ReduceSum:
        return along_any(mask, x.ndim, attrs["axes"])
    if op is P.Fourier:
        return along_any(mask, x.ndim, [-2, -1])
    if op is P.Transpose:
        return op(ranked, **attrs)
    is_indexed = op not in (P.Flip, P.Slice, P.Pad, P.CumSum)
    axes = _indexed_axes(node) if is_indexed else attrs.get("axes", [attrs.get("axis")])
    if op not in _PLACING and op is not P.CumSum and not varies(mask, x.ndim, axes):
        if op not in (P.Take, P.GatherND):
            return mask
        ones = [1] * (y.ndim - x.ndim + len(axes))
        return ops.reshape(ranked, [*ranked.shape[: axes.start], *ones, *ranked.shape[axes.stop :]])
    full = _spread(mask, x.shape, axes)
    if op is P.GatherNDAdd:
        depth = y.ndim - x.ndim + len(axes)
        others[1] = sizes_tensor([*y.shape[:depth], *full.shape[len(axes) :]])
    return (
        op(_counts(full), *others, **attrs) > 0
        if op.summing or op is P.Pad
        else op(full, *others, **attrs)
    )


def _covers(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether x is a gather's cotangent that has an entry on every line along `axes`."""
    while x.node.op in (P.Neg, P.Assume, P.Identity):
        x = x.node.inputs[0]
    node = x.node
    if node.op is not P.TakeAlongAdd or list(axes) != [node.attrs["axis"]]:
        return False
    lines = P.replace_axes(x.shape, axes, [1])
    return node.inputs[0].shape == lines


def _is_kink(condition: Tensor, among: Doubt) -> bool:
    node = condition.node
    while node.op in (P.Identity, P.Not):
        node = node.inputs[0].node
    is_comparison = node.op in (P.Less, P.LessOrEqual)
    return is_comparison and any(r.doubt and r.doubt in among for r in map(range_of, node.inputs))


class Supports:
    """Builds masks as they are asked for.

    Args:
        through_sums: whether a sum of structural zeros counts as one.
        casts: whether the zeros of a mask that is cast to a number count. They leave no NaN out.
        kinks: the zeros of a comparison, such as Relu's, do not count under these doubts.
    """

    def __init__(
        self, through_sums: bool, logic: Logic, casts: bool = True, kinks: Doubt = Doubt.NONE
    ) -> None:
        self._through_sums, self._logic = through_sums, logic
        self._casts, self._kinks = casts, kinks
        self._is_sparse: dict[Tensor, bool] = {}
        self._masks: dict[Tensor, Mask] = {}

    def state(self, tensor: Tensor, mask: Mask) -> None:
        self._is_sparse[tensor], self._masks[tensor] = mask is not True, mask

    def _operands(self, node: Node) -> Sequence[Tensor]:
        """Those on whose support that of the node depends."""
        op, inputs = node.op, node.inputs
        if op is P.Where and self._kinks and _is_kink(inputs[0], self._kinks):
            sides = [side for side in inputs[1:] if side.value is None or side.value.any()]
            return sides if len(sides) == 1 else ()
        if op is P.Where or op is P.Fused:
            return differentiable_inputs(node)
        if not is_float(node.outputs[0].dtype) or (op.summing and not self._through_sums):
            return ()
        if op is P.ReduceSum and _covers(inputs[0], node.attrs["axes"]):
            while inputs[0].node.op is not P.TakeAlongAdd:
                inputs = inputs[0].node.inputs
            return inputs[0].node.inputs[:1]
        if op in (P.Add, P.Sub, P.Concat, P.Mul, P.MatMul):
            return inputs
        return inputs[:1] if op in _OF_FIRST else ()

    def is_sparse(self, tensor: Tensor) -> bool:
        """Whether it may have structural zeros. This builds nothing."""
        known = self._is_sparse
        for node in () if tensor in known else ancestors([tensor], known, self._operands):
            op, flags = node.op, [known[operand] for operand in self._operands(node)]
            if op is not P.Fused:
                is_passed = all(flags) if op is P.Add or op is P.Sub else any(flags)
                flags = [(is_passed and bool(flags)) or self.places_zeros(node)] * len(node.outputs)
            for output, flag in zip(node.outputs, flags, strict=True):
                known.setdefault(output, flag)
        return known[tensor]

    def places_zeros(self, node: Node) -> bool:
        op, y = node.op, node.outputs[0]
        if not is_float(y.dtype):
            return False
        if op is P.ConvInput and self._through_sums:
            window: P.Window = node.attrs["window"]
            return max(*window.strides, *window.dilations) > 1
        if op is P.Constant:
            return y.value is not None and not y.value.all()
        return op in _PLACING or (op is P.Cast and node.inputs[0].dtype == BOOL and self._casts)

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

    def _combined(self, node: Node, masks: list[Mask]) -> Mask:
        op, inputs, y = node.op, node.inputs, node.outputs[0]
        both, either = self._logic.both, self._logic.either
        if op is P.Constant:
            return y != 0 if y.value is not None and y.value.any() else False
        if op is P.Cast and inputs[0].dtype == BOOL:
            return both(_unrepeated(inputs[0]), True)
        if op is P.Where and self._kinks and _is_kink(inputs[0], self._kinks):
            return masks[0] if masks else True
        if op is P.Where:
            chosen = _unrepeated(inputs[0])
            other = self._logic.opposite(chosen)
            return either(both(chosen, masks[0]), both(other, masks[1]))
        if op in (P.Add, P.Sub, P.Mul):
            return functools.reduce(both if op is P.Mul else either, masks)
        if op is P.MatMul:
            rows, columns = along_any(masks[0], y.ndim, [-1]), along_any(masks[1], y.ndim, [-2])
            return both(rows, columns)
        if op is P.Concat:
            return _concatenated(node, masks)
        if op is P.ReduceSum and _covers(inputs[0], node.attrs["axes"]):
            return masks[0]
        mask = masks[0] if masks else True
        operands = (each.node.attrs.get("sizes", each) for each in inputs[1:])
        key = op, mask, inputs[0].dims, y.dims, *operands, *sorted(node.attrs.items())
        moved: Mask = self._logic.once(key, lambda: _moved(node, mask))
        return both(moved, True)


def has_selections(outputs: Iterable[Tensor]) -> bool:
    """Whether there may be a structural zero anywhere before `outputs`."""
    places_zeros = Supports(True, Logic()).places_zeros
    return any(node.op in (P.If, P.Loop) or places_zeros(node) for node in ancestors(outputs))


def _concatenated(node: Node, masks: list[Mask]) -> Mask:
    axis, rank = node.attrs["axis"], node.outputs[0].ndim
    if all(mask is masks[0] for mask in masks) and not varies(masks[0], rank, [axis]):
        return masks[0]
    axes = [i for i in range(rank) if i == axis or any(varies(m, rank, [i]) for m in masks)]
    parts = (_spread(mask, x.shape, axes) for mask, x in zip(masks, node.inputs, strict=True))
    return P.Concat(*parts, axis=axis)
