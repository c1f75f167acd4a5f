"""`onnxgrad casadi` with CasADi itself, against the same function in CasADi's own expressions."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxgrad as og
from support.files import cli, parse

pytestmark = pytest.mark.peers


@pytest.fixture
def ca(tmp_path, monkeypatch):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.[!_]*")
    monkeypatch.setenv("CASADI_ONNXRUNTIME_LIB", str(library))
    monkeypatch.chdir(tmp_path)
    import casadi

    return casadi


def builder(ca, options=""):
    status, _, err = cli("casadi", "f.onnx", *options.split())
    assert (status, err) == (0, "")
    return ca.GraphBuilder("f.onnx")


def assert_same_derivatives(ca, ours, theirs):
    """Each file, with several directions, and the Hessian that CasADi builds from them."""
    rng = np.random.default_rng(0)

    def lagrangian_hessian(f):
        xs = [ca.MX.sym(f"x{i}", *theirs.size_in(i)) for i in range(theirs.n_in())]
        total = sum(ca.sum1(ca.vec(ca.sin(y))) for y in f.call(xs))
        return ca.Function("h", xs, ca.hessian(total, ca.vvcat(xs)))

    for derive in (
        lambda f: f,
        lambda f: f.jacobian(),
        lambda f: f.forward(1),
        lambda f: f.forward(3),
        lambda f: f.reverse(2),
        lambda f: f.reverse(2).forward(3),
        lambda f: f.forward(3).reverse(2),
        lagrangian_hessian,
    ):
        actual, expected = derive(ours), derive(theirs)
        values = [rng.normal(size=expected.size_in(i)) for i in range(expected.n_in())]
        for a, b in zip(actual.call(values), expected.call(values), strict=True):
            np.testing.assert_allclose(a.full(), b.full(), 1e-10, 1e-12, err_msg=actual.name())


def save_several():
    g = og.Graph()
    a, v = g.input("a", "float64", ["rows", 3]), g.input("v", "float64", [3])
    t, s = g.input("t", "float64", [2, 1, 2]), g.input("s", "float64", [])
    m = og.tanh(a * v) * s
    cube = (og.sin(t) * t[::-1]) * og.sum(a * a)
    og.save({"m": m, "cube": cube, "total": og.sum(m) * s}, "f.onnx")


def several(ca, rows, fixed=None):
    a, v, t, s = ca.MX.sym("a", rows, 3), ca.MX.sym("v", 3), ca.MX.sym("t", 4), ca.MX.sym("s")
    factors = a if fixed is None else ca.DM.ones(rows, 3) * fixed
    m = ca.tanh(factors * ca.repmat(v.T, rows, 1)) * s
    cube = ca.sin(t) * t[[2, 3, 0, 1]] * ca.sumsqr(factors)
    inputs = [a, v, t, s] if fixed is None else [v, t, s]
    return ca.Function("f", inputs, [m, cube, ca.sum1(ca.sum2(m)) * s])


@pytest.mark.parametrize("rows", [1, 2])
def test_inputs_and_outputs_of_every_rank_with_a_dynamic_size(ca, rows):
    save_several()
    model = builder(ca)
    model.bind_dim("rows", rows)
    assert_same_derivatives(ca, model.create("f"), several(ca, rows))


def test_an_input_that_is_set(ca):
    save_several()
    model = builder(ca, "--wrt v --wrt t --wrt s")
    model.bind_dim("rows", 2)
    model.set("a", [0.5] * 6)
    assert_same_derivatives(ca, model.create("f"), several(ca, 2, 0.5))


def test_some_of_the_outputs(ca):
    save_several()
    model = builder(ca, "--of total")
    model.bind_dim("rows", 2)
    whole = several(ca, 2)
    ours = model.create("f", model.name_in(), ["total"])
    assert_same_derivatives(ca, ours, whole.slice("f", [0, 1, 2, 3], [2]))


@pytest.mark.parametrize(("declared", "size"), [("2, c", (2, 3)), ("c, 2, 2", (12, 1))])
def test_dynamic_columns_and_higher_ranks(ca, declared, size):
    text = f"g (double[{declared}] x) => (double[{declared}] y) {{ y = Sin(x) }}"
    onnx.save(parse(text), "f.onnx")
    model, x = builder(ca), ca.MX.sym("x", *size)
    model.bind_dim("c", 3)
    assert_same_derivatives(ca, model.create("f"), ca.Function("f", [x], [ca.sin(x)]))


def test_one_name_on_the_sizes_of_inputs_that_never_meet(ca):
    text = """g (double[n] a, double[n] b) => (double[n] y, double[n] z)
        { y = Sin(a)  z = Exp(b) }"""
    onnx.save(parse(text), "f.onnx")
    model, a, b = builder(ca), ca.MX.sym("a", 3), ca.MX.sym("b", 3)
    model.bind_dim("n", 3)
    assert_same_derivatives(ca, model.create("f"), ca.Function("f", [a, b], [ca.sin(a), ca.exp(b)]))


def test_integer_inputs_and_outputs(ca):
    text = """g (float[3] x, int64[1] i) => (float[1] y, int64[1] best)
        { h = Gather(x, i)  y = Mul(h, h)  best = ArgMax(x) }"""
    onnx.save(parse(text), "f.onnx")
    x = ca.MX.sym("x", 3)
    y, _ = builder(ca).create("f")(x, 1)
    hessian, gradient = ca.Function("h", [x], ca.hessian(y, x))([1, 2, 3])
    assert gradient.full().ravel().tolist() == [0, 4, 0]
    assert hessian.full().tolist() == np.diag([0, 2, 0]).tolist()
    assert ca.Function("j", [x], [ca.jacobian(y, x)])([1, 2, 3]).full().tolist() == [[0, 4, 0]]


@pytest.mark.parametrize("solver", ["collocation", "newton"])
def test_a_hessian_through_an_implicit_solver(ca, solver):
    w, x, p = np.random.default_rng(0).normal(size=(3, 3)), ca.MX.sym("x", 3), ca.MX.sym("p", 3)
    g = og.Graph()
    og.save({"y": og.tanh(g.weight("w", w) @ g.input("x", "float64", [3]))}, "f.onnx")

    def hessian(rate):
        if solver == "collocation":
            end = ca.integrator("step", solver, {"x": x, "ode": rate}, 0, 0.1)(x0=p)["xf"]
        else:
            end = ca.rootfinder("root", solver, {"x": x, "p": p, "g": x - rate / 9 - p})(p, p)
        return ca.Function("h", [p], [ca.hessian(ca.sumsqr(end), p)[0]])([0.1, 0.2, 0.3]).full()

    expected = hessian(ca.tanh(w @ x))
    np.testing.assert_allclose(hessian(builder(ca).create("f")(x)), expected, atol=1e-8)


def test_a_linear_model(ca):
    w, x, g = np.arange(6.0).reshape(2, 3), ca.MX.sym("x", 3), og.Graph()
    og.save({"y": g.weight("w", w) @ g.input("x", "float64", [3])}, "f.onnx")
    assert_same_derivatives(ca, builder(ca).create("f"), ca.Function("f", [x], [w @ x]))


def test_the_example_swings_a_pendulum_up_as_casadi_alone_does(ca, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.delenv("CASADI_ONNXRUNTIME_LIB")
    example = importlib.import_module("control")
    rows = example.main(["--picture", "swing.png"])
    state, torque = ca.SX.sym("state", 2), ca.SX.sym("torque")
    rate = state[1] + 0.1 * (9.81 * ca.sin(state[0]) - 0.1 * state[1] + torque)
    dynamics = ca.Function("f", [state, torque], [ca.vertcat(state[0] + 0.1 * rate, rate)])
    np.testing.assert_allclose(rows, example.drive(dynamics), 0, 1e-6)
    assert np.cos(rows[-1, 0]) > 0.9999 and abs(rows[:, 2]).max() < example.MOST_TORQUE + 1e-6
