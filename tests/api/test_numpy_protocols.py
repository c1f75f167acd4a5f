"""Each expression gives on Tensors what it gives on NumPy's arrays."""

# ruff: noqa: E501

import numpy as np
import pytest
import scipy.special  # noqa: F401  (used by the expressions)

import onnxgrad as og
from support.running import run

FEEDS = {
    "m": np.array([[0.3, -1.2, 2.5], [1.1, 0.4, -0.6], [2.0, 0.9, 0.7], [-0.2, 1.5, 0.8]]),
    "v": np.array([0.5, -1.5, 2.25, 0.5, 1000.0]),
    "b": np.array([1.0, np.nan, -np.inf, 0.0, -1e-310]),
    "i": np.array([5, -3, 0, 12], np.int32),
}
# Separated by semicolons and lines. `xp` is the array API namespace.
EXPRESSIONS = """
np.sin(m); np.arctan2(m, 2); np.abs(m); np.power(2, m); np.mod(m, 0.7); np.fmod(m, 0.7); np.rint(m)
np.ones(3) * m; np.float64(2) ** m; np.ones((2, 4)) @ m; np.ones(3) < m; np.sqrt(abs(i)); i / 2
np.exp2(m); np.cbrt(m); np.floor(np.log10(abs(v))); np.log2(abs(v)); np.deg2rad(m); np.degrees(m)
np.sinc(m / 9); np.sinc(b[3]); np.heaviside(b, 0.3); np.copysign(v, b[2]); np.signbit(v)
np.nextafter(b, 5) - b; np.nextafter(v, 0.5) - v; np.round(m * 7, 1); np.round(i, -1); m.round()
np.nan_to_num(b); np.isclose(b, 0); np.allclose(m, m); np.clip(m, 0, None); np.clip(m, a_min=0, a_max=1)
np.where(m > 0, m, 0); np.where(i)[0]; np.select([m > 1, m > 0], [m, 2 * m], -1); np.logical_and(i, 2)
(m > 0) * (m < 1); (m > 1) + (m < 0); i & 6; i | i[::-1]; ~i; i ^ 3; i << 2; i >> 1; i >> 40
np.sum(m, 0, None, None, True); np.sum(i); np.prod(m, axis=1); np.mean(m > 0); np.std(m, 0, ddof=1)
np.var(m, 1, None, None, 1); np.max(b); np.amin(m, 0); np.argmin(b); np.ptp(m, 1); np.any(i); m.all(0)
np.cumsum(m); np.cumprod(m, 1); np.count_nonzero(i); np.average(m, 0, i); np.nansum(b[:2]); np.nanmean(b[:2])
np.median(m, 0); np.median(b); np.quantile(m, [0.1, 1], 1, keepdims=True); np.percentile(v, 30)
np.cov(m); np.cov(v, v * v, ddof=0); np.corrcoef(m, rowvar=False); np.diff(m, 2, 0); np.trapezoid(m, i, axis=0)
np.gradient(m, 0.1)[0]; np.gradient(m, i, axis=0); np.polyval([1, 2, 3], m); np.polyval(m[0], 2)
np.convolve(v, m[0]); np.convolve(m[0, :2], v, "same"); np.correlate(v, m[0]); np.interp(v, [0, 1, 3], m[0])
np.add.reduce(m); np.multiply.accumulate(m); np.subtract.outer(v, m); np.logaddexp.reduce(m, axis=1)
np.reshape(m, (-1, 2)); m.ravel(); np.transpose(m); np.concatenate([m, m], None); np.stack([v, b], 1)
np.hstack([v, 1]); np.vstack([m, m[0]]); np.column_stack([m, i]); np.block([[m, m], [m, -m]])
np.append(v, 2); np.atleast_2d(v); np.fliplr(m); np.roll(m, 1, 0); np.tile(v, 2); np.repeat(v, 2)
np.pad(v, 1, "edge"); np.pad(v, 1, constant_values=2); np.split(m, 3, 1)[1]; np.expand_dims(v, 0)
np.take(m, [1, 0], 1); np.take_along_axis(m, np.argsort(m, 0), 0); np.sort(m, axis=None); np.triu(m, 1)
np.unique(v); np.unique(v, False, True)[1]; np.unique_counts(v)[1]; np.flatnonzero(i); np.nonzero(m > 0)[1]
np.searchsorted(np.sort(v), v); np.searchsorted(np.sort(b), b, "right"); np.meshgrid(v, i * 1.0)[0]
np.dot(m, m[0]); np.inner(m, m); np.vdot(m, m); np.outer(v, v); np.kron(m, m); np.cross(m, m[0] + 1)
np.einsum("ij,kj", m, m, optimize=True); np.tensordot(m, m); np.vecdot(m, m); np.trace(m, -1)
np.diagonal(m, 1); np.diag(v, 1); np.zeros_like(m); np.full_like(m, 2, int); np.ones_like(v, shape=2)
np.linspace(0, v[0], 4); np.array([[v[0], 1], [2, v[1]]], like=v); np.copy(m); m.real; m.conj()
np.linalg.norm(m); np.linalg.norm(m, 1); np.linalg.norm(v, np.inf); np.linalg.norm(m, 3, 1, True)
np.linalg.solve(m[:3], m[3]); np.linalg.matrix_power(m[:3], -5); np.linalg.multi_dot([m.T, m, m[0]])
np.linalg.slogdet(m[:3])[1]; np.linalg.cholesky(m.T @ m); np.linalg.trace(m, offset=1)
np.linalg.eigvalsh(m[:3], "U"); np.linalg.svd(m, False, False); np.linalg.norm(m, "nuc"); np.linalg.cond(m)
np.linalg.matrix_rank(m @ m.T); np.linalg.pinv(m); np.linalg.lstsq(m, i, None)[0]; np.linalg.qr(m, "r")
scipy.special.psi(v); scipy.special.erf(m); scipy.special.xlogy(m, m * m); m // 0.1; m // 0; m % 0.1
np.dstack([m, m]); np.vander(v, 3); np.nanmin(b); np.nanmax(b[1]); np.isin(v, [0.5, 3]); round(v[2], 1)
v / np.sqrt(v.shape[0]) * np.log(m.shape[0]); (y := m * 1, np.fill_diagonal(y, 7))[0]
xp.cumulative_sum(i, include_initial=True); xp.concat([v, b]); xp.asarray(i, dtype=xp.float64)
xp.arange(0.5, v[2], 0.25) * v[0]; xp.eye(2, 3, k=1) * v[0]; xp.linalg.vector_norm(m, ord=0, axis=0)
"""


def _split(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("is_dynamic", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_expressions(is_dynamic):
    g, sources = og.Graph(), _split(EXPRESSIONS)
    for name, array in FEEDS.items():
        g.input(name, array.dtype, [None if is_dynamic else len(array), *array.shape[1:]])
    names = {**globals(), **g.inputs, "xp": g["m"].__array_namespace__()}
    tensors = [eval(source, names) for source in sources]
    for source, tensor, found in zip(sources, tensors, run(tensors, FEEDS), strict=True):
        expected = np.asarray(eval(source, {**globals(), **FEEDS, "xp": np}))
        assert found.shape == expected.shape, source
        # Floats from integers alone are weakly typed, and so float32.
        is_weak = tensor.wide is not None
        assert found.dtype == (np.float32 if is_weak else expected.dtype), source
        np.testing.assert_allclose(found, expected, 1e-6 if is_weak else 1e-12, err_msg=source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("np.fft.fft(x)", "numpy.fft.fft.*complex"),
        ("xp.fft", "fft.*complex"),
        ("xp.complex128", "complex128"),
        ("x.astype(complex)", "complex128"),
        ("np.histogram(x)", "histogram"),
        ("np.sum(x, where=x > 0)", "'where'"),
        ("np.reshape(x, (3, 1), order='F')", "'order'"),
        ("np.subtract.reduce(x)", "subtract.reduce"),
        ("xp.zeros(2, device='cuda')", "provider"),
        ("x.__array_namespace__(api_version='2001.01')", "2024.12"),
    ],
)
def test_what_is_missing_is_refused_by_name(source, message):
    x = og.Graph().input("x", "float32", [3])
    with pytest.raises(og.Error, match=message):
        eval(source, {"np": np, "x": x, "xp": x.__array_namespace__()})
