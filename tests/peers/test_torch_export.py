"""Files from `onnxgrad.torch.export` against the modules that they were made from."""

import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import DATA, run_model

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")

from onnxgrad.torch import Module, export  # noqa: E402

nn, linalg, close = torch.nn, torch.linalg, torch.testing.assert_close


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def derivatives(function, x, orders=3):
    """The value, and at each order the gradient of a random projection of the last result."""
    x, generator = x.clone().requires_grad_(), torch.Generator().manual_seed(0)
    found = [function(x)]
    for _ in range(orders):
        y = found[-1]
        total = (y * torch.randn(y.shape, generator=generator)).sum() + (x * x * 0).exp().sum()
        found += torch.autograd.grad(total, x, create_graph=True)
    return found


def assert_alike(function, path, *examples, orders=3, **options):
    export(Calls(function), (examples[0].clone(),), path, input_names=["x"], **options)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [each.domain for each in model.opset_import] == [""] and not model.functions
    for x in examples:
        expected = derivatives(function, x, orders)
        close(torch.from_numpy(run_model(model, {"x": x.numpy()})[0]), expected[0])
        close(derivatives(Module(path), x, orders), expected, rtol=1e-6, atol=1e-7)


def positive(x):
    return x @ x.mT + torch.eye(x.shape[-1], dtype=x.dtype)


def power(pair):
    return pair[1] * pair[0].exp()[..., None, :] @ pair[1].mT


MATRIX_FUNCTIONS = {
    "inv": linalg.inv,
    "solve": lambda x: linalg.solve(x, x.sin()) + linalg.solve(x, x[..., 0].cos())[..., None],
    "cholesky": lambda x: torch.cholesky_solve(x, linalg.cholesky(positive(x))),
    "eigh": lambda x: power(linalg.eigh((x + x.mT) / 2)),
    "svd": lambda x: (lambda u, s, vh: u * s.sqrt()[..., None, :] @ vh)(*linalg.svd(x)),
    "qr": lambda x: torch.add(*linalg.qr(x)),
    "matrix_exp": torch.matrix_exp,
    "slogdet": lambda x: linalg.slogdet(x)[1],
    "lu": lambda x: linalg.lu_solve(*linalg.lu_factor(x), x.sin()),
    "lgamma": lambda x: torch.lgamma(x.exp()) + torch.digamma(x.exp()) + x.i0(),
    "gaussian": lambda x: torch.distributions.MultivariateNormal(
        x[..., 0], positive(x), validate_args=False
    ).log_prob(x[..., 1]),
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_what_the_exporter_lacks_at_dynamic_sizes(name, path):
    examples = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 3, 3), (3, 4, 4))]
    n = torch.export.Dim("n", min=2)
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: n, 2: n},)
    assert_alike(MATRIX_FUNCTIONS[name], path, *examples, orders=2, dynamic_shapes=shapes)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.eigvalsh])
def test_a_symmetric_matrix_has_a_symmetric_gradient_as_in_pytorch(function, path):
    assert_alike(function, path, positive(torch.randn(3, 3, dtype=torch.float64)))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, ct):
        return -ctx.scale * ct, None


class Binary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        with torch.no_grad():
            return x.sign()

    @staticmethod
    def backward(ctx, ct):
        ct = ct.clone()
        ct[ctx.saved_tensors[0].abs() > 1] = 0
        return ct


reverse = Reversal.apply


def without_grad(x):
    with torch.no_grad():
        a = x.exp()
        with torch.enable_grad():
            b = x.sin() * a
        c = b * 2
    with torch.inference_mode():
        d = x.cos()
    return a * b * c * d.clone()


def hidden_writes(x):
    a, b, c = x * 2, x * 3, x * 4
    with torch.no_grad():
        a.round_()
    b.data.clamp_(-1, 1)
    c.data = c.data.round()
    return a * b * c


def seen_writes(x):
    a, b = (x * x).detach(), x.sin()
    a += x.cos()
    view = b.detach()
    b.add_(x)
    return a * b * view


def forces(x):
    energy = x.requires_grad_().tanh().exp().sum()
    return -torch.autograd.grad(energy, x, create_graph=True)[0]


STEERED = {
    "detach": lambda x: x.exp() * x.detach() * x.data * x.sum().item(),
    "straight through": lambda x: (x + (x.round() - x).detach()).sin(),
    "epsilon": lambda x: ((x * 0).sin() + x.relu() + 1e-8).sqrt() + (x * 1e-20).log1p() * 1e20,
    "no_grad": without_grad,
    "hidden writes": hidden_writes,
    "seen writes": seen_writes,
    "functions": lambda x: (reverse(x.sin(), 0.5) * Binary.apply(x * 2)).exp(),
    "forces": forces,
    "stable sort": lambda x: (x + (x.round() - x).detach()).sort(stable=True, descending=True)[0],
    "scattered mean": lambda x: x.scatter_reduce(0, (x > 0).long(), x.exp(), "mean"),
    "complex": lambda x: torch.view_as_real(
        torch.complex(x, x.sin()) * torch.complex(x.cos(), x).detach()
    ),
    "ties": lambda x: x.max(0)[0].exp() + torch.stack([x, x * 2 - x.detach()]).min(0)[0].exp(),
}


@pytest.mark.parametrize("name", STEERED)
def test_what_the_exporter_drops(name, path):
    examples = [torch.randn(n, dtype=torch.float64) for n in (5, 8)]
    assert_alike(STEERED[name], path, *examples, dynamic_shapes=({0: "n"},))


def test_detach_in_a_branch_and_under_an_outer_no_grad(path):
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x * x.detach(), torch.sin, (x,)) * x

    x = torch.rand(3)
    with torch.no_grad():
        export(Calls(branching), (x,), path)
    close(derivatives(Module(path), x), derivatives(lambda x: x * x.detach() * x, x))


def test_a_backward_method_that_no_file_can_hold_is_refused(path):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x.detach() > 0).float()

        @staticmethod
        def backward(ctx, ct):
            return ct / (1 + ctx.saved_tensors[0] ** 2)

    x = torch.randn(4, requires_grad=True)
    with pytest.warns(og.DerivativeWarning, match="backward method of Spike"):
        export(Calls(Spike.apply), (x,), path)
    y = Module(path)(x)
    close(y, Spike.apply(x))
    with pytest.raises(og.NotDifferentiableError):
        y.sum().backward()


class Network(nn.Module):
    """It has all that exporters fold, merge, store twice or forget."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.log_scale, self.shift = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.zeros(4))
        self.register_buffer("projection", torch.randn(4, 4))

    def forward(self, ids):
        h = self.first(self.embedding(ids) + self.shift.exp() * torch.tensor([1.0, 2, 3, 4]))
        h = self.norm(self.conv(h.mT)).mT @ self.projection
        return self.head(self.second(h.tanh())) * self.log_scale.exp()


def test_parameters_buffers_and_ties_train_as_in_pytorch(path, tmp_path):
    native, ids, target = (
        Network().eval(),
        torch.tensor([[1, 0, 2], [0, 5, 5]]),
        torch.rand(2, 3, 7),
    )
    export(native, (ids,), path, dynamic_shapes={"ids": {0: "batch", 1: "length"}})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module = Module(path, "*")
        step = og.train.save_step(path, tmp_path / "step.onnx", "mse", "*", og.train.SGD(0.1))
    assert len(step.trained) == len(list(module.parameters())) == len(list(native.parameters()))
    assert set(step.trained) <= dict(native.named_parameters(remove_duplicate=False)).keys()
    losses = og.train.Trainer(step).fit([{"ids": ids.numpy(), "target": target.numpy()}] * 3)
    for net in (module, native):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for expected in losses:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(net(ids), target)
            loss.backward()
            optimizer.step()
            assert loss.item() == pytest.approx(expected, 1e-4)
    close(module(ids[:1, :2]), native(ids[:1, :2]))


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_a_module_in_training_mode_uses_the_statistics_of_its_batch(path):
    layer = nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 3, 1))
    native, x = nn.Sequential(layer, nn.BatchNorm1d(3), nn.Tanh()), torch.randn(4, 2, 5)
    export(native, (x,), path)
    module = Module(path, "*")
    close(derivatives(module, x, 2), derivatives(native, x, 2), rtol=1e-3, atol=1e-4)
    close(module.get_buffer("1.running_mean"), native[1].running_mean)


def test_the_options_of_pytorch(path):
    net, x = nn.Linear(20, 30).eval(), torch.randn(2, 20)
    names = {"input_names": ["a"], "output_names": ["b"], "dynamic_axes": {"a": {0: "rows"}}}
    export(net, x, path, opset_version=21, external_data=True, optimize=True, **names)
    model = onnx.load(path)
    assert model.opset_import[0].version == 21 and Path(f"{path}.data").exists()
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "rows"
    np.testing.assert_allclose(og.Session(path).run({"a": x[:1]})["b"], net(x[:1]).data, atol=1e-5)
    with pytest.warns(UserWarning, match="has opset 18"):
        export(net, (), path, kwargs={"input": x}, opset_version=17, export_params=False)
    close(Module(path)(x, net.weight, net.bias), net(x))


def test_an_output_may_be_an_input_or_another_output(path):
    x, names = torch.rand(2), {"input_names": ["x"], "output_names": ["sin", "b", "c", "d"]}
    axes = {"x": [0], "d": [0]}
    export(Calls(lambda x: (x, y := x.sin(), y, y * 2)), (x,), path, dynamic_axes=axes, **names)
    close(Module(path)(x=x), {"sin": x, "b": x.sin(), "c": x.sin(), "d": 2 * x.sin()})
    export(Calls(lambda x: x), (x,), path)
    close(Module(path)(x=x), x)


def test_a_failure_leaves_the_old_file(path):
    path.write_bytes(b"old")
    hooked = nn.Linear(2, 2).eval()
    hooked.register_full_backward_hook(lambda module, given, _: (-given[0],))
    with pytest.raises(og.Error, match="backward hook"):
        export(hooked, (torch.ones(2),), path)
    with pytest.raises(og.Error, match="pivot=True"):
        export(Calls(lambda x: linalg.lu_factor(x, pivot=False)[0]), (torch.eye(2),), path)
    pooled = Calls(lambda x: nn.functional.avg_pool2d(x, 2, divisor_override=1))
    with pytest.raises(og.ModelError, match="wrong for the example inputs"):
        export(pooled, (torch.ones(1, 1, 2, 2),), path)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_snippets_of_the_docs_run(page, tmp_path, monkeypatch):
    text, namespace = (Path(__file__).parents[2] / page).read_text(), {}
    shutil.copy(DATA / "models/pinn_mlp/model.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    for block in (block for block in blocks if "torch" in block):
        exec(block, namespace)
    assert "Module" in namespace
