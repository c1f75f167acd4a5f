"""Running an exported model as a function that PyTorch's autograd can differentiate, to any order.

A *stage* (`runtime/stages.py`) is a model whose run also returns the residuals for its derivative.
`forward` runs one and saves those. `backward` applies the same autograd.Function to the stage that
is the derivative, so with `create_graph=True` PyTorch records that call too, and can differentiate
it again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..builder.dtypes import BFLOAT16, Array
from ..builder.errors import NotDifferentiableError
from ..export.cutting import Key
from ..runtime.device import Place
from ..runtime.stages import Run, Stage


class Call(NamedTuple):
    stage: Stage
    place: Place
    threads: int
    # The residuals that earlier stages have saved, and their keys.
    residuals: tuple[torch.Tensor, ...] = ()
    keys: tuple[Key, ...] = ()


def as_array(tensor: torch.Tensor) -> Array:
    """The tensor on the host. One that is there already shares its memory."""
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(BFLOAT16) if is_bfloat16 else array


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _feed(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().contiguous() if value.is_cuda else as_array(value.contiguous())


def _results(run: Run, feeds: dict[str, Any], place: Place) -> dict[str, Any]:
    """The outputs as tensors. Strings, sequences and maps stay as a Session gives them."""
    session = run.session
    if place.provider == "cuda":
        # ONNX Runtime works on a stream of its own.
        torch.cuda.synchronize(place.device_id)
    elif place.provider != "cpu" or session._containers or not session._needs_binding:
        return {
            name: as_tensor(y) if hasattr(y, "dtype") and y.dtype != object else y
            for name, y in session.run(feeds).items()
        }
    return {name: torch.from_dlpack(y) for name, y in session.run_on_device(feeds).items()}


def _is_asked_for(node: Any) -> bool:
    """Whether this backward pass needs a gradient: `autograd.grad(y, x)` needs no parameter's."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # PyTorch refuses to answer for a leaf whose gradient `autograd.grad` returns.
        return True


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, is_recorded: bool, *values: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[2:] if is_recorded else ()
        wanted = tuple(i for i, flag in enumerate(needs) if flag)
        run = call.stage.run(wanted, call.keys, call.place, call.threads)
        if run.is_random and is_recorded and torch._C._current_graph_task_id() >= 0:
            raise NotDifferentiableError(
                "this model draws random numbers, and a checkpoint has run it again for the "
                "backward pass, where it would draw other ones. Call it outside the checkpoint."
            )
        feeds = dict(zip(run.inputs, map(_feed, values), strict=True))
        feeds.update((name, _feed(call.residuals[i])) for name, i in run.takes.items())
        results = _results(run, feeds, call.place)
        if wanted:
            ctx.call = call._replace(residuals=(), keys=run.saved)
            ctx.others = {i: v for i, v in enumerate(values) if not isinstance(v, torch.Tensor)}
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(
                *(None if i in ctx.others else value for i, value in enumerate(values)),
                *call.residuals,
                *map(results.__getitem__, run.gives),
            )
        return tuple(map(results.__getitem__, run.outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        stage, saved = ctx.call.stage, ctx.saved_tensors
        count = len(stage.inputs)
        tensors = (i for i in range(count) if i not in ctx.others)
        nodes = zip(tensors, ctx.next_functions, strict=True)
        wanted = tuple(i for i, (node, _) in nodes if node is not None and _is_asked_for(node))
        given = {i: ct for i, ct in enumerate(cotangents) if ct is not None}
        gradients = {}
        if given and wanted:
            derivative, reached = stage.derivative(tuple(given), wanted)
            call = ctx.call._replace(stage=derivative, residuals=saved[count:])
            values = [ctx.others.get(i, saved[i]) for i in range(count)]
            found = apply(call, *values, *given.values()) if reached else ()
            gradients = dict(zip(reached, found, strict=True))
        return None, None, *map(gradients.get, range(count))


def apply(call: Call, *values: Any) -> tuple[Any, ...]:
    """The outputs of the stage for these values of its inputs."""
    outputs: tuple[Any, ...] = _Function.apply(call, torch.is_grad_enabled(), *values)
    return outputs
