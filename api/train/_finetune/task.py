"""What is trained for: the loss of a batch, and what validation counts.

Each loss is a mean, and comes with the count of what it averages, such as the tokens that are no
padding. An epoch's loss weighs the batches by those counts. A model that was exported with a fixed
batch size still takes any batch: the rows are cut into groups of that size, `vmap` runs the model
on each, and the copies that fill up the last group are dropped before the loss.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...builder import match, ops
from ...builder import primitives as P
from ...builder.dtypes import FLOAT32, INT64, is_integer, tangent_dtype
from ...builder.errors import Error
from ...builder.graph import Graph
from ...builder.ir.sizes import Dim
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.substitution import Substitution, call
from ...gradgen.analysis.caches import caches_of
from ...gradgen.analysis.features import layer_of
from ...gradgen.analysis.outputs import prediction_of
from ...gradgen.analysis.parameters.quantisation import kernel_behind
from ...gradgen.vmap import vmap
from .. import _losses
from .._language import language_inputs, token_input
from .._losses import IGNORED
from .._objective import Staged, logits_of
from .._state import step_input
from .fields import Field

# Outputs: how many things the loss is the mean of, and how many of them are predicted right.
COUNT, RIGHT = "step/count", "step/right"

Named: TypeAlias = dict[str, Tensor]
# From a prediction and a target to the loss, what it is the mean of, and how many are right.
Score: TypeAlias = Callable[..., tuple[Tensor, Tensor, Tensor | None]]


def _count(x: Tensor) -> Tensor:
    return ops.sum(ops.astype(x, INT64))


def _size(x: Tensor) -> Tensor:
    return _count(ops.ones_like(x, INT64))


def _score_classes(axis: int, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    loss = _losses.cross_entropy(logits, target, axis)
    labels = target if is_integer(target.dtype) else ops.argmax(target, axis)
    return loss, _count(labels != IGNORED), _count(ops.argmax(logits, axis) == labels)


def _score_tokens(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    loss, following = _losses.causal_lm(logits, target), target[:, 1:]
    return loss, _count(following != IGNORED), _count(ops.argmax(logits, 2)[:, :-1] == following)


def _score_sequences(blank: int, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row is right if the best class of each frame, without repeats and blanks, spells it."""
    best = ops.argmax(logits, 2)
    is_new = (best != blank) & (best != ops.pad(best, [(0, 0), (1, 0)], constant_values=-1)[:, :-1])
    places = ops.cumsum(ops.astype(is_new, INT64), 1)
    padded = ops.pad(target, [(0, 0), (1, 1)], constant_values=IGNORED)
    wanted = ops.take_along_axis(padded, ops.minimum(places, target.shape[1] + 1), 1)
    is_whole = places[:, -1] == ops.sum(ops.astype(target != IGNORED, INT64), 1)
    is_right = ops.all(~is_new | (wanted == best), 1) & is_whole
    return _losses.ctc(logits, target, blank), _size(is_right), _count(is_right)


def _score_values(name: str, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    loss = getattr(_losses, name)(y, target)
    is_binary = name == "binary_cross_entropy"
    return loss, _size(y), _count((y > 0) == (target > 0.5)) if is_binary else None


class Term(NamedTuple):
    """A part of the loss."""

    # Values of one run of the model, each with the batch as its first axis, or else a scalar.
    operands: Sequence[Tensor]
    score: Score


def _unquantised(y: Tensor) -> Tensor:
    """An output before it is rounded to 8 bits, which would hide that it is a softmax's."""
    last = kernel_behind(y)
    if last.origin.op == "DequantizeLinear" and last.op is P.Onnx:
        rounding = kernel_behind(last.inputs[0])
        if rounding.origin.op == "QuantizeLinear" and rounding.op is P.Onnx:
            before = rounding.inputs[0]
            return before if prediction_of(before).meaning == "probabilities" else y
    return y


def _row_shape(shape: Sequence[Dim]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape[1:])


class Model:
    """A Graph as a function of a batch of any size.

    Args:
        y: The prediction.
    """

    def __init__(self, graph: Graph, y: Tensor) -> None:
        self.graph, self.tokens = graph, token_input(graph)
        leaves = (node.outputs[0] for node in ancestors([y]) if node.op is P.Input)
        caches = {cache.past for cache in caches_of(graph).values()}
        firsts = [x.shape[0] for x in leaves if x not in caches and x.has_rank and x.ndim]
        if self.tokens is not None:
            firsts = [self.tokens.shape[0]]
        if not firsts or not y.has_rank:
            raise Error(
                f"cannot tell the batch of this model, since {y!r} has no known rank or comes from "
                "no input with an axis. Export the model with the shapes of its inputs."
            )
        # The size of the batch, if the file fixes it.
        self.fixed = next((size for size in firsts if isinstance(size, int)), None)
        self._rows = firsts[0]
        self.y = self.batch_first(y)
        self.has_cache = bool(caches)
        # For each input that picks rows of a table, how many that has.
        self._vocabularies = {
            match.source(layer.operand, *match.VIEWS, P.Cast): int(layer.weight.shape[0])
            for layer in filter(None, map(layer_of, ancestors([y])))
            if layer.mixes is None
        }

    def batch_first(self, y: Tensor) -> Tensor:
        y = _unquantised(y)
        if y.ndim == 3 and y.shape[0] != self._rows == y.shape[1]:
            return ops.swapaxes(y, 0, 1)
        is_squeezed = not y.ndim or (isinstance(y.shape[0], int) and y.shape[0] != 1)
        return ops.expand_dims(y, 0) if self.fixed == 1 and is_squeezed else y

    @property
    def predicts_tokens(self) -> bool:
        if self.tokens is None or self.y.ndim != 3:
            return False
        is_named = self.has_cache and prediction_of(self.y).meaning == "logits"
        return is_named or self.y.shape[2] == self._vocabularies.get(self.tokens, 0)

    def new_input(self, field: Field) -> Tensor:
        return step_input(self.graph, field.name, field.dtype, [self.fixed, *field.shape])

    def supplied(self, values: Sequence[Tensor], labels: Tensor | None) -> list[Tensor]:
        """The values without the inputs that only serve generation, such as a cache."""
        if labels is None and not self.has_cache:
            return list(values)
        unused = step_input(self.graph, "labels", INT64, [None, None])
        inputs = language_inputs(self.graph, self.y, unused if labels is None else labels)
        return Substitution(values, inputs).outputs

    def field(self, x: Tensor, may_pad: bool) -> Field:
        if not x.has_rank or not x.ndim:
            raise Error(
                f"the input {x!r} has no axis for the batch, so it cannot be fed from rows. Make "
                "it a constant of the model, or drive the training yourself with `train-step`."
            )
        may_pad |= "attention_mask" in self.graph.inputs
        field = Field(str(x.name), x.dtype, _row_shape(x.shape), 0 if may_pad else None)
        size = self._vocabularies.get(x)
        return field if size is None else field._replace(limits=(0, size - 1), kind="index")

    def batching(self, inputs: Sequence[Tensor]) -> Callable[[Named, Named], tuple[Named, Named]]:
        """Make a function that computes values for a batch of any size.

        It takes values that have a row for each sample, and values such as a running statistic,
        which are averaged over the runs of the model.
        """
        if (fixed := self.fixed) is None:
            return lambda rows, shared: (rows, shared)
        fed = [
            step_input(self.graph, str(x.name), x.dtype, [None, *_row_shape(x.shape)])
            for x in inputs
        ]
        count = fed[0].shape[0]
        runs = (count + fixed - 1) // fixed
        # The last run is filled up with copies of the last row.
        index = ops.minimum(ops.iota(runs * fixed), count - 1)
        filled = fed if fixed == 1 else [ops.take(x, index, 0) for x in fed]
        grouped = [ops.reshape(x, [runs, fixed, *x.shape[1:]]) for x in filled]

        def batched(rows: Named, shared: Named) -> tuple[Named, Named]:
            values = [*rows.values(), *shared.values()]
            results = vmap(lambda *xs: call(values, dict(zip(inputs, xs, strict=True))))(*grouped)
            joined = (ops.reshape(y, [runs * fixed, *y.shape[2:]]) for y in results)
            means = (ops.mean(y, 0) for y in results[len(rows) :])
            kept = {name: ops.narrow(y, 0, 0, count) for name, y in zip(rows, joined, strict=False)}
            return kept, dict(zip(shared, means, strict=True))

        return batched


def inputs_of(values: Sequence[Tensor]) -> list[Tensor]:
    return [node.outputs[0] for node in ancestors(values) if node.op is P.Input]


def target_name(graph: Graph, number: int = 0) -> str:
    name = f"target_{number}" if number else "target"
    return target_name(graph, number + 1) if name in graph else name


def class_axis_of(y: Tensor, given: int | None) -> int:
    found = prediction_of(y).class_axis if given is None else given
    return ops.as_axis(-1 if found is None else found, y.ndim)


def supervised(
    model: Model, loss: str, is_soft: bool, class_axis: int | None, blank: int
) -> tuple[Term, Field | None]:
    """The term of a named loss, and its target.

    Args:
        is_soft: Whether the target of cross_entropy holds probabilities.
    """
    y = model.y
    score: Score = functools.partial(_score_values, loss)
    if loss == "output":
        rows = y if y.ndim else ops.broadcast_to(y, [inputs_of([y])[0].shape[0]])
        return Term(model.supplied([rows], None), lambda y: (ops.mean(y), _size(y), None)), None
    field = Field(
        target_name(model.graph), tangent_dtype(y.dtype), _row_shape(y.shape), kind="target"
    )
    if loss not in ("mse", "l1"):
        y, axis = logits_of(y, loss, class_axis_of(y, class_axis))
        field = field._replace(limits=(0, 1), kind="probability")
    if loss in ("cross_entropy", "causal_lm", "ctc"):
        if y.ndim < 2 or (loss != "cross_entropy" and y.ndim != 3):
            wanted = "[batch, classes]" if loss == "cross_entropy" else "[batch, steps, classes]"
            raise Error(
                f"{loss} needs a prediction like {wanted}, not {y!r}. Change --loss or --of."
            )
        if loss == "ctc":
            y, axis = ops.moveaxis(y, axis, 2), 2
        classes = y.shape[axis]
        if classes == 1:
            raise Error(
                f"{y!r} has one class, so {loss} is always 0. Use --loss binary-cross-entropy."
            )
        last = classes - 1 if isinstance(classes, int) else math.inf
        shape = (None,) if loss == "ctc" else _row_shape(y.shape[:axis] + y.shape[axis + 1 :])
        if not is_soft:
            field = Field(field.name, INT64, shape, IGNORED, (0, last), "label")
        score = {
            "cross_entropy": functools.partial(_score_classes, axis),
            "causal_lm": functools.partial(_score_tokens),
            "ctc": functools.partial(_score_sequences, blank),
        }[loss]
    target = model.new_input(field)
    is_per_token = loss == "causal_lm" or (
        model.has_cache and field.kind == "label" and y.ndim == 3
    )
    return Term(model.supplied([y, target], target if is_per_token else None), score), field


def staged(model: Model, terms: Sequence[Term]) -> tuple[Staged, list[Tensor]]:
    """The sum of the terms for `save_step`, and the inputs of one run of the model."""
    parts = {f"{i}/{j}": x for i, term in enumerate(terms) for j, x in enumerate(term.operands)}
    inputs = inputs_of(list(parts.values()))
    batched = model.batching(inputs)

    def scored(values: Mapping[str, Tensor]) -> tuple[Tensor, Named]:
        (loss, count, right), *others = (
            term.score(*(values[f"{i}/{j}"] for j in range(len(term.operands))))
            for i, term in enumerate(terms)
        )
        for other, *_ in others:
            loss = loss + ops.astype(other, loss.dtype)
        counts = {COUNT: count} if right is None else {COUNT: count, RIGHT: right}
        return ops.widened(loss), {name: ops.astype(x, FLOAT32) for name, x in counts.items()}

    def finish(values: Named, statistics: Named) -> tuple[Tensor, Named, Named]:
        values, statistics = batched(values, statistics)
        return *scored(values), statistics

    return Staged(scored(parts)[0], parts, finish, ("loss", COUNT)), inputs
