"""Nodes that are kept in their ONNX form.

An `Onnx` node is an operator that has no decomposition, and whose shapes come from onnx's own
inference. A `Fused` node holds an operator such as Gemm beside its decomposition. Derivatives go
through the decomposition, and export writes the operator unless a derivative needs a value from
inside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, TypeProto, helper, numpy_helper, shape_inference

from ..dtypes import CONTAINER, FLOAT32, DType, from_onnx_type, is_float, to_onnx_type
from ..errors import ShapeError, UnknownRankError
from ..files.storage import ProtoStorage
from ..ir.node import Node, Primitive, Signature, Tensors
from ..ir.sizes import Dim, leaves_of
from ..ir.tensor import Tensor, UnknownShape
from ..ir.values import Sizes, known_array
from ..ir.walk import ancestors

BASE_OPSET = 18

RANDOM_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial", "Dropout"}
)


class UserRule(NamedTuple):
    jvp: Callable[..., Any]
    # (*inputs, **attributes) to a Signature for each output.
    signatures: Callable[..., Sequence[Signature]] | None


# What users have registered with og.jvp_rule, by domain and name.
USER_RULES: dict[tuple[str, str], UserRule] = {}


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return ProtoStorage(value).array()
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return tuple(item.decode(errors="replace") for item in value)
    return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class Form:
    """An ONNX node without its names."""

    op_type: str
    domain: str
    # The version of the domain that the node is written for.
    opset: int
    # Serialized AttributeProtos, so that forms compare and hash.
    attributes: tuple[bytes, ...]
    # Which of the optional inputs and outputs are present.
    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]
    # Why the node has no derivative. None means that its derivative is zero.
    obstacle: str | None = None
    # For each present output, the type that its file declares, where ONNX cannot infer one.
    hints: tuple[TypeProto | None, ...] = field(default=(), compare=False)
    # Whether the only obstacle is that too little is known of an input, which may yet be stated.
    awaits_types: bool = False

    def schema(self) -> onnx.defs.OpSchema | None:
        try:
            return onnx.defs.get_schema(self.op_type, self.opset, self.domain)
        except onnx.defs.SchemaError:
            return None

    def attribute_protos(self) -> list[AttributeProto]:
        return [AttributeProto.FromString(each) for each in self.attributes]

    def attribute_values(self) -> dict[str, Any]:
        return {each.name: attribute_value(each) for each in self.attribute_protos()}

    @property
    def user_rule(self) -> UserRule | None:
        """The rule that a user gave, which counts only where there is no other derivative."""
        return None if self.obstacle is None else USER_RULES.get((self.domain, self.op_type))

    def spread(self, present: Any, slots: tuple[bool, ...], absent: Any) -> list[Any]:
        """Put the present inputs or outputs in their positions."""
        items = iter(present)
        return [next(items) if slot else absent for slot in slots]

    @property
    def is_random(self) -> bool:
        return self.op_type in RANDOM_OPERATORS

    @property
    def is_pure(self) -> bool:
        """Whether two such nodes on the same inputs are known to give the same outputs."""
        return not self.is_random and (self.obstacle is None or self.schema() is not None)


def type_proto(tensor: Tensor, labels: dict[Dim, str]) -> TypeProto:
    """The tensor's type, with a label from `labels`, or a new one, for each symbolic size."""
    dims = tensor.dims
    if isinstance(dims, UnknownShape):
        if tensor.dtype == CONTAINER:
            return dims.declared or TypeProto()
        return helper.make_tensor_type_proto(to_onnx_type(tensor.dtype), None)
    shape = [n if isinstance(n, int) else labels.setdefault(n, f"n{len(labels)}") for n in dims]
    return helper.make_tensor_type_proto(to_onnx_type(tensor.dtype), shape)


def _inferred(inputs: Tensors, form: Form, labels: dict[Dim, str]) -> dict[str, TypeProto]:
    schema = form.schema()
    if schema is None:
        return {}
    names = [f"in{i}" for i in range(len(inputs))]
    outputs = [f"out{i}" for i in range(sum(form.outputs))]
    node = helper.make_node(
        form.op_type,
        form.spread(names, form.inputs, ""),
        form.spread(outputs, form.outputs, ""),
        domain=form.domain,
    )
    node.attribute.extend(form.attribute_protos())
    types = {name: type_proto(t, labels) for name, t in zip(names, inputs, strict=True)}
    for name, tensor in zip(names, inputs, strict=True):
        if tensor.dtype == CONTAINER:
            types[name] = without_sizes(types[name])
    data = {}
    for name, tensor in zip(names, inputs, strict=True):
        may_set_shape = tensor.has_rank and tensor.ndim < 2
        array = known_array(tensor) if may_set_shape else None
        if array is not None:
            data[name] = numpy_helper.from_array(array)
    opsets = [helper.make_opsetid(form.domain, form.opset)]
    try:
        return shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        if form.hints:
            return {}
        raise ShapeError(f"{form.op_type} does not accept {list(inputs)}: {error}") from None


def without_sizes(container: TypeProto, keep_rank: bool = True) -> TypeProto:
    """The type of a sequence or an optional, with nothing claimed of the sizes of its tensors."""
    result = inner = TypeProto.FromString(container.SerializeToString())
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        for dim in inner.tensor_type.shape.dim:
            dim.Clear()
        if not keep_rank:
            inner.tensor_type.ClearField("shape")
    return result


def _signature(found: TypeProto, sizes: dict[str, Dim], trusted: bool, guess: DType) -> Signature:
    if not found.HasField("tensor_type"):
        return (CONTAINER, without_sizes(found)) if found.WhichOneof("value") else (guess, None)
    tensor = found.tensor_type
    dtype = from_onnx_type(tensor.elem_type) if tensor.elem_type else guess
    if not tensor.HasField("shape"):
        return dtype, None
    return dtype, [
        None
        if not trusted
        else dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else sizes.get(dim.dim_param)
        for dim in tensor.shape.dim
    ]


def stated_signatures(form: Form, inputs: Sequence[Tensor]) -> list[Signature] | None:
    """What the user's rule says of the outputs that are present, if it can tell."""
    rule = form.user_rule
    if rule is None or rule.signatures is None:
        return None
    try:
        stated = rule.signatures(*form.spread(inputs, form.inputs, None), **form.attribute_values())
    except UnknownRankError:
        return None
    if any(form.outputs[len(stated) :]):
        raise ShapeError(
            f"{form.op_type} has {len(form.outputs)} outputs here, and `shapes` of its rule states "
            f"{len(stated)}. Return one entry for each output."
        )
    return list(compress(stated, form.outputs))


def _onnx_signature(*inputs: Tensor, form: Form) -> list[Signature]:
    stated = stated_signatures(form, inputs)
    if stated is not None:
        return stated
    labels: dict[Dim, str] = {}
    inferred = _inferred(inputs, form, labels)
    sizes = {label: size for size, label in labels.items()}
    guess = next((t.dtype for t in inputs if is_float(t.dtype)), FLOAT32)
    signatures = []
    for i in range(sum(form.outputs)):
        found = inferred.get(f"out{i}", TypeProto())
        hint = form.hints[i] if form.hints else None
        # A file's declarations are often stale, so only their dtype and rank are used, and only
        # where nothing else is known.
        if hint is not None and not found.WhichOneof("value"):
            signatures.append(_signature(hint, {}, False, guess))
        else:
            signatures.append(_signature(found, sizes, True, guess))
    return signatures


def fused_parts(node: Node) -> tuple[Tensors, Tensors]:
    """The original inputs of a Fused node, and the primitives' results for its outputs."""
    count = sum(node.attrs["form"].inputs)
    return node.inputs[:count], node.inputs[count:]


def fused_result(output: Tensor) -> Tensor:
    """The primitives' result for one output of a Fused node."""
    pairs = zip(output.node.outputs, fused_parts(output.node)[1], strict=True)
    return next(result for own, result in pairs if own is output)


def fused_interior(node: Node) -> list[Node]:
    """The nodes that state a Fused node in primitives."""
    inputs, results = fused_parts(node)
    shapes = (size for t in inputs if t.has_rank for size in t.shape)
    stop = {*inputs, *(leaf.tensor for leaf in leaves_of(shapes))}
    stop.update(t.dims.tensor for t in inputs if isinstance(t.dims, UnknownShape))
    return ancestors(results, stop, lambda inner: () if inner.op is Sizes else inner.inputs)


def _fused_signature(*inputs: Tensor, form: Form) -> list[Signature]:
    return [(result.dtype, result.dims) for result in inputs[sum(form.inputs) :]]


# An ONNX node with no equivalent in primitives.
Onnx = Primitive(
    "Onnx",
    _onnx_signature,
    differentiable=lambda node: () if node.attrs["form"].obstacle is None else node.inputs,
    multiple_results=True,
)
# An ONNX node beside its equivalent in primitives: Fused(*inputs, *equivalent results).
# Derivatives go through the equivalent; export writes the node unless they need its insides.
Fused = Primitive(
    "Fused", _fused_signature, differentiable=lambda n: fused_parts(n)[1], multiple_results=True
)
