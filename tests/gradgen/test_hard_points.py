"""Derivatives at zeros, at ties, where a step overflows, and beside untaken branches."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import export, run

INF, NAN = np.inf, np.nan

# A function, a point, and the gradient of the sum of the order before, for each order.
POINTS = {
    "square": (lambda x: x**2, [0], [0], [2], [0], [0]),
    "cube": (lambda x: x**3, [0, -1], [0, 3], [0, -6], [6, 6], [0, 0]),
    "power_12": (lambda x: x**12, [0], [0], [0], [0]),
    "power_0": (lambda x: x**0, [0], [0], [0]),
    "power_2.5": (lambda x: x**2.5, [0], [0], [0]),
    "exponents": (lambda x: x ** np.arange(4), [0] * 4, [0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 6]),
    "base_0": (lambda x: 0**x, [2], [0], [0]),
    "base_and_exponent": (lambda x: x[0] ** x[1], [0, 3], [0, 0], [0, 0]),
    "prod_one_zero": (og.prod, [0, 2, 3], [6, 0, 0], [5, 3, 2], [2, 2, 2]),
    "prod_two_zeros": (og.prod, [0, 0, 3], [0, 0, 0], [3, 3, 0], [2, 2, 2]),
    "cumprod": (og.cumprod, [2, 0, 3], [1, 8, 0], [4, 6, 2]),
    "scatter_product": (
        lambda x: og.op("ScatterElements", x[:1], [0, -1], x[1:], reduction="mul"),
        *([2, 0, 3], [0, 6, 0], [3, 5, 2]),
    ),
    "norm": (og.norm, [0, 0], [0, 0], [NAN, NAN]),
    "std": (og.std, [1, 1], [0, 0], [NAN, NAN]),
    "log1p": (og.log1p, [0, 1e-12], [1, 1], [-1, -1], [2, 2]),
    "expm1": (og.expm1, [0, 1e-12, -200], [1, 1, 0], [1, 1, 0], [1, 1, 0]),
    "odd_at_0": (lambda x: og.arcsinh(x) + og.arctanh(x) + og.arctan(x), [0], [3], [0], [-1]),
    "relu": (og.relu, [0, 1, -1], [0, 1, 0], [0, 0, 0]),
    "abs": (og.abs, [0, 1, -1], [0, 1, -1], [0, 0, 0]),
    "leaky_relu": (lambda x: og.leaky_relu(x, 0.25), [0], [0.25]),
    "hardswish": (og.hardswish, [-3, 3], [0, 1]),
    "clip": (lambda x: og.clip(x, -1, 1), [-1, 0, 1], [0, 1, 0]),
    "max": (og.max, [2, 2, 1, 2], [1 / 3, 1 / 3, 0, 1 / 3]),
    "max_of_infinities": (og.max, [-INF, -INF], [0.5, 0.5]),
    "maximum": (lambda x: og.maximum(x[0], x[1]) + og.fmin(x[2], x[3]), [1] * 4, [0.5] * 4),
    "maximum_with_itself": (lambda x: og.maximum(x, x), [1], [1]),
    "fmax_nan": (lambda x: og.fmax(x[:2], x[2:]), [NAN, 1, 2, NAN], [0, 1, 1, 0]),
    "scatter_max": (
        lambda x: og.op("ScatterElements", x[:1], [0, 0], x[1:], reduction="max"),
        *([2, 1, 2], [0.5, 0, 0.5]),
    ),
    "sort": (lambda x: og.sort(x) * np.arange(3), [1, 1, 0], [1, 2, 0]),
    "topk": (lambda x: og.topk(x, 1)[0], [1, 1], [1, 0]),
    "logaddexp_tie": (lambda x: og.logaddexp(x, 0), [0], [0.5], [0.25], [0], [-0.125]),
    "sigmoid": (og.sigmoid, [-1e4, 1e4, -INF, INF], *[[0] * 4] * 3),
    "tanh": (og.tanh, [-1e4, 1e4, -INF, INF], *[[0] * 4] * 3),
    "erf": (og.erf, [-1e30, 1e4], *[[0, 0]] * 3),
    "arctan": (og.arctan, [-1e30, 1e30], *[[0, 0]] * 2),
    "softplus": (og.softplus, [-1e4, 0, 1e4], [0, 0.5, 1], [0, 0.25, 0], [0, 0, 0]),
    **{
        f.__name__: (f, [-1e4, 1e4, -1e30, 1e30], [0, 1, 0, 1], [0] * 4)
        for f in (og.silu, og.elu, og.gelu, og.hardswish)
    },
    "gelu_tanh": (lambda x: og.gelu(x, True), [-1e30, 1e30], [0, 1], [0, 0]),
    "logsumexp": (og.logsumexp, [1e4, 1e4, -INF, 0], [0.5, 0.5, 0, 0], [0] * 4),
    "logcumsumexp": (og.logcumsumexp, [-1e4, 1e4, 1e4, -INF], [1, 2, 1, 0], [0] * 4),
    "logcumsumexp_from_-inf": (
        lambda x: og.logcumsumexp(x)[2],
        [-INF, -INF, 1],
        [0, 0, 1],
        [0] * 3,
    ),
    "softmax": (lambda x: og.softmax(x)[0], [1e4, 1e4, -INF], [0.25, -0.25, 0], [0] * 3),
    "softmax_masked_row": (
        lambda x: (lambda y: og.where(og.isnan(y), 0, y))(og.softmax(x.reshape(2, 2)))[:, 0],
        *([-INF, -INF, 1, 1], [0, 0, 0.25, -0.25], [0] * 4, [0] * 4),
    ),
    "log_softmax": (lambda x: og.log_softmax(x)[0], [-1e4, 1e4, -INF], [1, -1, 0], [0] * 3),
    "layer_norm": (lambda x: og.layer_norm(x, epsilon=0.25)[0], [3, 3], [1, -1], [0, 0]),
    "untaken_sqrt": (
        lambda x: og.where(x > 0, og.sqrt(x), 0),
        *([-1, 0, 4], [0, 0, 1 / 4], [0, 0, -1 / 32], [0, 0, 3 / 256]),
    ),
    "untaken_x_log_x": (
        lambda x: og.where(x > 0, x * og.log(x), 0),
        *([-1, 0, 1], [0, 0, 1], [0, 0, 1], [0, 0, -1]),
    ),
    "untaken_quotient": (lambda x: og.where(x == 0, 1, og.tan(x) / x), [0], [0], [0], [0]),
    "sinc": (lambda x: og.where(x == 0, 1, og.sin(x) / x), [0], [0], [-1 / 3], [0]),
    "untaken_overflow": (lambda x: og.where(x < 0, og.exp(x), x), [1e4], [1], [0], [0]),
    "untaken_nested": (
        lambda x: og.where(x > 1, og.log(x - 1), og.where(x < -1, og.sqrt(-x), x)),
        *([2, -4, 0], [1, -1 / 4, 1], [-1, -1 / 32, 0]),
    ),
    "unread_sign": (lambda x: og.abs(og.sqrt(x[:2]) + x[2])[0], [4, -1, 1], [0.25, 0, 1]),
    "untaken_before_sqrt": (lambda x: og.sqrt(og.relu(x)), [-1, 0], [0, 0], [0, 0]),
    "untaken_before_log": (lambda x: og.log(og.maximum(x, 1)), [0, 2], [0, 0.5], [0, -0.25]),
    "untaken_by_clip": (lambda x: og.clip(og.log(x), -5, 5), [0, 1], [0, 1], [0, -1]),
    "untaken_by_maximum": (lambda x: og.maximum(og.log(x), -5), [0, 1], [0, 1], [0, -1]),
    "untaken_by_max": (lambda x: og.max(og.log(x)), [0, 1], [0, 1], [0, -1]),
}


@pytest.mark.parametrize(
    ("dtype", "dynamic", "reload"),
    [
        ("float32", False, True),
        pytest.param("float32", True, False, marks=pytest.mark.sweep),
        pytest.param("float64", True, True, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("name", POINTS)
def test_derivatives_at_a_hard_point(name, dtype, dynamic, reload, provider):
    function, point, *expected = POINTS[name]
    x = og.Graph().input("x", dtype, [None if dynamic else len(point)])
    y = function(x)
    for order, wanted in enumerate(expected, 1):
        if reload:
            g = og.load(export([y], [x]))
            x, y = g["x"], g["result0"]
        y = og.grad(y, x)
        actual = run(y, {"x": np.array(point, dtype)}, provider)
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-6, err_msg=f"order {order}")


def test_det_of_a_singular_matrix(provider):
    x = og.Graph().input("x", "float32", ["n", "n"])
    first = og.grad(og.det(x), x)
    actual = run([first, og.grad(first[0, 0], x)], {"x": np.zeros((2, 2), np.float32)}, provider)
    np.testing.assert_array_equal(actual, [np.zeros((2, 2)), [[0, 0], [0, 1]]])
