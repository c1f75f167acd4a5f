"""Loading a model as a Graph."""

import os
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import ModelProto, TypeProto

from .. import primitives as P
from ..conventions import CONSTANT_PREFIX
from ..dtypes import CONTAINER, from_onnx_type
from ..errors import ModelError
from ..graph import Graph
from ..node import bulk_allocation
from ..storage import ProtoStorage
from ..tensor import UnknownShape
from .nodes import Namespace

OLDEST_OPSET = 7
# Converters write these for sizes that have no name, so two of them need not be equal.
_NOT_NAMES = frozenset({"", "?", "None", "none", "null", "-1", "*", "unknown"})


def _read(source: str | os.PathLike[str] | bytes | ModelProto) -> ModelProto:
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
        return model
    if isinstance(source, bytes):
        return ModelProto.FromString(source)
    return onnx.load(Path(source))


def _declared_dims(declared: TypeProto) -> list[int | str | None] | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in _NOT_NAMES
        else dim.dim_param
        for dim in declared.tensor_type.shape.dim
    ]


def _opsets(model: ModelProto) -> dict[str, int]:
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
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
    return opsets


def load(source: str | os.PathLike[str] | bytes | ModelProto) -> Graph:
    """The Graph of a model of opset 7 or later, given as a path, bytes or a ModelProto."""
    model = _read(source)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    with bulk_allocation():
        return _build(model)


def _build(model: ModelProto) -> Graph:
    graph, proto = Graph(), model.graph
    graph._metadata.update((entry.key, entry.value) for entry in model.metadata_props)
    stored = {initializer.name for initializer in proto.initializer}
    for info in proto.input:
        if info.name in stored:
            continue
        if info.type.HasField("tensor_type"):
            dtype = from_onnx_type(info.type.tensor_type.elem_type)
            graph._add_input(info.name, dtype, _declared_dims(info.type))
        else:
            graph._add_input(info.name, CONTAINER, info.type)
    values: dict[str, Any] = graph._values
    for initializer in proto.initializer:
        if initializer.name.startswith(CONSTANT_PREFIX):
            values[initializer.name] = P.Constant(storage=ProtoStorage(initializer))
        else:
            graph._add_weight(initializer.name, ProtoStorage(initializer))
    hints = {info.name: info.type for info in (*proto.value_info, *proto.output)}
    namespace = Namespace(values, _opsets(model), hints)
    namespace.add_nodes(proto.node)
    for tensor in values.values():
        tensor.graph = graph
    for info in proto.output:
        output = graph._outputs[info.name] = namespace.lookup(info.name)
        if isinstance(output.dims, UnknownShape) and output.dims.declared is None:
            output.dims.declared = info.type
    return graph
