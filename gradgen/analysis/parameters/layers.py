"""The linear layers and convolutions of a graph, under the names of the modules that they were.

LoRA and a new head ask for layers such as `q_proj`, and a file has only nodes. A `Product` is one
node that applies a stored matrix or kernel, perhaps transposed or quantised. A `Layer` is all the
products of one module, whose name comes from that of the weight or the node. Where one matrix packs
queries, keys and values, each third is listed too, as a range of its columns.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....builder import match
from ....builder import primitives as P
from ....builder.dtypes import DType, is_float
from ....builder.ir.node import Node, Origin
from ....builder.ir.sizes import Dim
from ....builder.ir.tensor import Tensor
from .arrays import Arrays, first_call, form_of, module_path, parameter_name
from .quantisation import kernel_behind, operands_of, rescalings

# In the names of the nodes with which `write_model` adds an adapter.
ADAPTER_SCOPE = ".lora/"
_MATRIX_SUFFIX = re.compile(r"((\.MatMul)?\.weight|\.w_0|_weight)$")
# onnxruntime-genai's builder shortens the name that transformers gives attention.
_GENAI_ATTENTION = re.compile(r"(?<=\d\.)attn(?=\.\w+\.MatMul\.weight$)")
# For each operator that is a layer: the position of its weight, and those of the scale and the
# zero point of its input and of its result, where those are integers.
_OPERATORS: dict[str, tuple[int, tuple[int, ...], tuple[int, ...]]] = {
    "Gemm": (1, (), ()),
    "Conv": (1, (), ()),
    "MatMulNBits": (1, (), ()),
    "MatMulBnb4": (1, (), ()),
    "DynamicQuantizeMatMul": (1, (), ()),
    "MatMulInteger": (1, (), ()),
    "ConvInteger": (1, (), ()),
    "MatMulIntegerToFloat": (1, (2, 4), ()),
    "QLinearMatMul": (3, (1, 2), (6, 7)),
    "QLinearConv": (3, (1, 2), (6, 7)),
    "QGemm": (3, (1, 2), (7, 8)),
}
_ATTENTION = ("Attention", "QAttention")


class Grid(NamedTuple):
    """What the integers of a quantised activation stand for."""

    scale: Tensor
    zero: Tensor | None
    # Of those two, among the inputs of their node.
    positions: tuple[int, int]


class Product(NamedTuple):
    """One place where `y` is `x` times a stored matrix or kernel, perhaps with a bias."""

    x: Tensor
    y: Tensor
    weight: Tensor
    # The node of the file that has the weight.
    origin: Origin
    # The numbers of features or channels of x and y.
    inputs: int
    outputs: int
    # Whether the weight is stored as [outputs, inputs].
    is_transposed: bool
    # Whether the product takes other numbers than the weight's, since they are quantised.
    is_quantised: bool = False
    transposes_x: bool = False
    factor: float = 1.0
    # The attributes of a convolution, with its `kernel_shape`.
    window: Mapping[str, Any] | None = None
    x_grid: Grid | None = None
    y_grid: Grid | None = None

    @property
    def dtype(self) -> DType:
        """Of the floats that the result is, or stands for."""
        return (self.y_grid.scale if self.y_grid else self.y).dtype

    @property
    def is_inside(self) -> bool:
        """Whether it is a step of a fused attention, whose result the file does not have."""
        return self.origin.op in _ATTENTION


class Layer(NamedTuple):
    # Its name in the model that it belongs to.
    module: str
    # One for each call of the module.
    products: list[Product]
    # Those of the outputs that are the module's, where one matrix packs several modules.
    columns: range

    @property
    def is_part(self) -> bool:
        return len(self.columns) < self.products[0].outputs


def _op_type(node: Node) -> str:
    form = form_of(node)
    return form.op_type if form else ""


def _stored(arrays: Arrays, matrix: Tensor) -> tuple[Tensor, bool, bool] | None:
    """The weight that `matrix` is, whether it is transposed, and whether it is quantised."""
    is_transposed = is_quantised = False
    steps = P.Assume, P.Surrogate, P.Cast, P.Transpose
    while True:
        trail = list(arrays.matcher.trail(matrix, steps))
        turns = (each.node.attrs["perm"] for each in trail[:-1] if each.node.op is P.Transpose)
        for perm in turns:
            if perm != (1, 0):
                return None
            is_transposed = not is_transposed
        last, node = trail[-1], trail[-1].node
        if last in arrays.names:
            return last, is_transposed, is_quantised or not is_float(last.dtype)
        if _op_type(node) in ("DequantizeLinear", "QuantizeLinear"):
            is_quantised = True
        elif ADAPTER_SCOPE not in node.origin.name:
            return None
        matrix = node.inputs[0]


def _product(
    arrays: Arrays, x: Tensor, y: Tensor, matrix: Tensor, origin: Origin, attrs: dict[str, Any]
) -> Product | None:
    if (stored := _stored(arrays, matrix)) is None or not (x.has_rank and y.has_rank):
        return None
    weight, is_transposed, is_quantised = stored
    shape, head = [int(size) for size in weight.shape], (x, y, weight, origin)
    if "K" in attrs:
        return Product(*head, attrs["K"], attrs["N"], True, True)
    if "Conv" in origin.op:
        if attrs.pop("channels_last", 0) or is_transposed:
            return None
        window = {**attrs, "kernel_shape": tuple(shape[2:])}
        inputs = shape[1] * attrs.get("group", 1)
        return Product(*head, inputs, shape[0], True, is_quantised, window=window)
    if len(shape) != 2:
        return None
    is_transposed ^= bool(attrs.get("transB"))
    inputs, outputs = shape[::-1] if is_transposed else shape
    options = bool(attrs.get("transA")), attrs.get("alpha", 1.0)
    return Product(*head, inputs, outputs, is_transposed, is_quantised, *options)


def _of_operator(arrays: Arrays, kernel: Node, y: Tensor) -> Product | None:
    inputs, (position, *grids) = operands_of(kernel), _OPERATORS[_op_type(kernel)]
    x_grid, y_grid = (
        Grid(inputs[at[0]], inputs[at[1]], (at[0], at[1]))
        if at and inputs[at[0]] is not None
        else None
        for at in grids
    )
    x, attrs = inputs[0], kernel.attrs["form"].attribute_values()
    if _op_type(source := kernel_behind(x)) == "DynamicQuantizeLinear":
        x, x_grid = source.inputs[0], None
    # The importer unpacks a matrix with such a kernel, on a constant.
    if x.value is not None or (x_grid is None and not is_float(x.dtype)):
        return None
    if any(grid and not match.is_scalar(grid.scale) for grid in (x_grid, y_grid)):
        return None
    found = _product(arrays, x, y, inputs[position], kernel.origin, attrs)
    return found and found._replace(x_grid=x_grid, y_grid=y_grid)


def _products(arrays: Arrays) -> Iterator[Product | None]:
    scaled = {node: kernel for kernel, node, _ in rescalings(arrays)}
    kernels = {
        n.origin: n for n in arrays.nodes if _op_type(n) in _ATTENTION and n.attrs["form"].domain
    }
    for node in arrays.nodes:
        y, origin = node.outputs[0], node.origin
        if node in scaled:
            yield _of_operator(arrays, scaled[node], y)
        elif node.op is P.Fused and _op_type(node) in _OPERATORS:
            yield _of_operator(arrays, node, y)
        elif node.op is P.Surrogate:
            kernel = match.source(node.inputs[0], P.Assume).node
            is_whole = not origin.op.endswith("Integer") and origin.op == _op_type(kernel)
            if is_whole and origin.op in _OPERATORS:
                yield _of_operator(arrays, kernel, y)
        elif node.op is P.MatMul and origin in kernels:
            # The first product of a fused attention makes its queries, keys and values.
            matrix = kernels.pop(origin).inputs[1]
            yield _product(arrays, node.inputs[0], y, matrix, origin, {})
        elif node.op is P.MatMul and origin.op == "MatMul" and is_float(y.dtype):
            yield _product(arrays, node.inputs[0], y, node.inputs[1], origin, {})


def _module(product: Product) -> str:
    path, own = module_path(product.origin), parameter_name(product.weight)
    own = _MATRIX_SUFFIX.sub("", _GENAI_ATTENTION.sub("self_attn", own))
    if product.is_inside:
        return f"{path or product.origin.name}.qkv"
    # The weight's name is the more exact, unless it is that of a module which it is tied to.
    last = path.rpartition(".")[2]
    is_own = first_call(last, own.split(".")) in own.split(".")
    return own if is_own else path or own or str(product.weight.name)


def _cuts_heads(node: Node) -> bool:
    """Whether this Slice is in the decomposition of a GroupQueryAttention, on its packed input."""
    before = node.inputs[0].node
    is_own = before.origin is node.origin and node.origin.op == "GroupQueryAttention"
    return is_own and before.op is P.Transpose


def _qkv_widths(nodes: Sequence[Node]) -> Iterator[tuple[Origin, list[int]]]:
    """The nodes whose results are cut into queries, keys and values, with the three widths."""
    cuts: dict[Tensor, list[Dim]] = defaultdict(list)
    for node in nodes:
        op_type, x = _op_type(node), next(iter(node.inputs), None)
        if op_type in _ATTENTION:
            sizes = node.attrs["form"].attribute_values().get("qkv_hidden_sizes")
            yield node.origin, list(sizes or (1, 1, 1))
        elif x is not None and op_type == "Split":
            cuts[x] = [part.shape[-1] for part in node.outputs if part.has_rank]
        elif x is not None and node.op is P.Slice and _cuts_heads(node):
            cuts[match.source(x.node.inputs[0], "reshape")].append(node.outputs[0].shape[1])
    for x, widths in cuts.items():
        if len(widths) == 3 and all(isinstance(width, int) for width in widths):
            yield from ((origin, list(map(int, widths))) for origin in _terms(x))


def _terms(x: Tensor, depth: int = 3) -> Iterator[Origin]:
    """The nodes whose results add up to x, such as a product, its bias and an adapter."""
    if depth and (terms := match.operands(x, P.Add)):
        yield from (origin for term in terms for origin in _terms(term, depth - 1))
    yield match.source(x, P.Assume).node.origin


def _layers_of_one_model(
    products: list[Product], shares: Mapping[Origin, list[int]]
) -> list[Layer]:
    layers: dict[str, Layer] = {}
    # The modules that use each stored matrix, among which a later call finds its first.
    modules: dict[tuple[Tensor, bool], set[str]] = defaultdict(set)
    for product in products:
        module, matrix = _module(product), (match.source(product.weight), product.is_transposed)
        if not parameter_name(product.weight):
            module = first_call(module, modules[matrix])
        if module in layers and module not in modules[matrix]:
            module = f"{module}.{product.weight.name}"
        modules[matrix].add(module)
        new = Layer(module, [], range(product.outputs))
        layers.setdefault(module, new).products.append(product)
    parts = []
    for module, calls, columns in layers.values():
        (parent, dot, last), start = module.rpartition("."), 0
        widths = shares.get(calls[0].origin)
        if widths and (last == "qkv_proj" or calls[0].is_inside):
            names = (
                ("query", "key", "value") if calls[0].is_inside else ("q_proj", "k_proj", "v_proj")
            )
            for name, width in zip(names, widths, strict=True):
                stop = start + width * len(columns) // sum(widths)
                parts.append(Layer(parent + dot + name, calls, range(start, stop)))
                start = stop
    return [*layers.values(), *parts]


def linear_layers(arrays: Arrays) -> dict[str, Layer]:
    """By module. Packed queries, keys and values are listed both whole and as three modules."""
    by_model = defaultdict(list)
    for product in filter(None, _products(arrays)):
        by_model[product.weight.graph].append(product)
    shares = dict(_qkv_widths(arrays.nodes))
    layers: dict[str, Layer] = {}
    for number, products in enumerate(by_model.values()):
        for layer in _layers_of_one_model(products, shares):
            # Two models that a graph calls may use the same names.
            layers[f"model_{number}." * (layer.module in layers) + layer.module] = layer
    return layers
