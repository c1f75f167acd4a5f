"""What sets the functions that users call apart from those that rules and importers call."""

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from .. import primitives as P
from ..ir.tensor import Tensor
from ..ir.trees import flat, map_leaves
from .operands import distinct
from .weak import weakly_typed
from .writing import make_writable

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
# Whether a public function is running. The user never holds what those inside it return.
_is_inside = ContextVar("is_inside", default=False)


def public(function: Callable[_Args, _Result], name: str = "") -> Callable[_Args, _Result]:
    """Give `function` results of their own, which may be weakly typed and can be assigned to."""
    name = name or function.__name__

    @distinct
    def unshared(*args: Any, **kwargs: Any) -> Any:
        result: Any = function(*args, **kwargs)
        if isinstance(result, Tensor) and not result.node.op.multiple_results:
            return result
        # An assignment needs a Tensor that no node has read, and that defines no size.
        return map_leaves(lambda y: P.Identity(y) if isinstance(y, Tensor) else y, result)

    typed = weakly_typed(unshared)

    @functools.wraps(function)
    def wrapper(*args: _Args.args, **kwargs: _Args.kwargs) -> Any:
        if _is_inside.get():
            return typed(*args, **kwargs)
        token = _is_inside.set(True)
        try:
            result = typed(*args, **kwargs)
        finally:
            _is_inside.reset(token)
        for each in flat(result):
            if isinstance(each, Tensor):
                make_writable(each, name, args)
        return result

    return wrapper


def publish(module: dict[str, Any], names: Iterable[str]) -> None:
    """Replace these functions among a module's globals by their public forms."""
    for name in names:
        module[name] = function = public(module[name], name)
        # So that pickle finds it.
        function.__module__ = module["__name__"]
        function.__name__ = function.__qualname__ = name
