"""Capturing what a module asks of autograd, and what would leave no trace in PyTorch's program.

`torch.export` records values, and drops the `backward` method of an autograd.Function. So during
capture each Function's `forward` is patched to run `backward` too, on placeholder cotangents, and
an operator of `_steering.py` ties that trace to the result. Backward hooks are refused.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function
from torch.utils import _pytree

from ..builder.errors import ModelError
from ._detaching import is_float, keep_autograd
from ._replacements import REPLACEMENTS
from ._steering import own

_HOOK = (
    "cannot export a module that has a backward hook, since a file cannot hold one. Remove the "
    "hook, or write what it does with `detach`."
)


class _Context(torch.autograd.function.FunctionCtx):
    """What the methods of an autograd.Function get while they are traced."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(is_float, args))
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _with_backward(function: Any, context: _Context, args: Any, ys: Any) -> Iterator[Any]:
    """The results of a Function, each joined with a trace of its backward method."""
    is_varied = [is_float(y) and not any(y is t for t in context.non_differentiable) for y in ys]
    cts = [
        own.cotangent(y) if flag else torch.zeros_like(y) if torch.is_tensor(y) else None
        for y, flag in zip(ys, is_varied, strict=True)
    ]
    xs, gradients = list(filter(is_float, args)), []
    # A method that cannot be traced counts as one that a file cannot hold.
    with suppress(Exception):
        found = function.backward(context, *(ct if ct is None else ct.clone() for ct in cts))
        pairs = zip(args, found if isinstance(found, tuple | list) else [found], strict=False)
        gradients = [torch.zeros_like(x) if g is None else g for x, g in pairs if is_float(x)]
    seeds = [ct for ct, flag in zip(cts, is_varied, strict=True) if flag]
    for y, ct, flag in zip(ys, cts, is_varied, strict=True):
        if flag and xs:
            yield own.custom(y, ct, seeds, xs, gradients, function.__name__)
        else:
            yield own.detach(y) if is_float(y) else y


def _set_grad_mode(is_enabled: bool) -> None:
    """Without a trace in the program, as PyTorch sets it around a Function's forward method."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(is_enabled)


def _tracing_forward(function: Any) -> Callable[..., Any]:
    """A forward method that also runs backward, of which PyTorch would record nothing."""
    forward = inspect.unwrap(function.forward, stop=lambda f: not hasattr(f, "is_tracing"))
    takes_context = function.setup_context is Function.setup_context

    def traced(*given: Any, **kwargs: Any) -> Any:
        # A subclass may call the method of its parent.
        if takes_context and isinstance(given[0], _Context):
            return forward(*given, **kwargs)
        args, was_enabled = given[takes_context:], torch.is_grad_enabled()
        context = _Context(args)
        # A `no_grad` inside it has to end with gradients on, or it would never end.
        _set_grad_mode(True)
        try:
            before = [a.clone() if is_float(a) else a for a in args]
            returned = forward(*[context] * takes_context, *args, **kwargs)
            if not takes_context:
                function.setup_context(context, args, returned)
            if isinstance(returned, tuple):
                return tuple(_with_backward(function, context, before, returned))
            return next(_with_backward(function, context, before, [returned]))
        finally:
            _set_grad_mode(was_enabled)

    vars(traced).update(is_tracing=True, __wrapped__=forward)
    return traced


@contextmanager
def _tracing_functions() -> Iterator[None]:
    """Patch `forward`, and not `apply`, which a program may have bound to a name long before."""

    def patch(function: Any) -> None:
        # Those of PyTorch itself, as for checkpoints, have the derivative of their forward method.
        if not function.__module__.startswith("torch."):
            traced = staticmethod(_tracing_forward(function))
            stack.enter_context(mock.patch.object(function, "forward", traced))
        for subclass in function.__subclasses__():
            patch(subclass)

    with ExitStack() as stack:
        patch(Function)
        stack.enter_context(mock.patch.object(Function, "__init_subclass__", classmethod(patch)))
        yield


class _Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The bodies of `torch.cond` are compiled, and this method with them.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.register_hook:
            raise ModelError(_HOOK)
        if func == torch.Tensor.data.__set__ and args[0].shape == args[1].shape:
            args[0].detach().copy_(args[1])
            return None
        results = REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
        if not torch.is_inference_mode_enabled():
            return results
        is_in_place = bool(args) and results is args[0]
        return results if is_in_place else _pytree.tree_map_only(is_float, torch.detach, results)


def refuse_hooks(module: torch.nn.Module) -> None:
    if any(each._backward_hooks or each._backward_pre_hooks for each in module.modules()):
        raise ModelError(_HOOK)


@contextmanager
def capturing_autograd() -> Iterator[list[Any]]:
    """In the block, `torch.export.export` keeps what a module asks of autograd.

    Yields a list that gets the captured programs.
    """
    capture, failures, programs = torch.export.export, list[Exception](), list[Any]()

    def export(*args: Any, strict: bool = False, **kwargs: Any) -> Any:
        # PyTorch falls back on strict capture, in which nothing here would run.
        if strict and failures:
            raise failures[-1]
        try:
            with _tracing_functions(), _Watching():
                programs.append(capture(*args, **kwargs))
            return keep_autograd(programs[-1])
        except Exception as failure:
            failures.append(failure)
            raise

    try:
        patch = mock.patch.object(torch.export, "export", export)
        with patch, torch.inference_mode(False), torch.enable_grad():
            yield programs
    except Exception:
        if failures and isinstance(failures[0], ModelError):
            raise failures[0] from None
        raise
