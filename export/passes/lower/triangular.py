"""Triangular systems, a block of rows at a time, and the loop that each elimination steps by."""

from collections.abc import Callable, Sequence
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from .sums import growing_product

# Wider blocks put more work into matrix products, and make each step within a block slower.
_WIDEST_BLOCK = 32
_MOST_UNROLLED = 3

Step = Callable[..., Sequence[Tensor]]


def blocks_of(n: Dim, widest: int | None = None) -> tuple[Dim, Dim]:
    """The number and the width of equal blocks that cover n rows."""
    count = sizes.maximum(sizes.ceildiv(n, widest or _WIDEST_BLOCK), 1)
    return count, sizes.maximum(sizes.ceildiv(n, count), 1)


def padded(a: Tensor, side: Dim) -> Tensor:
    """Square matrices, continued by the identity."""
    if side == a.shape[-1]:
        return a
    row, column = ops.iota(side, 0, 2), ops.iota(side, 1, 2)
    among_zeros = ops.embed_axes(a, {a.ndim - 2: (0, side, 1), a.ndim - 1: (0, side, 1)})
    return among_zeros + ops.astype((row == column) & (row >= a.shape[-1]), a.dtype)


def cropped(a: Tensor, side: Dim) -> Tensor:
    return ops.narrow_axes(a, {a.ndim - 2: (0, side, 1), a.ndim - 1: (0, side, 1)})


def rows_at(x: Tensor, index: Tensor, axis: int = -2) -> Tensor:
    """The rows or columns of each matrix that its own vector of indices names."""
    if index.ndim == 1:
        return ops.take(x, index, axis)
    return ops.take_along_axis(x, ops.with_rank(ops.expand_dims(index, -3 - axis), x.ndim), axis)


def stepped(
    count: Dim, step: Step, *state: Tensor, changing: Sequence[int] = ()
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Run `step` from (index, *state) to (*state, *matrices), and join those matrices' rows.

    The first state may change its size along the axes in `changing`.
    """
    if isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
        made = []
        for index in range(count):
            results = step(ops.constant(index), *state)
            state = tuple(results[: len(state)])
            made.append(results[len(state) :])
        return state, [ops.concatenate(parts, -2) for parts in zip(*made, strict=True)]
    kept: list[Any] = [each.shape for each in state]
    kept[0] = tuple(None if i in changing else n for i, n in enumerate(kept[0], -state[0].ndim))
    go = ops.constant(True)
    loop = P.loop(ops.as_tensor(count), go, state, lambda *args: [go, *step(*args)], kept)
    parts = P.LoopParts(loop[0].node)
    return parts.final, [
        ops.reshape(ops.moveaxis(x, 0, -3), [*x.shape[1:-2], count * x.shape[-2], x.shape[-1]])
        for x in parts.stacked
    ]


def with_size(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    """State the size that a changing state has in this step."""
    return ops.assume_shape(x, (*x.shape[:-2], rows, columns))


def window(x: Tensor, row: Dim, rows: Dim, column: Dim, columns: Dim) -> Tensor:
    return ops.narrow_axes(x, {x.ndim - 2: (row, rows, 1), x.ndim - 1: (column, columns, 1)})


def _block_inverse(t: Tensor, widest: int) -> Tensor:
    """The inverse of triangular matrices no wider than a block, from those of their halves."""
    width = t.shape[-1]
    row, column = ops.iota(width, 0, 2), ops.iota(width, 1, 2)
    inverse = ops.where(row == column, ops.expand_dims(1 / ops.diagonal(t, -2, -1), -1), 0)
    for level in range(((width if isinstance(width, int) else widest) - 1).bit_length()):
        of_row, of_column = (P.Div(each, ops.constant(2**level)) for each in (row, column))
        # The two halves of a pair are numbered 2k and 2k + 1.
        joins = (ops.abs(of_row - of_column) == 1) & ((of_row + of_column) % 4 == 1)
        inverse = inverse - inverse @ (ops.where(joins, t, 0) @ inverse)
    return inverse


def _by_inverse(t: Tensor, inverse: Tensor, b: Tensor) -> Tensor:
    # Without the correction, the residual would grow with the condition of t.
    x = inverse @ b
    return x + inverse @ (b - t @ x)


def solve_block(t: Tensor, b: Tensor) -> Tensor:
    """The x with t @ x = b, for triangular matrices no wider than a block."""
    return _by_inverse(t, _block_inverse(t, _WIDEST_BLOCK), b)


def _diagonal_blocks(t: Tensor, count: Dim, width: Dim) -> Tensor:
    """`[..., count, width, width]`, where the identity continues the last."""
    n, first = t.shape[-1], ops.iota(count, 0, 3) * width
    row, column = first + ops.iota(width, 1, 3), first + ops.iota(width, 2, 3)
    is_inside = (row < n) & (column < n)
    flat = ops.reshape(t, [*t.shape[:-2], n * n])
    entries = ops.take(flat, (row * n + column) * ops.astype(is_inside, row.dtype), -1)
    return ops.where(is_inside, entries, ops.astype(row == column, t.dtype))


def solve_triangular(t: Tensor, b: Tensor, is_lower: bool) -> Tensor:
    """The x with t @ x = b. The other triangle of t holds zeros, and b has the batch of x.

    Each step appends a block to x. That takes half the products of updating what is left of b,
    and a sixth of the passes over memory.
    """
    n, k = b.shape[-2:]
    widest = _WIDEST_BLOCK if sizes.at_least(_WIDEST_BLOCK, k) else 2 * _WIDEST_BLOCK
    count, width = sizes.ceildiv(n, widest), blocks_of(n, widest)[1]
    if count in (0, 1):
        return solve_block(t, b)
    blocks = _diagonal_blocks(t, count, width)
    inverses = _block_inverse(blocks, widest)

    def substitute(index: Tensor, x: Tensor) -> list[Tensor]:
        block = index if is_lower else count - 1 - index
        start = ops.as_size(block) * width
        rows = sizes.minimum(width, n - start)
        first, known = (0, start) if is_lower else (start + rows, n - start - rows)
        x = with_size(x, known, k)
        done = growing_product(window(t, start, rows, first, known), x)
        rest = window(b, start, rows, 0, k) - done
        own, inverse = (cropped(ops.take(each, block, -3), rows) for each in (blocks, inverses))
        new = _by_inverse(own, inverse, rest)
        return [ops.concatenate([x, new] if is_lower else [new, x], -2)]

    (x,), _ = stepped(count, substitute, window(b, 0, 0, 0, k), changing=[-2])
    return with_size(x, n, k)
