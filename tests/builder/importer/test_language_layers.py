"""Sliding caches, built-in norms and mixtures of experts, against ONNX Runtime's kernels."""

import numpy as np
import pytest

import onnxgrad as og
from support.arrays import normal, uniform
from support.differences import node_model, verify
from support.files import parse
from support.running import assert_close, op_types, run, run_model

MS = "com.microsoft"
WINDOW = 3


def attention(tokens, capacity, counts, norms=(None, None), **attrs):
    inputs = {name: normal(len(counts), tokens, 16) for name in "qkv"}
    inputs.update({name: normal(len(counts), 2, capacity, 8) for name in ("keys", "values")})
    inputs.update(last=np.int32(counts) - 1, total=np.int32(max(counts)))
    if norms[0] is not None:
        inputs.update(dict.fromkeys(map(str, range(7))), q_norm=norms[0], k_norm=norms[1])
    return node_model(
        "GroupQueryAttention", inputs, 3, 21, MS, num_heads=2, kv_num_heads=2, **attrs
    )


@pytest.mark.parametrize(
    ("tokens", "capacity", "counts"),
    [(7, 3, [7]), (2, 5, [2, 2]), (1, 3, [9, 2]), (1, 5, [6, 7, 8, 9]), (4, 4, [11])],
)
def test_a_sliding_cache(tokens, capacity, counts):
    options = {"local_window_size": WINDOW, "sliding_window_cache": 1}
    model, feeds = attention(tokens, capacity, counts, **options)
    g = og.load(model)
    y, *caches = run(list(g.outputs.values()), feeds)
    expected, *kept = run_model(model, feeds)
    assert_close(y, expected, 1e-4)
    for sample, count in enumerate(counts):
        # The kernel leaves the rows after these unspecified.
        held = count
        while held > capacity:
            held -= capacity - WINDOW + 1
        for ours, theirs in zip(caches, kept, strict=True):
            assert_close(ours[sample, :, :held], theirs[sample, :, :held], 1e-6)
    del model.graph.output[1:]
    verify(model, feeds, 1)


def test_built_in_norms_come_before_the_attention():
    norms = {"q": normal(8), "k": normal(8)}
    model, feeds = attention(3, 0, [3], tuple(norms.values()), qk_norm_epsilon=0.5)
    g, normed = og.load(model), dict(feeds)
    for name, scale in norms.items():
        heads = feeds[name].reshape(1, 3, 2, 8)
        heads = heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + 0.5) * scale
        normed[name] = heads.reshape(1, 3, 16)
    assert_close(run(g["y0"], feeds), run_model(attention(3, 0, [3])[0], normed)[0], 1e-4)


def experts(quantised, dynamic=False):
    inputs = {"x": normal(2, 3, 4), "scores": 3 * normal(6, 4)}
    for name, rows, columns in (("up", 4, 4), ("down", 4, 2)):
        inputs[name] = normal(4, rows, columns)
        if quantised:
            inputs[name] = np.uint8(uniform(0, 255, 4, rows, columns // 2))
            inputs[f"{name}_scales"] = uniform(0.1, 0.2, 4, rows)
        inputs[f"{name}_bias"] = normal(4, rows)
    attrs = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "activation_beta": 1.0}
    fixed = ["up", "down"] if quantised else []
    return node_model("QMoE" if quantised else "MoE", inputs, 1, 21, MS, dynamic, fixed, **attrs)


@pytest.mark.parametrize("order", [1, pytest.param(3, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("quantised", [False, True])
def test_experts(quantised, order):
    verify(*experts(quantised, dynamic=order > 1 and not quantised), order)


def test_experts_under_vmap_and_in_a_loop():
    model, feeds = experts(False)
    f = og.load(model)
    fixed = {name: value for name, value in feeds.items() if name not in ("x", "scores")}

    def gradient(x):
        return og.grad(og.sin(f(x, og.reshape(x, [6, 4]), **fixed)["y0"]), x)

    xs, data = og.Graph().input("xs", "float32", ["n", 2, 3, 4]), normal(2, 2, 3, 4)
    looped = og.scan(lambda _, x: (None, gradient(x)), None, xs)[1]
    tensors = [og.vmap(gradient)(xs), looped, og.stack([gradient(xs[0]), gradient(xs[1])])]
    *found, expected = run(tensors, {"xs": data})
    for actual in found:
        assert_close(actual, expected, 1e-4)


def test_experts_off_the_path_keep_their_kernel():
    g = og.load(experts(False)[0])
    factor = g.input("factor", "float32", [])
    assert "MoE" in op_types(og.to_onnx({"slope": og.grad(g["y0"] * factor, factor)}))


@pytest.mark.parametrize("trainable", ["w", og.train.LoRA("all-linear")], ids=["weight", "lora"])
def test_a_refused_step_names_the_operator_and_not_its_symptom(trainable, tmp_path):
    model = parse("""m (int64[b, t] input_ids, float[b, h, past, d] past_key)
        => (float[b, t, 2] y, float[b, h, total, d] present_key)
        <float[2, 2] table = {1, 2, 3, 4}, float[2, 2] w = {1, 2, 3, 4}> {
        x = Gather(table, input_ids)  mixed, present_key = local.Mystery(x, past_key)
        y = MatMul(mixed, w) }""")
    with pytest.raises(og.Error, match=r"^onnxgrad cannot read.*\n  Mystery \(node 'mixed'\)"):
        og.train.save_step(model, tmp_path / "step.onnx", "causal_lm", trainable)


def test_a_missing_rank_is_blamed_on_the_operator_that_lost_it():
    text = "m (float[n, 2] x) => (float[] y) { h = local.Mystery(x)  y = MatMul(h, x) }"
    with pytest.raises(og.Error, match=r"rank after Mystery \(node 'h'\).*there is no rule"):
        og.load(parse(text))["y"][:, 0]
