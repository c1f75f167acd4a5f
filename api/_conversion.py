"""The numbers of a Tensor that depends on no input.

`float(t)` and `np.asarray(t)` run the graph behind `t` on the CPU, and keep the result. Numbers
carry no derivative, so a float that depends on an argument which is being differentiated is
refused. One that depends on a weight is converted, and a later derivative with respect to that
weight warns if it may have lost a term.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from .builder import ops
from .builder import primitives as P
from .builder.dtypes import Array, is_float
from .builder.errors import DTypeError, users_frame, warn_of_derivative
from .builder.ir.node import Node, differentiable_inputs, next_serial, originating
from .builder.ir.tensor import PROTOCOLS, Tensor
from .builder.ir.walk import ancestors
from .runtime.session import Session

_variables: ContextVar[frozenset[Tensor]] = ContextVar("variables", default=frozenset())
# For each weight, the serial number at which a value that depends on it was first converted.
_first_copies: WeakKeyDictionary[Node, int] = WeakKeyDictionary()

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
    if is_float(x.dtype):
        _note_copy(x)
    return _computed(x)


def _note_copy(x: Tensor) -> None:
    weights = [n for n in ancestors([x], follow=differentiable_inputs) if n.op is P.Weight]
    if weights and (caller := users_frame()[0]) and _is_in_scipy(caller):
        raise DTypeError(
            f"cannot give {x!r} to SciPy's {caller.f_code.co_name}, which would compute with NumPy "
            "and drop the derivative with respect to the weights. Use a function that "
            "docs/array-code.md lists or, to treat it as a constant, pass np.asarray of it."
        )
    for weight in weights:
        _first_copies.setdefault(weight, next_serial())


def _is_in_scipy(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("scipy.")


def warn_of_copies(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    """Warn if `ys` may have been computed from numbers that were taken out of one of `xs`."""
    for x in (x for x in xs if x.node in _first_copies):
        later = (node for node in ancestors(ys) if node.serial > _first_copies[x.node])
        if any(node.op is P.Constant and is_float(node.outputs[0].dtype) for node in later):
            warn_of_derivative(
                f"{x!r}, or a value computed from it, was converted to numbers, as by float, "
                "math.sin or np.array. If y uses those numbers, the derivative treats them as "
                "constants. To include them, use NumPy's functions and np.stack on the Tensors."
            )
            return


def _array(x: Tensor, dtype: DTypeLike | None = None, copy: Any = None) -> Array:
    # Always a copy, as the graph may hold the same array.
    return np.array(_numbers(x, "an array"), dtype)


def as_constant_if_possible(x: Tensor) -> Tensor:
    """x with known elements if it follows from constants alone, so that its sizes are static."""
    if x.value is not None or _obstacle(x) or any(n.op is P.Weight for n in ancestors([x])):
        return x
    return ops.constant(_computed(x))


PROTOCOLS.update(numbers=_numbers, array=_array)
