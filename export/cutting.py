"""Cutting an exported derivative into a forward file and a backward file.

The cut is made after export, so the two files together do just what the one would have done.
Each value has a key that stands for how it is computed. Values that one run has saved can then be
found in any other export of the same model, such as a derivative of higher order.
"""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper, shape_inference

from ..builder import primitives as P
from ..builder.dtypes import BOOL, FLOATS, INT32, INT64, to_onnx_type
from ..builder.files.conventions import CONSTANT_PREFIX, PRODUCER
from ..builder.importer.nodes import outer_names, subgraphs_of
from .emit.sites import nested_nodes
from .model import Assembled

# Equal for two values that are computed in the same way from the same inputs.
Key: TypeAlias = Hashable

# The types of the values that can be handed from one file to another, through any array library.
_PLAIN_TYPES = frozenset(map(to_onnx_type, (*FLOATS, BOOL, INT32, INT64)))


class Piece(NamedTuple):
    """A model that computes a part of a file."""

    assembled: Assembled
    # The names of the file's own inputs, and of the outputs that were asked for.
    inputs: list[str]
    outputs: list[str]
    # Further inputs and outputs, by name: residuals of earlier pieces, and those for later ones.
    takes: dict[str, Key]
    gives: dict[str, Key]


def _operands(node: NodeProto) -> list[str]:
    captured = set().union(*map(outer_names, subgraphs_of(node)))
    return [*node.input, *sorted(captured)]


def is_random(node: NodeProto) -> bool:
    return any(inner.op_type in P.RANDOM_OPERATORS for inner in nested_nodes([node]))


class Cuttable:
    """An exported file, from which pieces are cut.

    Args:
        inputs: How many inputs it was exported with. The key of each is its position.
        keys: A table that all exports of one model share. Each of them must include all of that
            model's outputs, so that its random nodes can be told apart by their order.
    """

    def __init__(self, assembled: Assembled, inputs: int, keys: dict[Hashable, Key]) -> None:
        self._model, self._stored = assembled
        graph = self._model.graph
        self._inputs = [info.name for info in graph.input[:inputs]]
        self.outputs = [info.name for info in graph.output]
        self._nodes = [(node, _operands(node)) for node in graph.node]
        self._types = {i.name: i.type for i in (*graph.value_info, *graph.output, *graph.input)}
        self._keys: dict[str, Key] = {name: i for i, name in enumerate(self._inputs)} | {"": None}
        for name, storage in self._stored.items():
            is_constant = name.startswith(CONSTANT_PREFIX) and storage.has_raw_form
            content = b"".join(storage.chunks()) if is_constant else storage
            self._keys[name] = keys.setdefault((storage.dtype, storage.shape, content), object())
        # What does not change from run to run is cheaper to compute than to hand over.
        self._varying = set(self._inputs)
        self._draws: dict[str, None] = {}
        for node, operands in self._nodes:
            made = node.domain, node.op_type, *(each.SerializeToString() for each in node.attribute)
            recipe: Hashable = *made, *map(self._keys.__getitem__, operands)
            if is_random(node):
                recipe = node.op_type, len(self._draws)
                self._draws.update(dict.fromkeys(filter(None, node.output)))
            for position, name in enumerate(node.output):
                self._keys.setdefault(name, keys.setdefault((recipe, position), object()))
            if any(name in self._varying for name in operands) or is_random(node):
                self._varying.update(filter(None, node.output))
        self._infer_missing_types()

    def _infer_missing_types(self) -> None:
        """Export declares no type for a value of unknown rank, nor for a step of its own."""
        if self._varying <= self._types.keys():
            return
        model = ModelProto()
        model.CopyFrom(self._model)
        model.graph.input.extend(
            helper.make_tensor_value_info(name, to_onnx_type(storage.dtype), storage.shape)
            for name, storage in self._stored.items()
            if name not in self._types
        )
        for info in shape_inference.infer_shapes(model).graph.value_info:
            if code := info.type.tensor_type.elem_type:
                self._types.setdefault(info.name, helper.make_tensor_type_proto(code, None))

    def _can_be_saved(self, name: str) -> bool:
        code = self._types.get(name, TypeProto()).tensor_type.elem_type
        return name in self._varying and code in _PLAIN_TYPES

    def _needed(
        self, outputs: Iterable[str], at_hand: Container[str]
    ) -> tuple[list[NodeProto], set[str]]:
        """The nodes that compute `outputs` from the values at hand, and all that they use."""
        used, nodes = set(outputs), []
        for node, operands in reversed(self._nodes):
            if any(name and name in used and name not in at_hand for name in node.output):
                nodes.append(node)
                used.update(operands)
        return nodes[::-1], used

    def _residuals(
        self, outputs: Sequence[str], later: Sequence[str], known: set[str]
    ) -> list[str]:
        nodes, used = self._needed(outputs, known)
        made = {name for node in nodes for name in node.output if self._can_be_saved(name)}
        # A value need not be kept for its shape alone.
        for node, operands in self._nodes:
            if node.op_type in ("Shape", "Size") and operands[0] in made:
                made.update(filter(self._can_be_saved, node.output))
        # Any derivative must see the same random numbers, also one that is not foreseen.
        wanted = self._needed(later, made | known)[1] | (used & self._draws.keys())
        wanted &= made - known
        return [name for name in self._keys if name in wanted]

    def piece(
        self,
        inputs: int,
        outputs: Sequence[str],
        later: Sequence[str] | None,
        saved: Container[Key],
    ) -> Piece:
        """Cut out the model for `outputs`, which also gives the residuals for the `later` ones.

        It takes the first `inputs` inputs of the file. It also takes the values whose keys are in
        `saved`, and does not compute those again.
        """
        known = {n for n, key in self._keys.items() if key in saved and self._can_be_saved(n)}
        known.difference_update(outputs)
        residuals = [] if later is None else self._residuals(outputs, later, known)
        nodes, used = self._needed([*outputs, *residuals], known)
        # A node with several outputs may have to run for one that was not saved.
        made = dict.fromkeys(name for node in nodes for name in node.output)
        fed = (used & known) - made.keys()
        takes = {name: key for name, key in self._keys.items() if name in fed}
        stored = {name: storage for name, storage in self._stored.items() if name in used}
        results = dict.fromkeys([*outputs, *residuals])
        graph = helper.make_graph(
            nodes,
            "piece",
            self._declared([*self._inputs[:inputs], *takes, *stored]),
            self._declared(results),
            value_info=self._declared(name for name in made if name not in results),
        )
        model = ModelProto(
            graph=graph,
            producer_name=PRODUCER,
            ir_version=self._model.ir_version,
            opset_import=self._model.opset_import,
        )
        gives = {name: self._keys[name] for name in residuals}
        return Piece(Assembled(model, stored), self._inputs[:inputs], list(outputs), takes, gives)

    def _declared(self, names: Iterable[str]) -> list[ValueInfoProto]:
        return [helper.make_value_info(n, self._types[n]) for n in names if n in self._types]
