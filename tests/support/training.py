"""A small network, its gradients in NumPy, and the optimizers' settings that tests cover."""

import numpy as np

import onnxgrad as og

OPTIMIZERS = [
    ("SGD", {"learning_rate": 0.05}),
    ("SGD", {"learning_rate": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"learning_rate": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.05}),
    ("Adam", {"learning_rate": 0.02}),
    ("Adam", {"learning_rate": 0.02, "betas": (0.0, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    ("AdamW", {"learning_rate": 0.02}),
    ("AdamW", {"learning_rate": 0.02, "betas": (0.8, 0.95), "weight_decay": 0.5}),
]


def first_weights(dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"a.weight": (3, 5), "a.bias": (5,), "b.weight": (5, 2), "b.bias": (2,)}
    return {name: rng.normal(0, 0.7, shape).astype(dtype) for name, shape in shapes.items()}


def forward(x, w, tanh=np.tanh):
    return tanh(x @ w["a.weight"] + w["a.bias"]) @ w["b.weight"] + w["b.bias"]


def save_network(path, dtype="float32", seed=0, activation=og.tanh, **options):
    g = og.Graph()
    x = g.input("x", dtype, ["batch", 3])
    w = {name: g.weight(name, array) for name, array in first_weights(dtype, seed).items()}
    og.save({"y": forward(x, w, activation)}, path, **options)
    return path


def batches(count=20, dtype="float32"):
    rng = np.random.default_rng(1)
    xs = [rng.normal(size=(4 + i % 3, 3)).astype(dtype) for i in range(count)]
    return [{"x": x, "target": np.sin(2 * x[:, :2]) + 1} for x in xs]


def joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def mse_gradients(w, batch):
    x = batch["x"].astype(float)
    hidden = np.tanh(x @ w["a.weight"] + w["a.bias"])
    error = hidden @ w["b.weight"] + w["b.bias"] - batch["target"]
    dy = 2 * error / error.size
    dh = dy @ w["b.weight"].T * (1 - hidden**2)
    gradients = [x.T @ dh, dh.sum(0), hidden.T @ dy, dy.sum(0)]
    return np.mean(error**2), dict(zip(w, gradients, strict=True))
