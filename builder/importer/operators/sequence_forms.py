"""What an ONNX sequence holds, as tensors.

Derivatives follow tensors, so each sequence has two forms, joined by a Surrogate node. One is the
ONNX sequence itself, which is written only if a graph output or an unknown operator needs it. The
other lists the tensors in it, and all other nodes use those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ... import match, ops
from ... import primitives as P
from ...dtypes import CONTAINER, INT64, DType, to_onnx_type
from ...ir import sizes
from ...ir.sizes import Dim
from ...ir.tensor import Tensor
from ...ir.values import elements
from ..registry import Unsupported


@dataclass(frozen=True, eq=False)
class Listed:
    """A static number of tensors."""

    dtype: DType
    items: tuple[Tensor, ...]

    @property
    def count(self) -> Dim:
        return len(self.items)

    @property
    def rank(self) -> int | None:
        return self.items[0].ndim if self.items else None

    def stacked(self, rank: int | None = None) -> Stacked:
        """The same as one tensor. An empty list needs to be told the rank of its items."""
        if not self.items:
            if rank is None:
                raise Unsupported("it reads a sequence that is empty.")
            return Stacked(ops.zeros([0] * (rank + 1), self.dtype), {})
        return joined([Stacked(ops.expand_dims(item, 0), {}) for item in self.items])


@dataclass(frozen=True, eq=False)
class Stacked:
    """Any number of tensors of one rank, as the rows of one, padded where their sizes differ."""

    rows: Tensor
    # For each axis of an item that may be padded, its true size in each row.
    lengths: dict[int, Tensor]

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def count(self) -> Dim:
        return self.rows.shape[0]

    @property
    def rank(self) -> int:
        return self.rows.ndim - 1

    def stacked(self, rank: int | None = None) -> Stacked:
        return self

    def lengths_on(self, axis: int) -> Tensor:
        if axis in self.lengths:
            return ops.assume_shape(self.lengths[axis], (self.count,))
        return ops.full([self.count], self.rows.shape[axis + 1], INT64)

    def size_of(self, position: Tensor | int, axis: int) -> Dim:
        return sizes.maximum(elements(ops.take(self.lengths[axis], position, 0))[0], 0)

    def at(self, position: Tensor) -> Tensor:
        windows = {axis: (0, self.size_of(position, axis), 1) for axis in self.lengths}
        return ops.narrow_axes(ops.take(self.rows, position, 0), windows)

    def picked(self, positions: Tensor) -> Stacked:
        lengths = {axis: ops.take(each, positions, 0) for axis, each in self.lengths.items()}
        return Stacked(ops.take(self.rows, positions, 0), lengths)

    def parts(self) -> list[Tensor]:
        """The tensors that stand for it across a branch or a step, whatever is padded."""
        return [self.rows, *map(self.lengths_on, range(self.rank))]

    @staticmethod
    def from_parts(parts: Iterator[Tensor]) -> Stacked:
        rows = next(parts)
        lengths = {axis: next(parts) for axis in range(rows.ndim - 1)}
        return Stacked(rows, lengths)


@dataclass(frozen=True, eq=False)
class Held:
    """The contents of an optional."""

    item: Tensor | None


Items: TypeAlias = Listed | Stacked


def joined(pieces: Sequence[Stacked]) -> Stacked:
    """The items of all pieces, one after another."""
    if len({piece.rank for piece in pieces}) > 1:
        raise Unsupported(
            "its sequence is indexed at run time, and holds tensors of several ranks."
        )
    pieces = [piece for piece in pieces if piece.count != 0] or pieces[:1]
    lengths, windows = {}, {}
    for axis in range(pieces[0].rank):
        largest, *others = (piece.rows.shape[axis + 1] for piece in pieces)
        if any(axis in piece.lengths for piece in pieces) or any(n != largest for n in others):
            lengths[axis] = ops.concatenate([piece.lengths_on(axis) for piece in pieces])
            for size in others:
                largest = sizes.maximum(largest, size)
            windows[axis + 1] = (0, largest, 1)
    return Stacked(ops.concatenate([ops.embed_axes(p.rows, windows) for p in pieces]), lengths)


def holding(value: Tensor, contents: Items | Held) -> Tensor:
    """`value`, an ONNX sequence or optional, marked with its contents."""
    if isinstance(contents, Stacked):
        parts, layout = [contents.rows, *contents.lengths.values()], tuple(contents.lengths)
        return P.Surrogate(value, P.Contents(value, *parts, kind=Stacked, layout=layout))
    if isinstance(contents, Listed):
        twin = P.Contents(value, *contents.items, kind=Listed, layout=contents.dtype)
        return P.Surrogate(value, twin)
    held = [] if contents.item is None else [contents.item]
    return P.Surrogate(value, P.Contents(value, *held, kind=Held, layout=None))


def contents_of(value: Tensor) -> Items | Held | None:
    """What `holding` recorded; None for a tensor, and for a container that came from outside."""
    node = match.source(value).node
    if value.dtype != CONTAINER or node.op is not P.Surrogate:
        return None
    twin = node.inputs[1].node
    kind, layout, parts = twin.attrs["kind"], twin.attrs["layout"], twin.inputs[1:]
    if kind is Stacked:
        return Stacked(parts[0], dict(zip(layout, parts[1:], strict=True)))
    return Listed(layout, parts) if kind is Listed else Held(parts[0] if parts else None)


def items_of(value: Tensor) -> Items | None:
    contents = contents_of(value)
    return None if isinstance(contents, Held) else contents


def as_sequence(items: Items) -> Tensor:
    """A sequence of these items, for where no node of the model makes it."""
    if isinstance(items, Listed) and items.items:
        (value,) = ops.constant_op("SequenceConstruct", *items.items)
    else:
        (value,) = ops.constant_op("SequenceEmpty", dtype=to_onnx_type(items.dtype))
    if isinstance(items, Stacked):

        def append(index: Tensor, sequence: Tensor) -> list[Tensor]:
            (longer,) = ops.constant_op("SequenceInsert", sequence, items.at(index))
            return [ops.constant(True), longer]

        (value,), _ = ops.general_loop(items.count, True, [value], append)
    return holding(value, items)
