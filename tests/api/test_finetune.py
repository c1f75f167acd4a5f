"""`finetune` and `onnxgrad train` on arrays, which need no extra."""

import json
import re
import xml.etree.ElementTree
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import onnxgrad as og
from onnxgrad.cli import main
from onnxgrad.train._finetune import loop
from support.finetuning import (
    cross_entropy,
    drawn,
    points,
    run,
    save_classifier,
    save_model,
    tune,
    weights_in,
)
from support.training import batches, first_weights, mse_gradients, save_network


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_weights(a, b, tolerance=1e-5):
    a, b = weights_in(a), weights_in(b)
    for name in a.keys() - {"shape"}:
        np.testing.assert_allclose(a[name], b[name], atol=tolerance, err_msg=name)


def test_the_command_trains_validates_and_writes_its_folder(capsys):
    save_classifier(ending="Softmax")
    np.savez("data.npz", **points(), unused=np.arange(7))
    safetensors.numpy.save_file(held := points(21, seed=2), "held.safetensors")
    command = "train m.onnx --data data.npz --validation held.safetensors --lr 0.05 -o out.onnx"
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--batch-size", "8", "--epochs", "4"])
    assert "Loss: cross-entropy, since the model ends in a softmax" in capsys.readouterr().out
    history = json.loads(Path("out.onnx.run/history.json").read_text())
    assert [record["epoch"] for record in history] == [1, 2, 3, 4]
    best, p = min(history, key=lambda r: r["validation_loss"]), run("out.onnx", x=held["x"])
    assert best["validation_loss"] == pytest.approx(cross_entropy(np.log(p), held["target"]), 1e-4)
    assert best["accuracy"] == np.mean(p.argmax(1) == held["target"]) > 0.8
    assert xml.etree.ElementTree.parse("out.onnx.run/loss.svg").findall("{*}polyline")


def test_a_last_partial_accumulation_is_applied_as_one_large_batch():
    data, w = batches(3)[2], first_weights()
    options = {"optimizer": "sgd", "epochs": 1, "batch_size": 4, "accumulate": 5}
    (record,) = tune(data, model=save_network("m.onnx"), **options)
    loss, gradients = mse_gradients(w, data)
    assert record == {"epoch": 1, "loss": pytest.approx(loss), "validation_loss": None}
    for name, array in w.items():
        np.testing.assert_allclose(
            weights_in("out.onnx")[name], array - 0.05 * gradients[name], 1e-5
        )


@pytest.mark.parametrize("batch, options", [(3, {"accumulate": 2}), (1, {"lora": "w1"})])
def test_a_fixed_batch_trains_as_a_dynamic_one(batch, options):
    options = {"validation": 0.2, **options}
    wanted = tune(points(), "a.onnx", save_classifier(), **options)
    found = tune(points(), "b.onnx", save_classifier("fixed.onnx", batch), **options)
    assert found == [pytest.approx(record, 1e-4) for record in wanted]
    assert_same_weights("a.onnx", "b.onnx")
    own, written = onnx.load("fixed.onnx").graph, onnx.load("b.onnx").graph
    assert (own.input, own.output, own.node) == (written.input, written.output, written.node)


@pytest.mark.parametrize("batch", ["n", 1])
def test_validation_has_no_dropout_and_uses_the_stored_statistics(batch):
    save_model(
        "m.onnx",
        f"(float[{batch}, 2, 3, 3] x) => (float[{batch}, 2, 3, 3] y)",
        """c = Conv(x, w)
        h, m, v = BatchNormalization<training_mode = 1>(c, gain, shift, mean, variance)
        y = Dropout(h, ratio, on)""",
        **drawn(w=(2, 2, 1, 1), gain=2, shift=2, mean=2),
        variance=np.ones(2),
        ratio=0.5,
        on=True,
    )
    data = drawn(x=(6, 2, 3, 3), target=(6, 2, 3, 3))
    history = tune(data, validation=data, batch_size=4)
    w = {name: np.reshape(array, (-1, 1, 1)) for name, array in weights_in("out.onnx").items()}
    c = np.einsum("oi,nihw->nohw", w["w"].reshape(2, 2), data["x"])
    y = (c - w["mean"]) / np.sqrt(w["variance"] + 1e-5) * w["gain"] + w["shift"]
    assert (w["variance"] < 0.9).all()
    best = min(record["validation_loss"] for record in history)
    assert best == pytest.approx(np.mean((y - data["target"]) ** 2), 1e-5)


def test_the_best_epoch_is_kept_and_patience_ends_the_run():
    save_classifier()
    wrong = {**points(), "target": (points()["target"] + 1) % 3}
    history = tune(points(), validation=wrong, epochs=20, patience=2)
    losses = [record["validation_loss"] for record in history]
    assert len(history) == np.argmin(losses) + 3 < 20
    found = cross_entropy(run("out.onnx", x=wrong["x"]), wrong["target"])
    assert found == pytest.approx(min(losses), 1e-5)


class Killed(BaseException):
    """Unlike Ctrl-C, it gives the run no time to write a checkpoint."""


@pytest.mark.parametrize(
    "owner, method, calls, signal",
    [
        (og.train.Trainer, "step", 4, KeyboardInterrupt),
        (og.train.Trainer, "step", 5, Killed),
        (og.train.Trainer, "write_model", 2, Killed),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(owner, method, calls, signal, monkeypatch):
    save_classifier()
    options = {"validation": 0.2, "accumulate": 2, "resume": True}
    wanted, own, made = tune(points(), "whole.onnx", **options), getattr(owner, method), []

    def failing(*args, **more):
        made.append(None)
        if len(made) == calls:
            raise signal
        return own(*args, **more)

    monkeypatch.setattr(owner, method, failing)
    monkeypatch.setattr(loop, "_BETWEEN_CHECKPOINTS", -1 if calls == 5 else 300)
    with pytest.raises(signal):
        tune(points(), **options)
    assert Path("out.onnx.run/checkpoint.safetensors").exists()
    assert tune(points(), **options) == wanted
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_nothing_is_overwritten_and_only_the_same_run_resumes():
    save_classifier()
    tune(points(), epochs=1)
    files = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    for data, options, message in [
        (points(), {}, "Add --resume"),
        (points(), {"path": "m.onnx", "resume": True}, "'m.onnx' exists"),
        (points(), {"resume": True, "batch_size": 4}, "its batch_size is 16, not 4"),
        (points(seed=2), {"resume": True}, "other data"),
    ]:
        with pytest.raises(og.Error, match=message):
            tune(data, **options)
    assert files == {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    assert len(tune(points(), resume=True, epochs=2)) == 2


def test_a_run_resumes_with_a_new_function_only_if_that_computes_the_same():
    def prediction(last=og.sin, factor=2, axis=1):
        return lambda graph: last(og.softmax(next(iter(graph.outputs.values())) * factor, axis))

    save_classifier()
    tune(points(), epochs=1, of=prediction())
    for other in (prediction(last=og.cos), prediction(factor=3), prediction(axis=0)):
        with pytest.raises(og.Error, match="another model or prediction"):
            tune(points(), resume=True, epochs=2, of=other)
    assert len(tune(points(), resume=True, epochs=2, of=prediction())) == 2


def spoilt(column, cell):
    data = {name: list(array) for name, array in points().items()}
    data[column][37] = cell
    return data


@pytest.mark.parametrize(
    "data, options, message",
    [
        (spoilt("target", 3), {}, "row 37 .*'target' holds the label 3.* 0 to 2"),
        (points(), {"blank": -1}, "blank must be"),
        (spoilt("target", 1.5), {}, "row 37 .*'target' holds 1.5"),
        (spoilt("target", None), {}, "row 37 .*'target' is empty"),
        (spoilt("x", [1, 2]), {}, r"row 37 .*'x' has the shape \[2\].*\[4\]"),
        (spoilt("x", [1, 2, np.nan, 4]), {}, "row 37 .*'x' holds nan"),
        ({"x": points()["x"]}, {}, "no column 'target'"),
        ({"z": points()["x"], "target": points()["target"]}, {}, "no column 'x'"),
        ({**points(), "target": [0] * 49}, {}, "'target' has 49 rows, and 'x' has 50"),
        ({**points(), "target": [-100] * 50}, {}, "no label counts"),
        ({**points(), "target": ["a", "b"] * 25}, {}, "--new-head 2"),
        (points(0), {}, "no rows"),
        (points(), {"lr": 0}, "no update"),
        (points(8), {"warmup_steps": 5, "epochs": 1}, "no update"),
        (points(), {"patience": 1}, "--validation"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(data, options, message):
    save_classifier()
    with pytest.raises(og.Error, match=message):
        tune(data, **options)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    "ending, classes, target, loss",
    [
        ("Identity", 3, np.eye(3, dtype=int)[points()["target"]], "cross-entropy"),
        ("Identity", 3, points()["x"][:, :3] > 0, "binary-cross-entropy"),
        ("Identity", 1, points()["target"], "mse"),
        ("Sigmoid", 1, ["no", "yes"] * 25, "binary-cross-entropy"),
    ],
)
def test_the_loss_follows_from_the_output_and_the_target(ending, classes, target, loss, capsys):
    save_classifier(ending=ending, classes=classes)
    tune({**points(), "target": target}, epochs=1)
    assert re.search(f"^Loss: {loss}, since", capsys.readouterr().out, re.MULTILINE)


def test_columns_items_and_names_of_classes_give_the_same_model():
    save_classifier()
    x, target = points().values()
    wanted = tune(points(), "arrays.onnx", validation=points())
    table = {"id": range(50), **{name: x[:, i].astype(str) for i, name in enumerate("dcba")}}
    table["kind"] = np.array(["ant", "bee", "cat"])[target]
    turned = dict(reversed(table.items()))
    assert tune(table, validation=turned, columns={"target": "kind"}) == wanted
    tune(list(zip(x, target, strict=True)), "items.onnx")
    assert json.loads(Path("out.onnx.run/classes.json").read_text()) == ["ant", "bee", "cat"]
    assert len({Path(f"{n}.onnx").read_bytes() for n in ("arrays", "out", "items")}) == 1


@pytest.mark.parametrize(
    "body, shapes",
    [
        ("s = Gemm<transB = 1>(a, w, b)", {"w": (5, 4), "b": 5}),
        ("p = MatMul(a, w)  s = Add(b, p)", {"w": (4, 5), "b": (1, 5)}),
        (
            """i = Constant<value_ints = [-1, 4, 1, 1]>()  o = Constant<value_ints = [-1, 5]>()
            r = Reshape(a, i)  c = Conv(r, w, b)  p = GlobalAveragePool(c)  s = Reshape(p, o)""",
            {"w": (5, 4, 1, 1), "b": 5},
        ),
    ],
)
def test_a_new_head_keeps_what_follows_it(body, shapes):
    body = f"a = MatMul(x, body)  {body}  y = Softmax(s)"
    save_model("m.onnx", "(float[n, 4] x) => (float[n, 5] y)", body, **drawn(body=(4, 4), **shapes))
    tune(data := points(), new_head=3, trainable="w", epochs=12, lr=0.2)
    onnx.checker.check_model("out.onnx", full_check=True)
    p = run("out.onnx", x=data["x"])
    np.testing.assert_allclose(p.sum(1), 1, 1e-5)
    assert p.shape == (50, 3) and np.mean(p.argmax(1) == data["target"]) > 0.8
    assert weights_in("out.onnx")["b"].any()
    np.testing.assert_array_equal(weights_in("out.onnx")["body"], weights_in("m.onnx")["body"])


def test_an_encoder_gets_a_head_that_ignores_padding():
    save_model(
        "m.onnx",
        "(int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 4] hidden)",
        "e = Gather(table, input_ids)  p = MatMul(e, w)  hidden = Add(e, p)",
        **drawn(table=(9, 4), w=(4, 4)),
    )
    rows = [[1, 2, 3], [4], [5, 6], [7, 8, 1, 2]]
    data = {
        "input_ids": rows,
        "attention_mask": [[1] * len(r) for r in rows],
        "label": [0, 1, 1, 0],
    }
    history = tune(data, validation=data, new_head=2)
    w = weights_in("out.onnx")
    means = np.array([(w["table"][row] @ (np.eye(4) + w["w"])).mean(0) for row in rows])
    wanted = cross_entropy(means @ w["head.weight"].T + w["head.bias"], np.array(data["label"]))
    assert history[-1]["validation_loss"] == pytest.approx(wanted, 1e-5)
    with pytest.raises(og.Error, match=r"row 1 .*'input_ids' holds the index 9"):
        tune({**data, "input_ids": [[1], [9], [1], [1]]}, "other.onnx", new_head=2)


def test_a_language_model_learns_each_next_token_that_is_no_padding():
    save_model(
        "m.onnx",
        "(int64[1, t] input_ids, int64[1, t] attention_mask) => (float[1, t, 9] logits)",
        """e = Gather(table, input_ids)  real = Cast<to = 1>(attention_mask)
        each = Unsqueeze(real, last)  h = Mul(e, each)  logits = MatMul(h, w)""",
        **drawn(table=(9, 4), w=(4, 9)),
        last=[2],
    )
    ids = np.array([[1, 2, 3, 4], [5, 6, 0, 0], [7, 8, 1, 0]])
    data = {"input_ids": ids, "attention_mask": ids > 0}
    history, w = tune(data, validation=data, batch_size=2), weights_in("out.onnx")
    wanted = cross_entropy(w["table"][ids[:, :-1]] @ w["w"], np.where(ids, ids, -100)[:, 1:])
    assert history[-1]["validation_loss"] == pytest.approx(wanted, 1e-5)
    ragged = {"input_ids": [[1, 2, 3], [4, 5]], "attention_mask": [[1, 1, 1], [1, 1]]}
    with pytest.raises(og.Error, match=r"row 1 .*'labels' has the shape \[1\].* 2 tokens"):
        tune({**ragged, "labels": [[1, 2, 3], [5]]}, "other.onnx")


def test_a_model_that_sees_later_tokens_is_not_taken_for_a_causal_one():
    save_model(
        "m.onnx",
        "(int64[n, t] input_ids) => (float[n, t, 9] logits)",
        """e = Gather(table, input_ids)  m = ReduceMean(e, axes)
        h = Add(e, m)  logits = MatMul(h, w)""",
        **drawn(table=(9, 4), w=(4, 9)),
        axes=[1],
    )
    with pytest.raises(og.Error, match="depends on later tokens"):
        tune({"input_ids": [[1, 2, 3]]})
