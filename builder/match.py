"""Recognise a subgraph by walking back from its result. Every analysis and rewrite does so here.

A pattern is a plain function that asks questions such as `operands(x, P.Exp)`. The answers ignore
steps that change neither a value nor its derivative: an Identity, the Fused node around an
operator's decomposition, and a reshape or transpose that the next one undoes.

Wherever primitives are listed, a `Kind` such as "reshape" stands for all primitives of that kind.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

from . import primitives as P
from .dtypes import is_float
from .ir.node import Kind, Node, Primitive, Tensors
from .ir.tensor import Tensor

Wanted: TypeAlias = Primitive | Kind
# Each element of the result is an element of the first operand.
VIEWS: tuple[Kind, ...] = ("reshape", "selection", "gather")
_LONGEST_ROUND_TRIP = 8


def converts_floats(node: Node) -> bool:
    return node.op is P.Cast and is_float(node.outputs[0].dtype) and is_float(node.inputs[0].dtype)


def keeps_order(node: Node) -> bool:
    """Whether the node is a reshape, or a transpose that moves only axes of size 1."""
    if node.op is not P.Transpose:
        return node.op.kind == "reshape"
    moved = [axis for axis in node.attrs["perm"] if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


class Matcher:
    """Answers questions on how a Tensor was computed.

    Args:
        barrier: Tensors that count as given. No answer looks behind one.
        ignores: Says which further nodes pass their first operand on, such as `converts_floats`.
    """

    def __init__(
        self, barrier: Container[Tensor] = (), ignores: Callable[[Node], bool] | None = None
    ) -> None:
        self._barrier, self._ignores = barrier, ignores

    def trail(self, x: Tensor, through: Sequence[Wanted] = ()) -> Iterator[Tensor]:
        """x, and each Tensor behind it as far as the steps are ignored or among `through`."""
        while True:
            yield x
            node, op = x.node, x.node.op
            if x in self._barrier:
                return
            if op is P.Fused:
                x = P.fused_result(x)
            elif (
                op is P.Identity
                or op in through
                or op.kind in through
                or (self._ignores and self._ignores(node))
            ):
                x = node.inputs[0]
            elif (op.kind == "reshape" or op is P.Transpose) and (trip := self._round_trip(x)):
                *between, x = trip
                yield from between
            else:
                return

    def _round_trip(self, x: Tensor) -> list[Tensor]:
        """The Tensors back to one that x is equal to, since the steps between undo each other."""
        trip, earlier, perm = list[Tensor](), x, None
        # A checked Reshape must stay, as it makes a wrong size fail.
        while len(trip) < _LONGEST_ROUND_TRIP and not earlier.node.attrs.get("checked"):
            node = earlier.node
            if earlier in self._barrier:
                break
            if node.op is P.Transpose and x.node.op is P.Transpose:
                perm = [node.attrs["perm"][axis] for axis in perm or range(x.ndim)]
            elif node.op not in (P.Identity, P.Fused) and (perm or node.op.kind != "reshape"):
                break
            earlier = P.fused_result(earlier) if node.op is P.Fused else node.inputs[0]
            trip.append(earlier)
            if perm == sorted(perm) if perm else earlier.dims == x.dims:
                return trip
        return []

    def source(self, x: Tensor, *through: Wanted) -> Tensor:
        """The first Tensor that has the elements of x, also before steps of these primitives."""
        *_, first = self.trail(x, through)
        return first

    def node(self, x: Tensor, *wanted: Wanted) -> Node | None:
        """The node that computes x, if it applies one of these primitives."""
        for each in self.trail(x):
            op = each.node.op
            if (op in wanted or op.kind in wanted) and each not in self._barrier:
                return each.node
        return None

    def operands(self, x: Tensor, *wanted: Wanted) -> Tensors:
        """The inputs of that node, or nothing if there is none."""
        node = self.node(x, *wanted)
        return node.inputs if node else ()

    def either_way(self, x: Tensor, op: Primitive) -> list[Tensors]:
        """Both orders of the two operands of a commutative node, or nothing if there is none."""
        pair = self.operands(x, op)
        return [pair, pair[::-1]] if len(pair) == 2 else []


_PLAIN = Matcher()
source, node_of, operands = _PLAIN.source, _PLAIN.node, _PLAIN.operands
either_way = _PLAIN.either_way


def is_scalar(x: Tensor) -> bool:
    return x.has_rank and x.size == 1


def constant(x: Tensor) -> Any:
    """The number that fills x, or None. A float weight is no constant, since it may be trained."""
    value = x.value
    if value is None and x.node.op is P.Expand:
        value = x.node.inputs[0].value
    if value is None or not value.size or value.dtype == object:
        return None
    first = value.flat[0]
    return first if value.size == 1 or (value == first).all() else None


def is_kink(condition: Tensor) -> bool:
    return source(condition, *VIEWS).node.op is P.Kink


def guarded_softmax(node: Node) -> Node | None:
    """The Softmax p, if the node is `where(isnan(p), c, p)`.

    PyTorch writes attention so, with c = 0, for the rows in which every key is masked.
    """
    tested = operands(node.inputs[0], P.IsNaN) if node.op is P.Where else ()
    if not tested or source(tested[0], "alias", "reshape") is not source(
        node.inputs[2], "alias", "reshape"
    ):
        return None
    return node_of(source(tested[0], P.Residual, "reshape"), P.Softmax)
