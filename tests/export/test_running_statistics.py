"""Training-mode BatchNormalization, whose kernel writes over its mean and variance."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import (
    IS_ON_STAND_IN,
    assert_close,
    export,
    op_types,
    plain_session,
    run,
    run_session,
)

X = np.float32([[1, 2], [5, 9], [3, 3]])
# ONNX Runtime gives equal small initializers one buffer, so the shift equals the mean.
STORED = {"gain": [1, 2], "shift": [4, 8], "mean": [4, 8], "variance": [3, 5]}
NORMALISED = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5) * STORED["gain"] + STORED["shift"]
RUNNING_MEAN = 0.75 * np.float32(STORED["mean"]) + 0.25 * X.mean(0)


def layer(kind):
    g = og.Graph()
    make = {
        "input": lambda name, array: g.input(name, "float32", [2]),
        "weight": g.weight,
        "constant": lambda name, array: og.constant(array),
    }[kind]
    w = {name: make(name, np.float32(values)) for name, values in STORED.items()}

    def normalise(x):
        return og.op("BatchNormalization", x, *w.values(), training_mode=1, momentum=0.75)

    return g.input("x", "float32", ["n", 2]), w, normalise


def session_of(model, provider):
    if (provider != "cpu" or IS_ON_STAND_IN) and "BatchNormalization" in op_types(model):
        pytest.xfail("the forward node itself: CUDA and WebGPU lack its training mode")
    return plain_session(model, provider)


def assert_every_run_gives(model, expected, provider):
    session = session_of(model, provider)
    feeds = {"x": X.copy(), **{name: np.float32(values) for name, values in STORED.items()}}
    for _ in range(3):
        for actual, value in zip(run_session(session, feeds), expected, strict=True):
            assert_close(actual, value, 1e-5)
    assert {name: feeds[name].tolist() for name in STORED} == STORED


def _in_a_loop(x, w, normalise):
    def step(total, _):
        return total + normalise(x)[1], total

    return [og.scan(step, og.zeros([2]), length=3)[0]], [3 * RUNNING_MEAN]


USES = {
    "result": lambda x, w, f: ([f(x)[0]], [NORMALISED]),
    "old mean": lambda x, w, f: ([f(x)[0] * w["mean"]], [NORMALISED * STORED["mean"]]),
    "new mean": lambda x, w, f: ([f(x)[1] * 2], [RUNNING_MEAN * 2]),
    "new mean as an output": lambda x, w, f: ([f(x)[1]], [RUNNING_MEAN]),
    "two calls": lambda x, w, f: ([f(x * 2)[0] * 0, f(x)[1]], [X * 0, RUNNING_MEAN]),
    "loop": _in_a_loop,
    "slope": lambda x, w, f: (
        [og.grad(f(x)[1] ** 2, x)],
        [np.broadcast_to(2 * RUNNING_MEAN * 0.25 / len(X), X.shape)],
    ),
    "later slope": lambda x, w, f: ([og.grad((y := f(x)[0]) ** 2, y)], [2 * NORMALISED]),
}


@pytest.mark.parametrize("kind", ["input", "weight", "constant"])
@pytest.mark.parametrize("use", USES)
def test_runs_repeat_and_feeds_stay_as_they_are(use, kind, provider):
    outputs, expected = USES[use](*layer(kind))
    assert_every_run_gives(export(outputs), expected, provider)


def test_weights_that_become_inputs_stay_as_they_are(provider):
    x, w, normalise = layer("weight")
    assert_every_run_gives(export([normalise(x)[0]], [x, *w.values()]), [NORMALISED], provider)


@pytest.mark.parametrize("channels", [1, 8, 9, 64])
def test_a_fresh_layer_gives_the_same_in_every_run(channels, provider):
    g = og.Graph()
    x = g.input("x", "float32", ["n", channels])
    starts = {"gain": 1, "shift": 0, "mean": 0, "variance": 1}
    w = [g.weight(name, np.full(channels, start, np.float32)) for name, start in starts.items()]
    model = export([og.op("BatchNormalization", x, *w, training_mode=1)[0]])
    assert list(og.load(model).inputs) == ["x"]
    session, batch = session_of(model, provider), np.tile(X[:, :1], channels)
    for _ in range(3):
        (y,) = run_session(session, {"x": batch})
        assert_close(y, (batch - batch.mean(0)) / np.sqrt(batch.var(0) + 1e-5), 1e-5)


@pytest.mark.parametrize("channels", [2, 4096])
@pytest.mark.parametrize("wrt", ["x", "scale"])
def test_a_check_passes_and_leaves_the_weights(wrt, channels):
    g = og.Graph()
    x, scale = g.input("x", "float32", [5, channels]), g.input("scale", "float32", [])
    w = [g.weight(name, np.full(channels, v[0], np.float32)) for name, v in STORED.items()]
    og.check(
        og.sin(og.op("BatchNormalization", x, *w, training_mode=1)[0] * scale), g[wrt], order=1
    )
    assert set(run(g["mean"] + 1, {})) == {STORED["mean"][0] + 1}


@pytest.mark.parametrize(("calls", "outputs"), [(1, 1), (1, 3), (2, 1)])
def test_a_saved_model_still_trains_its_statistics(calls, outputs, tmp_path):
    x, _, normalise = layer("weight")
    model = export([y for call in range(calls) for y in normalise(x + call)[:outputs]])
    assert op_types(model).count("BatchNormalization") == calls
    g = og.load(model)
    step = og.train.save_step(g, tmp_path / "step.onnx", og.mean(og.sin(g["result0"])))
    assert step.statistics == ("mean", "variance")


UNRANKED = """
<ir_version: 9, opset_import: ["": 18]>
g (float[n] flat, int64[k] shape, int64[j] vector, float[c] gain, float[c] shift, float[c] mean,
   float[c] variance) => (float[m] y, float[c] after) {
    x = Reshape(flat, shape)
    old = Reshape(mean, vector)
    z, new, v = BatchNormalization<training_mode = 1, momentum = 0.75>(x, gain, shift, %s, variance)
    all = Constant<value_ints = [-1]>()
    y = Reshape(z, all)
    after = Add(new, mean)
}
"""


@pytest.mark.parametrize("mean", ["mean", "old"])
@pytest.mark.parametrize("shape", [(5,), (3, 2), (3, 2, 4), (2, 2, 3, 2)])
def test_unknown_ranks_leave_the_statistics_too(shape, mean, provider):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows = x.reshape(len(x), (*shape, 1)[1], -1)
    w = {name: np.float32(values)[: rows.shape[1]] for name, values in STORED.items()}
    centre, spread = rows.mean((0, 2)), np.sqrt(rows.var((0, 2)) + 1e-5)
    y = (rows - centre[:, None]) * (w["gain"] / spread)[:, None] + w["shift"][:, None]
    after = 1.75 * w["mean"] + 0.25 * centre
    slope = np.full(x.size, 0.25 * rows.shape[1] / x.size)

    g = og.load(onnx.parser.parse_model(UNRANKED % mean))
    feeds = {"flat": x.ravel(), "shape": np.int64(shape), "vector": np.int64([-1])}
    feeds.update({name: values.copy() for name, values in w.items()})
    for outputs, expected in [
        ([g["y"], g["after"]], [y.ravel(), after]),
        ([g["after"], og.grad(g["after"], g["flat"])], [after, slope]),
    ]:
        session = plain_session(export(outputs), provider)
        for _ in range(2):
            for actual, value in zip(run_session(session, feeds), expected, strict=True):
                assert_close(actual, value, 1e-5)
    assert all(np.array_equal(feeds[name], values) for name, values in w.items())


def test_a_saved_model_of_unknown_rank_still_trains_its_statistics(tmp_path):
    model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    g (float[n] flat, int64[k] shape) => (float loss)
    <float[2] gain = {1, 2}, float[2] shift = {4, 8}, float[2] mean = {0, 1}, float[2] var = {3, 5}>
    {
        x = Reshape(flat, shape)
        y, m, v = BatchNormalization<training_mode = 1>(x, gain, shift, mean, var)
        loss = ReduceSumSquare<keepdims = 0>(y)
    }
    """)
    g = og.load(export([og.load(model)["loss"]]))
    loss = run(g["result0"], {"flat": X.ravel(), "shape": np.int64(X.shape)})
    assert_close(loss, np.sum(NORMALISED**2), 1e-5)
    step = og.train.save_step(g, tmp_path / "step.onnx", g["result0"])
    assert step.statistics == ("mean", "var")
