"""NumPy's two dispatch protocols: `np.sin(t)` and `np.sum(t, axis=0)` find our function by name."""

import dis
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from . import _functions, _numpy_extras, array_api
from .builder import ops
from .builder.errors import DTypeError, users_frame
from .builder.ir.tensor import PROTOCOLS, Tensor

_Function = Callable[..., Any]

# NumPy's names for functions that the standard or `onnxgrad` has under another.
_SPELLINGS = {
    **{"absolute": "abs", "fabs": "abs", "rint": "round", "fix": "trunc", "around": "round"},
    **{"amax": "max", "amin": "min", "conjugate": "conj", "concatenate": "concat"},
    **{"invert": "bitwise_invert", "float_power": "pow", "asanyarray": "asarray"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"},
    **{"cumsum": "cumulative_sum", "cumprod": "cumulative_prod"},
}
_KEYWORDS = {"a_min": "min", "a_max": "max", "ddof": "correction", "newshape": "shape"}
# They choose a layout in memory or an algorithm, and no value.
_WITHOUT_EFFECT = frozenset({"subok", "optimize", "kind", "overwrite_input", "casting"})
_REDUCTIONS = {
    **{"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"},
    **{"logical_and": "all", "logical_or": "any", "logaddexp": "logsumexp"},
}
_ACCUMULATIONS = {"add": "cumsum", "multiply": "cumprod", "logaddexp": "logcumsumexp"}


def _listed(module: ModuleType) -> Mapping[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _published(module: ModuleType) -> Mapping[str, Any]:
    return {n: f for n, f in vars(module).items() if n[0] != "_" and inspect.isfunction(f)}


# SciPy's special functions are ufuncs too.
_TOP = {**_published(array_api.special), **_listed(_functions)}
_TOP |= {**_published(array_api), **_numpy_extras.NUMPY}
_TABLES = {
    "numpy": _TOP | {name: _TOP[ours] for name, ours in _SPELLINGS.items() if ours in _TOP},
    "numpy.linalg": {**_published(array_api.linalg), **_numpy_extras.LINALG},
}


def _find(module: str, name: str) -> _Function:
    if module == "numpy.fft":
        raise DTypeError(f"cannot apply numpy.fft.{name} to a Tensor: {ops.NO_COMPLEX}")
    found: _Function | None = _TABLES.get(module, {}).get(name)
    if found is None:
        raise DTypeError(
            f"cannot apply {name} to a Tensor, since onnxgrad has no such function. Write it with "
            "the functions that docs/array-code.md lists, or use og.op for an ONNX operator."
        )
    return found


@functools.cache
def _signature(function: _Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:
        # Before NumPy 2.4, a function that is written in C has none.
        return None


def _call(ours: _Function, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    options = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
    out, taken = options.pop("out", None), getattr(_signature(ours), "parameters", {})
    if refused := [key for key in options if key not in taken]:
        raise DTypeError(
            f"cannot apply {name} to a Tensor with the argument {refused[0]!r}. Leave it out; to "
            "choose elements use np.where, and to convert them use astype."
        )
    result = ours(*args, **options)
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise DTypeError(
            f"cannot write the result of {name} into a NumPy array, since it is a Tensor. Use "
            "y = y + t in place of y[...] += t or out=y, or make y with np.zeros_like(t)."
        )
    out[...] = result
    return out


def _array_function(
    x: Tensor, func: _Function, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    ours, signature = _find(func.__module__, func.__name__), _signature(func)
    if signature is None:
        return _call(ours, func.__name__, args, kwargs)
    # NumPy's optional arguments come in another order than ours, so they are passed by name.
    options: dict[str, Any] = {}
    required, taken = [], getattr(_signature(ours), "parameters", {})
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter, key = signature.parameters[name], _KEYWORDS.get(name, name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            required += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
            required.append(value)
        elif not _is_default(value, parameter.default) or (key in taken and value is None):
            options[name if name in taken else key] = value
    return _call(ours, func.__name__, required, options)


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str | int) and value == default)


def _array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    if "out" in options:
        (out, *_) = options.pop("out")
        options |= {} if _is_updating(out, inputs) else {"out": out}
    dtype = options.pop("dtype", None)
    operands = [each if dtype is None else array_api.asarray(each, dtype) for each in inputs]
    if method == "outer":
        first, second = operands
        operands[0] = np.reshape(first, np.shape(first) + (1,) * np.ndim(second))
    elif method != "__call__":
        table = {"reduce": _REDUCTIONS, "accumulate": _ACCUMULATIONS}.get(method, {})
        name, options = table.get(name, f"{name}.{method}"), {"axis": 0} | options
    return _call(_find("numpy", name), name, operands, options)


def _is_updating(out: Any, inputs: Sequence[Any]) -> bool:
    """Whether the user wrote `array += tensor`, which makes the name stand for our result."""
    frame = users_frame()[0]
    is_whole = isinstance(out, np.ndarray) and out is inputs[0] and out.base is None
    return is_whole and frame is not None and frame.f_code.co_code[frame.f_lasti] == _BINARY_OP


_BINARY_OP = dis.opmap["BINARY_OP"]

PROTOCOLS.update(ufunc=_array_ufunc, function=_array_function)
