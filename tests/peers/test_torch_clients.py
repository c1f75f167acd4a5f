"""Libraries written for PyTorch give the same results on a Module as on the native model."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")

from onnxgrad.torch import Module  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"
close = torch.testing.assert_close


@pytest.fixture
def native():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def images(native):
    return torch.rand(16, 3, 8, 8)


@pytest.fixture
def path(native, images, tmp_path):
    options = {"input_names": ["image"], "dynamic_shapes": ({0: "n"},), "verbose": False}
    torch.onnx.export(native, (images,), tmp_path / "model.onnx", **options)
    return tmp_path / "model.onnx"


def test_captum(native, images, path):
    from captum import attr

    module, x = Module(path), images[:3].requires_grad_()
    for method in (attr.Saliency, attr.InputXGradient, attr.IntegratedGradients):
        close(method(module).attribute(x, target=2), method(native).attribute(x, target=2))


def test_foolbox(native, images, path):
    import foolbox

    labels = native(images).argmax(1)
    attacks = foolbox.attacks
    for attack in (attacks.L2PGD(steps=5, random_start=False), attacks.L2DeepFoolAttack(steps=5)):
        ours, theirs = (
            attack(foolbox.PyTorchModel(net, (0, 1)), images, labels, epsilons=3.0)
            for net in (Module(path).eval(), native)
        )
        close(ours[1], theirs[1], rtol=1e-3, atol=1e-4)
        assert ours[2].any() and torch.equal(ours[2], theirs[2])


def test_lightning(native, images, path, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    rows = torch.utils.data.TensorDataset(images, torch.arange(16) % 5)
    batches, found = torch.utils.data.DataLoader(rows, 6), []
    for net in (native, Module(path, "*")):
        trainer = lightning.Trainer(
            max_epochs=2, logger=False, gradient_clip_val=0.5, default_root_dir=tmp_path
        )
        trainer.fit(Task(net.train()), batches, batches)
        found.append({"loss": trainer.callback_metrics["loss"], **net.state_dict()})
    close(*found)
    best = trainer.checkpoint_callback.best_model_path
    close(Task.load_from_checkpoint(best, net=Module(path, "*")).net(images), native(images))


def test_distributed_data_parallel_on_two_processes(native, images, path, tmp_path):
    labels = torch.arange(16) % 5
    np.savez(tmp_path / "data.npz", image=images, labels=labels)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    script = [EXAMPLE, path, "data.npz", "-o", "tuned.onnx", "--batch-size", "8"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *script],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
    )
    # Two batches of 8 are all 16 rows, so one process takes the same steps.
    optimizer = torch.optim.AdamW(native.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(native(images), labels).backward()
        optimizer.step()
    close(Module(tmp_path / "tuned.onnx", "*").state_dict(), native.state_dict())
