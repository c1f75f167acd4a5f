"""How a pattern passes each linear primitive, and which zeros of a factor it can count on.

A rule may claim too much and never too little. It is called only where all shapes are known.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import BOOL, Array
from ...builder.ir.node import Kept, Node, Primitive, differentiable_inputs
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements, note_read
from ...builder.ir.walk import ancestors
from ...builder.limits import MAX_SPARSE_ENTRIES
from ..analysis.indices import unaliased
from ..analysis.zeros import keeps_zeros, places_zeros, zeros_come_from
from . import patterns
from .knowledge import Knowledge
from .patterns import Ints, Pattern, compact, fitted, numbered, reduced, scattered, union

# None stands for an operand that is no tangent.
Patterns: TypeAlias = Sequence[Pattern | None]
# (what is known, node, the patterns of its inputs, the shape of its result) to a pattern that
# broadcasts to that shape. None asks for the rule that always holds.
PatternRule: TypeAlias = Callable[[Knowledge, Node, Any, Ints], Pattern | None]

PATTERN: dict[Primitive, PatternRule] = {}


def pattern_rule(*ops: Primitive) -> Callable[[PatternRule], PatternRule]:
    """Register a PatternRule. An elementwise primitive needs none."""

    def register(rule: PatternRule) -> PatternRule:
        PATTERN.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _present(inputs: Patterns) -> list[Pattern]:
    return [pattern for pattern in inputs if pattern is not None]


def _by_rule(known: Knowledge, node: Node, inputs: Patterns) -> Pattern | None:
    tangents = [x for x, pattern in zip(node.inputs, inputs, strict=True) if pattern is not None]
    rule = PATTERN.get(node.op, _elementwise if node.op.elementwise else None)
    shape = known.shape(node.outputs[0])
    if rule is None or shape is None or any(known.shape(x) is None for x in tangents):
        return None
    if not set(differentiable_inputs(node)).issuperset(tangents):
        return None
    if not node.op.elementwise and node.op is not P.Expand:
        patterns.check_entries(math.prod(shape))
    result = rule(known, node, inputs, shape) if math.prod(shape) else patterns.empty(shape)
    return result and result.broadcast(shape)


def _kept(node: Node, position: int) -> Kept:
    x, y = node.inputs[position], node.outputs[0]
    if not x.has_rank:
        return []
    if not y.has_rank or x not in set(differentiable_inputs(node)):
        return [None] * x.ndim
    return P.kept_axes(node, position)


def passed_on(known: Knowledge, node: Node, inputs: Patterns) -> list[Pattern]:
    """The patterns of a node's outputs.

    Where no rule applies, elements mix along all axes but those that the primitive keeps.
    """
    result = _by_rule(known, node, inputs)
    if result is not None:
        return [result]
    return [
        union((fitted(dx, shape, _kept(node, i)) for i, dx in enumerate(inputs) if dx), shape)
        for shape in map(known.extent, node.outputs)
    ]


def _elementwise(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern:
    return union(_present(inputs), shape)


@pattern_rule(P.Mul)
def _mul(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern:
    pairs = zip(inputs, node.inputs[::-1], strict=True)
    if len(_present(inputs)) == 2:
        return _elementwise(known, node, inputs, shape)
    return next(dx.only(support(known, factor)) for dx, factor in pairs if dx is not None)


@pattern_rule(P.Where)
def _where(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern:
    sides = zip(inputs[1:], (True, False), strict=True)
    chosen = [dx.only(known.may_be(node.inputs[0], truth)) for dx, truth in sides if dx is not None]
    return union(chosen, shape)


@pattern_rule(*P.of_kind("reshape"))
def _reshape(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern | None:
    dx: Pattern = inputs[0]
    return dx.reshape(shape) if dx.ids.size == math.prod(shape) else None


@pattern_rule(P.Expand)
def _expand(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    dx: Pattern = inputs[0]
    return dx


@pattern_rule(P.Transpose, P.Flip)
def _permute(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    dx: Pattern = inputs[0]
    assert node.op.fold is not None
    return dx.with_ids(node.op.fold(dx.ids, **node.attrs))


@pattern_rule(P.Slice, P.Pad)
def _window(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    dx: Pattern = inputs[0]
    axes, steps = node.attrs["axes"], node.attrs["steps"]
    starts = [known.numbers((start,)) for start in elements(node.inputs[1])]
    # Where a start comes at run time, the window may lie anywhere along that axis.
    loose = [axis for axis, start in zip(axes, starts, strict=True) if start is None]
    dx = reduced(dx, loose)
    shape = tuple(1 if axis in loose else size for axis, size in enumerate(shape))
    firsts, lengths = np.array([(start or (0,))[0] for start in starts]), np.take(shape, axes)
    assert node.op.fold is not None
    return dx.with_ids(node.op.fold(dx.ids, firsts, lengths, axes, steps))


@pattern_rule(P.Concat)
def _concat(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern | None:
    parts = []
    for x, dx in zip(node.inputs, inputs, strict=True):
        own = known.shape(x)
        if own is None:
            return None
        parts.append(patterns.empty(own) if dx is None else dx)
    return patterns.concatenated(parts, node.attrs["axis"])


def _index_choices(known: Knowledge, node: Node) -> list[list[Array] | None]:
    """For each axis that is indexed, what the index can be."""
    index = node.inputs[1]
    if node.op not in (P.GatherND, P.GatherNDAdd):
        return [known.choices(index)]
    index = unaliased(index) if unaliased(index).dims == index.dims else index
    # In x[arange(n), labels], the first coordinate is known though the second is not.
    is_stacked = index.node.op is P.Concat and index.node.attrs["axis"] == index.ndim - 1
    columns: list[list[Array] | None] = []
    for part in index.node.inputs if is_stacked else [index]:
        options = known.choices(part)
        for column in range(int(part.shape[-1])):
            columns.append(
                options and [P.index_columns(node.attrs, each)[column] for each in options]
            )
    return columns


def _keys(known: Knowledge, node: Node, shape: Ints) -> tuple[list[int], list[Any]] | None:
    """The axes of `shape` whose index may be anything, and the keys once those have size 1."""
    index, first = known.shape(node.inputs[1]), node.attrs.get("axis", 0)
    if index is None:
        return None
    columns = _index_choices(known, node)
    anywhere = [first + i for i, column in enumerate(columns) if column is None]
    zeros = np.zeros(index[:-1] if node.op in (P.GatherND, P.GatherNDAdd) else index, np.int64)
    combinations = itertools.product(*(column or [zeros] for column in columns))
    keys = [P.numpy_key(node.attrs, indices, shape) for indices in combinations]
    return None if any(key is None for key in keys) else (anywhere, keys)


@pattern_rule(*P.of_kind("gather"))
def _gather(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern | None:
    found = _keys(known, node, inputs[0].ids.shape)
    if found is None:
        return None
    dx = reduced(inputs[0], found[0])
    return union((dx.with_ids(dx.ids[key]) for key in found[1]), shape)


@pattern_rule(*P.of_kind("scatter"))
def _scatter(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern | None:
    found = _keys(known, node, shape)
    if found is None:
        return None
    shape = tuple(1 if axis in found[0] else size for axis, size in enumerate(shape))
    places = numbered(shape)
    return union((scattered(inputs[0], places[key], shape) for key in found[1]), shape)


@pattern_rule(P.ReduceSum)
def _sum(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    return reduced(inputs[0], node.attrs["axes"])


@pattern_rule(P.Fourier)
def _fourier(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    return reduced(inputs[0], [len(shape) - 2, len(shape) - 1])


@pattern_rule(P.CumSum)
def _cumsum(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern:
    axis, order = node.attrs["axis"], -1 if node.attrs["reverse"] else 1
    ids = np.moveaxis(inputs[0].ids, axis, -1)[..., ::order]
    if node.attrs["exclusive"]:
        ids = np.concatenate([np.zeros_like(ids[..., :1]), ids[..., :-1]], -1)
    total = patterns.accumulated(inputs[0].with_ids(ids))
    return total.with_ids(np.moveaxis(total.ids[..., ::order], -1, axis))


def _times_matrix(da: Pattern, mask: Array | None, shape: Ints) -> Pattern:
    """da @ b, where b can be other than zero in `mask`."""
    if mask is None:
        return reduced(da, [da.ids.ndim - 1])
    mask = compact(np.atleast_2d(mask))
    rows, columns = (np.asarray(mask.any(axis, keepdims=True)) for axis in (-1, -2))
    full = np.broadcast_to(mask, (*shape[:-2], da.ids.shape[-1], shape[-1]))
    products = int(mask.sum()) * (full.size // max(mask.size, 1)) * shape[-2]
    if (mask == rows & columns).all() or products > MAX_SPARSE_ENTRIES:
        da = da.only(rows.mT)
        return reduced(da, [da.ids.ndim - 1]).only(columns)
    *batch, inner, outer = np.nonzero(full)
    ids = np.broadcast_to(da.ids, (*shape[:-1], da.ids.shape[-1])).mT[(*batch, inner)]
    return scattered(da.with_ids(ids), numbered(shape).mT[(*batch, outer)], shape)


@pattern_rule(P.MatMul)
def _matmul(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern | None:
    (a, b), (da, db) = node.inputs, inputs
    if db is None:
        return _times_matrix(da, support(known, b), shape)
    if da is not None:
        return None
    mask = support(known, a)
    mask = None if mask is None else np.atleast_2d(mask).mT
    swapped = _times_matrix(db.with_ids(db.ids.mT), mask, (*shape[:-2], shape[-1], shape[-2]))
    return swapped.with_ids(swapped.ids.mT)


# A convolution ties an image x, a kernel w and a result y. These are the operands and the result
# of each of its forms, and the leading axes of each: samples, groups, inputs and outputs.
_ROLES = {P.Conv: "xwy", P.ConvInput: "ywx", P.ConvKernel: "xyw"}
_LEADING = {"x": "sgi", "w": "goi", "y": "sgo"}


@pattern_rule(P.Conv, P.ConvInput, P.ConvKernel)
def _convolution(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern | None:
    roles, window = _ROLES[node.op], node.attrs["window"]
    operands = [known.shape(operand) for operand in node.inputs[:2]]
    if operands[0] is None or operands[1] is None or len(_present(inputs)) > 1:
        return None
    shapes = dict(zip(roles, (operands[0], operands[1], shape), strict=True))
    source, target, (dx,) = roles[inputs[0] is None], roles[2], _present(inputs)
    (samples, _, *image), (filters, depth, *kernel) = shapes["x"], shapes["w"]
    counts = {"s": samples, "g": window.groups, "i": depth, "o": filters // window.groups}

    def grouped(role: str, labels: str) -> Ints:
        leading = (counts[label] if label in _LEADING[role] else 1 for label in labels)
        return (*leading, *shapes[role][2:])

    dx = dx.reshape(grouped(source, "sgoi"))
    dx = reduced(dx, [axis for axis, label in enumerate("sgoi") if label not in _LEADING[target]])
    # A window is a box, so it can be passed one axis at a time.
    for axis, size in enumerate(image):
        position, tap = np.indices((shapes["y"][2 + axis], kernel[axis]))
        place = position * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]
        inside = (place >= 0) & (place < size)
        ties = {"x": place[inside], "w": tap[inside], "y": position[inside]}
        dx = patterns.along(dx, 4 + axis, ties[source], ties[target], shape[2 + axis])
    return dx.broadcast(grouped(target, "sgoi")).reshape(shape)


@pattern_rule(P.Solve)
def _solve(known: Knowledge, node: Node, inputs: Any, shape: Ints) -> Pattern | None:
    return None if inputs[0] is not None else reduced(inputs[1], [inputs[1].ids.ndim - 2])


@pattern_rule(P.Cofactors, P.Ties)
def _cofactors(known: Knowledge, node: Node, inputs: Patterns, shape: Ints) -> Pattern:
    matrices = (reduced(dx, [dx.ids.ndim - 2, dx.ids.ndim - 1]) for dx in _present(inputs))
    return union(matrices, shape)


def support(known: Knowledge, tensor: Tensor) -> Array | None:
    """Where the tensor can be other than zero, with None for everywhere.

    Only zeros that the graph's structure puts there count: padding, scatters, masks of truth
    values and the number 0. Those inside an array of floats are values like any other.
    """
    known = known.owner(tensor)

    def follow(node: Node) -> list[Tensor]:
        return [operand for operand in zeros_come_from(node) if known.owner(operand) is known]

    for node in ancestors([tensor], known.supports, follow):
        masks = [support(known, operand) for operand in zeros_come_from(node)]
        if node.op is not P.Fused:
            masks = [_support_of(known, node, masks)] * len(node.outputs)
        for output, mask in zip(node.outputs, masks, strict=True):
            known.supports.setdefault(output, mask)
            if mask is not None:
                note_read(output)
    return known.supports[tensor]


def _support_of(known: Knowledge, node: Node, masks: list[Array | None]) -> Array | None:
    op, y = node.op, node.outputs[0]
    if op is P.Constant and y.size == 1 and y.value is not None and not y.value.any():
        return np.zeros(y.value.shape, bool)
    if op is P.Cast and node.inputs[0].dtype == BOOL:
        return known.may_be(node.inputs[0], True)
    if not masks or not (places_zeros(node) or keeps_zeros(node, [m is not None for m in masks])):
        return None
    operands = zeros_come_from(node)[: 1 if op.kind == "product" else None]
    inputs: list[Pattern | None] = [None] * len(node.inputs)
    first = op in (P.Where, P.Solve, P.Cofactors)
    for position, (x, mask) in enumerate(zip(operands, masks, strict=False), first):
        shape = known.shape(x)
        if shape is None:
            return None
        inputs[position] = patterns.from_mask(np.broadcast_to(mask is None or mask, shape))
    if known.shape(y) is None:
        return None
    ids = passed_on(known, node, inputs)[0].ids
    found = compact(ids) != 0
    return None if found.all() else np.asarray(found)
