"""The derivatives as users call them: of Tensors in any structure, or of a function.

`gradgen` differentiates flat lists of Tensors. The wrappers here flatten dicts and tuples, and give
the result the same structure. Given a function, as in `grad(fn)(x)`, they call it on a fresh
Identity of `x` and differentiate with respect to that. So if `fn` also uses `x` from outside, that
use counts as a constant, as it does in JAX.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast, overload

from ._conversion import differentiating_in, warn_of_copies
from .builder import ops
from .builder import primitives as P
from .builder.errors import DTypeError, NotDifferentiableError, warn_of_derivative
from .builder.ir.tensor import Tensor
from .builder.ir.trees import entries_for, flat, is_nested, map_leaves, with_leaves
from .gradgen import derivatives, matrices
from .gradgen.analysis.dependence import unrelated
from .gradgen.laplacian import laplacian as _laplacian
from .gradgen.sparse import matrices as _sparse

_Result = TypeVar("_Result", covariant=True)
_Function = Callable[..., Any]
_ArgNums = int | Sequence[int]
_MOST_LISTED = 3
# For each kind of seed, the argument whose structure it has.
_SEEDS = {"cotangent": "y", "tangent": "x", "vector": "x"}

_OF_A_FUNCTION = """
    Given a function, as in JAX, `{0}(fn, argnums=0, has_aux=False)` returns a function that
    computes the same for the result of `fn`, with respect to the arguments at `argnums`. With
    `has_aux`, `fn` returns `(y, aux)` and the new function `(derivative, aux)`.
    """
_AT_A_POINT = """
    Given a function, as in JAX, `{0}(fn, primals, tangents)` takes a tuple of arguments and a tuple
    of their tangents, and returns {1}.
    """
_ALLOW_UNUSED = """
        allow_unused: If true, an `x` that `y` was not computed from gets zeros in silence. By
            default that is a warning for an input or another named value, and else an error.
"""


class _Derivative(Protocol[_Result]):
    @overload
    def __call__(self, y: Tensor, x: Tensor, *args: Any, **options: Any) -> _Result: ...
    @overload
    def __call__(self, y: Any, *args: Any, **options: Any) -> Any: ...


def _on_structures(function: _Function, result: str) -> _Function:
    """`function` of lists, for any structures. Its result is like "x", "y", or "x" within "y"."""
    signature = inspect.signature(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        trees = {role: given[role] for role in "yx"}
        for role in given.keys() & _SEEDS.keys():
            given[role] = _seeds(trees[_SEEDS[role]], given[role], role)
        ys = given["y"] = derivatives.float_tensors(given["y"], "y")
        xs = derivatives.float_tensors(given["x"], "x")
        found = function(**{**given, "x": [_as_used(ys, x) for x in xs]})
        if all(map(ops.is_weak, ys + xs)) and not any(map(ops.has_float_dtype, flat(given))):
            ops.paired(found, function(**ops.widest({**given, "x": xs})))
        if result == "both":
            return with_leaves(trees["y"], (with_leaves(trees["x"], row) for row in found))
        return with_leaves(trees[result], found)

    return wrapper


def _seeds(like: Any, given: Any, role: str) -> list[Any]:
    if given is None and role == "cotangent":
        return [None] * len(flat(like))
    is_listed = isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], Tensor)
    return entries_for(like, given[0] if is_listed and not is_nested(like) else given, role, True)


def _as_used(ys: Sequence[Tensor], x: Tensor) -> Tensor:
    """x, or if it is weakly typed and has met float64 on the way to `ys`, its float64 form."""
    if x.wide is None or not any(derivatives.depends_on(y, x.wide) for y in ys):
        return x
    if any(derivatives.depends_on(y, x) for y in ys):
        raise ops.used_in_float64(x, "be differentiated with respect to")
    return x.wide


def _check_related(y: Any, x: Any) -> None:
    ys = flat(y)
    warn_of_copies(ys, flat(x))
    idle = unrelated(ys, [_as_used(ys, each) for each in flat(x)])
    if not idle:
        return
    more = f" and {len(idle) - _MOST_LISTED} more" if len(idle) > _MOST_LISTED else ""
    message = f"y does not depend on {', '.join(map(repr, idle[:_MOST_LISTED]))}{more}"
    if any(each.node.inputs and each.name is None for each in idle):
        raise NotDifferentiableError(
            f"{message}. Give the very Tensor that y was computed from. An expression such as "
            "x[:, 0] makes a new one each time, so differentiate with respect to x and index the "
            "result. If you do want zeros, pass allow_unused=True."
        )
    warn_of_derivative(f"{message}: that derivative is zero.")


def _variable(value: Any) -> Tensor:
    """An argument as a Tensor of its own, so that other uses of the same one count as constant."""

    @ops.weakly_typed
    def opaque(x: Tensor) -> Tensor:
        x = P.Identity(x)
        x.value = None
        return x

    return opaque(ops.as_weak(float(value) if type(value) is int else value))


def _traced(fn: _Function, argnums: _ArgNums, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any]:
    """What `fn` returns, and the Tensors that it was given at `argnums`."""
    own = list(args)
    for position in flat(argnums):
        if not -len(args) <= position < len(args):
            raise DTypeError(
                f"cannot differentiate with respect to argument {position}, since the function is "
                f"called with {len(args)} positional arguments. Pass that one by position."
            )
        own[position] = map_leaves(_variable, args[position])
    x = map_leaves(own.__getitem__, argnums)
    with differentiating_in(flat(x)):
        return fn(*own, **kwargs), x


def _of_a_function(derivative: _Function, with_value: bool = False) -> _Function:
    def transform(
        fn: _Function, argnums: _ArgNums = 0, *, has_aux: bool = False, **options: Any
    ) -> _Function:
        if not callable(fn) or not all(type(each) is int for each in flat([argnums])):
            raise DTypeError(
                f"cannot differentiate {fn!r:.60} with respect to {argnums!r:.60}: expected a "
                "function and the positions of its arguments. For Tensors, pass the result and "
                "then the argument, as in grad(y, x)."
            )
        positions = argnums if isinstance(argnums, int) else tuple(argnums)

        @functools.wraps(fn, updated=())
        def transformed(*args: Any, **kwargs: Any) -> Any:
            returned, x = _traced(fn, positions, args, kwargs)
            if has_aux and not (isinstance(returned, list | tuple) and len(returned) == 2):
                raise DTypeError("with has_aux=True, the function must return a pair (y, aux).")
            y = map_leaves(ops.as_weak, returned[0] if has_aux else returned)
            found = derivative(y, x, **options)
            if with_value:
                return (y, returned[1]) if has_aux else y, found
            return (found, returned[1]) if has_aux else found

        return transformed

    return transform


def _at_a_point(derivative: _Function, with_value: bool = False) -> _Function:
    def apply(fn: _Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if not isinstance(primals, list | tuple):
            raise DTypeError(
                f"primals must be a tuple of arguments, not {primals!r:.60}. Write a single one as "
                "(x,)."
            )
        returned, x = _traced(fn, tuple(range(len(primals))), primals, {})
        y = map_leaves(ops.as_weak, returned)
        return (y, derivative(y, x, tangents)) if with_value else derivative(y, x, tangents)

    return apply


def _public(function: _Function, of_tensors: _Function, of_function: _Function, doc: str) -> Any:
    @functools.wraps(function)
    def wrapper(*args: Any, allow_unused: bool = False, **kwargs: Any) -> Any:
        if callable(args[0] if args else kwargs.get("fn")):
            return of_function(*args, **kwargs)
        result = of_tensors(*args, **kwargs)
        given = dict(zip("yx", args, strict=False)) | kwargs
        if not allow_unused:
            _check_related(given["y"], given["x"])
        return result

    # So that pickle finds it under its name.
    wrapper.__module__ = __name__
    text = (function.__doc__ or "").replace("\n    Args:", f"{doc.rstrip()}\n\n    Args:")
    wrapper.__doc__ = text.replace("\n\n    Returns:", f"{_ALLOW_UNUSED}\n    Returns:")
    return wrapper


def _matrix(function: _Function, of_function: _Function | None = None) -> _Derivative[Any]:
    of_tensors, doc = _on_structures(function, "both"), _OF_A_FUNCTION.format(function.__name__)
    transform = _of_a_function(of_function or of_tensors)
    return cast(_Derivative[Any], _public(function, of_tensors, transform, doc))


def _hessian_in_blocks(y: Any, x: Any, **options: Any) -> Any:
    """As in JAX, a structure of arguments gives the mixed blocks too."""
    if not is_nested(x):
        return _on_structures(matrices.hessian, "both")(y, x, **options)
    blocks = _on_structures(matrices.jacobian, "both")
    return blocks(blocks(y, x, **{**options, "mode": "auto"}), x, **options)


_grad = _on_structures(derivatives.grad, "x")
_jvp = _on_structures(derivatives.jvp, "y")
_hvp = _on_structures(derivatives.hvp, "x")

grad: _Derivative[Tensor] = _public(
    derivatives.grad, _grad, _of_a_function(_grad), _OF_A_FUNCTION.format("grad")
)
jvp: _Derivative[Tensor] = _public(
    derivatives.jvp, _jvp, _at_a_point(_jvp, True), _AT_A_POINT.format("jvp", "`(y, its tangent)`")
)
hvp: _Derivative[Tensor] = _public(
    derivatives.hvp, _hvp, _at_a_point(_hvp), _AT_A_POINT.format("hvp", "a product for each")
)
jacobian: _Derivative[Tensor] = _matrix(matrices.jacobian)
hessian: _Derivative[Tensor] = _matrix(matrices.hessian, _hessian_in_blocks)
laplacian: _Derivative[Tensor] = _matrix(_laplacian)
sparse_jacobian: _Derivative[_sparse.SparseMatrix] = _matrix(_sparse.sparse_jacobian)
sparse_hessian: _Derivative[_sparse.SparseMatrix] = _matrix(_sparse.sparse_hessian)


def value_and_grad(fn: _Function, argnums: _ArgNums = 0, *, has_aux: bool = False) -> _Function:
    """Make a function that computes both the result of `fn` and its gradient, as in JAX.

    Args:
        fn: A function that returns a float Tensor. If that has several elements, the gradient is
            that of their sum.
        argnums: The position of the argument to differentiate with respect to, or a tuple of
            positions. An argument may hold Tensors, arrays and numbers in any structure.
        has_aux: If true, `fn` returns `(y, aux)`, and only `y` is differentiated.

    Returns:
        A function with the arguments of `fn`. It returns what `fn` does and the gradient, which has
        the structure of the argument, or is a tuple if `argnums` is.

    Example:
        >>> y, gradient = og.value_and_grad(lambda p: p["a"] * p["b"])({"a": 2.0, "b": 3.0})
        >>> float(y), float(gradient["a"])
        (6.0, 3.0)
    """
    transformed: _Function = _of_a_function(_grad, with_value=True)(fn, argnums, has_aux=has_aux)
    return transformed
