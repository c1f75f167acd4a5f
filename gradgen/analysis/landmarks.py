"""The values of a model at which to explain it: its embedded tokens and its last feature map."""

from collections.abc import Sequence

from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.match import VIEWS, Matcher
from .features import feature_axes, layer_of, position_axes

_match = Matcher()


def _named_floats(nodes: Sequence[Node]) -> list[Tensor]:
    values = (t for node in nodes for t in node.outputs)
    return [t for t in values if t.name and t.is_fed and t.has_rank and is_float(t.dtype)]


def embedded_tokens(y: Tensor) -> Tensor | None:
    """The rows that the model looks up in its largest table, once they are floats."""
    nodes = ancestors([y])
    sizes = {
        node: max(leaf.outputs[0].size for leaf in ancestors(node.inputs[:1]) if not leaf.inputs)
        for node in nodes
        if node.op.kind == "gather" and node.inputs[1].is_fed and not node.inputs[0].is_fed
    }
    if not sizes:
        return None
    # A quantised table gives integers, which a later node turns into floats.
    later = set(max(sizes, key=sizes.__getitem__).outputs)
    for node in nodes:
        if node.op is not P.Sizes and not later.isdisjoint(node.inputs):
            later.update(node.outputs)
    return next((t for t in _named_floats(nodes) if t in later), None)


def _before_last_attention(nodes: Sequence[Node], maps: Sequence[Tensor]) -> Tensor:
    """Of the maps in the shape of the last, that from which the last attention makes its values."""
    mixing = [n for n in nodes if n.op is P.MatMul and all(each.is_fed for each in n.inputs)]
    earlier = ancestors(mixing[-1].inputs[1:], follow=differentiable_inputs) if mixing else []
    layers = [layer for layer in map(layer_of, earlier) if layer and layer.mixes is not None]
    before = set(ancestors([layer.operand for layer in layers[-1:]]))
    found = [t for t in maps if t.node in before and t.dims == maps[-1].dims]
    return (found or maps)[-1]


def last_feature_map(y: Tensor) -> Tensor | None:
    """The last value with channels and several positions, all of which count for `y`."""
    nodes, axes = ancestors([y], follow=differentiable_inputs), feature_axes([y])
    maps = [
        t
        for t in _named_floats(nodes)
        if t in axes and t.ndim > 2 and any(t.shape[i] != 1 for i in position_axes(t, axes[t]))
    ]
    if not maps:
        return None
    last = maps[-1]
    users = [node for node in nodes if last in set(differentiable_inputs(node))]
    if _match.source(y, *VIEWS) is _match.source(last, *VIEWS):
        # A segmenter's result is itself a map. Its features are what its last layer takes.
        layers = [layer for layer in map(layer_of, ancestors([y])) if layer]
        before = [t for t in maps if t.node.serial <= layers[-1].operand.node.serial]
        return before[-1] if before else last
    if users and all(node.op.kind == "gather" or node.op is P.Slice for node in users):
        # Only a class token goes on, so the other tokens last counted in the attention before.
        return _before_last_attention(nodes, maps)
    return last
