"""Gradient descent with the gradient summed over shards of data, each in a Ray actor.

python examples/ray_gradients.py [--address auto] [--shards 2] [--steps 200]
"""

import argparse
import contextlib
import os
import site
import tempfile
from pathlib import Path

import numpy as np

import onnxgrad as og

SHAPES = {"hidden": (2, 16), "bias": (16,), "head": (16,)}


def gradient_session():
    """From a shard and the weights to its squared error, and the gradient in each weight."""
    g = og.Graph()
    x, target = g.input("x", "float32", ["n", 2]), g.input("target", "float32", ["n"])
    hidden, bias, head = (g.input(name, "float32", shape) for name, shape in SHAPES.items())
    loss = og.sum((og.tanh(x @ hidden + bias) @ head - target) ** 2)
    gradients = og.grad(loss, [hidden, bias, head])
    outputs = {f"grad_{name}": each for name, each in zip(SHAPES, gradients, strict=True)}
    return og.Session({"loss": loss, **outputs}, threads=1)


class Shard:
    """Receives the pickled Session and its part of the data once."""

    def __init__(self, session, x, target):
        self.session, self.data = session, {"x": x, "target": target}

    def run(self, weights):
        return self.session.run({**self.data, **weights})


@contextlib.contextmanager
def cluster(address, cpus):
    """Join the cluster at `address`, or start one that keeps to the loopback interface."""
    with tempfile.TemporaryDirectory() as home:
        options = {"address": address}
        if address is None:
            # Without this file Ray asks the cloud providers' metadata services where it runs,
            # even with usage statistics off.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.update(
                PYTHONUSERBASE=site.getuserbase(),
                HOME=home,
                RAY_USAGE_STATS_ENABLED="0",
                # Despite its name, on every system this makes Ray use 127.0.0.1 alone.
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            )
            options = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
        # Ray reads those variables when it is imported.
        import ray

        with ray.init(**options):
            yield ray


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running cluster; the default starts a local one")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1001, 2))
    target = np.sin(2 * x[:, 0]) - x[:, 1]
    weights = {name: rng.normal(0, 0.5, shape) for name, shape in SHAPES.items()}
    session = gradient_session()

    with cluster(arguments.address, arguments.shards) as ray:
        parts = (np.array_split(each, arguments.shards) for each in (x, target))
        shards = [ray.remote(Shard).remote(session, *part) for part in zip(*parts, strict=True)]
        for step in range(arguments.steps):
            results = ray.get([shard.run.remote(weights) for shard in shards])
            total = {name: sum(result[name] for result in results) for name in results[0]}
            if step == 0:
                whole = Shard(session, x, target).run(weights)
                gap = max(abs(total[k] - whole[k]).max() / abs(whole[k]).max() for k in whole)
                print(f"shards against one process: {gap:.1e}")
            if step in (0, arguments.steps - 1):
                print(f"step {step}: loss {total['loss'] / len(x):.4f}")
            weights = {k: w - 0.1 * total[f"grad_{k}"] / len(x) for k, w in weights.items()}


if __name__ == "__main__":
    main()
