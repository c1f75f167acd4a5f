"""Accumulation as one large batch, and what a resumed run goes on with."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import onnxgrad as og
from support.files import parse
from support.running import DATA, assert_close_overall
from support.training import batches, first_weights, joined, mse_gradients, save_network

OLD, MODEL = DATA / "train/accumulating", DATA / "train/released/model.onnx"
SGD, Trainer, save_step = og.train.SGD, og.train.Trainer, og.train.save_step


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log_p(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def likelihood(w, batch):
    counted = batch["labels"] != -100
    return -log_p(batch["x"] @ w)[counted, batch["labels"][counted]].mean()


def own_loss(y, labels):
    text = "g (double[n, 3] y, int64[n] t) => (double z) { z = SoftmaxCrossEntropyLoss <ignore_index = -100> (y, t) }"  # noqa: E501
    return og.load(parse(text))(y, labels)["z"]


LOSSES = {
    "tokens": (lambda y, t, w: og.train.cross_entropy(y, t), likelihood),
    "the file's own": (lambda y, t, w: own_loss(y, t), likelihood),
    "tokens, rows and a penalty": (
        lambda y, t, w: (og.train.cross_entropy(y, t) - og.mean(y**2) * 0.3 + og.sum(w * w)) / 2,
        lambda w, b: (likelihood(w, b) - np.mean((b["x"] @ w) ** 2) * 0.3 + np.sum(w * w)) / 2,
    ),
    "rows, by columns": (
        lambda y, t, w: og.sum(og.op("ReduceMean", og.sin(y), [0])) + 0 * og.sum(t).astype(y.dtype),
        lambda w, b: np.sin(b["x"] @ w).mean(0).sum(),
    ),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_accumulating_gives_the_update_of_one_large_batch(kind, provider):
    (built, reference), rng, g = LOSSES[kind], np.random.default_rng(0), og.Graph()
    first = rng.normal(size=(2, 3))
    w = g.weight("w", first)
    loss = built(g.input("x", "float64", ["n", 2]) @ w, g.input("labels", "int64", ["n"]), w)
    labels = [[-100, -100], [0, 1, 2, 2, -100], [1]][kind == "the file's own" :]
    group = [{"x": rng.normal(size=(len(own), 2)), "labels": np.array(own)} for own in labels]
    trainer = Trainer(save_step(g, "s.onnx", loss, "w", SGD(1), accumulate=4), None, provider)
    trainer.fit(group[:-1])
    assert trainer.updates == 0
    trainer.step(group[-1], update=True)
    assert (trainer.steps, trainer.updates) == (len(group), 1)
    whole, moves = joined(group), 1e-6 * np.eye(6).reshape(6, 2, 3)
    gradient = [(reference(first + d, whole) - reference(first - d, whole)) / 2e-6 for d in moves]
    assert_close_overall((first - trainer.weights()["w"]).ravel(), gradient, 1e-7)


@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 3), (3, 2)])
def test_a_schedule_goes_on_from_its_update(before, after):
    g = og.Graph()
    loss = og.mean(g.weight("w", np.float64([0])) * g.input("x", "float64", ["n"]))
    steps = [
        save_step(g, f"{n}.onnx", loss, "w", SGD(1), accumulate=n, total_steps=6)
        for n in (before, after)
    ]
    trainer = Trainer(steps[0])
    trainer.fit([{"x": [1]}] * 2 * before)
    trainer.save("state")
    resumed = Trainer(steps[1], "state")
    resumed.fit([{"x": [1]}] * after)
    assert_close_overall(trainer.weights()["w"] - resumed.weights()["w"], [0.75], 1e-12)


def unbroken(updates):
    """The run that the states of format 1 are from, in NumPy: the same batch, three at a time."""
    w = first_weights()
    for update in range(updates):
        gradients, rate = (
            mse_gradients(w, batches(1)[0])[1],
            0.05 * (1 + np.cos(update * np.pi / 8)),
        )
        w = {n: array - rate * gradients[n] * n.endswith("weight") for n, array in w.items()}
    return w


@pytest.mark.parametrize(("steps", "is_old_step"), [(6, False), (7, False), (7, True)])
def test_an_accumulating_state_of_format_1_goes_on(steps, is_old_step):
    new = save_step(MODEL, "s.onnx", "mse", "*.weight", SGD(), accumulate=3, total_steps=8)
    step = OLD / "sgd.onnx" if is_old_step else new
    trainer = Trainer(step, OLD / f"sgd-after-{steps}.safetensors")
    trainer.fit(batches(1))
    trainer.save("state")
    trainer = Trainer(new, "state")
    trainer.fit(batches(1) * (11 - steps))
    assert trainer.updates == 4
    for name, array in trainer.weights().items():
        assert_close_overall(array, unbroken(4)[name], 1e-5)


def test_format_1_with_another_accumulate_is_worked_out_or_refused():
    adam = save_step(MODEL, "adam.onnx", "mse", "*.weight", total_steps=8)
    assert Trainer(adam, OLD / "adam-after-6.safetensors").updates == 2
    sgd = save_step(MODEL, "sgd.onnx", "mse", "*.weight", SGD(), total_steps=8)
    with pytest.raises(og.Error, match="does not say how many updates its 6 steps made"):
        Trainer(sgd, OLD / "sgd-after-6.safetensors")


def test_a_resumed_run_goes_on_drawing_new_numbers():
    g = og.load(
        parse("""g (float[n] x) => (float[n] y, float[n] kept, float[n] noise, float[n] fresh)
        <float[1] w = {1}, float ratio = {0.5}, bool on = {1}> {
            kept = Dropout <seed = 7> (x, ratio, on)
            noise = RandomNormalLike <seed = 3.0> (x)
            fresh = RandomUniformLike (x)
            y = Mul(kept, w)
        }""")
    )
    shown = {name: g[name] for name in ("kept", "noise", "fresh")}
    step = save_step(g, "s.onnx", "mse", "w", of="y", outputs=shown)
    trainer, batch = Trainer(step, provider="cpu"), {"x": np.ones(64), "target": np.zeros(64)}
    earlier = [trainer.step(batch), trainer.evaluate(batch), trainer.step(batch)]
    trainer.save("state")
    resumed = Trainer(step, "state", "cpu").step(batch)
    assert not any(np.array_equal(resumed[n], each[n]) for n in shown for each in earlier)
    np.testing.assert_array_equal(resumed["kept"], trainer.step(batch)["kept"])


@pytest.mark.parametrize("with_derivative", [False, True])
def test_statistics_follow_each_call_in_loops_and_branches(with_derivative, provider):
    g = og.Graph()
    w = [g.weight(name, np.float32([1, 2])) for name in ("gain", "shift", "mu", "sigma")]
    frames = g.input("frames", "float32", ["t", "n", 2])

    def layer(x):
        return og.op("BatchNormalization", x, *w, training_mode=1, momentum=0.75)[0]

    def body(total, x):
        y = og.cond(x[0, 0] > 0, layer, og.negative, x)
        return total + og.sum(og.sin(y)), y

    total, ys = og.scan(body, og.sum(layer(frames[0] * 2)), frames)
    loss = total + og.mean(layer(ys[0]) ** 3)
    loss += og.sum(og.grad(total, frames) ** 2) if with_derivative else 0
    trainer = Trainer(save_step(g, "s.onnx", loss, ["gain", "shift"]), None, provider)
    data = np.random.default_rng(0).normal(size=(3, 4, 2))
    data[:, 0, 0] = [-1, 1, 2]
    trainer.step({"frames": data})
    mean = variance = np.array([1.0, 2])
    for seen in (data[0] * 2, data[1], data[2], -data[0]):
        mean, variance = 0.75 * mean + 0.25 * seen.mean(0), 0.75 * variance + 0.25 * seen.var(0)
    assert_close_overall(trainer.weights()["mu"], mean, 1e-5)
    assert_close_overall(trainer.weights()["sigma"], variance, 1e-5)


def test_resuming_between_two_updates_is_exact():
    step = save_step(save_network("m.onnx"), "s.onnx", "mse", accumulate=3, warmup_steps=2)
    whole, half = Trainer(step), Trainer(step, in_place=True)
    whole.fit(batches(11))
    half.fit(batches(5))
    half.save("half")
    resumed = Trainer(step, "half")
    resumed.fit(batches(11)[5:])
    whole.save("whole")
    resumed.save("resumed")
    np.testing.assert_equal(load_file("resumed"), load_file("whole"))
