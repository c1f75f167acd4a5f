"""The step file: its numbers against NumPy, its contract, and which weights it trains."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import onnxgrad as og
from support.running import DATA, assert_close, plain_session, run
from support.training import OPTIMIZERS, batches, first_weights, mse_gradients, save_network


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drive(step, feeds, rates, provider="cpu"):
    """What a program in any language would do. Returns each step's outputs and the last state."""
    model = onnx.load(step.path)
    onnx.checker.check_model(model, full_check=True)
    session, state, history = plain_session(model, provider), load_file(step.state_path), []
    names = [output.name for output in session.get_outputs()]
    for batch, rate in zip(feeds, rates, strict=True):
        given = {**batch, **state, "learning_rate": np.array(rate, np.float32)}
        history.append(dict(zip(names, session.run(None, given), strict=True)))
        state = {name: history[-1]["next/" + name] for name in state}
    return history, state


def textbook(kind, settings, feeds, rates, clip_norm=None, dtype="float32"):
    w = {name: array.astype(float) for name, array in first_weights(dtype).items()}
    m, v, losses = dict.fromkeys(w, 0), dict.fromkeys(w, 0), []
    decay = settings.get("weight_decay", 0.01 if kind == "AdamW" else 0)
    mu, (b1, b2) = settings.get("momentum", 0), settings.get("betas", (0.9, 0.999))
    for t, (batch, rate) in enumerate(zip(feeds, rates, strict=True), 1):
        loss, gradients = mse_gradients(w, batch)
        losses.append(loss)
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, g in gradients.items():
            g = g * min(1, clip_norm / (norm + 1e-6)) if clip_norm else g
            if kind == "AdamW":
                w[name] = w[name] * (1 - rate * decay)
            else:
                g = g + decay * w[name]
            if kind == "SGD":
                m[name] = mu * m[name] + g
                change = g + mu * m[name] if settings.get("nesterov") else m[name]
            else:
                m[name], v[name] = b1 * m[name] + (1 - b1) * g, b2 * v[name] + (1 - b2) * g**2
                root = np.sqrt(v[name] / (1 - b2**t)) + settings.get("eps", 1e-8)
                change = m[name] / (1 - b1**t) / root
            w[name] = w[name] - rate * change
    return losses, w


@pytest.mark.parametrize(("dtype", "clip_norm"), [("float32", None), ("float64", 1.5)])
@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
def test_twenty_steps_match_numpy(kind, settings, dtype, clip_norm, provider):
    optimizer = getattr(og.train, kind)(**settings)
    model = save_network("model.onnx", dtype)
    step = og.train.save_step(model, "step.onnx", "mse", "*", optimizer, clip_norm=clip_norm)
    rates = np.float32(np.linspace(1, 0.5, 20) * settings["learning_rate"]).astype(float)
    history, state = drive(step, batches(dtype=dtype), rates, provider)
    losses, weights = textbook(kind, settings, batches(dtype=dtype), rates, clip_norm, dtype)
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    assert_close([each["loss"] for each in history], losses, tolerance)
    for name, expected in weights.items():
        assert_close(state[name], expected, tolerance)
    assert state["optimizer/steps"] == 20
    if clip_norm:
        norms = [each["gradient_norm"] for each in history]
        assert min(norms) < clip_norm < max(norms)


def test_the_contract_of_the_file():
    model = save_network("model.onnx")
    step = og.train.save_step(model, "step.onnx", "mse", "b.*", og.train.SGD(momentum=0.9))
    graph = onnx.load("step.onnx").graph
    state = ["b.weight", "b.bias", "optimizer/steps", "optimizer/updates"]
    state += ["optimizer/momentum/b.weight", "optimizer/momentum/b.bias"]
    assert [each.name for each in graph.input] == ["x", "target", "learning_rate", *state]
    outputs = ["loss", *("next/" + name for name in state), "step/accepted", "step/finite"]
    assert [each.name for each in graph.output] == outputs
    assert set(load_file("step.safetensors")) == set(state)
    stored = {each.name for each in graph.initializer}
    assert stored & set(first_weights()) == {"a.weight", "a.bias"}
    assert (step.batch, step.trained) == (("x", "target"), ("b.weight", "b.bias"))


def test_one_graph_gives_the_same_bytes_twice_and_stays_as_it_was():
    g = og.load(save_network("model.onnx"))
    names = list(g)
    first, second = (og.train.save_step(g, path, "mse") for path in ("a.onnx", "b.onnx"))
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.state_path.read_bytes() == second.state_path.read_bytes()
    assert list(g) == names


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights_take_steps_too_small_for_their_dtype(dtype, provider):
    g = og.Graph()
    x = g.input("x", "float32", [2])
    w = g.weight("w", np.ones(2, dtype))
    loss = og.sum((w * w).astype("float32") * x)
    step = og.train.save_step(g, "step.onnx", loss, w, og.train.SGD())
    # The second gradient is below the least float16.
    feeds = [{"x": np.float32([1, 1e-9])}] * 10
    _, state = drive(step, feeds, [1e-5] * 10, provider)
    assert state["w"].dtype == np.float32
    np.testing.assert_allclose(state["w"], [1 - 2e-4, 1], atol=3e-7)
    _, state = drive(step, feeds[:1], [1e8], provider)
    np.testing.assert_allclose(state["w"][1], 0.8, rtol=1e-6)


def test_a_half_precision_weight_inside_a_loop(provider):
    g = og.Graph()
    x = g.input("x", "float16", [])
    w = g.weight("w", np.float16([1.5]))
    _, y = og.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * w[0]), (og.constant(0), x))
    step = og.train.save_step(g, "step.onnx", y, "w", og.train.SGD())
    _, state = drive(step, [{"x": np.array(2, np.float16)}], [0.01], provider)
    assert_close(state["w"], [1.5 - 0.01 * 2 * 3 * 1.5**2], 1e-6)


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def test_losses_and_their_gradients_at_extreme_logits(provider):
    g = og.Graph()
    x, t = g.input("x", "float32", ["n", 3]), g.input("t", "float32", [None, None])
    logits = np.float32([[1e4, -1e4, 0], [0.5, 2, -90], [90, 0, 1]])
    wanted = np.float32([[0, 1, 0], [0.25, 0.75, 0], [1, 0, 0]])
    z = logits.astype(float)
    expected = {
        og.train.mse: (np.mean((z - wanted) ** 2), 2 * (z - wanted) / 9),
        og.train.l1: (np.mean(abs(z - wanted)), np.sign(z - wanted) / 9),
        og.train.binary_cross_entropy: (
            np.mean(np.logaddexp(0, z) - z * wanted),
            (np.exp(-np.logaddexp(0, -z)) - wanted) / 9,
        ),
        og.train.cross_entropy: (
            -np.sum(wanted * log_softmax(z, 1)) / 3,
            (np.exp(log_softmax(z, 1)) - wanted) / 3,
        ),
    }
    for function, (value, slope) in expected.items():
        loss = function(x, t)
        actual = run([loss, og.grad(loss, x)], {"x": logits, "t": wanted}, provider)
        assert_close(actual[0], value, 1e-6)
        assert_close(actual[1], slope, 1e-6)


def test_cross_entropy_with_indices_on_any_axis_ignored_labels_and_masked_classes(provider):
    g = og.Graph()
    x, t = g.input("x", "float32", ["n", 3, "m"]), g.input("t", "int32", ["n", "m"])
    loss = og.train.cross_entropy(x, t, axis=1)
    session = og.Session({"loss": loss, "slope": og.grad(loss, x)}, provider)
    logits = np.random.default_rng(0).normal(0, 30, (2, 3, 2))
    logits[0, 1, 0] = -np.inf
    labels = np.array([[2, -100], [0, 1]])
    hot = labels[:, None] == np.arange(3)[:, None]
    log_p = log_softmax(logits, 1)
    results = session.run({"x": logits, "t": labels})
    assert_close(results["loss"], -log_p[hot].mean(), 1e-6)
    assert_close(results["slope"], (np.exp(log_p) - hot) * (labels != -100)[:, None] / 3, 1e-6)

    results = session.run({"x": logits, "t": np.full((2, 2), -100)})
    assert results["loss"] == 0 and not results["slope"].any()
    for bad in (-1, 3):
        with pytest.raises(og.Error, match="label is out of range"):
            session.run({"x": logits, "t": np.full((2, 2), bad)})


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (3, 2), (4, 3)])
def test_a_target_of_another_shape_fails_in_the_file_itself(shape, provider):
    g = og.Graph()
    x, t = g.input("x", "float32", [None, None]), g.input("t", "float32", [None, None])
    with pytest.raises(Exception, match=r"(?i)reshape"):
        run(og.train.mse(x, t), {"x": np.ones((2, 3), "f"), "t": np.ones(shape, "f")}, provider)


def test_a_column_against_a_vector_is_refused():
    g = og.Graph()
    with pytest.raises(og.Error, match="needs a target of shape"):
        og.train.mse(g.input("y", "float32", ["n", 1]), g.input("t", "float32", ["n"]))


def mixed_model():
    g = og.Graph()
    x = g.input("x", "float32", ["n", 2, 2, 2])
    values = {"gain": [1, 2], "shift": [0, 1], "mu": [0.5, 0], "sigma": [1, 2], "unused": [1, 1]}
    values |= {"scales": [1, 1, 2, 2], "half": 0.5, "val_7": [3], "bias": [0]}
    values |= {"mask": [0, 0, 0, -3e38], "bn.running_var": [1, 1, 1, 1], "centres": [1, 2, 3, 4]}
    w = {name: g.weight(name, np.float32(value)) for name, value in values.items()}
    y = og.op("BatchNormalization", x, w["gain"], w["shift"], og.identity(w["mu"]), w["sigma"])
    y = og.op("Resize", y, None, w["scales"], mode="linear") * w["half"] * w["val_7"]
    y = og.softmax(y / w["bn.running_var"] - w["centres"] + w["mask"]) + w["bias"]
    return g, og.mean(og.take(y, g.weight("order", [1, 0]), axis=1) ** 2)


def test_a_glob_trains_parameters_alone_and_says_so():
    g, loss = mixed_model()
    with pytest.warns(UserWarning, match=r"(?s)stay frozen.*'half': a scalar.*'\*', 'half'"):
        step = og.train.save_step(g, "step.onnx", loss, "*", frozen="centres")
    assert step.trained == ("gain", "shift", "bias")
    assert step.skipped == {
        "mu": "a running statistic",
        "sigma": "a running statistic",
        "bn.running_var": "a running statistic",
        "unused": "without effect on the loss",
        "scales": "a setting of an operator",
        "half": "a scalar, which may be a constant",
        "val_7": "a scalar constant",
        "mask": "a mask",
        "order": "not a float tensor",
    }
    step = og.train.save_step(g, "step.onnx", loss, ["s*", "half", g["mu"]])
    assert step.trained == ("shift", "mu", "half")


def test_a_glob_leaves_the_constants_of_a_real_export_alone():
    with pytest.warns(UserWarning, match=r"(?s)stay frozen.*'net.centres': in no layer"):
        step = og.train.save_step(DATA / "models/mlip/model.onnx", "step.onnx", "l1")
    assert len(step.trained) == 21 and all(name.startswith("net.") for name in step.trained)


def test_a_weight_that_lost_its_name_answers_to_that_of_its_node():
    model = onnx.load(save_network("model.onnx"))
    for layer, lost in (("a", "onnx::MatMul_12"), ("b", "onnx::MatMul_34")):
        (weight,) = (each for each in model.graph.initializer if each.name == f"{layer}.weight")
        (node,) = (each for each in model.graph.node if weight.name in each.input)
        node.name, node.input[1], weight.name = f"/b.{layer}/MatMul", lost, lost
    assert og.train.save_step(model, "s.onnx", "mse", "/b.b/*").trained == ("onnx::MatMul_34",)
    assert og.train.save_step(model, "s.onnx", "mse", frozen="/b*").trained == ("a.bias", "b.bias")


@pytest.mark.parametrize("calls", [1, 2])
def test_training_mode_batch_normalization_updates_its_statistics(calls, provider):
    g = og.Graph()
    x = g.input("x", "float32", ["n", 3])
    w = [g.weight(name, np.float32([1, 2, 3])) for name in ("gain", "shift", "mu", "sigma")]
    ys = [
        og.op("BatchNormalization", x * (call + 1), *w, training_mode=1, momentum=0.75)[0]
        for call in range(calls)
    ]
    step = og.train.save_step(g, "step.onnx", og.mean(og.sin(og.stack(ys))))
    assert (step.trained, step.statistics, step.skipped) == (("gain", "shift"), ("mu", "sigma"), {})
    feeds = [{"x": batch["x"]} for batch in batches(3)]
    _, state = drive(step, feeds, [0.1] * 3, provider)
    mean = variance = np.array([1.0, 2, 3])
    for seen in (feed["x"] * (call + 1) for feed in feeds for call in range(calls)):
        mean, variance = 0.75 * mean + 0.25 * seen.mean(0), 0.75 * variance + 0.25 * seen.var(0)
    assert_close(state["mu"], mean, 1e-6)
    assert_close(state["sigma"], variance, 1e-6)
    held = og.train.save_step(g, "step.onnx", og.mean(og.sin(ys[0])), frozen=["mu", "sigma"])
    assert held.statistics == ()


def test_more_outputs_and_a_model_that_has_an_input_named_target(provider):
    g = og.Graph()
    y = g.input("target", "float32", [2]) * g.weight("w", np.float32([2, 3]))
    og.save({"y": y}, "model.onnx")
    g = og.load("model.onnx")
    step = og.train.save_step(g, "step.onnx", "l1", "w", outputs={"y": g["y"]})
    feeds = {"target": np.float32([1, 1]), "target_y": np.float32([0, 0])}
    history, _ = drive(step, [feeds], [0.1], provider)
    assert history[0]["y"].tolist() == [2, 3] and history[0]["loss"] == 2.5


BAD_REQUESTS = [
    ("Did you mean 'gain'", lambda g, loss: {"trainable": "gian"}),
    ("matches no weight", lambda g, loss: {"frozen": "encoder.*"}),
    ("not a float", lambda g, loss: {"trainable": "order"}),
    ("without effect", lambda g, loss: {"trainable": "unused"}),
    ("nothing to train: 'sigma' is a running", lambda g, loss: {"trainable": "sig*"}),
    ("weights of the model", lambda g, loss: {"trainable": g["x"]}),
    ("one number", lambda g, loss: {"loss": g["gain"] * 2}),
    ("Did you mean 'mse'", lambda g, loss: {"loss": "mes", "of": loss}),
    ("which value is the prediction", lambda g, loss: {"loss": "mse"}),
    ("takes logits", lambda g, loss: {"loss": "cross_entropy", "of": og.op("Sigmoid", g["gain"])}),
    ("not computed from this model", lambda g, loss: {"loss": mixed_model()[1]}),
    ("optimizer must be", lambda g, loss: {"optimizer": "adam"}),
    ("clip_norm", lambda g, loss: {"clip_norm": -1}),
    ("output name 'loss'", lambda g, loss: {"outputs": {"loss": loss}}),
    ("'learning_rate'", lambda g, loss: {"loss": loss * g.input("learning_rate", "f", [])}),
    ("name of a state", lambda g, loss: {"path": "step.safetensors"}),
    ("no folder", lambda g, loss: {"path": "missing/step.onnx"}),
    ("betas", lambda g, loss: {"optimizer": og.train.Adam(betas=(0.9, 1))}),
    ("nesterov", lambda g, loss: {"optimizer": og.train.SGD(nesterov=True)}),
    ("learning_rate", lambda g, loss: {"optimizer": og.train.SGD(float("nan"))}),
]


@pytest.mark.parametrize(("message", "changes"), BAD_REQUESTS, ids=[m for m, _ in BAD_REQUESTS])
def test_a_bad_request_is_refused_and_writes_nothing(message, changes, tmp_path):
    g, loss = mixed_model()
    with pytest.raises(og.Error, match=message):
        og.train.save_step(
            g, **{"path": "step.onnx", "loss": loss, "frozen": "half", **changes(g, loss)}
        )
    assert not list(tmp_path.iterdir())
