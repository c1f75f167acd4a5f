"""Files from ONNX Runtime's own quantisers, against the float models that they come from."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxgrad as og
from support.arrays import normal
from support.differences import node_model
from support.quantisers import assert_differentiates
from support.running import assert_close, run, run_model
from support.thresholds import lower_thresholds

MS = "com.microsoft"


@pytest.mark.parametrize("weights", ["QInt8", "QInt4"])
def test_weights_that_are_unpacked_late(weights, tmp_path, monkeypatch):
    lower_thresholds(monkeypatch)
    options = {"form": "QDQ", "types": ("QUInt16", weights), "per_channel": False}
    assert_differentiates(tmp_path, kind="static", opset=21, **options)


def attention():
    inputs = {"x": normal(2, 3, 8), "w": normal(8, 24, scale=0.3), "b": normal(24, scale=0.3)}
    inputs["mask"] = np.int32([[1, 1, 1], [1, 1, 0]])
    return node_model("Attention", inputs, 1, 17, MS, True, ["w", "b"], num_heads=2)


def lstm():
    shapes = {"x": (3, 2, 6), "w": (2, 16, 6), "r": (2, 16, 4), "b": (2, 32)}
    inputs = {name: normal(*shape, scale=0.4) for name, shape in shapes.items()}
    inputs.update(lengths=np.int32([3, 2]), h=normal(2, 2, 4))
    attrs = {"hidden_size": 4, "direction": "bidirectional"}
    return node_model("LSTM", inputs, 3, 17, "", True, ["w", "r", "b"], **attrs)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("layer", "op_type"), [(attention, "QAttention"), (lstm, "DynamicQuantizeLSTM")]
)
def test_a_whole_layer_in_int8(layer, op_type, per_channel, tmp_path):
    exact, feeds = layer()
    for output in exact.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    # Seven bits, as pairs of wider products saturate in the kernels for AVX2.
    quantize_dynamic(exact, tmp_path / "int8.onnx", per_channel=per_channel, reduce_range=True)
    model = onnx.load(tmp_path / "int8.onnx")
    assert model.graph.node[-1].op_type == op_type

    def derivatives(g):
        xs = [x for x in g.inputs.values() if x.dtype.kind == "f"]
        first = og.grad([og.sin(y) for y in g.outputs.values()], xs)
        return run([g["y0"], *first], feeds)

    value, *found = derivatives(og.load(model, straight_through=True))
    assert_close(value, run_model(model, feeds)[0], 1e-6)
    for actual, expected in zip(found, derivatives(og.load(exact))[1:], strict=True):
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
    with pytest.raises(og.NotDifferentiableError, match="straight_through=True"):
        derivatives(og.load(model))
