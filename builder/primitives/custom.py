"""Primitives that steer derivatives and compute nothing.

Each stands only as the twin of a Surrogate, so export never meets it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..errors import NotDifferentiableError
from ..node import Node, Primitive, Signature, Tensors, scope
from ..tensor import Tensor

_straight_through = ContextVar("straight_through", default=False)


@contextmanager
def straight_through(enabled: bool) -> Iterator[None]:
    """Let derivatives pass the rounding of activations that are loaded or met in the block."""
    token = _straight_through.set(enabled or _straight_through.get())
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
# Contents(sequence, *parts, layout): the tensors that a sequence or an optional is known to hold.
Contents = Primitive("Contents", _like_first, carries=slice(1, None))


def _like_results(*inputs: Tensor, results: int, **attrs: Any) -> list[Signature]:
    return [(result.dtype, result.dims) for result in inputs[:results]]


def _custom_carriers(node: Node) -> Sequence[Tensor]:
    start = node.attrs["results"]
    return node.inputs[start : start + node.attrs["arguments"] + node.attrs["closed"]]


# Custom(*results, *arguments, *closed, *captures of `backward`). The derivative in the arguments is
# the transpose of the body `backward`; in what the function closes over, it is the ordinary one.
Custom = Primitive("Custom", _like_results, carries=_custom_carriers, opens=True)

NO_FORWARD_MODE = (
    "its backward function is not linear in the cotangent, so it has no forward mode. Use og.grad."
)


def _rebind_pullback(node: Node, inputs: Tensors) -> Tensors:
    if scope.rewriter is not None:
        raise NotDifferentiableError(
            f"cannot export a tangent of {node.origin.op}: {NO_FORWARD_MODE}"
        )
    return node.op.bind(inputs, node.attrs)


def _pullback_carriers(node: Node) -> Sequence[Tensor]:
    start = node.attrs["results"]
    return node.inputs[start : start + sum(node.attrs["moving"])]


# Pullback(*zeros like the results, *tangents, *captures of `backward`): the tangents of a Custom
# whose backward function is not linear. They have no value, and can only be transposed.
Pullback = Primitive(
    "Pullback", _like_results, carries=_pullback_carriers, rebind=_rebind_pullback, opens=True
)
