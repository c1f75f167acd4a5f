"""A forward file and a backward file in turn, against closed forms. No PyTorch is needed."""

import subprocess
import sys

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.runtime.device import HOST
from onnxgrad.runtime.stages import Stage
from support.running import assert_close
from support.text_models import parse

X = np.float32([0.5, 1, 2])


def call(stage, arrays, wanted=(), saved=None):
    """The outputs, all residuals by key, and the operators that ran."""
    saved = saved or {}
    run = stage.run(wanted, tuple(saved), HOST, 1)
    residuals = list(saved.values())
    feeds = dict(zip(run.inputs, arrays, strict=True))
    results = run.session.run(feeds | {name: residuals[i] for name, i in run.takes.items()})
    residuals += [results[name] for name in run.gives]
    operators = [node.op_type for node in run.session._source.structure().graph.node]
    saved = dict(zip(run.saved, residuals, strict=True))
    return [results[name] for name in run.outputs], saved, operators


def vector():
    return og.Graph().input("x", "float32", ["n"])


def test_each_order_goes_on_from_the_residuals_of_the_last():
    x = vector()
    stage, arrays, saved, ran = Stage([x], [og.exp(x * 2)]), [X], None, []
    for order in range(4):
        (y,), saved, operators = call(stage, arrays, (0,), saved)
        assert_close(y, 2**order * np.exp(2 * X), 1e-6)
        stage, _ = stage.derivative((0,), (0,))
        arrays, ran = [*arrays, np.ones_like(X)], ran + operators
    assert ran.count("Exp") == 1


def test_an_output_without_a_cotangent_adds_no_nan_and_nothing_runs_twice():
    x = vector()
    stage = Stage([x], [og.sqrt(x - 1), og.tanh(x)])
    _, saved, _ = call(stage, [X], (0,))
    (dx,), _, operators = call(stage.derivative((1,), (0,))[0], [X, np.ones_like(X)], (), saved)
    assert_close(dx, 1 / np.cosh(X) ** 2, 1e-5)
    assert "Tanh" not in operators


def test_a_loop_hands_over_its_history():
    x = vector()
    (y,), _ = og.scan(lambda state, _: ([og.sin(state[0])], []), [x], [og.zeros([2])])
    stage = Stage([x], [y])
    _, saved, _ = call(stage, [X], (0,))
    (dx,), _, operators = call(stage.derivative((0,), (0,))[0], [X, np.ones_like(X)], (), saved)
    assert_close(dx, np.cos(X) * np.cos(np.sin(X)), 1e-5)
    assert operators.count("Loop") + operators.count("Scan") == 1


def test_any_derivative_sees_the_draws_of_its_own_forward_pass():
    g = og.load(
        parse("""g (float[n] x) => (float[n] y, float[n] z) {
            a = RandomUniformLike(x) b = RandomUniformLike(x) y = Add(x, a) z = Mul(x, b)}""")
    )
    stage = Stage([g["x"]], [g["y"], g["z"] * (g["y"] - g["x"]) * g["x"]])
    calls = [call(stage, [X], (0,)) for _ in range(2)]
    assert not np.array_equal(calls[0][0][0], calls[1][0][0])
    for (_, z), saved, _ in calls:
        (dx,), _, _ = call(stage.derivative((1,), (0,))[0], [X, np.ones_like(X)], (), saved)
        assert_close(dx, 2 * z / X, 1e-4)


def test_a_refusal_waits_for_the_derivative_that_it_concerns():
    g = og.load(
        parse("""g (float[n] x) => (float[n] y, float[n] z) {
            q, s, p = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, p) z = Exp(x)}""")
    )
    stage = Stage([g["x"]], [g["y"], g["z"]])
    _, saved, _ = call(stage, [X], (0,))
    (dx,), _, operators = call(stage.derivative((1,), (0,))[0], [X, np.ones_like(X)], (), saved)
    assert_close(dx, np.exp(X), 1e-6)
    assert "Exp" not in operators
    with pytest.raises(og.NotDifferentiableError, match="straight_through"):
        stage.derivative((0,), (0,))


def test_pytorch_is_not_loaded_and_is_named_when_it_is_missing():
    code = (
        "import sys, onnxgrad; assert 'torch' not in sys.modules;"
        "sys.modules['torch'] = None; import onnxgrad.torch"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install torch onnxscript" in done.stderr
