"""Derivatives grouped into local functions compute the same, and load again."""

import json

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.files import run_file
from support.running import DATA, assert_close


@pytest.mark.parametrize("name", ["pinn_mlp", "mlip"])
def test_grouped_file_runs_and_differentiates_again(name, tmp_path):
    folder = DATA / "models" / name
    case, reference = json.loads((folder / "case.json").read_text()), np.load(folder / "ref0.npz")
    g = og.load(folder / "model.onnx")
    feeds = {each: reference[f"in/{each}"] for each in g.inputs}
    x = next(each for each in case["wrt"] if each in g.inputs)
    dx = og.grad(g[case["of"]], g[x])
    outputs = {"dx": dx, "ddx": og.grad(og.sin(dx), g[x])}
    og.save(outputs, tmp_path / "flat.onnx")
    og.save(outputs, tmp_path / "grouped.onnx", group=True)

    flat, grouped = (onnx.load(tmp_path / each) for each in ("flat.onnx", "grouped.onnx"))
    assert len(grouped.graph.node) < 0.8 * len(flat.graph.node)
    for function in grouped.functions:
        assert len({tuple(e.value for e in node.metadata_props[:2]) for node in function.node}) == 1
    expected = run_file(tmp_path / "flat.onnx", feeds)
    for output, value in run_file(tmp_path / "grouped.onnx", feeds).items():
        assert_close(value, expected[output], 1e-5)

    again = og.load(tmp_path / "grouped.onnx")
    og.save({"ddx": og.grad(og.sin(again["dx"]), again[x])}, tmp_path / "again.onnx", group=True)
    assert_close(run_file(tmp_path / "again.onnx", feeds)["ddx"], expected["ddx"], 1e-4)


def test_values_that_a_branch_reads_leave_their_function(tmp_path):
    g = og.Graph()
    x = g.input("x", "float32", ["n"])
    y = og.tanh(og.cond(x.sum() > 0, lambda: og.sin(x), lambda: x * x))
    og.save({"dx": og.grad(y, x)}, tmp_path / "m.onnx", group=True)
    v = np.array([0.5, 1], np.float32)
    expected = np.cos(v) * (1 - np.tanh(np.sin(v)) ** 2)
    assert onnx.load(tmp_path / "m.onnx").functions
    assert_close(run_file(tmp_path / "m.onnx", {"x": v})["dx"], expected, 1e-5)


def test_to_onnx_groups_as_save_does(tmp_path):
    g = og.load(DATA / "models/pinn_mlp/model.onnx")
    outputs = {"dx": og.grad(g["y"], g["x"])}
    og.save(outputs, tmp_path / "m.onnx", group=True)
    model = og.to_onnx(outputs, group=True)
    assert model.functions and model == onnx.load(tmp_path / "m.onnx")
