"""Giving a model's file a new last layer, and leaving the rest of it as it is.

The file's own nodes are edited, and nothing is exported again. The last linear layer is replaced,
and the biases and reshapes after it get the new number of classes. If another computed value joins
its result, as in a residual block, it is no classifier. The model is then taken for an encoder, and
a new output is added on its features, averaged over any tokens.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from ...builder import match
from ...builder import primitives as P
from ...builder.dtypes import INT64, Array, is_float, to_onnx_type
from ...builder.errors import Error
from ...builder.files.reading import read
from ...builder.files.text import declared_in
from ...builder.graph import Graph
from ...builder.importer.nodes import outer_names, subgraphs_of
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import known_ints
from ...builder.ir.walk import ancestors
from ...gradgen.analysis.outputs import prediction_of
from ...gradgen.analysis.parameters import Arrays, Product, linear_layers
from .._language import token_input
from .._weights.placing import add_initializer
from .._write_back import write_with_numbers


class NewHead(NamedTuple):
    weights: list[str]
    # The name of the output that was added for it, if the model had no head.
    output: str | None
    note: str


class _Editor:
    def __init__(self, model: ModelProto, graph: Graph, classes: int, seed: int) -> None:
        self.model, self.graph, self.classes = model, graph, classes
        self.nodes = list(model.graph.node)
        self.weights: list[str] = []
        self._rng, self._taken = np.random.default_rng(seed), set(graph)
        self._added: dict[str, Array] = {}
        # For a new weight, the name of the one that it replaces.
        self._heirs: dict[str, str] = {}

    def name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_new"
        self._taken.add(wanted)
        return wanted

    def constant(self, wanted: str, array: Any) -> str:
        self._added[name := self.name(wanted)] = np.asarray(array)
        return name

    def weight(self, shape: Sequence[int], like: Tensor, inputs: int = 0, old: str = "") -> str:
        """A matrix for so many inputs, drawn as PyTorch draws it, or else a bias of zeros."""
        numbers = self._rng.uniform(-1, 1, shape) * (inputs**-0.5 if inputs else 0)
        name = self.constant("head.weight" if inputs else "head.bias", numbers.astype(like.dtype))
        self.weights.append(name)
        if old in self.graph.weights and is_float(self.graph[old].dtype):
            self._heirs[name] = old
        return name

    def add(self, op_type: str, *inputs: str, output: str = "", **attrs: Any) -> str:
        output = output or self.name(f"/head/{op_type}")
        self.nodes.append(
            helper.make_node(op_type, inputs, [output], self.name(f"{output}/node"), **attrs)
        )
        return output

    def finish(self, stale: set[str]) -> None:
        """Drop what only the old head used, and the declared shapes of the values `stale`."""
        proto, kept = self.model.graph, []
        used = {info.name for info in proto.output}
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.output):
                used |= {*node.input, *node.output}.union(*map(outer_names, subgraphs_of(node)))
                kept.append(NodeProto.FromString(node.SerializeToString()))
        # Under its old name, a weight is found by the globs that found it before.
        names = {new: old for new, old in self._heirs.items() if old not in used}
        for node in kept:
            node.input[:] = [names.get(name, name) for name in node.input]
        del proto.node[:]
        proto.node.extend(reversed(kept))
        unused = {tensor.name for tensor in proto.initializer} - used
        listed: Any
        for listed, gone in (
            (proto.initializer, unused),
            (proto.input, unused),
            (proto.value_info, {*stale, *set(self.graph) - used}),
        ):
            for position in reversed([i for i, each in enumerate(listed) if each.name in gone]):
                del listed[position]
        for name, array in self._added.items():
            add_initializer(self.model, names.get(name, name), numpy_helper.from_array(array))
        self.weights = [names.get(name, name) for name in self.weights]


def _file_name(graph: Graph, x: Tensor) -> str | None:
    source = match.source(x, P.Assume)
    return next((name for name in graph if match.source(graph[name], P.Assume) is source), None)


def _descendants(nodes: Sequence[NodeProto], name: str) -> tuple[list[NodeProto], set[str]]:
    found, values = [], {name}
    for node in nodes:
        if not values.isdisjoint(node.input):
            found.append(node)
            values.update(node.output)
    return found, values


def _is_head(editor: _Editor, result: str, y: Tensor) -> bool:
    """Whether nothing joins its result on the way to y, as in a residual block, but for a bias."""
    graph, (later, values) = editor.graph, _descendants(editor.nodes, result)
    before = set(ancestors([y]))
    for node in (
        node for node in later if node.output[0] in graph and graph[node.output[0]].node in before
    ):
        for x in (graph[name] for name in node.input if name in graph and name not in values):
            if is_float(x.dtype) and x.is_fed:
                return False
    return True


def _replace_product(editor: _Editor, layer: Product, result: str) -> None:
    graph, classes, width = editor.graph, editor.classes, layer.inputs
    x, at = (
        _file_name(graph, layer.x),
        next(i for i, n in enumerate(editor.nodes) if result in n.output),
    )
    node = editor.nodes[at]
    is_grouped = layer.window is not None and layer.window.get("group", 1) != 1
    if x is None or not is_float(layer.x.dtype) or is_grouped or layer.y_grid is not None:
        raise Error(
            f"--new-head cannot replace the last layer, which is a {'grouped ' * is_grouped}"
            f"{layer.origin.op}. Give the new head to a float export, and quantise the result."
        )
    own = next(
        n
        for n in editor.nodes
        if n.output and n.output[0] in graph and graph[n.output[0]].node.origin is layer.origin
    )
    old = [*own.input, "", ""]
    if own.op_type in ("Gemm", "Conv", "ConvInteger"):
        kernel = list(layer.window["kernel_shape"]) if layer.window else []
        is_turned = kernel or any(each.name == "transB" and each.i for each in own.attribute)
        shape = [classes, width, *kernel] if is_turned else [width, classes]
        inputs = [x, editor.weight(shape, layer.x, width * int(np.prod(kernel)), old[1])]
        has_bias, op_type = bool(old[2]) and own is node, own.op_type.removesuffix("Integer")
        inputs += [editor.weight([classes], layer.x, old=old[2])] if has_bias else []
        editor.nodes[at] = helper.make_node(op_type, inputs, [result], own.name)
        editor.nodes[at].attribute.extend(own.attribute)
        editor.nodes[at].metadata_props.extend(own.metadata_props)
        return
    inputs = [x, editor.weight([width, classes], layer.x, width, old[1])]
    bias_at = {"MatMulNBits": 5, "DynamicQuantizeMatMul": 4, "MatMulIntegerToFloat": 6}
    if any(own.input[bias_at.get(own.op_type, len(own.input)) :]):
        product = editor.name("/head/MatMul")
        editor.nodes[at] = helper.make_node(
            "Add", [product, editor.weight([classes], layer.x)], [result]
        )
        editor.nodes.insert(at, helper.make_node("MatMul", inputs, [product], own.name))
    else:
        editor.nodes[at] = helper.make_node("MatMul", inputs, [result], own.name)


def _resized(shape: Sequence[Any], old: int, new: int, axis: int | None = None) -> list[Any]:
    """With the new number of classes, on `axis` or else on the last that has the old one."""
    axes = [i for i, size in enumerate(shape) if size == old]
    axis = axis if axis in axes else max(axes, default=None)
    return [new if i == axis else size for i, size in enumerate(shape)]


def _replace(editor: _Editor, layer: Product, result: str) -> set[str]:
    graph, old, new = editor.graph, layer.outputs, editor.classes
    later, values = _descendants(editor.nodes, result)
    _replace_product(editor, layer, result)
    for node in later:
        for position, name in enumerate(node.input):
            x = graph[name] if name in graph and name not in values else None
            if x is None or not x.has_rank:
                continue
            if node.op_type == "Reshape" and (shape := known_ints(x)) is not None:
                resized = np.array(_resized(shape, old, new), INT64)
                node.input[position] = editor.constant("head.shape", resized)
            elif node.op_type == "Add" and is_float(x.dtype) and x.size == old:
                node.input[position] = editor.weight(_resized(x.shape, old, new), x, old=name)
            elif x.size == old != 1:
                raise Error(
                    f"--new-head cannot keep the {node.op_type} node {node.name!r} after the last "
                    f"layer, since it has a value for each of the {old} old classes. Export the "
                    "model without it."
                )
    for info in (info for info in editor.model.graph.output if info.name in values):
        dims, y = info.type.tensor_type.shape.dim, graph[info.name]
        sizes = [dim.dim_value for dim in dims]
        wanted = (
            _resized(sizes, old, new, prediction_of(y).class_axis) if is_float(y.dtype) else sizes
        )
        for dim, size in zip(dims, wanted, strict=True):
            if size != dim.dim_value:
                dim.dim_value = size
    return values


def _append(editor: _Editor, y: Tensor) -> tuple[str, str]:
    """Put a head on an encoder's features. Returns its output, and what it takes, in words."""
    graph, x, taken = editor.graph, str(y.name), repr(y.name)
    is_features = y.name in graph and y.ndim in (2, 3) and prediction_of(y).meaning == "values"
    if not is_features or not isinstance(y.shape[-1], int):
        raise Error(
            f"--new-head finds no last linear layer before {y!r}, and can add one only to features "
            "of shape [batch, features] or [batch, tokens, features]. Choose those with --of."
        )
    if y.ndim == 3:
        # These forms are the same in every opset.
        column = editor.constant("head.shape", np.array([0, 1, -1], INT64))
        if "attention_mask" in graph.inputs and token_input(graph) is not None:
            mask = editor.add("Cast", "attention_mask", to=to_onnx_type(y.dtype))
            mask = editor.add("Reshape", mask, column)
            count = editor.add("MatMul", mask, editor.add("Transpose", mask, perm=[0, 2, 1]))
            x = editor.add("Div", editor.add("MatMul", mask, x), count)
        else:
            x = editor.add("GlobalAveragePool", editor.add("Transpose", x, perm=[0, 2, 1]))
        x, taken = editor.add("Flatten", x), f"the mean of {taken} over the tokens"
    width, output = y.shape[-1], editor.name("logits")
    weights = editor.weight([editor.classes, width], y, width), editor.weight([editor.classes], y)
    editor.add("Gemm", x, *weights, output=output, transB=1)
    rows = y.shape[0] if isinstance(y.shape[0], int) else None
    declared = helper.make_tensor_value_info(output, to_onnx_type(y.dtype), [rows, editor.classes])
    editor.model.graph.output.append(declared)
    return output, taken


def write_new_head(
    source: Path, graph: Graph, y: Tensor, classes: int, seed: int, path: Path
) -> NewHead:
    """Copy the model in `source`, which `graph` is, with a new layer before its prediction y."""
    editor = _Editor(declared_in(source), graph, classes, seed)
    layers = linear_layers(Arrays(graph.weights, [y])).values()
    products = [product for layer in layers for product in layer.products]
    last = max(products, key=lambda product: product.y.node.serial, default=None)
    result = None if last is None else _file_name(graph, last.y)
    if last is None or not any(result in node.output for node in editor.nodes):
        raise Error(
            f"--new-head finds no linear layer before {y!r} in the model's main graph. It needs a "
            "MatMul, a Gemm or a Conv with stored weights. Choose a value after one with --of."
        )
    if _is_head(editor, str(result), y):
        output, stale = None, _replace(editor, last, str(result))
        note = f"{last.inputs} to {classes} outputs, in place of {last.outputs}"
    else:
        (output, taken), stale = _append(editor, y), set()
        note = (
            f"the model has none, so the new output {output!r} takes {taken} to {classes} classes"
        )
    editor.finish(stale)
    write_with_numbers(editor.model, read(source).folder, [], path)
    return NewHead(editor.weights, output, f"New head: {note}")
