"""Models with a Squeeze without axes, whose rank depends on whether the batch is 1."""

import numpy as np
import pytest

import onnxgrad as og
from support.files import parse
from support.running import assert_close, run, run_model

W = np.float32([[1, -2], [0.5, 3]])
STORED = "<float[2, 1] v = {1, -2}, float[2, 2] w = {1, -2, 0.5, 3}, float[2] b = {1, 1}>"
# The input's shape, the output's, the nodes, and the same in NumPy.
MODELS = {
    "regressor": ("n, 2", "n", "h = MatMul(x, v)  y = Squeeze(h)", lambda x: x @ W[0]),
    "squashed": (
        "n, 2",
        "n",
        "h = MatMul(x, v)  s = Squeeze(h)  y = Tanh(s)",
        lambda x: np.tanh(x @ W[0]),
    ),
    "classifier": (
        "n, 2, 1, 1",
        "n, 2",
        "s = Squeeze(x)  h = MatMul(s, w)  y = Add(h, b)",
        lambda x: x[:, :, 0, 0] @ W + 1,
    ),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_the_output_has_its_declared_rank_for_any_batch(name, rows, tmp_path):
    before, after, nodes, function = MODELS[name]
    model = parse(f"m (float[{before}] x) => (float[{after}] y) {STORED} {{ {nodes} }}")
    g = og.load(model)
    x = np.linspace(0.1, 0.6, 2 * rows, dtype="float32").reshape(rows, *g["x"].shape[1:])
    expected, shift = function(x), np.full_like(x, 1e-2)
    value, matrix = run([g["y"], og.jacobian(g["y"], g["x"])], {"x": x})
    assert_close(value, expected, 1e-5)
    change = (function(x + shift) - function(x - shift)) / 2
    assert_close(np.tensordot(matrix, shift, x.ndim), change, 1e-3)

    (own,), (written,) = (run_model(m, {"x": x}) for m in (model, og.to_onnx(g.outputs)))
    assert written.shape == own.shape

    step = og.train.save_step(g, tmp_path / "step.onnx", "mse", "w" if "w" in nodes else "v")
    loss = og.train.Trainer(step, threads=1).step({"x": x, "target": 0 * expected})["loss"]
    assert_close(loss, np.mean(expected**2), 1e-5)


def test_another_declared_rank_is_not_taken_on_trust():
    g = og.load(parse("m (float[n, k] x) => (float[n] y) { y = Squeeze(x) }"))
    with pytest.raises(og.Error, match="rank after Squeeze"):
        og.jacobian(g["y"], g["x"])
