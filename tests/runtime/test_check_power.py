"""A check finds a fault however little it counts beside the rest, and always ends."""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.gradgen import registry
from onnxgrad.runtime.check import point

UNITS = np.array([1e6, 300, 1e-5])
FEEDS = {"x": UNITS * np.random.default_rng(0).uniform(0.2, 1, (4, 3))}


def report_of(y, x, feeds):
    try:
        return og.check(y, x, feeds, order=1)
    except og.CheckError as error:
        return error.report


def assert_clean(report):
    assert (report.verdict, report.caveats) == ("right", ())


@pytest.mark.parametrize("lost", [0, 1, 2, None])
def test_a_lost_feature_is_caught_whatever_its_units(lost):
    x = og.Graph().input("x", "float64", [4, 3])
    scaled = og.where(np.arange(3) == lost, og.stop_gradient(x / UNITS), x / UNITS)
    report = report_of(og.sin(scaled).sum(1), x, FEEDS)
    assert (report.verdict, report.caveats) == ("right" if lost is None else "wrong", ())


def test_the_input_at_fault_is_named():
    g = og.Graph()
    a, b = g.input("a", "float32", [3]), g.input("b", "float32", [3])
    y = 1e9 * og.sin(a) + og.stop_gradient(b)
    assert "moves only 'b'" in str(report_of(y, [a, b], {"a": [1, 2, 3], "b": [1, 2, 3]}))


def test_a_small_result_is_judged_in_its_own_units():
    x = og.Graph().input("x", "float64", [3])
    y = og.stack([1e9 * og.sin(x), og.stop_gradient(x)])
    assert report_of(y, x, {"x": [1, 2, 3]}).verdict == "wrong"


@pytest.mark.parametrize(
    ("table", "op", "term"),
    [
        (registry.JVP, P.Cos, og.cos),
        (registry.TRANSPOSE, P.CumSum, lambda x: og.cumsum(x, 0)),
    ],
)
def test_a_wrong_sign_in_a_small_term_of_the_same_input_is_caught(monkeypatch, table, op, term):
    x, feeds = og.Graph().input("x", "float32", [3]), {"x": [1, 2, 3]}
    y = og.exp(x) + 1e-14 * term(x)
    assert_clean(report_of(y, x, feeds))
    rule = table[op]
    monkeypatch.setitem(table, op, lambda *args: [-each for each in rule(*args)])
    assert report_of(y, x, feeds).verdict == "wrong"


def test_a_small_term_that_is_right_only_together_with_the_rest_passes():
    x = og.Graph().input("x", "float64", [3])
    largest = og.stop_gradient(x.max())
    assert_clean(report_of(largest + og.log(og.exp(x - largest).sum()), x, {"x": [900, 899, 898]}))


def test_an_input_that_cannot_be_measured_is_in_the_first_line():
    g = og.Graph()
    a, b = g.input("a", "float64", [2]), g.input("b", "float64", [2])
    report = report_of(og.sin(a) * og.exp(1e-20 * b), [a, b], {"a": [1, 2], "b": [1, 2]})
    assert report.passed and "with respect to 'b'" in report.caveats[0]


def newton(a, tolerance=1e-12):
    return og.while_loop(lambda r: abs(r * r - a) > tolerance, lambda r: (r + a / r) / 2, a)


def test_a_loop_that_stops_at_a_tolerance_is_judged():
    a = og.Graph().input("a", "float64", [])
    assert_clean(report_of(newton(a), a, {"a": 2}))
    assert "before its derivative has converged" in str(report_of(newton(a), a, {"a": 1}))
    # The tolerance is met here by luck, and not once `a` has moved.
    assert report_of(newton(a), a, {"a": 1e6}).passed


def test_nested_loops_get_the_steps_that_they_need():
    a = og.Graph().input("a", "float32", [])
    grown = og.while_loop(lambda s: s < 50, lambda s: s + newton(a, 1e-5) / 10, a)
    assert report_of(og.sin(grown), a, {"a": 2}).passed


def test_a_loop_that_ends_only_in_float32_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(point, "_PATIENCES", (16, 128))
    a = og.Graph().input("a", "float32", [])
    y = og.while_loop(lambda s: s + 1e-9 > s, lambda s: s + 1e-9, a)
    assert "has not ended" in str(report_of(y, a, {"a": 1}))
