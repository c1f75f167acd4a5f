"""What training takes for a parameter, on files as exporters write them.

tests/peers/test_parameters.py holds real exports to PyTorch.
"""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession

import onnxgrad as og
from support.files import cli
from support.running import assert_close_overall

RNG = np.random.default_rng(0)
X, TARGET = np.float32(RNG.normal(size=(2, 5, 3)))
W, OTHER = np.float32(RNG.normal(size=(2, 3, 3)))
B = np.float32([0.1, -0.2, 0.3])
RATE = 0.125


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def node(op_type, inputs, output, name="", notes=None, **attrs):
    made = helper.make_node(op_type, inputs.split(), [output], name, **attrs)
    helper.set_metadata_props(made, notes or {})
    return made


def constant(name, array):
    return node("Constant", "", name, value=numpy_helper.from_array(array))


def graph_of(name, nodes, weights, inputs=(), outputs=("y",)):
    ends = [helper.make_tensor_value_info(each, TensorProto.FLOAT, ["n", 3]) for each in outputs]
    stored = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    return helper.make_graph(nodes, name, list(inputs), ends, stored)


def save(nodes, weights, more_inputs=(), notes=None, folded=None, **options):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3])
    graph = graph_of("net", nodes, weights, [x, *more_inputs])
    helper.set_metadata_props(graph, notes or {})
    for name, sources in (folded or {}).items():
        info = graph.value_info.add(name=name)
        info.type.tensor_type.elem_type = TensorProto.FLOAT
        helper.set_metadata_props(info, {"pkg.onnxscript.optimizer.folded_from": str(sources)})
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, "model.onnx", **options)


def assert_trains_as(function, first, trainable="*", frozen=(), **feeds):
    """Two steps of SGD, with a write after each, against finite differences of `function`."""
    with warnings.catch_warnings(action="error"):
        optimizer = og.train.SGD(RATE)
        step = og.train.save_step(
            "model.onnx", "s.onnx", "mse", trainable, optimizer, frozen=frozen
        )
    assert step.size >= sum(np.size(each) for each in first)
    trainer, now = og.train.Trainer(step, provider="cpu"), [np.array(each, float) for each in first]
    for source in ("model.onnx", "tuned.onnx"):
        trainer.step({"x": X, "target": TARGET, **feeds})
        trainer.write_model(source, "tuned.onnx")
        gradients = [np.zeros_like(each) for each in now]
        for array, gradient in zip(now, gradients, strict=True):
            for index in np.ndindex(array.shape):
                for shift, sign in ((1e-6, 1), (-2e-6, -1), (1e-6, 0)):
                    array[index] += shift
                    gradient[index] += sign * np.mean((function(*now) - TARGET) ** 2) / 2e-6
        now = [array - RATE * gradient for array, gradient in zip(now, gradients, strict=True)]
        onnx.checker.check_model("tuned.onnx")
        (y,) = InferenceSession("tuned.onnx").run(None, {"x": X, **feeds})
        assert_close_overall(y, function(*now), 1e-4)
    return step


def listed():
    return [" ".join(line.split()) for line in cli("inspect", "model.onnx").out.splitlines()]


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_in_constant_nodes_are_trained_and_go_back_there(is_external):
    nodes = [constant("fc_0.w_0", W), constant("fc_0.b_0", B), constant("two", np.float32([2]))]
    nodes += [node("Gemm", "x fc_0.w_0 fc_0.b_0", "h", "fc"), node("Mul", "h two", "y")]
    external = {"size_threshold": 8, "convert_attribute": True}
    save(nodes, {}, save_as_external_data=is_external, **external)
    assert_trains_as(lambda w, b: (X @ w + b) * 2, [W, B])
    tuned = onnx.load("tuned.onnx").graph
    assert not tuned.initializer and len(tuned.node) == len(nodes)
    assert "fc_0.w_0 float32 [3, 3] Gemm fc parameter, in a Constant node" in listed()
    cli("grad", "model.onnx", "--wrt", "*.w_0", "-o", "grad.onnx")
    found = og.Session("grad.onnx", "cpu").run({"x": X})["grad_fc_0.w_0"]
    assert_close_overall(found, 2 * X.T @ np.ones_like(X), 1e-6)


def test_branches_may_store_weights_of_one_name():
    branches = {
        f"{name}_branch": graph_of(name, [node("MatMul", "x w", name)], {"w": w}, outputs=[name])
        for name, w in (("then", W), ("else", OTHER))
    }
    save([node("If", "c", "y", **branches)], {}, [helper.make_tensor_value_info("c", 9, [])])
    step = assert_trains_as(lambda w: X @ w, [OTHER], c=np.array(False))
    assert sorted(step.trained) == ["else/w", "then/w"]
    (y,) = InferenceSession("tuned.onnx").run(None, {"x": X, "c": np.array(True)})
    assert_close_overall(y, X @ W, 1e-6)


def test_a_weight_in_the_body_of_a_loop():
    nodes = [constant("cell.weight", W), node("MatMul", "h cell.weight", "p")]
    nodes += [node("Tanh", "p", "next"), node("Identity", "go", "on")]
    types = {"i": (7, []), "go": (9, []), "h": (1, ["n", 3])}
    inputs = [helper.make_tensor_value_info(name, *each) for name, each in types.items()]
    body = graph_of("body", nodes, {}, inputs, ["next"])
    body.output.insert(0, helper.make_tensor_value_info("on", 9, []))
    save([node("Loop", "n c x", "y", body=body)], {"n": np.array(2), "c": np.array(True)})
    assert_trains_as(lambda w: np.tanh(np.tanh(X @ w) @ w), [W])


def save_tied():
    """As the legacy exporter writes a Linear that is called on a matrix, and then on a batch."""
    nodes = [node("Gemm", "x fc.weight", "h", "/fc/Gemm", transB=1), node("Tanh", "h", "t")]
    nodes.append(node("MatMul", "t onnx::MatMul_7", "y", "/fc_1/MatMul"))
    save(nodes, {"fc.weight": W, "onnx::MatMul_7": W.T})


@pytest.mark.parametrize("trainable", ["*", "onnx::MatMul_7"])
def test_a_transposed_copy_stays_tied(trainable):
    save_tied()
    step = assert_trains_as(lambda w: np.tanh(X @ w.T) @ w.T, [W], trainable)
    assert step.trained == ("fc.weight",)


def test_the_commands_say_what_is_tied():
    save_tied()
    assert "onnx::MatMul_7 float32 [3, 3] MatMul /fc_1/MatMul tied to fc.weight" in listed()
    assert "one tied parameter" in cli("grad", "model.onnx", "--wrt", "fc.*", "-o", "g.onnx").err


def test_equal_matrices_of_two_modules_come_apart_when_both_are_named():
    nodes = [node("MatMul", "x onnx::MatMul_1", "h", "/a/MatMul"), node("Tanh", "h", "t")]
    nodes.append(node("MatMul", "t onnx::MatMul_2", "y", "/b/MatMul"))
    save(nodes, weights := {"onnx::MatMul_1": W, "onnx::MatMul_2": W})
    with pytest.warns(UserWarning, match="tied to the equal 'onnx::MatMul_2'. Name both"):
        assert og.train.save_step("model.onnx", "s.onnx", "mse").size == W.size
    assert_trains_as(lambda a, b: np.tanh(X @ a) @ b, [W, W], list(weights))


SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


def call(module, *arguments):
    return {
        "pkg.torch.onnx.name_scopes": str(["", module, "call"]),
        "pkg.torch.onnx.fx_node": f"call(args = ({', '.join('%' + a for a in arguments)}))",
    }


def save_merged(exporter):
    """Two norms with scales of ones, of which either exporter stores one."""
    is_legacy = exporter == "legacy"
    first, second = ({} if is_legacy else call(n, "x", f"p_{n}_weight") for n in "ab")
    nodes = [node("Identity", "a.weight", "b.weight", "Identity_0")] * is_legacy
    nodes.append(node("LayerNormalization", "x a.weight", "h", "/a/Norm", first))
    nodes.append(node("LayerNormalization", f"h {'ab'[is_legacy]}.weight", "y", "/b/Norm", second))
    signature = "\n".join(f"p_{n}_weight: PARAMETER target='{n}.weight'" for n in "ab")
    save(nodes, {"a.weight": np.ones(3, "f")}, notes={} if is_legacy else {SIGNATURE: signature})


def norm(x, scale):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_weights_that_were_merged_for_being_equal_come_apart(exporter):
    save_merged(exporter)
    ones = np.ones(3)
    assert_trains_as(lambda a, b: norm(norm(X, a), b), [ones, ones])
    assert_trains_as(lambda a: norm(norm(X, a), 1), [ones], frozen="b.*")
    assert_trains_as(lambda b: norm(norm(X, 1), b), [ones], "b.weight")
    assert any(line.endswith("/b/Norm parameter, merged with a.weight") for line in listed())


def test_the_exporters_notes_tell_parameters_from_buffers_and_folded_tables():
    kinds = {"scale": "PARAMETER", "mix": "PARAMETER", "fc.bias": "PARAMETER"}
    kinds |= {"table": "BUFFER", "frequencies.weight": "BUFFER"}
    signature = "\n".join(
        f"p_{i}: {kind} target='{n}'" for i, (n, kind) in enumerate(kinds.items())
    )
    nodes = [node("MatMul", "x frequencies.weight", "h"), node("Mul", "h scale", "s")]
    nodes.append(node("MatMul", "s mul", "y", notes=call("fc", "s", "mul", "p_2")))
    weights = {"frequencies.weight": W, "scale": np.array(2, "f"), "mul": OTHER}
    save(nodes, weights, notes={SIGNATURE: signature}, folded={"mul": ["mix", "table"]})
    with pytest.warns(UserWarning) as caught:
        step = og.train.save_step("model.onnx", "s.onnx", "mse")
    assert step.trained == ("scale",) and step.skipped["frequencies.weight"] == "a fixed table"
    assert "'mul' (mix): folded from a parameter and a fixed table" in str(caught[0].message)
    assert "'fc.bias': not in the file" in str(caught[1].message)
    assert_trains_as(lambda scale: X @ W * scale @ OTHER, [[2]], frozen=["mul", "fc.bias"])


def test_what_has_no_role_stays_frozen_until_it_is_named():
    nodes = [node("Sub", "x mean", "h", "/Sub"), node("Gemm", "h fc.weight", "y", "/fc/Gemm")]
    save(nodes, {"mean": B, "fc.weight": W})
    with pytest.warns(UserWarning, match=r"(?s)stay frozen.*'mean': in no layer.*\['\*', 'mean'\]"):
        assert og.train.save_step("model.onnx", "s.onnx", "mse").trained == ("fc.weight",)
    assert_trains_as(lambda w: (X - B) @ w, [W], frozen="mean")
    assert_trains_as(lambda mean, w: (X - mean) @ w, [B, W], ["*", "mean"])


def test_a_weight_that_the_user_has_declared_is_a_parameter_in_every_file():
    g = og.Graph()
    og.save({"y": g.input("x", "float32", ["n", 3]) * g.weight("gain", B)}, "first.onnx")
    g = og.load("first.onnx")
    og.save({"z": og.sin(g["y"] + g.weight("phase", B[::-1]))}, "model.onnx")
    assert_trains_as(lambda gain, phase: np.sin(X * gain + phase), [B, B[::-1]])


@pytest.mark.parametrize(
    ("make", "fingerprint"),
    [
        ("constants", "b16ba57fedef014fce60268c41a04163"),
        ("dynamo", "84ce527f13914a32bc0afd60bfb4937d"),
        ("legacy", "3e8babc9de1d4f21e014021401ae77a2"),
    ],
)
def test_a_state_has_the_fingerprint_that_release_0_1_gave_it(make, fingerprint):
    if make == "constants":
        nodes = [node("Neg", "x", "n"), constant("fc.bias", B), node("Add", "n fc.bias", "h")]
        nodes += [constant("fc.weight", np.diag(B)), node("Gemm", "h fc.weight a.weight", "y")]
        save(nodes, {"a.weight": B})
    else:
        save_merged(make)
    step = og.train.save_step("model.onnx", "s.onnx", "mse", "a.weight")
    assert f'"model": "{fingerprint}"'.encode() in step.path.read_bytes()
