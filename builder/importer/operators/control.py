"""If, Loop and Scan. A sequence crosses a branch or a step as the tensors that it holds.

The primitives differentiate only tensors, so a sequence is passed as its padded rows and their
lengths, and put together again on the other side. A body that only appends to a sequence would then
copy all its items in each step. Where the new items keep one shape, they become stacked outputs of
the loop instead.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from onnx import GraphProto, ValueInfoProto

from ... import ops
from ... import primitives as P
from ...files.marks import PLAIN_BRANCH, PROVEN_LOOP, Mark
from ...ir import sizes
from ...ir.node import Tensors
from ...ir.tensor import Tensor
from ...ir.values import known_array
from ...ops import Operand
from ..nodes import outer_names, subgraphs_of
from ..registry import NodeInfo, Unsupported, importer
from .sequence_forms import Listed, Stacked, as_sequence, items_of, joined

Step = Callable[..., Sequence[Tensor]]


def _flattened(values: Sequence[Tensor], ranks: Mapping[int, int]) -> list[Tensor]:
    """`values` with the sequence at each position in `ranks` replaced by its parts."""
    flat = []
    for slot, value in enumerate(values):
        items = items_of(value)
        if slot not in ranks:
            flat.append(value)
        elif items is None or items.rank not in (None, ranks[slot]):
            raise Unsupported("one of its sequences does not hold tensors of one known rank.")
        else:
            flat += items.stacked(ranks[slot]).parts()
    return flat


def _restored(flat: Iterable[Tensor], count: int, ranks: Container[int]) -> list[Tensor]:
    parts = iter(flat)
    return [
        as_sequence(Stacked.from_parts(parts)) if slot in ranks else next(parts)
        for slot in range(count)
    ]


def _common_ranks(first: Sequence[Tensor], second: Sequence[Tensor]) -> dict[int, int]:
    """For the positions at which both have a sequence of known contents, the rank of its items."""
    ranks = {}
    for slot, pair in enumerate(zip(first, second, strict=False)):
        found: set[int | None] = set()
        for items in map(items_of, pair):
            listed = items.items if isinstance(items, Listed) else ()
            if items is None or not all(item.has_rank for item in listed):
                break
            found.update([items.rank, *(item.ndim for item in listed)])
        else:
            known = [rank for rank in found if rank is not None]
            if len(known) == 1:
                ranks[slot] = known[0]
    return ranks


@importer("If", keep=False)
def _if(
    condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto, node: NodeInfo
) -> list[Tensor] | Tensors:
    if node.namespace.mark == Mark(PLAIN_BRANCH):
        return node.call(else_branch, [])
    known = known_array(condition)
    if known is not None:
        return node.call(then_branch if known.all() else else_branch, [])
    condition = ops.as_condition(condition, "If")
    outputs = P.branch(
        condition, lambda: node.call(then_branch, []), lambda: node.call(else_branch, [])
    )
    then, otherwise = outputs[0].node.attrs["branches"]
    ranks = _common_ranks(then.results, otherwise.results)
    if not ranks:
        return outputs
    flat = P.branch(
        condition,
        lambda: _flattened(node.call(then_branch, []), ranks),
        lambda: _flattened(node.call(else_branch, []), ranks),
    )
    return _restored(flat, len(outputs), ranks)


def _only_appends(body: GraphProto, slot: int) -> bool:
    """Whether all that the body does with a sequence of its state is to add items at the end."""
    name, last = body.input[2 + slot].name, body.output[1 + slot].name
    outputs = [output.name for output in body.output]
    for node in body.node:
        if any(name in outer_names(graph) for graph in subgraphs_of(node)):
            return False
        if name in node.input:
            extends = node.op_type in ("SequenceInsert", "Identity") and not any(node.input[2:])
            readers = sum(name in other.input for other in body.node)
            if not extends or readers > 1 or name in outputs:
                return False
            name = node.output[0]
    return name == last and outputs.count(name) == 1


def loop_with_sequences(
    limit: Operand, go: Operand, initial: Sequence[Tensor], step: Step, appended: Container[int]
) -> list[Tensor]:
    """The final state and the stacked rows of a loop whose state may hold sequences.

    `step` only adds to the end of those in `appended`. Their new items become rows of the loop
    where they keep one shape, so that the cost stays linear in the number of steps.
    """
    contents = {i: items for i, each in enumerate(initial) if (items := items_of(each)) is not None}
    if not contents:
        return [tensor for part in ops.general_loop(limit, go, initial, step) for tensor in part]
    count = len(initial)
    empty = {i: as_sequence(Listed(c.dtype, ())) for i, c in contents.items() if i in appended}
    starts = [empty.get(slot, each) for slot, each in enumerate(initial)]
    probe = P.trace(
        lambda index: step(index, *starts), (ops.constant(0), ops.constant(0).dtype, ())
    )
    ranks = _common_ranks(initial, probe.results[1:])
    added = {}
    for slot in empty.keys() & ranks.keys():
        items = items_of(probe.results[1 + slot])
        if isinstance(items, Listed) and len({item.dims for item in items.items}) == 1:
            added[slot] = len(items.items)

    def run(added: Mapping[int, int]) -> list[Tensor] | None:
        carried = [slot for slot in range(count) if slot not in added]
        packed = {i: ranks[slot] for i, slot in enumerate(carried) if slot in ranks}

        def flat_step(index: Tensor, *flat: Tensor) -> list[Tensor]:
            state = dict(zip(carried, _restored(flat, len(carried), packed), strict=True))
            go_on, *results = step(index, *(state.get(i, starts[i]) for i in range(count)))
            news = [_listed(results[slot]) for slot in added]
            after = _flattened([results[slot] for slot in carried], packed)
            return [go_on, *after, *(item for new in news for item in new), *results[count:]]

        flat = _flattened([initial[slot] for slot in carried], packed)
        final, stacked = ops.general_loop(limit, go, flat, flat_step)
        state = dict(zip(carried, _restored(final, len(carried), packed), strict=True))
        for slot, each in added.items():
            columns, stacked = stacked[:each], stacked[each:]
            if not all(map(_has_one_row_shape, columns)):
                return None
            rows = ops.stack(columns, 1)
            rows = ops.reshape(rows, [rows.shape[0] * each, *rows.shape[2:]])
            earlier = contents[slot].stacked(ranks[slot])
            state[slot] = as_sequence(joined([earlier, Stacked(rows, {})]))
        return [*(state[slot] for slot in range(count)), *stacked]

    return run(added) or run({}) or []


def _listed(sequence: Tensor) -> Tensors:
    items = items_of(sequence)
    assert isinstance(items, Listed)
    return items.items


def _has_one_row_shape(stacked: Tensor) -> bool:
    if not stacked.has_rank:
        return False
    return all(leaf.tensor.node is not stacked.node for leaf in sizes.leaves_of(stacked.shape[1:]))


def _as_declared(scalar: Tensor, info: ValueInfoProto) -> Tensor:
    # ONNX Runtime passes a vector of one element to a body that declares one.
    return ops.reshape(scalar, [1]) if info.type.tensor_type.shape.dim else scalar


def _keeps_shape(body: GraphProto, slot: int) -> bool:
    before, after = body.input[2 + slot].type.tensor_type, body.output[1 + slot].type.tensor_type
    is_stated = all(dim.WhichOneof("value") for dim in before.shape.dim)
    return before.HasField("shape") and is_stated and before == after


@importer("Loop", keep=False)
def _loop(
    limit: Tensor | None = None,
    go: Tensor | None = None,
    *initial: Tensor,
    body: GraphProto,
    node: NodeInfo,
) -> list[Tensor]:
    # The loops that we export declare only what was proven. Without that, each order
    # would pad states whose symbols differ though their sizes cannot.
    is_ours = node.namespace.mark == Mark(PROVEN_LOOP)
    steady = [slot for slot in range(len(initial)) if is_ours and _keeps_shape(body, slot)]

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        # A step runs only while the condition holds, so inside it is a constant.
        counters = map(_as_declared, (index, ops.constant(True)), body.input)
        go_on, *results = node.call(body, [*counters, *state])
        for slot in steady:
            results[slot] = ops.assume_shape(results[slot], state[slot].dims)
        return [ops.as_condition(go_on, "Loop"), *results]

    appended = {i for i, each in enumerate(initial) if items_of(each) and _only_appends(body, i)}
    trips = ops.UNLIMITED if limit is None else limit
    return loop_with_sequences(trips, True if go is None else go, initial, step, appended)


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
    for i, (x, row) in enumerate(zip(inputs[count:], body.input[count:], strict=False)):
        if row.type.tensor_type.HasField("shape"):
            x = ops.given_rank(x, len(row.type.tensor_type.shape.dim) + 1)
        x = ops.moveaxis(x, setting(scan_input_axes, i), 0)
        sequences.append(ops.flip(x, 0) if setting(scan_input_directions, i) else x)
    final, stacked = ops.scan(step, list(inputs[:count]), sequences)
    outputs: list[Tensor] = list(final)
    for i, y in enumerate(stacked):
        y = ops.flip(y, 0) if setting(scan_output_directions, i) else y
        outputs.append(ops.moveaxis(y, 0, setting(scan_output_axes, i)))
    return outputs
