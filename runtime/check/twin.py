"""The *twin* of a graph: a copy in float64, on which finite differences are sharp.

Only what depends on `x` is built again, and the rest is shared with the model. A shift is added to
each `x`, and the check moves `x` by feeding that. On the way the copy notes what the check must
allow for: kinks, random numbers, while loops, and operators that stay in a narrower dtype.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import BFLOAT16, FLOAT64, INT64, DType, is_float
from ...builder.ir.interpreter import Env
from ...builder.ir.node import Node, Tensors, next_serial, reapply
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import shape_of
from ...builder.ir.walk import ancestors
from ...builder.precision import Retyping, replaced_kernel, truncates
from .programs import Weights

# From an original and its new value to what takes the place of that value.
Disturb: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# Unlike NumPy's, it knows bfloat16.
float_info: Callable[[DType], Any] = ml_dtypes.finfo


def epsilon(dtype: DType) -> float:
    return float(float_info(dtype).eps)


def working_dtype(tensor: Tensor) -> DType:
    """A dtype that rounds about as much as the node that makes `tensor`."""
    kernel = replaced_kernel(tensor.node)
    # From level 2, MatMulNBits may round its activations to as few as 8 bits.
    is_coarse = kernel is not None and kernel.attribute_values().get("accuracy_level", 0) > 1
    dtype: DType = BFLOAT16 if is_coarse else tensor.dtype
    return dtype


class Twin(Retyping):
    """Builds in float64 all that depends on some tensors. The rest is shared with the original.

    Args:
        shifts: each of those tensors, with what to add to it, or None.
        patience: is fed the most steps that a while loop may take, and a factor for the results
            of one that takes them all. With x moved, or with errors, it might never end.
        frozen: tensors that are shared whatever they depend on.
    """

    is_final = True

    def __init__(
        self,
        outputs: Sequence[Tensor],
        shifts: Mapping[Tensor, Tensor | None],
        weights: Weights,
        patience: Tensor,
        frozen: Iterable[Tensor] = (),
        disturb: Disturb | None = None,
    ) -> None:
        super().__init__(FLOAT64, shifts)
        self._shifts, self._frozen, self._disturb = shifts, set(frozen), disturb
        self._weights, self._patience = weights, patience
        # The coarsest spacing of numbers in the original.
        self.own_epsilon = epsilon(FLOAT64)
        self.has_kinks = False
        self.has_while_loops = False
        self.overrides_derivatives = False
        # Whether two runs may differ.
        self.may_be_random = False
        # The computed values that it takes over in a narrower dtype.
        self.borrowed: dict[Tensor, None] = {}
        self._start = next_serial()
        env: Env = {}
        self.run(ancestors(outputs), env)
        self.outputs = [self.converted(env.get(output, output)) for output in outputs]
        # The coarsest that is left in the twin.
        self.epsilon = max(map(epsilon, [FLOAT64, *self.narrow_nodes(self.outputs).values()]))

    def converted(self, tensor: Tensor) -> Tensor:
        is_narrow = is_float(tensor.dtype) and tensor.dtype != FLOAT64 and tensor.has_rank
        if is_narrow and tensor.is_fed and tensor.node.inputs and tensor.node.serial < self._start:
            self.borrowed[tensor] = None
        is_fixed = tensor in self.settled and not tensor.is_fed
        stand_in = self._weights.in_float64(tensor) if is_fixed else None
        return super().converted(tensor) if stand_in is None else stand_in

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if self._frozen.isdisjoint(node.outputs):
            is_impure = node.op is P.Onnx and not node.attrs["form"].is_pure
            self.may_be_random |= is_impure or P.draws_random(node)
        outputs = super().visit(node, env)
        if outputs is node.outputs:
            return outputs
        self.settled.difference_update(node.outputs)
        return [self._finished(*pair) for pair in zip(node.outputs, outputs, strict=True)]

    def _finished(self, old: Tensor, new: Tensor) -> Tensor:
        if new is old or not is_float(old.dtype):
            return new
        self.own_epsilon = max(self.own_epsilon, epsilon(working_dtype(old)))
        return new if self._disturb is None else self._disturb(old, new)

    def is_affected(self, node: Node, env: Env) -> bool:
        if self.in_body:
            return True
        changed = [operand for operand in node.inputs if operand in env]
        if node.op is P.Sizes:
            # Sizes that are computed in floats must round as they do in the original.
            return any(not is_float(t.dtype) or env[t].dims != t.dims for t in changed)
        return bool(changed) and self._frozen.isdisjoint(node.outputs)

    def override(self, old: Tensor, computed: Tensor, env: Env) -> Tensor:
        value, shift = self.converted(computed), self._shifts[old]
        if shift is None:
            return P.Identity(value)
        return value + (shift if shift.dims == value.dims else P.Reshape(shift, shape_of(value)))

    def compute(self, node: Node, env: Env) -> Tensors:
        op = node.op
        if self.is_affected(node, env):
            if any(is_float(operand.dtype) for operand in node.inputs):
                self.has_kinks |= op.piecewise or op is P.Onnx or truncates(node)
            self.overrides_derivatives |= op in (P.StopGradient, P.Custom, P.Rounding)
            if op is P.Loop and not P.is_counted(node.inputs[1], node.attrs["body"]):
                return self._limited(node, env)
        return super().compute(node, env)

    def _limited(self, loop: Node, env: Env) -> Tensors:
        self.has_while_loops = True
        most, factor = ops.astype(self._patience[0], INT64), self._patience[1]
        limit, *others = (self.converted(env.get(each, each)) for each in loop.inputs)
        new = P.LoopParts(reapply(loop, [ops.minimum(limit, most), *others])[0].node)
        factor = ops.where(ops.as_tensor(new.steps.shape[0]) < most, 1, factor)
        final, stacked = (
            [t * factor if is_float(t.dtype) else t for t in each]
            for each in (new.final, new.stacked)
        )
        return tuple(P.LoopOutputs(new.steps, final, stacked, new.history).flat())
