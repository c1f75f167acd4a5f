"""custom_root has the derivatives of the closed form, whatever the solver."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, assert_close_overall, export, run

A = np.array([1.0, 1.000001, 4.0])


def bisection(f, start):
    def halve(bounds, _):
        middle = (bounds[0] + bounds[1]) / 2
        is_low = f(middle) < 0
        return (og.where(is_low, middle, bounds[0]), og.where(is_low, bounds[1], middle)), None

    return og.scan(halve, (start * 0, start + 10), length=60)[0][0]


def newton(f, start):
    return og.while_loop(lambda x: abs(f(x)) > 1e-14, lambda x: x - f(x) / og.grad(f)(x), start)


def square_root(a, solve=bisection, start=None):
    return og.custom_root(lambda x: x * x - a, a if start is None else start, solve)


def cubic_system(a):
    """The root of a, with a[0] mixed into every equation and a structure of unknowns."""

    def f(x):
        return [x["all"] ** 2 - a + (x["first"] - x["all"][0]), x["first"] ** 2 - a[0]]

    return og.custom_root(f, None, lambda f, _: {"all": og.sqrt(a), "first": og.sqrt(a[0])})["all"]


WAYS = {
    "elementwise": square_root,
    "vmap": og.vmap(lambda a: square_root(a, newton, 1.0)),
    "system": cubic_system,
    "systems": lambda a: og.vmap(cubic_system)(og.stack([a * 2, a]))[1],
    "nested": lambda a: og.custom_root(lambda x: square_root(x**4) - a, a, lambda f, _: og.sqrt(a)),
    "loop": lambda a: og.scan(lambda s, _: (square_root(s), None), a * a, length=2)[0],
    "loaded": lambda a: og.load(export([square_root(a)]))(a)["result0"],
    "loaded system": lambda a: og.load(export([cubic_system(a)]))(a)["result0"],
}


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(w, marks=[pytest.mark.sweep] * (w in ("nested", "systems", "system")))
        for w in WAYS
    ],
)
def test_three_orders(way, provider):
    a = og.Graph().input("a", "float64", ["n"])
    ys = [WAYS[way](a)]
    ys.append(og.grad(ys[-1], a))
    ys.append(og.jvp(ys[-1], a, 1))
    ys.append(og.grad(ys[-1], a))
    expected = [A**0.5, A**-0.5 / 2, -(A**-1.5) / 4, 3 * A**-2.5 / 8]
    assert_close_overall(run(ys, {"a": A}, provider), expected, 1e-12)


def test_mixed_derivatives_in_a_laplacian_and_in_a_saved_gradient():
    a = og.Graph().input("a", "float64", [])
    x = og.custom_root(lambda x: x * a**2 - 1, 1.0, bisection)
    saved = og.load(export([og.grad(x, a)]))(a)["result0"]
    assert_close(run([og.laplacian(x, a), og.grad(saved, a)], {"a": 2.0}), [6 / 16] * 2, 1e-13)


def test_items_may_share_a_constant_solution():
    a = og.Graph().input("a", "float64", ["n"])
    x = og.vmap(lambda a: og.custom_root(lambda x: x**3 + x - og.sin(a), 0.0, lambda f, x: x))(a)
    loaded = og.load(export([x]))(a)["result0"]
    assert_close(run(og.grad(x + loaded, a), {"a": [0, np.pi]}), [2, -2], 1e-14)


def test_mistakes():
    a = og.Graph().input("a", "float32", [3])
    with pytest.raises(og.ShapeError, match="3 numbers to 1"):
        og.custom_root(og.sum, a, lambda f, x: x)
    with pytest.raises(og.NotDifferentiableError, match="its argument"):
        og.custom_root(lambda x: og.floor(x) - a, a, lambda f, x: x)
