"""What is said of an x that y was not computed from."""

import pickle

import numpy as np
import pytest

import onnxgrad as og
from support.running import run

pytestmark = pytest.mark.filterwarnings("error::onnxgrad.DerivativeWarning")

DERIVATIVES = {
    "grad": og.grad,
    "jvp": lambda y, x: og.jvp(y, x, 1),
    "hvp": lambda y, x: og.hvp(y, x, 1),
    "jacobian": og.jacobian,
    "hessian": og.hessian,
    "laplacian": og.laplacian,
}


@pytest.fixture
def x():
    return og.Graph().input("x", "float32", ["n", 2])


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_slice_made_after_y_is_refused_and_an_unused_input_warns(name, x):
    with pytest.raises(og.Error, match=r"does not depend on.*index the result"):
        DERIVATIVES[name](og.sin(x), x[:, 0])
    with pytest.warns(og.DerivativeWarning, match="does not depend on") as said:
        result = DERIVATIVES[name](og.sin(x), x.graph.weight("w", np.float32([1, 2])))
    assert [each.filename for each in said] == [__file__]
    assert not run(result, {"x": np.ones((3, 2), "float32")}).any()


def test_so_does_a_slice_under_a_second_derivative_and_an_input_that_only_gives_a_shape(x):
    with pytest.raises(og.Error, match="allow_unused=True"):
        og.grad(og.grad(og.sin(x), x), x[:, 0])
    assert not run(
        og.grad(og.sin(x), x[:, 0], allow_unused=True), {"x": np.ones((3, 2), "f")}
    ).any()
    other = x.graph.input("other", "float32", ["m"])
    with pytest.warns(og.DerivativeWarning, match="other") as said:
        og.grad(og.sum(x) * og.ones_like(other), [x, other])
    assert "index the result" not in str(said[0].message)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_that_is_simply_zero_does_not_warn(name, x):
    derivative, column = DERIVATIVES[name], x[:, 0]
    derivative(og.grad(og.grad(3 * column, column), column) + 1, column)
    derivative(og.grad(x[:, 1] + column, x)[:, 1], column)
    derivative(og.floor(x) + og.stop_gradient(x), x)
    derivative(x, x)


def test_blocks_that_are_zero_and_our_own_calls_do_not_warn(x):
    other = x.graph.input("other", "float32", [2])
    og.jacobian([og.sin(x), og.cos(other)], [x, other])
    assert og.check(2 * x, [x, other], order=2)


def test_the_public_functions_pickle():
    assert pickle.loads(pickle.dumps(og.grad)) is og.grad
