"""og.substitute against the same program written out with NumPy."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxgrad as og
from support.running import assert_close, export, op_types, run, run_model

X = np.array([0.5, -1.0, 2.0])
Z = np.array([3.0, 0.25, -0.5])


@pytest.fixture
def g():
    graph = og.Graph()
    graph.input("x", "float64", ["n"]), graph.input("z", "float64", ["n"])
    graph.weight("w", np.float64(1.5))
    return graph


def test_an_input_a_weight_and_an_intermediate_value(g):
    x, z, w = g["x"], g["z"], g["w"]
    h = og.sin(x)
    y = w * h + x
    found = [og.substitute(y, pair) for pair in ({x: z}, {w: 4.0}, {h: z * z}, {h: 2})]
    expected = [1.5 * np.sin(Z) + Z, 4 * np.sin(X) + X, 1.5 * Z * Z + X, 3 + X, 1.5 * np.sin(X) + X]
    for actual, reference in zip(run([*found, y], {"x": X, "z": Z}), expected, strict=True):
        assert_close(actual, reference, 1e-14)


def test_the_result_has_the_structure_of_y(g):
    x, z = g["x"], g["z"]
    found = og.substitute({"a": x + 1, "b": x * 2}, {x: z})
    assert list(found) == ["a", "b"]
    assert_close(run(og.substitute([found["b"]], {z: x + z}), {"x": X, "z": Z})[0], 2 * (X + Z), 0)


def test_replacements_happen_at_once(g):
    x, z = g["x"], g["z"]
    assert_close(run(og.substitute(x - 2 * z, {x: z, z: x}), {"x": X, "z": Z}), Z - 2 * X, 0)


def test_a_new_value_may_read_the_old_one_after_the_replacements_upstream(g):
    x = g["x"]
    h = og.sin(x)
    k = h * h
    y = og.substitute(k + h, {x: 2 * x, h: h + 1, k: 3 * k})
    moved = np.sin(2 * X) + 1
    assert_close(run(y, {"x": X}), 3 * moved**2 + moved, 1e-14)


def test_through_branches_and_loops(g):
    x, z, w = g["x"], g["z"], g["w"]
    h = og.tanh(x)
    branched = og.cond(og.sum(x) > 0, lambda: h * w, lambda: h - w)
    last, _ = og.scan(lambda total, item: (total * w + item * og.sum(h), total), w, x)
    results = og.substitute([branched, last], {h: z, w: w * 2})
    for sign in (1, -1):
        total = 3.0
        for item in sign * X:
            total = total * 3 + item * Z.sum()
        actual = run(results, {"x": sign * X, "z": Z})
        assert_close(actual[0], Z * 3 if sign > 0 else Z - 3, 1e-14)
        assert_close(actual[1], total, 1e-14)


def test_a_fused_kernel_stays_and_differentiates():
    g = og.Graph()
    x, z = g.input("x", "float32", ["n", 3]), g.input("z", "float32", ["m", 3])
    y = og.substitute(og.op("LayerNormalization", x, np.ones(3, "float32")), {x: z * z})
    assert "LayerNormalization" in op_types(export([y]))
    direct = og.op("LayerNormalization", z * z, np.ones(3, "float32"))
    feeds = {"z": np.float32([X, Z])}
    assert_close(*run([og.grad(each[:, 0], z) for each in (y, direct)], feeds), 1e-6)


def test_the_new_value_brings_its_own_sizes(g):
    x, other = g["x"], g.input("other", "float64", ["m"])
    y = og.substitute(og.reshape(og.concatenate([x, x]), [2, x.shape[0]]) / x.shape[0], {x: other})
    assert y.shape == (2, other.shape[0])
    assert_close(run(y, {"other": X[:2]}), [X[:2] / 2] * 2, 0)


def test_a_derivative_is_substituted_like_any_tensor(g):
    x, z = g["x"], g["z"]
    slope = og.substitute(og.grad(og.exp(x) * x, x), {x: z * z})
    assert_close(run(og.grad(slope, z), {"z": Z}), np.exp(Z * Z) * (Z * Z + 2) * 2 * Z, 1e-14)


def test_what_does_not_fit_is_refused(g):
    x = g["x"]
    fixed, k = g.input("fixed", "float64", [6]), g.weight("k", np.array([2, 3]))
    with pytest.raises(og.DTypeError, match="astype"):
        og.substitute(x + 1, {x: x.astype("float32")})
    with pytest.raises(og.ShapeError):
        og.substitute(x + 1, {x: x[None]})
    with pytest.raises(og.ShapeError):
        og.substitute(fixed + 1, {fixed: fixed[:5]})
    with pytest.raises(og.DTypeError, match=r"g\[name\]"):
        og.substitute(x + 1, {"x": x})
    with pytest.raises(og.Error, match="sets a shape"):
        og.substitute(og.reshape(fixed, k), {k: np.array([3, 2])})


def test_building_a_tensor_does_not_change_its_operands():
    g = og.Graph()
    x, k = g.input("x", "float32", [6]), g.weight("k", np.array([2, 3]))
    og.reshape(x, k)
    session = og.Session(og.to_onnx({"y": x * og.sum(k).astype("float32")}, inputs=[x, k]))
    assert session.run({"x": np.ones(6), "k": [4, 5]})["y"].tolist() == [9] * 6


@pytest.mark.parametrize("value", [0, 1, -1, 2, 20, np.inf])
def test_no_value_rests_on_the_stored_value_of_a_float_weight(value):
    def exported(stored):
        g = og.Graph()
        x, w = g.input("x", "float32", ["n"]), g.weight("w", np.float32(stored))
        y = (
            og.where(x > w, x, og.softplus(x)) * w
            + x**w
            + og.clip(x, w, 30) / w
            + og.sqrt(x * x + w)
        )
        model = export([y, og.grad(y, x)])
        (weight,) = (each for each in model.graph.initializer if each.name == "w")
        weight.CopyFrom(numpy_helper.from_array(np.float32(0.37), "w"))
        return run_model(model, {"x": np.float32([0.125, 0.5, 3, 40])})

    np.testing.assert_allclose(exported(value), exported(0.37), 1e-6, equal_nan=False)
