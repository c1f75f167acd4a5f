"""Functions that discard rows in which there is NaN, each beside a reference that has none."""

import numpy as np

import onnxgrad as og
from support.running import run

RNG = np.random.default_rng(0)
# Row 1 is NaN under a root and row 3 has an infinite slope. Rows 0 and 2 are read.
X = np.array([[1.0, 2, 3, 4], [-1, -2, 1, 2], [2, 1, 4, 3], [0, 1, 0, 2]])
W = RNG.normal(size=(4, 4))
GOOD = np.array([True, False, True, False])


def scanned(h, w):
    return og.scan(lambda state, row: (state, og.tanh(row @ w)), None, h)[1]


def recurrent(h, w):
    return og.scan(lambda state, _: (og.sin(state @ w) * h, None), h, length=2)[0]


def convolved(h, w):
    kernel = og.reshape(w[:2], [2, 2, 2])
    return og.reshape(og.op("Conv", og.reshape(h, [-1, 2, 2]), kernel, pads=[1, 0]), [-1, 4])


BETWEEN = {
    "nothing": lambda h, w: h * w[0],
    "moves": lambda h, w: og.flip(og.reshape(h * w[0], [-1, 2, 2]), 1).T.T.reshape(-1, 4),
    "network": lambda h, w: og.tanh(og.tanh(h @ w) @ w.T) * h,
    "sum": lambda h, w: og.sin(og.sum(h * w[0], 1, keepdims=True)) * w[1],
    "softmax": lambda h, w: og.softmax(h * w[0]) + og.layer_norm(h + w[1]),
    "columns": lambda h, w: (
        og.cumsum(og.concatenate([h[:, ::2], (h * w[0])[:, [3, 3]]], 1), 1) ** 2
    ),
    "scatter": lambda h, w: (
        og.put_along_axis(h, np.array([[1]]), h[:, :1] * w[0, 0], 1, "add") ** 2
    ),
    "conv": lambda h, w: og.tanh(convolved(h, w)),
    "branch": lambda h, w: og.cond(w[0, 0] < 9, lambda: og.tanh(h @ w), lambda: h),
    "scan": scanned,
    "recurrence": recurrent,
}
READERS = {
    "where": lambda y, good: og.where(good[:, None], y, 0),
    "slice": lambda y, good: y[::2],
    "take": lambda y, good: y[[2, 0, 0]],
    "mask": lambda y, good: y[good],
    "along": lambda y, good: og.take_along_axis(y, np.array([[0, 2, 2, 0]]), 0),
    "overwrite": lambda y, good: og.index_put(y, [np.array([1, 3])], 1.0),
    "stride": lambda y, good: og.op("Conv", y[None, None], np.ones((1, 1, 1, 2)), strides=[2, 1]),
    "step": lambda y, good: og.scan(lambda s, i: (s + y[i], None), y[0], og.constant([2, 0]))[0],
}
PAIRS = [(b, "where") for b in BETWEEN] + [("network", r) for r in READERS if r != "where"]
PAIRS += [("recurrence", "slice"), ("branch", "take"), ("conv", "mask"), ("scan", "along")]


def functions(between, reader):
    """The function and its reference."""
    g = og.Graph()
    x, good = g.input("x", "float64", ["n", 4]), g.input("good", "bool", ["n"])
    w = g.input("w", "float64", [4, 4])
    harmless = og.where(good[:, None], x, 1)
    ys = (READERS[reader](BETWEEN[between](og.sqrt(t), w), good) for t in (x, harmless))
    return [og.sum(og.sin(y)) for y in ys], x, w


def assert_equal(pair):
    found = run([*pair[0], *pair[1]], {"x": X, "w": W, "good": GOOD})
    for actual, expected in zip(found[: len(pair[0])], found[len(pair[0]) :], strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
