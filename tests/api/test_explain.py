"""og.explain and `onnxgrad explain`, against closed forms."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad import explain
from support.files import cli, dense_model, dense_weights, parse, run_file
from support.running import assert_close, export, op_types, run

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_integrated_gradients_of_a_sum_of_terms_is_the_change_in_each(rows, provider):
    x = og.Graph().input("x", "float32", ["n", 2])
    value, start = RNG.normal(size=(rows, 2)).astype("f"), np.float32([0.5, -1])
    shares = explain.integrated_gradients(og.sin(x), x, start, steps=8)
    results = run([shares, og.grad(shares, x)], {"x": value}, provider)
    assert_close(results[0], np.sin(value) - np.sin(start), 1e-5)
    assert_close(results[1], np.cos(value), 1e-5)


def test_the_quadrature_is_that_of_gauss_and_legendre():
    x = og.Graph().input("x", "float64", [])
    two_points = [explain.integrated_gradients(x**power, x, steps=2) for power in (4, 5)]
    assert_close(run(two_points, {"x": 1.0}), [1, 35 / 36], 1e-12)


def test_embeddings_with_a_baseline_that_the_model_computes():
    g, table = og.Graph(), RNG.normal(size=(5, 3))
    ids, weight = g.input("ids", "int64", ["n"]), g.weight("table", table)
    embedded = og.tanh(weight[ids])
    shares = explain.integrated_gradients(embedded**3, embedded, og.tanh(weight[0]))
    cubes = np.tanh(table) ** 3
    assert_close(run(shares, {"ids": [4, 1]}), cubes[[4, 1]] - cubes[0], 1e-12)


def test_the_file_does_not_grow_with_the_steps():
    x = og.Graph().input("x", "float16", ["n"])
    few, many = (explain.integrated_gradients(og.exp(x), x, steps=n) for n in (4, 500))
    assert op_types(export([few])) == op_types(export([many]))
    assert_close(run(many, {"x": np.float16([1, 2])}), np.expm1([1, 2]), 1e-3)


def test_smoothgrad_draws_new_noise_for_each_sample_and_element(provider):
    x = og.Graph().input("x", "float32", ["n"])
    # The slope is (x + noise)², whose mean is x² + 4, and whose variance at 0 is 32.
    slopes = run(explain.smoothgrad(x**3 / 3, x, 2, 50), {"x": np.zeros(4000, "f")}, provider)
    assert abs(slopes.mean() - 4) < 0.1 and abs(slopes.var() - 32 / 50) < 0.15
    assert_close(run(explain.smoothgrad(x**2, x, 0), {"x": np.float32([3])}), [6], 1e-6)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 2, 2)])
def test_grad_cam(shape):
    h = og.Graph().input("h", "float64", [None] * len(shape))
    value = RNG.normal(size=shape)
    importance = np.cos(value).mean(tuple(range(2, len(shape))), keepdims=True)
    expected = np.maximum((importance * value).sum(1), 0)
    assert_close(run(explain.grad_cam(og.sin(h), h, channel_axis=1), {"h": value}), expected, 1e-12)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: explain.integrated_gradients(x, x, steps=0), "steps"),
        (lambda x: explain.integrated_gradients(x, x, np.ones((2, 3))), "broadcast"),
        (lambda x: explain.integrated_gradients(x, og.argmax(x)), "float"),
        (lambda x: explain.smoothgrad(x, x, -1), "standard deviation"),
        (lambda x: explain.smoothgrad(x, "x", 1), "must be a Tensor"),
        (lambda x: explain.grad_cam(x, x), "channels"),
    ],
    ids=range(6),
)
def test_mistakes(call, cause):
    with pytest.raises(og.Error, match=cause):
        call(og.Graph().input("x", "float32", [3]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense_model(4), "dense.onnx")


@pytest.mark.parametrize("choice", ["top", "2"])
def test_the_command_explains_the_class_that_the_real_input_has(choice, folder):
    options = f"--method integrated-gradients --class {choice} --baseline 1"
    assert cli("explain", "dense.onnx", *options.split(), "-o", "out.onnx").status == 0
    x, (w, b) = RNG.normal(size=(9, 4)).astype("f"), dense_weights(4).values()
    results = run_file("out.onnx", {"x": x})
    y, start = np.tanh(x @ w + b), np.tanh(w.sum(0) + b)
    classes = y.argmax(1) if choice == "top" else np.full(9, 2)
    assert (classes != start.argmax()).any()
    assert_close(results["attribution_x"].sum(1), (y - start)[range(9), classes], 1e-5)


def test_grad_cam_takes_the_last_feature_map(folder):
    text = """g (float[n, 1, 2, 2] x) => (float[n, 1, 1, 1] y) <float[1, 1, 1, 1] w = {2}>
        { c = Conv(x, w)  r = Relu(c)  p = GlobalAveragePool(r)  y = Conv(p, w) }"""
    onnx.save(parse(text), "cnn.onnx")
    assert cli("explain", "cnn.onnx", "--method", "grad-cam", "-o", "out.onnx").status == 0
    results = run_file("out.onnx", {"x": np.float32([[[[1, -2], [3, 4]]]])})
    assert results["attribution_r"].tolist() == [[[1, 0], [3, 4]]]


def test_a_model_of_tokens_is_explained_in_their_embeddings(folder):
    text = """g (int64[n] ids, int64[n] kinds) => (float[n] y)
        <float[2] of_kinds = {1, 2}, float[3] of_words = {1, 2, 3}>
        { k = Gather(of_kinds, kinds)  w = Gather(of_words, ids)  y = Mul(w, k) }"""
    onnx.save(parse(text), "words.onnx")
    options = ["--method", "integrated-gradients", "-o", "out.onnx"]
    assert cli("explain", "words.onnx", *options).status == 0
    results = run_file("out.onnx", {"ids": np.int64([2, 0]), "kinds": np.int64([1, 0])})
    assert_close(results["attribution_w"], [6, 1], 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method grad-cam", "--wrt"),
        ("--method smoothgrad --steps 3", "has no --steps"),
        ("--method smoothgrad --class 4", "4 classes"),
        ("--method smoothgrad --class cat", "`top`"),
        ("--method smoothgrad --of y[0,a]", "no valid index"),
        ("--method smoothgrad --of y[0,4]", "4"),
        ("--method smoothgrad --heat-map map.png", "--picture"),
        ("", "--method"),
    ],
)
def test_bad_requests(options, cause, folder):
    status, _, err = cli("explain", "dense.onnx", *options.split(), "-o", "out.onnx")
    assert status == 2 and cause in err


def test_several_values_move_together_also_if_one_is_computed_from_another():
    g = og.Graph()
    a, b = g.input("a", "float32", []), g.input("b", "float64", [])
    feeds, h = {"a": np.float32(2), "b": 3.0}, a * a
    assert_close(run(explain.integrated_gradients(a * b, [a, b], [0, 1]), feeds), [4, 2], 1e-6)
    assert_close(run(explain.integrated_gradients(a * h, [a, h]), feeds), [4, 4], 1e-6)
    assert_close(run(explain.smoothgrad(a * b, [a, b], [0, 0]), feeds), [3, 2], 1e-6)


def test_an_attribution_explains_the_random_draw_of_its_value():
    x = og.Graph().input("x", "float32", ["n"])
    y = x * og.op("RandomNormalLike", x)
    found = [y, explain.integrated_gradients(y, x), explain.smoothgrad(y, x, 1)]
    value, shares, slopes = (
        og.Session(dict(zip("abc", found, strict=True))).run({"x": [1] * 9}).values()
    )
    assert_close(shares, value, 1e-5)
    assert_close(slopes, value, 1e-5)


def test_the_error_is_how_far_the_shares_miss_the_change():
    x, value = og.Graph().input("x", "float64", [3]), np.array([1.0, 2, 6])
    weights = np.array([0.0, 0, 1])
    change = (value[2] - 3) / np.sqrt(value.var() + 1e-5)
    few, many = (
        run(
            explain.integrated_gradients(
                og.layer_norm(x), x, 0, n, cotangent=weights, with_error=True
            ),
            {"x": value},
        )
        for n in (32, 400)
    )
    assert_close(few[1], few[0].sum() - change, 1e-9)
    assert abs(few[1]) > 0.01 and abs(many[1]) < 1e-6


def test_a_request_whose_answer_can_only_be_zero_or_a_guess_says_so():
    x = og.Graph().input("x", "float32", [2, 3, 4])
    with pytest.warns(og.DerivativeWarning, match="add up to 1"):
        explain.integrated_gradients(og.softmax(x), x)
    with pytest.raises(og.Error, match="does not depend"):
        explain.smoothgrad(og.sin(x), x.mT, 1)
    with pytest.warns(og.DerivativeWarning, match="channel_axis"):
        explain.grad_cam(og.sin(x), x)


def explained(outputs, options, feeds):
    og.save(outputs, "m.onnx")
    status, out, err = cli("explain", "m.onnx", *options.split(), "-o", "out.onnx")
    assert (status, err) == (0, "")
    return out, list(run_file("out.onnx", feeds).values())[-1]


def weight(x, name, *shape):
    array = RNG.normal(size=shape).astype("f")
    return x.graph.weight(name, array), array


def test_the_default_for_a_softmax_is_the_top_class(folder):
    x, value = og.Graph().input("x", "float32", ["n", 4]), RNG.normal(size=(5, 4)).astype("f")
    w, array = weight(x, "w", 4, 3)
    out, shares = explained({"p": og.softmax(x @ w)}, "--method integrated-gradients", {"x": value})
    raised = np.exp(value @ array)
    assert_close(shares.sum(1), raised.max(1) / raised.sum(1) - 1 / 3, 1e-5)
    assert "top class" in out and "completeness_error" in out


def test_a_segmenter_has_its_classes_where_its_last_layer_puts_them(folder):
    x, value = (
        og.Graph().input("x", "float32", [1, 3, 4, 4]),
        RNG.normal(size=(1, 3, 4, 4)).astype("f"),
    )
    w, array = weight(x, "w", 4, 3, 1, 1)
    for y in (og.op("Conv", x, w), og.moveaxis(og.op("Conv", x, w), 1, 3)):
        _, shares = explained({"y": y}, "--method integrated-gradients --class 1", {"x": value})
        assert_close(shares, value * array[1], 1e-5)
    _, slopes = explained({"y": y}, "--method smoothgrad --of y[0,-1,1:3,2]", {"x": value})
    assert_close(slopes[0, :, 3, 1], array[2, :, 0, 0], 1e-5)
    assert np.count_nonzero(slopes) == 6


def test_an_axis_that_the_model_does_not_tell_is_asked_for(folder):
    x, value = og.Graph().input("x", "float32", [1, 3, 4]), RNG.normal(size=(1, 3, 4)).astype("f")
    og.save({"y": x * x}, "m.onnx")
    for options, option in [
        ("smoothgrad --class 1", "--class-axis"),
        ("grad-cam --wrt x", "--channel-axis"),
    ]:
        status, _, err = cli("explain", "m.onnx", "--method", *options.split(), "-o", "out.onnx")
        assert status == 2 and option in err
    options = "--method grad-cam --wrt x --channel-axis -1 --class 2 --class-axis 1"
    _, heat = explained({"y": x * x}, options, {"x": value})
    assert_close(heat, np.maximum(value @ value[0, 2] * 2 / 3, 0), 1e-5)


@pytest.mark.parametrize("tokens_first", [False, True])
def test_grad_cam_of_a_class_token_takes_the_tokens_before_the_last_attention(tokens_first, folder):
    x, value = og.Graph().input("x", "float32", ["n", 5, 4]), RNG.normal(size=(2, 5, 4)).astype("f")
    embed, values, head = (weight(x, name, 4, 4)[0] for name in ("embed", "values", "head"))
    tokens = og.tanh((x.swapaxes(0, 1) if tokens_first else x) @ embed)
    rows, mixed = tokens, tokens @ values
    if tokens_first:
        rows, mixed = rows.swapaxes(0, 1), mixed.swapaxes(0, 1)
    attended = og.softmax(rows @ rows.mT) @ mixed
    attended = attended.swapaxes(0, 1) if tokens_first else attended
    y = og.take(og.sin(attended), 0, 1 - tokens_first) @ head
    _, heat = explained({"y": y}, "--method grad-cam --class 1", {"x": value})
    slopes, layer = run([og.grad(y[:, 1], tokens), tokens], {"x": value})
    expected = (slopes.mean(1 - tokens_first, keepdims=True) * layer).sum(2)
    assert_close(heat, np.maximum(expected, 0), 1e-5)


def test_the_command_says_how_far_the_shares_miss_at_given_inputs(folder):
    x = og.Graph().input("x", "float32", [3])
    og.save({"y": og.layer_norm(x)[2]}, "m.onnx")
    np.save("x.npy", [10, 20, 60])
    command = "explain m.onnx --method integrated-gradients -i x.npy -o out.onnx --steps"
    assert "miss their total" in cli(*command.split(), 32).err
    assert cli(*command.split(), 1000)[::2] == (0, "")
