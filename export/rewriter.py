"""The engine that rebuilds a graph through rewrite rules, merging equal nodes as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import CONTAINER, INT64
from ..builder.limits import MAX_SHAPE_LENGTH
from ..builder.node import Attrs, Node, Primitive, Tensors, originating, reapply, scope
from ..builder.storage import ArrayStorage
from ..builder.tensor import Tensor
from ..builder.values import sizes_tensor

Target: TypeAlias = Literal["portable", "cpu", "cuda"]
# rule(y, *inputs, **attrs) returns what replaces the node, or None to leave it.
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor] | None]
_Rule = TypeVar("_Rule", bound=Rule)

_COMMUTATIVE = frozenset({P.Add, P.Mul, P.And, P.Or, P.Equal})
_LEAVES = frozenset({P.Input, P.Weight, P.Placeholder})


class Rules(dict[Primitive, list[Rule]]):
    def register(self, *primitives: Primitive) -> Callable[[_Rule], _Rule]:
        def add(rule: _Rule) -> _Rule:
            for op in primitives:
                self.setdefault(op, []).append(rule)
            return rule

        return add


def _key(op: Primitive, inputs: Tensors, attrs: Attrs) -> Any:
    """What two nodes share if they are equal; None for a node that equals no other."""
    if op is P.Sizes:
        return op, attrs["sizes"], attrs["scalar"]
    if op is P.Constant:
        storage = attrs["storage"]
        if storage.dtype.kind != "O":
            return op, storage.dtype, storage.shape, storage.array().tobytes()
    if not attrs:
        if op in _COMMUTATIVE and inputs[0].node.serial > inputs[1].node.serial:
            return op, inputs[1], inputs[0]
        return op, *inputs
    if "form" in attrs and not attrs["form"].is_pure:
        return None
    return op, *inputs, *sorted(attrs.items())


class Rewriter:
    """One pass. While it runs, every node that anything builds goes through its rules."""

    def __init__(self, tables: Iterable[Rules], target: Target, names: dict[Tensor, str]) -> None:
        self.target = target
        self.rules = Rules()
        for table in tables:
            for op, rules in table.items():
                self.rules.setdefault(op, []).extend(rules)
        self.env: dict[Tensor, Tensor] = {}
        # The names of forward values in the graph that is read, and in the one that is built.
        self._old_names = names
        self.names: dict[Tensor, str] = {}
        # The nodes that read each tensor, with None for an output. Empty if the pass keeps none.
        self._old_readers: dict[Tensor, list[Node | None]] = {}
        self._readers: dict[Tensor, list[Node | None]] = {}
        self._made: dict[Any, Tensors] = {}

    def find_readers(self, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> None:
        readers = self._old_readers
        for output in outputs:
            readers.setdefault(output, []).append(None)
        for node in nodes:
            if node.op is not P.Sizes:
                for operand in node.inputs:
                    readers.setdefault(operand, []).append(node)
            if node.op.opens:
                for body in P.bodies_of(node):
                    self.find_readers(body.nodes, body.results)

    def readers(self, tensor: Tensor) -> list[Node]:
        """The nodes that read what `tensor` replaces, as they were before this pass."""
        return [node for node in self._readers.get(tensor, ()) if node is not None]

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether anything but the node being rewritten reads `tensor`."""
        readers = self._readers.get(tensor, ())
        return len(readers) > 1 and any(reader is not readers[0] for reader in readers)

    def __call__(
        self, op: Primitive, inputs: Tensors, attrs: Attrs, built: Tensors = ()
    ) -> Tensors:
        key = _key(op, inputs, attrs)
        table = self._made
        if key in table:
            return table[key]
        for table in scope.traces:
            if key in table:
                return table[key]
        outputs = self._rewritten(op, built or op.build(inputs, attrs))
        if key is not None:
            table[key] = outputs
        return outputs

    def _rewritten(self, op: Primitive, outputs: Tensors) -> Tensors:
        y = outputs[0]
        if op is P.Sizes:
            return outputs
        if y.value is not None:
            folded = _folded(y)
            if folded is not None:
                return (folded,)
        elif not op.opens and y.has_rank and 0 in y.shape and (empty := _empty(y)) is not None:
            return (empty,)
        node = y.node
        for rule in self.rules.get(op, ()):
            result = rule(y, *node.inputs, **node.attrs)
            if result is not None:
                results = (result,) if isinstance(result, Tensor) else result
                return tuple(map(_in_shape_of, results, outputs))
        return outputs

    def run(self, nodes: Iterable[Node], env: dict[Tensor, Tensor]) -> None:
        outer, scope.rewriter = scope.rewriter, self
        try:
            with originating(scope.origin):
                for node in nodes:
                    scope.origin = node.origin
                    for old, new in zip(node.outputs, self.visit(node, env), strict=True):
                        env[old] = new
                        readers = self._old_readers.get(old)
                        if readers is not None:
                            known = self._readers.setdefault(new, readers)
                            if known is not readers:
                                known += readers
                        name = self._old_names.get(old) or old.name
                        if name is not None:
                            self.names.setdefault(new, name)
        finally:
            scope.rewriter = outer

    def replay_body(self, body: P.Body, env: dict[Tensor, Tensor]) -> None:
        self.run(body.nodes, env)

    def visit(self, node: Node, env: dict[Tensor, Tensor]) -> Tensors:
        op = node.op
        if op in _LEAVES:
            return node.outputs
        inputs = []
        # A body owns only the nodes made while it is traced, so it cannot keep an old one.
        can_keep = not scope.traces
        for operand in node.inputs:
            new = env.get(operand, operand)
            can_keep = can_keep and new is operand
            inputs.append(new)
        if op.rebind is not None and not (can_keep and op is P.Sizes):
            return reapply(node, inputs)
        return self(op, tuple(inputs), node.attrs, node.outputs if can_keep else ())


def current() -> Rewriter:
    """The pass that is running the calling rule."""
    rewriter = scope.rewriter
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
    if y.dtype.kind not in "fiub" or (is_fill and y.node.inputs[0].dims == ()):
        return None
    return P.Expand(ops.constant(0, y.dtype), sizes_tensor(y.shape))


def _in_shape_of(new: Tensor, old: Tensor) -> Tensor:
    if new.dims == old.dims or not old.has_rank or old.node.op.opens or old.dtype == CONTAINER:
        return new
    return P.Assume(new, sizes_tensor(old.shape))
