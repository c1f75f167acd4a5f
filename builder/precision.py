"""Building a graph again in another float dtype, for `load(dtype=...)` and for `check`.

Casting the inputs is not enough, since the graph holds constants and casts of its own. So each
affected node is built again on converted operands, and a fused operator gives way to its
decomposition. An operator that ONNX Runtime may lack in the new dtype keeps its own, between casts,
and `narrow_nodes` reports where that loses precision.
"""

import warnings
from collections.abc import Container, Iterable, Iterator, MutableMapping, Sequence

from onnx import GraphProto

from . import match, ops
from . import primitives as P
from .dtypes import FLOATS, DType, from_onnx_type, is_float, to_onnx_type
from .files.storage import ArrayStorage, RoundedStorage, Storage
from .ir.interpreter import Env
from .ir.node import Node, Tensors, next_serial, reapply
from .ir.tensor import Tensor
from .ir.walk import ancestors
from .substitution import Overriding

# Operators that are kept in their ONNX form, and that ONNX Runtime has in every float dtype.
_GENERIC_KERNELS = frozenset(
    {"ArgMax", "ArgMin", "TopK", "MaxPool", "IsInf", "Trilu", "Compress", "Unique"}
    | {"ScatterElements", "Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
)


def truncates(node: Node) -> bool:
    return node.op is P.Cast and not is_float(node.attrs["dtype"])


def replaced_kernel(node: Node) -> P.Form | None:
    """For a Surrogate of a file's own kernel and of the same function in primitives, the kernel.

    The importers of quantised operators make these, and state the dtype of the kernel's result.
    """
    if node.op is not P.Surrogate or not is_float(node.outputs[0].dtype):
        return None
    source = match.source(node.inputs[0], P.Assume).node
    form: P.Form | None = source.attrs["form"] if source.op is P.Onnx else None
    return form if form and form.hints and form.obstacle is None else None


class Retyping(Overriding):
    """Computes each node that `is_affected` in `dtype`, and converts the floats that it reads."""

    def __init__(self, dtype: DType, overridden: Iterable[Tensor] = ()) -> None:
        super().__init__(overridden)
        self.dtype = dtype
        # The tensors that follow from weights, constants and the sizes of inputs alone.
        self.settled: set[Tensor] = set()
        # The new results that had to be computed in a narrower dtype, and that dtype.
        self._narrow: dict[Tensor, DType] = {}

    def converted(self, tensor: Tensor) -> Tensor:
        return ops.astype(tensor, self.dtype) if is_float(tensor.dtype) else tensor

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if node.op is P.Sizes:
            is_settled = not self.is_affected(node, env)
        else:
            is_source = node.op is P.Input or P.draws_random(node)
            is_settled = not is_source and self.settled.issuperset(node.inputs)
        if is_settled and not self.in_body:
            self.settled.update(node.outputs)
        return super().visit(node, env)

    def compute(self, node: Node, env: Env) -> Tensors:
        if not self.is_affected(node, env):
            return node.outputs
        op, inputs = node.op, [env.get(operand, operand) for operand in node.inputs]
        if op is P.Fused:
            outputs: Sequence[Tensor] = inputs[len(P.fused_parts(node)[0]) :]
        elif replaced_kernel(node):
            outputs = inputs[1:]
        elif op is P.Cast and not truncates(node):
            outputs = (ops.astype(inputs[0], self.dtype),)
        elif op is P.Custom:
            outputs = self._custom_gradient(node.attrs["gradient"], inputs)
        elif op is P.Onnx and not _is_generic(node.attrs["form"]):
            outputs = self._in_own_dtypes(node, inputs)
        else:
            outputs = reapply(node, inputs if op is P.Sizes else list(map(self.converted, inputs)))
        return tuple(map(self.converted, outputs))

    def _in_own_dtypes(self, node: Node, inputs: Sequence[Tensor]) -> Tensors:
        pairs = list(zip(node.inputs, inputs, strict=True))
        own = [ops.astype(new, old.dtype) if is_float(old.dtype) else new for old, new in pairs]
        outputs = reapply(node, own)
        rounded = [
            old.dtype
            for old, new in pairs
            if new.dtype.itemsize > old.dtype.itemsize and old not in self.settled
        ]
        is_exact = P.draws_random(node) or node.attrs["form"].op_type == "Hardmax"
        if rounded and not is_exact:
            narrowest = min(rounded, key=lambda dtype: dtype.itemsize)
            self._narrow.update((t, narrowest) for t in outputs if t.dtype.kind not in "iubO")
        return outputs

    def _custom_gradient(self, gradient: P.CustomGradient, inputs: list[Tensor]) -> Tensors:
        """A Custom node with both of its functions traced again."""
        inputs = list(map(self.converted, inputs))
        first_capture = gradient.results + len(gradient.forward.params)
        captures = dict(zip(gradient.captures, inputs[first_capture:], strict=True))

        def traced(body: P.Body) -> P.Body:
            params = [
                (t, self.dtype if is_float(t.dtype) else t.dtype, t.dims) for t in body.params
            ]
            return P.trace(lambda *args: body.inline(args, captures), *params)

        forward, backward = traced(gradient.forward), traced(gradient.backward)
        read = tuple(dict.fromkeys(forward.captures + backward.captures))
        again = P.CustomGradient(forward, backward, gradient.differentiable, read)
        return P.Custom.bind([*inputs[:first_capture], *read], {"gradient": again})

    def narrow_nodes(self, outputs: Sequence[Tensor]) -> dict[Node, DType]:
        """The nodes through which new `outputs` lose precision, each with its dtype."""
        if not self._narrow:
            return {}
        return {t.node: self._narrow[t] for t in _evaluated(outputs, ()) if t in self._narrow}


def _is_generic(form: P.Form) -> bool:
    return not form.domain and form.op_type in _GENERIC_KERNELS


def _read_by_value(node: Node) -> Sequence[Tensor]:
    return () if node.op is P.Sizes else node.inputs[: 1 if node.op is P.Surrogate else None]


def _evaluated(results: Sequence[Tensor], stop: Container[Tensor]) -> Iterator[Tensor]:
    yield from results
    for node in ancestors(results, stop, _read_by_value):
        yield from _read_by_value(node)
        for body in P.bodies_of(node):
            yield from _evaluated(body.results, body)


class _WholeModel(Retyping):
    def is_affected(self, node: Node, env: Env) -> bool:
        if node.op in (P.Input, P.Weight):
            return False
        if (node.op.kind == "step" or truncates(node)) and node.outputs[0] in self.settled:
            # A size or a pixel such as floor(10 * 0.7) must come out as it does in the file.
            return False
        return super().is_affected(node, env) or any(is_float(t.dtype) for t in node.outputs)

    def compute(self, node: Node, env: Env) -> Tensors:
        if node.op is P.Constant and is_float(node.outputs[0].dtype):
            storage = node.attrs["storage"]
            array = storage.exact if isinstance(storage, RoundedStorage) else storage.array()
            return (P.Constant(storage=ArrayStorage(array.astype(self.dtype))),)
        return super().compute(node, env)

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        start, outputs = next_serial(), []
        for old, new in zip(node.outputs, super().visit(node, env), strict=True):
            new = self.converted(new)
            if old.name is not None and new is not old:
                if new.node.serial < start or new.name is not None:
                    new = P.Identity(new)
                new.name = old.name
            outputs.append(new)
        return outputs


def redeclare(graph: GraphProto, weights: dict[str, Storage], dtype: DType) -> dict[str, DType]:
    """Give a file's float inputs and weights `dtype`. Returns the dtypes that they had.

    The nodes are then read on casts back to those, as they were written, and `retype` follows.
    """
    own, codes = {}, {to_onnx_type(each) for each in FLOATS}
    for name, storage in weights.items():
        if is_float(storage.dtype) and storage.dtype != dtype:
            own[name], weights[name] = storage.dtype, ArrayStorage(storage.array().astype(dtype))
    for info in graph.input:
        declared = info.type.tensor_type
        if info.name not in weights and declared.elem_type in codes:
            own[info.name] = from_onnx_type(declared.elem_type)
            declared.elem_type = to_onnx_type(dtype)
    return own


def retype(values: MutableMapping[str, Tensor], dtype: DType) -> None:
    """Put each of a model's values in `dtype`. Its inputs and weights must have it already."""
    retyping = _WholeModel(dtype)
    env: Env = {}
    retyping.run(ancestors(values.values()), env)
    values.update({name: env[old] for name, old in values.items() if old in env})
    if narrow := retyping.narrow_nodes(list(values.values())):
        names = ", ".join(sorted({f"{n.attrs['form'].op_type} in {d}" for n, d in narrow.items()}))
        warnings.warn(
            f"the model still computes {names}, as ONNX Runtime may not have that in {dtype}. "
            "What follows from it is only that precise.",
            stacklevel=4,
        )
