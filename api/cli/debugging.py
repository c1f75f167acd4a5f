"""`onnxgrad debug`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ..builder import primitives as P
from ..builder.dtypes import Array
from ..builder.errors import Error
from ..builder.files.storage import ArrayStorage
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..builder.substitution import Substitution
from ..gradgen.analysis.activity import active_nodes
from ..gradgen.analysis.caches import caches_of
from ..runtime.debug.debug import debug as debug_gradient
from ..train._files import read_state, state_path
from ..train._names import NEXT, STEP_COUNT, is_weight
from .derivatives import warn_of_zeros
from .feeds import Inputs, read_feeds, slots_of
from .options import Model, Of, Provider, ProviderName, StraightThrough, read_graph
from .selection import Named, chosen_outputs, chosen_sources, floats
from .terminal import progress, say


def _reaching(ys: Named, candidates: Named) -> dict[str, Tensor]:
    """The arrays among the candidates that a derivative of `ys` reaches."""
    nodes, _ = active_nodes(ys.values(), candidates.values())
    used = {operand for node in nodes for operand in node.inputs}
    return {name: x for name, x in floats(candidates).items() if x in used}


def _default_sources(graph: Graph, ys: Named, state: Named) -> Named:
    if state:
        return _reaching(ys, {n: x for n, x in state.items() if is_weight(n)})
    caches = caches_of(graph)
    # A stored scalar is an exponent or an epsilon, whose derivative nobody asks for.
    weights = {name: weight for name, weight in graph.weights.items() if weight.size != 1}
    inputs = {n: x for n, x in floats(graph.inputs).items() if n not in caches}
    return inputs or _reaching(ys, weights) or chosen_sources(graph, None)


def _as_weight(name: str, array: Array, graph: Graph) -> Tensor:
    weight = P.weight(ArrayStorage(array))
    weight.name, weight.graph = name, graph
    return weight


def debug(
    model: Model,
    inputs: Inputs = None,
    of: Of = None,
    wrt: Annotated[
        list[str] | None,
        Option(
            "--wrt",
            metavar="X",
            help="An input, weight or intermediate value, or a glob. Repeats. Default: the float "
            "inputs, or else the weights.",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        Option("--state", metavar="FILE", help="For a training step. Default: its first state."),
    ] = None,
    provider: Provider = ProviderName.auto,
    straight_through: StraightThrough = False,
) -> None:
    """Name the first node whose NaN or infinity reaches Y or its gradient.

    The exit status is 1 if there is one. If all is finite, show the size of the gradient layer by
    layer. For a training step, Y is the loss and X the trained weights.
    """
    graph = read_graph(model, straight_through)
    feeds: dict[str, Any] | None = read_feeds(inputs, slots_of(graph)) if inputs else None
    carried: dict[str, Tensor] = {}
    if NEXT + STEP_COUNT in graph.outputs:
        carried = {name: x for name, x in graph.inputs.items() if NEXT + name in graph.outputs}
    elif state is not None:
        raise Error(
            f"--state belongs to a training step, and {str(model)!r} is not one. Leave it out."
        )
    ys = chosen_outputs(graph, of or (["loss"] if carried else None))
    xs = chosen_sources(graph, wrt) if wrt else _default_sources(graph, ys, carried)
    warn_of_zeros(ys, xs)
    if unfed := [name for name in carried if name not in (feeds or {})]:
        path = state or state_path(model)
        arrays = read_state(path)[1]
        if missing := [n for n in unfed if n not in arrays and is_weight(n)]:
            raise Error(f"{str(path)!r} lacks {missing[0]!r}. Give --state a state of this step.")
        weights = {carried[n]: _as_weight(n, arrays[n], graph) for n in unfed if n in arrays}
        changed = Substitution([*ys.values(), *xs.values()], weights).env
        ys, xs = ({n: changed.get(t, t) for n, t in each.items()} for each in (ys, xs))
    with progress("Tracing the gradient"):
        report = debug_gradient(list(ys.values()), list(xs.values()), feeds, provider.value)
    say(str(report))
    if not report:
        raise Exit(1)
