"""Losses. Each is a mean, and is computed in float32 or better."""

import math

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import FLOAT32, INT64, DType, is_float, is_integer
from ..builder.errors import DTypeError, ShapeError
from ..builder.ir import sizes
from ..builder.ir.node import Origin, originating
from ..builder.ir.sizes import Dim, Shape
from ..builder.ir.tensor import Tensor
from ..builder.ir.values import sizes_tensor
from ..builder.ops import Operand

IGNORED = -100
# The name of the node that fails. ONNX Runtime quotes it, in whatever language drives the step.
BAD_LABEL = "a label is out of range"
# Stands for the logarithm of 0. With -inf, a sum of impossible paths would have no derivative.
_IMPOSSIBLE = -1e30


def shaped(target: Tensor, shape: Shape, loss: str) -> Tensor:
    """`target`, which must have `shape`: broadcasting [n] against [n, 1] trains on nonsense."""
    if target.shape == shape:
        return target
    if target.ndim != len(shape) or any(map(sizes.differ, target.shape, shape)):
        raise ShapeError(
            f"{loss} needs a target of shape {list(shape)}, not {list(target.shape)}. "
            "Reshape the target or the prediction."
        )
    # At run time the first Reshape fails if an axis is too short, the second if one is too long.
    larger = map(sizes.maximum, target.shape, shape)
    target = P.Reshape(target, sizes_tensor(larger), checked=True)
    return P.Reshape(target, sizes_tensor(shape), checked=True)


def _pair(prediction: Operand, target: Operand, loss: str) -> tuple[Tensor, Tensor]:
    wide = ops.widened(ops.as_float(prediction, loss))
    wanted = ops.astype(ops.as_tensor(target, wide.dtype), wide.dtype)
    return wide, wanted if wanted.dims == () else shaped(wanted, wide.shape, loss)


def _checked(labels: Tensor, classes: Dim, dtype: DType) -> tuple[Tensor, Tensor]:
    """Labels that are safe as indices, and a factor of 1 for the loss that fails if one was not.

    A GPU skips a bad index in silence, but leaves a GatherND of uint8 to the CPU, which checks it.
    On an engine that checks no index, the factor is NaN.
    """
    is_bad = (labels < 0) | (labels >= classes)
    has_bad = ops.minimum(ops.sum(ops.astype(is_bad, FLOAT32)), 1)
    place = ops.reshape(ops.astype(has_bad, INT64), [1, 1])
    limit = f": use 0 to {classes - 1}" if isinstance(classes, int) else ""
    with originating(Origin("GatherND", BAD_LABEL + limit)):
        # With a row of one element, IREE's compiler never ends.
        row = P.GatherND(ops.constant([[1, 0]], "uint8"), place)
    # 1 / 1, or 0 / 0.
    is_good = 1 - ops.astype(has_bad, dtype)
    factor = ops.sum(ops.astype(row, dtype)) * is_good / is_good
    return ops.where(is_bad, 0, labels), P.Finite(factor)


@ops.distinct
def mse(prediction: Operand, target: Operand) -> Tensor:
    """Compute the mean squared error.

    Args:
        prediction: A float Tensor or array.
        target: One number, or values with the shape of `prediction`. It is never broadcast.

    Returns:
        A scalar, in float32 or better.

    Example:
        >>> float(og.train.mse([1.0, 3.0], [0.0, 0.0]))
        5.0
    """
    x, wanted = _pair(prediction, target, "mse")
    return ops.mean(ops.square(x - wanted))


@ops.distinct
def l1(prediction: Operand, target: Operand) -> Tensor:
    """Compute the mean absolute error.

    Args:
        prediction: A float Tensor or array.
        target: One number, or values with the shape of `prediction`. It is never broadcast.

    Returns:
        A scalar, in float32 or better.

    Example:
        >>> float(og.train.l1([1.0, -3.0], 0))
        2.0
    """
    x, wanted = _pair(prediction, target, "l1")
    return ops.mean(ops.abs(x - wanted))


@ops.distinct
def binary_cross_entropy(logits: Operand, target: Operand) -> Tensor:
    """Compute the mean cross-entropy of `sigmoid(logits)`, for answers of yes or no.

    Args:
        logits: The scores before the sigmoid.
        target: The probability of yes, usually 0 or 1, with the shape of `logits`.

    Returns:
        A scalar, in float32 or better.

    Example:
        >>> round(float(og.train.binary_cross_entropy([0.0], [1.0])), 3)
        0.693
    """
    x, wanted = _pair(logits, target, "binary_cross_entropy")
    # Neither term is negative, so nothing cancels when the prediction is confident.
    return ops.mean(wanted * ops.softplus(-x) + (1 - wanted) * ops.softplus(x))


@ops.distinct
def cross_entropy(
    logits: Operand, target: Operand, axis: int = -1, *, ignore_index: int = IGNORED
) -> Tensor:
    """Compute the mean cross-entropy of `softmax(logits)`, for one class out of several.

    Args:
        logits: The scores before the softmax.
        target: Class indices, with the shape of `logits` less `axis`. Or floats with the whole
            shape of `logits`, which are probabilities.
        axis: The axis of the classes.
        ignore_index: Entries with this index stay out of the mean.

    Returns:
        A scalar, in float32 or better. It is 0 if no entry is left.

    Example:
        >>> round(float(og.train.cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, -100])), 3)
        0.693
    """
    x = ops.widened(ops.as_float(logits, "cross_entropy"))
    axis = ops.as_axis(axis, x.ndim)
    wanted = ops.as_tensor(target)
    log_p = ops.log_softmax(x, axis)
    if is_float(wanted.dtype):
        p = shaped(ops.astype(wanted, x.dtype), x.shape, "cross_entropy with probabilities")
        # A masked class has a logit of -inf and a probability of 0.
        masked = (p == 0) & ops.isinf(log_p)
        return -ops.mean(ops.sum(p * ops.where(masked, 0, log_p), axis))
    if not is_integer(wanted.dtype):
        raise DTypeError(
            f"cross_entropy needs class indices or probabilities, not {wanted!r}. Convert them "
            "with astype."
        )
    others = x.shape[:axis] + x.shape[axis + 1 :]
    labels = shaped(ops.astype(wanted, INT64), others, f"cross_entropy over axis {axis}")
    counts = labels != ignore_index
    index, factor = _checked(ops.where(counts, labels, 0), x.shape[axis], x.dtype)
    picked = ops.squeeze(ops.take_along_axis(log_p, ops.expand_dims(index, axis), axis), axis)
    count = ops.maximum(ops.sum(ops.astype(counts, x.dtype)), 1)
    return -ops.sum(ops.where(counts, picked, 0)) * factor / count


@ops.distinct
def causal_lm(logits: Operand, target: Operand) -> Tensor:
    """Compute the mean cross-entropy of each next token of a language model.

    The logits have the shape `[batch, tokens, classes]`.

    Args:
        logits: For each token, the scores of the one after it.
        target: As `labels` in transformers: not shifted, and -100 leaves a token out.

    Returns:
        A scalar, which is 0 if no token is left.

    Example:
        >>> loss = og.train.causal_lm(np.zeros((1, 3, 2), "f"), [[0, 1, -100]])
        >>> round(float(og.Session({"loss": loss}).run()["loss"]), 3)
        0.693
    """
    x, labels = ops.as_float(logits, "causal_lm"), ops.as_tensor(target)
    if x.ndim != 3:
        raise ShapeError(
            f"causal_lm needs logits of shape [batch, tokens, classes], not {x!r}. Choose them "
            "with `of`."
        )
    if not is_integer(labels.dtype):
        raise DTypeError(
            f"causal_lm needs token ids as its target, not {labels!r}. Convert them with "
            "astype('int64')."
        )
    labels = shaped(ops.astype(labels, INT64), x.shape[:2], "causal_lm")
    # Shifting the labels spares a copy of the logits.
    padded = ops.pad(labels, [(0, 0), (0, 1)], constant_values=IGNORED)
    return cross_entropy(x, ops.narrow(padded, 1, 1, x.shape[1]))


@ops.distinct
def ctc(
    logits: Operand, target: Operand, blank: int = 0, *, lengths: Operand | None = None
) -> Tensor:
    """Compute the connectionist temporal classification loss of a text or speech recogniser.

    As in `torch.nn.functional.ctc_loss`, each row's loss is divided by its number of labels before
    the mean is taken.

    Args:
        logits: The scores of the classes, of shape [batch, frames, classes].
        target: Class indices of shape [batch, labels], padded on the right with -100.
        blank: The class that stands for no label. A negative one counts from the end.
        lengths: How many frames of each row count, of shape [batch]. The default is all.

    Returns:
        A scalar. It is infinite if a row has too few frames for its labels.

    Example:
        >>> loss = og.train.ctc(np.zeros((1, 2, 2), "f"), [[1, -100]])
        >>> round(float(og.Session({"p": og.exp(-loss)}).run()["p"]), 2)
        0.75
    """
    x, labels = ops.widened(ops.as_float(logits, "ctc")), ops.as_tensor(target)
    if x.ndim != 3:
        raise ShapeError(
            f"ctc needs logits of shape [batch, frames, classes], not {x!r}. Transpose them, or "
            "choose others with `of`."
        )
    if not is_integer(labels.dtype) or labels.ndim != 2:
        raise DTypeError(
            f"ctc needs class indices of shape [batch, labels], not {labels!r}. Pad short rows "
            "with -100."
        )
    (rows, frames, classes), longest = x.shape, labels.shape[1]
    labels = shaped(ops.astype(labels, INT64), (rows, longest), "ctc")
    blanks = ops.zeros([rows, 1], INT64) + (blank + classes if blank < 0 else blank)
    is_label = labels != IGNORED
    count = ops.sum(ops.astype(is_label, INT64), 1, keepdims=True)
    # A blank among the labels, or a label after the padding, is as wrong as one out of range.
    is_wrong = (labels == blanks) | (ops.iota(longest) >= count)
    labels = ops.where(is_label, ops.where(is_wrong, -1, labels), blanks)
    # A path runs through these states: a blank before, between and after the labels.
    pairs = ops.stack([ops.broadcast_to(blanks, labels.shape), labels], 2)
    states = ops.concatenate([ops.reshape(pairs, [rows, 2 * longest]), blanks], 1)
    (states, factor), width = _checked(states, classes, x.dtype), 2 * longest + 1

    def delayed(values: Tensor, by: int, fill: float) -> Tensor:
        return ops.narrow(ops.pad(values, [(0, 0), (by, 0)], constant_values=fill), 1, 0, width)

    index = ops.broadcast_to(ops.expand_dims(states, 1), [rows, frames, width])
    scores = ops.maximum(ops.take_along_axis(ops.log_softmax(x, 2), index, 2), _IMPOSSIBLE)
    impossible = ops.astype(ops.constant(_IMPOSSIBLE), x.dtype)
    # It may skip a blank only between two labels that differ.
    skipping = ops.where(states != delayed(states, 2, -1), 0, impossible)
    ends = None if lengths is None else shaped(ops.as_tensor(lengths), (rows,), "ctc")[:, None]

    def advance(sums: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        ways = [sums, delayed(sums, 1, _IMPOSSIBLE), delayed(sums, 2, _IMPOSSIBLE) + skipping]
        new = ops.logsumexp(ops.stack(ways), 0) + frame[0]
        return new if ends is None else ops.where(
            ops.astype(frame[1], ends.dtype) < ends, new, sums
        ), None

    start = ops.broadcast_to(ops.where(ops.iota(width) == 0, 0, impossible), [rows, width])
    sums, _ = ops.scan(advance, start, (ops.moveaxis(scores, 1, 0), ops.iota(frames)))
    is_last = (ops.iota(width) == 2 * count) | (ops.iota(width) == 2 * count - 1)
    losses = -ops.logsumexp(ops.where(is_last, sums, impossible), 1)
    losses = ops.where(losses > -_IMPOSSIBLE / 2, math.inf, losses)
    return ops.mean(losses * factor / ops.astype(ops.maximum(count[:, 0], 1), x.dtype))
