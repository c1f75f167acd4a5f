"""Bringing a model into the form that import expects: no functions, sorted, tensors at hand."""

import graphlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx.inliner
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from ..errors import ModelError
from ..limits import MAX_NESTING
from .external import DataFolder
from .reading import dense, storage_of

# Local functions that call each other can make a small file stand for an enormous graph.
MAX_INLINED_NODES = 2_000_000
MAX_CALL_DEPTH = 100
_MOST_COPIED_BYTES = 1024
_SHARED_PREFIX = "onnxgrad.shared/"

_DAMAGED = "The file is damaged: export it again."
_PLAIN = frozenset(
    getattr(AttributeProto, kind) for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING")
)


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for attribute in node.attribute:
            if attribute.type not in _PLAIN:
                pending += [inner for g in (attribute.g, *attribute.graphs) for inner in g.node]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _since(node: NodeProto, version: int) -> int | None:
    try:
        return int(onnx.defs.get_schema(node.op_type, version, _domain(node.domain)).since_version)
    except onnx.defs.SchemaError:
        return None


def _adopt_opsets(function: FunctionProto, model: ModelProto) -> None:
    """Give a function the model's opsets, as the inliner leaves it alone otherwise."""
    versions = {_domain(each.domain): each.version for each in model.opset_import}
    for own in function.opset_import:
        domain = _domain(own.domain)
        if domain not in versions:
            model.opset_import.append(own)
        elif versions[domain] != own.version:
            for node in _all_nodes(function.node):
                differs = _since(node, own.version) != _since(node, versions[domain])
                if _domain(node.domain) == domain and differs:
                    raise ModelError(
                        f"the function {function.name!r} has opset {own.version} and the model "
                        f"{versions[domain]}, between which {node.op_type} changed. Export the "
                        "model with one opset."
                    )
            own.version = versions[domain]


def _share_constants(model: ModelProto) -> None:
    """Move the large constants of functions to the main graph, or each call would copy them."""
    shared = GraphProto()

    def moved(constant: NodeProto) -> NodeProto:
        name = f"{_SHARED_PREFIX}{len(shared.node)}/{constant.output[0]}"
        shared.node.append(constant)
        shared.node[-1].output[0] = name
        return onnx.helper.make_node("Identity", [name], constant.output, constant.name)

    for node in (node for function in model.functions for node in _all_nodes(function.node)):
        is_constant = node.op_type == "Constant" and not _domain(node.domain) and node.output
        if is_constant and any(map(_is_large, node.attribute)):
            node.CopyFrom(moved(node))
        for graph in (each.g for each in node.attribute if each.HasField("g")):
            inputs = {each.name for each in graph.input}
            for tensor in [t for t in graph.initializer if _is_large(t) and t.name not in inputs]:
                constant = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
                graph.node.insert(0, moved(constant))
                graph.initializer.remove(tensor)
    for node in reversed(shared.node):
        model.graph.node.insert(0, node)


def _is_large(proto: AttributeProto | TensorProto) -> bool:
    tensor = proto.t if isinstance(proto, AttributeProto) else proto
    return tensor.data_location == TensorProto.EXTERNAL or proto.ByteSize() > _MOST_COPIED_BYTES


def inline_functions(model: ModelProto) -> ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    bodies = {key: function.node for key, function in functions.items()}
    main = ("", "", "main graph")
    calls = {
        key: Counter((node.domain, node.op_type, node.overload) for node in _all_nodes(nodes))
        for key, nodes in (*bodies.items(), (main, model.graph.node))
    }
    try:
        callees = {key: called.keys() & functions.keys() for key, called in calls.items()}
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise ModelError(
            f"the local function {error.args[1][0][1]!r} is recursive, which ONNX does not allow. "
            "Export the model again, with a Loop in its place."
        ) from None
    sizes: dict[tuple[str, str, str], int] = {}
    depths: dict[tuple[str, str, str], int] = {}
    for key in order:
        sizes[key] = 1 + sum(count * sizes.get(callee, 1) for callee, count in calls[key].items())
        depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=-1)
    if sizes[main] > MAX_INLINED_NODES or depths[main] > MAX_CALL_DEPTH:
        raise ModelError(
            f"the model's local functions go beyond the limits of {MAX_INLINED_NODES} nodes when "
            f"inlined and {MAX_CALL_DEPTH} nested calls. Export it with a Loop for what repeats."
        )
    for function in functions.values():
        _adopt_opsets(function, model)
    _share_constants(model)
    defaults = {key: f.attribute_proto for key, f in functions.items() if f.attribute_proto}
    try:
        # The inliner ignores default attributes. Which ones a call lacks shows only once its
        # caller has been inlined, so they are filled in level by level.
        for depth in range(depths[main] - 1, -1, -1) if defaults else ():
            for node in _all_nodes(model.graph.node):
                given = {attribute.name for attribute in node.attribute}
                own = defaults.get((node.domain, node.op_type, node.overload), ())
                node.attribute.extend(each for each in own if each.name not in given)
            level = [key[:2] for key in functions if depths[key] == depth]
            model = onnx.inliner.inline_selected_functions(model, level)
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot inline the local functions ({error}). {_DAMAGED}") from None


def _settle_tensor(tensor: TensorProto, folder: DataFolder) -> None:
    storage = storage_of(tensor, folder)
    if tensor.data_location == TensorProto.EXTERNAL:
        tensor.raw_data = b"".join(storage.chunks())
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _settle_attribute(attribute: AttributeProto, folder: DataFolder, depth: int) -> list[str]:
    if attribute.HasField("t"):
        _settle_tensor(attribute.t, folder)
    if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
        tensor = onnx.numpy_helper.from_array(dense(attribute.sparse_tensor, folder))
        attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
    outer: list[str] = []
    for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
        for tensor in graph.initializer:
            _settle_tensor(tensor, folder)
        for sparse in graph.sparse_initializer:
            array = dense(sparse, folder)
            graph.initializer.append(onnx.numpy_helper.from_array(array, sparse.values.name))
        del graph.sparse_initializer[:]
        outer += settle(graph, folder, depth + 1)
    return outer


def _require_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise ModelError(f"the model gives the name {name!r} to two values. {_DAMAGED}")


def settle(graph: GraphProto, folder: DataFolder, depth: int = 0) -> set[str]:
    """Check a graph and its subgraphs, sort their nodes, and return the outer names they read."""
    if depth > MAX_NESTING:
        raise ModelError(
            f"the model's subgraphs are nested deeper than the limit of {MAX_NESTING}. "
            "Export it with flatter control flow."
        )
    inputs, stored = [each.name for each in graph.input], [each.name for each in graph.initializer]
    _require_distinct(inputs)
    _require_distinct(stored)
    defined = {"", *inputs, *stored}
    # What is read before it is defined comes from outside, or from a later node.
    early: set[str] = set()
    captured: dict[int, list[str]] = {}
    texts = [each.name for each in graph.output]
    for position, node in enumerate(graph.node):
        reads = node.input[:]
        texts += node.name, node.op_type, node.domain
        for attribute in node.attribute:
            texts.append(attribute.name)
            if attribute.type not in _PLAIN:
                outer = _settle_attribute(attribute, folder, depth)
                captured.setdefault(position, []).extend(outer)
                reads += outer
        if not defined.issuperset(reads):
            early.update(set(reads) - defined)
        for name in node.output[:]:
            if name and name in defined:
                _require_distinct([name, name])
            defined.add(name)
    # Protobuf hands out bytes for a string that is not UTF-8.
    if set(map(type, (*texts, *defined, *early))) != {str}:
        raise ModelError(f"a name in the model is not valid UTF-8. {_DAMAGED}")
    if not early.isdisjoint(defined):
        _sort(graph, captured)
    return early.union(each.name for each in graph.output) - defined


def _sort(graph: GraphProto, captured: dict[int, list[str]]) -> None:
    """Order the nodes so that each follows those it reads, and otherwise keeps its place."""
    nodes = list(graph.node)
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    sorter = graphlib.TopologicalSorter(
        {
            i: [makers[name] for name in (*node.input, *captured.get(i, ())) if name in makers]
            for i, node in enumerate(nodes)
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [repr(nodes[i].name or nodes[i].output[0]) for i in error.args[1][:8]]
        raise ModelError(f"the model has a cycle: {' -> '.join(names)}. {_DAMAGED}") from None
    ready: list[int] = []
    ordered = GraphProto()
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        i = heapq.heappop(ready)
        ordered.node.add().CopyFrom(nodes[i])
        sorter.done(i)
    del graph.node[:]
    graph.MergeFrom(ordered)
