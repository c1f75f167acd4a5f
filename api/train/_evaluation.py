"""The forward pass alone, in inference mode. A step file carries it in its metadata.

It is exported by itself, so it keeps the fused operators that a derivative has to open. It holds
no large weights, and names those of the step instead.
"""

import base64
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import ModelProto, TensorProto, numpy_helper

from ..builder import match, ops
from ..builder import primitives as P
from ..builder.dtypes import Array
from ..builder.importer.single import op
from ..builder.ir.interpreter import Env, Interpreter
from ..builder.ir.node import Node
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..export.model import Assembled
from ..gradgen.analysis.parameters import all_nodes
from ..runtime.session import Session
from ..runtime.source import Source
from ._files import metadata_of, set_metadata
from ._session import options_for_quantisers

_KEY = "onnxgrad.evaluation"
_MOST_BUILT_IN = 2**30


def _op_type(node: Node) -> str:
    return str(node.attrs["form"].op_type) if node.op in (P.Fused, P.Onnx) else ""


class _Inferring(Interpreter):
    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        if node.op is P.Where:
            draw = match.source(node.inputs[0], P.Kink, P.Assume).node
            if _op_type(draw) == "Dropout" and draw.origin is node.origin:
                return [env.get(draw.inputs[0], draw.inputs[0])]
        if node.op is P.Fused and _op_type(node) == "BatchNormalization":
            form = node.attrs["form"]
            if (attrs := form.attribute_values()).pop("training_mode", 0):
                inputs = [env.get(x, x) for x in node.inputs[:5]]
                y: Any = op("BatchNormalization", *inputs, **attrs)
                results = [ops.assume_shape(y, node.outputs[0].dims), *inputs[3:]]
                return [x for x, is_kept in zip(results, form.outputs, strict=False) if is_kept]
        return super().visit(node, env)


def in_inference_mode(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Take out Dropout, and let BatchNormalization use its stored statistics."""
    env: Env = {}
    # A derivative of the model is built from the insides of those nodes, and would not follow.
    if all(node.origin.forward is None for node in all_nodes(tensors)):
        _Inferring().run(ancestors(tensors), env)
    return [env.get(tensor, tensor) for tensor in tensors]


def add_evaluation(step: Assembled, evaluation: Assembled) -> None:
    names = {id(storage): name for name, storage in step.initializers.items()}
    model = evaluation.model
    model.ClearField("metadata_props")
    for node in model.graph.node:
        node.ClearField("metadata_props")
    for name, storage in evaluation.initializers.items():
        shared = names.get(id(storage))
        tensor = model.graph.initializer.add()
        tensor.CopyFrom(storage.proto() if shared is None else TensorProto(doc_string=shared))
        tensor.name = name
    packed = base64.b64encode(zlib.compress(model.SerializeToString(), 1))
    set_metadata(step.model, _KEY, packed.decode())


def evaluation_in(step: ModelProto) -> ModelProto | None:
    """None for a step that an earlier release wrote, or whose weights another tool has renamed."""
    if (packed := metadata_of(step, _KEY)) is None:
        return None
    model = ModelProto.FromString(zlib.decompress(base64.b64decode(packed)))
    shared = {tensor.doc_string for tensor in model.graph.initializer if not tensor.data_type}
    return model if shared <= {tensor.name for tensor in step.graph.initializer} else None


def gains_from_constants(evaluation: ModelProto, sizes: Mapping[str, int]) -> bool:
    """Whether to build in the trained weights, which have these sizes in bytes.

    ONNX Runtime's quickest convolutions for the CPU need constant kernels.
    """
    kernels = (node.input[1] for node in evaluation.graph.node if node.op_type == "Conv")
    return any(name in sizes for name in kernels) and sum(sizes.values()) < _MOST_BUILT_IN


class EvaluationSession(Session):
    """Runs `evaluation` on the frozen weights of the step in `source`.

    Args:
        built_in: Values for some of its inputs, which become constants.
    """

    def __init__(
        self,
        source: Source,
        evaluation: ModelProto,
        built_in: Mapping[str, Array],
        *args: Any,
        **options: Any,
    ) -> None:
        self._evaluation, self._built_in = evaluation, built_in
        super().__init__(source, *args, **options)
        del self._built_in

    def _completed(self, step: bytes) -> bytes:
        stored = {tensor.name: tensor for tensor in ModelProto.FromString(step).graph.initializer}
        model = ModelProto()
        model.CopyFrom(self._evaluation)
        for tensor in model.graph.initializer:
            if not tensor.data_type:
                name = tensor.name
                tensor.CopyFrom(stored[tensor.doc_string])
                tensor.name = name
        for info in [info for info in model.graph.input if info.name in self._built_in]:
            array = self._built_in[info.name]
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
        return bytes(model.SerializeToString())

    def _default_options(self) -> dict[str, Any]:
        return super()._default_options() | options_for_quantisers(self._evaluation)

    def _open(self, edit: Callable[[bytes], bytes] | None = None) -> Any:
        return super()._open(self._completed)
