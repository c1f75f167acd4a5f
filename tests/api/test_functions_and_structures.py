"""Derivatives of functions, nested structures, and Tensors that convert to numbers."""

import math
import pickle
from collections import namedtuple

import numpy as np
import pytest
import scipy.integrate

import onnxgrad as og
from support.running import assert_close, run

Pair = namedtuple("Pair", "a b")


def numbers(tree):
    if isinstance(tree, dict):
        return {key: numbers(each) for key, each in tree.items()}
    return tuple(map(numbers, tree)) if isinstance(tree, tuple | list) else tree.tolist()


def test_derivatives_keep_the_structure():
    x = {"pair": Pair(og.constant(2.0), og.constant(3.0)), "none": None, "c": [og.constant(5.0)]}
    a, b, c = *x["pair"], *x["c"]
    y = {"p": a * b, "q": (b * c * c,)}
    gradient = og.grad(y, x, {"q": (1,), "p": 10})
    assert type(gradient["pair"]) is Pair and gradient.pop("none") is None
    assert numbers(gradient) == {"pair": (30, 45), "c": (30,)}
    tangent = {"c": [1], "none": None, "pair": (0, 1)}
    assert numbers(og.jvp(y, x, tangent)) == {"p": 2, "q": (55,)}
    assert numbers(og.hvp(y, x, tangent)["c"]) == (16,)
    assert numbers(og.jacobian(y, x["pair"])) == {"p": (3, 2), "q": ((0, 25),)}
    assert numbers(og.laplacian(y["q"], {"c": c})) == ({"c": 6},)
    assert og.sparse_jacobian({"y": a * b}, Pair(a, b))["y"].b.values.tolist() == [2]
    with pytest.raises(og.ShapeError, match="same structure"):
        og.jvp(y, x, {"pair": (0, 1)})


def test_functions_as_in_jax():
    def f(p, scale, power=2):
        return p["u"] ** power * p["v"] * scale

    p = {"u": 3.0, "v": np.float64(5)}
    assert numbers(og.grad(f, (0, 1))(p, 1, power=3)) == ({"u": 135, "v": 27}, 135)
    assert numbers(og.hessian(f)(p, 1)) == {"u": {"u": 10, "v": 6}, "v": {"u": 6, "v": 0}}
    assert numbers(og.jvp(f, (p, 1.0), ({"u": 1, "v": 0}, 1))) == (45, 75)
    assert numbers(og.value_and_grad(lambda x: (x * x, x + 1), has_aux=True)(3.0)) == ((9, 4), 6)
    assert og.laplacian(lambda x: x @ x)(np.ones(3)).item() == 6
    assert og.jacobian(lambda s, x: s * x, 1, mode="forward")(2, np.ones(2)).tolist() == [
        [2, 0],
        [0, 2],
    ]
    with pytest.raises(og.DTypeError, match="by position"):
        og.grad(f, 1)(p, scale=1.0)


def test_an_argument_is_told_from_the_same_tensor_in_a_closure():
    x = og.Graph().input("x", "float64", [])
    inner = og.grad(lambda y: x * y**2)(x)
    assert run([inner, og.grad(inner, x)], {"x": 3.0}) == [18, 12]


def test_loops_and_branches_keep_the_structure():
    g = og.Graph()
    x = g.input("x", "float64", ["n"])

    def step(s, row):
        # The keys come back in another order.
        return {"b": Pair(s["b"].b, s["b"].a + row["x"]), "a": s["a"] + 1}, {"y": s["b"].a}

    last, rows = og.scan(step, {"a": 0, "b": Pair(1.0, 2.0)}, {"x": x}, reverse=True)
    chosen = og.cond(x[0] > 0, lambda: {"p": x, "q": 1}, lambda: {"q": 2, "p": -x})
    found = run([last["a"], *last["b"], rows["y"], chosen["q"]], {"x": [-10.0, 20]})
    assert [each.tolist() for each in found] == [2, 21, -8, [2, 1], 2]
    session = pickle.loads(pickle.dumps(og.Session(og.grad(x * x, {"x": x}))))
    assert session.run({"x": [1, 2]})["x"].tolist() == [2, 4]
    assert session.run_on_device({"x": [1, 2]})["x"].numpy().tolist() == [2, 4]


def test_what_depends_on_no_input_converts():
    g = og.Graph()
    w = g.weight("w", np.array([[2.0, 1], [1, 3]]))
    np.asarray(w)[0] = 0
    assert_close(np.asarray(og.linalg.inv(w)), np.array([[3, -1], [-1, 2]]) / 5, 1e-14)
    assert (float(w[0, 0]), int(og.argmax(w)), bool(w.sum() > 6)) == (2, 3, True)
    assert og.grad(og.stack([[w[0, 0], 1.0], [w[0, 0], w[1, 1]]]), w).tolist() == [[2, 0], [0, 1]]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda x: bool(x > 0), "input 'x'.*og.where or og.cond"),
        (lambda x: math.sin(x), "input 'x'.*og.where or og.cond"),
        (lambda x: np.array([x, x]), "np.stack"),
        (lambda x: og.grad(math.sin)(1.0), "being differentiated"),
        (lambda x: og.scan(lambda s, _: (float(s), None), 0.0, length=1), "state of a loop"),
        (lambda x: float(og.op("RandomNormal", shape=[1])), "random"),
    ],
)
def test_other_conversions_are_refused(attempt, cause):
    with pytest.raises(og.DTypeError, match=cause):
        attempt(og.Graph().input("x", "float32", []))


def test_a_weight_does_not_lose_its_derivative_unnoticed():
    w = og.Graph().weight("w", np.array([1.0, 2.0]))
    with pytest.raises(og.DTypeError, match="SciPy"):
        scipy.integrate.simpson(w * w)
    with pytest.warns(og.DerivativeWarning, match="converted to numbers"):
        og.grad(w * math.exp(w[0]), w)


def test_the_parity_of_a_dynamic_size_is_not_guessed():
    n = og.Graph().input("x", "float32", ["n"]).shape[0]
    with pytest.raises(og.ShapeError, match="run time"):
        assert n % 2 == 0


def test_check_export_and_explain_take_structures():
    x = og.Graph().input("x", "float64", [2])
    shares = og.explain.integrated_gradients(x @ x, {"x": x}, baseline={"x": [0, 1]})
    model = og.to_onnx({"share": shares["x"]}, inputs={"all": Pair(x, None)})
    assert_close(og.Session(model).run({"x": [3, 1]})["share"], [9, 0], 1e-9)
    assert og.check({"y": og.sin(x)}, {"x": (x,)})
