import gc

import pytest

from onnxgrad.runtime.providers import cuda_problem, webgpu_problem
from support.arrays import reseed
from support.running import IS_ON_STAND_IN
from support.stand_in import COUNTS
from support.thresholds import lower_thresholds
from support.webgpu import REFERENCE_RUNS, forward_fault, limit_met_by

PROBLEMS = {"cpu": lambda: None, "cuda": cuda_problem, "webgpu": webgpu_problem}


def pytest_addoption(parser):
    parser.addoption(
        "--provider",
        choices=list(PROBLEMS),
        help="run only the numerical tests, on this provider, and fail where it does not work",
    )
    parser.addoption(
        "--low-thresholds",
        action="store_true",
        help="export small tensors in the forms that are meant for large ones",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", 'only_on(place): exists on "webgpu" or on the "stand-in"')


def pytest_sessionstart(session):
    required = "cuda" if IS_ON_STAND_IN else session.config.getoption("--provider")
    if required and (problem := PROBLEMS[required]()):
        pytest.exit(f"{required}: {problem}", returncode=pytest.ExitCode.TESTS_FAILED)


def pytest_collectstart(collector):
    reseed(collector.name)


def pytest_collection_finish():
    # Otherwise every full collection walks all the cases of all tests again.
    gc.freeze()


def pytest_runtest_setup(item):
    reseed(item.name)


def pytest_generate_tests(metafunc):
    if "provider" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("--provider")
    # Without CUDA its half is not collected: thousands of skips would hide a real one.
    present = ["cpu"] if cuda_problem() else ["cpu", "cuda"]
    metafunc.parametrize("provider", [chosen] if chosen else present, indirect=True)


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--provider")

    def is_wanted(item):
        if only := item.get_closest_marker("only_on"):
            return only.args == ("stand-in" if IS_ON_STAND_IN else chosen,)
        return not chosen or "provider" in item.fixturenames

    items[:] = filter(is_wanted, items)
    for item in items if chosen == "webgpu" else ():
        if limit := limit_met_by(item.name):
            item.add_marker(pytest.mark.xfail(reason=limit, run=False))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Our files must run on WebGPU wherever the model that they come from does."""
    REFERENCE_RUNS.clear()
    try:
        return (yield)
    except Exception:
        if fault := forward_fault():
            pytest.xfail(f"the forward model itself: {fault}")
        raise


def pytest_terminal_summary(terminalreporter):
    if COUNTS:
        counts = ", ".join(f"{count} {what}" for what, count in COUNTS.items())
        terminalreporter.write_line(f"Files on the stand-in for CUDA: {counts}")


@pytest.fixture(autouse=True)
def _thresholds(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--low-thresholds"):
            lower_thresholds(patch)
        yield


@pytest.fixture
def provider(request):
    """Where a numerical test runs: "cpu", "cuda" or "webgpu"."""
    return request.param
