"""What a primitive declares of itself, its kind, kept axes and NumPy fold, against the runtime."""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.builder import match, ops
from onnxgrad.builder import primitives as P
from onnxgrad.builder.ir.node import Primitive
from onnxgrad.builder.ir.values import sizes_tensor as sizes
from support.running import assert_close, export, plain_session, run_session

SHAPE = (2, 3, 4, 2)
RANDOM = np.random.default_rng(0)
ROWS = ops.constant([[2, -1], [0, 2]])
ALONG = ops.constant(RANDOM.integers(-3, 3, SHAPE))
POINTS = ops.constant(RANDOM.integers(0, 2, (2, 3, 2)))
WINDOW = P.Window((1, 1), (1, 1), (0, 0), (0, 0), 3)
KERNEL = ops.constant(RANDOM.uniform(1, 2, (3, 1, 2, 1)))
OTHER = ops.constant(RANDOM.uniform(1, 2, SHAPE))
ZEROS = ops.constant(np.zeros(SHAPE))

# Each applies the primitive to x as its first operand.
CASES = {
    **{op: op for op in (P.Identity, P.Residual, P.Finite, P.StopGradient, P.Neg)},
    **{op: lambda x, op=op: op(x, OTHER) for op in (P.Surrogate, P.Mul, P.Div)},
    **{op: lambda x, op=op: op(x, ZEROS) for op in (P.Add, P.Sub)},
    P.Cast: lambda x: P.Cast(x, dtype=x.dtype),
    P.Reshape: lambda x: P.Reshape(x, sizes([6, 4, 2])),
    P.Assume: lambda x: P.Assume(x, sizes(SHAPE)),
    P.Expand: lambda x: P.Expand(x, sizes([2, *SHAPE])),
    P.Transpose: lambda x: P.Transpose(x, perm=(1, 2, 0, 3)),
    P.Flip: lambda x: P.Flip(x, axes=(1,)),
    P.Slice: lambda x: P.Slice(x, sizes([1]), sizes([2]), axes=(2,), steps=(2,)),
    P.Pad: lambda x: P.Pad(x, sizes([1]), sizes([7]), axes=(1,), steps=(2,)),
    P.Concat: lambda x: P.Concat(x, ZEROS, axis=2),
    P.Take: lambda x: P.Take(x, ROWS, axis=1, ordered=False),
    P.TakeAdd: lambda x: P.TakeAdd(x, ALONG[0, :, :, 0], sizes([5]), axis=1, ordered=False),
    P.TakeAlong: lambda x: P.TakeAlong(x, ALONG, axis=1),
    P.TakeAlongAdd: lambda x: P.TakeAlongAdd(x, ALONG, sizes([2, 5, 4, 2]), axis=1),
    P.GatherND: lambda x: P.GatherND(x, POINTS),
    P.GatherNDAdd: lambda x: P.GatherNDAdd(x, POINTS, sizes([3, 3, 4, 2])),
    P.ReduceSum: lambda x: P.ReduceSum(x, axes=(0, 2)),
    P.CumSum: lambda x: P.CumSum(x, axis=2, exclusive=True, reverse=True),
    P.Fourier: lambda x: P.Fourier(x, sizes([4, 3]), sign=1, parts=2),
    P.MatMul: lambda x: P.MatMul(x, OTHER.mT),
    P.Conv: lambda x: P.Conv(x, KERNEL, window=WINDOW),
    P.ConvInput: lambda x: P.ConvInput(x, KERNEL, sizes([2, 3, 5, 2]), window=WINDOW),
    P.ConvKernel: lambda x: P.ConvKernel(x, OTHER, sizes([3, 1, 1, 1]), window=WINDOW),
}


def test_every_linear_primitive_with_a_kind_has_a_case():
    declared = {
        op for op in vars(P).values() if isinstance(op, Primitive) and op.kind and op.linear
    }
    # The first operand of Where is its condition.
    assert declared - set(CASES) == {P.Where}


@pytest.mark.parametrize("op", CASES, ids=str)
def test_the_declared_facts_hold(op):
    x = og.Graph().input("x", "float64", SHAPE)
    y = CASES[op](x)
    session = plain_session(export([y], [x]))
    numbers = np.random.default_rng(1).uniform(1, 2, SHAPE)
    units = np.eye(numbers.size).reshape(-1, *SHAPE)
    # Row i says what element i of x adds to the result.
    matrix = np.stack([run_session(session, {"x": unit})[0] for unit in units])
    (result,) = run_session(session, {"x": numbers})
    assert_close(result, np.tensordot(numbers.ravel(), matrix, 1), 1e-12)

    if op.fold is not None:
        assert_close(CASES[op](ops.constant(numbers)).value, result, 1e-12)

    sources, *targets = np.nonzero(matrix)
    for own, target in zip(np.unravel_index(sources, SHAPE), P.kept_axes(y.node), strict=True):
        assert target is None or (own == targets[target]).all()

    uses, terms = matrix.reshape(numbers.size, -1).sum(1), matrix.sum(0)
    if op.kind in ("alias", "reshape"):
        assert (result.ravel() == numbers.ravel()).all()
    if op.kind in match.VIEWS:
        assert (terms == 1).all() and np.isin(matrix, [0, 1]).all()
    if op.kind in ("placement", "scatter"):
        assert (uses == 1).all() and (terms == 0).any()
    if op.kind == "scaling":
        assert (np.count_nonzero(matrix, 0) == 1).all()
