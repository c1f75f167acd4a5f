"""Jacobians and Hessians.

A Jacobian is the JVP, or its transpose, applied to every unit vector. The graph is linearized once,
and only its linear part is batched over those vectors, so the forward pass runs once.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, TypeAlias, get_args

from ..builder import ops
from ..builder.dtypes import DType, tangent_dtype
from ..builder.errors import Error
from ..builder.ir import sizes
from ..builder.ir.sizes import Dim, Shape, product
from ..builder.ir.tensor import Tensor
from .analysis.samples import check_independent, check_samples
from .derivatives import Many, differentiating, finished, float_tensors, mirror
from .registry import Tangent, Tangents
from .rules.foreign import forward_mode
from .transforms.batch import batch
from .transforms.linearize import linearize, tangent_placeholder
from .transforms.masking import masked
from .transforms.transpose import transpose

Mode: TypeAlias = Literal["auto", "forward", "reverse"]
Batched: TypeAlias = bool | Literal["assumed"]
# What a dynamic size counts as when the two modes are weighed.
_TYPICAL_SIZE = 100


def basis(shape: Shape, batched: bool, dtype: DType, first: Any = 0, count: Any = None) -> Tensor:
    """Unit tensors of `shape`, stacked. With `batched`, each has its 1 in every sample."""
    item = shape[batched:]
    size = product(item)
    count = size if count is None else count
    units = ops.astype(ops.iota(count, 0, 2) + first == ops.iota(size, 1, 2), dtype)
    return ops.broadcast_to(ops.reshape(units, [count, *[1] * batched, *item]), [count, *shape])


def _typical(size: Dim) -> Dim:
    values: dict[sizes.Atom, Dim] = {}
    for atom in sizes.atoms_of([size]):
        if not isinstance(atom, sizes.Derived):
            values[atom] = _TYPICAL_SIZE
            continue
        # Guessed sizes need not fit each other as the real ones do.
        operands = sizes.replace_atoms(atom.args, values)
        if atom.kind == "broadcast" or (atom.kind == "floordiv" and operands[1] == 0):
            values[atom] = max(map(int, operands))
    return sizes.replace_atoms([size], values)[0]


def _is_forward(mode: Mode, rows: Dim, columns: Dim) -> bool:
    if mode != "auto":
        return mode == "forward"
    # On a tie, a single row is the plain gradient; otherwise forward mode keeps less in memory.
    return rows != 1 and sizes.at_least(_typical(rows), _typical(columns))


def in_chunks(
    applied: Callable[[Any, Dim], Sequence[Tensor]],
    size: Dim,
    rows: Sequence[Shape],
    chunk_size: int | None,
) -> Sequence[Tensor]:
    """Stacks of `size` rows, of which `applied(first, count)` makes some, also past the last."""
    if chunk_size is None or sizes.at_least(chunk_size, size):
        return applied(0, size)
    width = sizes.maximum(sizes.minimum(size, chunk_size), 1)
    # A loop that is known to run can write its rows in place.
    chunks = sizes.maximum(sizes.ceildiv(size, chunk_size), 1)
    _, stacks = ops.counted_loop(chunks, lambda i: applied(i * chunk_size, width), ())
    return [
        ops.narrow(ops.reshape(stack, [chunks * width, *row]), 0, 0, size)
        for stack, row in zip(stacks, rows, strict=True)
    ]


def _on_basis(
    results: Tangents,
    placeholders: Sequence[Tensor],
    batched: bool,
    chunk_size: int | None,
    is_forward: bool,
) -> list[list[Tangent]]:
    """For each result and each placeholder, the result with each unit tensor in that one's place.

    The results are linear in the placeholders, and one pass serves them all.
    """
    present = [result for result in results if result is not None]
    lengths = [product(each.shape[batched:]) for each in placeholders]
    *starts, total = itertools.accumulate(lengths, initial=0)

    def applied(first: Any, count: Dim) -> Any:
        units = {
            each: basis(each.shape, batched, each.dtype, first - start, count)
            for each, start in zip(placeholders, starts, strict=True)
        }
        return masked(batch(present, units, count), list(units.values()), is_forward)

    shapes = [result.shape for result in present]
    stacks = iter(in_chunks(applied, total, shapes, chunk_size) if present else ())
    return [
        [None] * len(lengths) if result is None else [*ops.split_lengths(next(stacks), lengths, 0)]
        for result in results
    ]


def _blocks(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    samples: Batched,
    mode: Mode,
    chunk_size: int | None,
    is_checked: bool = False,
) -> list[list[Tensor]]:
    """The Jacobian of each y with respect to each x. With `samples` there is one of each."""
    batched = bool(samples)
    with differentiating(ys, xs) as order:
        if batched:
            check_samples(ys[0], xs[0])
        seeds = {x: tangent_placeholder(x) for x in xs}
        dxs = list(seeds.values())
        rows, columns = (
            sizes.total(product(t.shape[batched:]) for t in side) for side in (ys, dxs)
        )
        is_forward = _is_forward(mode, rows, columns)
        with forward_mode() if is_forward else nullcontext():
            dys = linearize(ys, seeds, order=order)
        if dys[0] is not None and batched and not is_checked:
            check_independent(dys[0], dxs[0], samples == "assumed")
        if is_forward:
            found = _on_basis(dys, dxs, batched, chunk_size, True)
        elif rows == 1 and len(ys) == 1:
            ones = ops.ones_like(ys[0], tangent_dtype(ys[0].dtype))
            found = [masked(transpose(dys, [ones], dxs), [ones])]
        else:
            cts = list(map(tangent_placeholder, ys))
            by_x = _on_basis(transpose(dys, cts, dxs), cts, batched, chunk_size, False)
            found = list(map(list, zip(*by_x, strict=True)))

        def block(y: Tensor, x: Tensor, stack: Tangent) -> Tensor:
            shape = y.shape + x.shape[batched:]
            if stack is None:
                stack = ops.zeros(shape, tangent_dtype(x.dtype))
            elif is_forward or rows != 1:
                stack = ops.moveaxis(stack, 0, -1 if is_forward else int(batched))
            return finished(ops.reshape(stack, shape), x)

        by_y = [dict(zip(seeds, row, strict=True)) for row in found]
        return [[block(y, x, row[x]) for x in xs] for y, row in zip(ys, by_y, strict=True)]


def for_each_pair(function: Callable[[Tensor, Tensor], Any], y: Many, x: Many) -> Any:
    ys, xs = float_tensors(y, "y"), float_tensors(x, "x")
    rows = [mirror(x, [function(one_y, one_x) for one_x in xs]) for one_y in ys]
    return rows[0] if isinstance(y, Tensor) else rows


def check_options(mode: Mode, chunk_size: int | None) -> None:
    if mode not in get_args(Mode):
        raise Error(f"there is no mode {mode!r}. Use 'auto', 'forward' or 'reverse'.")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise Error(f"chunk_size must be an int of 1 or more, or None, not {chunk_size!r}.")


def jacobian(
    y: Many,
    x: Many,
    batched: Batched = False,
    *,
    mode: Mode = "auto",
    chunk_size: int | None = None,
) -> Any:
    """Compute the derivative of each element of `y` with respect to each element of `x`.

    Args:
        y: A float Tensor. A list gives a result for each entry.
        x: Any float value of the graph. A list gives a result for each entry.
        batched: If true, axis 0 of both holds independent samples, and that is proven. Use
            "assumed" to vouch for it where it cannot be proven.
        mode: "forward", "reverse", or "auto" for the one with fewer directions.
        chunk_size: Take that many directions at a time, to bound the memory.

    Returns:
        A Tensor of the shape `y.shape + x.shape`. `batched` drops axis 0 of `x.shape`.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> og.Session({"j": og.jacobian(x * x, x)}).run({"x": [1, 2]})["j"].tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """
    check_options(mode, chunk_size)
    ys, xs = float_tensors(y, "y"), float_tensors(x, "x")
    if batched or not ys or not xs:
        return for_each_pair(lambda y, x: _blocks([y], [x], batched, mode, chunk_size)[0][0], y, x)
    rows = [mirror(x, row) for row in _blocks(ys, xs, False, mode, chunk_size)]
    return rows[0] if isinstance(y, Tensor) else rows


def hessian(
    y: Many,
    x: Many,
    batched: Batched = False,
    *,
    mode: Mode = "auto",
    chunk_size: int | None = None,
) -> Any:
    """Compute all second derivatives of each element of `y` with respect to `x`.

    Args:
        y: A float Tensor. A list gives a result for each entry.
        x: Any float value of the graph. A list gives a result for each entry, and no mixed blocks.
        batched: If true, axis 0 of both holds independent samples, and that is proven. Use
            "assumed" to vouch for it where it cannot be proven.
        mode: That of the outer derivative, by default "forward".
        chunk_size: Take that many directions at a time, to bound the memory.

    Returns:
        A Tensor of the shape `y.shape + x.shape + x.shape`. `batched` drops axis 0 of `x.shape`.

    Example:
        >>> x = og.Graph().input("x", "float32", [2])
        >>> og.Session({"h": og.hessian(x[0] * x[1], x)}).run({"x": [1, 2]})["h"].tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    check_options(mode, chunk_size)
    outer: Mode = "forward" if mode == "auto" else mode

    def second(y: Tensor, x: Tensor) -> Tensor:
        (first,) = _blocks([y], [x], batched, "auto", chunk_size)
        return _blocks(first, [x], batched, outer, chunk_size, is_checked=True)[0][0]

    return for_each_pair(second, y, x)
