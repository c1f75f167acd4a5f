"""One function for each engine, and the verdict on a file.

An engine takes the path of a file, its feeds in the file's order and the expected results, of
which it may use only the shapes and dtypes. It returns the results in the file's order.
"""

import ctypes
import faulthandler
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

# OpenVINO's converter reports its use if it can import this package, and has a stub otherwise.
sys.modules["openvino_telemetry"] = None

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
_WRONG_STATUS = 3
_SECONDS = 300


def _output_names(path):
    return [output.name for output in onnx.load(path, load_external_data=False).graph.output]


def _openvino(path, feeds, expected):
    import openvino

    # On one thread it swallows the errors of a run, and returns outputs that it never wrote.
    options = {"INFERENCE_NUM_THREADS": 2, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(path, "CPU", options)(feeds).to_tuple()


def _tract(path, feeds, expected):
    import tract

    model = tract.onnx().load(str(path)).into_model().into_runnable()
    return [result.to_numpy() for result in model.run(list(feeds.values()))]


def _opencv(path, feeds, expected):
    import cv2

    cv2.setNumThreads(4)
    net = cv2.dnn.readNetFromONNX(str(path))
    for name, array in feeds.items():
        net.setInput(array, name)
    return net.forward(_output_names(path))


def _iree(path, feeds, expected):
    from iree import compiler, runtime
    from iree.compiler.tools.import_onnx import __main__ as importer

    text = str(path.with_suffix(".mlir"))
    importer.main(importer.parse_arguments([str(path), "-o", text]))
    options = ["--iree-llvmcpu-target-cpu=host", "--mlir-disable-threading"]
    binary = compiler.compile_file(text, target_backends=["llvm-cpu"], extra_args=options)
    module = runtime.load_vm_flatbuffer(binary, driver="local-sync")
    results = module[module.vm_module.function_names[0].split("$")[0]](*feeds.values())
    return [np.array(each.to_host()) for each in (results if len(expected) > 1 else [results])]


def _mnn(path, feeds, expected):
    # The converter's binding. The command `mnnconvert` around it also sends logs to its maker.
    import _tools
    from MNN import expr, nn

    converted = str(path.with_suffix(".mnn"))
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", converted])
    net = nn.load_module_from_file(converted, list(feeds), _output_names(path))

    def variable(array):
        dtype, kind = ("f", expr.float) if array.dtype.kind == "f" else ("i", expr.int)
        return expr.const(array.astype(dtype), list(array.shape), expr.NCHW, kind)

    results = net.forward([variable(array) for array in feeds.values()])
    return [np.array(expr.convert(result, expr.NCHW).read()) for result in results]


def _c(path, feeds, expected):
    from emx_onnx_cgen import cli

    source, library = path.with_suffix(".c"), path.with_suffix(".so")
    options = ["--model-name", "model", "--large-weight-threshold", "0"]
    assert not cli.main(["compile", str(path), str(source), *options])
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-lm", "-o", library], check=True)
    sizes = {
        dim.dim_param: size
        for each in onnx.load(path).graph.input
        for dim, size in zip(each.type.tensor_type.shape.dim, feeds[each.name].shape, strict=True)
        if dim.dim_param
    }
    results = [np.zeros_like(array) for array in expected]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*feeds.values(), *results)]
    ctypes.CDLL(library.resolve()).model(*sizes.values(), *pointers)
    return results


# For each engine: its function, the module to import before forking, and its distribution.
ENGINES = {
    "OpenVINO": (_openvino, "openvino", "openvino"),
    "tract": (_tract, "tract", "tract"),
    "OpenCV": (_opencv, "cv2", "opencv-python-headless"),
    "IREE": (_iree, "iree.compiler.tools.import_onnx.__main__", "iree-base-compiler"),
    "MNN": (_mnn, "MNN", "MNN"),
    "emx-onnx-cgen": (_c, "emx_onnx_cgen.cli", "emx-onnx-cgen"),
}


def _compare(engine, path, feeds, expected, log):
    os.setsid()
    faulthandler.disable()
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    sys.stdout = sys.stderr = log
    results = ENGINES[engine][0](path, feeds, expected)
    for name, found, wanted in zip(_output_names(path), results, expected, strict=True):
        found, wanted = (np.ravel(each).astype(np.float64) for each in (found, wanted))
        tolerance = 1e-3 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) + 1e-6
        if found.size != wanted.size or not np.allclose(found, wanted, 0, tolerance, True):
            print(f"{name} is {found} ({found.size}), not {wanted} ({wanted.size})")
            sys.exit(_WRONG_STATUS)


def verdict(engine, path: Path, feeds, expected):
    """RIGHT, REFUSED or WRONG, and what the engine printed.

    The file runs in a process of its own, since engines crash. That counts as a refusal.
    """
    importlib.import_module(ENGINES[engine][1])
    log_path = path.with_suffix(f".{engine}.log")
    with log_path.open("w", buffering=1) as log:
        job = engine, path, feeds, expected, log
        child = multiprocessing.get_context("fork").Process(target=_compare, args=job)
        child.start()
        child.join(_SECONDS)
        if child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)
            child.join()
    found = {0: RIGHT, _WRONG_STATUS: WRONG}.get(child.exitcode, REFUSED)
    return found, f"{log_path.read_text(errors='replace')}status {child.exitcode}"
