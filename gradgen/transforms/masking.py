"""Keeping 0 * inf out of a derivative where the zero stands for an element that nothing reads.

One pass over the finished derivative serves both modes. Where a structural zero meets a factor
that bounds cannot show finite, the product is tainted: it may hold anything outside its support.
It stays so while those elements keep to themselves, and one Where clears them before they mix.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.ir.interpreter import Env, Interpreter
from ...builder.ir.node import Node, originating, reapply
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ...builder.ir.walk import Older, ancestors
from ...builder.ranges import Doubt, range_of
from ..analysis.activity import active_in_loop, value_inputs
from ..registry import Tangent, Tangents, where_flagged
from .linearize import current_order
from .logic import Logic, Mask
from .support import MOVES, Supports, along_any, has_selections, through_conv, varies

_PRODUCTS = frozenset({P.Mul, P.Div, P.MatMul, P.Conv, P.ConvInput, P.ConvKernel})


def _is_pole(node: Node, position: int, operand: Tensor) -> bool:
    """Whether the product's factor from this operand may be inf or NaN, and not by inheritance."""
    bounds = range_of(operand)
    if node.op is P.Div and position == 1 and bounds.low <= 0 <= bounds.high:
        return True
    return not bounds.finite and not bounds.is_inherited


def _has_poles(nodes: Iterable[Node]) -> bool:
    return any(
        any(_is_pole(node, i, x) or range_of(x).is_inherited for i, x in enumerate(node.inputs[:2]))
        if node.op in _PRODUCTS
        else any(_has_poles(body.nodes) for body in P.bodies_of(node))
        for node in nodes
    )


def _readers(nodes: Sequence[Node]) -> Counter[Tensor]:
    counts = Counter(x for node in nodes if node.op is not P.Sizes for x in node.inputs)
    for body in (body for node in nodes if node.op.multiple_results for body in P.bodies_of(node)):
        counts.update(_readers(body.nodes))
    return counts


def _selected(mask: Mask, x: Tensor) -> Tensor:
    return x if mask is True else ops.assume_shape(ops.where(mask, x, 0), x.dims)


def _filled(mask: Mask, like: Tensor) -> Tensor:
    return P.Expand(ops.as_tensor(mask), shape_of(like))


class _Masking(Interpreter):
    def __init__(
        self, outputs: Sequence[Tensor], sources: Sequence[Tensor], is_forward: bool
    ) -> None:
        self._nodes = ancestors(outputs, Older(sources))
        self._active = set(sources)
        # Past order 1, doubting a Gaussian's stored exponent would guard most of a potential.
        trusted = Doubt.SPREAD_SETTING if current_order() > 1 else Doubt.NONE
        spread = Doubt.SPREAD_SETTING | Doubt.SPREAD_POLE
        self._guarded = Doubt.NONE if is_forward else spread & ~trusted
        logic = Logic()
        self._supports = Supports(True, logic, kinks=trusted)
        self._unread = Supports(True, logic, casts=False, kinks=spread)
        # A feed may hold NaN on purpose, as a missing label does, but counts as finite after a sum.
        self._near = Supports(False, logic)
        # Each tainted tensor, with its cleared form once that is built.
        self._tainted: dict[Tensor, Tensor | None] = {}
        env: Env = {}
        self.run(self._nodes, env)
        self.outputs = [self._cleared(env.get(output, output)) for output in outputs]

    @functools.cached_property
    def _readers(self) -> Counter[Tensor]:
        return _readers(self._nodes)

    def _state(self, x: Tensor, mask: Mask, like: Tensor | None = None) -> None:
        self._supports.state(x, mask)
        self._unread.state(x, mask if like is None or self._unread.is_sparse(like) else True)

    def _cleared(self, x: Tensor) -> Tensor:
        if x not in self._tainted:
            return x
        cleared = self._tainted[x]
        if cleared is None:
            mask = self._supports.mask(x)
            with originating(x.node.origin):
                cleared = self._tainted[x] = _selected(mask, x)
            self._state(cleared, mask, x)
        return cleared

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if self._active.isdisjoint(value_inputs(node)):
            return super().visit(node, env)
        self._active.update(node.outputs)
        operands = [env.get(operand, operand) for operand in node.inputs]
        passes = self._keeps_apart(node, operands)
        if not passes:
            operands = list(map(self._cleared, operands))
        if node.op is P.If or node.op is P.Loop:
            return self._control_flow(node, operands)
        if node.op in _PRODUCTS and is_float(node.outputs[0].dtype):
            return [self._product(node, operands)]
        outputs = self._applied(node, operands)
        if passes:
            self._tainted[outputs[0]] = None
        return outputs

    def _applied(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        is_same = all(new is old for new, old in zip(operands, node.inputs, strict=True))
        return node.outputs if is_same and not self.in_body else reapply(node, operands)

    def _keeps_apart(self, node: Node, operands: list[Tensor]) -> bool:
        """Whether tainted elements come in, and reach only those outside the result's support."""
        op, y = node.op, node.outputs[0]
        tainted = [position for position, x in enumerate(operands) if x in self._tainted]
        # One Where before a fork spares one in each of its ways.
        if (
            not tainted
            or not is_float(y.dtype)
            or any(self._readers[node.inputs[i]] > 1 for i in tainted)
        ):
            return False
        if op is P.Mul and len(tainted) == 1:
            # Clearing comes cheaper before a broadcast, if it will not be needed again after it.
            x, factor = operands[tainted[0]], operands[1 - tainted[0]]
            return x.dims == y.dims or not range_of(factor).finite
        if op in (P.Mul, P.Where, P.Concat):
            return True
        masks = [self._supports.mask(operand) for operand in operands[:2]]
        if op is P.Add or op is P.Sub:
            return masks[0] is masks[1]
        if op is P.MatMul:
            return not any(varies(masks[i], y.ndim, [-1 - i]) for i in tainted)
        if op is P.ReduceSum:
            return not varies(masks[0], y.ndim, node.attrs["axes"])
        return op in MOVES and op is not P.Surrogate and tainted == [0]

    def _product(self, node: Node, operands: list[Tensor]) -> Tensor:
        is_tainted, is_fed = any(operand in self._tainted for operand in operands), False
        given = list(operands)
        for own in (0,) if node.op is P.Div else (0, 1):
            zeros, factor = given[own], given[1 - own]
            if self._meets_infinity(node, own, zeros, factor):
                mask = self._supports.mask(zeros)
                is_tainted = is_tainted or mask is not True
            elif self._meets_feed(node, own, zeros, factor):
                mask = self._near.mask(zeros)
                # Relu's masks vary along both axes of a matrix, and leave no NaN out.
                if node.op is P.MatMul and varies(mask, node.outputs[0].ndim, [own - 2]):
                    continue
                is_fed = node.op.elementwise
            else:
                continue
            if not node.op.elementwise:
                operands[1 - own] = _selected(_read_by(node, own, mask), factor)
        (y,) = self._applied(node, operands)
        if is_tainted:
            mask = self._supports.mask(y)
            if node.op.elementwise and mask is not True:
                y, selected = _without_selection(y), y
                self._state(y, mask, selected)
            self._tainted[y] = None
        return _selected(self._near.mask(y), y) if is_fed and not is_tainted else y

    def _meets_infinity(self, node: Node, own: int, zeros: Tensor, factor: Tensor) -> bool:
        if not self._supports.is_sparse(zeros):
            return False
        if _is_pole(node, 1 - own, factor):
            return True
        # What a matrix product has spread is an inf in the function itself. It spoils the values
        # after it, and their tangents, unless a later operator leaves it out.
        return bool(range_of(factor).doubt & self._guarded) and self._unread.is_sparse(zeros)

    def _meets_feed(self, node: Node, own: int, zeros: Tensor, factor: Tensor) -> bool:
        if node.inputs[1 - own] in self._active or node.op in (P.Conv, P.ConvInput):
            return False
        return self._near.is_sparse(zeros) and range_of(factor).is_fed

    @functools.cached_property
    def _carries_masks(self) -> bool:
        return _has_poles(self._nodes)

    def _control_flow(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        """Build the node again, with the masks of its results among its results if need be."""
        for supports in (self._near, self._supports) if self._carries_masks else (self._near,):
            # Built in a body, the mask of a capture would be computed in every step.
            for operand in operands:
                supports.mask(operand)
        outputs, masks = self._if(node, operands) if node.op is P.If else self._loop(node, operands)
        for output, mask in zip(outputs, masks, strict=True):
            if mask is not None:
                self._state(output, mask)
        return outputs

    def _is_masked(self, tensor: Tensor, dims: object) -> bool:
        is_fixed = isinstance(dims, tuple) and None not in dims
        return self._carries_masks and is_fixed and is_float(tensor.dtype)

    def _masks_of(self, results: Iterable[Tensor], flags: Iterable[bool]) -> list[Tensor]:
        return [_filled(self._supports.mask(y), y) for y in compress(results, flags)]

    def _if(self, node: Node, operands: list[Tensor]) -> tuple[Sequence[Tensor], Tangents]:
        captures = dict(zip(node.inputs[1:], operands[1:], strict=True))
        flags = [y.has_rank and self._is_masked(y, y.dims) for y in node.outputs]

        def results_of(body: P.Body) -> list[Tensor]:
            results = list(map(self._cleared, body.inline((), captures)))
            return [*results, *self._masks_of(results, flags)]

        then, otherwise = node.attrs["branches"]
        found = P.branch(operands[0], lambda: results_of(then), lambda: results_of(otherwise))
        return found[: len(flags)], where_flagged(flags, found[len(flags) :])

    def _loop(self, node: Node, operands: list[Tensor]) -> tuple[Sequence[Tensor], Tangents]:
        parts = P.LoopParts(node)
        limit, go, initial, captured = parts.inputs(operands)
        captures, count = dict(zip(parts.captures, captured, strict=True)), len(initial)
        active = active_in_loop(parts, self._active, value_inputs)
        self._active.update(compress(parts.state, active.final))

        def flagged(tensors: Sequence[Tensor], among: Sequence[bool]) -> list[bool]:
            pairs = zip(tensors, among, strict=True)
            return [flag and self._is_masked(t, parts.body.outer_dims(t)) for t, flag in pairs]

        states, rows = flagged(parts.state, active.final), flagged(parts.rows, active.stacked)

        def step(index: Tensor, *state: Tensor) -> list[Tensor]:
            for value, mask in zip(compress(state, states), state[count:], strict=True):
                self._state(value, mask)
            results = list(map(self._cleared, parts.body.inline([index, *state[:count]], captures)))
            after, made = parts.results(results)
            return [
                results[0],
                *after,
                *self._masks_of(after, states),
                *made,
                *self._masks_of(made, rows),
            ]

        first = self._masks_of(initial, states)
        invariants = [*map(P.invariant_dims, initial, parts.invariants), *(t.dims for t in first)]
        new = P.LoopParts(P.loop(limit, go, [*initial, *first], step, invariants)[0].node)
        outputs = P.LoopOutputs(
            new.steps, new.final[:count], new.stacked[: len(rows)], new.history[:count]
        )
        masks = [*new.final[count:], *new.stacked[len(rows) :], *new.history[count:]]
        return outputs.flat(), where_flagged(
            P.LoopOutputs(False, states, rows, states).flat(), masks
        )


def _without_selection(y: Tensor) -> Tensor:
    """A tainted product need not have had its operand cleared."""
    operands = list(y.node.inputs)
    for position, x in enumerate(operands[: 1 if y.node.op is P.Div else 2]):
        sides = x.node.inputs[1:] if x.node.op is P.Where else ()
        kept = [t for t in sides if t.node.op is not P.Constant or t.value is None or t.value.any()]
        if len(kept) == 1:
            operands[position] = kept[0]
    product = y.node.op(*operands)
    return product if product.dims == y.dims else P.Expand(product, shape_of(y))


def _read_by(node: Node, own: int, mask: Mask) -> Mask:
    """The elements of a contraction's other operand that meet the support of operand `own`."""
    other, y = node.inputs[1 - own], node.outputs[0]
    if node.op is P.ConvKernel:
        shapes = node.inputs[own].shape, y.shape, other.shape
        return through_conv(P.ConvInput if own else P.Conv, mask, *shapes, node.attrs["window"])
    if node.op is not P.MatMul or isinstance(mask, bool):
        return node.op is not P.MatMul or mask
    shape = (1,) * (y.ndim - other.ndim) + other.shape
    shared = [axis for axis in range(y.ndim - 2) if shape[axis] != y.shape[axis]]
    lines = ops.with_rank(ops.as_tensor(along_any(mask, y.ndim, [*shared, own - 2])), y.ndim)
    if lines.shape[-1 - own] == 1:
        # The product is then zero or not by whole rows, and is cleared as a whole.
        return True
    return ops.reshape(lines.mT, lines.mT.shape[y.ndim - other.ndim :])


def masked(outputs: Tangents, sources: Sequence[Tensor], is_forward: bool = False) -> list[Tangent]:
    """The derivatives `outputs`, made from the seeds `sources`, with unread elements left out."""
    present = [output for output in outputs if output is not None]
    if not has_selections(present):
        return list(outputs)
    found = iter(_Masking(present, sources, is_forward).outputs)
    return [None if output is None else next(found) for output in outputs]
