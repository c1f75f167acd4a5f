"""Computing Tensors with other values in place of some of those that they use.

This serves `og.substitute` and the call of a loaded model, which substitutes its inputs. A new
value may have other dynamic sizes than the old one, so the sizes that were derived from the old one
are replaced too.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from . import ops
from . import primitives as P
from .errors import DTypeError, Error
from .ir import sizes
from .ir.interpreter import Env, Interpreter
from .ir.node import Node
from .ir.sizes import Dim
from .ir.tensor import Tensor, graph_of
from .ir.trees import leaves, with_leaves
from .ir.values import SizeMap, built_on, known_array, shape_of, sizes_tensor
from .ir.walk import ancestors

_Tree = TypeVar("_Tree")


def check_not_bypassed(tensors: Iterable[Tensor], nodes: Iterable[Node], verb: str) -> None:
    skipped = {x: node.origin for node in nodes if node.op is P.Bypass for x in node.inputs}
    for tensor in tensors if skipped else ():
        if tensor in skipped:
            raise Error(
                f"{tensor!r} cannot {verb}: it is a step of a larger function, which ends in "
                f"{skipped[tensor].op}. An earlier derivative recognised that function and used "
                "its own formula, which skips this value. Include the value in that earlier call, "
                "as in og.grad(y, [x, value]), and go on from its result."
            )


def check_replaceable(tensors: Collection[Tensor], nodes: Sequence[Node], verb: str) -> None:
    check_not_bypassed(tensors, nodes, verb)
    settings, made = built_on(nodes), set(nodes)
    for tensor in tensors:
        if tensor.wide is not None and tensor.wide.node in made:
            raise ops.used_in_float64(tensor, verb)
        if tensor in settings:
            raise Error(
                f"{tensor!r} cannot {verb}: it sets a shape or an axis, and the graph was built "
                "on its value. Declare it as an input of the model instead."
            )


class Overriding(Interpreter):
    """Gives later nodes another value for some tensors. Their Residuals keep the computed one."""

    def __init__(self, overridden: Iterable[Tensor]) -> None:
        self._computed = {tensor: tensor for tensor in overridden}

    def override(self, old: Tensor, computed: Tensor, env: Env) -> Tensor:
        raise NotImplementedError

    def compute(self, node: Node, env: Env) -> Sequence[Tensor]:
        return super().visit(node, env)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if node.op is P.Residual and node.inputs[0] in self._computed:
            return [P.residual(self._computed[node.inputs[0]])]
        outputs = self.compute(node, env)
        if self._computed.keys().isdisjoint(node.outputs):
            return outputs
        pairs = list(zip(node.outputs, outputs, strict=True))
        self._computed.update(pair for pair in pairs if pair[0] in self._computed)
        return [
            self.override(old, new, env) if old in self._computed else new for old, new in pairs
        ]


class Substitution(Overriding):
    """Puts each value of `replacements` in the place of its key, in all that `outputs` read."""

    def __init__(self, outputs: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> None:
        super().__init__(replacements)
        self._replacements, self._sizes = replacements, SizeMap()
        self.nodes = ancestors(outputs)
        self._needed = set(self.nodes)
        # For each tensor, a bit for each replaced one that it is, or is computed from.
        self._sources = {old: 1 << i for i, old in enumerate(replacements)}
        if any(old.node.inputs for old in replacements):
            self._plan_cuts(outputs)
        self._unproven: dict[tuple[Dim, Dim], None] = {}
        self.env: Env = {}
        self.run(self.nodes, self.env)
        self.outputs = [self.env.get(output, output) for output in outputs]

    def checked_outputs(self) -> list[Tensor]:
        """`outputs`, each with the check of the new values' sizes.

        A derivative may count on those sizes without reading the values, as that of a + b does.
        """
        pairs = list(self._unproven)
        return [ops.requiring_equal(y, pairs) if pairs and y.has_rank else y for y in self.outputs]

    def _plan_cuts(self, outputs: Sequence[Tensor]) -> None:
        """Find what is still needed upstream of the intermediate values that are replaced."""
        olds, news = self._replacements, self._replacements.values()
        for node in ancestors([*outputs, *news]):
            bits = 0
            for operand in node.inputs:
                bits |= self._sources.get(operand, 0)
            self._sources.update((t, self._sources.get(t, 0) | bits) for t in node.outputs)
        after = ancestors(outputs, olds)
        roots = [*news, *(node.inputs[0] for node in after if node.op is P.Residual)]
        self._needed = {*after, *ancestors(roots)}
        # A size that only the part cut off gave is now read off the new value.
        read = {*ancestors(outputs, olds, _unless_sizes), *ancestors(roots)}
        for old, new in olds.items():
            if old.has_rank and new.has_rank and old.ndim == new.ndim and old.node not in read:
                for size, own in zip(old.shape, new.shape, strict=True):
                    defining = (leaf.tensor for leaf in sizes.leaves_of([size]))
                    if all(t.node not in read and t not in olds for t in defining):
                        self._sizes.learn(size, own)

    def compute(self, node: Node, env: Env) -> Sequence[Tensor]:
        if not self.in_body and node not in self._needed:
            return node.outputs
        if node.op is P.Sizes and self._sizes:
            return [sizes_tensor(self._sizes.apply(node.attrs["sizes"], env), node.attrs["scalar"])]
        if node.op is P.Input and node.outputs[0] not in self._replacements:
            # It may share a size with an input that was replaced.
            return [self._fitted(node.outputs[0], node.outputs[0], env)]
        if node.op is P.If and node.inputs[0] in env:
            # The other branch may not even fit the new sizes.
            truth = known_array(env[node.inputs[0]])
            if truth is not None:
                branch: P.Body = node.attrs["branches"][not truth.all()]
                return branch.inline((), {t: env[t] for t in branch.captures if t in env})
        return super().compute(node, env)

    def override(self, old: Tensor, computed: Tensor, env: Env) -> Tensor:
        new, upstream = self._replacements[old], 0
        for operand in old.node.inputs:
            upstream |= self._sources.get(operand, 0)
        if upstream:
            new = self._updated(new, old, computed, upstream, env)
        return self._fitted(new, old, env)

    def _updated(self, new: Tensor, old: Tensor, computed: Tensor, bits: int, env: Env) -> Tensor:
        """`new` after the replacements that lie upstream of `old`, which are those in `bits`."""
        inner = {old: computed}

        def follow(node: Node) -> list[Tensor]:
            return [operand for operand in node.inputs if not is_settled(operand)]

        def is_settled(t: Tensor) -> bool:
            sources = self._sources.get(t, 0)
            if t in env and not sources & ~bits:
                inner.setdefault(t, env[t])
            return t in inner or not sources & bits

        if not is_settled(new):
            Interpreter().run(ancestors([new], follow=follow), inner)
        return inner.get(new, new)

    def _fitted(self, new: Tensor, old: Tensor, env: Env) -> Tensor:
        """`new` in the shape that the users of `old` count on. A size of its own may change."""
        if not old.has_rank:
            return new
        if not new.has_rank:
            new = ops.given_rank(new, old.ndim)
        shape: Sequence[Dim] = old.shape
        if new.ndim == old.ndim:
            env[old] = new
            shape = self._sizes.apply(old.shape, env)
            del env[old]
            pairs = zip(new.shape, shape, strict=True)
            self._unproven.update(dict.fromkeys(pair for pair in pairs if pair[0] != pair[1]))
        return ops.checked_shape(new, tuple(shape), f"the value for {old!r}")

    def define(self, old: Tensor, new: Tensor, env: Env) -> None:
        env.setdefault(old, new)
        if new.name is None and new.node.origin is old.node.origin and old not in self._computed:
            new.name = old.name


def _unless_sizes(node: Node) -> Sequence[Tensor]:
    return () if node.op is P.Sizes else node.inputs


class _Call(Substitution):
    def is_affected(self, node: Node, env: Env) -> bool:
        return super().is_affected(node, env) or P.draws_random(node)


@ops.distinct
def call(outputs: Sequence[Tensor], arguments: Mapping[Tensor, Any]) -> list[Tensor]:
    """`outputs` on other inputs, with random numbers of their own."""
    given = {old: _in_dtype_of(old, value) for old, value in arguments.items()}
    graph_of(given.values(), "the model")
    return list(map(P.Identity, _Call(outputs, given).checked_outputs()))


@ops.distinct
def substitute(y: _Tree, replacements: Mapping[Tensor, Any]) -> _Tree:
    """Compute `y` again, with other values in place of some of those that it uses.

    Args:
        y: A Tensor, or a list or dict of them.
        replacements: Old value to new. An old one is any input, weight or intermediate value. A
            new one has its dtype and rank, and may depend on it: there the old value is the one
            computed after the replacements upstream of it.

    Returns:
        New Tensors, in the structure of `y`. The graph of `y` is unchanged.

    Example:
        >>> x = og.Graph().input("x", "float32", [])
        >>> h = x * x
        >>> held = og.substitute(h * x, {h: og.stop_gradient(h)})
        >>> float(og.Session({"dx": og.grad(held, x)}).run({"x": 3})["dx"])
        9.0
    """
    if not isinstance(replacements, Mapping):
        raise DTypeError("replacements must map Tensors to their new values, as in {old: new}.")
    outputs, checked = leaves(y, "y"), {}
    for old, new in replacements.items():
        if not isinstance(old, Tensor):
            raise DTypeError(
                f"only a Tensor can be replaced, not {old!r:.60}. To get a value of a loaded model "
                "by its name, use g[name]."
            )
        checked[old] = _in_dtype_of(old, new)
        if isinstance(new, int | float) and old.dims != ():
            checked[old] = P.Expand(checked[old], shape_of(old))
    check_replaceable(checked, ancestors(outputs), "be replaced")
    return with_leaves(y, map(P.Identity, Substitution(outputs, checked).checked_outputs()))


def _in_dtype_of(old: Tensor, value: Any) -> Tensor:
    new = ops.as_tensor(value, old.dtype)
    if new.dtype != old.dtype:
        raise DTypeError(
            f"the value for {old!r} is {new.dtype}, and must have the same dtype. Convert it with "
            "astype."
        )
    return new
