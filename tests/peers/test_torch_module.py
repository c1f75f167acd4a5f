"""`onnxgrad.torch.Module` against PyTorch's own modules and its gradcheck."""

import copy
import io
import json
import pickle

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import DATA, assert_close
from support.text_models import parse

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")

from onnxgrad.torch import Module  # noqa: E402

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(dtype="float32"):
    """A model, and the same in PyTorch."""
    native = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    g = og.Graph()
    w = {n: g.weight(n, t.numpy().astype(dtype)) for n, t in native.state_dict().items()}
    hidden = og.tanh(g.input("x", dtype, ["n", 3]) @ w["0.weight"].T + w["0.bias"])
    model = og.to_onnx({"y": hidden @ w["2.weight"].T + w["2.bias"]})
    return model, native.to(getattr(torch, dtype))


def several():
    g = og.Graph()
    a, b = g.input("a", "float64", ["n", 2]), g.input("b", "float64", ["m", 2])
    index = g.input("index", "int64", ["k"])
    (turned,), _ = og.scan(lambda state, row: ([og.sin(state[0] * row[0])], []), [a], [b])
    solved = og.linalg.solve(a.T @ a + og.eye(2, dtype="float64"), b.T)
    return {"turned": turned[index], "solved": solved, "top": og.argmax(a, 1)}


def doubles(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_gradcheck_for_any_mix_of_inputs(needs):
    module, index = Module(several()), torch.tensor([0, 2, 0])
    inputs = doubles(3, 2, grad=needs[0]), doubles(2, 2, grad=needs[1])

    def function(a, b):
        results = module(a, index=index, b=b)
        assert results["top"].dtype == torch.int64
        return results["turned"], results["solved"]

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_gradcheck_of_the_parameters_of_a_float32_file_in_float64():
    module = Module(mlp()[0], "*", dtype="float64")
    names, parameters = zip(*module.named_parameters(), strict=True)

    def function(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), (x,))

    assert torch.autograd.gradgradcheck(function, (doubles(2, 3), *parameters))


def test_the_fourth_derivative():
    model, native = mlp("float64")
    x, found = doubles(5, 3), []
    for net in (Module(model), native):
        y = net(x)
        for _ in range(4):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append(y)
    close(*found)


@pytest.mark.parametrize("folder", sorted(DATA.glob("models/*/")), ids=lambda path: path.name)
def test_stored_models_at_two_sizes(folder):
    case = json.loads((folder / "case.json").read_text())
    g = og.load(folder / "model.onnx")
    weights = [name for name in case["wrt"] if name in g.weights]
    module = Module(folder / "model.onnx", weights)
    for file in ("ref0.npz", "ref1.npz"):
        reference = np.load(folder / file)
        leaves = {name: torch.from_numpy(reference[f"in/{name}"]) for name in module.input_names}
        xs = {n: leaves[n].requires_grad_() for n in case["wrt"] if n in leaves}
        xs |= {name: module.get_parameter(name) for name in weights}
        y = module(**leaves)
        y = y[case["of"]] if isinstance(y, dict) else y
        seed = torch.from_numpy(reference["seed"]).to(y.dtype)
        gradients = torch.autograd.grad(y, list(xs.values()), seed, create_graph=True)
        gradients = dict(zip(xs, gradients, strict=True))
        moved = [name for name in xs if f"dir/{name}" in reference]
        along = sum((gradients[n] * torch.from_numpy(reference[f"dir/{n}"])).sum() for n in moved)
        products = torch.autograd.grad(along, [xs[name] for name in moved])
        found = {"out": y} | {f"grad/{name}": each for name, each in gradients.items()}
        found |= {f"hvp/{name}": each for name, each in zip(moved, products, strict=True)}
        for key, actual in found.items():
            assert_close(actual.detach().numpy(), reference[key], 2e-4)


def test_training_with_a_gradient_penalty_and_several_calls_follows_pytorch(tmp_path):
    model, native = mlp()
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    module = Module(path, "*")
    batches = [(torch.randn(n, 3), torch.randn(n + 2, 3)) for n in (1, 4, 2, 3)]
    for net in (module, native):
        optimizer = torch.optim.Adam(net.parameters(), 0.05)
        for step, (real, fake) in enumerate(batches):
            net.get_parameter("0.bias").requires_grad_(step != 2)
            x = fake.clone().requires_grad_()
            loss = net(real).mean() - net(fake).mean()
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            optimizer.zero_grad()
            (loss + (slope.norm(dim=1) - 1).square().mean()).backward()
            optimizer.step()
    close(module.state_dict(), native.state_dict())
    module.write_model(path)
    close(torch.from_numpy(og.Session(path).run({"x": real})["y"]), native(real))
    assert onnx.load(path).graph.node == model.graph.node


@pytest.mark.parametrize("kind", ["graph", "file", "external data"])
def test_copies_have_parameters_of_their_own(kind, tmp_path):
    model, native = mlp()
    path, x = tmp_path / "model.onnx", torch.randn(2, 3)
    onnx.save(model, path, save_as_external_data=kind == "external data", size_threshold=0)
    module = Module(og.load(path) if kind == "graph" else path, "2.*")
    module(x).sum().backward()
    file = io.BytesIO()
    torch.save(module, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), saved):
        close(other(x), native(x))
        other.load_state_dict({k: v + 1 for k, v in module.state_dict().items()})
        assert not torch.allclose(other(x), module(x))
    for _ in range(2):
        other.write_model(path)
        close(Module(path)(x), other(x))
    close(module(x), native(x))


def test_weights_with_awkward_names():
    g = og.Graph()
    names = ["a", "a.b", "training", "forward.0", "x..y", "/c/onnx::MatMul_1", "a_"]
    y = sum(g.weight(name, np.float32([i])) for i, name in enumerate(names))
    module = Module({"y": g.input("x", "float32", [1]) * y}, names).eval()
    module.load_state_dict({k: 2 * v for k, v in module.state_dict().items()})
    assert len(list(module.parameters())) == len(names)
    assert module(torch.ones(1)).item() == 42


def test_a_parameter_of_an_unused_output_gets_no_gradient():
    g = og.Graph()
    x, v, w = g.input("x", "float32", [2]), *(g.weight(n, np.float32([1, 2])) for n in "vw")
    module = Module({"good": x * v, "bad": og.sqrt(x * w)}, "*")
    t = torch.zeros(2, requires_grad=True)
    module(t)["good"].sum().backward()
    assert t.grad.tolist() == [1, 2] and module.w.grad is None


def test_lora_trains_and_is_merged(tmp_path):
    model, native = mlp()
    module, x = Module(model, og.train.LoRA(["0"], rank=2)), torch.randn(6, 3)
    assert list(module.state_dict()) == ["0.lora_A.weight", "0.lora_B.weight"]
    module(x).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    a, b = module.parameters()
    native[0].weight.data += 8 * b @ a
    module.write_model(tmp_path / "merged.onnx")
    assert b.any()
    close(module(x), native(x))
    close(Module(tmp_path / "merged.onnx")(x), native(x))


def test_an_adapter_drops_inputs_only_in_training():
    module, x = Module(mlp()[0], og.train.LoRA(["0"], dropout=0.5)), torch.randn(64, 3)
    module.get_parameter("0.lora_B.weight").data.fill_(0.1)
    assert not torch.equal(module(x), module(x))
    module(x).sum().backward()
    assert torch.equal(module.eval()(x), module(x))


class Tied(torch.nn.Module):
    """Exporters store the tied matrix twice, and the equal norms once."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7, bias=False)
        self.first, self.second = torch.nn.LayerNorm(4), torch.nn.LayerNorm(4)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.second(self.first(self.embedding(ids)).tanh()))


@pytest.mark.parametrize("dynamo", [False, True])
def test_tied_and_merged_parameters_train_as_in_pytorch(dynamo, tmp_path):
    native, ids, path = Tied().eval(), torch.tensor([[1, 4, 2]]), tmp_path / "model.onnx"
    torch.onnx.export(native, (ids,), path, dynamo=dynamo, verbose=False)
    module = Module(path, "*")
    for net in (module, native):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            net(ids).sin().sum().backward()
            optimizer.step()
    module.write_model(tmp_path / "tuned.onnx")
    for net in (module, pickle.loads(pickle.dumps(module)), Module(tmp_path / "tuned.onnx")):
        close(net(ids), native(ids), rtol=1e-4, atol=1e-4)


def test_under_autocast_the_model_keeps_its_dtype():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), Module(mlp()[0], "*"))
    x = torch.randn(2, 3)
    with torch.autocast("cpu"):
        y = net(x)
    y.sum().backward()
    close(y, net(x), rtol=0.03, atol=0.03)
    assert net[0].weight.grad.any()


def test_inside_a_compiled_network():
    (model, native), x = mlp(), torch.randn(2, 3, requires_grad=True)
    net = torch.compile(torch.nn.Sequential(Module(model), torch.nn.Tanh()), backend="aot_eager")
    close(*(torch.autograd.grad(y.sum(), x) for y in (net(x), native(x).tanh())))


def test_running_statistics_are_buffers():
    module = Module(
        parse("""g (float[n, 2] x) => (float[n, 2] y)
        <float[2] weight = {1, 1}, float[2] bias = {0, 0}, float[2] running_mean = {0, 0},
         float[2] running_var = {1, 1}> {
            y, m, v = BatchNormalization<training_mode = 1>(
                x, weight, bias, running_mean, running_var)
        }"""),
        "*",
    )
    native, batches = torch.nn.BatchNorm1d(2), torch.randn(2, 5, 2)
    for net in (module, native):
        sum(net(batch).sin().sum() for batch in batches).backward()
    close(module.weight.grad, native.weight.grad)
    module.eval()(batches[0])
    close(dict(module.named_buffers())["running_mean"], native.running_mean)


def test_dropout_keeps_its_mask_at_every_order():
    module = Module(
        parse("""g (float[n] x) => (float[n] y) <float p = {0.5}, bool on = {1}> {
            d = Dropout(x, p, on) s = Mul(d, x) y = Mul(s, x)}""")
    )
    x = torch.ones(64, requires_grad=True)
    first, second = module(x), module(x)
    assert not torch.equal(first, second)
    (slope,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    close(slope, 3 * first)
    close(torch.autograd.grad(slope.sum(), x)[0], 6 * first)
    with pytest.raises(og.NotDifferentiableError, match="outside the checkpoint"):
        torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves(dtype):
    model, native = mlp(dtype)
    x, found = torch.randn(3, 5).to(getattr(torch, dtype)).T.requires_grad_(), []
    for net in (Module(model, "*"), native):
        y = net(x)
        found.append([y, *torch.autograd.grad(y.sum(), [x, *net.parameters()])])
    close(*found, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_reach_the_runtime_without_a_copy(dtype, monkeypatch):
    addresses = []
    for name in ("run", "run_on_device"):

        def spy(session, feeds, own=getattr(og.Session, name)):  # noqa: B008
            results = own(session, feeds)
            for each in (*feeds.values(), *results.values()):
                is_array = isinstance(each, np.ndarray)
                addresses.append(each.ctypes.data if is_array else each._value.data_ptr())
            return results

        monkeypatch.setattr(og.Session, name, spy)
    module, x = Module(mlp(dtype)[0], "0.bias"), torch.ones(2, 3, dtype=getattr(torch, dtype))
    y = module(x)
    assert {t.data_ptr() for t in (x, y, *module.parameters())} <= set(addresses)


def test_autograd_guards_the_residuals():
    module, x = Module({"y": og.exp(og.Graph().input("x", "float64", ["n"]))}), doubles(3)
    y = module(x)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    close(x.grad, 2 * x.exp())
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="inplace"):
        module(x).mul_(2).sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        module(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def test_empty_batches_lists_and_strings():
    model, native = mlp()
    x = torch.zeros(0, 3, requires_grad=True)
    Module(model)(x).sum().backward()
    assert x.grad.shape == (0, 3)
    with torch.inference_mode():
        close(Module(model, "*")([[1, 2, 3]]), native(torch.tensor([[1.0, 2, 3]])))
    named = parse("""g (float[n] x, string[n] s) => (float[n] y, string[n] t) {
        y = Sin(x) t = Identity(s)}""")
    x = torch.zeros(1, requires_grad=True)
    results = Module(named)(x, ["word"])
    results["y"].backward()
    assert x.grad.item() == 1 and list(results["t"]) == ["word"]


def test_mistakes_are_named():
    module, x = Module(mlp()[0], "*"), torch.ones(2, 3)
    pair = Module(parse("g (float[n] a, float[n] b) => (float[n] y) {y = Mul(a, b)}"))
    for call, message in [
        (lambda: module(x.double()), r"'x' is torch.float64.*dtype='float64'"),
        (lambda: copy.deepcopy(module).half()(x), "Convert the module with"),
        (lambda: module(x.T), "axis 1 must have size 3"),
        (lambda: module(x[0]), "of rank 1"),
        (lambda: module(x.to("meta")), "'x' is on meta"),
        (lambda: Module(mlp()[0])(x.to("meta")), "Move it with"),
        (lambda: module(x.to_sparse()), "to_dense"),
        (lambda: module(), r"needs the inputs \['x'\]"),
        (lambda: module(x, x), "is given 2"),
        (lambda: module(x, x=x), "both by position and by name"),
        (lambda: module(z=x), "no input named 'z'"),
        (lambda: pair(x[0].requires_grad_(), x[0, :1]), "has two sizes"),
        (lambda: Module(mlp()[0], "nothing*"), "matches no weight"),
        (lambda: Module(mlp()[0], provider="tpu"), "no provider"),
        (lambda: Module(mlp()[0], threads=0), "threads must be"),
    ]:
        with pytest.raises(og.Error, match=message):
            call()
