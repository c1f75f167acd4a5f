"""If, Loop, Scan and local functions, and the builder's cond, scan and while_loop."""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.builder.limits import MAX_NESTING
from support.running import assert_close, export, run, run_model
from support.text_models import parse, random_feeds, variants_of, verify_text

RECURRENCE = """m (double[3] x, double[3] w, int64 n) => (double[] last, double[] rows) {
  v = Sin(w)
  last, rows = Loop(n, "", x) <body = b (int64 i, bool c, double[] h) => (bool d, double[] k, double[?] r) {
    d = Identity(c)  p = Mul(h, v)  k = Tanh(p)  f = Cast<to = 11>(i)  r = Mul(k, f)
  }>
}"""  # noqa: E501

# Each is a model, and the feeds to try it on besides random ones.
MODELS = {
    "counted": (RECURRENCE, [{"n": 3}, {"n": 0}, {"n": -1}]),
    "until_large": (
        """m (double[2] x, double w) => (double[] y, int64 count) {
          go = Constant<value = bool {1}>()  zero = Constant<value = int64 {0}>()
          y, count = Loop("", go, x, zero) <body = b (int64 i, bool c, double[] h, int64 n)
              => (bool d, double[] k, int64 more) <double limit = {9}, int64 one = {1}> {
            k = Mul(h, w)  s = ReduceSumSquare<keepdims = 0>(k)  d = Less(s, limit)
            more = Add(n, one)
          }>
        }""",
        [{"x": [0.5, 1.0], "w": 1.3}, {"x": [5.0, 1.0], "w": 1.3}],
    ),
    "step_as_a_vector": (
        """m (double[2] x, bool go) => (double[] y, double[] rows) {
          n = Constant<value = int64 {2}>()
          y, rows = Loop(n, go, x) <body = b (int64[1] i, bool c, double[] h)
              => (bool d, double[] k, double[] r) {
            d = Identity(c)  k = Sin(h)  f = Cast<to = 11>(i)  r = Concat<axis = 0>(k, f)
          }>
        }""",
        [{"go": True}],
    ),
    "growing_state": (
        """m (double[2] x, double w, int64 n) => (double[] y) {
          y = Loop(n, "", x) <body = b (int64 i, bool c, double[] h) => (bool d, double[] k) {
            d = Identity(c)  p = Mul(h, w)  s = Sin(p)  k = Concat<axis = 0>(h, s)
          }>
        }""",
        [{"n": 2}, {"n": 0}],
    ),
    "sum_from_a_scalar": (
        """m (double[4, 2] x, double start, int64 n) => (double y) {
          sum = Loop(n, "", start) <body = b (int64 i, bool c, double[] h)
              => (bool d, double[] k) {
            d = Identity(c)  row = Gather(x, i)  p = Add(h, row)  k = Sin(p)
          }>
          y = ReduceSum<keepdims = 0>(sum)
        }""",
        [{"n": 3}, {"n": 0}],
    ),
    "swapped_and_repeated": (
        """m (double[2] x, double[2] w, int64 n) => (double[] a, double[] b, double[] r) {
          a, b, r = Loop(n, "", x, x) <body = s (int64 i, bool c, double[] p, double[] q)
              => (bool d, double[] u, double[] v, double[] row) {
            d = Identity(c)  u = Identity(q)  v = Mul(p, w)  row = Identity(w)
          }>
        }""",
        [{"n": 3}],
    ),
    "nested": (
        """m (double[2] x, double w, int64 n) => (double[] y) {
          y = Loop(n, "", x) <body = b (int64 i, bool c, double[] h) => (bool d, double[] k) {
            d = Identity(c)  scaled = Mul(h, w)
            k = Loop(i, "", h) <body = e (int64 j, bool c2, double[] g) => (bool d2, double[] o) {
              d2 = Identity(c2)  zero = Constant<value = int64 {0}>()  first = Equal(j, zero)
              o = If(first) <
                then_branch = t () => (double[] r) { r = Sin(g) },
                else_branch = f () => (double[] s) { s = Mul(g, scaled) }>
            }>
          }>
        }""",
        [{"n": 3}],
    ),
    "untaken_nan_and_failure": (
        """m (double[3] x, bool c, int64 i) => (double[] y) {
          y = If(c) <
            then_branch = t () => (double[] r) { l = Log(x)  e = Gather(x, i)  r = Mul(l, e) },
            else_branch = f () => (double[] s) <double[1] k = {1.5}> { s = Mul(x, k) }>
        }""",
        [{"c": False, "i": 99, "x": [-1, 0, 2]}, {"c": True, "i": 1, "x": [1, 3, 2]}],
    ),
    "branches_of_two_shapes": (
        """m (double[3, 2] x, double[2] w, bool c) => (double[] y) {
          h = If(c) <
            then_branch = t () => (double[] r) { r = Concat<axis = 0>(x, x) },
            else_branch = f () => (double[] s) { s = Mul(x, w) }>
          y = MatMul(h, w)
        }""",
        [{"c": True}, {"c": False}],
    ),
    "branches_of_two_ranks": (
        """m (double[3, 2] x, double[2] w, bool c) => (double y) {
          h = If(c) <
            then_branch = t () => (double[] r) { r = MatMul(x, w) },
            else_branch = f () => (double[] s) { s = Sin(x) }>
          q = Mul(h, h)  y = ReduceSum<keepdims = 0>(q)
        }""",
        [{"c": True}, {"c": False}],
    ),
    "layers_after_an_unknown_rank": (
        """m (double[1, 2, 3] x, double[3, 2] w, double[2] b, bool c) => (double y) {
          zero = Constant<value = int64[1] {0}>()  last = Constant<value = int64[1] {-1}>()
          h = If(c) <
            then_branch = t () => (double[] r) { r = Squeeze(x, zero) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
          p = MatMul(h, w)  q = Add(p, b)  n = LogSoftmax(q)  m = ReduceL2(n, last)  u = Mul(m, q)
          y = ReduceSum<keepdims = 0>(u)
        }""",
        [{"c": True}, {"c": False}],
    ),
    "gemm_after_an_unknown_rank": (
        """m (double[2, 1, 3] x, double[3, 2] w, bool c) => (double[] y) {
          one = Constant<value = int64[1] {1}>()
          h = If(c) <
            then_branch = t () => (double[] r) { r = Squeeze(x, one) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
          p = Gemm(h, w)  y = Softmax<axis = 0>(p)
        }""",
        [{"c": True}],
    ),
    "a_squeeze_if_the_size_is_1_as_torchscript_writes_it": (
        """m (double[2, 1, 3] x, bool c) => (double[] y) {
          one = Constant<value = int64[1] {1}>()  w = Constant<value = double[3, 1] {1, -2, 3}>()
          h = If(c) <
            then_branch = t () => (double[] r) { r = Squeeze(x, one) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
          p = Gemm(h, w)  sizes = Shape(p)  n = Gather(sizes, one)  is_one = Equal(n, one)
          q = If(is_one) <
            then_branch = t2 () => (double[] r2) { r2 = Squeeze(p, one) },
            else_branch = f2 () => (double[] s2) { s2 = Identity(p) }>
          y = Softmax<axis = 0>(q)
        }""",
        [{"c": True}],
    ),
    "moves_after_an_unknown_rank": (
        """m (double[1, 2, 3] x, bool c) => (double y) {
          zero = Constant<value = int64[1] {0}>()  last = Constant<value = int64[1] {-1}>()
          picks = Constant<value = int64[3] {3, 0, 3}>()
          h = If(c) <
            then_branch = t () => (double[] r) { r = Squeeze(x, zero) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
          g = Sin(h)  j = Concat<axis = -1>(h, g)  k = Slice(j, zero, last, last)
          l = Transpose(k)  m = Gather(l, picks)  q = Mul(m, m)  y = ReduceSum<keepdims = 0>(q)
        }""",
        [{"c": True}, {"c": False}],
    ),
    "selection_in_a_branch": (
        """m (double[4] x, bool c) => (double[] y) {
          y = If(c) <
            then_branch = t () => (double[] r) <double z = {0}> {
              m = Greater(x, z)  r = Compress(x, m) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
        }""",
        [{"c": True, "x": [1, -1, 2, 3]}, {"c": False}],
    ),
    "scan_axes_and_directions": (
        """m (double[2] h0, double[2, 3] a, double[3, 2] b, double w)
            => (double[] h, double[] y, double[] z) {
          h, y, z = Scan(h0, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
              scan_input_directions = [1, 0], scan_output_axes = [1, 0],
              scan_output_directions = [0, 1],
              body = s (double[] p, double[] u, double[] v) => (double[] q, double[] r, double[] t) {
            m = Mul(p, u)  e = Mul(v, w)  n = Add(m, e)  q = Tanh(n)  r = Mul(q, u)  t = Sin(v)
          }>
        }""",  # noqa: E501
        [{}],
    ),
    "scan_over_an_unknown_rank": (
        """m (double[1, 3] x, double w) => (double[] y) {
          v = Squeeze(x)
          y = Scan(w, v) <num_scan_inputs = 1, body = s (double p, double u) => (double q) {
            m = Mul(p, u)  n = Add(m, w)  q = Sin(n)
          }>
        }""",
        [{}],
    ),
    "functions": (
        """m (double[3] x, bool c) => (double[] y) {
          y = If(c) <
            then_branch = t () => (double[] r) { r = mine.Outer<gain = 0.5>(x) },
            else_branch = f () => (double[] s) { s = mine.Inner<k = 2.0>(x) }>
        }
        <domain: "mine", opset_import: ["": 18, "mine": 1]>
        Outer <gain> (a) => (b) { h = mine.Inner<k: float = @gain>(a)  b = mine.Inner(h) }
        <domain: "mine", opset_import: ["": 18]>
        Inner <k: float = 3.0> (a) => (b) {
          f = Constant<value_float: float = @k>()  d = CastLike(f, a)  p = Mul(a, d)  b = Sin(p)
        }""",
        [{"c": True}, {"c": False}],
    ),
}


@variants_of(MODELS)
def test_model(name, dynamic, full, provider):
    text, variants = MODELS[name]
    # After zero steps the runtime takes the size of a row from its declaration.
    verify_text(text if dynamic else text.replace("[?]", "[3]"), variants, dynamic, full, provider)


def test_float16_loop_follows_float64(provider):
    found = []
    for kind, code in (("double", "11"), ("float16", "10")):
        model = parse(RECURRENCE.replace("double", kind).replace("11", code))
        g = og.load(model)
        first = og.grad([g["last"], g["rows"]], g["w"])
        found.append(run([first, og.grad(first, g["x"])], random_feeds(model, n=3), provider))
    for exact, half in zip(*found, strict=True):
        assert half.dtype == np.float16
        assert_close(half, exact, 1e-2)


def test_while_loop_finds_a_square_root(provider):
    a = og.Graph().input("a", "float64", [None])
    y = og.while_loop(lambda r: og.any(abs(r * r - a) > 1e-14), lambda r: (r + a / r) / 2, a)
    first = og.grad(y, a)
    second = og.jvp(first, a, 1.0)
    values = np.array([2.0, 9.0])
    expected = [values**0.5, 0.5 * values**-0.5, -0.25 * values**-1.5, 0.375 * values**-2.5]
    results = run([y, first, second, og.grad(second, a)], {"a": values}, provider)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-8)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 4])
def test_scan_matches_cumprod(steps, reverse, provider):
    x = og.Graph().input("x", "float64", ["t", "n"])
    _, scanned = og.scan(lambda p, v: (p * v,) * 2, og.ones(x.shape[1:], x.dtype), x, None, reverse)
    direct = og.flip(og.cumprod(og.flip(x, 0), 0), 0) if reverse else og.cumprod(x, 0)
    feeds = {"x": np.random.default_rng(0).normal(size=(steps, 3))}
    for _ in range(3):
        assert_close(*run([scanned, direct], feeds, provider), 1e-12)
        scanned, direct = og.grad(og.sin(scanned), x), og.grad(og.sin(direct), x)


def test_state_that_nothing_reads_gives_no_nan(provider):
    w = og.Graph().input("w", "float64", [])
    (y, _), _ = og.scan(lambda s, _: ((s[0] * w, og.sqrt(s[1] * w)), None), (w, w * 0), length=2)
    assert run(og.grad(y, w), {"w": 2.0}, provider) == 12


def _nested(x, depth, wrap):
    return og.sin(x) if depth == 0 else wrap(lambda h: _nested(h, depth - 1, wrap), x)


WRAPS = {
    "cond": lambda inner, x: og.cond(x > 0, inner, og.cos, x),
    "scan": lambda inner, x: og.scan(lambda h, _: (inner(h), None), x, length=1)[0],
}


@pytest.mark.parametrize("kind", WRAPS)
def test_deep_nesting_traces_each_body_once(kind, provider):
    x, calls = og.Graph().input("x", "float64", []), []

    def counting(inner, h):
        calls.append(h)
        return WRAPS[kind](inner, h)

    y = _nested(x, 10, counting)
    assert len(calls) == 10
    assert_close(run(og.grad(y, x), {"x": 0.5}, provider), np.cos(0.5), 1e-12)


def test_nesting_limit():
    x = og.Graph().input("x", "float64", [])
    export([og.grad(_nested(x, MAX_NESTING, WRAPS["cond"]), x)])
    with pytest.raises(og.Error, match="nested more than"):
        _nested(x, MAX_NESTING + 1, WRAPS["cond"])


def test_loop_keeps_names_and_serves_other_sizes(provider):
    g = og.load(parse(RECURRENCE, dynamic=True))
    model = export([og.grad(g["rows"], g["v"])])
    (found,) = run_model(model, {"x": np.ones(5), "w": np.zeros(1), "n": 2}, provider)
    assert_close(found + 1, [1.0], 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: og.cond(x > 0, lambda: x, lambda: x), "one truth value"),
        (lambda x: og.cond(x[0] > 0, lambda: x, lambda: x > 0), "one branch gives"),
        (lambda x: og.cond(x[0] > 0, lambda: None, lambda: None), "at least one Tensor"),
        (lambda x: og.while_loop(lambda s: True, lambda s: [s, s], x), "same structure"),
        (lambda x: og.while_loop(lambda s: True, lambda s: s > 0, x), "same dtypes"),
        (lambda x: og.scan(lambda s, v: s, x, x), "must return a pair"),
        (lambda x: og.scan(lambda s, v: (s, v), x, [x, x[1:]]), "must be equal"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(og.Error, match=message):
        build(og.Graph().input("x", "float32", [3]))


def test_only_what_is_on_the_path_blocks():
    g = og.load(
        parse("""m (float[2] x, bool c, int64 n) => (float[] y, float[] side) {
          gate = mine.Gate(x)
          y, side = Loop(n, "", x, x) <body = b (int64 i, bool e, float[] h, float[] u)
              => (bool d, float[] k, float[] v) {
            d = Greater(gate, gate)
            k, v = If(c) <
              then_branch = t () => (float[] p, float[2] q) { p = Sin(h)  q = mine.First(h) },
              else_branch = f () => (float[] r, float[2] s) { r = Cos(h)  s = mine.Second(u) }>
          }>
        }""")
    )
    og.grad(g["y"], g["x"])
    with pytest.raises(og.Error, match=r"First \(node 'q'\)[\s\S]*Second \(node 's'\)") as caught:
        og.grad(g["side"], g["x"])
    assert "Gate" not in str(caught.value)


def test_randomness_in_a_body_is_refused():
    x = og.Graph().input("x", "float32", [3])
    y, _ = og.scan(lambda h, _: (h * og.op("RandomUniformLike", h), None), x, length=2)
    with pytest.raises(og.Error, match="draws random numbers"):
        og.grad(y, x)
