"""og.linalg against NumPy, against finite differences, and against Leibniz's formula."""

import itertools
import math

import numpy as np
import pytest

import onnxgrad as og
from support.differences import verify
from support.edits import stripped
from support.running import (
    assert_close,
    assert_close_overall,
    export,
    op_types,
    plain_session,
    run,
    run_session,
)

FUNCTIONS = {
    "solve": lambda la, a, b: la.solve(a, b),
    "solve-transposed": lambda la, a, b: la.solve(a.mT, b),
    "inv": lambda la, a, b: la.inv(a),
    "det": lambda la, a, b: la.det(a),
    "slogdet": lambda la, a, b: la.slogdet(a)[0] * (la.slogdet(a)[1] + 3),
    "cholesky": lambda la, a, b: la.cholesky(a @ a.mT),
    "cholesky-solve": lambda la, a, b: la.solve(f := la.cholesky(a @ a.mT), la.solve(f.mT, b)),
}


def regular(n, *batch, dtype="float64", seed=0):
    """Well conditioned, with a zero where elimination without pivoting would start."""
    rng = np.random.default_rng(seed)
    a = np.linalg.qr(rng.normal(size=(*batch, n, n)))[0] * rng.uniform(0.8, 1.25, n)
    if n > 4:
        a[..., 0, 0] = 0
    return a.astype(dtype)


def inputs(dtype, a_shape, b_shape=()):
    g = og.Graph()
    return g.input("a", dtype, a_shape), g.input("b", dtype, b_shape)


def reloaded(y, x):
    g = og.load(export([y], [x]))
    return g["result0"], g[x.name]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_file_serves_every_size_and_batch(dtype, provider):
    a, b = inputs(dtype, ["batch", "n", "n"], ["batch", "n", "k"])
    session = plain_session(export([f(og.linalg, a, b) for f in FUNCTIONS.values()]), provider)
    for batch, n, k in [(2, 0, 1), (0, 3, 2), (1, 1, 1), (3, 2, 0), (2, 32, 3), (2, 67, 2)]:
        feeds = {"a": regular(n, batch, dtype=dtype), "b": regular(n + k, batch)[:, :n, :k]}
        feeds["b"] = feeds["b"].astype(dtype)
        for f, actual in zip(FUNCTIONS.values(), run_session(session, feeds), strict=True):
            assert actual.dtype == dtype
            assert_close_overall(actual, f(np.linalg, *feeds.values()), 300 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ([0, 0], [0]),
        ([1, 1], [1]),
        ([2, 3, 3], [3]),
        ([5, 5], [2, 3, 5, 2]),
        ([2, 1, 40, 40], [3, 40, 2]),
        ([130, 130], [130, 3]),
    ],
)
def test_static_sizes_and_broadcasting(a_shape, b_shape):
    a, b = inputs("float64", a_shape, b_shape)
    feeds = {
        "a": regular(a_shape[-1], *a_shape[:-2]),
        "b": np.random.default_rng(1).random(b_shape),
    }
    chosen = [f for name, f in FUNCTIONS.items() if name != "cholesky-solve" or len(b_shape) > 1]
    for f, actual in zip(chosen, run([f(og.linalg, a, b) for f in chosen], feeds), strict=True):
        assert_close_overall(actual, f(np.linalg, *feeds.values()), 1e-13)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_orders_through_saved_files(name, provider):
    a, b = inputs("float64", [None, None, None], [None, None])
    model = export([FUNCTIONS[name](og.linalg, a, b)], [a, b])
    wrt = ["a", "b"] if "solve" in name else ["a"]
    verify(model, {"a": regular(5, 2), "b": regular(5)[:, :2]}, 3, wrt, provider)


def test_a_saved_file_is_differentiated_by_the_identities():
    a, _ = inputs("float64", [None, None])
    y = og.linalg.slogdet(a)[1] + og.sum(og.linalg.cholesky(a)) + og.linalg.det(a)
    loops = [op_types(export([og.grad(*pair)])).count("Loop") for pair in ((y, a), reloaded(y, a))]
    assert loops[0] == loops[1]


@pytest.mark.parametrize("name", ["solve", "slogdet", "cholesky"])
def test_the_steps_have_the_right_derivative_where_a_tool_strips_the_marks(name):
    a, b = inputs("float64", [35, 35], [35])
    model = export([FUNCTIONS[name](og.linalg, a, b)], [a, b])
    assert b"onnxgrad.mark" in model.SerializeToString()
    verify(stripped(model), {"a": regular(35), "b": regular(35)[0]}, 1, ["a"])


def test_functions_of_one_matrix_share_its_factors():
    a, b = inputs("float32", [20, 20], [20])
    y = b @ og.linalg.solve(a, b) + og.linalg.slogdet(a)[1]
    model = export([y, og.grad(y, a)], target="cpu")
    assert model.SerializeToString().count(b"\x22\x06ArgMax") == 1


def leibniz(a, directions):
    """The derivative of det at `a` along each direction: each replaces a row of its own."""
    total = 0
    for rows in itertools.permutations(range(len(a)), len(directions)):
        mixed = a.copy()
        for row, direction in zip(rows, directions, strict=True):
            mixed[row] = direction[row]
        total += np.linalg.det(mixed)
    return total


@pytest.mark.parametrize(("dtype", "reload"), [("float32", True), ("float64", False)])
def test_det_at_every_rank_to_the_third_order(dtype, reload, provider):
    a, _ = inputs(dtype, ["n", "n"])
    rng, y, levels = np.random.default_rng(0), og.det(a), []

    def direction(np, n, order):
        return np.sin(np.arange(n * n, dtype=dtype) ** 2 * order).reshape(n, n)

    for order in (1, 2, 3):
        y, a = reloaded(y, a) if reload else (y, a)
        y = og.sum(og.grad(y, a) * direction(og, a.shape[0], order))
        levels.append(plain_session(export([y]), provider))
    for n in (1, 2, 3, 5):
        for rank, rounded in itertools.product(range(n + 1), (True, False)):
            left, right = rng.normal(size=(2, n, rank))
            matrix = (left.round() @ right.T.round() if rounded else left @ right.T).astype(dtype)
            singular = np.append(np.linalg.svd(matrix, compute_uv=False), [0] * 3)
            for order, session in enumerate(levels, 1):
                directions = [direction(np, n, i + 1).astype(float) for i in range(order)]
                scale = math.prod(singular[: max(n - order, 0)].clip(singular[0] / 10))
                (actual,) = run_session(session, {"a": matrix})
                error = abs(actual - leibniz(matrix.astype(float), directions))
                assert error <= 400 * np.finfo(dtype).eps * scale, (n, rank, order)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_the_gradient_of_det_is_the_cofactors_of_a_singular_batch(n):
    a, _ = inputs("float32", ["batch", n, n])
    matrices = np.random.default_rng(n).integers(-3, 4, (6, n, n)).astype("float32")
    matrices[:, 0] = 2 * matrices[:, -1] * (n > 1)
    units = np.eye(n * n).reshape(-1, n, n)
    expected = [[leibniz(m.astype(float), [unit]) for unit in units] for m in matrices]
    assert_close(run(og.grad(og.det(a), a), {"a": matrices}).reshape(6, -1), expected, 1e-6)


def test_the_det_of_a_large_rotation_in_float32():
    a, _ = inputs("float32", ["n", "n"])
    matrix = np.linalg.qr(np.random.default_rng(0).normal(size=(430, 430)))[0]
    assert_close(run(og.det(a), {"a": matrix.astype("float32")}), np.linalg.det(matrix), 1e-4)


def test_det_and_its_gradient_where_partial_products_overflow():
    a, _ = inputs("float64", [8, 8])
    scales = np.repeat([1e100, 1e-100], 4)
    y, slope = run([og.det(a), og.grad(og.det(a), a)], {"a": np.diag(scales)})
    np.testing.assert_allclose([y, *np.diag(slope)], [1, *(1 / scales)], rtol=1e-14)


def test_the_gradient_of_a_large_det():
    a, _ = inputs("float32", [200, 200])
    matrix = regular(200, dtype="float32")
    expected = np.linalg.det(matrix.astype(float)) * np.linalg.inv(matrix.astype(float)).T
    assert_close(run(og.grad(og.det(a), a), {"a": matrix}), expected, 1e-4)


@pytest.mark.parametrize("n", [12, 100])
def test_an_ill_conditioned_system_has_a_small_residual(n):
    hilbert = 1 / (np.arange(n)[:, None] + np.arange(n) + 1)
    a, b = inputs("float64", [n, n], [n])
    feeds = {"a": hilbert, "b": hilbert @ np.cos(np.arange(n))}
    for x in run([og.linalg.solve(a, b), og.linalg.solve(a.T, b)], feeds):
        assert np.abs(hilbert @ x - feeds["b"]).max() < 1e-14 * np.abs(x).max()


def test_a_bad_matrix_shows_in_its_own_results_only():
    a, _ = inputs("float64", [4, 2, 2])
    matrices = np.array([[[1, 2], [2, 4]], [[1, 0], [0, np.nan]], [[1, 2], [2, 1]], np.eye(2)])
    results = [*og.linalg.slogdet(a), og.linalg.inv(a), og.linalg.cholesky(a), og.det(a)]
    sign, log, inverse, factor, det = run(results, {"a": matrices})
    np.testing.assert_array_equal([sign, det], [[0, np.nan, -1, 1], [0, np.nan, -3, 1]])
    np.testing.assert_allclose(log, [-np.inf, np.nan, np.log(3), 0])
    assert np.isfinite(inverse).all((1, 2)).tolist() == [False, False, True, True]
    assert np.isfinite(factor).all((1, 2)).tolist() == [False, False, False, True]


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(upper):
    a, _ = inputs("float64", [40, 40])
    matrix = regular(40) @ regular(40).T
    is_unread = np.tri(40, k=-1, dtype=bool) if upper else ~np.tri(40, dtype=bool)
    y = og.linalg.cholesky(a, upper=upper)
    actual, slope = run([y, og.grad(y, a)], {"a": np.where(is_unread, np.nan, matrix)})
    assert_close(actual, np.linalg.cholesky(matrix, upper=upper), 1e-14)
    np.testing.assert_array_equal(slope == 0, is_unread)


def test_hessians_inside_a_loop():
    a, _ = inputs("float64", [4, 4])
    matrix = regular(4)

    def step(total, shift):
        return total + og.linalg.slogdet(a + shift)[1] + og.det(a + shift), None

    y, _ = og.scan(step, og.constant(0, "float64"), np.array([0, 0.1]))
    expected = 0
    for moved in (matrix, matrix + 0.1):
        inverse, det = np.linalg.inv(moved), np.linalg.det(moved)
        expected += det * np.einsum("ji,lk->ijkl", inverse, inverse)
        expected -= (1 + det) * np.einsum("jk,li->ijkl", inverse, inverse)
    for actual in run([og.hessian(y, a, mode=m) for m in ("forward", "reverse")], {"a": matrix}):
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)])
def test_vmap_of_solve(in_axes):
    feeds = {"a": regular(3, 3), "b": regular(3, seed=1)}
    feeds = {
        k: v[0] if axis is None else v for (k, v), axis in zip(feeds.items(), in_axes, strict=True)
    }
    x = og.vmap(og.linalg.solve, in_axes)(*inputs("float64", *(v.shape for v in feeds.values())))
    assert_close(run(x, feeds), np.linalg.solve(feeds["a"], feeds["b"][..., None])[..., 0], 1e-14)


def test_float16_is_computed_in_float32():
    a, _ = inputs("float16", [6, 6])
    matrix = regular(6, dtype="float16")
    actual = run(og.linalg.inv(a), {"a": matrix})
    assert actual.dtype == "float16"
    assert_close(actual, np.linalg.inv(matrix.astype(float)), 1e-3)


def test_sizes_that_do_not_fit_are_refused():
    a, b = inputs("float32", [5, 3, 3], [5, 3])
    with pytest.raises(og.ShapeError, match="batch of vectors"):
        og.linalg.solve(a, b)
    with pytest.raises(og.ShapeError, match="square"):
        og.linalg.cholesky(b)
    a, b = inputs("float32", [None, None], [None])
    session = og.Session({"x": og.linalg.solve(a, b)})
    for feeds in ({"a": np.eye(2, 3), "b": np.ones(2)}, {"a": np.eye(3), "b": np.ones(1)}):
        with pytest.raises(og.RunError):
            session.run(feeds)


@pytest.mark.parametrize("n", [2, 3, 6])
def test_small_matrices_are_pivoted_in_whole_batches(n, provider):
    a, b = inputs("float64", ["batch", n, n], ["batch", n, 2])
    model = export([f(og.linalg, a, b) for f in FUNCTIONS.values()])
    assert {"Loop", "ArgMax"}.isdisjoint(op_types(model))
    orders = itertools.islice(itertools.permutations(range(n)), 0, None, 1 + n // 6 * 30)
    exchanges = np.eye(n)[list(orders)] * (-1.0) ** np.arange(n)
    matrices = np.concatenate([regular(n, 5), exchanges, exchanges + 1e-13])
    feeds = {"a": matrices, "b": regular(n, len(matrices), seed=1)[..., :2]}
    results = run_session(plain_session(model, provider), feeds)
    for f, actual in zip(FUNCTIONS.values(), results, strict=True):
        assert_close_overall(actual, f(np.linalg, *feeds.values()), 1e-14)


def test_a_small_det_whose_partial_products_overflow():
    a, _ = inputs("float64", ["batch", 4, 4])
    diagonals = np.array(list(itertools.permutations([1e200, -2e200, 1e-200, 3e-200])))
    np.testing.assert_allclose(run([og.det(a)], {"a": diagonals[..., None] * np.eye(4)})[0], -6)
