"""Activations and normalisations."""

import math
from collections.abc import Sequence

from .. import primitives as P
from ..errors import ShapeError
from ..ir.node import Primitive
from ..ir.sizes import product
from ..ir.tensor import Tensor
from .arithmetic import clip, erf, expm1, sigmoid, tanh, where, widened
from .operands import Operand, as_axes, as_axis, as_float, astype, common
from .shaping import moveaxis, reshape


def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Tensor:
    """Keep the positive elements of `x`, and scale the others by `negative_slope`.

    Args:
        x: A Tensor, an array or a number.
        negative_slope: The factor, which is also the derivative at 0. It may be a Tensor.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.leaky_relu([-4.0, 2.0], 0.25).tolist()
        [-1.0, 2.0]
    """
    return rectify(as_float(x, "leaky_relu"), negative_slope)


def rectify(x: Tensor, negative_slope: Operand) -> Tensor:
    return where(x > 0, x, x * negative_slope)


def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """Keep the positive elements of `x`, and give the others `alpha * (exp(x) - 1)`.

    Args:
        x: A Tensor, an array or a number.
        alpha: The result tends to `-alpha` as `x` falls.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.elu([-100.0, 2.0]).tolist()
        [-1.0, 2.0]
    """
    return exponential_linear(as_float(x, "elu"), alpha, rate=1)


def exponential_linear(x: Tensor, alpha: float, rate: float) -> Tensor:
    wide = widened(x)
    positive = wide > 0
    # The side not taken must not overflow.
    curve = expm1(where(positive, 0, wide) * rate) * alpha
    return astype(where(positive, wide, curve), x.dtype)


def gelu(x: Operand, approximate: bool | str = False) -> Tensor:
    """Multiply each element by the normal distribution function at that element.

    Args:
        x: A Tensor, an array or a number.
        approximate: True or "tanh" gives the approximation with tanh that GPT-2 uses.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> round(float(og.gelu(1.0)), 4), round(float(og.gelu(1.0, "tanh")), 4)
        (0.8413, 0.8412)
    """
    x = as_float(x, "gelu")
    if approximate not in (False, True, "none", "tanh"):
        raise ShapeError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}.")
    wide = widened(x)
    if approximate in (True, "tanh"):
        # tanh is 1 in every precision long before the cube can overflow.
        near = clip(wide, -100, 100)
        odd = tanh(near * (near * near * (0.044715 * (2 / math.pi) ** 0.5) + (2 / math.pi) ** 0.5))
    else:
        odd = erf(wide * math.sqrt(0.5))
    return astype(wide * (odd * 0.5 + 0.5), x.dtype)


def silu(x: Operand) -> Tensor:
    """Compute `x * sigmoid(x)` for each element, which is also known as Swish.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> round(float(og.silu(1.0)), 4)
        0.7311
    """
    return swish(as_float(x, "silu"), 1)


def swish(x: Tensor, alpha: float) -> Tensor:
    wide = widened(x)
    return astype(wide * sigmoid(wide if alpha == 1 else wide * alpha), x.dtype)


def hardsigmoid(x: Operand, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    """Compute `clip(slope * x + offset, 0, 1)` for each element.

    Args:
        x: A Tensor, an array or a number.
        slope: The derivative between the bounds. The default is PyTorch's, and ONNX's is 0.2.
        offset: The value at 0.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.hardsigmoid([-4.0, 0.0, 4.0]).tolist()
        [0.0, 0.5, 1.0]
    """
    x = as_float(x, "hardsigmoid")
    return astype(clip(widened(x) * slope + offset, 0, 1), x.dtype)


def hardswish(x: Operand) -> Tensor:
    """Compute `x * clip(x + 3, 0, 6) / 6` for each element.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.hardswish([0.0, 1.5, 4.0]).tolist()
        [0.0, 1.125, 4.0]
    """
    x = as_float(x, "hardswish")
    wide = widened(x)
    return astype(wide * (clip(wide + 3, 0, 6) / 6), x.dtype)


def _over_axis(op: Primitive, x: Operand, axis: int) -> Tensor:
    x = as_float(x, op.name)
    lifted = x if x.ndim else reshape(x, [1])
    return reshape(op(lifted, axis=as_axis(axis, lifted.ndim)), x.shape)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """Compute `exp(x) / sum(exp(x))` along an axis, without overflow.

    Args:
        x: A Tensor, an array or a number.
        axis: The axis along which the result adds up to 1.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.softmax([1000.0, 1000.0, -np.inf]).tolist()
        [0.5, 0.5, 0.0]
    """
    return _over_axis(P.Softmax, x, axis)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """Compute the logarithm of `softmax(x, axis)`, without overflow or underflow.

    Args:
        x: A Tensor, an array or a number.
        axis: The axis of the classes.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.log_softmax([0.0, -1000.0]).tolist()
        [0.0, -1000.0]
    """
    return _over_axis(P.LogSoftmax, x, axis)


def standardize(x: Tensor, first_axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """Mean 0 and variance 1 from `first_axis` on, and 1 / sqrt(variance + epsilon)."""
    kept = x.shape[:first_axis]
    rows = reshape(x, [*kept, product(x.shape[first_axis:])])
    y, inverse_deviation = P.Normalize.bind([rows], {"epsilon": float(epsilon)})
    return reshape(y, x.shape), reshape(inverse_deviation, kept + (1,) * (x.ndim - first_axis))


def layer_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Give `x` a mean of 0 and a variance of 1 over some axes, and then scale and shift it.

    Args:
        x: A float Tensor or array.
        weight: The factor, which broadcasts against `x`. The default is 1.
        bias: What is added at the end. The default is 0.
        axis: The first of the normalised axes, as in ONNX, or a list of them all.
        epsilon: What is added to the variance before its root is taken.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> og.layer_norm([1.0, 3.0], weight=2, bias=10, epsilon=0).tolist()
        [8.0, 12.0]
    """
    x = as_float(x, "layer_norm")
    if isinstance(axis, Sequence):
        axes = sorted(as_axes(axis, x.ndim))
    else:
        axes = list(range(as_axis(axis, x.ndim), x.ndim))
    last = range(x.ndim - len(axes), x.ndim)
    y, _ = standardize(moveaxis(widened(x), axes, last), last.start, epsilon)
    y = moveaxis(y, last, axes)
    if weight is not None:
        y = y * widened(common(x, weight)[1])
    if bias is not None:
        y = y + widened(common(x, bias)[1])
    return astype(y, x.dtype)
