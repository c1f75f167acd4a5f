"""The real CUDA provider on libraries that compute nothing: see `make test-cuda-stand-in`.

There every file that a numerical test runs is rehearsed. These tests add what is CUDA's alone.
"""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxgrad as og
from onnxgrad.runtime.cuda import kernels
from onnxgrad.runtime.cuda.placement import cpu_fallbacks
from support.hosts import ROOT, call, exhibits
from support.running import export, run
from support.stand_in import Rehearsal, first_failure, left_to_cpu
from support.training import batches, save_network

pytestmark = pytest.mark.only_on("stand-in")

CORE = {
    "repeat_interleave": lambda x, i: og.repeat_interleave(x, 3, 0),
    "repeat_interleave_by_counts": lambda x, i: og.repeat_interleave(x, i, 0),
    "kron": lambda x, i: og.kron(x, x[:2, :3]),
    "gather_nd": lambda x, i: og.gather_nd(x, i[:, None]),
    "gather_nd_of_elements": lambda x, i: og.gather_nd(x, og.stack([i, i], 1)),
    "index_put": lambda x, i: og.index_put(x, (i,), og.sin(x)),
    "index_put_accumulating": lambda x, i: og.index_put(x, (i,), og.sin(x), accumulate=True),
    "view": lambda x, i: og.view(x, [x.shape[0], 2, 64]),
    "kthvalue": lambda x, i: og.kthvalue(x, 2)[0],
}


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')


@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("name", CORE)
def test_core_operators_at_orders_1_to_3(name, target):
    g = og.Graph()
    x, i = g.input("x", "float32", ["n", 128]), g.input("i", "int64", ["n"])
    d = CORE[name](x, i)
    for _ in range(3):
        d = og.grad(og.sin(d), x)
        rehearse = Rehearsal(og.to_onnx({"d": d}, [x, i], target=target))
        for rows in (300, 1, 0):
            rehearse({"x": np.ones((rows, 128), "f"), "i": np.arange(rows) % 3})


def test_gradients_hessians_and_training_steps_of_the_stored_models(tmp_path):
    for path, feeds, _ in exhibits(tmp_path):
        Rehearsal(onnx.load(path))(feeds)


@pytest.mark.parametrize("count", [20, 0])
@pytest.mark.parametrize("rows", [1000, 50000])
def test_the_gradient_of_an_embedding(rows, count):
    g = og.Graph()
    table, ids = g.input("table", "float32", [rows, 16]), g.input("ids", "int64", ["n"])
    feeds = {"table": np.zeros((rows, 16), "f"), "ids": np.arange(count)}
    assert run(og.grad(og.sin(table[ids]), table), feeds).sum() == 16 * count


@pytest.mark.parametrize(
    ("nodes", "shape", "message"),
    [
        ("y = ReduceSum<keepdims = 0>(x, one)", (2, 0, 3), "ReduceSum"),
        ("a = Add(x, x) y = Mul(a, a) z, i = MaxPool<kernel_shape = [2]>(y)", (0, 1, 3), "MaxPool"),
        ("s = Sin(x) a = Add(x, s) n, , y = LayerNormalization(a, w, w)", (2, 2, 3), "Missing|unw"),
    ],
    ids=["empty_sum", "empty_pool", "fused_statistics"],
)
def test_a_rehearsal_catches_the_forms_that_export_avoids(nodes, shape, message):
    model = parsed(f"""(float[n, m, 3] x) => (float[a, b, c] out)
        <int64[1] one = {{1}}, float[3] w = {{1, 1, 1}}> {{ {nodes} out = Neg(y) }}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(Exception, match=message):
        Rehearsal(model)({"x": np.ones(shape, "f")})


@pytest.mark.parametrize("label", [-1, 3, 2**32])
@pytest.mark.parametrize("loss", ["cross_entropy", "causal_lm"])
def test_a_bad_label_fails_on_the_host(loss, label):
    g = og.Graph()
    x, target = g.input("x", "float32", ["n", "t", 3]), g.input("target", "int64", ["n", "t"])
    model = export([og.grad(getattr(og.train, loss)(x, target), x)])
    feeds = {"x": np.ones((1, 3, 3), "f"), "target": np.array([[0, -100, 2]])}
    assert first_failure(model, feeds) is None
    feeds["target"][0, 2] = label
    assert "a label is out of range" in first_failure(model, feeds)


def test_the_table_of_kernels_is_that_of_the_wheel():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/cuda_kernels.py"], text=True)
    if kernels.SOURCE not in printed:
        pytest.skip(f"the table is that of {kernels.SOURCE}: run `make cuda-kernels`")
    assert kernels.KERNELS in printed


@pytest.mark.parametrize("opset", [13, 18, 21, 23, 25])
@pytest.mark.parametrize("dtype", ["float", "double"])
def test_the_table_foretells_what_the_provider_takes(dtype, opset):
    model = parsed(
        f"""({dtype}[1, 1, 4, 4] x) => ({dtype}[1, 1, 4, 4] y) {{
        a = Transpose<perm = [0, 1, 3, 2]>(x)  b = MaxPool<kernel_shape = [1, 1]>(a)  c = Cos(b)
        narrow = Cast<to = 1>(c)  d = Elu(narrow)  e = Tan(d)  f = Conv(e, e)  g = Selu(f)
        y = {"CastLike(g, x)" if opset > 14 else f"Cast<to = {1 if dtype == 'float' else 11}>(g)"}
        }}""",
        opset,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert {each.op_type for each in cpu_fallbacks(model)} == left_to_cpu(model)


def square(dtype, *where):
    x = og.Graph().input("x", dtype, [2])
    return og.Session({"y": x * x}, *where)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_to_device_moves_an_array_between_any_two_places(dtype, capfd):
    places = [("cpu", 0), ("cuda", 0), ("cuda", 1)]
    sessions = [square(dtype, *place) for place in places]
    for source in sessions:
        for (provider, device_id), session in zip(places, sessions, strict=True):
            moved = session.to_device("x", source.to_device("x", [1, 2]))
            assert (moved.device, moved.numpy().tolist()) == (provider, [1, 2])
            if dtype == "float32":
                assert moved.__dlpack_device__()[1] == device_id
            assert session.run_on_device({"x": moved})["y"].device == provider
    # ONNX Runtime would warn of a plugin device.
    assert capfd.readouterr().err == ""


def test_a_trainer_keeps_its_state_on_the_device(tmp_path):
    g = og.load(save_network(tmp_path / "model.onnx"))
    # With a target the step would compare two sizes, which the stand-in cannot compute.
    step = og.train.save_step(g, tmp_path / "step.onnx", og.mean(g["y"]), "*", og.train.AdamW())
    trainer = og.train.Trainer(step, provider="cuda", device_id=1)
    feeds = {"x": batches(1)[0]["x"], "learning_rate": 0.1, **trainer._state}
    outputs = trainer._session.run_on_device(feeds)
    assert {each._place for each in (*trainer._state.values(), *outputs.values())} == {("cuda", 1)}


def test_auto_does_not_choose_a_cuda_that_lacks_cudnn():
    script = """import onnxgrad as og
print("chose", og.Session({"y": -og.Graph().input("x", "float32", [2])}).provider)"""
    command = ROOT / "tests/hosts/cuda_stand_in/run", sys.executable, "-c", script
    assert "chose cuda" in call(*command)
    printed = call(*command, env={**os.environ, "WITHOUT_CUDNN": "1"})
    assert "chose cpu" in printed and "cuDNN is unavailable" in printed
