"""The ONNX form of each primitive that lowering leaves."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from onnx import AttributeProto, numpy_helper

from ...builder import match
from ...builder import primitives as P
from ...builder.dtypes import BOOL, FLOAT32, FLOAT64, is_float, to_onnx_type
from ...builder.files.marks import PLAIN_BRANCH, PROVEN_LOOP, Mark
from ...builder.ir import sizes
from ...builder.ir.node import Node, Primitive
from ...builder.ir.sizes import Dim, Shape
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import elements
from ..opsets import versioned
from ..passes.kernel import Kernel, kernel_inputs
from ..passes.lower.sums import may_sum_nothing
from ..passes.marks import Marked, Positions
from ..passes.tune.settings import Usual
from .emitter import EmitRule, Emitter
from .liveness import live_in_loop, live_tensors
from .steps import Value

FORMS: dict[Primitive, EmitRule] = {}
_END = 2**63 - 1


def _form(*primitives: Primitive) -> Callable[[EmitRule], EmitRule]:
    def register(form: EmitRule) -> EmitRule:
        FORMS.update(dict.fromkeys(primitives, form))
        return form

    return register


@_form(*(op for op in vars(P).values() if isinstance(op, Primitive) and op.elementwise))
@_form(P.Det, P.Softmax, P.LogSoftmax, P.Concat, P.Transpose, P.GatherND, P.RuntimeShape)
def _as_named(e: Emitter, node: Node) -> Value:
    return e.op(node.op.name, *node.inputs, **node.attrs)


def _looks_like(number: int, x: Tensor) -> bool:
    """Whether x is a stored float64 other than `number` that rounds to it in float32.

    ONNX Runtime's NoopElimination deletes a sum or product with such a value.
    """
    if x.dtype != FLOAT64 or x.node.op not in (P.Constant, P.Weight) or x.size != 1:
        return False
    value = x.node.attrs["storage"].array().item()
    return bool(value != number and abs(value) < 2 and np.float32(value) == number)


def _times(e: Emitter, x: Tensor | Value, factor: float) -> Value:
    return e.op("Mul", x, e.constant(np.array(factor, FLOAT64)))


@_form(P.Add)
def _add(e: Emitter, node: Node) -> Value:
    return e.op("Sum" if any(_looks_like(0, x) for x in node.inputs) else "Add", *node.inputs)


@_form(P.Sub)
def _subtract(e: Emitter, node: Node) -> Value:
    a, b = node.inputs
    return e.op("Sum", a, e.op("Neg", b)) if _looks_like(0, b) else e.op("Sub", a, b)


@_form(P.Mul)
def _multiply(e: Emitter, node: Node) -> Value:
    for x, factor in (node.inputs, node.inputs[::-1]) if node.inputs[0].dtype == FLOAT64 else ():
        if _looks_like(1, factor):
            return _times(e, e.op("Mul", x, _times(e, factor, 0.5)), 2)
    return e.op("Mul", *node.inputs)


@_form(P.Less)
def _less(e: Emitter, node: Node) -> Value:
    a, b = node.inputs
    if e.target.has_float_less or not is_float(a.dtype):
        return e.op("Less", a, b)
    # Less stays wherever it can, since OpenVINO's Greater holds for NaN.
    numbers = (match.constant(x) for x in (a, b))
    may_be_negative = all(number is None or number < 0 for number in numbers)
    return e.op("Greater", b, a) if may_be_negative else e.op("Less", a, b)


@_form(P.MatMul)
def _matrix_product(e: Emitter, node: Node) -> Value:
    (a, b), (y,) = node.inputs, node.outputs
    is_plain = a.dtype in (FLOAT32, FLOAT64) and y.ndim == 2 and node.origin.order > 0
    if is_plain and b.node.op is P.Transpose and b.node.inputs[0].node.op is P.Weight:
        # The runtime would keep a transposed copy of the weight.
        return e.op("Gemm", a, b.node.inputs[0], transB=1)
    if node.origin.order and y.has_rank and y.ndim == 2 and may_sum_nothing(y, a):
        # As for a weight, given an empty batch. WebGPU's MatMul would end the process.
        flags = {f: 1 for f, x in (("transA", a), ("transB", b)) if x.node.op is P.Transpose}
        return e.op("Gemm", *((match.operands(x, P.Transpose) or [x])[0] for x in (a, b)), **flags)
    return e.op("MatMul", a, b)


@_form(P.Pow)
def _power(e: Emitter, node: Node) -> Value:
    x, exponent = node.inputs
    result = e.op("Pow", x, exponent)
    # ONNX Runtime fuses Sub, Pow, ReduceMean ... into LayerNormalization whatever the exponent.
    # It deletes an Identity first, and keeps a Sum of one operand.
    may_fuse = x.node.op is P.Sub and x.dtype == FLOAT32 and node.origin.order == 0
    return e.op("Sum", result) if may_fuse and match.constant(exponent) != 2 else result


@_form(P.Div)
def _divide(e: Emitter, node: Node) -> Value:
    (a, b), (y,) = node.inputs, node.outputs
    # ONNX Runtime's DivMulFusion leaves a graph that does not load where two 1 / x meet in a Mul.
    is_number = is_float(y.dtype) and a.node.op in (P.Constant, P.Weight) and a.size == 1
    if is_number and a.node.attrs["storage"].array().item() == 1:
        if a.node.op is P.Constant and y.dims == b.dims:
            return e.op("Reciprocal", b)
        if a.node.op is P.Weight and not _looks_like(1, b):
            # A weight may be replaced, so it stays. A Sum of one operand keeps the Mul away.
            return e.op("Sum", e.op("Div", a, b))
    if _looks_like(1, b):
        return _times(e, e.op("Div", a, _times(e, b, 2)), 2)
    return e.op("Div", a, b)


@_form(P.Assume, P.Finite, P.Kink, Positions, Usual)
def _operand(e: Emitter, node: Node) -> Value:
    return e.value(node.inputs[0])


@_form(Marked)
def _marked(e: Emitter, node: Node) -> Sequence[Value | None]:
    (y, *operands), function = node.inputs, node.attrs["function"]
    value, steps = e.value(y), e.block.steps
    if function is None or not e.live.issuperset(operands):
        return [value]
    # A mark without operands changes a derivative, so no other use of the value may see it.
    is_free = operands and steps and steps[-1].outputs == [value] and not steps[-1].mark
    step = (
        steps[-1] if is_free and y not in set(operands) else e.step("Identity", [value], [True], {})
    )
    step.mark = Mark(function, dict(node.attrs["attributes"]), list(map(e.value, operands)) or None)
    return step.outputs


@_form(P.Where)
def _where(e: Emitter, node: Node) -> Value:
    count = len(e.block.steps)
    value = e.op("Where", *node.inputs)
    if match.is_kink(node.inputs[0]) and len(e.block.steps) > count:
        e.block.steps[-1].mark = Mark(P.Kink.name)
    return value


@_form(P.Cast)
def _cast(e: Emitter, node: Node) -> Value:
    return e.op("Cast", *node.inputs, to=to_onnx_type(node.attrs["dtype"]))


def _inserted_axes(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 whose removal turns `long` into `short`."""
    axes, matched = [], 0
    for axis, size in enumerate(long):
        if matched < len(short) and size == short[matched]:
            matched += 1
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return axes if axes and matched == len(short) else None


@_form(P.Reshape)
def _reshape(e: Emitter, node: Node) -> Value:
    (x, shape), (y,) = node.inputs, node.outputs
    if not y.has_rank:
        return e.op("Reshape", x, shape, allowzero=1)
    if sizes.is_static(y.shape):
        return e.op("Reshape", x, shape, **({"allowzero": 1} if 0 in y.shape else {}))
    if x.has_rank and not node.attrs.get("checked"):
        # These forms need no sizes to be computed.
        if axes := _inserted_axes(x.shape, y.shape):
            return e.op("Unsqueeze", x, e.ints(axes))
        if axes := _inserted_axes(y.shape, x.shape):
            return e.op("Squeeze", x, e.ints(axes))
        if sum(not isinstance(size, int) for size in y.shape) == 1 and x.size == y.size:
            return e.op("Reshape", x, e.ints(n if isinstance(n, int) else -1 for n in y.shape))
    return e.op("Reshape", x, shape, allowzero=1)


@_form(P.Expand)
def _expand(e: Emitter, node: Node) -> Value:
    (x, shape), (y,) = node.inputs, node.outputs
    if x.node.op is P.Constant and x.size == 1 and x.dtype.kind in "fiub":
        fill = x.node.attrs["storage"].array().reshape(1)
        if y.has_rank and sizes.is_static(y.shape) and y.size == 0:
            return e.constant(np.zeros([int(size) for size in y.shape], x.dtype))

        def filled() -> Any:
            attrs = {"value": numpy_helper.from_array(fill)}
            return e.step("ConstantOfShape", [shape], [True], attrs).outputs[0]

        return e.remembered((e.value(shape), fill.dtype, fill.tobytes()), filled)
    if x.has_rank and y.has_rank:
        # Naming only the axes that grow often leaves a constant shape.
        own = (None,) * (y.ndim - x.ndim) + x.shape
        grown = [1 if size == before else size for size, before in zip(y.shape, own, strict=True)]
        # IREE refuses to broadcast a dynamic size of 0 against 1.
        if sizes.is_static(grown) and (e.target.has_free_sizes or sizes.is_static(x.shape)):
            return e.op("Expand", x, e.sizes.vector(grown))
    return e.op("Expand", x, shape)


@_form(P.Flip)
def _flip(e: Emitter, node: Node) -> Value:
    axes = node.attrs["axes"]
    last, first = e.ints([-1] * len(axes)), e.ints([-_END] * len(axes))
    return e.op("Slice", *node.inputs, last, first, e.ints(axes), last)


def _from_either_end(position: Dim, size: Dim) -> Dim:
    """Counting from the end of an axis often leaves a constant."""
    if isinstance(position, int):
        return position
    if sizes.at_least(position, size):
        return _END
    return position - size if isinstance(position - size, int) else position


@_form(P.Slice)
def _slice(e: Emitter, node: Node) -> Value:
    (x, starts, lengths), axes, steps = node.inputs, node.attrs["axes"], node.attrs["steps"]
    begins, ends = [], []
    for axis, start, length, step in zip(
        axes, elements(starts), elements(lengths), steps, strict=True
    ):
        end, size = start + length * step, x.shape[axis]
        begins.append(_from_either_end(start, size))
        ends.append(_from_either_end(end, size))
    bounds = e.sizes.vector(begins), e.sizes.vector(ends), e.ints(axes)
    return e.op("Slice", x, *bounds, *([e.ints(steps)] if set(steps) != {1} else []))


@_form(P.Pad)
def _pad(e: Emitter, node: Node) -> Value:
    (x, starts, _), (y,) = node.inputs, node.outputs
    before = P.replace_axes((0,) * x.ndim, node.attrs["axes"], elements(starts))
    after = [total - size - low for total, size, low in zip(y.shape, x.shape, before, strict=True)]
    return e.op("Pad", x, e.sizes.vector([*before, *after]))


@_form(P.Iota)
def _iota(e: Emitter, node: Node) -> Value:
    return e.op("Range", e.ints(0), *node.inputs, e.ints(1))


@_form(P.Take)
def _take(e: Emitter, node: Node) -> Value:
    return e.op("Gather", *node.inputs, axis=node.attrs["axis"])


@_form(P.TakeAlong)
def _take_along(e: Emitter, node: Node) -> Value:
    return e.op("GatherElements", *node.inputs, **node.attrs)


@_form(P.ReduceSum, P.ReduceProd, P.ReduceMax, P.ReduceMin)
def _reduce(e: Emitter, node: Node) -> Value:
    return e.op(node.op.name, *node.inputs, e.ints(node.attrs["axes"]))


@_form(P.CumSum)
def _cumsum(e: Emitter, node: Node) -> Value:
    flags = {name: 1 for name in ("exclusive", "reverse") if node.attrs[name]}
    return e.op("CumSum", *node.inputs, e.ints(node.attrs["axis"]), **flags)


def _vary_seed(seed: AttributeProto, uses: Counter[Any], name: str) -> None:
    """Each call of a model copies its nodes, and copies with one seed would draw alike."""
    key = name, seed.i, seed.f
    if uses[key] and seed.type == seed.INT:
        seed.i = zlib.crc32(repr((key, uses[key])).encode())
    elif uses[key]:
        seed.f = zlib.crc32(repr((key, uses[key])).encode()) % 2**24
    uses[key] += 1


@_form(P.Onnx, Kernel)
def _kept(e: Emitter, node: Node) -> Sequence[Value | None]:
    written = versioned(node)
    form = written.form
    e.versions[written] = None
    inputs = form.spread(map(e.value, kernel_inputs(node)), form.inputs, None)

    def write() -> Any:
        attrs = {attribute.name: attribute for attribute in form.attribute_protos()}
        e.draws += form.is_random
        if form.is_random and "seed" in attrs and node.origin.name:
            _vary_seed(attrs["seed"], e.seeded, node.origin.name)
        step = e.step(form.op_type, inputs, form.outputs, attrs)
        step.domain = form.domain
        return [output for output in step.outputs if output is not None]

    key = form.op_type, form.domain, form.attributes, form.outputs, *inputs
    outputs: Any = e.remembered(key, write) if form.is_pure else write()
    return list(outputs)


@_form(P.If)
def _if(e: Emitter, node: Node) -> Sequence[Value | None]:
    flags = [output in e.live for output in node.outputs]
    blocks = {}
    condition = e.value(node.inputs[0])
    for name, body in zip(("then_branch", "else_branch"), node.attrs["branches"], strict=True):
        results = list(compress(body.results, flags))
        with e.subgraph() as blocks[name]:
            e.emit(body.nodes, live_tensors(body.nodes, results))
            e.set_outputs([(result, e.value(result), node.origin) for result in results])
    step = e.step("If", [condition], [True] * sum(flags), blocks)
    step.mark = Mark(PLAIN_BRANCH) if node.inputs[0].node.op is Usual else None
    outputs = iter(step.outputs)
    return [next(outputs) if flag else None for flag in flags]


def _is_plain_map(parts: P.LoopParts, rows: Iterable[Tensor]) -> bool:
    """Whether it takes a known number of steps, at least one, and its rows keep their shape."""
    shapes = map(parts.body.outer_dims, rows)
    return (
        P.is_counted(parts.go, parts.body)
        and sizes.at_least(parts.steps.shape[0], 1)
        and all(isinstance(shape, tuple) and None not in shape for shape in shapes)
    )


def _scan(
    e: Emitter, node: Node, rows: Mapping[Tensor, Tensor], inside: set[Tensor]
) -> Sequence[Value | None]:
    """Scan writes each row into the result. Loop keeps them all, and then copies them."""
    parts = P.LoopParts(node)
    steps = e.op("Range", e.ints(0), e.value(parts.limit), e.ints(1))
    with e.subgraph() as block:
        block.inputs.append(Value())
        e.define(parts.body.params[0], block.inputs[0])
        e.emit(parts.body.nodes, inside)
        e.set_outputs([(row, e.value(row), node.origin) for row in rows.values()])
    step = e.step("Scan", [steps], [True] * len(rows), {"body": block, "num_scan_inputs": 1})
    values = dict(zip(rows, step.outputs, strict=True))
    return [values.get(output) for output in node.outputs]


def _first_state(e: Emitter, x: Tensor) -> Value:
    """OpenVINO reads an empty initializer as a scalar."""
    value = e.value(x)
    if e.target.has_loops or value.storage is None or x.size != 0 or x.dtype.kind not in "fiub":
        return value
    attrs = {"value": numpy_helper.from_array(np.zeros(1, x.dtype))}
    (empty,) = e.step("ConstantOfShape", [e.sizes.vector(x.shape)], [True], attrs).outputs
    assert empty is not None
    return empty


@_form(P.Loop)
def _loop(e: Emitter, node: Node) -> Sequence[Value | None]:
    parts = P.LoopParts(node)
    body, index = parts.body, parts.body.params[0]
    flags, inside = live_in_loop(parts, e.live)
    every_row = zip(
        (parts.steps, *parts.stacked, *parts.history),
        (index, *parts.rows, *parts.state),
        strict=True,
    )
    rows = {stacked: row for stacked, row in every_row if stacked in e.live}
    may_scan = e.target.has_loops and node.origin.order and not any(flags)
    if may_scan and _is_plain_map(parts, rows.values()):
        return _scan(e, node, rows, inside)
    starts = [_first_state(e, each) for each in compress(parts.initial, flags)]
    inputs = [e.value(parts.limit), e.value(parts.go), *starts]
    with e.subgraph() as block:
        going = P.placeholder(index, BOOL)
        for param in (index, going, *compress(parts.state, flags)):
            block.inputs.append(Value())
            e.define(param, block.inputs[-1])
        e.emit(body.nodes, inside)
        go_on = going if P.is_counted(parts.go, body) else body.results[0]
        results = [go_on, *compress(parts.next_state, flags), *rows.values()]
        e.set_outputs([(result, e.value(result), node.origin) for result in results])
    present = [*compress(parts.final, flags), *rows]
    step = e.step("Loop", inputs, [True] * len(present), {"body": block})
    if any(t.has_rank and not sizes.is_static(t.shape) for t in compress(parts.state, flags)):
        step.mark = Mark(PROVEN_LOOP)
    values = dict(zip(present, step.outputs, strict=True))
    for stacked in rows:
        values[stacked] = _with_row_shape(e, stacked, values[stacked])
    return [values.get(output) for output in node.outputs]


def _with_row_shape(e: Emitter, stacked: Tensor, value: Any) -> Any:
    """After zero steps the runtime cannot know the dynamic sizes of a row, so state them."""
    if not stacked.has_rank or sizes.is_static(stacked.shape[1:]):
        return value
    if any(leaf.tensor.node is stacked.node for leaf in sizes.leaves_of(stacked.shape[1:])):
        return value
    trips = e.op("Shape", value, end=1)
    shape = e.op("Concat", trips, e.sizes.vector(stacked.shape[1:]), axis=0)
    return e.op("Reshape", value, shape, allowzero=1)
