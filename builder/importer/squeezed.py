"""Outputs that come after a Squeeze without axes, as from PyTorch's `squeeze()`.

That also drops a dynamic batch whenever it is 1, so the rank is not known before run time. A loss
or a Jacobian needs one, and gets the rank that the output has for any other batch.
"""

from collections import ChainMap

from onnx import GraphProto, NodeProto

from .. import ops
from .. import primitives as P
from ..graph import Graph
from ..ir.node import originating
from ..ir.tensor import Tensor
from .nodes import Namespace, outer_names, subgraphs_of


def _operands(node: NodeProto) -> set[str]:
    return set(node.input).union(*map(outer_names, subgraphs_of(node)))


def _with_batch_kept(proto: GraphProto, namespace: Namespace) -> dict[str, Tensor]:
    """The values of unknown rank, built again as if no dynamic size were 1."""
    again: dict[str, Tensor] = {}
    inside = Namespace(ChainMap(again, namespace.values), namespace.opsets, namespace.hints)
    for node in proto.node:
        if all(namespace.values[name].has_rank for name in node.output if name):
            continue
        drops_all = node.op_type == "Squeeze" and not (node.attribute or any(node.input[1:]))
        if drops_all and (x := inside.lookup(node.input[0])).has_rank:
            again[node.output[0]] = ops.reshape(x, [size for size in x.shape if size != 1])
        elif not again.keys().isdisjoint(_operands(node)):
            inside.build([node])
    return again


def rank_squeezed_outputs(graph: Graph, proto: GraphProto, namespace: Namespace) -> None:
    """Give each such output that shape, if the file declares the same rank.

    Its elements are the model's own. Under its own name, export also writes the model's own shape.
    """
    ranks = {
        info.name: len(info.type.tensor_type.shape.dim)
        for info in proto.output
        if info.type.tensor_type.HasField("shape") and not namespace.lookup(info.name).has_rank
    }
    if not ranks:
        return
    again, inner = _with_batch_kept(proto, namespace), set().union(*map(_operands, proto.node))
    for name, rank in ranks.items():
        usual, own = again.get(name), graph._values[name]
        if name not in inner and usual is not None and usual.has_rank and usual.ndim == rank:
            with originating(own.node.origin):
                ranked = graph._values[name] = P.Identity(ops.reshape(own, usual.shape))
            ranked.name, graph._written_as[ranked] = name, own
