"""What a model says of itself survives loading and saving, and its weights do not outlive it."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.files import dense_model


def described():
    model = dense_model(2)
    model.doc_string, model.model_version, model.domain = "Licence: MIT", 3, "org.example"
    graph = model.graph
    for part in (model, graph, graph.input[0], graph.output[0], graph.node[2]):
        part.doc_string += f" about {type(part).__name__} ü"
        part.metadata_props.add(key="kind", value=type(part).__name__)
    for name in (graph.node[0].output[0], graph.initializer[0].name):
        graph.value_info.add(name=name).metadata_props.add(key="kind", value=name)
    for info in (graph.input[0], graph.output[0]):
        info.type.denotation = "TENSOR"
        info.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


def notes(part):
    return part.doc_string, [(e.key, e.value) for e in part.metadata_props if e.key == "kind"]


@pytest.mark.parametrize("group", [False, True])
def test_a_description_survives_two_derivatives(group):
    source = model = described()
    for name in ("dx", "ddx"):
        g = og.load(model)
        last = list(g.outputs.values())[-1]
        model = og.to_onnx({**g.outputs, name: og.grad(last, g["x"])}, group=group)
    onnx.checker.check_model(model, full_check=True)
    assert (model.model_version, model.domain, model.graph.name) == (3, "org.example", "dense")
    assert (notes(model), notes(model.graph)) == (notes(source), notes(source.graph))
    assert model.graph.input[0] == source.graph.input[0]
    assert model.graph.output[0] == source.graph.output[0]
    inner = {v.name: notes(v) for v in model.graph.value_info if v.metadata_props}
    assert inner == {v.name: notes(v) for v in source.graph.value_info}
    noted = [(node.op_type, notes(node)) for node in model.graph.node if node.doc_string]
    assert noted == [("Tanh", notes(source.graph.node[2]))]


def test_a_name_that_is_given_to_another_value_loses_its_description():
    g = og.load(described())
    (output,) = og.to_onnx({"y": og.grad(g["y"], g["x"])}).graph.output
    assert (output.doc_string, output.type.denotation) == ("", "")


def test_dropped_weights_are_freed_before_the_next_model_takes_memory():
    def dropped_storage():
        w = og.Graph().weight("w", np.zeros(2**25 + 1, np.uint8))
        # Once it has survived a collection, only a rare full one looks at it again.
        gc.collect()
        return weakref.ref(w.node.attrs["storage"])

    for begin in (lambda: og.Graph().weight("w", 1.0), lambda: og.load(dense_model(2))):
        storage = dropped_storage()
        begin()
        assert storage() is None


def test_the_collector_stays_on_while_a_graph_is_built(monkeypatch):
    monkeypatch.setattr(gc, "disable", pytest.fail)
    g = og.load(dense_model(2))
    og.to_onnx({"dx": og.grad(g["y"], g["x"])})
    assert gc.isenabled() and gc.get_threshold()[0] < 10_000
