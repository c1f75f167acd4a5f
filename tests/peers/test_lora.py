"""LoRA against peft, step by step, on small language models from three exporters."""

import importlib.util
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.hosts import ROOT
from support.peers import EXPORTERS, export_module, perturbed
from support.running import assert_close_overall

pytestmark = pytest.mark.peers

VOCABULARY, WIDTH, RATE = 100, 64, 0.02
TARGETS = {"llama": ["q_proj", "v_proj"], "qwen2": ["k_proj", "v_proj", "mlp.down_proj"]}
TARGETS["gpt2"] = ["c_attn", "c_proj"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small_model(family, precision):
    """Its matrices lie on the quantiser's grid, so that PyTorch has the very same weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn(parameter.shape) / 10
        else:
            low, high = (-1, 2) if precision == "bnb4" else (-8, 8)
            levels = torch.randint(low, high, parameter.shape)
            levels[:, ::32] = low
            parameter.data = levels / (-4.0 * low)
    return model.eval()


def from_genai(model, precision):
    from onnxruntime_genai.models import builder

    model.save_pretrained("source")
    config = type(model.config).from_pretrained("source")
    config._name_or_path = "source"
    kind = {"llama": builder.LlamaModel, "qwen2": builder.QwenModel}[config.model_type]
    types = builder.ir.DataType
    options = {"accuracy_level": 0} if precision == "q4" else {}
    stored = types.INT4 if precision == "q4" else types.FLOAT
    built = kind(config, types.FLOAT, stored, "cpu", "cache", options)
    built.make_model("source")
    built.save_model(".")
    Path("genai_config.json").write_text(json.dumps({"model": {"type": config.model_type}}))


def write(model, exporter, precision):
    import copy

    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    if exporter == "genai":
        return from_genai(model, precision)
    spec = importlib.util.spec_from_file_location("lora_export", ROOT / "examples/lora/export.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    own = copy.deepcopy(model)
    script.export(own.half() if precision == "float16" else own, "model.onnx", exporter == "dynamo")
    if precision == "q4":
        script.quantise("model.onnx", "model.onnx")
    elif precision == "bnb4":
        quantiser = MatMulBnb4Quantizer(onnx.load("model.onnx"), MatMulBnb4Quantizer.NF4, 32)
        quantiser.process()
        onnx.save(quantiser.model.model, "model.onnx")


def padded_batch(seed):
    """Three sequences: a full one, one padded on the right and one on the left."""
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, (3, 9))
    mask = np.ones_like(ids)
    mask[1, 6:] = mask[2, :2] = 0
    labels = np.where(mask, ids, -100)
    labels[:, :3] = -100
    return {"input_ids": ids, "attention_mask": mask, "target": labels}


def forward(model, batch):
    import torch

    ids, mask, labels = map(torch.from_numpy, batch.values())
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(input_ids=ids, attention_mask=mask, position_ids=positions, labels=labels)


def adapted(model, trainer, folder):
    import copy

    import peft

    trainer.write_adapter(folder)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder, is_trainable=True)


def generated_logits(path, ids, config):
    """Of the last token, after the others have gone into the cache."""
    session = og.Session(path, "cpu")
    heads = getattr(config, "num_key_value_heads", 4)
    cache = {n: np.zeros((1, heads, 0, WIDTH // 4)) for n in session.input_names if "past" in n}
    for start, end in ((0, ids.shape[1] - 1), (ids.shape[1] - 1, ids.shape[1])):
        feeds = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), int)}
        if "position_ids" in session.input_names:
            feeds["position_ids"] = np.arange(start, end)[None]
        results = session.run(feeds | cache)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
    return results["logits"][0, -1]


CASES = [(f, e, "float32") for f in TARGETS for e in ("legacy", "dynamo")]
CASES += [("llama", e, p) for e in ("legacy", "dynamo") for p in ("float16", "q4", "bnb4")]
CASES += [(f, "genai", p) for f in ("llama", "qwen2") for p in ("float32", "q4")]


@pytest.mark.parametrize(("family", "exporter", "precision"), CASES)
def test_training_follows_peft(family, exporter, precision):
    import torch
    import transformers

    model = small_model(family, precision)
    write(model, exporter, precision)
    lora, optimizer = og.train.LoRA(TARGETS[family], 4, 8), og.train.AdamW(RATE)
    options = {"accumulate": 2, "warmup_steps": 1, "total_steps": 6, "recompute": family != "gpt2"}
    step = og.train.save_step("model.onnx", "step.onnx", "causal_lm", lora, optimizer, **options)
    assert set(step.batch) == {"input_ids", "attention_mask", "target"}
    trainer = og.train.Trainer(step, provider="cpu", threads=1)

    peer = adapted(model, trainer, "first")
    trained = [parameter for parameter in peer.parameters() if parameter.requires_grad]
    assert len(trained) == len(step.trained) >= 4 * len(TARGETS[family])
    adamw = torch.optim.AdamW(trained, RATE)
    schedule = transformers.get_cosine_schedule_with_warmup(adamw, 1, 6)
    batches, expected = [padded_batch(seed % 3) for seed in range(12)], []
    for number, batch in enumerate(batches):
        loss = forward(peer, batch).loss
        (loss / 2).backward()
        expected.append(loss.item())
        if number % 2:
            adamw.step(), schedule.step(), adamw.zero_grad()
    tolerance = 1e-2 if precision == "float16" else 2e-4
    assert_close_overall(trainer.fit(batches), expected, tolerance)
    assert expected[-3] < expected[0] - 0.1

    final = adapted(model, trainer, "last")
    loss = trainer.evaluate(batches[0])["loss"]
    assert_close_overall(loss, forward(final, batches[0]).loss.item(), tolerance)
    trainer.write_model("model.onnx", "tuned.onnx")
    wanted = forward(final, batches[0]).logits[0, -1].detach().numpy()
    found = generated_logits("tuned.onnx", batches[0]["input_ids"][:1], model.config)
    assert_close_overall(found, wanted, 5 * tolerance)
    if precision.startswith("float"):
        before, after = (len(onnx.load(p).graph.node) for p in ("model.onnx", "tuned.onnx"))
        assert before == after


def test_a_glob_finds_a_module_of_the_default_exporter():
    write(small_model("llama", "float32"), "dynamo", "float32")
    step = og.train.save_step("model.onnx", "step.onnx", "causal_lm", "*layers.1*q_proj*")
    assert step.size == WIDTH * WIDTH
    step = og.train.save_step("model.onnx", "step.onnx", "causal_lm")
    assert step.size == small_model("llama", "float32").num_parameters()


def mixed_network():
    """Its layers lie in containers that are never called, which the legacy exporter leaves out."""
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(2, 4, 3, 2, 1)
            self.folded = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.heads = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4, bias=False)})

        def forward(self, x):
            h = self.folded(self.stem(x).tanh()).flatten(2).transpose(1, 2)
            h = h + self.attention(h, h, h)[0]
            return self.heads["b"](self.heads["a"](self.heads["a"](h).tanh()))

    torch.manual_seed(0)
    return perturbed(Network(), 0.1), torch.randn(2, 2, 5, 5)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_peft_gives_the_trainers_loss_or_the_adapter_is_refused(exporter):
    model, x = mixed_network()
    onnx.save(export_module(model, {"x": x.numpy()}, {}, exporter), "model.onnx")
    batch = {"x": x.numpy(), "target": np.ones((2, 9, 4))}

    def trained(*loras):
        step = og.train.save_step("model.onnx", "step.onnx", "mse", loras, og.train.Adam(RATE))
        trainer = og.train.Trainer(step, provider="cpu", threads=1)
        trainer.fit([batch] * 5)
        return trainer

    trainer = trained(
        og.train.LoRA("stem", 2, 3), og.train.LoRA(["a", *"b" * (exporter == "dynamo")], 3)
    )
    loss = (adapted(model, trainer, "adapter")(x) - 1).square().mean().item()
    assert_close_overall(trainer.evaluate(batch)["loss"], loss, 1e-4)
    if exporter == "legacy":
        with pytest.raises(og.ModelError, match="'b', because the file does not tell which module"):
            trained(og.train.LoRA("b")).write_adapter("refused")
    for target in ("folded.0", "attention", "*out_proj*"):
        with pytest.raises(
            og.ModelError, match="not a Linear or a Conv that is called as a module"
        ):
            trained(og.train.LoRA(target)).write_adapter("refused")
