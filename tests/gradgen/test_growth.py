"""Graphs, and the work of building them, grow no faster than the job."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, numpy_helper, parser

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.builder.ir.walk import ancestors


def node_count(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.type == AttributeProto.GRAPH)
    return len(graph.node) + sum(map(node_count, inner))


def run(outputs, **feeds):
    return og.Session(outputs, threads=1).run(feeds)


def test_appending_to_a_dynamic_axis():
    def appended(xp, h, steps):
        for _ in range(steps):
            h = xp.concatenate([h, xp.cos(h[-1:])])
        return h

    x = og.Graph().input("x", "float64", ["n"])
    few, many = (og.to_onnx({"h": appended(og, x, steps)}) for steps in (17, 68))
    assert node_count(many.graph) < 5 * node_count(few.graph)
    for start in np.zeros(0), np.array([0.5]), np.array([0.1, 0.2, 0.3]):
        np.testing.assert_allclose(run(many, x=start)["h"], appended(np, start, 68))
    expected = [appended(np, start + 1e-30j * unit, 20).sum().imag * 1e30 for unit in np.eye(3)]
    np.testing.assert_allclose(run({"d": og.grad(appended(og, x, 20), x)}, x=start)["d"], expected)


def test_calls_of_a_function_share_its_constants():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 18, "local": 1]>
    net (float[20] a, bool c) => (float[20] y) { b = local.step(a, c) y = local.step(b, c) }
    <domain: "local", opset_import: ["": 18]>
    step (a, c) => (b) {
        table = Constant <value = float[1] {0}> ()
        h = MatMul(a, table)
        b = If(c) <then_branch = t () => (float[20] p) <float[1] own = {0}> { p = MatMul(h, own) },
                   else_branch = e () => (float[20] q) { q = Neg(h) }>
    }""")
    table, own = np.random.default_rng(0).random((2, 20, 20), np.float32)
    constant, _, branch = model.functions[0].node
    constant.attribute[0].t.CopyFrom(numpy_helper.from_array(table))
    branch.attribute[0].g.initializer[0].CopyFrom(numpy_helper.from_array(own, "own"))
    y = og.load(model)["y"]
    constants = [node for node in P.with_bodies(ancestors([y])) if node.op is P.Constant]
    assert sum(node.outputs[0].shape == (20, 20) for node in constants) == 2
    expected = np.ones(20) @ table @ own @ table @ own
    np.testing.assert_allclose(run({"y": y}, a=np.ones(20), c=True)["y"], expected, 1e-5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_one_pass_serves_the_jacobians_of_all_weights(mode):
    def nodes(layers):
        g = og.Graph()
        h = g.input("x", "float32", ["n", 2])
        weights = [g.weight(f"w{i}", np.eye(2, dtype=np.float32)) for i in range(layers)]
        for w in weights:
            h = og.tanh(h @ w)
        blocks = og.jacobian(h, weights, mode=mode)
        return node_count(og.to_onnx({f"j{i}": j for i, j in enumerate(blocks)}).graph)

    assert nodes(20) < 5 * nodes(5)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_blocks_of_a_jacobian(mode, chunk_size):
    g = og.Graph()
    a, b = g.input("a", "float64", ["n"]), g.input("b", "float64", [])
    root = og.sqrt(a)
    blocks = og.jacobian([root * b, b**2], [a, b, root, b], mode=mode, chunk_size=chunk_size)
    named = {f"{i}{j}": each for i, row in enumerate(blocks) for j, each in enumerate(row)}
    found = run(named, a=[0, 1, 4], b=3)
    first = [np.diag([np.inf, 1.5, 0.75]), [0, 1, 2], 3 * np.eye(3), [0, 1, 2]]
    for name, expected in zip(named, [*first, np.zeros(3), 6, np.zeros(3), 6], strict=True):
        np.testing.assert_allclose(found[name], expected)
        assert found[name].shape == np.shape(expected)


def test_logarithm_of_a_product_of_shifted_exponentials():
    x = og.Graph().input("x", "float64", ["n"])
    a = product = og.exp(x)
    for k in range(1, 8):
        product = product * (a + k)
    model = og.to_onnx({"d": og.grad(og.log(product), x)})
    assert node_count(model.graph) < 72
    middle = sum(1 / (1 + k) for k in range(8))
    np.testing.assert_allclose(run(model, x=[-1000, 0, 1000])["d"], [1, middle, 8])


def test_nested_loops_whose_state_grows_are_traced_a_few_times_each():
    traces = []

    def nest(level, h):
        if level == 0:
            traces.append(h)
            return og.concatenate([h, h[:1] ** 2])
        return og.while_loop(lambda s: og.sum(s) < 3, lambda s: nest(level - 1, s), h)

    h = nest(8, og.Graph().input("x", "float64", ["n"]))
    assert len(traces) == 9
    assert run({"h": h}, x=[1])["h"].tolist() == [1, 1, 1]


def test_a_saved_transform_of_dynamic_length_is_differentiated_as_a_whole():
    x = og.Graph().input("x", "float64", [2, "n", 1])
    y, counts = og.op("DFT", x) ** 2, []
    for _ in range(2):
        model = og.to_onnx({"d": og.grad(y, x)})
        counts.append(node_count(model.graph))
        g = og.load(model)
        x, y = g["x"], g["d"] ** 2
    assert counts[1] < 2.5 * counts[0]
    # By Parseval's theorem the first gradient is 2 n x.
    values = np.arange(6.0).reshape(2, 3, 1)
    np.testing.assert_allclose(run(model, x=values)["d"], 2 * 6**2 * values, atol=1e-8)


def test_a_loop_that_rejects_steps_guards_them_with_few_nodes():
    """A rejected step is NaN here. Its mask is one scalar, and no state needs to carry another."""

    def step(xp, p, y, i):
        z = y * (1 - 3 * (i % 2))
        for _ in range(3):
            z = xp.stack([xp.sqrt(z[0]) * p[0] + z[1], z[0] * z[1] * p[1]])
        return xp.where(i % 2 < 0.5, z, y)

    def total(p):
        y = np.array([0.5, 0.7])
        for i in range(4):
            y = step(np, p, y, i)
        return y.sum()

    p = og.Graph().input("p", "float64", [2])
    y, _ = og.scan(lambda y, i: (step(og, p, y, i), None), np.array([0.5, 0.7]), np.arange(4.0))
    model = og.to_onnx({"d": og.grad(y, p)}, target="cpu")
    backward = [node for node in model.graph.node if node.op_type == "Loop"][1].attribute[0].g
    assert all(each.type.tensor_type.elem_type != TensorProto.BOOL for each in backward.input[2:])
    expected = [total(0.6 + 1e-30j * unit).imag * 1e30 for unit in np.eye(2)]
    np.testing.assert_allclose(run(model, p=[0.6, 0.6])["d"], expected)


@pytest.mark.parametrize("rows", [8, "n"])
def test_the_gradients_of_slices_are_joined_and_not_padded(rows):
    def function(xp, x):
        a, b, c = x[:, :2], x[:, 3:5], x[:, 5:]
        return xp.sin(a * b).sum() + (x[:, :2] * c).sum() + (x[1:4] ** 2).sum() + x[2:].sum()

    x, values = og.Graph().input("x", "float64", [rows, 7]), np.sin(np.arange(56.0)).reshape(8, 7)
    model = og.to_onnx({"d": og.grad(function(og, x), x)})
    assert sum(node.op_type == "Pad" for node in model.graph.node) <= 2
    expected = [function(np, values + 1e-30j * u.reshape(8, 7)).imag * 1e30 for u in np.eye(56)]
    np.testing.assert_allclose(run(model, x=values)["d"].ravel(), expected)
