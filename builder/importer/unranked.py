"""Operators on tensors of unknown rank, which work on their elements as a row or a matrix.

Most rules need a rank, but many operators do the same at every rank. The node is kept to give the
shape at run time, and its values are computed again on flattened operands and reshaped to that. An
operator that only moves elements, such as Transpose, is run on their positions 0, 1, 2 and so on.
Its result is then the index of a gather, which has a derivative.
"""

from collections.abc import Sequence

from .. import ops
from .. import primitives as P
from ..errors import UnknownRankError
from ..ir import sizes
from ..ir.sizes import Dim
from ..ir.tensor import Tensor
from ..ir.values import elements, known_ints, shape_of
from .nodes import import_again
from .ranks import as_matrix, two_sizes

_BROADCASTING = frozenset(["Add", "Sub", "Mul", "Div", "Pow", "Mod", "PRelu", "Where"])
_BROADCASTING |= {"Max", "Min", "Sum", "Mean"}
# Each element of their result is one of their first input's, or for Concat of any input's.
_MOVING = frozenset({"Concat", "Slice", "Gather", "GatherElements", "Transpose", "Tile", "Expand"})
_ALONG_AN_AXIS = frozenset({"Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"})


def _natural(count: Tensor) -> Dim:
    return sizes.maximum(elements(count)[0], 0)


def _size(x: Tensor) -> Dim:
    return x.size if x.has_rank else _natural(ops.constant_op("Size", x)[0])


def _elements_of(x: Tensor, y: Tensor) -> Tensor:
    """The elements of x, broadcast to the shape of y, as a vector."""
    if x.dims == ():
        return x
    positions = P.Reshape(ops.iota(_size(x)), shape_of(x))
    (spread,) = ops.constant_op("Expand", positions, shape_of(y))
    return ops.take(ops.reshape(x, [_size(x)]), ops.reshape(spread, [_size(y)]), 0)


def _moved(form: P.Form, inputs: Sequence[Tensor], y: Tensor) -> Tensor:
    """The elements of y as a vector. The operator itself says where each comes from."""
    sources = inputs if form.op_type == "Concat" else inputs[:1]
    operands, start = list(inputs), ops.constant(0)
    for i, x in enumerate(sources):
        operands[i] = P.Reshape(ops.iota(_size(x)) + start, shape_of(x))
        start = start + _size(x)
    given = form.spread(operands, form.inputs, None)
    (positions,) = ops.constant_op(form.op_type, *given, **form.attribute_values())
    joined = ops.concatenate([ops.reshape(x, [_size(x)]) for x in sources])
    return ops.take(joined, ops.reshape(positions, [_size(y)]), 0)


def as_channels(x: Tensor) -> Tensor:
    """x with all axes after the batch and the channels as one. A vector has one channel."""
    batch, channels = two_sizes(ops.concatenate([shape_of(x), ops.constant([1])])[:2])
    return ops.reshape(x, [batch, channels, _size(x) // sizes.maximum(batch * channels, 1)])


def _works_on_rows(form: P.Form, others: Sequence[Tensor]) -> bool:
    """Whether the operator treats all axes of its first input but the last alike."""
    if form.op_type == "MatMul":
        return others[0].ndim <= 2
    if form.op_type == "Gemm":
        is_bias_a_row = all(c.ndim <= 1 for c in others[1:])
        return is_bias_a_row and not form.attribute_values().get("transA")
    if form.op_type.startswith("Reduce"):
        return bool(others) and known_ints(others[0]) == (-1,)
    return form.op_type in _ALONG_AN_AXIS and form.attribute_values().get("axis", -1) == -1


def import_flattened(
    form: P.Form, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Tensor] | None:
    """The results of a kept node in primitives, in the run-time shapes of its `outputs`."""
    if not form.domain and form.op_type in _MOVING:
        return [P.Reshape(_moved(form, inputs, outputs[0]), shape_of(outputs[0]))]
    if not form.domain and form.op_type in _BROADCASTING:
        rows = [_elements_of(x, outputs[0]) for x in inputs]
        shape = next(row.shape for row in rows if row.ndim)
        operands = [ops.assume_shape(row, shape) if row.ndim else row for row in rows]
    elif not form.domain and _works_on_rows(form, inputs[1:]):
        operands = [as_matrix(inputs[0]), *inputs[1:]]
    else:
        raise UnknownRankError(form.obstacle)
    results = import_again(form, operands)
    if results is None:
        return None
    return [P.Reshape(new, shape_of(old)) for new, old in zip(results, outputs, strict=True)]
