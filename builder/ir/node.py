"""Nodes, the primitives that make them, and the record of where each came from.

Calling a `Primitive` on Tensors runs its shape rule and makes a `Node`, as `bind` does in JAX.
Nodes are numbered as they are made, so sorting by number gives a topological order. There is no
list of a graph's nodes: a result's graph is whatever can be reached from it.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from onnx import TypeProto

from ..dtypes import Array, DType
from ..limits import MAX_FOLDED_ELEMENTS
from .sizes import Leaf, Size, is_static
from .tensor import Tensor, UnknownShape, graph_of

if TYPE_CHECKING:
    from .interpreter import Interpreter

Attrs: TypeAlias = Mapping[str, Any]
Tensors: TypeAlias = tuple[Tensor, ...]
# What a shape rule returns for one output: a dtype and the dims.
Signature: TypeAlias = tuple[DType, Any]
# For each axis of an operand, the axis of the result that it becomes, or None if it is worked on.
Kept: TypeAlias = list[int | None]

# What a primitive does with the elements of its first operand. Analyses ask for a kind, and so
# need no list of primitives.
Kind: TypeAlias = Literal[
    "leaf",  # It has no operand, and its value is not known while the graph is built.
    "alias",  # It gives the same elements in the same shape.
    "reshape",  # It gives them in the same order.
    "selection",  # It reorders, repeats or leaves out elements in a way that no value decides.
    "gather",  # It picks those that an index names.
    "placement",  # It puts them among zeros.
    "scatter",  # It adds them into zeros where an index says.
    "scaling",  # It multiplies each by a factor, so that 0 stays 0.
    "reduction",  # It forms weighted sums of them along some axes.
    "sum",  # It adds, joins or chooses among several operands, and is linear in all together.
    "product",  # It is linear in each of two operands.
    "step",  # It is constant between its jumps.
]

# Even, which leaves room for a Residual right after the node whose result it holds.
next_serial = itertools.count(step=2).__next__


class Origin:
    """Provenance: the forward node that a node stands for, or is a derivative of.

    It gives names and messages, and carries a few notes that must follow a node through every
    transform. Those can steer export or cause a refusal, but no derivative depends on them.
    """

    __slots__ = (
        "built_on",
        "decomposed",
        "forward",
        "name",
        "notes",
        "op",
        "order",
        "recomputes",
    )

    def __init__(self, op: str, name: str = "", order: int = 0, forward: Origin | None = None):
        self.op, self.name, self.order, self.forward = op, name, order, forward
        # Asks export to compute twice, and not to hold, this value or what this derivative reads.
        self.recomputes = False
        # The description and metadata that the file gave the node, as a serialized NodeProto.
        self.notes = b""
        # The domain and name of its ONNX operator, if that got its built-in derivative.
        self.decomposed: tuple[str, str] | None = None
        # The tensors whose values set shapes or axes in the call or the load that made the node.
        self.built_on: set[Tensor] | None = forward.built_on if forward else scope.values_read

    def derivative(self, order: int) -> Origin:
        return Origin(self.op, self.name, order, self.forward or self)


class _Scope(threading.local):
    origin: Origin | None = None
    values_read: set[Tensor] | None = None
    # The innermost interpreter that is running. Every node is built through it.
    interpreter: Interpreter | None = None
    # One entry for each body that is being traced, in which a rewriter keeps that body's nodes.
    traces: tuple[dict[Any, Tensors], ...] = ()


scope = _Scope()


@contextmanager
def originating(origin: Origin | None) -> Iterator[None]:
    """Attribute the nodes made in the block to `origin`; the block may move on to others."""
    outer, scope.origin = scope.origin, origin
    try:
        yield
    finally:
        scope.origin = outer


class Node:
    """One application of a primitive, immutable once built. Serials rise along every edge."""

    __slots__ = ("__weakref__", "attrs", "inputs", "op", "origin", "outputs", "serial")

    def __init__(self, op: Primitive, inputs: Tensors, attrs: Attrs, serial: int = 0) -> None:
        self.op, self.inputs, self.attrs = op, inputs, attrs
        self.origin = scope.origin or Origin(op.name)
        self.serial = serial or next_serial()
        self.outputs: Tensors = ()
        for operand in inputs:
            if operand.writable is not None:
                operand.writable.readers.append(weakref.ref(self))


class Fresh:
    """In the result of a shape rule: a new size, shared by the dims that hold the same object."""


@dataclass(eq=False, repr=False)
class Primitive:
    """An operation of the closed set that the transforms and export are defined on."""

    name: str
    # The shape rule, from `(*inputs, **attrs)` to a Signature.
    infer: Callable[..., Any]
    _: KW_ONLY
    kind: Kind | None = None
    # From (node, position of an operand). An elementwise primitive needs none.
    kept_axes: Callable[[Node, int], Kept] | None = None
    # The same operation on NumPy arrays, for inputs whose values are known.
    fold: Callable[..., Any] | None = None
    # Likewise, for object arrays that hold symbolic sizes. A result of None gives up.
    fold_sizes: Callable[..., Any] | None = None
    # The inputs in which it has a derivative. It depends on all of them.
    differentiable: slice | Callable[[Node], Sequence[Tensor]] | None = None
    # Applies a node to other inputs, where its attributes refer to the old ones.
    rebind: Callable[[Node, Tensors], Tensors] | None = None
    # `infer` gives a Signature for each output. Dims may hold None or Fresh for a new size, and
    # may themselves be None for an unknown rank or a TypeProto for a value that is no tensor.
    multiple_results: bool = False
    # Its value comes from outside, at run time.
    is_feed: bool = False
    elementwise: bool = False
    commutative: bool = False
    # It is linear in its differentiable inputs, together or one at a time, so it has a transpose.
    linear: bool = False
    # Each element of the result adds up many terms.
    summing: bool = False
    # It compares or rounds, so it has kinks or jumps, and no rounding error.
    piecewise: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Tensor, **attrs: Any) -> Tensor:
        return self.bind(inputs, attrs)[0]

    def bind(self, inputs: Sequence[Tensor], attrs: Attrs) -> Tensors:
        interpreter = scope.interpreter
        if interpreter is None:
            return self.build(tuple(inputs), attrs)
        return interpreter.build(self, tuple(inputs), attrs)

    def build(self, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Make the node as asked, with no rewriting."""
        graph, known, is_fed = None, True, False
        for operand in inputs:
            known = known and operand.value is not None
            is_fed = is_fed or operand.is_fed
            if operand.graph is not graph and operand.graph is not None:
                graph = operand.graph if graph is None else graph_of(inputs, self.name)
        signature = self.infer(*inputs, **attrs)
        node = Node(self, inputs, attrs)
        if self.multiple_results:
            fresh: dict[Fresh, Size] = {}
            node.outputs = tuple(
                Tensor(node, graph, dtype, (), is_fed or self.is_feed) for dtype, _ in signature
            )
            for output, (_, dims) in zip(node.outputs, signature, strict=True):
                output.dims = _close(output, dims, fresh)
        else:
            output = Tensor(node, graph, signature[0], signature[1], is_fed)
            node.outputs = (output,)
            if known and self.fold is not None:
                output.value = self._evaluate(output, inputs, attrs)
        return node.outputs

    def _evaluate(self, output: Tensor, inputs: Tensors, attrs: Attrs) -> Array | None:
        dims: Any = output.dims
        if not output.has_rank or not is_static(dims) or math.prod(dims) > MAX_FOLDED_ELEMENTS:
            return None
        if not inputs and self.fold:
            stored: Array | None = self.fold(**attrs)
            return stored
        arrays: list[Any] = [operand.value for operand in inputs]
        fold = self.fold_sizes if any(array.dtype == object for array in arrays) else self.fold
        with np.errstate(all="ignore"):
            result = fold(*arrays, **attrs) if fold else None
            if result is None:
                return None
            array = np.asarray(result)
            if array.dtype == object and any(isinstance(item, Size) for item in array.flat):
                return array
            return array.astype(output.dtype, copy=False)


def _close(output: Tensor, dims: Any, fresh: dict[Fresh, Size]) -> Any:
    if dims is None or isinstance(dims, TypeProto):
        return UnknownShape(output, dims)
    if isinstance(dims, UnknownShape):
        return dims
    closed = list(dims)
    for axis, size in enumerate(dims):
        if size is None or isinstance(size, Fresh):
            own = Leaf(output, axis, is_dim=True).size()
            closed[axis] = own if size is None else fresh.setdefault(size, own)
    return tuple(closed)


def differentiable_inputs(node: Node) -> Sequence[Tensor]:
    """The inputs through which a derivative reaches the node's outputs."""
    which = node.op.differentiable
    if which is None:
        return node.inputs
    return node.inputs[which] if isinstance(which, slice) else which(node)


def reapply(node: Node, inputs: Sequence[Tensor]) -> Tensors:
    """The node's operation on other inputs."""
    if node.op.rebind is not None:
        return node.op.rebind(node, tuple(inputs))
    return node.op.bind(inputs, node.attrs)
