"""Recording which function a value is the result of, so that loading can restore that function.

`builder/files/marks.py` describes the form that this takes in a file.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...builder import ops
from ...builder.ir.node import Node, Primitive, Tensors
from ...builder.ir.tensor import Tensor

# Marked(y, *operands, function, attributes) is y. No rewrite looks behind it, so with None for
# `function` it keeps an operand from being merged into the steps that use it.
Marked = Primitive(
    "Marked", lambda y, *_, **attrs: (y.dtype, y.dims), kind="alias", differentiable=slice(1)
)
# The identity on indices that are known to be neither negative nor out of range. With
# `periods`, two of them differ if they lie a multiple of those apart along each axis.
Positions = Primitive("Positions", lambda index, **_: (index.dtype, index.dims), kind="alias")


def with_mark(y: Tensor, function: str | None, *operands: Tensor, **attributes: Any) -> Tensor:
    return Marked(y, *operands, function=function, attributes=tuple(sorted(attributes.items())))


def marked(
    node: Node,
    steps: Callable[..., Tensor | Sequence[Tensor]],
    *operands: Tensor,
    **attributes: Any,
) -> Tensors:
    """The outputs of `node` as `steps(*operands)` computes them, marked as that primitive.

    Loading applies the primitive to the operands again, with `attributes`, which JSON must hold.
    """
    held = [with_mark(operand, None) for operand in operands]
    found = steps(*held)
    results = []
    for i, y in enumerate([found] if isinstance(found, Tensor) else found):
        y, position = ops.assume_shape(y, node.outputs[i].dims), {"output": i} if i else {}
        results.append(with_mark(y, node.op.name, *held, **attributes, **position))
    return tuple(results)


def is_result_of(op: Primitive, tensor: Tensor) -> bool:
    node = tensor.node
    if node.op is Marked and node.attrs["function"] is None:
        return is_result_of(op, node.inputs[0])
    return node.op is Marked and node.attrs["function"] == op.name
