"""Loops on lists of Tensors, for importers, rules and `functional.py`."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as P
from ..errors import ShapeError
from ..ir import sizes
from ..ir.node import Tensors
from ..ir.tensor import Tensor
from ..ir.values import known_array
from .creation import zeros
from .hidden import refuse_hidden_dependence
from .operands import Operand, as_bool, as_index, constant
from .shaping import concatenate, expand_dims, reshape

UNLIMITED = 2**63 - 1


def as_condition(value: Operand, what: str) -> Tensor:
    condition = as_bool(value, what)
    if condition.has_rank and sizes.differ(condition.size, 1):
        raise ShapeError(
            f"{what} needs one truth value, not {condition!r}. Reduce it with og.any or og.all, or "
            "choose element by element with og.where."
        )
    return reshape(condition, [])


def _final_and_stacked(outputs: Tensors) -> tuple[Tensors, Tensors]:
    parts = P.LoopParts(outputs[0].node)
    return tuple(parts.final), tuple(parts.stacked)


def general_loop(
    limit: Operand, go: Operand, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> tuple[Tensors, Tensors]:
    """ONNX's Loop: `step` maps (index, *state) to (go on, *state, *rows).

    Returns the final state and the stacked rows. The state may change shape from step to step.
    """
    limit = reshape(as_index(limit, "a loop"), [])
    go = as_condition(go, "a loop")
    body = P.trace_step(initial, step, limit, ranked=True)
    return _peeled(limit, go, initial, step) if body is None else _bound(limit, go, initial, body)


def _bound(
    limit: Tensor, go: Tensor, initial: Sequence[Tensor], body: Any
) -> tuple[Tensors, Tensors]:
    states = zip(body.params[1:], initial, body.results[1:], strict=False)
    sources = {state: values for state, *values in states}
    refuse_hidden_dependence(sources, body.start, "a loop whose state")
    return _final_and_stacked(P.Loop.bind((limit, go, *initial, *body.captures), {"body": body}))


def _peeled(
    limit: Tensor, go: Tensor, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> tuple[Tensors, Tensors]:
    """A loop whose first step stands before it, as that gives the state its rank.

    This is how a sum that starts as the scalar 0 becomes a vector.
    """
    count = len(initial)
    started: list[Tensor] = []

    def run() -> list[Tensor]:
        go_on, *first = step(constant(0), *initial)
        state, left = first[:count], limit - 1
        body = P.trace_step(state, lambda i, *args: step(i + 1, *args), left, ranked=False)
        final, stacked = _bound(left, go_on, state, body)
        for row, rest in zip(first[count:], stacked, strict=True):
            rest = reshape(rest, [rest.shape[0], *row.shape]) if rest.has_rank else rest
            started.append(concatenate([expand_dims(row, 0), rest]))
        return [*final, *started]

    def skip() -> list[Tensor]:
        shapes = ([n if isinstance(n, int) else 0 for n in rows.shape[1:]] for rows in started)
        empty = (zeros([0, *n], rows.dtype) for n, rows in zip(shapes, started, strict=True))
        return [*initial, *empty]

    runs = go & (limit > 0)
    known = known_array(runs)
    results = tuple(run()) if known is not None and known.all() else P.branch(runs, run, skip)
    return results[:count], results[count:]


def counted_loop(
    count: Operand, step: Callable[..., Sequence[Tensor]], initial: Sequence[Tensor]
) -> tuple[Tensors, Tensors]:
    """`count` steps from (index, *state) to (*state, *rows); each state keeps its shape."""
    return _final_and_stacked(P.counted(reshape(as_index(count, "a loop"), []), initial, step))


def fori_loop(
    count: Operand, step: Callable[..., Sequence[Tensor]], initial: Sequence[Tensor]
) -> Tensors:
    return counted_loop(count, step, initial)[0]
