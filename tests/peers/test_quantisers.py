"""Gradients of the files of ONNX Runtime's own quantisers, with weights of a realistic size."""

import pytest

from support.quantisers import SETTINGS, assert_differentiates

# The quantisers of blocks import onnx-ir.
pytestmark = pytest.mark.peers


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda each: "-".join(map(str, each.values())))
def test_every_setting(setting, tmp_path):
    assert_differentiates(tmp_path, **setting)
