"""grad, jvp and hvp: checking a request, and running the transforms in order.

Each linearizes the nodes between `x` and `y`. `grad` then transposes them. At the end, the masking
pass keeps discarded elements from turning the result into NaN.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import is_float, tangent_dtype
from ..builder.errors import DTypeError, Error, ShapeError
from ..builder.files.reclaiming import collecting_seldom
from ..builder.ir import sizes
from ..builder.ir.node import originating, scope
from ..builder.ir.tensor import Tensor, graph_of, is_borrowable
from ..builder.ir.trees import leaves
from ..builder.ir.values import shape_of, sizes_tensor
from ..builder.ir.walk import Older, ancestors
from ..builder.limits import MAX_NODES, MAX_ORDER
from ..builder.ops import Operand
from ..builder.ops.hidden import note_taken_for_constants
from ..builder.substitution import check_not_bypassed
from . import rules  # noqa: F401  (fills the tables)
from .analysis.activity import active_nodes
from .analysis.dependence import DerivativeOf
from .registry import Tangent
from .rules.foreign import forward_mode, refuse_late_rules
from .transforms.linearize import linearize, tangent_placeholder, zero_tangent
from .transforms.masking import masked, with_unknown
from .transforms.transpose import transpose

Many = Tensor | Sequence[Tensor]


def float_tensors(values: Many, role: str) -> list[Tensor]:
    listed = leaves(values, role)
    for value in listed:
        if not is_float(value.dtype):
            raise DTypeError(
                f"{role} is {value!r}, and only float Tensors have derivatives. Choose a float "
                "input, weight or intermediate value, such as the embedding that an index selects."
            )
    return listed


def mirror(template: Many, tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if isinstance(template, Tensor) else list(tensors)


@contextmanager
def differentiating(
    ys: Sequence[Tensor], xs: Sequence[Tensor], orders: int = 1, recompute: bool = False
) -> Iterator[int]:
    """Check a request, and yield the order of the derivative, to which new nodes are attributed."""
    if len({t.graph for t in (*ys, *xs)} - {None}) > 1:
        # y may read the weights of models that it calls.
        read = {node.outputs[0].graph for node in ancestors(ys)}
        if any(x.graph not in (*read, None) for x in xs) and read != {None}:
            raise Error("y and x belong to two different graphs. Take both from one Graph.")
        graph_of([*ys, *xs], "a derivative")
    later = ancestors(ys, Older(xs))
    check_not_bypassed(xs, later, "be the x of a derivative")
    if P.USER_RULES:
        refuse_late_rules(ys, xs)
    if any(node.op is P.Placeholder for node in later):
        note_taken_for_constants(ys, xs)
    is_plain = len(later) < MAX_NODES and not any(node.origin.order for node in later)
    nodes = later if is_plain else active_nodes(ys, xs, Older(xs))[0]
    order = orders + max((node.origin.order for node in nodes), default=0)
    if order > MAX_ORDER:
        raise Error(
            f"this would be a derivative of order {order}, and the limit is {MAX_ORDER}. If the "
            "earlier derivatives are only meant as values, pass them through og.stop_gradient."
        )
    if (size := sum(1 for _ in P.with_bodies(nodes))) > MAX_NODES:
        raise Error(
            f"y is computed from x by {size:,} nodes, and a derivative takes at most "
            f"{MAX_NODES:,}. Each order multiplies the nodes, so use a lower one, or write "
            "repeated steps with og.scan."
        )
    origin = DerivativeOf(ys, order)
    origin.recomputes = bool(recompute)
    with collecting_seldom(), originating(origin), with_unknown(xs):
        yield order


def _seeds(given: Any, likes: Sequence[Tensor], template: Many, role: str) -> list[Tensor]:
    """A user's tangents or cotangents, each in the shape and tangent dtype of its value."""
    listed = [given] if isinstance(template, Tensor) else given
    if isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], Tensor):
        listed = given
    if not isinstance(listed, list | tuple) or len(listed) != len(likes):
        raise ShapeError(f"{role} must be a list with one entry for each of {len(likes)} Tensors.")
    # A node of its own tells a seed from the same Tensor read as a primal.
    return [P.Identity(_seed(each, like, role)) for each, like in zip(listed, likes, strict=True)]


def _seed(given: Operand | None, like: Tensor, role: str) -> Tensor:
    dtype = tangent_dtype(like.dtype)
    seed = ops.as_tensor(1 if given is None else given, dtype)
    if seed.dtype not in (like.dtype, dtype):
        raise DTypeError(
            f"the {role} of {like!r} is {seed.dtype}, and must have the same dtype. Convert it "
            "with astype."
        )
    if seed.graph is not like.graph and not any(map(is_borrowable, (seed, like))):
        raise Error(f"the {role} of {like!r} belongs to another graph. Make it with g.input_like.")
    seed = ops.astype(seed, dtype)
    if seed.dims == like.dims:
        return seed
    if seed.dims == ():
        return P.Expand(seed, shape_of(like))
    if seed.has_rank and like.has_rank:
        try:
            expanded = ops.broadcast_to(seed, like.shape)
        except ShapeError:
            raise ShapeError(
                f"the {role} {seed!r} does not fit the shape of {like!r}. Give it that shape, for "
                "example with g.input_like."
            ) from None
        pairs = zip(seed.shape[::-1], like.shape[::-1], strict=False)
        if all(a in (1, b) or sizes.differ(b, 1) for a, b in pairs):
            return expanded
        seed = expanded
    # Expand would grow to fit a seed that turns out too large. This fails instead.
    return P.Reshape(seed, shape_of(like), checked=True)


def finished(tangent: Tangent, like: Tensor) -> Tensor:
    """A derivative as users get it: a Tensor of its own, in the dtype and graph of `like`."""
    result = ops.astype(zero_tangent(like) if tangent is None else tangent, like.dtype)
    if isinstance(scope.origin, DerivativeOf) and scope.origin.premises and result.has_rank:
        # The gradient of a + b uses neither, yet the file must take both to compare their sizes.
        result = P.Assume(result, sizes_tensor(result.shape, premises=scope.origin.premises))
    result = P.Identity(result)
    # One that uses only the weights of a called model would pass for a Tensor of that model.
    if result.graph is None or (is_borrowable(result) and not is_borrowable(like)):
        result.graph = like.graph
    return result


def depends_on(y: Tensor, x: Tensor) -> bool:
    """Whether any derivative reaches y from x."""
    return y in active_nodes([y], [x])[1]


@overload
def grad(y: Many, x: Tensor, cotangent: Any = None, *, recompute: bool = False) -> Tensor: ...
@overload
def grad(
    y: Many, x: Sequence[Tensor], cotangent: Any = None, *, recompute: bool = False
) -> list[Tensor]: ...
def grad(y: Many, x: Many, cotangent: Any = None, *, recompute: bool = False) -> Any:
    """Compute the gradient of `y` with respect to `x`, in reverse mode.

    If `y` has several elements, the result is the gradient of their sum. Use `jacobian` to keep
    them apart. The result is a symbolic Tensor, which you can run, save or differentiate again.

    Args:
        y: The float Tensor to differentiate, or several in any lists, tuples and dicts.
        x: An input, a weight or an intermediate value, or several likewise.
        cotangent: A factor for each element of `y`, which makes the result the vector-Jacobian
            product. It has the structure and shapes of `y`. The default is all ones.
        recompute: If true, the exported model saves memory by running the forward pass twice. It
            keeps a few checkpoints, and computes the values between them when they are needed.

    Returns:
        A Tensor with the shape and dtype of `x`, or several in the structure of `x`.

    Raises:
        NotDifferentiableError: An operator between `x` and `y` has no derivative.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n"])
        >>> og.Session({"dx": og.grad(x * x, x)}).run({"x": [1, 2]})["dx"].tolist()
        [2.0, 4.0]
    """
    ys, xs = float_tensors(y, "y"), float_tensors(x, "x")
    with differentiating(ys, xs, recompute=recompute) as order:
        if cotangent is None and not isinstance(y, Tensor):
            cotangent = [None] * len(ys)
        cotangents = _seeds(cotangent, ys, y, "cotangent")
        placeholders = {each: tangent_placeholder(each) for each in xs}
        tangents = linearize(ys, placeholders, order=order)
        gradients = transpose(tangents, cotangents, [placeholders[each] for each in xs])
        return mirror(x, list(map(finished, masked(gradients, cotangents), xs)))


@overload
def jvp(y: Tensor, x: Many, tangent: Any) -> Tensor: ...
@overload
def jvp(y: Sequence[Tensor], x: Many, tangent: Any) -> list[Tensor]: ...
def jvp(y: Many, x: Many, tangent: Any) -> Any:
    """Compute how `y` changes when `x` moves along `tangent`, in forward mode.

    Args:
        y: The float Tensor to differentiate, or several in any lists, tuples and dicts.
        x: An input, a weight or an intermediate value, or several likewise.
        tangent: The direction, with the structure and shapes of `x`.

    Returns:
        The Jacobian-vector product, with the structure, shapes and dtypes of `y`.

    Example:
        >>> x = og.Graph().input("x", "float32", [2])
        >>> og.Session({"dy": og.jvp(x * x, x, [1, 0])}).run({"x": [3, 4]})["dy"].tolist()
        [6.0, 0.0]
    """
    ys, xs = float_tensors(y, "y"), float_tensors(x, "x")
    with differentiating(ys, xs) as order, forward_mode():
        seeds: dict[Tensor, Tensor] = {}
        for each, seed in zip(xs, _seeds(tangent, xs, x, "tangent"), strict=True):
            seeds[each] = seeds[each] + seed if each in seeds else seed
        tangents = masked(linearize(ys, seeds, order=order), list(seeds.values()), is_forward=True)
        return mirror(y, list(map(finished, tangents, ys)))


@overload
def hvp(y: Many, x: Tensor, vector: Any) -> Tensor: ...
@overload
def hvp(y: Many, x: Sequence[Tensor], vector: Any) -> list[Tensor]: ...
def hvp(y: Many, x: Many, vector: Any) -> Any:
    """Multiply the Hessian of `sum(y)` with respect to `x` by a vector, without forming it.

    Args:
        y: The float Tensor to differentiate, or several in any lists, tuples and dicts.
        x: An input, a weight or an intermediate value, or several likewise.
        vector: What to multiply by, with the structure and shapes of `x`.

    Returns:
        The product, with the structure, shapes and dtypes of `x`.

    Example:
        >>> x = og.Graph().input("x", "float32", [2])
        >>> og.Session({"hv": og.hvp(x**3, x, [1, 2])}).run({"x": [1, 1]})["hv"].tolist()
        [6.0, 12.0]
    """
    return jvp(grad(y, x), x, vector)
