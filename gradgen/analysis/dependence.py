"""Finding the Tensors that a derivative is asked for, though `y` was not computed from them."""

from collections.abc import Sequence

from ...builder.ir.node import Node, Origin
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import leaves_under
from ...builder.ir.walk import ancestors
from .linearity import stated_inputs


class DerivativeOf(Origin):
    """The origin of a derivative as users get it, which remembers what was differentiated."""

    __slots__ = ("premises", "ys")

    def __init__(self, ys: Sequence[Tensor], order: int) -> None:
        last = ys[0].node.origin if ys else Origin("Constant")
        super().__init__(last.op, last.name, order, last.forward or last)
        self.ys = ys
        self.premises = _joined_inputs(ys)


def _joined_inputs(ys: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The inputs under `ys` with a size that loading took to be that of another input."""
    graphs = {y.graph for y in ys if y.graph is not None}
    joined = {g.inputs[name] for g in graphs for group in g._joined_axes for name, _ in group}
    return tuple(t for t in leaves_under(ys) if t in joined) if joined else ()


def _sources(node: Node) -> Sequence[Tensor]:
    # The gradient of 3 * x uses no x, yet it is no mistake to ask for the next derivative.
    if isinstance(node.origin, DerivativeOf):
        return [*stated_inputs(node), *node.origin.ys]
    return stated_inputs(node)


def unrelated(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """Those of `xs` whose elements go into none of `ys`, nor into what those are derivatives of."""
    read = {*ys, *(t for node in ancestors(ys, follow=_sources) for t in _sources(node))}
    return [x for x in xs if x not in read]
