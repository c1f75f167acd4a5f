"""Installing into a new environment, and using that from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.running import DATA

pytestmark = pytest.mark.hosts

ROOT = Path(__file__).parents[2]
MODEL = DATA / "models/pinn_mlp/model.onnx"


def call(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, free of build products."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *command, cwd=copy)
    return copy


@pytest.fixture
def tools(tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    return tmp_path / "venv/bin"


def test_a_wheel_without_and_with_onnxruntime(repository, tools, tmp_path):
    call(tools / "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    call(tools / "pip", "install", "--no-compile", wheel, cwd=tmp_path)
    call(tools / "python", "-c", "import onnxruntime", cwd=tmp_path, status=1)
    call(tools / "onnxgrad", "grad", MODEL, "--order", "2", "-o", "out.onnx", cwd=tmp_path)
    assert "grad2_x" in call(tools / "onnxgrad", "inspect", "out.onnx", cwd=tmp_path)
    refusal = call(tools / "onnxgrad", "run", "out.onnx", cwd=tmp_path, status=2)
    assert "pip install onnxruntime" in refusal and "Traceback" not in refusal

    call(tools / "pip", "install", "--no-compile", f"{wheel}[cpu]", cwd=tmp_path)
    call(tools / "onnxgrad", "check", MODEL, cwd=tmp_path)


def test_a_git_install(repository, tools, tmp_path):
    # Older versions of pip take a URL without a host for a path.
    requirement = f"onnxgrad[cpu] @ git+file://localhost{repository}"
    call(tools / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
    assert "view onnxgrad-demo.onnx" in call(tools / "onnxgrad", "demo", cwd=tmp_path)
