"""Small models, each with a forward file and a derivative file, at static or dynamic sizes."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import safetensors.numpy

import onnxgrad as og
from support.running import DATA

CASES = {}


class Step(NamedTuple):
    """Stands for a training step where a case would return its derivatives."""

    loss: str
    target: np.ndarray
    options: dict[str, Any]


class Maker:
    """Declares the inputs and weights of one case, and keeps the feeds."""

    def __init__(self, is_static):
        self.is_static, self.graph, self.feeds = is_static, og.Graph(), {}
        self.rng = np.random.default_rng(0)

    def input(self, array, dynamic_axes=1):
        name = f"x{len(self.feeds)}"
        array = np.asarray(array)
        array = self.feeds[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        labelled = 0 if self.is_static else dynamic_axes
        shape = [f"n{size}" if axis < labelled else size for axis, size in enumerate(array.shape)]
        return self.graph.input(name, array.dtype, shape)

    def normal(self, *shape, dynamic_axes=1):
        return self.input(self.rng.normal(size=shape), dynamic_axes)

    def weight(self, *shape):
        array = (self.rng.normal(size=shape) / 3).astype(np.float32)
        return self.graph.weight(f"w{len(self.graph.weights)}", array)

    def weights(self):
        return list(self.graph.weights.values())

    def load(self, model, feeds):
        """The model as its exporter wrote it, and the gradient with respect to its first input."""
        self.feeds = feeds
        del model.graph.value_info[:]
        for each in model.graph.input if self.is_static else ():
            dims = each.type.tensor_type.shape.dim
            for dim, size in zip(dims, feeds[each.name].shape, strict=True):
                dim.dim_value = size
        self.graph = og.load(model)
        return next(iter(self.graph.outputs.values()))


def case(function):
    CASES[function.__name__] = function
    return function


def _two_orders(y, x):
    first = og.grad(og.tanh(y), x)
    return y, [first, og.grad(first * first, x)]


def _gradient(y, x):
    found = og.grad(y * y, x)
    return y, found if isinstance(x, list) else [found]


@case
def repeat_interleave(m):
    x = m.normal(6, 4)
    return _two_orders(og.repeat_interleave(x, 3, 0), x)


@case
def kron(m):
    x = m.normal(6, 4)
    return _two_orders(og.kron(x, m.normal(2, 3)), x)


@case
def gather_nd(m):
    x = m.normal(6, 4)
    return _two_orders(og.gather_nd(x, m.input([[0], [5], [0], [2], [5]])), x)


@case
def index_put(m):
    x = m.normal(6, 4)
    return _two_orders(og.index_put(x, [m.input([4, 1, 3])], m.normal(3, 4)), x)


@case
def view(m):
    x = m.normal(6, 4)
    return _two_orders(og.view(x, [-1, 2]), x)


@case
def kthvalue(m):
    x = m.normal(6, 4)
    return _two_orders(og.kthvalue(x, 2)[0], x)


def _mlp(m, outputs=1):
    x = m.normal(6, 4)
    hidden = og.tanh(og.tanh(x @ m.weight(4, 16) + m.weight(16)) @ m.weight(16, 16))
    return hidden @ m.weight(16, outputs), x


@case
def mlp(m):
    y, x = _mlp(m)
    return y, [og.grad(y, x)]


@case
def mlp_weights(m):
    return _gradient(_mlp(m)[0], m.weights())


@case
def mlp_step(m):
    options = {"optimizer": og.train.SGD(0.1, momentum=0.9), "clip_norm": 1.0}
    return _mlp(m, 2)[0], Step("mse", m.rng.normal(size=(6, 2)).astype(np.float32), options)


@case
def rejected_step(m):
    """One target is NaN, so the step must give its old state back."""
    target = np.float32([[0], [1], [np.nan], [0], [1], [0]])
    return _mlp(m)[0], Step("mse", target, {})


@case
def laplacian(m):
    y, x = _mlp(m)
    return y, [og.laplacian(y, x, batched=True)]


@case
def hessian(m):
    y, x = _mlp(m)
    return y, [og.hessian(y.sum(), x)]


@case
def residual(m):
    x = m.normal(300, 32)
    hidden = og.tanh(x @ m.weight(32, 32) + m.weight(32))
    return _gradient(og.tanh(x + hidden @ m.weight(32, 32) + m.weight(32)), x)


def _conv(x, w, **attributes):
    return og.op("Conv", x, w, kernel_shape=list(w.shape[2:]), pads=[1] * 4, **attributes)


def _convnet(m):
    x = m.normal(2, 3, 12, 12)
    h = og.relu(_conv(x, m.weight(8, 3, 3, 3)))
    h = og.op("MaxPool", h, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    h = og.relu(_conv(h, m.weight(8, 8, 3, 3), strides=[2, 2]))
    return og.op("Flatten", og.op("GlobalAveragePool", h)) @ m.weight(8, 5), x


@case
def convnet(m):
    return _gradient(*_convnet(m))


@case
def convnet_weights(m):
    return _gradient(_convnet(m)[0], m.weights())


@case
def convnet_step(m):
    return _convnet(m)[0], Step("cross_entropy", np.array([1, 3]), {})


@case
def separable_convnet(m):
    x = m.normal(2, 8, 10, 10)
    h = _conv(x, m.weight(8, 1, 3, 3), group=8, strides=[2, 2])
    statistics = m.weight(8), m.graph.weight("variance", np.full(8, 2, np.float32))
    h = og.op("BatchNormalization", h, m.weight(8), m.weight(8), *statistics)
    h = og.op("Conv", og.clip(h, 0, 6), m.weight(8, 8, 1, 1), kernel_shape=[1, 1])
    y = og.op("AveragePool", h * og.sigmoid(h), kernel_shape=[2, 2], strides=[2, 2])
    return _gradient(y, [x, m.weights()[0], m.weights()[-1]])


@case
def clipped_pool(m):
    """Negative bounds, and too few channels for the quick form of MaxPool's indices."""
    x = m.normal(4, 4, 6, 6)
    y = og.op("MaxPool", og.clip(x, -1, 1) + x / 9, kernel_shape=[2, 2], strides=[2, 2])
    return _gradient(y, x)


@case
def overlapping_pool(m):
    """Enough windows for an engine to share their scatter among its threads."""
    x = m.normal(2, 8, 31, 30)
    return _gradient(og.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), x)


@case
def transformer(m):
    table, mix = m.weight(20, 8), m.weight(8, 24)
    h = og.take(table, m.input(m.rng.integers(20, size=(2, 7)), 2), 0)
    h = og.op("LayerNormalization", h, m.weight(8), m.weight(8))
    q, k, v = og.split(h @ mix, 3, -1)
    return _gradient(og.gelu(h + og.softmax(q @ k.mT / 3) @ v) @ m.weight(8, 3), [table, mix])


@case
def messages(m):
    """Enough edges for the forms of large scatters."""
    x = m.normal(40, 16)
    edges = m.input(m.rng.integers(40, size=600))
    return _gradient(og.softplus(og.take(x, edges, 0) @ m.weight(16, 16)), x)


def _stored(m, name):
    arrays = np.load(DATA / "models" / name / "ref0.npz")
    feeds = {key.removeprefix("in/"): arrays[key] for key in arrays if key.startswith("in/")}
    model = onnx.load(DATA / "models" / name / "model.onnx")
    y = m.load(model, feeds)
    return model, _gradient(y, m.graph["pos" if "pos" in feeds else next(iter(feeds))])[1]


@case
def potential(m):
    return _stored(m, "mlip")


@case
def lstm(m):
    return _stored(m, "lstm")


@case
def unet(m):
    return _stored(m, "unet")


@case
def scan(m):
    x, w = m.normal(6, 4), m.weight(4, 4)
    y = og.scan(lambda h, row: (og.tanh(h @ w + row), h), og.zeros([4], "float32"), x)[0]
    return y, [og.grad(y, x)]


@case
def solve(m):
    a = m.input(m.rng.normal(size=(5, 5)) + 3 * np.eye(5), 2)
    y = og.linalg.solve(a, m.normal(5))
    return y, [og.grad(y, a)]


@case
def cholesky(m):
    """The forward model only makes the matrices."""
    a = m.normal(4, 3, 3)
    y = a @ a.mT + np.eye(3, dtype=np.float32)
    return y, [og.grad(og.sin(og.linalg.cholesky(y)), a)]


def _with_results(path, reference, feeds):
    inputs = onnx.load(path, load_external_data=False).graph.input
    feeds = {each.name: np.asarray(feeds[each.name]) for each in inputs}
    return path, feeds, list(og.Session(reference, "cpu", threads=1).run(feeds).values())


def write_files(function, is_static, folder):
    """The forward file and the default derivative file, each as (path, feeds, expected results).

    The results are those of ONNX Runtime on the file for `target="cpu"`, whose forms differ.
    """
    m = Maker(is_static)
    y, derivatives = function(m)
    forward, default, cpu = (folder / f"{name}.onnx" for name in ("forward", "default", "cpu"))
    onnx.save(y if isinstance(y, onnx.ModelProto) else og.to_onnx({"y": y}), forward)
    feeds = m.feeds
    for path, options in ((default, {}), (cpu, {"target": "cpu"})):
        if isinstance(derivatives, Step):
            loss, target, more = derivatives
            state = og.train.save_step(forward, path, loss, **more, **options).state_path
            feeds = feeds | safetensors.numpy.load_file(state)
            feeds |= {"target": target, "learning_rate": np.float32(0.1)}
        else:
            og.save({f"d{i}": each for i, each in enumerate(derivatives)}, path, **options)
    return _with_results(forward, forward, feeds), _with_results(default, cpu, feeds)
