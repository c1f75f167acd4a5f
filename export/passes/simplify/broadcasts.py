"""Rewrites that delay an Expand, so that work is done before the elements are repeated."""

from typing import Any

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.ir.node import Primitive
from ....builder.ir.sizes import product
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import shape_of
from ..tables import simplification


def unexpanded(x: Tensor) -> Tensor | None:
    """What an Expand repeats, if each of its axes provably is either repeated or kept."""
    for source in match.operands(x, P.Expand)[:1]:
        if source.dims == ():
            return source
        if source.has_rank and x.has_rank:
            pairs = zip(source.shape[::-1], x.shape[::-1], strict=False)
            return source if all(own in (1, full) for own, full in pairs) else None
    return None


def _aligned(x: Tensor) -> Tensor | None:
    """`unexpanded`, with the rank of x."""
    source = unexpanded(x) if x.has_rank else None
    return None if source is None else ops.with_rank(source, x.ndim)


@simplification(*(op for op in vars(P).values() if isinstance(op, Primitive) and op.elementwise))
def _elementwise(y: Tensor, *operands: Tensor, **attrs: Any) -> Tensor | None:
    for operand in operands:
        if operand.node.op is P.Expand:
            break
    else:
        return None
    sources = list(map(unexpanded, operands))
    if all(source is None for source in sources):
        return None
    small = [x if source is None else source for x, source in zip(operands, sources, strict=True)]
    return P.Expand(y.node.op(*small, **attrs), shape_of(y))


@simplification(P.Expand)
def _expand(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    if x.dims == y.dims:
        return x
    if x.node.op is P.Expand:
        return P.Expand(x.node.inputs[0], shape)
    if x.has_rank and x.size == 1 and x.ndim and x.value is not None:
        return P.Expand(ops.reshape(x, []), shape)
    if x.has_rank and y.has_rank and (1,) * (y.ndim - x.ndim) + x.shape == y.shape:
        return P.Reshape(x, shape)
    return None


@simplification(P.Reshape, P.Assume)
def _reshape(y: Tensor, x: Tensor, shape: Tensor, checked: bool = False) -> Tensor | None:
    source = None if checked else unexpanded(x)
    if source is None:
        return None
    if source.size == 1:
        return P.Expand(ops.reshape(source, []), shape)
    if not y.has_rank:
        return None
    own = ops.with_rank(source, x.ndim).shape
    kept = [(small, full) for small, full in zip(own, x.shape, strict=True) if full != 1]
    if [full for _, full in kept] != [size for size in y.shape if size != 1]:
        return None
    remaining = iter(kept)
    return P.Expand(
        ops.reshape(source, [1 if n == 1 else next(remaining)[0] for n in y.shape]), shape
    )


@simplification(P.Transpose)
def _transpose(y: Tensor, x: Tensor, perm: tuple[int, ...]) -> Tensor | None:
    source = _aligned(x)
    return None if source is None else ops.broadcast_to(ops.transpose(source, perm), y.shape)


@simplification(P.Slice, P.Flip)
def _slice(
    y: Tensor, x: Tensor, *bounds: Tensor, axes: tuple[int, ...], **steps: Any
) -> Tensor | None:
    source = _aligned(x)
    if source is None or any(source.shape[axis] != 1 for axis in axes):
        return None
    return ops.broadcast_to(source, y.shape)


@simplification(P.ReduceSum)
def _sum(y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if any(x.shape[axis] == 0 for axis in axes):
        return ops.zeros_like(y)
    source = _aligned(x)
    if source is None:
        return None
    count = product(x.shape[axis] for axis in axes if source.shape[axis] == 1)
    # With a count of 0 the sum is 0 even of an inf, which a product is not.
    if not isinstance(count, int) and source.value is None:
        return None
    return ops.broadcast_to(ops.sum(source, axes, keepdims=True) * count, y.shape)


@simplification(P.MatMul)
def _matmul(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if a.shape[-1] == 1 and b.shape[-2] == 1:
        return a * b
    for position, (x, inner) in enumerate(((a, -1), (b, -2))):
        source = _aligned(x)
        if source is None:
            continue
        # The summed axis stays whole.
        small = P.replace_axes(source.shape, [inner % x.ndim], [x.shape[inner]])
        if small != x.shape:
            operands = [a, b]
            operands[position] = ops.broadcast_to(source, small)
            return ops.broadcast_to(P.MatMul(*operands), y.shape)
    return None
