"""The command that describes a model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

from typer import Option

from ..builder import match
from ..builder.errors import Error
from ..builder.files.reading import declared_model
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..gradgen.analysis.parameters import Arrays, parameters_of, storage_of, with_aliases
from ..gradgen.derivatives import grad
from ..gradgen.transforms.linearize import Blocked
from ..runtime import webgpu
from ..runtime.cuda import placement as cuda
from .folding import folded
from .options import Model, ProviderName, StraightThrough, read_graph
from .selection import all_values, floats
from .terminal import byte_count, plain, progress, say, table, type_of

# Lines for the tables of names. Intermediate values take what the others leave.
_TWO_SCREENS = 60
_LEAST_VALUES = 12

_GPU_PROVIDERS = {
    ProviderName.cuda: ("CUDA", cuda.cpu_fallbacks),
    ProviderName.webgpu: ("WebGPU", webgpu.cpu_fallbacks),
}

_PLACES = {"Constant node": ", in a Constant node", "body": ", in a subgraph"}

_Fold: TypeAlias = Callable[..., list[Sequence[str]]]


def _weight_rows(graph: Graph) -> list[tuple[str, str, str, str]]:
    """For each stored array: its name, its type, the first node that uses it, and what it is."""
    arrays, rows = Arrays(graph.weights, graph.outputs.values()), {}

    def row(name: str, array: Tensor, what: str) -> None:
        users = arrays.users(array)
        first = "".join(f"{user.op} {user.name}" for user in users[:1])
        rows[name] = (
            name,
            type_of(array),
            first + f" and {len(users) - 1} more" * (len(users) > 1),
            what,
        )

    for name, each in parameters_of(arrays).items():
        kind = "constant" if each.kind == "setting" else each.kind
        what = "quantised" if each.quantisation and each.kind == "parameter" else kind
        stored = f", merged with {match.source(each.tensor).name}" * (each.place == "merged")
        row(name, each.tensor, what + stored + _PLACES.get(each.place, ""))
        for other, (copy, _) in each.copies.items():
            row(other, copy, f"tied to {name}")
    return [rows[name] for name in arrays.by_name]


def _show_values(graph: Graph, most: int | None) -> None:
    listed = {*graph.inputs, *graph.outputs, *with_aliases(graph.weights)}
    rows = [
        (name, type_of(tensor), tensor.node.origin.op)
        for name, tensor in floats(all_values(graph)).items()
        if name not in listed and tensor.node.origin.op != "Constant"
    ]
    shown = rows[:most]
    table(f"Intermediate float values, also for --of and --wrt ({len(rows)})", shown)
    if kinds := Counter(op for _, _, op in rows[len(shown) :]):
        common = ", ".join(plain(op) for op, _ in kinds.most_common(4))
        say(f"  and {kinds.total()} more, from {common} and so on. --values lists them all.")
    say()


def _obstacles(ys: list[Tensor], xs: list[Tensor]) -> list[tuple[str, str, str]]:
    """The operator, node and reason of everything that is in the way."""
    try:
        grad(ys, xs)
    except Blocked as blocked:
        return [(origin.op, f"node {origin.name!r}", why) for origin, why in blocked.obstacles]
    except Error as error:
        return [("", "", str(error))]
    return []


def _show_obstacles(graph: Graph, fold: _Fold) -> None:
    outputs, inputs, weights = (
        list(floats(named).values()) for named in (graph.outputs, graph.inputs, graph.weights)
    )
    with progress("Differentiating"):
        # With no float output, any float value may be what the user is after.
        outputs = outputs or list(floats(all_values(graph)).values())
        found = _obstacles(outputs, inputs + weights)
        from_inputs = set(_obstacles(outputs, inputs) if found else ())
    if not found:
        say("Nothing blocks differentiation.")
        return
    rows = [
        (op, node, why if (op, node, why) in from_inputs else f"{why} (Only for weights.)")
        for op, node, why in found
    ]
    table(f"Operators that block differentiation ({len(rows)})", fold(rows))
    say("Choose --of before them or --wrt after them, or give a rule with og.jvp_rule.")


def _show_fallbacks(model: Model, provider: ProviderName, fold: _Fold) -> None:
    name, find = _GPU_PROVIDERS[provider]
    with progress(f"Placing nodes on {name}"):
        rows = [(op, f"node {node!r}", why) for node, op, why in find(declared_model(model))]
    table(f"\nNodes that would fall back from {name} to the CPU ({len(rows)})", fold(rows))


def inspect(
    model: Model,
    values: Annotated[
        bool, Option("--values", help="List every name, and fold no repeated layers.")
    ] = False,
    provider: Annotated[
        ProviderName,
        Option("--provider", help="With cuda or webgpu, list the nodes that it leaves to the CPU."),
    ] = ProviderName.cpu,
    straight_through: StraightThrough = False,
) -> None:
    """List a model's names, and what blocks differentiation."""
    graph = read_graph(model, straight_through)
    size = sum(storage_of(weight).nbytes for weight in graph.weights.values())
    fold: _Fold = (lambda rows, exact=None: list(rows)) if values else folded
    room, count = _TWO_SCREENS, f"{len(graph.weights)}, {byte_count(size)}"
    for title, listed in (
        ("Inputs", [(name, type_of(x)) for name, x in graph.inputs.items()]),
        ("Outputs", [(name, type_of(y)) for name, y in graph.outputs.items()]),
        (f"Weights ({count}), what uses them, and what they are", _weight_rows(graph)),
    ):
        rows = fold(listed, exact=1)
        table(title, rows)
        say()
        room -= len(rows) + 2
    _show_values(graph, None if values else max(room, _LEAST_VALUES))
    _show_obstacles(graph, fold)
    if provider in _GPU_PROVIDERS:
        _show_fallbacks(model, provider, fold)
