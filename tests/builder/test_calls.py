"""A loaded model as a function, against running its file in a plain session."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import DATA, assert_close, export, op_types, run, run_model

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def dynamics(w0, w1):
    g = og.Graph()
    x, u = g.input("x", "float32", ["n", 4]), g.input("u", "float32", ["n", 2])
    h = og.tanh(og.concatenate([x, u], 1) @ g.weight("w0", w0))
    return og.to_onnx({"next": x + h @ g.weight("w1", w1), "h": h})


def stepped(weights, x, u):
    return x + np.tanh(np.concatenate([x, u], -1) @ weights[0]) @ weights[1]


A, B = (normal(6, 5), normal(5, 4) / 4), (normal(6, 3), normal(3, 4) / 4)


def test_each_call_has_its_own_sizes_and_the_weights_are_written_once(provider):
    f, g = og.load(dynamics(*A)), og.Graph()
    a, b = g.input("a", "float32", ["p", 6]), g.input("b", "float32", ["q", 6])
    results = [f(t[:, :4], u=t[:, 4:])["next"] for t in (a, b)]
    model, feeds = export(results), {"a": normal(2, 6), "b": normal(5, 6)}
    assert [w.name for w in model.graph.initializer if w.data_type == 1] == ["w0", "w1"]
    for actual, t in zip(run_model(model, feeds, provider), feeds.values(), strict=True):
        assert_close(actual, stepped(A, t[:, :4], t[:, 4:]), 1e-5)


def test_arrays_and_the_models_own_tensors_are_arguments_too():
    f, x, u = og.load(dynamics(*A)), normal(3, 4), normal(3, 2)
    assert_close(run(f(x, u)["next"], {}), stepped(A, x, u), 1e-5)
    twice = f(f.outputs["next"], f["u"])["next"]
    assert_close(run(twice, {"x": x, "u": u}), stepped(A, stepped(A, x, u), u), 1e-5)


def test_a_rollout_differentiates_in_its_inputs_and_the_weights(provider):
    f, g = og.load(dynamics(*A)), og.Graph()
    x0, us = g.input("x0", "float32", ["n", 4]), g.input("us", "float32", ["steps", "n", 2])
    last, _ = og.scan(lambda x, u: (f(x, u=u)["next"], x), x0, us)
    slopes = og.grad(og.sum(last**2), [us, f.weights["w0"]])
    feeds = {"x0": normal(3, 4), "us": normal(4, 3, 2)}

    def cost(controls, w0):
        x = feeds["x0"].astype("float64")
        for u in controls:
            x = stepped((w0, A[1]), x, u)
        return np.sum(x**2)

    du, dw = normal(4, 3, 2).astype("float64"), normal(6, 5).astype("float64")
    ends = [cost(feeds["us"] + h * du, A[0] + h * dw) for h in (1e-6, -1e-6)]
    in_u, in_w = run(slopes, feeds, provider)
    assert_close(np.sum(in_u * du) + np.sum(in_w * dw), (ends[0] - ends[1]) / 2e-6, 1e-4)


def test_inside_cond_and_vmap(provider):
    f, g = og.load(dynamics(*A)), og.Graph()
    xs, u = g.input("xs", "float32", ["k", "n", 4]), g.input("u", "float32", ["n", 2])
    mapped = og.vmap(lambda x: f(x, u)["next"])(xs)
    assert "Loop" not in op_types(export([mapped]))
    chosen = og.cond(og.sum(u) > 0, lambda: f(xs[0], u)["next"], lambda: xs[0])
    for sign in (1, -1):
        feeds = {"xs": normal(3, 2, 4), "u": sign * abs(normal(2, 2))}
        expected = np.stack([stepped(A, x, feeds["u"]) for x in feeds["xs"]])
        actual = run([mapped, chosen], feeds, provider)
        assert_close(actual[0], expected, 1e-5)
        assert_close(actual[1], expected[0] if sign > 0 else feeds["xs"][0], 1e-5)


def test_two_models_and_their_caller_may_use_the_same_names():
    first, second, g = og.load(dynamics(*A)), og.load(dynamics(*B)), og.Graph()
    x, u = g.input("x", "float32", ["n", 4]), g.input("u", "float32", ["n", 2])
    y = second(first(x, u)["next"], u * g.weight("w1", np.float32(2)))["next"]
    model = og.to_onnx({"next": y, "slope": og.grad(y, second["w0"]), "stored": second["w1"]})
    onnx.checker.check_model(model, full_check=True)
    stored = {w.name: onnx.numpy_helper.to_array(w) for w in model.graph.initializer}
    expected = {"w0": A[0], "w1": 2, "w1_1": A[1], "w0_1": B[0], "w1_2": B[1]}
    assert all(np.array_equal(stored[name], value) for name, value in expected.items())
    feeds = {"x": normal(3, 4), "u": normal(3, 2)}
    wanted = stepped(B, stepped(A, *feeds.values()), 2 * feeds["u"])
    assert_close(run_model(model, feeds)[0], wanted, 1e-5)

    fed = og.to_onnx({"next": y}, inputs=[x, u, first["w0"], second["w0"]])
    assert [each.name for each in fed.graph.input] == ["x", "u", "w0", "w0_1"]
    assert_close(run_model(fed, {**feeds, "w0": A[0], "w0_1": B[0]})[0], wanted, 1e-5)


def test_weights_in_external_data(tmp_path):
    graphs = []
    for name, weights in ("a", A), ("b", B):
        (tmp_path / name).mkdir()
        path = tmp_path / name / "model.onnx"
        onnx.save(dynamics(*weights), path, save_as_external_data=True, size_threshold=0)
        graphs.append(og.load(path))
    g = og.Graph()
    x, u = g.input("x", "float32", ["n", 4]), g.input("u", "float32", ["n", 2])
    og.save({"y": graphs[1](graphs[0](x, u)["next"], u)["next"]}, tmp_path / "joined.onnx")
    feeds = {"x": normal(3, 4), "u": normal(3, 2)}
    expected = stepped(B, stepped(A, *feeds.values()), feeds["u"])
    assert_close(og.Session(tmp_path / "joined.onnx").run(feeds)["y"], expected, 1e-5)


@pytest.mark.parametrize("name", ["lstm", "mlip", "pinn_mlp", "unet"])
def test_exported_models_keep_their_kernels_and_gradients_at_two_sizes(name, provider):
    folder, g = DATA / "models" / name, og.Graph()
    f = og.load(folder / "model.onnx")
    of = next(iter(f.outputs))
    feeds, tensors, expected = {}, [], []
    for k in (0, 1):
        reference = np.load(folder / f"ref{k}.npz")
        given = {}
        for key, t in f.inputs.items():
            feeds[f"{key}{k}"] = reference[f"in/{key}"]
            given[key] = g.input(f"{key}{k}", t.dtype, [None] * t.ndim)
        y = f(**given)[of]
        wrt = [key[5:] for key in reference if key.startswith("grad/")]
        xs = [given.get(key) if key in given else f.weights[key] for key in wrt]
        tensors += [y, *og.grad(y, xs, reference["seed"].astype("float32"))]
        expected += [reference["out"], *(reference[f"grad/{key}"] for key in wrt)]
    kernels = {"LSTM", "Conv", "Resize", "InstanceNormalization"}
    assert kernels & set(op_types(onnx.load(folder / "model.onnx"))) <= set(op_types(export([y])))
    for actual, reference in zip(run(tensors, feeds, provider), expected, strict=True):
        assert np.abs(actual - reference).max() <= 2e-4 * np.abs(reference).max()


def test_each_call_draws_its_own_random_numbers():
    g = og.Graph()
    x = g.input("x", "float32", [64])
    f = og.load(og.to_onnx({"y": x + og.op("RandomNormal", shape=[64])}))
    first, second = run([f(x)["y"], f(x)["y"]], {"x": np.zeros(64, "float32")})
    assert np.abs(first - second).max() > 0.5


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda f, x, u: f(x.astype("float64"), u), og.DTypeError, "'x'.*float64"),
        (lambda f, x, u: f(x[0], u), og.ShapeError, "'x'"),
        (lambda f, x, u: f(u, u), og.ShapeError, "'x'"),
        (lambda f, x, u: f(x, U=u), og.UnknownNameError, "no input 'U'"),
        (lambda f, x, u: f(x), og.DTypeError, "also needs.*'u'"),
        (lambda f, x, u: f(x, u, u), og.DTypeError, "takes the inputs"),
        (lambda f, x, u: f(x, u, x=x), og.DTypeError, "both"),
        (lambda f, x, u: x.graph(x, u), og.Error, "only a loaded Graph"),
    ],
)
def test_a_wrong_argument_raises_at_the_call(call, error, words):
    g = og.Graph()
    x, u = g.input("x", "float32", ["n", 4]), g.input("u", "float32", ["n", 2])
    with pytest.raises(error, match=words):
        call(og.load(dynamics(*A)), x, u)


@pytest.mark.parametrize("derivative", [og.grad, og.jacobian, og.hessian, og.laplacian])
def test_a_derivative_that_uses_only_the_weights_of_a_call_belongs_to_the_caller(derivative):
    g = og.Graph()
    y = og.sum(g.input("x", "float32", [2]) * g.weight("w", np.float32([3, 4])))
    point = og.Graph().input("point", "float32", [2])
    first = derivative(og.load(og.to_onnx({"y": y}))(point)["y"], point)
    assert first.graph is point.graph
    model = og.to_onnx({"first": first, "second": og.grad(first, point)}, [point])
    found, second = run_model(model, {"point": np.float32([1, 2])})
    assert found.sum() == (7 if derivative in (og.grad, og.jacobian) else 0)
    assert second.tolist() == [0, 0]
