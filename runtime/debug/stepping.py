"""Running an exported model one node at a time, so that every value can be looked at.

Each kind of node gets a small session of its own. A value is freed after its last use and a weight
is read when it is needed, so this takes no more memory than running the whole model.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from ...builder.dtypes import to_onnx_type
from ...builder.files.storage import ProtoStorage, Storage
from ...builder.primitives import Form
from ...export.emit.sites import bodies, captures, nested_nodes, reads
from ...export.model import Assembled
from ...export.overwriting import overwritten_names
from ..check.programs import LEAN
from ..providers import Provider
from ..session import Session


class EmptySequence(list[Any]):
    """It has no element to tell its type by."""

    def __init__(self, element_type: int) -> None:
        self.element_type = element_type


def _type_of(value: Any) -> TypeProto:
    if isinstance(value, list):
        code = value.element_type if isinstance(value, EmptySequence) else None
        inner = _type_of(value[0]) if value else helper.make_tensor_type_proto(code or 1, None)
        return helper.make_sequence_type_proto(inner)
    return helper.make_tensor_type_proto(to_onnx_type(value.dtype), None)


def _is_random(node: NodeProto) -> bool:
    return Form(node.op_type, node.domain, 0, (), (), ()).is_random


class Piece:
    """Some nodes as a model of their own, which takes and gives arrays by position."""

    def __init__(self, graph: GraphProto, inputs: Sequence[str], owner: "Plan") -> None:
        self._graph, self._inputs, self._owner = graph, inputs, owner
        self._overwritten = overwritten_names(graph)
        self._session: Session | None = None

    def _opened(self, arrays: Sequence[Any]) -> Session:
        model = ModelProto()
        model.CopyFrom(self._owner.header)
        model.graph.node.extend(self._graph.node)
        model.graph.initializer.extend(self._graph.initializer)
        model.graph.output.extend(ValueInfoProto(name=each.name) for each in self._graph.output)
        model.graph.input.extend(map(helper.make_value_info, self._inputs, map(_type_of, arrays)))
        # There are some hundred sessions, and each would start threads of its own.
        return Session(model, self._owner.provider, threads=1, session_options=LEAN)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        session = self._session = self._session or self._opened(arrays)
        pairs = zip(self._inputs, arrays, strict=True)
        feeds = {
            name: array.copy() if name in self._overwritten else array for name, array in pairs
        }
        results: list[Any] = list(session.run(feeds).values())
        for position, result in enumerate(results):
            if isinstance(result, list) and not result:
                element = session._session.get_outputs()[position].type.strip(")").split("(")[-1]
                results[position] = EmptySequence(TensorProto.DataType.Value(element.upper()))
        return results


class Step:
    def __init__(self, node: NodeProto, position: int, plan: "Plan") -> None:
        self.node, self.position, self._plan = node, position, plan
        self.reads, self.outputs = reads(node), [name for name in node.output if name]
        self.is_random = any(map(_is_random, nested_nodes([node])))
        self.bodies = {a.name: Block(a.g, plan) for a in node.attribute if a.HasField("g")}
        # The values that no later step uses.
        self.frees: list[str] = []
        self._piece: Piece | None = None

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        """The node's outputs, from an array for each of `reads`."""
        self._piece = self._piece or self._plan.piece(self.node, arrays)
        return self._piece(arrays)


class Block:
    """A graph or a body, with its nodes in an order that keeps few values alive."""

    def __init__(self, graph: GraphProto, plan: "Plan") -> None:
        self._graph, self._plan = graph, plan
        self.inputs = [each.name for each in graph.input]
        self.outputs = [each.name for each in graph.output]
        self.captures = captures(graph)
        self.stored = {each.name: ProtoStorage(each) for each in graph.initializer}
        self.steps = self._ordered([Step(node, i, plan) for i, node in enumerate(graph.node)])
        last_use = {name: step for step in self.steps for name in (*step.outputs, *step.reads)}
        for name, step in last_use.items():
            step.frees.append(name)

    def _ordered(self, steps: list[Step]) -> list[Step]:
        """Depth first, the latest operand first. A derivative's factors then come just in time."""
        makers = {name: step.position for step in steps for name in step.outputs}
        pending = sorted({makers[name] for name in self.outputs if name in makers}, reverse=True)
        done: dict[int, Step] = {}
        while pending:
            step = steps[pending[-1]]
            missing = {makers[n] for n in step.reads if n in makers and makers[n] not in done}
            if missing:
                pending += sorted(missing)
            else:
                done[pending.pop()] = step
        return list(done.values())

    @functools.cached_property
    def whole(self) -> Piece:
        """The body in one run, from an array for each of `inputs` and then of `captures`."""
        return Piece(self._graph, [*self.inputs, *self.captures], self._plan)


class Plan:
    """An exported model, ready to be stepped through."""

    def __init__(self, assembled: Assembled, provider: Provider) -> None:
        model, self.provider = assembled.model, provider
        self.header = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        self.header.graph.name = "piece"
        self._pieces: dict[Any, Piece] = {}
        graph = GraphProto(node=model.graph.node, output=model.graph.output)
        self.main = Block(graph, self)
        self.stored: Mapping[str, Storage] = assembled.initializers

    def piece(self, node: NodeProto, arrays: Sequence[Any]) -> Piece:
        """Nodes that differ only in their names share one."""
        own = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        inputs = reads(node)
        # Bodies refer to what they capture by name.
        names = {n: n if bodies(node) else f"in{i}" for i, n in enumerate(inputs)}
        own.input.extend(names.get(name, "") for name in node.input)
        own.output.extend(name and f"onnxgrad.out{i}" for i, name in enumerate(node.output))
        key = own.SerializeToString(), *(_type_of(each).SerializeToString() for each in arrays)
        if key not in self._pieces:
            outputs = [ValueInfoProto(name=name) for name in own.output if name]
            graph = GraphProto(node=[own], output=outputs)
            self._pieces[key] = Piece(graph, list(names.values()), self)
        return self._pieces[key]

    def results(self, feeds: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each output with its name, as soon as it is computed."""
        values, wanted = dict(feeds), set(self.main.outputs)
        for step in self.main.steps:
            arrays = [values[n] if n in values else self.stored[n].array() for n in step.reads]
            values.update(zip(step.outputs, step(arrays), strict=True))
            yield from ((name, values[name]) for name in step.outputs if name in wanted)
            for name in step.frees:
                values.pop(name, None)
