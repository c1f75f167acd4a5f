"""Derivatives that users supply: rules for operators, and gradients for functions.

A custom gradient is traced into a Custom node, which holds the backward function as a graph.
Reverse mode applies that graph, and forward mode its transpose, if it is linear.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import as_dtype, is_float
from ..builder.errors import DTypeError, ShapeError
from ..builder.ir.node import Origin, Signature, next_serial, originating, scope
from ..builder.ir.tensor import Tensor
from ..builder.ir.trees import flat, with_leaves
from ..builder.ir.walk import ancestors
from ..builder.limits import MAX_ORDER
from .rules.foreign import fitted

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def _signature(stated: Any) -> Signature:
    if isinstance(stated, Tensor):
        return stated.dtype, stated.dims
    if not isinstance(stated, tuple) or len(stated) != 2 or not isinstance(stated[1], Sequence):
        raise DTypeError(
            "for each output, shapes must give a Tensor or a pair (dtype, shape), not "
            f"{stated!r:.60}."
        )
    dtype, shape = stated
    return as_dtype(dtype), tuple(None if size is None else ops.as_size(size) for size in shape)


def jvp_rule(
    op_type: str, domain: str = "", *, shapes: Callable[..., Any] | None = None
) -> Callable[[_Rule], _Rule]:
    """Register `rule(y, tangents, *inputs, **attributes)` as the derivative of an ONNX operator.

    `y` is the node's output, or a tuple if it has several. `tangents` has a Tensor for each float
    input and None for the others. The rule returns the tangent of `y`, and must be linear in
    `tangents`. Reverse mode and all higher orders follow from it.

    Args:
        op_type: The operator's name.
        domain: Its domain.
        shapes: For outputs that ONNX cannot infer. `shapes(*inputs, **attributes)` gives a Tensor
            that the output is like, a pair (dtype, shape) with None for an unknown size, or a list
            of those.

    Returns:
        A decorator for the rule.

    Example:
        >>> @og.jvp_rule("Cube", "example", shapes=lambda x: x)
        ... def cube(y, tangents, x):
        ...     return tangents[0] * (3 * x * x)
    """
    if not isinstance(op_type, str) or not isinstance(domain, str):
        raise DTypeError('jvp_rule takes the name of an operator, as in @og.jvp_rule("Swish").')

    def signatures(*inputs: Tensor | None, **attrs: Any) -> list[Signature]:
        assert shapes is not None
        stated = shapes(*inputs, **attrs)
        return list(map(_signature, stated if isinstance(stated, list) else [stated]))

    def register(rule: _Rule) -> _Rule:
        key = "" if domain == "ai.onnx" else domain, op_type
        P.USER_RULES[key] = P.UserRule(rule, None if shapes is None else signatures)
        return rule

    return register


def _results_and_backward(returned: Any, name: str) -> tuple[Any, list[Tensor], Any]:
    if not isinstance(returned, tuple) or len(returned) != 2 or not callable(returned[1]):
        raise DTypeError(
            f"{name} must return a pair: its result and its backward function. End it as in "
            "`return y, lambda ct: ct`."
        )
    y, backward = returned
    results = flat(y)
    if not results or not all(isinstance(t, Tensor) and is_float(t.dtype) for t in results):
        raise DTypeError(f"the result of {name} must be a float Tensor, or a list or dict of them.")
    return y, results, backward


def _cuts(results: Sequence[Tensor], start: int, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The results as tensors at which the backward function's graph can be cut off."""
    taken, cuts = set(arguments), []
    for y in results:
        is_own = y.node.serial > start and y not in taken
        is_leaf = not y.node.inputs or P.draws_random(y.node)
        cuts.append(y if is_own and not is_leaf else P.Identity(y))
        taken.add(y)
    return cuts


@dataclass
class _Nesting:
    """While a backward function is traced: how deep custom gradients may go in it, and how many."""

    levels_left: int
    calls: int = 0


_NESTING = ContextVar[_Nesting | None]("nesting", default=None)
_MOST_TRACES = 64
_TOO_DEEP = (
    "its backward function calls a custom gradient, and those were not followed to this order. "
    "Call one only once in a backward function, for example on stacked arguments."
)


def _traced(backward: Callable[..., Any], cts: Sequence[Tensor]) -> Any:
    """What `backward` returns. It may call its own function, as an adjoint solver does.

    Each order of derivative uses one more level of those calls, so the levels are limited.
    """

    def run(levels_left: int) -> tuple[Any, int]:
        nesting = _Nesting(levels_left)
        token = _NESTING.set(nesting)
        try:
            return backward(*cts), nesting.calls
        finally:
            _NESTING.reset(token)

    if outer := _NESTING.get():
        return run(outer.levels_left - 1)[0]
    returned, calls = run(0)
    if not calls:
        return returned
    return run(MAX_ORDER if calls == 1 else max(int(math.log(_MOST_TRACES, calls)), 2))[0]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function of Tensors a gradient of its own. Use it as a decorator.

    Tensors that the function closes over keep their ordinary derivative. Forward mode works where
    the backward function is linear in the cotangents.

    Args:
        function: It returns a pair `(y, backward)`, where `y` is a Tensor, a list or a dict.
            `backward` takes a cotangent for each result, and returns a gradient or None for each
            positional argument that is a Tensor.

    Returns:
        A function with the same arguments, which returns only `y`.

    Example:
        >>> rounded = og.custom_gradient(lambda x: (og.round(x), lambda ct: ct))
        >>> x = og.Graph().input("x", "float32", [])
        >>> float(og.Session({"dx": og.grad(rounded(x) ** 2, x)}).run({"x": 2.2})["dx"])
        4.0
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(a, list | tuple) and any(isinstance(t, Tensor) for t in a) for a in args):
            raise DTypeError(
                f"{name} has a custom gradient, which cannot follow Tensors inside a list. Pass "
                "them one by one, not in a list."
            )
        start = next_serial()
        own = [
            P.Identity(each) if isinstance(each, Tensor) else each
            for each in ops.beside_others(args)
        ]
        arguments = [each for each in own if isinstance(each, Tensor)]
        y, results, backward = _results_and_backward(function(*own, **kwargs), name)
        results = _cuts(results, start, arguments)
        nesting = _NESTING.get()
        if nesting is not None:
            nesting.calls += 1
        if nesting is not None and not nesting.levels_left:
            lost = (
                P.LostGradient(t, *arguments, reason=_TOO_DEEP, ignores_arguments=True)
                for t in results
            )
            return with_leaves(y, list(map(P.Surrogate, results, lost)))
        cts = list(map(P.placeholder, results))
        returned = _traced(backward, cts)
        pulled = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(pulled) != len(arguments):
            raise ShapeError(
                f"the backward function of {name} returns {len(pulled)} gradients for "
                f"{len(arguments)} Tensors. Return None for those that have none."
            )
        found = {
            slot: fitted(ct, x, f"the backward function of {name}")
            for slot, (ct, x) in enumerate(zip(pulled, arguments, strict=True))
            if ct is not None and is_float(x.dtype)
        }
        # Rules build both functions again, but must not draw their random numbers again.
        inside = ancestors(results, P.Body(start, tuple(arguments), ()))
        params = (*arguments, *(t for node in inside if P.draws_random(node) for t in node.outputs))
        there = P.Body(start, params, tuple(results))
        back = P.Body(start, (*params, *results, *cts), tuple(found.values()))
        captures = tuple(dict.fromkeys(there.captures + back.captures))
        gradient = P.CustomGradient(there, back, tuple(found), captures)
        draws = map(P.StopGradient, params[len(arguments) :])
        with originating(scope.origin or Origin(name)):
            twins = P.Custom.bind([*results, *arguments, *draws, *captures], {"gradient": gradient})
        return with_leaves(y, list(map(P.Surrogate, results, twins)))

    return wrapper
