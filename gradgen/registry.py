"""The tables of rules, and the decorators that fill them.

Each derivative is stated once, as a JVP that is linear in its tangents. A tangent of None is zero.
Only linear primitives have a transpose rule.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ..builder.ir.node import Node, Primitive, Tensors
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor

Tangent: TypeAlias = Tensor | None
Tangents: TypeAlias = Sequence[Tangent]
# (node, inputs, outputs, tangents of the inputs) to the tangents of the outputs
JvpRule: TypeAlias = Callable[[Node, Tensors, Tensors, Tangents], Tangents]
# (node, cotangents of the outputs, which inputs are linear) to the cotangents of the inputs
TransposeRule: TypeAlias = Callable[[Node, Tangents, Sequence[bool]], Tangents]


class Shared(NamedTuple):
    """In the result of a batching rule: an output that is the same for every item."""

    tensor: Tensor


class Lengths(NamedTuple):
    """In the result of a batching rule: a vector of which only each item's length is known."""

    lengths: Tensor


BatchedOutput: TypeAlias = Tensor | Shared | Lengths | None
# (node, each input with the batch along a new axis 0 or None if it has none, the batch size) to
# the batched outputs. None for the result, or for an output in use, asks for a loop over the items.
BatchRule: TypeAlias = Callable[[Node, Any, Dim], Tensor | Sequence[BatchedOutput] | None]

BATCH: dict[Primitive, BatchRule] = {}
JVP: dict[Primitive, JvpRule] = {}
# For elementwise functions of one operand: (y, x) to dy/dx.
SLOPE: dict[Primitive, Callable[[Tensor, Tensor], Tensor]] = {}
TRANSPOSE: dict[Primitive, TransposeRule] = {}
# Primitives whose rules take their operands as they are, not widened to the tangents' dtype.
UNWIDENED: set[Primitive] = set()

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def node_jvp(op: Primitive) -> Callable[[JvpRule], JvpRule]:
    """Register a JvpRule that sees the node, and its operands in their own dtypes."""

    def register(rule: JvpRule) -> JvpRule:
        JVP[op] = rule
        UNWIDENED.add(op)
        return rule

    return register


def primitive_jvp(*ops: Primitive) -> Callable[[_Rule], _Rule]:
    """Register `rule(y, tangents, *inputs, **attrs)` for a primitive with one output."""

    def register(rule: _Rule) -> _Rule:
        def adapter(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
            return (rule(outputs[0], tangents, *inputs, **node.attrs),)

        JVP.update(dict.fromkeys(ops, adapter))
        return rule

    return register


def slope_rule(op: Primitive, slope: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Register an elementwise function by its derivative."""

    def adapter(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
        return (tangents[0] * slope(outputs[0], inputs[0]),)

    SLOPE[op], JVP[op] = slope, adapter


def _apply_to_tangent(node: Node, inputs: Tensors, outputs: Tensors, tangents: Any) -> Tangents:
    return node.op.bind((tangents[0], *inputs[1:]), node.attrs)


def linear_rule(*ops: Primitive) -> Callable[[_Rule], _Rule]:
    """Register primitives that are linear in their first operand, by their transpose.

    The rule is `rule(ct, *inputs, **attrs)`. Of the first input it may use only shape and dtype.
    """

    def register(rule: _Rule) -> _Rule:
        def adapter(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
            return (rule(cts[0], *node.inputs, **node.attrs),)

        for op in ops:
            JVP[op], TRANSPOSE[op] = _apply_to_tangent, adapter
            UNWIDENED.add(op)
        return rule

    return register


def transpose_rule(op: Primitive) -> Callable[[_Rule], _Rule]:
    """Register `rule(ct, linear, *inputs, **attrs)`, which returns a cotangent for each input."""

    def register(rule: _Rule) -> _Rule:
        def adapter(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
            cotangents: Tangents = rule(cts[0], linear, *node.inputs, **node.attrs)
            return cotangents

        TRANSPOSE[op] = adapter
        return rule

    return register


def batch_rule(*ops: Primitive) -> Callable[[_Rule], _Rule]:
    """Register a BatchRule. An elementwise primitive needs none."""

    def register(rule: _Rule) -> _Rule:
        BATCH.update(dict.fromkeys(ops, rule))
        return rule

    return register


def add_tangents(*tangents: Tangent) -> Tangent:
    total = None
    for tangent in tangents:
        if tangent is not None:
            total = tangent if total is None else total + tangent
    return total


def where_flagged(flags: Iterable[bool], values: Iterable[Tangent]) -> list[Tangent]:
    """`values` at the positions that are flagged, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]
