"""The forms of convolution's gradients, against sums over the taps in NumPy."""

import itertools

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, export, op_types, plain_session, run, run_session

rng = np.random.default_rng(0)
# The image, the kernel and the attributes.
LAYERS = {
    "plain": ((3, 4, 6, 7), (5, 4, 3, 3), {"pads": [1, 1, 1, 1]}),
    "stem": ((2, 3, 12, 11), (4, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "unused rows": ((2, 2, 9, 12), (3, 2, 2, 3), {"pads": [2, 0, 0, 1], "strides": [3, 4]}),
    "dilated": ((2, 4, 9, 9), (6, 2, 3, 2), {"dilations": [2, 3], "strides": [1, 2], "group": 2}),
    "dilated rows": ((2, 4, 9, 9), (6, 2, 3, 2), {"dilations": [3, 1], "group": 2}),
    "depthwise": ((2, 12, 8, 8), (12, 1, 7, 7), {"pads": [3] * 4, "group": 12}),
    "two filters each": ((2, 6, 5, 5), (12, 1, 3, 3), {"strides": [2, 1], "group": 6}),
    "many taps": ((1, 2, 18, 19), (2, 1, 17, 17), {"pads": [1] * 4, "strides": [1, 1], "group": 2}),
    "pointwise": ((2, 4, 5, 6), (6, 4, 1, 1), {"pads": [1, 0, 0, 1], "strides": [2, 3]}),
    "pointwise groups": ((2, 4, 5, 6), (6, 2, 1, 1), {"group": 2}),
    "1-d": ((2, 3, 700), (2, 3, 501), {"strides": [2], "pads": [0, 4]}),
    "3-d": ((2, 4, 5, 6, 5), (4, 2, 3, 2, 3), {"pads": [1] * 6, "strides": [1, 2, 1], "group": 2}),
    "wide": ((2, 256, 3, 4), (256, 256, 3, 2), {"pads": [1, 0, 2, 1]}),
}  # fmt: skip


def reference(x, w, pads=None, strides=None, dilations=None, group=1):
    """y, and the gradients of sum(y**2) / 2 in x and in w."""
    rank = x.ndim - 2
    pads, strides, dilations = (
        pads or [0] * 2 * rank,
        strides or [1] * rank,
        dilations or [1] * rank,
    )
    image = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    grouped = image.reshape(len(x), group, -1, *image.shape[2:])
    filters = w.reshape(group, -1, *w.shape[1:])

    def window(tap):
        axes = zip(tap, image.shape[2:], w.shape[2:], strides, dilations, strict=True)
        return ..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, n, k, s, d in axes)

    taps = list(itertools.product(*map(range, w.shape[2:])))
    y = sum(np.einsum("ngc...,goc->ngo...", grouped[window(t)], filters[..., *t]) for t in taps)
    dx, dw, at = np.zeros_like(grouped), np.zeros_like(filters), "xyz"[:rank]
    for t in taps:
        dx[window(t)] += np.einsum("ngo...,goc->ngc...", y, filters[..., *t])
        dw[..., *t] = np.einsum(f"ngo{at},ngc{at}->goc", y, grouped[window(t)])
    inside = (slice(low, low + n) for low, n in zip(pads, x.shape[2:], strict=False))
    return (
        y.reshape(len(x), -1, *y.shape[3:]),
        dx.reshape(image.shape)[..., *inside],
        dw.reshape(w.shape),
    )


def layer(name, dtype, is_dynamic=True):
    image, kernel, attrs = LAYERS[name]
    g = og.Graph()
    dims = [None, image[1], *[None] * len(image[2:])] if is_dynamic else image
    x, w = g.input("x", dtype, dims), g.input("w", dtype, kernel)
    feeds = {"x": rng.normal(size=image).astype(dtype), "w": rng.normal(size=kernel).astype(dtype)}
    return x, w, attrs, feeds


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "is_dynamic", "target"),
    [
        ("float32", True, "portable"),
        ("float32", False, "portable"),
        ("float32", True, "webgpu"),
        ("float64", True, "portable"),
    ],
)
def test_gradients(name, dtype, is_dynamic, target, provider):
    if provider == "webgpu" and name == "3-d":
        pytest.skip("WebGPU has no groups and no ConvTranspose in three dimensions")
    x, w, attrs, feeds = layer(name, dtype, is_dynamic)
    y = og.op("Conv", x, w, **attrs)
    model = og.to_onnx(dict(zip("abc", [y, *og.grad(y, [x, w], y)], strict=True)), target=target)
    found = run_session(plain_session(model, provider), feeds)
    for actual, expected in zip(found, reference(*feeds.values(), **attrs), strict=True):
        assert_close(actual, expected, 1e-5 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize("name", ["plain", "depthwise", "pointwise"])
def test_no_samples_give_zeros(name, provider):
    if provider == "webgpu" and name == "pointwise":
        pytest.skip("WebGPU runs neither Conv nor MatMul on no samples")
    x, w, attrs, feeds = layer(name, "float32")
    seed = x.graph.input_like("seed", y := og.op("Conv", x, w, **attrs))
    session = plain_session(export([og.grad(y, w, seed)]), provider)
    feeds["seed"] = reference(*feeds.values(), **attrs)[0]
    run_session(session, feeds)
    (found,) = run_session(
        session, {name: feeds[name][:0] for name in ("x", "seed")} | {"w": feeds["w"]}
    )
    assert found.shape == w.shape and not found.any()


def test_nan_stays_in_its_group(provider):
    x, w, attrs, feeds = layer("depthwise", "float32")
    feeds["x"][0, 5, 4, 4] = np.nan
    found = run(og.grad(og.op("Conv", x, w, **attrs) ** 2, w), feeds, provider)
    assert np.isnan(found).any((1, 2, 3)).tolist() == [channel == 5 for channel in range(12)]


@pytest.mark.parametrize("name", ["stem", "depthwise", "1-d", "3-d", "dilated"])
def test_the_gradient_in_the_weights_gathers_no_patches(name):
    x, w, attrs, _ = layer(name, "float32")
    y = og.op("Conv", x, w, **attrs)
    written = op_types(export([og.grad(y, w, x.graph.input_like("seed", y))], target="cpu"))
    assert written.count("Conv") == 1 and not {"MatMul", "Loop", "Range"} & set(written)


@pytest.mark.parametrize("name", ["stem", "depthwise", "dilated", "many taps", "3-d"])
def test_each_item_has_its_own_image_and_kernel(name, provider):
    image, kernel, attrs = LAYERS[name]
    g = og.Graph()
    xs, ws = g.input("x", "float32", ["items", *image]), g.input("w", "float32", ["items", *kernel])
    feeds = {"x": rng.normal(size=(2, *image)), "w": rng.normal(size=(2, *kernel))}

    def results(x, w):
        y = og.op("Conv", x, w, **attrs)
        return [y, *og.grad(y, [x, w], y)]

    found = run(og.vmap(results)(xs, ws), {k: v.astype("f") for k, v in feeds.items()}, provider)
    expected = zip(
        *(reference(*pair, **attrs) for pair in zip(*feeds.values(), strict=True)), strict=True
    )
    for actual, each in zip(found, expected, strict=True):
        assert_close(actual, each, 1e-5)


@pytest.mark.parametrize("name", ["stem", "depthwise", "dilated", "many taps"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_saved_gradient_differentiates(name, dtype, provider):
    x, w, attrs, feeds = layer(name, dtype)
    y = og.op("Conv", x, w, **attrs)
    saved = og.load(export([og.grad(y, w, y)]))
    feeds["v"] = rng.normal(size=w.shape).astype(dtype)
    found = run(og.grad(saved["result0"], saved["w"], og.constant(feeds["v"])), feeds, provider)
    # The loss is quadratic in w.
    assert_close(found, reference(feeds["x"], feeds["v"], **attrs)[2], 1e-5)


def test_no_branch_uses_a_reshape_of_dequantised_activations():
    g = og.Graph()
    x, w = g.input("x", "uint8", ["n", 64 * 64]), g.input("w", "float32", [64, 64, 3, 3])
    image = og.op("DequantizeLinear", x, np.float32(0.1), np.uint8(0)).reshape(-1, 64, 8, 8)
    y = og.op("Conv", image, w, pads=[1] * 4)
    model = og.to_onnx({"y": y, "d": og.grad(og.sin(y), image)}, target="cpu")
    # ONNX Runtime would end the process as it loads that.
    branches = [a.g for node in model.graph.node if node.op_type == "If" for a in node.attribute]
    used = {name for branch in branches for node in branch.node for name in node.input}
    (dequantised,) = (n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear")
    views = [n for n in model.graph.node if n.op_type == "Reshape" and n.input[0] == dequantised]
    assert views and used.isdisjoint(node.output[0] for node in views)


def test_winograds_form_is_the_plain_one(monkeypatch):
    monkeypatch.setattr("onnxgrad.export.passes.tune.winograd._LEAST_CHANNELS", 2)
    g, rng = og.Graph(), np.random.default_rng(0)
    x, w = (
        g.input("x", "float32", ["n", 4, "rows", "columns"]),
        g.input("w", "float32", [5, 4, 3, 3]),
    )
    y = og.op("Conv", x, w, np.arange(5, dtype="f"), pads=[1] * 4)
    dx, dw = og.grad(og.sin(y[:, :, 2:]), [x, w])
    tiled, plain = (og.to_onnx({"y": y, "dx": dx, "dw": dw}, target=t) for t in ("cpu", "cuda"))
    assert [node.op_type for node in tiled.graph.node].count("If") == 3
    feeds = {"w": rng.standard_normal((5, 4, 3, 3), "f") / 6}

    def compare(*models):
        found, expected = (og.Session(model, "cpu", threads=1).run(feeds) for model in models)
        for name, each in expected.items():
            largest = np.abs(np.nan_to_num(each)).max(initial=0)
            np.testing.assert_allclose(found[name], each, 0, 2e-5 * largest)

    for shape in (0, 4, 8, 8), (1, 4, 3, 3), (4, 4, 9, 11):
        feeds["x"] = rng.standard_normal(shape, "f")
        compare(tiled, plain)
    saved = map(og.load, (tiled, plain))
    compare(*(og.to_onnx({"d": og.grad(f["dw"] ** 2, f["x"])}, target="cpu") for f in saved))
    # The first row reaches only results that are dropped, and a NaN there must stay there.
    feeds["x"][:, :, 0] = np.nan
    compare(tiled, plain)
