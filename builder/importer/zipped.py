"""The output of a classifier that ends in a ZipMap: a list of dicts, from label to score."""

from onnx import GraphProto

from .. import primitives as P
from ..graph import Graph
from ..ir.node import originating


def unzip_outputs(graph: Graph, proto: GraphProto) -> None:
    """Let each such output stand for its scores. Under its own name, export writes the dicts."""
    outputs = {info.name for info in proto.output}
    for node in proto.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and len(node.input) == 1:
            for name in outputs.intersection(node.output):
                dicts = graph._values[name]
                with originating(dicts.node.origin):
                    scores = graph._values[name] = P.Identity(graph._values[node.input[0]])
                scores.name, graph._written_as[scores] = name, dicts
