"""Named steps as protobuf."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from onnx import AttributeProto, GraphProto, TypeProto, helper

from ...builder import primitives as P
from ...builder.files.conventions import FORWARD_KEY, ORDER_KEY
from ...builder.files.marks import add_mark
from ...builder.ir.node import Origin
from ...builder.ir.sizes import Dim, Leaf, Size, leaves_of
from ...builder.ir.tensor import Tensor, UnknownShape
from .naming import UniqueNames
from .steps import Block, Step, Value


class Types:
    """Declares tensors, with one label for each distinct symbolic size."""

    def __init__(self, inputs: list[Value], labels_inner_sizes: bool) -> None:
        tensors = [(value.name, value.tensor) for value in inputs if value.tensor is not None]
        found = [(n, a, s) for n, t in tensors if t.has_rank for a, s in enumerate(t.shape)]
        symbolic = [(name, axis, size) for name, axis, size in found if isinstance(size, Size)]
        self._names = UniqueNames()
        self._labels: dict[Dim, str] = {}
        for _, _, size in symbolic:
            if isinstance(size.atom, Leaf) and size.atom.label and size not in self._labels:
                self._labels[size] = self._names.claim(size.atom.label)
        uses = Counter(size for _, _, size in symbolic)
        # A label would promise nothing for these, so they stay as their inputs declared them.
        self._unnamed: set[Dim] = set()
        for name, axis, size in symbolic:
            if size not in self._labels:
                self._labels[size] = self._names.claim(self._spelt(size) or f"{name}_dim{axis}")
                if uses[size] == 1 and isinstance(size.atom, Leaf):
                    self._unnamed.add(size)
        self._types: dict[Any, TypeProto] = {}
        self._inner_labels = None if labels_inner_sizes else {"", *self._labels.values()}

    def _spelt(self, size: Size) -> str | None:
        is_named = all(leaf.label for leaf in leaves_of([size]))
        return str(size) if is_named and len(str(size)) <= 48 else None

    def of(self, tensor: Tensor) -> TypeProto:
        key = tensor.dtype, tensor.dims
        if key not in self._types:
            dims = tensor.dims
            for size in dims if isinstance(dims, tuple) else ():
                if isinstance(size, Size) and size not in self._labels:
                    self._labels[size] = self._names.claim(self._spelt(size) or "size")
            made = self._types[key] = P.type_proto(tensor, self._labels)
            for axis, size in enumerate(dims if isinstance(dims, tuple) and self._unnamed else ()):
                if size in self._unnamed:
                    made.tensor_type.shape.dim[axis].Clear()
        return self._types[key]

    def inner(self, tensor: Tensor) -> TypeProto:
        """For a value between two nodes. tract takes each label for a formula, and compares it."""
        found, allowed = self.of(tensor), self._inner_labels
        if allowed is None or all(dim.dim_param in allowed for dim in found.tensor_type.shape.dim):
            return found
        unlabelled = TypeProto()
        unlabelled.CopyFrom(found)
        for dim in unlabelled.tensor_type.shape.dim:
            if dim.dim_param not in allowed:
                dim.Clear()
        return unlabelled

    def declared(self, tensor: Tensor) -> TypeProto:
        """For an input or output, which the checker wants to have a rank."""
        dims, result = tensor.dims, self.of(tensor)
        if (
            isinstance(dims, UnknownShape)
            and dims.declared
            and dims.declared.HasField("tensor_type")
        ):
            shape = dims.declared.tensor_type.shape
            if dims.declared.tensor_type.HasField("shape"):
                return helper.make_tensor_type_proto(
                    result.tensor_type.elem_type, [None] * len(shape.dim)
                )
        return result


class GraphWriter:
    def __init__(self, types: Types, forward_names: Mapping[Origin, str]) -> None:
        self._types, self._forward_names = types, forward_names
        self._attributes: dict[Any, AttributeProto] = {}

    def write(self, graph: GraphProto, block: Block, name: str, is_main: bool = False) -> None:
        graph.name = name
        declare = self._types.declared if is_main else self._types.of
        for infos, values in ((graph.input, block.inputs), (graph.output, block.outputs)):
            for value in values:
                assert value.tensor is not None
                infos.add(name=value.name, type=declare(value.tensor))
        outputs = set(block.outputs)
        for step in block.steps:
            self._node(graph, step)
            for result in step.outputs:
                tensor = None if result is None or result in outputs else result.tensor
                if result is not None and tensor is not None and tensor.has_rank:
                    graph.value_info.add(name=result.name, type=self._types.inner(tensor))

    def _node(self, graph: GraphProto, step: Step) -> None:
        node = graph.node.add(
            op_type=step.op_type,
            name=step.name,
            input=["" if value is None else value.name for value in step.inputs],
            output=["" if value is None else value.name for value in step.outputs],
        )
        # WebGPU takes an absent last input of Split for a given one.
        if step.op_type == "Split" and not node.input[-1]:
            node.input.pop()
        if step.domain:
            node.domain = step.domain
        for name, value in step.attrs.items():
            if isinstance(value, Block):
                attribute = node.attribute.add(name=name, type=AttributeProto.GRAPH)
                self.write(attribute.g, value, f"{step.name}/{name}")
            else:
                node.attribute.append(self._attribute(name, value))
        if step.origin.order:
            node.metadata_props.add(key=ORDER_KEY, value=str(step.origin.order))
            node.metadata_props.add(key=FORWARD_KEY, value=self._forward_names[step.origin])
        elif step.origin.notes and step.name == self._forward_names[step.origin]:
            node.MergeFromString(step.origin.notes)
        if step.mark:
            names = step.mark.operands and [value.name for value in step.mark.operands]
            add_mark(node, step.mark._replace(operands=names))

    def _attribute(self, name: str, value: Any) -> AttributeProto:
        if isinstance(value, AttributeProto):
            return value
        if not isinstance(value, int | tuple | str):
            return helper.make_attribute(name, value)
        if (name, value) not in self._attributes:
            self._attributes[name, value] = helper.make_attribute(name, value)
        return self._attributes[name, value]
