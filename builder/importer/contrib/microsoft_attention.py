"""ONNX Runtime's own attention operators, as its CPU kernels compute them."""

from ... import ops
from ...ir import sizes
from ...ir.sizes import Shape
from ...ir.tensor import Tensor
from ..operators.nn.attention import (
    after_past,
    distances,
    grouped_matmul,
    join_heads,
    restricted,
    rotary_embedding,
    scaled_queries,
    split_heads,
)
from ..operators.nn.fitting import fitted, fitted_to
from ..registry import NodeInfo, Unsupported, importer
from .microsoft import MICROSOFT

_SHARED_BUFFER = (
    "its past and present share one buffer. Export the model without past_present_share_buffer."
)


def _unpadded(mask: Tensor, shape: Shape) -> Tensor:
    """Which keys each query may see, from any of the forms of a padding mask."""
    batch, _, queries, keys = shape
    if mask.ndim == 1:
        # It holds the ends, and then the starts if it is exactly twice as long as the batch.
        bounds = ops.concatenate([mask, ops.zeros([batch], mask.dtype)])
        ends, starts = (ops.narrow(bounds, 0, at, batch)[:, None, None, None] for at in (0, batch))
        position = ops.iota(keys, 3, 4)
        has_starts = ops.equal(ops.as_tensor(mask.size), 2 * batch)
        return (position < ends) & (position >= ops.where(has_starts, starts, 0))
    if mask.ndim == 4:
        return fitted_to(
            ops.narrow_axes(mask, {2: (keys - queries, queries, 1), 3: (0, keys, 1)}) > 0, shape
        )
    return fitted_to(ops.expand_dims(mask, [1, 2] if mask.ndim == 2 else 1) > 0, shape)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    mask_filter_value: float,
    unidirectional: int,
) -> Tensor:
    scores = grouped_matmul(scaled_queries(q, scale), k.mT)
    bias = None if bias is None else fitted(bias, scores)
    if mask is not None:
        # Padding only lowers a score, so a row that is all padding still has weights.
        penalty = ops.where(
            _unpadded(mask, scores.shape), ops.constant(0, q.dtype), mask_filter_value
        )
        bias = penalty if bias is None else bias + penalty
    if unidirectional:
        is_earlier = distances(scores.shape, 0 if past is None else past.shape[2]) >= 0
        # The last query sees every key, also where there are more keys than queries.
        is_last = ops.iota(q.shape[2], 2, 4) == q.shape[2] - 1
        bias = restricted(bias, is_earlier | is_last, q.dtype)
    return join_heads(grouped_matmul(ops.softmax(scores if bias is None else scores + bias), v))


@importer("Attention", domain=MICROSOFT)
def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor | None]:
    if past_present_share_buffer:
        raise Unsupported(_SHARED_BUFFER)
    if do_rotary:
        raise Unsupported("it has do_rotary set. Export the rotary embedding as a node of its own.")
    joined = ops.widened(x) @ ops.widened(weights)
    joined = joined if bias is None else joined + fitted(bias, joined)
    widths = qkv_hidden_sizes or [joined.shape[2] // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in ops.split_lengths(joined, widths, 2))
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    k, v = after_past(past_key, k), after_past(past_value, v)
    y = _attend(q, k, v, past_key, mask, attention_bias, scale, mask_filter_value, unidirectional)
    present = ops.astype(ops.stack([k, v]), x.dtype) if k.shape == v.shape else None
    return [ops.astype(y, x.dtype), present]


@importer("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_sources: Tensor | None = None,
    *,
    num_heads: int,
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    node: NodeInfo,
) -> list[Tensor]:
    if past_length is not None or beam_sources is not None:
        raise Unsupported(_SHARED_BUFFER)

    def unpacked(packed: Tensor, count: int) -> list[Tensor]:
        return [ops.swapaxes(ops.widened(packed)[:, :, :, i], 1, 2) for i in range(count)]

    if key is None:
        parts = unpacked(query, 3)
    elif value is None:
        parts = [split_heads(query, num_heads), *unpacked(key, 2)]
    else:
        parts = [split_heads(each, num_heads) for each in (query, key, value)]
    has_split_keys = key is not None and key.ndim == 4
    if past_key is not None and (has_split_keys or node.outputs[1:3] != (True, True)):
        raise Unsupported(
            "ONNX Runtime's CPU kernel reads a past only with both present outputs and keys of "
            "rank 3. Give the node those.",
            (*query.shape[:2], num_heads * parts[2].shape[3]),
        )
    if bias is not None:
        shifts = ops.split_lengths(ops.widened(bias), [num_heads * t.shape[3] for t in parts], 0)
        # Keys and values that come with their heads split are cached ones, and have their bias.
        for i in range(1 if has_split_keys else 3):
            parts[i] = parts[i] + ops.reshape(shifts[i], [num_heads, 1, parts[i].shape[3]])
    q, k, v = parts[0], after_past(past_key, parts[1]), after_past(past_value, parts[2])
    y = _attend(q, k, v, past_key, mask, attention_bias, scale, mask_filter_value, unidirectional)
    return [ops.astype(each, query.dtype) for each in (y, k, v)]


@importer("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise Unsupported("there is no rule for its attributes is_packed_batching and scale.")
    if positions.ndim < 2:
        # One number: the position of the first token.
        positions = ops.reshape(positions, []) + ops.iota(x.shape[-2], 1, 2)
    if rotary_embedding_dim:
        # The kernel takes the rows of the tables to be this long, even if they are longer.
        shape = cos.shape[0], rotary_embedding_dim // 2
        cos, sin = (
            ops.reshape(ops.narrow(ops.flatten(t), 0, 0, sizes.product(shape)), shape)
            for t in (cos, sin)
        )
    options = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, positions, interleaved=interleaved, **options)
