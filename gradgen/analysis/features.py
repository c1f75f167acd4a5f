"""Which axis of a value holds its features: the channels of a map, or the classes of a result.

A file does not say so, but its layers do. A convolution puts its features on axis 1 and a product
with a stored matrix on the last axis, and from there they are followed through the graph.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...builder import primitives as P
from ...builder.ir.node import Node
from ...builder.ir.sizes import product
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.primitives.axes import kept_axes


class Layer(NamedTuple):
    """A product with a stored matrix or kernel, or a look-up in a stored table."""

    node: Node
    operand: Tensor
    weight: Tensor
    # The axis of the operand that it mixes, which a look-up lacks, and that of its features.
    mixes: int | None
    axis: int


def _is_stored(tensor: Tensor, user: Node) -> bool:
    """Whether it comes from a stored matrix. Those that an importer makes for Resize do not."""
    leaves = () if tensor.is_fed else (node for node in ancestors([tensor]) if not node.inputs)
    own = (leaf.outputs[0] for leaf in leaves if leaf.origin is not user.origin)
    return any(leaf.has_rank and leaf.ndim > 1 for leaf in own)


def layer_of(node: Node) -> Layer | None:
    op, y = node.op, node.outputs[0]
    if op not in (P.Conv, P.ConvInput, P.MatMul, P.Take) or not y.is_fed:
        return None
    a, b = node.inputs[:2]
    if op is P.Take:
        is_table = node.attrs["axis"] == 0 and a.ndim == 2 and _is_stored(a, node)
        return Layer(node, b, a, None, y.ndim - 1) if is_table else None
    if op is not P.MatMul:
        return Layer(node, a, b, 1, 1) if _is_stored(b, node) else None
    if _is_stored(b, node):
        return Layer(node, a, b, a.ndim - 1, y.ndim - 1)
    return Layer(node, b, a, b.ndim - 2, y.ndim - 2) if _is_stored(a, node) else None


def carried(node: Node, position: int, axis: int, output: Tensor) -> int | None:
    """The axis of `output` that an axis of an operand becomes, if there is one."""
    x = node.inputs[position]
    if not output.has_rank:
        return None
    if node.op.kind == "reshape":
        size, before, after = x.shape[axis], product(x.shape[:axis]), product(x.shape[axis + 1 :])
        fitting = [
            i
            for i, own in enumerate(output.shape)
            if own == size
            and (product(output.shape[:i]) == before or product(output.shape[i + 1 :]) == after)
        ]
        # Among axes of size 1, the one that keeps its place.
        return axis if axis in fitting else fitting[-1] if fitting else None
    if (kept := kept_axes(node, position)[axis]) is not None:
        return kept
    # A softmax, a slice or a pool works on an axis, or is kept as it is, and moves none.
    stays = x.ndim == output.ndim and node.op.kind not in ("product", "reduction")
    return axis if stays and (position == 0 or node.op.kind in ("sum", "alias")) else None


def _follow(node: Node, axes: dict[Tensor, int]) -> None:
    """Give the node's outputs the axis on which its operands agree."""
    for output in node.outputs if not P.bodies_of(node) else ():
        found = {
            carried(node, position, axes[x], output)
            for position, x in enumerate(node.inputs)
            if x in axes and (node.op is not P.Fused or position == 0)
        }
        if node.op is P.Fused:
            result, x = P.fused_result(output), node.inputs[0]
            # An operator whose steps lose track, such as a group norm, keeps its channels.
            found = {i for i in found if i is not None and output.shape[i] == x.shape[i]}
            found = {axes[result]} if result in axes else found
        if len(known := {axis for axis in found if axis is not None}) == 1:
            axes[output] = known.pop()


def feature_axes(outputs: Iterable[Tensor]) -> dict[Tensor, int]:
    """The axis of the features, for each value behind `outputs` whose layers tell it."""
    axes: dict[Tensor, int] = {}
    by_shape: dict[object, int] = {}
    for node in ancestors(outputs):
        y = node.outputs[0]
        if layer := layer_of(node):
            axes[y] = layer.axis
        else:
            _follow(node, axes)
        if y in axes:
            by_shape[y.dims] = axes[y]
        elif node.op is P.Reshape and y.is_fed and y.dims in by_shape:
            # A group norm that is written out splits the channels, and then joins them again.
            axes[y] = by_shape[y.dims]
    return axes


def channel_axis(value: Tensor, ys: Sequence[Tensor]) -> int | None:
    """The axis of the features of a value, by the layers before it or else by those after it."""
    if (axis := feature_axes([value]).get(value)) is not None:
        return axis
    if value.ndim == 2:
        return 1
    later = [node for node in ancestors(ys) if node.serial > value.node.serial]
    mixed = []
    for axis in range(value.ndim):
        axes = {value: axis}
        for node in later:
            if not (layer := layer_of(node)):
                _follow(node, axes)
            elif layer.mixes is not None and axes.get(layer.operand) == layer.mixes:
                mixed.append(axis)
                break
    return mixed[0] if len(mixed) == 1 else None


def position_axes(value: Tensor, channels: int) -> tuple[int, ...]:
    """The axes that are neither the channels nor the samples.

    The samples come first, unless only another axis has the size of the inputs' first one, as in
    a transformer that puts its tokens first.
    """
    others = [axis for axis in range(value.ndim) if axis != channels]
    inputs = (node.outputs[0] for node in ancestors([value]) if node.op is P.Input)
    batches = {x.shape[0] for x in inputs if x.has_rank and x.ndim}
    samples = next((axis for axis in others if value.shape[axis] in batches), others[0])
    return tuple(axis for axis in others if axis != samples)
