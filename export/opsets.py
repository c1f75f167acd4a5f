"""Choosing the one opset of a file whose nodes may come from models of several.

A newer opset is not a superset: some operators change their meaning, and others lose their kernel
in ONNX Runtime. So each node that is kept in its ONNX form is written at the lowest version that
means the same, and a fused operator that still does not fit is decomposed.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.defs import OpSchema

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import CONTAINER, DType, to_onnx_type
from ..builder.errors import ModelError
from ..builder.ir.node import Node
from ..builder.limits import NEWEST_OPSET

# The versions from which these mean something else, with the same attributes and inputs.
_REDEFINED = {
    "Attention": (24, 25),
    "DFT": (20,),
    "GridSample": (20,),
    "GroupNormalization": (21,),
    "HammingWindow": (29,),
    "MeanVarianceNormalization": (29,),
}
# The versions that brought a new value of an attribute.
_NEW_VALUES: dict[tuple[str, int], tuple[str, Any]] = {
    ("Pad", 19): ("mode", "wrap"),
    ("Resize", 19): ("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("Mod", 28): ("fmod", 0),
    ("ScatterElements", 29): ("reduction", "mean"),
    ("ScatterND", 29): ("reduction", "mean"),
}
# ONNX Runtime 1.32 has no kernel for these after opset 21.
_LOST_AT_22 = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
    | {"Multinomial", "RoiAlign", "MaxRoiPool", "GlobalLpPool"}
)
# After this one it has no QuantizeLinear, so no fused operator may ask for more.
_LAST_COMPLETE = 27

# The dtype of an input or an output, and its rank if that is known.
_Type = tuple[DType, int | None]


class Versioned(NamedTuple):
    """A node's form, and the first and last opset of its domain at which it may be written."""

    form: P.Form
    first: int
    last: int


def _takes(schema: OpSchema, form: P.Form, types: tuple[_Type, ...]) -> bool:
    """Whether the schema allows the node's inputs and outputs."""
    formals: list[OpSchema.FormalParameter] = []
    for own, slots, most in (
        (schema.inputs, form.inputs, schema.max_input),
        (schema.outputs, form.outputs, schema.max_output),
    ):
        if any(slots[most:]):
            return False
        formals += [own[min(i, len(own) - 1)] for i in compress(range(len(slots)), slots)]
    bound: dict[str, DType] = {}
    for formal, (dtype, _) in zip(formals, types, strict=True):
        if dtype != CONTAINER:
            name = f"tensor({TensorProto.DataType.Name(to_onnx_type(dtype)).lower()})"
            is_alike = bound.setdefault(formal.type_str, dtype) == dtype
            if name not in formal.types or (formal.is_homogeneous and not is_alike):
                return False
    return True


def _earlier(form: P.Form, types: tuple[_Type, ...]) -> P.Form | None:
    """The node at the version before its own, if it means the same there."""
    schema: Any = form.schema()
    version, values = schema.since_version, form.attribute_values()
    if not P.BASE_OPSET < version <= NEWEST_OPSET or version in _REDEFINED.get(form.op_type, ()):
        return None
    older = replace(form, opset=version - 1).schema()
    if older is None or not _takes(older, form, types):
        return None
    if (form.op_type, version) == ("Gemm", 29) and types[0][1] != 2:
        return None
    if (form.op_type, version) in _NEW_VALUES:
        name, new = _NEW_VALUES[form.op_type, version]
        if np.array_equal(values.get(name, _default(schema, name)), new):
            return None
    added = values.keys() - older.attributes.keys()
    if not all(np.array_equal(values[name], _default(schema, name)) for name in added):
        return None
    kept = ops.serialized(each for each in form.attribute_protos() if each.name not in added)
    return replace(form, opset=version - 1, attributes=kept)


def _default(schema: OpSchema, name: str) -> Any:
    value = schema.attributes[name].default_value if name in schema.attributes else None
    return P.attribute_value(value) if value is not None and value.type else None


@functools.lru_cache(maxsize=1024)
def _versioned(form: P.Form, types: tuple[_Type, ...]) -> Versioned:
    # The nodes of a subgraph that is kept as it came were written for the model's own opset.
    if (
        form.domain
        or form.schema() is None
        or any(a.HasField("g") for a in form.attribute_protos())
    ):
        return Versioned(form, form.opset, max(form.opset, NEWEST_OPSET))
    while (earlier := _earlier(form, types)) is not None:
        form = earlier
    schema: Any = form.schema()
    first = max(schema.since_version, P.BASE_OPSET)
    # Only the axis of DFT has moved, and its two defaults agree at the rank that we write.
    is_unchanged = form.op_type == "DFT" and not form.attributes and types[0][1] == 3
    ends = [*(() if is_unchanged else _REDEFINED.get(form.op_type, ()))]
    ends += [22] if form.op_type in _LOST_AT_22 else []
    last = min((end - 1 for end in ends if end > first), default=max(form.opset, NEWEST_OPSET))
    return Versioned(form, first, last)


def versioned(node: Node) -> Versioned:
    """How a node that has an ONNX form is written, and at which opsets."""
    form: P.Form = node.attrs["form"]
    tensors = (*node.inputs[: sum(form.inputs)], *node.outputs)
    return _versioned(form, tuple((t.dtype, t.ndim if t.has_rank else None) for t in tensors))


def _with_forms(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op in (P.Onnx, P.Fused) and not node.attrs["form"].domain:
            yield node
        for body in P.bodies_of(node):
            yield from _with_forms(body.nodes)


def highest_opset(nodes: Iterable[Node]) -> int:
    """The opset that a file of these nodes may reach. It keeps the Fused ones that exist there."""
    found = [(node.op, versioned(node)) for node in _with_forms(nodes)]
    needed = max((each.first for op, each in found if op is P.Onnx), default=P.BASE_OPSET)
    return max(needed, min([_LAST_COMPLETE, *(each.last for _, each in found)]))


def common_opsets(written: Iterable[Versioned]) -> dict[str, int]:
    """For each domain, the lowest version that has all of these nodes."""
    newest = {"": Versioned(P.Form("Identity", "", 0, (), (), ()), P.BASE_OPSET, NEWEST_OPSET)}
    listed = list(written)
    for each in listed:
        if each.first >= newest.get(each.form.domain, each).first:
            newest[each.form.domain] = each
    needed = newest[""]
    for form, _, last in listed:
        if not form.domain and last < min(needed.first, NEWEST_OPSET):
            raise ModelError(
                f"cannot write {form.op_type} and {needed.form.op_type} in one file. "
                f"{needed.form.op_type} needs opset {needed.first} here, and after opset {last} "
                f"{form.op_type} means something else or has no kernel in ONNX Runtime. Compute "
                "one of them in a file of its own, and feed its result to the other."
            )
    return {domain: each.first for domain, each in newest.items()}
