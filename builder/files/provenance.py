"""What PyTorch's exporters note of the modules and parameters behind a file's names.

Both store equal weights once, such as the ones of all new LayerNorms. The legacy exporter gives the
others their names through Identity nodes, which we call aliases. The default exporter notes on each
node which parameters it took, and loading adds the same aliases from those notes.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto, StringStringEntryProto, helper

from ..dtypes import is_float
from .embedded import all_graphs, defined_names
from .storage import Storage
from .weight_names import is_layers_name, unpacked_name

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_CALL, _REWRITES = "pkg.torch.onnx.fx_node", "pkg.onnxscript.rewriter.rule_name"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_STORED = re.compile(r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'")
_QUOTED, _ARGUMENT = re.compile(r"'([^']*)'"), re.compile(r"%(\w+)")
_PADDED_LOOKUP = re.compile(r"aten\.embedding\.default]\(args = \(%\w+, %\w+, \d")
# The exporter names a value after the operator that made it. These only move numbers, or make the
# indices and shapes for that.
_REARRANGED = re.compile(
    r"(val|t|to|_to_copy|type_as|clone|contiguous|detach|alias|view|_unsafe_view|reshape|flatten"
    r"|unflatten|permute|transpose|numpy_t|m_t|squeeze|unsqueeze|slice|select|split|chunk|getitem"
    r"|split_with_sizes|unbind|cat|embedding|arange|zeros|sym_size_int)(_\d+)?"
)


class Noted(NamedTuple):
    """What went into a stored array. With nothing, it is a constant of the model's code."""

    parameters: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()
    # Whether the exporter did arithmetic on them, and did not only rearrange their numbers.
    is_computed: bool = False


class Notes(NamedTuple):
    # By the names of weights and aliases.
    arrays: Mapping[str, Noted] = {}
    # The parameters that the model uses and that the exporter has not stored.
    lost: Sequence[str] = ()
    # For each alias, the weight that it stands for.
    aliases: Mapping[str, str] = {}
    # For the aliases that the file itself does not have, the inputs that they are: each by the
    # first result of its node, and its position.
    added: Mapping[str, Sequence[tuple[str, int]]] = {}


class Call(NamedTuple):
    """The call in PyTorch that a node comes from."""

    module: str
    module_class: str
    # The names of the tensors that it took, and the whole call.
    arguments: list[str]
    text: str
    # Whether the node is a layer into which the BatchNorm of this call was folded.
    absorbs_norm: bool

    @property
    def has_padding_row(self) -> bool:
        return bool(_PADDED_LOOKUP.search(self.text))


def _note(entries: Iterable[StringStringEntryProto], key: str) -> str:
    return next((str(entry.value) for entry in entries if entry.key == key), "")


def call_of(node: NodeProto) -> Call | None:
    entries = node.metadata_props
    # The last scope is the operator's own.
    scopes, classes = (_QUOTED.findall(_note(entries, key))[:-1] for key in (_SCOPES, _CLASSES))
    if not scopes:
        return None
    text = _note(entries, _CALL)
    arguments = _ARGUMENT.findall(text.partition("(args")[2])
    absorbs = "FuseBatchNormInto" in _note(entries, _REWRITES)
    return Call(scopes[-1], "".join(classes[-1:]), arguments, text, absorbs)


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


class _Reading:
    """The notes of one file, with an alias for each use that stands for another array."""

    def __init__(self, graph: GraphProto, stored: Mapping[str, Storage], signature: str) -> None:
        listed = _STORED.findall(signature)
        self.paths: dict[str, str] = {argument: path for argument, _, path in listed}
        self.is_parameter = {path: kind == "PARAMETER" for _, kind, path in listed}
        self.stored, graphs = stored, list(all_graphs(graph))
        self.taken = {name for each in graphs for name in defined_names(each)}
        self.computed = self.taken - stored.keys()
        folded = {info.name: _note(info.metadata_props, _FOLDED_FROM) for info in graph.value_info}
        self.arrays: dict[str, Noted] = {}
        for weight in stored:
            # A quantiser drops the notes of a node, and leaves those of its float weight behind.
            name = unpacked_name(weight)
            if name in self.is_parameter:
                self.arrays[weight] = self.noted([name])
            elif sources := _QUOTED.findall(folded.get(name, "")):
                self.arrays[weight] = self.noted([name, *sources])
        self.held = {p for each in self.arrays.values() for p in (*each.parameters, *each.tables)}
        self.nodes = [(node, call_of(node)) for each in graphs for node in each.node]
        self.aliases: dict[tuple[str, object], str] = {}
        self.uses: dict[str, list[tuple[str, int]]] = defaultdict(list)

    def noted(self, names: Sequence[str]) -> Noted:
        # What the file still computes gave no more than its shape.
        others = (n for n in names if n not in self.is_parameter and n not in self.computed)
        # Arithmetic before a look-up is on its indices.
        is_lookup = names[0].rstrip("_0123456789") == "embedding"
        return Noted(
            tuple(name for name in names if self.is_parameter.get(name)),
            tuple(name for name in names if self.is_parameter.get(name) is False),
            not is_lookup and not all(map(_REARRANGED.fullmatch, others)),
        )

    def _slots(self, node: NodeProto) -> list[int]:
        found = ((i, self.stored.get(name)) for i, name in enumerate(node.input))
        return [i for i, storage in found if storage and is_float(storage.dtype)]

    def _argument(self, node: NodeProto, call: Call, slot: int, slots: list[int]) -> str | None:
        """The parameter or buffer of the call that this input of the node is, if that is clear."""
        paths = [self.paths[each] for each in call.arguments if each in self.paths]
        if call.absorbs_norm or not paths:
            return None
        if node.op_type == "BatchNormalization":
            return dict(zip(slots[::-1], paths[::-1], strict=False)).get(slot)
        if len(paths) == len(slots):
            return paths[slots.index(slot)]
        if len(slots) == 1 and len(paths) == 2:
            # A weight and a bias, which is another node's, or was dropped for being zero.
            takes_weight = node.op_type in ("MatMul", "Mul", "Gemm", "Conv", "ConvTranspose")
            return paths[0] if takes_weight else paths[1] if node.op_type == "Add" else None
        return None

    def _use(
        self, node: NodeProto, call: Call, slot: int, slots: list[int]
    ) -> tuple[object, Noted | None] | None:
        """What tells this use from those of other arrays, or None if it is the weight's own."""
        name = node.input[slot]
        noted = self.arrays[name]
        own = (*noted.parameters, *noted.tables)
        if node.op_type == "InstanceNormalization" and "group_norm" in call.text:
            return "constant", Noted()
        path = self._argument(node, call, slot, slots)
        if path is not None and (path in own or path not in self.stored):
            found = self.noted([path])._replace(is_computed=noted.is_computed)
            return None if path in own else (path, found)
        if name in call.arguments:
            return None
        if len(call.arguments) <= sum(each in self.computed for each in node.input):
            return "constant", Noted()
        if call.module in map(_owner, own):
            return None
        missing = [p for p in self.is_parameter if _owner(p) == call.module and p not in self.held]
        if len(missing) == 1 and not call.absorbs_norm:
            return missing[0], self.noted(missing)._replace(is_computed=noted.is_computed)
        array = self.stored[name].array()
        # Numbers that were learned or drawn are not equal by chance.
        if not missing and array.size and (array != array.flat[0]).any():
            return None
        return (call.module, node.op_type, slot), None

    def separate(self) -> None:
        uses = defaultdict(list)
        for node, call in self.nodes:
            for slot in (slots := self._slots(node)):
                uses[node.input[slot]].append((node, call, slot, slots))
        for name, own in uses.items():
            if len(own) < 2 or not any(self.arrays.get(name, Noted())[:2]):
                continue
            found = [call and self._use(node, call, i, slots) for node, call, i, slots in own]
            # Were none the weight's own, the first would have to do.
            first = None if None in found else found[0]
            for (node, _, slot, _), use in zip(own, found, strict=True):
                if use and use != first:
                    node.input[slot] = self._alias(name, *use, node.name)
                    self.uses[node.input[slot]].append((node.output[0], slot))

    def _alias(self, weight: str, key: object, noted: Noted | None, user: str) -> str:
        if (weight, key) not in self.aliases:
            name = str(key) if key in self.is_parameter else f"{weight}/{user}"
            while name in self.taken:
                name += "_"
            self.taken.add(name)
            self.aliases[weight, key] = name
            if noted is not None:
                self.arrays[name] = noted
        return self.aliases[weight, key]

    def lost(self) -> list[str]:
        """Not those of a module that never ran, nor of one that takes another's, as a tied one."""
        held = {p for each in self.arrays.values() for p in each.parameters}
        taken: dict[str, set[str]] = defaultdict(set)
        for call in (call for _, call in self.nodes if call):
            taken[call.module].update(self.paths[a] for a in call.arguments if a in self.paths)
        used = set().union(*taken.values())
        ran = {module for module, paths in taken.items() if {*map(_owner, paths)} <= {module}}
        missing = (p for p, is_one in self.is_parameter.items() if is_one and p not in held)
        return [p for p in missing if p in used or _owner(p) in ran]


def _is_alias(node: NodeProto, stored: Mapping[str, Storage]) -> bool:
    if node.op_type != "Identity" or len(node.input) != 1 or len(node.output) != 1:
        return False
    name, storage = str(node.output[0]), stored.get(node.input[0])
    is_exporters = re.fullmatch(r"Identity_\d+", str(node.name)) and not name.startswith("Identity")
    is_named = is_exporters or name.startswith("onnx::") or ("." in name and is_layers_name(name))
    return bool(is_named and storage and is_float(storage.dtype))


def uses_of(graph: GraphProto, arrays: Container[str]) -> dict[str, set[tuple[str, int]]]:
    """For each of the arrays, the operators that take it, with its position among their inputs."""
    uses = defaultdict(set)
    for node in (node for each in all_graphs(graph) for node in each.node):
        for position, name in enumerate(node.input):
            if name in arrays:
                uses[name].add((str(node.op_type), position))
    return dict(uses)


def read_notes(graph: GraphProto, stored: Mapping[str, Storage]) -> Notes:
    """Read what the exporter noted, and add to `graph` the aliases that follow from it."""
    outputs = {output.name for output in graph.output}
    aliases = {
        node.output[0]: node.input[0]
        for node in graph.node
        if _is_alias(node, stored) and node.output[0] not in outputs
    }
    if not (signature := _note(graph.metadata_props, _SIGNATURE)):
        return Notes(aliases=aliases)
    reading = _Reading(graph, stored, signature)
    reading.separate()
    added = {alias: weight for (weight, _), alias in reading.aliases.items()}
    for alias, weight in reversed(added.items()):
        graph.node.insert(0, helper.make_node("Identity", [weight], [alias]))
    return Notes(reading.arrays, reading.lost(), aliases | added, dict(reading.uses))
