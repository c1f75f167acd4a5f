"""og.debug: run a gradient as users do, and look inside it.

The gradient first runs as one exported model, with ONNX Runtime's usual optimisations. If a result
is not finite, the same model runs node by node to find the cause (`tracing.py`). Otherwise the
gradient is taken again with respect to each layer's result, and its norms are reported.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import Array
from ...builder.errors import Error
from ...builder.ir.node import Node
from ...builder.ir.tensor import Tensor, graph_of
from ...builder.ir.walk import ancestors
from ...export.emit.sites import Sites
from ...gradgen.derivatives import Many, float_tensors, grad
from ..check import made_up_feeds
from ..check.programs import Program
from ..providers import choose_provider
from .causes import Cause, computed_cause, stored_cause
from .layers import diagnosis, layer_sizes, measured
from .report import DebugReport
from .stepping import Plan
from .tracing import Birth, Place, find_culprit

_MADE_UP = "The feeds were made up. To see a fault that real data has, give that data."
_OTHER_DRAWS = "Both were finite in a second run, which drew other random numbers. Try again."
_ONLY_FUSED = (
    "Both are finite when the nodes run one by one, so the fault comes from how ONNX Runtime fuses "
    "them. Set graph_optimization_level to ORT_DISABLE_ALL in the session's options."
)


def _names(tensors: Sequence[Tensor], role: str) -> list[str]:
    return [t.name or (f"{role}[{i}]" if len(tensors) > 1 else role) for i, t in enumerate(tensors)]


def _trial(program: Program, feeds: Mapping[str, Array]) -> None:
    """Any feeds on which the model runs will do, whatever it gives."""
    program(feeds)


def _is_mask(birth: Birth) -> bool:
    """Whether an input or a weight holds its infinities on purpose."""
    bad = birth.numbers.flat[birth.made]
    is_bound = birth.numbers.size == 1 and np.isinf(bad).all()
    return birth.node is None and bool(is_bound or (bad == -np.inf).all())


def _operators(nodes: Iterable[Node]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        yield node.origin.name, node.origin.op
        for body in P.bodies_of(node):
            yield from _operators(body.nodes)


def _traced(
    plan: Plan, feeds: Mapping[str, Array], sites: Sites, ys: list[Tensor], xs: list[Tensor]
) -> tuple[Cause | None, list[str]]:
    """The cause, and notes on it. `plan` computes the ys and then the gradients."""
    draws: dict[Place, list[Any]] = {}
    culprit, notes = find_culprit(plan, feeds, draws), []
    if culprit is None:
        return None, [_OTHER_DRAWS if draws else _ONLY_FUSED]
    # A mask is meant to be infinite. What went wrong is where it became NaN.
    if _is_mask(culprit.birth) and (later := find_culprit(plan, feeds, draws, only_nan=True)):
        notes.append(f"The infinity in {culprit.birth.name!r} reaches the result too.")
        culprit = later
    titles = [*map(repr, _names(ys, "y"))]
    titles += (f"the gradient with respect to {name!r}" for name in _names(xs, "x"))
    reached = [
        t for t, name in zip(titles, plan.main.outputs, strict=True) if name in culprit.reached
    ]
    if len(reached) > 2:
        reached[1:] = [f"{len(reached) - 1} more results"]
    target, node = " and ".join(reached) or "the result", culprit.birth.node
    if node is None:
        return stored_cause(culprit, sites, culprit.birth.name in feeds, target), notes
    return computed_cause(culprit, node, sites, dict(_operators(ancestors(ys))), target), notes


def debug(
    y: Many, x: Many, feeds: Mapping[str, Any] | None = None, provider: str = "auto"
) -> DebugReport:
    """Find out why `y` or its gradient is NaN or infinite, or else how large the gradient is.

    The report names the first node whose NaN or infinity reaches `y` or the gradient of `sum(y)`,
    in the forward or the backward pass. One that is dropped on the way is not blamed. If all is
    finite, the report gives the size of the gradient at each layer.

    Args:
        y: A float Tensor, or a list of them.
        x: An input, weight or intermediate value, or a list of them.
        feeds: Arrays by input name. If there are none, random ones are made up.
        provider: As for `Session`.

    Returns:
        A report to print, which is true if all is finite. If not, `report.cause` has the `node`,
        its `forward` node and `module`, and the first bad `index`. If so, `report.layers` and
        `report.gradients` have a `name` and a `norm` for each layer and for each of `x`.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> report = og.debug(og.sqrt(x), x, {"x": [4, 0]})
        >>> bool(report), report.cause.forward, report.cause.is_backward, report.cause.index
        (False, 'Sqrt', True, (1,))
    """
    ys, xs = float_tensors(y, "y"), list(dict.fromkeys(float_tensors(x, "x")))
    if not ys or not xs:
        raise Error(
            "debug needs at least one Tensor for y and one for x. Pass the result and then its "
            "argument, as in og.debug(y, x)."
        )
    chosen, graph = choose_provider(provider), graph_of([*ys, *xs], "debug")
    declared = graph.inputs if graph else {}
    program, notes = Program([*ys, *grad(ys, xs)], chosen), []
    if feeds is None:
        inputs = [declared[name] for name in program.input_names]
        arrays = next(made_up_feeds.made_up(inputs, ys, functools.partial(_trial, program)))
        notes += [_MADE_UP] if inputs else []
    else:
        arrays = program.checked(feeds, declared)
    results, assembled, x_names = program(arrays), program.assembled, _names(xs, "x")
    # Its copy of the weights goes before any other comes.
    del program
    with np.errstate(all="ignore"):
        is_finite = all(np.isfinite(each).all() for each in results)
        start = math.sqrt(sum(each.size for each in results[: len(ys)]))
        gradients = [
            measured(name, [a]) for name, a in zip(x_names, results[len(ys) :], strict=True)
        ]
        del results
        sites = Sites(assembled.model.graph)
        if not is_finite:
            cause, more = _traced(Plan(assembled, chosen), arrays, sites, ys, xs)
            return DebugReport(False, cause, notes=(*more, *notes))
        layers = layer_sizes(ys, xs, arrays, chosen, sites)
    notes = [*filter(None, [diagnosis(layers, gradients, start)]), *notes]
    return DebugReport(True, None, tuple(layers), tuple(gradients), tuple(notes))
