"""What onnxruntime-genai's builder writes for hybrid models, such as Qwen3.5 and LFM2."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ops
from ... import primitives as P
from ...errors import ShapeError
from ...ir.tensor import Tensor
from ..operators.nn.attention import rotary_embedding
from ..operators.nn.fitting import fitted
from ..operators.nn.normalization import EPSILON, rms_norm
from ..operators.nn.streaming import causal_conv, linear_attention
from ..registry import NodeInfo, Unsupported, importer
from .microsoft import MICROSOFT

_STATE_WINDOW = (
    "it keeps a window of states for speculative decoding. Build it with state_window=0."
)


@importer("CausalConvWithState", domain=MICROSOFT)
def _causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    if state_window or ndim != 1:
        raise Unsupported(_STATE_WINDOW if state_window else "there is a rule only for ndim=1.")
    return causal_conv(x, weight, bias, past, activation=activation, dilation=dilation)


@importer("LinearAttention", domain=MICROSOFT)
def _linear_attention(
    query: Tensor,
    key: Tensor,
    *others: Any,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    state_window: int = 0,
    node: NodeInfo,
) -> list[Tensor]:
    if state_window:
        raise Unsupported(_STATE_WINDOW)
    # Here kv_num_heads counts the heads of the values, and the keys may have fewer.
    key_heads = key.shape[2] // (query.shape[2] // q_num_heads)
    heads = {"q_num_heads": q_num_heads, "kv_num_heads": key_heads, "v_num_heads": kv_num_heads}
    options: dict[str, Any] = {**heads, "scale": scale, "update_rule": update_rule}
    return linear_attention(query, key, *others, **options, node=node)


@importer("LinearAttentionGate", domain=MICROSOFT)
def _gates(
    a: Tensor, bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor | None]:
    wide = ops.widened(a)
    decay = fitted(decay_scale, wide) * ops.softplus(wide + fitted(bias, wide))
    rate = None if b is None else ops.astype(P.Logistic(ops.widened(b)), b.dtype)
    return [ops.astype(decay, a.dtype), rate]


@importer("GatedRMSNorm", domain=MICROSOFT)
def _gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = EPSILON
) -> Tensor:
    gates: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": P.Logistic}
    gates.update(silu=ops.silu, swish=ops.silu)
    if activation not in gates:
        raise ShapeError(f"its activation is {activation!r}, not one of {list(gates)}.")
    groups = ops.reshape(ops.widened(x), [*x.shape[:-1], x.shape[-1] // scale.size, scale.size])
    y = ops.reshape(rms_norm(groups, scale, None, -1, epsilon)[0], x.shape)
    return ops.astype(y * gates[activation](ops.reshape(ops.widened(gate), x.shape)), x.dtype)


@importer("GatedAdd", domain=MICROSOFT)
def _gated_add(x: Tensor, y: Tensor, gate: Tensor, projection: Tensor | None = None) -> Tensor:
    if projection is not None:
        gate = ops.astype(P.Logistic(ops.widened(gate) @ ops.widened(projection)), x.dtype)
    return x + ops.reshape(y, x.shape) * ops.reshape(gate, [*x.shape[:-1], 1])


@importer("MRotaryEmbedding", domain=MICROSOFT)
def _multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a position in time, height and width, and each angle follows one of the three."""
    if is_packed_batching or scale != 1:
        raise Unsupported("there is no rule for its attributes is_packed_batching and scale.")
    angles = np.arange(sum(mrope_section))
    streams = np.repeat([0, 1, 2], mrope_section)
    if mrope_layout:
        streams = np.where(angles // 3 < np.take(mrope_section, angles % 3), angles % 3, 0)
    rows = ops.moveaxis(ops.take(positions, streams, 0), 0, -1)
    cos, sin = (ops.take(ops.flatten(t), rows * t.shape[1] + angles, 0) for t in (cos, sin))
    options = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, None, interleaved=interleaved, **options)
