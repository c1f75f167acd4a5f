"""Whole layers as ONNX Runtime's dynamic quantiser writes them.

As with all quantised operators, the kernel gives the values and the float layer the derivative.
"""

from typing import Any

from ... import ops
from ...ir.tensor import Tensor
from ..operators.nn.quantization import MICROSOFT, dequantised, padded, rounded, with_twins
from ..registry import IMPORTERS, NodeInfo, importer


def _float_layer(op_type: str, *inputs: Tensor | None, domain: str = "", **attrs: Any) -> Any:
    return IMPORTERS[domain, op_type].function(*inputs, **attrs)


@importer("QAttention", domain=MICROSOFT, keep=False)
def _attention(*inputs: Any, node: NodeInfo, **attrs: Any) -> list[Tensor | None]:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = padded(inputs, 9)
    x, w = dequantised(rounded(x), x_scale, x_zero), dequantised(w, w_scale, w_zero, -1)
    operands = ops.astype(x, bias.dtype), w, bias, mask, past
    return with_twins(node, _float_layer("Attention", *operands, domain=MICROSOFT, **attrs))


@importer("QEmbedLayerNormalization", domain=MICROSOFT, keep=False)
def _embedding(*inputs: Any, node: NodeInfo, **attrs: Any) -> list[Tensor | None]:
    words, segments, *others = padded(inputs, 18)
    tables = [
        None if table is None else dequantised(table, scale, zero)
        for table, scale, zero in zip(others[:5], others[6:11], others[11:], strict=True)
    ]
    operands = words, segments, *tables, others[5]
    return with_twins(
        node, _float_layer("EmbedLayerNormalization", *operands, domain=MICROSOFT, **attrs)
    )


def _matrices(q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The weights of each direction, which have one scale or one for each column."""
    scale, zero = (ops.reshape(each, [q.shape[0], 1, -1]) for each in (scale, zero))
    return ((ops.astype(q, scale.dtype) - ops.astype(zero, scale.dtype)) * scale).mT


@importer("DynamicQuantizeLSTM", domain=MICROSOFT, keep=False)
def _lstm(*inputs: Any, node: NodeInfo, **attrs: Any) -> list[Tensor | None]:
    """The kernel rounds the input and each hidden state. The derivative is taken without that."""
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = inputs
    weights = _matrices(w, w_scale, w_zero), _matrices(r, r_scale, r_zero)
    return with_twins(node, list(map(rounded, _float_layer("LSTM", x, *weights, *others, **attrs))))
