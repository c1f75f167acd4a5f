"""Default files are right on each engine that is right on the forward model: `make test-engines`.

The run ends with the table of docs/engines.md. Choose with `-k`, as in `-k "tract and static"`.
"""

import functools
import importlib.metadata
from collections import Counter

import pytest

from support.engines.cases import CASES, write_files
from support.engines.running import ENGINES, REFUSED, RIGHT, WRONG, verdict

pytestmark = pytest.mark.hosts

SIZES = ("static", "dynamic")
# What an engine refuses. docs/engines.md gives the causes. A wrong result is never allowed.
REFUSALS = {
    "OpenCV": {"lstm-dynamic"},
    "emx-onnx-cgen": {"messages-static"},
}
# The C compiler needs static sizes.
RUNS = [
    (e, sizes) for e in ENGINES for sizes in SIZES if (e, sizes) != ("emx-onnx-cgen", "dynamic")
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def written(case, sizes):
        return write_files(CASES[case], sizes == "static", tmp_path_factory.mktemp(case))

    return written


@pytest.fixture(scope="module")
def counts():
    found = Counter()
    yield found
    print(
        "\n\nRight / refused / wrong\n\n| Engine | Version | Static | Dynamic |\n|---|---|---|---|"
    )
    for engine, (*_, distribution) in ENGINES.items():
        rows = [[found[engine, sizes, each] for each in (RIGHT, REFUSED, WRONG)] for sizes in SIZES]
        cells = [" / ".join(map(str, row)) if any(row) else "" for row in rows]
        print(f"| {engine} | {importlib.metadata.version(distribution)} | {' | '.join(cells)} |")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("engine", "sizes"), RUNS)
def test_the_default_file(engine, sizes, case, files, counts):
    forward, derivative = files(case, sizes)
    if verdict(engine, *forward)[0] != RIGHT:
        pytest.skip("the engine does not get the forward model right")
    found, log = verdict(engine, *derivative)
    counts[engine, sizes, found] += 1
    assert found == (REFUSED if f"{case}-{sizes}" in REFUSALS.get(engine, ()) else RIGHT), log
