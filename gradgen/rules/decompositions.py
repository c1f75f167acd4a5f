"""Rules of decompositions. Each is an identity, and gives NaN where there is no derivative."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...builder import match, ops
from ...builder import primitives as P
from ...builder.ir import sizes
from ...builder.ir.node import Node, Tensors, differentiable_inputs
from ...builder.ir.sizes import Dim
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.ops import where
from ..registry import (
    Tangent,
    Tangents,
    add_tangents,
    batch_rule,
    node_jvp,
    primitive_jvp,
    transpose_rule,
)
from ..transforms.batch import aligned
from ..transforms.linearize import linearize

# Values that are this many roundings of the largest one apart may be equal, for all one can tell.
_ROUNDINGS = {"float32": 16, "float64": 256}


@batch_rule(P.Eigh, P.Svd, P.Qr, P.Lstsq, P.Ties)
def _batch(node: Node, inputs: Tangents, count: Dim) -> Tensors:
    rank, pairs = max(x.ndim for x in node.inputs), zip(node.inputs, inputs, strict=True)
    return node.op.bind(
        [x if many is None else aligned(many, rank) for x, many in pairs], node.attrs
    )


def _noise(x: Tensor, axis: int = -1) -> Tensor:
    largest = ops.max(ops.abs(x), axis, keepdims=True)
    return largest * (_ROUNDINGS[x.dtype.name] * float(np.finfo(x.dtype).eps))


def _inverse(x: Tensor, noise: Tensor, is_unused: Tensor) -> Tensor:
    """1 / x, but NaN where x is only noise, and 0 where `is_unused`."""
    is_noise = (ops.abs(x) <= noise) | is_unused
    return where(
        is_noise, where(is_unused, 0, ops.constant(math.nan, x.dtype)), 1 / where(is_noise, 1, x)
    )


def _is_diagonal(row: Tensor) -> Tensor:
    return ops.eye(row.shape[-1], dtype=bool)


def _inverse_gaps(row: Tensor, smooth: bool) -> Tensor:
    gaps = row - row.mT
    return _inverse(gaps, _noise(row), gaps == 0 if smooth else _is_diagonal(row))


def _values_and_vectors(node: Node) -> tuple[Tensor, Tensor, Tensor]:
    """The values as a row, and the left and right vectors, whose derivative is NaN at ties."""
    attrs = {**node.attrs, "smooth": False}
    own = (
        node.op.bind(node.inputs, attrs) if node.attrs["smooth"] else map(P.residual, node.outputs)
    )
    values, *vectors = own
    return ops.expand_dims(values, -2), vectors[0], vectors[-1]


def _leading(x: Tensor, count: Dim) -> Tensor:
    return ops.narrow(x, -1, 0, count)


def _values_tangent(node: Node, da: Tensor, row: Tensor, u: Tensor, v: Tensor) -> Tensor:
    # With vectors that stay finite at ties, so that `_ties` can give the second derivative there.
    _, *smooth = node.op.bind(node.inputs, {**node.attrs, "smooth": True})
    left, right, u, v = (_leading(x, row.shape[-1]) for x in (smooth[0], smooth[-1], u, v))
    shared = P.Ties(left.mT @ da @ right, row, node.inputs[0], u, v, backward=False)
    return ops.diagonal(shared, -2, -1)


@node_jvp(P.Eigh)
def _eigh(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    (da,), (row, v, _) = tangents, _values_and_vectors(node)
    dv = v @ (v.mT @ da @ v * _inverse_gaps(row, node.attrs["smooth"]))
    return _values_tangent(node, da, row, v, v), dv


def _basis_tangent(basis: Tensor, turn: Tensor, moved: Tensor, inverse: Tensor) -> Tensor:
    """For columns that turn among themselves by `turn`, and leave their span by `moved @ inverse`.

    `basis` may go on with columns that complete them. One is determined, but several are not.
    """
    (m, width), k = basis.shape[-2:], turn.shape[-1]
    own = _leading(basis, k)
    if m == k:
        return own @ turn
    inverse = inverse if sizes.differ(m, k) else where(ops.less(k, m), inverse, 0)
    outward = (moved - own @ (own.mT @ moved)) @ inverse
    if width == k:
        return own @ turn + outward
    rest = own @ (outward.mT @ ops.narrow(basis, -1, k, width - k))
    scale = where(ops.equal(width, k + 1), -1, ops.constant(math.nan, basis.dtype))
    return ops.concatenate([own @ turn + outward, rest * scale], -1)


@node_jvp(P.Svd)
def _svd(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    (da,), (row, full_u, full_v) = tangents, _values_and_vectors(node)
    u, v = _leading(full_u, row.shape[-1]), _leading(full_v, row.shape[-1])
    inner, is_diagonal = u.mT @ da @ v, _is_diagonal(row)
    together = (inner + inner.mT) * (_inverse_gaps(row, node.attrs["smooth"]) / 2)
    apart = (inner - inner.mT) * (_inverse(row + row.mT, _noise(row), is_diagonal) / 2)
    inverse = _inverse(row, _noise(row), ~is_diagonal)
    return (
        # Like abs, a singular value has a kink at 0.
        where(ops.squeeze(row, -2) == 0, 0, _values_tangent(node, da, row, u, v)),
        _basis_tangent(full_u, together + apart, da @ v, inverse),
        _basis_tangent(full_v, together - apart, da.mT @ u, inverse),
    )


@node_jvp(P.Qr)
def _qr(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    (da,), (full_q, full_r) = tangents, map(P.residual, outputs)
    k = sizes.minimum(*da.shape[-2:])
    q, r = _leading(full_q, k), ops.narrow(full_r, -2, 0, k)
    triangle, identity = _leading(r, k), ops.eye(k, dtype=r.dtype)
    is_noise = ops.abs(ops.diagonal(triangle, -2, -1)[..., None, :]) <= _noise(triangle, -2)
    inverse = where(ops.any(is_noise, -1, keepdims=True), math.nan, P.Solve(triangle, identity))
    below = ops.tril(q.mT @ _leading(da, k) @ inverse, -1)
    dr = ops.triu(q.mT @ da - (below - below.mT) @ r)
    return (
        _basis_tangent(full_q, below - below.mT, _leading(da, k), inverse),
        ops.embed_axes(dr, {dr.ndim - 2: (0, full_r.shape[-2], 1)}),
    )


def _is_cut_off(a: Tensor, cutoff: Tensor) -> Tensor:
    """Whether a singular value is dropped that is not negligible beside those that are kept."""
    row = ops.expand_dims(P.Svd.bind([a], {"full": False, "smooth": False})[0], -2)
    is_kept = row > row[..., :1] * cutoff
    smallest = ops.min(where(is_kept, row, math.inf), -1, keepdims=True)
    return ops.any(~is_kept & (row > smallest * float(np.finfo(a.dtype).eps) ** 0.4), -1, True)


@primitive_jvp(P.Lstsq)
def _lstsq(y: Tensor, tangents: Any, a: Tensor, cutoff: Tensor, *b: Tensor) -> Tangent:
    da, _, *db = tangents
    p = P.Lstsq(a, cutoff) if b else y
    of_b = p @ db[0] if b and db[0] is not None else None
    if da is None:
        return of_b
    # Golub and Pereyra's formula, which holds at a constant rank. It forms no [m, m] matrix.
    p = where(_is_cut_off(a, cutoff), math.nan, p)
    off_range = da.mT @ (b[0] - a @ y) if b else da.mT - da.mT @ a @ p
    turned = da.mT @ (p.mT @ y) if b else da.mT @ p.mT @ p
    direct = p @ (da @ y) if b else p @ da @ p
    return add_tangents(of_b, p @ p.mT @ off_range + turned - p @ a @ turned - direct)


def _curvature(x: Tensor, row: Tensor) -> Tensor:
    """The limit of (g[i] - g[j]) / (w[i] - w[j]) at equal values w, as a row, for g = diag(x).

    By l'Hôpital's rule, it is the rate at which g parts when those values do. That is known only if
    g is the gradient of a symmetric function of w alone, and is NaN otherwise.
    """
    w = match.source(row, "alias", "reshape")
    path = ancestors([x], {w}, differentiable_inputs)
    is_hidden = any(node.op.multiple_results and node.op is not P.Fused for node in path)
    if is_hidden or w.node.op not in (P.Eigh, P.Svd):
        return ops.full_like(row, math.nan)
    # Among equal values, the first moves down by as much as all others move up.
    is_equal, k = w[..., None] == w[..., None, :], w.shape[-1]
    is_first = ~ops.any(is_equal & (ops.iota(k, 1, 2) < ops.iota(k, 0, 2)), -1)
    parting = 1 - ops.astype(is_first * ops.sum(is_equal, -1), w.dtype)
    (dx,) = linearize([x], {w: parting}, {w})
    if dx is None:
        return ops.zeros_like(row)
    dg, parting = ops.diagonal(dx, -2, -1)[..., None, :], ops.reshape(parting, row.shape)
    rates = (dg - ops.tie_means(dg, row)) / where(parting == 0, 1, parting)
    return ops.unless_ties_differ(rates, row)


@primitive_jvp(P.Ties)
def _ties(y: Tensor, tangents: Any, x: Tensor, *others: Tensor, backward: bool) -> Tangent:
    (dx, _, da, *_), (row, _, u, v) = tangents, others
    of_x = None if dx is None else P.Ties(dx, *others, backward=backward)
    if da is None:
        return of_x
    # What the smooth vectors leave out: the matrix of a subspace does not stay diagonal.
    inner = u.mT @ da @ v
    is_tied = (row == row.mT) & (ops.sum(row == row.mT, -2, keepdims=True) > 1)
    if not backward:
        unknown = ops.sum(inner * where(is_tied, math.nan, ops.zeros_like(row)), -2, keepdims=True)
        return add_tangents(of_x, where(_is_diagonal(row), unknown, 0))
    means = ops.tie_means(ops.diagonal(inner, -2, -1)[..., None, :], row)
    parted = (inner + inner.mT) / 2 - where(_is_diagonal(row), means, 0)
    return add_tangents(of_x, parted * where(is_tied, _curvature(x, row), 0))


@transpose_rule(P.Ties)
def _ties_transpose(
    ct: Tensor, linear: Sequence[bool], x: Tensor, *others: Tensor, backward: bool
) -> Tangents:
    return [ops.sum_batch_to(P.Ties(ct, *others, backward=not backward), x)]
