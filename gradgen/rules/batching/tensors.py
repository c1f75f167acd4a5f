"""Batching the primitives that move, index, reduce and multiply."""

import math
from typing import Any

from ....builder import ops
from ....builder import primitives as P
from ....builder.dtypes import INT64
from ....builder.ir.node import Node, Tensors
from ....builder.ir.sizes import Atom, Derived, Dim, Leaf, atoms_of, leaves_of, product, terms_of
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements, sizes_tensor
from ...registry import Shared, Tangents, batch_rule
from ...transforms.batch import Ragged, aligned, batched, broadcasting


def all_batched(node: Node, inputs: Tangents, count: Dim) -> list[Tensor]:
    return [batched(x, many, count) for x, many in zip(node.inputs, inputs, strict=True)]


def _require_shared(sizes: Tangents) -> None:
    if any(many is not None for many in sizes):
        raise Ragged


_SIZE_FUNCTIONS = {"floordiv": ops.floor_divide, "min": ops.minimum, "max": ops.maximum}


@batch_rule(P.Sizes)
def _size_as_number(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    """A scalar, such as the number of steps that a loop has taken, may differ between items."""
    if not node.attrs["scalar"]:
        raise Ragged
    given, values = dict(zip(node.inputs, inputs, strict=True)), dict[Atom, Any]()

    def evaluated(size: Dim) -> Any:
        return sum(k * math.prod(values[a] for a in atoms) for atoms, k in terms_of(size))

    for atom in atoms_of(node.attrs["sizes"]):
        if isinstance(atom, Leaf) and (many := given[atom.tensor]) is not None:
            if atom.is_dim:
                raise Ragged
            column = ops.reshape(many, [count, atom.tensor.size])[:, atom.index]
            values[atom] = ops.astype(column, INT64)
        elif isinstance(atom, Derived) and atom.kind in _SIZE_FUNCTIONS:
            values[atom] = _SIZE_FUNCTIONS[atom.kind](*map(evaluated, atom.args))
        elif any(given[leaf.tensor] is not None for leaf in leaves_of([atom.size()])):
            raise Ragged
        else:
            values[atom] = ops.as_tensor(atom.size())
    return ops.broadcast_to(evaluated(*node.attrs["sizes"]), [count])


@batch_rule(P.Iota, P.Contents)
def _ragged(node: Node, inputs: Tangents, count: Dim) -> None:
    raise Ragged


@batch_rule(P.Normalize, P.Surrogate)
def _on_last_axes(node: Node, inputs: Tangents, count: Dim) -> Tensors:
    return node.op.bind(all_batched(node, inputs, count), node.attrs)


@batch_rule(P.Bypass)
def _bypass(node: Node, inputs: Tangents, count: Dim) -> list[Shared]:
    skipped = (x if many is None else many for x, many in zip(node.inputs, inputs, strict=True))
    return [Shared(node.op(*skipped, **node.attrs))]


@batch_rule(P.Rounding, P.LostGradient)
def _rounding(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    causes = (x if many is None else many for x, many in zip(node.inputs, inputs, strict=True))
    return node.op(batched(node.inputs[0], inputs[0], count), *list(causes)[1:], **node.attrs)


@batch_rule(P.Clip)
def _clip(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    if inputs[1] is None and inputs[2] is None:
        return broadcasting(node, inputs, count)
    # Clip takes only scalar bounds. On a bound the derivative goes to it, here as there.
    x, low, high = (aligned(t, node.outputs[0].ndim) for t in all_batched(node, inputs, count))
    raised = ops.where(x <= low, low, x)
    return ops.where(raised >= high, high, raised)


@batch_rule(P.MatMul)
def _matmul(node: Node, inputs: Any, count: Dim) -> Tensor:
    a, b = node.inputs
    if a.shape[-1] == 1 and b.shape[-2] == 1:
        rank, pairs = node.outputs[0].ndim, zip(node.inputs, inputs, strict=True)
        return P.Mul(*(x if many is None else aligned(many, rank) for x, many in pairs))
    if inputs[0] is None and a.ndim == 2 and b.shape[-1] == 1:
        # A shared matrix on the right makes one product of all the items.
        return P.MatMul(inputs[1].mT, a.mT).mT
    return broadcasting(node, inputs, count)


@batch_rule(P.Reshape, P.Assume)
def _reshape(node: Node, inputs: Any, count: Dim) -> Tensor:
    _require_shared(inputs[1:])
    return node.op(inputs[0], sizes_tensor([count, *node.outputs[0].shape]), **node.attrs)


@batch_rule(P.Expand)
def _expand(node: Node, inputs: Any, count: Dim) -> Tensor:
    _require_shared(inputs[1:])
    shape = node.outputs[0].shape
    return ops.broadcast_to(aligned(inputs[0], len(shape)), [count, *shape])


@batch_rule(P.Transpose)
def _transpose(node: Node, inputs: Tensors, count: Dim) -> Tensor:
    return P.Transpose(inputs[0], perm=(0, *(axis + 1 for axis in node.attrs["perm"])))


@batch_rule(P.Flip, P.Slice, P.Pad, P.ReduceSum, P.ReduceProd, P.ReduceMax, P.ReduceMin)
def _on_axes(node: Node, inputs: Any, count: Dim) -> Tensor:
    _require_shared(inputs[1:])
    axes = tuple(axis + 1 for axis in node.attrs["axes"])
    return node.op(inputs[0], *node.inputs[1:], **{**node.attrs, "axes": axes})


@batch_rule(P.CumSum, P.Softmax, P.LogSoftmax)
def _on_axis(node: Node, inputs: Any, count: Dim) -> Tensor:
    return node.op(inputs[0], *node.inputs[1:], **{**node.attrs, "axis": node.attrs["axis"] + 1})


@batch_rule(P.Concat)
def _concat(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    return P.Concat(*all_batched(node, inputs, count), axis=node.attrs["axis"] + 1)


def _among_all_items(index: Tensor, length: Dim) -> Tensor:
    """Each item's indices, as positions in the items' axes laid end to end."""
    # Looking an index up wraps a negative one, and fails on one that is out of range.
    return ops.take(ops.iota(length), index, 0) + ops.iota(index.shape[0], 0, index.ndim) * length


def _take_each(many: Tensor, index: Tensor, axis: int) -> Tensor:
    count, *shape = many.shape
    merged = [*shape[:axis], count * shape[axis], *shape[axis + 1 :]]
    rows = ops.reshape(ops.moveaxis(many, 0, axis), merged)
    return ops.moveaxis(ops.take(rows, _among_all_items(index, shape[axis]), axis), axis, 0)


def _take_add_each(updates: Tensor, index: Tensor, length: Dim, axis: int) -> Tensor:
    count, updates = index.shape[0], ops.moveaxis(updates, 0, axis)
    rows = ops.take_add(updates, _among_all_items(index, length), count * length, axis)
    split = [*rows.shape[:axis], count, length, *rows.shape[axis + 1 :]]
    return ops.moveaxis(ops.reshape(rows, split), axis, 0)


@batch_rule(P.Take)
def _take(node: Node, inputs: Any, count: Dim) -> Tensor:
    (many, index), axis = inputs, node.attrs["axis"]
    if index is None:
        return _on_axis(node, inputs, count)
    if many is None:
        return ops.moveaxis(ops.take(node.inputs[0], index, axis), axis, 0)
    return _take_each(many, index, axis)


@batch_rule(P.TakeAdd)
def _take_add(node: Node, inputs: Any, count: Dim) -> Tensor:
    _require_shared(inputs[2:])
    if inputs[1] is None:
        return _on_axis(node, inputs, count)
    updates, axis = batched(node.inputs[0], inputs[0], count), node.attrs["axis"]
    return _take_add_each(updates, inputs[1], node.outputs[0].shape[axis], axis)


@batch_rule(P.TakeAlong, P.TakeAlongAdd)
def _along(node: Node, inputs: Tangents, count: Dim) -> Tensor:
    _require_shared(inputs[2:])
    shape = [sizes_tensor([count, *elements(each)]) for each in node.inputs[2:]]
    return node.op(*all_batched(node, inputs, count)[:2], *shape, axis=node.attrs["axis"] + 1)


@batch_rule(P.GatherND)
def _gather_nd(node: Node, inputs: Any, count: Dim) -> Tensor:
    (x, index), (many, indices) = node.inputs, inputs
    if many is None:
        return P.GatherND(x, indices)
    depth = int(index.shape[-1])
    rows = ops.reshape(many, [count, product(x.shape[:depth]), *x.shape[depth:]])
    if indices is None:
        return ops.take(rows, ops.flat_index(index, x.shape), 1)
    return _take_each(rows, ops.flat_index(indices, x.shape), 0)


@batch_rule(P.GatherNDAdd)
def _gather_nd_add(node: Node, inputs: Any, count: Dim) -> Tensor:
    _require_shared(inputs[2:])
    shape, index = node.outputs[0].shape, node.inputs[1]
    length, updates = (
        product(shape[: int(index.shape[-1])]),
        batched(node.inputs[0], inputs[0], count),
    )
    if inputs[1] is None:
        rows = ops.take_add(updates, ops.flat_index(index, shape), length, 1)
    else:
        rows = _take_add_each(updates, ops.flat_index(inputs[1], shape), length, 0)
    return ops.reshape(rows, [count, *shape])
