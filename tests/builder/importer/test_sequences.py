"""The Sequence and Optional operators."""

import numpy as np
import pytest

import onnxgrad as og
from support.running import export, plain_session
from support.text_models import parse, variants_of, verify_text

MODELS = {
    "bounds_that_are_slices": (
        """m (double[4, 2] x, int64[3] offsets, int64[1] i) => (double[] y) {
          one = Constant<value = int64[1] {1}>()  j = Add(i, one)  k = Add(j, one)
          start = Slice(offsets, i, j)  end = Slice(offsets, j, k)  y = Slice(x, start, end)
        }""",
        [{"offsets": [0, 1, 4], "i": [1]}],
    ),
    "unbind": (
        """m (double[2, 3] x, int64 i) => (double[] a, double[] b, double[] c) {
          s = SplitToSequence<axis = -1, keepdims = 0>(x)
          last = Constant<value = int64 {-1}>()
          a = SequenceAt(s, last)  b = SequenceAt(s, i)
          c = ConcatFromSequence<axis = 0>(s)
        }""",
        [{"i": 1}, {"i": -3}],
    ),
    "unbind_by_ones": (
        """m (double[2, 3] x) => (double[] y) {
          one = Constant<value = int64 {1}>()
          s = SplitToSequence<axis = 1, keepdims = 0>(x, one)
          y = ConcatFromSequence<axis = 0, new_axis = 1>(s)
        }""",
        [{}],
    ),
    "uneven_chunks": (
        """m (double[5, 2] x, int64 i) => (double[] a, double[] b) {
          two = Constant<value = int64 {2}>()
          s = SplitToSequence(x, two)  a = SequenceAt(s, i)
          t = SequenceErase(s, i)  b = ConcatFromSequence<axis = 0>(t)
        }""",
        [{"i": 2}, {"i": 0}],
    ),
    "fed_lengths": (
        """m (double[2, 5] x, double[2, 2] v, int64[3] n, int64 i) => (double[] a, double[] b) {
          s = SplitToSequence<axis = 1>(x, n)  t = SequenceInsert(s, v, i)
          a = SequenceAt(s, i)  b = ConcatFromSequence<axis = -1>(t)
        }""",
        [{"n": [1, 0, 4], "i": -1}, {"n": [3, 1, 1], "i": 0}],
    ),
    "static_list_of_two_ranks": (
        """m (double[2] a, double[2, 3] b) => (double[] y) {
          zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
          e = SequenceEmpty<dtype = 11>()  f = SequenceInsert(e, b)  g = SequenceInsert(f, a, zero)
          h = SequenceErase(g)  p = SequenceAt(h, zero)  q = SequenceAt(g, one)  y = MatMul(p, q)
        }""",
        [{}],
    ),
    "list_grows_in_a_loop": (
        """m (double[3, 2] x, double[2] w) => (double[] y) {
          s = SplitToSequence<keepdims = 0>(x)  n = SequenceLength(s)
          e = SequenceEmpty<dtype = 11>()
          h, out = Loop(n, "", w, e) <body = b (int64 i, bool c, double[] p, seq(double[]) l)
              => (bool d, double[] q, seq(double[]) m) {
            d = Identity(c)  row = SequenceAt(s, i)  z = Mul(p, row)  q = Sin(z)
            k = SequenceInsert(l, q)  m = SequenceInsert(k, z)
          }>
          y = ConcatFromSequence<axis = 1, new_axis = 1>(out)
        }""",
        [{}],
    ),
    "list_is_read_as_it_grows": (
        """m (double[2] x, int64 n) => (double[] y) {
          first = SequenceConstruct(x)
          out = Loop(n, "", first) <body = b (int64 i, bool c, seq(double[]) l)
              => (bool d, seq(double[]) m) {
            d = Identity(c)  p = SequenceAt(l, i)  s = Sin(p)  q = Concat<axis = 0>(s, x)
            m = SequenceInsert(l, q)
          }>
          y = ConcatFromSequence<axis = 0>(out)
        }""",
        [{"n": 2}, {"n": 0}],
    ),
    "appended_in_a_branch": (
        """m (double[3, 2] x) => (double[] y) {
          e = SequenceEmpty<dtype = 11>()  n = Constant<value = int64 {3}>()
          out = Loop(n, "", e) <body = b (int64 i, bool c, seq(double[]) l)
              => (bool d, seq(double[]) m) <int64 one = {1}> {
            d = Identity(c)  skip = Equal(i, one)
            m = If(skip) <
              then_branch = t () => (seq(double[]) r) { r = Identity(l) },
              else_branch = f () => (seq(double[]) s) { v = Gather(x, i)  s = SequenceInsert(l, v) }>
          }>
          y = ConcatFromSequence<axis = 0, new_axis = 1>(out)
        }""",  # noqa: E501
        [{}],
    ),
    "map": (
        """m (double[3, 2] x, double w) => (double[] y, double[] z) {
          s = SplitToSequence(x)  l = SequenceConstruct(x, x)
          t = SequenceMap(s, w) <body = b (double[] a, double v) => (double[] r) { r = Mul(a, v) }>
          u = SequenceMap(l) <body = e (double[] f) => (double[] g) { g = Sin(f) }>
          y = ConcatFromSequence<axis = 1>(t)  z = ConcatFromSequence<axis = 0>(u)
        }""",
        [{}],
    ),
    "optional": (
        """m (double[2] x) => (double[] y) {
          o = Optional(x)  has = OptionalHasElement(o)
          y = If(has) <
            then_branch = t () => (double[] r) { v = OptionalGetElement(o)  r = Sin(v) },
            else_branch = f () => (double[] s) { s = Identity(x) }>
        }""",
        [{}],
    ),
}


@variants_of(MODELS)
def test_model(name, dynamic, full, provider):
    verify_text(*MODELS[name], dynamic, full, provider)


def test_sequences_off_the_path_pass_through(provider):
    model = parse("""m (float[N] x, seq(float[M]) s, optional(float[2]) o, int64 n)
        => (float[] y, seq(float[]) longer, seq(float[]) grown, seq(float[]) mine) {
      zero = Constant<value = int64 {0}>()
      a = SequenceAt(s, zero)  b = OptionalGetElement(o)  c = Mul(a, b)  y = Mul(x, c)
      longer = SequenceInsert(s, x)  e = SequenceEmpty()
      grown, mine = Loop(n, "", s, e) <body = f (int64 i, bool g, seq(float[]) l, seq(float[]) k)
          => (bool d, seq(float[]) m, seq(float[]) j) {
        d = Identity(g)  m = SequenceInsert(l, y)  j = SequenceInsert(k, x)
      }>
    }""")
    pair = np.float32([2, 3])
    feeds = {"x": pair + 1, "s": [pair, np.float32([7])], "o": pair * 2, "n": np.array(2)}
    g = og.load(model)
    both = export([*g.outputs.values(), og.grad(g["y"], g["x"])])
    *values, slope = plain_session(both, provider).run(None, feeds)
    np.testing.assert_equal(values, plain_session(model, provider).run(None, feeds))
    np.testing.assert_equal(slope, [8, 18])


def test_state_that_starts_as_an_optional_passes_through(provider):
    model = parse("""m (optional(seq(float[2])) o, float[2] x, int64 n) => (seq(float[2]) s) {
      s = Loop(n, "", o) <body = f (int64 i, bool c, optional(seq(float[2])) l)
          => (bool d, seq(float[2]) m) {
        d = Identity(c)  k = OptionalGetElement(l)  m = SequenceInsert(k, x)
      }>
    }""")
    feeds = {"o": [np.float32([1, 2])], "x": np.float32([3, 4]), "n": np.array(2)}
    (found,) = plain_session(export(og.load(model).outputs.values()), provider).run(None, feeds)
    np.testing.assert_equal(np.stack(found), [[1, 2], [3, 4], [3, 4]])


def test_a_path_through_a_fed_sequence_is_refused():
    g = og.load(
        parse("""m (float[2] x, seq(float[2]) s) => (float[] y) {
          t = SequenceInsert(s, x)  y = ConcatFromSequence<axis = 0>(t)
        }""")
    )
    with pytest.raises(og.Error, match=r"SequenceInsert[\s\S]*ConcatFromSequence"):
        og.grad(g["y"], g["x"])


def test_a_map_whose_body_declares_no_types():
    g = og.load(
        parse("""m (float[2] a, float[3] b) => (float[5] y) {
          s = SequenceConstruct(a, b)
          t = SequenceMap(s) <body = f (item) => (square) { square = Mul(item, item) }>
          y = ConcatFromSequence<axis = 0>(t)
        }""")
    )
    session = plain_session(export([og.grad(g["y"], g["b"])], [g["b"]]))
    assert session.run(None, {"b": np.float32([1, 2, 3])})[0].tolist() == [2, 4, 6]
