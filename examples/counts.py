"""A Bayesian model of counts, sampled by Hamiltonian Monte Carlo from one ONNX file.

python examples/counts.py [--draws 2000] [--picture counts.png]
"""

import argparse
from typing import NamedTuple

import numpy as np

import onnxgrad as og

NAMES = ["intercept", "slope", "log dispersion"]
TRUTH = np.array([1.5, 0.7, 1.0])
LEAPS, WARM_UP = 12, 200


class Phase(NamedTuple):
    position: og.Tensor
    momentum: og.Tensor


def energy(position, x, counts):
    """Minus the log posterior of a negative binomial regression, with normal priors."""
    mean, dispersion = np.exp(position[0] + position[1] * x), np.exp(position[2])
    ways = og.special.gammaln(counts + dispersion) - og.special.gammaln(dispersion)
    share = mean / (mean + dispersion)
    likelihood = ways + og.special.xlogy(counts, share) + dispersion * np.log1p(-share)
    return np.sum(position**2) / (2 * 3.0**2) - np.sum(likelihood)


def save_transition(path):
    """One whole step of the chain. Its random numbers are inputs, so any runtime can drive it."""
    g = og.Graph()
    data = g.input("x", "float64", ["n"]), g.input("counts", "float64", ["n"])
    start = Phase(g.input("position", "float64", [3]), g.input("momentum", "float64", [3]))
    step, uniform = g.input("step", "float64", []), g.input("uniform", "float64", [])

    def leap(phase, _):
        halfway = phase.position + step / 2 * phase.momentum
        momentum = phase.momentum - step * og.grad(energy)(halfway, *data)
        return Phase(halfway + step / 2 * momentum, momentum), None

    def total(phase):
        return energy(phase.position, *data) + phase.momentum @ phase.momentum / 2

    end, _ = og.scan(leap, start, length=LEAPS)
    is_accepted = np.log(uniform) < total(start) - total(end)
    following = np.where(is_accepted, end.position, start.position)
    og.save({"next": following, "accepted": is_accepted}, path)


def sample(path, x, counts, draws, random):
    session, position, chain, accepted = og.Session(path, threads=1), np.ones(3), [], []
    for _ in range(WARM_UP + draws):
        noise = {"momentum": random.normal(size=3), "uniform": random.uniform()}
        feeds = {"x": x, "counts": counts, "position": position, "step": random.uniform(0.02, 0.06)}
        results = session.run(feeds | noise)
        position = results["next"]
        chain.append(position)
        accepted.append(results["accepted"])
    return np.array(chain[WARM_UP:]), np.mean(accepted[WARM_UP:])


def draw(x, counts, chain, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(6.8, 2.8), layout="constrained")
    grid = np.linspace(x.min(), x.max())
    left.plot(x, counts, ".", color="0.6")
    left.plot(grid, np.exp(chain[::40, 0] + chain[::40, 1] * grid[:, None]), "C0", alpha=0.2)
    left.set(title="Counts, and draws of their mean", xlabel="x")
    right.plot(chain[:, 1], chain[:, 2], ".", markersize=2)
    right.plot(*TRUTH[1:], "+", markersize=14)
    right.set(title="Posterior, and the true values", xlabel=NAMES[1], ylabel=NAMES[2])
    figure.savefig(path, dpi=90)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=2000, help="draws to keep")
    parser.add_argument("--picture", help="draw the data and the posterior into this file")
    options = parser.parse_args(args)

    random = np.random.default_rng(1)
    x = random.normal(size=120)
    mean, dispersion = np.exp(TRUTH[0] + TRUTH[1] * x), np.exp(TRUTH[2])
    counts = random.negative_binomial(dispersion, dispersion / (mean + dispersion))
    save_transition("counts.onnx")
    chain, accepted = sample("counts.onnx", x, counts, options.draws, random)
    print(f"{accepted:.0%} of the proposals were accepted")
    for name, draws, true in zip(NAMES, chain.T, TRUTH, strict=True):
        print(f"{name}: {draws.mean():.2f} +- {draws.std():.2f} (made with {true})")
    if options.picture:
        draw(x, counts, chain, options.picture)
    return x, counts, chain


if __name__ == "__main__":
    main()
