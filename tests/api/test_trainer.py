"""The driver: resuming, bad files, writing weights back, and the command."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import onnxgrad as og
from onnxgrad.cli import main
from support.running import DATA, assert_close, run_model
from support.training import batches, first_weights, forward, mse_gradients, save_network


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def step():
    return og.train.save_step(save_network("model.onnx"), "step.onnx", "mse", "*.weight")


def test_a_step_is_gradient_descent_at_the_given_rate(provider):
    step = og.train.save_step(save_network("m.onnx"), "step.onnx", "mse", "*", og.train.SGD(0.5))
    trainer, w = og.train.Trainer(step, provider=provider), first_weights()
    for batch, given, rate in zip(batches(2), [None, 0.125], [0.5, 0.125], strict=True):
        loss, gradients = mse_gradients(w, batch)
        w = {name: w[name] - rate * gradients[name] for name in w}
        assert_close(trainer.step(batch, given)["loss"], loss, 1e-5)
    assert trainer.steps == 2 and list(trainer.weights()) == list(w)
    for name, array in trainer.weights().items():
        assert_close(array, w[name], 1e-5)


def test_resuming_is_exact(step, provider):
    def schedule(steps):
        return 0.05 / (1 + steps)

    whole, first = (og.train.Trainer(step, provider=provider) for _ in range(2))
    whole.learning_rate = first.learning_rate = 0.25
    losses = whole.fit(batches(), schedule)
    first.fit(iter(batches()[:7]), schedule)
    first.save("half.safetensors")
    second = og.train.Trainer("step.onnx", "half.safetensors", provider)
    assert (second.steps, second.learning_rate) == (7, 0.25)
    assert second.fit(batches()[7:], schedule) == losses[7:]
    whole.save("whole.safetensors")
    second.save("second.safetensors")
    assert Path("whole.safetensors").read_bytes() == Path("second.safetensors").read_bytes()


def test_a_stored_state_of_version_1_opens():
    g = og.Graph()
    w = g.weight("w", np.float32([1, 2]))
    step = og.train.save_step(g, "step.onnx", og.sum(w * g.input("x", "float32", [2])))
    # Three steps of Adam at 0.125 on x = [1, -4]. With a steady gradient each moves by the rate.
    trainer = og.train.Trainer(step, DATA / "train/state-v1.safetensors")
    assert trainer.steps == 3
    trainer.step({"x": [1, -4]})
    assert_close(trainer.weights()["w"], [0.5, 2.5], 1e-6)


def rewritten(**changes):
    with safe_open("step.safetensors", "np") as file:
        fields = json.loads(file.metadata()["onnxgrad.train"]) | changes
    kept = {key: value for key, value in fields.items() if value is not None}
    save_file(load_file("step.safetensors"), "bad", {"onnxgrad.train": json.dumps(kept)})


def edited(change):
    Path("bad").write_bytes(change(Path("step.safetensors").read_bytes()))


def of_another(trainable="*.weight", optimizer=None, **network):
    model = save_network("other.onnx", **network)
    other = og.train.save_step(model, "other-step.onnx", "mse", trainable, optimizer)
    shutil.copy(other.state_path, "bad")


BAD_STATES = [
    ("no state file", lambda: None),
    ("damaged", lambda: edited(lambda data: b"")),
    ("damaged", lambda: edited(lambda data: data[:-5])),
    ("checksum", lambda: edited(lambda data: data[:-1] + b"\x01")),
    ("no safetensors", lambda: shutil.copy("step.onnx", "bad")),
    ("no training state", lambda: save_file(first_weights(), "bad")),
    ("version 3.*Upgrade", lambda: rewritten(format_version=3)),
    ("metadata", lambda: rewritten(format_version="one")),
    ("this step has no 'a.bias'", lambda: of_another("*")),
    ("lacks 'optimizer/", lambda: of_another(optimizer=og.train.SGD())),
    ("is float64", lambda: of_another(dtype="float64")),
    ("other frozen weights", lambda: of_another(seed=1)),
    ("other operators", lambda: of_another(activation=og.sin)),
]


@pytest.mark.parametrize(("message", "prepare"), BAD_STATES, ids=[m for m, _ in BAD_STATES])
def test_a_bad_state_is_refused(step, message, prepare):
    prepare()
    with pytest.raises(og.Error, match=message):
        og.train.Trainer(step, "bad")


def test_a_state_needs_no_checksum(step):
    rewritten(crc32=None)
    assert og.train.Trainer(step, "bad").steps == 0


def test_a_plain_model_is_no_step(step):
    with pytest.raises(og.Error, match="not a training step"):
        og.train.Trainer("model.onnx")


def test_a_new_step_replaces_neither_the_model_nor_trained_weights(step):
    with pytest.raises(og.Error, match="is the model"):
        og.train.save_step("model.onnx", "./model.onnx", "mse")
    trainer = og.train.Trainer(step)
    trainer.fit(batches(1))
    trainer.save(step.state_path)
    save_file(first_weights(), "other.safetensors")
    for path in ("step.onnx", "other.onnx"):
        with pytest.raises(og.Error, match="holds trained weights"):
            og.train.save_step("model.onnx", path, "mse")


def test_a_failed_step_leaves_the_state_as_it_was(step, provider):
    trainer, (batch,) = og.train.Trainer(step, provider=provider), batches(1)
    for message, bad in [
        ("not applied", {**batch, "x": batch["x"] * np.nan}),
        ("target", {"x": batch["x"]}),
        ("sizes", {**batch, "target": batch["target"][:1]}),
        ("feeds 'a.weight' itself", {**batch, "a.weight": np.ones((3, 5))}),
        ("maps input names", batch["x"]),
    ]:
        with pytest.raises(og.Error, match=message):
            trainer.step(bad)
    with pytest.raises(og.Error, match="many batches"):
        trainer.fit(batch)
    trainer.save("after")
    assert Path("after").read_bytes() == step.state_path.read_bytes()


@pytest.mark.parametrize("optimizer", [og.train.AdamW(), og.train.SGD(0.1, 0.9, nesterov=True)])
def test_in_place_gives_the_same_numbers_and_keeps_the_weights_after_a_crash(optimizer, provider):
    step = og.train.save_step(save_network("model.onnx"), "step.onnx", "mse", "*", optimizer)
    safe, lean = (og.train.Trainer(step, None, provider, in_place=flag) for flag in (False, True))
    (batch,) = batches(1)
    with pytest.raises(og.Error, match="target"):
        lean.step({"x": batch["x"]})
    assert lean.fit(batches()) == safe.fit(batches())
    with pytest.raises(og.Error, match=r"not applied.*onnxgrad debug"):
        lean.step({**batch, "x": batch["x"] * np.nan})
    assert lean.fit(batches(2)) == safe.fit(batches(2))
    crashing = mock.patch.object(lean._session, "run_into", side_effect=MemoryError)
    with crashing, pytest.raises(MemoryError):
        lean.step(batch)
    np.testing.assert_equal(lean.weights(), safe.weights())
    for attempt in (lambda: lean.step(batch), lambda: lean.save("state")):
        with pytest.raises(og.Error, match="spoilt"):
            attempt()


def test_progress_shows_on_a_terminal_alone(step, monkeypatch, capsys):
    trainer = og.train.Trainer(step)
    trainer.fit(batches(3))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    trainer.fit(batches(3), progress=False)
    assert capsys.readouterr() == ("", "")
    losses = trainer.fit(batches(3))
    shown = capsys.readouterr().err
    assert "3/3" in shown and f"loss {losses[-1]:.4g}" in shown


def trained(model, trainable="*.weight"):
    trainer = og.train.Trainer(og.train.save_step(model, "step.onnx", "mse", trainable))
    trainer.fit(batches(3), 0.1)
    return trainer


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_writing_back_changes_the_trained_numbers_and_nothing_else(dtype):
    model = onnx.load(save_network("model.onnx", dtype))
    model.doc_string = "kept"
    first = model.graph.initializer[0]
    array = numpy_helper.to_array(first)
    first.CopyFrom(helper.make_tensor(first.name, first.data_type, array.shape, array))
    first.doc_string = "kept too"
    onnx.save(model, "model.onnx")
    trainer = trained("model.onnx")
    trainer.write_model("model.onnx", "tuned.onnx")
    for tensor in model.graph.initializer:
        if tensor.name.endswith("weight"):
            new = trainer.weights()[tensor.name].astype(dtype)
            assert (new != numpy_helper.to_array(tensor)).all()
            del tensor.float_data[:], tensor.int32_data[:]
            tensor.raw_data = new.tobytes()
    assert onnx.load("tuned.onnx") == model


@pytest.mark.parametrize("path", ["model.onnx", "tuned.onnx", "elsewhere/tuned.onnx"])
@pytest.mark.parametrize("location", ["model.onnx.data", "tuned.onnx.data"])
def test_writing_back_keeps_external_data_external(path, location):
    Path("elsewhere").mkdir()
    model = onnx.load(save_network("model.onnx"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    before = onnx.load("model.onnx")
    trainer = trained("model.onnx")
    trainer.write_model("model.onnx", path)
    stored = onnx.load(path, load_external_data=False).graph.initializer
    assert all(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in stored)
    x = batches(1)[0]["x"]
    (y,) = run_model(onnx.load(path), {"x": x})
    assert_close(y, forward(x, first_weights() | trainer.weights()), 1e-5)
    if path != "model.onnx":
        assert onnx.load("model.onnx") == before


def test_writing_into_another_model_is_refused():
    trainer = trained(save_network("model.onnx"))
    for other in (DATA / "models/pinn_mlp/model.onnx", save_network("wide.onnx", "float64")):
        with pytest.raises(og.Error, match="Give the model that the step was made from"):
            trainer.write_model(other, "tuned.onnx")
    assert not Path("tuned.onnx").exists()


def command(line):
    with pytest.raises(SystemExit) as end:
        main(["train-step", *line.split()])
    return end.value.code


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("--loss mse", ("mse",)),
        (
            "--loss cross-entropy --trainable b.* --optimizer sgd --momentum 0.9 --nesterov --lr 1",
            ("cross_entropy", "b.*", og.train.SGD(1, 0.9, nesterov=True)),
        ),
        (
            "--loss binary-cross-entropy --optimizer adamw --betas 0.5 0.6 --frozen a.*",
            ("binary_cross_entropy", "b.*", og.train.AdamW(betas=(0.5, 0.6))),
        ),
    ],
)
def test_the_command_writes_what_the_call_writes(line, arguments):
    step = og.train.save_step(save_network("model.onnx"), "call.onnx", *arguments)
    assert command(f"model.onnx -o step.onnx {line}") == 0
    assert Path("step.onnx").read_bytes() == step.path.read_bytes()
    assert Path("step.safetensors").read_bytes() == step.state_path.read_bytes()


def test_the_command_says_what_it_leaves_alone(capsys):
    shutil.copy(DATA / "models/mlip/model.onnx", ".")
    assert command("model.onnx -o step.onnx --loss output --clip-norm 1") == 0
    said = capsys.readouterr().out
    assert "Not trained (a scalar constant): 'scalar_tensor_default'" in said
    assert "'target'" not in said and "gradient_norm" in og.Session("step.onnx").output_names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--loss mse --trainable a.wieght", "'a.weight'"),
        ("--loss mse --momentum 0.9", "adam has no --momentum"),
        ("--loss mse --lr -1", "learning_rate must be"),
        ("--loss output", "one number"),
        ("--loss hinge", "cross-entropy"),
    ],
)
def test_the_command_refuses_bad_input_and_keeps_the_old_files(step, line, message, capsys):
    before = step.path.read_bytes(), step.state_path.read_bytes()
    assert command(f"model.onnx -o step.onnx {line}") == 2
    assert message in capsys.readouterr().err
    assert (step.path.read_bytes(), step.state_path.read_bytes()) == before
