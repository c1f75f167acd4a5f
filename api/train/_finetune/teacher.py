"""Learning to give the outputs of another model.

This is distillation. The teacher runs on each batch in a session of its own, and its outputs are
fed to the step as targets. By default, softmaxes and a language model's logits are compared by
their Kullback-Leibler divergence, and other outputs by their mean squared error.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from ...builder import ops
from ...builder.dtypes import FLOAT32, INT64, Array
from ...builder.errors import Error
from ...builder.graph import Graph
from ...builder.importer.load import load
from ...builder.ir import sizes
from ...builder.ir.tensor import Tensor
from ...gradgen.analysis.caches import results_of
from ...gradgen.analysis.outputs import prediction_of
from ...runtime.session import Session
from .._losses import shaped
from .._objective import logits_of
from .._state import step_input
from .._weights.identity import weights_digest
from .task import Model, Term, class_axis_of, inputs_of, target_name


def _score(
    loss: str, axis: int, y: Tensor, target: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A mean over the rows, or over the tokens that are no padding."""
    y = ops.astype(y, FLOAT32)
    target, is_right = shaped(target, y.shape, "the teacher"), None
    if loss == "cross_entropy":
        # Less the teacher's own entropy, so that a perfect match has a loss of 0.
        log_p = ops.maximum(ops.log_softmax(target, axis), -1e4)
        errors = ops.sum(ops.exp(log_p) * (log_p - ops.log_softmax(y, axis)), axis)
        is_right = ops.argmax(y, axis) == ops.argmax(target, axis)
    else:
        errors = ops.square(y - target) if loss == "mse" else ops.abs(y - target)
    counted = ops.ones_like(errors)
    if mask is not None:
        is_real = ops.reshape(mask != 0, [*mask.shape, *[1] * (errors.ndim - 2)])
        counted = counted * ops.astype(is_real, FLOAT32)
    right = None if is_right is None else ops.sum(ops.astype(is_right, FLOAT32) * counted)
    return ops.sum(errors * counted) / ops.maximum(ops.sum(counted), 1), ops.sum(counted), right


def _paired(own: list[str], theirs: list[str], kind: str) -> dict[str, str]:
    """For each of the teacher's names, that in the model."""
    if len(own) == len(theirs) == 1:
        return {theirs[0]: own[0]}
    if missing := [name for name in theirs if name not in own]:
        raise Error(
            f"the teacher and the model do not share the {kind} {missing[0]!r}. Give the two the "
            "same names" + ", or choose one output with --of" * (kind == "output") + "."
        )
    return {name: name for name in theirs}


def _is_softmax(y: Tensor) -> bool:
    found = prediction_of(y)
    return found.is_exclusive and found.logits is not None


class Teacher:
    """The terms of the loss, and their targets for each batch.

    Args:
        of: Gives the prediction in a graph. The default is every float output.
        loss: "mse", "l1", "cross_entropy", or None to choose.
    """

    def __init__(
        self,
        path: Path,
        student: Model,
        of: Callable[[Graph], Tensor] | None,
        loss: str | None,
        class_axis: int | None,
    ) -> None:
        if loss not in (None, "mse", "l1", "cross_entropy"):
            raise Error(
                f"a teacher is matched by mse, l1 or cross-entropy, not by {loss}. Give --loss one "
                "of those, or leave it out."
            )
        graph = load(path)
        self.digest = graph._structure + weights_digest(graph)
        if of is None:
            own, theirs = results_of(student.graph), results_of(graph)
            names = _paired(list(theirs), list(own), "output")
            pairs = [(own[name], theirs[other]) for name, other in names.items()]
        else:
            pairs = [(of(student.graph), of(graph))]
        self._model = Model(graph, pairs[0][1])
        self.terms: list[Term] = []
        self.losses: list[str] = []
        self.targets: dict[str, Tensor] = {}
        for y, wanted in pairs:
            self._add(
                student, student.batch_first(y), self._model.batch_first(wanted), loss, class_axis
            )

    def _add(
        self, student: Model, y: Tensor, wanted: Tensor, loss: str | None, class_axis: int | None
    ) -> None:
        if y.ndim != wanted.ndim or any(map(sizes.differ, y.shape[1:], wanted.shape[1:])):
            raise Error(
                f"the teacher gives {wanted!r}, and the model {y!r}. Choose a teacher with outputs "
                "of the same shape."
            )
        has_classes = _is_softmax(y) or _is_softmax(wanted) or student.predicts_tokens
        loss, axis = (
            loss or ("cross_entropy" if has_classes else "mse"),
            class_axis_of(y, class_axis),
        )
        if loss == "cross_entropy":
            y, wanted = (logits_of(each, loss, axis)[0] for each in (y, wanted))
        name = target_name(student.graph, len(self.terms))
        target = step_input(student.graph, name, FLOAT32, [student.fixed, *[None] * (y.ndim - 1)])
        mask = student.graph.inputs.get("attention_mask")
        is_per_token = student.tokens is not None and y.ndim == 3
        operands = [y, target, mask] if is_per_token and mask is not None else [y, target]
        score = functools.partial(_score, loss, axis)
        self.terms.append(Term(self._generating(student, operands), score))
        self.losses.append(loss)
        self.targets[name] = ops.astype(wanted, FLOAT32)

    @staticmethod
    def _generating(model: Model, values: list[Tensor]) -> list[Tensor]:
        labels = step_input(model.graph, "labels", INT64, [None, None])
        return model.supplied(values, labels if model.predicts_tokens else None)

    def opened(
        self, fed: list[str], provider: str, threads: int | None
    ) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """Make a function from a batch of the model's inputs `fed` to the targets."""
        values = self._generating(self._model, list(self.targets.values()))
        inputs = inputs_of(values)
        feeds = _paired(fed, [str(x.name) for x in inputs], "input")
        outputs, _ = self._model.batching(inputs)(dict(zip(self.targets, values, strict=True)), {})
        session = Session(outputs, provider, threads=threads)
        return lambda batch: session.run({name: batch[own] for name, own in feeds.items()})
