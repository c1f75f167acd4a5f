"""Telling the WebGPU provider's own faults from ours."""

import re

import numpy as np
import onnxruntime

from onnxgrad.runtime.errors import reason
from onnxgrad.runtime.providers import WEBGPU

# Tests, by a pattern of their names, that ask for more than the provider has. Some would crash.
LIMITS = {
    r"test_value.*-arc(sin|cos)\b": "WGSL's asin and acos may be off by 7e-5",
    r"softplus_is_accurate|erfc_keeps": "WGSL's exp(x) may be off by 3 + 2|x| roundings",
    r"test_values\[webgpu-float32-1e-06": "WGSL's exp leaves expit 1.7e-6 off",
    r"gradient_0_at_0_and_no_hessian": "its Pow of 0 and a negative exponent is 0, not inf",
    r"derivatives.*ConvTranspose.*strides=\[2,1,2]": "the forward node has three dimensions",
    r"any_threshold.*-(-1|2)-|in_the_tails.*Mish": "its Softplus or Tanh is inexact near 0",
    r"value.*-arctan]|arctan2_and|own_derivatives.*-atan": "WGSL's atan may err by 4096 roundings",
    r"own_derivatives.*-(logaddexp_t|cross_e|power_s|length_s|xlog1py_t)": "not the CPU's bits",
    r"test_a_sum_of_no_exponentials": "ReduceMax fails on an empty input",
    r"test_empty_batch.*LpPool": "its derivative has a Conv, which fails on an empty batch",
    r"test_attention_over_nothing": "Softmax fails on an empty input",
    r"batch_of_0.*-(softmax(-0)?|sort|max|logsumexp|gram|kthvalue)]": "the forward node fails",
    r"sum_of_a_broadcast.*shape[157]|weights_with_one_output": "a matrix product adds in sequence",
    r"long_sums_do_not_drift.*shape1|a_long_sum_does_not": "a matrix product adds in sequence",
    r"test_running_sums.*1000003": "CumSum is quadratic, which takes the software driver too long",
    r"test_every_float_type.*ThresholdedRelu": "the forward kernel fails in float16",
    r"test_vision_transformer.*dynamo": "its own Resize has antialias, which the provider lacks",
}

# The first run of each model that the current test took as its reference.
REFERENCE_RUNS = {}


class ReferenceSession:
    """A session on the CPU that notes what it ran."""

    def __init__(self, session, model):
        self._session, self._model = session, model

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run(self, names, feeds):
        results = self._session.run(names, feeds)
        REFERENCE_RUNS.setdefault(self, (self._model, names, dict(feeds), results))
        return results


def limit_met_by(name):
    return next((why for pattern, why in LIMITS.items() if re.search(pattern, name)), None)


def forward_fault():
    """How one of those models fails on WebGPU, or is far off there. None if all are sound."""
    for model, names, feeds, expected in REFERENCE_RUNS.values():
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), providers=[WEBGPU], enable_fallback=0
            )
            actual = session.run(names, feeds)
        except Exception as failure:
            return reason(failure)
        for theirs, ours in zip(actual, expected, strict=True):
            if isinstance(ours, np.ndarray) and not _is_near(theirs, ours):
                return "its result is not the CPU's"
    return None


def _is_near(actual, expected):
    bound = 1e-2 * np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, bound, True)
