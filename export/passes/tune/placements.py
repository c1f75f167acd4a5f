"""Sums of slices among zeros, as one Concat.

The gradient of `x[0] * x[1]`, or of a split into heads, pads each piece to the whole size and adds
them up. Here pieces in one place are added while they are small, and then all are joined.
"""

from typing import NamedTuple

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.ir.sizes import Dim, at_least
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ..rewriter import current
from ..tables import in_derivative, is_small, tuning

# Each term that joins a Concat builds it again.
_MOST_PARTS = 32


class _Piece(NamedTuple):
    start: Dim
    stop: Dim
    values: Tensor


def _pieces(x: Tensor, axis: int) -> list[_Piece] | None:
    """What x holds between its zeros, if it is a Pad or a Concat that nothing else uses."""
    node = x.node
    if current().is_shared(x):
        return None
    if node.op is P.Pad and node.attrs == {"axes": (axis,), "steps": (1,)}:
        values, (start,) = node.inputs[0], elements(node.inputs[1])
        return [_Piece(start, start + values.shape[axis], values)]
    if node.op is not P.Concat or node.attrs["axis"] != axis or len(node.inputs) > _MOST_PARTS:
        return None
    pieces: list[_Piece] = []
    start = 0
    for part in node.inputs:
        stop = start + part.shape[axis]
        pieces += [] if match.constant(part) == 0 else [_Piece(start, stop, part)]
        start = stop
    return pieces


def _sum(a: Tensor, b: Tensor) -> Tensor:
    left, right = (match.operands(x, P.Reshape) for x in (a, b))
    if left and right and left[0].dims == right[0].dims:
        return P.Reshape(left[0] + right[0], left[1])
    return a + b


def _joined(x: Tensor, padded: Tensor) -> Tensor | None:
    """x + padded, if the piece is known to lie on one of x or to overlap none."""
    axis = padded.node.attrs["axes"][0]
    pieces, added = _pieces(x, axis), _pieces(padded, axis)
    if pieces is None or added is None or x.dims != padded.dims:
        return None
    (new,) = added
    place = next((i for i, p in enumerate(pieces) if not at_least(new.start, p.stop)), len(pieces))
    if pieces[place:] and pieces[place][:2] == new[:2]:
        pieces[place] = new._replace(values=_sum(pieces[place].values, new.values))
    elif not pieces[place:] or at_least(pieces[place].start, new.stop):
        pieces.insert(place, new)
    else:
        return None
    if len(pieces) == 1:
        return ops.embed_axes(pieces[0].values, {axis: (new.start, x.shape[axis], 1)})

    def zeros(start: Dim, stop: Dim) -> list[Tensor]:
        shape = P.replace_axes(x.shape, [axis], [stop - start])
        return [] if start == stop else [ops.zeros(shape, x.dtype)]

    ends = [0, *(piece.stop for piece in pieces)]
    parts = (
        t for end, p in zip(ends, pieces, strict=False) for t in (*zeros(end, p.start), p.values)
    )
    return P.Concat(*parts, *zeros(ends[-1], x.shape[axis]), axis=axis)


@tuning(P.Add)
def _join_padded_terms(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    for total, padded in ((a, b), (b, a)):
        if padded.node.op is not P.Pad or not in_derivative():
            continue
        if (joined := _joined(total, padded)) is not None:
            return joined
        for rest, term in () if current().is_shared(total) else match.either_way(total, P.Add):
            if (joined := _joined(term, padded)) is not None:
                return rest + joined
    return None


@tuning(P.Reshape)
def _take_one_slice(y: Tensor, x: Tensor, shape: Tensor, checked: bool = False) -> Tensor | None:
    """The gradient of a stack slices, and then drops the axis. On small values each node counts."""
    if x.node.op is not P.Slice or checked or not is_small(x) or not in_derivative():
        return None
    (axis, *others), start = x.node.attrs["axes"], elements(x.node.inputs[1])[0]
    if others or x.shape[axis] != 1 or y.dims != x.shape[:axis] + x.shape[axis + 1 :]:
        return None
    return ops.take(x.node.inputs[0], start, axis) if isinstance(start, int) else None
