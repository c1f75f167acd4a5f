"""From named Tensors to a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx import ModelProto, helper

from ..builder import primitives as P
from ..builder.errors import DTypeError, Error, ModelError
from ..builder.files.conventions import PRODUCER
from ..builder.files.description import describe
from ..builder.files.marks import seal
from ..builder.files.reclaiming import collecting_seldom
from ..builder.files.storage import Storage
from ..builder.graph import Graph, weights_by_name
from ..builder.ir.tensor import Tensor, graph_of, is_borrowable
from ..builder.ir.trees import flat
from ..builder.ir.walk import ancestors
from ..builder.substitution import check_replaceable
from .emit.emitter import Emitter
from .emit.forms import FORMS
from .emit.grouping import group_derivatives
from .emit.liveness import live_tensors
from .emit.naming import UniqueNames, name_steps, name_values
from .emit.protos import GraphWriter, Types
from .emit.steps import Block, Value
from .emit.versions import least_ir_version
from .opsets import common_opsets
from .overwriting import unshare_statistics
from .pipeline import Prepared, prepare
from .size_guard import guard_sizes, joined_inputs
from .target import TargetName, target_named


class Assembled(NamedTuple):
    """A model without its initializers, which are kept apart so that nothing copies them."""

    model: ModelProto
    initializers: dict[str, Storage]


def _checked_outputs(outputs: Mapping[str, Tensor]) -> Graph | None:
    if not isinstance(outputs, Mapping) or not outputs:
        raise DTypeError("outputs must map one or more names to Tensors, as in {'y': y}.")
    for name, tensor in outputs.items():
        if not isinstance(name, str) or not name or not isinstance(tensor, Tensor):
            raise DTypeError(f"outputs must map names to Tensors, not {name!r} to {tensor!r:.60}.")
    if len({tensor.graph for tensor in outputs.values() if not is_borrowable(tensor)}) > 1:
        raise Error("the outputs belong to two different graphs. Export each Graph on its own.")
    return graph_of(outputs.values(), "export")


def _checked_inputs(inputs: Sequence[Tensor | str], graph: Graph | None) -> list[Tensor]:
    if isinstance(inputs, Tensor | str):
        raise DTypeError(
            "inputs must be a list of Tensors. Put a single one in brackets, as in inputs=[x]."
        )
    tensors: list[Any] = [graph[t] if isinstance(t, str) and graph else t for t in flat(inputs)]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(f"inputs must be a list of Tensors, and {tensor!r:.60} is none.")
        if graph is not None and tensor.graph is not graph and not is_borrowable(tensor):
            raise Error(
                f"the input {tensor!r} belongs to another graph than the outputs. Take all of them "
                "from one Graph."
            )
    if len(set(tensors)) < len(tensors):
        raise Error("inputs lists one Tensor twice. List each only once.")
    return tensors


def _emit(prepared: Prepared, listed: list[Tensor] | None) -> Emitter:
    emitter = Emitter(FORMS, prepared.names, prepared.target)
    nodes = prepared.nodes
    live = live_tensors(nodes, prepared.outputs)
    candidates = sorted(prepared.inputs, key=lambda t: prepared.inputs[t].node.serial)
    emitter.sizes.offer(t for t in candidates if t in live)
    if listed is not None:
        wanted = set(listed)
        emitter.sizes.offer(t for t in candidates if prepared.inputs[t] in wanted)
    emitter.emit(nodes, live)
    return emitter


def _choose_inputs(
    emitter: Emitter, prepared: Prepared, listed: list[Tensor] | None, joined: set[Tensor]
) -> list[tuple[Tensor, Value]]:
    """The user's Tensor and the value for each input of the file."""
    used: set[Value | None] = set()
    Block(steps=emitter.block.steps, outputs=emitter.block.outputs).prune(used)
    stand_ins = {own: stand_in for stand_in, own in prepared.inputs.items()}
    needed = [
        prepared.inputs.get(tensor, tensor)
        for tensor, value in emitter.leaves.items()
        if value in used and value.storage is None
    ]
    if listed is None:
        listed = sorted({*needed, *joined}, key=lambda tensor: tensor.node.serial)
    elif missing := set(needed).difference(listed):
        names = ", ".join(sorted(repr(tensor.name) for tensor in missing))
        raise Error(f"the outputs also need {names}. Add that to inputs, or leave inputs out.")
    return [(own, emitter.value(stand_ins.get(own, own))) for own in listed]


def _set_outputs(emitter: Emitter, outputs: Mapping[str, Tensor], prepared: Prepared) -> None:
    block = emitter.block
    computed = []
    passed: dict[str, Value] = {}
    for (name, own), tensor in zip(outputs.items(), prepared.outputs, strict=True):
        emitter.origin = own.node.origin
        value = emitter.value(tensor)
        if (
            own.name == name
            and emitter.leaves.get(tensor) is value
            and (prepared.inputs.get(tensor, tensor) is own)
        ):
            passed[name] = value
        else:
            computed.append((tensor, value, own.node.origin))
    emitter.set_outputs(computed)
    fresh = iter(block.outputs)
    block.outputs = [passed.get(name) or next(fresh) for name in outputs]
    for name, value in zip(outputs, block.outputs, strict=True):
        value.name = name


def _name_leaves(
    leaves: list[tuple[Tensor, Value]], outputs: Mapping[str, Value], graph: Graph | None
) -> list[str]:
    """Name the inputs and weights. Values inside called models may share a name, and yield it."""
    weights = weights_by_name(graph, [own for own, _ in leaves if own.node.op is P.Weight])
    values = graph._values if graph else {}
    names = {own: own.name for own, _ in leaves if own.name and values.get(own.name) is own}
    names.update((own, name) for name, own in weights.items())
    unique = UniqueNames([*outputs, *(names[own] for own, _ in leaves if own in names)])
    for own, value in leaves:
        if own in names and outputs.get(names[own], value) is not value:
            raise Error(
                f"the output name {names[own]!r} is already the name of an input or a weight. "
                "Choose another name."
            )
        value.name = names.get(own) or unique.claim(own.name or "input")
    return [*outputs, *(value.name for _, value in leaves)]


def _header(opsets: Mapping[str, int]) -> ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items())]
    return ModelProto(producer_name=PRODUCER, opset_import=imports)


@collecting_seldom()
def assemble(
    outputs: Mapping[str, Tensor],
    inputs: Sequence[Tensor | str] | None = None,
    target: TargetName = "portable",
) -> Assembled:
    graph = _checked_outputs(outputs)
    listed = None if inputs is None else _checked_inputs(inputs, graph)
    if listed:
        check_replaceable(listed, ancestors(outputs.values()), "become an input")
    originals = graph._written_as if graph else {}
    outputs = {name: originals.get(y, y) if y.name == name else y for name, y in outputs.items()}
    results = list(outputs.values())
    prepared = prepare(results, listed or (), target_named(target))
    emitter = _emit(prepared, listed)
    _set_outputs(emitter, outputs, prepared)
    block: Block = emitter.block
    fed = _choose_inputs(emitter, prepared, listed, joined_inputs(results, graph))
    block.inputs = [value for _, value in fed]
    guard_sizes(emitter, block.inputs)
    used: set[Value | None] = set()
    spare = emitter.ints(0)
    constants = list(emitter.constants.values())
    # The runtime merges equal steps of two settled branches only if they share their constants.
    if emitter.target.spans_devices:
        constants += block.part_constants(set(constants))
    block.prune(used)
    if emitter.draws > 1:
        block.part_random_steps(spare)
        used.add(spare)

    weights = [(t, v) for t, v in emitter.leaves.items() if t.node.op is P.Weight and v in used]
    weights.sort(key=lambda pair: pair[0].node.serial)
    taken = _name_leaves(fed + weights, dict(zip(outputs, block.outputs, strict=True)), graph)
    constants = [value for value in constants if value in used]
    steps = block.all_steps()
    forward_names = name_steps(steps)
    name_values(steps, constants, taken)

    model = _header(common_opsets(emitter.versions))
    types = Types(block.inputs, prepared.target.has_free_sizes)
    GraphWriter(types, forward_names).write(model.graph, block, "main", True)
    stored = [*(value for _, value in weights), *constants]
    values = [*stored, *block.inputs, *(value for step in steps for value in step.outputs)]
    model.ir_version = least_ir_version(model, filter(None, values))
    initializers = {value.name: value.storage for value in stored if value.storage}
    if graph is not None and graph._description is not None:
        reused = {name for name, y in outputs.items() if graph._values.get(name) is not y}
        describe(model, initializers, graph._description, reused)
    unshare_statistics(model.graph, initializers)
    if any(step.mark for step in steps):
        seal(model.graph, initializers)
    return Assembled(model, initializers)


_PROTOBUF_LIMIT = 2**31 - 2**24


def stored_bytes(initializers: Mapping[str, Storage]) -> int:
    return sum(storage.nbytes for storage in initializers.values())


def to_onnx(
    outputs: Mapping[str, Tensor],
    inputs: Sequence[Tensor | str] | None = None,
    *,
    target: TargetName = "portable",
    group: bool = False,
) -> ModelProto:
    """Export the ONNX model that computes `outputs`. To write it to a file, use `save`.

    Args:
        outputs: Names to Tensors.
        inputs: The model's inputs, among which a weight or an intermediate value becomes one. By
            default, those that the outputs need, in declaration order.
        target: "portable", "cpu", "cuda" or "webgpu". It steers the choice among equal forms.
        group: Make each forward node's derivative one local function, which Netron can expand.

    Returns:
        A ModelProto that holds its weights, which must stay under 2 GB.

    Example:
        >>> g = og.Graph()
        >>> x, w = g.input("x", "float32", ["n"]), g.weight("w", np.float32(2))
        >>> [each.name for each in og.to_onnx({"y": w * x}, inputs=[x, w]).graph.input]
        ['x', 'w']
    """
    model, initializers = assemble(outputs, inputs, target)
    if stored_bytes(initializers) > _PROTOBUF_LIMIT:
        raise ModelError(
            "the weights pass 2 GB, which a ModelProto cannot hold. Write the model with og.save, "
            "which uses external data."
        )
    if group:
        group_derivatives(model)
    for name, storage in initializers.items():
        initializer = model.graph.initializer.add()
        initializer.CopyFrom(storage.proto())
        initializer.name = name
    return model
