"""Putting nodes into boxes within boxes, so that no level is too long or too wide to read."""

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from .places import Placed

# For one level, counting the boxes of its inputs and outputs.
MOST_BOXES = 44
# More inputs or outputs than this, of a model or of one node, are drawn as one.
MOST_ENDS = 8
# A module of up to this many nodes shows them, and not its own modules.
_FEW_NODES = 16
_MOST_PARTS = 8
# Roughly what Netron's layout takes, in pixels: a box, and an edge that passes between boxes.
_BOX_WIDTH, _EDGE_WIDTH, _MOST_WIDTH = 150, 50, 1200


class Box:
    """A node or, if it has children, a group of them."""

    def __init__(self, title: str, members: Sequence[Placed], children: Sequence["Box"] = ()):
        self.title, self.members, self.children = title, members, children
        self.makes = {name: None for each in members for name in each.node.output if name}
        self.reads = {n: None for each in members for n in each.reads if n not in self.makes}
        self.last = max(each.position for each in members)


def _width(edges: set[tuple[int, int]], count: int) -> int:
    """Of `count` boxes in rows, where each edge leads to a lower row."""
    edges = {(min(edge), max(edge)) for edge in edges}
    rows = [0] * count
    for a, b in sorted(edges):
        rows[b] = max(rows[b], rows[a] + 1)
    # A box that nothing leads to sits just above its first user.
    for a in set(range(count)) - {b for _, b in edges}:
        rows[a] = min((rows[b] - 1 for source, b in edges if source == a), default=0)
    boxes = Counter(rows)
    passing = Counter(row for a, b in edges for row in range(rows[a] + 1, rows[b]))
    return max(boxes[row] * _BOX_WIDTH + passing[row] * _EDGE_WIDTH for row in boxes)


class Packer:
    """Arranges the nodes of one graph.

    Args:
        stored: The values that show inside the nodes that use them.
    """

    def __init__(self, placed: Sequence[Placed], outputs: Iterable[str], stored: Container[str]):
        self._stored = stored
        self._users: dict[str, list[int]] = {name: [-1] for name in outputs}
        for each in placed:
            for name in each.reads:
                self._users.setdefault(name, []).append(each.position)
        # What follows from sizes and stored values alone. Export shares it among all modules.
        self.helpers: set[str] = set()
        for each in placed:
            operands = [name for name in each.reads if name not in stored]
            is_size = each.node.op_type in ("Shape", "Size")
            if is_size or self.helpers.issuperset(operands):
                self.helpers.update(each.node.output)

    def is_drawn(self, name: str, user: Box, maker: Box | None) -> bool:
        """Whether a value gets an edge. Helpers would join every group to every other."""
        if not user.children or name not in self.helpers:
            return True
        return maker is not None and self.helpers.issuperset(maker.makes)

    def fits(self, boxes: Sequence[Box]) -> bool:
        if len(boxes) > MOST_BOXES:
            return False
        makers = {name: box for box in boxes for name in box.makes}
        inside = {each.position for box in boxes for each in box.members}
        # What a group takes from outside, or gives to it, is drawn as one value.
        pairs: list[tuple[object, object]] = []
        for box in boxes:
            own = box.members[0].node.input
            is_one = box.children or len(own) > MOST_ENDS
            for name in box.reads:
                is_direct = name in makers or box.children or name in own
                if (
                    is_direct
                    and name not in self._stored
                    and self.is_drawn(name, box, makers.get(name))
                ):
                    pairs.append((makers.get(name, "" if is_one else name), box))
            leaving = [n for n in box.makes if not inside.issuperset(self._users.get(n, ()))]
            is_one = box.children or len(leaving) > MOST_ENDS
            pairs += [(box, (name,)) for name in leaving[: 1 if is_one else None]]
        sources = [a for a, _ in pairs if not isinstance(a, Box)]
        numbers = {
            key: i
            for i, key in enumerate(dict.fromkeys([*sources, *boxes, *(b for _, b in pairs)]))
        }
        edges = {(numbers[a], numbers[b]) for a, b in pairs}
        return len(numbers) <= MOST_BOXES and _width(edges, len(numbers)) <= _MOST_WIDTH

    def level(self, members: Sequence[Placed], depth: int = 0) -> list[Box]:
        """The boxes for nodes whose paths agree up to `depth`."""
        nodes = [Box(each.node.op_type, [each]) for each in members[: _FEW_NODES + 1]]
        if depth and len(members) <= _FEW_NODES and self.fits(nodes):
            return nodes
        groups: dict[str | int, list[Placed]] = {}
        for each in members:
            groups.setdefault(
                each.path[depth] if depth < len(each.path) else each.position, []
            ).append(each)
        if len(groups) == 1 and len(members) > 1:
            return self.level(members, depth + 1)
        boxes = [
            Box(title, group, self.level(group, depth + 1))
            if isinstance(title, str) and (len(group) > 1 or not depth)
            else Box(group[0].node.op_type, group)
            for title, group in groups.items()
        ]
        boxes.sort(key=lambda box: box.last)
        return self._fitted(boxes, depth) if depth else boxes

    def _joined(self, boxes: Sequence[Box], depth: int) -> Box:
        if len(boxes) == 1:
            return boxes[0]
        members = sorted(
            (each for box in boxes for each in box.members), key=lambda each: each.position
        )
        titled = [box for box in boxes if _is_module(box, depth)] or boxes
        title = " … ".join(dict.fromkeys([titled[0].title, titled[-1].title]))
        return Box(title, members, self._fitted(boxes, depth))

    def _fitted(self, boxes: Sequence[Box], depth: int) -> list[Box]:
        """The boxes, joined into fewer if they have to be."""
        if len(boxes) < 3 or self.fits(boxes):
            return list(boxes)
        # Modules stay in sight if it is enough to join the loose nodes between them.
        runs = [
            list(run)
            for _, run in itertools.groupby(
                boxes, lambda box: box if _is_module(box, depth) else None
            )
        ]
        if 1 < len(runs) < len(boxes):
            joined = [self._joined(run, depth) for run in runs]
            if self.fits(joined):
                return joined
        count = min(max(math.ceil(len(boxes) / _FEW_NODES), 2), _MOST_PARTS)
        cuts = [len(boxes) * i // count for i in range(count + 1)]
        return [self._joined(boxes[start:end], depth) for start, end in itertools.pairwise(cuts)]


def _is_module(box: Box, depth: int) -> bool:
    """A path ends in a forward node, and all before that are modules."""
    return bool(box.children) and len(box.members[0].path) > depth + 1
