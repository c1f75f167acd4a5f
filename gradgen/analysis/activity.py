"""Which tensors some sources reach: with a derivative, or in any way at all.

A tensor is *active* if it depends on a source, and only active nodes need a derivative. What counts
as depending is a parameter: `x[argmax(z)]` has no derivative with respect to `z`, but its value
depends on `z`, which matters to `vmap`. In a loop, one part of the state may make another active a
step later, so the body is walked until nothing changes.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress
from typing import TypeAlias

from ...builder import primitives as P
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.sizes import leaves_of
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors

# The inputs of a node that count: `differentiable_inputs` or `value_inputs`.
Follow: TypeAlias = Callable[[Node], Sequence[Tensor]]


def value_inputs(node: Node) -> Sequence[Tensor]:
    """The inputs on whose elements, rather than shapes, the node's results depend."""
    if node.op is P.Sizes:
        return [leaf.tensor for leaf in leaves_of(node.attrs["sizes"]) if not leaf.is_dim]
    return () if node.op in (P.RuntimeShape, P.Bypass) else node.inputs


def active_nodes(
    outputs: Iterable[Tensor],
    sources: Iterable[Tensor],
    stop: Container[Tensor] = (),
    follow: Follow = differentiable_inputs,
) -> tuple[list[Node], set[Tensor]]:
    """The nodes through which `sources` reach `outputs`, and the tensors that they reach."""
    active = set(sources)
    # What is reached through the node that makes it, which is all that a Residual sees.
    reached: set[Tensor] = set()
    nodes = []
    for node in ancestors(outputs, stop, follow):
        if not (reached if node.op is P.Residual else active).isdisjoint(follow(node)):
            nodes.append(node)
            found = (
                active_outputs(node, active, follow) if node.op.multiple_results else node.outputs
            )
            active.update(found)
            reached.update(found)
    return nodes, active


def active_outputs(
    node: Node, active: Container[Tensor], follow: Follow = differentiable_inputs
) -> Sequence[Tensor]:
    """Those outputs of an active node that the active tensors reach."""
    flags: Iterable[bool]
    if node.op is P.Fused:
        flags = (result in active for result in P.fused_parts(node)[1])
    elif node.op is P.If and not (follow is value_inputs and node.inputs[0] in active):
        reached = (_reached(body, active, (), follow) for body in node.attrs["branches"])
        flags = map(any, zip(*reached, strict=True))
    elif node.op is P.Loop:
        flags = active_in_loop(P.LoopParts(node), active, follow).flat()
    else:
        return node.outputs
    return list(compress(node.outputs, flags))


def _reached(
    body: P.Body, active: Container[Tensor], state: Iterable[Tensor], follow: Follow
) -> list[bool]:
    sources = [*(capture for capture in body.captures if capture in active), *state]
    _, inside = active_nodes(body.results, sources, body, follow)
    return [result in inside for result in body.results]


def active_in_loop(
    parts: P.LoopParts, active: Container[Tensor], follow: Follow = differentiable_inputs
) -> P.LoopOutputs[bool]:
    """Which outputs of a loop the active tensors outside it reach."""
    flags = [initial in active for initial in parts.initial]
    while True:
        go, *reached = _reached(parts.body, active, compress(parts.state, flags), follow)
        if follow is value_inputs and (go or parts.go in active or parts.limit in active):
            return parts.outputs([True] * len(parts.steps.node.outputs))
        grown = [before or after for before, after in zip(flags, reached, strict=False)]
        if grown == flags:
            return P.LoopOutputs(False, flags, reached[len(flags) :], flags)
        flags = grown
