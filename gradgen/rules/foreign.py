"""Rules of nodes that are kept in their ONNX form, and the rules that users give for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from onnx import helper

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import CONTAINER, is_float, tangent_dtype, to_onnx_type
from ...builder.errors import Error, NotDifferentiableError, ShapeError, UnknownRankError
from ...builder.importer.nodes import import_again
from ...builder.importer.unranked import import_flattened
from ...builder.ir.node import Node, Tensors
from ...builder.ir.tensor import Tensor, UnknownShape
from ...builder.ir.values import shape_of
from ..analysis.activity import active_nodes, value_inputs
from ..analysis.linearity import nonlinear_nodes
from ..registry import TRANSPOSE, Tangent, Tangents, add_tangents, node_jvp
from ..transforms.linearize import Blocked, linearize, tangent_placeholder, zero_tangent
from ..transforms.transpose import transpose

_forward_mode = ContextVar("forward_mode", default=False)


@contextmanager
def forward_mode() -> Iterator[None]:
    """State that the tangents made in the block will be computed, not only transposed."""
    token = _forward_mode.set(True)
    try:
        yield
    finally:
        _forward_mode.reset(token)


@node_jvp(P.Fused)
def _fused(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    return tangents[-len(outputs) :]


@node_jvp(P.Rounding)
def _rounding(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    if node.attrs["allowed"]:
        return tangents[:1]
    raise NotDifferentiableError(
        "it works on quantised activations, whose true derivative is zero. For the "
        "straight-through estimator use og.load(model, straight_through=True) or "
        "--straight-through."
    )


@node_jvp(P.LostGradient)
def _lost(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    raise NotDifferentiableError(node.attrs["reason"])


@node_jvp(P.Contents)
def _contents(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    raise NotDifferentiableError("its sequence or optional goes where it cannot be followed.")


def _with_sizes(tensor: Tensor, dims: Sequence[Any]) -> Tensor:
    """`tensor` with these dims, where None stands for a size that is read at run time."""
    tensor = ops.given_rank(tensor, len(dims))
    if tensor.ndim != len(dims):
        raise ShapeError(f"its result is {tensor!r}, and its rule states {list(dims)}.")
    pairs = zip(dims, tensor.shape, strict=True)
    return ops.assume_shape(tensor, tuple(size if new is None else new for new, size in pairs))


def _declared_rank(dims: UnknownShape) -> int | None:
    if dims.declared is None or not dims.declared.tensor_type.HasField("shape"):
        return None
    return len(dims.declared.tensor_type.shape.dim)


def _declare_ranks(outputs: Tensors, found: Sequence[Any]) -> None:
    for output, dims in zip(outputs, found, strict=True):
        own = output.dims
        if (
            isinstance(own, UnknownShape)
            and isinstance(dims, tuple)
            and _declared_rank(own) is None
        ):
            code = to_onnx_type(output.dtype)
            own.declared = helper.make_tensor_type_proto(code, [None] * len(dims))


def _ranked(tensor: Tensor) -> Tensor:
    """`tensor` with its rank, if that follows from shapes that were stated after it was built."""
    dims = tensor.dims
    if not isinstance(dims, UnknownShape) or tensor.dtype == CONTAINER:
        return tensor
    source = dims.tensor.node
    if source.op is not P.Onnx:
        return tensor
    if _declared_rank(dims) is None and source.attrs["form"].user_rule is not None:
        stated = P.stated_signatures(source.attrs["form"], list(map(_ranked, source.inputs)))
        if stated is not None:
            _declare_ranks(source.outputs, [shape for _, shape in stated])
    rank = _declared_rank(dims)
    return tensor if rank is None else ops.given_rank(tensor, rank)


def _first_without_rank(node: Node) -> Node:
    """The node at which the rank that `node` waits for was lost."""
    while node.op is P.Onnx and node.attrs["form"].awaits_types:
        unknown = [t.dims for t in node.inputs if isinstance(t.dims, UnknownShape)]
        unknown = [dims for dims in unknown if _declared_rank(dims) is None]
        if not unknown:
            break
        node = unknown[0].tensor.node
    return node


def _imported_late(node: Node, inputs: Tensors, tangents: Tangents) -> Tangents:
    form = node.attrs["form"]
    operands = [P.Identity(_ranked(operand)) for operand in inputs]
    try:
        try:
            results = import_again(form, operands)
        except UnknownRankError:
            results = import_flattened(form, operands, node.outputs)
    except UnknownRankError:
        cause = _first_without_rank(node)
        if cause is node or cause.op is not P.Onnx or cause.attrs["form"].schema() is not None:
            raise NotDifferentiableError(form.obstacle) from None
        reason = (
            "later operators need the rank of its result. Declare it in the model's value_info, or "
            "give og.jvp_rule its shapes."
        )
        raise Blocked([(cause.origin, reason)]) from None
    except Error as error:
        raise NotDifferentiableError(str(error)) from None
    if results is None:
        return [None] * len(node.outputs)
    _declare_ranks(node.outputs, [result.dims for result in results])
    seeds = {
        x: ops.assume_shape(dx, x.dims)
        for x, dx in zip(operands, tangents, strict=True)
        if dx is not None
    }
    return linearize(results, seeds, set(operands))


def fitted(given: object, like: Tensor, what: str) -> Tensor:
    """A derivative that a user's function returned, in the dtype and shape of `like`."""
    if not isinstance(given, Tensor) or not is_float(given.dtype):
        raise NotDifferentiableError(
            f"{what} must return float Tensors or None, not {given!r:.60}."
        )
    given = ops.astype(given, like.dtype)
    if given.dims == ():
        return P.Expand(given, shape_of(like))
    if given.has_rank and like.has_rank:
        try:
            return ops.broadcast_to(given, like.shape)
        except ShapeError:
            raise ShapeError(
                f"{what} returns {given!r} for {like!r}. Return a Tensor of that shape and dtype."
            ) from None
    return given


def _by_user_rule(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    form = node.attrs["form"]
    operands, results = list(map(_ranked, inputs)), list(map(P.residual, outputs))
    stated = P.stated_signatures(form, operands)
    if stated is not None:
        if [dtype for dtype, _ in stated] != [y.dtype for y in outputs]:
            raise NotDifferentiableError(
                "its dtypes were not known when it was loaded. Load the model again, now that the "
                "rule is registered."
            )
        _declare_ranks(outputs, [dims for _, dims in stated])
        pairs = zip(results, stated, strict=True)
        results = [_with_sizes(y, dims) if isinstance(dims, tuple) else y for y, (_, dims) in pairs]

    def apply(given: Tangents) -> list[Tangent]:
        ys = form.spread(results, form.outputs, None)
        returned = form.user_rule.jvp(
            ys[0] if len(ys) == 1 else tuple(ys),
            tuple(form.spread(given, form.inputs, None)),
            *form.spread(operands, form.inputs, None),
            **form.attribute_values(),
        )
        listed = list(returned) if isinstance(returned, list | tuple) else [returned]
        if returned is None or any(form.outputs[len(listed) :]):
            raise NotDifferentiableError(
                f"its rule must return a tangent for each of its {len(ys)} outputs."
            )
        return [
            None if dy is None else fitted(dy, y, "its rule")
            for dy, y in zip(listed, ys, strict=False)
            if y is not None
        ]

    # The rule runs on stand-ins. Linearizing its result then leaves only primitives that can be
    # transposed and batched, and drops the terms of the inputs that do not move.
    placeholders = [P.placeholder(x) if is_float(x.dtype) else None for x in operands]
    seeds = {
        placeholder: ops.assume_shape(dx, placeholder.dims)
        for placeholder, dx in zip(placeholders, tangents, strict=True)
        if placeholder is not None and dx is not None
    }
    if len(seeds) < sum(dx is not None for dx in tangents):
        raise NotDifferentiableError("a derivative reaches an input of it that is not float.")
    found, stop = apply(placeholders), {*operands, *results}
    present = [dy for dy in found if dy is not None]
    culprits = nonlinear_nodes(
        present, [placeholder for placeholder in placeholders if placeholder is not None], stop
    )
    if any(each.op not in (P.Onnx, P.If, P.Loop, P.Custom) for each in culprits):
        raise NotDifferentiableError(
            "its rule is not linear in the tangents. A rule may only scale, add and move them."
        )
    if culprits:
        # These may be linear, but only the user knows.
        real = [
            None if x is None else ops.astype(seeds[x] if x in seeds else zero_tangent(x), x.dtype)
            for x in placeholders
        ]
        return [
            None if dy is None else ops.astype(dy, tangent_dtype(dy.dtype)) for dy in apply(real)
        ]
    linear = iter(linearize(present, seeds, stop))
    return [None if dy is None else next(linear) for dy in found]


def refuse_late_rules(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    """A rule cannot reach a node that was already replaced by its built-in decomposition."""
    for node in active_nodes(ys, xs, follow=value_inputs)[0]:
        for origin in (inner.origin for inner in P.with_bodies([node])):
            if origin.decomposed in P.USER_RULES:
                raise NotDifferentiableError(
                    f"the rule for {origin.op} was registered after the node "
                    f"{origin.name or origin.op!r} was made with the built-in derivative. Register "
                    "the rule first, and then load the model or call og.op."
                )


@node_jvp(P.Onnx)
def _onnx(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    form = node.attrs["form"]
    if form.user_rule is not None:
        return _by_user_rule(node, inputs, outputs, tangents)
    if form.awaits_types:
        return _imported_late(node, inputs, tangents)
    raise NotDifferentiableError(form.obstacle)


@node_jvp(P.Custom)
def _custom(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    gradient: P.CustomGradient = node.attrs["gradient"]
    count, first_capture = gradient.results, len(gradient.forward.params)
    # Copies, so that one tensor can be both an argument and a capture.
    operands, moves = tuple(map(P.Identity, inputs[count:])), tangents[count:]
    stop = {*operands, *inputs, *outputs}
    closed = zip(operands[first_capture:], moves[first_capture:], strict=True)
    seeds = {x: dx for x, dx in closed if dx is not None}
    ordinary = linearize(gradient.inline(gradient.forward, operands), seeds, stop)
    active = tuple(i for i, slot in enumerate(gradient.differentiable) if moves[slot] is not None)
    if not active:
        return ordinary
    dxs: list[Any] = [moves[gradient.differentiable[i]] for i in active]
    # Where the backward function reads a result, its derivative is again the custom one.
    results = list(map(P.Surrogate, inputs[:count], outputs))
    placeholders = list(map(P.placeholder, results))
    pulled = gradient.inline(gradient.backward, operands, *results, *placeholders)
    pulled = tuple(pulled[i] for i in active)
    pushed: Tangents
    if not nonlinear_nodes(pulled, placeholders, stop):
        cts = list(map(tangent_placeholder, results))
        linear = linearize(pulled, dict(zip(placeholders, cts, strict=True)), stop)
        pushed = transpose(linear, dxs, cts, stop)
    elif _forward_mode.get():
        raise NotDifferentiableError(P.NO_FORWARD_MODE)
    else:
        raw = P.Pullback.bind([*results, *operands, *dxs], {"gradient": gradient, "active": active})
        pushed = [ops.astype(dy, tangent_dtype(dy.dtype)) for dy in raw]
    return list(map(add_tangents, pushed, ordinary))


def _pullback_transpose(node: Node, cts: Tangents, linear: Sequence[bool]) -> Tangents:
    gradient, active = node.attrs["gradient"], node.attrs["active"]
    results, operands = (
        node.inputs[: gradient.results],
        node.inputs[gradient.results : -len(active)],
    )
    filled = [ops.zeros_like(y) if ct is None else ct for ct, y in zip(cts, results, strict=True)]
    pulled = gradient.inline(gradient.backward, operands, *results, *filled)
    found = [ops.astype(pulled[i], tangent_dtype(pulled[i].dtype)) for i in active]
    return [*[None] * (len(node.inputs) - len(active)), *found]


TRANSPOSE[P.Pullback] = _pullback_transpose
