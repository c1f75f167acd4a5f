"""A step commits only a finite state, and training replaces no file of another kind."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import onnxgrad as og
from support.accidents import full_disks, kills
from support.files import contents
from support.running import DATA, plain_session
from support.training import batches, save_network

SGD, Adam, AdamW = og.train.SGD, og.train.Adam, og.train.AdamW


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def linear_step(optimizer, first=1e-30, **options):
    """The gradient of w is x, and that of v is 1."""
    g = og.Graph()
    v, w = g.weight("v", np.float32([1])), g.weight("w", np.float32([first]))
    loss = og.sum(v + og.stop_gradient(w * 0) + (w - og.stop_gradient(w)) * g.input("x", "f", [1]))
    return og.train.save_step(g, "step.onnx", loss, ["v", "w"], optimizer, **options)


# The gradients of the steps, of which only the last must be refused.
OVERFLOWS = {
    "square": (Adam(), 1, [1, 1e20], {}),
    "sum of squares": (Adam(), 1, [1.5e19, 1.5e19], {}),
    "square between updates": (Adam(), 1, [1e20], {"accumulate": 3}),
    "zero by zero": (Adam(eps=0), 1, [0], {}),
    "rate": (Adam(3e38), -2e38, [1], {}),
    "decay": (AdamW(1, weight_decay=10), 1e38, [1], {}),
    "coupled decay": (Adam(weight_decay=1), 1e20, [1], {}),
    "weight": (SGD(1), 2e38, [-1e38, -1e38], {}),
    "momentum": (SGD(1, 0.99), 0, [-2e38, 1], {}),
    "accumulated": (SGD(1e-9), 1, [2e38, 2e38], {"accumulate": 3}),
    "norm": (SGD(1), 1, [1, 1e20], {"clip_norm": 1}),
}


@pytest.mark.parametrize("case", OVERFLOWS)
def test_the_file_itself_keeps_the_old_state_and_says_so(case):
    optimizer, first, gradients, options = OVERFLOWS[case]
    step = linear_step(optimizer, first, **options)
    session, state = plain_session(onnx.load(step.path), "cpu"), load_file(step.state_path)
    rate = {"learning_rate": np.array(optimizer.learning_rate, "f")}
    for left, x in zip(reversed(range(len(gradients))), gradients, strict=True):
        names = ["step/accepted", *(f"next/{name}" for name in state)]
        accepted, *values = session.run(names, {"x": np.float32([x])} | rate | state)
        before, state = state, dict(zip(state, values, strict=True))
        assert accepted == (left > 0) and all(np.isfinite(value).all() for value in values)
    np.testing.assert_equal(state, before)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_gradient_of_nan_is_named_and_training_goes_on(in_place, provider):
    g = og.Graph()
    x = g.input("x", "float32", ["n"])
    y = og.sqrt(x * g.weight("inner", np.float32([1]))) + g.weight("outer", np.float32([0]))
    step = og.train.save_step(g, "step.onnx", "mse", of=y)
    trainer, clean = (og.train.Trainer(step, None, provider, in_place=in_place) for _ in range(2))
    good = {"x": [1], "target": [5]}
    trainer.step(good)
    with pytest.raises(
        og.Error, match="step 2 would leave numbers that are not finite for 'inner', "
    ):
        trainer.step({"x": [0, 1], "target": [1, 3]})
    assert trainer.fit([good] * 2) == clean.fit([good] * 3)[1:]


def test_statistics_that_overflow_are_refused():
    g = og.Graph()
    w = [g.weight(name, np.float32([1])) for name in ("gain", "shift", "mu", "sigma")]
    y = og.op("BatchNormalization", g.input("x", "float32", ["n", 1]), *w, training_mode=1)[0]
    trainer = og.train.Trainer(og.train.save_step(g, "step.onnx", og.mean(y), "shift"))
    with pytest.raises(og.Error, match="not finite for 'sigma'"):
        trainer.step({"x": [[1e30], [-1e30]]})


def test_a_step_of_format_1_is_checked_by_the_trainer():
    released = DATA / "train/released"
    trainer = og.train.Trainer(released / "step.onnx", released / "after-7.safetensors")
    with pytest.raises(og.Error, match=r"step 8 would leave .* for 'a\.weight'"):
        trainer.step(
            {"x": [[1e15, 0, 0], [0, 1e15, 0], [0, 0, 0]], "target": np.ones((3, 2))}, 3e38
        )
    assert np.isfinite(trainer.step(batches(1)[0])["loss"])


def test_a_state_that_is_not_finite_opens_with_a_warning():
    step = linear_step(Adam())
    header, arrays = og.train._files.read_state(step.state_path)
    og.train._files.write_state("bad", arrays | {"optimizer/sum2/w": np.float32([np.inf])}, header)
    with pytest.warns(UserWarning, match="not finite for 'w'"):
        og.train.Trainer(step, "bad")


def test_a_step_never_replaces_its_model_however_that_is_given(folder):
    save_network("m.onnx")
    os.link("m.onnx", "same.onnx")
    before = contents(folder)
    for model in (og.load("m.onnx"), onnx.load("m.onnx"), before["m.onnx"], "same.onnx"):
        with pytest.raises(og.Error, match="it holds a model"):
            og.train.save_step(model, "m.onnx", "mse")
    assert contents(folder) == before


def test_a_state_or_a_model_replaces_no_file_of_another_kind(folder):
    trainer = og.train.Trainer(og.train.save_step(save_network("m.onnx"), "step.onnx", "mse"))
    trainer.fit(batches(1))
    trainer.save("state")
    trainer.write_model("m.onnx", "tuned.onnx")
    save_file({"w": np.ones(2)}, "m.safetensors")
    before = contents(folder)
    for path in ("m.onnx", "step.onnx", "m.safetensors"):
        with pytest.raises(og.Error, match="would be lost"):
            trainer.save(path)
    for path in ("state", "step.onnx"):
        with pytest.raises(og.Error, match="would be lost"):
            trainer.write_model("m.onnx", path)
    with pytest.raises(og.Error, match="the model first"):
        trainer.write_model("tuned.onnx", "m.onnx")
    assert contents(folder) == before


def test_steps_with_a_point_in_their_names_have_a_state_each():
    model = save_network("m.onnx")
    for rate in (0.1, 0.2):
        og.train.save_step(model, f"step_{rate}", "mse", "*", SGD(rate))
    assert og.train.Trainer("step_0.1").learning_rate == 0.1


@pytest.mark.parametrize("name", ["optimizer/dense/kernel", "optimizer/sum1/x", "optimizer/steps"])
def test_a_weight_is_never_taken_for_the_optimizer_s(name):
    g = og.Graph()
    loss = og.sum(g.weight(name, np.float32([1])) * g.input("x", "float32", [1]))
    if "dense" in name:
        assert name in og.train.Trainer(og.train.save_step(g, "s.onnx", loss)).weights()
    else:
        with pytest.raises(og.Error, match="needs the name"):
            og.train.save_step(g, "s.onnx", loss)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_checkpoint_behind_a_link_survives_kills_and_full_disks():
    step = linear_step(SGD(1))
    old, new = og.train.Trainer(step, threads=1), og.train.Trainer(step, threads=1)
    new.step({"x": [1]})
    os.mkdir("volume")
    os.symlink("volume/state", "state")
    for _ in kills(lambda: old.save("state"), lambda: new.save("state")):
        assert load_file("volume/state")["optimizer/steps"] in (0, 1)
    for _ in full_disks(lambda: old.save("state")):
        assert load_file("volume/state")["optimizer/steps"] == 1
    assert Path("state").is_symlink() and os.listdir("volume") == ["state"]
