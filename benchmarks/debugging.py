"""og.debug on downloaded models, beside their gradient: CPU time and peak memory of a process."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from checking import smollm2
from networks import minilm_path, tokens
from worker import resident_mb


def padded_tokens(g):
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 64))
    mask = np.int64(np.arange(64) >= np.array([[0], [10]]))
    cache = dict.fromkeys(g.inputs, np.zeros((2, 3, 0, 64), np.float32))
    return {**cache, "input_ids": ids, "attention_mask": mask, "position_ids": [range(64)] * 2}


# The file, how to make it, its feeds, the value that is spoilt, and the one x of a small gradient.
MODELS = {
    "MiniLM, 8 x 64 tokens": (
        "minilm.onnx",
        lambda path: shutil.copy(minilm_path(), path),
        lambda g: tokens(),
        "/encoder/layer.1/intermediate/dense/MatMul_output_0",
        "embeddings.LayerNorm.bias",
    ),
    "SmolLM2-135M, 2 x 64 tokens": (
        "smollm2/model.onnx",
        smollm2,
        padded_tokens,
        "/model/layers.3/mlp/up_proj/MatMul_output_0",
        "model.layers.0.input_layernorm.weight",
    ),
}
JOBS = ("gradient", "finite", "NaN")


def work(folder, name, wrt, job):
    import onnxgrad as og

    file, _, feeds, spoilt, one = MODELS[name]
    start, g = time.process_time(), og.load(folder / file)
    y = next(iter(g.outputs.values()))
    xs = [w for w in g.weights.values() if w.dtype == np.float32 and w.size > 1]
    xs = xs if wrt == "all weights" else [g[one]]
    if job == "gradient":
        results = {f"result{i}": t for i, t in enumerate([y, *og.grad(y, xs)])}
        og.save(results, folder / "gradient.onnx")
        og.Session(folder / "gradient.onnx", "cpu", threads=1).run(feeds(g))
    elif job == "finite":
        assert og.debug(y, xs, feeds(g), "cpu")
    else:
        y = og.substitute(y, {g[spoilt]: og.arccosh(g[spoilt])})
        assert og.debug(y, xs, feeds(g), "cpu").cause.forward == "Acosh"
    print(json.dumps([time.process_time() - start, resident_mb("VmHWM")]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a folder in which to keep the models")
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.models, *options.work)
    print("| Model | With respect to | Gradient | `debug`, all finite | `debug`, NaN |")
    print("|---" * 5 + "|")
    kept = contextlib.nullcontext(options.models)
    with kept if options.models else tempfile.TemporaryDirectory() as folder:
        for name, (file, make, *_) in MODELS.items():
            path = Path(folder, file)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                make(path)
            for wrt in ("one weight", "all weights"):
                command = [sys.executable, __file__, "--models", folder, "--work", name, wrt]
                found = [json.loads(subprocess.check_output([*command, job])) for job in JOBS]
                cells = " | ".join(f"{seconds:.0f} s, {mb:.0f} MB" for seconds, mb in found)
                print(f"| {name} | {wrt} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
