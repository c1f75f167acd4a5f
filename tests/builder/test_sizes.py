"""Symbolic sizes against Python's ints, and slices against NumPy's, on seeded random input."""

import itertools
import operator
import random

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.builder.ir import sizes
from onnxgrad.builder.ir.walk import ancestors
from support.running import export, plain_session, run, run_session

OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (sizes.maximum, max),
    (sizes.minimum, min),
]
POINTS = list(itertools.product([0, 1, 2, 3, 7, 12], [0, 1, 2, 5], [-6, -1, 0, 1, 4]))


def symbols():
    """Two sizes, and an integer of either sign."""
    g = og.Graph()
    x, k = g.input("x", "float32", ["n", "m"]), g.input("k", "int64", [])
    return [*x.shape, og.builder.ir.values.elements(k)[0]]


def expression(rng, leaves, depth):
    """A size, and its value at each of POINTS."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.4:
            number = rng.randint(-3, 5)
            return number, [number] * len(POINTS)
        i = rng.randrange(len(leaves))
        return leaves[i], [point[i] for point in POINTS]
    (a, left), (b, right) = (expression(rng, leaves, depth - 1) for _ in range(2))
    symbolic, plain = rng.choice(OPERATIONS)
    if plain in (operator.floordiv, operator.mod) and 0 in right:
        b, right = sizes.maximum(b, 1), [max(value, 1) for value in right]
    return symbolic(a, b), list(map(plain, left, right))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_bounds_and_proofs(seed):
    rng, leaves = random.Random(seed), symbols()
    for _ in range(150):
        (a, left), (b, right) = (expression(rng, leaves, rng.randint(1, 3)) for _ in range(2))
        for i in rng.sample(range(len(POINTS)), 8):
            point = {leaf.atom: value for leaf, value in zip(leaves, POINTS[i], strict=True)}
            assert sizes.replace_atoms([a], point) == (left[i],), a
        low, high = sizes.bounds(a)
        assert low <= min(left) and max(left) <= high, a
        is_same = sizes.terms_of(a) == sizes.terms_of(b)
        claims = [(is_same, operator.eq), (sizes.at_least(a, b), operator.ge)]
        for proven, relation in [*claims, (sizes.differ(a, b), operator.ne)]:
            assert not proven or all(map(relation, left, right)), (a, b)


def test_exported_arithmetic(provider):
    rng, leaves = random.Random(0), symbols()
    built = [expression(rng, leaves, 3) for _ in range(80)]
    built = [(size, values) for size, values in built if not isinstance(size, int)]
    session = plain_session(export([og.astype(size, "int64") for size, _ in built]), provider)
    for i, (n, m, k) in enumerate(POINTS):
        actual = run_session(session, {"x": np.zeros((n, m), np.float32), "k": k})
        assert actual == [values[i] for _, values in built]


def test_equal_expressions_are_proven_equal():
    n, m, _ = symbols()
    assert (n + m) * (n - m) == n * n - m * m
    assert 6 * n * m // (2 * m) == 3 * n
    assert (4 * n + 1) % 2 == 1
    assert np.int64(2) * n == n * np.int32(2) == n + n
    assert n != m


def random_slice(rng):
    start, stop = (rng.choice([None, None, *range(-7, 8), 2**63 - 1, -(2**63)]) for _ in range(2))
    return slice(start, stop, rng.choice([None, None, 1, 2, 3, -1, -2, -4]))


def scattered(length, keys):
    """The gradient of sum(x[keys] ** 2) / 2 at x = 1, 2, ..."""
    x = picked = np.arange(1, length + 1, dtype=np.float32)
    for key in keys:
        picked = picked[key]
    return picked, np.where(np.isin(x, picked), x, 0)


@pytest.mark.parametrize("declared", ["n", 0, 1, 6])
def test_chains_of_slices(declared, provider):
    rng, x = random.Random(str(declared)), og.Graph().input("x", "float32", [declared])
    chains = [[random_slice(rng) for _ in range(rng.randint(1, 3))] for _ in range(30)]
    outputs = []
    for keys in chains:
        y = x
        for key in keys:
            y = y[key]
        outputs += [y, og.grad(y, x, y)]
    session = plain_session(export(outputs), provider)
    for length in range(10) if declared == "n" else [declared]:
        actual = run_session(session, {"x": np.arange(1, length + 1, dtype=np.float32)})
        for i, keys in enumerate(chains):
            for a, b in zip(actual[2 * i : 2 * i + 2], scattered(length, keys), strict=True):
                np.testing.assert_array_equal(a, b, strict=True, err_msg=f"{length}: {keys}")


@pytest.mark.parametrize("step", [1, 2, -1, -3, "fed"])
@pytest.mark.parametrize("form", ["python", "onnx"])
def test_bounds_fed_at_run_time(form, step, provider):
    g = og.Graph()
    x = g.input("x", "float32", ["n"])
    start, stop, fed = (g.input(name, "int64", [1]) for name in ("start", "stop", "step"))
    if form == "python":
        y = x[start : stop : fed if step == "fed" else step]
    else:
        y = og.op("Slice", x, start, stop, [0], fed if step == "fed" else [step])
    session = plain_session(export([y, og.grad(y, x, y)]), provider)
    bounds = [-(2**63), -6, -1, 0, 3, 2**63 - 1]
    steps = [-2, -1, 1, 3] if step == "fed" else [step]
    for length, a, b, c in itertools.product([0, 1, 4], bounds, bounds, steps):
        feeds = {"start": [a], "stop": [b], "step": [c]}
        actual = run_session(session, {"x": np.arange(1, length + 1, dtype=np.float32), **feeds})
        # The kernel moves a start before the first element onto it, and reads the largest stop as
        # the end in either direction.
        in_kernel = slice(max(a, -length), None if b == 2**63 - 1 else b, c)
        key = in_kernel if form == "onnx" else slice(a, b, c)
        for each, expected in zip(actual, scattered(length, [key]), strict=True):
            np.testing.assert_array_equal(each, expected, err_msg=f"{length}: {key}")


def test_many_distinct_sizes_are_split_again_in_short_sums():
    g = og.Graph()
    xs = [g.input(f"x{i}", "float64", [f"n{i}"]) for i in range(300)]
    slopes = og.grad(og.concatenate(xs) ** 2, xs)
    sums = [node.attrs["sizes"][0] for node in ancestors(slopes) if "sizes" in node.attrs]
    # One sum for each start would have 45,000 terms.
    assert sum(len(sizes.terms_of(size)) for size in sums) < 10_000
    feeds = {x.name: np.arange(i % 3) + float(i) for i, x in enumerate(xs)}
    for slope, x in zip(run(slopes, feeds), feeds.values(), strict=True):
        np.testing.assert_array_equal(slope, 2 * x)
