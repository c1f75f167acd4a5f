"""Rewrites that merge or drop moves of elements."""

from typing import Any

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ..tables import simplification


@simplification(P.Reshape)
def _reshape(y: Tensor, x: Tensor, shape: Tensor, checked: bool = False) -> Tensor | None:
    if checked:
        return None
    if x.dims == y.dims:
        return x
    if x.node.op is P.Assume or (x.node.op is P.Reshape and not x.node.attrs):
        return P.Reshape(x.node.inputs[0], shape)
    return None


@simplification(P.Assume)
def _assume(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    if x.dims == y.dims:
        return x
    return P.Assume(x.node.inputs[0], shape) if x.node.op is P.Assume else None


@simplification(P.Transpose)
def _transpose(y: Tensor, x: Tensor, perm: tuple[int, ...]) -> Tensor | None:
    if x.node.op is P.Transpose:
        inner = x.node.attrs["perm"]
        return ops.transpose(x.node.inputs[0], [inner[axis] for axis in perm])
    return ops.reshape(x, y.shape) if match.keeps_order(y.node) else None


@simplification(P.Flip)
def _flip(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if x.node.op is not P.Flip:
        return None
    return ops.flip(x.node.inputs[0], sorted(set(axes) ^ set(x.node.attrs["axes"])))


def _is_whole(y: Tensor, x: Tensor, starts: Tensor) -> bool:
    return x.dims == y.dims and set(elements(starts)) == {0}


@simplification(P.Slice)
def _slice(y: Tensor, x: Tensor, starts: Tensor, lengths: Tensor, **attrs: Any) -> Tensor | None:
    if _is_whole(y, x, starts):
        return x
    padded = match.operands(x, P.Pad)
    if padded and padded[1] is starts and x.node.attrs == attrs and padded[0].dims == y.dims:
        return padded[0]
    if x.node.op is P.Concat and attrs["axes"] == (axis := x.node.attrs["axis"],):
        offset = elements(starts)[0]
        for part in x.node.inputs if attrs["steps"] == (1,) else ():
            if offset == 0 and part.shape[axis] == y.shape[axis]:
                return part
            offset -= part.shape[axis]
    return None


@simplification(P.Pad)
def _pad(y: Tensor, x: Tensor, starts: Tensor, totals: Tensor, **attrs: Any) -> Tensor | None:
    if x.size == 0:
        return ops.zeros_like(y)
    return x if _is_whole(y, x, starts) else None


@simplification(P.Concat)
def _concat(y: Tensor, *parts: Tensor, axis: int) -> Tensor | None:
    filled = [part for part in parts if part.shape[axis] != 0]
    return ops.concatenate(filled, axis) if 0 < len(filled) < len(parts) else None


@simplification(P.ReduceSum, P.ReduceProd, P.ReduceMax, P.ReduceMin)
def _reduce_nothing(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    return x if x.dims == y.dims else None


@simplification(P.Take)
def _take_the_only_slice(
    y: Tensor, x: Tensor, index: Tensor, axis: int, **attrs: Any
) -> Tensor | None:
    is_only = x.shape[axis] == 1 and index.size == 1 and match.constant(index) in (0, -1)
    return ops.reshape(x, y.shape) if is_only else None


@simplification(P.TakeAdd)
def _place_one_slice(
    y: Tensor, updates: Tensor, index: Tensor, _length: Tensor, axis: int, **attrs: Any
) -> Tensor | None:
    length, place = y.shape[axis], match.constant(index) if index.size == 1 else None
    if place is None or not isinstance(length, int) or not -length <= place < length:
        return None
    row = ops.reshape(updates, P.replace_axes(y.shape, [axis], [1]))
    return ops.embed_axes(row, {axis: (int(place) % length, length, 1)})
