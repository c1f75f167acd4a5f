"""PyTorch's own samples of each of its operators, through both exporters."""

import functools

import pytest

from support.opinfo import assert_right, exported, operators, samples, torch_export
from support.peers import EXPORTERS

pytestmark = pytest.mark.peers

# The operators are known only once PyTorch is imported, so each test takes every so-manyth.
PARTS = 24
# The default exporter takes a second for each file.
SAMPLES = {"legacy": 24, "dynamo": 3}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_none_is_wrong_and_none_is_refused(exporter, part, tmp_path):
    export, right, faults = functools.partial(torch_export, exporter=exporter), 0, []
    for name in list(operators())[part::PARTS]:
        for sample in samples(name, SAMPLES[exporter]):
            if case := exported(sample, export, tmp_path / "model.onnx"):
                try:
                    assert_right(case)
                    right += 1
                except Exception as error:
                    faults.append(f"{case.label}: {error!r:.300}")
    assert not faults, "\n".join(faults)
    assert right >= 15, "too few samples were exported"
