"""Reading back from a file where each node comes from: its order, forward node and module."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from ...builder.files.conventions import FORWARD_KEY, ORDER_KEY

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


class Site(NamedTuple):
    # Of the derivative that the node belongs to, or 0.
    order: int
    # The name of the model's own node that it stands for, or is a derivative of.
    forward: str
    # The modules around that node, from the outermost, as in ("layer1", "layer1.0").
    modules: tuple[str, ...]

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, each followed by those in its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested_nodes(body.node)


def reads(node: NodeProto) -> list[str]:
    """The values that a node uses, each once. Those that its bodies capture come last."""
    names = list(node.input)
    for body in bodies(node):
        names += captures(body)
    return [name for name in dict.fromkeys(names) if name]


def captures(body: GraphProto) -> list[str]:
    own = {each.name for each in body.input} | {each.name for each in body.initializer}
    own.update(name for node in body.node for name in node.output)
    used = [*(name for node in body.node for name in reads(node)), *(o.name for o in body.output)]
    return [name for name in dict.fromkeys(used) if name not in own]


def _metadata(node: NodeProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in node.metadata_props}


def _modules_in_name(name: str) -> Iterator[str]:
    path = last = ""
    for scope in filter(None, name.split("/")[:-1]):
        # PyTorch's legacy exporter writes the first member of a Sequential as /net/net.0.
        repeats = last and scope.startswith(f"{last}.")
        path, last = f"{path}.{scope[len(last) + 1 :] if repeats else scope}".lstrip("."), scope
        yield path


class Sites:
    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in nested_nodes(graph.node)}

    def of(self, node: NodeProto) -> Site:
        metadata = _metadata(node)
        order = metadata.get(ORDER_KEY, "")
        if order.isdecimal() and len(order) < 3:
            forward = metadata.get(FORWARD_KEY, node.name)
            return Site(int(order), forward, self.modules(forward))
        # Export calls the nodes that it writes for `act` by names such as `act/Shape`.
        parent = node.name.rpartition("/")[0]
        forward = parent if parent and parent in self.nodes else node.name
        return Site(0, forward, self.modules(forward))

    def modules(self, forward: str) -> tuple[str, ...]:
        noted = _metadata(self.nodes[forward]).get(_TORCH_SCOPES) if forward in self.nodes else None
        if noted is None:
            return tuple(_modules_in_name(forward))
        # The last scope is the operator's own.
        return tuple(filter(None, re.findall(r"'([^']*)'", noted)[:-1]))
