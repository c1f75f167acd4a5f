"""Where each node belongs: in which pass, in which modules, and with which forward node."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from ..emit.sites import Sites, bodies, nested_nodes, reads

NEXT, UPDATE = "next/", "update"
_Shapes = Mapping[str, list[int | None]]


class Placed(NamedTuple):
    node: NodeProto
    position: int
    # The values whose numbers it uses.
    reads: list[str]
    # The titles of the boxes around it, from the pass inwards.
    path: tuple[str, ...]
    # What the names of the pass's boxes start with, as those of its nodes do.
    prefix: str


def _shapes(graph: GraphProto) -> _Shapes:
    types = {i.name: i.type.tensor_type for i in (*graph.input, *graph.value_info, *graph.output)}
    return {
        name: [dim.dim_value if dim.HasField("dim_value") else None for dim in each.shape.dim]
        for name, each in types.items()
        if each.HasField("shape")
    }


def _signals(graph: GraphProto, used: Sequence[list[str]], shapes: _Shapes) -> set[str]:
    """The empty values by which export orders the runtime's work, and what only they use."""
    wanted, signals = {each.name for each in graph.output}, set[str]()
    for node, names in zip(reversed(graph.node), reversed(used), strict=True):
        if all(name not in wanted or shapes.get(name) == [0] for name in node.output):
            signals.update(node.output)
        else:
            wanted.update(names)
    return signals


def _only(candidates: set[str | None]) -> str | None:
    known = candidates - {None}
    return known.pop() if len(known) == 1 else None


def _owners(
    update: Sequence[NodeProto], state: Collection[str], shapes: _Shapes
) -> dict[str, str | None]:
    """For each value of a step's update, the one weight that it serves, or None."""
    owners: dict[str, str | None] = {}
    for name in state:
        # The optimizer's sums for the weight `w` have names such as `optimizer/mean/w`.
        tails = (name.split("/", cut)[-1] for cut in range(name.count("/"), -1, -1))
        owner = next(tail for tail in tails if tail in state)
        owners[name] = None if owner.startswith("optimizer/") else owner
    # Single numbers, such as the rate or the norm of all gradients, serve every weight.
    single = {name for name, shape in shapes.items() if all(size == 1 for size in shape)}
    users: dict[str, list[NodeProto]] = {}
    for node in update:
        for name in set(node.input) - single:
            users.setdefault(name, []).append(node)
    # A gradient has no owner until what is made of it meets its weight.
    for _ in range(2):
        for node in update:
            found = _only({owners.get(name) for name in node.input if name not in single})
            owners.update(dict.fromkeys(node.output, owners.get(node.output[0]) or found))
        for name in reversed(users):
            owners[name] = owners.get(name) or _only({owners[n.output[0]] for n in users[name]})
    return owners


def _titles(paths: Sequence[str]) -> list[str]:
    """Each path from the one before it on, unless that leaves a bare number."""
    pairs = zip(["", *paths], paths, strict=False)
    tails = [path.removeprefix(f"{outer}.") for outer, path in pairs]
    both = zip(tails, paths, strict=True)
    return [".".join(path.split(".")[-2:]) if tail.isdecimal() else tail for tail, path in both]


class Placer:
    """Places the nodes of a model's graph, and then of the bodies in it."""

    def __init__(self, main: GraphProto) -> None:
        self._sites = Sites(main)
        outputs = {each.name for each in main.output}
        # The inputs that a training step carries from one step to the next.
        self.state = {each.name: each for each in main.input if NEXT + each.name in outputs}
        self._shapes: dict[str, list[int | None]] = {}
        # The modules of the node that first uses each weight.
        self._homes: dict[str, tuple[str, ...]] = {}
        for node in nested_nodes(main.node):
            for name in node.input:
                if name in self.state and not self._homes.get(name):
                    self._homes[name] = self._sites.of(node).modules

    def place(self, graph: GraphProto, within: str | None) -> list[Placed]:
        """`within` is the pass that a body's node belongs to, or None for the main graph."""
        self._shapes.update(_shapes(graph))
        nodes = list(graph.node)
        found, used = list(map(self._sites.of, nodes)), list(map(reads, nodes))
        # A node that waits for a derivative, or works on its results, belongs with it.
        orders: dict[str, int] = {}
        for node, site, names in zip(nodes, found, used, strict=True):
            order = site.order or max((orders.get(name, 0) for name in names), default=0)
            orders.update(dict.fromkeys(filter(None, node.output), order))
        highest = max(orders.values(), default=0)
        signals = _signals(graph, used, self._shapes) if highest else set()
        used = [
            [name for name in names if (name in signals) == signals.issuperset(node.output)]
            for node, names in zip(nodes, used, strict=True)
        ]
        # A step's update is all that neither the loss nor its derivative needs.
        needed, is_update = {"loss"}, [within == UPDATE] * len(nodes)
        for i in reversed(range(len(nodes))) if self.state and within is None else ():
            is_update[i] = not found[i].order and needed.isdisjoint(nodes[i].output)
            needed.update(() if is_update[i] else used[i])
        owners = _owners(list(compress(nodes, is_update)), self.state, self._shapes)
        placed = []
        for i, (node, site) in enumerate(zip(nodes, found, strict=True)):
            order = max((orders.get(name, 0) for name in node.output), default=0)
            title = f"backward, order {order}" if highest > 1 else "backward"
            title, prefix = (title, f"grad{order}/") if order else ("forward", "")
            inner = [*_titles(site.modules), *filter(None, [site.forward.rpartition("/")[2]])]
            if is_update[i]:
                title, prefix, owner = UPDATE, "optimizer/", owners[node.output[0]]
                inner = _titles([*self._homes.get(owner, ()), owner]) if owner else ["shared"]
                # The branches that take or refuse the update stay in sight.
                inner = [] if bodies(node) else inner
            elif signals.issuperset(node.output):
                inner = ["ordering"]
            placed.append(Placed(node, i, used[i], (title, *inner), prefix))
        return placed
