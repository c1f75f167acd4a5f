"""Loading a model as a Graph.

Local functions are inlined, the nodes are sorted, and each is decomposed into primitives by its
operator's importer. On the way, two sizes of the inputs may turn out to be one (`size_names.py`).
The nodes so far were built on two sizes, so the Graph is then built again from the start.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, TypeProto

from .. import ops
from .. import primitives as P
from ..dtypes import CONTAINER, FLOAT32, FLOAT64, DType, as_dtype, from_onnx_type
from ..errors import DTypeError, ModelError
from ..files.conventions import CONSTANT_PREFIX, NOT_SIZE_NAMES, PRODUCER
from ..files.description import description_of, structure_digest
from ..files.embedded import lift_weights
from ..files.marks import unseal
from ..files.provenance import Notes, read_notes, uses_of
from ..files.reading import Source, read
from ..files.reclaiming import collecting_seldom
from ..files.storage import Storage
from ..files.structure import inline_functions, settle
from ..graph import File, Graph
from ..ir.node import originating
from ..ir.tensor import UnknownShape
from ..ir.values import recording_reads, sizes_tensor
from ..precision import redeclare, retype
from .nodes import Namespace, outer_names, subgraphs_of
from .size_names import SizeNames, with_shapes
from .squeezed import rank_squeezed_outputs
from .zipped import unzip_outputs

OLDEST_OPSET = 7


def _declared_dims(declared: TypeProto) -> list[int | str | None] | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in NOT_SIZE_NAMES or not isinstance(dim.dim_param, str)
        else dim.dim_param
        for dim in declared.tensor_type.shape.dim
    ]


def _opsets(model: ModelProto) -> dict[str, int]:
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    if not opsets:
        raise ModelError(
            "the model names no opset, so it is truncated or damaged. Export or download it again."
        )
    # ONNX Runtime takes its own operators without an import, and its optimizer writes such files.
    opsets.setdefault("com.microsoft", 1)
    version, newest = opsets.setdefault("", P.BASE_OPSET), onnx.defs.onnx_opset_version()
    if version < OLDEST_OPSET:
        raise ModelError(
            f"the model has opset {version}, and the oldest that onnxgrad reads is {OLDEST_OPSET}. "
            "Upgrade it with onnx.version_converter."
        )
    if version > newest:
        raise ModelError(
            f"the model has opset {version}, and the installed onnx package knows up to {newest}. "
            "Upgrade onnx, or export the model at a lower opset."
        )
    if not all(isinstance(domain, str) and 0 < each < 2**31 for domain, each in opsets.items()):
        raise ModelError(f"the model's list of opsets, {opsets}, is damaged. Export it again.")
    return opsets


def load(
    source: Source,
    *,
    straight_through: bool = False,
    dtype: DTypeLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    marks: bool = True,
) -> Graph:
    """Read a model of opset 7 or later.

    External data stays in its files, which must not change while the Graph is in use.

    Args:
        source: A path, bytes or a ModelProto.
        straight_through: Lets derivatives pass quantised activations as if they were not rounded.
        dtype: "float64" or "float32", for all float inputs, weights and values. By default each
            keeps the dtype that it has in the file.
        shapes: By name, the shapes of inputs whose dynamic sizes are to be fixed.
        marks: If false, ignore what onnxgrad noted in a file that it wrote, such as the places of
            `stop_gradient` and `custom_gradient`, and differentiate the operators as they stand.

    Returns:
        A Graph, in which `g[name]` is any input, weight, intermediate value or output.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> g = og.load(og.to_onnx({"y": og.tanh(x)}), dtype="float64")
        >>> print(g["x"].dtype, g["y"].dtype)
        float64 float64
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if wanted is not None and wanted not in (FLOAT32, FLOAT64):
        raise DTypeError(
            f"a model loads in its own dtypes, float32 or float64, not in {wanted}. Leave dtype "
            "out, or pass one of those."
        )
    with collecting_seldom(), recording_reads(), P.straight_through(straight_through):
        model, weights, folder = read(source)
        _opsets(model)
        if model.functions:
            model = inline_functions(model)
        lifted = lift_weights(model.graph, weights, folder)
        settle(model.graph, folder)
        notes = read_notes(model.graph, weights)
        unseal(model.graph, weights, keep=marks)
        fed = (info for info in model.graph.input if info.name not in weights)
        declared = {info.name: _declared_dims(info.type) for info in fed}
        names = SizeNames(with_shapes(declared, shapes or {}), bind=model.producer_name == PRODUCER)
        own = {} if wanted is None else redeclare(model.graph, weights, wanted)
        while (graph := _build(model, weights, names, own, wanted, notes)) is None:
            pass
        path = folder.origin.path.absolute() if folder.origin else None
        uses = uses_of(model.graph, {*weights, *notes.aliases})
        graph._file = File(model.producer_name, path, lifted, notes, uses)
        return graph


def _build(
    model: ModelProto,
    stored: Mapping[str, Storage],
    names: SizeNames,
    own_dtypes: Mapping[str, DType],
    wanted: DType | None,
    notes: Notes,
) -> Graph | None:
    """None if it turns out that more sizes are to be joined."""
    graph, proto = Graph(), model.graph
    graph._description, graph._structure = (
        description_of(model),
        structure_digest(proto, notes.aliases),
    )
    for info in proto.input:
        if info.name in stored:
            continue
        if not info.type.WhichOneof("value"):
            raise ModelError(
                f"the input {info.name!r} has no type. Declare one, or export the model again."
            )
        if info.type.HasField("tensor_type"):
            dtype = from_onnx_type(info.type.tensor_type.elem_type)
            graph._add_input(info.name, dtype, names.dims_of(info.name))
        else:
            graph._add_input(info.name, CONTAINER, info.type)
    values: dict[str, Any] = graph._values
    for name, storage in stored.items():
        if name.startswith(CONSTANT_PREFIX):
            values[name] = P.Constant(storage=storage)
        else:
            graph._add_weight(name, storage)
    values.update({name: ops.astype(values[name], own) for name, own in own_dtypes.items()})
    hints = {info.name: info.type for info in (*proto.value_info, *proto.output)}
    namespace = Namespace(values, _opsets(model), hints)
    namespace.add_nodes(proto.node, names)
    if names.are_stale:
        return None
    if wanted is not None:
        retype(values, wanted)
    rank_squeezed_outputs(graph, proto, namespace)
    graph._joined_axes = names.joined()
    if graph._joined_axes:
        _keep_measured_inputs(graph, proto)
    unzip_outputs(graph, proto)
    for tensor in values.values():
        tensor.graph = graph
    for info in proto.output:
        output = graph._outputs[info.name] = namespace.lookup(info.name)
        if isinstance(output.dims, UnknownShape) and output.dims.declared is None:
            output.dims.declared = info.type
    return graph


def _keep_measured_inputs(graph: Graph, proto: GraphProto) -> None:
    """Make each output rest on the joined inputs of which it reads only the shape.

    Their sizes are read off another input, so nothing else would tell export to compare them.
    """
    joined = {name for group in graph._joined_axes for name, _ in group}
    reached = {name: {name} for name in joined}
    read = dict(reached)
    inner: set[str] = set()
    for node in proto.node:
        operands = set(node.input).union(*map(outer_names, subgraphs_of(node)))
        inner |= operands
        for table in (reached,) if node.op_type in ("Shape", "Size") else (reached, read):
            sources = set().union(*(table.get(name, ()) for name in operands))
            table.update(dict.fromkeys(node.output, sources))
    for name in {info.name for info in proto.output} - inner:
        measured, y = reached.get(name, set()) - read.get(name, set()), graph._values.get(name)
        if measured and y is not None and y.has_rank:
            premises = tuple(graph.inputs[each] for each in sorted(measured))
            with originating(y.node.origin):
                graph._values[name] = P.Assume(y, sizes_tensor(y.shape, premises=premises))
            graph._values[name].name, y.name = name, None
