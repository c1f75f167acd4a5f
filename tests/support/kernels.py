"""Table-driven checks of one ONNX node against ONNX Runtime's own kernel."""

from dataclasses import dataclass, field

import numpy as np
from onnx.reference import ReferenceEvaluator

import onnxgrad as og
from support.differences import node_model, verify
from support.running import assert_close, run, run_model

_RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return np.asarray(scale * _RNG.standard_normal(shape), np.float32)


def positive(*shape):
    return np.asarray(_RNG.uniform(0.5, 2, shape), np.float32)


@dataclass
class Node:
    """An operator with its inputs in order (None skips one) and its attributes."""

    op_type: str
    inputs: list
    attrs: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 18
    domain: str = ""
    # The positions of the inputs that become initializers.
    fixed: tuple = ()

    def __str__(self):
        given = "".join("-" if each is None else str(np.ndim(each)) for each in self.inputs)
        attrs = (f"{name}={value}" for name, value in self.attrs.items())
        return ",".join([f"{self.op_type}{self.opset}({given})", *attrs])[:90]

    def model(self, dynamic=False, dtype=np.float32):
        arrays = [None if each is None else np.asarray(each) for each in self.inputs]
        inputs = {
            f"in{i}_": each if each is None or each.dtype.kind != "f" else each.astype(dtype)
            for i, each in enumerate(arrays)
        }
        fixed = [f"in{i}_" for i in self.fixed]
        return node_model(
            self.op_type,
            inputs,
            self.outputs,
            self.opset,
            self.domain,
            dynamic,
            fixed,
            **self.attrs,
        )

    def verify(self, dynamic, provider, order=2):
        """Finite differences, and the decomposition's values against the kernel's."""
        verify(*self.model(dynamic), order=order, provider=provider)
        self.verify_values(provider, dynamic)

    def verify_values(self, provider, dynamic=False, runs=True):
        """Against onnx's reference evaluator if ONNX Runtime never `runs` such a node."""
        model, feeds = self.model()
        expected = (
            run_model(model, feeds, provider)
            if runs
            else ReferenceEvaluator(model).run(None, feeds)
        )
        # No kernel is kept in float64.
        values, _ = self.derivatives(np.float64, provider, dynamic)
        for actual, each in zip(values, expected, strict=True):
            assert_close(actual, each, 2e-5)

    def derivatives(self, dtype, provider, dynamic=False):
        """The outputs, and the gradient of the sum of the first one's sines in each float input."""
        model, feeds = self.model(dynamic, dtype)
        g = og.load(model)
        ys = list(g.outputs.values())
        xs = [g[name] for name, array in feeds.items() if array.dtype.kind == "f"]
        results = run([*ys, *og.grad(og.sin(ys[0]), xs)], feeds, provider)
        return results[: len(ys)], results[len(ys) :]

    def verify_dtypes(self, provider):
        """Values and gradients in float16 and float32 against those in float64."""
        rounded = [
            each.astype(np.float16) if getattr(each, "dtype", None) == np.float32 else each
            for each in self.inputs
        ]
        node = Node(**{**vars(self), "inputs": rounded})
        exact_values, exact_gradients = node.derivatives(np.float64, provider)
        for dtype, tolerance in ((np.float16, 2e-2), (np.float32, 1e-4)):
            values, gradients = node.derivatives(dtype, provider)
            assert {each.dtype for each in (values[0], *gradients)} == {np.dtype(dtype)}
            assert_close(values[0], exact_values[0], tolerance)
            together = [np.concatenate([*map(np.ravel, g)]) for g in (gradients, exact_gradients)]
            assert_close(*together, tolerance)

    def gradients_at(self, replaced, provider):
        """Gradients from a model of dynamic sizes, with other arrays at these positions."""
        model, feeds = self.model(dynamic=True)
        feeds.update({f"in{i}_": array for i, array in replaced.items()})
        g = og.load(model)
        gradients = run(og.grad(og.sin(g["y0"]), list(g.inputs.values())), feeds, provider)
        assert [each.shape for each in gradients] == [array.shape for array in feeds.values()]
        return gradients
