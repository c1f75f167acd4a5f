"""Weakly typed Tensors: floats that come from Python numbers and name no dtype.

`sqrt(2.0)` is float32, but must have all its digits where it meets a float64 Tensor. So a call
that no float Tensor gives a dtype to is made twice, and its float32 result keeps the float64 one
as `wide`. Export writes only the one that is used. Casting would lose digits, and so would
building the float32 nodes again, since a function such as erfc chooses its formula by dtype.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..dtypes import FLOAT32, FLOAT64, WEAK_FLOAT, as_dtype, in_float64, is_float
from ..errors import DTypeError
from ..ir.tensor import Tensor
from ..ir.trees import flat, map_leaves
from .operands import Operand, as_tensor

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_Tree = TypeVar("_Tree")


def is_weak(value: Any) -> bool:
    return isinstance(value, Tensor) and value.wide is not None


def has_float_dtype(value: Any) -> bool:
    """Whether it is a float Tensor that is not weakly typed."""
    return isinstance(value, Tensor) and value.wide is None and is_float(value.dtype)


def widest(tree: Any) -> Any:
    """`tree` with each weakly typed Tensor in float64."""
    return map_leaves(lambda leaf: leaf.wide if is_weak(leaf) else leaf, tree)


def paired(narrow: _Tree, wide: Any) -> _Tree:
    """`narrow`, with each leaf weakly typed that came out as float64 in `wide`."""
    for one, other in zip(flat(narrow), flat(wide), strict=True):
        if _is_float32(one) and other.dtype == FLOAT64:
            one.wide = other
    return narrow


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == FLOAT32


def weakly_typed(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Let weak operands of `function` follow the others, and its result be weak if all are.

    It may be called twice, so it must call none of the user's functions.
    """

    @functools.wraps(function)
    def wrapper(*args: _Args.args, **kwargs: _Args.kwargs) -> Any:
        dtypes = {each.dtype for each in flat((args, kwargs)) if has_float_dtype(each)}
        if FLOAT64 in dtypes or as_dtype(WEAK_FLOAT) == FLOAT64:
            return in_wide(args, kwargs)
        result = function(*args, **kwargs)
        is_open = not dtypes and any(map(_is_float32, flat(result)))
        return paired(result, in_wide(args, kwargs)) if is_open else result

    def in_wide(args: Any, kwargs: Any) -> Any:
        with in_float64():
            return function(*widest(args), **widest(kwargs))

    return wrapper


def as_weak(value: Operand) -> Tensor:
    """`value` as a Tensor, which is weakly typed if it holds Python floats."""
    return value if isinstance(value, Tensor) else weakly_typed(as_tensor)(value)


def used_in_float64(x: Tensor, verb: str) -> DTypeError:
    return DTypeError(
        f"{x!r} cannot {verb}: it was made from Python numbers without a dtype, and was computed "
        'again where it met float64 values. Give it a dtype, as in og.zeros(3, "float64").'
    )


def beside_others(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """For a function that can be called only once: weak operands in float64 if another is."""
    is_wide = any(has_float_dtype(each) and each.dtype == FLOAT64 for each in flat(operands))
    return tuple(each.wide if is_wide and is_weak(each) else each for each in operands)
