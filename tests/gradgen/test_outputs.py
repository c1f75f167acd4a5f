"""What a model's outputs hold, however an exporter spells them."""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.gradgen.analysis.caches import caches_of
from onnxgrad.gradgen.analysis.outputs import head_of, prediction_of
from support.files import parse
from support.running import DATA, assert_close, run

RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape).astype("f") for shape in [(2, 3, 4), (4, 3), 3])


def scores():
    g = og.Graph()
    return g.input("x", "float32", ["n", 3, 4]) @ g.weight("w", W) + g.weight("b", B)


def normalised(e, guard=lambda total: total):
    return e / guard(e.sum(2, keepdims=True))


SOFTMAXES = {
    "operator": (lambda z: og.op("Identity", og.op("Softmax", z)), 2),
    "other axis": (lambda z: og.softmax(z, 1), 1),
    "moved and cast": (lambda z: og.softmax(z).mT.astype("float64")[None], 2),
    "one sample": (lambda z: og.softmax(z)[0], 1),
    "written out": (lambda z: normalised(og.exp(z - z.max(2, keepdims=True))), 2),
    "with an epsilon": (lambda z: normalised(og.exp(z), lambda total: total + 1e-9), 2),
    "by the reciprocal": (lambda z: (e := og.exp(z)) * (1 / e.sum(2))[..., None], 2),
    "from log_softmax": (lambda z: og.exp(og.log_softmax(z)), 2),
    "from logsumexp": (lambda z: og.exp(z - og.logsumexp(z, 2, keepdims=True)), 2),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_the_logits_behind_a_softmax(name):
    function, axis = SOFTMAXES[name]
    y = function(scores())
    found = prediction_of(y)
    assert found[:3] == ("probabilities", axis, True)
    again, expected = run([og.softmax(found.logits, axis), y], {"x": X})
    assert_close(again, expected, 1e-5)
    head = head_of(y)
    assert (head.layer.weight.name, head.bias.name) == ("w", "b")


@pytest.mark.parametrize(
    "function", [og.sigmoid, lambda z: 1 / (1 + og.exp(-z)), lambda z: og.exp(z) / (og.exp(z) + 1)]
)
def test_the_logits_behind_a_sigmoid(function):
    found = prediction_of(function(scores()).mT)
    assert found[:3] == ("probabilities", 1, False)
    assert_close(run(found.logits, {"x": X}), (X @ W + B).swapaxes(1, 2), 1e-5)


def test_what_only_looks_like_a_softmax():
    z = scores()
    e = og.exp(z)
    assert prediction_of(og.log_softmax(z)).meaning == "log probabilities"
    assert prediction_of(og.softmax(z)[..., :2]) == ("probabilities", 2, False, None)
    for y in (z, normalised(z), e / e.sum(2)[:, None], e / og.exp(2 * z).sum(2, keepdims=True)):
        assert prediction_of(y)[:2] == ("values", 2)
    assert prediction_of(og.sin(z.graph["x"])) == ("values", None, False, None)


def test_logits_are_known_by_a_name_or_by_what_the_model_makes_of_them():
    for outputs, body in [
        ("float[n, 3] Logits", "Logits = Sin(x)"),
        ("float[n, 3] y, float[n, 3] p", "y = Sin(x) p = Softmax(y)"),
        ("float[n, 3] y, int64[n, 1] c", "y = Sin(x) c = ArgMax<axis = 1>(y)"),
    ]:
        g = og.load(parse(f"g (float[n, 3] x) => ({outputs}) {{ {body} }}"))
        assert prediction_of(next(iter(g.outputs.values())))[:2] == ("logits", 1)


def test_a_cache_is_an_input_that_an_output_continues():
    g = og.load(
        parse("""g (float[n, 2] x, float[p, 2] memory, float[1, 2] past_ssm, float[6, 2] past_audio,
            float[6, 2] past_echo) => (float[n, 2] y, float[q, 2] longer, float[n, 2] present_ssm,
            float[6, 2] present_echo, float[n, 2] residual) {
            y = Sin(x)  longer = Concat<axis = 0>(memory, y)  present_ssm = Add(past_ssm, y)
            present_echo = Identity(past_echo)  residual = Add(x, y) }""")
    )
    found = {name: cache.present_name for name, cache in caches_of(g).items()}
    assert found == {"memory": "longer", "past_ssm": "present_ssm"}


def loss_of(model, loss, feeds, folder, **options):
    step = og.train.save_step(model, folder / "step.onnx", loss, "w", **options)
    return og.train.Trainer(step).evaluate(feeds)["loss"]


def test_training_takes_the_logits_behind_probabilities(tmp_path):
    z, labels, own = scores(), RNG.integers(0, 3, (2, 3)), X @ W + B
    log_p = own - np.log(np.exp(own).sum(2, keepdims=True))
    expected = -np.take_along_axis(log_p, labels[..., None], 2).mean()
    p = normalised(og.exp(z)).mT
    assert_close(
        loss_of(z.graph, "cross_entropy", {"x": X, "target": labels}, tmp_path, of=p),
        expected,
        1e-5,
    )
    feeds = {"x": X, "target": np.ones_like(own)}
    found = loss_of(z.graph, "binary_cross_entropy", feeds, tmp_path, of=og.sigmoid(z))
    assert_close(found, np.log1p(np.exp(-own)).mean(), 1e-5)
    with pytest.raises(og.Error, match="class_axis=1"):
        loss_of(z.graph, "cross_entropy", {}, tmp_path, of=p, class_axis=0)


def test_scikit_learn_normalises_its_softmax_once_more():
    g = og.load(DATA / "models/skl_logreg/model.onnx")
    y = next(y for y in g.outputs.values() if y.dtype == np.float32)
    assert prediction_of(y)[:3] == ("probabilities", 1, True)
