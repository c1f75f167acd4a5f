"""The CTC loss against a sum over all paths."""

import itertools

import numpy as np
import pytest

import onnxgrad as og
from support.finetuning import drawn, log_softmax, run, save_model, tune

LABELS = np.array([[1, 2, -100], [2, 2, -100], [-100, -100, -100], [1, 2, 1]])
LOGITS = np.random.default_rng(0).normal(size=(4, 4, 3))


def spelt(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def by_all_paths(logits, labels, blank=0, lengths=None):
    losses = []
    for i, (log_p, row) in enumerate(zip(log_softmax(logits), labels, strict=True)):
        frames, wanted = len(log_p) if lengths is None else lengths[i], list(row[row != -100])
        paths = itertools.product(range(log_p.shape[1]), repeat=frames)
        p = sum(
            np.exp(log_p[range(frames), own].sum()) for own in paths if spelt(own, blank) == wanted
        )
        losses.append(-np.log(p) / max(len(wanted), 1))
    return np.mean(losses)


def test_value_and_three_derivatives_with_dynamic_sizes(provider):
    g, direction = og.Graph(), np.random.default_rng(1).normal(size=LOGITS.shape)
    x, labels = g.input("x", "float64", ["n", "t", "c"]), g.input("labels", "int64", ["n", "s"])
    along, orders = g.input_like("along", x), [og.train.ctc(x, labels)]
    for _ in range(3):
        orders.append(og.sum(og.grad(orders[-1], x) * along))
    session = og.Session({str(i): y for i, y in enumerate(orders)}, provider)

    def at(step):
        feeds = {"x": LOGITS + step * direction, "labels": LABELS, "along": direction}
        return np.array(list(session.run(feeds).values()))

    np.testing.assert_allclose(at(0)[0], by_all_paths(LOGITS, LABELS), 1e-12)
    np.testing.assert_allclose(at(0)[1:], (at(1e-5) - at(-1e-5))[:3] / 2e-5, 1e-6)


def test_another_blank_lengths_and_bad_labels(provider):
    labels, lengths = np.where(LABELS > 0, LABELS - 1, LABELS), [2, 3, 1, 4]
    fed = og.Graph().input("labels", "int64", [4, None])
    session = og.Session({"loss": og.train.ctc(LOGITS, fed, -1, lengths=lengths)}, provider)
    wanted = by_all_paths(LOGITS, labels, 2, lengths)
    np.testing.assert_allclose(session.run({"labels": labels})["loss"], wanted, 1e-12)
    assert session.run({"labels": np.zeros((4, 2), int)})["loss"] == np.inf
    for row in ([2, 0], [3, 0], [-100, 0]):
        with pytest.raises(og.Error, match="a label is out of range"):
            session.run({"labels": [row] * 4})


def test_a_recogniser_learns_texts_from_frames_that_come_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(
        "m.onnx",
        "(float[n, 4, 3] x) => (float[4, n, 3] y)",
        "t = Transpose<perm = [1, 0, 2]>(x)  s = MatMul(t, w)  y = LogSoftmax(s)",
        **drawn(w=(3, 3)),
    )
    (tmp_path / "letters.txt").write_bytes(b"a\r\nb\r\n")
    paths = np.array(list(itertools.product(range(3), repeat=4)))
    texts = ["".join(" ab"[i] for i in spelt(path)) for path in paths]
    data = {"x": np.eye(3, dtype=np.float32)[paths], "text": texts}
    history = tune(data, validation=data, alphabet="letters.txt", lr=0.3, epochs=3)
    assert history[-1]["accuracy"] == 1
    np.testing.assert_array_equal(run("out.onnx", x=data["x"]).argmax(2).T, paths)
    for text, message in [("abc", "has 'c'"), ("aaa", "needs 5 frames")]:
        with pytest.raises(og.Error, match=f"row 80 .*'text' {message}"):
            tune({**data, "text": [*texts[1:], text]}, "other.onnx", alphabet="letters.txt")
