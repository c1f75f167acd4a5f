"""From a model and a loss to one file that takes a batch and a state to the next state."""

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
from ..gradgen.derivatives import grad
from ._accumulation import Gradients, gradients_by_term
from ._files import Header, Parts, check_step_path, state_path, write_step
from ._lora.adapters import Adapter, Adapting, LoRA, factor_names, new_adapters, root_module
from ._lora.layers import linear_layers
from ._names import NEXT, RATE, is_weight
from ._objective import objective
from ._obstacles import naming_unread_operators
from ._optimizers import Adam, Optimizer
from ._shortcuts import with_shortcuts
from ._state import State, step_input
from ._statistics import with_statistics
from ._update import Update
from ._weights.identity import called_models, fingerprint
from ._weights.names import all_nodes
from ._weights.record import Adapted, Record, Role, described
from ._weights.selection import Patterns, select


@dataclass(frozen=True)
class SavedStep:
    """What `save_step` wrote. It serves as the path of the step file."""

    path: Path
    state_path: Path
    # The inputs that make up a batch.
    batch: tuple[str, ...]
    trained: tuple[str, ...]
    # Running statistics, which the step updates without training them.
    statistics: tuple[str, ...]
    # The weights that a glob matched and that are no parameters, each with the reason.
    skipped: Mapping[str, str]
    # How many numbers are trained.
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
                "has. Rename it there."
            )
    for name in extra:
        if name in reserved or name.startswith(NEXT):
            raise Error(f"the step file needs the output name {name!r} itself. Choose another.")


def _substituted(tensors: list[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    return Substitution(tensors, replacements).outputs if replacements else tensors


def _carry_weights(
    graph: Graph, weights: Mapping[str, Tensor], changing: set[str], state: State
) -> dict[Tensor, Tensor]:
    """Add the weights that change to the state. Returns what stands in for some weights."""
    stand_ins = {}
    for name, weight in weights.items():
        storage = weight.node.attrs["storage"]
        if name in changing and (weight.dtype in HALVES or weight.graph is not graph):
            # Small updates would be lost in 16 bits.
            dtype = FLOAT32 if weight.dtype in HALVES else weight.dtype
            master = state.add(name, storage.array().astype(dtype, copy=False))
            stand_ins[weight] = ops.astype(master, weight.dtype)
        elif name in changing:
            state.add(name, storage.array(), weight)
        elif weight.size == 1 and is_float(weight.dtype):
            # Exponents and epsilons are often stored so. Known, they make the derivative cheaper.
            stand_ins[weight] = P.Constant(storage=storage)
        elif name != weight.name:
            # Its own name is that of another model's weight, which export may no longer see.
            frozen = stand_ins[weight] = P.weight(storage)
            frozen.name, frozen.graph = name, graph
    return stand_ins


def _records(
    graph: Graph,
    loss: Tensor,
    weights: Mapping[str, Tensor],
    changing: set[str],
    adapters: Mapping[str, Adapter],
) -> list[Record]:
    """That of the whole graph, and then one for each called model that is trained."""
    matrices = {module: adapter.layer.products[0].weight for module, adapter in adapters.items()}
    keys, on_path = {weight: key for key, weight in weights.items()}, all_nodes([loss])
    roles: dict[Tensor, Role] = {t: "frozen" for node in on_path for t in node.outputs if t in keys}
    roles |= dict.fromkeys(matrices.values(), "adapted")
    roles |= {weights[name]: "trained" for name in changing}

    def record(model: Graph, own: Mapping[str, Tensor], is_whole: bool) -> Record:
        nodes = all_nodes(model.outputs.values()) + on_path * is_whole
        listed = [
            each._replace(name=key if is_whole else each.name, role=roles.get(own[key], "unused"))
            for key, each in described(own, nodes).items()
        ]
        # A weight whose name another model has goes by its new one.
        listed = [
            each._replace(labels=[each.key]) if each.name != own[each.key].name else each
            for each in listed
        ]
        layers = {
            key if is_whole else adapters[key].layer.module: Adapted(
                key, keys[weight] if is_whole else str(weight.name)
            )
            for key, weight in matrices.items()
            if is_whole or weight.graph is model
        }
        return Record(model._structure, listed, layers)

    called = [
        record(model, {keys.get(w, f"/{name}"): w for name, w in model.weights.items()}, False)
        for model in called_models(graph, weights)
        if any(roles.get(w) in ("trained", "adapted") for w in model.weights.values())
    ]
    return [record(graph, weights, True), *called]


def _parts(adapters: Mapping[str, Adapter], root: str, records: list[Record]) -> Parts:
    products = [adapter.layer.products[0] for adapter in adapters.values()]
    are_conv1d = [p.y.node.origin.op == "Gemm" and not p.is_transposed for p in products]
    alphas = {module: adapter.alpha for module, adapter in adapters.items()}
    return Parts(alphas, root, bool(products) and all(are_conv1d), records)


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
    the old state back, and `step/accepted` is false. The first state goes to `path`, with
    `.safetensors` in place of `.onnx`.

    Args:
        model: a Graph, or anything that `og.load` takes.
        loss: a Tensor of that Graph with one element, or "mse", "l1", "cross_entropy",
            "binary_cross_entropy" or "causal_lm", which compare `of` with a new input, `target`.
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
        class_axis: the axis of the classes for "cross_entropy".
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
    extra = _checked_outputs(outputs)
    graph = model if isinstance(model, Graph) else load(model)
    listed = list(trainable) if isinstance(trainable, list | tuple) else [trainable]
    loras = [each for each in listed if isinstance(each, LoRA)]

    with naming_unread_operators(graph):
        with originating(Origin("Loss", "loss")):
            value, supplied = objective(graph, loss, of, class_axis)
            value, *shown = _substituted([value, *extra.values()], supplied)
        weights = weights_by_name(graph, [value, *shown])
        patterns: list[Any] = [each for each in listed if not isinstance(each, LoRA)]
        trained, skipped, held = select(weights, value, patterns, frozen, may_be_empty=bool(loras))
        (value, *shown), updated = with_statistics([value, *shown], weights)
        statistics = {n: new for n, new in updated.items() if n not in trained and n not in held}
        layers = linear_layers(all_nodes([value])) if loras else {}
        adapters = new_adapters(loras, layers)

    state, changing = State(graph), {*trained, *statistics}
    _check_names({*graph.inputs, *weights}, [name for name in changing if not is_weight(name)], {})
    parts = _parts(
        adapters, root_module(layers), _records(graph, value, weights, changing, adapters)
    )
    stand_ins = _carry_weights(graph, weights, changing, state)
    factors = {
        name: state.add(name, array)
        for module, adapter in adapters.items()
        for name, array in zip(factor_names(module), (adapter.a, adapter.b), strict=True)
    }
    tensors = Adapting([value, *shown, *statistics.values()], adapters, factors).outputs
    value, *tensors = with_shortcuts(_substituted(tensors, stand_ins))
    for name, new in zip(statistics, tensors[len(extra) :], strict=True):
        statistics[name] = ops.astype(new, state.inputs[name].dtype)

    parameters = {name: state.inputs[name] for name in (*trained, *factors)}
    if accumulate > 1:
        terms = gradients_by_term(value, parameters, state, recompute)
    else:
        gradients = grad(value, list(parameters.values()), recompute=recompute)
        terms = [Gradients(dict(zip(parameters, gradients, strict=True)), None)]
    rate = step_input(graph, RATE, FLOAT32, ())
    reported, carried = update.apply(state, value, terms, statistics, rate)

    results = {"loss": value, **reported}
    reserved = [RATE, *results, *carried, *(n for n in state.inputs if n not in changing)]
    _check_names({*graph.inputs, *weights}, reserved, extra)
    results |= dict(zip(extra, tensors, strict=False)) | carried
    known = {rate, *state.inputs.values()}
    leaves = (n.outputs[0] for n in ancestors(results.values()) if n.op is P.Input)
    batch = [tensor for tensor in leaves if tensor not in known]
    header = Header(
        fingerprint(graph, weights, changing, parts.alphas), float(optimizer.learning_rate)
    )
    step = assemble(results, [*batch, rate, *state.inputs.values()], target)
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
