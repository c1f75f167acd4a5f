"""Derivatives of an ONNX model against finite differences of that model on ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import onnxgrad as og
from support.running import assert_close, export, plain_session, run_model, run_session

STEPS = {4: [3e-2, 1e-2, 3e-3, 1e-3, 3e-4], 8: [1e-3, 1e-4, 1e-5, 1e-6]}
# Of finite differences, and between two exact routes, as a share of the largest entry.
TOLERANCES = {4: (3e-3, 1e-4), 8: (1e-6, 1e-10)}


def node_model(op_type, inputs, outputs=1, opset=18, domain="", dynamic=False, fixed=(), **attrs):
    """A model of one node, and its feeds. `inputs` maps names to arrays; None skips an input.

    The names in `fixed` become initializers. With `dynamic`, every size has a symbol of its own.
    """
    given = {name: np.asarray(array) for name, array in inputs.items() if array is not None}
    feeds = {name: array for name, array in given.items() if name not in fixed}
    names = [f"y{i}" for i in range(outputs)]
    operands = [name if name in given else "" for name in inputs]
    graph = helper.make_graph(
        [helper.make_node(op_type, operands, names, domain=domain, **attrs)],
        op_type,
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}{i}" for i in range(array.ndim)] if dynamic else array.shape,
            )
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in names],
        [onnx.numpy_helper.from_array(given[name], name) for name in fixed if name in given],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def _differences(session, feeds, directions, step):
    def at(multiple):
        moved = {
            name: (feeds[name] + multiple * step * direction).astype(direction.dtype)
            for name, direction in directions.items()
        }
        return [np.asarray(y, np.float64) for y in run_session(session, {**feeds, **moved})]

    points = zip(at(1), at(-1), at(2), at(-2), strict=True)
    return [(8 * (a - b) - (c - d)) / (12 * step) for a, b, c, d in points]


def verify(model, feeds, order=3, wrt=None, provider="cpu", seed=0):
    """Check orders 1 to `order` in float32 or float64, each exported and loaded again.

    At each order the forward values must match the loaded model's, forward mode must match finite
    differences element by element, and reverse mode must be its transpose.
    """
    rng, feeds = np.random.default_rng(seed), dict(feeds)
    wrt = wrt or [name for name, array in feeds.items() if array.dtype.kind == "f"]
    width = min(feeds[name].dtype.itemsize for name in wrt)
    loose, tight = TOLERANCES[width]

    def random_like(array):
        return np.asarray(rng.standard_normal(array.shape), array.dtype)

    for level in range(1, order + 1):
        session = plain_session(model, provider)
        values = run_session(session, feeds)
        floats = [i for i, value in enumerate(values) if value.dtype.kind == "f"]
        g = og.load(model)
        outputs, xs = list(g.outputs.values()), [g[name] for name in wrt]
        ys = [outputs[i] for i in floats]
        directions = {name: random_like(feeds[name]) for name in wrt}
        seeds = [random_like(values[i]) for i in floats]
        tangents = [g.input_like(f"tangent{level}_{x.name}", x) for x in xs]
        cotangents = [g.input_like(f"seed{level}_{i}", y) for i, y in enumerate(ys)]
        feeds.update({t.name: directions[x.name] for t, x in zip(tangents, xs, strict=True)})
        feeds.update({ct.name: array for ct, array in zip(cotangents, seeds, strict=True)})

        both = export([*ys, *og.jvp(ys, xs, tangents), *og.grad(ys, xs, cotangents)])
        results = run_model(both, feeds, provider)
        forward, pushed = results[: len(ys)], results[len(ys) : 2 * len(ys)]
        ladder = [_differences(session, feeds, directions, step) for step in STEPS[width]]
        for i, value, tangent in zip(floats, forward, pushed, strict=True):
            assert_close(value, values[i], tight)
            # Each element may pick its step: a kink spoils the long ones, rounding the short ones.
            errors = np.fmin.reduce([np.abs(tangent - rung[i]) for rung in ladder])
            rounding = np.finfo(value.dtype).eps * np.abs(value).max(initial=0) / STEPS[width][0]
            allowed = loose * np.abs(tangent).max(initial=0) + 4 * rounding
            assert errors.max(initial=0) <= allowed, f"order {level}, output {i}: {errors.max()}"
        left = [np.float64(a) * b for a, b in zip(seeds, pushed, strict=True)]
        right = [
            np.float64(a) * b
            for a, b in zip(directions.values(), results[2 * len(ys) :], strict=True)
        ]
        scale = np.sqrt(sum(np.sum(each**2) for each in left + right))
        gap = sum(map(np.sum, left)) - sum(map(np.sum, right))
        assert abs(gap) <= 10 * tight * scale, f"order {level}: the two modes differ by {gap}"

        # A linear operator has no second derivative; sin makes the next order mean something.
        scales = [1 / max(float(np.abs(values[i]).max(initial=0)), 1) for i in floats]
        bent = [og.sin(y * scale) for y, scale in zip(ys, scales, strict=True)]
        model = export(og.grad(bent, xs, cotangents))
