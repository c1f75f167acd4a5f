"""Refusing a derivative, taken inside a loop or a vmap, that cannot see all of its dependence.

The function of a loop is traced once, on stand-ins for its state. A derivative in there with
respect to an outer Tensor takes those for constants. That is wrong if the state depends on that
Tensor too, which is known only once the whole function has been traced.
"""

from collections.abc import Mapping, Sequence

from .. import primitives as P
from ..errors import NotDifferentiableError
from ..ir.node import Node, differentiable_inputs
from ..ir.tensor import Tensor
from ..ir.walk import Older, ancestors


def note_taken_for_constants(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    """Record `xs` on each stand-in that a derivative of `ys` takes to be independent of them."""
    for node in ancestors(ys, Older(xs, set(xs)), differentiable_inputs):
        if node.op is P.Placeholder:
            node.attrs["independent_of"].update(xs)


def refuse_hidden_dependence(
    sources: Mapping[Tensor, Sequence[Tensor]], start: int, what: str
) -> None:
    """Check stand-ins, made after the serial `start`, against what gives them their values."""

    def follow(node: Node) -> Sequence[Tensor]:
        return sources.get(node.outputs[0]) or differentiable_inputs(node)

    for stand_in, own in sources.items():
        xs = {x for x in stand_in.node.attrs["independent_of"] if P.is_outer(x, start)}
        for node in ancestors(own, Older(xs), follow) if xs else ():
            if found := xs.intersection(node.outputs):
                raise NotDifferentiableError(
                    f"a derivative with respect to {found.pop()!r} is taken inside {what} depends "
                    "on that Tensor too, and the derivative would miss this. Take it outside, or "
                    "use a Python loop. To treat that value as a constant, pass it through "
                    "og.stop_gradient first."
                )
            if node.op is P.Placeholder and node.outputs[0] not in sources:
                node.attrs["independent_of"].update(xs)
