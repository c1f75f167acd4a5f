import sys

import pytest

from support.hosts import ROOT, call

pytestmark = pytest.mark.peers


def test_scipy_array_api_extra_and_einops_run_on_tensors():
    print(call(sys.executable, ROOT / "tests/peers/array_clients.py"))
