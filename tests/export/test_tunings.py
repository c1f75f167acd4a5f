"""Each rewrite for speed: that it applies, and that it gives what the plain form gives."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.export import pipeline
from onnxgrad.export.passes.rewriter import Rules
from support.running import (
    DATA,
    assert_close,
    assert_close_overall,
    export,
    op_types,
    run,
    run_model,
)

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def plain_form(tensors, monkeypatch):
    """Without the tunings, and without the lowerings that are there for the CPU's sake."""
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "TUNINGS", Rules())
        return og.to_onnx({f"result{i}": t for i, t in enumerate(tensors)}, target="cuda")


W, V, INDEX = normal(6, 6), normal(6), RNG.integers(-9, 9, (400, 2))

# A function of x [n, 6], and an operator that the tuned gradient has fewer of.
CASES = {
    "relu": (lambda x: og.relu(x @ W) @ W, "Where"),
    "leaky_relu": (lambda x: og.leaky_relu(x @ W) @ W, "Where"),
    "clip": (lambda x: og.clip(x @ W, -1, 1) @ W, "Where"),
    "threshold": (lambda x: og.sin(og.where(9 * x > 20, 9 * x, og.softplus(9 * x))), "Softplus"),
    "factors": (lambda x: og.sin(x * V * V[::-1] / 3), "Mul"),
    "row_scale": (lambda x: og.sin(og.sum(x, 1, keepdims=True) * og.cos(x)[:, :1] * V), "Mul"),
    "kron": (lambda x: og.sin(og.kron(x, W)), "ReduceSum"),
    "kron_right": (lambda x: og.sin(og.kron(W, x)), "ReduceSum"),
    "leading_sum": (lambda x: og.sin(x[0] + normal(900, 6)), "ReduceSum"),
    "repeat": (lambda x: og.repeat_interleave(x, 4, 1) * normal(24) * x[:, :1], "Expand"),
    "gather_nd": (lambda x: og.sin(og.gather_nd(x.reshape(-1, 12, 2)[:9], INDEX)), "GatherND"),
}


@pytest.mark.parametrize("name", CASES)
def test_tuned_derivatives_equal_the_plain_ones(name, monkeypatch, provider):
    g = og.Graph()
    x = g.input("x", "float32", ["n", 6])
    function, avoided = CASES[name]
    y = function(x)
    first = og.grad(y * y, x)
    tensors = [first, og.grad(og.sin(first), x), og.hvp(y * y, x, x)]
    tuned, plain = export(tensors), plain_form(tensors, monkeypatch)
    # The default target has sums of its own in each scatter, for other engines' sake.
    for_cpu = og.to_onnx({f"result{i}": t for i, t in enumerate(tensors)}, target="cpu")
    assert op_types(for_cpu).count(avoided) < op_types(plain).count(avoided)
    feeds = {"x": normal(40, 6)}
    expected = run_model(plain, feeds, optimize=False)
    for optimize in (True, False):
        for result, reference in zip(
            run_model(tuned, feeds, provider, optimize), expected, strict=True
        ):
            assert_close_overall(result, reference, 2e-4)


def test_slopes_along_two_ways_add_up_before_they_meet_the_cotangent(monkeypatch):
    g = og.Graph()
    x, seed = g.input("x", "float32", [500, 6]), g.input("seed", "float32", [500, 6])
    gradient = og.grad(x * (og.erf(x / 2**0.5) + 1), x, seed)
    tuned, plain = export([gradient]), plain_form([gradient], monkeypatch)
    assert sum("seed" in node.input for node in tuned.graph.node) == 1
    assert len(tuned.graph.node) < len(plain.graph.node)
    feeds = {"x": 3 * normal(500, 6), "seed": normal(500, 6)}
    assert_close(run_model(tuned, feeds)[0], run_model(plain, feeds)[0], 1e-6)


@pytest.mark.parametrize("training", [0, 1])
def test_a_classifier_needs_no_where_for_its_relus(training, monkeypatch, provider):
    g = og.Graph()
    x, label = g.input("x", "float32", ["n", 6, "h", "w"]), g.input("label", "int64", ["n"])
    weights = [g.weight(f"k{i}", normal(6, 6, 3, 3) / 7) for i in range(2)] + [g.weight("v", V)]
    hidden = x
    for kernel in weights[:2]:
        hidden = og.op("Conv", hidden, kernel, pads=[1] * 4)
        if training:
            hidden = og.op("BatchNormalization", hidden, weights[2], V, V, V * V, training_mode=1)[
                0
            ]
        hidden = og.relu(hidden)
    logits = og.op("GlobalAveragePool", hidden)[:, :, 0, 0] @ W
    gradients = og.grad(og.train.cross_entropy(logits, label), weights)
    tuned, plain = export(gradients, [x, label, *weights]), plain_form(gradients, monkeypatch)
    assert not [n for n in tuned.graph.node if n.op_type == "Where" and "Relu" in n.name]
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in plain.graph.initializer}
    feeds = {"v": V, **stored, "x": normal(3, 6, 7, 5), "label": np.array([0, 5, 2])}
    for result, reference in zip(
        run_model(tuned, feeds, provider), run_model(plain, feeds), strict=True
    ):
        assert_close(result, reference, 1e-4)


def test_a_laplacian_takes_its_constant_into_the_sum(monkeypatch):
    x = og.Graph().input("x", "float32", ["n", 6])
    laplacian = og.laplacian(og.tanh(og.tanh(x @ W) @ W) @ V, x, batched=True)
    tuned, plain = export([laplacian]), plain_form([laplacian], monkeypatch)
    assert sum("onnxgrad.const/2.0" in node.input for node in tuned.graph.node) == 1
    feeds = {"x": normal(50, 6)}
    assert_close(run_model(tuned, feeds)[0], run_model(plain, feeds)[0], 1e-5)


def test_batched_slopes_merge_before_they_meet_the_batch(monkeypatch):
    x = og.Graph().input("x", "float32", ["n", 6])
    distance = og.sum(x * x, 1, keepdims=True)
    hessian = og.hessian(og.sum(og.tanh(og.sin(distance * V) @ W)), x)
    tuned, plain = export([hessian]), plain_form([hessian], monkeypatch)

    def batched_matrices(model):
        shapes = [info.type.tensor_type.shape.dim for info in model.graph.value_info]
        return sum(len(dims) == 3 and dims[2].dim_value == 6 for dims in shapes)

    assert batched_matrices(tuned) < batched_matrices(plain)
    feeds = {"x": normal(5, 6)}
    assert_close(run_model(tuned, feeds)[0], run_model(plain, feeds)[0], 1e-5)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda h: og.sqrt(og.relu(h)), 0.25),
        (lambda h: og.log(og.relu(h)), 0.25),
        (lambda h: og.where(h > 0, og.sqrt(h), 0), 0.25),
        (lambda h: og.relu(h) ** 0.5, 0.25),
        (lambda h: og.where(h > -5, h, og.exp(-30 * h) * 0) * (h > 0), 1),
    ],
)
def test_masks_still_select_where_a_slope_may_be_infinite(function, slope, provider):
    x = og.Graph().input("x", "float32", ["n", 2])
    gradient = og.grad(function(x @ np.eye(2)), x)
    assert_close(run(gradient, {"x": np.float32([[-4, 4]])}, provider), [[0, slope]], 1e-6)


def test_masks_still_select_on_what_is_fed(provider):
    g = og.Graph()
    x, label, seed = (g.input(name, "float32", ["n"]) for name in ("x", "label", "seed"))
    known = g.input("known", "bool", ["n"])
    gradients = [og.grad(og.relu(x), x, seed), og.grad(og.where(known, (x - label) ** 2, 0), x)]
    feeds = {"x": np.float32([-1, 2]), "seed": np.float32([np.inf, 3]), "known": [False, True]}
    results = run(gradients, {**feeds, "label": np.float32([np.nan, 1])}, provider)
    assert [each.tolist() for each in results] == [[0, 3], [0, 2]]


def test_softplus_is_accurate_everywhere_and_differentiates_again(provider):
    x = og.Graph().input("x", "float32", ["n"])
    at = np.float32([*np.linspace(-85, 120, 4101), 0, 1e30, np.inf, -np.inf])
    model = export([og.softplus(x)])
    assert "Softplus" not in op_types(model)
    np.testing.assert_allclose(
        run_model(model, {"x": at}, provider)[0], np.logaddexp(0, np.float64(at)), 5e-7
    )
    g = og.load(model)
    first = og.grad(g["result0"], g["x"])
    slope = 1 / (1 + np.exp(-np.float64(at[:-3])))
    results = run([first, og.grad(first, g["x"])], {"x": at[:-3]}, provider)
    np.testing.assert_allclose(results, [slope, slope * (1 - slope)], atol=1e-6)


def test_a_low_softplus_threshold_is_kept():
    g = og.Graph()
    x = g.input("x", "float32", ["n"])
    y = og.where(x > g.weight("threshold", np.float32(2)), x, og.softplus(x))
    assert [each.tolist() for each in run([y, og.grad(y, x)], {"x": np.float32([3])})] == [[3], [1]]


INDICES = {
    "even": lambda rows, count: RNG.integers(-rows, rows, count),
    "crowded": lambda rows, count: np.where(
        RNG.random(count) < 0.8, 0, RNG.integers(rows, size=count)
    ),
}


def scattered(shape, axis, dtype="int64", target="portable"):
    g = og.Graph()
    x, index = g.input("x", "float32", shape), g.input("index", dtype, ["count"])
    y = og.take(x, index, axis)
    return export([og.grad(y, x, g.input_like("seed", y))], target=target)


def assert_adds_exactly(model, shape, axis, index, provider):
    seed = np.float32(RNG.integers(-9, 9, [*shape[:axis], len(index), *shape[axis + 1 :]]))
    expected = np.zeros(shape, np.float32)
    np.add.at(expected, (*[slice(None)] * axis, index), seed)
    feeds = {"x": expected, "index": index, "seed": seed}
    np.testing.assert_array_equal(run_model(model, feeds, provider)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("width", "target", "sign"),
    [(16, "cpu", "Mod"), (256, "cpu", "TopK"), (16, "portable", "TopK")],
    ids=["hashed", "sorted", "portable"],
)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kind", INDICES)
def test_slots_add_every_update_exactly_once(kind, axis, width, target, sign, provider):
    dims = [["rows", width], [2, "rows", width], [2, width, "rows"]][axis]
    dtype = "int32" if axis == 1 else "int64"
    model = scattered(dims, axis, dtype, target)
    assert sign in op_types(model)
    for rows, count in [(7, 900), (900, 7), (1, 1), (5, 0), (0, 0), (50, 50)]:
        index = INDICES[kind](rows, count) if count else np.zeros(0)
        shape = [rows if size == "rows" else size for size in dims]
        assert_adds_exactly(model, shape, axis, index.astype(dtype), provider)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", INDICES)
def test_a_large_table_is_gathered_from_the_few_rows_that_were_read(kind, axis, provider):
    shape = [[9000, 8], [2, 9000, 8]][axis]
    model, portable = scattered(shape, axis, target="cpu"), scattered(shape, axis)
    assert op_types(model)[-1] == "Gather"
    for count in (0, 1, 300, 20000):
        for each in (model, portable):
            assert_adds_exactly(each, shape, axis, INDICES[kind](9000, count), provider)


@pytest.mark.parametrize("shape", [("rows", 16), ("rows", 256), (9000, 8)], ids=str)
@pytest.mark.parametrize("beyond", [lambda rows: rows, lambda rows: -rows - 1])
@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_slots_reject_an_index_out_of_range(shape, beyond, target):
    rows, width = 3 if shape[0] == "rows" else shape[0], shape[1]
    feeds = {"x": normal(rows, width), "index": [beyond(rows)] * 9, "seed": normal(9, width)}
    with pytest.raises(Exception, match=r"(?i)out of (range|data bounds)"):
        run_model(scattered(shape, 0, target=target), feeds)


@pytest.mark.parametrize(
    ("shape", "bias"),
    [
        ((3_000_001,), ()),
        ((2_000_003, 2), (2,)),
        ((2, 2, 1_000_003), (2, 1)),
        ((1, 2, 3, 1_000_003), (2, 1, 1)),
        ((1, 2, 1500, 1501), (2, 1, 1)),
    ],
)
def test_long_sums_do_not_drift(shape, bias, provider):
    g = og.Graph()
    x = g.input("x", "float32", [f"n{i}" if n > 2 or i == 0 else n for i, n in enumerate(shape)])
    b = g.weight("b", np.zeros(bias, np.float32))
    gradient = run(og.grad(x + b, b, x), {"x": np.full(shape, 0.1, np.float32)}, provider)
    np.testing.assert_allclose(gradient, 0.1 * np.prod(shape) / gradient.size, rtol=1e-4)


def test_the_potential_needs_few_nodes():
    g = og.load(DATA / "models/mlip/model.onnx")
    energy, pos = g["energy"], g["pos"]
    forces, hvp = og.grad(energy, pos), og.hvp(energy, pos, g.input_like("v", pos))
    assert len(export([energy, forces], target="cpu").graph.node) <= 200
    assert len(export([energy, hvp], target="cpu").graph.node) <= 450


def test_mixed_derivatives_in_a_loaded_intermediate_are_symmetric():
    g = og.load(DATA / "models/pinn_mlp/model.onnx")
    y, x, inner = g["y"], g["x"], g["tanh_1"]
    both = [og.jacobian(og.grad(y, a), b) for a, b in ((x, inner), (inner, x))]
    one, other = run(both, {"x": normal(1, 2)})
    assert_close(one, other.transpose(2, 3, 0, 1), 1e-5)


@pytest.mark.parametrize("width", [3, 80])
def test_the_gradients_of_each_sample_are_made_in_their_final_layout(width, provider):
    g = og.Graph()
    xs, stored = g.input("xs", "float32", ["n", width]), normal(9, width)
    w = g.weight("w", stored)
    model = export([og.vmap(lambda x: og.grad(og.sin(x[None] @ w.T), w))(xs)])
    assert op_types(model)[-1] != "Transpose"
    for count in (0, 1, 5):
        rows = normal(count, width)
        expected = np.cos(np.float64(rows) @ stored.T)[:, :, None] * rows[:, None]
        assert_close_overall(run_model(model, {"xs": rows}, provider)[0], expected, 1e-5)


def test_short_dots_and_sums_avoid_the_slow_kernels(provider):
    a, b = (og.Graph().input("a", "float32", ["n", 4, 3]), normal(200, 4, 3))
    model = export([og.einsum("zui,zui->zu", a, b), og.sum(a[..., None], 2)])
    assert "MatMul" not in op_types(model)
    values = normal(200, 4, 3)
    dots, sums = run_model(model, {"a": values}, provider)
    assert_close(dots, (values * b).sum(-1), 1e-6)
    assert_close(sums, values.sum(-1, keepdims=True), 1e-6)


def test_a_scatter_of_whole_rows_through_einsum_has_a_mask_of_rows(provider):
    """Row 2 is NaN and unread. 1200 columns are more than the builder folds."""
    g = og.Graph()
    x, index = g.input("x", "float32", ["n", 1200]), g.input("index", "int64", ["m"])
    w = normal(200, 200) / 14
    parts = [
        og.einsum("zui,uw->zwi", (half**2).reshape(-1, 200, 3), w) for half in og.split(x, 2, 1)
    ]
    h = og.concatenate([part.reshape(-1, 600) for part in parts], 1)
    picked = og.op("GatherElements", h, og.broadcast_to(index[:, None], [index.shape[0], 1200]))
    model = export([og.grad(picked, x)], target="cpu")
    assert op_types(model).count("ReduceSum") <= 1
    values = normal(3, 1200) * np.float32([[1], [1], [np.nan]])
    (found,) = run_model(model, {"x": values, "index": np.array([0, -2, 0])}, provider)
    expected = 2 * np.nan_to_num(values) * np.tile(np.repeat(w.sum(1), 3), 2) * [[2], [1], [0]]
    assert_close_overall(found, expected.astype("f"), 1e-5)


@pytest.mark.parametrize("k", [-2, 0, 1])
def test_triangles_of_pairwise_differences(k, provider):
    def function(xp, x):
        squares = ((x[:, None] - x[1:]) ** 2).sum(-1)
        return xp.tril(squares, k), xp.triu(1 / squares, k + 2)

    outputs = function(og, og.Graph().input("x", "float32", ["n", 3]))
    default, tuned = export(outputs), export(outputs, target="cpu")
    assert {"Trilu", "Expand"} <= set(op_types(tuned)) and "Where" not in op_types(tuned)
    for x in normal(0, 3), normal(1, 3), normal(6, 3):
        with np.errstate(divide="ignore"):
            expected = function(np, x)
        found = run_model(default, {"x": x}, provider)
        found += og.Session(tuned, "cpu").run({"x": x}).values()
        for actual, each in zip(found, expected * 2, strict=True):
            np.testing.assert_allclose(actual, each, 1e-5)


def test_ignored_labels_need_only_a_mask_of_rows(provider):
    g, rng = og.Graph(), np.random.default_rng(0)
    h, labels = g.input("h", "float32", ["n", 4]), g.input("labels", "int64", ["n"])
    matrix = rng.normal(size=(4, 600)).astype(np.float32)
    w = g.weight("w", matrix)
    model = og.to_onnx({"dw": og.grad(og.train.cross_entropy(h @ w, labels), w)})
    assert [node.op_type for node in model.graph.node].count("ScatterElements") == 1

    rows = rng.normal(size=(3, 4)).astype(np.float32)
    rows[1] = np.nan
    p = np.exp(rows[::2] @ matrix)
    expected = rows[::2].T @ (p / p.sum(1, keepdims=True) - np.eye(600)[[5, 7]]) / 2
    (found,) = run_model(model, {"h": rows, "labels": np.array([5, -100, 7])}, provider)
    np.testing.assert_allclose(found, expected, atol=1e-5)
