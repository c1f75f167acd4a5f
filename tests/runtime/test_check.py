import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.export.passes.lower import LOWERINGS
from onnxgrad.gradgen import registry
from support.running import DATA

DTYPES = ["float16", "float32", "float64"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def variable(dtype="float32", shape=("n", 3)):
    return og.Graph().input("x", dtype, shape)


def failure(*args, **kwargs):
    with pytest.raises(og.CheckError) as caught:
        og.check(*args, **kwargs)
    assert not caught.value.report.passed
    return caught.value


def first_failed(error):
    return next(row for row in error.report.rows if row.problem)


def spoil(monkeypatch, table, op, applies=lambda result: True):
    """Make the results of a rule 1% too large."""
    rule = table[op]

    def spoilt(*args):
        return [r * 1.01 if r is not None and applies(r) else r for r in rule(*args)]

    monkeypatch.setitem(table, op, spoilt)


def network(dtype, activation=og.relu):
    g = og.Graph()
    x = g.input("x", dtype, ["n", 2, "h", "w"])
    kernels = [g.weight(f"k{c}", (normal(4, c, 3, 3) / 4).astype(dtype)) for c in (2, 4)]
    hidden = activation(og.op("Conv", x, kernels[0], pads=[1] * 4))
    pooled = og.op("MaxPool", hidden, kernel_shape=[2, 2], strides=[2, 2])
    y = og.tanh(og.relu(og.op("Conv", pooled, kernels[1], pads=[1] * 4)).mean((2, 3)))
    return y, [x, *kernels]


def test_the_report_has_every_order_at_two_sizes(provider):
    x = variable()
    report = og.check(og.tanh(x), x, order=3, provider=provider)
    assert report.passed
    assert [row.order for row in report.rows] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len({row.sizes for row in report.rows}) == 2
    assert list(report.errors) == [1, 2, 3]
    assert all(0 < error < 1e-6 for error in report.errors.values())
    assert "order 3" in str(report)
    assert list(x.graph.inputs) == ["x"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_rule_that_is_one_percent_off_is_caught_at_its_order(monkeypatch, dtype, order, provider):
    rule = registry.JVP[P.Sin]

    def spoilt(node, inputs, outputs, tangents):
        (x,), (dx,) = inputs, tangents
        if node.origin.order:
            return rule(node, inputs, outputs, tangents)
        # Exact in value and in the derivatives below `order`; 1% off in that one.
        offset = x - og.stop_gradient(x)
        exact = og.stop_gradient([og.cos(x), -og.sin(x), -og.cos(x) / 2][order - 1])
        return [dx * (og.cos(x) + 0.01 * exact * offset ** (order - 1))]

    monkeypatch.setitem(registry.JVP, P.Sin, spoilt)
    x = variable(dtype)
    row = first_failed(failure(og.sin(x), x, order=3, provider=provider))
    assert row.order == order
    assert 0.003 < row.error < 0.011
    if order > 1:
        og.check(og.sin(x), x, order=order - 1, provider=provider)


def test_a_fault_in_a_rule_that_only_derivatives_use_is_caught(monkeypatch):
    x = variable()
    spoil(monkeypatch, registry.JVP, P.Cos)
    assert first_failed(failure(og.sin(x), x)).order == 2


@pytest.mark.parametrize("op", [P.MatMul, P.ReduceSum])
def test_a_wrong_transpose_is_caught(monkeypatch, op):
    x = variable()
    spoil(monkeypatch, registry.TRANSPOSE, op)
    y = og.tanh(x @ normal(3, 4).astype("float32")).sum(1)
    assert "reverse mode" in str(failure(y, x, order=1))


def test_a_fault_in_float32_alone_is_caught(monkeypatch, provider):
    x = variable()
    with monkeypatch.context() as patch:
        spoil(patch, registry.JVP, P.Tanh, lambda result: result.dtype == np.float32)
        assert "own dtypes" in str(failure(og.tanh(x), x, provider=provider))
    wrong = [lambda y, x: og.sin(x + np.pi / 2) * 1.01 if x.dtype == np.float32 else None]
    monkeypatch.setitem(LOWERINGS, P.Cos, wrong)
    assert first_failed(failure(og.sin(x), x, provider=provider)).order == 1
    assert first_failed(failure(og.cos(x), x, provider=provider)).order == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_network_with_kinks_passes_and_a_fault_in_it_does_not(monkeypatch, dtype, provider):
    feeds = {"x": np.maximum(normal(2, 2, 16, 12), 0)}
    og.check(*network(dtype), feeds, provider=provider)
    spoil(monkeypatch, registry.JVP, P.Relu)
    assert first_failed(failure(*network(dtype), feeds, provider=provider)).order == 1


def test_one_wrong_element_among_many_is_caught(provider):
    x, feeds = variable(shape=(23, 32, 32)), {"x": normal(23, 32, 32)}
    y = og.tanh(x)
    og.check(y, x, feeds, order=3, provider=provider)
    og.check(y.sum(), x, feeds, provider=provider)
    mask = np.zeros(x.shape, np.float32)
    mask[7, 8, 9] = 0.01
    error = failure(y + mask * (y - og.stop_gradient(y)), x, feeds, provider=provider)
    assert "1 of 23552 elements" in str(error)
    assert "og.stop_gradient" in str(error)
    assert pickle.loads(pickle.dumps(error)).report == error.report


KINKS = {
    "relu": og.relu,
    "abs": og.abs,
    "abs_squared": lambda x: og.abs(x) * og.abs(2 * x),
    "max": lambda x: x.max(1),
    "median": lambda x: og.kthvalue(x, 2)[0],
    "clip": lambda x: og.clip(x, 0, 1),
    "floor": lambda x: x * og.floor(x),
    "norm": lambda x: og.norm(x, axis=1),
    "sum_of_relus": lambda x: og.relu(x).sum(),
    "rounds_to_the_kink": lambda x: og.relu((x + 0.1) * 3 - 0.3),
}


@pytest.mark.parametrize("name", KINKS)
def test_feeds_exactly_on_kinks_pass_and_hide_no_fault(name, provider):
    x = variable(shape=(3, 3))
    feeds = {"x": [[0, 0, 0], [1, 1, 1], [0, 1, 0]]}
    y = og.sin(KINKS[name](x) + 0.5)
    # A norm has no second derivative at 0.
    report = og.check(y, x, feeds, order=1 if name == "norm" else 2, provider=provider)
    assert name in ("rounds_to_the_kink", "norm") or any(row.on_kink for row in report.rows)
    failure(y + 0.01 * (y - og.stop_gradient(y)), x, feeds, order=1, provider=provider)


def test_a_fault_at_one_point_of_a_smooth_function_is_caught(monkeypatch):
    def divides(node, inputs, outputs, tangents):
        (x,), (dx,) = inputs, tangents
        return [outputs[0] * og.where(x == 0, 0, dx / x).sum(node.attrs["axes"], keepdims=True)]

    x = variable(shape=(3,))
    og.check(x.prod(), x, {"x": [0, 2, 3]})
    monkeypatch.setitem(registry.JVP, P.ReduceProd, divides)
    og.check(x.prod(), x, {"x": [1, 2, 3]})
    failure(x.prod(), x, {"x": [0, 2, 3]})


NOISY = {
    "constant": (lambda x: og.softmax(x).sum(), 1, 0),
    "cancellation": (lambda x: og.sin((x + 1e4) * 1.1 - 1.1e4), 1, 0),
    "large_offset": (og.layer_norm, 1, 1e4),
    "large_value": (lambda x: 1e6 + og.tanh(x), 1, 0),
    "fast": (og.sin, 1e3, 0),
    "tiny": (og.exp, 1e-6, 0),
    "saturated_tanh": (og.tanh, 0.3, 8),
    "saturated_sigmoid": (og.sigmoid, 0.3, -16),
    "wide_range": (lambda x: og.log(x**8), 1, 0),
    "float32_kernel": (lambda x: og.det(x[:3]), 1, 0),
    "masked": (lambda x: og.log_softmax(og.where(np.arange(3) > 0, x, -np.inf)), 1, 0),
}


@pytest.mark.parametrize("name", NOISY)
def test_rounding_is_no_fault(name, provider):
    function, spread, mean = NOISY[name]
    x = variable(shape=(20, 3))
    y, feeds = function(x), {"x": normal(20, 3) * spread + mean}
    og.check(y, x, feeds, provider=provider)
    if name != "constant":
        bent = x + 0.01 * (x - og.stop_gradient(x))
        failure(function(bent), x, feeds, order=1, provider=provider)


def test_bfloat16_passes(provider):
    x = variable(ml_dtypes.bfloat16)
    og.check(og.softmax(og.tanh(x) * x), x, provider=provider)


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        (og.log, [-1.0, 1.0], "not finite"),
        (og.sqrt, [0.0, 1.0], "infinite or NaN"),
        (lambda x: og.sin(x * 1e12), [1.0, 2.0], "too few elements"),
        (lambda x: og.exp(x * 100), [1.0, 2.0], "own dtype"),
        (lambda x: x[:0], [1.0, 2.0], "nothing was compared"),
    ],
)
def test_a_check_that_shows_nothing_does_not_pass(function, value, message):
    x = variable(shape=(2,))
    assert message in str(failure(function(x), x, {"x": value}))


def test_weights_and_intermediate_values_can_be_checked(provider):
    g = og.load(DATA / "models" / "pinn_mlp" / "model.onnx")
    inner = g[list(g)[len(g.inputs) + len(g.weights) + 1]]
    og.check(g["y"], [g["x"], *g.weights.values()], provider=provider)
    og.check(g["y"], inner, order=3, provider=provider)
    og.check(g["y"], [g["x"], inner], order=1, provider=provider)
    assert "is zero" in str(og.check(inner, g["net.6.bias"], provider=provider))


def test_control_flow_can_be_checked(provider):
    x = variable()
    state, rows = og.scan(lambda s, row: (og.tanh(s * row + 0.5), s * 2), x[0], x)
    y = og.cond(x.sum() > 0, lambda: og.sin(rows), lambda: rows * state)
    og.check(y, x, provider=provider)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_users_rule_is_judged(monkeypatch, factor, provider):
    monkeypatch.setattr(P.foreign, "USER_RULES", rules := {})
    monkeypatch.setattr(P, "USER_RULES", rules)
    # No importer knows this operator, and it runs in float32 only.
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]>
        main (float[n, 3] x) => (float[n, 3] y) {
            t = Exp(x)
            s = ai.onnx.ml.Normalizer<norm="L2">(t)
            y = Sin(s)
        }""")

    @og.jvp_rule("Normalizer", "ai.onnx.ml", shapes=lambda x, norm: x)
    def _(y, tangents, x, norm):
        (dx,) = tangents
        return factor * (dx - y * (y * dx).sum(1, keepdims=True)) / (x * y).sum(1, keepdims=True)

    g = og.load(model)
    if factor == 1:
        og.check(g["y"], g["x"], order=3, provider=provider)
    else:
        assert 0.009 < first_failed(failure(g["y"], g["x"], provider=provider)).error < 0.011


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_custom_gradient_is_judged(dtype, provider):
    x = variable(dtype)
    scale = x.graph.weight("scale", np.array(0.5, dtype))

    @og.custom_gradient
    def grow(x, factor):
        y = og.exp(x * 2 * scale)
        return y, lambda ct: ct * y * (2 * factor) * scale

    og.check(og.sin(grow(x, 1)), [x, scale], provider=provider)
    assert "custom gradients" in str(failure(grow(x, 1.01), x, provider=provider))


def test_random_numbers_are_held_fixed(provider):
    x = variable()
    y = og.tanh(x * og.op("RandomNormalLike", x))
    assert "held fixed" in str(og.check(y, x, provider=provider))
    failure(y + 0.01 * (y - og.stop_gradient(y)), x, provider=provider)


def test_random_numbers_in_a_loop_are_refused():
    x = variable()
    z = x.graph.input("z", "float32", [4, 3])
    noise, _ = og.scan(lambda s, row: (s * og.op("RandomNormalLike", row), s), z[0], z)
    assert "cannot be held still" in str(failure(x * noise, x))


def test_a_second_size_that_lands_on_a_singularity_is_given_up():
    x = variable(shape=("n",))
    # The second size repeats the first entry at the end.
    report = og.check(og.sqrt(x[-1] - x[0]), x, {"x": [1, 3]})
    assert "second size was given up at order 1" in str(report)


def test_made_up_feeds_suit_domains_indices_and_undeclared_sizes():
    g = og.Graph()
    x, z = g.input("x", "float32", [None, 3]), g.input("z", "float32", [None, 3])
    rows = g.input("rows", "int64", ["m"])
    y = og.arccosh(x + 0 * z)[rows]
    y = og.repeat_interleave(y, 2, 0)
    report = og.check(og.grad(og.sin(y), x, g.input_like("cotangent", y)), x)
    assert len({row.sizes for row in report.rows}) == 2


def test_feeds_are_asked_for_where_none_can_be_made_up():
    x = variable(shape=("n",))
    y = og.tanh(og.reshape(x, (7, 11)))
    with pytest.raises(og.Error, match="Give feeds"):
        og.check(y, x)
    assert "Only one size" in str(og.check(y, x, {"x": normal(77)}))


@pytest.mark.parametrize("given", [False, True])
def test_an_interatomic_potential_is_checked_at_two_sizes(given, provider):
    folder = DATA / "models" / "mlip"
    g = og.load(folder / "model.onnx")
    feeds = (
        {name: np.load(folder / "ref0.npz")[f"in/{name}"] for name in g.inputs} if given else None
    )
    (x,) = (each for each in g.inputs.values() if each.dtype == np.float32)
    report = og.check(list(g.outputs.values()), x, feeds, provider=provider)
    assert len({row.sizes for row in report.rows}) == 2


def test_bad_requests_are_errors():
    x = variable()
    for arguments, message in [
        ((x, x, None, 1000), "limit"),
        ((x, x, None, 0), "order"),
        ((x, []), "at least one"),
        ((x, variable()), "two different graphs"),
        ((x, x, {"y": [[1, 2, 3]]}), "no input named 'y'"),
        ((x, x, {}), "missing 'x'"),
    ]:
        with pytest.raises(og.Error, match=message):
            og.check(*arguments)
