"""Building the nodes of an ONNX graph, one by one.

Each node is upgraded to the form of opset 18, and its importer decomposes it into primitives. The
original is usually kept beside the result, in a Fused node, so that export can still use its
kernel. A node that cannot be decomposed is kept as it is, with the reason. That reason becomes an
error only if a derivative has to pass through the node.
"""

from __future__ import annotations

import functools
import traceback
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, helper

from .. import ops
from .. import primitives as P
from ..errors import Error, ModelError, UnknownRankError
from ..files.conventions import FORWARD_KEY, ORDER_KEY
from ..files.description import notes_of
from ..files.marks import Mark, mark_of
from ..files.storage import ProtoStorage
from ..ir.node import Origin, next_serial, originating, scope
from ..ir.tensor import Tensor, UnknownShape
from ..limits import NEWEST_OPSET
from ..primitives import attribute_value as attribute_value
from .marks import restored
from .ranks import with_required_ranks
from .registry import CONSTANT_OPS, IMPORTERS, Importer, NodeInfo, Unsupported
from .size_names import SizeNames
from .upgrade import UPGRADES, Call
from .validity import violation

# Importers take a node to be valid. On one that is not, or on a bug of ours, they trip over these.
_SLIPS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def outer_names(graph: GraphProto) -> set[str]:
    """The names that a subgraph reads from the graphs around it."""
    read = {output.name for output in graph.output}
    own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    for node in graph.node:
        read.update(node.input, *map(outer_names, subgraphs_of(node)))
        own.update(node.output)
    return read - own - {""}


def _origin(node: NodeProto, op_type: str, outputs: Sequence[str]) -> Origin:
    name = node.name or next(filter(None, outputs), "")
    origin = Origin(op_type, name)
    if not node.metadata_props and not node.doc_string:
        return origin
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    order = metadata.get(ORDER_KEY, "")
    if order.isascii() and order.isdigit() and len(order) < 3:
        return Origin(op_type, name, int(order), Origin(op_type, metadata.get(FORWARD_KEY, name)))
    origin.notes = notes_of(node)
    return origin


@functools.cache
def _has_function_body(op_type: str, domain: str, opset: int) -> bool:
    try:
        schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def _require_known_version(form: P.Form) -> None:
    schema = form.schema()
    if schema is not None and schema.since_version > NEWEST_OPSET:
        raise Unsupported(
            f"opset {schema.since_version} changed this operator, and onnxgrad knows it only up to "
            f"opset {NEWEST_OPSET}. Upgrade onnxgrad, or export the model at a lower opset."
        )


def _has_guessed_dtype(tensor: Tensor) -> bool:
    """Whether it comes from an unknown operator, of whose result the file says nothing."""
    source = tensor.dims.tensor.node if isinstance(tensor.dims, UnknownShape) else None
    if source is None or source.op is not P.Onnx:
        return False
    form = source.attrs["form"]
    return form.obstacle is not None and form.schema() is None and None in form.hints


def _is_quantised(call: Call) -> bool:
    dtype = call.present_inputs[0].dtype if call.present_inputs else None
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize < 4


def _own_fault(call: Call, error: Exception) -> str:
    """Warn of a bug in an importer. The rest of the model stays usable, as the node is kept."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = (
        f"onnxgrad failed on a {call.op_type} node that passes ONNX's checks, with {error!r:.200} "
        f"in {place.name}, line {place.lineno}. Please report this as a bug of onnxgrad."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return message


class Namespace:
    """The values of one graph by name, and how to add those of its nodes.

    Args:
        strict: raise where a node is malformed. Otherwise it is kept, without a derivative, since
            it may lie off the path or in a branch that never runs.
        inner: the nodes are the insides of one operator, so they have no identity of their own.
    """

    def __init__(
        self,
        values: MutableMapping[str, Tensor],
        opsets: Mapping[str, int],
        hints: Mapping[str, TypeProto] | None = None,
        strict: bool = False,
        inner: bool = False,
    ) -> None:
        self.values, self.opsets, self.hints = values, opsets, hints or {}
        self.strict, self.inner = strict, inner
        # The nodes of this graph and of those around it, from which a value can be built again.
        self.protos: tuple[Sequence[NodeProto], ...] = ()
        # That of the node which is being built.
        self.mark: Mark | None = None

    def lookup(self, name: str) -> Tensor:
        if name not in self.values:
            raise ModelError(
                f"the model uses {name!r}, which no input, weight or earlier node provides. The "
                "file is damaged: export it again."
            )
        return self.values[name]

    def call(self, graph: GraphProto, args: Sequence[Tensor]) -> list[Tensor]:
        """Build a subgraph on `args`."""
        own = {t.name: P.Constant(storage=ProtoStorage(t)) for t in graph.initializer}
        names = [each.name for each in graph.input]
        if len(names) != len(args):
            # Old files list their initializers among the inputs.
            names = [name for name in names if name not in own]
        own.update(zip(names, args, strict=True))
        hints = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        inside = Namespace(ChainMap(own, self.values), self.opsets, hints, self.strict, self.inner)
        inside.protos = self.protos
        inside.add_nodes(graph.node)
        return [inside.lookup(output.name) for output in graph.output]

    def add_nodes(self, nodes: Sequence[NodeProto], names: SizeNames | None = None) -> None:
        self.protos += (nodes,)
        self.build(nodes if names is None else names.watched(nodes, self.values))

    def build(self, nodes: Iterable[NodeProto]) -> None:
        values = self.values
        with originating(scope.origin):
            for node in nodes:
                op_type, names = node.op_type, node.output[:]
                inputs = [self.lookup(name) if name else None for name in node.input]
                if not self.inner:
                    scope.origin = _origin(node, op_type, names)
                domain = node.domain
                call = Call(op_type, "" if domain == "ai.onnx" else domain, inputs, node.attribute)
                start = next_serial()
                mark = self.mark = mark_of(node) if node.metadata_props else None
                results = self.apply(call, names)
                if mark and results[0] is not None:
                    operands = list(map(self.lookup, mark.operands or ()))
                    results[0] = restored(mark, results[0], operands, values.values())
                for name, result in zip(names, results, strict=True):
                    if result is not None:
                        if not self.inner:
                            if result.node.serial < start or result.name is not None:
                                result = P.Identity(result)
                            result.name = name
                        values[name] = result

    def apply(self, call: Call, names: Sequence[str]) -> list[Tensor | None]:
        """The result of a node for each of `names` that is not empty."""
        present = tuple(map(bool, names))
        if call.domain not in self.opsets:
            raise ModelError(
                f"{call.op_type} is in the domain {call.domain!r}, of which the model imports no "
                "version. The file is damaged: export it again."
            )
        opset = self.opsets[call.domain]
        if not call.domain and opset < P.BASE_OPSET:
            if call.op_type in UPGRADES:
                call = self._upgraded(call, opset, present)
            opset = P.BASE_OPSET
        entry = IMPORTERS.get((call.domain, call.op_type))
        obstacle, awaits_types, shape = None, False, None
        try:
            if P.USER_RULES and not self.inner and (call.domain, call.op_type) in P.USER_RULES:
                raise Unsupported("the rule that was given for it is gone.")
            if not any(map(_has_guessed_dtype, call.present_inputs)):
                call = with_required_ranks(call, opset)
            elif call.op_type == "Cast":
                raise UnknownRankError("the type of its input is not known.")
            results = self._equivalent(call, entry, opset, present)
            if not self.inner and scope.origin is not None and scope.origin.op == call.op_type:
                scope.origin.decomposed = call.domain, call.op_type
            if results is not None:
                is_kept = entry is None or entry.keep
                if is_kept and not self.inner and call.can_be_kept:
                    wanted = [r for r, flag in zip(results, present, strict=False) if flag]
                    form = call.form(opset, present)
                    outputs = P.Fused.bind([*call.present_inputs, *wanted], {"form": form})
                    return form.spread(outputs, present, None)
                return [results[i] if flag else None for i, flag in enumerate(present)]
        except Unsupported as error:
            obstacle, shape = str(error), error.shape
        except UnknownRankError as error:
            obstacle, awaits_types = str(error), True
        except ModelError:
            raise
        except Error as error:
            if self.strict:
                raise
            obstacle = str(error)
        except _SLIPS as error:
            fault = violation(call, opset, present)
            if self.strict and fault is None:
                raise
            if self.strict:
                raise ModelError(f"cannot build {call.op_type}: {fault}") from None
            obstacle = fault or _own_fault(call, error)
        kept = self._as_it_is(call, opset, names, obstacle, awaits_types)
        if shape is not None and kept and kept[0] is not None:
            kept[0] = ops.assume_shape(kept[0], shape)
        return kept

    def _upgraded(self, call: Call, opset: int, present: tuple[bool, ...]) -> Call:
        try:
            return UPGRADES[call.op_type](call, opset, present)
        except ModelError:
            raise
        except (Error, *_SLIPS) as error:
            fault = error if isinstance(error, Error) else violation(call, opset, present)
            if fault is None:
                raise
            raise ModelError(f"cannot read a {call.op_type} of opset {opset}: {fault}") from None

    def _equivalent(
        self, call: Call, entry: Importer | None, opset: int, present: tuple[bool, ...]
    ) -> Sequence[Tensor] | None:
        """The node's results in primitives; None if its derivative is zero."""
        if not call.domain and opset > NEWEST_OPSET and entry is not None:
            _require_known_version(call.form(opset, present))
        if entry is None:
            if (call.domain, call.op_type) in CONSTANT_OPS:
                return None
            if _has_function_body(call.op_type, call.domain, opset):
                return expand_function(call, opset, present)
            raise Unsupported("there is no rule for this operator.")
        attrs = {a.name: attribute_value(a) for a in call.attributes} if call.attributes else {}
        if entry.attributes is not None and not entry.attributes.issuperset(attrs):
            unknown = ", ".join(sorted(attrs.keys() - entry.attributes))
            raise Unsupported(f"there is no rule for its attribute {unknown}.")
        if entry.wants_node:
            attrs["node"] = NodeInfo(call.op_type, opset, present, self.call, call, self)
        returned = entry.function(*call.given_inputs, **attrs)
        if returned is None:
            if _is_quantised(call) and call.op_type != "Size":
                raise Unsupported("there is no rule for it on quantised integers.")
            return None
        results: Sequence[Any] = (returned,) if isinstance(returned, Tensor) else returned
        if any(
            flag and (i >= len(results) or results[i] is None) for i, flag in enumerate(present)
        ):
            raise Unsupported("there is no rule for all of the outputs that it has here.")
        return results

    def _as_it_is(
        self, call: Call, opset: int, names: Sequence[str], obstacle: str | None, awaits_types: bool
    ) -> list[Tensor | None]:
        graphs = [g for a in call.attributes for g in ([a.g] if a.HasField("g") else a.graphs)]
        if not call.can_be_kept or any(map(outer_names, graphs)):
            raise ModelError(f"cannot read a {call.op_type} node: {obstacle}")
        present = tuple(map(bool, names))
        hints = () if self.strict else tuple(self.hints.get(name) for name in names if name)
        form = replace(call.form(opset, present, obstacle, hints), awaits_types=awaits_types)
        return form.spread(P.Onnx.bind(call.present_inputs, {"form": form}), present, None)


def inner_op(op_type: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    """An operator of opset 18 in primitives, as a part of another one."""
    call = Call(op_type, "", inputs, ops.attribute_protos(attrs))
    (result,) = Namespace({}, {"": P.BASE_OPSET}, strict=True, inner=True).apply(call, ["y"])
    assert result is not None
    return result


def import_again(form: P.Form, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The results of a kept node in primitives; None if its derivative is zero."""
    operands = form.spread(inputs, form.inputs, None)
    call = Call(form.op_type, form.domain, operands, form.attribute_protos())
    namespace = Namespace({}, {"": P.BASE_OPSET, form.domain: form.opset}, strict=True, inner=True)
    entry = IMPORTERS.get((form.domain, form.op_type))
    call = with_required_ranks(call, form.opset)
    results = namespace._equivalent(call, entry, form.opset, form.outputs)
    return None if results is None else list(compress(results, form.outputs))


def expand_function(call: Call, opset: int, present: tuple[bool, ...]) -> list[Any]:
    """Build the function body that the standard gives for an operator."""
    schema = onnx.defs.get_schema(call.op_type, opset, call.domain)
    node = helper.make_node(
        call.op_type,
        ["" if each is None else f"in{i}" for i, each in enumerate(call.inputs)],
        [f"out{i}" if flag else "" for i, flag in enumerate(present)],
        domain=call.domain,
    )
    node.attribute.extend(call.attributes)
    api: Any = schema
    if api.has_context_dependent_function:
        version = max(v for v in api.context_dependent_function_opset_versions if v <= opset)
        types = [TypeProto() if t is None else P.type_proto(t, {}) for t in call.inputs]
        body = api.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        version = max(v for v in api.function_opset_versions if v <= opset)
        body = api.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("the standard gives no function body for it with these attributes.")
    given = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    given.update({attribute.name: attribute for attribute in call.attributes})
    values = {n: t for n, t in zip(function.input, call.inputs, strict=False) if t is not None}
    _bind_references(function.node, given, set(function.input) - values.keys())
    opsets = {each.domain: each.version for each in function.opset_import}
    namespace = Namespace(values, {"": opset, **opsets}, strict=True, inner=True)
    namespace.add_nodes(function.node)
    return [values.get(name) for name in function.output]


def _bind_references(
    nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto], absent: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
        for graph in subgraphs_of(node):
            _bind_references(graph.node, given, absent)
