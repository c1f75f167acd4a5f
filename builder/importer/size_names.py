"""Which dimensions of a file's inputs are one size.

Exporters give one name to sizes that differ, so each dimension starts with a size of its own. Two
of one name are joined where the model combines them axis by axis. There it would fail if they
differed, or broadcast, and allowing for that would cost a sum in every layer. Export makes the file
check what was joined.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral

from onnx import NodeProto

from .. import primitives as P
from ..errors import ShapeError, UnknownNameError, suggestion
from ..ir import sizes
from ..ir.node import Node
from ..ir.sizes import Atom, Dim, Size
from ..ir.tensor import Tensor
from ..ir.values import moved_sizes
from ..ir.walk import ancestors

# An input's dimensions, or None for an unknown rank.
Declared = Sequence[int | str | None] | None
# An input's name and one of its axes.
Axis = tuple[str, int]


def with_shapes(
    declared: Mapping[str, Declared], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Declared]:
    """The inputs' dimensions, where those that a user has given stand for the file's."""
    result = dict(declared)
    for name, shape in shapes.items():
        if name not in declared:
            hint = suggestion(str(name), declared)
            raise UnknownNameError(f"the model has no input {name!r} to give a shape. {hint}")
        is_listed = isinstance(shape, list | tuple)
        if not is_listed or not all(isinstance(n, Integral) and 0 <= n < 2**63 for n in shape):
            raise ShapeError(f"the shape of {name!r} must list ints of 0 or more, not {shape!r}.")
        own = declared[name]
        if own is not None and (
            len(own) != len(shape)
            or any(isinstance(a, int) and a != b for a, b in zip(own, shape, strict=True))
        ):
            raise ShapeError(
                f"the input {name!r} is declared as {own}, so it cannot be {shape}. Change only "
                "its dynamic sizes."
            )
        result[name] = list(map(int, shape))
    return result


def _aligned(shapes: Iterable[Sequence[Dim]]) -> Iterator[tuple[Dim, Dim]]:
    for first, second in itertools.combinations(set(map(tuple, shapes)), 2):
        yield from zip(reversed(first), reversed(second), strict=False)


def _combined(node: Node) -> Iterable[tuple[Dim, Dim]]:
    """The pairs of sizes that a node requires to be equal, or broadcasts."""
    op, x, y = node.op, node.inputs[:1], node.outputs[0]
    if P.bodies_of(node):
        loop = P.LoopParts(node) if op is P.Loop else None
        first_step = dict(zip(loop.state, loop.initial, strict=True)) if loop else {}
        inside = (inner for body in P.bodies_of(node) for inner in body.nodes)
        pairs = {pair for inner in inside for pair in _combined(inner)}
        return [(a, b) for a, b in (moved_sizes(pair, first_step) for pair in pairs)]
    if not all(each.has_rank for each in (y, *node.inputs)):
        return ()
    if op.elementwise:
        return _aligned(each.shape for each in node.inputs)
    if op is P.Concat:
        return _aligned(P.replace_axes(t.shape, [node.attrs["axis"]], [1]) for t in node.inputs)
    if op is P.MatMul:
        a, b = (each.shape for each in node.inputs)
        return [(a[-1], b[-2]), *_aligned([a[:-2], b[:-2]])]
    if op is P.Reshape:
        return [(x[0].size, y.size)]
    return _aligned([x[0].shape, y.shape]) if op in (P.Expand, P.Assume) else ()


class SizeNames:
    """The name under which each dimension of the inputs is declared, as import learns it.

    With `bind`, all sizes of one name are joined from the start.
    """

    def __init__(self, declared: Mapping[str, Declared], bind: bool) -> None:
        self._declared = declared
        self._written = {
            (name, axis): size
            for name, dims in declared.items()
            for axis, size in enumerate(dims or ())
            if isinstance(size, str)
        }
        # Each axis stands for itself, or for an earlier one of its name.
        self._leaders: dict[Axis, Axis] = {}
        self._labels: dict[Axis, str] = {}
        firsts: dict[str, Axis] = {}
        taken = set(self._written.values())
        for axis, name in self._written.items():
            first = firsts.setdefault(name, axis)
            self._leaders[axis] = first if bind else axis
            numbered = (f"{name}_{i}" for i in itertools.count(2))
            label = name if axis == first else next(n for n in numbered if n not in taken)
            self._labels[axis] = label
            taken.add(label)
        self.are_stale = False

    def dims_of(self, name: str) -> Declared:
        dims = self._declared[name]
        return dims and [
            self._labels[self._leaders[name, axis]] if isinstance(size, str) else size
            for axis, size in enumerate(dims)
        ]

    def joined(self) -> list[list[Axis]]:
        """The groups of axes that count as one size."""
        groups: dict[Axis, list[Axis]] = {}
        for axis, leader in self._leaders.items():
            groups.setdefault(leader, []).append(axis)
        return [group for group in groups.values() if len(group) > 1]

    def watched(
        self, nodes: Iterable[NodeProto], values: Mapping[str, Tensor]
    ) -> Iterator[NodeProto]:
        """Hand out `nodes`, and learn from what each adds to `values`.

        If sizes `are_stale` afterwards, the nodes may have been cut short and must be built again.
        """
        self.are_stale = False
        axes: dict[Atom, Axis] = {}
        for name, axis in set(self._leaders.values()):
            size = values[name].shape[axis]
            assert isinstance(size, Size) and size.atom is not None
            axes[size.atom] = name, axis
        seen: set[Tensor] = set()
        compared: set[tuple[Dim, Dim]] = set()
        is_open = self._is_open()
        for proto in nodes:
            yield proto
            if not is_open:
                continue
            for node in ancestors((values[name] for name in proto.output if name), seen):
                seen.update(node.outputs)
                for pair in _combined(node):
                    if pair[0] != pair[1] and pair not in compared:
                        compared.add(pair)
                        self._join_for(pair, axes)
            if self.are_stale and not self._is_open():
                return

    def _is_open(self) -> bool:
        """Whether a name still stands for several sizes."""
        return len(set(self._leaders.values())) > len(set(self._written.values()))

    def _join_for(self, pair: tuple[Dim, Dim], axes: Mapping[Atom, Axis]) -> None:
        """Join the fewest axes that make the two sizes equal, if their names can."""
        leaves = [leaf for leaf in sizes.leaves_of(pair) if leaf in axes]
        leaders = {leaf: self._leaders[axes[leaf]] for leaf in leaves}
        present = sorted(set(leaders.values()), key=list(self._written).index)

        def is_equal(joins: Mapping[Axis, Axis]) -> bool:
            chosen: dict[Axis, Dim] = {}
            same: dict[Atom, Dim] = {
                leaf: chosen.setdefault(joins.get(leader, leader), leaf.size())
                for leaf, leader in leaders.items()
            }
            return len(set(sizes.replace_atoms(pair, same))) == 1

        by_name: dict[str, Axis] = {}
        needed = {axis: by_name.setdefault(self._written[axis], axis) for axis in present}
        if is_equal({}) or not is_equal(needed):
            return
        for axis in present:
            others = [each for each in needed if each != axis]
            firsts = {needed[each]: each for each in reversed(others)}
            fewer = {each: firsts[needed[each]] for each in others}
            if is_equal(fewer):
                needed = fewer
        self._leaders = {axis: needed.get(old, old) for axis, old in self._leaders.items()}
        self.are_stale = True
