"""The Laplacian, by carrying each value's Jacobian and Laplacian forward.

For y = f(x), the Laplacian of y is f' applied to the Laplacian of x, plus f'' applied twice to each
row of the Jacobian of x and summed over the rows. No Hessian is formed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import is_float, tangent_dtype
from ..builder.errors import ShapeError
from ..builder.ir.node import Node, scope
from ..builder.ir.sizes import Dim, product
from ..builder.ir.tensor import Tensor
from .analysis.activity import active_nodes
from .analysis.samples import check_independent, check_samples
from .derivatives import Many, differentiating, finished
from .matrices import Batched, basis, for_each_pair
from .registry import SLOPE, Tangents, add_tangents
from .rules.foreign import forward_mode
from .spelled import restated
from .transforms.batch import batch
from .transforms.linearize import (
    Linearizer,
    input_tangents,
    linearize,
    tangent_placeholder,
)
from .transforms.masking import masked


class _Propagation:
    def __init__(self, nodes: list[Node], x: Tensor, directions: Tensor) -> None:
        self.linearizer = Linearizer(nodes)
        self.count: Dim = directions.shape[0]
        self.jacobians = {x: directions}
        self.laplacians: dict[Tensor, Tensor] = {}

    def visit(self, node: Node) -> None:
        placeholders = {x: tangent_placeholder(x) for x in node.inputs if x in self.jacobians}
        incoming = input_tangents(node, placeholders)
        if incoming is None:
            return
        tangents = self.linearizer.apply(node, incoming)
        rows = {placeholder: self.jacobians[x] for x, placeholder in placeholders.items()}
        stop = {*node.inputs, *node.outputs, *rows}
        jacobians = batch(tangents, rows, self.count, stop)
        carried = input_tangents(node, self.laplacians)
        linear = [None] * len(tangents) if carried is None else self.linearizer.apply(node, carried)
        curvatures = self._curvatures(node, tangents, placeholders, rows)
        for y, jacobian, *terms in zip(node.outputs, jacobians, linear, curvatures, strict=True):
            if jacobian is not None:
                self.jacobians[y] = jacobian
            if (laplacian := add_tangents(*terms)) is not None:
                self.laplacians[y] = ops.broadcast_to(laplacian, y.shape)

    def _curvatures(
        self,
        node: Node,
        tangents: Tangents,
        placeholders: dict[Tensor, Tensor],
        rows: dict[Tensor, Tensor],
    ) -> Tangents:
        y, inputs = node.outputs[0], set(node.inputs)
        if node.op in SLOPE and is_float(y.dtype):
            (x,) = node.inputs
            slope = SLOPE[node.op](self.linearizer.result(y), self.linearizer.primal(x))
            (second,) = linearize([slope], {x: ops.ones_like(placeholders[x])}, inputs)
            return [None if second is None else second * self._inner(x, x, y)]
        if node.op is P.Mul:
            return [
                self._inner(node.inputs[0], node.inputs[1], y) * 2
                if inputs == placeholders.keys()
                else None
            ]
        present = [tangent for tangent in tangents if tangent is not None]
        seconds = batch(
            linearize(present, placeholders, inputs | rows.keys()), rows, self.count, inputs
        )
        sums = iter(None if each is None else ops.sum(each, 0) for each in seconds)
        return [None if tangent is None else next(sums) for tangent in tangents]

    def _inner(self, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        """The sum over the rows of the product of two Jacobians."""
        left, right = (
            ops.reshape(self.jacobians[t], [self.count, *[1] * (y.ndim - t.ndim), *t.shape])
            for t in (a, b)
        )
        return ops.sum(left * right, 0)


def _places(coordinates: Sequence[int], size: Dim) -> Tensor:
    chosen = np.asarray(coordinates, object)
    is_int = [isinstance(i, int | np.integer) and not isinstance(i, bool) for i in chosen.flat]
    if chosen.ndim != 1 or not is_int or not all(is_int):
        raise ShapeError(f"coordinates must be a list of one or more ints, not {coordinates!r}.")
    low, high = chosen.min(), chosen.max()
    if isinstance(size, int):
        if low < -size or high >= size:
            raise ShapeError(
                f"coordinates={coordinates} is out of range: x has {size} elements, so "
                f"{low if low < -size else high} is not a valid coordinate. Use values from "
                f"{-size} to {size - 1}."
            )
        chosen = chosen % size
    elif low < 0 <= high:
        raise ShapeError(
            f"x has a dynamic size, so two of the coordinates {coordinates} may be the same. Count "
            "all of them from the front, or all from the end."
        )
    if len(set(chosen)) < len(chosen):
        raise ShapeError(
            f"the coordinates {coordinates} name one of them twice. List each only once."
        )
    # Looking them up fails at run time where a dynamic size is too small.
    return ops.take(ops.iota(size), chosen.astype(np.int64), 0)


def _directions(x: Tensor, batched: bool, coordinates: Sequence[int] | None) -> Tensor:
    dtype, item = tangent_dtype(x.dtype), x.shape[batched:]
    if coordinates is None:
        return basis(x.shape, batched, dtype)
    places = _places(coordinates, product(item))
    units = ops.astype(places[:, None] == ops.iota(product(item)), dtype)
    units = ops.reshape(units, [places.size, *[1] * batched, *item])
    return ops.broadcast_to(units, [places.size, *x.shape])


def _laplacian(y: Tensor, x: Tensor, batched: Batched, coordinates: Sequence[int] | None) -> Tensor:
    with differentiating([y], [x], orders=2) as order, forward_mode():
        # This also finds, in one message, every operator that is in the way.
        dx = tangent_placeholder(x)
        (dy,) = linearize([y], {x: dx}, order=order)
        if batched:
            check_samples(y, x)
            if dy is not None:
                check_independent(dy, dx, batched == "assumed")
        nodes = restated(*active_nodes([y], [x]), {x}, (), order)
        propagation = _Propagation(nodes, x, _directions(x, bool(batched), coordinates))
        for node in nodes:
            scope.origin = node.origin.derivative(order)
            propagation.visit(node)
        (result,) = masked(
            [propagation.laplacians.get(y)], [propagation.jacobians[x]], is_forward=True
        )
        return finished(result, y)


def laplacian(
    y: Many, x: Many, batched: Batched = False, *, coordinates: Sequence[int] | None = None
) -> Any:
    """Compute the trace of the Hessian of `y` with respect to `x`. The Hessian is never formed.

    Args:
        y: A float Tensor. A list gives a result for each entry.
        x: Any float value of the graph. A list gives a result for each entry.
        batched: If true, axis 0 of both holds independent samples, and that is proven. Use
            "assumed" to vouch for it where it cannot be proven.
        coordinates: Sum over these only, as for space without time. They index the flattened `x`,
            or with `batched` one sample of it.

    Returns:
        A Tensor in the shape of `y`.

    Example:
        >>> x = og.Graph().input("x", "float32", [3])
        >>> float(og.Session({"l": og.laplacian(x @ x, x)}).run({"x": [1, 2, 3]})["l"])
        6.0
        >>> in_plane = og.laplacian(x @ x, x, coordinates=[0, 1])
        >>> float(og.Session({"l": in_plane}).run({"x": [1, 2, 3]})["l"])
        4.0
    """
    return for_each_pair(lambda y, x: _laplacian(y, x, batched, coordinates), y, x)
