"""How many planted faults og.check catches in small models whose inputs are badly scaled.

Each model adds up terms whose weights span eight decades, of features whose units span twelve, and
gives results that span six. One term goes through an operator whose rule is then spoilt. The same
model must also pass with the right rule.
"""

import argparse
import contextlib
from collections import Counter

import numpy as np

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.gradgen.registry import JVP, TRANSPOSE

# The sound terms use none of these primitives.
SUSPECTS = {
    P.Sin: lambda a, b: og.sin(a * b),
    P.Exp: lambda a, b: og.exp(a) * b,
    P.Log: lambda a, b: og.log(a + b),
    P.Sqrt: lambda a, b: og.sqrt(a) * b,
    P.Relu: lambda a, b: og.relu(a - 0.4) * b,
    P.Div: lambda a, b: a / (1 + b),
    P.Pow: lambda a, b: a**b,
    P.Sub: lambda a, b: og.tanh(a * a - b),
    P.MatMul: lambda a, b: (a @ b.T).sum(1, keepdims=True),
    P.CumSum: lambda a, b: og.cumsum(a * b, 0),
}
BINARY = (P.Div, P.Pow, P.Sub, P.MatMul)
SOUND = [
    lambda a, b: og.tanh(a),
    lambda a, b: a * a,
    lambda a, b: a * og.tanh(b),
    lambda a, b: og.maximum(a, 0.5),
]
FACTORS = {"a wrong sign": -1, "a factor of 2": 2, "a factor of 1.01": 1.01}
FAULTS = [*FACTORS, "a lost term"]


def model(rng, op):
    g, dtype = og.Graph(), rng.choice(["float32", "float64"])
    feeds, features = {}, []
    for i in range(rng.integers(1, 4)):
        units = 10 ** rng.uniform(-6, 6, rng.integers(2, 5))
        x = g.input(f"x{i}", dtype, ["n", len(units)])
        feeds[x.name] = units * rng.uniform(0.2, 1, (4, len(units)))
        scaled = x * (1 / units).astype(dtype)
        features += [scaled[:, j : j + 1] for j in range(len(units))]

    def term(function):
        a, b = rng.choice(len(features), 2, replace=False)
        return function(features[a], features[b]) * 10 ** rng.uniform(-8, 0)

    columns = []
    for _ in range(rng.integers(1, 4)):
        terms = [term(SOUND[i]) for i in rng.integers(len(SOUND), size=rng.integers(1, 5))]
        terms += [] if columns else [term(SUSPECTS[op])]
        columns.append(sum(terms[1:], terms[0]) * 10 ** rng.uniform(-3, 3))
    y = og.concatenate(columns, 1)
    return y.sum() if rng.random() < 0.25 else y, list(g.inputs.values()), feeds


@contextlib.contextmanager
def planted(table, op, fault):
    rule = table[op]

    def spoilt(*args):
        if fault in FACTORS:
            return [t if t is None else t * FACTORS[fault] for t in rule(*args)]
        if table is JVP and op in BINARY:
            return rule(*args[:-1], [args[-1][0], None])
        return [*rule(*args)[:-1], None]

    table[op] = spoilt
    try:
        yield
    finally:
        table[op] = rule


def outcome(y, xs, feeds):
    try:
        return "caveat" if og.check(y, xs, feeds, order=1, provider="cpu").caveats else "clean"
    except og.CheckError as error:
        return error.report.verdict


def trial(seed):
    """The fault, and what the check says with and without it."""
    rng = np.random.default_rng(seed)
    op, fault = list(SUSPECTS)[seed % len(SUSPECTS)], FAULTS[rng.integers(len(FAULTS))]
    table = TRANSPOSE if op in (P.MatMul, P.CumSum) and rng.random() < 0.7 else JVP
    arguments = model(rng, op)
    with planted(table, op, fault):
        spoilt = outcome(*arguments)
    return fault, spoilt, outcome(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    counts = Counter()
    for seed in range(options.first_seed, options.first_seed + options.models):
        fault, spoilt, sound = trial(seed)
        counts.update([(fault, spoilt), ("none", sound)])
        if spoilt != "wrong" or sound != "clean":
            print(f"Seed {seed}: {spoilt} with {fault}, and {sound} without.")
    print("| Planted fault | Wrong | Cannot tell | Passed with a caveat | Passed cleanly |")
    print("|---" * 5 + "|")
    for fault in [*FAULTS, "none"]:
        cells = (counts[fault, each] for each in ("wrong", "cannot tell", "caveat", "clean"))
        print(f"| {fault.capitalize()} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
