"""Small models and data for fine-tuning, and results computed without onnxgrad."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import onnxgrad as og


def save_model(path, signature, body, /, opset=18, **weights):
    """Write a model from ONNX's text form, with these initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} m {signature} {{ {body} }}")
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def drawn(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}


def save_classifier(path="m.onnx", batch="n", ending="Identity", classes=3):
    """With a fixed batch, a Reshape has it as a constant, as exporters write it."""
    return save_model(
        path,
        f"(float[{batch}, 4] x) => (float[{batch}, {classes}] y)",
        f"""flat = Reshape(x, shape)  h = Gemm(flat, w1, b1)  a = Tanh(h)
        scores = Gemm<transB = 1>(a, w2, b2)  y = {ending}(scores)""",
        shape=np.array([-1 if batch == "n" else batch, 4]),
        **drawn(w1=(4, 8), b1=8, w2=(classes, 8), b2=classes),
    )


def points(count=50, classes=3, seed=1):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "target": x[:, :classes].argmax(1)}


def tune(data, path="out.onnx", model="m.onnx", **options):
    options = {"lr": 0.05, "epochs": 2, "batch_size": 16, "provider": "cpu", **options}
    return og.train.finetune(model, data, path, threads=1, **options)


def weights_in(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def run(path, **feeds):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)[0]


def log_softmax(x, axis=-1):
    return x - np.log(np.exp(np.float64(x)).sum(axis, keepdims=True))


def cross_entropy(logits, labels):
    picked = np.take_along_axis(log_softmax(logits), np.maximum(labels, 0)[..., None], -1)
    return -picked[..., 0][labels != -100].mean()
