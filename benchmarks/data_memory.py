"""The peak memory of `onnxgrad train` on some pictures or texts, and on ten times as many.

The models are tiny, so that the data would show.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import onnxgrad as og

RNG = np.random.default_rng(0)
# A child's own count of its peak starts at that of its parent.
MEASURED = """import atexit, onnxgrad.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
onnxgrad.cli.main()"""


def save_classifier(g, features):
    weight = g.weight("weight", np.float32(RNG.normal(size=(features.shape[1], 2))))
    og.save({"logits": features @ weight}, "model.onnx")


def pictures(count):
    g = og.Graph()
    save_classifier(g, og.mean(g.input("image", "float32", ["n", 3, 128, 128]), (2, 3)))
    for number in range(count):
        path = Path("data", "ab"[number % 2], f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RNG.integers(0, 256, (128, 128, 3), np.uint8)).save(path)
    return ["--data", "data", "--pixels", "0..1"]


def texts(count):
    g, words = og.Graph(), np.array([f"word{i}" for i in range(100)])
    table = g.weight("table", np.float32(RNG.normal(size=(100, 4))))
    save_classifier(g, og.mean(og.take(table, g.input("input_ids", "int64", ["n", "t"]), 0), 1))
    tokenizer = Tokenizer(models.WordLevel({str(w): i for i, w in enumerate(words)}, "word0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    with open("data.jsonl", "w") as file:
        for number in range(count):
            print(
                json.dumps({"text": " ".join(RNG.choice(words, 40)), "label": number % 2}),
                file=file,
            )
    return ["--data", "data.jsonl"]


def peak_mb(write, count):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        options = [*write(count), "--epochs", "1", "--threads", "1", "-o", "tuned.onnx"]
        printed = subprocess.check_output(
            [sys.executable, "-c", MEASURED, "train", "model.onnx", *options], text=True
        )
        return int(re.search(r"VmHWM:\s*(\d+)", printed)[1]) / 1000


if __name__ == "__main__":
    for write, count in ((pictures, 300), (texts, 2000)):
        cells = (f"{rows:,}: {peak_mb(write, rows):.0f} MB" for rows in (count, 10 * count))
        print(write.__name__, *cells, sep=" | ", flush=True)
