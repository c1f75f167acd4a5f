"""Forward mode: extend a graph with the tangents of its values.

Only the *active* nodes, those on a path from `x` to `y`, get their JVP rule applied. The new nodes
are linear in the tangents, which lets `transpose.py` run them backwards. Nodes without a derivative
are collected, so that one error can name them all.
"""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import HALVES, is_float, tangent_dtype
from ...builder.errors import NotDifferentiableError, ShapeError
from ...builder.ir.node import Node, Origin, differentiable_inputs, originating, scope
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ..analysis.activity import active_nodes
from ..registry import JVP, UNWIDENED, Tangent, Tangents
from ..spelled import restated


class Blocked(NotDifferentiableError):
    """Nodes on the path that have no derivative, each with the reason."""

    def __init__(self, obstacles: Iterable[tuple[Origin, str]]) -> None:
        self.obstacles = list(dict.fromkeys(obstacles))
        groups: dict[tuple[str, str], list[str]] = {}
        for origin, reason in self.obstacles:
            groups.setdefault((origin.op, reason), []).append(repr(origin.name or origin.op))
        lines = [
            f"  {op} (node{'s' * (len(names) > 1)} {', '.join(names)}): {reason}"
            for (op, reason), names in groups.items()
        ]
        super().__init__(
            "cannot differentiate these operators, which lie between the inputs and the output:\n"
            + "\n".join(lines)
            + "\nGive a rule with og.jvp_rule, treat a result as constant with og.stop_gradient, "
            "or differentiate with respect to a value after them."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return NotDifferentiableError, (str(self),)


def zero_tangent(primal: Tensor) -> Tensor:
    return ops.zeros_like(primal, tangent_dtype(primal.dtype))


def tangent_placeholder(primal: Tensor) -> Tensor:
    return P.placeholder(primal, tangent_dtype(primal.dtype))


def current_order() -> int:
    """The order of the derivative that the running rule belongs to."""
    return max(scope.origin.order, 1) if scope.origin else 1


class Linearizer:
    """Applies JVP rules, giving them the primal values that the exported graph will have."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Tensor] = ()) -> None:
        self._nodes, self._results = nodes, results
        # A rule that reads the result of an operator's equivalent gets the operator's own output,
        # so that the equivalent need not be computed as well.
        self._fused = {
            result: output
            for node in nodes
            if node.op is P.Fused
            for output, result in zip(node.outputs, P.fused_parts(node)[1], strict=True)
            if result not in set(P.fused_parts(node)[0])
        }
        self._residuals: dict[Tensor, Tensor] = {}
        self._widened: dict[Tensor, Tensor] = {}

    @functools.cached_property
    def _wanted(self) -> set[Tensor]:
        return {
            *self._results,
            *(operand for node in self._nodes for operand in differentiable_inputs(node)),
        }

    def primal(self, tensor: Tensor, quantised: bool = False) -> Tensor:
        """The value of `tensor` in the dtype of its tangent."""
        if tensor in self._fused:
            tensor = self._residual(self._fused[tensor])
        if tensor.dtype not in HALVES and not (quantised and tensor.dtype.kind in "iu"):
            return tensor
        if tensor not in self._widened:
            self._widened[tensor] = ops.astype(tensor, tangent_dtype(tensor.dtype))
        return self._widened[tensor]

    def _residual(self, y: Tensor) -> Tensor:
        if y not in self._residuals:
            self._residuals[y] = P.residual(y)
        return self._residuals[y]

    def result(self, y: Tensor, quantised: bool = False) -> Tensor:
        """Likewise, a node's output as that node's own derivative uses it."""
        return self.primal(y if y in self._fused else self._residual(y), quantised)

    def apply(self, node: Node, tangents: Tangents) -> Tangents:
        """The tangents of the node's outputs, each in exactly its output's shape."""
        op, inputs, outputs = node.op, node.inputs, node.outputs
        if op not in UNWIDENED:
            if is_float(outputs[0].dtype):
                inputs = tuple(map(self.primal, inputs))
                # The derivative of a product does not use its result.
                outputs = outputs if op.kind == "product" else tuple(map(self.result, outputs))
            else:
                numbers = set(differentiable_inputs(node))
                inputs = tuple(self.primal(t, quantised=t in numbers) for t in inputs)
                outputs = tuple(self.result(t, quantised=True) for t in outputs)
        if op in (P.Softmax, P.LogSoftmax) and node.outputs[0].dtype in HALVES:
            # Rounded probabilities do not add up to 1, so a shared cotangent would not cancel.
            outputs = op.bind(inputs, node.attrs)
        asked: Any = outputs
        if self._results and (op is P.If or op is P.Loop):
            # What lies only before an output that nothing reads must not block the derivative.
            asked = tuple(output if output in self._wanted else None for output in outputs)
        results = list(JVP[op](node, inputs, asked, tangents))
        for i, (tangent, output) in enumerate(zip(results, outputs, strict=True)):
            if tangent is not None and tangent.dims != output.dims:
                results[i] = (P.Expand if op.elementwise else P.Assume)(tangent, shape_of(output))
        return results


def linearize(
    outputs: Sequence[Tensor],
    seeds: Mapping[Tensor, Tensor],
    stop: Container[Tensor] = (),
    order: int | None = None,
) -> list[Tangent]:
    """The tangents of `outputs` when each key of `seeds` moves by its value.

    A seed that depends on another moves by both. Nothing before `stop` is followed.
    """
    order = order or current_order()
    nodes = restated(*active_nodes(outputs, seeds, stop), seeds, stop, order)
    linearizer = Linearizer(nodes, outputs)
    tangents = dict(seeds)
    obstacles: list[tuple[Origin, str]] = []
    # The tangents that seeded values have without their seeds.
    unseeded: dict[Tensor, Tensor] = {}
    with originating(scope.origin):
        for node in nodes:
            is_own = node.op is P.Residual and node.inputs[0] in seeds
            incoming = input_tangents(node, unseeded if is_own else tangents)
            if incoming is None:
                continue
            scope.origin = node.origin.derivative(order)
            try:
                outgoing = linearizer.apply(node, incoming)
            except (NotDifferentiableError, ShapeError) as error:
                obstacles += getattr(error, "obstacles", [(node.origin, str(error))])
                # Carry on, so that one message can list everything that is in the way.
                outgoing = [tangent_placeholder(output) for output in node.outputs]
            for output, tangent in zip(node.outputs, outgoing, strict=True):
                if tangent is not None and output in seeds:
                    unseeded[output], tangents[output] = tangent, seeds[output] + tangent
                elif tangent is not None:
                    tangents[output] = tangent
    if obstacles:
        raise Blocked(obstacles)
    return [tangents.get(output) for output in outputs]


def input_tangents(node: Node, tangents: Mapping[Tensor, Tensor]) -> list[Tangent] | None:
    """A tangent or None for each input of the node; None if it has none at all."""
    incoming = [tangents.get(operand) for operand in node.inputs]
    differentiable = node.op.differentiable
    if isinstance(differentiable, slice):
        slots = range(len(incoming))[differentiable]
        incoming = [tangent if i in slots else None for i, tangent in enumerate(incoming)]
    for tangent in incoming:
        if tangent is not None:
            return incoming
    return None
