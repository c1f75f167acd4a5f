"""If, Loop and Scan."""

from onnx import GraphProto

from .. import ops
from .. import primitives as P
from ..node import Tensors
from ..tensor import Tensor
from ..values import known_array
from .registry import NodeInfo, importer


@importer("If", keep=False)
def _if(
    condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto, node: NodeInfo
) -> list[Tensor] | Tensors:
    known = known_array(condition)
    if known is not None:
        return node.call(then_branch if known.all() else else_branch, [])
    return P.branch(
        ops.as_condition(condition, "If"),
        lambda: node.call(then_branch, []),
        lambda: node.call(else_branch, []),
    )


@importer("Loop", keep=False)
def _loop(
    limit: Tensor | None = None,
    go: Tensor | None = None,
    *initial: Tensor,
    body: GraphProto,
    node: NodeInfo,
) -> Tensors:
    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        # A step runs only while the condition holds, so inside it is a constant.
        go_on, *results = node.call(body, [index, ops.constant(True), *state])
        return [ops.as_condition(go_on, "Loop"), *results]

    trips = ops.UNLIMITED if limit is None else limit
    final, stacked = ops.general_loop(trips, True if go is None else go, initial, step)
    return final + stacked


@importer("Scan", keep=False)
def _scan(
    *inputs: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
    node: NodeInfo,
) -> list[Tensor]:
    count = len(inputs) - num_scan_inputs

    def setting(values: tuple[int, ...], position: int) -> int:
        return values[position] if values else 0

    def step(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = node.call(body, [*state, *rows])
        return results[:count], results[count:]

    sequences = []
    for i, x in enumerate(inputs[count:]):
        x = ops.moveaxis(x, setting(scan_input_axes, i), 0)
        sequences.append(ops.flip(x, 0) if setting(scan_input_directions, i) else x)
    outputs: list[Tensor]
    outputs, stacked = ops.scan(step, list(inputs[:count]), sequences)
    for i, y in enumerate(stacked):
        y = ops.flip(y, 0) if setting(scan_output_directions, i) else y
        outputs.append(ops.moveaxis(y, 0, setting(scan_output_axes, i)))
    return outputs
