"""Accumulation, the schedule, evaluation, threads, old states, and graphs that call models."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import onnxgrad as og
from support.running import DATA, assert_close_overall
from support.training import batches, first_weights, forward, joined, mse_gradients, save_network

RELEASED = DATA / "train/released"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_updates_take_the_gradient_of_one_batch_at_the_scheduled_rate(provider):
    options = {"accumulate": 3, "warmup_steps": 2, "total_steps": 5, "clip_norm": 2}
    optimizer = og.train.SGD(0.1, momentum=0.5)
    step = og.train.save_step(save_network("m.onnx"), "step.onnx", "mse", "*", optimizer, **options)
    trainer, w = og.train.Trainer(step, provider=provider), first_weights()
    velocity = dict.fromkeys(w, 0)
    for update, share in enumerate([0, 0.5, 1, 0.75, 0.25, 0]):
        group = batches(18)[3 * update : 3 * update + 3]
        losses = [mse_gradients(w, batch)[0] for batch in group]
        found = trainer.fit(group[:2])
        # A state holds the gradients that are not yet applied.
        trainer.save("now.safetensors")
        trainer = og.train.Trainer(step, "now.safetensors", provider)
        assert_close_overall(found + trainer.fit(group[2:]), losses, 1e-5)
        mean = mse_gradients(w, joined(group))[1]
        scale = min(1, 2 / np.sqrt(sum(np.sum(g**2) for g in mean.values())))
        velocity = {name: 0.5 * velocity[name] + scale * mean[name] for name in w}
        w = {name: w[name] - 0.1 * share * velocity[name] for name in w}
    for name, array in trainer.weights().items():
        assert_close_overall(array, w[name], 1e-5)


@pytest.mark.parametrize("in_place", [False, True])
def test_evaluating_changes_nothing(in_place, provider):
    g = og.load(save_network("m.onnx"))
    step = og.train.save_step(g, "step.onnx", "mse", outputs={"y": g["y"]}, accumulate=2)
    trainer, batch = og.train.Trainer(step, provider=provider, in_place=in_place), batches(1)[0]
    trainer.fit(batches(3))
    trainer.save("before.safetensors")
    found = trainer.evaluate(batch)
    assert set(found) == {"loss", "y"}
    assert_close_overall(found["y"], forward(batch["x"], trainer.weights()), 1e-5)
    trainer.save("after.safetensors")
    assert Path("before.safetensors").read_bytes() == Path("after.safetensors").read_bytes()


def test_in_place_accumulation_equals_the_usual():
    step = og.train.save_step(
        save_network("m.onnx"), "step.onnx", "mse", accumulate=2, warmup_steps=2
    )
    usual, lean = (og.train.Trainer(step, in_place=flag).fit(batches()) for flag in (False, True))
    assert usual == lean


def test_threads_lose_no_step_and_save_whole_states():
    g = og.Graph()
    ws = [g.weight(f"w{i}", np.zeros(2**14, "f")) for i in range(3)]
    loss = og.sum(sum(ws) * g.input("x", "float32", []))
    trainer = og.train.Trainer(
        og.train.save_step(g, "s.onnx", loss, "*", og.train.SGD(1)), threads=1
    )

    def work(name):
        for _ in range(25):
            trainer.step({"x": -1})
            trainer.save(name)
            assert len({*np.concatenate([np.ravel(a) for a in load_file(name).values()])}) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [f"{i}.safetensors" for i in range(4)]))
    assert trainer.steps == 100


@pytest.mark.parametrize("step", ["released", "new", "accumulating"])
def test_a_state_of_version_1_resumes(step):
    path = RELEASED / "step.onnx"
    if step != "released":
        options = {"optimizer": og.train.AdamW(), "accumulate": 1 if step == "new" else 2}
        path = og.train.save_step(RELEASED / "model.onnx", "s.onnx", "mse", "*.weight", **options)
    trainer = og.train.Trainer(path, RELEASED / "after-7.safetensors")
    assert (trainer.steps, trainer.learning_rate) == (7, 0.02)
    repeats = 2 if step == "accumulating" else 1
    losses = trainer.fit([batch for batch in batches()[7:10] for _ in range(repeats)])[::repeats]
    whole = og.train.save_step(
        RELEASED / "model.onnx", "w.onnx", "mse", "*.weight", og.train.AdamW(0.02)
    )
    assert_close_overall(losses, og.train.Trainer(whole).fit(batches(10))[7:], 1e-5)


@pytest.mark.parametrize("with_lora", [False, True])
def test_each_called_model_gets_its_own_weights_back(with_lora):
    paths = [save_network(f"model{seed}.onnx", seed=seed) for seed in (0, 1)]
    batch = batches(1)[0]

    def loss_of(paths):
        g, (first, second) = og.Graph(), map(og.load, paths)
        x, target = g.input("x", "float32", ["n", 3]), g.input("target", "float32", ["n", 2])
        return g, og.train.mse(first(x)["y"] * second(x)["y"] + first(-x)["y"], target)

    g, loss = loss_of(paths)
    trainable = og.train.LoRA("all-linear", 2) if with_lora else "*"
    step = og.train.save_step(g, "step.onnx", loss, trainable, og.train.Adam(0.05))
    assert len(step.trained) == 8
    trainer = og.train.Trainer(step)
    losses = trainer.fit([batch] * 20)
    for path in paths:
        trainer.write_model(path, f"tuned-{path}")
    found = og.Session({"loss": loss_of([f"tuned-{path}" for path in paths])[1]}).run(batch)["loss"]
    assert_close_overall(found, trainer.evaluate(batch)["loss"], 1e-4)
    assert found < losses[0] / 2
    with pytest.raises(og.Error, match="models that the step trains"):
        trainer.write_model(save_network("other.onnx", seed=2), "tuned.onnx")


def test_a_trainer_takes_session_options():
    step = og.train.save_step(save_network("m.onnx"), "step.onnx", "mse")
    og.train.Trainer(step, provider="cpu", session_options={"optimized_model_filepath": "run.onnx"})
    assert Path("run.onnx").exists()


def test_folded_tables_of_an_equivariant_model_are_not_trained():
    g = og.load(DATA / "models/e3nn_dynamo/model.onnx")
    step = og.train.save_step(g, "step.onnx", og.sum(g["energy"] ** 2))
    assert "a fixed table" in step.skipped.values()
    reference = np.load(DATA / "models/e3nn_dynamo/ref1.npz")
    feeds = {key[3:]: reference[key] for key in reference if key.startswith("in/")}
    trainer = og.train.Trainer(step)
    trainer.fit([feeds] * 5, 0.02)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    turned = feeds | {name: feeds[name] @ turn for name in ("pos", "cell")}
    assert_close_overall(trainer.evaluate(turned)["loss"], trainer.evaluate(feeds)["loss"], 1e-4)
