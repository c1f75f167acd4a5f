"""Loops, small matrices and short sums beside their plain forms: CPU time on one thread.

Run `python benchmarks/small_steps.py PATTERN`. JAX is timed too if it is installed.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import importlib.util
import re
import sys
import time
from functools import partial

import numpy as np
import onnxruntime
from workload import TARGET

import onnxgrad as og

# Dormand and Prince's method of order 5, and the weights of its error estimate.
STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]


def runner(y, /, **feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = og.to_onnx({"result": y}, target=TARGET)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {each.name: feeds[each.name] for each in session.get_inputs()}
    return lambda: session.run(None, feeds)[0]


def milliseconds(runs):
    """The best of 9 turns for each, taken in rotation."""
    times = {name: [] for name in runs}
    for _ in range(9):
        for name, run in runs.items():
            start, calls = time.process_time(), 0
            while time.process_time() - start < 0.01:
                run()
                calls += 1
            times[name].append((time.process_time() - start) / calls)
    return {name: 1000 * min(each) for name, each in times.items()}


def kepler():
    def residual(x, m):
        return x - 0.6 * og.sin(x) - m

    def newton(x, m):
        return x - residual(x, m) / (1 - 0.6 * og.cos(x))

    def goes_on(x, m):
        return abs(residual(x, m)) > 1e-12

    ms = og.Graph().input("m", "float64", ["n"])
    mapped = og.vmap(lambda m: og.while_loop(partial(goes_on, m=m), partial(newton, m=m), m))(ms)
    by_hand = og.while_loop(
        lambda x: og.any(goes_on(x, ms)), lambda x: og.where(goes_on(x, ms), newton(x, ms), x), ms
    )
    m = np.linspace(0.1, 3, 2000)
    return {"onnxgrad": runner(mapped, m=m), "by hand": runner(by_hand, m=m)}


def branches():
    xs, x = og.Graph().input("x", "float64", ["n"]), np.sin(np.arange(10_000.0))
    mapped = og.vmap(lambda x: og.cond(x > 0, lambda: og.sqrt(x), lambda: x * x))(xs)
    by_hand = og.where(xs > 0, og.sqrt(xs), xs * xs)
    return {"onnxgrad": runner(mapped, x=x), "by hand": runner(by_hand, x=x)}


def pendulums():
    g = og.Graph()
    start, k = g.input("start", "float64", ["n"]), g.input("k", "float64", [])

    def step(angle, speed):
        speed = speed - 1e-3 * k * og.sin(angle)
        return [angle + 1e-3 * speed, speed]

    def with_tangents(angle, speed, turn, change):
        change = change - 1e-3 * (og.sin(angle) + k * og.cos(angle) * turn)
        return [*step(angle, speed), turn + 1e-3 * change, change]

    def last(function, count):
        initial = [start, *[og.zeros_like(start)] * (count - 1)]
        return og.scan(lambda state, _: (function(*state), None), initial, length=400)[0]

    feeds = {"start": np.linspace(0.1, 1, 5000), "k": np.array(2.0)}
    ours, by_hand = og.jvp(last(step, 2)[0], k, 1.0), last(with_tangents, 4)[2]
    return {"onnxgrad": runner(ours, **feeds), "by hand": runner(by_hand, **feeds)}


def predators(p, y):
    """The populations after 10 years, by adaptive steps."""

    def rate(y):
        return og.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])

    def combined(weights, ks):
        return sum(w * k for w, k in zip(weights, ks, strict=True) if w)

    def step(state):
        t, h, y, k = state
        h, ks = og.minimum(h, 10 - t), [k]
        for weights in STAGES:
            ks.append(rate(proposed := y + h * combined(weights, ks)))
        error = og.sqrt(og.mean((h * combined(ERROR, ks) / (1e-8 + 1e-8 * abs(y))) ** 2))
        next_h = og.stop_gradient(h * og.clip(0.9 * error**-0.2, 0.2, 5))
        t, y, k = (og.where(error <= 1, *pair) for pair in ((t + h, t), (proposed, y), (ks[-1], k)))
        return t, next_h, y, k

    t, h = (og.constant(value, "float64") for value in (0, 0.01))
    return og.while_loop(lambda state: state[0] < 10, step, (t, h, y, rate(y)))[2]


def solver(items):
    g = og.Graph()
    p, ys = g.input("p", "float64", [4]), g.input("y", "float64", ["n", 2])
    feeds = {"p": np.array([1.5, 1, 3, 1]), "y": np.linspace([1, 1], [2, 1.5], items)}

    def gradient(y):
        return og.grad(predators(p, y), p)

    if items > 1:
        alone = og.scan(lambda _, y: (None, gradient(y)), None, ys)[1]
        return {
            "onnxgrad": runner(og.vmap(gradient)(ys), **feeds),
            "one by one": runner(alone, **feeds),
        }
    loops = [n for n in og.to_onnx({"d": gradient(ys[0])}).graph.node if n.op_type == "Loop"]
    print("Nodes in a step of each loop:", *(len(n.attribute[0].g.node) for n in loops))
    return {"onnxgrad": runner(gradient(ys[0]), **feeds)}


def matrices(name, n):
    a = np.eye(n) + 0.2 * np.random.default_rng(0).normal(size=(10_000, n, n))
    feeds = {"a": a @ a.mT + np.eye(n) if name == "cholesky" else a}
    feeds |= {"b": a[..., :1] ** 2} if name == "solve" else {}
    g = og.Graph()
    inputs = (g.input(key, "float64", ["n", *value.shape[1:]]) for key, value in feeds.items())
    runs = {
        "onnxgrad": runner(getattr(og.linalg, name)(*inputs), **feeds),
        "NumPy": partial(getattr(np.linalg, name), *feeds.values()),
    }
    if importlib.util.find_spec("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)
        compiled = jax.jit(getattr(jax.numpy.linalg, name))
        arrays = list(map(jax.numpy.asarray, feeds.values()))
        runs["JAX"] = lambda: compiled(*arrays).block_until_ready()
    return runs


def dots(form):
    g = og.Graph()
    a, b = (g.input(name, "float32", ["z", 16, 3]) for name in "ab")
    scale = og.sum(a, -1, keepdims=True)
    forms = {
        "einsum": og.einsum("zui,zui->zu", a, b),
        "matmul": (a[..., None, :] @ b[..., None])[..., 0, 0],
        "gradient": og.grad(og.einsum("zui,zuj->zuij", a, scale), scale, b[..., None])[..., 0],
    }
    feeds = dict(zip("ab", np.random.default_rng(0).random((2, 1500, 16, 3), "f"), strict=True))
    return {"onnxgrad": runner(forms[form], **feeds), "sum": runner(og.sum(a * b, -1), **feeds)}


ROWS = {
    "`vmap` of Newton's method, 2000 items": kepler,
    "`vmap` of `cond`, 10,000 items": branches,
    "`jvp` through 400 steps of 5000 pendulums": pendulums,
    "Gradient of a Dormand-Prince solver": partial(solver, 1),
    "`vmap` of that Dormand-Prince gradient, 64 items": partial(solver, 64),
    **{
        f"`{name}` of 10,000 matrices, {n} x {n}": partial(matrices, name, n)
        for n in (3, 6)
        for name in ("inv", "solve", "det", "cholesky")
    },
    **{
        f"24,000 dots of 3: {form}": partial(dots, form)
        for form in ("einsum", "matmul", "gradient")
    },
}

if __name__ == "__main__":
    print("| Work | ms | Beside it, ms |\n|---|---|---|")
    for title, make in ROWS.items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", title):
            runs = make()
            for run in runs.values():
                np.testing.assert_allclose(runs["onnxgrad"](), run(), 1e-5, 1e-9)
            times = milliseconds(runs)
            ours = times.pop("onnxgrad")
            others = ", ".join(f"{name} {ms:.3g}" for name, ms in times.items())
            print(f"| {title} | {ours:.3g} | {others} |", flush=True)
