"""The engine that rebuilds a graph through rewrite rules, merging equal nodes as it goes.

A rule is a function that gets a node's operands, and returns a replacement or None. The nodes that
a rule builds go through the rules in turn, so a single walk applies them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import CONTAINER, INT64
from ...builder.files.storage import ArrayStorage
from ...builder.ir.interpreter import Env, Interpreter
from ...builder.ir.node import Attrs, Node, Primitive, Tensors, reapply, scope
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import sizes_tensor
from ...builder.limits import MAX_SHAPE_LENGTH
from ..target import Target

# rule(y, *inputs, **attrs) returns what replaces the node, or None to leave it.
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor] | None]
_Rule = TypeVar("_Rule", bound=Rule)


class Rules(dict[Primitive, list[Rule]]):
    def register(self, *primitives: Primitive) -> Callable[[_Rule], _Rule]:
        def add(rule: _Rule) -> _Rule:
            for op in primitives:
                self.setdefault(op, []).append(rule)
            return rule

        return add

    @staticmethod
    def in_order(*tables: Rules) -> Rules:
        """One table, in which the rules of an earlier table are tried first."""
        joined = Rules()
        for table in tables:
            for op, rules in table.items():
                joined.setdefault(op, []).extend(rules)
        return joined


def _key(op: Primitive, inputs: Tensors, attrs: Attrs) -> Any:
    """What two nodes share if they are equal; None for a node that equals no other."""
    if op is P.Sizes:
        return op, attrs["sizes"], attrs["scalar"]
    if op is P.Constant:
        storage = attrs["storage"]
        if storage.dtype.kind != "O":
            return op, storage.dtype, storage.shape, storage.array().tobytes()
    if not attrs:
        if op.commutative and inputs[0].node.serial > inputs[1].node.serial:
            return op, inputs[1], inputs[0]
        return op, *inputs
    if "form" in attrs and not attrs["form"].is_pure:
        return None
    return op, *inputs, *sorted(attrs.items())


class Rewriter(Interpreter):
    """One pass. While it runs, every node that anything builds goes through its rules.

    Args:
        settled: rules that an earlier pass has applied, so that only new nodes need them.
        names: the names of forward values, to which the pass adds those of their replacements.
    """

    is_final = True

    def __init__(self, rules: Rules, settled: Rules, target: Target, names: dict[Tensor, str]):
        self.target, self.names = target, names
        self._own_rules = rules
        self._all_rules = Rules.in_order(settled, rules)
        self.env: Env = {}
        # The nodes that read each tensor, with None for an output. Empty if the pass keeps none.
        self._readers: dict[Tensor, list[Node | None]] = {}
        self._made: dict[Any, Tensors] = {}

    def find_readers(self, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> None:
        readers = self._readers
        for output in outputs:
            readers.setdefault(output, []).append(None)
        for node in nodes:
            if node.op is not P.Sizes:
                for operand in node.inputs:
                    if operand in readers:
                        readers[operand].append(node)
                    else:
                        readers[operand] = [node]
            if node.op.multiple_results:
                for body in P.bodies_of(node):
                    self.find_readers(body.nodes, body.results)

    def readers(self, tensor: Tensor) -> list[Node]:
        """The nodes that read `tensor` or what it replaces, as they were before this pass."""
        return [node for node in self._readers.get(tensor, ()) if node is not None]

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether anything but the node being rewritten reads `tensor`."""
        readers = self._readers.get(tensor, ())
        return len(readers) > 1 and (
            readers[0] is not readers[1] or any(each is not readers[0] for each in readers)
        )

    def build(self, op: Primitive, inputs: Tensors, attrs: Attrs) -> Tensors:
        key = _key(op, inputs, attrs)
        table = self._made
        if key in table:
            return table[key]
        for table in scope.traces:
            if key in table:
                return table[key]
        outputs = _rewritten(op.build(inputs, attrs), self._all_rules.get(op, ()))
        if key is not None:
            table[key] = outputs
        return outputs

    def define(self, old: Tensor, new: Tensor, env: Env) -> None:
        env[old] = new
        if old in self._readers:
            self._readers.setdefault(new, []).extend(self._readers[old])
        name = old.name or self.names.get(old)
        if name is not None:
            self.names.setdefault(new, name)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        op, inputs = node.op, node.inputs
        if op.kind == "leaf":
            return node.outputs
        if self.is_affected(node, env) or (op.rebind and op is not P.Sizes):
            return reapply(node, [env.get(operand, operand) for operand in inputs])
        key = _key(op, inputs, node.attrs)
        outputs = self._made.get(key)
        if outputs is None:
            outputs = _rewritten(node.outputs, self._own_rules.get(op, ()))
            if key is not None:
                self._made[key] = outputs
        return outputs


def _rewritten(outputs: Tensors, rules: Iterable[Rule]) -> Tensors:
    y = outputs[0]
    node, dims = y.node, y.dims
    if y.value is not None or node.op is P.Sizes:
        folded = None if node.op is P.Sizes else _folded(y)
        if folded is not None:
            return (folded,)
    elif type(dims) is tuple and 0 in dims and (empty := _empty(y)) is not None:
        return (empty,)
    inputs, attrs = node.inputs, node.attrs
    for rule in rules:
        result = rule(y, *inputs, **attrs) if attrs else rule(y, *inputs)
        if result is not None:
            results = (result,) if isinstance(result, Tensor) else result
            return tuple(map(_in_shape_of, results, outputs))
    return outputs


def current() -> Rewriter:
    """The pass that is running the calling rule."""
    rewriter = scope.interpreter
    assert isinstance(rewriter, Rewriter)
    return rewriter


def _folded(y: Tensor) -> Tensor | None:
    value: Any = y.value
    if y.dtype == INT64 and value.ndim < 2 and value.size <= MAX_SHAPE_LENGTH:
        return sizes_tensor(value.reshape(-1).tolist(), scalar=value.ndim == 0)
    if y.node.op is P.Constant or value.dtype == object:
        return None
    if y.node.op is P.Expand and value.size > 1 and y.node.inputs[0].size != value.size:
        # Other rules make more of a broadcast than of its elements.
        return None
    return P.Constant(storage=ArrayStorage(value.copy()))


def _empty(y: Tensor) -> Tensor | None:
    # ONNX Runtime deletes an Expand to a constant shape with a 0 in it, and keeps the old shape.
    is_fill = y.node.op is P.Expand and y.node.inputs[0].value is not None
    if (
        y.node.op.multiple_results
        or y.dtype.kind not in "fiub"
        or (is_fill and y.node.inputs[0].dims == ())
    ):
        return None
    return P.Expand(ops.constant(0, y.dtype), sizes_tensor(y.shape))


def _in_shape_of(new: Tensor, old: Tensor) -> Tensor:
    if (
        new.dims == old.dims
        or not old.has_rank
        or old.node.op.multiple_results
        or old.dtype == CONTAINER
    ):
        return new
    return P.Assume(new, sizes_tensor(old.shape))
