"""Let an item go through a body that it would have skipped, without failing or hanging there.

Under `vmap`, all items compute a branch or a step together, and `where` drops the results of those
that did not ask for it. Their floats can do no harm. But an index may be out of range, as `i` is
after `while i < n`, an integer divisor may be 0, and an inner loop may never end.
"""

from collections.abc import Iterable, Sequence

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import is_float, is_integer
from ....builder.ir.interpreter import Env, Interpreter
from ....builder.ir.node import Node, Tensors, reapply
from ....builder.ir.tensor import Tensor
from ...analysis.activity import value_inputs
from ...transforms.batch import Ragged


class _Idling(Interpreter):
    def __init__(self, is_running: Tensor, mapped: Iterable[Tensor]) -> None:
        self._is_running, self._mapped = is_running, set(mapped)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        op, operands = node.op, [env.get(operand, operand) for operand in node.inputs]
        if not self._mapped.isdisjoint(value_inputs(node)):
            self._mapped.update(node.outputs, P.LoopParts(node).state if op is P.Loop else ())
            if op is P.If and node.inputs[0] in self._mapped:
                # An idle item may enter a branch alone, so not even a shared index is safe there.
                self._mapped.update(x for x in node.inputs if is_integer(x.dtype))
            for position, harmless in self._risks(node).items():
                operands[position] = ops.where(self._is_running, operands[position], harmless)
        return reapply(node, operands)

    def _risks(self, node: Node) -> dict[int, int]:
        """For the position of each operand that can make the node fail, a value that cannot."""
        op, is_mapped = node.op, [operand in self._mapped for operand in node.inputs]
        if op is P.Loop:
            is_shared = P.is_counted(node.inputs[1], node.attrs["body"]) and not is_mapped[0]
            return {} if is_shared else {0: 0}
        if op.kind in ("gather", "scatter") and is_mapped[1]:
            return {1: 0}
        if op in (P.Div, P.Mod, P.Pow) and is_integer(node.inputs[1].dtype) and is_mapped[1]:
            return {1: 1}
        if op is P.Onnx and any(not is_float(x.dtype) and x in self._mapped for x in node.inputs):
            raise Ragged
        return {}


def inline_idling(
    body: P.Body, args: Sequence[Tensor], is_running: Tensor, mapped: Iterable[Tensor]
) -> Tensors:
    """The body's results on `args`, which may be anything where `is_running` is false.

    `mapped` are the parameters and captures that differ from item to item. Raises Ragged if no
    operand is known to be harmless for some node.
    """
    env = dict(zip(body.params, args, strict=True))
    _Idling(is_running, mapped).run_body(body, env)
    return tuple(env.get(result, result) for result in body.results)
