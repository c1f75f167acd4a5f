"""`onnxgrad view` in headless Chromium. Each test leaves a screenshot in its temporary folder."""

import re
import shutil

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.files import cli, dense_model, parse, save_external, viewing
from support.hosts import CHROMIUM_FLAGS
from support.peers import export_module

pytestmark = pytest.mark.hosts


@pytest.fixture
def page(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1100, "height": 800}, device_scale_factor=1.5)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        yield page
        page.screenshot(path=tmp_path / "netron.png")
        browser.close()
    assert [url for url in requests if "127.0.0.1" not in url] == []


@pytest.fixture
def double_gradient(tmp_path):
    model = parse("""g (float[n, 2] x) => (float[n, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}>
        { [dense] h = MatMul(x, w)  [act] y = Tanh(h) }""")
    onnx.save(model, tmp_path / "model.onnx")
    path = tmp_path / "grad2.onnx"
    assert cli("grad", tmp_path / "model.onnx", "--order", "2", "-o", path).status == 0
    return path


def show(page, address):
    page.goto(address)
    page.wait_for_selector("body.default .graph-node")


def test_the_graph_and_a_nodes_properties(page, double_gradient):
    nodes = onnx.load(double_gradient).graph.node
    with viewing(double_gradient, "--flat") as address:
        show(page, address)
        assert page.locator(".graph-node").count() == len(nodes)
        assert page.locator(".edge-label", has_text="n\u00d73").count()
        name = next(node.name for node in nodes if node.name.startswith("grad2/act/"))
        page.locator(f'[id="node-name-{name}"] .node-item').first.click()
        page.mouse.move(0, 400)
        page.wait_for_selector(".sidebar-item")
        properties = [
            [item.locator("input").first.input_value(), item.inner_text().strip()]
            for item in page.locator(".sidebar-item").all()
        ]
        for expected in (["name", name], ["onnxgrad.order", "2"], ["onnxgrad.forward", "act"]):
            assert expected in properties
        page.wait_for_timeout(500)  # for the panel to slide in before the screenshot


def test_a_group_opens(page, double_gradient):
    with viewing(double_gradient, "--group") as address:
        show(page, address)
        group = page.locator(".graph-node", has_text="grad2(act)").first
        page.screenshot(path=double_gradient.with_name("grouped.png"))
        group.locator(".node-item", has_text="\u0192").click()
        page.wait_for_selector('[id^="node-name-grad2/act/Mul"]')


def test_a_model_with_external_data(page, tmp_path):
    g = og.load(save_external(dense_model(), tmp_path / "model.onnx"))
    og.save({"dx": og.grad(g["y"], g["x"])}, tmp_path / "out #1.onnx")
    with viewing(tmp_path / "out #1.onnx") as address:
        show(page, address)
        assert page.locator(".graph-node", has_text="Tanh").count() == 1


def resnet_step(folder):
    import timm

    module = timm.create_model("resnet18.a1_in1k", pretrained=True)
    sample = {"image": np.zeros((2, 3, 64, 64), np.float32)}
    model = export_module(module, sample, {"image": {0: "n"}}, "legacy")
    return og.train.save_step(model, folder / "step.onnx", "cross_entropy").path


def minilm_step(folder):
    from huggingface_hub import hf_hub_download

    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return og.train.save_step(model, folder / "step.onnx", "mse", clip_norm=1).path


def click_and_wait(page, target):
    drawing = page.query_selector("#origin")
    target.click()
    drawing.wait_for_element_state("hidden")
    page.wait_for_selector("body.default .graph-node")


def levels(page, path=()):
    """Open every box. Yields the titles that lead to each level, its boxes and its width."""
    boxes = page.locator(".graph-node, .graph-input, .graph-output").count()
    yield path, boxes, page.locator("#origin").bounding_box()["width"]
    # A function opens at its f, and the body of a branch or a loop at its circle.
    openers = page.locator(".node-item", has_text=re.compile("[\u0192\u25cb]"))
    for i in range(openers.count()):
        title = openers.nth(i).locator("..").text_content()
        click_and_wait(page, openers.nth(i))
        yield from levels(page, (*path, title))
        click_and_wait(page, page.locator("#toolbar-path-back-button"))


@pytest.mark.parametrize("step", [resnet_step, minilm_step])
def test_no_level_of_a_training_step_is_too_large_to_read(page, step, tmp_path):
    with viewing(step(tmp_path)) as address:
        show(page, address)
        found = list(levels(page))
    passes = [path[0] for path, _, _ in found if len(path) == 1]
    assert len(passes) == 3 and all(map(str.startswith, passes, ["forward", "backward", "update"]))
    assert len(found) > 100
    most, widest = (max(level[i] for level in found) for i in (1, 2))
    print(f"{len(found)} levels, of at most {most} boxes and {widest:.0f} pixels")
    assert most <= 60 and widest <= 2 * page.viewport_size["width"]
