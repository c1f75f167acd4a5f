"""Functions as exporters spell them, at the points where the chain rule through the steps fails."""

import numpy as np
import pytest

import onnxgrad as og
from support import taylor
from support.running import export, run, run_model
from support.spellings import SPELLINGS, model_of


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_whole_has_its_own_derivatives(name, provider):
    nodes, function, points = SPELLINGS[name]
    feeds = dict(zip("ab", np.float32(points).T.copy(), strict=True))
    space = taylor.Space(2, 3)
    series = [function(*space.variables(point)) for point in np.float32(points)]

    def wanted(*variables):
        derivative = taylor.stack(series[0], series, ())
        for variable in variables:
            derivative = derivative.derivative(variable)
        return derivative.value

    g = og.load(model_of(nodes))
    y, a, b = g["y"], g["a"], g["b"]
    da, db = og.grad(y, [a, b])
    saved = og.load(export([da, db], [a, b]))
    found = [
        (da, 0),
        (db, 1),
        (og.jvp(y, b, 1), 1),
        (og.grad(da, b), 0, 1),
        (og.laplacian(y, a), 0, 0),
        (og.grad(og.jvp(db, b, 1), a), 1, 1, 0),
    ]
    value, *results = run([y, *(tensor for tensor, *_ in found)], feeds, provider)
    results.append(run(og.grad(saved["result1"], saved["b"]), feeds, provider))
    np.testing.assert_array_equal(value, run_model(model_of(nodes), feeds, provider)[0])
    for actual, (_, *variables) in zip(results, [*found, (None, 1, 1)], strict=True):
        np.testing.assert_allclose(actual, wanted(*variables), 1e-4, 1e-6, err_msg=str(variables))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["atan2_torch", "logaddexp_torch", "huber_jax"])
def test_a_statement_can_be_mapped_and_keeps_samples_apart(name, provider):
    f, g = og.load(model_of(SPELLINGS[name][0])), og.Graph()
    x = g.input("x", "float32", [3])
    y = f(x, og.sin(x))["y"]
    second = og.grad(og.grad(y, x), x)
    mapped = og.vmap(lambda row: og.substitute(second, {x: row}))(og.stack([x, x]))[1]
    tensors = [second, mapped, og.hessian(y, x, batched=True), og.sparse_hessian(y, x).values]
    wanted, *others = run(tensors, {"x": np.float32([0.5, -1.25, 2])}, provider)
    np.testing.assert_allclose(others, [wanted] * 3, 1e-5)


ROOTS = {
    "sum": "p = Mul(a, a) s = ReduceSum<keepdims=0>(p, last) y = Sqrt(s)",
    "mean": "p = Pow(a, two) s = ReduceMean<keepdims=0>(p, last) t = Mul(s, two) y = Sqrt(t)",
    "power": "p = ReduceSumSquare<keepdims=0>(a, last) y = Pow(p, half)",
    "einsum": 'p = Einsum<equation="ij,ij->i">(a, a) y = Sqrt(p)',
    "no_epsilon": "p = Mul(a, a) s = ReduceSum<keepdims=0>(p, last) t = Add(s, zero) y = Sqrt(t)",
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_length_has_the_gradient_0_at_0_and_no_hessian(name, provider):
    g = og.load(model_of(ROOTS[name], "n, 2"))
    slope = og.grad(g["y"], g["a"])
    tensors = [slope, og.jvp(g["y"], g["a"], 1), og.jvp(slope, g["a"], 1)]
    reverse, forward, second = run(tensors, {"a": np.float32([[0, 0], [3, 4]])}, provider)
    np.testing.assert_allclose(reverse, [[0, 0], [0.6, 0.8]], 1e-6)
    np.testing.assert_allclose(forward, [0, 1.4], 1e-6)
    np.testing.assert_allclose(second, [[np.nan, np.nan], [0.032, -0.024]], 1e-5)


def test_a_pattern_holds_for_any_value_of_a_weight(provider):
    g = og.load(model_of("p = Pow(a, two) s = Add(p, zero) y = Sqrt(s)"))
    model = export([og.grad(g["y"], g["a"])], [g["a"], g["two"], g["zero"]])

    def slope_at_0(exponent, shift):
        feeds = {"a": np.float32([0]), "two": np.float32(exponent), "zero": np.float32(shift)}
        return run_model(model, feeds, provider)[0][0]

    assert [slope_at_0(2, 0), slope_at_0(1, 4), slope_at_0(1, 0)] == [0, 0.25, np.inf]


def test_a_root_of_something_else_keeps_its_pole(provider):
    x = og.Graph().input("x", "float32", [2])
    slopes = [og.grad(og.sqrt(x[0] * x[0] + x[1]), x), og.grad(og.sqrt(x[0] * x[1]), x)]
    for slope in run(slopes, {"x": np.zeros(2, "f")}, provider):
        assert not np.isfinite(slope[1])


EXPONENTIAL_SUMS = {
    "logsumexp": lambda x: og.logsumexp(x, 1),
    "in_steps": lambda x: og.log(og.exp(x).sum(1)),
    "ReduceLogSumExp": lambda x: og.op("ReduceLogSumExp", x, [1], keepdims=0),
    "logaddexp": lambda x: og.logaddexp(x[:, :1], x[:, 1:]).sum(1),
    "logcumsumexp": lambda x: og.logcumsumexp(x, 1)[:, -1:].sum(1),
}


@pytest.mark.parametrize("name", EXPONENTIAL_SUMS)
def test_a_sum_of_no_exponentials_gets_0(name, provider):
    x = og.Graph().input("x", "float32", ["n", "m"])
    y = EXPONENTIAL_SUMS[name](x)
    slope, saved = og.grad(y, x), og.load(export([y], [x]))
    tensors = [slope, og.jvp(y, x, 1), og.grad(slope[:, :1], x), og.laplacian(y, x)]
    feeds = {"x": np.float32([[-np.inf, -np.inf], [1, 1]])}
    results = run(tensors, feeds, provider)
    results.append(run(og.grad(saved["result0"], saved["x"]), feeds, provider))
    expected = [[[0, 0], [0.5, 0.5]], [0, 1], [[0, 0], [0.25, -0.25]], [0, 0.5]]
    for actual, wanted in zip(results, [*expected, expected[0]], strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-6, equal_nan=False)
    assert run(tensors[1], {"x": np.zeros([2, 0], "f")}, provider).tolist() == [0, 0]


def test_arctan2_and_hypot_at_the_edges(provider):
    edges = np.float32([0, -0.0, 1, -2, 1e-30, 3e30, np.inf, -np.inf, np.nan])
    feeds = {"a": edges[:, None], "b": edges}
    g = og.Graph()
    a, b = g.input("a", "float32", ["n", 1]), g.input("b", "float32", ["m"])
    for name in ("arctan2", "hypot"):
        actual = run(getattr(og, name)(a, b), feeds, provider)
        np.testing.assert_allclose(actual, getattr(np, name)(*feeds.values()), 1e-6)
