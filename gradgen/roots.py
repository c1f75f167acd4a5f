"""og.custom_root, which differentiates a solution by the implicit function theorem.

If `f(x, a) = 0` for all `a`, then `df/dx @ dx = -df/da @ da`. So the tangent of the solution comes
from one linear system, and the steps of the solver are never differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import tangent_dtype
from ..builder.errors import DTypeError, NotDifferentiableError, ShapeError
from ..builder.ir import sizes
from ..builder.ir.interpreter import Interpreter
from ..builder.ir.node import Node, Origin, Tensors, originating, scope
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ..builder.ir.trees import flat, is_nested, with_leaves
from .analysis.activity import active_nodes
from .matrices import basis
from .registry import Tangents, batch_rule, node_jvp
from .transforms.batch import batch, batched, item_of
from .transforms.linearize import linearize, tangent_placeholder
from .transforms.masking import masked


def _joined(tree: Any) -> Tensor:
    parts = [ops.as_float(part, "custom_root") for part in ops.common(*flat(tree))]
    return ops.concatenate(list(map(ops.flatten, parts))) if is_nested(tree) else parts[0]


def _parted(x: Tensor, like: Any) -> Any:
    if not is_nested(like):
        return x
    shapes = [ops.as_tensor(part).shape for part in flat(like)]
    pieces = ops.split_lengths(x, list(map(sizes.product, shapes)), 0)
    return with_leaves(like, map(ops.reshape, pieces, shapes))


@ops.distinct
def custom_root(f: Callable[[Any], Any], start: Any, solve: Callable[[Any, Any], Any]) -> Any:
    """Solve `f(x) = 0` with any method, and differentiate the equation in place of that method.

    Derivatives of every order follow from the implicit function theorem. They reach every Tensor
    that `f` uses, and are as accurate as the solution is. Unless `f` is elementwise, each order
    solves a system with its dense Jacobian, so use `vmap` for many independent equations.

    Args:
        f: Maps x to as many numbers as x has. Both may be nested in lists, tuples and dicts.
        start: The first guess, which has no derivative.
        solve: Maps `(f, start)` to an x at which `f` is 0. It need not be differentiable.

    Returns:
        The result of `solve(f, start)`, or NaN where `f` is NaN there.

    Example:
        >>> def newton(f, x):
        ...     step = lambda x: x - f(x) / og.grad(f)(x)
        ...     return og.while_loop(lambda x: abs(f(x)) > 1e-6, step, x)
        >>> root = lambda a: og.custom_root(lambda x: x * x - a, a, newton)
        >>> float(og.grad(root)(1.0))
        0.5
    """
    solution = solve(f, start)
    if not flat(solution):
        raise DTypeError(
            "solve of custom_root must return the solution, but it returns nothing. End it with "
            "`return x`."
        )
    unknown = P.Root(_joined(solution))
    residual = _joined(f(_parted(unknown, solution)))
    if residual.dtype != unknown.dtype:
        # A solution made of Python numbers takes the dtype of the equation.
        unknown = P.Root(ops.weakly_typed(_in_dtype_of)(solution, residual))
        residual = ops.astype(_joined(f(_parted(unknown, solution))), unknown.dtype)
    if sizes.differ(residual.size, unknown.size):
        raise ShapeError(
            f"custom_root needs as many equations as unknowns, but f maps {unknown.size} numbers "
            f"to {residual.size}. To fit by least squares, let f be the gradient of the error."
        )
    nodes, active = active_nodes([residual], [unknown])
    if residual not in active:
        raise NotDifferentiableError(
            "f of custom_root has no derivative with respect to its argument, so f(x) = 0 implies "
            "none for x. Compute its result from x with differentiable functions."
        )
    is_elementwise = all(n.op.elementwise or n.op in (P.Surrogate, P.Fused) for n in nodes)
    with originating(scope.origin or Origin("custom_root")):
        residual = ops.reshape(residual, unknown.shape)
        x = P.root(unknown, residual, 0 if is_elementwise else unknown.ndim)
    return _parted(x, solution)


def _in_dtype_of(solution: Any, residual: Tensor) -> Tensor:
    return ops.astype(_joined(solution), residual.dtype)


def _residual_at(node: Node, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    unknown, residual, *own = node.inputs
    env = {unknown: x, **dict(zip(own, parameters, strict=True))}
    Interpreter().run(P.equation_of(unknown, residual), env)
    return env.get(residual, residual)


@node_jvp(P.Root)
def _root(node: Node, inputs: Tensors, outputs: Tensors, tangents: Tangents) -> Tangents:
    # The equation is built again on the result itself, so that the next order follows it too.
    x, *parameters = copies = [P.Identity(t) for t in (P.residual(outputs[0]), *inputs[2:])]
    residual, stop = _residual_at(node, x, parameters), set(copies)
    seeds = {p: dp for p, dp in zip(parameters, tangents[2:], strict=True) if dp is not None}
    (moved,) = linearize([residual], seeds, stop)
    if moved is None:
        return [None]
    dx, dtype, outer = (
        tangent_placeholder(x),
        tangent_dtype(x.dtype),
        x.ndim - node.attrs["coupled"],
    )
    count = sizes.product(x.shape[outer:])
    units = ops.reshape(
        basis(x.shape[outer:], False, dtype), [count, *[1] * outer, *x.shape[outer:]]
    )
    units = ops.broadcast_to(units, [count, *x.shape])
    (columns,) = masked(
        batch(linearize([residual], {x: dx}, stop), {dx: units}, count), [units], True
    )
    if columns is None:
        raise NotDifferentiableError("its equation does not depend on its solution.")
    if count == 1:
        return [moved / -ops.reshape(columns, x.shape)]
    jacobian = ops.moveaxis(ops.reshape(columns, [count, *x.shape[:outer], count]), 0, -1)
    solved = P.Solve(jacobian, ops.reshape(-moved, [*x.shape[:outer], count, 1]))
    return [ops.reshape(solved, x.shape)]


@batch_rule(P.Root)
def _batch(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    # The equation is batched again, since the items may have shared one solution.
    unknown = P.Root(batched(node.inputs[0], inputs[0], count))
    if not node.attrs:
        return unknown
    x, pairs = item_of(unknown), list(zip(node.inputs[2:], inputs[2:], strict=True))
    parameters = [p if many is None else item_of(many) for p, many in pairs]
    batches = {p: many for p, (_, many) in zip(parameters, pairs, strict=True) if many is not None}
    residual: Any = batch([_residual_at(node, x, parameters)], {x: unknown, **batches}, count)[0]
    return P.root(unknown, residual, **node.attrs)
