"""Tensors made from nothing but a shape."""

from numpy.typing import DTypeLike

from .. import primitives as P
from ..dtypes import WEAK_FLOAT, as_dtype, is_float
from ..errors import DTypeError, Error, ShapeError
from ..ir import sizes
from ..ir.sizes import Dim, Shape
from ..ir.tensor import Tensor
from ..ir.values import shape_of, sizes_tensor
from .arithmetic import where, widened
from .operands import Operand, ShapeLike, as_axis, as_index, as_shape, as_size, as_tensor, astype
from .shaping import broadcast_arrays, broadcast_to, expand_dims, flatten, reshape


def _typed(value: Operand, dtype: DTypeLike | None) -> Tensor:
    return as_tensor(value) if dtype is None else astype(as_tensor(value, as_dtype(dtype)), dtype)


def full(shape: ShapeLike, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Make a Tensor of `shape` that is filled with `fill_value`, like `numpy.full`."""
    return broadcast_to(_typed(fill_value, dtype), as_shape(shape))


def zeros(shape: ShapeLike, dtype: DTypeLike = WEAK_FLOAT) -> Tensor:
    """Make a Tensor of zeros, like `numpy.zeros`. By default it is a weakly typed float."""
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = WEAK_FLOAT) -> Tensor:
    """Make a Tensor of ones, like `numpy.ones`. By default it is a weakly typed float."""
    return full(shape, 1, dtype)


def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Fill the shape of `x` with `fill_value`, like `numpy.full_like`."""
    x = as_tensor(x)
    filled = P.Expand(_typed(fill_value, x.dtype if dtype is None else dtype), shape_of(x))
    if filled.graph is None:
        filled.graph = x.graph
    return filled


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Make zeros with the shape of `x`, like `numpy.zeros_like`."""
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Make ones with the shape of `x`, like `numpy.ones_like`."""
    return full_like(x, 1, dtype)


def iota(length: Dim, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, ..., length - 1 along `axis` of a Tensor whose other sizes are 1."""
    counter = P.Iota(sizes_tensor([length], scalar=True))
    return reshape(counter, [length if i == axis % rank else 1 for i in range(rank)])


def arange(
    start: Dim | Tensor, stop: Dim | Tensor | None = None, step: int = 1, dtype: DTypeLike = "int64"
) -> Tensor:
    """Count from `start` up to `stop`, or from 0 up to `start`, like `numpy.arange`.

    Both are integers, and may be dynamic sizes. `step` is an int. For other steps, use `linspace`.
    """
    first, last = (0, as_size(start)) if stop is None else (as_size(start), as_size(stop))
    if not isinstance(step, int) or step == 0:
        raise ShapeError(
            f"the step of arange must be an int other than 0, not {step!r}. For a fractional step, "
            "use og.linspace."
        )
    span = last - first if step > 0 else first - last
    counter = iota(sizes.maximum(sizes.ceildiv(span, abs(step)), 0))
    counter = counter if step == 1 else counter * step
    return astype(counter if first == 0 else counter + first, dtype)


def eye(n: Dim, m: Dim | None = None, dtype: DTypeLike = WEAK_FLOAT) -> Tensor:
    """Make an `n` by `m` matrix with ones on its diagonal, like `numpy.eye`."""
    rows, columns = as_shape([n, n if m is None else m])
    return astype(P.Equal(iota(rows, 0, 2), iota(columns, 1, 2)), dtype)


def linspace(
    start: Operand,
    stop: Operand,
    num: Dim | Tensor = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Make `num` evenly spaced numbers from `start` to `stop`, like `numpy.linspace`.

    The default dtype is that of the ends if they are float Tensors or arrays. Otherwise the result
    is weakly typed.
    """
    count, typed = as_size(num), [end.dtype for end in (start, stop) if hasattr(end, "dtype")]
    target = as_dtype(next(filter(is_float, typed), WEAK_FLOAT) if dtype is None else dtype)
    if not is_float(target):
        raise DTypeError(f"linspace makes floats, not {target}. For integers, use arange.")
    if sizes.at_least(-1, count):
        raise ShapeError(f"linspace needs a count of 0 or more, not {count}.")
    first, last = broadcast_arrays(*(widened(_typed(end, target)) for end in (start, stop)))
    position, steps = iota(count, 0, first.ndim + 1), sizes.maximum(count - bool(endpoint), 1)
    points = first + astype(position, first.dtype) * ((last - first) / steps)
    return astype(where(position == steps, last, points), target)


def meshgrid(*vectors: Operand, indexing: str = "xy") -> list[Tensor]:
    """Repeat each vector over the grid that they span, like `numpy.meshgrid`.

    With `indexing="ij"`, vector i runs along axis i. With "xy", the first two axes are exchanged.
    """
    if indexing not in ("xy", "ij"):
        raise Error(f"meshgrid has no indexing {indexing!r}. Use 'xy' or 'ij'.")
    axes = list(range(len(vectors)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    lines = [
        expand_dims(flatten(vector), [other for other in axes if other != axis])
        for vector, axis in zip(vectors, axes, strict=True)
    ]
    return broadcast_arrays(*lines) if lines else []


def one_hot(
    indices: Operand, num_classes: Dim | Tensor, dtype: DTypeLike = WEAK_FLOAT, axis: int = -1
) -> Tensor:
    """Turn each index into a vector that is 1 there and 0 elsewhere, like `jax.nn.one_hot`.

    Args:
        indices: Integers. One that is negative or too large, such as the label -100, gives only
            zeros.
        num_classes: The length of the vectors.
        dtype: That of the result. The default is a weakly typed float.
        axis: Where the new axis goes in the result.

    Returns:
        A Tensor with the shape of `indices` and one more axis.

    Example:
        >>> og.one_hot([2, -100], 3).tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    index, count = as_index(indices, "one_hot"), as_size(num_classes)
    axis = as_axis(axis, index.ndim + 1)
    if sizes.at_least(-1, count):
        raise ShapeError(f"one_hot needs 0 or more classes, not {count}.")
    return astype(expand_dims(index, axis) == iota(count, axis, index.ndim + 1), dtype)


def tap_places(window: P.Window, kernel: Shape, positions: Shape) -> list[Tensor]:
    """For each axis, the places in the padded image, which broadcast to [*kernel, *positions]."""
    rank = len(kernel)
    return [
        iota(kernel[axis], axis, 2 * rank) * window.dilations[axis]
        + iota(positions[axis], rank + axis, 2 * rank) * window.strides[axis]
        for axis in range(rank)
    ]
