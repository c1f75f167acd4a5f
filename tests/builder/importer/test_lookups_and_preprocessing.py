"""Unique, OneHot, ReverseSequence, and the preprocessing operators of ai.onnx.ml."""

import numpy as np
import pytest

from support.differences import node_model, verify

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
ML = {"domain": "ai.onnx.ml"}
CASES = [
    ("Unique", {"x": X}, {"outputs": 4}),
    ("Unique", {"x": X}, {"axis": -1, "sorted": 0}),
    ("OneHot", {"i": [[0, -1, 7]], "n": 3, "v": np.float32([0.2, 1.5])}, {"axis": 1}),
    (
        "OneHot",
        {"i": np.float32([1.7, -9]), "n": np.float32(3), "v": np.float32([0.2, 1.5])},
        {"fixed": ["n"]},
    ),
    ("ReverseSequence", {"x": X, "n": [3, 0, 1, 2]}, {}),
    ("ReverseSequence", {"x": X[..., None], "n": [4, 2, 1]}, {"batch_axis": 0, "time_axis": 1}),
    ("ArrayFeatureExtractor", {"x": X, "i": [[3, 0, 3]]}, ML),
    ("ArrayFeatureExtractor", {"x": X[0], "i": [1]}, ML),
    ("Binarizer", {"x": X}, ML),
    ("Scaler", {"x": X}, {**ML, "offset": [1.0, 2.0, 3.0, 4.0], "scale": [0.5, 1.0, 2.0, -1.0]}),
    ("Imputer", {"x": X}, {**ML, "imputed_value_floats": [2.0], "replaced_value_float": np.nan}),
    *(("Normalizer", {"x": X}, {**ML, "norm": norm}) for norm in ("MAX", "L1", "L2")),
    (
        "LinearRegressor",
        {"x": X},
        {**ML, "coefficients": X[:2].ravel().tolist(), "intercepts": [1.0, 2.0], "targets": 2},
    ),
]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("op_type", "inputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_operator(op_type, inputs, attrs, dynamic, provider):
    model, feeds = node_model(op_type, inputs, dynamic=dynamic, **attrs)
    wrt = [name for name in ("x", "v") if name in feeds]
    verify(model, feeds, 3 - dynamic, wrt, provider)
