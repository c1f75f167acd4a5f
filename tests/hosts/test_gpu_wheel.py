"""The real onnxruntime-gpu wheel, with every GPU hidden from it."""

import os

import pytest

from support.hosts import ROOT, call, environment
from support.running import DATA

pytestmark = pytest.mark.hosts

MODEL = DATA / "models/pinn_mlp/model.onnx"
RUN = f"""
import sys
import onnxgrad as og
try:
    session = og.Session({str(MODEL)!r}, sys.argv[1])
except og.Error as error:
    sys.exit(f"refused: {{error}}")
print("ran on", session.provider, session.run({{"x": [[1, 2]]}})["y"].shape)
"""


def test_one_wheel_then_both_then_the_remains(tmp_path):
    python = environment(tmp_path / "venv", "-e", f"{ROOT}[gpu]")
    options = {"cwd": tmp_path, "env": {**os.environ, "CUDA_VISIBLE_DEVICES": ""}}

    def run(provider, status=0):
        printed = call(python, "-c", RUN, provider, status=status, **options)
        print(printed)
        assert "Traceback" not in printed and "\x1b" not in printed
        return printed

    refusal = run("cuda", status=1)
    assert refusal.startswith("refused: cannot run on CUDA: the CUDA provider did not load")
    assert "cannot open shared object file" in refusal or "CUDA failure" in refusal
    assert run("cpu") == "ran on cpu (1, 1)\n"
    fallback = run("auto")
    assert "ran on cpu" in fallback and "'auto' chose the CPU" in fallback
    command = python.with_name("onnxgrad"), "check", MODEL, "--provider"
    assert "cannot run on CUDA" in call(*command, "cuda", status=2, **options)
    assert "chose the CPU" in call(*command, "auto", **options)

    call(python, "-m", "pip", "install", "--no-compile", "onnxruntime")
    assert "both onnxruntime and onnxruntime-gpu are installed" in run("cuda", status=1)
    assert "both onnxruntime and onnxruntime-gpu are installed" in run("auto")

    call(python, "-m", "pip", "uninstall", "-y", "onnxruntime")
    assert "ONNX Runtime cannot be imported" in run("cpu", status=1)
