"""A node that is already in its final ONNX form, with shapes that the lowering states."""

import functools
from collections.abc import Sequence
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import CONTAINER, DType
from ...builder.ir.node import Node, Primitive, Signature, Tensors
from ...builder.ir.sizes import Dim
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import dims_in, sizes_tensor


def _signature(*inputs: Tensor, form: P.Form, dtypes: tuple[DType, ...]) -> list[Signature]:
    shapes = inputs[sum(form.inputs) :]
    signatures: list[Signature] = [(d, dims_in(s)) for d, s in zip(dtypes, shapes, strict=True)]
    return [(dtype, dims.declared if dtype == CONTAINER else dims) for dtype, dims in signatures]


# Kernel(*inputs, *the shape of each output)
Kernel = Primitive("Kernel", _signature, multiple_results=True)


def kernel_inputs(node: Node) -> Tensors:
    return node.inputs[: sum(node.attrs["form"].inputs)]


@functools.lru_cache(maxsize=1024)
def _form(op_type: str, inputs: tuple[bool, ...], outputs: tuple[bool, ...], attrs: Any) -> P.Form:
    attributes = ops.attribute_protos(dict(attrs))
    return P.Form(op_type, "", P.BASE_OPSET, ops.serialized(attributes), inputs, outputs)


def kernels(
    op_type: str,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[tuple[DType, Sequence[Dim]] | None],
    **attrs: Any,
) -> Tensors:
    """An operator of opset 18, given the dtype and shape of each output that is wanted."""
    slots = [tuple(each is not None for each in side) for side in (inputs, outputs)]
    form = _form(op_type, *slots, tuple(attrs.items()))
    wanted = [output for output in outputs if output is not None]
    operands = [each for each in inputs if each is not None]
    operands += [sizes_tensor(shape) for _, shape in wanted]
    return Kernel.bind(operands, {"form": form, "dtypes": tuple(dtype for dtype, _ in wanted)})


def kernel(
    op_type: str, x: Tensor, *others: Tensor | None, shape: Sequence[Dim], **attrs: Any
) -> Tensor:
    """An operator of opset 18 with one output, in the dtype of its first input."""
    return kernels(op_type, [x, *others], [(x.dtype, shape)], **attrs)[0]
