"""Stop elements that the function discards from turning its derivative into NaN.

In `where(x > 0, sqrt(x), 0)` at x = -1, the backward pass multiplies a cotangent of 0 by a
derivative of NaN. The answer should be 0. This pass runs on the finished derivative:

1. `support.py` finds a boolean mask of the elements that the graph's structure has not set to 0.
2. `ranges.py` tells whether the other factor of a product may be inf or NaN. If so, we call the
   product *tainted*: it is right inside the mask, and may hold anything outside it.
3. `where(mask, product, 0)` repairs it. Where is slow, so we put it off until just before an
   operation, such as a sum, that would mix the bad elements with the good ones.

Which zeros count depends on the factor. A pole of its own may be infinite where the function is
fine, so it is guarded against every structural zero. A factor that only inherits a NaN, from a feed
or through a matrix product, belongs to a function that is NaN as well unless that element is
*discarded*. Relu and a product with a mask discard no NaN, so they cost no guard there.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from ...builder import match, ops
from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.ir.interpreter import Env, Interpreter
from ...builder.ir.node import Node, originating, reapply
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ...builder.ir.walk import Older, ancestors
from ...builder.ranges import Ranges, range_of
from ..analysis.activity import active_in_loop, value_inputs
from ..registry import Tangent, Tangents
from .logic import Logic, Mask
from .support import Supports, has_selections, through_conv, varies

# The masks that a branch or a loop passes along: for each, its kind and the position of its value.
_Carried: TypeAlias = list[tuple[Supports, int]]
# Bounds for the derivative that is being built. See `with_unknown`.
_RANGES = ContextVar("ranges", default=range_of)


@contextmanager
def with_unknown(xs: Iterable[Tensor]) -> Iterator[None]:
    """Let no guard in the block count on the stored value of one of `xs`, which will be trained."""
    scalars = {x for x in xs if x.node.op is P.Weight and x.size == 1}
    token = _RANGES.set(Ranges(lambda weight: weight not in scalars) if scalars else range_of)
    try:
        yield
    finally:
        _RANGES.reset(token)


def _factors(node: Node) -> Iterator[tuple[int, int]]:
    """For a product, the positions of each operand that may hold zeros and of the factor to it."""
    op = node.op
    if op.kind == "product":
        yield from ((0, 1), (1, 0))
    elif op is P.Div:
        yield 0, 1
    elif op is P.Solve or op is P.Cofactors:
        yield from ((own, 0) for own in range(1, len(node.inputs)))


def _selected(mask: Mask, x: Tensor) -> Tensor:
    return x if mask is True else ops.assume_shape(ops.where(mask, x, 0), x.dims)


def _is_uniform(mask: Mask) -> bool:
    return isinstance(mask, bool) or mask.dims == ()


def _waits(node: Node, own: int, mask: Mask) -> bool:
    """Whether the result of a convolution or another product can be cleared as a whole."""
    return node.op.kind == "product" and own == (node.op is P.ConvKernel) and _is_uniform(mask)


class _Masking(Interpreter):
    def __init__(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], ranges: Ranges, is_forward: bool
    ) -> None:
        self._nodes = ancestors(outputs, Older(seeds))
        self._active, self._range, self._is_forward = set(seeds), ranges, is_forward
        logic = Logic()
        self._zeros, self._discarded = Supports(logic), Supports(logic, only_discarded=True)
        # Before any sum, a feed is also guarded against the zeros of Clip or of a Jacobian's seeds.
        self._near = Supports(logic, through_sums=False)
        # For each tainted tensor, the kind of mask that repairs it, and its repaired form.
        self._tainted: dict[Tensor, Supports] = {}
        self._repaired: dict[Tensor, Tensor] = {}
        env: Env = {}
        self.run(self._nodes, env)
        self.outputs = [self._cleared(env.get(output, output)) for output in outputs]

    @functools.cached_property
    def _readers(self) -> Counter[Tensor]:
        nodes = P.with_bodies(self._nodes)
        return Counter(x for node in nodes if node.op is not P.Sizes for x in node.inputs)

    def _cleared(self, x: Tensor) -> Tensor:
        if x in self._tainted and x not in self._repaired:
            supports = self._tainted[x]
            mask = condition = supports.mask(x)
            with originating(x.node.origin):
                if isinstance(mask, Tensor) and not self._discarded.is_sparse(x):
                    condition = P.Kink(mask)
                self._repaired[x] = _selected(condition, x)
            supports.state(self._repaired[x], mask)
        return self._repaired.get(x, x)

    def _repair_for(self, operands: Iterable[Tensor], *more: Supports) -> Supports | None:
        """The kind of mask that serves all of these. That of every zero includes the other."""
        kinds = [*more, *(self._tainted[x] for x in operands if x in self._tainted)]
        return self._zeros if self._zeros in kinds else next(iter(kinds), None)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if self._active.isdisjoint(value_inputs(node)):
            return super().visit(node, env)
        self._active.update(node.outputs)
        operands = [env.get(operand, operand) for operand in node.inputs]
        taint = self._repair_for(operands)
        if taint and node.op is P.ReduceSum and operands[0] not in self._repaired:
            operands = [self._summed_within_mask(operands[0], node.attrs["axes"], taint)]
        if taint and not self._keeps_apart(node, operands, taint):
            operands, taint = list(map(self._cleared, operands)), None
        if node.op is P.If or node.op is P.Loop:
            return self._control_flow(node, operands)
        if any(_factors(node)) and is_float(node.outputs[0].dtype):
            return [self._product(node, operands)]
        outputs = self._applied(node, operands)
        if taint:
            self._tainted[outputs[0]] = taint
        return outputs

    def _summed_within_mask(self, x: Tensor, axes: Sequence[int], supports: Supports) -> Tensor:
        """x summed along those axes on which its mask does not vary, so that less is to clear."""
        steady = tuple(axis for axis in axes if not varies(supports.mask(x), x.ndim, [axis]))
        if len(steady) in (0, len(axes)):
            return x
        partial = P.ReduceSum(x, axes=steady)
        self._tainted[partial] = supports
        return partial

    def _applied(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        is_same = all(new is old for new, old in zip(operands, node.inputs, strict=True))
        return node.outputs if is_same and not self.in_body else reapply(node, operands)

    def _keeps_apart(self, node: Node, operands: list[Tensor], supports: Supports) -> bool:
        """Whether the tainted elements reach only elements outside the result's support."""
        op, y = node.op, node.outputs[0]
        tainted = [position for position, x in enumerate(operands) if x in self._tainted]
        # One Where before a fork spares one in each of its ways. But a mask that is the same
        # everywhere can wait for the results, which are often far smaller.
        is_uniform = all(_is_uniform(supports.mask(operands[i])) for i in tainted)
        is_fork = not is_uniform and any(self._readers[node.inputs[i]] > 1 for i in tainted)
        if not is_float(y.dtype) or is_fork:
            return False
        if len(tainted) == 1 and _waits(node, tainted[0], supports.mask(operands[tainted[0]])):
            return True
        if op is P.Mul and len(tainted) == 1:
            # Clearing comes cheaper before a broadcast, if it will not be needed again after it.
            x, factor = operands[tainted[0]], operands[1 - tainted[0]]
            return x.dims == y.dims or not self._range(factor).finite
        if op is P.Mul or op is P.Concat or supports.selects(node):
            return True
        if op is P.Where:
            return any(supports.mask(side) is False for side in operands[1:])
        masks = [supports.mask(operand) for operand in operands[:2]]
        if op is P.Add or op is P.Sub:
            return masks[0] is masks[1]
        if op is P.MatMul:
            return not any(varies(masks[i], y.ndim, [-1 - i]) for i in tainted)
        if op is P.ReduceSum:
            return not varies(masks[0], y.ndim, node.attrs["axes"])
        moves = op.kind in ("alias", "scaling", "placement", *match.VIEWS)
        return moves and op is not P.Surrogate and tainted == [0]

    def _has_pole(self, node: Node, factor: Tensor) -> bool:
        bounds = self._range(factor)
        divides = node.op is P.Div and bounds.low <= 0 <= bounds.high
        return divides or bounds.has_pole or node.op is P.Solve

    def _inherits(self, node: Node, position: int, factor: Tensor) -> bool:
        """In forward mode, a zero tangent of such a value does not keep the result from NaN."""
        is_primal = not self._is_forward and node.inputs[position] not in self._active
        return is_primal and not self._range(factor).is_clean

    def _guard_for(self, node: Node, other: int, zeros: Tensor, factor: Tensor) -> Supports | None:
        if not self._zeros.is_sparse(zeros):
            return None
        if self._has_pole(node, factor):
            return self._zeros
        is_fed = self._range(factor).is_fed and node.inputs[other] not in self._active
        if is_fed and node.op.elementwise and self._near.is_sparse(zeros):
            return self._zeros
        if self._inherits(node, other, factor) and self._discarded.is_sparse(zeros):
            return self._discarded
        if is_fed and node.op is P.MatMul and self._near.is_sparse(zeros):
            # Relu's masks vary along both axes of a matrix, and leave no NaN out.
            is_by_lines = not varies(self._near.mask(zeros), node.outputs[0].ndim, [-1 - other])
            return self._zeros if is_by_lines else None
        return None

    def _product(self, node: Node, operands: list[Tensor]) -> Tensor:
        given, guards = list(operands), []
        for own, other in _factors(node):
            supports = self._guard_for(node, other, given[own], given[other])
            mask = True if supports is None else supports.mask(given[own])
            if supports is None or mask is True:
                continue
            if node.op.kind == "product" and node.op.summing and not _waits(node, own, mask):
                read, is_enough = _read_by(node, own, mask, supports)
                operands[other] = _selected(read, given[other])
                if is_enough:
                    continue
            guards.append(supports)
        (y,) = self._applied(node, operands)
        supports = self._repair_for(given, *guards)
        if supports is not None:
            if node.op.elementwise and supports.mask(y) is not True:
                y = self._without_selection(y, supports)
            elif node.op is P.ConvKernel:
                supports.state(y, supports.mask(given[1]))
            self._tainted[y] = supports
        return y

    def _without_selection(self, y: Tensor, supports: Supports) -> Tensor:
        """A tainted product need not have had its operand cleared."""
        operands = list(y.node.inputs)
        for position, x in enumerate(operands[: 1 if y.node.op is P.Div else 2]):
            sides = x.node.inputs[1:] if supports.selects(x.node) else ()
            kept = [side for side in sides if match.constant(side) != 0]
            operands[position] = kept[0] if len(kept) == 1 else x
        if all(new is old for new, old in zip(operands, y.node.inputs, strict=True)):
            return y
        product = y.node.op(*operands)
        product = product if product.dims == y.dims else P.Expand(product, shape_of(y))
        for each in (self._zeros, self._discarded):
            each.state(product, each.mask(y))
        return product

    @functools.cached_property
    def _carried_kinds(self) -> list[Supports]:
        """The kinds of mask that some product will ask for."""
        pairs = [(node, i) for node in P.with_bodies(self._nodes) for _, i in _factors(node)]
        return [
            *[self._zeros] * any(self._has_pole(node, node.inputs[i]) for node, i in pairs),
            *[self._discarded] * any(self._inherits(node, i, node.inputs[i]) for node, i in pairs),
        ]

    def _control_flow(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        """Build the node again, with the masks of its results among its results if need be."""
        for supports in (self._zeros, self._discarded, self._near):
            # Built in a body, the mask of a capture would be computed in every step.
            for operand in operands:
                supports.mask(operand)
        flags = {each: each.sparse_outputs(node, operands) for each in self._carried_kinds}
        return (
            self._if(node, operands, flags)
            if node.op is P.If
            else self._loop(node, operands, flags)
        )

    def _masks(self, values: Sequence[Tensor], carried: _Carried) -> list[Tensor]:
        masks = ((supports.mask(values[i]), values[i]) for supports, i in carried)
        return [P.Expand(ops.as_tensor(mask), shape_of(like)) for mask, like in masks]

    def _unpacked(self, packed: Sequence[Tensor], carried: _Carried) -> Sequence[Tensor]:
        """Values without the masks that follow them, which now count as theirs."""
        count = len(packed) - len(carried)
        for (supports, i), mask in zip(carried, packed[count:], strict=True):
            supports.state(packed[i], mask)
            if (self._zeros, i) not in carried:
                self._zeros.state(packed[i], mask)
        return packed[:count]

    def _if(
        self, node: Node, operands: list[Tensor], flags: dict[Supports, list[bool]]
    ) -> Sequence[Tensor]:
        captures = dict(zip(node.inputs[1:], operands[1:], strict=True))
        fixed = [y.has_rank for y in node.outputs]
        carried = [
            (s, i) for s, own in flags.items() for i, ok in enumerate(fixed) if ok and own[i]
        ]

        def results_of(body: P.Body) -> list[Tensor]:
            results = list(map(self._cleared, body.inline((), captures)))
            return [*results, *self._masks(results, carried)]

        then, otherwise = node.attrs["branches"]
        found = P.branch(operands[0], lambda: results_of(then), lambda: results_of(otherwise))
        return self._unpacked(found, carried)

    def _loop(
        self, node: Node, operands: list[Tensor], flags: dict[Supports, list[bool]]
    ) -> Sequence[Tensor]:
        parts = P.LoopParts(node)
        limit, go, initial, captured = parts.inputs(operands)
        captures = dict(zip(parts.captures, captured, strict=True))
        active = active_in_loop(parts, self._active, value_inputs)
        self._active.update(t for t, flag in zip(parts.state, active.final, strict=True) if flag)

        def carried(tensors: Sequence[Tensor], role: str) -> _Carried:
            shapes = map(parts.body.outer_dims, tensors)
            fixed = [isinstance(shape, tuple) and None not in shape for shape in shapes]
            return [
                (supports, i)
                for supports, own in flags.items()
                for i, is_sparse in enumerate(getattr(parts.outputs(own), role))
                if is_sparse and fixed[i] and getattr(active, role)[i]
            ]

        states, rows = carried(parts.state, "final"), carried(parts.rows, "stacked")

        # A state that starts with no zeros often never gets any, as where one side of a Where
        # makes up for the other. Only building the step tells. Nested trials would multiply.
        is_innermost = not any(each.op is P.Loop for each in P.with_bodies(parts.body.nodes))
        dense = [(s, i) for s, i in states if is_innermost and s.mask(initial[i]) is True]
        states, gaps = [each for each in states if each not in dense], _Carried()

        def step(index: Tensor, *state: Tensor) -> list[Tensor]:
            values = [index, *self._unpacked(state, states)]
            results = list(map(self._cleared, parts.body.inline(values, captures)))
            after, made = parts.results(results)
            gaps[:] = [(s, i) for s, i in dense if s.mask(after[i]) is not True]
            masks = self._masks(after, states), self._masks(made, rows)
            return [results[0], *after, *masks[0], *made, *masks[1]]

        while True:
            first = self._masks(initial, states)
            kept = [*map(P.invariant_dims, initial, parts.invariants), *(t.dims for t in first)]
            new = P.LoopParts(P.loop(limit, go, [*initial, *first], step, kept)[0].node)
            if not gaps:
                break
            states, dense = [*states, *gaps], [each for each in dense if each not in gaps]
        final, history = self._unpacked(new.final, states), self._unpacked(new.history, states)
        return P.LoopOutputs(new.steps, final, self._unpacked(new.stacked, rows), history).flat()


def _read_by(node: Node, own: int, mask: Mask, supports: Supports) -> tuple[Mask, bool]:
    """The elements of a contraction's other operand that meet the support of operand `own`.

    Also, whether clearing all the others is enough to leave the result untainted.
    """
    other, y = node.inputs[1 - own], node.outputs[0]
    if node.op is P.ConvKernel:
        if not varies(mask, y.ndim, range(1, y.ndim)):
            return mask, True
        shapes = node.inputs[own].shape, y.shape, other.shape
        op = P.ConvInput if own else P.Conv
        return through_conv(op, mask, *shapes, node.attrs["window"]), True
    if node.op is not P.MatMul or isinstance(mask, bool):
        return node.op is not P.MatMul or mask, False
    shape = (1,) * (y.ndim - other.ndim) + other.shape
    shared = [*(axis for axis in range(y.ndim - 2) if shape[axis] != y.shape[axis]), own - 2]
    lines = ops.with_rank(ops.as_tensor(supports.along_any(mask, y.ndim, shared)), y.ndim)
    if lines.shape[-1 - own] == 1:
        # The product is then zero or not by whole rows, and is cleared as a whole.
        return True, False
    read = ops.reshape(lines.mT, lines.mT.shape[y.ndim - other.ndim :])
    return read, not varies(mask, y.ndim, shared)


def masked(outputs: Tangents, seeds: Sequence[Tensor], is_forward: bool = False) -> list[Tangent]:
    """The derivatives `outputs`, which were made from `seeds`, with guards added."""
    present = [output for output in outputs if output is not None]
    if not has_selections(present):
        return list(outputs)
    found = iter(_Masking(present, seeds, _RANGES.get(), is_forward).outputs)
    return [None if output is None else next(found) for output in outputs]
