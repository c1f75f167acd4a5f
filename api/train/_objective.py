"""From a loss, or its name, to the number that a step minimises."""

from collections.abc import Callable

from ..builder import ops
from ..builder.dtypes import INT64, is_float, tangent_dtype
from ..builder.errors import DTypeError, Error, ShapeError, suggestion
from ..builder.graph import Graph
from ..builder.ir.sizes import Shape
from ..builder.ir.tensor import Tensor
from . import _losses
from ._language import language_inputs
from ._state import step_input

LOSSES = ("mse", "l1", "cross_entropy", "binary_cross_entropy", "causal_lm")
# The last operator of an output that already holds what each loss computes from logits.
_SQUASHED = {"cross_entropy": "Softmax", "causal_lm": "Softmax", "binary_cross_entropy": "Sigmoid"}


def _prediction(graph: Graph, of: str | Tensor | None, loss: str) -> Tensor:
    if of is not None:
        return of if isinstance(of, Tensor) else graph[of]
    floats = {name: t for name, t in graph.outputs.items() if is_float(t.dtype)}
    if loss == "causal_lm" and len(floats) > 1:
        # The others are the cache.
        first = next(iter(floats.values()))
        return floats.get("logits", first)
    if len(floats) != 1:
        raise Error(
            f"the model has {len(floats)} float outputs, so say which value is the prediction, "
            f"with `of`. The outputs are: {', '.join(map(repr, graph.outputs)) or 'none'}."
        )
    return next(iter(floats.values()))


def _fed(shape: Shape) -> list[int | None]:
    """Dynamic sizes become the target's own, which makes the file itself check them."""
    return [size if isinstance(size, int) else None for size in shape]


def _named_loss(
    graph: Graph, name: str, of: str | Tensor | None, class_axis: int
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    if name not in LOSSES:
        raise Error(f"there is no loss {name!r}. {suggestion(name, LOSSES)}")
    prediction = _prediction(graph, of, name)
    if prediction.node.origin.op == _SQUASHED.get(name):
        logits = prediction.node.inputs[0].name or "its input"
        raise Error(
            f"{name} takes logits, and {prediction.name!r} comes out of a {_SQUASHED[name]}. "
            f"Set `of` to {logits!r}."
        )
    target = f"target_{prediction.name}" if "target" in graph else "target"
    if name == "causal_lm":
        labels = step_input(graph, target, INT64, [None, None])
        prediction = ops.given_rank(prediction, 3)
        return _losses.causal_lm(prediction, labels), language_inputs(graph, prediction, labels)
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
