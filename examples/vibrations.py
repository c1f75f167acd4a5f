"""Forces and the Hessian of a potential as one ONNX file, and vibrational frequencies from it.

python examples/vibrations.py [--picture spectra.png]
"""

import argparse
import itertools

import numpy as np

import onnxgrad as og

# Argon: the depth of the well in eV, the size of an atom in Å, and its mass in u.
EPSILON, SIGMA, MASS = 0.0104, 3.40, 39.948
# From sqrt(eV / (Å² u)) to wavenumbers in 1/cm.
TO_WAVENUMBER = 521.471


def save_potential(path):
    """The Lennard-Jones energy. It stands in for any model from positions to an energy."""
    g = og.Graph()
    pos = g.input("pos", "float64", ["atoms", 3])
    atom = og.arange(pos.shape[0])
    is_pair = atom[:, None] < atom
    squared = og.sum((pos[:, None] - pos) ** 2, axis=-1)
    sixth = (SIGMA**2 / og.where(is_pair, squared, 1)) ** 3
    og.save({"energy": og.sum(og.where(is_pair, 4 * EPSILON * sixth * (sixth - 1), 0))}, path)


def save_derivatives(potential, path):
    g = og.load(potential)
    energy, pos = og.sum(g["energy"]), g["pos"]
    forces, hessian = -og.grad(energy, pos), og.hessian(energy, pos)
    og.save({"energy": energy, "forces": forces, "hessian": hessian}, path)


def relax(session, pos):
    """Newton's method, made to go downhill. Returns the outputs at the minimum."""
    for _ in range(100):
        results = session.run({"pos": pos})
        if np.abs(results["forces"]).max() < 1e-9:
            return results
        curvatures, modes = np.linalg.eigh(results["hessian"].reshape(pos.size, pos.size))
        move = modes @ (modes.T @ results["forces"].ravel() / np.maximum(abs(curvatures), 1e-3))
        pos = pos + move.reshape(pos.shape) * min(1, 0.1 / np.abs(move).max())
    raise RuntimeError("the cluster did not come to rest")


def frequencies(hessian, masses):
    """Wavenumbers in rising order, without the zeros of translation and rotation."""
    scale = np.repeat(masses, 3) ** -0.5
    squares = np.linalg.eigvalsh(hessian.reshape(scale.size, -1) * np.outer(scale, scale))
    squares = squares[abs(squares) > 1e-6 * squares.max()]
    return np.sign(squares) * np.sqrt(abs(squares)) * TO_WAVENUMBER


def clusters():
    """Rough starting points: a pair, a triangle, a tetrahedron and two icosahedra."""
    tetrahedron = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) * 0.75
    corners = [[0, a, b * (1 + 5**0.5) / 2] for a in (-1, 1) for b in (-1, 1)]
    shell = np.concatenate([np.roll(corners, turn, axis=1) for turn in range(3)]) * 0.55
    edges = [a + b for a, b in itertools.combinations(shell, 2) if np.linalg.norm(a - b) < 1.2]
    small = np.vstack([np.zeros(3), shell])
    large = np.vstack([small, 2 * shell, edges])
    return [SIGMA * pos for pos in (tetrahedron[:2], tetrahedron[:3], tetrahedron, small, large)]


def draw(spectra, path):
    import matplotlib.pyplot as plt

    figure, rows = plt.subplots(len(spectra), sharex=True, figsize=(7, 4), layout="constrained")
    for axes, (atoms, wavenumbers) in zip(rows, spectra.items(), strict=True):
        axes.vlines(*np.unique(wavenumbers.round(3), return_counts=True), 0, linewidth=1.5)
        axes.set(ylim=(0, 5.5), yticks=[1, 3, 5])
        axes.set_xlim(0, 1.05 * max(map(max, spectra.values())))
        axes.text(0.01, 0.6, f"{atoms} atoms", transform=axes.transAxes)
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].set_title("Vibrations of argon clusters, all from one file")
    rows[-1].set_xlabel("Wavenumber (1/cm)")
    figure.supylabel("Number of modes", size="medium")
    figure.savefig(path, dpi=100)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="draw the spectra into this file")
    picture = parser.parse_args(args).picture

    save_potential("potential.onnx")
    save_derivatives("potential.onnx", "vibrations.onnx")
    session, spectra = og.Session("vibrations.onnx"), {}
    for pos in clusters():
        results = relax(session, pos)
        found = spectra[len(pos)] = frequencies(results["hessian"], np.full(len(pos), MASS))
        print(
            f"{len(pos):2} atoms: energy {results['energy'] / EPSILON:11.6f} epsilon, "
            f"{len(found):3} modes from {found[0]:.2f} to {found[-1]:.2f} 1/cm"
        )
    if picture:
        draw(spectra, picture)
    return spectra


if __name__ == "__main__":
    main()
