"""Finding the terms of a sum that are so small that a fault in them would not show in y."""

from collections.abc import Sequence

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import FLOAT64, is_float
from ...builder.ir.node import Node
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...gradgen.analysis.activity import active_nodes
from ..providers import Provider
from .made_up_feeds import Feeds
from .programs import Program

_SMALL_SHARE = 1e-2
_MOST_ELEMENTS = 2**20


def _joins(node: Node) -> bool:
    """Whether it adds its operands, or sets them side by side."""
    is_sum = node.op is P.Add or node.op is P.Sub or node.op is P.Concat
    return is_sum and is_float(node.outputs[0].dtype) and node.outputs[0].has_rank


def _stands_alone(term: Tensor, ys: Sequence[Tensor]) -> bool:
    """Whether its derivative has to be right by itself.

    That of log(sum(exp(x - m))) is not, with m = stop_gradient(max(x)), until m is added again.
    """
    stopped = {node for node in ancestors([term]) if node.op is P.StopGradient}
    return not stopped or stopped.isdisjoint(ancestors(ys, {term}))


def small_terms(
    ys: Sequence[Tensor], xs: Sequence[Tensor], feeds: Feeds, provider: Provider
) -> list[Tensor]:
    """The values that are a small share of a sum at these feeds, the smallest first."""
    nodes, active = active_nodes(ys, xs)
    values = list(
        {t: None for n in filter(_joins, nodes) for t in (*n.inputs, *n.outputs) if t in active}
    )
    if not values:
        return []
    measures = [
        ops.stack(
            [
                ops.astype(each, FLOAT64)
                for each in (ops.max(abs(ops.widened(t))), ops.as_tensor(t.size))
            ]
        )
        for t in values
    ]
    heights, sizes = np.transpose(Program([ops.stack(measures)], provider)(feeds)[0])
    height, size = dict(zip(values, heights, strict=True)), dict(zip(values, sizes, strict=True))
    # How much of y each value is, if only sums made it less.
    shares: dict[Tensor, float] = dict.fromkeys(ys, 1.0)
    terms = {}
    for node in reversed(nodes):
        share = max(shares.get(output, 0.0) for output in node.outputs)
        for operand in active.intersection(node.inputs):
            ratio = np.fmin(height[operand] / height[node.outputs[0]], 1) if _joins(node) else 1
            shares[operand] = max(shares.get(operand, 0.0), share * ratio)
            if ratio < 0.5 and 0 < share * ratio < _SMALL_SHARE and operand.node.inputs:
                terms[operand] = share * ratio
    ranked = sorted(terms, key=lambda term: (terms[term], term.node.serial))
    room = np.cumsum([size[term] for term in ranked]) <= _MOST_ELEMENTS
    return [t for t, fits in zip(ranked, room, strict=True) if fits and _stands_alone(t, ys)]
