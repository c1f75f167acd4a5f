"""ONNX Runtime's mixtures of experts, in which each token passes the few that a router chooses."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from ... import ops
from ...ir.sizes import Dim, product
from ...ir.tensor import Tensor
from ..operators.nn.quantization import MICROSOFT, padded, with_twin
from ..registry import NodeInfo, Unsupported, importer
from .packed import digits_of

# Applies one matrix of the expert with this number, and its bias, to rows.
_Layer: TypeAlias = Callable[[Tensor, Tensor], Tensor]
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=True),
    "silu": ops.silu,
    "identity": lambda x: x,
}


def _activation(
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
    **others: Any,
) -> Callable[[Tensor], Tensor]:
    if unknown := [name for name, value in others.items() if value]:
        raise Unsupported(f"there is no rule for its attribute {', '.join(unknown)}.")
    is_gated = activation_type == "swiglu" and swiglu_fusion == 1
    if use_sparse_mixer or not (is_gated or activation_type in _PLAIN):
        raise Unsupported(
            "there is a rule only for what ONNX Runtime's CPU kernel computes: no sparse mixer, "
            f"and an activation that is {', '.join(_PLAIN)} or an interleaved swiglu."
        )

    def swiglu(pairs: Tensor) -> Tensor:
        gate, linear = pairs[:, 0::2], pairs[:, 1::2]
        if swiglu_limit < math.inf:
            gate = ops.clip(gate, None, swiglu_limit)
            linear = ops.clip(linear, -swiglu_limit, swiglu_limit)
        return ops.swish(gate, activation_alpha) * (linear + activation_beta)

    return swiglu if is_gated else _PLAIN[activation_type]


def _routed(scores: Tensor, k: int, normalize: int) -> tuple[Tensor, Tensor]:
    """For each token, the k experts that it passes and their shares in its result."""
    # Of equal scores the kernel takes the last.
    chosen = scores.shape[1] - 1 - ops.topk(ops.flip(scores, 1), k, 1)[1]
    if normalize:
        return chosen, ops.softmax(ops.take_along_axis(scores, chosen, 1))
    return chosen, ops.take_along_axis(ops.softmax(scores), chosen, 1)


def _mixture(
    x: Tensor, scores: Tensor, up: _Layer, down: _Layer, k: int, normalize: int, **attrs: Any
) -> Tensor:
    """A loop over the experts, each on its own tokens, costs as little as the kernel does."""
    activate, tokens, experts = _activation(**attrs), product(x.shape[:-1]), scores.shape[-1]
    rows = ops.reshape(ops.widened(x), [tokens, x.shape[-1]])
    routes = _routed(ops.reshape(ops.widened(scores), [tokens, experts]), k, normalize)
    chosen, shares = map(ops.flatten, routes)

    def add_expert(expert: Tensor, total: Tensor) -> list[Tensor]:
        own = ops.nonzero_rows(chosen == expert)[0]
        results = down(expert, activate(up(expert, ops.take(rows, own // k, 0))))
        results = ops.reshape(results, [own.size, x.shape[-1]]) * ops.take(shares, own, 0)[:, None]
        return [total + ops.take_add(results, own // k, tokens, 0)]

    (total,) = ops.fori_loop(experts, add_expert, [ops.zeros_like(rows)])
    return ops.astype(ops.reshape(total, x.shape), x.dtype)


def _layer(matrix_of: Callable[[Tensor, Dim], Tensor], bias: Tensor | None) -> _Layer:
    def apply(expert: Tensor, rows: Tensor) -> Tensor:
        y = rows @ matrix_of(expert, rows.shape[1]).T
        return y if bias is None else y + ops.reshape(ops.widened(bias[expert]), y.shape[1:])

    return apply


def _float_layer(weights: Tensor, bias: Tensor | None) -> _Layer:
    def matrix_of(expert: Tensor, width: Dim) -> Tensor:
        # Older files declare the same numbers with the last two sizes swapped.
        own = ops.widened(weights[expert])
        return ops.reshape(own, [own.size // width, width])

    return _layer(matrix_of, bias)


@importer("MoE", domain=MICROSOFT)
def _experts(
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    *third: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attrs: Any,
) -> Tensor:
    if third:
        raise Unsupported("ONNX Runtime's CPU kernel takes no third matrix, so there is no rule.")
    layers = _float_layer(up, up_bias), _float_layer(down, down_bias)
    return _mixture(x, scores, *layers, k, normalize_routing_weights, **attrs)


def _packed_layer(
    bits: int, zeros: Tensor | None, packed: Tensor, scales: Tensor, bias: Tensor | None
) -> _Layer:
    count = scales.shape[1]
    if isinstance(count, int) and packed.shape[1] != count:
        raise Unsupported(
            "its weights are laid out for the CUDA kernel alone. Build the model for the CPU or "
            "for WebGPU, or with qmoe_weights_prepacked=0."
        )
    blocks = scales.shape[2] if scales.ndim == 3 else 1

    def matrix_of(expert: Tensor, width: Dim) -> Tensor:
        digits = ops.reshape(
            digits_of(packed[expert], count, bits), [count, blocks, width // blocks]
        )
        if zeros is None:
            digits = digits - 2 ** (bits - 1)
        else:
            # Without blocks, the zero points of all rows are packed as one row.
            rows, length = (count, blocks) if zeros.ndim == 3 else (1, count)
            points = ops.narrow(digits_of(zeros[expert], rows, bits), 1, 0, length)
            digits = digits - ops.reshape(points, [count, blocks, 1])
        factors = ops.reshape(ops.widened(scales[expert]), [count, blocks, 1])
        return ops.reshape(digits * factors, [count, width])

    return _layer(matrix_of, bias)


@importer("QMoE", domain=MICROSOFT, keep=False)
def _packed_experts(
    *inputs: Any,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    block_size: int = 0,
    accuracy_level: int = 0,
    node: NodeInfo,
    **attrs: Any,
) -> Tensor:
    x, scores, *operands = padded(inputs, 13)
    up, down, third, (up_zeros, down_zeros, *others) = (
        operands[start:stop] for start, stop in ((0, 3), (3, 6), (6, 9), (9, None))
    )
    bits = [own or expert_weight_bits for own in (fc1_expert_weight_bits, fc2_expert_weight_bits)]
    is_plain = quant_type == "int" and weights_prepacked != 1 and {2, 4, 8}.issuperset(bits)
    if not is_plain or any(each is not None for each in (*third, *others)):
        raise Unsupported(
            "there is a rule only for two matrices of integers in the plain layout of 2, 4 or 8 "
            "bits. Build the model for the CPU or for WebGPU."
        )
    layers = _packed_layer(bits[0], up_zeros, *up), _packed_layer(bits[1], down_zeros, *down)
    # The CPU kernel normalises the shares whatever the attribute says, so all others must too.
    node = node._replace(source=node.source.changed(normalize_routing_weights=1))
    return with_twin(node, x.dtype, _mixture(x, scores, *layers, k, True, **attrs))
