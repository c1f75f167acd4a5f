"""A file for the CPU is quick at the usual value of a scalar weight, and right at any other."""

import functools

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support import running
from support.running import DATA, op_types, run, run_model

export = functools.partial(running.export, target="cpu")
X = np.float32([0.25, 1, 3, 6, 19, 25])


def with_weight(model, value):
    (stored,) = (each for each in model.graph.initializer if each.name == "setting")
    stored.CopyFrom(onnx.numpy_helper.from_array(np.float32(value), "setting"))
    return model


def derivatives(function, stored, reload):
    g = og.Graph()
    x = g.input("x", "float32", ["n"])
    y = function(x, g.weight("setting", np.float32(stored)))
    model = export([y, og.grad(y, x)])
    assert "If" in op_types(model)
    if reload:
        g = og.load(model)
        return export([*g.outputs.values(), og.grad(g["result1"], g["x"])])
    return export([y, og.grad(y, x), og.grad(og.grad(y, x), x)])


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, 4, -1])
def test_any_exponent(p, reload, provider):
    model, x = with_weight(derivatives(og.power, 2, reload), p), np.float64(X)
    expected = [x**p, p * x ** (p - 1), p * (p - 1) * x ** (p - 2)]
    for optimize in (False, True):
        np.testing.assert_allclose(run_model(model, {"x": X}, provider, optimize), expected, 1e-5)


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("threshold", [-1, 2, 20, 50])
def test_any_threshold(threshold, reload, provider):
    def softplus(x, threshold):
        return og.where(x > threshold, x, og.softplus(x))

    model, x = with_weight(derivatives(softplus, 20, reload), threshold), np.float64([*X, *-X])
    slope, is_linear = 1 / (1 + np.exp(-x)), x > threshold
    smooth = [np.logaddexp(0, x), slope, slope / (1 + np.exp(x))]
    expected = [np.where(is_linear, *pair) for pair in zip([x, 1, 0], smooth, strict=True)]
    for optimize in (False, True):
        actual = run_model(model, {"x": np.float32(x)}, provider, optimize)
        np.testing.assert_allclose(actual, expected, 1e-5)


def test_an_unread_row_that_a_stored_exponent_makes_nan_spoils_no_weight():
    g = og.Graph()
    x, w = g.input("x", "float32", ["n", 2]), g.weight("w", np.float32([[1, 2], [-1, 0.5]]))
    y = og.tanh(og.tanh(x ** g.weight("root", np.float32(0.5)) @ w) @ w)
    rows = np.float32([[1, 2], [-1, 0]])
    alone = run(og.grad(y, w), {"x": rows[:1]})
    np.testing.assert_allclose(run(og.grad(y[:1], w), {"x": rows}), alone, 1e-6)


def test_a_saved_gradient_differentiates_into_as_few_nodes_as_the_model_does():
    g = og.load(DATA / "models/mlip/model.onnx")
    saved = og.load(export([g["energy"], og.grad(g["energy"], g["pos"])]))
    reference = np.load(DATA / "models/mlip/ref1.npz")
    second = og.grad(saved["result1"], saved["pos"], np.float32(reference["dir/pos"]))
    feeds = {name: reference[f"in/{name}"] for name in g.inputs}
    actual, expected = run(second, feeds) * reference["seed"], reference["hvp/pos"]
    assert np.abs(actual - expected).max() < 2e-4 * np.abs(expected).max()
    model = export([*saved.outputs.values(), og.grad(saved["result1"], saved["pos"])])
    forces = og.grad(g["energy"], g["pos"])
    direct = export([g["energy"], forces, og.grad(forces, g["pos"])])
    assert len(model.graph.node) <= 1.025 * len(direct.graph.node)
