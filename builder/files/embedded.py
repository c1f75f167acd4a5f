"""Weights that are no initializers of the main graph, but lie in Constant nodes or in bodies.

Loading moves them to the main graph, so that all later code meets one kind of weight.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..dtypes import Array, is_float
from .conventions import CONSTANT_PREFIX
from .external import DataFolder
from .reading import storage_of
from .storage import Storage
from .weight_names import is_generated, is_layers_name

_LAYERS = re.compile("Conv|ConvTranspose|Gemm|MatMul|LSTM|GRU|RNN")
_QUANTISED = re.compile("Quant|QLinear|Integer|NBits")


class Embedded(NamedTuple):
    graph: GraphProto
    # Its name in that graph.
    name: str
    tensor: TensorProto
    is_constant_node: bool


class Lifted(NamedTuple):
    """Where a weight was before loading moved it."""

    is_constant_node: bool
    # For one of the main graph, how many results of nodes came before it.
    position: int | None


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the bodies of If, Loop and Scan at any depth."""
    yield graph
    for node in graph.node:
        if node.op_type in ("If", "Loop", "Scan"):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from all_graphs(attribute.g)


def defined_names(graph: GraphProto) -> Iterator[str]:
    yield from dict.fromkeys(
        [each.name for each in graph.input] + [t.name for t in graph.initializer]
    )
    yield from (name for node in graph.node for name in node.output if name)


def _held(node: NodeProto) -> TensorProto | None:
    is_constant = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
    return node.attribute[0].t if is_constant and node.attribute[0].HasField("t") else None


def embedded_tensors(main: GraphProto) -> dict[str, Embedded]:
    """By names that no other value has. Two branches may both store a `w`."""
    graphs, found = list(all_graphs(main)), []
    for graph in graphs:
        if graph is not main:
            found += [Embedded(graph, t.name, t, False) for t in graph.initializer]
        held = ((node, _held(node)) for node in graph.node)
        found += [Embedded(graph, node.output[0], t, True) for node, t in held if t is not None]
    found = [
        each
        for each in found
        if isinstance(each.name, str)
        and each.tensor.data_type != TensorProto.INT64
        and (each.tensor.dims or is_layers_name(each.name))
        and not each.name.startswith(CONSTANT_PREFIX)
    ]
    counts = Counter(name for graph in graphs for name in defined_names(graph)) if found else {}
    named: dict[str, Embedded] = {}
    for each in found:
        name = each.name
        if each.graph is not main and counts[name] > 1:
            name, repeats = f"{each.graph.name}/{each.name}", 0
            while name in counts or name in named:
                repeats += 1
                name = f"{each.graph.name}/{each.name}_{repeats}"
        named.setdefault(name, each)
    return named


def is_mask(array: Array) -> bool:
    """Exporters write -inf or the lowest finite number where attention is masked."""
    level = np.finfo(np.float16).max if array.dtype == np.float16 else 1e9
    return bool(array.size and array.min() <= -level)


def _has_structure(array: Array) -> bool:
    """Whether derivatives gain from knowing these numbers, as they do for a mask or a stencil."""
    is_sparse = 0 < np.count_nonzero(array) <= 0.75 * array.size
    return bool(is_sparse or is_mask(array) or not np.isfinite(array).all())


def _weights(
    main: GraphProto, found: dict[str, Embedded], folder: DataFolder, has_matrices: bool
) -> Iterator[tuple[str, Storage]]:
    """Those that may have been learned. The others stay constants, whose values are used."""
    readers: dict[str, list[str]] = {each.name: [] for each in found.values()}
    for node in (node for graph in all_graphs(main) for node in graph.node):
        for name in readers.keys() & node.input[:]:
            readers[name].append(str(node.op_type))
    # Where a file has initializers for its layers, a nameless Constant is a constant of the code.
    takes_nameless = not has_matrices and any(
        len(each.tensor.dims) > 1 and any(map(_LAYERS.fullmatch, readers[each.name]))
        for each in found.values()
    )
    for name, each in found.items():
        is_named, used_by = is_layers_name(each.name), readers[each.name]
        is_in_layer = not is_generated(each.name) and any(map(_LAYERS.fullmatch, used_by))
        if each.is_constant_node and not (is_named or is_in_layer or takes_nameless):
            continue
        if {*used_by} & {"Resize", "Upsample"}:
            continue
        storage = storage_of(each.tensor, folder)
        if not is_float(storage.dtype):
            if len(storage.shape) > 1 and any(map(_QUANTISED.search, used_by)):
                yield name, storage
        elif is_named or (
            storage.nbytes > storage.dtype.itemsize and not _has_structure(storage.array())
        ):
            yield name, storage


def lift_weights(
    main: GraphProto, weights: dict[str, Storage], folder: DataFolder
) -> dict[str, Lifted]:
    """Make initializers of the embedded weights, and add their numbers to `weights`."""
    if not (found := embedded_tensors(main)):
        return {}
    has_matrices = any(len(each.shape) > 1 for each in weights.values())
    added = dict(_weights(main, found, folder, has_matrices))
    positions = {n: i for i, n in enumerate(n for node in main.node for n in node.output if n)}
    gone: dict[int, tuple[GraphProto, dict[str, str]]] = {}
    for name in added:
        graph = found[name].graph
        gone.setdefault(id(graph), (graph, {}))[1][found[name].name] = name
    for graph, names in gone.values():
        declared: list[Any] = [graph.initializer, graph.input] if graph is not main else []
        for listed in declared:
            for i in reversed([i for i, each in enumerate(listed) if each.name in names]):
                del listed[i]
        for i in reversed(range(len(graph.node))):
            if _held(graph.node[i]) is not None and graph.node[i].output[0] in names:
                del graph.node[i]
        for own, name in names.items():
            if own != name:
                graph.node.insert(0, helper.make_node("Identity", [name], [own]))
    for name in added:
        main.initializer.add(name=name)
    weights.update(added)
    return {name: Lifted(found[name].is_constant_node, positions.get(name)) for name in added}
