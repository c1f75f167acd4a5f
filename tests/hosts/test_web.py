"""onnxruntime-web from npm, in headless Chromium on the loopback interface."""

import functools
import http.server
import json
import shutil
import sys
import threading

import numpy as np
import pytest

import onnxgrad as og
from support.finetuning import cross_entropy, run
from support.hosts import ROOT, assert_same_results, call, chromium_page, exhibits

pytestmark = pytest.mark.hosts

RUN = """async ([file, feeds]) => {
    const session = await ort.InferenceSession.create(file);
    const tensors = {};
    for (const [name, [type, data, dims]] of Object.entries(JSON.parse(feeds)))
        tensors[name] = new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
    const results = Object.entries(await session.run(tensors));
    await session.release();
    const plain = ([name, t]) => [name, t.type, Array.from(t.data, Number), t.dims];
    return JSON.stringify(results.map(plain));
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web") / "site"
    shutil.copytree(ROOT / "examples/web", folder, ignore=shutil.ignore_patterns("node_modules"))
    call("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    call(sys.executable, "export.py", cwd=folder)
    call(sys.executable, "export_step.py", cwd=folder)
    return folder


@pytest.fixture
def page(site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with chromium_page() as page:
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                page.wait_for_selector("#status:not(:has-text('Loading'))")
                assert "Computed" in page.inner_text("#status")
                yield page
        finally:
            server.shutdown()


def test_the_example_page_shows_the_closed_forms(page, tmp_path):
    x, y = 0.5, 2
    page.fill("#x", str(x))
    page.wait_for_selector("#status:has-text('(0.5, 2)')")
    page.screenshot(path=tmp_path / "page.png")
    sin, cos = np.sin(x * y), np.cos(x * y)
    mixed = cos - x * y * sin
    for name, expected in {
        "value": [sin + x * x],
        "gradient": [y * cos + 2 * x, x * cos],
        "hessian": [2 - y * y * sin, mixed, mixed, -x * x * sin],
    }.items():
        shown = [float(number) for number in page.inner_text(f"#{name}").split(",")]
        np.testing.assert_allclose(shown, expected, atol=1e-4)


def test_the_training_page_draws_its_loss_and_gives_a_state_that_is_written_back(page, site):
    radius, labels = 0.15 + np.arange(120) / 150, np.arange(120) % 2
    angle = 6 * radius + np.pi * labels
    points = np.float32(radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1))

    def shown_loss(steps):
        page.wait_for_selector(f"#status:has-text('After {steps} steps')", timeout=120_000)
        return float(page.inner_text("#status").split()[-1].rstrip("."))

    page.goto(page.url + "train.html")
    first = shown_loss(0)
    wanted = cross_entropy(run(site / "classifier.onnx", points=points), labels)
    assert first == pytest.approx(wanted, abs=1e-4)
    page.click("#train")
    page.wait_for_function("curve.points.length > 0 && curve.points.length < 300")
    last = shown_loss(300)
    assert page.evaluate("curve.points.length") == 300 and last < first / 20
    page.screenshot(path=site / "train.png")
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(site / "state.safetensors")
    trainer = og.train.Trainer(site / "step.onnx", site / "state.safetensors")
    trainer.write_model(site / "classifier.onnx", site / "tuned.onnx")
    wanted = cross_entropy(run(site / "tuned.onnx", points=points), labels)
    assert trainer.steps == 300 and last == pytest.approx(wanted, abs=1e-4)


def test_gradients_hessians_and_training_steps_match_python(page, site):
    for path, feeds, expected in exhibits(site):
        plain = {name: [str(a.dtype), a.ravel().tolist(), a.shape] for name, a in feeds.items()}
        # As text, since Playwright passes long lists slowly.
        results = json.loads(page.evaluate(RUN, [path.name, json.dumps(plain)]))
        actual = {name: np.array(data, dtype).reshape(dims) for name, dtype, data, dims in results}
        assert_same_results(actual, expected, path)
