"""Operators that carry a cache or a state from one call of a language model to the next."""

from typing import Any

from .... import ops
from ....errors import ShapeError
from ....ir import sizes
from ....ir.sizes import product
from ....ir.tensor import Tensor
from ...registry import NodeInfo, importer
from .attention import grouped_matmul, join_heads, scaled_queries, split_heads
from .fitting import fitted_to, per_channel


def written(cache: Tensor, update: Tensor, starts: Tensor, axis: int, wraps: bool) -> Tensor:
    """`cache` with `update` laid over it along `axis`, from each sample's own start."""
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    source = ops.iota(capacity, 1, 2) - ops.reshape(starts, [batch, 1])
    source = source % sizes.maximum(capacity, 1) if wraps else source
    is_new = (source >= 0) & (source < length)
    old = ops.moveaxis(cache, axis, 1)
    rows = ops.reshape(ops.moveaxis(update, axis, 1), [batch * length, product(old.shape[2:])])
    # One more row stands for the places that keep their value, also if there are no updates.
    rows = ops.concatenate([rows, ops.zeros([1, rows.shape[1]], rows.dtype)])
    index = ops.where(is_new, ops.iota(batch, 0, 2) * length + source, batch * length)
    new = ops.reshape(ops.take(rows, index, 0), old.shape)
    is_new = ops.reshape(is_new, old.shape[:2] + (1,) * (old.ndim - 2))
    return ops.moveaxis(ops.where(is_new, new, old), 1, axis)


@importer("TensorScatter")
def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    starts = ops.zeros(cache.shape[:1], "int64") if starts is None else starts
    return written(cache, update, starts, ops.as_axis(axis, cache.ndim), mode == "circular")


def _repeated(x: Tensor, heads: int) -> Tensor:
    """x with each of its heads several times in a row, so that it has at least `heads`."""
    batch, own, *rest = x.shape
    if sizes.at_least(own, heads):
        return x
    copies = ops.broadcast_to(x[:, :, None], [batch, own, heads // own, *rest])
    return ops.reshape(copies, [batch, heads, *rest])


# Keeping these two would raise the file's opset, at which other operators lose their kernels.
@importer("LinearAttention", keep=False)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: Any,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    node: NodeInfo,
) -> list[Tensor]:
    takes = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}
    if takes.get(update_rule) != (decay is not None, rate is not None):
        raise ShapeError(f"its decay and beta do not fit the update rule {update_rule!r}.")
    state_heads, lists_states = v_num_heads or kv_num_heads, any(node.outputs[2:])
    q = scaled_queries(split_heads(query, q_num_heads), scale)
    batch, _, tokens, key_features = q.shape
    heads = batch, state_heads, tokens
    v = split_heads(value, state_heads)
    shape = batch, state_heads, key_features, v.shape[3]
    k = ops.reshape(ops.widened(key), [batch, tokens, kv_num_heads, key_features])
    sequences = {
        "q": _repeated(q, state_heads),
        "k": _repeated(ops.swapaxes(k, 1, 2), state_heads),
        "v": ops.reshape(v, [*heads, v.shape[3]]),
    }
    if decay is not None:
        factors = ops.exp(split_heads(decay, state_heads))
        sequences["decay"] = fitted_to(factors, (*heads, key_features))
    if rate is not None:
        sequences["rate"] = ops.broadcast_to(ops.widened(rate).mT[..., None], [*heads, 1])

    def step(state: Tensor, current: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        now = {name: row[:, :, None] for name, row in zip(sequences, current, strict=True)}
        state = state if decay is None else state * now["decay"].mT
        change = now["v"] if rate is None else now["rate"] * (now["v"] - now["k"] @ state)
        state = state + now["k"].mT * change
        y = ops.squeeze(grouped_matmul(now["q"], state), 2)
        return state, [y, state] if lists_states else [y]

    start = ops.zeros(shape, q.dtype) if past is None else ops.reshape(past, shape)
    rows = [ops.moveaxis(each, 2, 0) for each in sequences.values()]
    state, (y, *listed) = ops.scan(step, ops.astype(start, q.dtype), rows)
    y = ops.astype(join_heads(ops.moveaxis(y, 0, 2)), query.dtype)
    states = [state, *(ops.swapaxes(each, 0, 1) for each in listed)]
    return [y, *(ops.astype(each, (query if past is None else past).dtype) for each in states)]


@importer("CausalConvWithState", keep=False)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ShapeError(f"its activation is {activation!r}, not 'none', 'silu' or 'swish'.")
    (batch, channels, length), taps = x.shape, weight.shape[2]
    shape = batch, channels, sizes.maximum(taps - 1, 0) * dilation
    past = ops.zeros(shape, x.dtype) if past is None else ops.reshape(past, shape)
    joined = ops.concatenate([past, x], 2)
    wide, kernel = ops.widened(joined), ops.reshape(ops.widened(weight), [channels, taps, 1])
    windows = ops.take(wide, ops.iota(taps, 0, 2) * dilation + ops.iota(length, 1, 2), 2)
    y = ops.sum(windows * kernel, 2)
    y = y if bias is None else y + per_channel(bias, y)
    y = y if activation == "none" else ops.silu(y)
    return [ops.astype(y, x.dtype), ops.narrow(joined, 2, length, shape[2])]
