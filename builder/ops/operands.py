"""Turning arguments into Tensors, sizes and axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .. import primitives as P
from ..dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    WEAK_FLOAT,
    Array,
    DType,
    as_dtype,
    is_float,
    is_integer,
)
from ..errors import DTypeError, ShapeError
from ..files.storage import ArrayStorage, RoundedStorage
from ..ir.node import next_serial, scope
from ..ir.sizes import Dim, Shape, Size
from ..ir.tensor import Tensor
from ..ir.trees import flat, map_leaves
from ..ir.values import elements, recording_reads, sizes_tensor
from ..limits import MAX_FOLDED_ELEMENTS

Operand: TypeAlias = Tensor | float | Size | Array | np.generic | Sequence[Any]
Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = Dim | Tensor | Sequence[Dim | Tensor] | Array

NO_COMPLEX = "complex numbers are not supported. Keep the two parts as real Tensors."

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def distinct(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Make `function` return Tensors of its own, never one that the caller may already hold.

    Otherwise, with b = reshape(a, a.shape), the gradient of a * b in b would count both factors.
    """

    @functools.wraps(function)
    def wrapper(*args: _Args.args, **kwargs: _Args.kwargs) -> Any:
        start = next_serial()
        seen: set[Tensor] = set()

        def own(result: Any) -> Any:
            if isinstance(result, Tensor):
                if result.node.serial < start or result in seen:
                    return P.Identity(result)
                seen.add(result)
            return result

        with recording_reads():
            result = function(*args, **kwargs)
            return own(result) if isinstance(result, Tensor) else map_leaves(own, result)

    return wrapper


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Make a Tensor that holds a copy of `value`.

    Functions accept arrays and numbers as they are, so you seldom need this. Unlike `Graph.weight`,
    a constant has no name and cannot be trained.

    Args:
        value: A number, nested lists of them, or an array.
        dtype: By default that of the array. Python floats are weakly typed: they take the dtype of
            the Tensor that they meet.

    Returns:
        A Tensor with the shape of `value`.

    Example:
        >>> og.constant([1, 2], "float64")
        Tensor(float64 [2])
    """
    if type(value) in (int, float) and value != 0 and isinstance(dtype, np.dtype):
        return P.Constant(storage=_stored_literal(value, dtype))
    return P.Constant(storage=_stored(value, dtype))


def _stored(value: Any, dtype: Any) -> ArrayStorage:
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise ShapeError(
            f"a constant must be a rectangular array, and this value is none ({error}). Give all "
            "its rows one length."
        ) from None
    if array.dtype.kind in "OSUM":
        raise DTypeError(
            f"cannot compute with {value!r:.60}: expected a Tensor, a number or an array."
        )
    if array.dtype.kind == "c":
        raise DTypeError(NO_COMPLEX)
    if dtype is not None:
        target = _real_dtype(dtype)
    elif array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
        target = as_dtype(WEAK_FLOAT)
    else:
        target = as_dtype(array.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(target, copy=False)
    if target.kind in "iub" and converted is not array and not np.array_equal(converted, array):
        raise DTypeError(
            f"{value!r:.60} does not fit in {target}. Convert the Tensor first, with astype."
        )
    if is_float(target) and converted is not array and array.size <= MAX_FOLDED_ELEMENTS:
        return RoundedStorage(converted, array)
    return ArrayStorage(converted)


# Rules use the same few numbers for every node. Zeros stay out, as 0.0 and -0.0 would share a key.
_stored_literal = functools.lru_cache(256, typed=True)(_stored)


def _real_dtype(dtype: DTypeLike) -> DType:
    if (target := as_dtype(dtype)).kind == "c":
        raise DTypeError(f"cannot convert to {target}: {NO_COMPLEX}")
    return target


def as_tensor(value: Operand, dtype: DType | None = None) -> Tensor:
    """`value` as a Tensor. Only what is weakly typed, or not yet a Tensor, takes `dtype`."""
    if isinstance(value, Tensor):
        if value.wide is None or dtype is None or not is_float(dtype):
            return value
        return astype(value, dtype)
    if isinstance(value, Size):
        return astype(sizes_tensor([value], scalar=True), INT64 if dtype is None else dtype)
    if isinstance(value, list | tuple) and _is_symbolic(value):
        items = [
            as_tensor(i) if isinstance(i, list | tuple) and _is_symbolic(i) else i for i in value
        ]
        parts = [P.Reshape(t, sizes_tensor((1, *t.shape))) for t in common(*items)]
        stacked = P.Concat(*parts, axis=0)
        is_typed = any(isinstance(item, Tensor) for item in flat(value))
        return stacked if dtype is None or is_typed else astype(stacked, dtype)
    return constant(value, dtype)


def _is_symbolic(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Size | Tensor) for item in flat(items))


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """Convert `x` to another `dtype`, like `numpy.astype`. Between floats it has a derivative."""
    target = as_dtype(dtype)
    if not isinstance(x, Tensor):
        x = as_tensor(x, target if is_float(target) else None)
    if x.wide is not None and target == FLOAT64:
        return x.wide
    return x if x.dtype == target else P.Cast(x, dtype=_real_dtype(target))


def _promotes() -> bool:
    """Whether the user's own code is running. In a rule or importer, mixed dtypes are a fault."""
    return scope.origin is None


def _own_dtype(operand: Operand) -> DType:
    return as_dtype(WEAK_FLOAT) if type(operand) is float else as_tensor(operand).dtype


def common(*operands: Operand) -> list[Tensor]:
    """The operands as Tensors of one dtype.

    Numbers, sizes, arrays and weakly typed Tensors take the dtype of the other Tensors, unless
    they are floats and those are not. Among Tensors, bool gives way to any number, integers widen
    and give way to floats, and float32 gives way to float64.
    """
    typed = [each for each in operands if isinstance(each, Tensor) and each.wide is None]
    dtypes = {each.dtype for each in typed}
    is_open = dtypes <= {BOOL}
    if is_open or (_promotes() and not any(map(is_float, dtypes))):
        own = {_own_dtype(each) for each in operands if is_open or type(each) is not int}
        floats = sorted(filter(is_float, own), key=lambda dtype: dtype.itemsize)
        dtypes = set(floats[-1:]) or (own if is_open else dtypes)
    elif len(typed) < len(operands) and not any(map(is_float, dtypes)):
        dtypes |= {each.dtype for each in operands if isinstance(each, Tensor)}
    dtypes = dtypes - {BOOL} or dtypes
    dtype = _promoted(dtypes) if len(dtypes) > 1 else dtypes.pop()
    tensors = [as_tensor(operand, dtype) for operand in operands]
    return [t if t.dtype == dtype else P.Cast(t, dtype=dtype) for t in tensors]


def _promoted(dtypes: set[DType]) -> DType:
    if all(map(is_integer, dtypes)) and is_integer(np.result_type(*dtypes)):
        return np.result_type(*dtypes)
    others = {dtype for dtype in dtypes if not is_integer(dtype)}
    others -= {FLOAT32} if FLOAT64 in others else set()
    if _promotes() and len(others) == 1 and is_float(widest := others.pop()):
        return widest
    names = " and ".join(sorted(map(str, dtypes)))
    raise DTypeError(f"cannot combine {names} Tensors. Convert one of them with astype.")


def as_float(x: Operand, what: str) -> Tensor:
    x = as_tensor(x, as_dtype(WEAK_FLOAT) if isinstance(x, int | Size) else None)
    if is_float(x.dtype):
        return x
    if x.dtype.kind not in "iub" or not _promotes():
        raise DTypeError(f"{what} needs a float Tensor, not {x.dtype}. Convert it with astype.")
    return astype(x, WEAK_FLOAT)


def as_bool(x: Operand, what: str) -> Tensor:
    x = as_tensor(x)
    if x.dtype != BOOL:
        raise DTypeError(f"{what} needs a bool Tensor, not {x.dtype}. Compare it, as in x != 0.")
    return x


def as_index(index: Operand, what: str) -> Tensor:
    is_empty = isinstance(index, list | tuple) and not index
    index = as_tensor(index, INT64 if is_empty else None)
    if not is_integer(index.dtype):
        raise DTypeError(
            f"{what} needs integer indices, not {index.dtype}. Convert them with astype('int64')."
        )
    return index if index.dtype == INT64 else P.Cast(index, dtype=INT64)


def as_size(size: object) -> Dim:
    if isinstance(size, Size):
        return size
    if isinstance(size, int | np.integer):
        return int(size)
    if isinstance(size, Tensor) and size.size == 1:
        return elements(size)[0]
    raise DTypeError(f"{size!r} is not a size. Use an int or an entry of a Tensor's shape.")


def as_shape(shape: ShapeLike) -> Shape:
    if isinstance(shape, Tensor):
        return elements(shape)
    if isinstance(shape, Sequence) or (isinstance(shape, np.ndarray) and shape.ndim):
        return tuple(size if type(size) is int else as_size(size) for size in shape)
    return (as_size(shape),)


def as_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise DTypeError(f"an axis must be an int, not {axis!r}.")
    if not -rank <= axis < rank:
        raise ShapeError(
            f"axis {axis} is out of range for a Tensor of rank {rank}. Axes count from 0, and "
            "negative ones from the end."
        )
    return int(axis) % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative axes in the given order. None means all."""
    if axes is None:
        return tuple(range(rank))
    listed: Any = axes if isinstance(axes, Sequence | np.ndarray) else [axes]
    result = tuple(as_axis(axis, rank) for axis in listed)
    if len(set(result)) < len(result):
        raise ShapeError(f"the axes {axes} name one axis twice. List each only once.")
    return result
