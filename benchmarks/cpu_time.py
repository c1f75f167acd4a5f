"""The workloads of run.py on one thread and in CPU time, which other processes disturb less.

Run `python benchmarks/cpu_time.py PATTERN`. The engines take turns in one process.
"""

import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

SETTINGS = {"BENCHMARK_CPU_TIME": "1", "OMP_NUM_THREADS": "1"}
ROUNDS = 5


def measure(workload, folder):
    """The median milliseconds of each engine."""
    import numpy as np
    from worker import TURN_SECONDS, clock, import_engine, runner

    workload.write(folder)
    runs, times = {}, {}
    for engine in ("onnxgrad", *(peer for peer in workload.peers if peer in ("torch", "jax"))):
        import_engine(workload, engine)
        runs[engine], times[engine] = runner(workload, engine, workload.feeds(), folder), []
    ours, theirs = np.asarray(runs["onnxgrad"]()), runs["torch"]().detach().numpy()
    np.testing.assert_allclose(ours, theirs, 0, workload.tolerance * np.abs(theirs).max())
    for _ in range(ROUNDS):
        for engine, run in runs.items():
            end = clock() + TURN_SECONDS
            while (start := clock()) < end:
                run()
                times[engine].append(clock() - start)
    return {engine: 1000 * statistics.median(each) for engine, each in times.items()}


def main(pattern=""):
    from worker import workloads

    print("| Workload | onnxgrad | torch | jax |\n|---|---|---|---|")
    for workload in workloads():
        if re.search(pattern, workload.name):
            with tempfile.TemporaryDirectory() as folder:
                ours, *peers = measure(workload, Path(folder)).values()
            cells = [f"{ms:.3g} ({ms / ours:.2f})" for ms in peers]
            print("|", " | ".join([workload.name, f"{ours:.3g}", *cells, ""][:4]), "|", flush=True)


if __name__ == "__main__":
    if "BENCHMARK_CPU_TIME" not in os.environ:
        from run import WARM_HEAP

        # The heap and the libraries read their settings as the process starts.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | SETTINGS | WARM_HEAP)
    main(*sys.argv[1:])
