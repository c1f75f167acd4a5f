"""`onnxgrad inspect` on a model with many layers."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxgrad.cli.folding import folded
from support.files import cli, parse

LAYERS = 40


@pytest.fixture
def model(tmp_path):
    steps = "".join(
        f'["/l.{i}/proj"] p{i} = MatMul(h{i}, w_{7 * i})  ["/l.{i}/add"] h{i + 1} = Add(p{i}, b{i})'
        for i in range(LAYERS)
    )
    proto = parse(f"g (float[n, 2] h0) => (float[n, 2] h{LAYERS}) {{ {steps} }}")
    for i in range(LAYERS):
        # The last bias has a shape of its own, which folding must not hide.
        shapes = {f"w_{7 * i}": (2, 2), f"b{i}": 1 if i == LAYERS - 1 else 2}
        for name, shape in shapes.items():
            proto.graph.initializer.append(numpy_helper.from_array(np.ones(shape, "f"), name))
    onnx.save(proto, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def lines(*arguments):
    return [" ".join(line.split()) for line in cli("inspect", *arguments).out.splitlines()]


def test_repeated_layers_are_folded(model):
    shown = lines(model)
    assert len(shown) < 70
    assert "40 x w_{0,7,...} float32 [2, 2] MatMul /l.{0..39}/proj parameter" in shown
    assert "39 x b{0..38} float32 [2] Add /l.{0..38}/add parameter" in shown
    assert "b39 float32 [1] Add /l.39/add parameter" in shown


def test_values_lists_every_name(model):
    shown = lines(model, "--values")
    assert {"w_35 float32 [2, 2] MatMul /l.5/proj parameter", "p39 float32 [n, 2] MatMul"} <= set(
        shown
    )


def test_a_range_has_no_gaps():
    rows = [(f"layer{i}",) for i in range(20) if i != 7]
    assert folded(rows) == [("19 x", "layer{0,1,...}")]


def test_a_weight_that_a_subgraph_and_another_node_read(tmp_path):
    text = """g (bool c) => (float y) <float w = {1}> { [choice] h = If(c) <
        then_branch = a () => (float t) { t = Neg(w) },
        else_branch = b () => (float e) { e = Abs(w) }>  y = Mul(h, w) }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    assert "w float32 [] Neg t and 2 more unknown" in lines(tmp_path / "m.onnx")
