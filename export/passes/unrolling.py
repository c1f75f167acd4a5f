"""Short loops, written out step by step.

No form of a loop runs everywhere: several engines lack Loop or its stacked outputs, and others Scan
or its use of outer values. This follows lowering, which makes loops of its own.
"""

from collections.abc import Sequence

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import CONTAINER
from ...builder.ir import sizes
from ...builder.ir.interpreter import Env
from ...builder.ir.node import Node
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ..target import Target
from .lower import LOWERINGS
from .rewriter import Rewriter, Rules
from .tables import SIMPLIFICATIONS

_MOST_STEPS, _MOST_NODES = 32, 4096


def _has_outer_shape(output: Tensor) -> bool:
    if output.dtype == CONTAINER or not output.has_rank:
        return False
    return all(leaf.tensor.node is not output.node for leaf in sizes.leaves_of(output.shape))


def _is_short_loop(node: Node) -> bool:
    if node.op is not P.Loop:
        return False
    (count,), inside = node.outputs[0].shape, node.attrs["body"].nodes
    return (
        isinstance(count, int)
        and 0 < count <= _MOST_STEPS
        and count * len(inside) <= _MOST_NODES
        and not any(map(P.bodies_of, inside))
        and all(map(_has_outer_shape, node.outputs))
    )


class _Unrolling(Rewriter):
    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if not _is_short_loop(node):
            return super().visit(node, env)
        loop, count = P.LoopParts(node), int(node.outputs[0].shape[0])
        captures = {tensor: env.get(tensor, tensor) for tensor in loop.captures}
        state: Sequence[Tensor] = [env.get(tensor, tensor) for tensor in loop.initial]
        records = []
        for step in range(count):
            after, rows = loop.results(loop.body.inline([ops.constant(step), *state], captures))
            records.append([*rows, *state])
            state = after
        return [ops.iota(count), *state, *map(ops.stack, zip(*records, strict=True))]


def with_short_loops_unrolled(
    results: list[Tensor], nodes: list[Node], target: Target, names: dict[Tensor, str]
) -> tuple[list[Tensor], list[Node]]:
    """Takes lowered results and all their nodes, and returns the same without short loops."""
    if not any(map(_is_short_loop, P.with_bodies(nodes))):
        return results, nodes
    unrolling = _Unrolling(Rules(), Rules.in_order(SIMPLIFICATIONS, LOWERINGS), target, names)
    unrolling.run(nodes, unrolling.env)
    results = [unrolling.env.get(result, result) for result in results]
    return results, ancestors(results)
