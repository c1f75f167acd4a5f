"""One ONNX node against what onnxgrad makes of it."""

from typing import NamedTuple

import numpy as np

import onnxgrad as og
from onnxgrad.builder import primitives as P
from support.differences import node_model
from support.running import assert_close, run, run_model

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape).astype("float32")


def spread(*shape):
    """Distinct values, far enough apart and from 0 for finite differences across no kink."""
    count = int(np.prod(shape))
    return ((_rng.permutation(count) - count // 2 + 0.5) / 8).reshape(shape).astype("float32")


def ints(*values):
    return np.array(values, "int64")


def floats(*values):
    return np.array(values, "float32")


class Case(NamedTuple):
    op_type: str
    inputs: dict
    attrs: dict
    wrt: list | None

    def model(self, dynamic=False, dtype="float32", widen=None):
        """With `dynamic`, sizes are symbolic and all inputs are fed."""
        widen = widen or self.wrt or list(self.inputs)
        inputs = {
            name: x.astype(dtype) if name in widen and _is_float(x) else x
            for name, x in self.inputs.items()
        }
        fixed = [name for name, x in inputs.items() if not (name in widen and _is_float(x))]
        model, feeds = node_model(
            self.op_type, inputs, dynamic=dynamic, fixed=() if dynamic else fixed, **self.attrs
        )
        for info in model.graph.input:
            # A list of sizes, scales or axes has a static length in real models.
            if info.name in ("sizes", "scales", "roi", "shape", "block"):
                info.type.tensor_type.shape.dim[0].dim_value = len(feeds[info.name])
        return model, feeds

    def __str__(self):
        shown = (f"{name}={value}" for name, value in self.attrs.items())
        return "-".join([self.op_type, *shown]).replace(" ", "")


def case(op_type, inputs, wrt=None, **attrs):
    return Case(op_type, inputs, attrs, wrt)


def _is_float(x):
    return x is not None and x.dtype.kind == "f"


def decomposition(tensor):
    """The primitives that derivatives go through, where export would write a kernel."""
    while tensor.node.op in (P.Identity, P.Fused):
        node = tensor.node
        sources = node.inputs if node.op is P.Identity else P.fused_parts(node)[1]
        tensor = sources[[each is tensor for each in node.outputs].index(True)]
    return tensor


def assert_same_values(case, dynamic, provider, tolerance=2e-5):
    """Both what is written and the decomposition give ONNX Runtime's results."""
    model, feeds = case.model(dynamic)
    expected = run_model(model, feeds, provider, optimize=False)
    outputs = list(og.load(model).outputs.values())
    actual = run([*outputs, *map(decomposition, outputs)], feeds, provider)
    for result, reference in zip(actual, expected * 2, strict=True):
        assert result.dtype == reference.dtype
        assert_close(result, reference, tolerance)


def assert_same_gradient_in(dtype, case, provider, widen=None):
    """Values and gradients in another float type against those in float32."""
    results = []
    for each in ("float32", dtype):
        model, feeds = case.model(dynamic=True, dtype=each, widen=widen)
        # Rounding first keeps both runs on the same side of every kink.
        feeds = {
            k: x.astype("float16").astype(x.dtype) if _is_float(x) else x for k, x in feeds.items()
        }
        g = og.load(model)
        y = g["y0"]
        xs = [g[name] for name in case.wrt or feeds if _is_float(feeds[name])]
        tensors = [y, *og.grad(y, xs, y)]
        assert y.dtype == each
        results.append(run(tensors, feeds, provider))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, 1e-2 if dtype == "float16" else 2e-5)
