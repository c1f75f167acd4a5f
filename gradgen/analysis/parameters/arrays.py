"""A model's stored arrays, the nodes that use them, and the names that both had before export.

An array is a weight, or an alias: one of several equal weights that the exporter has stored once.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import NodeProto

from ....builder import match
from ....builder import primitives as P
from ....builder.dtypes import Array, is_float
from ....builder.files.description import declared_weights
from ....builder.files.provenance import Call, Noted, call_of
from ....builder.files.storage import Storage
from ....builder.files.weight_names import is_generated, unpacked_name
from ....builder.ir.node import Node, Origin
from ....builder.ir.tensor import Tensor
from ....builder.ir.walk import ancestors

# The producer of the files of onnxruntime-genai's builder, which stores no buffers in layers.
GENAI = "onnxruntime-genai"
_MOST_LOOKED_AT = 2**20
# The legacy exporter numbers the second and later calls of a module.
_CALL_NUMBER = re.compile(r"_\d+(?=\.|$)")
# What the exporters write for Linear, Conv and GPT-2's Conv1D, besides the product.
_AROUND_PRODUCT = re.compile(
    "Add|Transpose|Cast|Identity|Constant|Reshape|Shape|Slice|Gather|Concat|(Uns|S)queeze"
)
_PRODUCT = re.compile(r"(QLinear|Q|Fused|DynamicQuantize)?(MatMul|Gemm|Conv)\w*")


def all_nodes(outputs: Iterable[Tensor]) -> list[Node]:
    """The nodes that `outputs` come from, each followed by those in its bodies."""
    return list(P.with_bodies(ancestors(outputs)))


def form_of(node: Node) -> P.Form | None:
    """The ONNX operator that the node is, if it is kept as one."""
    form: P.Form | None = node.attrs["form"] if node.op is P.Fused or node.op is P.Onnx else None
    return form


def storage_of(array: Tensor) -> Storage:
    storage: Storage = match.source(array).node.attrs["storage"]
    return storage


def first_rows(array: Tensor) -> Array:
    """The numbers, or for a large array enough of them to show how they look."""
    storage = storage_of(array)
    if storage.nbytes <= _MOST_LOOKED_AT or not is_float(storage.dtype):
        return storage.array()
    numbers = np.frombuffer(bytes(next(storage.chunks())[:_MOST_LOOKED_AT]), storage.dtype)
    width = min(storage.shape[-1], numbers.size)
    return numbers[: numbers.size - numbers.size % width].reshape(-1, width)


def with_aliases(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights, each followed by its aliases. One whose name is taken gets a suffix."""
    aliases: dict[Tensor, list[tuple[str, Tensor]]] = defaultdict(list)
    for graph in dict.fromkeys(weight.graph for weight in weights.values()):
        if graph is not None and graph._file is not None:
            for own, stored in graph._file.notes.aliases.items():
                aliases[graph[stored]].append((own, graph[own]))
    arrays = {}
    for key, weight in weights.items():
        arrays[key] = weight
        for own, alias in aliases[weight]:
            name, repeats = own, 0
            while name in weights or name in arrays:
                repeats += 1
                name = f"{own}_{repeats}"
            arrays[name] = alias
    return arrays


def noted_of(array: Tensor) -> Noted | None:
    file = array.graph._file if array.graph else None
    return file.notes.arrays.get(str(array.name)) if file else None


def parameter_name(array: Tensor) -> str:
    """The array's name before export and quantisation, or "" if that is lost."""
    if (noted := noted_of(array)) is not None:
        sources = noted.parameters or noted.tables
        return sources[0] if len(sources) == 1 else ""
    name = unpacked_name(array.name or "")
    return "" if is_generated(name) else name


@functools.lru_cache(maxsize=4096)
def _noted_call(notes: bytes) -> Call | None:
    return call_of(NodeProto.FromString(notes))


def call_behind(origin: Origin) -> Call | None:
    return _noted_call(origin.notes) if origin.notes else None


def scopes_of(origin: Origin) -> list[str]:
    """The modules around a node of the legacy exporter, as its name gives them."""
    scopes = origin.name.split("/")[1:-1] if origin.name.startswith("/") else []
    # The first member of a Sequential is /net/net.0.
    pairs = zip(scopes, [*scopes[1:], ""], strict=False)
    return [scope for scope, inner in pairs if not inner.startswith(f"{scope}.")]


def module_path(origin: Origin) -> str:
    """The module that a node ran in, such as `layers.0.mlp`, or "" if that is not known."""
    if call := call_behind(origin):
        return "" if call.absorbs_norm else call.module
    return ".".join(scopes_of(origin))


def first_call(module: str, modules: Iterable[str]) -> str:
    """The one of `modules` that this is a later call of, as `fc_1` may be of `fc`, or itself."""
    numbers = _CALL_NUMBER.finditer(module)
    earlier = {module[: found.start()] + module[found.end() :] for found in numbers}
    return min(earlier.intersection(modules), default=module)


class Arrays:
    """The stored arrays under some outputs, and what uses them.

    Args:
        weights: By the names that results are to have.
    """

    def __init__(self, weights: Mapping[str, Tensor], outputs: Iterable[Tensor]) -> None:
        self.weights, self.by_name = weights, with_aliases(weights)
        self.names = {array: name for name, array in self.by_name.items()}
        self.nodes = all_nodes(outputs)
        self.matcher = match.Matcher(barrier=self.names)
        self._users: dict[Tensor, dict[Origin, None]] = defaultdict(dict)
        for node in self.nodes:
            if node.op is not P.Identity and not P.bodies_of(node):
                for operand in node.inputs:
                    if operand.node.op in (P.Weight, P.Identity):
                        self._users[self.matcher.source(operand)][node.origin] = None

    @functools.cached_property
    def declared(self) -> set[Tensor]:
        """The weights that a user has made with `Graph.weight`."""
        graphs = filter(None, dict.fromkeys(array.graph for array in self.names))
        names = {graph: declared_weights(graph._description) for graph in graphs}
        return {t for t in self.names if t.graph is None or t.name in names[t.graph]}

    @property
    def lost(self) -> list[str]:
        """The parameters that the models had, and that their files do not store."""
        files = (graph._file for graph in dict.fromkeys(t.graph for t in self.names) if graph)
        return [name for file in files if file for name in file.notes.lost]

    def users(self, array: Tensor) -> list[Origin]:
        return list(self._users.get(array, ()))

    def modules(self, array: Tensor) -> list[str]:
        return sorted(set(filter(None, map(module_path, self.users(array)))))

    def _rearranged(self, node: Node) -> Sequence[Tensor]:
        """The operands whose numbers the node passes on, at most changed by a scalar."""
        op = node.op
        if op is P.Fused:
            return P.fused_parts(node)[1]
        if op is P.Concat or op is P.Surrogate:
            return node.inputs if op is P.Concat else node.inputs[1:]
        if op in (P.Mul, P.Div, P.Add, P.Sub):
            varied = [x for x in node.inputs if x.is_fed or not match.is_scalar(x)]
            return varied if len(varied) == 1 else ()
        is_moving = op.kind in (*match.VIEWS, "alias", "placement") or op in (P.Cast, P.Rounding)
        return node.inputs[:1] if is_moving else ()

    @functools.cached_property
    def _rearranging(self) -> set[Node]:
        """The nodes whose results hold nothing but the numbers of arrays and constants."""
        found: set[Node] = set()
        for node in self.nodes:
            sources = self._rearranged(node)
            is_stored = sources and all(x in self.names or x.node in found for x in sources)
            if is_stored or node.op is P.Constant:
                found.add(node)
        return found

    def behind(self, x: Tensor) -> list[Tensor]:
        """The arrays that x is a rearrangement of. There are none if it holds anything else."""
        if x in self.names:
            return [x]
        nodes = ancestors([x], self.names, self._rearranged) if x.node in self._rearranging else ()
        sources = (source for node in nodes for source in self._rearranged(node))
        return list(dict.fromkeys(source for source in sources if source in self.names))

    @functools.cached_property
    def _contents(self) -> dict[str, list[Origin]]:
        """The nodes of each module of the legacy exporter, with those of its members."""
        contents = defaultdict(list)
        for origin in dict.fromkeys(node.origin for node in self.nodes):
            scopes = scopes_of(origin)
            for depth in range(1, len(scopes) + 1):
                contents[".".join(scopes[:depth])].append(origin)
        return contents

    def has_module(self, origin: Origin) -> bool:
        """Whether one of PyTorch's exporters has noted where this node ran."""
        return bool(call_behind(origin)) or origin.name.startswith("/")

    def is_plain_layer(self, origin: Origin) -> bool:
        """Whether the module of this node is known to be just a Linear or a Conv."""
        if call := call_behind(origin):
            return not call.absorbs_norm and bool(
                re.search(r"(Linear|Conv\d[dD])$", call.module_class)
            )
        own = self._contents.get(module_path(origin), [])
        others = (each for each in own if not _PRODUCT.fullmatch(each.op))
        is_bare = all(_AROUND_PRODUCT.fullmatch(o.op) or "quant" in o.name.lower() for o in others)
        return is_bare and sum(bool(_PRODUCT.fullmatch(each.op)) for each in own) == 1
