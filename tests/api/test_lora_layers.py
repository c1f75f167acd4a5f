"""LoRA on convolutions, int8 layers and fused attention, and its dropout."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import InferenceSession, quantization

import onnxgrad as og
from support.running import assert_close_overall

WIDTH, MICROSOFT = 8, "com.microsoft"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def save(op_type, x, weights, path="model.onnx", **attrs):
    """A model of one layer, `layer`."""
    node = helper.make_node(op_type, ["x", *weights], ["y"], "/layer/" + op_type, **attrs)
    ends = [helper.make_tensor_value_info(name, 1, [None] * x.ndim) for name in "xy"]
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph([node], "net", ends[:1], ends[1:], stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def run(path, x):
    return InferenceSession(path).run(None, {"x": x})[0]


def quantise(form, x):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    logging.disable(logging.WARNING)
    if form == "dynamic":
        quantization.quantize_dynamic(
            "model.onnx", "model.onnx", weight_type=quantization.QuantType.QUInt8
        )
    else:
        kind = quantization.QuantFormat[form]
        quantization.quantize_static("model.onnx", "model.onnx", Calibration(), kind)
    logging.disable(logging.NOTSET)


IMAGES, ROWS, TOKENS = normal(2, 4, 5, 5), normal(6, WIDTH), normal(2, 3, WIDTH)
LAYERS = {
    "MatMul": ("MatMul", ROWS, (WIDTH, 5), {}),
    "Gemm": ("Gemm", ROWS, (5, WIDTH), {"transB": 1}),
    "Conv": ("Conv", IMAGES, (6, 4, 3, 2), {"strides": [2, 1], "pads": [1, 0, 1, 1]}),
    "grouped": ("Conv", IMAGES, (6, 2, 2, 2), {"group": 2, "dilations": [2, 1]}),
    "Attention": ("Attention", TOKENS, (WIDTH, 3 * WIDTH), {"domain": MICROSOFT, "num_heads": 2}),
}


def with_change(kind, matrix, weights):
    """The layer's matrix with the adapters merged, by the definition."""
    a, b = (
        [array.reshape(len(array), -1) for name, array in weights.items() if end in name]
        for end in ("lora_A", "lora_B")
    )
    change = np.vstack([2 * up @ down for up, down in zip(b, a, strict=True)])
    return matrix + (change.T if kind in ("MatMul", "Attention") else change.reshape(matrix.shape))


CASES = [(kind, "float") for kind in LAYERS] + [("Attention", "dynamic"), ("grouped", "dynamic")]
CASES += [(k, form) for k in ("MatMul", "Gemm", "Conv") for form in ("dynamic", "QDQ", "QOperator")]


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_the_written_model_is_the_layer_with_its_adapter(kind, form):
    op_type, x, shape, attrs = LAYERS[kind]
    weights = {"layer.weight": normal(*shape) / 4}
    if kind != "MatMul":
        weights["layer.bias"] = normal(shape[kind == "Attention"]) / 4
    batch = {"x": x, "target": run(save(op_type, x, weights, **attrs), x) / 2}
    if form != "float":
        quantise(form, x)
        assert "layer.weight" not in og.load("model.onnx").weights
    g, lora = og.load("model.onnx", straight_through=True), og.train.LoRA("layer*", 2, 4)
    trainer = og.train.Trainer(og.train.save_step(g, "s.onnx", "mse", lora), provider="cpu")
    losses = trainer.fit([batch] * 10, 0.01)
    trainer.write_model("model.onnx", "tuned.onnx")
    losses += trainer.fit([batch] * 20, 0.01)
    trainer.write_model("tuned.onnx", "tuned.onnx")
    assert losses[-1] < 0.75 * losses[0]

    onnx.checker.check_model("tuned.onnx")
    y = run("tuned.onnx", x)
    loss = trainer.evaluate(batch)["loss"]
    assert_close_overall(np.mean((y - batch["target"]) ** 2), loss, 1e-3)
    weights["layer.weight"] = with_change(kind, weights["layer.weight"], trainer.weights())
    wanted = run(save(op_type, x, weights, "merged.onnx", **attrs), x)
    if form.startswith("Q"):
        # The result keeps the range that it was calibrated to.
        wanted = wanted.clip(2 * batch["target"].min(), 2 * batch["target"].max())
    assert_close_overall(y, wanted, 1e-5 if form == "float" else 3e-2)
    if form == "float":
        assert len(onnx.load("tuned.onnx").graph.node) == 1


@pytest.mark.parametrize(("kind", "cause"), [("Attention", "fused"), ("grouped", "groups")])
def test_an_adapter_that_peft_cannot_have_is_refused(kind, cause, tmp_path):
    op_type, x, shape, attrs = LAYERS[kind]
    path = save(op_type, x, {"layer.weight": normal(*shape)}, **attrs)
    trainer = og.train.Trainer(og.train.save_step(path, "s.onnx", "mse", og.train.LoRA("layer*")))
    with pytest.raises(og.ModelError, match=f"would not fit 'layer.*{cause}"):
        trainer.write_adapter("adapter")
    assert not (tmp_path / "adapter").exists()


def test_dropout_acts_on_the_adapters_input_and_not_in_evaluation():
    g = og.Graph()
    y = g.input("x", "float32", ["n", 1]) @ g.weight("fc.weight", np.float32([[1]]))
    lora, sgd = og.train.LoRA("fc", 1, 1, dropout=0.25), og.train.SGD(1)
    step = og.train.save_step(g, "s.onnx", og.mean(y), lora, sgd, outputs={"y": y})
    trainer, batch = og.train.Trainer(step, provider="cpu"), {"x": np.ones((4000, 1))}
    trainer.step(batch)
    change = np.prod(list(trainer.weights().values()))
    assert_close_overall(trainer.evaluate(batch)["y"], np.full((4000, 1), 1 + change), 1e-6)
    first, second = (trainer.step(batch)["y"] for _ in range(2))
    assert_close_overall(first[first != 1].mean(), 1 + change / 0.75, 1e-5)
    assert abs(np.mean(first == 1) - 0.25) < 0.03 and ((first == 1) != (second == 1)).any()


def test_a_loss_that_holds_a_derivative_through_the_layer_is_refused():
    g = og.load(save("MatMul", ROWS, {"layer.weight": normal(WIDTH, 5)}))
    loss = og.mean(og.grad(og.tanh(g["y"]), g["x"]) ** 2)
    with pytest.raises(og.Error, match="LoRA on 'layer', because the loss holds a derivative"):
        og.train.save_step(g, "s.onnx", loss, og.train.LoRA("layer"))
