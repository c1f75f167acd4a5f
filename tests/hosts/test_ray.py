"""The Ray example, on a local cluster that it starts and stops itself."""

import re
import sys

import pytest

from support.hosts import ROOT, call

pytestmark = pytest.mark.hosts


def test_gradients_of_shards_add_up_and_train(tmp_path):
    printed = call(sys.executable, ROOT / "examples/ray_gradients.py", cwd=tmp_path)
    assert float(re.search(r"against one process: (\S+)", printed)[1]) < 1e-5
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 20
