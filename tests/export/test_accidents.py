"""A model and its external data are one thing, under kills, full disks, races and renames."""

import os
import pickle
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxgrad as og
from onnxgrad.builder.files import external, references
from onnxgrad.export.atomic import replacing
from onnxgrad.runtime import session
from support.accidents import exit_code, forked, full_disks, kills
from support.files import cli, contents, run_file

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
PAIR = ["m.onnx", "m.onnx.data"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def publish(version, path="m.onnx", external_data=True):
    """The version is both in the model's file, as b, and in its data, as w."""
    g = og.Graph()
    y = g.input("x", "float32", [1]) * g.weight("w", np.full(300, version, "f"))
    og.save({"y": y + g.weight("b", np.float32([version]))}, path, external_data=external_data)


def version_of(path="m.onnx"):
    stored = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    (version,) = set(np.concatenate(list(stored)))
    return version


def computed(model):
    return og.Session(model, "cpu", threads=1).run({"x": [1]})["y"][0] / 2


@pytest.mark.parametrize(("before", "after"), [(True, True), (False, True), (True, False)])
def test_a_kill_leaves_a_whole_model_and_the_next_save_tidies_up(before, after):
    seen = set()
    for _ in kills(lambda: publish(1, external_data=before), lambda: publish(2, "m.onnx", after)):
        seen.add(version_of())
        publish(3)
        assert (version_of(), sorted(os.listdir())) == (3, PAIR)
    assert seen == {1, 2}
    assert sorted(os.listdir()) == PAIR[: 1 + after]


def test_a_killed_first_save_does_not_keep_the_name_of_the_data(folder):
    for _ in kills(lambda: [path.unlink() for path in folder.iterdir()], lambda: publish(1)):
        publish(2)
        assert (version_of(), sorted(os.listdir())) == (2, PAIR)


@pytest.mark.parametrize("external_data", [False, True])
def test_a_disk_that_fills_at_any_write_changes_nothing(external_data, folder):
    publish(1)
    before = contents(folder)
    for error in full_disks(lambda: publish(2, external_data=external_data)):
        assert "Nothing was changed" in str(error) and contents(folder) == before
    assert version_of() == 2


def test_where_there_are_no_hard_links(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for version in (1, 2):
        publish(version)
    assert (version_of(), sorted(os.listdir())) == (2, PAIR)


def test_a_failure_that_cannot_be_undone_is_not_called_harmless(monkeypatch):
    publish(1)
    replace, calls = os.replace, []

    def failing(*paths):
        calls.append(paths)
        if len(calls) > 3:
            raise OSError(5, "I/O error")
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(og.Error, match="nor undo it"):
        patch.setattr(os, "replace", failing)
        publish(2)
    assert version_of() == 2


def test_two_writers_and_a_reader_never_mix_versions():
    publish(1)
    writers = [forked(lambda v=v: [publish(v) for _ in range(15)]) for v in (1, 100)]
    for _ in range(30):
        with suppress(og.Error):
            assert computed(og.load("m.onnx").outputs) in (1, 100)
        with suppress(og.Error):
            assert computed("m.onnx") in (1, 100)
    assert list(map(exit_code, writers)) == [0, 0]
    assert version_of() in (1, 100) and sorted(os.listdir()) == PAIR


@pytest.mark.parametrize(
    ("opener", "owner", "name"),
    [
        (og.load, external.DataFolder, "_open"),
        (og.Session, external.DataFolder, "_open"),
        (og.Session, session, "open_session"),
    ],
)
def test_a_save_in_the_middle_of_a_load_is_an_error(opener, owner, name, monkeypatch):
    publish(1)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: publish(2) or original(*args))
    with pytest.raises(og.Error, match="replaced while it was being loaded"):
        opener("m.onnx")


def test_a_pickled_session_keeps_its_weights_or_is_refused():
    publish(1)
    pickled = pickle.dumps(og.Session("m.onnx"))
    publish(1)
    assert pickle.loads(pickled).run({"x": [1]})["y"][0] == 2
    publish(5)
    with pytest.raises(og.Error, match="external data has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_workers_share_a_loaded_graph(workers):
    g, rng = og.Graph(), np.random.default_rng(0)
    weights = {f"w{i}": np.float32(rng.normal(size=(20, 20))) for i in range(12)}
    h = g.input("x", "float32", ["n", 20])
    values = [h := og.tanh(h @ g.weight(name, array)) for name, array in weights.items()]
    og.save({"first": values[0], "y": h}, "m.onnx", external_data=True)
    g = og.load("m.onnx")
    og.to_onnx({"first": g["first"]})

    def write(k):
        og.save({"dx": og.grad(g["y"][:, k], g["x"])}, f"{k}.onnx")

    if workers == "threads":
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(3)))
    else:
        assert not any(list(map(exit_code, [forked(lambda k=k: write(k)) for k in range(3)])))
    for k in range(3):
        stored = {
            t.name: numpy_helper.to_array(t) for t in onnx.load(f"{k}.onnx").graph.initializer
        }
        np.testing.assert_equal({name: stored[name] for name in weights}, weights)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("suffix", [".onnx", ".textproto"])
def test_a_renamed_or_copied_model_keeps_its_data(keep, suffix, monkeypatch):
    monkeypatch.setattr(references, "_MOST_READ_WHOLE", 50)
    path, best = f"m{suffix}", f"best{suffix}"
    publish(1, path)
    keep(path, best)
    for version in (2, 3):
        publish(version, path)
        assert (version_of(best), version_of(path)) == (1, version)
    assert sorted(os.listdir()) == [best, path, f"{path}.1.data", f"{path}.data"]


def test_a_model_whose_data_is_away_does_not_get_another_s():
    publish(1)
    os.rename("m.onnx", "best")
    os.rename("m.onnx.data", "away")
    publish(2)
    assert not os.path.exists("m.onnx.data")


def test_no_file_is_written_over_the_data_of_a_model(folder):
    publish(1)
    before = contents(folder)
    with pytest.raises(og.Error, match=r"holds the weights of the model 'm\.onnx'"):
        publish(2, "m.onnx.data")
    assert contents(folder) == before


@pytest.mark.parametrize(("private", "before", "after"), [(0, False, True), (1, True, False)])
def test_private_weights_stay_private_when_they_change_files(private, before, after):
    publish(1, external_data=before)
    os.chmod(PAIR[private], 0o600)
    publish(2, external_data=after)
    assert {stat.S_IMODE(os.stat(name).st_mode) for name in os.listdir()} == {0o600}


def test_a_link_is_followed_and_stays_a_way_to_the_model():
    os.mkdir("volume")
    os.symlink("volume/m.onnx", "link.onnx")
    for _ in kills(lambda: publish(1, "link.onnx"), lambda: publish(2, "link.onnx")):
        assert computed("link.onnx") == version_of("volume/m.onnx")
    assert Path("link.onnx").is_symlink() and sorted(os.listdir("volume")) == PAIR
    assert sorted(os.listdir()) == ["link.onnx", "m.onnx.data", "volume"]
    assert run_file("volume/m.onnx", {"x": np.float32([1])})["y"][0] == 4


def test_a_kill_never_leaves_an_old_file_beside_a_new_one():
    def write(content):
        with replacing("a", "b", "c") as files:
            for file in files:
                file.write(content)

    for _ in kills(lambda: write(b"old"), lambda: write(b"new")):
        assert {path.read_bytes() for path in Path().glob("[bc]")} <= {Path("a").read_bytes()}


@pytest.mark.parametrize(
    "words",
    [
        "casadi m.onnx",
        pytest.param("train-step m.onnx --loss mse -o step.onnx", marks=pytest.mark.sweep),
    ],
)
def test_a_command_writes_all_of_its_files_or_none(words, folder):
    def save(version):
        g = og.Graph()
        y = g.input("x", "float32", [1]) * g.weight("w", np.float32([version]))
        og.save({"y": y * g.weight("scale", np.float32(version))}, "m.onnx")

    def command():
        status, _, error = cli(*words.split())
        if status:
            raise og.Error(error)

    save(1)
    command()
    save(2)
    old = contents(folder)
    for error in full_disks(command):
        assert "Nothing was changed" in " ".join(str(error).split()) and contents(folder) == old
    assert [name for name, data in contents(folder).items() if data == old[name]] == ["m.onnx"]
