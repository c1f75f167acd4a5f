"""Training quantised weights through float copies, which are rounded for each use.

A copy counts the weight's integer levels, from the middle of their range, in a unit that makes the
range ±0.125. So it is about as large as a float weight, the usual learning rates suit it, and the
file's scales and zero points stay as they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import FLOAT32, Array, is_float
from ..builder.importer.contrib.packed import digits_of
from ..builder.importer.operators.nn.quantization import dequantised
from ..builder.ir.interpreter import Env, Interpreter
from ..builder.ir.node import Node
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..gradgen.analysis.parameters import Parameter, storage_of
from ..gradgen.analysis.parameters.quantisation import kernel_behind, operands_of

_PACKED = "MatMulNBits"
# The operators that may have several weights in a byte, and which of their inputs that is.
_POSITIONS = {_PACKED: 1, "DequantizeLinear": 0}
_UNSUPPORTED = ("MatMulBnb4", "GatherBlockQuantized", "QMoE")
# A bias has 32 bits, and counts in the product of the steps of a weight and of an activation.
_BIAS_UNIT = 2.0**-15
_iinfo: Any = ml_dtypes.iinfo


class _Levels(NamedTuple):
    low: int
    high: int
    middle: int
    unit: float


def _levels(stored: Array, bits: int) -> _Levels:
    """Those of integers like `stored`, which are `bits` wide."""
    if bits == 32:
        return _Levels(-(2**30), 2**30, 0, _BIAS_UNIT)
    half, unit = 2 ** (bits - 1), 2.0 ** -(bits + 2)
    is_signed = _iinfo(stored.dtype).min < 0
    # Quantisers may spare a bit, since some processors overflow otherwise.
    if bits == 8 and is_signed:
        most = 64 if stored.min() >= -64 and stored.max() <= 64 else 127
        return _Levels(min(-most, int(stored.min())), most, 0, unit)
    if bits == 8 and stored.max() < half:
        return _Levels(0, half - 1, half // 2, unit)
    return _Levels(-half, half - 1, 0, unit) if is_signed else _Levels(0, 2 * half - 1, half, unit)


def is_trainable(parameter: Parameter) -> bool:
    """Whether it is a quantised weight of which a float copy can be trained."""
    found = parameter.quantisation
    if found is None or found.op_type in _UNSUPPORTED or "int" not in parameter.tensor.dtype.name:
        return False
    if not _is_packed(parameter):
        return not parameter.copies
    operands = operands_of(found.node)
    is_reordered = found.op_type == _PACKED and operands[4] is not None
    is_direct = kernel_behind(operands[_POSITIONS[found.op_type]]) is kernel_behind(
        parameter.tensor
    )
    return is_direct and not is_reordered and not parameter.copies


def _is_packed(parameter: Parameter) -> bool:
    assert parameter.quantisation is not None
    return parameter.quantisation.op_type == _PACKED or _bits(parameter) < 8


def _bits(parameter: Parameter) -> int:
    assert parameter.quantisation is not None
    if parameter.quantisation.op_type == _PACKED:
        return int(parameter.quantisation.attributes.get("bits", 4))
    return int(_iinfo(parameter.tensor.dtype).bits)


def float_copy(parameter: Parameter) -> Array:
    stored, bits = storage_of(parameter.tensor).array(), _bits(parameter)
    levels = _levels(stored, bits)
    if bits < _iinfo(stored.dtype).bits:
        digits = stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        stored = digits.reshape(*stored.shape[:-1], -1)
    steps = stored.astype(FLOAT32) - levels.middle
    if bits < 32:
        # From the middle of their levels, no weight would change for long, and then many at once.
        steps += (np.random.default_rng(0).random(steps.shape, np.float32) - 0.5) * 0.98
    copy: Array = steps * np.float32(levels.unit)
    return copy


def requantised(copy: Array, stored: Array) -> Array:
    """Round a float copy to integers in the type and the packing of `stored`."""
    bits = _iinfo(stored.dtype).bits * stored.size // copy.size
    low, high, middle, unit = _levels(stored, bits)
    numbers: Array = np.clip(np.rint(copy / np.float32(unit)) + middle, low, high).astype(np.int32)
    if copy.size > stored.size:
        numbers = (numbers.reshape(*stored.shape, -1) << np.arange(0, 8, bits, dtype=np.int32)).sum(
            -1
        )
    return numbers.astype(stored.dtype)


def _rounded(copy: Tensor, parameter: Parameter) -> Tensor:
    """The levels in float32. The derivative passes the rounding straight through."""
    low, high, middle, unit = _levels(storage_of(parameter.tensor).array(), _bits(parameter))
    steps = copy * (1 / unit)
    return P.Surrogate(ops.clip(ops.round(steps) + middle, low, high), steps)


def _packed_product(levels: Tensor, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Tensor:
    x, _, scales, zeros, _, bias = operands[:6]
    rows, bits = attrs["N"], attrs.get("bits", 4)
    blocks = ops.reshape(levels, [rows, -1, attrs["block_size"]])
    zero: Any = 2 ** (bits - 1)
    if zeros is not None:
        own = ops.astype(zeros, FLOAT32) if is_float(zeros.dtype) else digits_of(zeros, rows, bits)
        zero = ops.reshape(own, [rows, -1, 1])[:, : blocks.shape[1]]
    matrix = (blocks - zero) * ops.reshape(ops.astype(scales, FLOAT32), [rows, -1, 1])
    y: Tensor = ops.widened(x) @ ops.reshape(matrix, [rows, -1])[:, : attrs["K"]].T
    return y if bias is None else y + ops.widened(bias)


class _Dequantising(Interpreter):
    """Computes in floats what uses packed weights, since ONNX Runtime cannot pack them again."""

    def __init__(self, levels: Mapping[Node, Tensor]) -> None:
        self._levels = levels

    def visit(self, node: Node, env: Env) -> Sequence[Tensor]:
        kernel = kernel_behind(node.inputs[0]) if node.op is P.Surrogate else node
        is_kernel = kernel is not node and kernel.op is P.Onnx and kernel.origin is node.origin
        if not is_kernel or (form := kernel.attrs["form"]).op_type not in _POSITIONS:
            return super().visit(node, env)
        operands, attrs = [env.get(t, t) for t in operands_of(kernel)], form.attribute_values()
        levels = self._levels.get(kernel_behind(operands[_POSITIONS[form.op_type]]))
        if levels is None:
            return super().visit(node, env)
        if form.op_type == _PACKED:
            y = _packed_product(levels, operands, attrs)
        else:
            layout = attrs.get("axis", 1), attrs.get("block_size", 0)
            zero = operands[2]
            if zero is not None and not zero.is_fed and kernel_behind(zero).op is P.Weight:
                # In 4 bits it would need opset 21, in which ONNX Runtime fails on some int8 graphs.
                zero = ops.constant(storage_of(zero).array().astype(FLOAT32))
            y = dequantised(levels, operands[1], zero, *layout)
        return [ops.assume_shape(ops.astype(y, node.outputs[0].dtype), node.outputs[0].dims)]


def with_float_copies(
    tensors: Sequence[Tensor], copies: Mapping[str, Tensor], trained: Mapping[str, Parameter]
) -> list[Tensor]:
    """Compute `tensors` from these copies, by name, in the place of the quantised weights."""
    env, packed = Env(), {}
    for name, copy in copies.items():
        weight, levels = trained[name].tensor, _rounded(copy, trained[name])
        if _is_packed(trained[name]):
            packed[kernel_behind(weight)] = levels
        else:
            env[weight] = P.Surrogate(ops.astype(levels, weight.dtype), levels)
    _Dequantising(packed).run(ancestors(tensors) if copies else (), env)
    return [env.get(tensor, tensor) for tensor in tensors]
