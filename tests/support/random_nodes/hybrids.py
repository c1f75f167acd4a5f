"""The layers of hybrid language models and of mixtures of experts, in com.microsoft."""

import numpy as np

from support.arrays import normal, positive, uniform
from support.random_nodes.draws import MICROSOFT, makes
from support.random_nodes.layers import flat_heads


@makes("CausalConvWithState", MICROSOFT)
def _causal_conv(d):
    (batch, channels, length, taps), dilation = d.sizes(4), d.pick(1, 1, 2)
    optional = map(d.maybe, [normal(channels), normal(batch, channels, (taps - 1) * dilation)])
    attrs = {"activation": d.pick(None, "none", "silu"), "dilation": dilation, "outputs": 2}
    return [normal(batch, channels, length), normal(channels, 1, taps), *optional], attrs


@makes("LinearAttention", MICROSOFT)
def _linear_attention(d):
    batch, tokens, fewer, members, width, own = d.sizes(6, 1, 3)
    queries, states = d.sample([fewer, fewer * members], 2)
    rule = d.pick("linear", "gated", "delta", "gated_delta")
    widths = queries * width, d.pick(fewer, states) * width, states * own
    qkv = [normal(batch, tokens, n, scale=0.5) for n in widths]
    decay = -positive(batch, tokens, states * d.pick(1, width)) if "gated" in rule else None
    rate = positive(batch, tokens, d.pick(1, states)) if "delta" in rule else None
    attrs = {"q_num_heads": queries, "kv_num_heads": states, "scale": d.number(0.1)}
    past = d.maybe(normal(batch, states, width, own))
    return [*qkv, past, decay, rate], {**attrs, "update_rule": rule, "outputs": 2}


@makes("LinearAttentionGate", MICROSOFT)
def _gates(d):
    shape, has_rate = d.sizes(3), d.flag()
    inputs = [normal(*shape), normal(shape[2]), normal(shape[2])]
    return [*inputs, normal(*shape) if has_rate else None], {"outputs": 1 + has_rate}


@makes("GatedRMSNorm", MICROSOFT)
def _gated_norm(d):
    heads, width = d.sizes(2)
    shape = *d.shape(0, 2), heads * width
    attrs = {"activation": d.pick(None, "swish", "sigmoid"), "epsilon": d.number(0.01, 1)}
    return [normal(*shape), normal(width), normal(*shape)], attrs


@makes("GatedAdd", MICROSOFT)
def _gated_add(d):
    shape = d.shape(1, 3)
    return [normal(*shape), normal(*shape), normal(*shape[:-1], 1)], {}


@makes("MRotaryEmbedding", MICROSOFT)
def _multimodal_rotary_embedding(d):
    (batch, heads, tokens), sections = d.sizes(3, 1, 3), [d.randint(1, 4), *d.sizes(2, 0, 3)]
    half, unturned = sum(sections), d.pick(0, 2)
    x, shape = normal(batch, heads, tokens, 2 * (half + unturned)), (6, half)
    attrs = {"mrope_section": sections, "mrope_layout": d.flag(), "interleaved": d.flag()}
    attrs.update(num_heads=heads, rotary_embedding_dim=2 * half if unturned or d.flag() else None)
    positions = d.integers(0, 5, 3, batch, tokens)
    return [d.pick(x, flat_heads(x)), positions, normal(*shape), normal(*shape)], attrs


def _routing(d, hidden, activations):
    """The tokens and their scores, the number of experts, and the attributes."""
    outer, experts, kind = d.sizes(d.randint(1, 2)), d.randint(1, 4), d.choice(activations)
    scores = normal(int(np.prod(outer)), experts)
    attrs = {"k": d.randint(1, experts), "normalize_routing_weights": d.flag()}
    attrs.update(activation_type=kind, swiglu_fusion=int(kind == "swiglu"))
    attrs.update(activation_alpha=d.number(0.5), activation_beta=d.number())
    attrs.update(swiglu_limit=d.number(0.5))
    return [normal(*outer, hidden), d.pick(scores, scores, np.round(scores))], experts, attrs


@makes("MoE", MICROSOFT)
def _experts(d):
    hidden, inner = d.sizes(2, 2, 5)
    kinds = "swiglu", "swiglu", "relu", "gelu", "silu", "identity"
    inputs, experts, attrs = _routing(d, hidden, kinds)
    for rows, columns in ((inner * (1 + attrs["swiglu_fusion"]), hidden), (hidden, inner)):
        inputs += [normal(experts, rows, columns), d.maybe(normal(experts, rows))]
    return inputs, attrs


@makes("QMoE", MICROSOFT)
def _packed_experts(d):
    hidden, inner, block = d.pick(32, 64), d.pick(32, 96), d.pick(None, 16, 32)
    # With 8 bits in blocks the kernel also rounds the activations.
    bits, has_zeros, zeros = d.pick(2, 4, 4, 4 if block else 8), d.flag(), []
    inputs, experts, attrs = _routing(d, hidden, ["swiglu"])
    for rows, columns in ((2 * inner, hidden), (hidden, inner)):
        scales = uniform(0.1, 0.4, experts, rows, *([columns // block] if block else [])) / 2**bits
        packed = d.integers(0, 255, experts, rows, columns * bits // 8, dtype="uint8")
        inputs += [packed, scales, d.maybe(normal(experts, rows))]
        shape = *scales.shape[:-1], -(-scales.shape[-1] * bits // 8)
        zeros.append(d.integers(0, 255, *shape, dtype="uint8") if has_zeros else None)
    attrs.update(expert_weight_bits=bits, block_size=block)
    return [*inputs, None, None, None, *zeros], attrs
