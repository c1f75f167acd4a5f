"""Write the files that train.html fine-tunes: a classifier of points, its step and its first state.

cd examples/web && npm install && python export_step.py && python -m http.server --bind 127.0.0.1
"""

import itertools

import numpy as np

import onnxgrad as og

rng, g = np.random.default_rng(0), og.Graph()
values = g.input("points", "float32", ["n", 2])
for layer, (inputs, outputs) in enumerate(itertools.pairwise([2, 32, 32, 2])):
    weight = g.weight(f"{layer}.weight", np.float32(rng.normal(0, inputs**-0.5, (inputs, outputs))))
    bias = g.weight(f"{layer}.bias", np.zeros(outputs, np.float32))
    values = (og.tanh(values) if layer else values) @ weight + bias
og.save({"logits": values}, "classifier.onnx")


def write_step():
    model = og.load("classifier.onnx")
    shown = {"logits": model["logits"]}
    adam = og.train.Adam(0.01)
    return og.train.save_step(model, "step.onnx", "cross_entropy", "*", adam, outputs=shown)


# The model that the page starts from tells a disc from its surroundings.
points = rng.uniform(-1, 1, (256, 2))
trainer = og.train.Trainer(write_step())
trainer.fit([{"points": points, "target": np.int64(np.hypot(*points.T) > 0.6)}] * 100)
trainer.write_model("classifier.onnx", "classifier.onnx")
write_step()
