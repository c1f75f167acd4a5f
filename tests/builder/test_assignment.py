"""`x[key] = value` gives what NumPy gives, or is refused."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import assert_close, run

A = np.arange(1.0, 13).reshape(4, 3) / 7


def filled(a):
    y = np.zeros_like(a)
    y[0], y[1:, 0], y[..., 2] = a[1] ** 2, a[:-1, 1], 5
    return y


def earlier_uses_keep_their_value(a):
    y = a * 2
    alias, before = y, np.sin(y)
    y[1:-1] += a[2:] * a[:-2]
    return before * alias


def by_mask_and_index(a):
    y = a.copy()
    y[y > 1] = 0.5
    y[a[:, 0] > 0.5] = a[a[:, 0] > 0.5] ** 2
    y[[0, 0, 3], [1, 1, 2]] = a[0] * a[1]
    return y


def through_views(a):
    y = np.exp(a)
    column, row = y[:, 0], y[1]
    y[1][0] = a[0, 0] * 3
    y[:, 1] = column**2
    row[2] = row[1]
    return y * column[:, None] + row


def into_numbers(a):
    y = np.ones(3, like=a) / 3
    y[1] = a[0, 1]
    return y


def after_a_loop(a):
    y = a[0] * 2
    z = y**3 if isinstance(a, np.ndarray) else og.scan(lambda s, _: (s * y, None), y, length=2)[0]
    y[0] = 7
    return y * z


def array_plus_tensor(a):
    y = np.ones(3)
    y += a[0]
    return y


@pytest.mark.parametrize("shape", [[4, 3], ["n", 3]])
def test_values_and_derivatives_are_numpys(shape):
    functions = [filled, earlier_uses_keep_their_value, by_mask_and_index, through_views]
    functions += [into_numbers, after_a_loop, array_plus_tensor]
    a, step = og.Graph().input("a", "float64", shape), np.cos(A * 9) * 1e-6
    ys = [function(a) for function in functions]
    found = run([*ys, *og.jvp(ys, a, step)], {"a": A})
    for function, y, dy in zip(functions, found, found[len(ys) :], strict=False):
        assert_close(y, function(A), 1e-14)
        assert_close(dy, (function(A + step) - function(A - step)) / 2, 1e-7, floor=1e-8)


def test_a_derivative_that_was_taken_stays():
    a = og.Graph().input("a", "float64", [4, 3])
    y = og.exp(a)
    gradient = og.grad(y, a)
    y[0] = 0
    assert_close(run(og.grad(gradient, a), {"a": A}), np.exp(A), 1e-14)


def test_what_numpy_might_do_otherwise_is_refused():
    a = og.Graph().input("a", "float64", [4, 3])
    for target in a, a.T, a[0]:
        with pytest.raises(og.Error, match="copy"):
            target[0] = 1
    y = a * 2
    with pytest.raises(og.Error, match="loop body"):
        og.scan(lambda s, _: (y.__setitem__(0, s), None), a[0], length=2)
    y.reshape(-1)[0] = 1
    with pytest.raises(og.Error, match="share"):
        y + 1
    with pytest.raises(og.DTypeError, match="into a NumPy array"):
        np.ones(4)[1:] += a[0]
    with pytest.raises(og.DTypeError, match="into a NumPy array"):
        np.add(out := np.ones(3), a[0], out=out)
