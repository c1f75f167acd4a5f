"""Getting trained adapters out: into the model's own file, or into a folder for peft."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ...builder.dtypes import Array
from ...builder.errors import ModelError
from ...builder.graph import Graph
from ...builder.importer.nodes import subgraphs_of
from ...export.atomic import replacing
from ...export.emit.naming import UniqueNames
from .._files import Parts, PathLike
from .._weights.matching import MismatchError
from .._weights.names import all_nodes
from .._weights.record import Record
from .adapters import factor_names
from .layers import Layer, Product, linear_layers

_VIEWS = ("Identity", "Cast", "Transpose")
_BESIDE = re.compile(r"\.lora_(down|up)(_\d+)?$")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs_of(node):
            yield from _graphs(inner)


def _label(node: NodeProto) -> tuple[str, str]:
    """What the origin of its Tensors says of a node."""
    return node.op_type, node.name or next(filter(None, node.output), "")


def _label_of(product: Product) -> tuple[str, str]:
    return product.y.node.origin.op, product.y.node.origin.name


def _factors(layer: Layer | None, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    """Two matrices that take the layer's input to the change in its whole output."""
    if layer is None or (layer.products[0].inputs, len(layer.columns)) != (a.shape[1], len(b)):
        raise MismatchError(
            f"it has no linear layer {module!r} from {a.shape[1]} to {len(b)} features"
        )
    wide = np.zeros((len(a), layer.products[0].outputs), b.dtype)
    wide[:, layer.columns.start : layer.columns.stop] = b.T
    return a.T, wide


def earlier_adapters(weights: Iterable[str], record: Record) -> set[str]:
    """Those of a file's weights that `Merging` has added since the step was made."""
    return set(filter(_BESIDE.search, weights)) - {each.name for each in record.weights}


class Merging:
    """Puts adapters into `proto`, which `graph` was loaded from.

    A float matrix absorbs its adapter in `numbers`. The other adapters become nodes.

    Args:
        numbers: New numbers for weights of `proto`, by name.
        earlier: The names of the matrices of adapters that have been put in before.
    """

    def __init__(
        self, proto: GraphProto, graph: Graph, numbers: dict[str, Array], earlier: Container[str]
    ) -> None:
        self._proto, self._graph, self._numbers = proto, graph, numbers
        self._earlier = {t.name: t for t in proto.initializer if t.name in earlier}
        self._beside: dict[tuple[str, str], tuple[str, str, bool]] = {}
        self.adds_nodes = False
        self._readers: dict[str, list[NodeProto | None]] = defaultdict(list)
        taken: list[str] = []
        for each in _graphs(proto):
            taken += [value.name for value in each.input] + [t.name for t in each.initializer]
            for output in each.output:
                self._readers[output.name].append(None)
            for node in each.node:
                taken += (node.name, *node.output)
                for name in node.input:
                    self._readers[name].append(node)
        self._names = UniqueNames(taken)

    def add(self, adapters: Mapping[str, tuple[Array, Array]]) -> dict[str, str]:
        """Put in each module's A and scaled B. Returns the name of each module's matrix."""
        layers = linear_layers(all_nodes(self._graph.outputs.values())) if adapters else {}
        sharing: dict[tuple[str, str], list[str]] = defaultdict(list)
        factors = {}
        for module, (a, b) in adapters.items():
            factors[module] = _factors(layers.get(module), module, a, b)
            sharing[_label_of(layers[module].products[0])].append(module)
        for modules in sharing.values():
            downs, ups = zip(*map(factors.__getitem__, modules), strict=True)
            self._add(modules[0], layers[modules[0]].products, np.hstack(downs), np.vstack(ups))
        if self._earlier:
            raise MismatchError(f"it has the adapter {min(self._earlier)!r} of another training")
        self._insert_nodes()
        return {module: str(layers[module].products[0].weight.name) for module in adapters}

    def _serves_only(self, name: str, labels: set[tuple[str, str]]) -> bool:
        return all(
            node is not None
            and (
                _label(node) in labels
                or (node.op_type in _VIEWS and self._serves_only(node.output[0], labels))
            )
            for node in self._readers[name]
        )

    def _add(self, module: str, products: list[Product], down: Array, up: Array) -> None:
        first, name = products[0], str(products[0].weight.name)
        # A tied or quantised matrix has to stay as it is.
        is_own = self._serves_only(name, set(map(_label_of, products)))
        is_plain = all(p.factor == first.factor != 0 for p in products)
        if is_own and is_plain and first.weight.dtype.kind not in "iu":
            change = down @ up / first.factor
            stored = self._numbers.get(name, first.weight.node.attrs["storage"].array())
            self._numbers[name] = stored.astype(up.dtype) + (
                change.T if first.is_transposed else change
            )
            return
        self.adds_nodes = True
        names = []
        for end, matrix in (("down", down), ("up", up)):
            stem = f"{module}.lora_{end}"
            earlier = next((name for name in self._earlier if name.startswith(stem)), None)
            tensor = self._earlier.pop(earlier) if earlier else self._proto.initializer.add()
            names.append(earlier or self._names.claim(stem))
            tensor.CopyFrom(numpy_helper.from_array(matrix.astype(first.y.dtype), names[-1]))
        if earlier:
            return
        self._beside |= {_label_of(p): (names[0], names[1], p.transposes_x) for p in products}

    def _insert_nodes(self) -> None:
        missing = set(self._beside)
        for graph in list(_graphs(self._proto)):
            for position in reversed(range(len(graph.node))):
                label = _label(node := graph.node[position])
                if label in self._beside:
                    missing.discard(label)
                    for new in reversed(self._nodes_after(node, *self._beside[label])):
                        graph.node.insert(position + 1, new)
        if missing:
            raise ModelError(
                f"the node {min(missing)[1]!r} lies in a local function, where no adapter can be "
                "put. Inline the model's functions with onnx.inliner, and give that file."
            )

    def _nodes_after(
        self, node: NodeProto, down: str, up: str, transposes: bool
    ) -> list[NodeProto]:
        nodes = []

        def add(op_type: str, *inputs: str) -> str:
            name = self._names.claim(f"{down.removesuffix('_down')}/{op_type}")
            nodes.append(helper.make_node(op_type, inputs, [name], name))
            return name

        x, result = node.input[0], node.output[0]
        node.output[0] = self._names.claim(f"{result}/base")
        inner = add("MatMul", add("Transpose", x) if transposes else x, down)
        add("Add", node.output[0], add("MatMul", inner, up))
        nodes[-1].output[0] = result
        return nodes


def write_peft_folder(folder: PathLike, weights: Mapping[str, Array], parts: Parts) -> None:
    alphas, root = parts.alphas, parts.root
    if not alphas:
        raise ModelError("this step trains no LoRA, so it has no adapter. Use write_model.")
    factors = {name for module in alphas for name in factor_names(module)}
    if others := [name for name in weights if name not in factors]:
        raise ModelError(
            f"this step also changes {others[0]!r}, which an adapter cannot hold. Use write_model."
        )
    prefix = f"{root}." if root else ""
    if outside := [module for module in alphas if not module.startswith(prefix)]:
        raise ModelError(f"the module {outside[0]!r} is not inside {root!r}. Give another root.")
    own_alphas = {module.removeprefix(prefix): alpha for module, alpha in alphas.items()}
    ranks = {m.removeprefix(prefix): len(weights[factor_names(m)[0]]) for m in alphas}
    rank, alpha = next(iter(ranks.values())), next(iter(own_alphas.values()))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "fan_in_fan_out": parts.fan_in_fan_out,
        "target_modules": list(ranks),
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in own_alphas.items() if own != alpha},
    }
    tensors = {f"base_model.model.{n.removeprefix(prefix)}": a for n, a in weights.items()}
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise ModelError(f"cannot make the folder {folder!r}: {error}. Choose another.") from None
    paths = Path(folder, "adapter_model.safetensors"), Path(folder, "adapter_config.json")
    with replacing(*paths) as (numbers, settings):
        numbers.write(safetensors.numpy.save(tensors, {"format": "pt"}))
        settings.write(json.dumps(config, indent=2).encode() + b"\n")
