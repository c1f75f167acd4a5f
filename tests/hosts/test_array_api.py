"""The array API standard's own suite, on bool, int32, int64, float32 and float64.

ARRAY_API_TESTS names a checkout to use in place of a new clone. With
ARRAY_API_TESTS_MODULE=ndonnx and ARRAY_API_EXAMPLES=5, the count that this prints is ndonnx's.
"""

import collections
import json
import os
import subprocess
import sys

import pytest

from support.hosts import call
from support.running import DATA

pytestmark = pytest.mark.hosts

REPOSITORY, COMMIT = "https://github.com/data-apis/array-api-tests", "0c5d449"
SETTINGS = {
    "ARRAY_API_TESTS_MODULE": "onnxgrad.array_api",
    "ARRAY_API_TESTS_VERSION": "2024.12",
    "ARRAY_API_TESTS_SKIP_DTYPES": "int8,int16,uint8,uint16,uint32,uint64,complex64,complex128",
}
OPTIONS = "--derandomize --disable-deadline --disable-extension=fft --tb=no -q"


def checkout(folder):
    call("git", "clone", REPOSITORY, folder)
    call("git", "checkout", COMMIT, cwd=folder)
    call("git", "submodule", "update", "--init", cwd=folder)
    return folder


def test_each_test_passes_or_is_listed(tmp_path):
    suite, report = (
        os.environ.get("ARRAY_API_TESTS") or checkout(tmp_path / "suite"),
        tmp_path / "r",
    )
    command = [sys.executable, "-m", "pytest", "array_api_tests", *OPTIONS.split()]
    command += [f"--max-examples={os.environ.get('ARRAY_API_EXAMPLES', 50)}"]
    command += ["--json-report", f"--json-report-file={report}"]
    subprocess.run(command, cwd=suite, env=SETTINGS | os.environ, capture_output=True)
    outcomes = {test["nodeid"]: test["outcome"] for test in json.loads(report.read_text())["tests"]}
    print(dict(collections.Counter(outcomes.values())))

    lines = (DATA / "array_api_failures.txt").read_text().splitlines()
    listed = [line for line in lines if line and not line.startswith("#")]
    failed = [name for name, outcome in outcomes.items() if outcome in ("failed", "error")]
    assert [name for name in failed if not any(line in name for line in listed)] == []
    assert [line for line in listed if not any(line in name for name in failed)] == []
