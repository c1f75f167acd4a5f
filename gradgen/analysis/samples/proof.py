"""Following the samples from dx to dy, through branches and loops, and the verdict.

`batched=True` seeds all samples at once, which is right only if row i of the tangent `dy` depends
on row i of `dx` alone. The proof walks the linear graph between them, and gives each tangent a
state that says which sample its elements come from (`states.py`). A loop is walked until its states
stop changing. It ends in a proof, at a node that plainly mixes samples, or in a doubt, which
`batched="assumed"` lets pass.
"""

from collections.abc import Sequence

from ....builder import primitives as P
from ....builder.errors import Error
from ....builder.ir import sizes
from ....builder.ir.node import Node, differentiable_inputs
from ....builder.ir.sizes import Atom, Leaf
from ....builder.ir.tensor import Tensor
from ..activity import active_nodes
from .facts import Facts, as_line
from .rules import after
from .states import REORDERS, Lost, One, Rows, State, along, fitted, joined, simplified, worst

_ADVICE = "Leave batched out, for the full matrix over all samples."


class _Tracker:
    def __init__(self, dx: Tensor) -> None:
        self.facts = Facts(dx.shape[0])
        self.states: dict[Tensor, State] = {dx: along(dx.shape, 0)}

    def state(self, tensor: Tensor) -> State:
        return simplified(self.states.get(tensor), self.facts)

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            linear = set(differentiable_inputs(node))
            states = [self.state(t) if t in linear else None for t in node.inputs]
            results: Sequence[State]
            if all(state is None for state in states):
                results = [None] * len(node.outputs)
            elif node.op is P.If:
                results = self._branches(node)
            elif node.op is P.Loop:
                results = self._loop(node)
            elif node.op in (P.Fused, P.Surrogate):
                results = states[-len(node.outputs) :]
            else:
                results = [self._operator(node, states)] * len(node.outputs)
            self.states.update(zip(node.outputs, results, strict=True))

    def _operator(self, node: Node, states: list[State]) -> State:
        losses = [state for state in states if isinstance(state, Lost)]
        if not losses:
            return after(node, states, self.facts)
        lost = worst(losses)
        if lost.how == REORDERS and node.op.kind in ("gather", "scatter", "selection"):
            # This may put them back in order.
            axes = zip(self.facts.shape(node.inputs[0]), P.kept_axes(node), strict=True)
            if (self.facts.count, None) in axes:
                return Lost(lost.node)
        return lost

    def _as(self, target: Tensor, state: State) -> State:
        return fitted(state, self.facts.shape(target), self.facts) if target.has_rank else state

    def _branches(self, node: Node) -> list[State]:
        found = []
        for body in node.attrs["branches"]:
            self.follow(body.nodes)
            found.append(list(map(self._as, node.outputs, map(self.state, body.results))))
        return [joined(either, node, self.facts) for either in zip(*found, strict=True)]

    def _loop(self, node: Node) -> list[State]:
        parts = P.LoopParts(node)
        step = self.facts.counter(parts.body.params[0], parts.steps.shape[0])
        carried = list(map(self._as, parts.state, map(self.state, parts.initial)))
        while True:
            self.states.update(zip(parts.state, carried, strict=True))
            self.follow(parts.body.nodes)
            slots = zip(carried, parts.state, parts.next_state, strict=True)
            grown = [
                joined([old, self._carried(node, new, param, step)], node, self.facts)
                for old, param, new in slots
            ]
            if grown == carried:
                break
            carried = grown
        rows = zip([*parts.rows, *parts.state], [*parts.stacked, *parts.history], strict=True)
        return [
            None,
            *map(self._as, parts.final, carried),
            *(self._stacked(node, self.state(row), stack, step) for row, stack in rows),
        ]

    def _carried(self, loop: Node, result: Tensor, param: Tensor, step: Atom) -> State:
        state = self._as(param, self.state(result))
        if not _varies(state, loop, step):
            return state
        # A state with a row for each sample may be a buffer for the results.
        is_buffer = not param.has_rank or self.facts.count in self.facts.shape(param)
        is_plain = isinstance(state, One) and not is_buffer
        return Lost(loop, "carries a state from one sample to the next" if is_plain else None)

    def _stacked(self, loop: Node, state: State, stack: Tensor, step: Atom) -> State:
        if not isinstance(state, One | Rows):
            return state
        if not stack.has_rank:
            return Lost(loop)
        shape = self.facts.shape(stack)
        if isinstance(state, Rows):
            state = self._as(stack, state._replace(outer=shape[0] * state.outer))
        elif (line := as_line(state.sample, step)) and line[1]:
            state = along(shape, 0, *line)
        return Lost(loop) if _varies(state, loop, step) else state


def _varies(state: State, loop: Node, step: Atom) -> bool:
    """Whether a state is put in terms of what changes from step to step."""
    atoms = sizes.atoms_of(state) if isinstance(state, One | Rows) else []
    body = loop.attrs["body"]
    own = {*body.params, *(tensor for node in body.nodes for tensor in node.outputs)}
    return any(atom is step or (isinstance(atom, Leaf) and atom.tensor in own) for atom in atoms)


def _loss(dy: Tensor, dx: Tensor) -> Lost | None:
    tracker = _Tracker(dx)
    facts = tracker.facts
    # That y has a row for each sample is the caller's part.
    facts.learn(dy.shape[0], dx.shape[0])
    nodes, _ = active_nodes([dy], [dx])
    tracker.follow(nodes)
    state, shape = tracker.state(dy), facts.shape(dy)
    if state is None or isinstance(state, Lost):
        return state
    if state == along(shape, 0):
        return None
    if isinstance(state, Rows) and _is_in_order(state):
        is_plain = state.place(shape).is_pure
        return Lost(dy.node, "leaves them on another axis of y" if is_plain else None)
    last = [node for node in nodes if all(_is_in_order(tracker.state(t)) for t in node.inputs)]
    blamed = (
        n for n in reversed(last) if not all(map(_is_in_order, map(tracker.state, n.outputs)))
    )
    # A shift that is known only at run time may be none.
    is_plain = isinstance(state, One) or state.step != 1 or sizes.differ(state.first, 0)
    return Lost(next(blamed), REORDERS if is_plain else None)


def _is_in_order(state: State) -> bool:
    return state is None or (isinstance(state, Rows) and (state.first, state.step) == (0, 1))


def check_samples(y: Tensor, x: Tensor) -> None:
    """That y and x both have a sample axis, of sizes that may be equal."""
    if y.ndim == 0 or x.ndim == 0 or sizes.differ(y.shape[0], x.shape[0]):
        raise Error(
            f"batched=True needs the samples on axis 0 of both y and x, which are {y!r} and "
            f"{x!r}. {_ADVICE}"
        )


def check_independent(dy: Tensor, dx: Tensor, is_assumed: bool) -> None:
    """Prove that each row of dy comes from that row of dx. `is_assumed` lets a doubt pass."""
    lost = None if dx.shape[0] in (0, 1) or dx.size == 0 else _loss(dy, dx)
    if lost is None:
        return
    origin = lost.node.origin.forward or lost.node.origin
    culprit = origin.op + (f" (node {origin.name!r})" if origin.name else "")
    if lost.how is not None:
        raise Error(
            f"batched=True needs independent samples along axis 0, but {culprit} {lost.how}. "
            + _ADVICE
        )
    if not is_assumed:
        raise Error(
            f"batched=True cannot prove that {culprit} keeps the samples along axis 0 independent, "
            f"and the result would be wrong if they mix. {_ADVICE} If you know that they are "
            'independent, use batched="assumed" or --assume-independent.'
        )
