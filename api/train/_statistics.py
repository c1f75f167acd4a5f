"""What training-mode BatchNormalization makes of its running statistics, also in loops.

In ONNX the new mean and variance are outputs of the node, which the loss does not use. This pass
finds them for the step to store. Inside an If or a Loop they are out of reach, so that node is
built again with them as further results or state. A layer that is called twice updates its
statistics twice, as in PyTorch.
"""

from collections.abc import Iterator, Mapping, Sequence

from ..builder import match, ops
from ..builder import primitives as P
from ..builder.ir.interpreter import Env, Interpreter
from ..builder.ir.node import Node
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors


def _updates(node: Node) -> Iterator[tuple[Tensor, int, float]]:
    """For each statistic that it updates: the old value, the new one's place, the momentum."""
    if node.op is P.Fused and (form := node.attrs["form"]).op_type == "BatchNormalization":
        olds = form.spread(node.inputs, form.inputs, None)[3:5]
        places = form.spread(range(len(node.outputs)), form.outputs, None)[1:3]
        momentum = form.attribute_values().get("momentum", 0.9)
        for old, place in zip(olds, places, strict=False):
            if place is not None:
                yield old, place, momentum


class _Tracking(Interpreter):
    """Builds each If and Loop that updates statistics again, with those among its results."""

    def __init__(self, loss: Tensor, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._owners = {weight: name for name, weight in weights.items()}
        # For each node on the way to the loss that updates statistics, their names.
        self._updated: dict[Node, list[str]] = {}
        self.names = self._find(ancestors([loss]))
        self.latest: dict[str, Tensor] = {}

    def _owner(self, tensor: Tensor) -> str | None:
        trail = match.Matcher().trail(tensor, [P.Cast, P.Assume])
        return next(filter(None, map(self._owners.get, trail)), None)

    def _find(self, nodes: Sequence[Node]) -> list[str]:
        found: list[str] = []
        # A derivative's loop computes the forward pass again, which must not count twice.
        for node in (node for node in nodes if node.origin.forward is None):
            names = []
            for old, place, _ in _updates(node):
                if name := self._owner(old):
                    names.append(self._owners.setdefault(node.outputs[place], name))
            if node.op is P.Loop:
                parts = P.LoopParts(node)
                for first, *later in zip(parts.initial, parts.state, parts.final, strict=True):
                    if name := self._owner(first):
                        self._owners.update(dict.fromkeys(later, name))
            for body in P.bodies_of(node):
                names += self._find(body.nodes)
            if names:
                self._updated[node] = list(dict.fromkeys(names))
                found += names
        return list(dict.fromkeys(found))

    def _current(self, names: Sequence[str]) -> list[Tensor]:
        return [self.latest.get(name, self._weights[name]) for name in names]

    def _inlined(
        self, body: P.Body, args: Sequence[Tensor], env: Env, start: Mapping[str, Tensor]
    ) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The results of a body, and what it makes of the statistics in `start`."""
        outer, self.latest = self.latest, {**self.latest, **start}
        results = body.inline(args, {t: env[t] for t in body.captures if t in env})
        statistics, self.latest = self._current(list(start)), outer
        return results, statistics

    def _branch(self, node: Node, env: Env, names: list[str]) -> Sequence[Tensor]:
        start = dict(zip(names, self._current(names), strict=True))

        def run(body: P.Body) -> list[Tensor]:
            results, statistics = self._inlined(body, (), env, start)
            return [*statistics, *results]

        then, otherwise = node.attrs["branches"]
        condition = env.get(node.inputs[0], node.inputs[0])
        outputs = P.branch(condition, lambda: run(then), lambda: run(otherwise))
        self.latest.update(zip(names, outputs, strict=False))
        return outputs[len(names) :]

    def _loop(self, node: Node, env: Env, names: list[str]) -> Sequence[Tensor]:
        parts, added, start = P.LoopParts(node), len(names), self._current(names)
        limit, go, initial, _ = parts.inputs([env.get(t, t) for t in node.inputs])

        def step(index: Tensor, *state: Tensor) -> list[Tensor]:
            own = dict(zip(names, state, strict=False))
            results, statistics = self._inlined(parts.body, (index, *state[added:]), env, own)
            return [results[0], *statistics, *results[1:]]

        kept = [*(t.dims for t in start), *map(P.invariant_dims, initial, parts.invariants)]
        new = P.LoopParts(P.loop(limit, go, [*start, *initial], step, kept)[0].node)
        self.latest.update(zip(names, new.final, strict=False))
        return [new.steps, *new.final[added:], *new.stacked, *new.history[added:]]

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if node not in self._updated:
            return super().visit(node, env)
        if P.bodies_of(node):
            rebuild = self._loop if node.op is P.Loop else self._branch
            return rebuild(node, env, self._updated[node])
        outputs = super().visit(node, env)
        for old, place, momentum in _updates(node):
            if name := self._owner(old):
                (latest,), new, read = self._current([name]), outputs[place], env.get(old, old)
                if match.source(read, P.Cast) is not match.source(latest, P.Cast):
                    # A layer that is called twice reads the stored value twice. Both batches count.
                    new = new + (ops.astype(latest, new.dtype) - read) * momentum
                self.latest[name] = ops.astype(new, latest.dtype)
        return outputs


def with_statistics(
    outputs: Sequence[Tensor], weights: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """`outputs`, of which the first is the loss, and by weight the statistics that it updates."""
    tracking, env = _Tracking(outputs[0], weights), Env()
    tracking.run(ancestors(outputs) if tracking.names else (), env)
    return [env.get(output, output) for output in outputs], tracking.latest
