"""What a model's outputs are: logits, probabilities or values, and which continue a cache.

ONNX does not say, and a loss or an explanation must know. So the last steps before an output are
matched against softmax, log-softmax and sigmoid, also where an exporter has written them out, as in
`exp(x) / sum(exp(x))`. A match gives the logits and, for a softmax, the axis of the classes. Any
other value counts as logits only by its name, or if another output is its softmax or argmax.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.ir.node import reapply
from ...builder.ir.tensor import Tensor
from ...builder.match import VIEWS, Matcher, constant, converts_floats, is_scalar
from ...builder.primitives.axes import kept_axes
from ...builder.ranges import range_of
from .features import Layer, carried, feature_axes, layer_of

Meaning: TypeAlias = Literal["logits", "probabilities", "log probabilities", "values"]
_match = Matcher(ignores=converts_floats)
# The largest number that counts as an epsilon beside a sum of probabilities.
_TINY = 1e-6


class Prediction(NamedTuple):
    """What a value of a model holds."""

    meaning: Meaning
    # The axis of the classes or features, or None if the graph does not settle it.
    class_axis: int | None
    # Whether the classes share one probability, as after a softmax and unlike after a sigmoid.
    is_exclusive: bool = False
    # In the value's shape, what softmax or sigmoid would make the probabilities of. It is None for
    # values, and for a part of a softmax.
    logits: Tensor | None = None


def _number(x: Tensor) -> float | None:
    """A constant, or a stored scalar: exporters write the 1 of a sigmoid as a weight."""
    x = _match.source(x, "reshape", P.Expand)
    if x.node.op is P.Weight and is_scalar(x):
        return float(x.node.attrs["storage"].array().item())
    found = constant(x)
    return None if found is None else float(found)


def _quotient(y: Tensor) -> tuple[Tensor, Tensor] | None:
    if pair := _match.operands(y, P.Div):
        return pair[0], pair[1]
    for a, b in _match.either_way(y, P.Mul):
        inverse = _match.operands(_match.source(b, "reshape"), P.Div)
        if inverse and _number(inverse[0]) == 1:
            return a, ops.reshape(inverse[1], b.shape)
    return None


def _unguarded(total: Tensor) -> Tensor:
    """A divisor without what keeps it from 0."""
    total = _match.source(total, "reshape", P.Expand)
    for op in (P.Add, P.Max):
        for kept, epsilon in _match.either_way(total, op):
            if (number := _number(epsilon)) is not None and 0 <= number <= _TINY:
                return _unguarded(kept)
    sides = _match.operands(total, P.Where)
    is_guard = sides and _match.node(sides[0], P.Equal) and _number(sides[1]) is not None
    return _unguarded(sides[2]) if is_guard else total


def _summed_axis(total: Tensor, terms: Tensor) -> int | None:
    """The axis, if `total` is the sum of `terms` along one and lines up with them."""
    node = _match.node(_unguarded(total), P.ReduceSum)
    if node is None or len(node.attrs["axes"]) != 1 or not total.has_rank:
        return None
    shape = (1,) * (terms.ndim - total.ndim) + _match.source(total, P.Expand).shape
    is_same = _match.source(node.inputs[0], P.Abs) is _match.source(terms)
    lines_up = shape[-terms.ndim :] == node.outputs[0].shape or total.dims == terms.dims
    return int(node.attrs["axes"][0]) if is_same and lines_up else None


def _log_softmax(y: Tensor) -> tuple[Tensor, int] | None:
    """The logits and the axis."""
    if node := _match.node(y, P.LogSoftmax):
        return node.inputs[0], node.attrs["axis"]
    if logged := _match.operands(y, P.Log):
        return _softmax(logged[0])
    if not (pair := _match.operands(y, P.Sub)):
        return None
    # x - log(sum(exp(x))), where the sum may be of exp(x - shift) with the shift added again.
    x, total = pair[0], _unguarded(pair[1])
    for logarithm, *shift in _match.either_way(total, P.Add) or [(total,)]:
        logged = _match.operands(_match.source(logarithm, "reshape"), P.Log)
        node = _match.node(_unguarded(logged[0]), P.ReduceSum) if logged else None
        raised = _match.operands(node.inputs[0], P.Exp) if node else ()
        source = (_match.operands(raised[0], P.Sub) if shift else raised) if raised else ()
        if node and source and _match.source(source[0]) is _match.source(x):
            axes, lines_up = node.attrs["axes"], pair[1].dims == node.outputs[0].dims
            return (x, axes[0]) if len(axes) == 1 and lines_up else None
    return None


def _softmax(y: Tensor) -> tuple[Tensor, int] | None:
    """The logits and the axis."""
    if node := _match.node(y, P.Softmax):
        return node.inputs[0], node.attrs["axis"]
    if raised := _match.operands(y, P.Exp):
        return _log_softmax(raised[0])
    terms, total = _quotient(y) or (y, y)
    if terms is y or (axis := _summed_axis(total, terms)) is None:
        return None
    if raised := _match.operands(terms, P.Exp):
        return raised[0], axis
    # scikit-learn normalises what a softmax or a sigmoid gives.
    if (inner := _softmax(terms)) and inner[1] == axis:
        return inner
    if (scores := _sigmoid(terms)) is not None:
        return -ops.softplus(-scores), axis
    return (ops.log(terms), axis) if range_of(terms).low >= 0 else None


def _sigmoid(y: Tensor) -> Tensor | None:
    """The logits."""
    if scores := _match.operands(y, P.Sigmoid, P.Logistic):
        return scores[0]
    top, bottom = _quotient(y) or (y, y)
    for raised, one in _match.either_way(bottom, P.Add) if top is not y else ():
        exponent = _match.operands(raised, P.Exp)
        if exponent and _number(one) == 1:
            if _number(top) == 1:
                return -exponent[0]
            again = _match.operands(top, P.Exp)
            if again and _match.source(again[0]) is _match.source(exponent[0]):
                return exponent[0]
    return None


def _is_called_logits(trail: Sequence[Tensor]) -> bool:
    """Nothing in a graph tells logits from other values, but a name or a later softmax does."""
    if any("logit" in (each.name or "").lower() for each in trail):
        return True
    graph, scores = trail[0].graph, set(trail)
    for output in graph.outputs.values() if graph else ():
        last = _match.source(output, *VIEWS, P.Cast)
        found = _softmax(last) if is_float(last.dtype) else None
        chooses = last.node.op is P.Onnx and last.node.attrs["form"].op_type == "ArgMax"
        operand = found[0] if found else last.node.inputs[0] if chooses else None
        if operand is not None and not scores.isdisjoint(_match.trail(operand, VIEWS)):
            return True
    return False


def _only_axis(y: Tensor) -> int | None:
    """The one axis after the samples that can hold several classes."""
    if y.ndim <= 2:
        return y.ndim - 1 if y.ndim else None
    axes = [axis for axis in range(1, y.ndim) if y.shape[axis] != 1]
    return axes[0] if len(axes) == 1 else None


def prediction_of(y: Tensor) -> Prediction:
    """Say what `y` holds, whatever views and casts follow the last step that computes."""
    trail = list(_match.trail(y, VIEWS))
    if not all(each.has_rank for each in trail):
        return Prediction("values", None)
    last = trail[-1]
    views = [each.node for each in reversed(trail[:-1]) if each.node.op.kind in VIEWS]
    meaning: Meaning = "probabilities"
    found = _softmax(last)
    if found is None and (found := _log_softmax(last)):
        meaning = "log probabilities"
    logits, axis = found or (_sigmoid(last), feature_axes([last]).get(last))
    is_whole = True
    for view in views:
        if logits is not None:
            (logits,) = reapply(view, [logits, *view.inputs[1:]])
        if axis is not None and view.op.kind != "reshape" and kept_axes(view)[axis] is None:
            is_whole = False
        axis = None if axis is None else carried(view, 0, axis, view.outputs[0])
    if found:
        return Prediction(meaning, axis, is_whole, logits if is_whole else None)
    axis = _only_axis(y) if axis is None and is_whole else axis
    if logits is not None:
        return Prediction("probabilities", axis, False, logits)
    is_logits = is_whole and _is_called_logits(trail)
    return Prediction("logits", axis, False, y) if is_logits else Prediction("values", axis)


class Head(NamedTuple):
    """A model's last linear layer."""

    layer: Layer
    bias: Tensor | None
    # The layer's result, with the bias.
    scores: Tensor


def head_of(y: Tensor) -> Head | None:
    """The linear layer from which `y` comes by no more than views and a softmax or sigmoid."""
    last = _match.source(y, *VIEWS)
    found = (_softmax(last) or _log_softmax(last)) if last.has_rank else None
    scores = found[0] if found else _sigmoid(last)
    scores = _match.source(last if scores is None else scores, *VIEWS, P.Neg)
    # A softmax that is written out takes the largest score off first.
    shifted = _match.operands(scores, P.Sub)
    if shifted and _match.node(_match.source(shifted[1], "reshape", "alias"), P.ReduceMax):
        scores = _match.source(shifted[0], *VIEWS)
    pairs = ((a, _match.source(b, *VIEWS)) for a, b in _match.either_way(scores, P.Add))
    product, bias = next((pair for pair in pairs if not pair[1].is_fed), (scores, None))
    node = _match.source(product, *VIEWS).node
    # A quantised kernel stands beside the same product in floats.
    layer = layer_of(_match.source(node.inputs[1], *VIEWS).node if node.op is P.Surrogate else node)
    return Head(layer, bias, scores) if layer and layer.mixes is not None else None
