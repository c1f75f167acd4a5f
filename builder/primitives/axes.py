"""Rules for `Primitive.kept_axes`: which axes of an operand a primitive only carries along.

Slices along such an axis stay apart, as the rows of a matrix do in a sum over its columns.
"""

from collections.abc import Collection

from ..ir.node import Kept, Node


def all_but(node: Node, axes: Collection[int], position: int = 0) -> Kept:
    """Axes ahead of those in `axes` keep their place from the front, the others from the end."""
    rank, first = node.inputs[position].ndim, min(axes, default=0)
    growth = node.outputs[0].ndim - rank
    return [None if i in axes else i + growth * (i >= first) for i in range(rank)]


def from_the_end(node: Node, position: int, worked_on: Collection[int] = ()) -> Kept:
    """Axes line up from the end, as in broadcasting. `worked_on` counts from there too."""
    rank, result = node.inputs[position].ndim, node.outputs[0].ndim
    return [None if i in worked_on else result + i for i in range(-rank, 0)]


def but_named_axes(node: Node, position: int) -> Kept:
    """All but those in the node's attribute `axes` or `axis`."""
    attrs = node.attrs
    return all_but(node, attrs["axes"] if "axes" in attrs else [attrs["axis"]], position)


def kept_axes(node: Node, position: int = 0) -> Kept:
    """What becomes of each axis of an operand. A primitive without a rule keeps none."""
    rule = from_the_end if node.op.elementwise else node.op.kept_axes
    return rule(node, position) if rule else [None] * node.inputs[position].ndim
