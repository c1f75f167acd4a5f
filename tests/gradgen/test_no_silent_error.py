"""Requests whose plain answer would be a wrong finite number: each is right, NaN or refused."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import assert_close, export, run

SYSTEM = np.array([[4.0, 1], [2, 5]])


@og.custom_gradient
def bisected_root(a):
    def halve(bounds):
        middle = (bounds[0] + bounds[1]) / 2
        is_below = middle * middle < a
        return og.where(is_below, middle, bounds[0]), og.where(is_below, bounds[1], middle)

    root, above = og.scan(lambda b, _: (halve(b), None), (a * 0, a * 0 + 9), length=60)[0]
    # The second output of the loop is there to be used beside the first, and has no derivative.
    return root, lambda ct: ct / (2 * root + 0 * above)


def test_a_backward_function_that_uses_a_loops_result():
    a = og.Graph().input("a", "float64", [])
    first = og.grad(bisected_root(a), a)
    second = og.grad(first, a)
    found = run([first, second, og.grad(second, a), og.jvp(first, a, 1.0)], {"a": 4.0})
    assert_close(found, [1 / 4, -1 / 32, 3 / 256, -1 / 32], 1e-12)


@og.custom_gradient
def iterated_solve(a, b):
    held_a, held_b = og.stop_gradient(a), og.stop_gradient(b)
    x, _ = og.scan(lambda x, _: (x + (held_b - held_a @ x) / 5, None), held_b, length=80)

    def backward(ct):
        adjoint = iterated_solve(a.T, ct)
        return -og.outer(adjoint, x), adjoint

    return x, backward


def test_a_backward_function_that_calls_its_own_function():
    a = og.Graph().input("a", "float64", [2, 2])
    b = og.constant(np.array([1.0, 2]))
    ys = [iterated_solve(a, b), og.linalg.solve(a, b)]
    for _ in range(3):
        ys = [og.grad(og.sin(y), a) for y in ys]
        assert_close(*run(ys, {"a": SYSTEM}), 1e-9)


def test_one_that_calls_it_twice_is_refused_at_a_high_order_and_not_wrong():
    @og.custom_gradient
    def exponential(x):
        return og.exp(
            og.stop_gradient(x)
        ), lambda ct: ct * sum(exponential(x) for _ in range(9)) / 9

    y = x = og.Graph().input("x", "float64", [])
    y = exponential(x)
    for _ in range(3):
        y = og.grad(y, x)
        assert_close(run(y, {"x": 1.0}), np.e, 1e-12)
    with pytest.raises(og.NotDifferentiableError, match="not followed to this order"):
        og.grad(y, x)


HIDDEN = {
    "start": lambda x: og.scan(lambda s, _: (s, og.grad(s * x, x)), x * x, length=2),
    "step": lambda x: og.scan(lambda s, _: (s * x, og.grad(s * x, x)), 1.0, length=2),
    "other_state": lambda x: og.scan(
        lambda s, _: ((s[1], x), og.jvp(s[0] * x, x, 1.0)), (1.0, 1.0), length=3
    ),
    "while": lambda x: og.while_loop(lambda s: s < 9, lambda s: s + og.grad(s * x, x), x),
    "nested": lambda x: og.scan(
        lambda s, _: (s * x, og.scan(lambda t, _: (t, og.grad(t * x, x)), s, length=1)[1]),
        1.0,
        length=2,
    ),
    "vmap": lambda x: og.vmap(lambda item: og.grad(item * x, x))(og.stack([x, x * x])),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_derivative_that_a_loops_state_hides_a_dependence_from(name):
    with pytest.raises(og.NotDifferentiableError, match="depends on that Tensor too"):
        HIDDEN[name](og.Graph().input("x", "float32", []))


def test_derivatives_in_a_loop_that_miss_nothing():
    x = og.Graph().input("x", "float32", [])

    def step(state, _):
        total, count = state
        own = og.grad(total * total * x, total)
        held = og.grad(og.stop_gradient(total) * x, x)
        return (total + x, count + 1), og.stack([own, held, og.grad(count * x * x, x)])

    _, rows = og.scan(step, (x, 1.0), length=2)
    assert run(rows, {"x": np.float32(3)}).tolist() == [[18, 3, 6], [36, 6, 12]]


LENGTHS = {
    "norm": og.norm,
    "hypot": lambda x: og.hypot(x[0], x[1]),
    "ReduceL2": lambda x: og.op("ReduceL2", x, keepdims=0),
    "power": lambda x: og.sum(x * x) ** 0.5,
    "rows_of_a_scan": lambda x: og.sqrt(og.sum(og.scan(lambda s, r: (s, r * r), None, x)[1])),
    "state_of_a_scan": lambda x: og.sqrt(
        og.scan(lambda s, r: (s + r**2, None), x[0] ** 2, x[1:])[0]
    ),
}


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("name", LENGTHS)
def test_a_smooth_function_of_a_length_at_0(name, reload):
    x = og.Graph().input("x", "float64", [2])
    length, origin = LENGTHS[name](x), {"x": np.zeros(2)}
    r = 5**0.5 * length
    gradients = [og.grad(y, x) for y in ((1 + r + r * r / 3) * og.exp(-r), length**2)]
    assert not np.any(run(gradients, origin))
    if reload:
        g = og.load(export(gradients))
        x, gradients = g["x"], list(g.outputs.values())
    for mode in ("forward", "reverse"):
        kernel, square = run([og.jacobian(each, x, mode=mode) for each in gradients], origin)
        assert np.isnan(np.diag(kernel)).all()
        assert square.tolist() == [[2, 0], [0, 2]]


def test_a_scan_that_sums_something_else_keeps_the_pole():
    x = og.Graph().input("x", "float64", [2])
    _, rows = og.scan(lambda s, r: (s, r * r + abs(r + 1) - 1 + og.relu(r)), None, x)
    assert not np.isfinite(run(og.grad(og.sqrt(og.sum(rows)), x), {"x": np.zeros(2)})).any()


@pytest.mark.parametrize("spelling", [lambda d: d, abs, lambda d: 2 * d[None]])
def test_the_logarithm_of_a_determinant_that_underflows(spelling):
    a = og.Graph().input("a", "float32", [40, 40])
    matrix = np.float32(0.1 * (np.eye(40) + 0.01))
    found = run(og.grad(og.log(spelling(og.op("Det", a))), a), {"a": matrix})
    assert_close(found, np.linalg.inv(matrix), 1e-3)


def test_the_logarithm_of_an_empty_sum():
    x = og.Graph().input("x", "float32", ["n", "m"])
    y = og.op("ReduceLogSum", x, [1], keepdims=0)
    tangent = og.jvp(y, x, x)
    found = run([tangent, og.jvp(tangent, x, x)], {"x": np.zeros((2, 0), "f")})
    assert [each.tolist() for each in found] == [[0, 0], [0, 0]]


def parsed(signature, nodes, constants=""):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return onnx.parser.parse_model(f"{header} f {signature} <{constants}> {{ {nodes} }}")


@pytest.mark.parametrize("made", ["load", "op", "loop"])
def test_a_rule_that_comes_after_the_node_is_refused(made, monkeypatch):
    monkeypatch.setattr("onnxgrad.builder.primitives.foreign.USER_RULES", rules := {})
    monkeypatch.setattr("onnxgrad.builder.primitives.USER_RULES", rules)
    x = og.Graph().input("x", "float32", [1])

    def build():
        f = og.load(parsed("(float[1] x) => (float[1] y)", "y = Round(x)"))
        if made == "loop":
            return og.scan(lambda s, _: (f(s)["y"], None), x, length=1)[0]
        return f(x)["y"] if made == "load" else og.op("Round", x)

    early = build()
    og.jvp_rule("Round")(lambda y, tangents, x: tangents[0])
    with pytest.raises(og.NotDifferentiableError, match="Register the rule first"):
        og.grad(early**2, x)
    assert run(og.grad(build() ** 2 + og.round(x), x), {"x": np.float32([2.8])}) == 6


NOISE = {
    "normal": "z = RandomNormal <shape = [2]> () y = Add(x, z)",
    "seeded": "z = RandomNormal <shape = [2], seed = 3.0> () y = Add(x, z)",
    "like_a_weight": "z = RandomNormalLike <seed = 3.0> (w) y = Add(x, z)",
    "dropout_of_a_weight": "z = Dropout <seed = 7> (w, half, on) s = Sub(z, w) y = Add(x, s)",
    "in_a_branch": """s = ReduceSum <keepdims = 0> (w) c = Less(half, s)
        y = If (c) <then_branch = a () => (float[2] t) { z = RandomNormal <shape = [2]> ()
        t = Add(x, z) }, else_branch = b () => (float[2] e) { e = Identity(x) }>""",
}


@pytest.mark.parametrize("name", NOISE)
def test_each_item_and_each_call_draws_its_own(name):
    constants = "float[2] w = {1, 1}, float half = {0.5}, bool on = {1}"
    f = og.load(parsed("(float[2] x) => (float[2] y)", NOISE[name], constants))
    xs = og.Graph().input("xs", "float32", ["n", 2])
    first, second = run([og.vmap(f)(xs)["y"] for _ in range(2)], {"xs": np.zeros((2000, 2), "f")})
    assert np.allclose([first.std(0), second.std(0)], 1, atol=0.1)
    assert abs(np.mean(first * second)) < 0.1


def test_a_mapped_value_and_its_gradient_share_one_draw():
    def noisy(x):
        y = x * og.op("RandomUniform", shape=[2])
        return y, og.grad(y, x)

    xs = og.Graph().input("xs", "float32", ["n", 2])
    y, inner = og.vmap(noisy)(xs)
    found = run([y, inner, og.grad(y, xs)], {"xs": np.ones((5, 2), "f")})
    assert (found[0] == found[1]).all() and (found[0] == found[2]).all()
    assert len(np.unique(found[0])) == 10
