"""LoRA and causal_lm on a small model of our own making. tests/peers holds them to peft."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

import onnxgrad as og
from onnxgrad.cli import main
from support.running import assert_close_overall, op_types

WORDS, WIDTH = 11, 32
RNG = np.random.default_rng(0)
MATRICES = {name: RNG.integers(-8, 8, (WIDTH, WIDTH)) / 32 for name in ("q", "k", "v")}
EMBEDDING, PLACES = RNG.normal(size=(WORDS, WIDTH)), RNG.normal(size=(8, WIDTH))
IDS = RNG.integers(0, WORDS, (2, 6))
MASK = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])
BATCH = {"input_ids": IDS, "attention_mask": MASK, "target": np.where(MASK, IDS, -100)}
BATCH["target"][1, 2] = -100
MODULES = [f"layers.0.{name}_proj" for name in "qv"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear(g, x, module, matrix, kind):
    if kind == "MatMulNBits":
        digits = np.uint8(matrix.T * 32 + 8)
        packed = (digits[:, ::2] | digits[:, 1::2] << 4)[:, None]
        scales = g.weight(f"{module}.scales", np.full(WIDTH, 1 / 32, "f"))
        attrs = {"domain": "com.microsoft", "K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32}
        return og.op(kind, x, g.weight(f"{module}.weight_Q4", packed), scales, **attrs)
    if kind == "Gemm":
        w = g.weight(f"{module}.weight", np.float32(matrix.T * 2))
        return og.reshape(og.op(kind, og.reshape(x, [-1, WIDTH]), w, transB=1, alpha=0.5), x.shape)
    return x @ g.weight(f"{module}.weight", np.float32(matrix))


def save_model(kind="MatMul"):
    """One layer of attention with a cache, and the guard that PyTorch writes after its softmax."""
    g = og.Graph()
    ids, places = (g.input(n, "int64", ["batch", "tokens"]) for n in ("input_ids", "position_ids"))
    mask = g.input("attention_mask", "int64", ["batch", "total"])
    table = g.weight("embedding.weight", np.float32(EMBEDDING))
    x = table[ids] + g.weight("places.weight", np.float32(PLACES))[places]
    q, *new = (linear(g, x, f"layers.0.{n}_proj", m, kind) for n, m in MATRICES.items())
    past = [g.input(f"past_key_values.0.{n}", "float32", ["batch", "past", WIDTH]) for n in "kv"]
    k, v = (og.concatenate(pair, 1) for pair in zip(past, new, strict=True))
    rows = og.arange(ids.shape[1])[:, None] + past[0].shape[1]
    is_seen = (og.arange(k.shape[1]) <= rows) & (mask[:, None] == 1)
    p = og.softmax(q @ k.mT / 4 + og.where(is_seen, 0.0, -np.inf), -1)
    logits = (x + og.where(og.isnan(p), 0, p) @ v) @ table.T / 4
    og.save({"logits": logits, "present.0.k": k, "present.0.v": v}, "model.onnx")
    return "model.onnx"


def logits_of(weights, ids):
    """Of one sequence without padding, in NumPy."""
    x = EMBEDDING[ids] + PLACES[: len(ids)]
    q, k, v = (x @ matrix for matrix in MATRICES.values())
    for y, module in zip((q, v), MODULES, strict=True):
        y += 3 * x @ weights[f"{module}.lora_A.weight"].T @ weights[f"{module}.lora_B.weight"].T
    p = np.tril(np.exp(q @ k.T / 4))
    return (x + p / p.sum(1, keepdims=True) @ v) @ EMBEDDING.T / 4


def loss_of(weights):
    terms = []
    for ids in (row[own == 1] for row, own in zip(IDS, MASK, strict=True)):
        logits = logits_of(weights, ids)[:-1]
        terms += list(np.logaddexp.reduce(logits, 1) - logits[np.arange(3), ids[1:]])
    return np.mean(terms)


def new_trainer(kind="MatMul", provider="cpu", **options):
    lora = og.train.LoRA(["q_proj", "v_proj"], rank=2, alpha=6)
    optimizer = og.train.SGD(0.125)
    step = og.train.save_step(
        save_model(kind), "step.onnx", "causal_lm", lora, optimizer, **options
    )
    assert set(step.batch) == set(BATCH)
    return og.train.Trainer(step, provider=provider)


@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "MatMulNBits"])
def test_a_step_descends_the_padded_loss_and_the_written_model_keeps_its_cache(kind, provider):
    trainer = new_trainer(kind, provider, recompute=kind == "Gemm")
    trainer.fit([BATCH] * 2)
    before = {name: array.astype(float) for name, array in trainer.weights().items()}
    assert_close_overall(trainer.step(BATCH)["loss"], loss_of(before), 1e-5)
    after = trainer.weights()
    for name, array in before.items():
        gradient = (array - after[name]) / 0.125
        step = 1e-6 * gradient / np.sum(gradient**2)
        change = loss_of(before | {name: array + step}) - loss_of(before | {name: array - step})
        assert_close_overall(change, 2e-6, 1e-3)

    trainer.write_model("model.onnx", "tuned.onnx")
    added = len(op_types(onnx.load("tuned.onnx"))) - len(op_types(onnx.load("model.onnx")))
    assert added == (6 if kind == "MatMulNBits" else 0)
    session = og.Session("tuned.onnx", "cpu")
    cache = {f"past_key_values.0.{n}": np.zeros((1, 0, WIDTH)) for n in "kv"}
    for place, wanted in enumerate(logits_of(after, IDS[0])):
        feeds = {"input_ids": IDS[:1, place : place + 1], "position_ids": [[place]]}
        found = session.run({**feeds, "attention_mask": [[1] * (place + 1)], **cache})
        cache = {name: found["present" + name[-4:]] for name in cache}
        assert_close_overall(found["logits"][0, 0], wanted, 1e-4)


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_out_of_range_is_named_and_changes_nothing(label, provider):
    trainer = new_trainer(provider=provider)
    with pytest.raises(og.Error, match="a label is out of range: use 0 to 10, or -100"):
        trainer.step({**BATCH, "target": np.full_like(IDS, label)})
    assert trainer.steps == 0


def test_a_step_computes_the_weights_of_attention_again():
    new_trainer()
    assert op_types(onnx.load("step.onnx")).count("Softmax") == 2


def test_the_adapter_has_the_names_and_settings_of_peft():
    trainer = new_trainer()
    trainer.step(BATCH)
    trainer.write_adapter("adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 6, MODULES)
    stored = load_file("adapter/adapter_model.safetensors")
    assert len(stored) == 4
    for name, array in trainer.weights().items():
        np.testing.assert_array_equal(stored[f"base_model.model.{name}"], array)


def test_a_tied_matrix_stays_as_it_is_beside_its_adapter():
    lora = og.train.LoRA("embedding*", rank=2)
    trainer = og.train.Trainer(og.train.save_step(save_model(), "step.onnx", "causal_lm", lora))
    trainer.fit([BATCH] * 3, 0.1)
    trainer.write_model("model.onnx", "tuned.onnx")
    table = og.load("tuned.onnx").weights["embedding.weight"]
    np.testing.assert_array_equal(og.Session({"t": table}).run()["t"], np.float32(EMBEDDING))
    again = og.train.Trainer(
        og.train.save_step("tuned.onnx", "again.onnx", "causal_lm", "*q_proj*")
    )
    assert_close_overall(again.evaluate(BATCH)["loss"], trainer.evaluate(BATCH)["loss"], 1e-5)


def test_a_target_that_matches_nothing_lists_the_layers():
    with pytest.raises(og.Error, match=r"'proj' matches no.*'layers\.\*\.q_proj', 'layers\.\*\.k"):
        og.train.save_step(save_model(), "step.onnx", "causal_lm", og.train.LoRA(["proj"]))
    assert not Path("step.onnx").exists()


def test_the_command(capsys):
    words = f"train-step {save_model('MatMulNBits')} --loss causal-lm --lora q_proj --lora v_proj"
    with pytest.raises(SystemExit, match="0"):
        main([*words.split(), "--accumulate", "2", "--recompute", "-o", "step.onnx"])
    assert "Trains 1,024 numbers" in capsys.readouterr().out
    losses = og.train.Trainer("step.onnx").fit([BATCH] * 3)
    assert losses[0] == losses[1] > losses[2]


def test_the_tables_of_group_query_attention_are_not_trained():
    angles = np.arange(16)[:, None] * 10000.0 ** (-np.arange(8) / 8)
    stored = {"w": np.float32(RNG.normal(size=(8, 64))), "lengths": np.int32([3])}
    stored |= {"c": np.float32(np.cos(angles)), "s": np.float32(np.sin(angles))}
    stored["total"] = np.array(4, np.int32)
    inputs = ["qkv", "", "", "", "", "lengths", "total", "c", "s"]
    attrs = {"domain": "com.microsoft", "num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["qkv"]),
        helper.make_node("GroupQueryAttention", inputs, ["y", "k", "v"], **attrs),
    ]
    x, y = (helper.make_tensor_value_info(n, 1, [1, 4, w]) for n, w in (("x", 8), ("y", 32)))
    weights = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], weights), opset_imports=opsets
    )
    assert og.train.save_step(model, "step.onnx", "mse").trained == ("w",)


def test_adapters_cost_no_guards_against_nan(tmp_path):
    """Tokens hold no NaN, and neither do the adapters, though the step takes them as inputs."""

    def selections(train):
        g = og.Graph()
        ids = g.input("ids", "int64", ["n"])
        h = g.weight("embed", np.ones((5, 4), "f"))[ids]
        for i in range(4):
            h = og.sin(h @ g.weight(f"layer{i}.weight", np.eye(4, dtype="f")))
        path = tmp_path / f"{type(train).__name__}.onnx"
        og.train.save_step(g, path, og.sum(h[:-1]), train, og.train.SGD(1), target="cuda")
        return sum(n.op_type == "Where" and "/Sin" in n.name for n in onnx.load(path).graph.node)

    assert selections(og.train.LoRA(["layer*"], 2)) == selections("layer*") == 0
