"""og.jvp_rule, og.custom_gradient, and operators that have no rule."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.builder.importer.registry import IMPORTERS
from onnxgrad.builder.primitives import USER_RULES
from support.running import assert_close, export, run, run_model
from support.text_models import parse


@pytest.fixture(autouse=True)
def _no_rules_left_behind():
    yield
    USER_RULES.clear()


def _vector(dtype="float64"):
    return og.Graph().input("x", dtype, ["n"])


# ONNX Runtime runs this operator, and ONNX has no schema for it.
INVERSE = """m (float[N, N] x) => (float[N] y) <float[2] w = {1, -2}> {
  h = com.microsoft.Inverse(x)  c = Cast<to = 1>(h)  t = Transpose(c)  y = MatMul(w, t)
}"""


def _inverse(y, tangents, x):
    return -(y @ tangents[0] @ y)


@pytest.mark.parametrize("shapes", ["stated", "declared"])
@pytest.mark.parametrize("is_early", [False, True], ids=["after_loading", "before_loading"])
def test_rule_at_all_orders(is_early, shapes, provider, monkeypatch):
    monkeypatch.delitem(IMPORTERS, ("com.microsoft", "Inverse"))
    model = parse(INVERSE)
    like_input = (lambda x: x) if shapes == "stated" else None
    register = og.jvp_rule("Inverse", "com.microsoft", shapes=like_input)
    if shapes == "declared":
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, [7, 7]))
    if is_early:
        register(_inverse)
    g = og.load(model)
    register(_inverse)
    x, y = g["x"], g["y"]
    adjugate = og.trace(x) * og.eye(2) - x
    exact = (adjugate / (x[0, 0] * x[1, 1] - x[0, 1] * x[1, 0])) @ g["w"]
    for _ in range(3):
        pairs = [og.jvp(y, x, x.T), og.jvp(exact, x, x.T)]
        y, exact = og.grad(og.sin(y), x), og.grad(og.sin(exact), x)
        both = og.to_onnx({f"r{i}": t for i, t in enumerate([*pairs, y, exact])})
        found = run_model(both, {"x": np.float32([[2, 0.3], [-0.5, 1.5]])}, provider)
        for a, b in zip(found[::2], found[1::2], strict=True):
            assert_close(a, b, 1e-5)


def test_a_lost_rank_is_reported_where_it_was_lost():
    og.jvp_rule("Foo", "mine")(lambda y, tangents, x: tangents[0])
    g = og.load(parse(INVERSE.replace("com.microsoft.Inverse", "mine.Foo")))
    with pytest.raises(og.Error, match=r"Foo \(node 'h'\): later operators need the rank"):
        og.grad(g["y"], g["x"])


def test_rule_for_several_inputs_and_outputs(provider):
    @og.jvp_rule("Pair", "mine", shapes=lambda a, _, b, n: [a, ("float64", [None])])
    def _(y, tangents, a, absent, b, n):
        da, nothing, db, dn = tangents
        assert absent is nothing is dn is None
        return da * b + a * db, None

    x = _vector()
    product, other = og.op("Pair", x, None, og.sin(x), np.int64(1), outputs=2, domain="mine")
    assert (product.shape, other.ndim) == (x.shape, 1)
    values = np.array([0.5, 2.0])
    slope, hessian = run([og.grad(product, x), og.hessian(product, x)], {"x": values}, provider)
    assert_close(slope, np.sin(values) + values * np.cos(values), 1e-12)
    assert_close(np.einsum("iii->i", hessian), 2 * np.cos(values) - values * np.sin(values), 1e-12)


def test_rule_replaces_a_built_in_one_in_a_loop(provider):
    og.jvp_rule("Round")(lambda y, tangents, x: tangents[0])
    x = _vector()
    y, _ = og.scan(lambda h, _: (og.op("Round", h) * 2, None), x, length=3)
    assert_close(run([y, og.grad(y, x)], {"x": [1.2]}, provider), [[8], [8]], 0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda y, dx, x: dx[0] * dx[0], "not linear"),
        (lambda y, dx, x: dx[0] + 1, "not linear"),
        (lambda y, dx, x: og.sign(dx[0]), "not linear"),
        (lambda y, dx, x: og.cos(x), "not linear"),
        (lambda y, dx, x: dx[0][1:], "returns Tensor"),
        (lambda y, dx, x: None, "must return a tangent"),
    ],
)
def test_bad_rules(rule, message):
    og.jvp_rule("Odd", "mine", shapes=lambda x: x)(rule)
    x = og.Graph().input("x", "float32", [3])
    with pytest.raises(og.Error, match=message):
        og.jvp(og.op("Odd", x, domain="mine"), x, 1.0)


def test_one_message_lists_every_blocking_node():
    g = og.load(
        parse("""m (float[2] x, bool c) => (float[2] y) <float[2] a, float[2] b, float[2] off> {
          a = mine.Foo(x)  b = mine.Foo(a)  off = mine.Aside(c)  p = Mul(b, off)
          y = If(c) <
            then_branch = t () => (float[2] r) { r = mine.Bar(p) },
            else_branch = f () => (float[2] s) { s = mine.Baz(x) }>
        }""")
    )
    with pytest.raises(og.Error) as caught:
        og.grad(g["y"], g["x"])
    listed = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:-1]]
    assert listed == ["Foo (nodes 'a', 'b')", "Bar (node 'r')", "Baz (node 's')"]


def test_unknown_operators_off_the_path_pass_through():
    model = parse("""m (float[N] x, float[N] v) => (float[N] y, int64[?] z) {
      a, "", z = mine.Foo<names = ["p", "q"], table = float[2] {1, 2}>(v, "", v)
      c = Cast<to = 1>(a)  y = Mul(x, c)
    }""")
    g = og.load(model)
    exported = og.to_onnx({"z": g["z"], "slope": og.grad(g["y"], g["x"])})
    foo, cast = exported.graph.node[:2]
    assert (foo.domain, foo.input, foo.output) == ("mine", ["v", "", "v"], ["a", "", "z"])
    assert list(foo.attribute) == list(model.graph.node[0].attribute)
    assert cast.op_type == "Cast"


@og.custom_gradient
def stable_softplus(x):
    y = og.log(1 + og.exp(x))
    return y, lambda ct: ct * (1 - og.exp(-y))


@og.custom_gradient
def clip_gradient(x, bound):
    return x, lambda ct: og.clip(ct, -bound, bound)


def test_linear_gradient_works_in_both_modes_at_all_orders(provider):
    x = _vector()
    y, exact = stable_softplus(x * x), og.softplus(x * x)
    feeds = {"x": np.array([-1.0, 0.2, 1.5])}
    assert_close(*run([og.laplacian(y, x), og.laplacian(exact, x)], feeds, provider), 1e-12)
    for derive in (og.grad, lambda y, x: og.jvp(y, x, x), og.grad):
        y, exact = derive(og.sin(y), x), derive(og.sin(exact), x)
        assert_close(*run([y, exact], feeds, provider), 1e-12)
    first = og.grad(stable_softplus(x), x)
    assert_close(run([first, og.grad(first, x) + 1], {"x": [1e3]}, provider), [[1], [1]], 0)


def test_backward_reads_intermediates_and_the_function_closes_over_a_weight(provider):
    g = og.Graph()
    x, w = g.input("x", "float64", ["n"]), g.weight("w", 1.5)

    @og.custom_gradient
    def doubled_slope(x, ignored):
        inner = x * w
        return [og.sin(inner), x], lambda a, b: (2 * a * w * og.cos(inner) + b, None)

    y, same = doubled_slope(x, x)
    values = np.array([0.4, 1.0])
    found = [*og.grad(y + same, [x, w]), og.laplacian(y, x), og.grad(og.grad(y, x), w)]
    dx, dw, curvature, mixed = run(found, {"x": values}, provider)
    sin, cos = np.sin(1.5 * values), np.cos(1.5 * values)
    assert_close(dx, 3 * cos + 1, 1e-12)
    assert_close(dw, np.sum(values * cos), 1e-12)
    assert_close(curvature, -4.5 * sin, 1e-12)
    assert_close(mixed, np.sum(2 * cos - 3 * values * sin), 1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_clipping_sees_the_whole_cotangent(dtype, provider):
    x = _vector(dtype)
    h = clip_gradient(x, 1.0)
    first = og.grad(h * h + h, x)
    found = run([first, og.grad(first * 0.25, x)], {"x": np.array([-2, -0.25, 3], dtype)}, provider)
    assert_close(found, [[-1, 0.5, 1], [0, 0.5, 0]], 0)
    with pytest.raises(og.Error, match=r"clip_gradient.*no forward mode"):
        og.jvp(h, x, 1.0)
    with pytest.raises(og.Error, match="no forward mode"):
        export([og.jacobian(h, x, mode="forward")])


def test_clipping_in_each_step_of_a_loop_and_in_a_branch(provider):
    x = _vector()

    def step(h, _):
        return og.cond(h.sum() > 0, lambda: clip_gradient(h, 2.0) * 3, lambda: h * 3), None

    y, _ = og.scan(step, x * 5, length=3)
    slope = og.grad(y, x)
    assert [run(slope, {"x": [sign]}, provider)[0] for sign in (1.0, -1.0)] == [10, 135]


def test_gradients_nest_and_hide_what_has_no_rule(provider):
    @og.custom_gradient
    def outer(x):
        y = clip_gradient(og.round(x), 0.1)
        return y, lambda ct: ct + 1

    x = _vector()
    assert_close(run(og.grad(outer(x), x), {"x": [0.3]}, provider), [2], 0)


def test_backward_sees_the_same_random_numbers(provider):
    @og.custom_gradient
    def noisy(x):
        noise = og.op("RandomUniformLike", x)
        return x * noise, lambda ct: ct * noise

    x = _vector("float32")
    y = noisy(x)
    assert_close(*run([y, og.grad(y, x)], {"x": np.ones(5, np.float32)}, provider), 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "must return a pair"),
        (lambda x: (x > 0, lambda ct: ct), "float Tensor"),
        (lambda x: (x, lambda ct: (ct, ct)), "2 gradients for 1"),
        (lambda x: (x, lambda ct: og.stack([ct, ct])), "returns Tensor"),
    ],
)
def test_bad_gradients(function, message):
    with pytest.raises(og.Error, match=message):
        og.custom_gradient(function)(_vector())
