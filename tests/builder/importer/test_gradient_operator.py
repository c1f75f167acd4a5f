"""The Gradient operator of ai.onnx.preview.training."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, export, run, run_model
from support.text_models import parse

GRADIENT = "ai.onnx.preview.training.Gradient"
A, B = np.array([0.5, -1.0]), np.array([2.0, 3.0])


def _outputs(text, provider, **feeds):
    model = export(og.load(parse(text)).outputs.values())
    assert [opset.domain for opset in model.opset_import] == [""]
    return run_model(model, {"a": A, "b": B, **feeds}, provider)


def test_gradient_of_a_gradient(provider):
    text = f"""m (double[N] a, double[N] b) => (double[N] da, double[N] db, double[N] dab) {{
      p = Mul(a, b)  y = Sin(p)
      da, db = {GRADIENT}<xs = ["a", "b"], y = "y">(a, b)
      "", dab = {GRADIENT}<xs = ["a", "b"], y = "da">(a, b)
    }}"""
    cos, sin = np.cos(A * B), np.sin(A * B)
    assert_close(_outputs(text, provider), [B * cos, A * cos, cos - A * B * sin], 1e-12)


def test_gradient_at_other_inputs_and_before_its_target(provider):
    text = f"""m (double[2] a, double[2] b, double[M] c) => (double[M] dh, double[M] second) {{
      twice = Add(c, c)
      dh = {GRADIENT}<xs = ["h"], zs = ["a"], y = "y">(c, twice)
      h = Mul(a, b)  p = Mul(h, h)  y = Mul(p, a)
      second = {GRADIENT}<xs = ["c"], y = "dh">(twice)
    }}"""
    c = np.array([1.0, 2.0, 3.0])
    assert_close(_outputs(text, provider, c=c), [4 * c * c, 16 * c], 1e-12)


def test_gradient_treats_its_values_as_independent(provider):
    text = f"""m (double[2] a) => (double[2] da, double[2] dh) {{
      h = Exp(a)  y = Mul(h, a)  da, dh = {GRADIENT}<xs = ["a", "h"], y = "y">(a, h)
    }}"""
    assert_close(_outputs(text, provider), [np.exp(A), A], 1e-12)
    g = og.load(parse(text))
    assert_close(run(og.grad(g["da"], g["a"]), {"a": A}, provider), np.exp(A), 1e-12)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('d = {}<xs = ["a"], y = "d">(a)', "depends on itself"),
        ('d = {}<xs = ["a"], y = "missing">(a)', "missing"),
        ('d = {}<xs = ["a"], zs = ["b"], y = "a">(a)', "an input for each"),
        ('y = mine.Foo(a)  d = {}<xs = ["a"], y = "y">(a)', "Foo"),
    ],
)
def test_bad_gradient_nodes(nodes, message):
    with pytest.raises(og.Error, match=message):
        og.load(parse(f"m (float[2] a) => (float[2] d) {{ {nodes.format(GRADIENT)} }}"))
