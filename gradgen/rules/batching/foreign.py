"""Batching the nodes that are kept in their ONNX form, and custom gradients."""

from dataclasses import replace
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.errors import NotDifferentiableError
from ....builder.ir.node import Node, Tensors
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from ...registry import Tangents, batch_rule
from ...transforms.batch import Batching, broadcasting, item_of
from .tensors import all_batched

_ELEMENTWISE = frozenset(
    {"IsInf", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"}
)
# These take any rank in their first input, and treat all of its elements alike.
_ANY_RANK = frozenset(
    {"Dropout", "Bernoulli", "RandomNormalLike", "RandomUniformLike", "Binarizer"}
)
# These work along one axis, whose default is given, with so many inputs of the same rank.
_ALONG_AXIS = {
    "ArgMax": (0, 1),
    "ArgMin": (0, 1),
    "Hardmax": (-1, 1),
    "TopK": (-1, 1),
    "ScatterElements": (0, 3),
    "QuantizeLinear": (1, 1),
    "DequantizeLinear": (1, 1),
}
# Axis 0 of their first input already holds samples.
_BY_SAMPLE = frozenset(
    {"MaxPool", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", "Multinomial"}
)


@batch_rule(P.Onnx)
def _onnx(node: Node, inputs: Any, count: Dim) -> Any:
    form: P.Form = node.attrs["form"]
    name, attrs = form.op_type, form.attribute_values()
    # ONNX Runtime's quantiser writes its own pair for 4 and 16 bits, with the standard's meaning.
    is_pair = form.domain == "com.microsoft" and name in ("QuantizeLinear", "DequantizeLinear")
    if (
        not (is_pair or form.domain in ("", "ai.onnx.ml"))
        or form.user_rule
        or attrs.get("block_size")
    ):
        return None
    if name in _ELEMENTWISE:
        return broadcasting(node, inputs, count)
    default_axis, leading = _ALONG_AXIS.get(name, (None, 1))
    if any(many is not None for many in inputs[leading:]):
        return None
    operands = [*all_batched(node, inputs, count)[:leading], *node.inputs[leading:]]
    if name in _ANY_RANK:
        return P.Onnx.bind(operands, node.attrs)
    if default_axis is not None:
        axis = attrs.get("axis", default_axis)
        attributes = ops.attribute_protos(attrs | {"axis": axis + (axis >= 0)})
        ys = P.Onnx.bind(operands, {"form": replace(form, attributes=ops.serialized(attributes))})
        return ops.assume_shape(ys[0], operands[0].dims) if is_pair else ys
    if name in _BY_SAMPLE and node.inputs[0].ndim > 1:
        return _by_sample(node, operands[0], count)
    return None


def _by_sample(node: Node, many: Tensor, count: Dim) -> list[Tensor]:
    x = node.inputs[0]
    merged = P.Onnx.bind([ops.reshape(many, [count * x.shape[0], *x.shape[1:]])], node.attrs)
    results = [ops.reshape(y, [count, x.shape[0], *y.shape[1:]]) for y in merged]
    if node.attrs["form"].op_type == "MaxPool" and len(results) > 1:
        # Its indices count through all the samples.
        results[1] = results[1] - ops.iota(count, 0, many.ndim) * x.size
    return results


@batch_rule(P.Custom)
def _custom(node: Node, inputs: Tangents, count: Dim) -> Tensors:
    gradient: P.CustomGradient = node.attrs["gradient"]
    first_capture = gradient.results + len(gradient.forward.params)
    # A shared argument is repeated, so that its cotangents add up.
    operands, captures = (
        all_batched(node, inputs, count)[:first_capture],
        node.inputs[first_capture:],
    )
    pairs = zip(captures, inputs[first_capture:], strict=True)
    given = {capture: many for capture, many in pairs if many is not None}

    def traced(body: P.Body, likes: list[Tensor]) -> P.Body:
        def mapped(*params: Tensor) -> list[Tensor]:
            items = list(map(item_of, params))
            results = body.inline(items, dict(zip(gradient.captures, captures, strict=True)))
            batches = given | dict(zip(items, params, strict=True))
            return Batching(results, batches, count, set(captures)).stacked()

        return P.trace(mapped, *((like, like.dtype, like.dims) for like in likes))

    results, arguments = operands[: gradient.results], operands[gradient.results :]
    forward = traced(gradient.forward, arguments)
    backward = traced(gradient.backward, [*arguments, *results, *results])
    read = tuple(dict.fromkeys(forward.captures + backward.captures))
    batched_gradient = P.CustomGradient(forward, backward, gradient.differentiable, read)
    return P.Custom.bind([*operands, *read], {"gradient": batched_gradient})


@batch_rule(P.Pullback)
def _pullback(node: Node, inputs: Tangents, count: Dim) -> None:
    raise NotDifferentiableError(
        f"cannot differentiate {node.origin.op} in forward mode: {P.NO_FORWARD_MODE}"
    )
