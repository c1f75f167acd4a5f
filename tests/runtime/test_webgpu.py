"""WebGPU itself. All but the first test need an adapter: see `make test-webgpu`."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.runtime.providers import webgpu_problem
from onnxgrad.runtime.webgpu import cpu_fallbacks
from support.running import DATA, assert_close

UNET = DATA / "models/unet/model.onnx"
only_there = pytest.mark.only_on("webgpu")


def command_line(*arguments, **environment):
    command = [sys.executable, "-c", "import onnxgrad.cli as c; c.main()", *arguments]
    environment = {**os.environ, **environment}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_auto_never_chooses_it_and_a_missing_provider_is_an_error(monkeypatch):
    x = og.Graph().input("x", "float32", [2])
    assert og.Session({"y": -x}).provider != "webgpu"
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [])
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr("onnxgrad.runtime.providers.webgpu_problem", webgpu_problem.__wrapped__)
    with pytest.raises(og.Error, match="pip install onnxruntime-ep-webgpu"):
        og.Session({"y": -x}, "webgpu")


@only_there
@pytest.mark.parametrize("allowed", ["0", "1"])
def test_a_missing_adapter_is_an_error_that_says_why(allowed, tmp_path):
    environment = {
        "VK_DRIVER_FILES": str(tmp_path / "none.json"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": allowed,
    }
    done = command_line("run", UNET, "--provider", "webgpu", **environment)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "adapter" in done.stderr and "Vulkan" in done.stderr


@only_there
def test_run_and_check_say_where_they_ran_and_nothing_else(tmp_path):
    reference = np.load(UNET.with_name("ref0.npz"))
    np.savez(tmp_path / "in.npz", x=reference["in/x"])
    files = "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    done = command_line("run", UNET, "--provider", "webgpu", *files)
    assert ("Ran on webgpu" in done.stdout, done.stderr) == (True, "")
    assert_close(np.load(tmp_path / "out.npz")["y"], reference["out"], 2e-4)
    done = command_line("check", DATA / "models/pinn_mlp/model.onnx", "--provider", "webgpu")
    assert ("provider webgpu" in done.stdout, done.stderr) == (True, "")


@only_there
def test_inspect_lists_what_stays_on_the_cpu(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
    g (float[20, 20] x, bool c) => (float y) {
        [fine] h = MatMul(x, w)
        wide = Cast<to = 11>(h)
        [double] t = Tanh(wide)
        narrow = Cast<to = 1>(t)
        y = If(c) <then_branch = a () => (float p) {p = Det(narrow)},
                   else_branch = b () => (float q) {q = ReduceSum<keepdims = 0>(h)}>
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((20, 20), "f"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    done = command_line("inspect", tmp_path / "model.onnx", "--provider", "webgpu")
    listed = done.stdout.split("from WebGPU")[1]
    assert "'double'" in listed and "on float64" in listed and "'p'" in listed
    assert "'fine'" not in listed and "'q'" not in listed


@only_there
@pytest.mark.parametrize("name", ["pinn_mlp", "mlip", "unet", "lstm"])
def test_the_target_keeps_the_float_work_of_derivatives_on_the_device(name):
    g = og.load(DATA / "models" / name / "model.onnx")
    y, x = next(iter(g.outputs.values())), next(iter(g.inputs.values()))
    weights = [w for w in g.weights.values() if w.dtype == np.float32 and w.ndim]
    first = og.grad(og.sin(y), [x, *weights])
    outputs = {f"d{i}": d for i, d in enumerate([*first, og.jvp(first[0], x, x)])}
    left = cpu_fallbacks(og.to_onnx(outputs, target="webgpu"))
    of_floats = [f for f in left if f.node.startswith("grad") and "float" in f.reason]
    # The steps of a loop are counted on the host, and its body runs on the device.
    assert [each for each in of_floats if each.op_type != "Loop"] == []


@only_there
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_pass_through_branches_that_run_on_the_cpu(dtype):
    g = og.Graph()
    x, is_on = g.input("x", dtype, ["n"]), g.input("is_on", "bool", [])
    doubled = x + x
    a = og.cond(is_on, lambda: og.cumsum(x, 0), lambda: x)
    b = og.cond(is_on, lambda: og.op("Mod", x, doubled, fmod=1), lambda: x)
    session = og.Session({"y": a - b}, "webgpu")
    for _ in range(2):
        assert session.run({"x": [1, 2, 3, 4], "is_on": True})["y"].tolist() == [0, 1, 3, 6]
