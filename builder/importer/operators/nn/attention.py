"""Attention and rotary embeddings. Inside, tensors are [batch, heads, tokens, features]."""

import math

import numpy as np

from .... import ops
from ....dtypes import BOOL, DType
from ....errors import ShapeError
from ....ir.sizes import Dim, Shape
from ....ir.tensor import Tensor
from ...registry import NodeInfo, importer
from .fitting import fitted, fitted_to


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """From [batch, tokens, heads * features], and widened. Rank 4 has its heads already."""
    if x.ndim == 4:
        return ops.widened(x)
    if not heads:
        raise ShapeError(f"it needs the number of heads to split {x!r}.")
    batch, tokens, width = x.shape
    return ops.swapaxes(ops.reshape(ops.widened(x), [batch, tokens, heads, width // heads]), 1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return ops.reshape(ops.swapaxes(x, 1, 2), [batch, tokens, heads * features])


def shaped_past(past: Tensor, new: Tensor) -> Tensor:
    """The cache, widened, with the sizes of the new tokens on all its other axes."""
    return ops.reshape(ops.widened(past), [*new.shape[:2], past.shape[2], new.shape[3]])


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else ops.concatenate([shaped_past(past, new), new], 2)


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where each head of b serves several consecutive heads of a and is not copied."""
    (batch, heads, rows, inner), (_, groups, _, columns) = a.shape, b.shape
    members = 1 if heads == groups else heads // groups
    a = ops.reshape(a, [batch, groups, members * rows, inner])
    b = ops.reshape(b, [batch, groups, inner, columns])
    return ops.reshape(a @ b, [batch, heads, rows, columns])


def scaled_queries(q: Tensor, scale: float | None) -> Tensor:
    """Without a scale, or with 0, it is 1 / sqrt(features)."""
    features = q.shape[-1]
    if scale or isinstance(features, int):
        return q * (scale or max(int(features), 1) ** -0.5)
    return q / ops.sqrt(ops.maximum(ops.as_tensor(features, q.dtype), 1))


def capped(scores: Tensor, softcap: float) -> Tensor:
    return ops.tanh(scores / softcap) * softcap if softcap > 0 else scores


def restricted(bias: Tensor | None, allowed: Tensor, dtype: DType) -> Tensor:
    """`bias`, or zeros, with -inf where attention is not allowed."""
    return ops.where(allowed, ops.constant(0, dtype) if bias is None else bias, -math.inf)


def distances(shape: Shape, offset: Dim | Tensor) -> Tensor:
    """How far each key lies before each query, if the first query is at position `offset`."""
    return ops.iota(shape[2], 2, 4) + offset - ops.iota(shape[3], 3, 4)


def _lowest(dtype: DType) -> float:
    """The lowest finite number. NumPy's finfo does not know bfloat16."""
    return float(np.nextafter(np.array(-math.inf, dtype), np.array(0, dtype)))


def _mask_as_bias(mask: Tensor, scores: Tensor, may_be_short: bool) -> Tensor:
    bias = restricted(None, mask, scores.dtype) if mask.dtype == BOOL else mask
    bias = ops.with_rank(ops.astype(bias, scores.dtype), 4)
    missing = scores.shape[3] - bias.shape[3]
    if may_be_short and missing != 0:
        bias = ops.pad(bias, [(0, 0)] * 3 + [(0, missing)], constant_values=-math.inf)
    return fitted_to(bias, scores.shape)


@importer("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: NodeInfo,
) -> list[Tensor]:
    q = split_heads(query, q_num_heads)
    k = after_past(past_key, split_heads(key, kv_num_heads))
    v = after_past(past_value, split_heads(value, kv_num_heads))
    raw = grouped_matmul(scaled_queries(q, scale), k.mT)
    scores = capped(raw, softcap)
    batch, _, queries, keys = scores.shape

    bias = given = None if mask is None else _mask_as_bias(mask, scores, node.opset >= 24)
    offset: Dim | Tensor = 0 if past_key is None else past_key.shape[2]
    if key_counts is not None:
        key_counts = ops.reshape(key_counts, [batch, 1, 1, 1])
        bias = restricted(bias, ops.iota(keys, 3, 4) < key_counts, q.dtype)
        offset = key_counts - queries if past_key is None else offset
    behind = distances(scores.shape, offset)
    if is_causal or right_window_size >= 0:
        allowed = behind >= (0 if is_causal else -right_window_size)
        if past_key is not None and node.opset < 25 and keys != past_key.shape[2] + queries:
            # To ONNX Runtime's kernel a lone query after a past sees every key.
            allowed = allowed | (ops.equal(queries, 1) & ops.greater(offset, 0))
        bias = restricted(bias, allowed, q.dtype)
    if left_window_size >= 0:
        bias = restricted(bias, behind <= left_window_size, q.dtype)

    # To ONNX Runtime's kernel, which ends at opset 24, the lowest finite number masks as -inf does.
    lowest = _lowest(query.dtype) if node.opset < 25 else -math.inf
    biased = scores if bias is None else scores + bias
    if bias is None or (mask is None and key_counts is None and left_window_size < 0):
        weights = ops.softmax(biased)
        y = grouped_matmul(weights, ops.astype(v, q.dtype))
    else:
        # A query that may see no key gives zeros. Its softmax must not be NaN even on the way.
        sees = ~ops.all(bias <= lowest, -1, keepdims=True)
        weights = ops.softmax(scores + ops.where(sees, bias, 0))
        y = ops.where(sees, grouped_matmul(weights, ops.astype(v, q.dtype)), 0)
        weights = ops.where(sees, weights, 0)
    if bias is not None:
        floor = ops.constant(lowest, q.dtype)
        if given is not None and mask is not None and mask.dtype != BOOL:
            floor = ops.minimum(ops.stop_gradient(given), floor)
        biased = ops.where(bias <= lowest, floor, biased)
    shown = [raw, scores, biased, weights][qk_matmul_output_mode]
    results = [y if query.ndim == 4 else join_heads(y), k, v, shown]
    likes = query, key, value, query
    return [ops.astype(each, like.dtype) for each, like in zip(results, likes, strict=True)]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, width: Dim) -> Tensor:
    """Turn the first `width` features in pairs, by angles of [batch, tokens, width / 2]."""
    *outer, features = x.shape
    half = width // 2
    turned = ops.narrow(x, 3, 0, 2 * half)
    pair_axis = 4 if interleaved else 3
    pairs = ops.reshape(turned, [*outer, half, 2] if interleaved else [*outer, 2, half])
    a, b = (ops.squeeze(ops.narrow(pairs, pair_axis, i, 1), pair_axis) for i in (0, 1))
    cos, sin = (fitted(ops.expand_dims(ops.narrow(t, 2, 0, half), 1), a) for t in (cos, sin))
    y = ops.reshape(ops.stack([a * cos - b * sin, a * sin + b * cos], pair_axis), turned.shape)
    if width != features:
        y = ops.concatenate([y, ops.narrow(x, 3, 2 * half, features - 2 * half)], 3)
    return ops.reshape(y, x.shape)


# PyTorch exports it with angles for a batch of 1, which the runtime's kernel does not broadcast.
@importer("RotaryEmbedding", keep=False)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if x.ndim == 3 and not num_heads:
        # The tables tell the size of a head.
        batch, tokens, width = x.shape
        features = 2 * cos.shape[-1]
        heads = ops.reshape(ops.widened(x), [batch, tokens, width // features, features])
        heads = ops.swapaxes(heads, 1, 2)
    else:
        heads = split_heads(x, num_heads)
    if positions is not None:
        cos, sin = ops.take(cos, positions, 0), ops.take(sin, positions, 0)
    y = rotated(heads, cos, sin, interleaved, rotary_embedding_dim or heads.shape[3])
    return ops.astype(ops.reshape(y if x.ndim == 4 else join_heads(y), x.shape), x.dtype)
