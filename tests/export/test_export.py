"""What every exported file promises."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import DATA, assert_close, computing_nodes, export, op_types, run, run_model

MODELS = ["pinn_mlp", "mlip"]


def mixed(batch):
    g = og.Graph()
    x, index = g.input("x", "float32", [batch, 4]), g.input("index", "int64", [batch, 1])
    w = g.weight("w", np.arange(12, dtype=np.float32).reshape(4, 3))
    y = og.softmax(og.kron(og.gather_nd(x, index) @ w, x[::2, 1:]))
    y = og.layer_norm(og.repeat_interleave(y, 2, 0)).sum(1) * og.kthvalue(x, 2)[0].max()
    return y, x


def two_orders(name):
    if name in MODELS:
        g = og.load(DATA / "models" / name / "model.onnx")
        y, x = next(iter(g.outputs.values())), next(iter(g.inputs.values()))
    else:
        y, x = mixed(3 if name == "static" else "n")
    first = og.grad(y, x)
    return og.to_onnx({"value": y, "first": first, "second": og.grad(first * first, x)})


@pytest.fixture(scope="module", params=[*MODELS, "static", "dynamic"])
def model(request):
    return two_orders(request.param)


def test_is_standard_onnx(model):
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]


def read_names(graph):
    names = {output.name for output in graph.output}
    for node in graph.node:
        names.update(node.input, *(read_names(a.g) for a in node.attribute if a.HasField("g")))
    return names


def test_has_nothing_dead(model):
    read = read_names(model.graph)
    assert [node.name for node in model.graph.node if read.isdisjoint(node.output)] == []
    assert {each.name for each in (*model.graph.initializer, *model.graph.input)} <= read


def test_has_no_duplicate_nodes(model):
    keys = [
        (node.op_type, *node.input, *(a.SerializeToString() for a in node.attribute))
        for node in model.graph.node
    ]
    assert len(set(keys)) == len(keys)
    assert len({node.name for node in model.graph.node}) == len(keys)


def test_only_dynamic_sizes_are_computed():
    assert {"Shape", "Size"}.isdisjoint(op_types(two_orders("static")))
    shapes = [node for node in computing_nodes(two_orders("dynamic")) if node.op_type == "Shape"]
    assert [node.input[0] for node in shapes] == ["x"]


def test_the_same_bytes_in_every_process():
    script = (
        "import sys, export.test_export as t\n"
        "for name in ('dynamic', 'mlip'):\n"
        "    sys.stdout.buffer.write(t.two_orders(name).SerializeToString())"
    )
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", script]
    other = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=env, capture_output=True, check=True
    )
    for _ in range(2):
        here = b"".join(two_orders(name).SerializeToString() for name in ("dynamic", "mlip"))
        assert here == other.stdout


def test_exporting_and_loading_change_nothing():
    source = onnx.load(DATA / "models" / "mlip" / "model.onnx")
    before, g = source.SerializeToString(), og.load(source)
    outputs = {"dx": og.grad(list(g.outputs.values()), next(iter(g.inputs.values())))}
    assert og.to_onnx(outputs) == og.to_onnx(outputs)
    assert source.SerializeToString() == before


def test_names_lead_back_to_the_forward_model():
    source = onnx.load(DATA / "models" / "pinn_mlp" / "model.onnx").graph
    result = two_orders("pinn_mlp").graph
    forward = {node.name for node in source.node}
    assert forward <= {node.name for node in result.node}
    assert {node.output[0] for node in source.node[:-1]} <= {node.output[0] for node in result.node}
    sites = {order: set() for order in ("grad1", "grad2")}
    for node in result.node:
        order, _, rest = node.name.partition("/")
        if order in sites:
            sites[order].add(rest.rpartition("/")[0])
    tanh = {node.name for node in source.node if node.op_type == "Tanh"}
    for found in sites.values():
        assert tanh and tanh <= found


@pytest.fixture
def g():
    g = og.Graph()
    g.input("unused", "float32", [1])
    g.input("b", "float32", ["n", 2])
    g.input("a", "float32", ["n", 2])
    g.weight("w", np.float32([2, 3]))
    return g


def declared(values):
    return [
        (each.name, [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim])
        for each in values
    ]


def test_inputs_are_those_needed_in_declaration_order(g):
    graph = og.to_onnx({"y": g["a"] * g["w"] + g["b"]}).graph
    assert declared([*graph.input, *graph.output]) == [(name, ["n", 2]) for name in "bay"]
    assert [each.name for each in graph.initializer if "const/" not in each.name] == ["w"]


def test_listed_inputs_are_exact_and_a_weight_becomes_one(g, provider):
    inputs = [g["w"], g["unused"], g["a"]]
    model = export([og.grad(g["a"] * g["w"] ** 2, g["w"])], inputs)
    assert [each.name for each in model.graph.input] == ["w", "unused", "a"]
    assert "w" not in [each.name for each in model.graph.initializer]
    feeds = {"w": np.float32([5, 7]), "unused": np.float32([0]), "a": np.ones((3, 2), np.float32)}
    np.testing.assert_array_equal(run_model(model, feeds, provider)[0], [30, 42])


def test_an_intermediate_value_becomes_an_input(provider):
    path = DATA / "models" / "pinn_mlp" / "model.onnx"
    g = og.load(path)
    name = next(node.output[0] for node in onnx.load(path).graph.node if node.op_type == "Tanh")
    slope = og.grad(g["y"], g[name])
    hidden, expected = run([g[name], slope], {"x": np.float32([[1, 2], [0, 1], [3, 0]])}, provider)
    model = export([slope], [g[name]])
    assert [each.name for each in model.graph.input] == [name]
    assert "net.0.weight" not in [each.name for each in model.graph.initializer]
    assert_close(run_model(model, {name: hidden}, provider)[0], expected, 1e-6)


def test_a_missing_input_is_named(g):
    with pytest.raises(og.Error, match="'b'"):
        og.to_onnx({"y": g["a"] + g["b"]}, [g["a"]])


@pytest.mark.parametrize("value", [0.0, 1.0, 2.0])
def test_weights_are_never_folded(value, provider):
    g = og.Graph()
    x = g.input("x", "float32", [])
    w, twin = g.weight("w", np.float32(value)), g.weight("twin", np.float32(value))
    again = og.load(export([og.grad(x * x * (w * 3 + twin * twin) + x**w, x)]))
    gradients = og.grad(again["result0"], [again["w"], again["twin"]])
    assert run(gradients, {"x": np.float32(1)}, provider) == [7, 4 * value]


def test_outputs_may_repeat_and_be_inputs_weights_or_constants(g, provider):
    y = og.sin(g["a"])
    a = np.ones((1, 2), np.float32)
    actual = run([y, y, g["a"], g["w"], og.constant(4.0)], {"a": a}, provider)
    for each, expected in zip(actual, [np.sin(a), np.sin(a), a, [2, 3], 4], strict=True):
        assert_close(each, expected, 1e-6)
