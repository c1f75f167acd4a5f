"""og.vmap: trace a function on a placeholder for one item, and then batch the traced graph.

The function runs once, and sees the shapes of one item, so it may take derivatives. Batching then
gives a new first axis to each node that depends on an item. Random numbers that the function draws
depend on none, and would be shared. They are drawn anew for each item instead.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..builder import ops
from ..builder import primitives as P
from ..builder.errors import DTypeError, ShapeError
from ..builder.ir import sizes
from ..builder.ir.node import Node, next_serial, originating, reapply
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ..builder.ir.trees import leaves, map_leaves, map_with_prefix
from ..builder.ir.walk import Older, ancestors
from ..builder.ops.hidden import refuse_hidden_dependence
from . import rules  # noqa: F401  (fills the tables)
from .analysis.activity import active_nodes, value_inputs
from .registry import BATCH
from .transforms.batch import batch, item_of


def _mapped_first(axis: Any, value: Any) -> Tensor | None:
    if axis is None:
        return None
    x = ops.as_weak(value)
    if x.ndim == 0:
        raise ShapeError(f"vmap cannot map over {x!r}, which has no axis. Give it None in in_axes.")
    return ops.weakly_typed(ops.moveaxis)(x, ops.as_axis(axis, x.ndim), 0)


def _drawn(node: Node, count: Dim) -> Any:
    with originating(node.origin):
        at_once = (
            BATCH[P.Onnx](node, [None] * len(node.inputs), count) if node.op is P.Onnx else None
        )
        return at_once or ops.counted_loop(count, lambda i: reapply(node, node.inputs), ())[1]


def _draw_for_each(results: list[Tensor], batches: dict[Tensor, Tensor], count: Dim) -> None:
    """Add to `batches` the random numbers that the function draws without using an item."""
    mapped = set(batches)
    for node in ancestors(results, Older(batches)):
        if not mapped.isdisjoint(value_inputs(node)):
            mapped.update(node.outputs)
        elif P.draws_random(node):
            batches.update(zip(node.outputs, _drawn(node, count), strict=True))
            mapped.update(node.outputs)


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one item into a function of a batch of them, as in JAX.

    Args:
        fn: A function of Tensors, or of lists and dicts of them, or a loaded Graph. It may take
            derivatives, and may use any Tensor from outside.
        in_axes: The axis to map over, or None for an argument that all items share. A tuple gives
            one for each argument, and may follow its structure. Keyword arguments map over axis 0.
        out_axes: Where the mapped axis goes in the results, likewise.

    Returns:
        The batched function. The mapped size may be dynamic.

    Example:
        >>> g = og.Graph()
        >>> xs, w = g.input("xs", "float32", ["n", 2]), g.weight("w", np.float32([1, 2]))
        >>> per_sample = og.vmap(lambda x: og.grad((x @ w) ** 2, w))(xs)
        >>> og.Session({"d": per_sample}).run({"xs": [[1, 0], [0, 1]]})["d"].tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """
    if not callable(fn):
        raise DTypeError(f"vmap takes a function or a loaded Graph, not {fn!r:.60}.")

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes, given = (in_axes, 0), (args, kwargs)
        firsts = map_with_prefix(_mapped_first, axes, given, "in_axes")
        found = leaves(firsts, "an argument")
        if not found:
            raise ShapeError(
                "vmap needs at least one argument with an axis in in_axes. Give one of them an "
                "axis such as 0 in place of None."
            )
        count: Dim = found[0].shape[0]
        for many in found:
            count = sizes.agree(count, many.shape[0], "the mapped axes of vmap")
        batches: dict[Tensor, Tensor] = {}
        start = next_serial()

        @ops.weakly_typed
        def item(many: Tensor) -> Tensor:
            many = ops.checked_shape(many, (count, *many.shape[1:]), "an argument")
            batches[one := item_of(many)] = many
            return one

        items = iter([item(many) for many in found])
        inner, named = map_with_prefix(
            lambda axis, value: value if axis is None else next(items), axes, given, "in_axes"
        )
        returned = map_leaves(ops.as_weak, fn(*inner, **named))
        results = leaves(returned, "the result of the mapped function")
        results += [y.wide for y in results if y.wide is not None]
        sources = {one: [many] for one, many in batches.items()}
        refuse_hidden_dependence(sources, start, "vmap, where a mapped argument")
        _draw_for_each(results, batches, count)
        stacked = dict(zip(results, batch(results, batches, count), strict=True))

        @ops.weakly_typed
        def placed(axis: Any, y: Tensor) -> Tensor:
            many: Any = stacked[y]
            if axis is not None:
                return P.Identity(ops.moveaxis(many, 0, ops.as_axis(axis, many.ndim)))
            if y in active_nodes([y], batches, follow=value_inputs)[1]:
                raise ShapeError(
                    f"out_axes is None for {y!r}, which differs from item to item. Give it an axis "
                    "such as 0."
                )
            return P.Identity(y)

        return map_with_prefix(placed, out_axes, returned, "out_axes")

    return mapped
