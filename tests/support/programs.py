"""Random programs under random stacks of derivatives, built at once as Tensors and as series."""

import math
import random
from typing import Any, NamedTuple

import numpy as np

import onnxgrad as og
from support import taylor

# `m` is either module. These keep the shape.
UNARY = {
    **{
        name: lambda m, a, name=name: getattr(m, name)(a)
        for name in [
            "sin",
            "tanh",
            "exp",
            "sigmoid",
            "softplus",
            "silu",
            "gelu",
            "elu",
            "relu",
            "abs",
            "arctan",
            "erfc",
        ]
    },
    # These are NaN or infinite for about half of the elements.
    "sqrt": lambda m, a: m.sqrt(a),
    "log": lambda m, a: m.log(a),
    "log1p": lambda m, a: m.log1p(a * 2),
    "pole": lambda m, a: 1 / m.relu(a),
    "power": lambda m, a: a**1.5,
    "guarded_sqrt": lambda m, a: m.where(a > 0.1, m.sqrt(a), a * 0.5),
    "guarded_log": lambda m, a: m.where(a > 0.1, a * m.log(a), 0),
    "affine": lambda m, a: 1 - a * 1.5,
    "square": lambda m, a: a * a,
    "cube": lambda m, a: a**3,
    "clip": lambda m, a: m.clip(a, -0.4, 0.7),
    "gelu_tanh": lambda m, a: m.gelu(a, True),
    "triu": lambda m, a: m.triu(a),
    "layer_norm": lambda m, a: m.layer_norm(a, epsilon=0.5),
    "log_sigmoid": lambda m, a: m.log(m.sigmoid(a)),
    "logistic": lambda m, a: 1 / (1 + m.exp(-a)),
    "softsign": lambda m, a: a / (1 + m.abs(a)),
    "mish": lambda m, a: a * m.tanh(m.softplus(a)),
    "huber": lambda m, a: m.where(m.abs(a) > 0.6, m.abs(a) - 0.3, m.abs(a) * m.abs(a) / 1.2),
}
BINARY = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / b,
    "exponent": lambda m, a, b: (a * a + 0.5) ** b,
    "maximum": lambda m, a, b: m.maximum(a, b),
    "where": lambda m, a, b: m.where(b > 0.2, a, b),
    "where_zero": lambda m, a, b: m.where(b > -0.2, a, 0),
    "logaddexp": lambda m, a, b: m.logaddexp(a, b),
    "arctan2": lambda m, a, b: m.arctan2(a, b),
    "hypot": lambda m, a, b: m.hypot(a, b),
    "gate": lambda m, a, b: m.sigmoid(b) * a + (1 - m.sigmoid(b)) * b,
    "angle": lambda m, a, b: m.arctan(a / b),
    "length": lambda m, a, b: m.sqrt(a**2 + b * b),
    "log_of_sum": lambda m, a, b: m.log(m.exp(a) + m.exp(b)),
    "folded_logaddexp": lambda m, a, b: m.maximum(a, b) + m.log(1 + m.exp(-m.abs(a - b))),
}
# These take an axis, and may fail on some shapes.
ALONG = {
    **{
        name: lambda m, a, b, axis, name=name: getattr(m, name)(a, axis)
        for name in ["softmax", "log_softmax", "cumsum", "cumprod", "flip"]
    },
    **{
        name: lambda m, a, b, axis, name=name: getattr(m, name)(a, axis, keepdims=True)
        for name in ["sum", "mean", "max", "prod", "logsumexp", "norm"]
    },
    "log_of_softmax": lambda m, a, b, axis: m.log(m.softmax(a, axis)),
    "matmul": lambda m, a, b, axis: a @ b,
    "gram": lambda m, a, b, axis: m.transpose(a) @ b if axis else a @ m.transpose(b),
    "concatenate": lambda m, a, b, axis: m.concatenate([a, b], axis),
    "transpose": lambda m, a, b, axis: m.transpose(a),
    "reshape": lambda m, a, b, axis: m.reshape(a, a.shape[::-1]),
    "flatten": lambda m, a, b, axis: m.reshape(a, [(1, a.size), (a.size, 1)][axis]),
    "first": lambda m, a, b, axis: a[:, :1] if axis else a[:1],
    "rest": lambda m, a, b, axis: a[:, 1:] if axis else a[1:],
    "stride": lambda m, a, b, axis: a[::2, ::-1],
    "take": lambda m, a, b, axis: m.take(a, [-1, 0, -1], axis),
    "index_add": lambda m, a, b, axis: m.index_add(a, [0, 0], axis, m.take(b, [0, -1], axis)),
    "pad": lambda m, a, b, axis: m.pad(a, (1, 0), "edge" if axis else "constant"),
    "roll": lambda m, a, b, axis: m.roll(a, 1, axis),
    "tile": lambda m, a, b, axis: m.tile(a, [1 + axis, 2 - axis]),
    "broadcast": lambda m, a, b, axis: m.broadcast_to(a, b.shape),
}
SHAPES = [(2, 2)] * 3 + [(2, 3), (3, 2), (3, 1), (1, 2), (2, 1), (1, 1)] * 2 + [(0, 2), (2, 0)]
ORDERS = {"grad": 1, "jvp": 1, "jacobian": 1, "hvp": 2, "hessian": 2, "laplacian": 2}
MOST_ELEMENTS = 150


class Precision(NamedTuple):
    # How near a kink or a pole an element may be, how large, and how far off for its size.
    margin: float
    largest: float
    tolerance: float


PRECISIONS = {"float64": Precision(1e-3, 1e5, 1e-9), "float32": Precision(3e-2, 1e2, 2e-4)}


class Value(NamedTuple):
    tensor: Any
    series: taylor.Series


class Program:
    """`y`, the `feeds` on which it must equal `expected`, and a `story` of how it was made."""

    def __init__(self, seed, edit=None, edit_file=lambda model: model):
        """`edit` changes y before each derivative, and `edit_file` each file that is loaded."""
        self.edit, self.edit_file = edit, edit_file
        self.choose, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.choose.choice(["float64", "float64", "float32"])
        self.is_dynamic = self.choose.random() < 0.6
        self.precision, self.scale = PRECISIONS[self.dtype], 1.0
        self.graph, self.feeds, self.story = og.Graph(), {}, [self.dtype]
        with np.errstate(all="ignore"):
            y = self._built(self.choose.choice([1, 1, 2, 2, 2, 3]))
        self.y, self.expected = y.tensor, y.series.value
        self.tolerance = self.precision.tolerance * max(
            self.scale, np.abs(self.expected).max(initial=0)
        )

    def _built(self, order):
        self._declare_variables(order)
        # Each order multiplies the size of the graph.
        y = self._extended(self.choose.randint(*{1: (3, 8), 2: (2, 5), 3: (1, 3)}[order]))
        while order:
            y = self._finite_part(y)
            y = self._reloaded(y) if self.choose.random() < 0.3 else y
            if self.edit:
                variables = [x.tensor for x, _ in self.variables]
                y = y._replace(tensor=self.edit(y.tensor, variables, len(self.story)))
            y, spent = self._derivative(y, order)
            order -= spent
            if order and self.choose.random() < 0.4:
                self.pool.append(y)
                y = self._extended(1)
        return y

    def _fed(self, array):
        name = f"in{len(self.feeds)}"
        self.feeds[name] = array
        shape = [None] * array.ndim if self.is_dynamic else array.shape
        return self.graph.input(name, array.dtype, shape)

    def _random(self, shape):
        return self.numbers.uniform(-1.5, 1.5, shape).astype(self.dtype)

    def _declare_variables(self, order):
        """Two inputs, and in some programs a value computed from the first."""
        shapes = [self.choose.choice(SHAPES) for _ in range(2)]
        shapes += shapes[:1] if self.choose.random() < 0.25 else []
        starts = np.cumsum([0, *map(math.prod, shapes)])
        self.space = taylor.Space(int(starts[-1]), order, self.precision.margin)
        self.pool, self.variables = [], []
        self.story.append(f"{'dynamic' if self.is_dynamic else 'static'} {shapes}")
        for shape, start in zip(shapes, starts, strict=False):
            if len(self.pool) < 2:
                array = self._random(shape)
                x = Value(self._fed(array), self.space.variables(array, start))
            else:
                name = self.choose.choice(["sigmoid", "tanh", "exp", "softplus", "square"])
                shift = self.space.variables(np.zeros(shape), start)
                first = self.pool[0]
                x = Value(UNARY[name](og, first.tensor), UNARY[name](taylor, first.series) + shift)
                self.story.append(f"v2 = {name}(v0)")
            self.pool.append(x)
            self.variables.append((x, start + np.arange(math.prod(shape)).reshape(shape)))

    def _picked(self, table):
        name = self.choose.choice(list(table))
        return name, table[name]

    def _body(self, depth):
        """A function of (m, a, b) that keeps the shape of a."""
        if depth and self.choose.random() < 0.25:
            return self._control_flow(depth - 1)
        (inner, f), (outer, g) = self._picked(UNARY), self._picked(BINARY)
        if self.choose.random() < 0.3:
            return inner, lambda m, a, b: f(m, a)
        return f"{outer}({inner}, sum)", lambda m, a, b: g(m, f(m, a), m.sum(b[:1]) + 0.3)

    def _control_flow(self, depth):
        (one, f), (two, g) = self._body(depth), self._body(depth)
        steps = self.choose.randint(0, 3)

        def branch(m, a, b):
            return m.cond(m.sum(b[:1]) > 0.1, lambda a: f(m, a, b), lambda a: g(m, a, b), a)

        def repeat(m, a, b):
            def step(state):
                return state[0] + 1, f(m, state[1], b)

            return m.while_loop(lambda state: state[0] < steps, step, (0, a))[1]

        def fold(m, a, b):
            last, rows = m.scan(lambda a, row: (f(m, a, row[None]), g(m, a, row[None])), a, b)
            return last + m.sum(rows[1:], 0)

        kinds = {f"cond({one}, {two})": branch, f"while({steps}, {one})": repeat}
        return self._picked({**kinds, f"scan({one}, {two})": fold})

    def _step(self):
        kind, axis = self.choose.random(), self.choose.randrange(2)
        if kind < 0.3:
            name, f = self._picked(UNARY)
            return name, lambda m, a, b: f(m, a)
        if kind < 0.55:
            return self._picked(BINARY)
        if kind < 0.92:
            name, f = self._picked(ALONG)
            return f"{name}[{axis}]", lambda m, a, b: f(m, a, b, axis)
        return self._control_flow(int(self.space.degree < 3))

    def _extended(self, count):
        while count:
            last = len(self.pool) - 1
            i = last if self.choose.random() < 0.8 else self.choose.randint(0, last)
            j = self.choose.randint(0, last)
            (name, step), a, b = self._step(), self.pool[i], self.pool[j]
            try:
                series = self._tamed(step(taylor, a.series, b.series))
            except (ValueError, IndexError):
                continue
            is_dull = not _varies(series.coefficients[..., 1:]) and self.choose.random() < 0.9
            if series.size <= max(MOST_ELEMENTS // 4, a.series.size) and not is_dull:
                self.story.append(f"v{last + 1} = {name}(v{i}, v{j})")
                self.pool.append(Value(step(og, a.tensor, b.tensor), series))
                count -= 1
        return self.pool[-1]

    def _tamed(self, series):
        sizes = np.abs(series.coefficients).max(-1)
        series = series.unless(sizes > self.precision.largest)
        self.scale = sizes[sizes <= self.precision.largest].max(initial=self.scale)
        return series

    def _finite_part(self, y):
        """y without the elements that have no derivative. Nothing else may notice those."""
        is_kept = ~np.isnan(y.series.value)
        if is_kept.all():
            return y
        if self.choose.random() < 0.5:
            self.story.append("mask")
            return Value(
                og.where(self._fed(is_kept), y.tensor, 0), taylor.where(is_kept, y.series, 0)
            )
        self.story.append("gather")
        index = np.flatnonzero(is_kept)[None]
        pairs = zip((og, taylor), y, (self._fed(index), index), strict=True)
        return Value(*(m.take(m.reshape(each, (each.size,)), at, 0) for m, each, at in pairs))

    def _reloaded(self, y):
        self.story.append("reload")
        model = og.to_onnx({"y": y.tensor}, list(self.graph.inputs.values()))
        self.graph = og.load(self.edit_file(model))
        self.variables = [
            (x._replace(tensor=self.graph[f"in{i}"]), numbers)
            for i, (x, numbers) in enumerate(self.variables[:2])
        ]
        self.pool = [x for x, _ in self.variables]
        return y._replace(tensor=self.graph["y"])

    def _seed(self, like):
        """A tangent or cotangent, which may itself depend on the variables."""
        if self.choose.random() < 0.4:
            return Value(og.sin(like.tensor), taylor.sin(like.series))
        array = self._random(like.series.shape)
        return Value(self._fed(array), self.space.constant(array))

    def _derivative(self, y, order):
        weights = [
            1 if _varies(y.series.coefficients[..., 1 + numbers]) else 0.05
            for _, numbers in self.variables
        ]
        (which,) = self.choose.choices(range(len(weights)), weights)
        x, numbers = self.variables[which]
        powers = {"jacobian": 1, "hessian": 2}
        kind = self.choose.choice(
            [
                name
                for name, needed in ORDERS.items()
                for _ in range(2 if name in ("grad", "jvp") else 1)
                if needed <= order
                and y.series.size * numbers.size ** powers.get(name, 0) <= MOST_ELEMENTS
            ]
        )
        options = {"allow_unused": True}
        if kind in powers:
            options["mode"] = self.choose.choice(["forward", "reverse"])
            options["chunk_size"] = self.choose.choice([None, None, None, 2])
        self.story.append(f"{kind} in v{which} {options or ''}")
        seeds = [self._seed(y if kind == "grad" else x)] if kind in ("grad", "jvp", "hvp") else []
        try:
            tensor = getattr(og, kind)(y.tensor, x.tensor, *(s.tensor for s in seeds), **options)
        except og.Error as error:
            # An earlier derivative may have gone around the intermediate value.
            if which < 2 or "used its own formula" not in str(error):
                raise
            del self.variables[which]
            return self._derivative(y, order)
        series = y.series
        if kind == "hvp":
            series = taylor.grad(series, numbers, series * 0 + 1)
        elif kind == "hessian":
            series = taylor.jacobian(series, numbers)
        last = {"hvp": taylor.jvp, "hessian": taylor.jacobian}.get(kind) or getattr(taylor, kind)
        series = last(series, numbers, *(seed.series for seed in seeds))
        return Value(*map(_as_matrix, (og, taylor), (tensor, series))), ORDERS[kind]


def _varies(coefficients):
    return bool((np.abs(coefficients) > 1e-9).any())


def _as_matrix(m, x):
    return m.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
