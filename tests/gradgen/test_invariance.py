"""An edit that changes no mathematics changes no result.

The random programs and the cases of the spelled-out functions, the tails and the masks run again
after each edit, against the same independent references.
"""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.gradgen import derivatives
from support import masks, spellings, taylor
from support.edits import EDITS, stripped
from support.programs import Program
from support.running import assert_close, export, run

pytestmark = pytest.mark.filterwarnings("ignore:y does not depend")

SHORT, LONG, BLOCK = 24, 5_000, 250
ONCE_FAILED = [2182]


def seeds(edit):
    return range(3 if edit in EDITS[:2] else 1)


def compare(seed):
    program = Program(seed, EDITS[seed % len(EDITS)], stripped)
    story = "\n".join([f"seed {seed}", *program.story])
    actual = run(program.y, program.feeds)
    np.testing.assert_allclose(
        actual, program.expected, 0, program.tolerance, equal_nan=False, err_msg=story
    )


@pytest.mark.parametrize("seed", [*range(SHORT), *ONCE_FAILED])
def test_an_edited_program(seed):
    compare(seed)


@pytest.mark.differential
@pytest.mark.parametrize("first", range(0, LONG, BLOCK))
def test_a_block_of_edited_programs(first):
    for seed in range(first, first + BLOCK):
        compare(seed)


@pytest.mark.parametrize("name", spellings.SPELLINGS)
def test_a_spelled_out_function(name):
    nodes, function, points = spellings.SPELLINGS[name]
    feeds = dict(zip("ab", np.float32(points).T.copy(), strict=True))
    series = [function(*taylor.Space(2, 2).variables(point)) for point in np.float32(points)]
    first = taylor.stack(series[0], series, ()).derivative(0)
    g = og.load(spellings.model_of(nodes))
    a, b = g["a"], g["b"]
    edited = {(e.__name__, s): e(g["y"], [a, b], s) for e in EDITS for s in seeds(e)}
    found = [og.grad(y, a) for y in edited.values()]
    results = run([*found, *(og.grad(each, b) for each in found)], feeds)
    for i, edit in enumerate(edited):
        np.testing.assert_allclose(results[i], first.value, 1e-4, 1e-6, err_msg=str(edit))
        second = results[len(found) + i]
        np.testing.assert_allclose(second, first.derivative(1).value, 1e-4, 1e-6, err_msg=str(edit))


@pytest.mark.parametrize("name", spellings.TAILS)
def test_a_tail(name):
    function, reference, points = spellings.TAILS[name]
    series = taylor.Space(1, 1).constant(np.float32(points))
    series.coefficients[:, 1] = 1
    x = og.Graph().input("x", "float32", ["n"])
    y = function(x)
    found = {(e.__name__, s): og.grad(e(y, [x], s), x) for e in EDITS for s in seeds(e)}
    for edit, actual in zip(found, run(found.values(), {"x": np.float32(points)}), strict=True):
        wanted = reference(series).coefficients[:, 1]
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-37, err_msg=str(edit))


@pytest.mark.parametrize(("between", "reader"), masks.PAIRS)
def test_a_discarded_row(between, reader):
    (y, reference), x, w = masks.functions(between, reader)
    found = [og.grad(edit(y, [x, w], 1), w) for edit in EDITS]
    masks.assert_equal([found, [og.grad(reference, w)] * len(found)])


def test_a_stored_exponent_spoils_no_second_derivative():
    g = og.Graph()
    x, w = g.input("x", "float64", ["n", 2]), g.weight("w", np.array([[1, 2], [-1, 0.5]]))
    y = og.tanh(og.tanh(x ** g.weight("root", np.float64(0.5)) @ w) @ w)
    rows = np.array([[1.0, 2], [-1, 0]])
    alone, second = (og.grad(og.grad(each, w) ** 2, w) for each in (y, y[:1]))
    assert_close(run(second, {"x": rows}), run(alone, {"x": rows[:1]}), 1e-12)


def test_a_scalar_that_is_trained_is_not_taken_at_its_stored_value():
    g = og.Graph()
    x, p, w = (
        g.input("x", "float32", [2]),
        g.weight("p", np.float32(2)),
        g.weight("w", np.float32(1)),
    )
    _, dw = og.grad(og.relu(x * w) ** p, [p, w])
    session = og.Session(export([dw], [x, p]))
    assert session.run({"x": [-1, 4], "p": 0.5})["result0"] == 1


@pytest.mark.parametrize("detached", [False, True])
def test_unrolled_descent_counts_its_true_order(detached):
    start = x = og.Graph().input("x", "float64", [2])
    for _ in range(20):
        x = og.stop_gradient(x) if detached else x
        x = x - 0.1 * og.grad(x * x, x)
    end, slope = run([x, og.grad(x, start)], {"x": np.array([1.0, 2])})
    assert_close(end, np.array([1, 2]) * 0.8**20, 1e-12)
    assert_close(slope, np.full(2, 0 if detached else 0.8**20), 1e-12)


def test_a_graph_that_has_grown_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(derivatives, "MAX_NODES", 500)
    x = og.Graph().input("x", "float32", [])
    y = og.tanh(og.tanh(x) * x)
    with pytest.raises(og.Error, match=r"by [\d,]+ nodes, and a derivative takes at most 500"):
        for _ in range(8):
            y = og.grad(y, x)
