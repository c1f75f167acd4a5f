import pytest

from onnxgrad.runtime.providers import cuda_problem


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda",
        action="store_true",
        help="run the numerical tests on the CUDA provider only, and fail where there is none",
    )


def pytest_sessionstart(session):
    if session.config.getoption("--require-cuda") and (problem := cuda_problem()):
        pytest.exit(f"--require-cuda: {problem}", returncode=pytest.ExitCode.TESTS_FAILED)


def pytest_generate_tests(metafunc):
    if "provider" not in metafunc.fixturenames:
        return
    problem = cuda_problem()
    cuda = pytest.param("cuda", marks=pytest.mark.skipif(bool(problem), reason=str(problem)))
    providers = ["cuda"] if metafunc.config.getoption("--require-cuda") else ["cpu", cuda]
    metafunc.parametrize("provider", providers, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--require-cuda"):
        items[:] = [item for item in items if "provider" in item.fixturenames]


@pytest.fixture
def provider(request):
    """Where a numerical test runs: "cpu" or "cuda"."""
    return request.param
