"""Tiny random models from onnxruntime-genai's builder, against transformers."""

import warnings

import numpy as np
import pytest

import onnxgrad as og
from support.families import FAMILIES, PLAIN_FAMILIES, VOCABULARY, WINDOW, build, tiny_model
from support.running import assert_close_overall

pytestmark = pytest.mark.peers

# Precision, provider, and the tolerance as a share of the largest entry.
BUILDS = [("fp32", "cpu", 2e-4), ("int4", "cpu", 2e-3), ("fp16", "cuda", 3e-2)]


def batch_of(tokens):
    """A full sequence and one padded on the right, both longer than the sliding window."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (2, tokens))
    mask = np.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "target": np.where(mask, ids, -100)}


def first_norm(model):
    names = ("layers.0.input_layernorm.weight", "layers.0.operator_norm.weight")
    return next(weight for name, weight in model.named_parameters() if name.endswith(names))


@pytest.mark.parametrize(("precision", "made_for", "tolerance"), BUILDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradient_are_those_of_transformers(
    family, precision, made_for, tolerance, tmp_path
):
    import torch

    model, batch = tiny_model(family), batch_of(2 * WINDOW + 1)
    options = {"accuracy_level": 0} if precision == "int4" else {}
    g = og.load(build(model, tmp_path, precision, made_for, **options))
    name = next(name for name in g.weights if "layers.0." in name and "norm" in name)
    step = og.train.save_step(g, tmp_path / "step.onnx", "causal_lm", name, og.train.SGD(1.0))
    trainer = og.train.Trainer(step, provider="cpu", threads=1)
    before = trainer.weights()[name].copy()
    loss = trainer.step(batch)["loss"]

    ids, mask, labels = map(torch.from_numpy, batch.values())
    expected = model(input_ids=ids, attention_mask=mask, labels=labels).loss
    assert_close_overall(loss, expected.item(), tolerance / 10)
    (gradient,) = torch.autograd.grad(expected, first_norm(model))
    assert_close_overall(before - trainer.weights()[name], gradient.numpy(), tolerance)


def adapter_trainer(path, *loras):
    step = og.train.save_step(
        path, path.with_name("step.onnx"), "causal_lm", loras, og.train.Adam(0.01)
    )
    trainer = og.train.Trainer(step, provider="cpu", threads=1)
    losses = trainer.fit([batch_of(9)] * 4)
    assert losses[-1] < 0.97 * losses[0]
    return trainer


def assert_peft_agrees(model, trainer, folder, **options):
    import peft
    import torch

    with warnings.catch_warnings(action="error"):
        trainer.write_adapter(folder, **options)
        tuned = peft.PeftModel.from_pretrained(model, folder)
    ids, mask, labels = map(torch.from_numpy, batch_of(9).values())
    loss = tuned(input_ids=ids, attention_mask=mask, labels=labels).loss.item()
    assert_close_overall(trainer.evaluate(batch_of(9))["loss"], loss, 1e-4)
    tuned.unload()
    model.__dict__.pop("peft_config", None)


@pytest.mark.parametrize("family", FAMILIES | PLAIN_FAMILIES)
def test_peft_gives_the_trainers_loss(family, tmp_path):
    model = tiny_model(family)
    path = build(model, tmp_path)
    everything = adapter_trainer(path, og.train.LoRA("all-linear", 2))
    if family.endswith(("moe", "oss")):
        with pytest.raises(og.ModelError, match="router of the experts is no Linear"):
            everything.write_adapter(tmp_path / "all")
        targets = ["*_proj", *["shared_expert_gate"] * family.startswith("qwen")]
        everything = adapter_trainer(path, og.train.LoRA(targets, 2))
    assert_peft_agrees(model, everything, tmp_path / "all")
    loras = og.train.LoRA("self_attn.qkv_proj", 2), og.train.LoRA("v_proj", 3, 5, dropout=0.1)
    assert_peft_agrees(model, adapter_trainer(path, *loras), tmp_path / "packed")


def test_a_family_that_is_not_known_is_asked_for(tmp_path):
    model = tiny_model("phi3")
    path = build(model, tmp_path)
    path.with_name("genai_config.json").unlink()
    trainer = adapter_trainer(path, og.train.LoRA(["q_proj", "v_proj", "up_proj"]))
    with pytest.warns(UserWarning, match="no genai_config.json.*Phi-3.*model_type"):
        trainer.write_adapter(tmp_path / "adapter")
    with pytest.raises(og.ModelError, match="not known for chatglm"):
        trainer.write_adapter(tmp_path / "adapter", model_type="chatglm")
    assert_peft_agrees(model, trainer, tmp_path / "adapter", model_type="phi3")


def test_experts_that_are_packed_for_cuda_are_refused_with_the_way_out(tmp_path):
    path = build(tiny_model("gpt-oss"), tmp_path, "int4", "cuda")
    with pytest.raises(og.NotDifferentiableError, match=r"QMoE.*qmoe_weights_prepacked=0"):
        og.train.save_step(path, tmp_path / "step.onnx", "causal_lm", "model.layers.0.input_*")
    path = build(tiny_model("gpt-oss"), tmp_path / "raw", "int4", "cuda", qmoe_weights_prepacked=0)
    og.train.save_step(path, tmp_path / "step.onnx", "causal_lm", "model.layers.0.input_*")
