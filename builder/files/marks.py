"""Marks: how a file says that some of its nodes compute a function that ONNX has no operator for.

A mark is the metadata entry `onnxgrad.mark` on the ordinary node that gives the result, so no
engine notices it. Its JSON names the function, as in

    {"function": "Softplus", "attributes": {}, "operands": [0], "digest": "5f0c9a2e41b7d388"}

Tools rename values, so a mark holds no names. A walk back from the marked node numbers the values
that it meets, `operands` are numbers from that walk, and `digest` is a hash of the nodes up to
there. A mark whose nodes have been edited is dropped, and the nodes count as what they are. Without
`operands`, a mark describes its own node alone.
"""

import hashlib
import json
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto

from .conventions import CONSTANT_PREFIX, MARK_KEY
from .storage import Storage

# The functions that are no primitive. An If so marked equals its else branch, and a Loop declares
# only shapes that were proven.
PLAIN_BRANCH, PROVEN_LOOP, CUSTOM_GRADIENT = "PlainBranch", "ProvenLoop", "CustomGradient"


class Mark(NamedTuple):
    """A mark outside a file, where its operands are names."""

    function: str
    attributes: Mapping[str, Any] = {}
    operands: Sequence[Any] | None = None


def add_mark(node: NodeProto, mark: Mark, **more: str) -> None:
    node.metadata_props.add(key=MARK_KEY, value=json.dumps({**mark._asdict(), **more}))


def mark_of(node: NodeProto) -> Mark | None:
    texts = [entry.value for entry in node.metadata_props if entry.key == MARK_KEY]
    return Mark(**json.loads(texts[0])) if texts else None


def _taken_off(node: NodeProto) -> list[str]:
    entries = [entry for entry in node.metadata_props if entry.key == MARK_KEY]
    for entry in entries:
        node.metadata_props.remove(entry)
    return [entry.value for entry in entries]


def _nodes(graph: GraphProto, outer: ChainMap[str, NodeProto]) -> Iterator[tuple[NodeProto, Any]]:
    """Each node at any depth, and the node that makes each value in its scope."""
    makers = outer.new_child({name: node for node in graph.node for name in node.output})
    for node in graph.node:
        yield node, makers
        if node.op_type in ("If", "Loop", "Scan"):
            for attribute in node.attribute:
                yield from _nodes(attribute.g, makers)


def _described(
    marked: NodeProto,
    makers: Mapping[str, NodeProto],
    stored: Mapping[str, Storage],
    is_operand: Callable[[int, str], bool],
) -> tuple[str, list[str]]:
    """The digest of what lies between a node and its operands, and the values in their order."""
    digest, numbers, names, seen = hashlib.sha256(), dict[str, int](), list[str](), set[str]()

    def number(name: str) -> int:
        if name not in numbers:
            numbers[name] = len(names)
            names.append(name)
        return numbers[name]

    def visit(node: NodeProto) -> None:
        seen.update(node.output)
        ends = [[number(name) for name in side if name] for side in (node.input, node.output)]
        digest.update(repr((node.domain, node.op_type, ends)).encode())
        for attribute in node.attribute:
            if not attribute.HasField("g"):
                digest.update(attribute.SerializeToString())
                continue
            for inner in attribute.g.node:
                visit(inner)
            infos = [*attribute.g.input, *attribute.g.output]
            digest.update(repr([number(info.name) for info in infos]).encode())

    visit(marked)
    for position, name in enumerate(names):
        if not name or name in seen or is_operand(position, name):
            continue
        if name in stored and name.startswith(CONSTANT_PREFIX):
            digest.update(stored[name].array().tobytes())
        # A size may be read off any value that has it.
        elif name in makers and makers[name].op_type != "Shape":
            visit(makers[name])
    return digest.hexdigest()[:16], names


def _among(operands: Container[Any] | None) -> Callable[[int, str], bool]:
    return lambda number, name: operands is None or number in operands or name in operands


def seal(graph: GraphProto, stored: Mapping[str, Storage]) -> None:
    """Bring the marks that `add_mark` made into the form that they have in a file."""
    for node, makers in _nodes(graph, ChainMap()):
        if node.metadata_props and (mark := mark_of(node)):
            _taken_off(node)
            digest, names = _described(node, makers, stored, _among(mark.operands))
            # A function that ignores an operand has plain steps that need no mark.
            if set(names).issuperset(mark.operands or ()):
                numbers = mark.operands and list(map(names.index, mark.operands))
                add_mark(node, mark._replace(operands=numbers), digest=digest)


def unseal(graph: GraphProto, stored: Mapping[str, Storage], keep: bool = True) -> None:
    """Drop each mark that no longer fits its nodes, and name the operands of the others."""
    for node, makers in _nodes(graph, ChainMap()):
        found = _of_first_format(node) if node.op_type in ("If", "Loop") else None
        for text in _taken_off(node) if node.metadata_props else ():
            try:
                fields = json.loads(text)
                mark = Mark(str(fields["function"]), dict(fields["attributes"]), fields["operands"])
                digest, names = _described(node, makers, stored, _among(mark.operands))
                operands = mark.operands and [names[number] for number in mark.operands]
                found = mark._replace(operands=operands) if digest == fields["digest"] else found
            except (ValueError, TypeError, LookupError):
                continue
        if found and keep:
            add_mark(node, found)


def _of_first_format(node: NodeProto) -> Mark | None:
    """Version 0.1 marked a function by the name of a subgraph, in an If or a Loop of no steps."""
    for name in (attribute.g.name for attribute in node.attribute):
        if name == "onnxgrad.plain":
            return Mark(PLAIN_BRANCH)
        if isinstance(name, str) and name.startswith("onnxgrad.mark/"):
            return Mark(name.removeprefix("onnxgrad.mark/"), operands=node.input[3:])
    return None
