"""The examples of array code, each against SciPy."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_curve_fit_is_scipys():
    example = runpy.run_path(str(EXAMPLES / "curve_fit.py"))
    x, measured, parameters, errors = example["main"]([])
    expected, covariance = scipy.optimize.curve_fit(
        lambda x, *p: example["spectrum"](x, np.array(p)), x, measured, example["GUESS"]
    )
    np.testing.assert_allclose(parameters, expected, 1e-4)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)), 1e-3)


@pytest.mark.sweep
def test_the_chain_has_the_moments_of_the_posterior_on_a_grid():
    x, counts, chain = runpy.run_path(str(EXAMPLES / "counts.py"))["main"](["--draws", "400"])
    axes = np.linspace(1.1, 1.9, 17), np.linspace(0.3, 1.1, 17), np.linspace(0, 2.2, 17)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3, 1)
    mean, dispersion = np.exp(grid[:, 0] + grid[:, 1] * x), np.exp(grid[:, 2])
    logs = scipy.stats.nbinom.logpmf(counts, dispersion, dispersion / (mean + dispersion)).sum(1)
    weights = scipy.special.softmax(logs + scipy.stats.norm.logpdf(grid, 0, 3).sum((1, 2)))
    centre = weights @ grid[..., 0]
    spread = np.sqrt(weights @ (grid[..., 0] - centre) ** 2)
    assert (abs(chain.mean(0) - centre) < 0.25 * spread).all()
    np.testing.assert_allclose(chain.std(0), spread, 0.2)
