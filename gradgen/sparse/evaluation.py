"""Primitives in NumPy, for the indices and masks that follow from constants alone.

A sparsity pattern is fixed before the model runs. If NumPy and the runtime rounded `floor(exp(c))`
differently, it would hold the wrong index. So only what every runtime computes alike is evaluated,
such as integers, comparisons and the arithmetic that IEEE 754 fixes. The rest counts as unknown,
which can only add entries to the pattern.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import FLOAT32, FLOAT64, Array, is_float
from ...builder.ir.node import Node
from .patterns import Ints, numbered

# IEEE 754 leaves these no freedom, so every runtime gets the same floats.
_ROUNDED_ALIKE = (P.Add, P.Sub, P.Mul, P.Div, P.Sqrt, P.Cast)
_INDEX_OPERATORS = ("NonZero", "ScatterElements")


def is_reproducible(node: Node) -> bool:
    """Whether `evaluate` can give exactly what a runtime will."""
    op, dtype = node.op, node.outputs[0].dtype
    if op is P.Onnx:
        form = node.attrs["form"]
        return not form.domain and form.op_type in _INDEX_OPERATORS and dtype.kind in "iu"
    if op.fold is None:
        return False
    if not is_float(dtype):
        return dtype.kind in "iub"
    if op in _ROUNDED_ALIKE:
        return dtype in (FLOAT32, FLOAT64)
    return op is P.Constant or op.kind == "alias" or op.piecewise or op.linear


def _index_operator(form: P.Form, x: Array, *others: Array) -> Array | None:
    if form.op_type == "NonZero":
        return np.array(np.nonzero(x)) if x.ndim else None
    attrs, (index, updates) = form.attribute_values(), others
    axis = attrs.get("axis", 0)
    inside = (-x.shape[axis] <= index) & (index < x.shape[axis])
    if attrs.get("reduction") != "max" or not inside.all():
        return None
    key: list[Array] = list(np.indices(index.shape, sparse=True))
    result = x.copy()
    key[axis] = index
    np.maximum.at(result, tuple(key), updates)
    return result


def _adds_exactly(x: Array) -> bool:
    """Whether its sums are alike in every order, as those of integers and of a mask are."""
    if not is_float(x.dtype):
        return True
    return x.dtype in (FLOAT32, FLOAT64) and x.size < 2**24 and bool(((x == 0) | (x == 1)).all())


def evaluate(node: Node, arrays: Sequence[Array]) -> Array | None:
    """The result of a reproducible node."""
    op = node.op
    if op.summing and not all(map(_adds_exactly, arrays)):
        return None
    if op is P.Onnx:
        return _index_operator(node.attrs["form"], *arrays)
    with np.errstate(all="ignore"):
        result = op.fold(*arrays, **node.attrs) if op.fold else None
        return (
            None if result is None else np.asarray(result).astype(node.outputs[0].dtype, copy=False)
        )


def pooling_choices(form: P.Form, image: Ints, result: Ints) -> list[Array] | None:
    """For each tap of a MaxPool, the flat position that its index output may name."""
    attrs, rank = form.attribute_values(), len(image) - 2
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" or attrs.get("storage_order") or 0 in image:
        return None
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    taps = []
    for axis, size in enumerate(attrs["kernel_shape"]):
        starts = np.arange(result[2 + axis]) * strides[axis] - attrs.get("pads", [0] * rank)[axis]
        places = starts + np.arange(size)[:, None] * dilations[axis]
        inside = (places >= 0) & (places < image[2 + axis])
        if not inside.any(0).all():
            return None
        # A tap in the margin repeats one that is not.
        taps.append(np.where(inside, places, np.where(inside, places, -1).max(0)))
    positions = numbered(image)
    return [positions[(..., *np.ix_(*places))] for places in itertools.product(*taps)]
