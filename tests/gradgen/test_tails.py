"""Where a function saturates, its derivatives in float32 keep their relative accuracy."""

import math

import numpy as np
import pytest

import onnxgrad as og
from support import taylor
from support.running import export, run
from support.spellings import FAR, TAILS, normal_distribution


def reloaded(y, x):
    g = og.load(export([y], [x]))
    return g["result0"], g["x"]


def along_ones(y, x):
    return og.jvp(y, x, 1)


@pytest.mark.parametrize("name", TAILS)
def test_slopes_in_the_tails(name, provider):
    function, reference, points = TAILS[name]
    feeds = {"x": np.float32(points)}
    series = taylor.Space(1, 3).constant(feeds["x"])
    series.coefficients[:, 1] = 1
    wanted = reference(series).coefficients * [1, 1, 2, 6]
    x = og.Graph().input("x", "float32", ["n"])
    y = function(x)
    forward, reverse = along_ones(y, x), og.grad(y, x)
    second = along_ones(reverse, x)
    found = [
        (1, forward),
        (1, reverse),
        (1, og.grad(*reloaded(y, x))),
        (2, second),
        (2, og.grad(reverse, x)),
        (2, og.grad(*reloaded(reverse, x))),
        (2, og.laplacian(y, x)),
        (3, og.grad(second, x)),
    ]
    for i, (order, tensor) in enumerate(found):
        actual = run(tensor, feeds, provider)
        np.testing.assert_allclose(actual, wanted[:, order], 1e-4, 1e-37, err_msg=f"route {i}")


def test_the_normal_distribution_keeps_its_tail_under_a_logarithm(provider):
    x, at = og.Graph().input("x", "float32", [3]), np.float32([-2, -5, -11])
    dx = og.grad(og.log((1 + og.erf(x * math.sqrt(0.5))) * 0.5), x)
    wanted = taylor.log(normal_distribution(taylor.Space(3, 1).variables(at)))
    np.testing.assert_allclose(
        run(dx, {"x": at}, provider), wanted.coefficients[:, 1:].sum(1), 2.5e-3
    )


def test_values_stay_as_the_model_computes_them(provider):
    x, feeds = og.Graph().input("x", "float32", ["n"]), {"x": np.float32(FAR)}
    ys = [og.sigmoid(x), og.log(og.sigmoid(x)), x * (1 + og.erf(x)), 1 + og.tanh(x)]
    together = run([*ys, og.grad(ys, x)], feeds, provider, optimize=False)
    np.testing.assert_array_equal(together[:-1], run(ys, feeds, provider, optimize=False))


def test_a_replaced_gate_is_read_in_place_of_the_accurate_one(provider):
    g = og.Graph()
    x, w = g.input("x", "float32", []), g.input("w", "float32", [])
    gate = og.sigmoid(x)
    slopes = [og.grad(y, [w, x])[0] for y in (gate * w, (1 - gate) * w)]
    feeds = {"x": np.float32(30), "w": np.float32(1)}
    np.testing.assert_allclose(run(slopes, feeds, provider), [1, math.exp(-30)], 1e-5)
    assert run(og.substitute(slopes, {gate: 0.25}), feeds, provider) == [0.25, 0.75]
    assert run([og.grad(slope, gate) for slope in slopes], feeds, provider) == [1, -1]


def test_a_step_that_a_derivative_went_around_is_refused(provider):
    x = og.Graph().input("x", "float32", [])
    p = og.sigmoid(x)
    y = og.log(p)
    with pytest.raises(og.Error, match=r"ends in Log.*Include the value in that earlier call"):
        og.grad(og.grad(y, x), p)
    with pytest.raises(og.Error, match="cannot be replaced"):
        og.substitute(og.jvp(y, x, 1), {p: 0.5})
    mixed = og.grad(og.grad(y, [x, p])[0], p)
    np.testing.assert_allclose(run(mixed, {"x": np.float32(0)}, provider), -1, 1e-6)
