"""The names of a loaded file's sizes are hints: a result is right, or the run fails."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import onnxgrad as og
from support.differences import verify
from support.files import parse
from support.running import export, op_types, run, run_model

# Some of these models read only the shape of b.
pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")

TWO = "m (float[n, 2] a, float[n, 2] b) => (y) <int64[1] first = {{0}}> {{ {} }}"
STATE = """y = Loop(three, , b) <body = step (int64 i, bool go, float[?, 2] h) => (go2, next) {
    go2 = Identity(go)  sum = Add(h, a)  next = Tanh(sum)
}>"""
APART = {
    "a cache": "c = Concat<axis = 0>(a, b)  s = Sin(c)  y = ReduceMean(s, first)",
    "two means": "p = ReduceMean(a, first)  q = ReduceMean(b, first)  y = Mul(p, q)",
    "cross attention": "s = Gemm<transB = 1>(a, b)  w = Softmax(s)  y = MatMul(w, b)",
    "a count": "n = Shape<end = 1>(b)  f = Cast<to = 1>(n)  p = Sin(a)  y = Div(p, f)",
    "a prefix": "n = Shape<end = 1>(b)  p = Slice(a, first, n)  y = Sin(p)",
}
COMBINED = {
    "a sum": "y = Add(a, b)",
    "a sum of functions": "p = Sin(a)  q = Cos(b)  y = Add(p, q)",
    "a product": "y = Mul(a, b)",
    "an expansion": "s = Shape(b)  y = Expand(a, s)",
    "a loop": f"three = Constant<value_int = 3>()  {STATE}",
}


def feeds_of(rows_of_a, rows_of_b):
    rng = np.random.default_rng(0)
    return {"a": rng.random((rows_of_a, 2), "f"), "b": rng.random((rows_of_b, 2), "f")}


@pytest.mark.parametrize("rows", [(4, 1), (2, 3)])
@pytest.mark.parametrize("name", APART)
def test_sizes_that_never_meet_may_differ(name, rows, provider):
    model, feeds = parse(TWO.format(APART[name])), feeds_of(*rows)
    verify(model, feeds, order=2, provider=provider)
    g = og.load(model)
    (expected,) = run_model(model, feeds)
    for source in (model, {"y": g["y"], "db": og.grad(g["y"], g["b"])}):
        np.testing.assert_allclose(og.Session(source, provider).run(feeds)["y"], expected, 1e-5)


def test_two_axes_of_one_input_may_differ():
    text = "m (float[n, n] x) => (y) { s = Sin(x)  t = Transpose(x)  y = MatMul(s, t) }"
    verify(parse(text), {"x": feeds_of(3, 0)["a"]}, order=2)


def test_only_the_sizes_that_meet_are_joined():
    g = og.load(
        parse("""m (float[b, s] key, float[b, s] value, float[b, s] new) => (y) {
          k = Concat<axis = 1>(key, new)  v = Concat<axis = 1>(value, new)  y = Mul(k, v)
        }""")
    )
    assert g["key"].shape == g["value"].shape
    assert g["new"].shape[0] == g["key"].shape[0] and g["new"].shape[1] != g["key"].shape[1]


@pytest.mark.parametrize("name", COMBINED)
def test_sizes_that_meet_are_one(name):
    model = parse(TWO.format(COMBINED[name]))
    g = og.load(model)
    assert g["a"].shape == g["b"].shape == g["y"].shape
    verify(model, feeds_of(3, 3), order=2)


@pytest.mark.parametrize("derivative", ["da", "db", "jvp", "jacobian", "reloaded"])
@pytest.mark.parametrize("name", COMBINED)
def test_joined_sizes_that_differ_fail_in_a_plain_session(name, derivative):
    g = og.load(parse(TWO.format(COMBINED[name])))
    y, a = g["y"], g["a"]
    if derivative == "reloaded":
        g = og.load(export([og.grad(og.sin(y), a)]))
        y, a = g["result0"], g["a"]
    result = {"jvp": lambda: og.jvp(y, a, 1.0), "jacobian": lambda: og.jacobian(y, a)}.get(
        derivative, lambda: og.grad(y, g["b"] if derivative == "db" else a)
    )()
    run(result, feeds_of(3, 3))
    for feeds in (feeds_of(1, 3), feeds_of(3, 1), feeds_of(0, 1)):
        with pytest.raises((Fail, RuntimeException)):
            run(result, feeds)
        with pytest.raises(og.Error, match="'n' has two sizes"):
            og.Session({"result": result}, "cpu").run(feeds)


def test_a_part_of_the_model_needs_only_its_own_inputs():
    g = og.load(parse(TWO.format(COMBINED["a sum of functions"])))
    without_b = og.substitute(g["y"], {g["b"]: og.zeros_like(g["a"])})
    for result, inputs, expected in [
        (og.grad(g["q"], g["b"]), None, ["b"]),
        (og.grad(without_b, g["a"]), None, ["a"]),
        (og.grad(g["y"] ** 2, g["p"]), [g["p"], g["b"]], ["p", "b"]),
    ]:
        assert [each.name for each in export([result], inputs).graph.input] == expected


def test_the_file_names_alike_only_what_it_checks():
    def names(body):
        model = export([og.load(parse(TWO.format(body)))["y"]])
        return [each.type.tensor_type.shape.dim[0].dim_param for each in model.graph.input]

    assert names(APART["a cache"]) == ["n", "n_2"]
    assert names(COMBINED["a sum"]) == ["n", "n"]


def test_the_check_is_not_written_twice_and_can_be_grouped():
    g = og.load(parse(TWO.format(COMBINED["a sum of functions"])))
    once = export([g["y"]])
    assert op_types(export([og.load(once)["result0"]])).count("Equal") == 1
    grouped = og.to_onnx({"da": og.grad(g["y"], g["a"])}, group=True)
    onnx.checker.check_model(grouped, full_check=True)
    with pytest.raises((Fail, RuntimeException), match="sizes_of_one_name"):
        run_model(grouped, feeds_of(1, 3))


def called_on_sizes_of_their_own(body):
    g = og.Graph()
    a, b = g.input("a", "float32", ["p", 2]), g.input("b", "float32", ["q", 2])
    y = og.load(parse(TWO.format(body)))(a, b)["y"]
    return y, og.grad(y, a), og.grad(y, b)


@pytest.mark.parametrize("name", APART)
def test_a_call_takes_sizes_that_differ(name):
    model, feeds = parse(TWO.format(APART[name])), feeds_of(4, 1)
    g = og.load(model)
    expected = g["y"], og.grad(g["y"], g["a"]), og.grad(g["y"], g["b"])
    for actual, loaded in zip(called_on_sizes_of_their_own(APART[name]), expected, strict=True):
        np.testing.assert_allclose(run(actual, feeds), run(loaded, feeds), 1e-6)


@pytest.mark.parametrize("name", COMBINED)
def test_a_call_checks_the_sizes_that_were_joined(name):
    # An expansion has the slope 0 in b, whatever the sizes.
    for result in called_on_sizes_of_their_own(COMBINED[name])[: 3 - (name == "an expansion")]:
        assert run(result, feeds_of(3, 3)).shape == (3, 2)
        for feeds in (feeds_of(1, 3), feeds_of(3, 1)):
            with pytest.raises((Fail, RuntimeException)):
                run(result, feeds)
    with pytest.raises(og.ShapeError):
        og.load(parse(TWO.format(COMBINED[name])))(**feeds_of(3, 2))


@pytest.mark.parametrize("route", ["vmap", "scan", "jvp", "hessian", "substitute"])
def test_the_check_of_a_call_survives_every_transform(route):
    f = og.load(parse(TWO.format(COMBINED["a sum"])))
    g = f if route == "substitute" else og.Graph()
    a, b = g.input("own_a", "float32", ["p", 2]), g.input("own_b", "float32", ["q", 2])
    twice = og.stack([a, a])
    result = {
        "vmap": lambda: og.vmap(lambda row: og.grad(f(row, b)["y"], row))(twice),
        "scan": lambda: og.grad(og.scan(lambda c, row: (c, f(row, b)["y"]), a, twice)[1], a),
        "jvp": lambda: og.jvp(f(a, b)["y"], a, 1.0),
        "hessian": lambda: og.hessian(og.sum(f(a * a, b)["y"]), a),
        "substitute": lambda: og.grad(og.substitute(f["y"], {f["a"]: a, f["b"]: b}), a),
    }[route]()
    assert run(result, {f"own_{k}": x for k, x in feeds_of(3, 3).items()}).any()
    with pytest.raises((Fail, RuntimeException)):
        run(result, {f"own_{k}": x for k, x in feeds_of(1, 3).items()})


def test_the_check_copies_no_output():
    g = og.load(parse(TWO.format(COMBINED["a product"])))
    assert op_types(export([g["y"]]))[-2:] == ["Reshape", "Mul"]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("wrong", ["a", "b", "seed"])
def test_a_file_checks_the_names_that_a_user_declared(wrong, optimize):
    g = og.Graph()
    a, b = g.input("a", "float32", ["n"]), g.input("b", "float32", ["n"])
    model = og.to_onnx({"y": a * b, "slope": og.grad(a * b, a, g.input_like("seed", a))})
    feeds = dict.fromkeys(["a", "b", "seed"], np.float32([1, 2, 3]))
    assert run_model(model, feeds, optimize=optimize)[1].tolist() == [1, 4, 9]
    with pytest.raises(Exception, match="input_sizes_of_one_name_must_be_equal"):
        run_model(model, {**feeds, wrong: np.float32([2])}, optimize=optimize)


def test_the_check_of_declared_names_adds_no_input():
    g = og.Graph()
    a, b = g.input("a", "float32", ["n"]), g.input("b", "float32", ["n"])
    assert [each.name for each in og.to_onnx({"slope": og.grad(a * b, a)}).graph.input] == ["b"]
