"""The numbers of a Tensor that depends on no input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .builder import ops
from .builder import primitives as P
from .builder.dtypes import Array, is_float
from .builder.errors import DTypeError
from .builder.ir.node import Node, differentiable_inputs, originating
from .builder.ir.tensor import PROTOCOLS, Tensor
from .builder.ir.walk import ancestors
from .runtime.session import Session

_variables: ContextVar[frozenset[Tensor]] = ContextVar("variables", default=frozenset())

_INSTEAD = {
    "a truth value": "Choose with og.where or og.cond, and repeat with og.while_loop.",
    "an array": (
        "To join Tensors, use np.stack in place of np.array, and leave np.asarray out. To choose "
        "by a value, use og.where or og.cond. To get the numbers, use og.Session."
    ),
}
_INSTEAD_OF_A_NUMBER = (
    "Use NumPy's functions in place of those of math, and assign into np.zeros_like(a_tensor) in "
    "place of a NumPy array. To choose by a value, use og.where or og.cond."
)


@contextmanager
def differentiating_in(variables: Iterable[Tensor]) -> Iterator[None]:
    """Refuse to convert what depends on `variables`, as that would drop its derivative."""
    both = (t for x in variables for t in (x, x.wide) if t is not None)
    token = _variables.set(_variables.get().union(both))
    try:
        yield
    finally:
        _variables.reset(token)


def _obstacle(x: Tensor) -> str | None:
    variables = _variables.get() if is_float(x.dtype) else ()
    path = ancestors([x], follow=differentiable_inputs) if variables else ()
    if any(node.outputs[0] in variables for node in path):
        return "an argument that is being differentiated"
    for node in ancestors([x], follow=lambda node: () if _is_known(node) else node.inputs):
        if node.op is P.Input:
            return f"the input {node.outputs[0].name!r}"
        if node.op is P.Placeholder:
            return "the state of a loop or an item of vmap"
        if P.draws_random(node):
            return "random numbers"
    return None


def _known(x: Tensor) -> Array | None:
    if x.node.op is P.Weight or x.node.op is P.Constant:
        stored: Array = x.node.attrs["storage"].array()
        return stored
    return x.computed if x.value is None or x.value.dtype == object else x.value


def _is_known(node: Node) -> bool:
    return all(_known(output) is not None for output in node.outputs)


def _only_moves(node: Node) -> bool:
    return node.op.fold is not None and node.op.kind in ("alias", "reshape", "selection", "gather")


def _computed(x: Tensor) -> Array:
    # Reading the elements of a result one by one must not run its graph for each of them.
    nodes = ancestors([x], follow=lambda n: n.inputs if _only_moves(n) and not _is_known(n) else ())
    for node in nodes:
        for y in node.outputs if _only_moves(node) else ():
            if _known(y) is None and node.op.fold is not None:
                with np.errstate(all="ignore"):
                    folded = node.op.fold(*map(_run, node.inputs), **node.attrs)
                y.computed = None if folded is None else np.asarray(folded, y.dtype)
    return _run(x)


def _run(x: Tensor) -> Array:
    if (known := _known(x)) is None:
        with originating(x.node.origin):
            known = x.computed = Session({"value": x}, "cpu", threads=1).run()["value"]
    return known


def _numbers(x: Tensor, wanted: str) -> Array:
    if obstacle := _obstacle(x):
        raise DTypeError(
            f"cannot convert {x!r} to {wanted}: it is symbolic, since it depends on {obstacle}. "
            + _INSTEAD.get(wanted, _INSTEAD_OF_A_NUMBER)
        )
    return _computed(x)


def _array(x: Tensor, dtype: DTypeLike | None = None, copy: Any = None) -> Array:
    # Always a copy, as the graph may hold the same array.
    return np.array(_numbers(x, "an array"), dtype)


def as_constant_if_possible(x: Tensor) -> Tensor:
    """x with known elements if it follows from constants alone, so that its sizes are static."""
    if x.value is not None or _obstacle(x) or any(n.op is P.Weight for n in ancestors([x])):
        return x
    return ops.constant(_computed(x))


PROTOCOLS.update(numbers=_numbers, array=_array)
