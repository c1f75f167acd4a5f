"""Functions as exporters spell them, and functions that saturate, each with its reference."""

import math

import numpy as np
import onnx

import onnxgrad as og
from support import taylor

# Exporters store their constants as weights, whose values no derivative may count on.
NUMBERS = "float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}, float k = {1.5},"
NUMBERS += "float pi = {3.1415927}, float right = {1.5707964}, int64[1] last = {1}"

ON_AXES = [(1, 0), (-2, 0), (0, 3), (1.5, 1e-22), (1, 1), (-1, -2)]
TIES = [(0, 0), (1.25, 1.25), (-1, 2), (3, 0.5)]
LEGS = [(2, 2), (-1, 1), (0, 3), (3, 4)]


def huber(d):
    is_near = np.abs(d.value) < 1.5
    return taylor.where(is_near, d * d * 0.5, (d * np.sign(d.value) - 0.75) * 1.5)


def sinc(t):
    total = t * 0
    for k in reversed(range(20)):
        total = total * t * t + (-1) ** k / math.factorial(2 * k + 1)
    return total


# The nodes from a and b to y, the function, and the points.
SPELLINGS = {
    "atan2_torch": (
        """q = Div(a, b) t = Atan(q) up = Greater(a, zero) p = Add(t, pi) m = Sub(t, pi)
        u = Where(up, p, m) left = Less(b, zero) r = Where(left, u, t) n = IsNaN(r)
        y = Where(n, zero, r)""",
        *(taylor.arctan2, ON_AXES),
    ),
    "atan2_jax": (
        """q = Div(a, b) t = Atan(q) up = GreaterOrEqual(a, zero) p = Add(t, pi) m = Sub(t, pi)
        u = Where(up, p, m) down = Neg(right) v = Where(up, right, down) left = Less(b, zero)
        r = Where(left, u, v) is_right = Greater(b, zero) y = Where(is_right, t, r)""",
        *(taylor.arctan2, ON_AXES),
    ),
    "atan2_tf": (
        """s = Sign(b) m = Mul(s, s) o = Sub(m, one) u = Add(b, o) q = Div(a, u) t = Atan(q)
        y = Mul(m, t)""",
        *(taylor.arctan2, ON_AXES),
    ),
    "atan_of_exp": (
        "d = Sub(a, b) e = Exp(d) y = Atan(e)",
        lambda a, b: -taylor.arctan(taylor.exp(b - a)),
        [(100, 0), (50, 0), (1, 1)],
    ),
    "atan_of_huge": (
        "p = Mul(a, b) y = Atan(p)",
        lambda a, b: -taylor.arctan(1 / (a * b)),
        [(1, 1e30), (1, 2)],
    ),
    "logaddexp_torch": (
        "p = Exp(a) q = Exp(b) s = Add(p, q) y = Log(s)",
        *(taylor.logaddexp, [*TIES, (100, 99), (-120, -121)]),
    ),
    "logaddexp_jax": (
        """m = Max(a, b) d = Sub(a, b) s = Abs(d) n = Neg(s) e = Exp(n) p = Add(e, one) l = Log(p)
        y = Add(m, l)""",
        *(taylor.logaddexp, TIES),
    ),
    "cross_entropy_with_logits": (
        """r = Relu(a) p = Mul(a, b) d = Sub(r, p) s = Abs(a) n = Neg(s) l = Softplus(n)
        y = Add(d, l)""",
        *(lambda a, b: taylor.softplus(a) - a * b, TIES),
    ),
    "smooth_l1_torch": (
        """d = Sub(a, b) s = Abs(d) h = Mul(half, s) q = Mul(h, s) c = Mul(half, k) o = Sub(s, c)
        l = Mul(k, o) near = Less(s, k) y = Where(near, q, l)""",
        *(lambda a, b: huber(a - b), TIES),
    ),
    "huber_jax": (
        """d = Sub(a, b) s = Abs(d) m = Min(s, k) o = Sub(s, m) p = Pow(m, two) q = Mul(half, p)
        l = Mul(k, o) y = Add(q, l)""",
        *(lambda a, b: huber(a - b), TIES),
    ),
    "hypot_jax": (
        """p = Abs(a) q = Abs(b) hi = Max(p, q) lo = Min(p, q) z = Equal(hi, zero)
        d = Where(z, one, hi) r = Div(lo, d) s = Mul(r, r) t = Add(one, s) u = Sqrt(t)
        y = Mul(hi, u)""",
        *(taylor.hypot, LEGS),
    ),
    "xlogy_torch": (
        """bad = IsNaN(b) none = Equal(a, zero) l = Log(b) p = Mul(a, l) q = Where(bad, b, p)
        y = Where(none, a, q)""",
        *(lambda a, b: a * taylor.log(b), [(0, 0.25), (0, 3), (2, 0.5)]),
    ),
    "xlog1py_torch": (
        """bad = IsNaN(b) none = Equal(a, zero) s = Add(b, one) l = Log(s) p = Mul(a, l)
        q = Where(none, zero, p) y = Where(bad, b, q)""",
        *(lambda a, b: a * taylor.log1p(b), [(0, -0.25), (0, 3), (2, 0.5)]),
    ),
    "sinc_torch": (
        """d = Sub(a, b) t = Mul(d, pi) none = Equal(d, zero) s = Sin(t) q = Div(s, t)
        y = Where(none, one, q)""",
        lambda a, b: sinc((a - b) * float(np.float32(np.pi))),
        [(0, 0), (1.25, 1.25), (1e-4, 0), (0.3, 0), (1, 0.25)],
    ),
    "power_spectrum": (
        "p = Mul(a, a) q = Mul(b, b) s = Add(p, q) r = Sqrt(s) y = Mul(r, r)",
        *(lambda a, b: a * a + b * b, [*TIES, (1e-22, 0)]),
    ),
    "length_squared": (
        "p = Mul(a, a) q = Pow(b, two) s = Add(p, q) r = Sqrt(s) y = Pow(r, two)",
        *(lambda a, b: a * a + b * b, [*TIES, (1e-22, 0)]),
    ),
}


def model_of(nodes, shape="n"):
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    graph = f"f (float[{shape}] a, float[{shape}] b) => (float[n] y) <{NUMBERS}>"
    return onnx.parser.parse_model(f"{header} {graph} {{ {nodes} }}")


FAR = [-60, -30, -19, -12, -7, -4.5, 4.5, 7, 12, 19, 30, 60]
NORMAL = [-12, -9, -6.5, -5.4, -4.6, -3.9, -3.7, -3.5, -3, 3, 5, 9]


def op(name, **attrs):
    return lambda x: og.op(name, x, **attrs)


def stored(x, number):
    """A number as exporters write it."""
    return x.graph.weight(f"w{len(x.graph.weights)}", np.float32(number))


def normal_distribution(x):
    return taylor.erfc(x * -math.sqrt(0.5)) * 0.5


def logits(x):
    """The class in the middle leads by x."""
    return og.stack([og.zeros_like(x), x, og.zeros_like(x) - 1], 1)


def labels(x):
    return og.ones(x.shape, "int64")


def surprise(x):
    return taylor.softplus(math.log1p(math.exp(-1)) - x)


def picked(rows):
    return og.squeeze(og.take_along_axis(rows, labels(rows[:, :1]), 1), 1)


def gated(name, gate, **attrs):
    """One step of a recurrent layer of one unit from a state of 0.5, with x fed to one gate."""

    def layer(x):
        count = {"LSTM": 4, "GRU": 3}[name]
        w, r = np.eye(count, dtype="f")[gate].reshape(1, count, 1), np.zeros([1, count, 1], "f")
        state = og.full([1, x.shape[0], 1], 0.5, x.dtype)
        inputs = [x[None, :, None], w, r, np.full([1, 2 * count], 0.25, "f"), None, state, state]
        y = og.op(name, *inputs[: count + 3], hidden_size=1, **attrs)
        return (y if isinstance(y, og.Tensor) else y[0])[0, 0, :, 0]

    return layer


def lstm(i, o, f):
    return taylor.sigmoid(o) * taylor.tanh(
        taylor.sigmoid(f) * 0.5 + taylor.sigmoid(i) * math.tanh(0.5)
    )


def gru(z, r, reset_bias):
    candidate = taylor.tanh(taylor.sigmoid(r) * reset_bias + (0.5 - reset_bias))
    return taylor.sigmoid(z) * 0.5 + taylor.sigmoid(-z) * candidate


# The function, its reference, and where to compare them.
TAILS = {
    "sigmoid": (og.sigmoid, taylor.sigmoid, FAR),
    "logistic": (lambda x: 1 / (1 + og.exp(-x)), taylor.sigmoid, [-100, *FAR]),
    "logistic_of_weights": (
        lambda x: stored(x, 1) / (stored(x, 1) + og.exp(-x)),
        *(taylor.sigmoid, [-100, *FAR]),
    ),
    "share": (
        lambda x: og.exp(x) / (stored(x, 2) + og.exp(x)),
        *(lambda x: taylor.sigmoid(x - math.log(2)), FAR),
    ),
    "share_past_a_pole": (
        lambda x: 1 / (stored(x, -2) + og.exp(x)),
        *(lambda x: 1 / (taylor.exp(x) - 2), FAR),
    ),
    "softplus_of_weights": (lambda x: og.log(stored(x, 1) + og.exp(x)), taylor.softplus, FAR),
    "softplus_less_logit": (lambda x: og.softplus(x) - x, lambda x: taylor.softplus(-x), FAR),
    "cross_entropy_with_logits": (
        lambda x: og.relu(x) - x * stored(x, 1) + og.log1p(og.exp(-abs(x))),
        *(lambda x: taylor.softplus(-x), FAR),
    ),
    "gate_after_a_view": (lambda x: (og.sigmoid(x)[:, None] * x[:, None])[:, 0], taylor.silu, FAR),
    "log_of_torch_softplus": (
        lambda x: og.log(og.where(x > stored(x, 20), x, og.softplus(x)) / stored(x, 2)),
        lambda x: x + taylor.log(taylor.softplus(x) * taylor.exp(-x)),
        [-19, -12, -7, 4.5],
    ),
    "softplus": (og.softplus, taylor.softplus, FAR),
    "silu": (og.silu, taylor.silu, FAR),
    "quick_gelu": (lambda x: x * og.sigmoid(x * 1.25), lambda x: x * taylor.sigmoid(x * 1.25), FAR),
    "Mish": (
        op("Mish"),
        lambda x: x * 2 * (taylor.sigmoid(taylor.softplus(x) * 2) - 0.5),
        FAR[2:-1],
    ),
    "Elu": (op("Elu"), taylor.elu, FAR),
    "Gelu": (op("Gelu"), taylor.gelu, NORMAL),
    "gelu_in_steps": (lambda x: x * (og.erf(x / 2**0.5) + 1) * 0.5, taylor.gelu, NORMAL),
    "gelu_tanh": (lambda x: og.gelu(x, True), lambda x: taylor.gelu(x, True), NORMAL[1:]),
    "gelu_tanh_in_steps": (
        lambda x: 0.5 * x * (1 + og.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
        *(lambda x: taylor.gelu(x, True), NORMAL[1:]),
    ),
    "Softsign": (op("Softsign"), lambda x: 1 / (1 - x) - 1, [-1e8, -1e5, -300]),
    "log_softplus": (
        lambda x: og.log(og.softplus(x)),
        lambda x: x + taylor.log(taylor.softplus(x) * taylor.exp(-x)),
        [-19, -12, -7, 4.5],
    ),
    "log_sigmoid": (lambda x: og.log(og.sigmoid(x)), lambda x: -taylor.softplus(-x), FAR),
    "log_complement": (lambda x: og.log(1 - og.sigmoid(x)), lambda x: -taylor.softplus(x), FAR),
    "focal": (lambda x: (1 - og.sigmoid(x)) ** 2, lambda x: taylor.sigmoid(-x) ** 2, FAR[1:-1]),
    "softmax": (lambda x: og.softmax(logits(x))[:, 1], lambda x: taylor.exp(-surprise(x)), FAR),
    "log_of_softmax": (lambda x: -picked(og.log(og.softmax(logits(x)))), surprise, FAR),
    "cross_entropy": (
        lambda x: og.op("SoftmaxCrossEntropyLoss", logits(x), labels(x), reduction="none"),
        *(surprise, FAR),
    ),
    "logsumexp_less_logit": (
        lambda x: (lambda z: og.logsumexp(z, 1) - picked(z))(logits(x)),
        *(surprise, FAR),
    ),
    "logits_less_logsumexp": (
        lambda x: (lambda z: z - og.op("ReduceLogSumExp", z, [1]))(logits(x))[:, 1],
        *(lambda x: -surprise(x), FAR),
    ),
    "LSTM_input": (gated("LSTM", 0), lambda x: lstm(x + 0.5, x * 0 + 0.5, x * 0 + 0.5), FAR),
    "LSTM_output": (gated("LSTM", 1), lambda x: lstm(x * 0 + 0.5, x + 0.5, x * 0 + 0.5), FAR),
    "LSTM_forget": (gated("LSTM", 2), lambda x: lstm(x * 0 + 0.5, x * 0 + 0.5, x + 0.5), FAR),
    "GRU_update": (gated("GRU", 0), lambda x: gru(x + 0.5, x * 0, 0), FAR),
    "GRU_reset": (
        gated("GRU", 1, linear_before_reset=1),
        *(lambda x: gru(x * 0 + 0.5, x + 0.5, 0.25), FAR),
    ),
}
