"""The Laplacian over some coordinates only, against closed forms."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, run

POINTS = np.random.default_rng(0).uniform(0.2, 1, (5, 3))


def heat(txy):
    return og.exp(-5 * txy[:, :1]) * og.sin(txy[:, 1:2]) * og.cos(2 * txy[:, 2:])


@pytest.mark.parametrize("width", [3, "width"])
@pytest.mark.parametrize(
    ("coordinates", "factor"),
    [([1, 2], -5), (range(1, 3), -5), (np.array([0]), 25), ((-1, -3), 21), ([2, 0, 1], 20)],
)
def test_a_solution_of_the_heat_equation(coordinates, factor, width, provider):
    txy = og.Graph().input("txy", "float64", ["n", width])
    u = heat(txy)
    some = og.laplacian(u, txy, batched=True, coordinates=coordinates)
    value, slope, *found = run(
        [u, og.grad(u, txy), some, og.grad(some, txy)], {"txy": POINTS}, provider
    )
    assert_close(found[0], factor * value, 1e-12)
    assert_close(found[1], factor * slope, 1e-12)


def test_without_samples_they_index_the_flattened_tensor(provider):
    x = og.Graph().input("x", "float64", [5, 3])
    found = run(og.laplacian(og.sum(x**3), x, coordinates=[4, -1]), {"x": POINTS}, provider)
    assert_close(found, 6 * (POINTS[1, 1] + POINTS[4, 2]), 1e-12)


@pytest.mark.parametrize("width", [2, "width"])
@pytest.mark.parametrize("whole", [False, True])
def test_an_infinite_slope_in_another_coordinate_does_not_count(whole, width, provider):
    tx = og.Graph().input("tx", "float64", ["n", width])
    roots = og.sqrt(tx)[:, 0] if whole else og.sqrt(tx[:, 0])
    some = og.laplacian((1 + roots) * og.sin(tx[:, 1]), tx, batched=True, coordinates=[1])
    assert_close(
        run(some, {"tx": [[0.0, 1.0], [4.0, 2.0]]}, provider), [-np.sin(1), -3 * np.sin(2)], 1e-12
    )


@pytest.mark.parametrize(
    ("width", "coordinates", "message"),
    [
        (3, [3], "3 is not a valid coordinate"),
        (3, [2, -1], "twice"),
        ("width", [2, -1], "from the front"),
        (3, [], "one or more ints"),
        (3, 1, "list of"),
        (3, [True, False, True], "ints"),
        (3, [0.5], "ints"),
    ],
)
def test_bad_coordinates_are_refused(width, coordinates, message):
    txy = og.Graph().input("txy", "float64", ["n", width])
    with pytest.raises(og.Error, match=message):
        og.laplacian(heat(txy), txy, batched=True, coordinates=coordinates)


def test_a_coordinate_beyond_a_dynamic_size_fails_at_run_time():
    x = og.Graph().input("x", "float64", ["n"])
    with pytest.raises(Exception, match=r"out of (data bounds|range)"):
        run(og.laplacian(og.sum(x**3), x, coordinates=[3]), {"x": POINTS[0]})
