"""Fresh environments, and exported files with their results here, to be run elsewhere."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import onnxgrad as og
from support.running import DATA

ROOT = Path(__file__).parents[2]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def call(*command, status=0, **options):
    """What the command printed on both streams. It must end with `status`."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def environment(folder, *requirements, python=sys.executable):
    """The interpreter of a new virtual environment with these packages."""
    call(python, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--quiet", "--no-compile", *requirements)
    return folder / "bin/python"


@contextlib.contextmanager
def chromium_page(**options):
    """A page in headless Chromium, which must ask for nothing beyond the loopback interface."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs chromium on the PATH"
    requests = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        with contextlib.closing(browser):
            page = browser.new_page(**options)
            page.on("request", lambda request: requests.append(request.url))
            yield page
    assert [url for url in requests if "127.0.0.1" not in url] == []


def exhibits(folder):
    """Write gradient, Hessian and training-step files. Yields (path, feeds, results)."""
    for name, of in [("pinn_mlp", "y"), ("mlip", "energy"), ("unet", "y"), ("lstm", "y")]:
        g = og.load(DATA / "models" / name / "model.onnx")
        y, x = g[of], next(iter(g.inputs.values()))
        weights = {key: w for key, w in g.weights.items() if w.dtype == np.float32 and w.ndim}
        gradients = og.grad(og.sin(y), [x, *weights.values()])
        files = {
            "gradient": dict(zip([f"grad_{k}" for k in (x.name, *weights)], gradients, strict=True))
        }
        if name == "unet":
            files["hvp"] = {"hvp": og.hvp(og.sin(y), x, x)}
        else:
            files["hessian"] = {"hessian": og.hessian(og.sin(y).sum(), x)}
        for kind, outputs in files.items():
            og.save(outputs, folder / f"{name}_{kind}.onnx")
        step = og.train.save_step(
            g, folder / f"{name}_step.onnx", "mse", "*", og.train.AdamW(), of=of
        )
        state = safetensors.numpy.load_file(step.state_path)

        for size in ("ref0.npz", "ref1.npz"):
            reference = np.load(DATA / "models" / name / size)
            feeds = {key: reference[f"in/{key}"] for key in g.inputs}
            for kind in files:
                path = folder / f"{name}_{kind}.onnx"
                yield path, feeds, og.Session(path, "cpu").run(feeds)
            target = (reference["out"] + reference["seed"]).astype(np.float32)
            # Too small a rate to move a weight whose gradient is rounding alone.
            feeds = {**feeds, **state, "target": target, "learning_rate": np.float32(1e-6)}
            feeds = {key: np.asarray(array) for key, array in feeds.items()}
            yield step.path, feeds, og.Session(step, "cpu").run(feeds)


def assert_same_results(actual, expected, path):
    """Each within 2e-4 of its largest entry, or rounding next to the largest of all."""
    assert actual.keys() == expected.keys()
    floor = 1e-7 * max(np.abs(array).max(initial=0) for array in expected.values())
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype)
        tolerance = 2e-4 * np.abs(array).max(initial=0) + floor
        np.testing.assert_allclose(actual[name], array, 0, tolerance, False, f"{path.name}: {name}")
