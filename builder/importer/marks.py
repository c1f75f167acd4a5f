"""Putting back the function that a mark stands for, in place of the steps that compute it.

ONNX has no operator for `stop_gradient` or for a linear solve. Export writes standard nodes, and a
*mark* in their metadata that names the function and its operands. Loading puts the function back,
so that it has its own derivative and not that of the steps. A mark that is not understood leaves
the steps in place. A custom gradient cannot be restored, so a derivative through it is refused.
"""

from collections.abc import Iterable, Sequence

from .. import match, ops
from .. import primitives as P
from ..dtypes import is_float
from ..errors import Error
from ..files.marks import CUSTOM_GRADIENT, Mark
from ..ir import sizes
from ..ir.node import Node, Primitive
from ..ir.tensor import Tensor
from ..ir.values import sizes_tensor
from ..ir.walk import ancestors

_LOST = (
    "it had an og.custom_gradient, which a file cannot hold. Take the derivative before you save, "
    "or use og.load(model, marks=False) to differentiate the function's own steps."
)


def _fitted(op: Primitive, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Square matrices whose sizes were proven to fit when the file was written."""
    n = matrices[0].shape[-1]
    sides = [(n, n)] * len(matrices)
    if op is P.Solve:
        sides[1] = n, matrices[1].shape[-1]
    return [
        ops.assume_shape(a, a.shape[:-2] + side) for a, side in zip(matrices, sides, strict=True)
    ]


def _causes(y: Tensor) -> list[Tensor]:
    """The floats that y is computed from, since any of them may have been an argument."""

    def follow(node: Node) -> Sequence[Tensor]:
        is_known = node.op is P.Surrogate and node.inputs[1].node.op is P.LostGradient
        return () if is_known or node.op in (P.StopGradient, P.Sizes) else node.inputs

    return [t for node in ancestors([y], follow=follow) for t in node.outputs if is_float(t.dtype)]


def restored(mark: Mark, y: Tensor, operands: Sequence[Tensor], given: Iterable[Tensor]) -> Tensor:
    """What takes the place of y, the result of a marked node. `given` are the graph's values."""
    if mark.function == CUSTOM_GRADIENT:
        # If the function ignored an argument, any earlier value may have been that argument.
        earlier = (t for t in given if is_float(t.dtype))
        others = list(earlier) if mark.attributes.get("ignores_arguments") else []
        lost = P.LostGradient(y, *_causes(y), *others, reason=_LOST, ignores_arguments=bool(others))
        return P.Surrogate(y, lost)
    op: object = getattr(P, mark.function, None)
    attrs = dict(mark.attributes)
    if op is P.StopGradient:
        return P.StopGradient(y)
    if op is P.Kink and y.node.op is P.Where:
        return P.Where(P.Kink(y.node.inputs[0]), *y.node.inputs[1:])
    if not isinstance(op, Primitive) or not operands:
        return y
    try:
        if op is P.TakeAdd:
            rows, index = operands
            axis = attrs["axis"]
            rows = ops.assume_shape(rows, P.replace_axes(y.shape, [axis], [index.size]))
            return ops.take_add(rows, index, y.shape[axis], axis)
        if op is P.Fourier:
            x, fed = operands[0], (sizes.maximum(ops.as_size(each), 0) for each in operands[1:])
            lengths = [next(fed) if size is None else size for size in attrs.pop("lengths")]
            x = ops.assume_shape(x, (*x.shape[:-1], attrs.pop("given")))
            return op(x, sizes_tensor(lengths), **attrs)
        if op is P.Root and attrs:
            return P.root(match.source(operands[0]), operands[1], **attrs)
        if attrs.pop("transposed", False):
            operands = [operands[0].mT, *operands[1:]]
        position = attrs.pop("output", 0)
        attrs = {key: tuple(v) if isinstance(v, list) else v for key, v in attrs.items()}
        results = op.bind(_fitted(op, operands) if op in P.MATRIX_FUNCTIONS else operands, attrs)
        return results[int(position)]
    except (Error, TypeError, LookupError):
        # An operand has lost its rank, or a later version wrote the mark. The steps hold too.
        return y
