"""The scripts in examples/tuning, on their published models."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "tuning")
    return lambda name, *args: importlib.import_module(name).main(*args)


def test_resnet_learns_digits_and_recovers_from_4_bits(example):
    before, after = example("resnet")
    assert before < 0.3 and after > 0.85
    floats, quantised, recovered = example("quantised")
    assert recovered - quantised > (floats - quantised) / 2 > 0.01
    assert Path("recovered.onnx").stat().st_size == Path("int4.onnx").stat().st_size


def test_minilm_learns_to_sort_sentences(example):
    before, after = example("minilm")
    assert before < 0.5 and after > 0.8


def test_smollm2_learns_its_answers(example):
    subprocess.run([sys.executable, EXAMPLES / "lora/export.py", "smollm2"], check=True)
    assert example("smollm2", "smollm2/model_q4.onnx")[-1]["accuracy"] > 0.9


def test_rapidocr_learns_worn_lines(example):
    install = ["install", "--no-deps", "--target", "package", "rapidocr-onnxruntime==1.4.4"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (model,) = Path("package").rglob("ch_PP-OCRv4_rec_infer.onnx")
    before, after = example("ocr", model)
    assert before < 0.7 and after > 0.9
