"""ONNX Runtime's GroupQueryAttention, which also manages the cache of keys and values."""

from ... import ops
from ...dtypes import INT64
from ...ir import sizes
from ...ir.sizes import Dim
from ...ir.tensor import Tensor
from ...ir.values import elements
from ..operators.nn.attention import (
    capped,
    distances,
    grouped_matmul,
    join_heads,
    restricted,
    rotated,
    scaled_queries,
    shaped_past,
    split_heads,
)
from ..operators.nn.fitting import fitted
from ..operators.nn.normalization import rms_norm
from ..operators.nn.quantization import MICROSOFT, padded
from ..operators.nn.streaming import written
from ..registry import NodeInfo, Unsupported, importer


def _evicted(count: Tensor, capacity: Dim, window: int) -> Tensor:
    """How many of `count` tokens have left a sliding cache, which drops all its slack at once."""
    batch = sizes.maximum(capacity - window + 1, 1)
    return (ops.maximum(count - capacity, 0) + (batch - 1)) // batch * batch


def _slid(cache: Tensor, first: Tensor, length: Dim) -> Tensor:
    """`length` tokens of each sample from its own `first` on, with zeros where it has none."""
    batch, heads, _, features = cache.shape
    zeros = ops.zeros([batch, heads, length, features], cache.dtype)
    return zeros if length == 0 or cache.shape[2] == 0 else written(zeros, cache, -first, 2, False)


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, total: Tensor) -> Tensor:
    """Each sample's past up to its start, then `new`, then zeros."""
    batch, heads, _, features = new.shape
    held = 0 if past is None else past.shape[2]
    capacity = sizes.maximum(elements(total)[0], held)
    cache = ops.zeros([batch, heads, capacity, features], new.dtype)
    if past is not None:
        is_past = ops.iota(capacity, 2, 4) < starts
        cache = ops.where(is_past, ops.embed_axes(past, {2: (0, capacity, 1)}), 0)
    return written(cache, new, starts, 2, wraps=False)


@importer("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    node: NodeInfo,
) -> list[Tensor]:
    *scales, q_norm, k_norm, query_counts = padded(others, 5)
    is_quantised = {k_quant_type, v_quant_type} != {"NONE"}
    if is_quantised or any(each is not None for each in (*scales, query_counts)):
        raise Unsupported(
            "there is no rule for it with a quantised cache or with query_seqlens. Export the "
            "model without them."
        )
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = ops.split_lengths(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q = split_heads(query, num_heads)
        k, v = (split_heads(each, kv_num_heads) for each in (key, value))
    batch, _, tokens, features = q.shape
    k, v = (ops.reshape(each, [batch, kv_num_heads, tokens, features]) for each in (k, v))
    if q_norm is not None and k_norm is not None:
        q = rms_norm(q, q_norm, None, -1, q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_norm(k, k_norm, None, -1, k_norm_epsilon or qk_norm_epsilon)[0]
    total = ops.reshape(ops.astype(total, INT64), [])
    counts = ops.reshape(ops.astype(last_positions, INT64), [batch, 1, 1, 1]) + 1
    # A first prompt is padded on the right, and has no past.
    starts = ops.where(total == tokens, 0, counts - tokens)
    if do_rotary and cos is not None and sin is not None:
        steps = ops.iota(tokens, 1, 2)
        if positions is None:
            positions = ops.reshape(starts, [batch, 1]) + steps
        else:
            # Of a first prompt's positions only the first is read.
            positions = ops.where(total == tokens, positions[:1, :1] + steps, positions)
        cos, sin = ops.take(cos, positions, 0), ops.take(sin, positions, 0)
        q, k = (rotated(t, cos, sin, rotary_interleaved, 2 * cos.shape[2]) for t in (q, k))
    capacity = None if past_key is None or not sliding_window_cache else past_key.shape[2]
    pasts = [None if past is None else shaped_past(past, k) for past in (past_key, past_value)]
    if capacity is not None:
        # Each token of the past goes back to its own position.
        first = -_evicted(starts, capacity, local_window_size)
        length = sizes.maximum(elements(total)[0], 0)
        pasts = [past if past is None else _slid(past, first, length) for past in pasts]
    k, v = _cached(pasts[0], k, starts, total), _cached(pasts[1], v, starts, total)

    scores = capped(grouped_matmul(scaled_queries(q, scale), k.mT), softcap)
    keys, behind = scores.shape[3], distances(scores.shape, starts)
    if attention_bias is not None:
        scores = scores + fitted(ops.embed_axes(attention_bias, {3: (0, keys, 1)}), scores)
    allowed = ops.iota(keys, 3, 4) < counts
    allowed = allowed & (behind >= 0) if causal else allowed
    allowed = allowed & (behind < local_window_size) if local_window_size >= 0 else allowed
    sees = ops.any(allowed, -1, keepdims=True)
    scores = scores + restricted(None, allowed | ~sees, q.dtype)
    if sinks is not None or smooth_softmax == 1:
        # A sink is one more score, whose value is zero.
        sink = ops.constant(0, q.dtype) if sinks is None else ops.widened(sinks)[:, None, None]
        scores = ops.concatenate([scores, ops.broadcast_to(sink, [*scores.shape[:3], 1])], 3)
    y = ops.where(sees, grouped_matmul(ops.narrow(ops.softmax(scores), 3, 0, keys), v), 0)
    if capacity is not None:
        k, v = (_slid(t, _evicted(counts, capacity, local_window_size), capacity) for t in (k, v))
    if sliding_window_cache or q_norm is not None:
        # The CPU kernel has no norms, and takes no empty sliding cache, which training gives it.
        node.decompose()
    return [ops.astype(each, query.dtype) for each in (join_heads(y), k, v)]
