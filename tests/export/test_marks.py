"""What a file says of itself beyond ONNX survives saving, and is checked against its nodes."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.builder.ir.walk import ancestors
from support.edits import stripped
from support.running import DATA, assert_close, export, op_types, run, run_model

X = np.float32([0.2, 1.7, -2.4])


@pytest.fixture
def x():
    return og.Graph().input("x", "float32", ["n"])


def gradient_of(model, **options):
    g = og.load(model, **options)
    return og.grad(g["result0"], g["x"])


def straight_through(x):
    return x + og.stop_gradient(og.round(x) - x)


PLACES = {
    "plain": lambda f, x: f(x),
    "loop": lambda f, x: og.scan(lambda s, _: (f(s), None), x, length=2)[0],
    "branch": lambda f, x: og.cond(og.sum(x) < 9, f, lambda x: x, x),
    "vmap": lambda f, x: og.vmap(f)(x),
    "call": lambda f, x: og.load(export([f(x)]))(x)["result0"],
}


@pytest.mark.parametrize("place", PLACES)
def test_stop_gradient_survives_two_saves(place, x):
    model = export([PLACES[place](straight_through, x) ** 2])
    again = export(og.load(model).outputs.values())
    for each in (model, again):
        assert run(gradient_of(each), {"x": X}).tolist() == [0, 4, -4]
    assert not run(gradient_of(model, marks=False), {"x": X}).any()


def test_a_value_that_is_held_in_one_use_is_free_in_another(x):
    h = og.sin(x)
    g = og.load(export([og.grad(h * og.stop_gradient(h), x)]))
    assert_close(run(og.grad(g["result0"], g["x"]), {"x": X}), -(np.sin(X) ** 2), 1e-5)


def test_marks_survive_renaming_and_grouping(x):
    y = og.softplus(straight_through(x))
    model = og.to_onnx({"result0": og.grad(y**2, x)}, group=True)
    expected = run(og.grad(og.grad(y**2, x), x), {"x": X})
    assert_close(run(gradient_of(model), {"x": X}), expected, 1e-5)
    renamed = onnx.compose.add_prefix(
        export([y]), "p/", rename_inputs=False, rename_outputs=False, rename_initializers=False
    )
    assert P.Softplus in {node.op for node in ancestors(og.load(renamed).outputs.values())}


CUSTOM = {
    "rounded": lambda x: og.custom_gradient(lambda x: (og.round(x), lambda ct: ct))(x),
    "compared": lambda x: og.custom_gradient(lambda x: (og.where(x > 0, 1.0, 0.0), lambda ct: ct))(
        x
    ),
    "stopped": lambda x: og.custom_gradient(
        lambda x: (og.stop_gradient(og.round(x)), lambda ct: ct)
    )(x),
    "injected": lambda x: og.custom_gradient(lambda a, b: (a, lambda ct: (ct, ct)))(
        x.graph.weight("a", X), x
    ),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_a_saved_custom_gradient_is_refused_on_its_own_path_only(name, x):
    y = CUSTOM[name](x) * x.graph.weight("head", np.float32(2)) + x
    model = export([y])
    for each in (model, export(og.load(model).outputs.values())):
        with pytest.raises(og.NotDifferentiableError, match=r"custom_gradient.*marks=False"):
            gradient_of(each)
    assert run(gradient_of(model, marks=False), {"x": X}).tolist() == [1, 1, 1]
    if name not in ("injected", "stopped"):
        g = og.load(model)
        assert (
            run(og.grad(g["result0"], g["head"]), {"x": X}) == run(CUSTOM[name](x), {"x": X}).sum()
        )


def _other_operator(model):
    next(node for node in model.graph.node if node.op_type == "Max").op_type = "Min"


def _other_constant(model):
    cap = next(each for each in model.graph.initializer if each.name.endswith("80.0"))
    cap.CopyFrom(onnx.numpy_helper.from_array(np.float32(-1), cap.name))


def _other_operand(model):
    next(node for node in model.graph.node if node.op_type == "Exp").input[0] = "onnxgrad.const/1.0"


def _damaged_mark(model):
    for node in model.graph.node:
        for entry in node.metadata_props:
            entry.value = entry.value.replace("[0]", "[99]").replace("{}", "7")


@pytest.mark.parametrize("edit", [_other_operator, _other_constant, _other_operand, _damaged_mark])
def test_a_mark_is_dropped_once_its_nodes_are_edited(edit, x):
    model = export([og.softplus(x)])
    edit(model)
    g = og.load(model)
    assert P.Softplus not in {node.op for node in ancestors([g["result0"]])}
    assert_close(run(g["result0"], {"x": X}), run_model(model, {"x": X})[0], 1e-6)


def test_a_mark_is_no_node_that_an_engine_could_lack():
    a = og.Graph().input("a", "float64", [2, 2])
    model = export([og.linalg.solve(a.T, np.ones(2))])
    (marked,) = (
        n for n in model.graph.node if '"Solve"' in str([e.value for e in n.metadata_props])
    )
    assert marked.op_type != "Loop"
    assert op_types(export(og.load(model).outputs.values())) == op_types(model)
    feeds = {"a": np.array([[2.0, 1], [0.5, 3]])}
    found = [
        og.load(each) for each in (model, stripped(export([og.linalg.solve(a.T, np.ones(2))])))
    ]
    assert_close(*(run(og.grad(g["result0"], g["a"]), feeds) for g in found), 1e-12)


def test_the_marks_of_the_first_format_are_read():
    g = og.load(DATA / "marks/first_format.onnx")
    singular, x = np.array([[1.0, 2], [2, 4]]), np.float32([0.5, 2, 3])
    da, dp = og.grad([g["det"], g["slope"]], [g["a"], g["p"]])
    found = run([da, dp], {"a": singular, "x": x})
    assert_close(found[0], [[4, -2], [-2, 1]], 1e-12)
    assert_close(found[1], (x * (1 + 2 * np.log(x))).sum(), 1e-5)
