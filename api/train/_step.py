"""From a model and a loss to one file that takes a batch and a state to the next state.

The file holds the forward pass, the gradient and the optimizer's update as one function, so an
engine needs no support for training to run it. What changes is the *state*: the trained weights,
running statistics, and the optimizer's sums and counters. Each is an input `X` with an output
`next/X`, which the caller feeds back. Frozen weights stay initializers.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import FLOAT32, HALVES, is_float
from ..builder.errors import DTypeError, Error
from ..builder.graph import Graph, weights_by_name
from ..builder.importer.load import load
from ..builder.ir.node import Origin, originating
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..builder.substitution import Substitution
from ..export.model import assemble
from ..export.target import TargetName
from ..gradgen.analysis.parameters import Arrays, Layer, Parameter, linear_layers, storage_of
from ..gradgen.derivatives import grad
from ._accumulation import Gradients, gradients_by_term
from ._evaluation import add_evaluation, in_inference_mode
from ._files import Header, Parts, check_step_path, state_path, write_step
from ._lora.adapters import Adapter, Adapting, LoRA, factor_names, new_adapters, root_module
from ._lora.peft import peft_notes
from ._names import NEXT, RATE, is_weight
from ._objective import Staged, objective
from ._obstacles import naming_unread_operators
from ._optimizers import Adam, Optimizer
from ._quantised import float_copy, with_float_copies
from ._shortcuts import with_shortcuts
from ._state import State, step_input
from ._statistics import with_statistics
from ._update import Update
from ._weights.identity import called_models, fingerprint
from ._weights.record import Adapted, Known, Record, Role, described
from ._weights.selection import Patterns, select
from ._weights.stand_ins import stand_ins_of


@dataclass(frozen=True)
class SavedStep:
    """What `save_step` wrote. You can pass it wherever the path of the step file is wanted.

    Attributes:
        path: The step file.
        state_path: The file with the first state.
        batch: The names of the inputs that make up a batch.
        trained: The names of the trained weights.
        statistics: Those of the running statistics, which the step updates without training them.
        skipped: The weights that a glob matched and that stay frozen, each with the reason.
        size: How many numbers are trained.
    """

    path: Path
    state_path: Path
    batch: tuple[str, ...]
    trained: tuple[str, ...]
    statistics: tuple[str, ...]
    skipped: Mapping[str, str]
    size: int

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def _checked_outputs(outputs: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
    if outputs is not None and not (
        isinstance(outputs, Mapping)
        and all(isinstance(name, str) and isinstance(t, Tensor) for name, t in outputs.items())
    ):
        raise DTypeError("outputs must map names to Tensors, as in {'logits': logits}.")
    return outputs or {}


def _check_names(taken: set[str], reserved: list[str], extra: Mapping[str, Tensor]) -> None:
    for name in reserved:
        if name in taken:
            raise Error(
                f"the step file needs the name {name!r}, which an input or a weight of the model "
                "has. Rename it in the model."
            )
    for name in extra:
        if name in reserved or name.startswith(NEXT):
            raise Error(f"the step file needs the output name {name!r} itself. Choose another.")


def _substituted(tensors: list[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    return Substitution(tensors, replacements).outputs if replacements else tensors


def _carry_weights(
    graph: Graph, arrays: Arrays, changing: set[str], trained: Mapping[str, Parameter], state: State
) -> dict[Tensor, Tensor]:
    """Add the arrays that change to the state. Returns what stands in for some arrays."""

    def carry(name: str, array: Tensor, is_own: bool) -> Tensor:
        if not is_float(array.dtype):
            state.add(name, float_copy(trained[name]))
            return array
        numbers = storage_of(array).array()
        if is_own and array.dtype not in HALVES:
            state.add(name, numbers, array)
            return array
        # Small updates would be lost in 16 bits.
        dtype = FLOAT32 if array.dtype in HALVES else array.dtype
        return ops.astype(state.add(name, numbers.astype(dtype, copy=False)), array.dtype)

    return stand_ins_of(graph, arrays, changing, trained, carry)


def _with_copies(listed: dict[str, Known], trained: Mapping[str, Parameter]) -> list[Known]:
    """A tied parameter is listed once, at the places of all its copies."""
    for key, parameter in trained.items():
        for other, (_, is_transposed) in parameter.copies.items() if key in listed else ():
            own, copy = listed[key], listed.pop(other)
            listed[key] = own._replace(
                modules=sorted({*own.modules, *copy.modules}),
                labels=[*own.labels, *copy.labels],
                uses=own.uses + copy.uses,
                copies=[*own.copies, (copy.name, is_transposed)],
            )
    return list(listed.values())


def _records(
    graph: Graph,
    arrays: Arrays,
    loss: Tensor,
    changing: set[str],
    trained: Mapping[str, Parameter],
    adapters: Mapping[str, Adapter],
) -> list[Record]:
    """That of the whole graph, and then one for each called model that is trained."""
    keys = arrays.names
    roles: dict[Tensor, Role] = {t: "frozen" for n in arrays.nodes for t in n.outputs if t in keys}
    roles |= {p.weight: "adapted" for each in adapters.values() for p in each.layer.products}
    roles |= {arrays.by_name[name]: "trained" for name in changing}

    def record(model: Graph, weights: Mapping[str, Tensor], is_whole: bool) -> Record:
        own, listed = Arrays(weights, [*model.outputs.values(), *[loss] * is_whole]), {}
        for key, each in described(own).items():
            array = own.by_name[key]
            key = keys.get(array, key)
            name = key if is_whole else each.name
            # A weight whose name another model has goes by its new one.
            labels = each.labels if name == array.name else [key]
            role = roles.get(array, "unused")
            listed[key] = each._replace(name=name, key=key, role=role, labels=labels)
        layers = {}
        for key, adapter in adapters.items():
            if is_whole or adapter.layer.products[0].weight.graph is model:
                matrix = listed[keys[adapter.layer.products[0].weight]].name
                layers[key if is_whole else adapter.layer.module] = Adapted(key, matrix)
        return Record(model._structure, _with_copies(listed, trained), layers)

    changed = {array.graph for array, role in roles.items() if role != "frozen"}
    called = [
        record(model, {keys.get(w, f"/{name}"): w for name, w in model.weights.items()}, False)
        for model in called_models(graph, arrays.weights)
        if model in changed
    ]
    return [record(graph, arrays.weights, True), *called]


def _parts(
    arrays: Arrays,
    layers: Mapping[str, Layer],
    adapters: Mapping[str, Adapter],
    records: list[Record],
) -> Parts:
    products = [adapter.layer.products[0] for adapter in adapters.values()]
    are_conv1d = [p.origin.op == "Gemm" and not p.is_transposed for p in products]
    alphas = {module: float(adapter.lora.alpha) for module, adapter in adapters.items()}
    notes = peft_notes(arrays, layers, adapters)
    return Parts(
        alphas, root_module(layers), bool(products) and all(are_conv1d), records, (), notes
    )


def _finished(
    staged: Staged | None, tensors: Sequence[Tensor], outputs: list[str], statistics: list[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Name the tensors, which are the loss, the other outputs and then the statistics."""
    loss, shown = tensors[0], dict(zip(outputs, tensors[1:], strict=False))
    updated = dict(zip(statistics, tensors[1 + len(outputs) :], strict=True))
    if staged is not None:
        loss, shown, updated = staged.finish(shown, updated)
    return {"loss": loss, **shown}, updated


def save_step(
    model: Graph | str | os.PathLike[str] | bytes | ModelProto,
    path: str | os.PathLike[str],
    loss: str | Tensor,
    trainable: Patterns | LoRA | Sequence[str | Tensor | LoRA] = "*",
    optimizer: Optimizer | None = None,
    *,
    frozen: Patterns = (),
    clip_norm: float | None = None,
    accumulate: int = 1,
    warmup_steps: int = 0,
    total_steps: int | None = None,
    recompute: bool = False,
    of: str | Tensor | None = None,
    class_axis: int = -1,
    outputs: Mapping[str, Tensor] | None = None,
    target: TargetName = "portable",
) -> SavedStep:
    """Write one training step as a plain ONNX file, and its first state beside it.

    The file takes a batch, `learning_rate` and the state. It gives `loss`, and `next/X` for each
    input `X` of the state. If the loss or any part of the next state would not be finite, it gives
    the old state back, and `step/accepted` is 0. The first state goes to `path`, with
    `.safetensors` in place of `.onnx`.

    Args:
        model: a Graph, or anything that `og.load` takes.
        loss: a Tensor of that Graph with one element, or "mse", "l1", "cross_entropy",
            "binary_cross_entropy", "causal_lm" or "ctc", which compare `of` with a new input,
            `target`.
        trainable: names, globs, weights or `LoRA`s. A glob leaves alone what is no parameter, and
            the result lists that as `skipped`.
        optimizer: `SGD`, `Adam` or `AdamW`. The default is `Adam()`.
        frozen: weights to leave as they are, even if `trainable` matches them.
        clip_norm: the limit on the joint norm of the gradients. Adds the output `gradient_norm`.
        accumulate: only every so many steps update, as if their batches were one large batch.
        warmup_steps: the rate rises from 0 over this many updates.
        total_steps: after that it falls along a cosine, to 0 at this many updates.
        recompute: saves memory by computing activations again in the backward pass.
        of: the prediction for a named loss. The default is the model's only float output.
        class_axis: the axis of the classes for "cross_entropy" and "ctc".
        outputs: more outputs, computed with the weights from before the update.
        target: as in `og.save`.

    Returns:
        The two paths, and the names of the batch's inputs and of what is trained.

    Example:
        >>> g = og.Graph()
        >>> y = g.input("x", "float32", ["n"]) * g.weight("slope", np.float32([1]))
        >>> step = og.train.save_step(g, "step.onnx", "mse", "*", og.train.SGD(0.5), of=y)
        >>> og.train.Trainer(step).fit([{"x": [1], "target": [3]}] * 2)
        [4.0, 0.0]
    """
    check_step_path(path, model)
    optimizer = Adam() if optimizer is None else optimizer
    update = Update(optimizer, clip_norm, accumulate, warmup_steps, total_steps)
    given: object = loss
    staged = given if isinstance(given, Staged) else None
    extra = _checked_outputs(staged.parts if staged else outputs)
    graph = model if isinstance(model, Graph) else load(model)
    listed = list(trainable) if isinstance(trainable, list | tuple) else [trainable]
    loras = [each for each in listed if isinstance(each, LoRA)]

    with naming_unread_operators(graph):
        with originating(Origin("Loss", "loss")):
            value, supplied = objective(graph, staged.value if staged else loss, of, class_axis)
            value, *shown = _substituted([value, *extra.values()], supplied)
        weights = weights_by_name(graph, [value, *shown])
        arrays = Arrays(weights, [value])
        patterns: list[Any] = [each for each in listed if not isinstance(each, LoRA)]
        trained, skipped, held = select(arrays, value, patterns, frozen, bool(loras), bool(staged))
        (tracked, *shown), updated = with_statistics([value, *shown], arrays.by_name)
        if tracked is not value:
            value, arrays = tracked, Arrays(weights, [tracked])
        statistics = {n: new for n, new in updated.items() if n not in trained and n not in held}
        layers = linear_layers(arrays) if loras else {}
        adapters = new_adapters(loras, layers)

    state, changing = State(graph), {*trained, *statistics}
    taken = {*graph.inputs, *arrays.by_name}
    _check_names(taken, [name for name in changing if not is_weight(name)], {})
    _check_names(taken, ["loss"], extra)
    records = _records(graph, arrays, value, changing, trained, adapters)
    parts = _parts(arrays, layers, adapters, records)
    stand_ins = _carry_weights(graph, arrays, changing, trained, state)
    factors = {
        name: state.add(name, array)
        for module, adapter in adapters.items()
        for name, array in zip(factor_names(module), (adapter.a, adapter.b), strict=True)
    }
    rate = step_input(graph, RATE, FLOAT32, ())
    tensors = Adapting([value, *shown, *statistics.values()], adapters, factors, rate > 0).outputs
    quantised = {n: state.inputs[n] for n, p in trained.items() if not is_float(p.tensor.dtype)}
    tensors = _substituted(with_float_copies(tensors, quantised, trained), stand_ins)
    inferred = in_inference_mode(_substituted(tensors[: 1 + len(extra)], {rate: ops.constant(0.0)}))
    with originating(Origin("Loss", "loss")):
        evaluated, _ = _finished(staged, inferred, list(extra), [])
        computed, updated = _finished(staged, tensors, list(extra), list(statistics))
    computed = {n: t for n, t in computed.items() if not staged or n in staged.in_step}
    value, *tensors = with_shortcuts([*computed.values(), *updated.values()])
    extra = dict(zip(list(computed)[1:], tensors, strict=False))
    for name, new in zip(updated, tensors[len(extra) :], strict=True):
        statistics[name] = ops.astype(new, state.inputs[name].dtype)

    parameters = {name: state.inputs[name] for name in (*trained, *factors)}
    if accumulate > 1:
        terms = gradients_by_term(value, parameters, state, recompute)
    else:
        gradients = grad(value, list(parameters.values()), recompute=recompute)
        terms = [Gradients(dict(zip(parameters, gradients, strict=True)), None)]
    reported, carried = update.apply(state, value, terms, statistics, rate)

    results = {"loss": value, **reported}
    reserved = [RATE, *results, *carried, *(n for n in state.inputs if n not in changing)]
    _check_names(taken, reserved, extra)
    results |= extra | carried
    known = {rate, *state.inputs.values()}
    leaves = (n.outputs[0] for n in ancestors(results.values()) if n.op is P.Input)
    batch = [tensor for tensor in leaves if tensor not in known]
    matrices = {adapter.layer.products[0].weight for adapter in adapters.values()}
    identity = fingerprint(graph, weights, changing, parts.alphas, matrices)
    header = Header(identity, float(optimizer.learning_rate))
    step = assemble(results, [*batch, rate, *state.inputs.values()], target)
    model_state = [x for name, x in state.inputs.items() if is_weight(name)]
    add_evaluation(step, assemble(evaluated, [*batch, *model_state], target))
    write_step(step, state.first, header, parts, update.settings, path)
    return SavedStep(
        Path(path),
        state_path(path),
        tuple(str(tensor.name) for tensor in batch),
        tuple(parameters),
        tuple(statistics),
        {name: reason for name, reason in skipped.items() if name not in statistics},
        sum(state.first[name].size for name in parameters),
    )
