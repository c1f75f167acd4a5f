"""Time every engine on every workload, in turns, and print the tables as Markdown."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from worker import workloads

PEERS = ("torch", "torch.compile", "jax", "onnx-ad")
# Lets the threads of the engine before stop spinning.
PAUSE_SECONDS = 0.05
# glibc then keeps what is freed. Otherwise an engine with no pool of its own pays for page faults.
WARM_HEAP = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(2**32))


def write_files(workload, peers, folder):
    workload.write(folder)
    if "onnx-ad" in peers:
        model, seeds = workload.onnx_ad()
        (folder / "onnx-ad.onnx").write_bytes(model.SerializeToString())
        np.savez(folder / "seeds.npz", **seeds)


def start(index, engine, folder, environment):
    command = [sys.executable, Path(__file__).with_name("worker.py"), str(index), engine, folder]
    log = folder / f"{engine}.log"
    with log.open("w") as errors:
        worker = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            bufsize=1,
            env=os.environ | environment,
        )
    if worker.stdout.readline() != "ready\n":
        raise SystemExit(f"{engine} failed:\n{log.read_text()[-3000:]}")
    return worker


def disagreements(workload, peers, folder):
    """The peers whose result is not PyTorch's. Ours must be, or nothing is timed."""
    expected = np.load(folder / "torch.npy")
    errors = {}
    for engine in ("onnxgrad", *peers):
        result = np.load(folder / f"{engine}.npy")
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if result.shape != expected.shape or not error <= workload.tolerance:
            errors[engine] = error
    if "onnxgrad" in errors:
        raise SystemExit(f"{workload.name}: onnxgrad is {errors['onnxgrad']:.2g} off PyTorch")
    return errors


def turn(worker):
    time.sleep(PAUSE_SECONDS)
    print(file=worker.stdin)
    return json.loads(worker.stdout.readline())


def peak_mb(index, engine, folder):
    """In a process with the default heap, since a warm one never shrinks."""
    worker = start(index, engine, folder, {})
    peak = turn(worker)["mb"]
    worker.communicate()
    return peak


def measure(index, workload, chosen, rounds):
    """For each engine, the median in milliseconds and the peak memory in MB."""
    peers = [peer for peer in workload.peers if peer in chosen or peer == "torch"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(workload, peers, folder)
        peaks = {engine: peak_mb(index, engine, folder) for engine in ("onnxgrad", "torch")}
        engines = ("forward", "onnxgrad", *peers)
        workers = {engine: start(index, engine, folder, WARM_HEAP) for engine in engines}
        wrong = disagreements(workload, peers, folder)
        times = {engine: [] for engine in workers}
        for _ in range(rounds):
            for engine, worker in workers.items():
                times[engine] += turn(worker)["times"]
        for worker in workers.values():
            worker.communicate()
    for engine, error in wrong.items():
        print(f"{workload.name}: {engine} is {error:.2g} off PyTorch", file=sys.stderr)
    medians = {engine: 1000 * statistics.median(each) for engine, each in times.items()}
    return medians, peaks, wrong


def row(name, medians, peaks, wrong):
    ours = medians["onnxgrad"]
    cells = [name, f"{ours:.3g}", f"{ours / medians['forward']:.1f}"]
    for peer in PEERS:
        cell = f"{medians[peer]:.3g} ({medians[peer] / ours:.2f})" if peer in medians else ""
        cells.append(f"{cell}, wrong result" if peer in wrong else cell)
    return "| " + " | ".join([*cells, f"{peaks['onnxgrad']:.0f} / {peaks['torch']:.0f}"]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match it")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    print("Median ms; in brackets, how many times as fast onnxgrad is.\n")
    print(f"| Workload | onnxgrad | x forward | {' | '.join(PEERS)} | Peak MB, ours / torch |")
    print("|---" * (len(PEERS) + 4) + "|")
    ratios = {peer: [] for peer in PEERS}
    for index, workload in enumerate(workloads()):
        if re.search(options.pattern, workload.name):
            medians, peaks, wrong = measure(index, workload, options.peers, options.rounds)
            print(row(workload.name, medians, peaks, wrong), flush=True)
            for peer in medians.keys() & ratios.keys() - wrong.keys():
                if workload.group == "main":
                    ratios[peer].append(medians[peer] / medians["onnxgrad"])
    print()
    for peer, each in ratios.items():
        if each:
            mean = statistics.geometric_mean(each)
            print(f"Geometric mean against {peer}, over {len(each)} main rows: {mean:.2f}")


if __name__ == "__main__":
    main()
