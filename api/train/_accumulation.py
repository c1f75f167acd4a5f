"""Adding up the gradients of several batches, so that they give that of one large batch.

A loss is a sum of means. The mean of a large batch is that of its parts' means, each weighted by
its count: of rows, or of tokens that are not padding. Means over different counts need separate
sums.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..builder import match, ops
from ..builder import primitives as P
from ..builder.dtypes import DType
from ..builder.ir.node import differentiable_inputs
from ..builder.ir.sizes import Size
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..builder.ops import Operand
from ..gradgen.derivatives import grad
from ._names import GRADIENT, SHARES, UNITS
from ._state import State


class Term(NamedTuple):
    """A part of the loss, and the number of things that it is the mean of, where that varies."""

    value: Tensor
    counted: Tensor | None


class Gradients(NamedTuple):
    """Those of one term, by weight."""

    by_weight: Mapping[str, Tensor]
    counted: Tensor | None


def _plain(x: Tensor) -> Tensor:
    return match.source(x, "reshape", P.Cast, P.Assume)


def _without_floor(count: Tensor) -> Tensor:
    """A mean of nothing is kept from dividing by 0. Its count is 0 all the same."""
    for inner, floor in match.either_way(_plain(count), P.Max):
        if match.constant(floor) is not None:
            return inner
    return count


def _kind_of(count: Tensor | None) -> Hashable:
    """Equal for counts that are known to differ only by a constant factor."""
    if count is None or (count := _plain(count)).node.op is not P.Sizes:
        return count
    (size,) = count.node.attrs["sizes"]
    return size.terms[0][0] if isinstance(size, Size) and len(size.terms) == 1 else size


def _reach(
    loss: Tensor, parameters: Collection[Tensor], state: State
) -> tuple[set[Tensor], set[Tensor]]:
    """What has a derivative with respect to a parameter, and what depends on the batch."""
    active, fed, carried = set(parameters), set[Tensor](), set(state.inputs.values())
    for node in ancestors([loss]):
        if not active.isdisjoint(differentiable_inputs(node)):
            active.update(node.outputs)
        is_batch = node.op is P.Input and node.outputs[0] not in carried
        if is_batch or not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
    return active, fed


def _summands(x: Tensor, active: set[Tensor]) -> list[tuple[Tensor, Operand, Tensor | None]]:
    """Where the sum of x is linear in those of operands: each, its factor, and any divisor."""
    node = x.node
    if node.op is P.Neg:
        return [(node.inputs[0], -1, None)]
    if node.op in (P.Add, P.Sub) and match.is_scalar(x):
        return [(node.inputs[0], 1, None), (node.inputs[1], 1 if node.op is P.Add else -1, None)]
    if node.op in (P.ReduceSum, P.Concat):
        is_static = all(t.has_rank and isinstance(t.size, int) for t in node.inputs)
        return [(operand, 1, None) for operand in node.inputs] if is_static else []
    pairs = [node.inputs] if node.op is P.Div else match.either_way(x, P.Mul)
    for scaled, factor in pairs:
        if match.is_scalar(factor) and factor not in active:
            number = ops.reshape(ops.widened(factor), [])
            if node.op is P.Div:
                return [(scaled, 1 / number, factor)]
            inverted = match.operands(_plain(factor), P.Div)
            return [(scaled, number, inverted[1] if inverted else None)]
    return []


def _terms(loss: Tensor, parameters: Collection[Tensor], state: State) -> list[Term]:
    """One for each count. A part that ignores the batch, such as a penalty, joins the first."""
    active, fed = _reach(loss, parameters, state)
    # The loss is the sum of these Tensors, each with a factor for each count that it is divided by.
    open_parts = {_plain(loss): {None: ops.ones_like(loss)}}
    groups: dict[Hashable, list[Term]] = {}
    fixed: list[Term] = []
    for x in (t for node in reversed(ancestors([loss])) for t in node.outputs):
        factors: Mapping[Any, Tensor] = open_parts.pop(x, {}) if x in active else {}
        summands = _summands(x, active) if factors else []
        for count, factor in factors.items():
            for operand, own, divisor in summands:
                inner = _without_floor(divisor) if divisor is not None and divisor in fed else count
                known: dict[Any, Tensor] = open_parts.setdefault(_plain(operand), {})
                product = factor * ops.astype(ops.as_tensor(own), loss.dtype)
                known[inner] = known[inner] + product if inner in known else product
            if not summands:
                term = Term(ops.sum(ops.astype(x, loss.dtype)) * factor, count)
                (groups.setdefault(_kind_of(count), []) if x in fed else fixed).append(term)
    first, *others = list(groups.values()) or [[Term(loss, None)]]
    if not others:
        return [Term(loss, first[0].counted)]
    return [
        Term(ops.sum(ops.stack([term.value for term in terms])), terms[0].counted)
        for terms in (first + fixed, *others)
    ]


def gradients_by_term(
    loss: Tensor, parameters: Mapping[str, Tensor], state: State, recompute: bool
) -> list[Gradients]:
    terms, found = _terms(loss, parameters.values(), state), []
    reached = [set(ancestors([term.value], follow=differentiable_inputs)) for term in terms]
    # The first term also takes the weights that none reaches, whose gradient is 0.
    reached[0] |= {w.node for w in parameters.values()}.difference(*reached)
    for (value, count), nodes in zip(terms, reached, strict=True):
        own = {name: w for name, w in parameters.items() if w.node in nodes}
        gradients = grad(value, list(own.values()), recompute=recompute)
        found.append(Gradients(dict(zip(own, gradients, strict=True)), count))
    return found


def accumulated(
    state: State, terms: Sequence[Gradients], dtype: DType
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The gradients of all batches since the last update as one batch, and the sums to keep.

    A batch weighs its count divided by that of the first one that counted anything. So the sums
    stay as large as gradients are, and batches of equal counts weigh exactly 1.
    """
    sizes = (ops.constant(1) if term.counted is None else term.counted for term in terms)
    counts = ops.abs(ops.stack([ops.astype(ops.reshape(count, []), dtype) for count in sizes]))
    old_units = state.slot(UNITS, counts)
    units = ops.where(old_units > 0, old_units, counts)
    own_shares = counts / ops.where(units > 0, units, 1)
    shares = state.slot(SHARES, counts) + own_shares
    factors = 1 / ops.where(shares > 0, shares, 1)
    means: dict[str, Tensor] = {}
    sums = {UNITS: units, SHARES: shares}
    for i, (gradients, count) in enumerate(terms):
        share, factor = own_shares[i], factors[i]
        for name, g in gradients.items():
            slot = f"{GRADIENT}{i + 1 if name in means else ''}/{name}"
            weighted = g if count is None else g * ops.astype(share, g.dtype)
            sums[slot] = state.slot(slot, g) + weighted
            mean = sums[slot] * ops.astype(factor, g.dtype)
            means[name] = means[name] + mean if name in means else mean
    return means, sums
