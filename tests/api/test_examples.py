"""The examples of docs/examples.md, each against something that onnxgrad did not compute."""

import ast
import importlib
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.running import DATA, assert_close, run_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize(
    "name",
    [
        "vibrations",
        "grad_cam",
        "poisson",
        "fine_tune",
        "attributions",
        "control",
        "crystal",
        "newton",
        "curve_fit",
        "counts",
    ],
)
def test_an_example_uses_the_public_interface_alone(name):
    for node in ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("onnxgrad")
        if isinstance(node, ast.alias):
            assert not node.name.startswith("onnxgrad.")
        if isinstance(node, ast.Attribute):
            assert node.attr.endswith("__") or not node.attr.startswith("_")


def test_newton_solves_bratus_problem():
    u, steps = importlib.import_module("newton").main(["--side", "41"])
    p = np.pad(u, 1)
    laplacian = (np.diff(p, 2, 0)[:, 1:-1] + np.diff(p, 2, 1)[1:-1]) * 42**2
    assert_close(-laplacian, 6 * np.exp(u), 1e-9)
    # Only the exact Jacobian gets there this quickly.
    assert len(steps) <= 6


def test_vibrations_of_argon_clusters(capsys):
    spectra = importlib.import_module("vibrations").main([])
    # In SI units, from the stiffness of one bond at the bottom of the well.
    stiffness = 72 * 0.0104 * 1.602176634e-19 / (2 ** (1 / 3) * 3.40e-10**2)
    unit = np.sqrt(stiffness / (39.948 * 1.66053907e-27)) / (2 * np.pi * 2.99792458e10)
    for atoms, squares in {2: [2], 3: [1.5, 1.5, 3], 4: [1, 1, 2, 2, 2, 4]}.items():
        assert_close(spectra[atoms], unit * np.sqrt(squares), 1e-6)
    assert [len(spectra[atoms]) for atoms in (13, 55)] == [33, 159]
    assert min(map(min, spectra.values())) > 0
    # The known least energies of Lennard-Jones clusters of 13 and 55 atoms.
    printed = capsys.readouterr().out
    assert "-44.326801" in printed and "-279.248470" in printed


def test_vibrations_serves_a_learned_potential_at_two_sizes(provider):
    folder = DATA / "models/mlip"
    importlib.import_module("vibrations").save_derivatives(folder / "model.onnx", "out.onnx")
    for name in ("ref0.npz", "ref1.npz"):
        reference = np.load(folder / name)
        feeds = {key[3:]: reference[key] for key in reference if key.startswith("in/")}
        _, forces, hessian = run_model(onnx.load("out.onnx"), feeds, provider)
        seed = reference["seed"].item()
        assert_close(-forces * seed, reference["grad/pos"], 2e-4)
        assert_close(np.tensordot(hessian, reference["dir/pos"]) * seed, reference["hvp/pos"], 2e-4)


@pytest.mark.parametrize("seed", ["0", "1"])
def test_poisson_is_solved_to_under_one_percent(seed):
    importlib.import_module("poisson").main(["--seed", seed])
    x, y = np.random.default_rng(5).random((2, 4000), np.float32)
    (u,) = run_model(onnx.load("poisson.onnx"), {"points": np.stack([x, y], axis=1)})
    exact = np.exp(x) * np.sin(np.pi * x) * np.sin(2 * np.pi * y)
    assert np.linalg.norm(u[:, 0] - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
def test_grad_cam_matches_pytorch(provider):
    import timm
    import torch
    from matplotlib import cbook

    example = importlib.import_module("grad_cam")
    photo = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    # In float32, PyTorch's own rounding can tip a Relu, which moves the map by 1e-3.
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().double()
    _, whole = example.read_photo(photo)
    crops = np.concatenate([whole[..., :150, 30:200], whole[..., -150:, :170]])
    for layer, module in (("relu_16", network.layer4), ("relu_12", network.layer3)):
        example.main([photo, "--layer", layer, "--picture", "heat.png"])
        seen = []
        module.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output))
        for image in (whole[..., :200, :], crops):
            best, labels = network(torch.tensor(image).double()).max(dim=1)
            (slope,) = torch.autograd.grad(best.sum(), seen[-1])
            heat = (slope.mean((2, 3), keepdim=True) * seen[-1]).sum(1, keepdim=True).relu()
            heat = heat / heat.amax((2, 3), keepdim=True)
            heat = torch.nn.functional.interpolate(heat, image.shape[2:], mode="bilinear")
            ours, our_labels = run_model(onnx.load("grad-cam.onnx"), {"image": image}, provider)
            assert our_labels.tolist() == labels.tolist()
            assert_close(ours, heat[:, 0].detach(), 2e-4)


@pytest.mark.peers
def test_fine_tuning_changes_the_head_and_the_last_layer_and_learns():
    example = importlib.import_module("fine_tune")
    losses = example.main(["--picture", "loss.png"]).mean(axis=1)
    assert losses[-1] < losses[0] / 10
    before, after = onnx.load("classifier.onnx"), onnx.load("tuned.onnx")
    pairs = zip(before.graph.initializer, after.graph.initializer, strict=True)
    changed = {old.name for old, new in pairs if old != new}
    read = {name for node in after.graph.node if "/layer.5/" in node.name for name in node.input}
    matrices = {name for name in read if name.startswith("onnx::MatMul")}
    named = {t.name for t in after.graph.initializer if t.name.startswith("encoder.layer.5.")}
    assert len(matrices) == 6 and changed == {"head.weight", "head.bias", *matrices, *named}
    feeds, labels = example.encode("test")
    (logits,) = run_model(after, feeds)
    assert np.mean(logits.argmax(axis=1) == labels) >= 0.8


@pytest.mark.peers
def test_lora_changes_what_the_4_bit_model_says_and_its_step_runs_in_javascript():
    shutil.copytree(EXAMPLES / "lora", "site", ignore=shutil.ignore_patterns("node_modules"))
    importlib.import_module("lora.export").main(Path("smollm2"))
    losses, before, after = importlib.import_module("lora.fine_tune").main(["smollm2"])
    assert "Morse code" in after and "Morse code" not in before
    subprocess.run(["npm", "install", "--ignore-scripts"], cwd="site", check=True)
    printed = subprocess.check_output(["node", "site/train.mjs", "4"], text=True)
    assert_close([float(line.split()[-1]) for line in printed.splitlines()], losses[:4], 2e-3)
