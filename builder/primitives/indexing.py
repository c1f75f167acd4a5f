"""Gathers, and the scatter-adds that are their adjoints. Indices may repeat and be negative."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import Array
from ..ir.node import Attrs, Kept, Node, Primitive, Signature
from ..ir.tensor import Tensor
from ..ir.values import elements
from .axes import all_but, but_named_axes


def _take_signature(x: Tensor, index: Tensor, axis: int, ordered: bool) -> Signature:
    return x.dtype, x.shape[:axis] + index.shape + x.shape[axis + 1 :]


def _take_add_signature(
    updates: Tensor, index: Tensor, length: Tensor, axis: int, ordered: bool
) -> Signature:
    shape = updates.shape
    return updates.dtype, shape[:axis] + elements(length) + shape[axis + index.ndim :]


def _gather_nd_signature(x: Tensor, index: Tensor) -> Signature:
    return x.dtype, index.shape[:-1] + x.shape[int(index.shape[-1]) :]


def _scattered(updates: Tensor, index: Tensor, shape: Tensor, **attrs: Any) -> Signature:
    return updates.dtype, elements(shape)


def index_columns(attrs: Attrs, index: Array) -> list[Array]:
    """One array for each axis that is indexed. Only the N-d forms have no attribute `axis`."""
    return [index] if "axis" in attrs else list(np.moveaxis(index, -1, 0))


def numpy_key(attrs: Attrs, columns: Sequence[Array], shape: Sequence[int]) -> Any:
    """NumPy's index for a gather from `shape` or a scatter into it; None if it is out of range."""
    axis = attrs.get("axis", 0)
    for index, length in zip(columns, shape[axis:], strict=False):
        if index.dtype == object or ((index < -length) | (index >= length)).any():
            return None
    if attrs.keys() == {"axis"}:
        grid = np.indices(columns[0].shape, sparse=True)
        return (*grid[:axis], columns[0], *grid[axis + 1 :])
    return (*[slice(None)] * axis, *columns, ...)


def _fold_gather(x: Array, index: Array, **attrs: Any) -> Array | None:
    key = numpy_key(attrs, index_columns(attrs, index), x.shape)
    return None if key is None else np.asarray(x[key], x.dtype)


def _fold_scatter(updates: Array, index: Array, sizes: Array, **attrs: Any) -> Array | None:
    shape = sizes.tolist()
    if "ordered" in attrs:
        shape = [
            *updates.shape[: attrs["axis"]],
            *shape,
            *updates.shape[attrs["axis"] + index.ndim :],
        ]
    key, total = (
        numpy_key(attrs, index_columns(attrs, index), shape),
        np.zeros(shape, updates.dtype),
    )
    if key is None:
        return None
    np.add.at(total, key, updates)
    return total


def _but_index_axes(node: Node, position: int) -> Kept:
    axis, rank = node.attrs["axis"], node.inputs[1].ndim
    return [*range(axis), *[None] * rank, *range(axis + 1, node.outputs[0].ndim)]


def _indexing(name: str, infer: Callable[..., Signature], kept: Any, **traits: Any) -> Primitive:
    return Primitive(name, infer, kept_axes=kept, differentiable=slice(1), linear=True, **traits)


_GATHER: dict[str, Any] = {"kind": "gather", "fold": _fold_gather, "fold_sizes": _fold_gather}
_SCATTER: dict[str, Any] = {"kind": "scatter", "fold": _fold_scatter, "summing": True}

# `ordered` states that the index is a vector of non-negative numbers that never fall.
Take = _indexing("Take", _take_signature, but_named_axes, **_GATHER)
TakeAdd = _indexing("TakeAdd", _take_add_signature, _but_index_axes, **_SCATTER)

# ONNX's GatherElements: the result has the shape of the index.
TakeAlong = _indexing(
    "TakeAlong", lambda x, index, axis: (x.dtype, index.shape), but_named_axes, **_GATHER
)
TakeAlongAdd = _indexing("TakeAlongAdd", _scattered, but_named_axes, **_SCATTER)

GatherND = _indexing(
    "GatherND",
    _gather_nd_signature,
    lambda node, _: all_but(node, range(int(node.inputs[1].shape[-1]))),
    **_GATHER,
)
GatherNDAdd = _indexing(
    "GatherNDAdd",
    _scattered,
    lambda node, _: all_but(node, range(node.inputs[1].ndim - 1)),
    **_SCATTER,
)
