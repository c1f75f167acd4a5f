"""A large model as boxes within boxes: every node is in one, and no level is large."""

from collections import Counter

import onnx
import pytest

import onnxgrad as og
from onnxgrad.export.emit.sites import bodies, nested_nodes
from onnxgrad.export.outline.drawing import outlined
from support.files import dense_model, parse
from support.running import DATA


def levels(model, graph=None, path=()):
    """The titles that lead to each level, and its graph, function or body."""
    graph, functions = graph or model.graph, {each.domain: each for each in model.functions}
    yield path, graph
    for node in graph.node:
        for inner in [functions[node.domain]] if node.domain in functions else bodies(node):
            yield from levels(model, inner, (*path, node.op_type.replace("\u2024", ".")))


def step(name, folder):
    g = og.load(DATA / "models" / name / "model.onnx")
    return onnx.load(og.train.save_step(g, folder / "step.onnx", "mse", clip_norm=1).path)


def second_order(name, folder, group=False):
    g = og.load(DATA / "models" / name / "model.onnx")
    x = next(iter(g.inputs.values()))
    dx = og.grad(next(iter(g.outputs.values())), x)
    return og.to_onnx({"ddx": og.grad(og.sin(dx), x)}, group=group)


def without_modules(name, folder):
    x = og.Graph().input("x", "float32", ["n"])
    return og.to_onnx({f"y{i}": og.sin(x + i) for i in range(300)})


CASES = [
    (step, "pinn_mlp", ["forward", "backward", "update"]),
    (second_order, "lstm", ["forward", "backward, order 1", "backward, order 2"]),
    (without_modules, "", None),
]


@pytest.mark.parametrize(("make", "name", "passes"), CASES)
def test_every_node_is_in_one_small_level(make, name, passes, tmp_path):
    model = make(name, tmp_path)
    before = Counter(node.name for node in nested_nodes(model.graph.node))
    outline = outlined(model)
    shown = Counter()
    for _, graph in levels(outline):
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        assert len(nodes) + len(graph.input) + len(graph.output) <= 60
        shown.update(node.name for node in nodes if not node.domain)
    assert shown == before
    assert passes is None or [node.op_type for node in outline.graph.node] == passes


def test_each_pass_of_a_step_has_the_modules(tmp_path):
    layers = " ".join(
        f'["/net/net.{i}/Gemm"] p{i} = Gemm(h{i}, "net.{i}.weight", "net.{i}.bias") '
        f'["/net/net.{i}/Tanh"] h{i + 1} = Tanh(p{i})'
        for i in range(5)
    )
    weights = ", ".join(
        f'float[2, 2] "net.{i}.weight" = {{1, 2, 3, {i}}}, float[2] "net.{i}.bias" = {{1, {i}}}'
        for i in range(5)
    )
    model = parse(f"g (float[n, 2] h0) => (float[n, 2] h5) <{weights}> {{ {layers} }}")
    path = og.train.save_step(model, tmp_path / "step.onnx", "mse", clip_norm=1).path
    found = dict(levels(outlined(onnx.load(path))))
    assert ("backward", "net", "net.2") in found
    update = next(v for k, v in found.items() if k[:1] + k[-2:] == ("update", "net.2", "weight"))
    stored = {node.attribute[0].t.name for node in update.node if not node.input}
    assert "net.2.weight" in stored and not any("bias" in name for name in stored)


def test_a_grouped_file_has_the_same_outline(tmp_path):
    flat, grouped = (outlined(second_order("mlip", tmp_path, group)) for group in (False, True))
    assert [n.doc_string for n in flat.graph.node] == [n.doc_string for n in grouped.graph.node]


def test_a_small_model_stays_as_it_is():
    assert outlined(dense_model()) is None
