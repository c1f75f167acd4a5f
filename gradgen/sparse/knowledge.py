"""What holds for all feeds and all float weights: sizes, and the values of indices and masks.

A sparsity pattern is only as sharp as this knowledge. With constant indices a gather selects
exactly those elements, and with unknown ones it may select any.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import BOOL, INT64, Array, is_float
from ...builder.ir import sizes
from ...builder.ir.node import Node
from ...builder.ir.sizes import Atom, Dim, Leaf, Shape
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import built_on, note_read
from ...builder.limits import MAX_FOLLOWED_STEPS, MAX_SPARSE_ENTRIES
from ...builder.match import VIEWS
from .evaluation import evaluate, is_reproducible, pooling_choices
from .patterns import Ints

# How far back, and over how many alternatives, an index that is chosen at run time is followed.
_DEEPEST_CHOICE, _MOST_CHOICES = 12, 256


class Knowledge:
    """Answers for the main graph, or for one run of a body. None means that only a run can tell."""

    def __init__(
        self,
        given: Mapping[Tensor, Array | None],
        body: P.Body | None = None,
        outer: Knowledge | None = None,
    ) -> None:
        self._given, self._body, self._outer = given, body, outer
        self._values: dict[Tensor, Array | None] = {}
        self._steps: dict[Node, int | None] = {}
        # Where tensors can be other than zero, with None for everywhere. See `rules.support`.
        self.supports: dict[Tensor, Array | None] = dict.fromkeys(given)
        # Whether an answer so far holds only for the given values, such as this step's number.
        self.has_read_given = False

    def inside(self, body: P.Body, *params: Array | None) -> Knowledge:
        return Knowledge(dict(itertools.zip_longest(body.params, params)), body, self)

    def owner(self, tensor: Tensor) -> Knowledge:
        """The scope in which the tensor is computed."""
        scope = self
        while scope._outer and scope._body and tensor in scope._body and tensor not in scope._given:
            scope = scope._outer
        return scope

    def shape(self, tensor: Tensor) -> Ints | None:
        return self.numbers(tensor.shape) if tensor.has_rank else None

    def extent(self, tensor: Tensor) -> Ints:
        """The shape of its pattern. Along an axis of unknown size, all elements share one set."""
        shape = self.shape(tensor)
        if shape is not None or not tensor.has_rank:
            return shape or ()
        return tuple((self.numbers((size,)) or (1,))[0] for size in tensor.shape)

    def numbers(self, dims: Shape) -> Ints | None:
        if not sizes.is_static(dims):
            known: dict[Atom, Dim] = {}
            for leaf in sizes.leaves_of(dims):
                number = self._leaf(leaf)
                if number is None:
                    return None
                known[leaf] = number
            dims = sizes.replace_atoms(dims, known)
        return tuple(map(int, dims))

    def _leaf(self, leaf: Leaf) -> int | None:
        tensor = leaf.tensor
        if leaf.is_dim and tensor.node.op is P.Loop and leaf.index == 0:
            parts = P.LoopParts(tensor.node)
            if tensor not in set(parts.final):
                return self.owner(tensor).steps(parts)
        array = self.value(tensor)
        if array is None:
            return None
        return array.shape[leaf.index] if leaf.is_dim else int(array.flat[leaf.index])

    def value(self, tensor: Tensor) -> Array | None:
        """The elements, if they are the same in every run."""
        scope = self.owner(tensor)
        pending = [tensor]
        while pending:
            if pending[-1] in scope._values:
                pending.pop()
            elif (operand := scope._settle(pending[-1])) is not None:
                pending.append(operand)
        return scope._values[tensor]

    def _settle(self, tensor: Tensor) -> Tensor | None:
        """Find the tensor's value, or return an operand whose value must be found first."""
        node, arrays = tensor.node, []
        is_plain = tensor.value is not None and tensor.value.dtype != object
        operands = () if is_plain or tensor in self._given else _evaluated_from(tensor)
        for operand in operands:
            if operand not in self._values and self.owner(operand) is self:
                return operand
            array = self.value(operand)
            if array is None:
                self._values[tensor] = None
                return None
            arrays.append(array)
        if tensor in self._given:
            found = self._given[tensor]
            self.has_read_given |= found is not None
        elif is_plain:
            found = tensor.value
        elif node.op is P.Fused or node.op is P.Surrogate:
            found = arrays[0]
        else:
            found = self._computed(tensor, arrays)
        if found is not None:
            note_read(tensor)
        self._values[tensor] = found
        return None

    def _computed(self, tensor: Tensor, arrays: Sequence[Array]) -> Array | None:
        node = tensor.node
        if node.op is P.Weight:
            # Of floats only a setting that the graph was built on, such as the scales of a Resize.
            is_known = tensor.dtype.kind in "iub" or tensor in built_on([node])
            return node.attrs["storage"].array() if is_known else None
        if node.op is P.Sizes:
            numbers = self.numbers(node.attrs["sizes"])
            shape = () if node.attrs["scalar"] else (-1,)
            return None if numbers is None else np.array(numbers, INT64).reshape(shape)
        if node.op is P.If:
            condition = self.value(node.inputs[0])
            if condition is None:
                return None
            body = node.attrs["branches"][not condition.all()]
            return self.inside(body).value(body.results[_position(tensor)])
        if node.op is P.Loop and not is_float(tensor.dtype):
            self._follow(P.LoopParts(node))
            return self._values.get(tensor)
        if not is_reproducible(node):
            return None
        if node.op is P.Onnx:
            return evaluate(node, arrays)
        known = self.shape(tensor)
        return (
            None
            if known is None or math.prod(known) > MAX_SPARSE_ENTRIES
            else evaluate(node, arrays)
        )

    def steps(self, parts: P.LoopParts) -> int | None:
        """How many steps a loop takes."""
        if P.is_counted(parts.go, parts.body):
            limit = self.value(parts.limit)
            return None if limit is None else max(int(limit.item()), 0)
        self._follow(parts)
        return self._steps[parts.steps.node]

    def _follow(self, parts: P.LoopParts) -> None:
        """Run the counters of a loop: those of its integers and truth values that are known."""
        node, body = parts.steps.node, parts.body
        if node in self._steps:
            return
        self._steps[node] = None

        def counters(scope: Knowledge, tensors: Sequence[Tensor]) -> list[Array | None]:
            return [None if is_float(t.dtype) else scope.value(t) for t in tensors]

        limit, go = self.value(parts.limit), self.value(parts.go)
        state = counters(self, parts.initial)
        records: list[list[Array | None]] = []
        while limit is not None and go is not None and go.all() and len(records) < limit.item():
            if len(records) == MAX_FOLLOWED_STEPS:
                return
            step = self.inside(body, np.array(len(records)), *state)
            records.append([*counters(step, parts.rows), *state])
            go, state = step.value(body.results[0]), counters(step, parts.next_state)
        if limit is None or go is None:
            return
        self._steps[node] = len(records)
        self._values.update(zip(parts.final, state, strict=True))
        for position, output in enumerate([*parts.stacked, *parts.history]):
            rows = [row for record in records if (row := record[position]) is not None]
            if len(rows) == len(records) and len({row.shape for row in rows}) == 1:
                self._values[output] = np.stack(rows)

    def choices(self, tensor: Tensor, depth: int = _DEEPEST_CHOICE) -> list[Array] | None:
        """Arrays among which each element of an index or a mask finds its value."""
        exact, shape = self.value(tensor), self.shape(tensor)
        if exact is not None or shape is None or is_float(tensor.dtype):
            return None if exact is None else [exact]
        found = self._choices_of(tensor, shape, depth - 1) if depth else None
        if tensor.dtype != BOOL:
            return found
        if found is None:
            return [np.broadcast_to(truth, shape) for truth in (False, True)]
        return [np.asarray(np.all(found, 0)), np.asarray(np.any(found, 0))]

    def _choices_of(self, tensor: Tensor, shape: Ints, depth: int) -> list[Array] | None:
        node = tensor.node
        if node.op is P.Onnx and node.attrs["form"].op_type == "MaxPool":
            image = self.shape(node.inputs[0])
            return None if image is None else pooling_choices(node.attrs["form"], image, shape)
        if node.op is P.Fused:
            return self.choices(_evaluated_from(tensor)[0], depth)
        if not (node.op.elementwise or node.op.kind in VIEWS) or not is_reproducible(node):
            return None
        options = []
        for position, operand in enumerate(node.inputs):
            is_free = node.op.elementwise or not position or node.op in (P.Take, P.TakeAlong)
            each = self.choices(operand, depth if is_free else 0)
            if each is None:
                return None
            options.append(each)
        count = math.prod(map(len, options))
        if count > _MOST_CHOICES or count * math.prod(shape) > MAX_SPARSE_ENTRIES:
            return None
        results = [evaluate(node, arrays) for arrays in itertools.product(*options)]
        found = [result for result in results if result is not None]
        return found if len(found) == count else None

    def may_be(self, condition: Tensor, truth: bool) -> Array | None:
        """Where the condition can have this truth value, with None for everywhere."""
        options = self.choices(condition)
        if options is None:
            return None
        mask = np.asarray(options[-1] if truth else ~options[0])
        return None if mask.all() else mask


def _position(tensor: Tensor) -> int:
    return [output is tensor for output in tensor.node.outputs].index(True)


def _evaluated_from(tensor: Tensor) -> Sequence[Tensor]:
    node = tensor.node
    if node.op is P.Fused:
        return [P.fused_result(tensor)]
    if node.op is P.Surrogate:
        return node.inputs[:1]
    return node.inputs if is_reproducible(node) else ()
