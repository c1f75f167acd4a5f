"""Twenty steps with "*" on new models from both of PyTorch's exporters, against PyTorch.

The models are as their constructors leave them, so their norms are equal and their biases zero.
"""

import copy
import warnings

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.peers import EXPORTERS, export_module, perturbed
from support.running import assert_close_overall

pytestmark = pytest.mark.peers

STEPS, RATE = 20, 0.005


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def with_forward(inner, function):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = inner

        def forward(self, x):
            return function(self.net, x)

    return Wrapper()


def images(size):
    return np.float32(normal(4, 3, size, size))


def vit():
    import timm

    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=3, init_values=0.5, **sizes), images(8)


def language_model(family, **sizes):
    import transformers

    sizes |= {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=8, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    wrapped = with_forward(
        model, lambda net, ids: net(ids, attention_mask=ids * 0 + 1, use_cache=False).logits
    )
    return wrapped, np.random.default_rng(0).integers(0, 24, (2, 6))


def resnet():
    import torchvision

    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 3)
    model.layer3 = model.layer4 = type(model.layer3)()
    model.fc = type(model.fc)(128, 3)
    return model, images(16)


def potential():
    """Messages between scalars and vectors, coupled by a learned mix of fixed tensors."""
    import torch
    from torch import nn

    class Potential(nn.Module):
        def __init__(self):
            super().__init__()
            axes = torch.eye(3)
            self.register_buffer("centres", torch.linspace(0.5, 3, 6))
            self.register_buffer("cross", torch.linalg.cross(axes[:, None], axes[None]))
            self.radial = nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 8))
            self.paths = nn.Parameter(torch.randn(4, 1, 1, 1))
            self.readout = nn.Sequential(nn.Linear(12, 8), nn.SiLU(), nn.Linear(8, 1))

        def forward(self, places):
            edges = places[:, None] - places[None]
            lengths = (edges.square().sum(-1, keepdim=True) + 0.1).sqrt()
            filters = self.radial(torch.exp(-(lengths - self.centres).square()))
            vectors = torch.einsum("ijc,ijx->icx", filters, edges / lengths)
            a, b = vectors[:, :4], vectors[:, 4:]
            turned = torch.einsum("icx,icy,cxyz->icz", a, b, self.paths * self.cross)
            return self.readout(torch.cat([vectors, turned], 1).square().sum(-1))

    return Potential(), np.float32(normal(5, 3))


def encoder():
    """Its layers are copies, so all their matrices start out equal."""
    from torch import nn

    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), np.float32(normal(2, 3, 8))


def shared():
    """A layer that is called twice, a tied decoder, and norms with and without parameters."""
    from torch import nn

    parts = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 4, bias=False), nn.GroupNorm(2, 6)])
    parts += [nn.LayerNorm(6, elementwise_affine=False), nn.LayerNorm(6), nn.Linear(6, 6)]

    def forward(net, x):
        twice, narrow, group, bare, norm, last = net
        h = bare(twice(group(twice(x).tanh())))
        return last(norm(nn.functional.linear(narrow(h).tanh(), narrow.weight.T)))

    return with_forward(parts, forward), np.float32(normal(2, 6, 6))


MODELS = {
    "vit": vit,
    "llama": lambda: language_model("llama", intermediate_size=24),
    "gpt2": lambda: language_model("gpt2"),
    "resnet": resnet,
    "potential": potential,
    "encoder": encoder,
    "shared": shared,
}


def torch_training(module, x, target, frozen=()):
    """The losses, and the outputs after the last step."""
    import torch

    module, x, target = copy.deepcopy(module), torch.from_numpy(x), torch.from_numpy(target)
    trained = [each for name, each in module.named_parameters() if name not in frozen]
    optimizer, losses = torch.optim.SGD(trained, RATE, momentum=0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(x), target)
        loss.backward(), optimizer.step(), losses.append(loss.item())
    return losses, module(x).detach().numpy()


def training(path, x, target, trainable="*"):
    """The step, what it has warned of, the losses, and the outputs of the written model."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer = og.train.SGD(RATE, momentum=0.9)
        step = og.train.save_step(path, path.with_name("step.onnx"), "mse", trainable, optimizer)
    trainer = og.train.Trainer(step, provider="cpu", threads=1)
    losses = trainer.fit([{"x": x, "target": target}] * (STEPS - 1))
    # Writing again must find the weights that the first write has set apart.
    trainer.write_model(path, tuned := path.with_name("tuned.onnx"))
    losses += trainer.fit([{"x": x, "target": target}])
    trainer.write_model(tuned, tuned)
    onnx.checker.check_model(tuned)
    y = og.Session(tuned, "cpu", threads=1).run({"x": x})["output"]
    assert_close_overall(
        np.mean((y - target) ** 2), trainer.evaluate({"x": x, "target": target})["loss"], 1e-4
    )
    return step, "\n".join(str(each.message) for each in caught), losses, y


def exported(name, exporter, folder, is_new=True, **options):
    import torch

    torch.manual_seed(0)
    module, x = MODELS[name]()
    module = module.eval() if is_new else perturbed(module)
    onnx.save(export_module(module, {"x": x}, {}, exporter, **options), folder / "model.onnx")
    shape = module(torch.from_numpy(x)).shape
    return module, folder / "model.onnx", x, np.float32(normal(*shape))


def assert_follows(losses, y, expected, wanted):
    assert expected[-1] < 0.99 * expected[0]
    assert_close_overall(losses, expected, 1e-4)
    assert_close_overall(y, wanted, 1e-3)


SCALES = [f"blocks.{block}.ls{place}.gamma" for block in (0, 1) for place in (1, 2)]
GPT2_LAYERS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
# The parameters that stay as they are. The default exporter drops a bias of zeros from a Gemm.
UNTRAINED = {
    ("vit", "legacy"): ["cls_token", "pos_embed", *SCALES],
    ("vit", "dynamo"): ["cls_token", "head.bias"],
    ("gpt2", "dynamo"): [f"net.transformer.h.{i}.{m}.bias" for i in (0, 1) for m in GPT2_LAYERS],
    ("potential", "legacy"): ["paths"],
    ("potential", "dynamo"): ["paths"],
    ("encoder", "dynamo"): [f"layers.{i}.self_attn.out_proj.bias" for i in (0, 1)],
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "resnet"])
def test_a_glob_follows_pytorch_but_for_the_weights_that_it_names(name, exporter, tmp_path):
    module, path, x, target = exported(name, exporter, tmp_path)
    untrained = UNTRAINED.get((name, exporter), [])
    _, said, losses, y = training(path, x, target)
    assert_follows(losses, y, *torch_training(module, x, target, untrained))
    # The legacy exporter forgets the name of what it folds.
    shown = ["onnx::Einsum"] if (name, exporter) == ("potential", "legacy") else untrained
    assert all(each in said for each in shown) and bool(said) == bool(shown)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_each_convolution_that_has_absorbed_a_norm_is_named(exporter, tmp_path):
    module, path, x, target = exported("resnet", exporter, tmp_path, is_new=False)
    said = training(path, x, target)[1]
    kernels = [name for name, each in module.named_parameters() if each.ndim == 4]
    assert "folded a BatchNorm" in said and all(name in said for name in kernels)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ["vit", "llama", "resnet", "potential"])
def test_the_ways_out_that_the_warnings_give_train_everything(name, exporter, tmp_path):
    unfolded = {"do_constant_folding" if exporter == "legacy" else "optimize": False}
    module, path, x, target = exported(name, exporter, tmp_path, **unfolded)
    named = UNTRAINED.get((name, exporter), []) if exporter == "legacy" else []
    step, said, losses, y = training(path, x, target, ["*", *named])
    assert step.size == sum(each.numel() for each in module.parameters())
    assert_follows(losses, y, *torch_training(module, x, target))
    assert "may not train" not in said


@pytest.mark.parametrize("name", ["llama", "encoder"])
def test_the_weights_go_into_the_other_exporters_file_with_external_data(name, tmp_path):
    paths = []
    for exporter in EXPORTERS:
        (tmp_path / exporter).mkdir()
        _, path, x, target = exported(name, exporter, tmp_path / exporter)
        onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=90)
        paths.append(path)
    # A bias that the default exporter has dropped cannot be told from the other zeros.
    for own, other in [paths] if name == "encoder" else [paths, paths[::-1]]:
        frozen = UNTRAINED.get((name, "dynamo"), ())
        step = og.train.save_step(own, tmp_path / "step.onnx", "mse", frozen=frozen)
        trainer, batch = og.train.Trainer(step, provider="cpu"), {"x": x, "target": target}
        trainer.fit([batch] * 3, 0.02)
        trainer.write_model(other, tmp_path / "tuned.onnx")
        y = og.Session(tmp_path / "tuned.onnx", "cpu").run({"x": x})["output"]
        assert_close_overall(np.mean((y - target) ** 2), trainer.evaluate(batch)["loss"], 1e-4)


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_loss_on_forces_follows_pytorch_through_tied_and_merged_weights(
    exporter, dtype, tmp_path
):
    import torch

    module, path, x, _ = exported("shared", exporter, tmp_path)
    g, optimizer = og.load(path, dtype=dtype), og.train.SGD(RATE)
    loss = og.mean((og.grad(g["output"] ** 2, g["x"]) - 1) ** 2)
    step = og.train.save_step(g, tmp_path / "step.onnx", loss, "*", optimizer)
    losses = og.train.Trainer(step, provider="cpu").fit([{"x": x}] * 5)
    places, expected = torch.tensor(x, requires_grad=True), []
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    for _ in losses:
        (forces,) = torch.autograd.grad(module(places).square().sum(), places, create_graph=True)
        loss = (forces - 1).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step(), expected.append(loss.item())
    assert_close_overall(losses, expected, 1e-3)
