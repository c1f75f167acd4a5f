"""An ONNX model as a `torch.nn.Module`."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..builder.dtypes import CONTAINER, FLOAT32, DType, is_float
from ..builder.errors import suggestion
from ..builder.files.reading import Source
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..runtime.device import HOST, Place
from ..runtime.errors import FeedError
from ..runtime.feeds import Slot, converted
from ..runtime.options import check_threads
from ..runtime.providers import choose_provider
from ._autograd import Call, apply, as_array, as_tensor
from ._model import Model


@functools.cache
def _torch_dtype(dtype: DType) -> torch.dtype | None:
    return getattr(torch, dtype.name, None)


class Module(torch.nn.Module):
    """Run an ONNX model as a PyTorch module, forward and backward, on ONNX Runtime.

    Call it with a tensor for each input, by position or by name. The result is a tensor if the
    model has one output, and otherwise a dict by name. It is differentiable with respect to the
    float inputs and the parameters, also with `create_graph=True`.

    Args:
        model: A path, bytes, a ModelProto, a loaded Graph, or a mapping of names to Tensors.
        trainable: The weights that become `parameters()`: names, globs or `og.train.LoRA`s, as in
            `og.train.save_step`. All other weights are frozen.
        provider: "cpu", "cuda" or "webgpu". With "auto" the model runs where its tensors are.
        threads: How many threads an operator may use. The default is `torch.get_num_threads()`.
        load_options: Those of `og.load`, such as `dtype="float64"` or `straight_through=True`.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> cube = Module({"y": x**3})
        >>> t = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> torch.autograd.grad(cube(t).sum(), t)
        (tensor([ 3., 12.]),)
    """

    def __init__(
        self,
        model: Source | Graph | Mapping[str, Tensor],
        trainable: Any = (),
        provider: str = "auto",
        threads: int | None = None,
        **load_options: Any,
    ) -> None:
        super().__init__()
        if provider != "auto":
            choose_provider(provider)
        check_threads(threads)
        self._provider, self._threads = provider, threads
        self._model = Model(model, trainable, load_options)
        self._paths: dict[str, tuple[str, ...]] = {}
        for name, weight in (self._model.parameters | self._model.statistics).items():
            tensor = as_tensor(weight.node.attrs["storage"].array().copy())
            self._paths[name] = self._add(name, tensor.cuda() if provider == "cuda" else tensor)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the model's inputs, in the order in which a call takes them."""
        return tuple(self._model.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the model's outputs."""
        return self._model.output_names

    def _add(self, name: str, tensor: torch.Tensor) -> tuple[str, ...]:
        """Register a weight in submodules that spell its name, as `layer.0.bias` is in PyTorch.

        A part of the name that is empty or taken, as `training` is, gets an underscore.
        """
        *parents, last = name.split(".")
        owner, path = self, []
        for part in parents:
            while not part or (hasattr(owner, part) and part not in owner._modules):
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Module())
            owner = owner._modules[part]
            path.append(part)
        while not last or hasattr(owner, last):
            last += "_"
        if name in self._model.parameters:
            owner.register_parameter(last, torch.nn.Parameter(tensor))
        else:
            owner.register_buffer(last, tensor)
        return *path, last

    def _weights(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers as they are now, by their names in the model."""
        weights = {}
        for name, (*parents, last) in self._paths.items():
            owner = self
            for part in parents:
                owner = owner._modules[part]
            weights[name] = getattr(owner, last)
        return weights

    def _by_name(self, tensors: tuple[Any, ...], by_name: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by the names of the model's inputs."""
        inputs = self._model.inputs
        if len(tensors) > len(inputs):
            raise FeedError(
                f"the model takes the inputs {list(inputs)}, and is given {len(tensors)} tensors. "
                "Pass one for each input."
            )
        given = dict(zip(inputs, tensors, strict=False))
        for name in by_name:
            if name not in inputs:
                raise FeedError(
                    f"the model has no input named {name!r}. {suggestion(name, inputs)}"
                )
            if name in given:
                raise FeedError(
                    f"the input {name!r} is given both by position and by name. Pass it once."
                )
        given |= by_name
        if missing := [name for name in inputs if name not in given and name in self._model.fed]:
            raise FeedError(f"the model also needs the inputs {missing}. Give a tensor for each.")
        return given

    def _place(self, values: Mapping[str, Any]) -> Place:
        """Where the model runs for these values, which must all be on one device."""
        devices = {v.device: name for name, v in values.items() if isinstance(v, torch.Tensor)}
        if len(devices) > 1:
            (first, one), (second, other), *_ = devices.items()
            raise FeedError(
                f"{one!r} is on {first} and {other!r} is on {second}, but the inputs and "
                "parameters of a model must be on one device. Move them with `.to(device)`."
            )
        allowed = {"auto": ("cpu", "cuda"), "cuda": ("cuda",)}.get(self._provider, ("cpu",))
        for device, name in devices.items():
            if device.type not in allowed:
                raise FeedError(
                    f"{name!r} is on {device}, and the provider {self._provider!r} takes tensors "
                    f"on {' or '.join(allowed)}. Move it with `.to({allowed[0]!r})`."
                )
            if device.type == "cuda":
                return Place("cuda", device.index)
        return HOST if self._provider == "auto" else Place(self._provider, 0)

    def _checked(self, name: str, value: Any, like: Tensor, place: Place) -> Any:
        """The value for an input or a weight. Numbers, lists and arrays become tensors."""
        if like.dtype == CONTAINER or like.dtype.kind == "O":
            return value
        if not isinstance(value, torch.Tensor):
            tensor = as_tensor(np.array(converted(value, Slot(name, like.dtype, None))))
            return tensor.cuda(place.device_id) if place.provider == "cuda" else tensor
        if value.layout != torch.strided:
            raise FeedError(f"{name!r} is sparse, and ONNX takes dense tensors. Use `.to_dense()`.")
        if value.dtype != _torch_dtype(like.dtype):
            is_mixed = torch.is_autocast_enabled(value.device.type) and is_float(like.dtype)
            if is_mixed and value.is_floating_point() and value.dtype != torch.float64:
                # Autocast has chosen this dtype, and the model computes in its own.
                return value.to(_torch_dtype(like.dtype))
            owner = "it" if name in self._model.inputs else "the module"
            hint = f"Convert {owner} with `.to(torch.{like.dtype})`"
            if value.dtype == torch.float64 and like.dtype == FLOAT32:
                hint += ", or compute in float64 with `Module(model, dtype='float64')`"
            raise FeedError(f"{name!r} is {value.dtype}, and the model takes {like.dtype}. {hint}.")
        return value

    def forward(self, /, *tensors: Any, **by_name: Any) -> Any:
        """Compute the model's output, or a dict of them by name if it has several."""
        # torch.compile has nothing to gain from tracing the Python around ONNX Runtime.
        run = (
            torch.compiler.disable(self._run) if torch.compiler.is_dynamo_compiling() else self._run
        )
        return run(tensors, by_name)

    def _run(self, tensors: tuple[Any, ...], by_name: dict[str, Any]) -> Any:
        model, weights = self._model, self._weights()
        # A backward pass may still need the statistics that this call is about to update.
        values = self._by_name(tensors, by_name) | weights
        values.update((name, weights[name].clone()) for name in model.statistics)
        place = self._place(values)
        checked = [self._checked(name, values[name], x, place) for name, x in model.fed.items()]
        checked += [torch.tensor(self.training)] * model.takes_mode
        results = apply(
            Call(model.stage, place, self._threads or torch.get_num_threads()), *checked
        )
        names = model.output_names
        if self.training:
            for name, new in zip(model.statistics, results[len(names) :], strict=True):
                weights[name].copy_(new.detach())
        return results[0] if len(names) == 1 else dict(zip(names, results, strict=False))

    def write_model(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file with the present parameters in it, and nothing else changed.

        An adapter is merged into a float matrix, and put beside a quantised or tied one.

        Args:
            path: The file to write, which may be the one that the module was made from.
        """
        self._model.write({name: as_array(t) for name, t in self._weights().items()}, path)

    def extra_repr(self) -> str:
        return f"inputs={list(self.input_names)}, outputs={list(self.output_names)}"
