"""Primitives that steer derivatives and compute nothing.

Each stands only as the second operand of a Surrogate, so export never meets it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..errors import NotDifferentiableError
from ..ir.node import Node, Primitive, Signature, Tensors, scope
from ..ir.tensor import Tensor
from ..ir.values import Sizes
from .control import Body
from .elementwise import StopGradient

_straight_through = ContextVar("straight_through", default=False)


@contextmanager
def straight_through(enabled: bool) -> Iterator[None]:
    """Let derivatives pass the rounding of activations that are loaded in the block."""
    token = _straight_through.set(enabled)
    try:
        yield
    finally:
        _straight_through.reset(token)


def is_straight_through() -> bool:
    return _straight_through.get()


def _like_first(x: Tensor, *others: Tensor, **attrs: Any) -> Signature:
    return x.dtype, x.dims


# Rounding(x, *causes, allowed): x passes its derivative on under the straight-through estimator.
# Without it, a derivative that reaches x or a cause is refused.
Rounding = Primitive("Rounding", _like_first)
# LostGradient(y, *causes, reason, ignores_arguments): y has a custom gradient whose backward
# function is not at hand. A derivative that reaches it or a cause is refused.
LostGradient = Primitive("LostGradient", _like_first)
# Contents(sequence, *parts, layout): the tensors that a sequence or an optional is known to hold.
Contents = Primitive("Contents", _like_first, differentiable=slice(1, None))


def _like_results(*inputs: Tensor, gradient: CustomGradient, **attrs: Any) -> list[Signature]:
    return [(result.dtype, result.dims) for result in inputs[: gradient.results]]


@dataclass(frozen=True, eq=False)
class CustomGradient:
    """A function and its backward function, as templates that rules build again.

    Both take (*arguments, *draws), where the draws are the function's random numbers. `backward`
    goes on with (*results, *cotangents), and gives a cotangent for each of `differentiable`.
    """

    forward: Body
    backward: Body
    differentiable: tuple[int, ...]
    captures: Tensors

    @property
    def results(self) -> int:
        return len(self.forward.results)

    @property
    def ignores_arguments(self) -> bool:
        """Whether an argument gets a gradient though no result is computed from its elements."""
        used = set(self.forward.results)
        for node in reversed(self.forward.nodes):
            if node.op not in (Sizes, StopGradient) and not used.isdisjoint(node.outputs):
                used.update(node.inputs)
        return not used.issuperset(self.forward.params[slot] for slot in self.differentiable)

    def inline(self, body: Body, operands: Tensors, *more: Tensor) -> Tensors:
        """Build either body on (*arguments, *draws, *captures)."""
        count = len(self.forward.params)
        captures = dict(zip(self.captures, operands[count:], strict=True))
        return body.inline([*operands[:count], *more], captures)


# Custom(*results, *arguments, *draws, *captures). The derivative in the arguments is the transpose
# of the backward function; in what the function closes over, it is the ordinary one.
Custom = Primitive(
    "Custom",
    _like_results,
    differentiable=lambda node: node.inputs[node.attrs["gradient"].results :],
    multiple_results=True,
)

NO_FORWARD_MODE = (
    "its backward function is not linear in the cotangent, so it has no forward mode. Use og.grad."
)


def _rebind_pullback(node: Node, inputs: Tensors) -> Tensors:
    if scope.interpreter is not None and scope.interpreter.is_final:
        raise NotDifferentiableError(
            f"cannot differentiate {node.origin.op} in forward mode: {NO_FORWARD_MODE}"
        )
    return node.op.bind(inputs, node.attrs)


# Pullback(*inputs of a Custom, *tangents of its `active` arguments): its tangents where the
# backward function is not linear. They have no value, and can only be transposed.
Pullback = Primitive(
    "Pullback",
    _like_results,
    differentiable=lambda node: node.inputs[-len(node.attrs["active"]) :],
    rebind=_rebind_pullback,
    linear=True,
    multiple_results=True,
)
