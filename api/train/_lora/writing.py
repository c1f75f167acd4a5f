"""Putting trained adapters into the model's own file.

An adapter is merged into its layer's matrix, as `W + alpha / rank * B @ A`, if that matrix holds
floats and no other layer uses it. A quantised matrix would round the change, and a tied one would
pass it on to the other layer. There the adapter becomes nodes beside the layer.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from ...builder.dtypes import Array
from ...builder.errors import ModelError
from ...builder.files.embedded import all_graphs, defined_names
from ...builder.ir.node import Origin
from ...export.emit.naming import UniqueNames
from ...gradgen.analysis.parameters import Arrays, Layer, Product, linear_layers, storage_of
from .._weights.matching import MismatchError
from .._weights.placing import add_initializer
from .._weights.record import Record
from .nodes import AdapterNodes

_VIEWS = ("Identity", "Cast", "Transpose")
_BESIDE = re.compile(r"\.lora_(down|up)(_\d+)?$")


def _label(node: NodeProto) -> tuple[str, str]:
    """What the origin of its Tensors says of a node."""
    return node.op_type, node.name or next(filter(None, node.output), "")


def _label_of(origin: Origin) -> tuple[str, str]:
    return origin.op, origin.name


def _factors(layer: Layer | None, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    """Two matrices that take the layer's input, or a window of it, to the change in its output."""
    first = layer.products[0] if layer else None
    row = first and (first.weight.shape[1:] if first.window else (first.inputs,))
    if layer is None or (row, len(layer.columns)) != (a.shape[1:], len(b)):
        raise MismatchError(f"it has no layer {module!r} from {a.shape[1]} to {len(b)} features")
    wide = np.zeros((len(a), layer.products[0].outputs), b.dtype)
    wide[:, layer.columns.start : layer.columns.stop] = b.reshape(len(b), -1).T
    return a.reshape(len(a), -1).T, wide


def _as_weights(product: Product, down: Array, up: Array) -> tuple[Array, Array]:
    """The factors as the nodes beside the layer take them."""
    if product.window is None:
        return down, up
    kernels = down.T.reshape(len(up), -1, *product.window["kernel_shape"])
    ones = [1] * (kernels.ndim - 2)
    tiled = np.tile(kernels, [product.window.get("group", 1), 1, *ones])
    return tiled, up.T.reshape(*up.T.shape, *ones)


def earlier_adapters(weights: Iterable[str], record: Record) -> set[str]:
    """Those of a file's weights that `Merging` has added since the step was made."""
    return set(filter(_BESIDE.search, weights)) - {each.name for each in record.weights}


class Merging:
    """Puts adapters into `model`, which `arrays` are from.

    A float weight absorbs its adapter in `numbers`. The other adapters become nodes.

    Args:
        numbers: New numbers for weights of `model`, by name.
        earlier: The names of the weights of adapters that have been put in before.
    """

    def __init__(
        self, model: ModelProto, arrays: Arrays, numbers: dict[str, Array], earlier: Container[str]
    ) -> None:
        self._model, self._arrays, self._numbers = model, arrays, numbers
        self._earlier = {t.name: t for t in model.graph.initializer if t.name in earlier}
        self._beside: dict[tuple[str, str], tuple[Product, AdapterNodes]] = {}
        self.adds_nodes = False
        self._users: dict[str, list[NodeProto | None]] = defaultdict(list)
        taken: list[str] = []
        for graph in all_graphs(model.graph):
            taken += [*defined_names(graph), *(node.name for node in graph.node)]
            for output in graph.output:
                self._users[output.name].append(None)
            for node in graph.node:
                for name in node.input:
                    self._users[name].append(node)
        self._names = UniqueNames(taken)

    def add(self, adapters: Mapping[str, tuple[Array, Array]]) -> dict[str, str]:
        """Put in each module's A and scaled B. Returns the name of each module's weight."""
        layers = linear_layers(self._arrays) if adapters else {}
        sharing: dict[Origin, list[str]] = defaultdict(list)
        factors = {}
        for module, (a, b) in adapters.items():
            factors[module] = _factors(layers.get(module), module, a, b)
            sharing[layers[module].products[0].origin].append(module)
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
            for node in self._users[name]
        )

    def _add(self, module: str, products: list[Product], down: Array, up: Array) -> None:
        first, weights = products[0], {str(p.weight.name): p.weight for p in products}
        labels = {_label_of(product.origin) for product in products}
        # A tied or quantised weight has to stay as it is.
        is_own = all(self._serves_only(name, labels) for name in weights)
        if is_own and all(p.factor == first.factor != 0 and not p.is_quantised for p in products):
            change = down @ up / first.factor
            for name, weight in weights.items():
                stored = self._numbers.get(name, storage_of(weight).array()).astype(up.dtype)
                own = change.T if first.is_transposed else change
                self._numbers[name] = stored + own.reshape(stored.shape)
            return
        self.adds_nodes = True
        names = []
        for end, array in zip(("down", "up"), _as_weights(first, down, up), strict=True):
            stem = f"{module}.lora_{end}"
            earlier = next((name for name in self._earlier if name.startswith(stem)), None)
            names.append(earlier or self._names.claim(stem))
            tensor = numpy_helper.from_array(array.astype(first.dtype), names[-1])
            if earlier:
                self._earlier.pop(earlier).CopyFrom(tensor)
            else:
                add_initializer(self._model, names[-1], tensor)
        for product in () if earlier else products:
            nodes = AdapterNodes(module, product, names[0], names[1], self._names)
            self._beside[_label_of(product.y.node.origin)] = product, nodes

    def _insert_nodes(self) -> None:
        graphs, missing = list(all_graphs(self._model.graph)), set(self._beside)
        makers = {name: node for graph in graphs for node in graph.node for name in node.output}
        for graph in graphs:
            by_label = {_label(node): node for node in graph.node}
            for position in reversed(range(len(graph.node))):
                if (label := _label(node := graph.node[position])) not in self._beside:
                    continue
                missing.discard(label)
                product, nodes = self._beside[label]
                if product.is_inside:
                    added = nodes.before_attention(node)
                else:
                    is_one = product.origin is product.y.node.origin
                    kernel = node if is_one else by_label[_label_of(product.origin)]
                    added = nodes.after(kernel, node, makers)
                for new in reversed(added):
                    graph.node.insert(position + (not product.is_inside), new)
        if missing:
            raise ModelError(
                f"the node {min(missing)[1]!r} lies in a local function, where no adapter can be "
                "put. Inline the model's functions with onnx.inliner, and give that file."
            )
