"""Items that take different paths go together under vmap, and forward mode takes one loop."""

import numpy as np
import pytest
from onnx import AttributeProto

import onnxgrad as og

TABLE = np.array([0.5, 1.5, 0.7, 1.1])


def loops_of(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.type == AttributeProto.GRAPH)
    own = [node for node in graph.node if node.op_type in ("Loop", "Scan")]
    return own + [node for each in inner for node in loops_of(each)]


def run(outputs, **feeds):
    return og.Session(outputs, threads=1).run(feeds)


def root(x, w, k):
    """The step that an item would take after its last has a root of a negative number."""
    return og.while_loop(
        lambda s: abs(s) > 0.3, lambda s: w * og.sqrt(abs(s) - 0.3) * s / abs(s), x + k * 0.01
    )


def past_the_end(x, w, k):
    def step(state):
        i, s = state
        return i + 1, og.sin(s * w) * og.take(TABLE, i) + (12 // (4 - i)).astype("float64")

    return og.while_loop(lambda state: state[0] < 4, step, (k, x))[1]


def endless_if_skipped(x, w, k):
    def doubled():
        return og.while_loop(lambda s: s < 3, lambda s: s * (1 + w), x)

    return og.cond(x > 0, doubled, lambda: x * w + k * 0.5)


def nested(x, w, k):
    def step(s):
        return og.scan(lambda t, _: (t + w * og.cos(t) ** 2 + 0.2, None), s, length=k + 1)[0]

    return og.while_loop(lambda s: s < 1, step, x, max_steps=k + 2)


def bad_index_and_pole(x, w, k):
    return og.cond(
        (k < 4) & (x > 0), lambda: og.log(x * w) * og.take(TABLE, k), lambda: og.sqrt(w * w + x * x)
    )


CASES = root, past_the_end, endless_if_skipped, nested, bad_index_and_pole
X, K = np.array([0.9, -0.6, 0.2, 0.0, 1.7]), np.array([0, 4, 3, 1, 4])


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_each_item_gets_what_it_would_get_alone(function):
    g = og.Graph()
    w, x, k = g.input("w", "float64", []), g.input("x", "float64", []), g.input("k", "int64", [])
    xs, ks = g.input("xs", "float64", ["n"]), g.input("ks", "int64", ["n"])

    def derivatives(x, k):
        y = function(x, w, k)
        dx, dw = og.grad(y, [x, w])
        return {"y": y, "dx": dx, "dw": dw, "dwx": og.jvp(dw, x, 1.0)}

    session = og.Session(derivatives(x, k), threads=1)
    alone = [session.run({"w": 0.8, "x": a, "k": b}) for a, b in zip(X, K, strict=True)]
    expected = {name: np.array([each[name] for each in alone]) for name in alone[0]}
    inside = og.Session(og.vmap(derivatives)(xs, ks), threads=1)
    for rows in slice(None), slice(1, 2), slice(0):
        for name, found in inside.run({"w": 0.8, "xs": X[rows], "ks": K[rows]}).items():
            np.testing.assert_allclose(found, expected[name][rows], 1e-11, 1e-13, equal_nan=False)

    model = og.to_onnx({"y": og.vmap(lambda x, k: function(x, w, k))(xs, ks)})
    assert len(loops_of(model.graph)) == len(loops_of(og.to_onnx({"y": function(x, w, k)}).graph))
    saved = og.load(model)
    dx, dw = og.grad(saved["y"], [saved["xs"], saved["w"]])
    found = run({"dx": dx, "dw": dw, "dwx": og.grad(dw, saved["xs"])}, w=0.8, xs=X, ks=K)
    expected["dw"] = expected["dw"].sum()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], 1e-11, 1e-13, equal_nan=False)


def test_the_gradient_of_a_while_loop_is_not_taken_item_by_item():
    g = og.Graph()
    w, xs = g.input("w", "float64", []), g.input("xs", "float64", ["n"])
    model = og.to_onnx({"d": og.vmap(lambda x: og.grad(root(x, w, 0), w))(xs)})
    assert len(loops_of(model.graph)) == 2


def test_an_item_that_is_running_still_fails_on_a_bad_index():
    ks = og.Graph().input("ks", "int64", ["n"])
    table = og.constant(TABLE)
    y = og.vmap(lambda k: og.cond(k > 0, lambda: table[k], lambda: table[0]))(ks)
    assert run({"y": y}, ks=[-9, 1])["y"].tolist() == [0.5, 1.5]
    with pytest.raises(og.Error):
        run({"y": y}, ks=[9, 1])


@pytest.mark.parametrize("is_while", [False, True])
def test_forward_mode_takes_one_loop_that_records_nothing(is_while):
    def step(xp, s, k):
        return s + 0.1 * k * xp.exp(-s)

    def end(k):
        s = np.array([0.1, 0.4])
        for _ in range(5):
            s = step(np, s, k)
        return s

    g = og.Graph()
    start, k = g.input("start", "float64", ["n"]), g.input("k", "float64", [])
    if is_while:
        y = og.while_loop(lambda s: s[0] < 0.75, lambda s: step(og, s, k), start)
    else:
        y = og.scan(lambda s, _: (step(og, s, k), None), start, length=5)[0]
    first = og.jvp(y, k, 1.0)
    outputs = {"y": y, "first": first, "second": og.jvp(first, k, 1.0), "j": og.jacobian(y, k)}
    model = og.to_onnx(outputs, target="cpu")
    (loop,) = loops_of(model.graph)
    assert len(loop.output) == len(loop.input) - 2
    found = run(model, start=[0.1, 0.4], k=2.0)
    exact = [end(each + 1e-30j).imag * 1e30 for each in (2, 2 + 1e-5, 2 - 1e-5)]
    np.testing.assert_allclose(found["y"], end(2))
    np.testing.assert_allclose([found["first"], found["j"]], [exact[0]] * 2)
    np.testing.assert_allclose(found["second"], (exact[1] - exact[2]) / 2e-5)
    saved = og.load(model)
    again = run({"d": og.grad(saved["first"], saved["k"])}, start=[0.1, 0.4], k=2.0)
    np.testing.assert_allclose(again["d"], found["second"].sum())
