"""`write_model` writes the model that was trained, or refuses."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxgrad as og
from support.running import DATA, assert_close_overall
from support.training import batches, first_weights, forward, save_network

RNG = np.random.default_rng(0)
K, V, OTHER = np.float32(RNG.normal(size=(3, 4, 4)))
ZEROS = np.zeros(4, "f")
X, TARGET = np.float32(RNG.normal(size=(2, 5, 4)))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(path, first=10, k=K, v=V, gemm=False, merged=False, scoped=True, ties=False):
    """y = tanh(x k + b) v + c, as an exporter that numbers its weights from `first` writes it."""
    names = [f"onnx::MatMul_{first + i}" for i in range(4)]
    names[3] = names[1] if merged else names[3]
    names[2] = names[0] if ties and not gemm else names[2]
    stored = dict(zip(names, [k.T if gemm else k, ZEROS, v.T if gemm else v, ZEROS], strict=True))
    nodes = []
    for module, x, y, w, b in [("k", "x", "h", *names[:2]), ("v", "t", "y", *names[2:])]:
        scope = f"/{module}_proj/" if scoped else f"node_{first}{module}"
        if gemm:
            nodes.append(helper.make_node("Gemm", [x, w, b], [y], scope + "Gemm", transB=1))
        else:
            nodes.append(helper.make_node("MatMul", [x, w], [y + "0"], scope + "MatMul"))
            nodes.append(helper.make_node("Add", [y + "0", b], [y], scope + "Add"))
    nodes.append(helper.make_node("Tanh", ["h"], ["t"]))
    ends = [[helper.make_tensor_value_info(name, 1, ["n", 4])] for name in "xy"]
    weights = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "g", *ends, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def new_trainer(trainable, model="m.onnx"):
    g = og.load(model)
    step = og.train.save_step(g, "s.onnx", "mse", trainable, og.train.Adam(0.1), outputs=g.outputs)
    return og.train.Trainer(step)


def train_and_write(trainer, model, path):
    trainer.fit([{"x": X, "target": TARGET}] * 3)
    trainer.write_model(model, path)
    wanted = trainer.evaluate({"x": X, "target": TARGET})["y"]
    assert_close_overall(og.Session(path).run({"x": X})["y"], wanted, 1e-5)


EVERYTHING = [f"onnx::MatMul_{i}" for i in range(10, 14)]
LORA = og.train.LoRA("k_proj", 2)


@pytest.mark.parametrize("trainable", [EVERYTHING, EVERYTHING[:2], LORA], ids=["all", "k", "lora"])
@pytest.mark.parametrize("other", [{}, {"first": 8}, {"first": 12, "gemm": True}], ids=str)
def test_any_export_of_the_weights_is_written_in_place_again_and_again(other, trainable):
    trainer = new_trainer(trainable, export("m.onnx"))
    export("other.onnx", **other)
    train_and_write(trainer, "other.onnx", "other.onnx")
    trainer.save("state")
    train_and_write(og.train.Trainer("s.onnx", "state"), "other.onnx", "other.onnx")


@pytest.mark.parametrize("trainable", [EVERYTHING[:1], LORA], ids=["matrix", "lora"])
@pytest.mark.parametrize("other", [{}, {"gemm": True}], ids=str)
def test_a_tied_matrix_stays_tied_and_gets_one_adapter(other, trainable):
    trainer = new_trainer(trainable, export("m.onnx", v=K, ties=True))
    export("other.onnx", v=K, ties=True, **other)
    for _ in range(2):
        train_and_write(trainer, "other.onnx", "other.onnx")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"v": OTHER}, "'onnx::MatMul_12' holds other numbers"),
        ({"v": OTHER, "first": 8}, "lacks the numbers of 'onnx::MatMul_12'"),
        ({"k": K * 2, "first": 8}, "no weight with the first numbers of 'onnx::MatMul_10'"),
        ({"k": V, "v": K, "first": 8}, "lacks the numbers"),
        ({"merged": True}, "may also stand for|nothing tells"),
        ({"scoped": False, "first": 8}, "nothing tells whether"),
    ],
    ids=["another base", "its other export", "folded", "swapped", "merged", "no places"],
)
def test_another_model_is_refused(other, cause):
    trainer = new_trainer(EVERYTHING[:2], export("m.onnx"))
    with pytest.raises(og.Error, match=cause):
        trainer.write_model(export("other.onnx", **other), "tuned.onnx")
    assert not Path("tuned.onnx").exists()


def test_a_folded_copy_of_a_tied_matrix_is_refused():
    trainer = new_trainer(EVERYTHING[:1], export("m.onnx", v=K, ties=True))
    model = onnx.load(export("other.onnx", 20, v=K))
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(2 * K[None], "onnx::MatMul_22"))
    onnx.save(model, "other.onnx")
    with pytest.raises(og.Error, match="has others in 'onnx::MatMul_22'"):
        trainer.write_model("other.onnx", "tuned.onnx")


def test_another_export_does_not_replace_the_model():
    trainer = new_trainer(EVERYTHING, export("m.onnx"))
    with pytest.raises(og.Error, match="holds the model before training"):
        trainer.write_model(export("other.onnx", 20), "m.onnx")


def test_a_matrix_that_may_be_transposed_is_refused():
    trainer = new_trainer(EVERYTHING[:1], export("m.onnx", k=np.eye(4, dtype="f")))
    with pytest.raises(og.Error, match="or the transpose"):
        trainer.write_model(export("other.onnx", 20, np.eye(4, dtype="f"), gemm=True), "t.onnx")


@pytest.mark.parametrize("ties", [False, True])
def test_two_trainings_are_not_mixed_in_one_file(ties):
    export("m.onnx", v=K if ties else V, ties=ties)
    second = new_trainer(og.train.LoRA("v_proj", 2))
    train_and_write(new_trainer(LORA), "m.onnx", "m.onnx")
    with pytest.raises(og.Error, match=r"other numbers|another"):
        second.write_model("m.onnx", "m.onnx")
    # A step that is made from the written file builds on it.
    train_and_write(new_trainer(LORA), "m.onnx", "m.onnx")


def test_a_graph_that_was_built_in_python_is_written_in_place_twice():
    g = og.Graph()
    w = {name: g.weight(name, array * ("w" in name)) for name, array in first_weights().items()}
    y = forward(g.input("x", "float32", ["n", 3]), w, og.tanh)
    og.save({"y": y}, "m.onnx")
    trainer, x = og.train.Trainer(og.train.save_step(g, "s.onnx", "mse", of=y)), X[:, :3]
    for _ in range(2):
        trainer.fit(batches(2), 0.1)
        trainer.write_model("m.onnx", "m.onnx")
        found = og.Session("m.onnx").run({"x": x})["y"]
        assert_close_overall(found, forward(x, trainer.weights()), 1e-5)


def test_a_step_of_format_1_writes_its_model_and_no_other():
    old, x = DATA / "train/accumulating", X[:, :3]
    trainer = og.train.Trainer(old / "sgd.onnx", old / "sgd-after-7.safetensors")
    shutil.copy(DATA / "train/released/model.onnx", "m.onnx")
    g = og.load("m.onnx")
    og.save({"y": g["y"], "twice": g["y"] * 2}, "other.onnx")
    for path in ("m.onnx", "other.onnx") * 2:
        trainer.write_model(path, path)
        found = og.Session(path).run({"x": x})["y"]
        assert_close_overall(found, forward(x, first_weights() | trainer.weights()), 1e-5)
    with pytest.raises(og.Error, match="write the step again"):
        trainer.write_model(save_network("v2.onnx", seed=1), "tuned.onnx")
