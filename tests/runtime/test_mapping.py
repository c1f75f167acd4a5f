"""A large file is loaded through a private copy of its weights."""

import os
import pickle
import signal
import tempfile

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.export.drafts import scratch_folder
from onnxgrad.runtime import mapping, source
from support.accidents import exit_code, forked


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LEAST_FILE", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    g = og.Graph()
    a, b = (g.weight(name, np.arange(20001.0) * k) for name, k in (("a", 1), ("b", 2)))
    og.save({"y": a * g.input("x", "float64", []) + b}, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_session_outlasts_writing_over_its_file_and_leaves_no_copy(model):
    session = og.Session(model, "cpu")
    assert session._source.structure().ByteSize() < 1000
    assert list(model.parent.iterdir()) == [model]
    copy = pickle.loads(pickle.dumps(session))
    model.write_bytes(bytes(100))
    for each in (session, copy):
        np.testing.assert_array_equal(each.run({"x": 3})["y"], np.arange(20001) * 5)


def test_without_a_temporary_folder_the_file_itself_is_loaded(model, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(model.parent / "missing"))
    assert og.Session(model, "cpu").run({"x": 3})["y"][1] == 5


def test_a_truncated_file_is_named_as_such(model):
    model.write_bytes(model.read_bytes()[:-5000])
    with pytest.raises(og.Error, match="truncated"):
        og.Session(model, "cpu")


def test_only_a_large_model_does_without_the_planned_block(model, monkeypatch):
    def plans(given, **options):
        session = og.Session(given, "cpu", session_options=options)
        return session._session.get_session_options().enable_mem_pattern

    assert plans(model)
    monkeypatch.setattr(source, "LEAST_FILE", 1000)
    assert not plans(model)
    assert not plans(model.read_bytes())
    assert plans(model, enable_mem_pattern=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_copy_of_a_killed_session_is_removed_and_that_of_a_live_one_is_not(model):
    def killed():
        with scratch_folder() as folder:
            (folder / "weights").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    with scratch_folder() as live:
        assert exit_code(forked(killed)) == -signal.SIGKILL
        assert len(list(model.parent.glob("*/weights"))) == 1
        og.Session(model, "cpu")
        assert live.exists()
    assert list(model.parent.iterdir()) == [model]
