"""Moving a step's random generators on, so that a resumed run does not draw the same again.

ONNX Runtime starts each generator from its node's seed whenever it loads a file.
"""

import hashlib
from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, helper

from ..builder.importer.nodes import subgraphs_of
from ..builder.primitives.foreign import RANDOM_OPERATORS

# Most seeds are stored as float32, which holds whole numbers up to this.
_SEEDS = 2**24


def random_nodes(graph: GraphProto, in_body: bool = False) -> Iterator[tuple[NodeProto, bool]]:
    """Each node that draws random numbers, and whether it lies in an If or a Loop."""
    for node in graph.node:
        if node.op_type in RANDOM_OPERATORS:
            yield node, in_body
        for body in subgraphs_of(node):
            yield from random_nodes(body, True)


def reseeded(step: bytes, runs: int) -> bytes:
    """The serialized step, with seeds for a training in which it has run `runs` times."""
    model = ModelProto.FromString(step)
    for node, in_body in random_nodes(model.graph):
        old = next((attribute for attribute in node.attribute if attribute.name == "seed"), None)
        first = node.name if old is None else helper.get_attribute_value(old)
        seed = int.from_bytes(hashlib.sha256(f"{first} {runs}".encode()).digest()) % _SEEDS
        is_dropout = node.op_type == "Dropout"
        if is_dropout and old is not None and not in_body:
            # The CPU's kernel adds 1 to its seed for each run, so this is where it would be now.
            seed = (old.i + runs) % 2**63
        if old is not None:
            node.attribute.remove(old)
        node.attribute.append(helper.make_attribute("seed", seed if is_dropout else float(seed)))
    return bytes(model.SerializeToString())
