"""What is known of a Tensor's elements before run time, and the Tensors that hold sizes.

ONNX computes shapes with ordinary operators: `x.reshape(n, -1)` is Shape, Gather, Concat and
Reshape. To infer the result's shape, a short integer Tensor carries its elements along as symbolic
sizes. Where a shape rests on a stored integer, the nodes record that, so that nobody replaces it
afterwards.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from ..dtypes import INT64, Array, is_integer
from ..errors import DTypeError, Error, ShapeError
from ..limits import MAX_FOLDED_ELEMENTS
from .node import Node, Primitive, Signature, Tensors, scope
from .sizes import Atom, Dim, Leaf, Shape, Size, leaves_of, replace_atoms
from .tensor import Tensor, UnknownShape
from .walk import ancestors


@contextmanager
def recording_reads() -> Iterator[None]:
    """Let the nodes made in the block note, in their origin, which values the block has read."""
    outer = scope.values_read
    scope.values_read = set() if outer is None else outer
    try:
        yield
    finally:
        scope.values_read = outer


def note_read(tensor: Tensor) -> None:
    """State that the structure being built holds only for the present value of `tensor`."""
    read, pending = scope.values_read, [tensor]
    while read is not None and pending:
        tensor = pending.pop()
        if tensor not in read:
            read.add(tensor)
            pending += (operand for operand in tensor.node.inputs if operand.value is not None)


def built_on(nodes: Iterable[Node]) -> set[Tensor]:
    """The tensors on whose values `nodes` were built, and which therefore cannot be replaced."""
    records = {id(node.origin.built_on): node.origin.built_on for node in nodes}
    return set().union(*filter(None, records.values()))


def known_array(tensor: Tensor) -> Array | None:
    """The elements if they are known numbers. The caller may build structure on them.

    Float weights count as unknown: users change them and differentiate with respect to them.
    """
    if tensor.value is None or tensor.value.dtype == object:
        return None
    note_read(tensor)
    return tensor.value


def known_ints(tensor: Tensor) -> tuple[int, ...] | None:
    array = known_array(tensor)
    return None if array is None else tuple(int(item) for item in array.flat)


def elements(tensor: Tensor) -> Shape:
    """The elements of a short integer tensor as sizes, symbolic where they come at run time."""
    if tensor.elements is None:
        if not is_integer(tensor.dtype):
            raise DTypeError(
                f"sizes must be integers, but {tensor!r} is not. Convert it with astype('int64')."
            )
        count = tensor.size
        if not isinstance(count, int) or count > MAX_FOLDED_ELEMENTS:
            raise ShapeError(
                f"{tensor!r} holds sizes or axes, so its length must be static and small. Pass its "
                "entries one by one, as in [t[0], t[1]]."
            )
        if tensor.value is None:
            tensor.elements = tuple(Leaf(tensor, i, is_dim=False).size() for i in range(count))
        else:
            tensor.elements = tuple(tensor.value.reshape(-1).tolist())
    if tensor.value is not None:
        note_read(tensor)
    return tensor.elements


def written_out(size: Dim, steps: int = 12) -> Dim:
    """`size` in terms of what its run-time integers come from, which shows (i + 1) - i to be 1."""
    sources: set[Leaf] = set()
    for _ in range(steps):
        numbers = [leaf for leaf in leaves_of([size]) if not leaf.is_dim and leaf not in sources]
        if not numbers:
            break
        # The newest first, so that what two terms share cancels before it is taken apart.
        leaf = max(numbers, key=lambda leaf: leaf.tensor.node.serial)
        node, found = leaf.tensor.node, None
        if node.op.fold_sizes and all(map(_may_hold_sizes, node.inputs)):
            arrays = (size_array(elements(t)).reshape(cast(Any, t.shape)) for t in node.inputs)
            found = node.op.fold_sizes(*arrays, **node.attrs)
        if found is None:
            sources.add(leaf)
        else:
            note_read(leaf.tensor)
            (size,) = replace_atoms([size], {leaf: np.asarray(found, object).flat[leaf.index]})
    return size


def _may_hold_sizes(tensor: Tensor) -> bool:
    return tensor.dtype == INT64 and tensor.has_rank and tensor.size in range(9)


def size_array(sizes: Shape) -> Array:
    symbolic = any(isinstance(size, Size) for size in sizes)
    try:
        return np.array(sizes, dtype=object if symbolic else INT64)
    except OverflowError:
        raise Error(f"the sizes {list(sizes)} do not fit in 64 bits. Use smaller ones.") from None


def _sizes_signature(*sources: Tensor, sizes: Shape, scalar: bool) -> Signature:
    return INT64, () if scalar else (len(sizes),)


def moved_sizes(sizes: Shape, env: Mapping[Tensor, Tensor]) -> Shape:
    """`sizes` after the tensors that define their leaves are replaced as in `env`."""
    moved: dict[Atom, Dim] = {}
    for leaf in leaves_of(sizes):
        source = env.get(leaf.tensor, leaf.tensor)
        if source is not leaf.tensor:
            moved[leaf] = (source.shape if leaf.is_dim else elements(source))[leaf.index]
    return replace_atoms(sizes, moved) if moved else sizes


class SizeMap:
    """Sizes that were computed before a cut, and are now read off what is fed there."""

    def __init__(self) -> None:
        self._whole: dict[Dim, Dim] = {}
        self._atoms: dict[Atom, Dim] = {}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def learn(self, old: Dim, new: Dim) -> None:
        if isinstance(old, Size) and old != new:
            self._whole.setdefault(old, new)
            offset = dict(old.terms).get((), 0)
            (monomial, factor), *others = (term for term in old.terms if term[0])
            if not others and len(monomial) == 1:
                self._atoms.setdefault(monomial[0], (new - offset) // factor)

    def apply(self, sizes: Shape, env: Mapping[Tensor, Tensor]) -> Shape:
        if self._whole:
            sizes = replace_atoms((self._whole.get(size, size) for size in sizes), self._atoms)
        return moved_sizes(sizes, env)


def _rebind_sizes(node: Node, sources: Tensors) -> Tensors:
    sizes = moved_sizes(node.attrs["sizes"], dict(zip(node.inputs, sources, strict=True)))
    return (sizes_tensor(sizes, node.attrs["scalar"]),)


# The only primitive with sizes among its attributes. Its inputs are the tensors that define their
# leaves, so every walk sees what a size depends on.
Sizes = Primitive("Sizes", _sizes_signature, differentiable=slice(0), rebind=_rebind_sizes)


def sizes_tensor(sizes: Iterable[Dim], scalar: bool = False, premises: Tensors = ()) -> Tensor:
    """An int64 vector that holds `sizes`, or a scalar that holds the only one.

    `premises` are inputs whose shapes must be as declared for the sizes to be right.
    """
    sizes = tuple(sizes)
    sources = (leaf.tensor for leaf in leaves_of(sizes))
    tensor = Sizes(*sources, *premises, sizes=sizes, scalar=scalar)
    if tensor.value is None:
        array = size_array(sizes)
        tensor.value = array.reshape(()) if scalar else array
        tensor.elements = sizes
    return tensor


def _read(node: Node) -> Tensors:
    return node.inputs[len(leaves_of(node.attrs["sizes"])) :] if node.op is Sizes else node.inputs


def leaves_under(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The inputs, weights and constants that `tensors` read or have as premises."""
    return [node.outputs[0] for node in ancestors(tensors, follow=_read) if not node.inputs]


def _rebind_shape(node: Node, inputs: Tensors) -> Tensors:
    return (shape_of(inputs[0]),)


# The shape of a tensor of unknown rank.
RuntimeShape = Primitive(
    "Shape",
    lambda x: [(INT64, (None,))],
    differentiable=slice(0),
    rebind=_rebind_shape,
    multiple_results=True,
)


def dims_tensor(dims: Shape | UnknownShape) -> Tensor:
    return RuntimeShape(dims.tensor) if isinstance(dims, UnknownShape) else sizes_tensor(dims)


def shape_of(x: Tensor) -> Tensor:
    return dims_tensor(x.dims)


def dims_in(shape: Tensor) -> Shape | UnknownShape:
    """The inverse of `dims_tensor`."""
    return shape.node.inputs[0].dims if shape.node.op is RuntimeShape else elements(shape)
