"""Opsets 19 to 29: what they changed, and files that mix them with operators of older ones."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxgrad as og
from onnxgrad.builder.importer import nodes
from onnxgrad.builder.importer.registry import IMPORTERS
from onnxgrad.builder.limits import NEWEST_OPSET
from support.arrays import normal
from support.cases import Node
from support.differences import verify
from support.files import parse
from support.running import assert_close, export, op_types, run, run_model

REPEATED = np.int32([[0, 2, 0], [0, -1, 1]])
CHANGED_AT_29 = [
    Node("Gemm", [normal(2, 3), normal(3, 4), normal(4)]),
    Node("Gemm", [normal(3), normal(3, 4), normal(4)], {"transA": 1}),
    Node("Gemm", [normal(2, 3, 5), normal(4, 3), normal(5, 1)], {"transA": 1, "transB": 1}),
    Node("GatherND", [normal(3, 3, 3, 2), REPEATED]),
    Node("ScatterElements", [normal(3, 3), REPEATED, normal(2, 3)], {"reduction": "mean"}),
    Node("ScatterND", [normal(3, 2), np.int32([[0], [0]]), normal(2, 2)], {"reduction": "mean"}),
    Node("MeanVarianceNormalization", [normal(3, 4)], {"axes": [1], "epsilon": 0.5}),
    Node("MeanVarianceNormalization", [normal(3, 4)], {"axes": [1]}),
    Node("CausalConvWithState", [normal(2, 2, 3), normal(2, 1, 3)], {"dilation": 2}, 2),
    Node(
        "LinearAttention",
        [normal(1, 3, 4), normal(1, 3, 4), normal(1, 3, 12)],
        {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "update_rule": "linear"},
        3,
    ),
    Node("GeGLU", [normal(2, 3), normal(2, 3)]),
    Node("GroupedMatMul", [normal(2, 3), normal(3, 3, 2), np.int64([[0, 2], [2, 2]])]),
    Node("LogCumSumExp", [normal(2, 3)], {"axis": 1}),
    Node("Mod", [4 * normal(5), 1 + normal(5) ** 2]),
    Node("SpaceToDepth", [normal(1, 2, 2, 4)], {"blocksize": 2, "mode": "CRD"}),
]


def opset_of(model):
    return {each.domain: each.version for each in model.opset_import}[""]


@pytest.mark.parametrize("node", CHANGED_AT_29, ids=str)
def test_what_onnx_runtime_cannot_load_is_written_at_the_base_opset(node):
    node.opset = 29
    model, feeds = node.model()
    written = export(og.load(model).outputs.values())
    assert opset_of(written) == 18
    expected = ReferenceEvaluator(model).run(None, feeds)
    for actual, value in zip(run_model(written, feeds), expected, strict=True):
        assert_close(actual, value, 1e-4)
    # The derivatives of the operator are those of the plain file that has its values.
    slopes = []
    for g in map(og.load, (model, written)):
        xs = [x for x in g.inputs.values() if x.dtype.kind == "f"]
        slopes.append(run(og.grad([og.sin(y) for y in g.outputs.values()], xs), feeds))
    for actual, value in zip(*slopes, strict=True):
        assert_close(actual, value, 1e-4)


@pytest.mark.parametrize(
    ("opset", "options", "alpha", "beta"),
    [(28, "", 25 / 46, 21 / 46), (29, "", 0.54, 0.46), (29, ", alpha=0.7, beta=0.2", 0.7, 0.2)],
)
def test_the_coefficients_of_hammings_window(opset, options, alpha, beta):
    text = f"""g (float[8] x) => (float[8] y) <int64 n = {{8}}> {{
        window = HammingWindow<periodic=0{options}>(n)  y = Mul(x, window) }}"""
    g = og.load(parse(text, opset))
    expected = alpha - beta * np.cos(2 * np.pi * np.arange(8) / 7)
    assert_close(run(og.grad(g["y"], g["x"]), {"x": normal(8)}), np.float32(expected), 1e-5)


def test_a_normalisation_of_opset_29_gives_zeros_for_equal_elements():
    text = "g (float[2] x) => (float[2] y) { y = MeanVarianceNormalization<axes=[0]>(x) }"
    assert run(og.load(parse(text, 29))["y"], {"x": np.float32([3, 3])}).tolist() == [0, 0]


def test_every_importer_knows_the_attributes_of_the_newest_opset():
    for (domain, name), entry in IMPORTERS.items():
        if not domain and onnx.defs.has(name) and entry.attributes is not None:
            assert entry.attributes >= onnx.defs.get_schema(name, NEWEST_OPSET).attributes.keys()


def test_an_operator_that_changed_after_the_newest_known_opset_is_refused(monkeypatch):
    monkeypatch.setattr(nodes, "NEWEST_OPSET", 28)
    text = "g (float[2, 2] x) => (float[2, 2] y, float[2, 2] z) { y = Gemm(x, x)  z = Tanh(x) }"
    g = og.load(parse(text, 29))
    og.grad(g["z"], g["x"])
    with pytest.raises(og.NotDifferentiableError, match="opset 29 changed this operator"):
        og.grad(g["y"], g["x"])


# Each has x of [1, 2, 2, 2], with the opsets that it is tried at and the one that it needs.
LAYERS = {
    "y = Conv(x, w)": ((22, 29), 18),
    "y = HardSwish(x)": ((22, 28), 18),
    "y = ReduceLogSumExp(x)": ((28,), 18),
    'y = Pad<mode="wrap">(x, pads)': ((25,), 19),
    "y = Gelu(x)": ((24,), 20),
    "a = DequantizeLinear<output_dtype=0>(q, s)  y = Mul(x, a)": ((23, 28), 18),
    "y = RMSNormalization(x, w)": ((23,), 23),
    "y = Attention(x, x, x)": ((23,), 23),
    "y = CumProd(x, axis)": ((26,), 26),
}


def layer(body, opset):
    stored = """float[1, 2, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, uint8[2] q = {3, 5}, float s = {2},
        int64[8] pads = {0, 0, 0, 1, 0, 0, 0, 1}, int64 axis = {3}"""
    return og.load(
        parse(f"g (float[1, 2, 2, 2] x) => (float[a, b, c, d] y) <{stored}> {{ {body} }}", opset)
    )


@pytest.mark.parametrize(
    ("body", "opset"), [(body, opset) for body, (opsets, _) in LAYERS.items() for opset in opsets]
)
def test_a_new_model_shares_a_file_with_operators_that_later_opsets_lack(body, opset):
    g, feeds = layer(body, opset), {"x": normal(1, 2, 2, 2)}
    x, y = g["x"], g["y"]
    alone = export([y, og.grad(y, x)])
    assert opset_of(export([y])) == LAYERS[body][1]
    grid = np.float32([[[[-1, -1], [1, -1]], [[-1, 1], [1, 1]]]])
    sampled = og.op("GridSample", x, grid, mode="bilinear", align_corners=1)
    mixed = run([y, og.explain.smoothgrad(y, x, 1e-6, 2), sampled], feeds)
    for actual, expected in zip(mixed, [*run_model(alone, feeds), feeds["x"]], strict=True):
        assert_close(actual, expected, 1e-3, floor=1e-4)


def test_the_older_operator_is_decomposed_where_the_newer_cannot_be():
    g = og.Graph()
    x, grid = g.input("x", "float32", [1, 1, 2, 2]), np.zeros((1, 1, 1, 2), np.float32)
    bits = og.op("BitCast", x, to="int32")
    model = export([og.op("GridSample", x, grid, mode="bilinear"), bits])
    assert opset_of(model) == 26 and "GridSample" not in op_types(model)
    assert run_model(model, {"x": np.float32([[[[1, 2], [3, 6]]]])})[0].item() == 3
    with pytest.raises(og.Error, match="cannot write RandomNormalLike and BitCast in one file"):
        export([og.op("RandomNormalLike", x), bits])


def test_a_gemm_before_opset_29_takes_a_vector_as_a_row():
    text = """g (float[n, 3] x, float[3, 2] w) => (float[n, 2] y)
        { row = Squeeze(x)  y = Gemm(row, w) }"""
    for rows in (1, 2):
        verify(parse(text), {"x": normal(rows, 3), "w": normal(3, 2)}, 2)
