"""Small models as text and as files, and the command line run in this process."""

import io
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from onnxgrad.cli import main


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n'
    return onnx.parser.parse_model(header + text)


def dense_weights(width=32):
    rng = np.random.default_rng(0)
    return {
        "w": rng.normal(0, 0.2, (width, width)).astype(np.float32),
        "b": rng.normal(0, 0.2, width).astype(np.float32),
    }


def dense_model(width=32):
    """y = tanh(x @ w + b), where w is large enough to become external data."""
    model = parse(
        f"dense (float[n, {width}] x) => (float[n, {width}] y)"
        "{ p = MatMul(x, w)  h = Add(p, b)  y = Tanh(h) }"
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in dense_weights(width).items()
    )
    return model


def dense_gradient(x):
    w, b = dense_weights(x.shape[1]).values()
    return (1 - np.tanh(x.astype(np.float64) @ w + b) ** 2) @ w.T


def save_external(model, path, location=None):
    onnx.save(model, path, save_as_external_data=True, location=location or f"{path.name}.data")
    return path


def write_layers(path, layers, width):
    """A chain of tanh layers with external data, written one weight at a time.

    Each weight is 0.9 times a cyclic shift, so that the gradient has a closed form.
    """
    nodes, weights = [], []
    shift = 0.9 * np.roll(np.eye(width, dtype=np.float32), 1, axis=1)
    with open(f"{path}.data", "wb") as data:
        for i in range(layers):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=shift.shape)
            weight.data_location = TensorProto.EXTERNAL
            where = {"location": f"{path.name}.data", "offset": data.tell(), "length": shift.nbytes}
            for key, value in where.items():
                weight.external_data.add(key=key, value=str(value))
            data.write(shift)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"p{i}"]))
            nodes.append(helper.make_node("Tanh", [f"p{i}"], [f"h{i + 1}"]))
    ends = [[helper.make_tensor_value_info(f"h{i}", 1, ["n", width])] for i in (0, layers)]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    path.write_bytes(model.SerializeToString())
    return path


def layers_gradient(x, layers):
    h, slope = x.astype(np.float64), 1.0
    for _ in range(layers):
        h = np.tanh(0.9 * h)
        slope = slope * 0.9 * (1 - h * h)
    return slope


def run_file(path, feeds):
    """The outputs by name, from a plain session on a file that has passed the checker."""
    onnx.checker.check_model(str(path), full_check=True)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def cli(*args):
    out, err = io.StringIO(), io.StringIO()
    status = 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main(list(map(str, args)))
        except SystemExit as leaving:
            status = leaving.code or 0
    assert "unexpectedly" not in err.getvalue()
    return Outcome(status, out.getvalue(), err.getvalue())


@contextmanager
def viewing(path, *options):
    """Yield the address at which `onnxgrad view` serves, and end it as Ctrl-C does."""
    command = [sys.executable, "-m", "onnxgrad", "view", path, "--no-browser", *options]
    # A job that a shell runs in the background inherits an ignored SIGINT.
    listening = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=listening
    ) as child:
        try:
            yield child.stdout.readline().split()[-1]
        finally:
            child.send_signal(signal.SIGINT)
    assert child.returncode == 0
