"""From a loss, or its name, to the number that a step minimises.

A loss that is given by name adds an input for its target. The cross-entropies take logits, so for a
model that ends in a softmax or a sigmoid they are given the value before it. A loss that does not
fit that ending, such as `cross_entropy` after a sigmoid, is refused.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import INT64, is_float, tangent_dtype
from ..builder.errors import DTypeError, Error, ShapeError, suggestion
from ..builder.graph import Graph
from ..builder.ir.sizes import Dim, Leaf, Shape, Size
from ..builder.ir.tensor import Tensor
from ..gradgen.analysis.caches import results_of
from ..gradgen.analysis.outputs import prediction_of
from . import _losses
from ._language import language_inputs
from ._state import step_input

LOSSES = ("mse", "l1", "cross_entropy", "binary_cross_entropy", "causal_lm", "ctc")
_Named: TypeAlias = dict[str, Tensor]


class Staged(NamedTuple):
    """A loss that `finetune` finishes once the adapters are in, so that it can map over a batch."""

    # The loss of one run of the model, which shows what can be trained.
    value: Tensor
    parts: _Named
    # From the parts and the updated statistics to the loss, other outputs, and the statistics.
    finish: Callable[[_Named, _Named], tuple[Tensor, _Named, _Named]]
    # The outputs of the step. The others are for `evaluate` alone.
    in_step: tuple[str, ...]


def prediction_in(graph: Graph, of: str | Tensor | None, loss: str) -> Tensor:
    if of is not None:
        return of if isinstance(of, Tensor) else graph[of]
    floats = results_of(graph)
    if loss == "causal_lm" and len(floats) > 1:
        return floats.get("logits", next(iter(floats.values())))
    if len(floats) != 1:
        raise Error(
            f"the model has {len(floats)} float outputs, so say which value is the prediction, "
            f"with `of`. The outputs are: {', '.join(map(repr, graph.outputs)) or 'none'}."
        )
    return next(iter(floats.values()))


def _fed(shape: Shape) -> list[Dim | None]:
    """A size that an input names keeps that name. Others become the target's own.

    Either way, the file itself checks them.
    """

    def is_named(size: Size) -> bool:
        atom = size.atom
        return isinstance(atom, Leaf) and bool(atom.label) and atom.tensor.node.op is P.Input

    return [size if isinstance(size, int) or is_named(size) else None for size in shape]


def logits_of(prediction: Tensor, loss: str, class_axis: int) -> tuple[Tensor, int]:
    """What the loss takes, which for probabilities is the logits behind them, and their axis."""
    found = prediction_of(prediction)
    if found.meaning != "probabilities":
        return prediction, class_axis
    shown, axis = repr(prediction.name or "the prediction"), found.class_axis
    if found.logits is None or (found.is_exclusive and axis is None):
        raise Error(
            f"{loss} takes logits, and {shown} holds a part or a rearrangement of a softmax's "
            "probabilities. Set `of` to the logits, which `onnxgrad inspect --values` lists."
        )
    if found.is_exclusive == (loss == "binary_cross_entropy"):
        source, other = (
            ("softmax", "cross_entropy")
            if found.is_exclusive
            else ("sigmoid", "binary_cross_entropy")
        )
        raise Error(
            f"{loss} takes logits, and {shown} holds the probabilities of a {source}. Use the "
            f"loss {other}, or set `of` to the logits."
        )
    if axis is None or not found.is_exclusive:
        return found.logits, class_axis
    is_given = class_axis != -1 or loss == "causal_lm"
    if is_given and ops.as_axis(class_axis, prediction.ndim) != axis:
        raise Error(
            f"the probabilities in {shown} add up to 1 along axis {axis}, and {loss} would take "
            f"the classes from axis {class_axis}. Use cross_entropy with class_axis={axis}."
        )
    return found.logits, axis


def _named_loss(
    graph: Graph, name: str, of: str | Tensor | None, class_axis: int
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    if name not in LOSSES:
        raise Error(f"there is no loss {name!r}. {suggestion(name, LOSSES)}")
    prediction = prediction_in(graph, of, name)
    target = f"target_{prediction.name}" if "target" in graph else "target"
    if name not in ("mse", "l1"):
        prediction, class_axis = logits_of(prediction, name, class_axis)
    if name == "causal_lm":
        labels = step_input(graph, target, INT64, [None, None])
        prediction = ops.given_rank(prediction, 3)
        return _losses.causal_lm(prediction, labels), language_inputs(graph, prediction, labels)
    if name == "ctc":
        labels = step_input(graph, target, INT64, [None, None])
        return _losses.ctc(ops.moveaxis(prediction, class_axis, -1), labels), {}
    shape = prediction.shape
    if name == "cross_entropy":
        axis = ops.as_axis(class_axis, len(shape))
        labels = step_input(graph, target, INT64, _fed(shape[:axis] + shape[axis + 1 :]))
        return _losses.cross_entropy(prediction, labels, axis), {}
    function: Callable[[Tensor, Tensor], Tensor] = getattr(_losses, name)
    wanted = step_input(graph, target, tangent_dtype(prediction.dtype), _fed(shape))
    return function(prediction, wanted), {}


def objective(
    graph: Graph, loss: object, of: str | Tensor | None, class_axis: int
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The loss as a scalar, and the values that the step supplies in place of inputs."""
    supplied: dict[Tensor, Tensor] = {}
    if isinstance(loss, str):
        loss, supplied = _named_loss(graph, loss, of, class_axis)
    elif of is not None:
        raise Error("`of` belongs to a loss that is given by name. Leave it out.")
    if not isinstance(loss, Tensor) or not is_float(loss.dtype):
        raise DTypeError(f"loss must be a float Tensor or one of {LOSSES}, not {loss!r:.60}.")
    if loss.graph is not graph:
        raise Error("the loss is not computed from this model. Pass the Graph that it is built on.")
    if any(isinstance(size, int) and size != 1 for size in loss.shape):
        raise ShapeError(f"the loss must be one number, not {loss!r}. Reduce it with og.mean.")
    return ops.widened(ops.reshape(loss, [])), supplied
