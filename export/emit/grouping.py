"""Grouping each forward node's derivative into a local function, which Netron can expand."""

from collections import Counter

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from ...builder.files.conventions import FORWARD_KEY, ORDER_KEY
from .naming import UniqueNames, derivative_name
from .sites import reads

DOMAIN = "onnxgrad"

# An order, and the name of a forward node.
_Key = tuple[str, str]


def _key(node: NodeProto) -> _Key | None:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if not {ORDER_KEY, FORWARD_KEY} <= metadata.keys() or any(a.g.output for a in node.attribute):
        return None
    return metadata[ORDER_KEY], metadata[FORWARD_KEY]


def _partition(graph: GraphProto) -> list[list[NodeProto]]:
    """Runs of nodes with one key, in an order in which each run follows all that it reads.

    A derivative may feed another that feeds it in turn, so one key may need several runs.
    """
    nodes = list(graph.node)
    keys = [_key(node) or position for position, node in enumerate(nodes)]
    makers = {name: position for position, node in enumerate(nodes) for name in node.output}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    # For each key, the edges from other keys that are still to come.
    foreign: Counter[_Key | int] = Counter()
    for position, node in enumerate(nodes):
        for maker in sorted({makers[name] for name in reads(node) if name in makers}):
            readers[maker].append(position)
            waiting[position] += 1
            foreign[keys[position]] += keys[maker] != keys[position]
    ready: dict[_Key | int, list[int]] = {}
    for position, key in enumerate(keys):
        if not waiting[position]:
            ready.setdefault(key, []).append(position)
    whole = [key for key in reversed(ready) if not foreign[key]]
    runs = []
    while ready:
        key = whole.pop() if whole else next(iter(ready))
        run = ready[key]
        for position in run:
            for reader in readers[position]:
                other = keys[reader]
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready.setdefault(other, []).append(reader)
                if other != key:
                    foreign[other] -= 1
                    if not foreign[other]:
                        whole.append(other)
        runs.append([nodes[position] for position in sorted(ready.pop(key))])
    return runs


def group_derivatives(model: ModelProto) -> None:
    """Change the main graph in place. A derivative that is a single node stays as it is."""
    graph = model.graph
    runs = _partition(graph)
    run_of = {name: i for i, run in enumerate(runs) for node in run for name in node.output}
    shared = {output.name for output in graph.output}
    for i, run in enumerate(runs):
        shared.update(name for node in run for name in reads(node) if run_of.get(name) != i)
    grouped = GraphProto()
    function_names = UniqueNames(function.name for function in model.functions)
    node_names = UniqueNames(node.name for node in graph.node)
    infos = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
    hidden: set[str] = set()
    for i, run in enumerate(runs):
        key = _key(run[0])
        if key is None or len(run) == 1:
            grouped.node.extend(run)
            continue
        outer = [name for node in run for name in reads(node) if run_of.get(name) != i]
        made = [name for node in run for name in node.output if name]
        inputs, outputs = list(dict.fromkeys(outer)), [name for name in made if name in shared]
        hidden.update(set(made) - shared)
        order, forward = key
        # Netron titles a call with what follows the last dot, and ONNX Runtime splits at colons.
        title = forward.strip("/").replace(".", "_").replace(":", "_")
        name = function_names.claim(f"grad{order}({title})")
        domains = {"", *(node.domain for node in run)}
        opsets = [each for each in model.opset_import if each.domain in domains]
        model.functions.append(
            FunctionProto(
                name=name,
                domain=DOMAIN,
                input=inputs,
                output=outputs,
                node=run,
                opset_import=opsets,
            )
        )
        model.functions[-1].value_info.extend(infos[n] for n in (*inputs, *made) if n in infos)
        call = grouped.node.add(op_type=name, domain=DOMAIN, input=inputs, output=outputs)
        call.name = node_names.claim(derivative_name(order, forward))
        call.metadata_props.extend(run[0].metadata_props)
    grouped.value_info.extend(info for info in graph.value_info if info.name not in hidden)
    del graph.node[:], graph.value_info[:]
    graph.MergeFrom(grouped)
    if model.functions and all(each.domain != DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
