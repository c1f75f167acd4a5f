"""The one loop that walks nodes and builds them again. Each transform overrides what it needs.

Nodes never change, so to replace a value is to rebuild all that depends on it. The loop keeps a map
from old Tensors to new ones, shares every node whose operands are unchanged, and enters the bodies
of If and Loop. Substitution, batching, masking and the passes of export are its subclasses.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from .node import Attrs, Node, Primitive, Tensors, reapply, scope
from .tensor import Tensor

if TYPE_CHECKING:
    from ..primitives import Body

# What has taken the place of each tensor. One that is missing stays as it is.
Env: TypeAlias = dict[Tensor, Tensor]


class Interpreter:
    """Builds again each node that reads a replaced tensor, and shares the others.

    While it runs, the bodies of If and Loop come back to it through `run_body`, and every new
    node is made by `build`.
    """

    # A body owns only the nodes made while it is traced, so inside one nothing can be shared.
    in_body = False
    # Whether the results will be computed, so that nothing without a value may remain.
    is_final = False

    def run(self, nodes: Iterable[Node], env: Env) -> None:
        outer = scope.interpreter, scope.origin
        scope.interpreter = self
        try:
            for node in nodes:
                scope.origin = node.origin
                outputs = self.visit(node, env)
                if outputs is not node.outputs:
                    for old, new in zip(node.outputs, outputs, strict=True):
                        if new is not old:
                            self.define(old, new, env)
        finally:
            scope.interpreter, scope.origin = outer

    def run_body(self, body: Body, env: Env) -> None:
        outer, self.in_body = self.in_body, True
        try:
            self.run(self.nodes_of(body), env)
        finally:
            self.in_body = outer

    def nodes_of(self, body: Body) -> Iterable[Node]:
        return body.nodes

    def is_affected(self, node: Node, env: Env) -> bool:
        return self.in_body or not env.keys().isdisjoint(node.inputs)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        """What takes the place of the node's outputs."""
        if not self.is_affected(node, env):
            return node.outputs
        return reapply(node, [env.get(operand, operand) for operand in node.inputs])

    def define(self, old: Tensor, new: Tensor, env: Env) -> None:
        env.setdefault(old, new)

    def build(self, op: Primitive, inputs: Tensors, attrs: Attrs) -> Tensors:
        return op.build(inputs, attrs)
