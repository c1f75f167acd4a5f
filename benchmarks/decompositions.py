"""The decompositions beside NumPy's and SciPy's, in float64 on one thread: CPU time, best of 7."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
import time

import numpy as np
import scipy.linalg

import onnxgrad as og

SHAPES = [(3, 3), (24, 24), (200, 200), *((10_000, n, n) for n in (2, 3, 4, 6))]
PEERS = {name: getattr(np.linalg, name) for name in ("eigh", "eigvalsh", "svd", "svdvals", "qr")}
PEERS |= {"pinv": np.linalg.pinv, "lstsq": scipy.linalg.lstsq, "expm": scipy.linalg.expm}
PEERS |= {"solve_triangular": scipy.linalg.solve_triangular}


def milliseconds(function, *args):
    times = []
    for _ in range(7):
        start, calls = time.process_time(), 0
        while time.process_time() - start < 0.01:
            function(*args)
            calls += 1
        times.append((time.process_time() - start) / calls)
    return 1000 * min(times)


def cell(name, shape):
    a = np.random.default_rng(0).normal(size=shape)
    feeds = {"a": a + a.mT if name.startswith("eig") else a}
    if name in ("lstsq", "solve_triangular"):
        feeds["b"] = a[..., :1].copy()
    g = og.Graph()
    found = getattr(og.linalg, name)(*(g.input(k, "float64", v.shape) for k, v in feeds.items()))
    outputs = found if isinstance(found, tuple) else [found]
    session = og.Session({f"y{i}": y for i, y in enumerate(outputs)}, "cpu", threads=1)
    pair = milliseconds(session.run, feeds), milliseconds(PEERS[name], *feeds.values())
    return " / ".join(np.format_float_positional(t, 2, fractional=False, trim="-") for t in pair)


if __name__ == "__main__":
    print("| ms, ours / theirs |", " | ".join(" x ".join(map(str, s)) for s in SHAPES), "|")
    print("|---" * (len(SHAPES) + 1) + "|")
    for name in sys.argv[1:] or PEERS:
        print(f"| `{name}` |", " | ".join(cell(name, shape) for shape in SHAPES), "|", flush=True)
