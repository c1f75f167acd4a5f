"""Elementwise operators."""

import math
from collections.abc import Callable

import numpy as np

from .. import primitives as P
from ..dtypes import BOOL, FLOAT32, is_float
from ..errors import DTypeError
from ..ir.node import Primitive
from ..ir.tensor import Tensor
from .operands import Operand, as_bool, as_float, as_tensor, astype, common, constant

# As in NumPy, a product of masks is their intersection.
_ON_BOOLS = {P.Equal: P.Equal, P.Mul: P.And, P.Min: P.And, P.Add: P.Or, P.Max: P.Or}


def _documented(function: Callable[..., Tensor], name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


def _of_floats(op: Primitive, name: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return op(as_float(x, name))

    _documented(function, name, f"Compute `numpy.{name}(x)` for each element.")
    return function


def _of_numbers(op: Primitive, name: str) -> Callable[..., Tensor]:
    def function(*operands: Operand) -> Tensor:
        first, last = operands[0], operands[-1]
        same = type(first) is Tensor and type(last) is Tensor and first.dtype == last.dtype
        tensors: list[Tensor] = operands if same else common(*operands)  # type: ignore[assignment]
        if tensors[0].dtype == BOOL and op in _ON_BOOLS:
            return _ON_BOOLS[op](*tensors)
        if tensors[0].dtype == BOOL:
            raise DTypeError(
                f"{name} needs numbers, not bool. To combine masks use & | ~, or convert them with "
                "astype."
            )
        return op(*tensors)

    return function


def _unary(op: Primitive, name: str) -> Callable[[Operand], Tensor]:
    apply = _of_numbers(op, name)

    def function(x: Operand) -> Tensor:
        return apply(x)

    _documented(function, name, f"Compute `numpy.{name}(x)` for each element.")
    return function


def _binary(op: Primitive, name: str, swap: bool = False) -> Callable[[Operand, Operand], Tensor]:
    apply = _of_numbers(op, name)

    def function(x: Operand, y: Operand) -> Tensor:
        return apply(y, x) if swap else apply(x, y)

    _documented(function, name, f"Compute `numpy.{name}(x, y)`, with broadcasting.")
    return function


def _rounding(op: Primitive, name: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        x = as_tensor(x)
        return op(x) if is_float(x.dtype) else x

    _documented(function, name, f"Compute `numpy.{name}(x)`, whose derivative is 0.")
    return function


def _logical(op: Primitive, name: str) -> Callable[..., Tensor]:
    def function(*operands: Operand) -> Tensor:
        if len(operands) != (1 if op is P.Not else 2):
            raise DTypeError(
                f"{name} cannot take {len(operands)} operands. Pass {1 if op is P.Not else 2}."
            )
        return op(*(as_bool(operand, name) for operand in operands))

    takes = "one bool Tensor" if op is P.Not else "two bool Tensors, with broadcasting"
    _documented(function, name, f"Compute `numpy.{name}` of {takes}.")
    return function


exp = _of_floats(P.Exp, "exp")
log = _of_floats(P.Log, "log")
sqrt = _of_floats(P.Sqrt, "sqrt")
sin = _of_floats(P.Sin, "sin")
cos = _of_floats(P.Cos, "cos")
tan = _of_floats(P.Tan, "tan")
arcsin = _of_floats(P.Asin, "arcsin")
arccos = _of_floats(P.Acos, "arccos")
arctan = _of_floats(P.Atan, "arctan")
sinh = _of_floats(P.Sinh, "sinh")
cosh = _of_floats(P.Cosh, "cosh")
tanh = _of_floats(P.Tanh, "tanh")
arcsinh = _of_floats(P.Asinh, "arcsinh")
arccosh = _of_floats(P.Acosh, "arccosh")
arctanh = _of_floats(P.Atanh, "arctanh")
isnan = _of_floats(P.IsNaN, "isnan")

negative = _unary(P.Neg, "negative")
abs = _unary(P.Abs, "abs")
sign = _unary(P.Sign, "sign")
floor = _rounding(P.Floor, "floor")
ceil = _rounding(P.Ceil, "ceil")
round = _rounding(P.Round, "round")

add = _binary(P.Add, "add")
subtract = _binary(P.Sub, "subtract")
multiply = _binary(P.Mul, "multiply")
power = _binary(P.Pow, "power")
maximum = _binary(P.Max, "maximum")
minimum = _binary(P.Min, "minimum")
equal = _binary(P.Equal, "equal")
less = _binary(P.Less, "less")
less_equal = _binary(P.LessOrEqual, "less_equal")
greater = _binary(P.Less, "greater", swap=True)
greater_equal = _binary(P.LessOrEqual, "greater_equal", swap=True)

logical_and = _logical(P.And, "logical_and")
logical_or = _logical(P.Or, "logical_or")
logical_xor = _logical(P.Xor, "logical_xor")
logical_not = _logical(P.Not, "logical_not")
_relu = _of_numbers(P.Relu, "relu")


def relu(x: Operand) -> Tensor:
    """Compute `max(x, 0)` for each element. Its derivative at 0 is 0.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.relu([-1.0, 2.0]).tolist()
        [0.0, 2.0]
    """
    return _relu(x)


def erf(x: Operand) -> Tensor:
    """Compute the error function of each element, like `scipy.special.erf`.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> round(float(og.erf(1.0)), 4)
        0.8427
    """
    return P.Erf(as_float(x, "erf"))


def sigmoid(x: Operand) -> Tensor:
    """Compute `1 / (1 + exp(-x))` for each element.

    In float32, ONNX Runtime gives 0 below -18. The derivative keeps its relative accuracy there,
    and so does the value of `special.expit`.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> float(og.sigmoid(0.0)), float(og.grad(og.sigmoid)(0.0))
        (0.5, 0.25)
    """
    return P.Sigmoid(as_float(x, "sigmoid"))


def softplus(x: Operand) -> Tensor:
    """Compute `log(1 + exp(x))` for each element, without overflow.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> np.round(og.softplus([0.0, 1000.0]).tolist(), 4).tolist()
        [0.6931, 1000.0]
    """
    return P.Softplus(as_float(x, "softplus"))


def identity(x: Operand) -> Tensor:
    """Make a new Tensor with the value of `x`. This is not `numpy.identity`, for which use `eye`.

    A derivative with respect to the result counts only what was computed from the result.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape and dtype of `x`.

    Example:
        >>> x = og.constant(3.0)
        >>> copy = og.identity(x)
        >>> float(og.grad(copy * x, copy)), float(og.grad(copy * x, x))
        (3.0, 6.0)
    """
    return P.Identity(as_tensor(x))


def stop_gradient(t: Operand) -> Tensor:
    """Pass a value on, and let derivatives treat it as a constant, like PyTorch's `detach`.

    A saved file keeps this, so it holds after `og.load` too.

    Args:
        t: A Tensor, an array or a number.

    Returns:
        A Tensor with the value of `t`.

    Example:
        >>> float(og.grad(lambda x: x * og.stop_gradient(x))(3.0))
        3.0
    """
    return P.StopGradient(as_tensor(t))


def not_equal(x: Operand, y: Operand) -> Tensor:
    """Compute `numpy.not_equal(x, y)`, with broadcasting."""
    return P.Not(equal(x, y))


def divide(x: Operand, y: Operand) -> Tensor:
    """Compute `numpy.divide(x, y)`, with broadcasting. Integers give a float."""
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x, y = common(as_float(x, "divide"), y)
    a, b = common(x, y)
    return P.Div(as_float(a, "divide"), as_float(b, "divide"))


def mod(x: Operand, y: Operand) -> Tensor:
    """Compute the remainder of `x / y` with the sign of `y`, like `numpy.mod`."""
    x, y = common(x, y)
    if not is_float(x.dtype):
        return P.Mod(x, y, fmod=0)
    remainder = P.Mod(x, y, fmod=1)
    return where((remainder != 0) & ((remainder < 0) ^ (y < 0)), remainder + y, remainder)


def floor_divide(x: Operand, y: Operand) -> Tensor:
    """Compute `x / y` rounded down, like `numpy.floor_divide`."""
    x, y = common(x, y)
    exact = P.Div(x - mod(x, y), y)
    if not is_float(x.dtype):
        return exact
    # The remainder tells that 1 // 0.1 is 9, and only the quotient that 1 // 0 is inf.
    return where(isfinite(exact) & (exact != 0), round(exact), floor(x / y))


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """Take `x` where `condition` is true and `y` elsewhere, like `numpy.where`.

    A NaN or an infinity in the side that is not taken reaches neither the result nor its
    derivatives.
    """
    return P.Where(as_bool(condition, "where"), *common(x, y))


def square(x: Operand) -> Tensor:
    """Compute `x * x` for each element, like `numpy.square`."""
    x = as_tensor(x)
    return x * x


def reciprocal(x: Operand) -> Tensor:
    """Compute `1 / x` for each element. Unlike in `numpy.reciprocal`, integers give a float."""
    return 1 / as_float(x, "reciprocal")


def rsqrt(x: Operand) -> Tensor:
    """Compute `1 / sqrt(x)` for each element.

    Args:
        x: A Tensor, an array or a number.

    Returns:
        A Tensor with the shape of `x`.

    Example:
        >>> og.rsqrt([4.0, 16.0]).tolist()
        [0.5, 0.25]
    """
    return 1 / sqrt(x)


def trunc(x: Operand) -> Tensor:
    """Round each element towards zero, like `numpy.trunc`. The derivative is 0."""
    x = as_tensor(x)
    return where(x < 0, ceil(x), floor(x))


def isinf(x: Operand) -> Tensor:
    """Tell whether each element is infinite, like `numpy.isinf`."""
    return equal(abs(as_float(x, "isinf")), math.inf)


def isfinite(x: Operand) -> Tensor:
    """Tell whether each element is neither infinite nor NaN, like `numpy.isfinite`."""
    return abs(as_float(x, "isfinite")) < math.inf


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit `x` to the range from `min` to `max`, like `numpy.clip`.

    Where `x` equals a bound, the gradient goes to the bound, and `x` gets 0.
    """
    x = common(x, *(bound for bound in (min, max) if bound is not None))[0]
    if not is_float(x.dtype):
        x = x if min is None else maximum(x, min)
        return x if max is None else minimum(x, max)
    x, low, high = common(x, -math.inf if min is None else min, math.inf if max is None else max)
    if low.dims == () and high.dims == ():
        return P.Clip(x, low, high)
    raised = where(x <= low, low, x)
    return where(raised >= high, high, raised)


def _ignoring_nan(op: Primitive, x: Operand, y: Operand) -> Tensor:
    x, y = common(x, y)
    return where(isnan(x), y, where(isnan(y), x, op(x, y))) if is_float(x.dtype) else op(x, y)


def fmax(x: Operand, y: Operand) -> Tensor:
    """Take the larger of `x` and `y`, or the one that is not NaN, like `numpy.fmax`."""
    return _ignoring_nan(P.Max, x, y)


def fmin(x: Operand, y: Operand) -> Tensor:
    """Take the smaller of `x` and `y`, or the one that is not NaN, like `numpy.fmin`."""
    return _ignoring_nan(P.Min, x, y)


def log1p(x: Operand) -> Tensor:
    """Compute `log(1 + x)`, accurately also for small `x`, like `numpy.log1p`."""
    x = as_float(x, "log1p")
    plain = log(x + 1)
    # The correction is what rounding took from 1 + x. As a function it is 0, so the exported form
    # has the right derivatives of every order.
    near = where(abs(x) < 0.9, x, 0)
    shifted = near + 1
    return P.Surrogate(plain + (near - (shifted - 1)) / shifted, plain)


def expm1(x: Operand) -> Tensor:
    """Compute `exp(x) - 1`, accurately also for small `x`, like `numpy.expm1`."""
    x = as_float(x, "expm1")
    plain = exp(x) - 1
    # As in log1p, the correction is what rounding took from exp(x).
    small = abs(x) < 0.9
    near = where(small, x, 0)
    grown = exp(near)
    return P.Surrogate(where(small, (grown - 1) + (near - log(grown)) * grown, plain), plain)


def logaddexp(x: Operand, y: Operand) -> Tensor:
    """Compute `log(exp(x) + exp(y))` without overflow, like `numpy.logaddexp`."""
    x, y = (as_float(each, "logaddexp") for each in common(x, y))
    first = x >= y
    high, low = where(first, x, y), where(first, y, x)
    # With both at -inf, or one at +inf, the difference would be NaN.
    total = high + softplus(where(isinf(high), -math.inf, low - high))
    # The sum of no terms has a derivative of 0.
    return where(total == -math.inf, -math.inf, total)


def arctan2(y: Operand, x: Operand) -> Tensor:
    """Compute the angle of the point `(x, y)`, from -pi to pi, like `numpy.arctan2`.

    Args:
        y: The second coordinate.
        x: The first coordinate.

    Returns:
        A Tensor with derivatives of every order on both axes. At the origin they are 0.

    Example:
        >>> x = og.Graph().input("x", "float32", [])
        >>> float(og.Session({"dx": og.grad(og.arctan2(2, x), x)}).run({"x": 0})["dx"])
        -0.5
    """
    y, x = (as_float(each, "arctan2") for each in common(y, x))
    v, u = widened(y), widened(x)
    is_steep = abs(v) > abs(u)
    # The smaller over the larger, so that no derivative meets a pole.
    small, large = where(is_steep, -u, v), where(is_steep, v, u)
    is_origin, is_far = (large == 0) & (small == 0), isinf(small) & isinf(large)
    diagonal = where(is_far, sign(small) * sign(large), 0)
    slope = where(is_origin | is_far, diagonal, small / where(is_origin | is_far, 1, large))
    half_turn = where(is_negative(v), -math.pi, constant(math.pi, v.dtype))
    turn = where(is_steep, half_turn / 2, where(is_negative(u), half_turn, 0))
    return astype(arctan(slope) + turn, y.dtype)


def is_negative(x: Tensor) -> Tensor:
    """Also of -0."""
    return (x < 0) | (1 / x < 0)


def hypot(x: Operand, y: Operand) -> Tensor:
    """Compute `sqrt(x * x + y * y)` without overflow or underflow, like `numpy.hypot`.

    Args:
        x: One leg of a right triangle.
        y: The other.

    Returns:
        The hypotenuse. At the origin its gradient is 0, and its Hessian NaN.

    Example:
        >>> x = og.Graph().input("x", "float32", [2])
        >>> og.Session({"dx": og.grad(og.hypot(x, 0), x)}).run({"x": [0, -3]})["dx"].tolist()
        [0.0, -1.0]
    """
    x, y = (as_float(each, "hypot") for each in common(x, y))
    a, b = widened(x), widened(y)
    # A power of two divides exactly, and has no derivative in a saved file either.
    limit = float(np.finfo(a.dtype).max) ** 0.25
    larger, step = maximum(abs(a), abs(b)), 2.0 ** (np.finfo(a.dtype).maxexp * 11 // 16)
    is_tiny = (larger < 1 / limit) & (larger > 0)
    scale = where(larger > limit, step, where(is_tiny, 1 / step, constant(1, a.dtype)))
    # An infinite leg wins even over NaN.
    a, b = (where(P.Kink(isinf(a) | isinf(b)), math.inf, leg) for leg in (a, b))
    return astype(sqrt(square(a / scale) + square(b / scale)) * scale, x.dtype)


def widened(x: Tensor) -> Tensor:
    """x in float32 if it is a 16-bit float, for the inside of a computation of many steps."""
    return P.Cast(x, dtype=FLOAT32) if is_float(x.dtype) and x.dtype.itemsize == 2 else x
