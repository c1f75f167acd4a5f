"""An element that nothing reads contributes exactly 0, whatever its slope and what lies between.

The reference is the same function with the bad elements replaced by harmless ones beforehand, so
that no inf or NaN ever arises in it.
"""

import numpy as np
import pytest

import onnxgrad as og
from support.masks import BETWEEN, GOOD, PAIRS, READERS, W, X, assert_equal, functions
from support.running import assert_close, export, op_types, plain_session, run, run_session


def derivatives(y, x, w):
    dx, dw = og.grad(y, [x, w])
    second = og.grad(og.sum(dx * dx) + og.sum(dw * dw), [x, w])
    return [dx, dw, og.jvp(y, [x, w], [1.0, w]), *second, *og.hvp(y, [x, w], [1.0, w])]


@pytest.mark.parametrize(("between", "reader"), PAIRS)
def test_two_orders_in_both_modes(between, reader):
    ys, x, w = functions(between, reader)
    assert_equal([derivatives(y, x, w) for y in ys])


@pytest.mark.parametrize(("between", "reader"), PAIRS)
def test_after_saving_the_gradient(between, reader):
    (y, reference), x, w = functions(between, reader)
    saved = og.load(export([og.sum(og.grad(y, w) ** 2)]))
    again = saved(**{name: x.graph[name] for name in saved.inputs})["result0"]
    assert_equal([og.grad(t, [x, w]) for t in (again, og.sum(og.grad(reference, w) ** 2))])


@pytest.mark.parametrize("between", ["nothing", "network", "sum"])
def test_matrices_and_their_gradients(between):
    def matrices(y):
        found = [og.hessian(y, x), og.hessian(y, w, mode="reverse"), og.laplacian(y, x)]
        return [*found, *og.grad([og.sum(t * t) for t in found], [x, w])]

    ys, x, w = functions(between, "where")
    assert_equal(list(map(matrices, ys)))


def test_a_zero_tangent_from_a_selection_meets_an_infinite_slope():
    x = og.Graph().input("x", "float32", ["n"])
    y = og.sqrt(og.pad(og.relu(x), 1))
    found = run([og.jvp(y, x, 1.0), og.laplacian(y, x)], {"x": np.float32([-1, 4])})
    assert [each.tolist() for each in found] == [[0, 0, 0.25, 0], [0, 0, -1 / 32, 0]]


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_infinite_entry_of_a_jacobian_spoils_no_other(mode):
    x = og.Graph().input("x", "float32", ["n"])
    matrix = og.jacobian(og.concatenate([og.sqrt(x), 2 * x]), x, mode=mode)
    assert run(matrix, {"x": np.float32([0, 4])}).tolist() == [
        [np.inf, 0],
        [0, 0.25],
        [2, 0],
        [0, 2],
    ]


def test_a_missing_label_and_a_row_of_padding():
    g = og.Graph()
    x, labels = g.input("x", "float64", ["n", 4]), g.input("labels", "float64", ["n", 1])
    w = g.weight("w", W[:, :1])
    loss = og.where(og.isnan(labels), 0, (x @ w - labels) ** 2)
    rows = np.where(GOOD[:, None], X, np.nan)
    found = run(og.grad(loss, w), {"x": rows, "labels": rows[:, :1]})
    np.testing.assert_allclose(found, 2 * X[GOOD].T @ (X[GOOD] @ W[:, :1] - X[GOOD, :1]))


def test_an_honest_nan_stays():
    x = og.Graph().input("x", "float32", ["n"])
    y = (og.sqrt(x) * og.sqrt(x))[:1]
    for slope in run([og.grad(y, x), og.jvp(y, x, 1.0)], {"x": np.float32([0, 0])}):
        assert np.isnan(slope[0]) or slope[0] == 1


def test_finite_slopes_cost_no_mask():
    g = og.Graph()
    x, w = g.input("x", "float32", ["n", 4]), g.weight("w", W.astype("f"))
    looked_up = w[g.input("ids", "int64", ["n"])]
    # No NaN can arise in the first, and the second discards none.
    for y in (og.tanh(og.tanh(looked_up @ w) @ w)[::2, [0]], og.relu(og.relu(x @ w) @ w) @ w):
        assert "Where" not in op_types(export([og.grad(y, w)]))


def test_a_mask_whose_dynamic_size_turns_out_to_be_1():
    g = og.Graph()
    x, kept = g.input("x", "float32", ["n", 2]), g.input("kept", "bool", ["m", 2])
    chosen = og.cond(og.sum(x) > 0, lambda: og.where(kept, x, 0), lambda: x)
    slopes = og.jvp(og.sqrt(og.flatten(chosen)), x, x)
    feeds = {"x": np.float32([[4, 0], [1, 0], [9, 0]]), "kept": [[True, False]]}
    np.testing.assert_allclose(run(slopes, feeds), [1, 0, 0.5, 0, 1.5, 0], 1e-6)


@pytest.mark.parametrize(("between", "reader"), PAIRS)
def test_nan_in_a_feed_is_left_out_past_any_product(between, reader):
    g = og.Graph()
    x, good = g.input("x", "float64", ["n", 4]), g.input("good", "bool", ["n"])
    w = g.input("w", "float64", [4, 4])
    y = READERS[reader](BETWEEN[between](og.relu(x @ w) + 0.5, w), good)
    dw, dx = og.grad(og.sin(y), [w, x])
    session = plain_session(export([dw, dx, og.grad(dw**2, w)]))
    feeds = [{"x": x, "w": W, "good": GOOD} for x in (np.where(GOOD[:, None], X, np.nan), X)]
    for actual, expected in zip(*(run_session(session, each) for each in feeds), strict=True):
        assert_close(actual, expected, 1e-12)


MATRIX_FUNCTIONS = {
    "cholesky": og.linalg.cholesky,
    "solve": lambda a: og.linalg.solve(a, np.ones((4, 1))),
    "inv": og.linalg.inv,
    "slogdet": lambda a: og.linalg.slogdet(a).logabsdet[:, None, None],
    "det": lambda a: og.det(og.linalg.inv(a))[:, None, None],
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_a_matrix_that_has_no_factor_is_left_out(name):
    g = og.Graph()
    a, s = g.input("a", "float64", ["n", 4, 4]), g.input("s", "float64", [])
    first = og.grad(MATRIX_FUNCTIONS[name](og.sin(s) * a)[:1], s)
    session = plain_session(export([first, og.grad(first, s), og.jvp(first, s, 1.0)]))
    matrices = np.stack([W @ W.T, np.zeros((4, 4))])
    found = (run_session(session, {"a": each, "s": 1.0}) for each in (matrices, matrices[:1]))
    assert_close(*found, 1e-12)


def test_steps_of_padding_are_left_out_through_the_state_of_a_loop():
    g = og.Graph()
    xs, w = g.input("xs", "float64", ["t", 4]), g.weight("w", W)
    _, states = og.scan(lambda h, x: (og.tanh(h @ w + x),) * 2, og.zeros([4], "float64"), xs)
    first = og.grad(og.where(og.isnan(xs), 0, states), w)
    session = plain_session(export([first, og.grad(first**2, w)]))
    padded = np.concatenate([X, np.full((2, 4), np.nan)])
    assert_close(*(run_session(session, {"xs": each}) for each in (padded, X)), 1e-12)
