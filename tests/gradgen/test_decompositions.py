"""eigh, svd, qr and what follows from them, against LAPACK and against differences."""

import functools
import itertools

import numpy as np
import pytest
import scipy.linalg

import onnxgrad as og
from onnxgrad.export.passes.lower import rotations
from support.running import assert_close_overall, export, plain_session, run, run_session

L = og.linalg


def orthogonal(n, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]


def hard_matrices(m, n):
    k, plain = min(m, n), np.random.default_rng(m * n).normal(size=(m, n))
    spectra = np.logspace(0, -15, k), np.arange(k) < k / 2, 1 + np.arange(k) // 3
    scales = 1, 0, 1e300, 1e-300, np.logspace(-100, 100, m)[:, None], np.arange(n) % 2
    return np.stack(
        [
            *(plain * scale for scale in scales),
            *(orthogonal(m)[:, :k] * s @ orthogonal(n)[:, :k].T for s in spectra),
            *(np.eye(m, n), np.ones((m, n)), np.eye(m, n, 1) + np.eye(m, n, -1)),
            1 / (np.arange(m)[:, None] + np.arange(n) + 1),
        ]
    )


@functools.cache
def factoring(provider, dtype, m, n):
    g = og.Graph()
    a, s = g.input("a", dtype, ["b", m, n]), g.input("s", dtype, ["b", m, m])
    return plain_session(export([*L.eigh(s), *L.svd(a), *L.qr(a, "complete")]), provider)


@pytest.mark.parametrize(
    ("dtype", "is_dynamic", "m", "n"),
    [("float64", True, *shape) for shape in [(1, 1), (2, 5), (9, 4), (16, 16)]]
    + [("float64", False, 3, 3), ("float32", False, 4, 2)],
)
def test_hard_matrices(dtype, is_dynamic, m, n, provider):
    tolerance, k = (1e-13 if dtype == "float64" else 1e-6), min(m, n)
    a, s = hard_matrices(m, n), hard_matrices(m, m)
    if dtype == "float32":
        a, s = (np.delete(x, [2, 3, 4], 0).astype(dtype) for x in (a, s))
    session = factoring(provider, dtype, *(("m", "n") if is_dynamic else (m, n)))
    w, v, u, values, vh, q, r = run_session(session, {"a": a, "s": s})
    s = np.tril(s) + np.tril(s, -1).mT
    for i in range(len(a)):
        assert_close_overall(w[i], np.linalg.eigvalsh(s[i]), tolerance)
        assert_close_overall(v[i] * w[i] @ v[i].T, s[i], tolerance)
        assert_close_overall(values[i], np.linalg.svdvals(a[i]), tolerance)
        assert_close_overall(u[i, :, :k] * values[i] @ vh[i, :k], a[i], tolerance)
        assert_close_overall(q[i] @ r[i], a[i], tolerance)
        for basis in v[i], u[i], vh[i], q[i]:
            assert_close_overall(basis.T @ basis, np.eye(len(basis)), tolerance)
    assert_close_overall(r[0], np.linalg.qr(a[0], "complete")[1], tolerance)


def test_empty_and_bad_matrices(provider):
    session = factoring(provider, "float64", "m", "n")
    for shape in (0, 3, 2), (2, 0, 3):
        a, s = np.ones(shape), np.ones(shape[:2] + shape[1:2])
        expected = *np.linalg.eigh(s), *np.linalg.svd(a), *np.linalg.qr(a, "complete")
        assert [y.shape for y in run_session(session, {"a": a, "s": s})] == [
            y.shape for y in expected
        ]
    a = np.ones((3, 4, 4))
    a[1, 2, 0], a[2, 3, 0] = np.nan, np.inf
    for y in run_session(session, {"a": a, "s": a}):
        assert np.isfinite(y[0]).all() and np.isnan(y[1:]).all()


def test_an_iteration_that_does_not_converge_gives_nan(monkeypatch):
    monkeypatch.setattr(rotations, "MOST_SWEEPS", 1)
    a = og.Graph().input("a", "float64", [2, None, None])
    hard = orthogonal(4) * [1, 2, 3, 4] @ orthogonal(4).T
    for y in run([*L.eigh(a), *L.svd(a)], {"a": np.stack([np.eye(4), hard])}):
        assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_without_its_marks_a_file_has_no_wrong_derivative():
    a = og.Graph().input("a", "float64", [2, 2])
    g = og.load(export([L.eigh(a)[1], L.svd(a)[0], L.qr(a)[0]]), marks=False)
    for dy in run(
        [og.jvp(y, g["a"], [[0, 0], [1, 0]]) for y in g.outputs.values()], {"a": np.diag([1.0, 2])}
    ):
        assert np.isnan(dy).any()


def _unsigned(*parts):
    return sum(np.sum(np.sin(part**2 * (1 + np.cumsum(np.ones_like(part), -1)))) for part in parts)


def _signed(*parts):
    return _unsigned(*(part + 0.3 for part in parts))


# Each takes og.linalg or its like from NumPy and SciPy, and matrices [2, 4, 3].
FUNCTIONS = {
    "eigh": lambda L, a: _unsigned(*L.eigh(a[:, :3], "U")),
    "svd": lambda L, a: _unsigned(*L.svd(a)),
    "wide svd": lambda L, a: _unsigned(*L.svd(a.mT[:, :2], False)),
    "qr": lambda L, a: _signed(*L.qr(a, "complete"), *L.qr(a.mT)),
    "pinv": lambda L, a: _signed(L.pinv(a[:, :, :2] @ a[:, :2] + 0, 1e-9) / 9),
    "lstsq": lambda L, a: _signed(*L.lstsq(a[0], a[1, :, 0])[:2], L.lstsq(a[0].T, a[1, :3])[0]),
    "expm": lambda L, a: _signed(L.expm(a[:, :3]) / 3),
    "solve_triangular": lambda L, a: _signed(
        L.solve_triangular(a[0, :3] + 3 * np.eye(3), a[1, 0], lower=True),
        L.solve_triangular(a[0, 1:], a[1, 1:], "T", unit_diagonal=True),
    ),
}


class Reference:
    eigh, svd, qr = np.linalg.eigh, np.linalg.svd, np.linalg.qr
    pinv, lstsq = np.linalg.pinv, np.linalg.lstsq
    expm, solve_triangular = scipy.linalg.expm, scipy.linalg.solve_triangular


def _in_a_loop(function, a):
    return og.scan(lambda total, _: (total + function(L, a) / 2, None), 0.0, length=2)[0]


def _loaded(function, a):
    return og.load(export([function(L, a)]))(a)["result0"]


WAYS = {
    "plain": lambda function, a: function(L, a),
    "loaded": _loaded,
    "vmap": lambda function, a: og.vmap(lambda x: function(L, x))(og.stack([a, a * 0.5]))[0],
    "loop": _in_a_loop,
}
# The longer runs, with every way of using them.
SWEEP = itertools.product(FUNCTIONS, WAYS, [[2, 4, 3], ["b", "m", "n"]])


@pytest.mark.parametrize(
    ("name", "way", "shape", "order"),
    [
        *((name, "loaded", ["b", "m", "n"], 1) for name in FUNCTIONS),
        *(pytest.param(*case, 3, marks=pytest.mark.sweep) for case in SWEEP),
    ],
)
def test_derivatives_match_differences(name, way, shape, order, provider):
    point, direction = np.random.default_rng(3).normal(size=(2, 2, 4, 3))
    a = og.Graph().input("a", "float64", shape)
    ys = [WAYS[way](FUNCTIONS[name], a)]
    for k in range(order):
        # Both modes, and each over the other.
        ys.append(
            og.jvp(ys[-1], a, direction) if k == 1 else np.vdot(og.grad(ys[-1], a), direction)
        )
    session, step = plain_session(export(ys), provider), 1e-6
    here, up, down = (run_session(session, {"a": point + t * direction}) for t in (0, step, -step))
    np.testing.assert_allclose(here[0], FUNCTIONS[name](Reference, point), 1e-10)
    np.testing.assert_allclose(here[1:], (np.array(up) - down)[:-1] / (2 * step), 1e-5)


TIED = [np.eye(4), orthogonal(4) * [1, 2, 2, 2] @ orthogonal(4).T, np.diag([3.0, 1, 1, 3])]


@pytest.mark.parametrize("values_of", [L.eigvalsh, L.svdvals])
def test_symmetric_functions_of_repeated_values_are_right(values_of, provider):
    a = og.Graph().input("a", "float64", [None, None])
    direction = np.cos(np.arange(16.0)).reshape(4, 4)

    def derivatives(y):
        gradient = og.grad(y, a)
        second = og.jvp(gradient, a, direction), og.grad(gradient, a, direction)
        return [gradient, og.jvp(y, a, direction), *second]

    s = (a + a.T) / 2
    w = values_of(s)
    found = derivatives(og.sum(w) ** 2 + og.sum(og.log(w)) + og.sum(w**3))
    expected = derivatives(og.trace(s) ** 2 + L.slogdet(s)[1] + og.trace(s @ s @ s))
    session = plain_session(export(found + expected), provider)
    for point in TIED:
        results = run_session(session, {"a": point})
        for ours, theirs in zip(results[:4], results[4:], strict=True):
            assert_close_overall(ours, theirs, 1e-12)


def test_other_derivatives_at_repeated_values_are_nan():
    g = og.Graph()
    a, seed = g.input("a", "float64", [None, None]), g.input("seed", "float64", [None])
    w, v = L.eigh(a)
    ys = [og.grad(w[1], a), og.grad(v * og.log(w) @ v.T, a), og.grad(L.svd(a).U, a)]
    # The seed may itself be a function of the values, which the graph does not show.
    ys.append(og.grad(og.grad(w, a, seed) ** 2, a))
    session = plain_session(export(ys))
    for point in TIED:
        assert all(
            np.isnan(y).any() for y in run_session(session, {"a": point, "seed": np.ones(4)})
        )


def test_a_simple_value_and_its_vector_differentiate_beside_repeated_ones():
    a, x = og.Graph().input("a", "float64", [3, 3]), np.array([1.0, 2, 2])
    w, v = L.eigh((a + a.T) / 2)
    u = L.svd(a[:, :1]).U
    ys = [og.grad(w[-1], a), og.grad(v[0, -1] ** 2, a), og.grad(u[0, 0] ** 2, a)]
    of_value, of_vector, of_column = run(ys, {"a": np.outer(x, x)})
    assert_close_overall(of_value, np.outer(x, x) / 9, 1e-13)
    turn = np.outer(np.eye(3)[0] - x / 9, x) / 81
    assert_close_overall(of_vector, turn + turn.T, 1e-13)
    assert_close_overall(of_column[:, 0], (np.eye(3)[0] - x / 9) * 2 / 9, 1e-13)


def test_pinv_differentiates_at_repeated_values_but_not_past_a_cutoff():
    a = og.Graph().input("a", "float64", [2, 2])
    exact, cut = run(
        [og.grad(L.pinv(a), a), og.grad(L.pinv(a * [1, 0.01], 0.1), a)], {"a": np.eye(2)}
    )
    assert_close_overall(exact, -np.ones((2, 2)), 1e-14)
    assert np.isnan(cut).all()


def test_expm_keeps_small_entries(provider):
    a = np.array(
        [[[1, 1e8], [0, -1]], [[-1e6, 0], [0, -1]], [[-300, 1], [0, -200]], [[0, 40], [-40, 0]]]
    )
    e, decay, (c, s) = np.e, np.exp([-300, -200]), (np.cos(40), np.sin(40))
    expected = [[[e, 1e8 * np.sinh(1)], [0, 1 / e]], [[0, 0], [0, 1 / e]]]
    expected += [[[decay[0], np.diff(decay)[0] / 100], [0, decay[1]]], [[c, s], [-s, c]]]
    found = run(L.expm(og.Graph().input("a", "float64", [None, 2, 2])), {"a": a}, provider)
    np.testing.assert_allclose(found, expected, 1e-12)


def test_a_bad_matrix_that_is_left_out_spoils_nothing():
    g = og.Graph()
    a, t = g.input("a", "float64", [2, 2, 2]), g.input("t", "float64", [])
    good = np.array([[2.0, 1], [1, 3]])
    parts = L.eigvalsh(a + t), L.eigh(a + t)[1], L.svd(a + t)[0], L.qr(a + t)[0], L.pinv(a + t)
    session = plain_session(export([og.grad(part[0] ** 3, t) for part in parts]))
    beside_good, beside_nan = (
        run_session(session, {"a": np.stack([good, other]), "t": 0.0})
        for other in (good, good * np.nan)
    )
    assert_close_overall(beside_nan, beside_good, 1e-14)
