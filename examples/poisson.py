"""A physics-informed network that solves a Poisson problem, trained by an exported step.

python examples/poisson.py [--picture solution.png]

The problem is -laplacian(u) = f on the unit square, with u = 0 on its edge.
"""

import argparse
import itertools

import numpy as np
from numpy import pi

import onnxgrad as og

STEPS, POINTS, WIDTHS = 400, 64, (2, 24, 24, 1)


def solution(points):
    """Known for this f, and used only to measure the error."""
    x, y = points.T
    return np.exp(x) * np.sin(pi * x) * np.sin(2 * pi * y)


def source(points):
    x, y = points[:, :1], points[:, 1:]
    along_x = (5 * pi**2 - 1) * og.sin(pi * x) - 2 * pi * og.cos(pi * x)
    return og.exp(x) * along_x * og.sin(2 * pi * y)


def save_network(path, rng):
    g = og.Graph()
    points = g.input("points", "float32", ["batch", 2])
    h = 2 * points - 1
    for layer, (before, after) in enumerate(itertools.pairwise(WIDTHS)):
        weight = g.weight(
            f"{layer}.weight", np.float32(rng.normal(0, before**-0.5, (before, after)))
        )
        bias = g.weight(f"{layer}.bias", np.float32(rng.uniform(-1, 1, after)))
        h = (og.sin(h) if layer else h) @ weight + bias
    # This factor is 0 on the edge, so the boundary needs no term in the loss.
    bump = 4 * points * (1 - points)
    og.save({"u": h * bump[:, :1] * bump[:, 1:]}, path)


def train(network, path, rng):
    g = og.load(network)
    laplacian = og.laplacian(g["u"], g["points"], batched=True)
    loss = og.train.mse(-laplacian, source(g["points"]))
    step = og.train.save_step(g, "poisson-step.onnx", loss, "*", og.train.Adam(betas=(0.9, 0.99)))

    # The matrices are too small for a second thread to pay.
    trainer = og.train.Trainer(step, threads=1)
    batches = [{"points": rng.random((POINTS, 2), np.float32)} for _ in range(STEPS)]
    losses = trainer.fit(batches, learning_rate=lambda steps: 0.02 * (1 - steps / STEPS))
    trainer.write_model(network, path)
    return losses


def draw(u, error, losses, path):
    import matplotlib.pyplot as plt

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(9.6, 2.8), layout="constrained")
    for axes, field, title in ((left, u, "The network's u"), (middle, error, "Its error")):
        most = abs(field).max()
        style = {"cmap": "RdBu_r", "vmin": -most, "vmax": most}
        figure.colorbar(axes.imshow(field, origin="lower", extent=(0, 1, 0, 1), **style))
        axes.set(title=title, xlabel="x", ylabel="y", xticks=[0, 1], yticks=[0, 1])
    right.semilogy(losses, linewidth=0.8)
    right.set(title="Mean squared residual", xlabel="Step")
    figure.savefig(path, dpi=90)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="draw the solution into this file")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(args)

    rng = np.random.default_rng(options.seed)
    save_network("poisson-untrained.onnx", rng)
    losses = train("poisson-untrained.onnx", "poisson.onnx", rng)

    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), axis=-1).reshape(-1, 2)
    u = og.Session("poisson.onnx").run({"points": grid})["u"][:, 0]
    error = u - solution(grid)
    print(f"Relative L2 error: {np.linalg.norm(error) / np.linalg.norm(solution(grid)):.2%}")
    if options.picture:
        draw(u.reshape(101, 101), error.reshape(101, 101), losses, options.picture)


if __name__ == "__main__":
    main()
