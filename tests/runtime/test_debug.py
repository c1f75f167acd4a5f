"""og.debug blames the first NaN or infinity that reaches a result, and no other."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.files import cli, parse


def variable(*shape, dtype="float32"):
    return og.Graph().input("x", dtype, shape)


def cause_of(y, x, value, **more):
    report = og.debug(y, x, {"x": value, **more})
    assert not report
    return report.cause


def test_a_forward_nan_is_named_with_its_module_operand_and_index():
    g = og.load(
        parse("""g (float[n, 2] x) => (float[n, 2] y)
        { ["/net/net.0/Tanh"] h = Tanh(x)  ["/net/net.1/Log"] l = Log(h)  y = Sin(l) }""")
    )
    report = og.debug(g["y"], g["x"], {"x": [[1, 2], [-1, 3], [-2, 1]]})
    cause = report.cause
    assert (cause.node, cause.module, cause.is_backward) == ("/net/net.1/Log", "net.1", False)
    assert cause.index == (1, 0)
    for words in ("from -0.964 to 0.9951", "-0.7616 at that index", "2 of 6", "positive operand"):
        assert words in str(report)


BACKWARD = {
    "Sqrt": (og.sqrt, 0, "under the root"),
    "Acos": (og.arccos, 1, "steep at both ends"),
    "Pow": (lambda x: x**0.3, 0, "power below 1"),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_infinity_leads_to_its_forward_node(name, dtype):
    function, singular, advice = BACKWARD[name]
    x = variable("n", dtype=dtype)
    cause = cause_of(og.sin(function(x * 2)), x, [0.25, 0.25, singular / 2])
    assert cause.is_backward and cause.forward.startswith(name) and cause.index == (2,)
    assert advice in cause.advice


def scattered(a):
    return og.index_add(og.zeros([3]), og.constant([0, 1, 2]), 0, a)[1:]


# Each drops element 0 of three, and keeps element 2.
DROPS = {
    "where": lambda a: og.where(np.arange(3) > 0, a, 0),
    "slice": lambda a: a[1:],
    "gather": lambda a: a[og.constant([2, 2, 1])],
    "after a product": lambda a: (a[:, None] @ np.ones((1, 4), np.float32))[1:],
    "after a softmax": lambda a: og.softmax(og.stack([a, a * 2], 1))[1:],
    "after a scatter": scattered,
    "in a loop": lambda a: og.scan(lambda s, _: (s * 2, None), a, length=3)[0][1:],
    "in a branch": lambda a: og.cond(a[1] > 0, lambda: a * 2, lambda: a)[1:],
}


@pytest.mark.parametrize("drop", DROPS)
def test_a_nan_that_is_dropped_is_not_blamed(drop):
    x = variable(3)
    y = DROPS[drop](og.sqrt(x) + og.arcsin(x)).sum()
    assert og.debug(y, x, {"x": [-0.5, 0.5, 0.5]})
    cause = cause_of(y, x, [-0.5, 0.5, 2])
    assert (cause.forward, cause.index) == ("Asin", (2,))
    # Of one node's bad elements, too, only those that arrive count.
    cause = cause_of(y, x, [-0.5, 0.5, -0.5])
    assert (cause.forward, cause.index) == ("Sqrt", (2,))


def test_of_two_that_arrive_the_earlier_is_blamed():
    x = variable(2)
    assert cause_of((og.sqrt(x) + og.arcsin(x)).sum(), x, [2, -0.5]).forward == "Sqrt"
    assert cause_of((og.arcsin(x) + og.sqrt(x)).sum(), x, [2, -0.5]).forward == "Asin"


def test_an_overflow_is_blamed_and_not_the_division_that_makes_it_nan():
    x = variable(2, dtype="float16")
    cause = cause_of(og.exp(x * 100) / 3 - x, x, [0.01, 1])
    assert (cause.forward, cause.index, cause.value) == ("Exp", (1,), np.inf)


def test_a_mask_is_blamed_only_where_it_becomes_nan():
    g = og.Graph()
    x, keep = g.input("x", "float32", [2, 2]), g.input("keep", "bool", [2, 2])
    y = og.softmax(og.where(keep, og.arcsin(x), -np.inf)) * x
    assert og.debug(y, x, {"x": np.zeros((2, 2)), "keep": np.tri(2) > 0})
    assert cause_of(y, x, [[0, 0], [0, 2]], keep=np.tri(2) > 0).forward == "Asin"
    cause = cause_of(y, x, np.zeros((2, 2)), keep=[[True, True], [False, False]])
    assert (cause.forward, cause.index) == ("Softmax", (1, 0))
    assert "unmasked" in cause.advice


def test_a_bad_input_or_weight_is_named():
    x = variable(2)
    y = og.tanh(x * x.graph.weight("w", np.float32([1, 2])))
    assert "input 'x' holds NaN" in cause_of(y, x, [0, np.nan]).summary
    y = og.tanh(x * x.graph.weight("broken", np.float32([np.nan, 2])))
    assert "weight 'broken' holds NaN" in cause_of(y, x, [0, 1]).summary


def test_nested_loops_give_the_step_of_each():
    x = variable(3, 4, 2)

    def outer(total, block):
        return og.scan(lambda s, row: (s + og.sqrt(row), None), total, block)[0], None

    y, value = og.scan(outer, og.zeros([2]), x)[0], np.ones((3, 4, 2))
    value[1, 2, 1] = value[2, 0, 0] = -1
    cause = cause_of(y, x, value)
    assert (cause.forward, cause.steps, cause.index, cause.is_backward) == (
        "Sqrt",
        (1, 2),
        (1,),
        False,
    )
    cause = cause_of(y, x, np.maximum(value, 0))
    assert (cause.forward, cause.steps, cause.index, cause.is_backward) == (
        "Sqrt",
        (0, 3),
        (0,),
        True,
    )


def test_a_backward_loop_without_a_state_is_entered():
    x = variable(4, 2)
    y = og.scan(lambda _, row: (None, og.sqrt(row)), None, x)[1]
    model = og.to_onnx({"dx": og.grad(y, x)}, target="cpu")
    assert "Scan" in [node.op_type for node in model.graph.node]
    cause = cause_of(y, x, [[1, 1], [1, 0], [1, 1], [1, 1]])
    assert (cause.forward, cause.steps, cause.index) == ("Sqrt", (2,), (1,))


def test_rows_of_a_loop_that_are_dropped_are_not_blamed():
    x = variable("t")
    rows = og.scan(lambda _, row: (_, og.log(row)), og.zeros([]), x)[1]
    assert cause_of(rows[5:], x, [-1] * 5 + [1, 1, -1, -1]).steps == (7,)


def test_a_while_loop_is_followed_to_its_overflow():
    x = variable()
    cause = cause_of(og.while_loop(lambda s: s < np.inf, lambda s: s * s, x), x, 10)
    assert (cause.forward, cause.steps) == ("Mul", (5,))


def test_a_nan_is_followed_through_a_sequence():
    g = og.load(
        parse("""g (float[3] x, int64 i) => (float[3] y) {
            [root] r = Sqrt(x)  none = SequenceEmpty()  one = SequenceInsert(none, r)
            both = SequenceInsert(one, x)  y = SequenceAt(both, i) }""")
    )
    cause = cause_of(g["x"] * og.stop_gradient(g["y"]), g["x"], [1, -1, 1], i=0)
    assert (cause.node, cause.index) == ("root", (1,))


def test_all_runs_share_one_random_draw():
    x = variable(200)
    cause = cause_of(og.log(x * og.op("RandomNormalLike", x))[100:], x, np.ones(200))
    assert cause.forward == "Log" and cause.index[0] >= 100


def chain(gain, depth=12):
    y = x = variable(1, 4)
    for i in range(depth):
        y = y @ x.graph.weight(f"w{i}", gain * np.eye(4, dtype=np.float32))
    return og.debug(y, x, {"x": np.ones((1, 4))})


@pytest.mark.parametrize(
    ("gain", "verdict"),
    [(0.2, "vanishes from 'w5'"), (1, "neither vanishes nor explodes"), (5, "explodes from 'w4'")],
)
def test_a_finite_gradient_is_shown_layer_by_layer(gain, verdict):
    report = chain(gain)
    assert report and verdict in str(report)
    assert [layer.name for layer in report.layers] == [f"w{i}" for i in range(12)]
    norms = [layer.norm for layer in (*report.gradients, *report.layers)]
    np.testing.assert_allclose(norms, 2.0 * float(gain) ** np.arange(12, -1, -1), 1e-5)


def test_the_command_exits_with_1_and_reads_a_step_with_its_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 2}>
        { h = MatMul(x, w)  [root] y = Sqrt(h) }""")
    onnx.save(model, "m.onnx")
    np.savez("good.npz", x=[[1, 1]], target=[[0, 0]])
    np.savez("bad.npz", x=[[1, 0]], target=[[0, 1]])
    np.save("x.npy", [[1, 0]])
    status, out, _ = cli("debug", "m.onnx", "--inputs", "x.npy")
    assert status == 1 and "'root' (Sqrt)" in out

    trainer = og.train.Trainer(
        og.train.save_step("m.onnx", "step.onnx", "mse", "w", og.train.SGD(5))
    )
    status, out, _ = cli("debug", "step.onnx", "--inputs", "good.npz")
    assert status == 0 and "finite" in out
    status, out, _ = cli("debug", "step.onnx", "--inputs", "bad.npz")
    assert status == 1 and "backward pass" in out and "'root' (Sqrt)" in out and "'w'" in out
    trainer.step(dict(np.load("good.npz")))
    trainer.save("later.safetensors")
    status, out, _ = cli("debug", "step.onnx", "-i", "good.npz", "--state", "later.safetensors")
    assert status == 1 and "forward pass" in out
    assert cli("debug", "m.onnx", "--state", "later.safetensors").status == 2
