"""What batched=True proves, refuses and warns of, against the full Jacobian."""

import numpy as np
import onnx.parser
import pytest

import onnxgrad as og
from support.running import DATA, assert_close, run

pytestmark = pytest.mark.filterwarnings("error::onnxgrad.DerivativeWarning")
by_sizes = pytest.mark.parametrize("shape", [[4, 4], ["n", 4]], ids=["static", "dynamic"])

RNG = np.random.default_rng(0)
W, AT = RNG.normal(size=(4, 3)), RNG.normal(size=(4, 4))


def recurrence(x):
    state, rows = og.scan(lambda h, row: (og.tanh(h * row + row), h * h), og.sin(x[0]), x)
    return rows + state


def mapped(f, x, reverse=False):
    return og.scan(lambda _, row: (None, f(row)), None, x, reverse=reverse)[1]


def rows(x):
    return og.arange(x.shape[0])


def pooled(x):
    image = x.astype("float32").reshape(-1, 1, 2, 2)
    return og.op("MaxPool", og.sin(image), kernel_shape=[2, 1]).reshape(-1, 2).astype(x.dtype)


MIXING = {
    "mean": lambda x: x - x.mean(0),
    "attention": lambda x: og.softmax(x @ x.T) @ x,
    "flip": lambda x: x[::-1],
    "first_row": lambda x: x * x[0],
    "first_slice": lambda x: x * x[:1],
    "cumsum": lambda x: og.cumsum(x, 0),
    "pairs": lambda x: og.sum(x[:, None] * x[None], 2),
    "reshaped": lambda x: og.softmax(x.reshape(-1)).reshape(x.shape),
    "scan": recurrence,
    "running": lambda x: og.scan(lambda h, row: (h + row[0], h * row), og.zeros([], x.dtype), x)[1],
    "branch": lambda x: og.cond(x.sum() > 0, lambda: x, lambda: x * x.sum()),
    "scalar": lambda x: x.sum(),
    "lag": lambda x: x + og.sin(og.pad(x, [(1, 0), (0, 0)]))[:-1],
    "lead": lambda x: og.concatenate([x, np.ones((2, 4))])[2:],
    "roll": lambda x: og.concatenate([x[1:], x[:1]]),
    "window": lambda x: og.op("Conv", x.T[None], np.ones((4, 4, 3)), pads=[1, 1])[0].T,
    "sorted": lambda x: og.sort(x, 0),
    "loop_reads_the_first": lambda x: mapped(lambda row: row * x[0], x),
    "mean_after_counting": lambda x: x * og.mean(x[rows(x)], 0),
    "mean_after_a_map": lambda x: x * mapped(og.sin, x).mean(0),
    "mean_after_pooling": lambda x: pooled(x) - pooled(x).mean(0),
    "mean_after_doubling": lambda x: x * og.concatenate([x, x]).mean(0),
}


@pytest.mark.parametrize("function", [og.jacobian, og.hessian, og.laplacian])
@by_sizes
@pytest.mark.parametrize("name", MIXING)
def test_samples_that_mix_are_refused(name, shape, function):
    x = og.Graph().input("x", "float32", shape)
    with pytest.raises(og.Error, match="batched=True needs"):
        function(MIXING[name](x), x, batched=True)


def assert_is_the_diagonal(y, x, feeds, tolerance=1e-12):
    batched, full = run([og.jacobian(y, x, True), og.jacobian(y, x)], feeds)
    count = len(full)
    blocks = full.reshape(count, -1, count, feeds[x.name][0].size)
    assert_close(np.einsum("nanb->nab", blocks), batched.reshape(*blocks.shape[:2], -1), tolerance)
    assert not (blocks * (1 - np.eye(count))[:, None, :, None]).any()


INDEPENDENT = {
    "transposed": lambda x: (W.T @ og.sin(x).T).T,
    "merged": lambda x: og.softmax(x.reshape(-1, 2)).reshape(-1, 4),
    "split": lambda x: og.softmax(x.reshape(2, -1, 4)).reshape(x.shape),
    "label": lambda x: og.sin(x)[rows(x), og.argmax(x, 1)],
    "counted": lambda x: x[rows(x)] * x,
    "scattered": lambda x: og.index_put(x, [rows(x), og.argmax(x, 1)], x[:, 0], accumulate=True),
    "map": lambda x: mapped(og.softmax, x),
    "map_backwards": lambda x: mapped(og.softmax, x, reverse=True),
    "time": lambda x: recurrence(x.T).T,
    "padded": lambda x: og.sin(og.pad(x, [(2, 1), (0, 0)]))[2:-1],
    "doubled": lambda x: og.softmax(og.concatenate([x, 2 * x]))[x.shape[0] :],
    "with_other_points": lambda x: (og.concatenate([np.ones((3, 4)), x]) @ W)[3:],
    "in_two_parts": lambda x: og.concatenate([og.sin(x[:1]), og.softmax(x[1:])]),
    "flipped_twice": lambda x: og.sin(x[::-1])[::-1],
    "pointwise": lambda x: og.op("Conv", og.sin(x).T[None], np.ones((2, 4, 1)))[0].T,
    "pooled": pooled,
    "sorted": lambda x: og.sort(x, 1),
    "held_mean": lambda x: x * og.stop_gradient(x.mean(0)),
    "branch": lambda x: og.cond(x.sum() > 0, lambda: og.sin(x), lambda: og.cumsum(x, 1)),
}


@by_sizes
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_samples_are_proven_and_so_are_their_gradients(name, shape):
    x = og.Graph().input("x", "float64", shape)
    y = INDEPENDENT[name](x)
    assert_is_the_diagonal(y, x, {"x": AT}, 1e-6)
    # That gradient is put in place by an index that a loop computes.
    if name != "map_backwards":
        assert_is_the_diagonal(og.grad(og.sin(y), x), x, {"x": AT}, 1e-6)


def test_inputs_may_name_the_batch_differently():
    g = og.Graph()
    x, t = g.input("x", "float64", ["n", 2]), g.input("t", "float64", ["m", 2])
    for y in (og.tanh(og.concatenate([t, x], 1) @ W) * x[:, :1], og.sin(t * x)):
        for each in (y, og.grad(y, x), og.grad(y, t)):
            assert_is_the_diagonal(each, x, {"x": AT[:, :2], "t": AT[:, 2:]})


UNCLEAR = {
    "pairs": lambda x: x.reshape(-1, 2, 4) * x.reshape(-1, 2, 4).sum(1, keepdims=True),
    "computed_index": lambda x: x[(rows(x) + 1) % x.shape[0]],
    "sorted_and_back": lambda x: og.take_along_axis(
        og.sort(x, 0), og.argsort(og.argsort(x, 0), 0), 0
    ),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_cannot_be_proven_needs_the_users_word(name):
    x = og.Graph().input("x", "float32", ["n", 4])
    y = UNCLEAR[name](x).reshape(-1, 4)
    for derivative in (og.jacobian, og.hessian, og.laplacian):
        with pytest.raises(og.Error, match=r'cannot prove.*batched="assumed"'):
            derivative(y, x, batched=True)
        assert derivative(y, x, batched="assumed").shape[1] == 4


def parsed(signature, body, **ints):
    constants = ", ".join(
        f"int64[{len(v)}] {name} = {{{str(v)[1:-1]}}}" for name, v in ints.items()
    )
    text = f'<ir_version: 8, opset_import: ["": 17]> m {signature} <{constants}> {{ {body} }}'
    return og.load(onnx.parser.parse_model(text))


def test_the_node_is_named():
    signature = "(float[n,2] x, int64[n] i) => (float[n,2] y)"
    g = parsed(signature, "s = Sin(x)  [shuffle] y = Gather(s, i)", unused=[0])
    with pytest.raises(og.Error, match=r"Gather \(node 'shuffle'\) selects"):
        og.jacobian(g["y"], g["x"], batched=True)
    body = "f = Reshape(x, flat)  [pick] p = Gather(f, i)  y = Unsqueeze(p, flat)"
    g = parsed(signature.replace("[n,2] y", "[n,1] y"), body, flat=[-1])
    with pytest.raises(og.Error, match=r"cannot prove that Gather \(node 'pick'\)"):
        og.jacobian(g["y"], g["x"], batched=True)


@pytest.mark.parametrize("end", [10**9, 2**31 - 1, 2**63 - 1])
def test_the_idioms_of_tensorflow_are_proven(end):
    last_step = "p = Transpose<perm=[1,0,2]>(x)  h = Tanh(p)  c = Slice(h, s, e)  y = Squeeze(c, a)"
    column = "c = Slice(x, s, e)  h = Sin(c)  y = Mul(h, x)"
    dense = """shape = Shape(x)  narrow = Cast<to=6>(shape)  lead = Slice(narrow, s, e)
        wide = Cast<to=7>(lead)  f = Reshape(x, flat)  h = Softmax(f)
        back = Concat<axis=0>(wide, a)  y = Reshape(h, back)"""
    for body, rank, ints in (
        (last_step, "n,3", {"s": [-1], "e": [end], "a": [0]}),
        (column, "n,t,3", {"s": [0, 0, 0], "e": [end, end, 1]}),
        (dense, "n,t,3", {"s": [0], "e": [2], "a": [3], "flat": [-1, 3]}),
    ):
        g = parsed(f"(float[n,t,3] x) => (float[{rank}] y)", body, **ints)
        feeds = {"x": RNG.normal(size=(2, 4, 3)).astype("float32")}
        assert_is_the_diagonal(g["y"], g["x"], feeds, 1e-6)


@pytest.mark.parametrize("name", ["lstm", "pinn_mlp", "unet"])
def test_exported_models_are_proven(name):
    g = og.load(DATA / "models" / name / "model.onnx")
    y, x = next(iter(g.outputs.values())), next(iter(g.inputs.values()))
    assert og.jacobian(y, x, batched=True).shape[1:] == y.shape[1:] + x.shape[1:]


STEPS = [
    *(f for name, f in MIXING.items() if name not in ("scalar", "pairs", "mean_after_pooling")),
    *(INDEPENDENT[n] for n in ("merged", "split", "counted", "map_backwards", "time", "doubled")),
    lambda x: x.T.reshape(x.shape),
    lambda x: x.reshape(4, -1).T,
    lambda x: og.pad(x, [(0, 1), (0, 0)])[1:],
    lambda x: og.pad(x, [(1, 0), (0, 0)])[:-1],
    lambda x: og.pad(x[1:], [(1, 0), (0, 0)]),
    lambda x: og.repeat_interleave(x, 2, 0)[::2],
    lambda x: og.repeat_interleave(x, 2, 0)[: x.shape[0]],
    lambda x: og.concatenate([x, x])[1 : x.shape[0] + 1],
    lambda x: og.concatenate([x[::2], x[1::2]]),
    lambda x: mapped(lambda i: x[i - 1], rows(x)),
    lambda x: og.where(rows(x)[:, None] == 0, x[0], x),
    lambda x: x[:, ::-1],
    lambda x: x[::-1],
]


def test_no_random_program_that_mixes_passes_in_silence():
    rng, silent = np.random.default_rng(0), 0
    for _ in range(300):
        x = og.Graph().input("x", "float64", [(4, 6, "n")[rng.integers(3)], 4])
        values = [x]
        for choice in rng.integers(len(MIXING) - 5, len(STEPS), rng.integers(1, 4)):
            values.append(og.reshape(STEPS[choice](values[-1]), x.shape))
        y = values[-1] * values[rng.integers(len(values))] if rng.integers(2) else values[-1]
        y = og.grad(og.sin(y), x) if rng.integers(3) == 0 else y
        try:
            og.jacobian(y, x, batched=True)
        except (og.Error, og.DerivativeWarning):
            continue
        silent += 1
        assert_is_the_diagonal(y, x, {"x": rng.normal(size=(4 if x.shape[0] == 4 else 6, 4))})
    assert silent > 30
