"""Attributions: how much each element of a value counts towards a model's result.

Each is a Tensor, so `og.save` writes it as one plain ONNX file.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from .builder import ops
from .builder import primitives as P
from .builder.dtypes import tangent_dtype
from .builder.errors import Error, NotDifferentiableError, ShapeError, warn_of_derivative
from .builder.importer.single import op
from .builder.ir.interpreter import Env
from .builder.ir.node import Node
from .builder.ir.tensor import Tensor
from .builder.ir.trees import entries_for, flat, is_nested, with_leaves
from .builder.ir.walk import ancestors
from .builder.ops import Operand
from .builder.substitution import Substitution, check_replaceable
from .gradgen.analysis import features
from .gradgen.analysis.dependence import unrelated
from .gradgen.analysis.outputs import prediction_of
from .gradgen.derivatives import finished, float_tensors, grad

__all__ = ["grad_cam", "integrated_gradients", "smoothgrad"]

# Finding the points of the quadrature takes the cube of their number.
_MOST_STEPS = 2000


class _Moved(Substitution):
    """y at another point, with the random numbers that it has at this one."""

    def compute(self, node: Node, env: Env) -> Sequence[Tensor]:
        if not self.is_affected(node, env) or not P.draws_random(node):
            return super().compute(node, env)
        if P.bodies_of(node):
            raise NotDifferentiableError(
                f"cannot explain a result of {node.origin.name or node.origin.op!r}: its body "
                "draws random numbers, which would differ at each point. Draw them outside it."
            )
        return node.outputs

    def override(self, old: Tensor, computed: Tensor, env: Env) -> Tensor:
        # Each value moves along its own line, also if it is computed from another that moves.
        return self._fitted(self._replacements[old], old, env)


def _at(y: Tensor, xs: Sequence[Tensor], points: Sequence[Tensor]) -> Tensor:
    return _Moved([y], dict(zip(xs, points, strict=True))).outputs[0]


def _require_count(count: object, what: str, most: int) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= most:
        raise Error(f"{what} must be a whole number from 1 to {most}, not {count!r:.60}.")


def _checked(y: Tensor, x: Tensor | Sequence[Tensor], cotangent: Operand | None) -> list[Tensor]:
    """The values to attribute to, after a warning if the answer can only be 0."""
    xs = float_tensors(x, "x")
    if not isinstance(y, Tensor):
        raise Error(
            f"an attribution explains one Tensor, not {y!r:.60}. To get an output of a loaded "
            "model, use g[name]."
        )
    if not xs or len(set(xs)) < len(xs):
        raise Error("x must list at least one Tensor, and each only once.")
    check_replaceable(xs, ancestors(float_tensors(y, "y")), "be explained")
    for idle in unrelated([y], xs):
        if idle.node.inputs and idle.name is None:
            raise NotDifferentiableError(
                f"y does not depend on {idle!r}. Give the very Tensor that y was computed from, "
                "and not a slice or a transpose of it. Grad-CAM takes channels on any axis."
            )
        warn_of_derivative(f"y does not depend on {idle!r}, so its attribution is zero.")
    found = prediction_of(y)
    if cotangent is None and found.meaning == "probabilities" and found.is_exclusive:
        warn_of_derivative(
            "y holds probabilities that add up to 1 whatever x is, so every attribution to their "
            "sum is 0. Explain one class, as in y[:, 3], or weigh the classes with `cotangent`."
        )
    return xs


def _each(given: Any, x: Tensor | Sequence[Tensor], what: str) -> list[Any]:
    """One entry for each of x, from a list of as many or from one for all."""
    if isinstance(x, Tensor):
        return [given]
    if not is_nested(given):
        return [given] * len(flat(x))
    if len(given) != len(x):
        raise ShapeError(f"{what} has {len(given)} entries, and x has {len(x)}. Give one for each.")
    return entries_for(x, given, what, may_stack=True)


def _widened(x: Tensor) -> Tensor:
    return ops.astype(x, tangent_dtype(x.dtype))


def _in_dtype_of(wide: Tensor, given: Operand) -> Tensor:
    return ops.astype(ops.as_tensor(given, wide.dtype), wide.dtype)


def _sums_of_gradients(
    y: Tensor,
    xs: list[Tensor],
    cotangent: Operand | None,
    count: int,
    term: Callable[[Tensor], tuple[list[Tensor], Operand]],
) -> Sequence[Tensor]:
    """Add up the gradients at the points that `term` gives, each with its factor.

    A loop takes one point at a time, so the memory is that of one gradient.
    """

    def step(index: Tensor, *totals: Tensor) -> list[Tensor]:
        wide, factor = term(index)
        points = [P.Identity(ops.astype(p, x.dtype)) for p, x in zip(wide, xs, strict=True)]
        pairs = zip(totals, grad(_at(y, xs, points), points, cotangent), strict=True)
        return [t + _in_dtype_of(t, factor) * ops.astype(each, t.dtype) for t, each in pairs]

    return ops.fori_loop(count, step, [ops.zeros_like(_widened(x)) for x in xs])


def integrated_gradients(
    y: Tensor,
    x: Tensor | Sequence[Tensor],
    baseline: Any = 0,
    steps: int = 32,
    *,
    cotangent: Operand | None = None,
    with_error: bool = False,
) -> Any:
    """Share the change in `sum(y)` between `baseline` and `x` out among the elements of `x`.

    Each share is the element's distance from the baseline, times its mean gradient on the way.

    Args:
        y: What to explain.
        x: Any float value, such as an image or the embeddings of tokens, or a list of values that
            move together.
        baseline: A number, an array or a Tensor that broadcasts to `x`. For a list, also a list.
        steps: The number of points of the Gauss-Legendre quadrature.
        cotangent: Weights for the elements of `y`, such as a one-hot class. They stay what they
            are at `x`, whereas an argmax inside `y` would change along the line.
        with_error: If true, the result is `(shares, error)`. The error is a scalar: the sum of
            all shares, less the change that they should add up to. More steps make it smaller.

    Returns:
        A Tensor in the shape of `x`, or a list of them if `x` is a list.

    Example:
        >>> x = og.Graph().input("x", "float32", [2])
        >>> shares = og.explain.integrated_gradients(x[0] ** 2 * x[1], x)
        >>> og.Session({"shares": shares}).run({"x": [3, 1]})["shares"].round(3).tolist()
        [6.0, 3.0]
    """
    _require_count(steps, "steps", _MOST_STEPS)
    xs = _checked(y, x, cotangent)
    starts, distances = [], []
    for wide, given in zip(map(_widened, xs), _each(baseline, x, "baseline"), strict=True):
        start = ops.broadcast_to(_in_dtype_of(wide, given), wide.shape)
        starts.append(ops.checked_shape(start, wide.shape, "the baseline"))
        distances.append(wide - starts[-1])
    roots, weights = np.polynomial.legendre.leggauss(steps)
    widest = max((each.dtype for each in starts), key=lambda dtype: dtype.itemsize)
    places, factors = (ops.constant(each / 2, widest) for each in (roots + 1, weights))

    def term(i: Tensor) -> tuple[list[Tensor], Tensor]:
        lines = zip(starts, distances, strict=True)
        return [start + _in_dtype_of(start, places[i]) * way for start, way in lines], factors[i]

    means = _sums_of_gradients(y, xs, cotangent, steps, term)
    wide_shares = [way * mean for way, mean in zip(distances, means, strict=True)]
    shares = with_leaves(x, list(map(finished, wide_shares, xs)))
    if not with_error:
        return shares
    before = _at(y, xs, [ops.astype(s, each.dtype) for s, each in zip(starts, xs, strict=True)])
    change = _widened(y) - _widened(before)
    change = change if cotangent is None else change * _in_dtype_of(change, cotangent)
    error = -ops.sum(change)
    for each in wide_shares:
        error = error + _in_dtype_of(error, ops.sum(each))
    return shares, error


def grad_cam(
    y: Tensor,
    layer: Tensor,
    *,
    cotangent: Operand | None = None,
    channel_axis: int | None = None,
) -> Tensor:
    """Weigh the channels of `layer` by their mean gradients of `sum(y)`, add them, and apply ReLU.

    Args:
        y: What to explain.
        layer: A feature map of a convolutional network, or the tokens of a transformer.
        cotangent: Weights for the elements of `y`, such as a one-hot class.
        channel_axis: The axis of the channels. By default the layers before and after tell it.
            If they do not, it is 1, and you get a `DerivativeWarning`.

    Returns:
        A Tensor in the shape of `layer` without that axis.

    Example:
        >>> h = og.Graph().input("h", "float32", [1, 2, 2])
        >>> heat = og.explain.grad_cam(h[:, 0] - h[:, 1], h, channel_axis=1)
        >>> og.Session({"heat": heat}).run({"h": [[[3, 1], [1, 2]]]})["heat"].tolist()
        [[2.0, 0.0]]
    """
    if not isinstance(layer, Tensor) or layer.ndim < 2:
        raise ShapeError(f"Grad-CAM needs one Tensor with samples and channels, not {layer!r:.60}.")
    _checked(y, layer, cotangent)
    if channel_axis is None and (channel_axis := features.channel_axis(layer, [y])) is None:
        channel_axis = 1
        warn_of_derivative(
            f"no layer tells which axis of {layer!r} holds the channels, so Grad-CAM takes axis 1. "
            "Say which it is with channel_axis."
        )
    channels, wide = ops.as_axis(channel_axis, layer.ndim), _widened(layer)
    importance = ops.astype(grad(y, layer, cotangent), wide.dtype)
    if positions := features.position_axes(layer, channels):
        importance = ops.mean(importance, positions, keepdims=True)
    return finished(ops.relu(ops.sum(importance * wide, channels)), layer)


def smoothgrad(
    y: Tensor,
    x: Tensor | Sequence[Tensor],
    noise: float | Tensor | Sequence[float | Tensor],
    samples: int = 32,
    *,
    cotangent: Operand | None = None,
) -> Any:
    """Average the gradient of `sum(y)` under Gaussian noise on `x`. Each run draws new noise.

    Args:
        y: What to explain.
        x: Any float value, or a list of values that all get noise at once.
        noise: The standard deviation, in the units of `x`. For a list, also a list.
        samples: The number of draws.
        cotangent: Weights for the elements of `y`, such as a one-hot class. The noise does not
            change them.

    Returns:
        A Tensor in the shape of `x`, or a list of them if `x` is a list.

    Example:
        >>> x = og.Graph().input("x", "float32", [])
        >>> slope = og.explain.smoothgrad(og.relu(x), x, noise=1, samples=4000)
        >>> round(float(og.Session({"slope": slope}).run({"x": 0})["slope"]), 1)
        0.5
    """
    _require_count(samples, "samples", 2**24)
    xs = _checked(y, x, cotangent)
    noisy = []
    for wide, given in zip(map(_widened, xs), _each(noise, x, "noise"), strict=True):
        is_valid = isinstance(given, Real) and 0 <= float(given) < math.inf
        if not is_valid and not isinstance(given, Tensor):
            raise Error(f"noise is a standard deviation, of 0 or more, not {given!r:.60}.")
        noisy.append((wide, _in_dtype_of(wide, given)))

    def term(_: Tensor) -> tuple[list[Tensor], int]:
        return [wide + spread * op("RandomNormalLike", wide) for wide, spread in noisy], 1

    totals = _sums_of_gradients(y, xs, cotangent, samples, term)
    return with_leaves(x, [finished(t / samples, each) for t, each in zip(totals, xs, strict=True)])
