"""The forms that the default file has for other engines. `make test-engines` runs them there."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxgrad as og
from onnxgrad.builder import ops
from onnxgrad.export.emit.sites import captures, nested_nodes
from support.running import assert_close_overall, export, op_types, run_model

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    ("axis", "picked"), [(0, (7, 4, 5)), (1, (3, 9, 5)), (1, (2, 2, 3)), (2, (3, 4, 0))]
)
def test_a_scatter_has_one_attribute_and_still_checks_its_index(axis, picked, is_static, provider):
    g, shape = og.Graph(), (3, 4, 5)
    x = g.input("x", "float32", shape if is_static else [None] * 3)
    index = g.input("index", "int64", picked if is_static else [None] * 3)
    y = og.op("GatherElements", x, index, axis=axis)
    model = export([og.grad(y, x, g.input_like("seed", y))])
    scatters = [node for node in model.graph.node if node.op_type == "ScatterElements"]
    assert all([each.name for each in node.attribute] == ["reduction"] for node in scatters)

    feeds = {"x": normal(*shape), "index": RNG.integers(-3, 3, picked), "seed": normal(*picked)}
    places, expected = list(np.indices(picked)), np.zeros(shape)
    places[axis] = feeds["index"]
    np.add.at(expected, tuple(places), feeds["seed"])
    assert_close_overall(run_model(model, feeds, provider)[0], expected, 1e-6)
    if 0 not in picked:
        # One past the end would be the first element of the next row.
        feeds["index"][0, 0, 0] = shape[axis]
        with pytest.raises(Exception, match=r"(?i)out of range"):
            run_model(model, feeds)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [8, 512])
def test_no_square_weight_is_repacked_in_two_ways(width, is_transposed, provider):
    g, stored, rows = og.Graph(), normal(width, width) / width**0.5, normal(2, 3, width)
    x, w = g.input("x", "float32", ["n", 3, width]), g.weight("w", stored)
    model = export([og.grad(og.sin(x @ (w.T if is_transposed else w)), x)])
    as_given = [
        n for n in model.graph.node if n.op_type in ("Gemm", "MatMul") and n.input[1] == "w"
    ]
    turned = [n for n in model.graph.node if n.op_type == "Transpose" and n.input[0] == "w"]
    assert len(as_given) + len(turned) == 1
    # A large weight is not copied.
    assert bool({"Max", "Min"} & set(op_types(model))) == (width == 8)

    matrix = np.float64(stored.T if is_transposed else stored)
    expected = np.cos(rows @ matrix) @ matrix.T
    assert_close_overall(run_model(model, {"x": rows}, provider)[0], expected, 1e-5)

    saved = og.load(model)
    again = export([og.grad(saved["result0"], saved["w"])])
    inner, flat = (rows @ matrix).reshape(6, -1), rows.reshape(6, -1)
    expected = np.cos(inner).sum(0) - flat.T @ (np.sin(inner) * matrix.sum(0))
    (found,) = run_model(again, {"x": rows}, provider)
    assert_close_overall(found, expected.T if is_transposed else expected, 1e-5)


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (1, 1, 1, 1), (3, 0, 1, 4)])
@pytest.mark.parametrize(("strides", "dilations"), [((2, 2), (1, 1)), ((3, 1), (2, 1))])
def test_grouped_filters_need_no_conv_transpose(pads, strides, dilations, provider):
    x = og.Graph().input("x", "float32", ["n", 4, "h", "w"])
    attrs = {"pads": pads, "strides": strides, "dilations": dilations, "group": 2}
    dx = og.grad(og.sin(og.op("Conv", x, normal(6, 2, 3, 2), **attrs)), x)
    model, plain = export([dx]), export([dx], target="cpu")
    assert "ConvTranspose" in set(op_types(plain)) - set(op_types(model))
    for height in (7, 8, 9):
        feeds = {"x": normal(2, 4, height, height + 1)}
        assert_close_overall(run_model(model, feeds, provider)[0], run_model(plain, feeds)[0], 1e-5)


@pytest.mark.parametrize(("steps", "is_unrolled"), [(1, True), (32, True), (33, False)])
def test_only_short_loops_in_derivatives_are_unrolled(steps, is_unrolled, provider):
    x = og.Graph().input("x", "float32", [steps, "n"])
    total = og.scan(lambda s, row: (s / 2 + og.sin(row), None), og.zeros_like(x[0]), x)[0]
    assert "Loop" in op_types(export([total]))
    model, rows = export([og.grad(total, x)]), normal(steps, 3)
    assert ("Loop" not in op_types(model)) == is_unrolled
    expected = np.cos(rows) * 0.5 ** np.arange(steps)[::-1, None]
    assert_close_overall(run_model(model, {"x": rows}, provider)[0], expected, 1e-6)


def test_a_static_step_has_one_branch_and_no_size_that_depends_on_data(tmp_path):
    g = og.Graph()
    y = g.input("x", "float32", [2, 3]) @ g.weight("w", normal(3, 4))
    step = og.train.save_step(g, tmp_path / "step.onnx", "cross_entropy", of=y, clip_norm=1.0)
    graph = onnx.load(step).graph
    (branch,) = (node for node in nested_nodes(graph.node) if node.op_type == "If")
    used = {name for attribute in branch.attribute for name in captures(attribute.g)}
    assert used.isdisjoint(output.name for output in graph.output)
    dims = (dim for info in graph.value_info for dim in info.type.tensor_type.shape.dim)
    assert all(dim.HasField("dim_value") for dim in dims)


@pytest.mark.parametrize(("strides", "dilations"), [((1, 1), (1, 1)), ((2, 3), (2, 2))])
def test_depthwise_filters_of_a_dynamic_batch_need_no_conv(strides, dilations, provider):
    g = og.Graph()
    x, w = g.input("x", "float32", ["n", 4, "h", 11]), g.weight("w", normal(4, 1, 3, 2))
    y = og.op("Conv", x, w, pads=(1, 2, 0, 1), strides=strides, dilations=dilations, group=4)
    dw = og.grad(y * y, w)
    model, feeds = export([dw]), {"x": normal(2, 4, 9, 11)}
    assert op_types(model).count("Conv") == 1
    (expected,) = run_model(export([dw], target="cpu"), feeds)
    assert_close_overall(run_model(model, feeds, provider)[0], expected, 1e-5)


def scattered(model, feeds):
    """For each ScatterElements of a run: the number of its rows, and its indices."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = [node for node in model.graph.node if node.op_type == "ScatterElements"]
    names = list(dict.fromkeys(name for node in nodes for name in node.input[:2]))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString()) if names else None
    found = dict(zip(names, session.run(None, feeds) if names else (), strict=True))
    return [(len(found[node.input[0]]), found[node.input[1]]) for node in nodes]


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_no_scatter_of_a_large_pool_repeats_an_index(size, stride, is_static, provider):
    def distinct(*shape):
        return RNG.permutation(np.prod(shape)).reshape(shape).astype(np.float32)

    images = {"x": distinct(2, 8, 31, 30)}
    x = og.Graph().input("x", "float32", images["x"].shape if is_static else ["n", 8, "h", "w"])
    y = og.op("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2)
    model = export([og.grad(y * y / 2, x)])
    indices = [index for _, index in scattered(model, images)]
    assert indices and all(len(np.unique(index)) == index.size for index in indices)

    # One row of windows leaves some groups empty.
    for array in [images["x"], *[distinct(1, 8, size, 7)] * (not is_static)]:
        windows = np.lib.stride_tricks.sliding_window_view(array, (size, size), (2, 3))
        largest = windows[:, :, ::stride, ::stride].max((-2, -1))
        wins = np.bincount(largest.astype(int).ravel(), minlength=array.size)
        expected = array * wins[array.astype(int)]
        assert_close_overall(run_model(model, {"x": array}, provider)[0], expected, 1e-6)


def test_a_constant_index_needs_no_scatter(provider):
    x, index = og.Graph().input("x", "float32", ["n", 4]), [0, -1, 1, 3, 1, 3]
    model, rows = export([og.grad(og.sin(og.take(x, index, 1)), x)]), normal(500, 4)
    assert "ScatterElements" not in op_types(model)
    expected = np.cos(rows) * [1, 2, 0, 3]
    assert_close_overall(run_model(model, {"x": rows}, provider)[0], expected, 1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64"])
def test_integers_are_added_at_a_constant_index(dtype):
    rows, index = og.Graph().input("rows", dtype, ["n", 6]), og.constant([0, -1, 1, 3, 1, 3])
    model = export([ops.take_add(rows, index, 4, 1)])
    (found,) = run_model(model, {"rows": np.array([[1, 2, 3, 4, 5, 6]], dtype)})
    assert found.tolist() == [[1, 8, 0, 12]]


@pytest.mark.parametrize("count", [255, 256, 3000])
def test_only_a_scatter_that_threads_would_share_has_more_updates_than_rows(count):
    """That is the one thing which OpenCV refuses."""
    g = og.Graph()
    x, index = g.input("x", "float32", ["n", 3]), g.input("index", "int64", ["m"])
    model = export([og.grad(og.take(x, index, 0), x)])
    feeds = {"x": normal(9, 3), "index": RNG.integers(9, size=count)}
    assert any(len(index) > rows for rows, index in scattered(model, feeds)) == (count > 255)
    expected = np.bincount(feeds["index"], minlength=9)[:, None] * np.ones(3)
    np.testing.assert_array_equal(run_model(model, feeds)[0], expected)
