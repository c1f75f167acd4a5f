"""The Sequence and Optional operators.

A sequence has no derivative, but the tensors in it do. So loading keeps track of what each holds: a
Python tuple of Tensors (`Listed`), or the padded rows of one Tensor (`Stacked`), whose number may
be dynamic. SequenceAt then picks from the tuple or gathers a row. A sequence that is an input of
the model has no known contents, and no derivative passes through it.
"""

from collections.abc import Sequence

from onnx import GraphProto, TensorProto, TypeProto

from ... import ops
from ... import primitives as P
from ...dtypes import CONTAINER, INT64, from_onnx_type
from ...errors import ShapeError
from ...ir import sizes
from ...ir.sizes import Dim
from ...ir.tensor import Tensor
from ...ir.values import elements, known_ints, sizes_tensor
from ...limits import MAX_FOLDED_ELEMENTS
from ..registry import NodeInfo, Unsupported, importer
from .control import loop_with_sequences
from .sequence_forms import (
    Held,
    Items,
    Listed,
    Stacked,
    as_sequence,
    contents_of,
    holding,
    items_of,
    joined,
)

_OPAQUE = "what its sequence or optional holds is not known, as it does not start from tensors."


def _items(sequence: Tensor) -> Items:
    items = items_of(sequence)
    if items is None:
        raise Unsupported(_OPAQUE)
    return items


def _made(node: NodeInfo, contents: Items | Held) -> Tensor:
    return holding(node.as_it_is()[0], contents)


def _scalar(position: Tensor) -> Tensor:
    return ops.reshape(ops.as_index(position, "a sequence"), [])


def _static(position: Tensor, count: int, last: int) -> int | None:
    """The position counted from the front, if it is known."""
    known = known_ints(position)
    if known is not None and not -count <= known[0] <= last:
        raise ShapeError(f"position {known[0]} is out of range for a sequence of {count}.")
    return None if known is None else known[0] + count * (known[0] < 0)


def _from_front(position: Tensor, count: Dim, places: Dim) -> Tensor:
    # Looking it up makes a position that is out of range fail, as the operator would.
    position = _scalar(position)
    return ops.take(ops.iota(places), ops.where(position < 0, position + count, position), 0)


@importer("SequenceEmpty", keep=False)
def _empty(*, dtype: int = TensorProto.FLOAT, node: NodeInfo) -> Tensor:
    return _made(node, Listed(from_onnx_type(dtype), ()))


@importer("SequenceConstruct", keep=False)
def _construct(*items: Tensor, node: NodeInfo) -> Tensor:
    return _made(node, Listed(items[0].dtype, items))


@importer("SequenceLength", keep=False)
def _length(sequence: Tensor) -> Tensor | None:
    items = items_of(sequence)
    return None if items is None else sizes_tensor([items.count], scalar=True)


@importer("SequenceAt", keep=False)
def _at(sequence: Tensor, position: Tensor) -> Tensor:
    items = _items(sequence)
    if isinstance(items, Listed):
        static = _static(position, len(items.items), len(items.items) - 1)
        if static is not None:
            return items.items[static]
    return items.stacked().at(_scalar(position))


@importer("SequenceInsert", keep=False)
def _insert(
    sequence: Tensor, item: Tensor, position: Tensor | None = None, *, node: NodeInfo
) -> Tensor:
    items = _items(sequence)
    if isinstance(items, Listed):
        count = len(items.items)
        at = count if position is None else _static(position, count, count)
        if at is not None:
            return _made(node, Listed(item.dtype, (*items.items[:at], item, *items.items[at:])))
    longer = joined([items.stacked(item.ndim), Listed(item.dtype, (item,)).stacked()])
    if position is not None:
        place, order = _from_front(position, items.count, longer.count), ops.iota(longer.count)
        shifted = order - ops.astype(order > place, INT64)
        longer = longer.picked(ops.where(order == place, -1, shifted))
    return _made(node, longer)


@importer("SequenceErase", keep=False)
def _erase(sequence: Tensor, position: Tensor | None = None, *, node: NodeInfo) -> Tensor:
    items = _items(sequence)
    position = ops.constant(-1) if position is None else position
    if isinstance(items, Listed):
        at = _static(position, len(items.items), len(items.items) - 1)
        if at is not None:
            return _made(node, Listed(items.dtype, items.items[:at] + items.items[at + 1 :]))
    order = ops.iota(sizes.maximum(items.count - 1, 0))
    after = order >= _from_front(position, items.count, items.count)
    return _made(node, items.stacked().picked(order + ops.astype(after, INT64)))


def _pieces(x: Tensor, axis: int, lengths: Tensor, longest: Dim) -> Stacked:
    """Consecutive pieces of a number that is known only at run time."""
    starts = ops.expand_dims(ops.cumsum(lengths) - lengths, 1)
    # The padding repeats other elements, which nothing reads.
    positions = ops.minimum(starts + ops.iota(longest), x.shape[axis] - 1)
    return Stacked(ops.moveaxis(ops.take(x, positions, axis), axis, 0), {axis: lengths})


@importer("SplitToSequence", keep=False)
def _split(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1, node: NodeInfo
) -> Tensor:
    axis = ops.as_axis(axis, x.ndim)
    size = x.shape[axis]
    if split is None:
        rows = ops.moveaxis(x, axis, 0)
        return _made(node, Stacked(ops.expand_dims(rows, axis + 1) if keepdims else rows, {}))
    lengths: Sequence[Dim]
    if split.ndim == 0:
        piece = sizes.maximum(elements(split)[0], 1)
        count = sizes.ceildiv(size, piece)
        if size == count * piece:
            # ONNX Runtime also drops the axis where the pieces are given as a scalar 1.
            own = [] if piece == 1 and not keepdims else [piece]
            rows = ops.reshape(x, [*x.shape[:axis], count, *own, *x.shape[axis + 1 :]])
            return _made(node, Stacked(ops.moveaxis(rows, axis, 0), {}))
        if not keepdims:
            raise Unsupported("whether it drops the axis depends on the run time.")
        if not isinstance(count, int) or count > MAX_FOLDED_ELEMENTS:
            each = ops.minimum(size - ops.iota(count) * piece, piece)
            return _made(node, _pieces(x, axis, each, sizes.minimum(piece, size)))
        lengths = [*[piece] * (count - 1), size - piece * (count - 1)]
    elif isinstance(split.size, int) and split.size <= MAX_FOLDED_ELEMENTS:
        lengths = [sizes.maximum(length, 0) for length in elements(split)]
    else:
        each = ops.as_index(split, "SplitToSequence")
        return _made(node, _pieces(x, axis, each, sizes.maximum(elements(ops.max(each))[0], 0)))
    return _made(node, Listed(x.dtype, tuple(ops.split_lengths(x, lengths, axis))))


@importer("ConcatFromSequence", keep=False)
def _concat(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    items = _items(sequence)
    if isinstance(items, Listed):
        return (ops.stack if new_axis else ops.concatenate)(items.items, axis)
    axis = ops.as_axis(axis, items.rank + new_axis)
    # On all other axes the items agree.
    agreeing = [each for each in items.lengths if new_axis or each != axis]
    rows = ops.narrow_axes(items.rows, {a + 1: (0, items.size_of(0, a), 1) for a in agreeing})
    rows = ops.moveaxis(rows, 0, axis)
    if new_axis:
        return rows
    before, (count, longest), after = (
        rows.shape[:axis],
        rows.shape[axis:][:2],
        rows.shape[axis + 2 :],
    )
    merged = ops.reshape(rows, [*before, count * longest, *after])
    if axis not in items.lengths:
        return merged
    is_real = ops.iota(longest) < ops.expand_dims(items.lengths_on(axis), 1)
    return P.Take(merged, ops.nonzero_rows(ops.flatten(is_real))[0], axis=axis, ordered=True)


@importer("SequenceMap", keep=False)
def _map(first: Tensor, *others: Tensor, body: GraphProto, node: NodeInfo) -> list[Tensor]:
    inputs, count = (first, *others), _items(first).count
    sequences = [_items(each) for each in inputs if each.dtype == CONTAINER]

    def mapped(index: Tensor) -> list[Tensor]:
        return node.call(body, [_at(t, index) if t.dtype == CONTAINER else t for t in inputs])

    codes = [output.type.tensor_type.elem_type for output in body.output]
    # PyTorch's exporter declares no types in the body.
    dtypes = list(map(from_onnx_type, codes)) if all(codes) else None
    dtypes = dtypes or [item.dtype for item in mapped(ops.constant(0))]
    if all(isinstance(each, Listed) for each in sequences):
        rows = [mapped(ops.constant(index)) for index in range(int(count))]
        columns = (Listed(dtype, tuple(row[i] for row in rows)) for i, dtype in enumerate(dtypes))
        return list(map(as_sequence, columns))

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        longer = [ops.constant(True)]
        for sequence, item in zip(state, mapped(index), strict=True):
            earlier, last = _items(sequence), Listed(item.dtype, (item,))
            is_first = earlier.count == 0
            longer.append(
                as_sequence(last if is_first else joined([earlier.stacked(), last.stacked()]))
            )
        return longer

    empty = [as_sequence(Listed(dtype, ())) for dtype in dtypes]
    return loop_with_sequences(count, True, empty, step, set(range(len(empty))))


@importer("Optional", keep=False)
def _optional(
    item: Tensor | None = None, *, type: TypeProto | None = None, node: NodeInfo
) -> Tensor:
    return _made(node, Held(item))


def _is_optional(value: Tensor) -> bool:
    return P.type_proto(value, {}).HasField("optional_type")


@importer("OptionalHasElement", keep=False)
def _has_element(value: Tensor | None = None) -> Tensor | None:
    if value is None or not _is_optional(value):
        return ops.constant(value is not None)
    contents = contents_of(value)
    return ops.constant(contents.item is not None) if isinstance(contents, Held) else None


@importer("OptionalGetElement", keep=False)
def _get_element(value: Tensor) -> Tensor:
    if not _is_optional(value):
        return value
    contents = contents_of(value)
    if not isinstance(contents, Held) or contents.item is None:
        raise Unsupported(_OPAQUE)
    return contents.item
