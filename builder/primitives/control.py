"""If and Loop, whose bodies are closed graphs with explicit captures.

A body is traced by calling a function on placeholders. Every outer Tensor that it uses becomes a
*capture*, that is an operand of the If or Loop node, so walks and transforms need no special case
to find it. A Loop also returns its *history*, the state at each step, which reverse mode needs and
export drops if nothing does.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from onnx import TypeProto

from ..dtypes import CONTAINER, INT64
from ..errors import DTypeError, ModelError
from ..files.storage import ArrayStorage
from ..ir import sizes
from ..ir.interpreter import Interpreter
from ..ir.node import (
    Fresh,
    Node,
    Primitive,
    Signature,
    Tensors,
    differentiable_inputs,
    next_serial,
    scope,
)
from ..ir.tensor import Tensor, UnknownShape
from ..ir.values import dims_tensor, elements
from ..ir.walk import ancestors
from ..limits import MAX_NESTING
from .foreign import Onnx, without_sizes
from .layout import Assume
from .leaves import Constant, Input, Weight, placeholder

_T = TypeVar("_T")


def is_outer(tensor: Tensor, start: int) -> bool:
    """Whether it comes from outside the body whose tracing began at the serial number `start`."""
    return tensor.node.serial < start or tensor.node.op is Input or tensor.node.op is Weight


class Body:
    """The nodes between `params` and `results`. All else that they read is in `captures`.

    A node belongs to the body if it was made while the body was traced, whether or not it depends
    on a parameter. So nothing is ever hoisted out of a branch.
    """

    def __init__(self, start: int, params: Tensors, results: Tensors) -> None:
        self.start, self.params, self.results = start, params, results
        self._params = frozenset(params)
        self.nodes = ancestors(results, self)
        read = [*(operand for node in self.nodes for operand in node.inputs), *results]
        self.captures = tuple(dict.fromkeys(t for t in read if self._is_outer(t)))

    @functools.cached_property
    def useful(self) -> frozenset[Tensor]:
        """The tensors from which a derivative can reach a result."""
        nodes = ancestors(self.results, self, differentiable_inputs)
        return frozenset(
            [*self.results, *(t for node in nodes for t in differentiable_inputs(node))]
        )

    def _is_outer(self, tensor: Tensor) -> bool:
        return is_outer(tensor, self.start)

    def __contains__(self, tensor: object) -> bool:
        """Whether a walk from the results ends at `tensor`."""
        return isinstance(tensor, Tensor) and (tensor in self._params or self._is_outer(tensor))

    def inline(
        self, args: Sequence[Tensor], captures: dict[Tensor, Tensor] | None = None
    ) -> Tensors:
        """Build the body again where we stand, on `args` and any replaced tensors."""
        env = {**(captures or {}), **dict(zip(self.params, args, strict=True))}
        (scope.interpreter or Interpreter()).run_body(self, env)
        return tuple(env.get(result, result) for result in self.results)

    def outer_dims(self, tensor: Tensor) -> Any:
        """The dims of `tensor` as seen from outside: None for what only the body can tell."""
        dims = tensor.dims
        if isinstance(dims, UnknownShape):
            if tensor.dtype == CONTAINER:
                return dims.declared
            return dims if self._is_outer(dims.tensor) else None
        return tuple(
            size if all(self._is_outer(leaf.tensor) for leaf in sizes.leaves_of([size])) else None
            for size in dims
        )


def trace(function: Callable[..., Sequence[Tensor]], *params: tuple[Tensor, Any, Any]) -> Body:
    """Run `function` on new placeholders, each given as (a Tensor of its graph, dtype, dims)."""
    if len(scope.traces) >= MAX_NESTING:
        raise ModelError(
            f"subgraphs are nested more than {MAX_NESTING} deep, which is the limit. Merge some "
            "loops, or choose with og.where in place of og.cond."
        )
    start = next_serial()
    placeholders = tuple(placeholder(*param) for param in params)
    scope.traces += ({},)
    try:
        return Body(start, placeholders, tuple(function(*placeholders)))
    finally:
        scope.traces = scope.traces[:-1]


def _common_dims(a: Any, b: Any) -> Any:
    if isinstance(a, TypeProto):
        b = b.declared if isinstance(b, UnknownShape) else b
        return a if a == b else without_sizes(a, keep_rank=False)
    if not isinstance(a, tuple) or not isinstance(b, tuple):
        return a if a is b else None
    if len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def _if_signature(*inputs: Tensor, branches: tuple[Body, Body]) -> list[Signature]:
    then, otherwise = branches
    dtypes = [[result.dtype for result in branch.results] for branch in branches]
    if dtypes[0] != dtypes[1]:
        shown = [", ".join(map(str, each)) for each in dtypes]
        raise DTypeError(
            f"one branch gives ({shown[0]}) and the other ({shown[1]}). Both must return as many "
            "values, of the same dtypes. Convert with astype."
        )
    return [
        (a.dtype, _common_dims(then.outer_dims(a), otherwise.outer_dims(b)))
        for a, b in zip(then.results, otherwise.results, strict=True)
    ]


def _rebind_if(node: Node, inputs: Tensors) -> Tensors:
    captures = dict(zip(node.inputs[1:], inputs[1:], strict=True))
    then, otherwise = node.attrs["branches"]
    return branch(
        inputs[0], lambda: then.inline((), captures), lambda: otherwise.inline((), captures)
    )


def _if_differentiable(node: Node) -> list[Tensor]:
    then, otherwise = node.attrs["branches"]
    return [t for t in node.inputs[1:] if t in then.useful or t in otherwise.useful]


# If(condition, *captures)
If = Primitive(
    "If",
    _if_signature,
    differentiable=_if_differentiable,
    rebind=_rebind_if,
    linear=True,
    multiple_results=True,
)


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> Tensors:
    branches = trace(then), trace(otherwise)
    captures = dict.fromkeys(branches[0].captures + branches[1].captures)
    return If.bind((condition, *captures), {"branches": branches})


class LoopInputs(NamedTuple, Generic[_T]):
    """Something for each input of a Loop, such as its tangent."""

    limit: _T
    go: _T
    initial: Sequence[_T]
    captures: Sequence[_T]

    def flat(self) -> list[_T]:
        return [self.limit, self.go, *self.initial, *self.captures]


class LoopOutputs(NamedTuple, Generic[_T]):
    """Something for each output of a Loop.

    The history is the state as each step found it. Derivatives read it; export drops the outputs
    that nothing reads.
    """

    steps: _T
    final: Sequence[_T]
    stacked: Sequence[_T]
    history: Sequence[_T]

    def flat(self) -> list[_T]:
        return [self.steps, *self.final, *self.stacked, *self.history]


class LoopParts:
    """A Loop node's tensors by role. The body maps (step, *state) to (go on, *state, *rows)."""

    def __init__(self, node: Node) -> None:
        self.body: Body = node.attrs["body"]
        self.state = self.body.params[1:]
        self.next_state, self.rows = self.results(self.body.results)
        self.limit, self.go, self.initial, self.captures = self.inputs(node.inputs)
        self.steps, self.final, self.stacked, self.history = self.outputs(node.outputs)
        # For each state, its dims with None where they change from step to step.
        self.invariants = [self.body.outer_dims(state) for state in self.state]

    def inputs(self, each: Sequence[_T]) -> LoopInputs[_T]:
        end = 2 + len(self.state)
        return LoopInputs(each[0], each[1], each[2:end], each[end:])

    def outputs(self, each: Sequence[_T]) -> LoopOutputs[_T]:
        start, end = 1 + len(self.state), len(self.body.results)
        return LoopOutputs(each[0], each[1:start], each[start:end], each[end:])

    def results(self, each: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        """Of something for each result of the body: that for the next state, and for the rows."""
        return each[1 : 1 + len(self.state)], each[1 + len(self.state) :]


def is_counted(go: Tensor, body: Body) -> bool:
    """Whether a loop always runs up to its limit."""
    return all(t.value is not None and t.value.all() for t in (go, body.results[0]))


def _loop_signature(limit: Tensor, go: Tensor, *inputs: Tensor, body: Body) -> list[Signature]:
    trips: Any = sizes.maximum(elements(limit)[0], 0) if is_counted(go, body) else Fresh()

    def stacked(tensor: Tensor) -> Signature:
        dims = body.outer_dims(tensor)
        return tensor.dtype, (trips, *dims) if isinstance(dims, tuple) else None

    def final(before: Tensor, after: Tensor) -> Signature:
        # A state may start as an optional and go on as what that holds.
        dims = body.outer_dims(after if before.dtype == CONTAINER else before)
        if isinstance(dims, TypeProto) and dims != body.outer_dims(before):
            dims = without_sizes(dims, keep_rank=False)
        return before.dtype, dims

    state = body.params[1:]
    return [
        (INT64, (trips,)),
        *map(final, state, body.results[1:]),
        *map(stacked, body.results[len(body.params) :]),
        *map(stacked, state),
    ]


def _rebind_loop(node: Node, inputs: Tensors) -> Tensors:
    parts = LoopParts(node)
    limit, go, initial, captured = parts.inputs(inputs)
    captures = dict(zip(parts.captures, captured, strict=True))
    invariants = list(map(invariant_dims, initial, parts.invariants))
    return loop(limit, go, initial, lambda *args: parts.body.inline(args, captures), invariants)


def invariant_dims(initial: Tensor, pattern: Any) -> Any:
    """The dims of `initial`, with None wherever `pattern` has it."""
    if isinstance(pattern, tuple) and initial.has_rank:
        return tuple(None if a is None else b for a, b in zip(pattern, initial.shape, strict=True))
    return initial.dims if isinstance(pattern, UnknownShape) else pattern


def _loop_differentiable(node: Node) -> list[Tensor]:
    body = node.attrs["body"]
    first_capture = 1 + len(body.params)
    captures = (capture for capture in node.inputs[first_capture:] if capture in body.useful)
    return [*node.inputs[2:first_capture], *captures]


# Loop(limit, go, *initial state, *captures); see LoopParts.
Loop = Primitive(
    "Loop",
    _loop_signature,
    differentiable=_loop_differentiable,
    rebind=_rebind_loop,
    linear=True,
    multiple_results=True,
)


def loop(
    limit: Tensor,
    go: Tensor,
    initial: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    invariants: Sequence[Any],
) -> Tensors:
    """All outputs of a Loop whose state is known to keep the dims given in `invariants`."""

    def restated(index: Tensor, *state: Tensor) -> list[Tensor]:
        results = list(step(index, *state))
        for slot, (before, kept) in enumerate(zip(state, invariants, strict=True), 1):
            after = results[slot]
            if isinstance(kept, tuple) and after.has_rank:
                pairs = zip(kept, after.shape, strict=True)
                kept = tuple(own if size is None else size for size, own in pairs)
            elif not isinstance(kept, UnknownShape):
                continue
            if after.dims != kept and before.dtype != CONTAINER:
                results[slot] = Assume(after, dims_tensor(kept))
        return results

    params = [(each, each.dtype, dims) for each, dims in zip(initial, invariants, strict=True)]
    body = trace(restated, (limit, INT64, ()), *params)
    return Loop.bind((limit, go, *initial, *body.captures), {"body": body})


def counted(
    limit: Tensor, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> Tensors:
    """All outputs of a Loop that runs `limit` steps from (index, *state) to (*state, *rows)."""
    go = Constant(storage=ArrayStorage(np.array(True)))
    return loop(limit, go, initial, lambda *args: [go, *step(*args)], [t.dims for t in initial])


def bodies_of(node: Node) -> tuple[Body, ...]:
    bodies: tuple[Body, ...] = node.attrs.get("branches", ())
    return (node.attrs["body"],) if "body" in node.attrs else bodies


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by all that is inside it."""
    for node in nodes:
        yield node
        for body in bodies_of(node) if node.op.multiple_results else ():
            yield from with_bodies(body.nodes)


def results_for(output: Tensor) -> list[Tensor]:
    """The tensors whose elements an output of an If or a Loop may hold."""
    node = output.node
    position = [each is output for each in node.outputs].index(True)
    if node.op is If:
        return [body.results[position] for body in node.attrs["branches"]]
    parts = LoopParts(node)
    states = [list(pair) for pair in zip(parts.initial, parts.next_state, strict=True)]
    rows = [[row] for row in parts.rows]
    return LoopOutputs([parts.body.params[0]], states, rows, states).flat()[position]


def draws_random(node: Node) -> bool:
    return any(each.op is Onnx and each.attrs["form"].is_random for each in with_bodies([node]))


@dataclass
class _Findings:
    """What tracing a loop's step has shown, by which the next trace of that step starts.

    A loop whose state changes shape is traced twice. If the loops inside it had to find out again
    each time, every level of nesting would double the work.
    """

    # The (position, axis) of each size of the state that changes.
    changing: set[tuple[int, int]] = field(default_factory=set)
    # The inner loops by their turn and their state's ranks, and how many this trace has met.
    inner: dict[Any, "_Findings"] = field(default_factory=dict)
    met: int = 0

    def of_next_loop(self, initial: Sequence[Tensor]) -> "_Findings":
        self.met += 1
        ranks = ((t.dtype, t.has_rank and t.ndim) for t in initial)
        return self.inner.setdefault((self.met, *ranks), _Findings())


_ENCLOSING = ContextVar[_Findings | None]("enclosing", default=None)


def trace_step(
    initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]], like: Tensor, ranked: bool
) -> Body | None:
    """The body of a loop, on a state that has only the dims which `step` provably keeps.

    With `ranked`, give up with None where a state changes its rank.
    """
    invariants: list[Any] = [
        t.dims.declared if isinstance(t.dims, UnknownShape) and t.dtype == CONTAINER else t.dims
        for t in initial
    ]
    findings = (_ENCLOSING.get() or _Findings()).of_next_loop(initial)
    for slot, axis in findings.changing:
        invariants[slot] = (*invariants[slot][:axis], None, *invariants[slot][axis + 1 :])
    while True:
        params = [(each, each.dtype, dims) for each, dims in zip(initial, invariants, strict=True)]
        findings.met, token = 0, _ENCLOSING.set(findings)
        try:
            body = trace(step, (like, INT64, ()), *params)
        finally:
            _ENCLOSING.reset(token)
        after = body.results[1 : 1 + len(initial)]
        if [t.dtype for t in after] != [t.dtype for t in initial]:
            raise DTypeError(
                f"a loop's state starts as {list(initial)} and becomes {list(after)}. Each step "
                "must return as many values as it takes, of the same dtypes."
            )
        narrowed = [_common_dims(dims, t.dims) for dims, t in zip(invariants, after, strict=True)]
        if narrowed == invariants:
            for slot, dims in enumerate(invariants):
                axes = enumerate(dims) if isinstance(dims, tuple) else ()
                findings.changing.update((slot, axis) for axis, size in axes if size is None)
            return body
        pairs = zip(initial, after, strict=True)
        if ranked and any(a.has_rank and b.has_rank and a.ndim != b.ndim for a, b in pairs):
            return None
        invariants = narrowed
