"""One engine on one workload, in a process of its own so that its memory can be read.

It saves its first result, and then answers each line of its input with the times of one turn.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

# One thread and CPU time, for a machine that has other work.
IS_CPU_TIME = bool(os.environ.get("BENCHMARK_CPU_TIME"))
THREADS = 1 if IS_CPU_TIME else 2
clock = time.process_time if IS_CPU_TIME else time.perf_counter
TURN_SECONDS = 0.25
MODULES = (
    "mlp",
    "potential",
    "equivariant",
    "networks",
    "modules",
    "training",
    "operators",
    "growth",
)


def workloads():
    return [each for name in MODULES for each in importlib.import_module(name).WORKLOADS]


def resident_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def import_engine(workload, engine):
    """Libraries do not count towards a workload's memory, so they load before it is read."""
    if engine.startswith("torch"):
        importlib.import_module("torch").set_num_threads(THREADS)
        for name in workload.torch_imports:
            importlib.import_module(name)
    else:
        for name in ["jax"] if engine == "jax" else ["onnxruntime", "onnxgrad"]:
            importlib.import_module(name)
        for name in workload.own_imports:
            importlib.import_module(name)


def runner(workload, engine, feeds, folder):
    if engine.startswith("torch"):
        import torch

        function = workload.torch(compiled=engine == "torch.compile")
        tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
        return lambda: function(**tensors)
    if engine == "jax":
        import jax

        compiled, arrays = jax.jit(workload.jax()), [jax.numpy.asarray(a) for a in feeds.values()]
        if isinstance(compiled(*arrays), tuple):
            return lambda: jax.block_until_ready(compiled(*arrays))[0]
        return lambda: compiled(*arrays).block_until_ready()

    if engine == "onnxgrad" and (own := workload.own_runner(feeds, folder, THREADS)):
        return own

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / f"{engine}.onnx", options)
    if engine != "onnx-ad":
        return workload.onnx_runner(session, feeds, folder)
    run = workload.onnx_runner(session, {**feeds, **np.load(folder / "seeds.npz")}, folder)
    return lambda: workload.from_onnx_ad(run())


def main(index, engine, folder):
    # Libraries print; only the answers go to the real output.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    workload = workloads()[index]
    workload.folder = folder
    import_engine(workload, engine)
    feeds = workload.feeds()
    baseline = resident_mb("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    run = runner(workload, engine, feeds, folder)
    result = run()
    np.save(folder / f"{engine}.npy", np.asarray(result.detach() if "torch" in engine else result))
    del result
    run()
    print("ready", file=answers)
    for _ in sys.stdin:
        run()
        times, end = [], clock() + TURN_SECONDS
        while not times or clock() < end:
            start = clock()
            run()
            times.append(clock() - start)
        print(json.dumps({"times": times, "mb": resident_mb("VmHWM") - baseline}), file=answers)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
