"""Running models in a plain InferenceSession, with nothing of onnxgrad's runtime."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxgrad as og
from support.stand_in import RehearsedSession
from support.webgpu import ReferenceSession

DATA = Path(__file__).parent.parent / "data"
PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": ("CUDAExecutionProvider", {"use_tf32": 0}),
    "webgpu": "WebGpuExecutionProvider",
}
_ROUNDINGS = 16
IS_ON_STAND_IN = "CUDA_STAND_IN" in os.environ


def plain_session(model, provider="cpu", optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_ours = model.producer_name == "onnxgrad"
    # The WebGPU provider has faults of its own, so the models that we are held to run on the CPU.
    is_reference = provider == "webgpu" and not is_ours
    chosen = PROVIDERS["cpu" if is_reference else provider]
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [chosen], enable_fallback=0
    )
    if is_reference:
        return ReferenceSession(session, model)
    return RehearsedSession(session, model) if IS_ON_STAND_IN and is_ours else session


def run_session(session, feeds):
    """The outputs in order. Feeds that the model does not take are left out."""
    return session.run(
        None, {each.name: np.asarray(feeds[each.name]) for each in session.get_inputs()}
    )


def run_model(model, feeds, provider="cpu", optimize=True):
    return run_session(plain_session(model, provider, optimize), feeds)


def export(tensors, inputs=None, target="portable"):
    """A model of these Tensors that has passed the checker."""
    outputs = {f"result{i}": tensor for i, tensor in enumerate(tensors)}
    model = og.to_onnx(outputs, inputs, target=target)
    onnx.checker.check_model(model, full_check=True)
    return model


def run(tensors, feeds, provider="cpu", optimize=True):
    """The value of a Tensor, or of each in a list, from the exported model."""
    listed = [tensors] if isinstance(tensors, og.Tensor) else list(tensors)
    results = run_model(export(listed), feeds, provider, optimize)
    return results[0] if isinstance(tensors, og.Tensor) else results


def computing_nodes(model):
    """The nodes other than the check that input sizes of one name are equal."""
    return [node for node in model.graph.node if "input_sizes_of_one_name" not in node.name]


def op_types(model):
    return [node.op_type for node in model.graph.node]


def assert_close(actual, expected, tolerance, floor=None):
    """Equal shapes, and every entry within `tolerance` of its own expected value.

    An entry that is a difference of larger numbers has their rounding, so each may also be off by
    `floor` times the largest. By default that is a few roundings; give 0 where nothing cancels.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if floor is None:
        widths = [each.dtype for each in (actual, expected) if each.dtype.kind == "f"]
        floor = min(tolerance, _ROUNDINGS * max((np.finfo(w).eps for w in widths), default=0))
    _assert_within(actual, expected, tolerance - floor, floor)


def assert_close_overall(actual, expected, tolerance):
    """Equal shapes, and every entry within `tolerance` of the largest expected one.

    For a reference that is no better than that, such as finite differences or a long computation.
    """
    _assert_within(actual, expected, 0, tolerance)


def _assert_within(actual, expected, of_own, of_largest):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, of_own, of_largest * largest, equal_nan=False)
