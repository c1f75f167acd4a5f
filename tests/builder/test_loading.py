"""Files as they come, sound or not: each gives a Graph or an error that names the cause."""

import gzip
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxgrad as og
from onnxgrad.builder.limits import MAX_NESTING
from support.files import dense_gradient, dense_model, parse, save_external
from support.running import assert_close, run

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
V = np.array([0.5, -1, 2], np.float32)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9000\n"


def gradient(source, x):
    g = og.load(source)
    return run(og.grad(g["y"], g["x"]), {"x": x})


def vector_model(body, functions=""):
    return parse(f"g (float[3] x) => (float[3] y) {{ {body} }} {functions}")


def function(name, body, opset=18, attributes=""):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>'
    return f"{header} {name} {attributes} (a) => (b) {{ {body} }}\n"


@pytest.mark.parametrize("form", ["path", "str", "bytes", "proto", "text", "typed fields"])
def test_every_form_of_source(form, tmp_path):
    model, path = dense_model(), tmp_path / ("m.textproto" if form == "text" else "m.onnx")
    if form == "typed fields":
        for t in model.graph.initializer:
            t.CopyFrom(helper.make_tensor(t.name, 1, t.dims, numpy_helper.to_array(t).ravel()))
    onnx.save(model, path)
    before = model.SerializeToString()
    source = {"str": str(path), "bytes": before, "proto": model}.get(form, path)
    assert_close(gradient(source, X), dense_gradient(X), 1e-5)
    assert model.SerializeToString() == before


def test_a_graph_does_not_follow_later_changes_to_its_source():
    model = dense_model()
    g = og.load(model)
    model.graph.initializer[0].raw_data = bytes(4096)
    model.graph.node[2].op_type = "Sin"
    assert_close(run(og.grad(g["y"], g["x"]), {"x": X}), dense_gradient(X), 1e-5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (LFS, "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (gzip.compress(b"model"), "gzip"),
        (b"\n<!DOCTYPE html><title>Not found</title>", "web page"),
        (b"x,y\n1,2\n", "not an ONNX model"),
        (numpy_helper.from_array(V).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_model(data, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(og.Error, match=cause):
        og.load(tmp_path / "m.onnx")


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = {tmp_path / "no": "does not exist", tmp_path: "folder", tmp_path / "pipe": "pipe"}
    for source, cause in {**causes, "a\0b": "cannot read", 3: "type int"}.items():
        with pytest.raises(og.Error, match=cause):
            og.load(source)


def test_every_truncation_is_refused():
    model = dense_model(2)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(og.Error):
            og.load(data[:length])


@pytest.mark.parametrize(("opset", "way_out"), [(6, "version_converter"), (99, "Upgrade onnx")])
def test_opsets_out_of_range(opset, way_out):
    with pytest.raises(og.Error, match=way_out):
        og.load(parse("g (float[3] x) => (float[3] y) { y = Tanh(x) }", opset))


def test_unsorted_nodes_also_in_and_around_subgraphs():
    model = vector_model("""
        y = If(c) <then_branch = t () => (float[3] p) { p = Mul(q, q)  q = Sin(s) },
                   else_branch = e () => (float[3] r) { r = Identity(s) }>
        c = Greater(total, zero)  total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value_float = 0.0>()  s = Add(x, x)""")
    assert_close(gradient(model, V), 2 * np.sin(4 * V), 1e-5)


BRANCH = "b () => (float[3] r) { r = Identity(y) }"


@pytest.mark.parametrize(
    ("body", "functions", "cause"),
    [
        ("a = Add(x, y)  y = Tanh(a)", "", "cycle: '[ay]' -> '[ay]'"),
        ("y = Add(x, y)", "", "cycle"),
        (f"y = If(x) <then_branch = {BRANCH}, else_branch = {BRANCH}>", "", "cycle"),
        ("y = Sin(x)  y = Cos(x)", "", "'y' to two values"),
        ("x = Sin(x)  y = Cos(x)", "", "'x' to two values"),
        ("y = Add(x, ghost)", "", "'ghost'"),
        ("z = Sin(x)", "", "'y'"),
        ("y = local.f(x)", function("f", "b = local.f(a)"), "recursive"),
        (
            "y = local.f(x)",
            function("f", "b = local.h(a)") + function("h", "b = local.f(a)"),
            "recursive",
        ),
        (
            "y = local.f40(x)",
            function("f0", "b = Sin(a)")
            + "".join(
                function(f"f{i + 1}", f"m = local.f{i}(a)  b = local.f{i}(m)") for i in range(40)
            ),
            "limits",
        ),
        ("y = local.f(x)", function("f", "b = Softmax(a)", opset=11), "Softmax changed"),
    ],
    ids=range(11),
)
def test_broken_graphs(body, functions, cause):
    with pytest.raises(og.Error, match=cause):
        og.load(vector_model(body, functions))


def test_functions_with_another_opset_and_default_attributes():
    body = "b = LeakyRelu<alpha: float = @slope>(a)"
    functions = function("f", body, opset=17, attributes="<slope: float = 0.25>")
    model = vector_model("h = local.f(x)  y = local.f<slope = 0.5>(h)", functions)
    assert_close(gradient(model, V), [1, 0.125, 1], 1e-6)
    functions += function("outer", "b = local.f<slope: float = @own>(a)", attributes="<own>")
    model = vector_model("h = local.outer(x)  y = local.outer<own = 0.5>(h)", functions)
    assert_close(gradient(model, V), [1, 0.125, 1], 1e-6)


def nested(depth):
    model = parse("g (float[3] x, bool c) => (float[3] y) { }")
    graph, name = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[name])
        graph, other = (
            node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            for branch in ("then_branch", "else_branch")
        )
        name = f"t{level}"
        other.node.add(op_type="Cos", input=["x"], output=[f"e{level}"])
        for branch, result in ((graph, name), (other, f"e{level}")):
            branch.name = result
            branch.output.append(helper.make_tensor_value_info(result, 1, [3]))
    graph.node.add(op_type="Sin", input=["x"], output=[name])
    return model


def test_nesting_up_to_the_limit():
    g = og.load(nested(MAX_NESTING))
    assert_close(run(og.grad(g["y"], g["x"]), {"x": V, "c": True}), np.cos(V), 1e-6)


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 300])
def test_nesting_beyond_the_limit(depth):
    model = nested(depth)
    for source in (model, model.SerializeToString()):
        with pytest.raises(og.Error, match="nested"):
            og.load(source)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_initializer_is_a_weight(indices):
    model = parse("g (float[3] x) => (float[2] y) { y = MatMul(w, x) }")
    values = numpy_helper.from_array(np.array([2, 3], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert list(og.load(model).weights) == ["w"]
    assert_close(gradient(model, V), [0, 2, 3], 1e-6)
    for dims, cause in (([2, 2], "does not fit"), ([10**6, 10**6], "passes 2 GB")):
        model.graph.sparse_initializer[0].dims[:] = dims
        with pytest.raises(og.Error, match=cause):
            og.load(model)


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [3], "raw_data": bytes(8)},
        {"dims": [3], "raw_data": bytes(16)},
        {"dims": [3], "float_data": [1, 2]},
        {"dims": [3]},
        {"dims": [-1], "float_data": [1, 2, 3]},
        {"dims": [2**40, 2**40], "raw_data": bytes(12)},
    ],
)
def test_data_that_does_not_fit_its_shape(fields):
    model = vector_model("y = Mul(x, w)")
    model.graph.initializer.append(TensorProto(name="w", data_type=1, **fields))
    with pytest.raises(og.Error, match="'w' does not fit its shape"):
        og.load(model.SerializeToString())


def test_two_initializers_of_one_name():
    model = dense_model()
    model.graph.initializer.append(model.graph.initializer[0])
    with pytest.raises(og.Error, match="'w' to two values"):
        og.load(model)


def test_a_name_that_is_not_utf8():
    data = vector_model("odd = Sin(x)  y = Cos(odd)").SerializeToString()
    with pytest.raises(og.Error, match="UTF-8"):
        og.load(data.replace(b"odd", b"o\xffd"))


def test_external_data_in_a_subfolder_and_in_attributes(tmp_path):
    model = dense_model()
    bias = model.graph.initializer.pop()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=bias))
    (tmp_path / "sub").mkdir()
    where = {"location": "sub/w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **where)
    assert_close(gradient(tmp_path / "m.onnx", X), dense_gradient(X), 1e-5)


def test_external_data_that_is_missing_or_short(tmp_path):
    path, data = save_external(dense_model(), tmp_path / "m.onnx"), tmp_path / "m.onnx.data"
    with pytest.raises(og.Error, match="Pass the path"):
        og.load(path.read_bytes())
    data.write_bytes(LFS)
    with pytest.raises(og.Error, match="truncated"):
        og.load(path)
    data.unlink()
    with pytest.raises(og.Error, match=r"m\.onnx\.data.*beside the model"):
        og.load(path)


@pytest.mark.parametrize("route", ["parent", "absolute", "link", "linked folder"])
def test_external_data_outside_the_folder(route, tmp_path):
    model = onnx.load(save_external(dense_model(), tmp_path / "m.onnx"), load_external_data=False)
    outside, folder = tmp_path / "m.onnx.data", tmp_path / "inner"
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    model.graph.initializer[0].external_data[0].value = {
        "parent": "../m.onnx.data",
        "absolute": str(outside),
        "link": "link",
        "linked folder": "up/m.onnx.data",
    }[route]
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(og.Error, match="outside the model's folder"):
        og.load(folder / "m.onnx")


def test_the_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_external(dense_model(), blobs / "m.onnx")
    for i, name in enumerate(["m.onnx", "m.onnx.data"]):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(i)))
    assert_close(gradient(snapshot / "m.onnx", X), dense_gradient(X), 1e-5)


def test_external_data_that_changes_after_loading(tmp_path):
    g = og.load(save_external(dense_model(), tmp_path / "m.onnx"))
    (tmp_path / "m.onnx.data").write_bytes(bytes(5000))
    with pytest.raises(og.Error, match="has changed"):
        og.to_onnx(g.outputs)


def test_an_input_without_a_type():
    model = dense_model()
    model.graph.input[0].ClearField("type")
    with pytest.raises(og.Error, match="'x' has no type"):
        og.load(model)
