"""The special functions against SciPy, and their derivatives against closed forms."""

import numpy as np
import pytest
import scipy.special as sc

import onnxgrad as og
from support.running import export, run

S = og.special
EDGES = [0, 1, 2, -1, np.inf, np.nan]
POSITIVE = np.r_[np.logspace(-300, 300, 61), np.arange(0.013, 40, 0.037), EDGES]
REAL = np.r_[POSITIVE, -np.logspace(-300, 0, 20, False), -np.arange(0.013, 37, 0.5)]
UNIT = np.r_[
    np.logspace(-307, 0, 400), 1 - np.logspace(-16, 0, 99), 0.5 + np.logspace(-16, -1), EDGES
]
POINTS = dict.fromkeys(["gammaln", "digamma", "ndtr", "log_ndtr", "expit", "i0e", "i1e"], REAL)
POINTS |= {"ndtri": UNIT, "logit": UNIT, "erfinv": np.r_[UNIT, -UNIT]}
CASES = {name: (lambda m, x, name=name: getattr(m, name)(x), x) for name, x in POINTS.items()}
CASES |= {
    "polygamma": (lambda m, x: m.polygamma(np.array([[1], [2], [5], [30]]), x), POSITIVE),
    "negative polygamma": (lambda m, x: m.polygamma(3, x), REAL),
    "betaln": (lambda m, x: m.betaln(x, [[2.5], [11.0]]), np.arange(0.7, 90, 0.53)),
    "xlogy": (lambda m, x: m.xlogy(x[:, None], x), np.array([*EDGES, 0.3])),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
def test_values(dtype, tolerance, provider):
    g, feeds = og.Graph(), {name: x.astype(dtype) for name, (_, x) in CASES.items()}
    ys = [function(S, g.input(name, dtype, [None])) for name, (function, _) in CASES.items()]
    for name, found in zip(CASES, run(ys, feeds, provider), strict=True):
        # Adding 0 leaves out the sign of a zero, which ONNX Runtime's Where does not keep.
        expected = CASES[name][0](sc, feeds[name].astype(float) + 0).astype(dtype)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, tolerance, np.finfo(dtype).tiny, err_msg=name)


def test_where_scipy_itself_cancels():
    x = og.Graph().input("x", "float64", [])
    found = run([S.gammaln(2 - x), S.betaln(1 / x, 1), S.digamma(x - 2)], {"x": 2.0**-40})
    expected = [(np.euler_gamma - 1) * 2.0**-40, -40 * np.log(2), sc.digamma(3) - 2.0**40]
    np.testing.assert_allclose(found, expected, 1e-12)


def _density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _bessel(order, x):
    near = [sc.ive(abs(order + k), x) for k in range(-3, 4)]
    return np.array([1, -6, 15, -20, 15, -6, 1]) @ near / 8


# The points, and the third derivative there.
THIRD = {
    "gammaln": ([1e-9, 1, 2.5, 8, 1e9, -1.3], lambda x: sc.polygamma(2, x)),
    "digamma": ([1e-9, 1.46, 1e9, -1.3], lambda x: sc.polygamma(3, x)),
    "ndtr": ([-30, -2, 0, 9], lambda x: (x * x - 1) * _density(x)),
    "log_ndtr": ([-1e9, -1e3], lambda x: -2 / x**3 + 24 / x**5 - 300 / x**7),
    "ndtri": ([1e-60, 0.5, 0.9], lambda p: (1 + 2 * sc.ndtri(p) ** 2) / _density(sc.ndtri(p)) ** 3),
    "erfinv": (
        [0, -0.999],
        lambda x: (2 + 8 * (y := sc.erfinv(x) ** 2)) * (np.exp(y) * np.pi**0.5 / 2) ** 3,
    ),
    "expit": ([-90, 0, 40], lambda x: (q := sc.expit(x) * sc.expit(-x)) * (1 - 6 * q)),
    "logit": ([1e-30, 0.5, 0.9], lambda p: 2 / p**3 + 2 / (1 - p) ** 3),
    "i0e": ([1e-9, 3, 24, 26], lambda x: _bessel(0, x)),
    "i1e": ([1e-9, 3, 24, 26], lambda x: _bessel(1, x)),
    "betaln": ([0.1, 7.9, 8.1, 1e9], lambda x: -2 / x**3),
    "xlogy": ([1e-9, 3], lambda x: -1 / x**2),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.sweep] * (n in ("log_ndtr", "i1e", "betaln")))
        for n in THIRD
    ],
)
@pytest.mark.parametrize(
    "way",
    ["loaded", *(pytest.param(w, marks=pytest.mark.sweep) for w in ("plain", "vmap", "loop"))],
)
def test_third_derivatives(name, way, provider):
    x, (points, third) = og.Graph().input("x", "float64", ["n"]), THIRD[name]

    def f(x):
        return getattr(S, name)(x, *{"betaln": [1], "xlogy": [x]}.get(name, []))

    y = {
        "plain": lambda: f(x),
        "loaded": lambda: og.load(export([f(x)]))(x)["result0"],
        "vmap": lambda: og.vmap(f)(x),
        "loop": lambda: og.scan(lambda s, _: (f(s), None), x, length=1)[0],
    }[way]()
    found = run(og.grad(og.jvp(og.grad(y, x), x, 1), x), {"x": np.array(points, float)}, provider)
    np.testing.assert_allclose(found, third(np.array(points, float)), 1e-10)
