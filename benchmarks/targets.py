"""What the default file costs on ONNX Runtime, against that for target="cpu", as Markdown."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from run import WARM_HEAP, peak_mb, start, turn
from worker import workloads

TARGETS = ("cpu", "portable")
WRITE = "import sys, pathlib, worker; worker.workloads()[{}].write(pathlib.Path(sys.argv[1]))"


def measure(index, rounds):
    """For each target, the median in milliseconds and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as name:
        peaks, workers = {}, {}
        for target in TARGETS:
            folder = Path(name, target)
            folder.mkdir()
            os.environ["BENCHMARK_TARGET"] = target
            command = [sys.executable, "-c", WRITE.format(index), folder]
            subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True)
            peaks[target] = peak_mb(index, "onnxgrad", folder)
            workers[target] = start(index, "onnxgrad", folder, WARM_HEAP)
        times = {target: [] for target in TARGETS}
        for _ in range(rounds):
            for target, worker in workers.items():
                times[target] += turn(worker)["times"]
        for worker in workers.values():
            worker.communicate()
    return {target: 1000 * statistics.median(each) for target, each in times.items()}, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, not wall time")
    options = parser.parse_args()
    if options.cpu_time:
        os.environ.update(BENCHMARK_CPU_TIME="1", OMP_NUM_THREADS="1")

    print("| Workload | ms, cpu | ms, default | Peak MB, cpu | Peak MB, default |")
    print("|---" * 5 + "|")
    ratios = []
    for index, workload in enumerate(workloads()):
        if re.search(options.pattern, workload.name):
            figures = [[each[t] for t in TARGETS] for each in measure(index, options.rounds)]
            ratios.append([default / cpu for cpu, default in figures])
            cells = (f"{a:.3g} | {b:.3g} ({b / a:.2f})" for a, b in figures)
            print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)
    time, memory = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric means over {len(ratios)} rows: time {time:.2f}, memory {memory:.2f}")


if __name__ == "__main__":
    main()
