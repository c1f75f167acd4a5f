"""Every public function and Tensor operator, against NumPy and finite differences."""

import itertools
import math

import numpy as np
import pytest

import onnxgrad as og
from support.arrays import positive, spread, uniform
from support.cases import Function
from support.differences import levels
from support.running import assert_close_overall, run

erf = np.vectorize(math.erf, otypes=[float])


def same(name, *inputs, call=lambda f, *xs: f(*xs), label="", **roles):
    """A function that NumPy has under the same name."""
    return Function(
        f"{name}-{label}" if label else name,
        lambda *xs: call(getattr(og, name), *xs),
        lambda *xs: call(getattr(np, name), *xs),
        list(inputs),
        **roles,
    )


def with_args(name, x, *args, label="", **kwargs):
    return same(name, x, call=lambda f, x: f(x, *args, **kwargs), label=label)


def both(name, expression, *inputs):
    """An expression that reads the same on Tensors and on arrays."""
    return Function(name, expression, expression, list(inputs))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def layer_norm(x, axes, weight=1, bias=0):
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * weight + bias


def assigned(x, key, value):
    result = x.copy()
    result[key] = value
    return result


def added(x, key, value):
    result = x.copy()
    np.add.at(result, key, value)
    return result


def put_along(x, index, values, axis):
    result = x.copy()
    np.put_along_axis(result, index, values, axis)
    return result


def rows(index):
    return tuple(np.moveaxis(index, -1, 0))


A, B, CUBE, UNIT = spread(3, 4), spread(4, offset=2), spread(2, 3, 4), uniform(-0.8, 0.8, 3, 2)
PAIRS = np.array([[0, -1], [2, 1], [0, 3], [-3, 3]])
ALONG, MASK = np.array([[0, -1], [2, 2], [1, 0]]), np.array([[True, False, True, True]] * 3)

SMOOTH = "exp sin cos arctan sinh cosh tanh arcsinh expm1 square negative"
STEPPED = "abs sign floor ceil round trunc"
ELEMENTWISE = [
    *(same(name, A) for name in f"{SMOOTH} {STEPPED}".split()),
    *(same(name, positive(3, 2)) for name in ("log", "sqrt", "reciprocal")),
    *(same(name, UNIT) for name in ("tan", "arcsin", "arccos", "arctanh", "log1p")),
    same("arccosh", uniform(1.2, 3, 4)),
    *(
        same(name, A, B)
        for name in ("add", "subtract", "multiply", "logaddexp", "arctan2", "hypot")
    ),
    *(same(name, A, B) for name in ("maximum", "minimum", "fmax", "fmin")),
    same("divide", A, positive(3, 1)),
    same("power", positive(3, 4), B),
    *(same(name, A, np.array([0.75, -0.5, 0.5, -1.25])) for name in ("mod", "floor_divide")),
    same("where", MASK, A, B),
    same("where", MASK, spread(), spread(1, 1), label="broadcast"),
    with_args("clip", A, -0.5, 1.0),
    with_args("clip", A, None, 0.5, label="above"),
    same("clip", A, spread(offset=2), np.array(1.875), label="scalar_bounds"),
    same(
        "clip",
        A,
        np.array([-1.0, 0, -0.5, 1]),
        np.array([[0.5], [1.5], [0.25]]),
        label="array_bounds",
    ),
    Function("rsqrt", og.rsqrt, lambda x: x**-0.5, [positive(5)]),
    Function("erf", og.erf, erf, [A]),
    Function("erfc", og.erfc, np.vectorize(math.erfc, otypes=[float]), [A]),
    Function("identity", og.identity, lambda x: x, [A]),
    Function("sigmoid", og.sigmoid, sigmoid, [A]),
    Function("softplus", og.softplus, lambda x: np.logaddexp(0, x), [A]),
    Function("relu", og.relu, lambda x: np.maximum(x, 0), [A]),
    Function("silu", og.silu, lambda x: x * sigmoid(x), [A]),
    Function("elu", lambda x: og.elu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x)), [A]),
    Function("leaky_relu", og.leaky_relu, lambda x: np.maximum(x, 0.01 * x), [A]),
    Function("gelu", og.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2, [A]),
    Function(
        "gelu-tanh",
        lambda x: og.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        [A],
    ),
    Function(
        "hardsigmoid", lambda x: og.hardsigmoid(2 * x), lambda x: np.clip(x / 3 + 0.5, 0, 1), [A]
    ),
    Function(
        "hardswish", lambda x: og.hardswish(2 * x), lambda x: x * np.clip(2 * x + 3, 0, 6) / 3, [A]
    ),
    both("arithmetic", lambda x, y: (1 - x) * 2 + 3 / y - (-x) / 4 + abs(+x), A, positive(4)),
    both("powers", lambda x: x**2 + x**3 + x**-1 + x**0.5 + 2**x + x**0 + x**1, positive(4)),
    both("remainders", lambda x: x % 0.75 + x // 0.5 + 7 % (x + 4) + 7 // (x + 4), B),
    both("masks", lambda x, y: x * ((x > y) & ~(x >= 1) | (x < -1) ^ (y <= 0) | (x == y)), A, B),
    both("arrays", lambda x: np.arange(4.0) * x + np.float64(2) - np.ones((3, 1)) / (x + 3), A),
    both("sizes", lambda x: x / x.shape[0] + x.shape[1] * x - x.size, A),
]

REDUCTIONS = [
    *(
        case
        for name in ("sum", "mean", "prod", "max", "min", "var", "std")
        for case in (
            same(name, spread(2, 3)),
            with_args(name, CUBE, (0, -1), keepdims=True, label="axes"),
        )
    ),
    with_args("var", A, 1, ddof=1, label="ddof"),
    same("sum", spread(), label="scalar"),
    both("methods", lambda x: x.sum(0) + x.mean(axis=0) * x.max(0) - x.min(0) + x.prod(0), A),
    with_args("cumsum", CUBE, 1),
    same("cumsum", A, label="flat"),
    with_args("cumprod", spread(2, 5), -1),
    Function("norm", lambda x: og.norm(x, 1), lambda x: np.linalg.norm(x, axis=1), [A]),
    Function("logsumexp", lambda x: og.logsumexp(x, 0), lambda x: np.logaddexp.reduce(x, 0), [A]),
    Function("logsumexp-all", og.logsumexp, lambda x: np.log(np.exp(x).sum()), [A]),
    Function("logcumsumexp", lambda x: og.logcumsumexp(x, 0), np.logaddexp.accumulate, [A]),
    Function("softmax", lambda x: og.softmax(x, 1), lambda x: softmax(x, 1), [CUBE]),
    Function("log_softmax", og.log_softmax, lambda x: np.log(softmax(x)), [A]),
    Function("layer_norm", og.layer_norm, lambda x, w, b: layer_norm(x, -1, w, b), [A, B, B]),
    Function(
        "layer_norm-axes",
        lambda x: og.layer_norm(x, axis=[0, 2]),
        lambda x: layer_norm(x, (0, 2)),
        [CUBE],
    ),
]

PRODUCTS = [
    same("matmul", A, spread(4, 2)),
    same("matmul", spread(2, 1, 3, 4), spread(3, 4, 2), label="batched"),
    same("matmul", A, spread(2, 4, 2), label="shared_left"),
    same("matmul", CUBE, spread(4, 2), label="shared_right"),
    both("matmul-vectors", lambda x, v: (v @ x.mT) @ (x @ v), A, B),
    same("dot", B, spread(4)),
    same("dot", A, spread(2, 4, 3), label="rank3"),
    same("dot", spread(), A, label="scalar"),
    same("tensordot", CUBE, A),
    same("tensordot", CUBE, spread(4, 5, 2), call=lambda f, *x: f(*x, ([2, 0], [0, 2])), label="2"),
    same("cross", spread(2, 1, 3), spread(4, 3)),
    same("cross", A, spread(3, 1), call=lambda f, x, y: f(x, y, axis=0), label="axis"),
    *(with_args("diag", x, k, label=str(k)) for x, k in ((A, 1), (A, -2), (B, 0), (B, -3))),
    same("outer", A, B),
    same("kron", spread(2, 3), spread(4, 2)),
    same("kron", B, spread(2, 1, 3), label="unequal_ranks"),
    same("kron", spread(), A, label="rank0"),
    same("kron", spread(), spread(), label="both_rank0"),
    same("kron", spread(2, 1, 2, 1, 2), spread(1, 2, 1, 2, 1, 2), label="rank6"),
    same("einsum", CUBE, A, call=lambda f, x, y: f("bij,kj->bki", x, y)),
    Function("det", og.det, np.linalg.det, [spread(2, 3, 3)]),
    *(same(name, CUBE) for name in ("diagonal", "trace", "triu")),
    with_args("tril", A, -1),
]

LAYOUT = [
    with_args("reshape", CUBE, [4, -1]),
    Function("view", lambda x: og.view(x, [-1, 2]), lambda x: x.reshape(-1, 2), [A]),
    Function("view-copies_0", lambda x: og.view(x, [0, -1]), lambda x: x.reshape(2, -1), [CUBE]),
    both("reshape-sizes", lambda x: x.reshape(x.shape[2], x.shape[0] * x.shape[1]).T, CUBE),
    Function("flatten", og.flatten, np.ravel, [CUBE]),
    with_args("transpose", CUBE, [1, 2, 0]),
    with_args("swapaxes", CUBE, 0, -1),
    with_args("moveaxis", CUBE, [0, 1], [-1, 0]),
    with_args("expand_dims", A, (0, -1)),
    with_args("squeeze", spread(3, 1, 2), 1),
    with_args("broadcast_to", spread(3, 1), [2, 3, 4]),
    with_args("flip", CUBE, (0, 2)),
    with_args("tile", A, [2, 1, 3]),
    with_args("tile", A, 2, label="int"),
    same("concatenate", A, spread(3, 2), call=lambda f, x, y: f([x, y, x], -1)),
    same("stack", B, spread(4), call=lambda f, x, y: f([x, y], 1)),
    same("split", A, call=lambda f, x: f(x, 2, 1)[1]),
    same("split", A, call=lambda f, x: f(x, [1, 3], 1)[1], label="positions"),
    same("unstack", np.array(np.eye(3) + 0.5), call=lambda f, x: f(x, axis=1)[2], listings=["x0"]),
    with_args("roll", CUBE, (1, -6), (1, 2)),
    same("roll", A, np.array(-17), label="fed"),
    with_args("diff", A, 2),
    same("diff", A, spread(), call=lambda f, x, y: f(x, 1, 0, y, x[:1]), label="ends"),
    same("linspace", B, spread(), call=lambda f, x, y: f(x, y, x.shape[0])),
    same("meshgrid", B, spread(2), spread(3), call=lambda f, *x: f(*x)[0] * f(*x)[2]),
    same("interp", A, np.array([-1.5, -1, 0.25, 0.25, 1, 1.75]), spread(6)),
    with_args("pad", A, [(1, 0), (2, 3)], constant_values=1.5),
    *(with_args("pad", A, (2, 5), mode, label=mode) for mode in ("edge", "reflect", "wrap")),
    same("full_like", A, spread(), call=lambda f, x, y: x * f(x, y)),
    same("full", A, spread(), call=lambda f, x, y: f(x.shape, y)),
    *(same(name, A, call=lambda f, x: x + f(x)) for name in ("zeros_like", "ones_like")),
    *(same(name, A, call=lambda f, x: x + f(x.shape, x.dtype)) for name in ("zeros", "ones")),
    same("eye", A, call=lambda f, x: x * f(*x.shape, dtype=x.dtype)),
    same("arange", A, call=lambda f, x: x * f(x.shape[1], 0, -1, dtype=x.dtype)),
]

KEYS = {
    "int": np.s_[1],
    "ints": np.s_[-1, :, 2],
    "slices": np.s_[:, 1:, :-1],
    "steps": np.s_[::-1, ::2, 3:0:-2],
    "new_axes": np.s_[None, ..., None, 1],
    "list": np.s_[:, [2, 0, 2]],
    "adjacent": np.s_[:, [0, 2], [[1], [-1]]],
    "apart": np.s_[[0, 1, 1], :, [3, 0, 0]],
    "int_and_list": np.s_[1, :, [3, 0]],
    "array_mask": np.s_[:, np.array([True, False, True])],
}
INDEXING = [
    *(both(f"index-{name}", lambda x, key=key: x[key], CUBE) for name, key in KEYS.items()),
    both("index-tensor", lambda x, i: x[:, i], A, ALONG),
    both("index-mask", lambda x, mask: x[mask], A, MASK),
    both("index-sizes", lambda x: x[x.shape[0] - 1, : x.shape[1] // 2], A),
    same("take", A, ALONG),
    same("take_along_axis", A, ALONG, call=lambda f, x, i: f(x, i, 1)),
    same(
        "take_along_axis", A, np.array([[3, 3]]), call=lambda f, x, i: f(x, i, -1), label="shared"
    ),
    Function(
        "put_along_axis",
        lambda x, i, v: og.put_along_axis(x, i, v, 1),
        lambda x, i, v: put_along(x, i, v, 1),
        [A, ALONG, spread(3, 2)],
    ),
    Function(
        "put_along_axis-broadcast",
        lambda x, i, v: og.put_along_axis(x, i, v, 0),
        lambda x, i, v: put_along(x, i, v, 0),
        [A, np.array([[-1]]), spread()],
    ),
    Function(
        "index_add",
        lambda x, i, v: og.index_add(x, i, 1, v),
        lambda x, i, v: added(x, np.s_[:, i], v),
        [CUBE, np.array([2, 0, -1]), spread(2, 3, 4)],
    ),
    Function(
        "gather_nd",
        og.gather_nd,
        lambda x, i: x[rows(i)],
        [spread(3, 4, 2), PAIRS],
        listings=["x1"],
    ),
    Function("gather_nd-full", og.gather_nd, lambda x, i: x[rows(i)], [A, PAIRS], listings=["x1"]),
    Function(
        "scatter_nd_add",
        og.scatter_nd_add,
        lambda x, i, v: added(x, rows(i), v),
        [spread(3, 4, 2), PAIRS, spread(4, 2)],
        listings=["x1"],
    ),
    *(
        Function(
            f"index_put-{accumulate}-{label}",
            lambda x, i, j, v, accumulate=accumulate: og.index_put(x, (i, j), v, accumulate),
            lambda x, i, j, v, write=write: write(x, (i, j), v),
            [CUBE, np.array([0, -1, 0]), np.array([2, 1, -1]), value],
        )
        for accumulate, write in ((False, assigned), (True, added))
        for label, value in (("full", A), ("broadcast", spread(1)))
    ),
    Function(
        "index_put-mask",
        lambda x, mask, v: og.index_put(x, [mask], v),
        assigned,
        [A, MASK, spread()],
    ),
    *(
        Function(
            f"repeat_interleave-{axis}",
            lambda x, axis=axis: og.repeat_interleave(x, 3, axis),
            lambda x, axis=axis: np.repeat(x, 3, axis),
            [A],
        )
        for axis in (None, 0, -1)
    ),
    *(
        Function(
            f"repeat_interleave-counts{counts}",
            lambda x, counts, axis=axis: og.repeat_interleave(x, counts, axis),
            lambda x, counts, axis=axis: np.repeat(x, counts, axis),
            [A, np.array(counts)],
        )
        for axis, counts in ((1, [0, 2, 3, 0]), (0, [2]), (0, 2), (None, [1, 0, 2] * 4))
    ),
    with_args("sort", A, 0),
    with_args("sort", A, None, label="flat"),
    Function("topk", lambda x: og.topk(x, 2)[0], lambda x: np.sort(x)[:, :1:-1], [A]),
    Function(
        "topk-fed",
        lambda x, k: og.topk(x, k, 0, largest=False)[0],
        lambda x, k: np.sort(x, 0)[:k],
        [A, np.array(2)],
    ),
    Function("kthvalue", lambda x: og.kthvalue(x, 2)[0], lambda x: np.sort(x)[..., 1], [CUBE]),
    Function(
        "kthvalue-keepdims",
        lambda x: og.kthvalue(x, 3, 1, keepdims=True)[0],
        lambda x: np.sort(x, 1)[:, 2:],
        [CUBE],
    ),
    Function("kthvalue-rank0", lambda x: og.kthvalue(x, 1)[0], lambda x: x, [spread()]),
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *LAYOUT, *INDEXING]
# These take no long sums, so even their smallest entries must have all their digits.
RELATIVE = {case.name for case in (*ELEMENTWISE, *LAYOUT, *INDEXING)}
by_sizes = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def variants(dtypes, every):
    """Each case in each dtype, static and dynamic. One in `every` runs without the sweep."""
    rows = itertools.product(CASES, dtypes, (False, True))
    return pytest.mark.parametrize(
        ("case", "dtype", "dynamic"),
        [
            pytest.param(
                case,
                dtype,
                dynamic,
                id=f"{case.name}-{dtype}-{'dynamic' if dynamic else 'static'}",
                marks=pytest.mark.sweep if i % every else (),
            )
            for i, (case, dtype, dynamic) in enumerate(rows)
        ],
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value(case, provider):
    may_cancel = case.name not in RELATIVE
    case.verify_values(provider, True, "float32", 4e-6, None if may_cancel else 0)


@variants(["float32", "float64"], every=5)
def test_value_and_three_orders(case, dtype, dynamic, provider):
    case.verify_values(provider, dynamic, dtype, 32 * np.finfo(dtype).eps)
    case.verify_derivatives(provider, dynamic, dtype, order=3)


@variants(["float16"], every=13)
def test_float16_follows_float32(case, dtype, dynamic, provider):
    case.verify_values(provider, dynamic, dtype, 2e-3)
    model, feeds = case.model(dynamic, dtype)
    wrt = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    half = levels(model, feeds, 3, wrt, provider)
    full = levels(*case.model(dynamic), 3, wrt, provider)
    for a, b in zip(half, full, strict=True):
        assert all(each.dtype == dtype for each in a.pushed + a.pulled)
        for actual, expected in ((a.pushed, b.pushed), (a.pulled, b.pulled)):
            flat = (np.concatenate([each.ravel() for each in side]) for side in (actual, expected))
            assert_close_overall(*flat, 2e-2)


@variants(["bfloat16"], every=7)
def test_bfloat16_follows_float32(case, dtype, dynamic, provider):
    g, _, feeds = case.build(dynamic)
    inputs = g.inputs.values()
    xs = [x for x in inputs if x.dtype == "float32"]
    results = []
    for inside in (dtype, "float32"):
        y = case.op(*(x.astype(inside) if x.dtype == "float32" else x for x in inputs))
        assert y.dtype == inside
        y = y.astype("float32")
        # A smooth function of y would nearly cancel in a normalisation, leaving y's rounding.
        seed = og.sin(og.arange(y.size, dtype="float32") + 1).reshape(y.shape)
        results.append([y, og.concatenate([dx.flatten() for dx in og.grad(y, xs, seed)])])
    actual = run(results[0] + results[1], feeds, provider)
    assert_close_overall(actual[0], actual[2], 2e-2)
    assert_close_overall(actual[1], actual[3], 4e-2)


SPECIAL = np.array([[1.0, np.nan, -np.inf], [0.0, 1.0, np.inf]])
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
INTEGERS = np.array([[7, -7, 0, 4], [-1, 5, 5, -9], [2, 2, 8, 3]]), np.array([2, -3, 5, 4])
EXACT = [
    *(same(name, SPECIAL, np.array([1.0, 2, 3])) for name in COMPARISONS.split()),
    *(same(name, SPECIAL) for name in ("isnan", "isinf", "isfinite")),
    *(same(f, SPECIAL, np.array([np.nan, 2, 3]), label="nan") for f in ("fmax", "fmin", "maximum")),
    *(
        same(f"logical_{f}", MASK, np.array([[True], [False], [True]]))
        for f in ("and", "or", "xor")
    ),
    same("logical_not", MASK),
    *(with_args(name, MASK, 0) for name in ("any", "all", "sum", "max", "cumsum")),
    *(with_args(name, A, 1) for name in ("argmax", "argmin", "argsort")),
    with_args("argmax", A, keepdims=True, label="flat"),
    with_args("astype", A, "int32"),
    *(same(f, *INTEGERS, label="int") for f in ("mod", "floor_divide", "maximum", "kron", "dot")),
    *(same(f, INTEGERS[0], label="int") for f in ("abs", "sign", "sum", "max", "sort", "cumprod")),
    with_args("pad", MASK, 1, label="bool"),
    with_args("pad", INTEGERS[0], np.array([[1, 0], [0, 2]]), label="array"),
    with_args("tril", MASK, label="bool"),
    with_args("clip", INTEGERS[0], -1, 4, label="int"),
    Function(
        "constant",
        lambda x: x + og.constant([1, 2, 3, 4]),
        lambda x: x + np.arange(1, 5),
        [INTEGERS[0]],
    ),
    Function(
        "one_hot", lambda i: og.one_hot(i, 3, "bool"), lambda i: i[..., None] == range(3), [ALONG]
    ),
    with_args("diff", MASK, label="bool"),
    Function("topk-indices", lambda x: og.topk(x, 2)[1], lambda x: np.argsort(-x)[:, :2], [A]),
    Function("kthvalue-index", lambda x: og.kthvalue(x, 2, 0)[1], lambda x: x.argsort(0)[1], [A]),
]


@by_sizes
@pytest.mark.parametrize("case", EXACT, ids=str)
def test_exact_value(case, dynamic, provider):
    _, (y,), feeds = case.build(dynamic)
    actual = run(y, feeds, provider)
    np.testing.assert_array_equal(actual, case.reference(*feeds.values()), strict=True)


def test_every_public_operator_has_a_case():
    tested_elsewhere = {"cond", "scan", "while_loop", "stop_gradient"}
    public = set(og._functions.__all__)
    assert public - {case.name.split("-")[0] for case in CASES + EXACT} == tested_elsewhere
