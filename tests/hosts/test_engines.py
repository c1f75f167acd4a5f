"""Default files are right on each engine that is right on the forward model: `make test-engines`.

The run ends with the table of docs/engines.md. Choose with `-k`, as in `-k "tract and static"`.
"""

import functools
import importlib.metadata
import re
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.engines.cases import CASES, write_files
from support.engines.running import ENGINES, REFUSED, RIGHT, WRONG, verdict
from support.hosts import ROOT, call

pytestmark = pytest.mark.hosts

SIZES = ("static", "dynamic")
# What an engine refuses. docs/engines.md gives the causes. A wrong result is never allowed.
REFUSALS = {
    "OpenCV": {"lstm-dynamic"},
    "IREE": {"lstm-dynamic", "scan-dynamic"},
    "emx-onnx-cgen": {"messages-static"},
}
# The C compiler needs static sizes.
RUNS = [
    (e, sizes) for e in ENGINES for sizes in SIZES if (e, sizes) != ("emx-onnx-cgen", "dynamic")
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def written(case, sizes):
        return write_files(CASES[case], sizes == "static", tmp_path_factory.mktemp(case))

    return written


@pytest.fixture(scope="module")
def counts():
    found = Counter()
    yield found
    print(
        "\n\nRight / refused / wrong\n\n| Engine | Version | Static | Dynamic |\n|---|---|---|---|"
    )
    for engine, (*_, distribution) in ENGINES.items():
        rows = [[found[engine, sizes, each] for each in (RIGHT, REFUSED, WRONG)] for sizes in SIZES]
        cells = [" / ".join(map(str, row)) if any(row) else "" for row in rows]
        print(f"| {engine} | {importlib.metadata.version(distribution)} | {' | '.join(cells)} |")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("engine", "sizes"), RUNS)
def test_the_default_file(engine, sizes, case, files, counts):
    forward, derivative = files(case, sizes)
    if verdict(engine, *forward)[0] != RIGHT:
        pytest.skip("the engine does not get the forward model right")
    found, log = verdict(engine, *derivative)
    counts[engine, sizes, found] += 1
    assert found == (REFUSED if f"{case}-{sizes}" in REFUSALS.get(engine, ()) else RIGHT), log


# IREE checks no sizes at run time, not even those of the forward model.
@pytest.mark.parametrize("engine", ["OpenVINO", "tract", "OpenCV", "MNN"])
def test_sizes_of_one_name_that_differ_are_refused(engine, tmp_path):
    """Broadcasting would give a result, and a wrong gradient."""
    g, path = og.Graph(), tmp_path / "gradient.onnx"
    a, b = g.input("a", "float32", ["n", 3]), g.input("b", "float32", ["n", 3])
    og.save({"da": og.grad(og.sin(a * b), a)}, path)
    rows = np.arange(12, dtype=np.float32).reshape(4, 3) / 9
    expected = [np.cos(rows * rows) * rows]
    assert verdict(engine, path, {"a": rows, "b": rows}, expected)[0] == RIGHT
    assert verdict(engine, path, {"a": rows[:1], "b": rows}, expected)[0] == REFUSED


@pytest.mark.parametrize(("engine", "sizes"), RUNS)
def test_a_large_scatter_with_repeats_is_right_or_refused(engine, sizes, tmp_path):
    """OpenCV would lose some of these updates in about one run of ten."""

    def neighbours(m):
        x = m.normal(100, 3)
        y = og.take(x, m.input(m.rng.integers(100, size=2000)), 0)
        return y, [og.grad(y * y, x)]

    found, log = verdict(engine, *write_files(neighbours, sizes == "static", tmp_path)[1])
    assert found == (REFUSED if engine == "OpenCV" else RIGHT), log


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_bad_label_fails_or_gives_nan(engine, label, tmp_path):
    g, path = og.Graph(), tmp_path / "loss.onnx"
    x, labels = g.input("x", "float32", [2, 3]), g.input("labels", "int64", [2])
    og.save({"loss": og.train.cross_entropy(x, labels)}, path)
    feeds = {"x": np.zeros((2, 3), np.float32), "labels": np.array([0, 2])}
    assert verdict(engine, path, feeds, [np.array(np.log(3), np.float32)])[0] == RIGHT
    feeds["labels"][1] = label
    assert verdict(engine, path, feeds, [np.array(np.nan, np.float32)])[0] != WRONG


@pytest.mark.parametrize("sizes", SIZES)
def test_minilm_on_openvino(sizes, tmp_path):
    from huggingface_hub import hf_hub_download

    def minilm(m):
        model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        ids = m.rng.integers(1000, 30000, size=(2, 9))
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        y = m.load(model, feeds)
        return model, [og.grad(y * y, m.graph["embeddings.word_embeddings.weight"])]

    found, log = verdict("OpenVINO", *write_files(minilm, sizes == "static", tmp_path)[1])
    assert found == RIGHT, log


def test_the_example_trains_in_c(tmp_path):
    printed = call(sys.executable, ROOT / "examples/train_in_c.py", cwd=tmp_path)
    accuracies = [float(each) for each in re.findall(r"accuracy ([\d.]+)%", printed)]
    assert len(accuracies) == 4 and accuracies[0] < accuracies[-1] and accuracies[-1] > 98
