"""Quantised weights learn from a teacher, and are written back as they were stored."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.finetuning import drawn, log_softmax, points, run, save_model, tune, weights_in

SIGNATURE = "(float[n, 32] x) => (float[n, 3] y)"
RNG = np.random.default_rng(2)
X = RNG.normal(size=(96, 32)).astype(np.float32)
# The levels that a perfect student has, and those that it starts from.
WANTED = RNG.integers(-6, 6, (32, 3))
START = WANTED + RNG.integers(-1, 2, (32, 3))
SCALES = np.float32([0.1, 0.2, 0.3])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(levels, zero):
    digits = np.uint8(levels.T + zero).reshape(3, 2, 8, 2)
    return digits[..., 0] + 16 * digits[..., 1]


DEQUANTISED = "w = DequantizeLinear(q, scale, zero)  y = MatMul(x, w)"
FORMATS = {
    "uint8": (DEQUANTISED, lambda q: np.uint8(q + 130), np.full(3, 130, np.uint8), SCALES),
    "int4": (DEQUANTISED, lambda q: q.astype(ml_dtypes.int4), np.zeros(3, ml_dtypes.int4), SCALES),
    "dynamic": (
        """a, step, origin = DynamicQuantizeLinear(x)  sums = MatMulInteger(a, q, origin, zero)
        real = Cast<to = 1>(sums)  both = Mul(step, scale)  y = Mul(real, both)""",
        np.int8,
        np.zeros(3, np.int8),
        SCALES,
    ),
    "MatMulNBits": (
        "y = com.microsoft.MatMulNBits<K = 32, N = 3, block_size = 16>(x, q, scale, zero)",
        lambda q: packed(q, np.repeat([7, 9], 16)),
        np.full(3, 7 + 16 * 9, np.uint8),
        np.repeat(SCALES, 2),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_teacher_brings_back_each_level(name):
    body, stored, zero, scale = FORMATS[name]
    save_model("m.onnx", SIGNATURE, body, 21, q=stored(START), scale=scale, zero=zero)
    save_model("teacher.onnx", SIGNATURE, "y = MatMul(x, w)", w=WANTED * SCALES)
    rate = 0.005 if name in ("int4", "MatMulNBits") else 0.0003
    options = {"teacher": "teacher.onnx", "validation": {"x": X}, "batch_size": 8, "lr": rate}
    history = tune({"x": X}, epochs=8, total_steps=96, **options)
    found = weights_in("out.onnx")
    np.testing.assert_array_equal(found["q"], stored(WANTED), strict=True)
    np.testing.assert_array_equal(found["scale"], scale)
    assert onnx.load("out.onnx").graph.node == onnx.load("m.onnx").graph.node
    assert Path("out.onnx").stat().st_size == Path("m.onnx").stat().st_size
    assert min(record["validation_loss"] for record in history) < 2e-3


def test_probabilities_are_matched_by_their_divergence_and_a_wrong_teacher_is_refused():
    signature, w = "(float[n, 4] x) => (float[n, 3] y)", drawn(own=(4, 3), other=(4, 3))
    rounded = """s = MatMul(x, w)  p = Softmax(s)
        q = QuantizeLinear(p, step)  y = DequantizeLinear(q, step)"""
    save_model("m.onnx", signature, rounded, w=w["own"], step=1 / 255)
    save_model(
        "t.onnx", "(float[1, 4] in) => (float[1, 3] out)", "out = MatMul(in, w)", w=w["other"]
    )
    x = points()["x"]
    record = tune({"x": x}, teacher="t.onnx", validation={"x": x})[-1]
    theirs, own = log_softmax(x @ w["other"]), log_softmax(x @ weights_in("out.onnx")["w"])
    divergence = np.mean(np.sum(np.exp(theirs) * (theirs - own), 1))
    assert record["validation_loss"] == pytest.approx(divergence, 1e-4)
    assert record["accuracy"] == np.mean(theirs.argmax(1) == own.argmax(1))
    np.testing.assert_allclose(run("out.onnx", x=x), np.exp(own), atol=1 / 255)
    save_model("wide.onnx", "(float[n, 4] x) => (float[n, 4] y)", "y = Relu(x)")
    with pytest.raises(og.Error, match="outputs of the same shape"):
        tune({"x": x}, "other.onnx", teacher="wide.onnx")


def test_a_fixed_batch_with_the_runtimes_own_quantisers_needs_no_loop():
    body = """q = com.microsoft.QuantizeLinear(x, scale, zero)
        y = com.microsoft.DequantizeLinear(q, scale, zero)"""
    signature, zero = "(float[1, 3] x) => (float[1, 3] y)", np.zeros(3, np.int8)
    model = og.load(save_model("m.onnx", signature, body, scale=SCALES, zero=zero))
    mapped = og.to_onnx(og.vmap(model)(og.Graph().input("rows", "float32", ["n", 1, 3])))
    assert "Loop" not in {node.op_type for node in mapped.graph.node}
    found = og.Session(mapped).run({"rows": (rows := X[:5, None, :3])})["y"]
    np.testing.assert_allclose(found, np.round(rows / SCALES) * SCALES, 1e-6)
