"""Python numbers take the dtype of what they meet, with all their digits."""

import math
from collections import namedtuple

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, export, run

V = np.array([0.1, -0.7, 1.3])
State = namedtuple("State", "x t")


def _clock(x):
    return og.scan(lambda s, _: (State(s.x + og.sin(s.t), s.t + 0.1), None), State(x, 0), length=3)


_product = og.custom_gradient(lambda a, b: ({"y": a * b}, lambda ct: (ct * b, None)))

CASES = {
    "log": (lambda x: x + og.log(2 * math.pi), V + math.log(2 * math.pi)),
    "formula by dtype": (lambda x: x * og.erfc(og.sqrt(2)), V * math.erfc(math.sqrt(2))),
    "size": (lambda x: x / og.sqrt(x.shape[0]) + 0.1 * x.shape[0], V / math.sqrt(3) + 0.3),
    "size divided": (lambda x: x * (1 / x.shape[0]) * x.shape[0] ** 0.5, V / 3 * 3**0.5),
    "mask": (lambda x: (x > 0) * 0.1 + x, (V > 0) * 0.1 + V),
    "choice": (lambda x: og.where(x > 0, 0.1, 0.3) * x, np.where(V > 0, 0.1, 0.3) * V),
    "creation": (lambda x: (og.eye(3) / 3 + og.linspace(0, 1, 3) / 7) @ x, V / 3 + 0.95 / 7),
    "integers": (lambda x: og.arange(3) / 3 * x + og.arange(3) * x, np.arange(3) * 4 / 3 * V),
    "nested list": (lambda x: og.constant([[0.1], [0.2], [0.3]])[:, 0] * x, [0.1, 0.2, 0.3] * V),
    "sum from 0": (lambda x: og.scan(lambda s, e: (s + e, None), 0, x)[0], V.sum()),
    "clock": (lambda x: _clock(x)[0].x, V + math.sin(0.1) + math.sin(0.2)),
    "loop of numbers": (
        lambda x: x * og.scan(lambda s, _: (s / 3, s), 1.0, length=3)[1],
        V / [1, 3, 9],
    ),
    "rows": (lambda x: og.scan(lambda s, t: (s * t, None), x, og.ones(2) / 3)[0], V / 9),
    "while": (lambda x: og.while_loop(lambda t: t < 1, lambda t: t + 3 * x[0], 0.0), 1.2),
    "one branch": (lambda x: og.cond(x[1] > 0, lambda: x[0], lambda: 0.3), 0.3),
    "both branches": (lambda x: x * og.cond(x[1] > 0, lambda: 1, lambda: og.sqrt(2)), V * 2**0.5),
    "vmap": (lambda x: og.vmap(og.sqrt)(og.arange(3) + 0.1) * x, np.sqrt([0.1, 1.1, 2.1]) * V),
    "op": (lambda x: og.op("Mul", x, og.sqrt(2)), V * 2**0.5),
    "custom": (lambda x: _product(x, og.sqrt(2))["y"], V * 2**0.5),
    "grad of numbers": (lambda x: x * og.grad(og.grad(og.sin))(0.3), V * -math.sin(0.3)),
    "grad at a number": (lambda x: og.grad(lambda a: og.sin(a * x))(0.3), V @ np.cos(0.3 * V)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 2e-6)])
def test_numbers_follow_the_tensor(dtype, tolerance):
    x = og.Graph().input("x", dtype, ["n"])
    results = [build(x) for build, _ in CASES.values()]
    for name, found in zip(CASES, run(results, {"x": V.astype(dtype)}), strict=True):
        assert found.dtype == dtype, name
        np.testing.assert_allclose(found, CASES[name][1], tolerance, err_msg=name)


def test_a_float32_file_holds_no_float64():
    x = og.Graph().input("x", "float32", ["n"])
    model = export([build(x) for build, _ in CASES.values()])
    assert "data_type: 11" not in str(model) and "elem_type: 11" not in str(model)


def test_dtypes():
    g = og.Graph()
    half, single, double = (g.input(f"x{n}", f"float{n}", []) for n in (16, 32, 64))
    assert (half * og.sqrt(2.0)).dtype == "float16"
    assert (single * double).dtype == "float64"
    assert og.sqrt(2.0).dtype == og.zeros(2).dtype == (og.arange(2) * 2.0).dtype == "float32"
    # A dtype that was typed stays, and so does its rounding.
    typed = og.full([], 0.1, "float32") * double
    assert run(typed, {"x64": 1.0}) == np.float32(0.1) != np.float64(0.1)


def test_a_weak_tensor_as_the_variable():
    g = og.Graph()
    a, b, t = g.input("a", "float64", []), g.input("b", "float32", []), og.linspace(0, 1, 4)
    y = og.sin(t) * a
    assert_close(run(og.grad(y, t), {"a": 2.0}), 2 * np.cos(np.linspace(0, 1, 4)), 1e-14)
    with pytest.raises(og.DTypeError, match="Give it a dtype"):
        og.substitute(y, {t: t + 1})
    with pytest.raises(og.DTypeError, match="Give it a dtype"):
        og.grad(y + t * b, t)
