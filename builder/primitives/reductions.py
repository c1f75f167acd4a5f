"""Primitives that combine elements along axes. Reductions keep the reduced axes, with size 1."""

from typing import Any

import numpy as np

from ..ir.node import Primitive, Signature
from ..ir.tensor import Tensor
from .axes import but_named_axes


def _reduced(x: Tensor, axes: tuple[int, ...]) -> Signature:
    return x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _reduction(name: str, function: Any, on_sizes: bool = False, **traits: Any) -> Primitive:
    def fold(x: Any, axes: tuple[int, ...]) -> Any:
        return function(x, axes, keepdims=True) if x.size else None

    traits |= {"fold_sizes": fold if on_sizes else None, "kept_axes": but_named_axes}
    return Primitive(name, _reduced, fold=fold, **traits)


def _running_sum(x: Any, axis: int, exclusive: bool, reverse: bool) -> Any:
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(rows.cumsum(0)[:: -1 if reverse else 1], 0, axis)


def _same(x: Tensor, **attrs: Any) -> Signature:
    return x.dtype, x.shape


def _normalize_signature(x: Tensor, epsilon: float) -> list[Signature]:
    return [(x.dtype, x.shape), (x.dtype, (*x.shape[:-1], 1))]


ReduceSum = _reduction(
    "ReduceSum", np.sum, on_sizes=True, kind="reduction", linear=True, summing=True
)
ReduceProd = _reduction("ReduceProd", np.prod, on_sizes=True, summing=True)
ReduceMax = _reduction("ReduceMax", np.max, piecewise=True)
ReduceMin = _reduction("ReduceMin", np.min, piecewise=True)

CumSum = Primitive(
    "CumSum",
    _same,
    kind="reduction",
    kept_axes=but_named_axes,
    fold=_running_sum,
    linear=True,
    summing=True,
)
Softmax = Primitive("Softmax", _same, kept_axes=but_named_axes, summing=True)
LogSoftmax = Primitive("LogSoftmax", _same, kept_axes=but_named_axes, summing=True)
# Standardises the last axis; the second output is 1 / sqrt(variance + epsilon).
Normalize = Primitive("Normalize", _normalize_signature, multiple_results=True, summing=True)
