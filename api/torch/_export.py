"""A PyTorch module as an ONNX file that has the module's derivatives.

PyTorch's exporter writes a draft into a scratch folder, with a placeholder node for each operator
that we translate ourselves. Loading the draft builds our functions in their places. The Graph is
compared with the module on the example inputs, and our own export then writes the file.
"""

import copy
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from onnx import ModelProto, helper

from ..builder import primitives as P
from ..builder.dtypes import to_onnx_type
from ..builder.errors import Error
from ..builder.files.conventions import CONSTANT_PREFIX
from ..builder.graph import Graph
from ..builder.importer.load import load
from ..builder.ir.walk import ancestors
from ..export.atomic import writable_path
from ..export.drafts import scratch_folder
from ..export.model import _PROTOBUF_LIMIT, assemble, stored_bytes
from ..export.opsets import highest_opset
from ..export.write import write_model
from ._verifying import verify

# PyTorch's name for a tensor that the forward method makes from numbers.
_LITERAL = "lifted_tensor_"


def _tidy(model: Any, output_names: Sequence[str]) -> None:
    """Make constants of the literals in PyTorch's model, and give each output a name of its own."""
    from onnx_ir.passes import common

    stored = model.graph.initializers
    for name in [name for name in stored if name.rpartition(".")[2].startswith(_LITERAL)]:
        value = stored.pop(name)
        value.name = CONSTANT_PREFIX + name
        stored[value.name] = value
    # A module may return an input, or one tensor twice.
    inputs = [(value, value.name) for value in model.graph.inputs]
    common.OutputFixPass()(model)
    for value, name in [*inputs, *zip(model.graph.outputs, output_names, strict=False)]:
        value.name = name
    common.NameFixPass()(model)


def _translated(module: Any, args: Any, folder: Any, options: dict[str, Any]) -> Graph:
    """The module as a Graph, whose weights lie in `folder`."""
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError(
            "export needs onnxscript, which is not installed. Run `pip install onnxscript`.",
            name="onnxscript",
        )
    # These load PyTorch's exporter, which takes seconds and which a Module does not need.
    from . import _linalg, _operators  # noqa: F401
    from ._capture import capturing_autograd, refuse_hooks
    from ._detaching import keep_autograd
    from ._placeholders import translating

    if isinstance(module, torch.export.ExportedProgram):
        module = keep_autograd(copy.deepcopy(module))
    elif isinstance(module, torch.nn.Module):
        refuse_hooks(module)
    is_verified = options.pop("verify", True)
    names = list(options.pop("output_names", None) or ())
    if len(set(names)) < len(names):
        raise Error(f"output_names has a name twice: {names}. Give each output its own.")
    if axes := options.get("dynamic_axes"):
        options["dynamic_axes"] = {name: own for name, own in axes.items() if name not in names}
    with translating() as table:
        table |= options.get("custom_translation_table") or {}
        fixed = {"dynamo": True, "optimize": False, "custom_translation_table": table}
        with capturing_autograd() as captured:
            program = torch.onnx.export(module, args, **{"verbose": False, **options, **fixed})
        _tidy(program.model, names)
        program.save(folder / "model.onnx", external_data=True)
        graph = load(folder / "model.onnx")
    if is_verified and captured:
        verify(module, captured[-1].example_inputs, graph)
    return graph


def _raise_opset(model: ModelProto, graph: Graph, wanted: int) -> None:
    """Our export writes the lowest opset that has all the operators."""
    standard = next(each for each in model.opset_import if not each.domain)
    possible = min(wanted, highest_opset(ancestors(graph.outputs.values())))
    standard.version = max(standard.version, possible)
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    if standard.version != wanted:
        warnings.warn(
            f"the file has opset {standard.version}, which is the nearest to {wanted} that suits "
            "its operators. Leave out opset_version to silence this warning.",
            stacklevel=3,
        )


def export(module: Any, args: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Write a PyTorch module as an ONNX file that has the module's derivatives at every order.

    Unlike `torch.onnx.export`, this keeps `detach`, `no_grad`, small constants and `padding_idx`,
    folds no parameter into another array, and translates linear algebra and special functions.
    The file holds only standard operators.

    Args:
        module: A `torch.nn.Module`, in the mode that the file is to have.
        args: A tuple of example inputs.
        path: The file to write. Its weights go beside it if they pass 2 GB.
        options: Those of `torch.onnx.export`, such as `input_names` or `dynamic_shapes`. `dynamo`
            and `optimize` have no effect, and `verify` is true by default.

    Raises:
        ModelError: The model does not give the module's results for `args`. Nothing is written.

    Example:
        >>> class Inverse(torch.nn.Module):
        ...     def forward(self, a):
        ...         return torch.linalg.inv(a)
        >>> export(Inverse().eval(), (torch.eye(2),), "inverse.onnx")
        >>> Module("inverse.onnx")(4 * torch.eye(2)).diagonal()
        tensor([0.2500, 0.2500])
    """
    writable_path(path)
    wanted = options.get("opset_version")
    if wanted is not None:
        options["opset_version"] = max(wanted, P.BASE_OPSET)
    is_external = options.pop("external_data", False)
    has_weights = options.pop("export_params", True)
    lists_weights = options.pop("keep_initializers_as_inputs", False)
    with scratch_folder() as folder:
        graph = _translated(module, args, folder, options)
        fed = [*graph.inputs.values(), *(() if has_weights else graph.weights.values())]
        model, stored = assemble(graph.outputs, fed)
        if wanted is not None:
            _raise_opset(model, graph, wanted)
        for name, storage in stored.items() if lists_weights else ():
            if name in graph.weights:
                code = to_onnx_type(storage.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, code, storage.shape))
        is_large = stored_bytes(stored) > _PROTOBUF_LIMIT
        write_model(model, stored, path, external_data=is_external or is_large)
