"""Support vector machines, and the distances between all pairs of rows."""

import itertools

import numpy as np

from ... import ops
from ... import primitives as P
from ...dtypes import FLOAT32, FLOAT64, Array
from ...errors import ShapeError
from ...ir.tensor import Tensor
from ..operators.image.spatial import choice
from ..registry import NodeInfo, importer
from .classical import ML, Floats, as_matrix, as_rows, labels_of, of_two_classes, transformed
from .microsoft import MICROSOFT

# How ONNX Runtime couples the probabilities of pairs: their least value, and when it stops.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """In float64, where |a|² - 2ab + |b|² loses little, and no array holds every difference."""
    a, b = ops.astype(a, FLOAT64), ops.astype(b, FLOAT64)
    return ops.sum(a * a, 1, keepdims=True) + ops.sum(b * b, 1) - 2 * (a @ b.T)


@importer("CDist", domain=MICROSOFT, keep=False)
def _distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    origin = ops.stop_gradient(ops.sum(b[:1], 0, keepdims=True))
    origin = ops.astype(ops.where(ops.isfinite(origin), origin, 0), FLOAT64)
    squares = _squared_distances(*(ops.astype(each, FLOAT64) - origin for each in (a, b)))
    if choice(metric, "metric", "sqeuclidean", "euclidean") == "sqeuclidean":
        return ops.astype(P.Surrogate(ops.maximum(squares, 0), squares), a.dtype)
    # As for a norm, the derivative between points that coincide is 0.
    coincide = squares <= 0
    return ops.astype(ops.where(coincide, 0, ops.sqrt(ops.where(coincide, 1, squares))), a.dtype)


def _kernels(x: Tensor, vectors: Array, kind: str, parameters: Floats) -> Tensor:
    if len(parameters) < 3:
        raise ShapeError(f"its kernel_params are {list(parameters)}, not gamma, coef0 and degree.")
    gamma, shift, degree = parameters[:3]
    if kind == "RBF":
        return ops.exp(ops.astype(-gamma * _squared_distances(x, ops.constant(vectors)), x.dtype))
    products = x @ vectors.T
    if choice(kind, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID") == "LINEAR":
        return products
    inner = products * gamma + shift
    return ops.tanh(inner) if kind == "SIGMOID" else inner**degree


@importer("SVMRegressor", domain=ML)
def _regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    # ONNX Runtime ignores it.
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Tensor:
    x = as_rows(x)
    if n_supports:
        x = _kernels(x, as_matrix(support_vectors, n_supports), kernel_type, kernel_params)
    y = x @ as_matrix(coefficients[: n_supports or None], 1).T + rho[0]
    return ops.where(y > 0, ops.ones_like(y), -1) if one_class else y


def _pair_weights(coefficients: Array, counts: tuple[int, ...]) -> Array:
    """What each support vector adds to the score of each pair of classes."""
    own = [slice(*bounds) for bounds in itertools.pairwise(np.cumsum([0, *counts]))]
    pairs = list(itertools.combinations(range(len(counts)), 2))
    weights = np.zeros((sum(counts), len(pairs)), FLOAT32)
    for column, (i, j) in enumerate(pairs):
        weights[own[i], column] = coefficients[j - 1, own[i]]
        weights[own[j], column] = coefficients[i, own[j]]
    return weights


def _coupled(logits: Tensor, classes: int) -> Tensor:
    """The probabilities of all classes, from the logit with which each beats each later one.

    They minimise p Q p (Wu, Lin and Weng, 2004, second method). The kernel stops up to half a
    percent short of the minimum, so the derivatives go through its sweeps.
    """
    pairs = classes * (classes - 1) // 2
    upper, table = np.triu_indices(classes, 1), np.full((classes, classes), 2 * pairs)
    table[upper], table.T[upper] = np.arange(pairs), pairs + np.arange(pairs)
    chances = ops.sigmoid(ops.concatenate([logits, -logits], 1))
    chances = ops.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    wins = ops.take(ops.pad(chances, [(0, 0), (0, 1)]), ops.constant(table), 1)
    identity = ops.constant(np.eye(classes, dtype=FLOAT32))
    diagonal = ops.sum(wins * wins, 1)
    q = identity * diagonal[:, None] - wins * wins.mT

    def slopes(p: Tensor) -> Tensor:
        return ops.sum(q * p[:, None], 2)

    def excess(p: Tensor, slope: Tensor) -> Tensor:
        return ops.sum(p * slope, 1, keepdims=True) - slope

    def is_open(p: Tensor) -> Tensor:
        return ops.any(ops.abs(excess(p, slopes(p))) >= _TOLERANCE / classes, 1, keepdims=True)

    def improve(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], None]:
        (p, slope), (unit, row) = state, rows
        step = ops.sum(excess(p, slope) / diagonal * unit, 1, keepdims=True)
        return [(p + step * unit) / (1 + step), (slope + step * row) / (1 + step)], None

    def sweep(_: Tensor, p: Tensor) -> list[Tensor]:
        better = ops.scan(improve, [p, slopes(p)], [identity, ops.swapaxes(q, 0, 1)])[0][0]
        p = ops.where(is_open(p), better, p)
        return [ops.any(is_open(p)), p]

    start = ops.full([logits.shape[0], classes], 1 / classes, FLOAT32)
    return ops.general_loop(_MOST_SWEEPS, True, [start], sweep)[0][0]


@importer("SVMClassifier", domain=ML)
def _classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: tuple[int, ...] = (),
    node: NodeInfo,
) -> list[Tensor]:
    x = as_rows(x)
    labels = labels_of(node, classlabels_strings, x)
    classes, count = len(classlabels_strings or classlabels_ints), sum(vectors_per_class)
    if not count:
        scores = x @ as_matrix(coefficients, classes).T + rho[0]
        return [labels, transformed(scores, post_transform)]
    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ShapeError(f"its vectors_per_class do not fit its {classes} classes.")
    kernels = _kernels(x, as_matrix(support_vectors, count), kernel_type, kernel_params)
    rows = as_matrix(coefficients, classes - 1, count)
    scores = kernels @ _pair_weights(rows, vectors_per_class)
    scores = scores + as_matrix(rho, 1, classes * (classes - 1) // 2)
    if prob_a:
        gain, shift = (as_matrix(each, 1, len(rho)) for each in (prob_a, prob_b))
        scores = _coupled(-(scores * gain + shift), classes)
    elif classes == 2 and post_transform == "NONE":
        scores = ops.concatenate([-scores, scores], 1)
    elif classes == 2:
        return [labels, of_two_classes(scores, post_transform)]
    return [labels, transformed(scores, post_transform)]
