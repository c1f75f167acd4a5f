"""What a model says of itself and of its parts, which export writes back."""

import hashlib
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from ..dtypes import to_onnx_type
from .conventions import DECLARED_WEIGHT, FORWARD_KEY, MARK_KEY, ORDER_KEY
from .storage import Storage


def _copy_notes(source: Any, target: Any, *more: str) -> None:
    # Protobuf hands out bytes for a string that is not UTF-8, and does not take them back.
    for field in ("doc_string", *more):
        if (value := getattr(source, field)) and not isinstance(value, bytes):
            setattr(target, field, value)
    # The checker refuses a key that repeats.
    entries = {entry.key: entry for entry in source.metadata_props}
    ours = ORDER_KEY, FORWARD_KEY, MARK_KEY
    target.metadata_props.extend(entry for key, entry in entries.items() if key not in ours)


def _copy_value_notes(source: ValueInfoProto, target: ValueInfoProto) -> None:
    _copy_notes(source, target)
    sources, targets = source.type.tensor_type.shape.dim, target.type.tensor_type.shape.dim
    pairs: list[tuple[Any, Any]] = [(source.type, target.type)]
    if len(sources) == len(targets):
        pairs += zip(sources, targets, strict=True)
    for old, new in pairs:
        if old.denotation and isinstance(old.denotation, str):
            new.denotation = old.denotation


def _copy_header(source: ModelProto, target: ModelProto) -> None:
    _copy_notes(source, target, "model_version", "domain")
    _copy_notes(source.graph, target.graph, "name")


def _ends(model: ModelProto) -> Iterable[ValueInfoProto]:
    return [*model.graph.input, *model.graph.output]


def description_of(model: ModelProto) -> ModelProto:
    """A model with no nodes: only the texts, the version, and the values that are described."""
    description = ModelProto()
    _copy_header(model, description)
    inner = (v for v in model.graph.value_info if v.metadata_props or v.doc_string)
    description.graph.value_info.extend([*inner, *_ends(model)])
    return description


def declared_weights(description: ModelProto | None) -> set[str]:
    """The names of the weights that a user has made, in this Graph or in one that was saved."""
    values = description.graph.value_info if description else ()
    return {info.name for info in values if info.doc_string == DECLARED_WEIGHT}


def structure_digest(graph: GraphProto, aliases: Container[str]) -> str:
    """Of the nodes: what they compute, from which values, and with which attributes.

    Those that make `aliases` do not count, since training puts weights in their place.
    """
    digest = hashlib.sha256()
    for node in graph.node:
        if node.op_type != "Identity" or not any(name in aliases for name in node.output):
            digest.update(node.SerializeToString())
    return digest.hexdigest()[:24]


def describe(
    model: ModelProto,
    initializers: Mapping[str, Storage],
    description: ModelProto,
    reused: Collection[str],
) -> None:
    """Write a description into `model`, in which the names in `reused` mean something else."""
    _copy_header(description, model)
    described = {v.name: v for v in description.graph.value_info if v.name not in reused}
    for name, storage in initializers.items():
        if name in described and (described[name].metadata_props or described[name].doc_string):
            declared = helper.make_tensor_type_proto(to_onnx_type(storage.dtype), storage.shape)
            model.graph.value_info.add(name=name, type=declared)
    has_inner = not described.keys() <= {info.name for info in _ends(model)}
    for info in (*_ends(model), *(model.graph.value_info if has_inner else ())):
        if info.name in described:
            _copy_value_notes(described[info.name], info)


def notes_of(node: NodeProto) -> bytes:
    """The node's description and metadata, serialized, to be merged into another node."""
    notes = NodeProto()
    _copy_notes(node, notes)
    return bytes(notes.SerializeToString())
