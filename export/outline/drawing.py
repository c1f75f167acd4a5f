"""Writing boxes as local functions, each of which Netron opens with a click."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from ...builder.files.structure import inline_functions
from ..emit.grouping import DOMAIN
from ..emit.sites import bodies
from .boxes import MOST_BOXES, MOST_ENDS, Box, Packer
from .places import NEXT, Placed, Placer

_STATE = "state"
# A weight shows in every node that uses it, so a larger one shows without its numbers.
_MOST_NUMBERS = 1024


class _Level(NamedTuple):
    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]

    def new_name(self, label: str, taken: Container[str] = ()) -> str:
        """Each output needs a name of its own, and Netron does not show the spaces."""
        while label in self.outputs or label in taken:
            label += " "
        return label


def _outline(tensor: TensorProto) -> TensorProto:
    is_small = math.prod(tensor.dims) <= _MOST_NUMBERS
    return (
        tensor
        if is_small
        else TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    )


class _Drawing:
    """One graph or body."""

    def __init__(
        self,
        model: ModelProto,
        graph: GraphProto,
        placer: Placer,
        outer: Mapping[str, TensorProto],
        within: str | None = None,
    ) -> None:
        self._model, self._graph, self._placer = model, graph, placer
        outputs = [each.name for each in graph.output]
        state = {} if within else {n: info.type.tensor_type for n, info in placer.state.items()}
        self._stored = {**outer, **{each.name: _outline(each) for each in graph.initializer}}
        for name, declared in state.items():
            dims = [dim.dim_value for dim in declared.shape.dim]
            self._stored[name] = TensorProto(name=name, data_type=declared.elem_type, dims=dims)
        self._infos = {each.name: each for each in (*graph.value_info, *graph.input, *graph.output)}
        self._placed = []
        for each in placer.place(graph, within):
            node = each.node
            if (
                node.op_type == "Constant"
                and node.attribute[0].HasField("t")
                and node.output[0] not in outputs
            ):
                self._stored[node.output[0]] = _outline(node.attribute[0].t)
            else:
                self._placed.append(each)
        self.packer = Packer(self._placed, outputs, self._stored)
        # How the graph's own inputs and outputs are called where a group uses or makes them.
        inputs = [each.name for each in graph.input if each.name not in self._stored]
        self._inputs = {**_labels(inputs, "inputs"), **dict.fromkeys(state, _STATE)}
        self._outputs = _labels(
            [n for n in outputs if n.removeprefix(NEXT) not in state], "outputs"
        )
        self._outputs |= {NEXT + name: f"next {_STATE}" for name in state}

    @property
    def is_small(self) -> bool:
        ends = len(self._inputs) + len(self._outputs)
        if len(self._placed) + ends > MOST_BOXES:
            return False
        return not self._placed or self.packer.fits([Box("", [each]) for each in self._placed])

    def draw(self) -> None:
        """Change the graph in place."""
        if self.is_small:
            for each in self._placed:
                self._draw_bodies(each.node, each.path[0])
            return
        sources = {name: (label, True) for name, label in self._inputs.items()}
        sinks = {name: (label, True) for name, label in self._outputs.items()}
        boxes = self.packer.level(self._placed)
        level = self._level(boxes, sources, sinks, is_top=True)
        drawn = GraphProto(
            name=self._graph.name, doc_string=self._graph.doc_string, node=level.nodes
        )
        # An edge between two passes stands for many values, so the shape of one would mislead.
        if len({box.members[0].path[0] for box in boxes}) == 1:
            drawn.value_info.extend(self._infos_of(level))
        for ends, names in ((drawn.input, level.inputs), (drawn.output, level.outputs)):
            ends.extend(self._infos.get(name, ValueInfoProto(name=name)) for name in names)
        self._graph.CopyFrom(drawn)

    def _draw_bodies(self, node: NodeProto, within: str) -> None:
        for body in bodies(node):
            _Drawing(self._model, body, self._placer, self._stored, within).draw()

    def _infos_of(self, level: _Level) -> list[ValueInfoProto]:
        names = dict.fromkeys(name for node in level.nodes for name in (*node.input, *node.output))
        return [self._infos[name] for name in names if name in self._infos]

    def _level(
        self,
        boxes: Sequence[Box],
        sources: Mapping[str, tuple[str, bool]],
        sinks: Mapping[str, tuple[str, bool]],
        is_top: bool = False,
    ) -> _Level:
        """`sources` and `sinks` have, for each value that enters or leaves, a label for the place
        at its other end, and whether that lies in the same pass."""
        level = _Level([], [], [])
        makers = {name: box for box in boxes for name in box.makes}
        users: dict[str, list[Box]] = {}
        for box in boxes:
            for name in box.reads:
                users.setdefault(name, []).append(box)
        for box in boxes:
            if not box.children:
                self._add_node(box.members[0], level, makers, sinks)
                continue
            prefix = box.members[0].prefix
            own_sources = {
                name: (f"from {makers[name].title}", makers[name].members[0].prefix == prefix)
                if name in makers
                else sources.get(name, ("from outside", False))
                for name in box.reads
                if name not in self._stored or (is_top and name in sources)
            }
            own_sinks = {name: sinks[name] for name in box.makes if name in sinks}
            for name in box.makes:
                for user in users.get(name, ()):
                    is_same = user.members[0].prefix == prefix
                    if is_same or name not in own_sinks:
                        own_sinks[name] = f"to {user.title}", is_same
            drawn = [
                name for name in own_sources if self.packer.is_drawn(name, box, makers.get(name))
            ]
            inner = [name for name in drawn if name in makers]
            entering = _main(
                [own_sources[name] for name in drawn if name not in makers], bool(inner)
            )
            passed = [name for name in box.makes if name in users]
            # The graph's own outputs all show, also one that is a constant.
            shown = (name for name in box.makes if is_top or name not in self.packer.helpers)
            leaving = _main([sinks[name] for name in shown if name in sinks], bool(passed))
            for label in leaving:
                passed.append(level.new_name(label, users))
                level.outputs.append(passed[-1])
            level.inputs.extend(label for label in entering if label not in level.inputs)
            call = self._call(box, self._level(box.children, own_sources, own_sinks))
            call.input.extend([*inner, *entering])
            call.output.extend(passed)
            level.nodes.append(call)
        return level

    def _add_node(
        self,
        placed: Placed,
        level: _Level,
        makers: Mapping[str, Box],
        sinks: Mapping[str, tuple[str, bool]],
    ) -> None:
        node, own = placed.node, NodeProto()
        own.CopyFrom(node)
        self._draw_bodies(own, placed.path[0])
        # Netron draws no edge for a value that a body captures.
        captured = {makers[n]: n for n in placed.reads if n in makers and n not in node.input}
        own.input.extend(captured.values())
        outer = [n for n in node.input if n and n not in makers and n not in self._stored]
        labels = _labels(list(dict.fromkeys(outer)), "values")
        for position, name in enumerate(node.input):
            if name in self._stored:
                # Netron shows a constant inside its node if no other uses it, and ends names at
                # a line break.
                own.input[position] = f"{name}\n{len(level.nodes)}"
                level.nodes.append(
                    helper.make_node(
                        "Constant", [], own.input[position : position + 1], value=self._stored[name]
                    )
                )
            elif name in labels:
                own.input[position] = labels[name]
        level.inputs.extend(n for n in dict.fromkeys(labels.values()) if n not in level.inputs)
        leaving = [name for name in node.output if name in sinks]
        if len(leaving) > MOST_ENDS:
            leaving = [level.new_name(sinks[leaving[0]][0])]
            own.output.extend(leaving)
        level.outputs.extend(leaving)
        level.nodes.append(own)

    def _call(self, box: Box, level: _Level) -> NodeProto:
        # Netron titles a box with what follows the last full stop, so these only look like one.
        title = box.title.replace(".", "\N{ONE DOT LEADER}")
        # Titles repeat, and Netron does not show the domain.
        domain = f"{DOMAIN}.{len(self._model.functions)}"
        function = FunctionProto(name=title, domain=domain, value_info=self._infos_of(level))
        function.MergeFrom(
            FunctionProto(node=level.nodes, input=level.inputs, output=level.outputs)
        )
        function.opset_import.extend(self._model.opset_import)
        self._model.functions.append(function)
        name, count = box.members[0].prefix + box.title, f"{len(box.members)} nodes"
        return NodeProto(op_type=title, domain=domain, name=name, doc_string=count)


def _labels(names: Sequence[str], plural: str) -> dict[str, str]:
    """The first names stand for themselves, and too many others for one another."""
    kept = names if len(names) <= MOST_ENDS else names[:1]
    return {**dict.fromkeys(names, f"{len(names) - 1} more {plural}"), **{n: n for n in kept}}


def _main(ends: Sequence[tuple[str, bool]], has_others: bool) -> list[str]:
    """The labels to draw. Nearly every module is joined to other passes, which says nothing."""
    main = [label for label, is_same_pass in ends if is_same_pass]
    return list(dict.fromkeys(main if main or has_others else (label for label, _ in ends)))


def outlined(model: ModelProto) -> ModelProto | None:
    """The model as boxes within boxes, or None if it is small enough. `model` is used up."""
    flat = inline_functions(model) if model.functions else model
    del flat.functions[:]
    _Drawing(flat, flat.graph, Placer(flat.graph), {}).draw()
    return flat if flat.functions else None
