"""PyTorch's operators as placeholder nodes, which loading turns into onnxgrad's own functions.

PyTorch's exporter writes one node of a private domain for each call. Our importer then builds the
translation in its place, and our export writes that in standard operators.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import onnx_ir
import torch
from torch.onnx._internal.exporter._torchlib.ops.hop import call_op
from torch.utils import _pytree

from ..builder import ops
from ..builder.dtypes import from_onnx_type
from ..builder.errors import Error, ModelError
from ..builder.importer.registry import importer
from ..builder.ir.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DOMAIN = "onnxgrad.torch"

# By operator. Each takes all the arguments of the operator's schema by position.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translates(*names: str) -> Callable[[_Function], _Function]:
    """Register a function for operators such as "lgamma", "median.dim" or "onnxgrad::detach"."""

    def register(function: _Function) -> _Function:
        for name in names:
            space, _, full = name.rpartition("::")
            packet, _, overload = full.partition(".")
            found = getattr(getattr(torch.ops, space or "aten"), packet, None)
            # Operators come and go with PyTorch's releases.
            if (operator := getattr(found, overload or "default", None)) is not None:
                TRANSLATIONS[operator] = function
        return function

    return register


class _Call(NamedTuple):
    operator: Any
    arguments: list[Any]
    results: Sequence[Any]


_calls = ContextVar[list[_Call]]("calls")


def _translation(operator: Any) -> Callable[..., Any]:
    schema = operator._schema

    def translate(*args: Any, **kwargs: Any) -> Any:
        rest = schema.arguments[len(args) :]
        arguments = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
        values = [x for x in _pytree.tree_leaves(arguments) if isinstance(x, onnx_ir.Value)]
        calls, count = _calls.get(), len(schema.returns)
        results = call_op("Call", *values, _num_outputs=count, _domain=_DOMAIN, call=len(calls))
        calls.append(_Call(operator, arguments, results))
        return results[0] if count == 1 else results

    return translate


@contextmanager
def translating() -> Iterator[dict[Any, Callable[..., Any]]]:
    """A table for PyTorch's exporter. Its file must be loaded before the block ends."""
    token = _calls.set([])
    try:
        yield {operator: _translation(operator) for operator in TRANSLATIONS}
    finally:
        _calls.reset(token)


@importer("Call", domain=_DOMAIN, keep=False)
def _build(*inputs: Tensor, call: int) -> list[Tensor]:
    (operator, arguments, declared), given = _calls.get()[call], iter(inputs)
    arguments = _pytree.tree_map_only(onnx_ir.Value, lambda _: next(given), arguments)
    try:
        results = TRANSLATIONS[operator](*arguments)
    except Error as error:
        raise ModelError(f"cannot export {operator}: {error}") from None
    pairs = zip([results] if isinstance(results, Tensor) else results, declared, strict=True)
    return [ops.astype(y, from_onnx_type(int(value.dtype))) for y, value in pairs]
