"""Where ONNX Runtime spends its time on our file for one workload: profile_nodes.py PATTERN."""

import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnxruntime
from worker import THREADS, workloads

RUNS = 12


def profile(workload, folder):
    workload.write(folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(folder / "onnxgrad.onnx", options)
    run = workload.onnx_runner(session, workload.feeds(), folder)
    for _ in range(RUNS):
        run()
    times = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time"):
            shapes = [
                shape for each in event["args"]["input_type_shape"] for shape in each.values()
            ]
            times[event["name"], event["args"]["op_name"], str(shapes)[:70]].append(event["dur"])
    # The quickest run of each node is the one that other processes disturbed least.
    return {key: min(each) * max(len(each) // RUNS, 1) / 1000 for key, each in times.items()}


def report(times):
    by_op, by_shape, counts = Counter(), Counter(), Counter()
    for (_, op, shapes), ms in times.items():
        by_op[op] += ms
        by_shape[op, shapes] += ms
        counts[op, shapes] += 1
    print(f"{sum(times.values()):.2f} ms in {len(times)} nodes:", end=" ")
    print(", ".join(f"{op} {ms:.2f}" for op, ms in by_op.most_common(12)))
    for (op, shapes), ms in by_shape.most_common(24):
        print(f"{ms:8.2f}  {counts[op, shapes]:3} x {op} {shapes}")


if __name__ == "__main__":
    for each in workloads():
        if re.search(sys.argv[1], each.name):
            print(each.name)
            with tempfile.TemporaryDirectory() as name:
                report(profile(each, Path(name)))
