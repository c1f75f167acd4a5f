"""Train a classifier in plain C: no Python, no runtime, and no allocation of memory.

pip install emx-onnx-cgen
python examples/train_in_c.py
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import onnxgrad as og

BATCH, WIDTH, CLASSES = 32, 32, 3


def save_step(path):
    """The sizes are static, and train_in_c.c has the same. It also draws the first weights."""
    g = og.Graph()

    def weight(name, *shape):
        return g.weight(name, np.zeros(shape, np.float32))

    x = g.input("x", "float32", [BATCH, 2])
    hidden = og.tanh(x @ weight("w1", 2, WIDTH) + weight("b1", WIDTH))
    logits = hidden @ weight("w2", WIDTH, CLASSES)
    optimizer, outputs = og.train.SGD(0.5), {"logits": logits}
    og.train.save_step(g, path, "cross_entropy", "*", optimizer, of=logits, outputs=outputs)


def main():
    save_step("step.onnx")
    generate = ["-m", "emx_onnx_cgen", "compile", "step.onnx", "step.c", "--model-name", "step"]
    subprocess.run([sys.executable, *generate], check=True, stdout=subprocess.DEVNULL)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O1", "-I.", source, "-lm", "-o", "train"], check=True)
    subprocess.run(["./train"], check=True)


if __name__ == "__main__":
    main()
