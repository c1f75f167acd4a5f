"""Where the numbers of each weight lie in a model's file."""

from collections.abc import Iterable

from onnx import ModelProto, TensorProto, helper

from ...builder.files.embedded import all_graphs, embedded_tensors
from ...builder.files.provenance import Notes
from .matching import MismatchError

# Before this version, a file has to list its initializers among its inputs.
_FIRST_WITH_PLAIN_INITIALIZERS = 4


def stored_tensors(model: ModelProto) -> dict[str, TensorProto]:
    """Initializers, Constant nodes and the weights of bodies, by their names in a loaded Graph."""
    embedded = {name: each.tensor for name, each in embedded_tensors(model.graph).items()}
    return embedded | {tensor.name: tensor for tensor in model.graph.initializer}


def stored_tensor(tensors: dict[str, TensorProto], name: str) -> TensorProto:
    if name not in tensors:
        raise MismatchError(f"it stores {name!r} as a sparse tensor, or in a local function")
    return tensors[name]


def add_initializer(model: ModelProto, name: str, like: TensorProto) -> TensorProto:
    tensor: TensorProto = model.graph.initializer.add()
    tensor.CopyFrom(like)
    tensor.name = name
    if model.ir_version < _FIRST_WITH_PLAIN_INITIALIZERS:
        model.graph.input.append(helper.make_tensor_value_info(name, like.data_type, like.dims))
    return tensor


def separate(
    model: ModelProto, tensors: dict[str, TensorProto], notes: Notes, aliases: Iterable[str]
) -> None:
    """Give each of these aliases a copy of the weight that the exporter merged it with."""
    makers = {n.output[0]: n for g in all_graphs(model.graph) for n in g.node if n.output}
    for alias in aliases:
        weight = notes.aliases[alias]
        tensors[alias] = add_initializer(model, alias, stored_tensor(tensors, weight))
        uses = notes.added.get(alias, ())
        if any(result not in makers for result in [result for result, _ in uses] or [alias]):
            raise MismatchError(f"it uses {weight!r} for {alias!r} too, in a local function")
        for result, position in uses:
            makers[result].input[position] = alias
        if not uses:
            model.graph.node.remove(makers[alias])
