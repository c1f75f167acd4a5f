"""Primitives that move elements. Shapes come as tensors of sizes, which are trusted."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import INT64, Array
from ..errors import ShapeError
from ..ir import sizes
from ..ir.node import Kept, Kind, Node, Primitive, Signature
from ..ir.sizes import Dim, Shape, Size
from ..ir.tensor import Tensor
from ..ir.values import dims_in, elements
from .axes import but_named_axes, from_the_end

_FIRST = slice(1)
# Appending h[-1:] to h adds a term to a dynamic length each time, and doubles the other terms.
_MOST_TERMS = 8


def _moving(
    name: str, kind: Kind, infer: Callable[..., Signature], fold: Any, **options: Any
) -> Primitive:
    traits: dict[str, Any] = {"differentiable": _FIRST, "kept_axes": but_named_axes, **options}
    return Primitive(name, infer, kind=kind, fold=fold, fold_sizes=fold, linear=True, **traits)


def _given_shape(x: Tensor, shape: Tensor, checked: bool = False) -> Signature:
    return x.dtype, dims_in(shape)


def replace_axes(shape: Shape, axes: Sequence[int], replacements: Sequence[Dim]) -> Shape:
    changed = dict(zip(axes, replacements, strict=True))
    return tuple(changed.get(axis, size) for axis, size in enumerate(shape))


def _resized(x: Tensor, starts: Tensor, lengths: Tensor, axes: Any, steps: Any) -> Signature:
    return x.dtype, replace_axes(x.shape, axes, elements(lengths))


def _window(rank: int, starts: Array, lengths: Any, axes: Any, steps: Any) -> tuple[slice, ...]:
    key = [slice(None)] * rank
    for axis, start, length, step in zip(axes, starts, lengths, steps, strict=True):
        key[axis] = slice(start, start + length * step, step)
    return tuple(key)


def _fold_slice(x: Array, starts: Array, lengths: Array, axes: Any, steps: Any) -> Array | None:
    return None if starts.dtype == object else x[_window(x.ndim, starts, lengths, axes, steps)]


def _fold_pad(x: Array, starts: Array, totals: Array, axes: Any, steps: Any) -> Array | None:
    if starts.dtype == object:
        return None
    shape: Any = replace_axes(x.shape, axes, totals.tolist())
    padded = np.zeros(shape, x.dtype)
    padded[_window(x.ndim, starts, [x.shape[axis] for axis in axes], axes, steps)] = x
    return padded


def _concat_signature(*parts: Tensor, axis: int) -> Signature:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if part.ndim != len(shape):
            raise ShapeError(
                f"concatenate needs equal ranks, not {parts[0]!r} and {part!r}. Add an axis to the "
                "smaller one, as in x[None]."
            )
        for i, size in enumerate(part.shape):
            shape[i] = size if i == axis else sizes.agree(shape[i], size, "concatenate")
    lengths = [part.shape[axis] for part in parts]
    shape[axis] = length = sizes.total(lengths)
    if isinstance(length, Size) and max(len(sizes.terms_of(n)) for n in lengths) > _MOST_TERMS:
        shape[axis] = sizes.as_atom(length)
    return parts[0].dtype, tuple(shape)


def _fold_reshape(x: Array, shape: Array, checked: bool = False) -> Array:
    return x.reshape(shape.tolist())


def _last_axes_alike(node: Node, position: int) -> Kept:
    x, y = node.inputs[0], node.outputs[0]
    ends = zip(x.shape[::-1], y.shape[::-1], strict=False)
    count = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], ends)))
    is_same = node.op is Assume and x.ndim == y.ndim
    return from_the_end(node, 0, () if is_same else range(-x.ndim, -count))


# With `checked`, export keeps the node though it changes nothing, so that a wrong size fails.
Reshape = _moving("Reshape", "reshape", _given_shape, _fold_reshape, kept_axes=_last_axes_alike)
# The identity, with a shape that is known to be equal at run time though its symbols differ.
Assume = _moving("Assume", "reshape", _given_shape, _fold_reshape, kept_axes=_last_axes_alike)
# One-sided broadcasting: the result has exactly the given shape.
Expand = _moving(
    "Expand",
    "selection",
    _given_shape,
    lambda x, shape: np.broadcast_to(x, shape.tolist()),
    kept_axes=from_the_end,
)
Transpose = _moving(
    "Transpose",
    "selection",
    lambda x, perm: (x.dtype, tuple(x.shape[axis] for axis in perm)),
    lambda x, perm: x.transpose(perm),
    kept_axes=lambda node, _: np.argsort(node.attrs["perm"]).tolist(),
)
Flip = _moving(
    "Flip", "selection", lambda x, axes: (x.dtype, x.shape), lambda x, axes: np.flip(x, axes)
)
# Slice(x, starts, lengths) takes elements a positive static step apart, all within bounds.
Slice = _moving("Slice", "selection", _resized, _fold_slice)
# Pad(x, starts, totals) is its adjoint: it puts them back among zeros.
Pad = _moving("Pad", "placement", _resized, _fold_pad)
Concat = _moving(
    "Concat",
    "sum",
    _concat_signature,
    lambda *parts, axis: np.concatenate(parts, axis),
    differentiable=None,
)
# 0, 1, ..., length - 1
Iota = Primitive(
    "Iota",
    lambda length: (INT64, elements(length)),
    fold=lambda length: np.arange(length.item()),
    differentiable=slice(0),
)
