"""Jacobians, Hessians and Laplacians, against finite differences and closed forms."""

import numpy as np
import onnx
import pytest

import onnxgrad as og
from support.running import (
    DATA,
    assert_close,
    assert_close_overall,
    export,
    op_types,
    plain_session,
    run,
    run_session,
)

RNG = np.random.default_rng(0)
W, KERNEL, IMAGE = RNG.normal(size=(4, 3)), RNG.normal(size=(4, 1, 2)), RNG.normal(size=(2, 8, 5))
INDEX = np.array([[0, 1], [1, -1], [0, 1]])


def recurrence(x):
    state, rows = og.scan(lambda h, row: (og.tanh(h * row + row), h * h), og.sin(x[0]), x)
    return rows + state


def grouped_conv(x, w):
    return og.op("Conv", x, w, group=2, strides=[2], pads=[1, 0])


# Each takes a matrix of two or more rows and four columns.
FUNCTIONS = {
    "mlp": lambda x: og.tanh(x @ W) @ W.T,
    "scalar": lambda x: og.sum(og.sin(x) * x) ** 2,
    "quotient": lambda x: x / og.sum(x * x + 1, 0),
    "softmax": lambda x: og.softmax(x * x, 0),
    "layer_norm": lambda x: og.layer_norm(x),
    "gram": lambda x: x @ x.T,
    "left_product": lambda x: og.sin(W.T @ x.T),
    "slices": lambda x: og.sin(
        og.concatenate([x[::-1, 1::2], og.ones_like(x), og.pad(x, [(0, 0), (1, 2)])], 1)
    ),
    "cumsum": lambda x: og.sin(og.cumsum(x, 1)),
    "product": lambda x: og.prod(x, 0),
    "gather_nd": lambda x: og.sin(og.gather_nd(x, INDEX)),
    "scatter": lambda x: og.sin(og.scatter_nd_add(x, INDEX, x[0, :3])),
    "take": lambda x: og.sin(og.repeat_interleave(x, np.array([2, 0, 1, 1]), 1)),
    "sort": lambda x: og.sin(og.sort(x, 0)),
    "where": lambda x: og.where(x > 0, og.sqrt(x), x**3) + og.relu(x) * og.max(x),
    "det": lambda x: og.det(og.astype(x[:2, :2], "float32")),
    "conv_image": lambda x: og.sin(grouped_conv(og.stack([x[:2], x[-2:]]), KERNEL)),
    "conv_kernel": lambda x: og.sin(
        grouped_conv(IMAGE, og.stack([x[:2], x[-2:]], -1).reshape(2, 4, 2))
    ),
    "conv_both": lambda x: grouped_conv(og.stack([x[:2], x[-2:]]), x[:2].reshape(4, 1, 2)),
    "scan": recurrence,
    "cond": lambda x: og.cond(x.sum() > 0, lambda: og.sin(x) * x[0], lambda: x * x * x),
    "while": lambda x: og.while_loop(lambda h: og.sum(h * h) < 400, lambda h: 2 * h + og.sin(x), x),
}  # fmt: skip


def differences(y, x, at, step):
    """The Jacobian of the exported y, by central differences."""
    session = plain_session(export([y]))
    columns = []
    for unit in np.eye(at.size).reshape(at.size, *at.shape):
        high, low = (run_session(session, {x.name: at + s * step * unit})[0] for s in (1, -1))
        columns.append((np.float64(high) - low) / (2 * step))
    return np.stack(columns, -1).reshape(columns[0].shape + at.shape)


@pytest.mark.parametrize("shape", [[3, 4], ["n", 4]], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matrices_match_differences(name, shape, provider):
    x = og.Graph().input("x", "float64", shape)
    y, at = FUNCTIONS[name](x), np.random.default_rng(1).normal(size=(3, 4))
    step, tolerance = (1e-2, 1e-4) if name == "det" else (1e-6, 1e-7)
    first = og.jacobian(y, x)
    jacobians = [
        og.jacobian(y, x, mode=m, chunk_size=c) for m in ("forward", "reverse") for c in (None, 5)
    ]
    hessians = [og.hessian(y, x), og.hessian(y, x, mode="reverse"), og.hessian(y, x, chunk_size=5)]
    *results, laplacian = run([*jacobians, *hessians, og.laplacian(y, x)], {"x": at}, provider)
    expected = differences(y, x, at, step), differences(first, x, at, step)
    for result, reference in zip(results, [expected[0]] * 4 + [expected[1]] * 3, strict=True):
        assert_close_overall(result, reference, tolerance)
    trace = np.einsum("...ijij->...", expected[1])
    np.testing.assert_allclose(laplacian, trace, atol=12 * tolerance * np.abs(expected[1]).max())


def mlp(x):
    return og.tanh(og.softmax(x @ W) @ W.T)[:, :2]


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_batched_is_the_diagonal_of_the_full_matrix(rows, chunk_size, provider):
    x = og.Graph().input("x", "float64", ["n", 4])
    y, feeds = mlp(x), {"x": RNG.normal(size=(rows, 4))}
    full = [og.jacobian(y, x, chunk_size=chunk_size), og.hessian(y, x), og.laplacian(y, x)]
    jacobian, hessian, laplacian = run(full, feeds, provider)
    assert jacobian.shape == (rows, 2, rows, 4)
    for mode in ("forward", "reverse"):
        options = {"batched": True, "mode": mode, "chunk_size": chunk_size}
        first, second = run(
            [og.jacobian(y, x, **options), og.hessian(y, x, **options)], feeds, provider
        )
        assert_close(first, np.einsum("nanb->nab", jacobian), 1e-12)
        assert_close(second, np.einsum("nanbnc->nabc", hessian), 1e-12)
    assert_close(run(og.laplacian(y, x, batched=True), feeds, provider), laplacian, 1e-12)


def sizes_in(model):
    infos = [*model.graph.value_info, *model.graph.output]
    return [[d.dim_value or d.dim_param for d in i.type.tensor_type.shape.dim] for i in infos]


def test_batched_work_is_linear_in_the_batch_and_runs_the_forward_pass_once():
    x = og.Graph().input("x", "float32", [1000, 4])
    for function in (og.jacobian, og.hessian, og.laplacian):
        model = export([function(mlp(x), x, batched=True)])
        assert max(np.prod(shape) for shape in sizes_in(model)) <= 1000 * 4 * 4 * 2
        assert [op_types(model).count(op) for op in ("Tanh", "Softmax", "Loop")] == [1, 1, 0]


def test_the_laplacian_forms_no_hessian():
    x = og.Graph().input("x", "float32", [7, 50])
    y = og.tanh(og.tanh(x @ RNG.normal(size=(50, 3))) @ W.T)
    model = export([og.laplacian(y, x, batched=True)])
    assert max(np.prod(shape) for shape in sizes_in(model)) < 7 * 50 * 50


def test_results_differentiate_again_also_from_the_file(provider):
    g = og.Graph()
    x, w = g.input("x", "float64", ["n", 2]), g.weight("w", np.array([0.5, -2.0]))
    y, at = og.sin(x @ w), RNG.normal(size=(5, 2))
    weights = np.array([0.5, -2.0])
    angle, square = at @ weights, weights @ weights
    expected = -2 * weights * np.sin(angle).sum() - square * np.cos(angle) @ at
    trace = og.trace(og.hessian(y, x, batched=True, chunk_size=1), 1, 2)
    for laplacian in (og.laplacian(y, x, batched=True), trace):
        loaded = og.load(og.to_onnx({"laplacian": laplacian}))
        for gradient in (og.grad(laplacian, w), og.grad(loaded["laplacian"], loaded["w"])):
            assert_close(run(gradient, {"x": at}, provider), expected, 1e-12)


def test_the_hessian_of_the_potential_serves_any_number_of_atoms(provider):
    g = og.load(DATA / "models/mlip/model.onnx")
    model = export([og.hessian(g["energy"], g["pos"])])
    assert "Loop" not in op_types(model)
    onnx.checker.check_model(model, full_check=True)
    for size in ("ref0.npz", "ref1.npz"):
        reference = np.load(DATA / "models/mlip" / size)
        feeds = {name: reference[f"in/{name}"] for name in g.inputs}
        (hessian,) = run_session(plain_session(model, provider), feeds)
        product = np.tensordot(hessian, reference["dir/pos"], 2)
        assert_close(
            np.tensordot(reference["seed"], product, reference["seed"].ndim),
            reference["hvp/pos"],
            2e-4,
        )


def test_lists_constants_and_bad_options():
    g = og.Graph()
    a, b = g.input("a", "float16", ["n"]), g.input("b", "float16", [])
    by_a, by_b = og.jacobian(a * a, [a, b])
    first, second = run([by_a, by_b], {"a": np.float16([1, 2]), "b": np.float16(3)})
    assert first.dtype == np.float16
    assert (first.tolist(), second.tolist()) == ([[2, 0], [0, 4]], [0, 0])
    with pytest.raises(og.Error, match="no mode 'backward'"):
        og.jacobian(a, a, mode="backward")
    with pytest.raises(og.Error, match="chunk_size"):
        og.hessian(a, a, chunk_size=0)


@pytest.mark.parametrize("function", [og.jacobian, og.hessian])
def test_the_mode_is_chosen_where_equal_sizes_would_not_fit(function):
    g = og.Graph()
    a, b = g.input("a", "float64", ["n"]), g.input("b", "float64", ["m"])
    feeds = {"a": np.array([1.0, 2, 4]), "b": np.array([1.0, 2])}
    broadcast, divided = og.sin(a[1:] - a[:-1]) * b, og.sin(a[: a.size // (a.size - b.size)])
    for y in (broadcast, divided):
        chosen, stated = run([function(y, a), function(y, a, mode="reverse")], feeds)
        assert_close(chosen, stated, 1e-12)


def test_chunks_are_written_in_place_and_differentiate_from_the_file(provider):
    x = og.Graph().input("x", "float64", ["n"])
    model = export([og.jacobian(x**3, x, chunk_size=2)], target="cpu")
    # Loop would keep all chunks and then copy them.
    assert "Scan" in op_types(model) and "Loop" not in op_types(model)
    g, at = og.load(model), np.arange(1.0, 6)
    jacobian, slopes = run([g["result0"], og.grad(g["result0"], g["x"])], {"x": at}, provider)
    assert_close(jacobian, np.diag(3 * at**2), 1e-14)
    assert_close(slopes, 6 * at, 1e-14)
