"""`onnxgrad explain` with its defaults on transformers, and its heat maps."""

import json
import re

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.files import cli, run_file
from support.peers import EXPORTERS, export_module, perturbed
from support.running import assert_close_overall

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

TRANSFORMERS = {
    "vit_tiny_patch16_224": ({"depth": 2}, lambda network: network.blocks[-1].norm1),
    "swin_tiny_patch4_window7_224": ({"depths": [2] * 4, "embed_dim": 24}, lambda n: n.norm),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_grad_cam_of_a_transformer(name, exporter):
    import timm
    import torch

    options, layer_of = TRANSFORMERS[name]
    torch.manual_seed(0)
    network, x = perturbed(timm.create_model(name, **options)), torch.randn(2, 3, 224, 224)
    onnx.save(export_module(network, {"x": x.numpy()}, {"x": {0: "n"}}, exporter), "m.onnx")
    assert cli("explain", "m.onnx", "--method=grad-cam", "--class=top", "-o", "out.onnx")[0] == 0
    seen = []
    layer_of(network).register_forward_hook(lambda _, __, result: seen.append(result))
    (slopes,) = torch.autograd.grad(network(x).max(1).values.sum(), seen)
    weights = slopes.mean(tuple(range(1, slopes.ndim - 1)), keepdim=True)
    expected = (weights * seen[0]).sum(-1).relu().detach()
    assert expected.any()
    assert_close_overall(list(run_file("out.onnx", {"x": x.numpy()}).values())[-1], expected, 1e-3)


@pytest.mark.parametrize("method", ["grad-cam", "integrated-gradients"])
def test_the_heat_lies_where_the_picture_counts(method, tmp_path):
    from PIL import Image

    x = og.Graph().input("x", "float32", ["n", 8, 12, 3])
    kernel = x.graph.weight("kernel", np.float32([1, 0, 0]).reshape(1, 3, 1, 1))
    og.save({"red": og.relu(og.op("Conv", og.moveaxis(x, 3, 1), kernel)).mean((1, 2, 3))}, "m.onnx")
    photo = np.zeros((240, 360, 3), np.uint8)
    photo[:120, 240:, 0] = photo[120:, :120, 2] = 255
    Image.fromarray(photo).save("photo.png")
    command = f"explain m.onnx --method {method} --picture photo.png -o out.onnx --heat-map".split()
    assert "--pixels" in cli(*command, "map.png").err
    settings = {"image_mean": [0.1] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert cli(*command, "photo.png").status == 2
    assert cli(*command, "map.png").status == 0
    both = np.asarray(Image.open("map.png"))
    assert (both[:, :360] == photo).all()
    heat = both[:, 360:, 0]
    assert heat[60, 300] > 150 and heat[180, 60] < 30 and heat[60, 60] < 30


def test_the_words_of_a_text_stay_text(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "good": 1, "bad": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    ids = og.Graph().input("input_ids", "int64", ["n", "t"])
    table = ids.graph.weight("table", np.float32([[0, 0], [1, 2], [-1, -1]]))
    og.save({"mood": table[ids].sum((1, 2))}, "m.onnx")
    command = "explain m.onnx --method integrated-gradients -o out.onnx --heat-map map.html --text"
    assert cli(*command.split(), "good <script> bad")[::2] == (0, "")
    words = re.findall(r'title="([^"]*)"[^>]*>([^<]*)<', (tmp_path / "map.html").read_text())
    assert words == [("3", "good"), ("0", "&lt;script&gt;"), ("-2", "bad")]
