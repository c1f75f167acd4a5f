"""Low-rank adaptation: train two thin matrices beside a layer, and leave the layer as it is."""

import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from ...builder import match, ops
from ...builder import primitives as P
from ...builder.dtypes import Array, tangent_dtype
from ...builder.errors import DTypeError, Error, UnknownNameError
from ...builder.importer.nodes import inner_op
from ...builder.importer.operators.nn.quantization import dequantised
from ...builder.ir.interpreter import Env
from ...builder.ir.node import Node, Origin, originating
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...builder.substitution import Overriding
from ...gradgen.analysis.parameters import Grid, Layer, Product, form_of, module_path
from .._optimizers import check_count, check_range

_ALL_LINEAR = "all-linear"
_HEAD = "lm_head"
_MOST_LISTED = 24


@dataclass(frozen=True)
class LoRA:
    """Train low-rank adapters in place of a layer's weights. Pass it as `trainable`.

    It adds `alpha / rank * x @ A.T @ B.T` to linear layers or convolutions, and trains only A and
    B.

    It goes where `trainable` does in `save_step`, alone or in its list.

    Args:
        targets: the ends of module names, as in peft's `target_modules`, or globs. "all-linear"
            is every linear layer but `lm_head`, and no convolution.
        rank: the number of rows of A.
        alpha: sets the size of the update.
        seed: for the first A. B starts at 0, so training starts from the model as it is.
        dropout: the share of the adapter's inputs that each step drops, as peft's `lora_dropout`.
            `Trainer.evaluate` drops none.

    Example:
        >>> g = og.Graph()
        >>> y = g.input("x", "float32", ["n", 4]) @ g.weight("head.weight", np.eye(4, dtype="f"))
        >>> og.train.save_step(g, "step.onnx", "mse", og.train.LoRA(["head"], 2), of=y).trained
        ('head.lora_A.weight', 'head.lora_B.weight')
    """

    targets: str | Sequence[str]
    rank: int = 8
    alpha: float = 16
    seed: int = 0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        given = [self.targets] if isinstance(self.targets, str) else self.targets
        is_list = isinstance(given, list | tuple | set | frozenset)
        if not is_list or not given or not all(isinstance(target, str) for target in given):
            raise DTypeError(
                f"LoRA takes module names, as in ['q_proj', 'v_proj'], not {self.targets!r:.60}."
            )
        object.__setattr__(self, "targets", tuple(given))
        check_count("rank", self.rank, 1)
        check_count("seed", self.seed, 0)
        check_range("alpha", self.alpha)
        check_range("dropout", self.dropout, below=1)
        if not self.alpha:
            raise Error(
                "an alpha of 0 would stop all training. Give a positive one, such as twice the "
                "rank."
            )


def factor_names(module: str) -> tuple[str, str]:
    """The names of A and B, which are also peft's."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def root_module(modules: Iterable[str]) -> str:
    """Where the language model starts, if a wrapper around it was exported."""
    paths = (module.rpartition(".") for module in modules)
    return next((parent for parent, _, last in paths if last == _HEAD), "")


class Adapter(NamedTuple):
    layer: Layer
    lora: LoRA
    a: Array
    b: Array


def _is_match(target: str, module: str, layer: Layer) -> bool:
    if target == _ALL_LINEAR:
        return module.rpartition(".")[2] != _HEAD and layer.products[0].window is None
    names = [module]
    if not layer.is_part:
        _, _, weight, origin, *_ = layer.products[0]
        names += [module_path(origin), origin.name, str(weight.name)]
    return any(n == target or fnmatchcase(f".{n}", f"*.{target}") for n in names)


def _listing(layers: Mapping[str, Layer]) -> str:
    kinds = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", module) for module in layers))
    more = ", ..." if len(kinds) > _MOST_LISTED else ""
    return f"{', '.join(map(repr, kinds[:_MOST_LISTED])) or 'none'}{more}"


def _targeted(lora: LoRA, layers: Mapping[str, Layer]) -> dict[str, Layer]:
    chosen: set[str] = set()
    for target in lora.targets:
        found = {module for module, layer in layers.items() if _is_match(target, module, layer)}
        if not found:
            raise UnknownNameError(
                f"the LoRA target {target!r} matches no layer on the way to the loss. "
                f"The layers are: {_listing(layers)}."
            )
        # A glob that takes the parts of a packed matrix does not take the whole as well.
        cut = {layers[module].products[0].y for module in found if layers[module].is_part}
        chosen |= {m for m in found if layers[m].is_part or layers[m].products[0].y not in cut}
    return {module: layer for module, layer in layers.items() if module in chosen}


def new_adapters(loras: Sequence[LoRA], layers: Mapping[str, Layer]) -> dict[str, Adapter]:
    """By module. A is drawn as PyTorch draws the weight of a Linear or a Conv."""
    adapters = {}
    for lora in loras:
        rng = np.random.default_rng(lora.seed)
        for module, layer in _targeted(lora, layers).items():
            if module in adapters:
                raise Error(f"two LoRAs target {module!r}. Take it out of one of them.")
            product = layer.products[0]
            row = [product.inputs] if product.window is None else list(product.weight.shape[1:])
            shape, dtype = [lora.rank, *map(int, row)], tangent_dtype(product.dtype)
            bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))
            a = rng.uniform(-bound, bound, shape).astype(dtype)
            b = np.zeros((len(layer.columns), lora.rank, *[1] * (a.ndim - 2)), dtype)
            adapters[module] = Adapter(layer, lora, a, b)
    return adapters


def _floats(x: Tensor, grid: Grid | None) -> Tensor:
    return ops.widened(x) if grid is None else dequantised(x, grid.scale, grid.zero)


def _refuse_derivatives(nodes: Iterable[Node], adapters: Mapping[str, Adapter]) -> None:
    """A derivative that has been taken uses the layer's matrix, and knows of no adapter."""
    modules = {p.origin: module for module, each in adapters.items() for p in each.layer.products}
    for node in P.with_bodies(nodes):
        if node.origin.forward in modules:
            raise Error(
                f"cannot put a LoRA on {modules[node.origin.forward]!r}, because the loss holds a "
                "derivative through that layer. List the layer's weights in trainable instead."
            )


class Adapting(Overriding):
    """Builds `outputs` again with the adapters in.

    Args:
        factors: The Tensors for their A and B.
        is_training: Whether dropout applies.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        adapters: Mapping[str, Adapter],
        factors: Mapping[str, Tensor],
        is_training: Tensor,
    ) -> None:
        self._adapters, self._factors, self._is_training = adapters, factors, is_training
        self._sites: dict[Tensor, list[tuple[str, Product]]] = {}
        self._opened: set[Origin] = set()
        for module, adapter in adapters.items():
            for product in adapter.layer.products:
                self._sites.setdefault(product.y, []).append((module, product))
                self._opened.update([product.origin] * product.is_inside)
        super().__init__(self._sites)
        env: Env = {}
        nodes = ancestors(outputs) if adapters else []
        _refuse_derivatives(nodes, adapters)
        self.run(nodes, env)
        self.outputs = [env.get(output, output) for output in outputs]

    def is_affected(self, node: Node, env: Env) -> bool:
        # A layer may lie in a body that reads nothing else which has changed.
        return super().is_affected(node, env) or bool(P.bodies_of(node))

    def compute(self, node: Node, env: Env) -> Sequence[Tensor]:
        # A kernel that has the adapted product inside gives way to its decomposition.
        if node.origin in self._opened and node.op in (P.Fused, P.Surrogate):
            is_fused = node.op is P.Fused
            form = form_of(node if is_fused else match.source(node.inputs[0], P.Assume).node)
            if form and form.op_type == node.origin.op:
                results = P.fused_parts(node)[1] if is_fused else node.inputs[1:]
                return [env.get(result, result) for result in results]
        return super().compute(node, env)

    def _dropped(self, x: Tensor, module: str, product: Product) -> Tensor:
        layer, lora, *_ = self._adapters[module]
        if not lora.dropout:
            return x
        call = [each.y.node for each in layer.products].index(product.y.node)
        seed = zlib.crc32(f"{lora.seed} {module} {call}".encode())
        settings = ops.constant(np.float32(lora.dropout)), ops.constant(np.array(True))
        return ops.where(self._is_training, inner_op("Dropout", x, *settings, seed=seed), x)

    def _change(self, x: Tensor, module: str, product: Product) -> Tensor:
        layer, lora, *_ = self._adapters[module]
        a, b = (self._factors[name] for name in factor_names(module))
        x, scale = self._dropped(x, module, product), lora.alpha / lora.rank
        if product.window is not None:
            groups = product.window.get("group", 1)
            inner = inner_op(
                "Conv", x, ops.tile(a, [groups, *[1] * (a.ndim - 1)]), **product.window
            )
            return inner_op("Conv", inner * scale, b, group=groups)
        inner = (x.T if product.transposes_x else x) @ a.T * scale
        return inner @ ops.embed_axes(b, {0: (layer.columns.start, product.outputs, 1)}).T

    def override(self, old: Tensor, computed: Tensor, env: Env) -> Tensor:
        grid = self._sites[old][0][1].y_grid
        y = _floats(computed, grid)
        for module, product in self._sites[old]:
            with originating(Origin("LoRA", f"{module}.lora")):
                x = _floats(env.get(product.x, product.x), product.x_grid)
                y = y + ops.assume_shape(self._change(x, module, product), y.dims)
        if grid is None:
            return ops.astype(y, old.dtype)
        with P.straight_through(True):
            return inner_op("QuantizeLinear", y, grid.scale, grid.zero)
