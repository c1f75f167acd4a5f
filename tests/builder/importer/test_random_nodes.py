"""Every importer's value against ONNX Runtime, over random attributes and optional inputs."""

from collections import Counter

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.builder.importer.registry import IMPORTERS
from onnxgrad.builder.ir.walk import ancestors
from support.cases import decomposition
from support.random_nodes.draws import MAKERS, random_node
from support.running import assert_close, run_model

pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")

REJECTIONS = (
    *(runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph),
    *(runtime.NotImplemented, runtime.RuntimeException),
)
by_operator = pytest.mark.parametrize("key", MAKERS, ids=lambda key: ".".join(filter(None, key)))


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    # The inputs are of size 1, and a lone result may be a small difference of them.
    actual, expected = (np.append(np.where(np.isnan(x), 0, x), 1) for x in (actual, expected))
    assert_close(actual, expected, 1e-4, floor=2e-5)


def assert_twin_fits(twin, expected, node):
    """The twin of a quantised result counts steps from the zero point, and is 0 at saturation."""
    zero = node.inputs.get("zero")
    steps = np.float32(expected) - (0 if zero is None else np.ravel(zero)[0])
    limits = np.iinfo(expected.dtype)
    inside = (expected > limits.min) & (expected < limits.max)
    np.testing.assert_allclose(twin[inside], steps[inside], 1e-6, 1.01)


def run_unchecked(tensors, feeds):
    """onnx's checker wants a rank for every output."""
    return run_model(og.to_onnx({f"result{i}": t for i, t in enumerate(tensors)}), feeds)


def gradients_of(g, feeds):
    xs = [x for x in g.inputs.values() if x.dtype.kind == "f"]
    ys = [og.sin(y) for y in g.outputs.values() if y.dtype.kind == "f"]
    return dict(zip(og.grad(ys, xs), (feeds[x.name] for x in xs), strict=True)) if xs and ys else {}


def outcome(node, dynamic):
    """Raises if the value changes, as written or as derivatives see it, or a file does not run."""
    model, feeds = node.model(dynamic)
    try:
        expected = run_model(model, feeds, optimize=False)
    except REJECTIONS:
        return "rejected"
    g = og.load(model, straight_through=True)
    ys = list(g.outputs.values())
    if any(n.op is P.Onnx and n.attrs["form"].obstacle for n in ancestors(ys)):
        # Some are refused because their kernel reads stray memory, so only shapes repeat.
        assert [y.shape for y in run_unchecked(ys, feeds)] == [y.shape for y in expected]
        return "refused"
    pairs = zip(ys, expected, strict=True)
    wanted = {t: value for y, value in pairs for t in (y, decomposition(y))}
    twins = {t.node.inputs[1]: v for t, v in wanted.items() if t.node.op is P.Surrogate}
    twins = {t: value for t, value in twins.items() if t.node.op is not P.Rounding}
    gradients = gradients_of(g, feeds)
    tensors = [*wanted, *twins, *gradients]
    results = dict(zip(tensors, run_unchecked(tensors, feeds), strict=True))
    for tensor, value in (wanted | twins).items():
        if tensor in twins and tensor.dtype != value.dtype:
            assert_twin_fits(results[tensor], value, node)
            continue
        assert_same(results[tensor], value)
        stated = zip(tensor.shape, value.shape, strict=True) if tensor.has_rank else ()
        assert all(n == m for n, m in stated if type(n) is int), f"{tensor} is {value.shape}"
    assert [results[t].shape for t in gradients] == [x.shape for x in gradients.values()]
    return "right"


def check(key, wanted):
    """Draw until `wanted` nodes are right. Few may be refused, or rejected by ONNX Runtime."""
    counts = Counter()
    for seed in range(4 * wanted + 20):
        node, dynamic = random_node(*key, seed)
        try:
            counts[outcome(node, dynamic)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {node}")
            raise
        if counts["right"] == wanted:
            return
    pytest.fail(f"too few nodes were compared: {dict(counts)}")


@by_operator
def test_a_few(key):
    check(key, 4)


@pytest.mark.sweep
@by_operator
def test_many(key):
    check(key, 100)


def test_every_importer_is_drawn():
    # These take graphs, sequences or nothing, or have no kernel. They have tests of their own.
    others = {"If", "Loop", "Scan", "Gradient", "Constant", "Expm1", "Log1p", "SwiGLU"}
    # Its kernel rounds the hidden state at each step, and its derivative does not.
    others.add("DynamicQuantizeLSTM")
    missing = {name for _, name in IMPORTERS.keys() - MAKERS.keys() if "-" not in name}
    assert {name for name in missing if "Sequence" not in name and "Optional" not in name} == others
