"""A curve fit whose model is plain NumPy code, with its exact Jacobian from an ONNX file.

python examples/curve_fit.py [--picture curve_fit.png]
"""

import argparse

import numpy as np
from scipy.optimize import least_squares

import onnxgrad as og

TRUTH = np.array([0.8, 0.25, 2.0, 3.6, 0.35, 1.2, 4.7, 0.5])
GUESS = np.array([1.0, 0.1, 1.0, 3.3, 0.5, 1.0, 5.0, 0.5])
NOISE = 0.06


def spectrum(x, parameters):
    """Peaks on a falling background. This function knows nothing of onnxgrad."""
    y = parameters[0] * np.exp(-parameters[1] * x)
    for height, centre, width in np.reshape(parameters[2:], (-1, 3)):
        y += height / (1 + ((x - centre) / width) ** 2)
    return y


def save_model(path):
    g = og.Graph()
    x, parameters = g.input("x", "float64", ["n"]), g.input("parameters", "float64", [len(GUESS)])
    y = spectrum(x, parameters)
    og.save({"y": y, "jacobian": og.jacobian(y, parameters)}, path)


def fit(path, x, measured):
    """The best parameters, and their standard errors."""
    session = og.Session(path)

    def run(parameters):
        return session.run({"x": x, "parameters": parameters})

    found = least_squares(lambda p: run(p)["y"] - measured, GUESS, lambda p: run(p)["jacobian"])
    variance = 2 * found.cost / (len(x) - len(GUESS))
    return found.x, np.sqrt(variance * np.diag(np.linalg.inv(found.jac.T @ found.jac)))


def draw(x, measured, parameters, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.8, 2.8), layout="constrained")
    axes.plot(x, measured, ".", color="0.6", label="Measured")
    axes.plot(x, spectrum(x, GUESS), ":", label="First guess")
    axes.plot(x, spectrum(x, parameters), label="Fit")
    axes.set(xlabel="x", ylabel="Intensity")
    axes.legend()
    figure.savefig(path, dpi=90)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="draw the data and the fit into this file")
    options = parser.parse_args(args)

    x = np.linspace(0, 10, 200)
    measured = spectrum(x, TRUTH) + np.random.default_rng(0).normal(0, NOISE, x.shape)
    save_model("spectrum.onnx")
    parameters, errors = fit("spectrum.onnx", x, measured)
    for value, error, true in zip(parameters, errors, TRUTH, strict=True):
        print(f"{value:.3f} +- {error:.3f} (made with {true})")
    if options.picture:
        draw(x, measured, parameters, options.picture)
    return x, measured, parameters, errors


if __name__ == "__main__":
    main()
