"""The size of a gradient at each layer, and where it vanishes or explodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import Array, is_float
from ...builder.ir.node import Node, Origin
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...export.emit.sites import Sites
from ...export.model import assemble
from ...gradgen.analysis.activity import active_nodes
from ...gradgen.derivatives import grad
from ..providers import Provider
from .stepping import Plan

# A gradient has vanished or exploded once its norm is this many times off the one it started with.
_FAR = 1e4


class Layer(NamedTuple):
    """The gradient with respect to a layer's result, or to one of `x`."""

    name: str
    # The root of the sum of its squares, and its largest magnitude.
    norm: float
    largest: float
    # The share of its elements that are exactly 0.
    zeros: float


def measured(name: str, arrays: Sequence[Array]) -> Layer:
    arrays = [a.astype(np.float32) if a.itemsize < 4 else a for a in arrays if a.size]
    largest = max((max(float(a.max()), -float(a.min())) for a in arrays), default=0.0)
    # Scaled, since the squares of a vanishing or exploding gradient would leave its dtype's range.
    norms = [float(np.linalg.norm(np.ravel(a) / largest)) for a in arrays] if largest else [0.0]
    size, nonzero = sum(a.size for a in arrays), sum(map(np.count_nonzero, arrays))
    return Layer(name, largest * float(np.linalg.norm(norms)), largest, 1 - nonzero / (size or 1))


def _matrix(node: Node) -> Tensor | None:
    """The stored matrix or kernel that a product or a loop applies."""
    if not (node.op.linear and node.op.summing) and not P.bodies_of(node):
        return None
    stored = (t for t in node.inputs if is_float(t.dtype) and not t.is_fed and t.has_rank)
    return next((t for t in stored if t.ndim > 1), None) if node.outputs[0].is_fed else None


def _layers(
    ys: Sequence[Tensor], xs: Sequence[Tensor], sites: Sites
) -> list[tuple[str, list[Tensor]]]:
    """The products with stored matrices or, in a model with hardly any, all nodes."""
    nodes, active = active_nodes(ys, xs)
    used = {*ys, *(operand for node in nodes for operand in node.inputs)}
    # An earlier derivative goes around these, so there is none with respect to them.
    used -= {operand for node in ancestors(ys) if node.op is P.Bypass for operand in node.inputs}
    products = [node for node in nodes if _matrix(node) is not None]
    found: dict[Origin, tuple[str, list[Tensor]]] = {}
    for node in products if len(products) > 1 else nodes:
        results = [t for t in node.outputs if t in used and t in active and is_float(t.dtype)]
        origin, matrix = node.origin, _matrix(node)
        if results and not origin.order:
            name = origin.name or (matrix is not None and matrix.name) or origin.op
            modules = sites.modules(origin.name) if len(products) > 1 else ()
            found[origin] = modules[-1] if modules else name, results
    return list(found.values())


def layer_sizes(
    ys: list[Tensor], xs: list[Tensor], feeds: Mapping[str, Any], provider: Provider, sites: Sites
) -> list[Layer]:
    """In the order of the forward pass."""
    layers = _layers(ys, xs, sites)
    if not layers:
        return []
    values = [value for _, results in layers for value in results]
    named = {f"onnxgrad.debug/layer{i}": each for i, each in enumerate(grad(ys, values))}
    plan = Plan(assemble(named, None, provider), provider)
    sizes = {name: measured(name, [array]) for name, array in plan.results(feeds)}
    each_value = iter(map(sizes.__getitem__, named))
    # Of a loop's results, the one with the largest gradient stands for it.
    rows = [
        max((next(each_value) for _ in results), key=lambda layer: layer.norm)._replace(name=name)
        for name, results in layers
    ]
    # Inside a function that is differentiated as a whole, such as a norm at 0, it may be NaN.
    return [row for row in rows if np.isfinite(row.norm)]


def diagnosis(layers: Sequence[Layer], gradients: Sequence[Layer], start: float) -> str:
    """Where a gradient whose norm at y is `start` vanishes or explodes."""
    norms = [layer.norm for layer in layers]
    if not layers or not start:
        return ""
    # The last layer adds up the gradients of all of y, such as 50,000 logits. That is no explosion.
    limit = _FAR * max(start, min(norms[-2:][0], start**2))
    if max(norms) > limit:
        at = max(i for i, norm in enumerate(norms) if norm > limit)
        return (
            f"The gradient explodes from {layers[at].name!r} back: its norm grows from {start:.1e} "
            f"at y to {max(norms):.1e}. Use smaller weights or a normalisation, or train with "
            "clip_norm."
        )
    # A side branch may get little. It has vanished where no earlier layer gets more.
    faint = next((i for i, norm in enumerate(norms) if norm >= start / _FAR), len(norms))
    if not faint and not any(gradient.norm for gradient in gradients):
        return f"The gradient vanishes between {layers[0].name!r} and x, where it is exactly 0."
    if not faint:
        return "The gradient neither vanishes nor explodes."
    return (
        f"The gradient vanishes from {layers[faint - 1].name!r} back: its norm falls from "
        f"{start:.1e} at y to {norms[faint - 1]:.1e} there, and {norms[0]:.1e} at the first layer. "
        "Look after that layer for saturated sigmoids, dead ReLUs or small weights. If y holds "
        "probabilities, choose one of them, since their sum is constant."
    )
