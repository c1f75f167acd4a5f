"""Cheaper gradients for the largest tensors of a step: attention's weights and the logits.

A step is differentiated once, and with respect to its weights alone. So these forms may hide an
intermediate value, and take their derivative from a second formula that is right to first order
only.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import HALVES
from ..builder.ir.interpreter import Env, Interpreter
from ..builder.ir.node import Node, Origin, originating, scope
from ..builder.ir.tensor import Tensor
from ..builder.ir.values import shape_of
from ..builder.ir.walk import ancestors
from ..builder.match import Matcher, guarded_softmax
from ..builder.ranges import range_of

_SHAPES_ASIDE = Matcher(ignores=lambda node: node.op is P.Assume)


def _held(x: Tensor) -> Tensor:
    """x as a constant, still known to be finite if it was."""
    held = P.StopGradient(x, is_passing=True)
    return P.Finite(held) if range_of(x).finite else held


def _scores(weights: Tensor) -> Tensor | None:
    """What `weights` are the softmax of, along their last axis."""
    node = _SHAPES_ASIDE.node(weights, P.Softmax)
    return node.inputs[0] if node and node.attrs["axis"] == weights.ndim - 1 else None


def _guarded_scores(weights: Tensor) -> Tensor | None:
    """Likewise under `where(isnan(p), 0, p)`, which PyTorch writes for rows that see no key."""
    guard = _SHAPES_ASIDE.node(weights, P.Where)
    if guard is None or not guarded_softmax(guard):
        return None
    _, zero, p = guard.inputs
    return _scores(p) if range_of(zero)[:2] == (0, 0) and p.dims == weights.dims else None


def _attended(scores: Tensor, values: Tensor) -> Tensor:
    # Computed again in the backward pass, p leaves a step's memory linear in the tokens.
    origin = Origin("Softmax", f"{scope.origin.name if scope.origin else ''}/weights")
    origin.recomputes = True
    with originating(origin):
        p = _held(ops.softmax(scores, -1))
    y = P.MatMul(p, values)
    # The mean that softmax takes off its cotangent comes from y, which is far smaller than p.
    moved = p * scores
    mean = ops.sum(moved, -1, keepdims=True) * _held(y)
    return P.Surrogate(y, y + P.MatMul(moved, _held(values)) - mean)


def _attention(weights: Tensor, values: Tensor) -> Tensor | None:
    if weights.dtype in HALVES:
        # The usual rule computes the weights again, in float32.
        return None
    if (scores := _scores(weights)) is not None:
        return _attended(scores, values)
    if (scores := _guarded_scores(weights)) is None:
        return None
    if range_of(scores).finite:
        return _attended(scores, values)
    terms = _SHAPES_ASIDE.operands(scores, P.Add)
    finite = [range_of(term).finite for term in terms]
    if finite.count(True) != 1:
        return None
    # The mask alone tells which rows see no key, once for all layers. The others are finite.
    unmasked, mask = terms if finite[0] else terms[::-1]
    has_key = ops.any(ops.with_rank(mask, scores.ndim) > -np.inf, -1, keepdims=True)
    y = _attended(unmasked + P.Finite(ops.where(has_key, mask, 0)), values)
    return y * ops.astype(has_key, y.dtype)


def _log_likelihood(log_p: Tensor, index: Tensor, axis: int) -> Tensor | None:
    node = _SHAPES_ASIDE.node(log_p, P.LogSoftmax)
    others = (index.shape[:axis], index.shape[axis + 1 :])
    is_one_each = index.shape[axis] == 1 and others == (log_p.shape[:axis], log_p.shape[axis + 1 :])
    if node is None or node.attrs["axis"] != axis or not is_one_each:
        return None

    def less_at_label(x: Tensor, amount: Tensor) -> Tensor:
        return x + P.TakeAlongAdd(-amount, index, shape_of(x), axis=axis)

    # The label's slope is the sum of the other classes, since 1 - p cancels when it is confident.
    p = ops.exp(log_p)
    own = P.TakeAlong(p, index, axis=axis)
    rest = less_at_label(p, own)
    slope = _held(less_at_label(rest, ops.sum(rest, axis, keepdims=True)))
    # This is -1, in a form that export cannot move onto the large product.
    twin = ops.sum(slope * node.inputs[0], axis, keepdims=True) * _held(ops.minimum(own, -1))
    return P.Surrogate(P.TakeAlong(log_p, index, axis=axis), twin)


class _Shortcutting(Interpreter):
    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        found = None
        if node.op in (P.MatMul, P.TakeAlong) and all(t.has_rank for t in node.inputs):
            a, b = (env.get(operand, operand) for operand in node.inputs)
            if node.op is P.MatMul:
                found = _attention(a, b)
            elif a.dtype not in HALVES:
                found = _log_likelihood(a, b, node.attrs["axis"])
        if found is None:
            return super().visit(node, env)
        return [ops.assume_shape(found, node.outputs[0].dims)]


def with_shortcuts(outputs: Sequence[Tensor]) -> list[Tensor]:
    env: Env = {}
    _Shortcutting().run(ancestors(outputs), env)
    return [env.get(output, output) for output in outputs]
