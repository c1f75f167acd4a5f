"""`og.op`: one ONNX operator, applied to Tensors."""

from typing import Any

import onnx

from .. import ops
from .. import primitives as P
from ..dtypes import BFLOAT16, CONTAINER, as_dtype, to_onnx_type
from ..errors import DTypeError, Error, suggestion
from ..ir.node import Origin, originating, scope
from ..ir.tensor import Tensor
from ..ops import Operand
from .nodes import Namespace
from .registry import IMPORTERS
from .upgrade import Call

_Option = onnx.defs.OpSchema.FormalParameterOption


def _schema(op_type: str, domain: str, opset: int | None) -> tuple[onnx.defs.OpSchema | None, int]:
    """The operator's schema, at `opset` or else the first version from the base on that has it."""
    versions = range(1 if domain else P.BASE_OPSET, onnx.defs.onnx_opset_version() + 1)
    for version in versions if opset is None else [opset]:
        if onnx.defs.has(op_type, version, domain):
            schema = onnx.defs.get_schema(op_type, version, domain)
            if not schema.deprecated or opset is not None:
                return schema, version
    if not domain and ("", op_type) not in IMPORTERS:
        known = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
        raise Error(f"ONNX has no operator {op_type!r}. {suggestion(op_type, sorted(known))}")
    return None, opset or versions[0]


def _type_name(tensor: Tensor) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(to_onnx_type(tensor.dtype)).lower()})"


def _operands(schema: onnx.defs.OpSchema | None, inputs: tuple[Any, ...]) -> list[Tensor | None]:
    """Numbers and arrays take the dtype of the Tensors that share their type constraint."""
    if schema is None or not schema.inputs:
        return [None if each is None else ops.as_tensor(each) for each in inputs]
    if not schema.min_input <= len(inputs) <= schema.max_input:
        names = ", ".join(formal.name for formal in schema.inputs)
        raise Error(
            f"{schema.name} takes the inputs {names}, and is given {len(inputs)}. Pass them in "
            "that order, with None for an optional one that you skip."
        )
    formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(inputs))]
    dtypes: dict[str, Any] = {}
    for formal, each in zip(formals, inputs, strict=True):
        if isinstance(each, Tensor) and formal.is_homogeneous:
            expected = dtypes.setdefault(formal.type_str, each.dtype)
            if each.dtype not in (BFLOAT16, CONTAINER) and _type_name(each) not in formal.types:
                raise DTypeError(
                    f"{schema.name} cannot take {each.dtype} as its {formal.name}. Convert it with "
                    "astype."
                )
            if expected != each.dtype:
                raise DTypeError(
                    f"{schema.name} cannot combine {expected} and {each.dtype}. Convert one of "
                    "them with astype."
                )
    operands = []
    for formal, each in zip(formals, inputs, strict=True):
        only = {"tensor(float)": "float32", "tensor(int64)": "int64"}.get(formal.type_str)
        dtype = dtypes.get(formal.type_str, None if only is None else as_dtype(only))
        operands.append(None if each is None else ops.as_tensor(each, dtype))
    return operands


def _typed(schema: onnx.defs.OpSchema | None, attrs: dict[str, Any]) -> dict[str, Any]:
    typed = {}
    for name, value in attrs.items():
        if schema is not None and name not in schema.attributes:
            hint = suggestion(name, schema.attributes)
            raise Error(f"{schema.name} has no attribute {name!r}. {hint}")
        declared: Any = None if schema is None or value is None else schema.attributes[name].type
        kind = None if declared is None else declared.name
        if kind == "FLOAT":
            value = float(value)
        elif kind == "FLOATS":
            value = [float(item) for item in value]
        elif kind == "INT" and name in ("to", "dtype") and not isinstance(value, int):
            value = to_onnx_type(as_dtype(value))
        typed[name] = value
    return typed


def _output_count(schema: onnx.defs.OpSchema | None, operands: list[Any], attrs: Any) -> int:
    if schema is None:
        return 1
    if schema.name == "Split":
        lengths = operands[1] if len(operands) > 1 else None
        return int(attrs.get("num_outputs", 1) if lengths is None else lengths.size)
    if schema.name == "BatchNormalization" and attrs.get("training_mode"):
        return 3
    return max(sum(formal.option == _Option.Single for formal in schema.outputs), 1)


@ops.distinct
def op(
    op_type: str,
    *inputs: Operand | None,
    outputs: int | None = None,
    domain: str = "",
    opset: int | None = None,
    **attrs: Any,
) -> Any:
    """Apply any ONNX operator.

    Args:
        op_type: Its name.
        inputs: Tensors or arrays. None skips an optional one.
        outputs: How many outputs to compute, for optional ones too.
        domain: Its domain, if that is not the standard's.
        opset: The version whose meaning it has: by default 18, or the first later one that has it.
        attrs: Its attributes.

    Returns:
        A Tensor, or a tuple if there are several outputs.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n", 3, 8, 8])
        >>> og.op("Conv", x, np.ones((5, 3, 2, 2)), strides=[2, 2]).shape
        (n, 5, 4, 4)
    """
    schema, version = _schema(op_type, domain, opset)
    operands = _operands(schema, ops.beside_others(inputs))
    try:
        attributes = ops.attribute_protos(_typed(schema, attrs))
    except (TypeError, ValueError) as error:
        raise DTypeError(f"an attribute of {op_type} has the wrong type: {error}") from None
    count = outputs or _output_count(schema, operands, attrs)
    namespace = Namespace({}, {"": P.BASE_OPSET, domain: version}, strict=True)
    with originating(scope.origin or Origin(op_type)):
        results = namespace.apply(Call(op_type, domain, operands, attributes), ["y"] * count)
    return results[0] if count == 1 else tuple(results)
