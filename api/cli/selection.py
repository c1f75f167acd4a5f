"""From the names and globs on the command line to Tensors."""

import ast
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..builder import match
from ..builder.dtypes import is_float
from ..builder.errors import DTypeError, Error, UnknownNameError, suggestion
from ..builder.files.conventions import CONSTANT_PREFIX
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..gradgen.analysis.caches import results_of
from ..gradgen.analysis.parameters import Arrays, parameters_of
from .terminal import warn

Named = Mapping[str, Tensor]


def floats(tensors: Named) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if is_float(tensor.dtype)}


def all_values(graph: Graph) -> dict[str, Tensor]:
    return {name: graph[name] for name in graph if not name.startswith(CONSTANT_PREFIX)}


def listing(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*(each and _index(each) for each in (node.lower, node.upper, node.step)))
    value = ast.literal_eval(node)
    if type(value) is not int and value not in (None, ...):
        raise ValueError(value)
    return value


def _indexed(pattern: str, known: Named) -> dict[str, Tensor]:
    """The part of a value that a pattern such as `logits[0, 3]` names, if it is one."""
    found = re.fullmatch(r"(.+?) *(\[[^][]*])", pattern.strip())
    if found is None or found[1] not in known:
        return {}
    try:
        expression: Any = ast.parse(f"y{found[2]}", mode="eval").body
        key = _index(expression.slice)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise Error(
            f"--of {pattern!r} has no valid index. Write whole numbers, slices and `...` as in "
            f"NumPy, for example '{found[1]}[0, 2:5]'."
        ) from None
    return {pattern: known[found[1]][key]}


def select(patterns: Sequence[str], option: str, *pools: Named) -> dict[str, Tensor]:
    """The float Tensors that names or globs choose. A glob takes the first pool that it matches."""
    known = {name: tensor for pool in pools for name, tensor in pool.items()}
    chosen: dict[str, Tensor] = {}
    for pattern in patterns:
        # A name may itself hold a bracket or a star.
        matches = [{pattern: known[pattern]}] if pattern in known else []
        if not matches and option == "--of" and (part := _indexed(pattern, known)):
            matches = [part]
        matches = matches or [
            {n: t for n, t in p.items() if fnmatchcase(n, pattern)} for p in pools
        ]
        if not any(matches):
            raise UnknownNameError(
                f"{option} {pattern!r} matches no name in the model. {suggestion(pattern, known)} "
                "`onnxgrad inspect` lists the names."
            )
        found = next(filter(None, map(floats, matches)), None)
        if found is None:
            name, tensor = next(iter(next(filter(None, matches)).items()))
            others = listing([each for pool in pools[:1] for each in floats(pool)])
            raise DTypeError(
                f"{option} {name!r} is {tensor.dtype}, and only float values have derivatives. "
                + (f"Choose one, such as {others}." if others else "Choose a float value.")
            )
        chosen.update(found)
    return chosen


def chosen_outputs(graph: Graph, patterns: Sequence[str] | None) -> dict[str, Tensor]:
    """What --of names: by default the only float output that is no cache."""
    if patterns:
        return select(patterns, "--of", graph.outputs, all_values(graph))
    outputs = results_of(graph)
    if len(outputs) > 1:
        raise Error(
            f"the model has {len(outputs)} float outputs: {listing(list(outputs))}. "
            "Choose one with --of."
        )
    if not outputs:
        raise Error(
            "the model has no float output. Choose an intermediate value with --of; "
            "`onnxgrad inspect --values` lists them."
        )
    return outputs


def _warn_of_shared(graph: Graph, chosen: Named) -> None:
    """The derivative with respect to a stored array is not always that of the parameter."""
    arrays = Arrays(graph.weights, graph.outputs.values())
    tied, merged = [], []
    for name, each in parameters_of(arrays).items():
        copies = (n for n, (t, _) in each.copies.items() if match.source(t) is not each.tensor)
        tied += [(name, other) for other in copies if name in chosen or other in chosen]
        holder = match.source(each.tensor).name
        if each.place == "merged" and each.kind == "parameter" and holder in chosen:
            merged.append((holder, name))
    for name, other in tied[:1]:
        warn(
            f"{name!r} and {other!r} are copies of one tied parameter. Its derivative is the sum "
            "of theirs, with one transposed if the copy is."
        )
    for holder, name in merged[:1]:
        warn(
            f"the exporter has merged equal weights, so the derivative with respect to {holder!r} "
            f"includes that for {name!r}. `onnxgrad inspect` lists them all, and --wrt takes "
            "their names."
        )


def chosen_sources(graph: Graph, patterns: Sequence[str] | None) -> dict[str, Tensor]:
    """What --wrt names: by default all float inputs."""
    if patterns:
        chosen = select(patterns, "--wrt", {**graph.inputs, **graph.weights}, all_values(graph))
        if not graph.weights.keys().isdisjoint(chosen):
            _warn_of_shared(graph, chosen)
        return chosen
    inputs = floats(graph.inputs)
    if not inputs:
        weights = listing(list(floats(graph.weights)), 3)
        raise Error(
            "the model has no float input. Choose weights or an intermediate value with --wrt"
            + (f", such as {weights}" if weights else "")
            + ". `onnxgrad inspect` lists the names."
        )
    return inputs
