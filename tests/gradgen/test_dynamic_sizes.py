"""Empty batches, sizes that turn out to be 1, and inputs of unknown rank."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import assert_close, export, plain_session, run, run_session

BINARY = {
    "add": og.add,
    "multiply": og.multiply,
    "divide": og.divide,
    "power": og.power,
    "maximum": og.maximum,
    "where": lambda a, b: og.where(a > b, og.log(a), og.sqrt(b)),
    "clip": lambda a, b: og.clip(a, b, 1.5),
    "Sum": lambda a, b: og.op("Sum", a, b, a),
    "Expand": lambda a, b: og.op("Expand", a, og.op("Shape", b)),
    "matmul": lambda a, b: (a[..., None, None] @ b[..., None, None])[..., 0, 0],
}


def two_orders(function, shapes, dtype="float64"):
    g = og.Graph()
    xs = [g.input(f"x{i}", dtype, shape) for i, shape in enumerate(shapes)]
    y = og.sin(function(*xs))
    first = og.grad(y, xs)
    return [y, *first, *og.jvp(first, xs, xs), *og.grad(first, xs, xs)]


@pytest.mark.parametrize("name", BINARY)
def test_dynamic_sizes_that_turn_out_to_be_1_or_0(name, provider):
    rng = np.random.default_rng(0)
    session = plain_session(export(two_orders(BINARY[name], [[None] * 2] * 2)), provider)
    pairs = [
        ((1, 3), (2, 1)),
        ((2, 3), (1, 1)),
        ((1, 1), (2, 3)),
        ((0, 3), (1, 3)),
        ((1, 1), (2, 0)),
    ]
    for shapes in pairs:
        feeds = {f"x{i}": rng.uniform(0.5, 2, shape) for i, shape in enumerate(shapes)}
        actual = run_session(session, feeds)
        assert [each.shape for each in actual] == [np.broadcast_shapes(*shapes), *shapes * 3]
        for a, b in zip(
            actual, run(two_orders(BINARY[name], shapes), feeds, provider), strict=True
        ):
            assert_close(a, b, 1e-12)


def columns(x):
    return np.float32([1, 2, 3]) * x


BATCHED = {
    **{f.__name__: f for f in (og.softmax, og.log_softmax, og.layer_norm, og.sort, og.flatten)},
    **{
        f"{f.__name__}-{axis}": lambda x, f=f, axis=axis: f(x, axis)
        for f in (og.sum, og.prod, og.norm, og.cumsum, og.cumprod, og.logcumsumexp, og.flip)
        for axis in (0, 1)
    },
    **{
        f.__name__: lambda x, f=f: f(x, 1)
        for f in (og.max, og.mean, og.var, og.logsumexp, og.repeat_interleave, og.pad)
    },
    "softmax-0": lambda x: og.softmax(x, 0),
    "sort-0": lambda x: og.sort(x, 0),
    "gram": lambda x: x.T @ x,
    "pairs": lambda x: x @ x.T,
    "batched_matmul": lambda x: x[:, :, None] @ x[:, None, :],
    "det": lambda x: og.det(x[:, :, None] * x[:, None, :] + np.eye(3)),
    "kron": lambda x: og.kron(x, x),
    "tile": lambda x: og.tile(x, [2, 2]),
    "view": lambda x: og.view(x, [-1, 1, 3]),
    "repeat": lambda x: og.repeat_interleave(x, [2, 0, 1], 1),
    "repeat_rows": lambda x: og.repeat_interleave(x, og.arange(x.shape[0]) + 1, 0),
    "kthvalue": lambda x: og.kthvalue(x, 2)[0],
    "take": lambda x: x[:, [0, 0, -1]],
    "take_rows": lambda x: x[og.arange(x.shape[0])],
    "mask": lambda x: x[x > 0],
    "strided": lambda x: x[::2, ::-2],
    "gather_nd": lambda x: og.gather_nd(x, og.zeros([x.shape[0], 2], "int64")),
    "index_put": lambda x: og.index_put(x, [og.arange(x.shape[0])], x * x),
    "put_along_axis": lambda x: og.put_along_axis(x, [[1]], x[:, :1], 1),
    "concatenate": lambda x: og.concatenate([x, og.ones([1, 3]), x]),
    "reflect": lambda x: og.pad(x, [(0, 0), (1, 2)], "reflect"),
    "triu": og.triu,
    "ReduceMean": lambda x: og.op("ReduceMean", x, [0]),
    "Gemm": lambda x: og.op("Gemm", x, x, np.ones(3), transA=1),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_of_0_or_1(name, provider):
    def model(batch):
        g = og.Graph()
        x, w = g.input("x", "float32", [batch, 3]), g.weight("w", np.float32([1, 2, 3]))
        y = og.sin(BATCHED[name](x * w))
        first = og.grad(y, [x, w])
        return export([y, *first, *og.hvp(y, [x, w], [x, w])])

    dynamic = model("n")
    for batch, optimize in ((0, True), (1, False)):
        feeds = {"x": np.float32([[0.3, -0.2, 0.5]])[:batch]}
        actual = run_session(plain_session(dynamic, provider, optimize), feeds)
        expected = run_session(plain_session(model(batch), provider, optimize), feeds)
        assert [each.shape for each in actual[1:]] == [(batch, 3), (3,)] * 2
        assert batch or not np.any([actual[2], actual[4]])
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 1e-5, equal_nan=False, strict=True)


UNRANKED = (
    """<ir_version: 8, opset_import: ["": 18]> g (float[] x, float w) => (float[] y) {{ {} }}"""
)


@pytest.mark.parametrize(
    ("body", "slope"),
    [
        ("t = Tanh(x) y = Mul(t, x)", lambda x: np.tanh(x) + x / np.cosh(x) ** 2),
        ("t = Relu(x) y = Mul(t, w)", lambda x: 2.0 * (x > 0)),
        ("t = Mul(x, x) y = ReduceSum<keepdims=0>(t)", lambda x: 2 * x),
        ("t = Mul(x, x) y = ReduceSum(t)", lambda x: 2 * x),
        ("t = Mul(x, x) y = ReduceMean<keepdims=0>(t)", lambda x: 2 * x / x.size),
        ("s = Constant<value_ints=[-1]>() t = Reshape(x, s) y = Exp(t)", np.exp),
        ("t = Squeeze(x) y = Exp(t)", np.exp),
        ("t = Flatten<axis=0>(x) y = Exp(t)", np.exp),
        ("s = Constant<value_ints=[0]>() t = Unsqueeze(x, s) y = Exp(t)", np.exp),
    ],
)
def test_an_input_of_unknown_rank(body, slope, provider):
    g = og.load(onnx.parser.parse_model(UNRANKED.format(body)))
    model = og.to_onnx({"dx": og.grad(g["y"], g["x"]), "dw": og.grad(g["y"], g["w"])})
    session = plain_session(model, provider)
    for shape in [(3,), (2, 1, 2)]:
        x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
        assert_close(run_session(session, {"x": x, "w": np.float32(2)})[0], slope(x), 1e-5)


def test_a_rule_that_needs_the_unknown_rank_says_so():
    g = og.load(onnx.parser.parse_model(UNRANKED.format("y = Softmax<axis=0>(x)")))
    with pytest.raises(og.Error, match=r"Softmax.*rank of 'x'"):
        og.grad(g["y"], g["x"])
