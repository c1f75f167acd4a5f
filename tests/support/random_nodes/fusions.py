"""The fused layers of com.microsoft."""

import numpy as np

from support.arrays import normal
from support.random_nodes import images, tensors
from support.random_nodes.draws import MICROSOFT, makes
from support.random_nodes.layers import flat_heads


@makes("Gelu BiasGelu FastGelu QuickGelu", MICROSOFT)
def _gelu(d):
    x = d.tensor(1, empty=False)
    bias = {"BiasGelu": normal(x.shape[-1]), "FastGelu": d.maybe(normal(x.shape[-1]))}
    return [x, bias.get(d.op_type)], {"alpha": d.number() if d.op_type == "QuickGelu" else None}


@makes("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_layer_norm(d):
    x = normal(*d.sizes(d.randint(2, 3), 1, 5))
    skip, width = d.pick(x.shape, x.shape, x.shape[-2:], (1, *x.shape[-2:])), x.shape[-1]
    optional = [d.maybe(normal(width)) for _ in range(1 if "Simplified" in d.op_type else 2)]
    attrs = {"epsilon": d.uniform(0.01, 1), "outputs": (1, d.flag(), d.flag(), d.flag())}
    return [x, normal(*skip), normal(width), *optional], attrs


@makes("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_norm(d):
    (batch, tokens), has_segments = d.sizes(2), d.flag()

    def ids(high, rows=batch):
        return d.integers(0, high, rows, tokens, dtype="int32")

    tables = [normal(5, 4), normal(6, 4), normal(2, 4) if has_segments else None]
    optional = map(d.maybe, [ids(1), ids(5, d.pick(1, batch))])
    attrs = {"epsilon": d.number(0, 1), "mask_index_type": d.maybe(d.flag())}
    inputs = [ids(4), ids(1) if has_segments else None, *tables, normal(4), normal(4), *optional]
    d.listings = "x2", "x3", "x4", "x5", "x6"
    return inputs, {**attrs, "outputs": d.pick(2, 3, (1, 0, 1))}


@makes("FusedMatMul TransposeMatMul", MICROSOFT)
def _fused_matmul(d):
    batch, (m, k, n), attrs, inputs = d.shape(0, 2), d.sizes(3), {"alpha": d.number()}, []
    for side, shape in (("A", [m, k]), ("B", [k, n])):
        x = normal(*(batch + shape if d.random() < 0.85 else [k]))
        attrs[f"trans{side}"] = d.flag()
        x = x.swapaxes(-1, -2) if attrs[f"trans{side}"] and x.ndim > 1 else x
        if d.op_type == "FusedMatMul" and x.ndim > 2 and d.flag():
            x, attrs[f"transBatch{side}"] = np.moveaxis(x, -2, 0), 1
        inputs.append(x.copy())
    return inputs, attrs


@makes("FusedGemm", MICROSOFT)
def _fused_gemm(d):
    inputs, attrs = tensors.gemm(d)
    names = "Relu Tanh Sigmoid Softplus Softsign LeakyRelu ThresholdedRelu Elu HardSigmoid Selu"
    attrs["activation"] = name = d.choice([*names.split(), "ScaledTanh"])
    takes = dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], "alpha")
    takes.update(HardSigmoid="alpha beta", ScaledTanh="alpha beta", Selu="alpha gamma")
    attrs.update({f"activation_{key}": d.uniform(0.1, 1) for key in takes.get(name, "").split()})
    return inputs, attrs


@makes("FusedConv", MICROSOFT)
def _fused_conv(d):
    inputs, attrs = images.conv(d)
    counts = {None: 0, "Relu": 0, "Tanh": 0, "Sigmoid": 0, "LeakyRelu": 1, "Clip": 2}
    name, count = d.choice([*counts.items(), ("HardSigmoid", 2)])
    parameters = sorted(d.uniform(-1, 1) for _ in range(count))
    return inputs, {**attrs, "activation": name, "activation_params": parameters}


def _scores(d, batch, heads, queries, keys):
    """A padding mask, a bias, and the attributes that go with them."""
    ends = d.integers(0, keys, batch, dtype="int32")
    shapes = [batch, keys], [batch, queries, keys], [batch, 1]
    masks = ends, np.hstack([ends, ends // 2]), *(np.int32(normal(*n) > -0.5) for n in shapes)
    bias = normal(*d.broadcastable([batch, heads], may_drop=False), queries, keys)
    # With the default of -10000, the scores of a row that is all padding are lost to rounding.
    attrs = {"num_heads": heads, "scale": d.number(0.1), "mask_filter_value": d.uniform(-9, -1)}
    return d.maybe(d.choice(masks)), d.maybe(bias), {**attrs, "unidirectional": d.flag()}


@makes("Attention", MICROSOFT)
def _attention(d):
    batch, heads, tokens, width, own, past = d.sizes(6, 1, 3)
    own, past = d.pick(own, width, width), past * d.flag()
    mask, bias, attrs = _scores(d, batch, heads, tokens, past + tokens)
    widths = [heads * n for n in (width, width, own)]
    attrs["qkv_hidden_sizes"] = d.maybe(widths) if own == width else widths
    cache = normal(2, batch, heads, past, width) if past else None
    inputs = [normal(batch, tokens, 5), normal(5, sum(widths), scale=0.4), normal(sum(widths))]
    return [*inputs, mask, cache, bias], {**attrs, "outputs": d.pick(1, 2, 2)}


@makes("MultiHeadAttention", MICROSOFT)
def _multi_head_attention(d):
    batch, heads, queries, keys, width, own, past = d.sizes(7, 1, 3)
    keys, own, past = d.pick(keys, queries), d.pick(own, width, width), past * d.flag()
    mask, bias, attrs = _scores(d, batch, heads, queries, past + keys)
    q, k, v = (normal(batch, heads, *n) for n in ([queries, width], [keys, width], [keys, own]))
    inputs = [flat_heads(q), *d.pick([k, v], *[[flat_heads(k), flat_heads(v)]] * 3)]
    cache = [normal(batch, heads, past, n) if past else None for n in (width, own)]
    attrs["outputs"] = d.pick(1, 3, 3, 3, 2, (1, 0, 1))
    return [*inputs, d.maybe(normal(heads * (2 * width + own))), mask, bias, *cache], attrs


@makes("RotaryEmbedding", MICROSOFT)
def _rotary_embedding(d):
    batch, heads, tokens, half = d.sizes(4, 1, 3)
    x, turned = normal(batch, heads, tokens, 2 * half), d.randint(0, half)
    positions = d.pick(d.integers(0, 5, batch, tokens), d.integers(0, 2, 1), d.integers(0, 2))
    shape = 6, d.pick(turned or half, half)
    attrs = {"interleaved": d.flag(), "num_heads": heads if turned else d.maybe(heads)}
    inputs = [d.pick(x, flat_heads(x)), positions, normal(*shape), normal(*shape)]
    return inputs, {**attrs, "rotary_embedding_dim": 2 * turned}


@makes("GroupQueryAttention", MICROSOFT)
def _group_query_attention(d):
    batch, groups, members, tokens, past = d.sizes(5, 1, 3)
    heads, width, past = groups * members, d.pick(16, 32), past * d.flag()
    batch = 1 if past and tokens > 1 else batch
    qkv = [normal(batch, tokens, n * width, scale=0.5) for n in (heads, groups, groups)]
    qkv = d.pick(qkv, [np.concatenate(qkv, 2), None, None])
    total, held = past + tokens, past + d.pick(0, 0, 4)
    cache = [normal(batch, groups, held, width) if held else None for _ in range(2)]
    last = d.integers(total - 1 if past and tokens > 1 else 0, total - 1, batch, dtype="int32")
    attrs = {"num_heads": heads, "kv_num_heads": groups, "outputs": 3, "do_rotary": d.flag()}
    attrs.update(scale=d.number(0.1, 1), softcap=d.number(0.5), rotary_interleaved=d.flag())
    attrs.update(local_window_size=d.maybe(d.randint(1, 3)), smooth_softmax=d.maybe(d.flag()))
    shape = 12, d.pick(8, width // 2)
    rotary = [normal(*shape), normal(*shape), d.maybe(d.integers(0, 5, batch, tokens))]
    bias = normal(*d.broadcastable([batch, heads], may_drop=False), tokens, total)
    bias, sinks = d.maybe(bias), d.maybe(normal(heads))
    if attrs["local_window_size"]:
        # With a window, the kernel's results for the padding of a prompt follow no rule.
        last = np.maximum(last, tokens - 1)
    optional = [*(rotary if attrs["do_rotary"] else [None] * 3), bias, sinks]
    return [*qkv, *cache, last, np.int32(total), *optional], attrs


@makes("Inverse", MICROSOFT)
def _inverse(d):
    side = d.randint(1, 4)
    return [
        normal(*d.shape(0, 2, empty=False), side, side, scale=0.2) + np.eye(side, dtype="f")
    ], {}
