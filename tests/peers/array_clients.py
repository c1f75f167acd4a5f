"""Libraries that take any array API array: on NumPy's, on Tensors, on JAX's and on ndonnx's.

This is a script, since SciPy reads SCIPY_ARRAY_API as it is imported. It prints how many calls run.
"""

# ruff: noqa: E501, F401
import os
import warnings

os.environ["SCIPY_ARRAY_API"] = "1"

import array_api_extra as xpx
import einops.array_api as einops
import jax
import ndonnx
import numpy as np
import onnxruntime
from scipy import constants, integrate, optimize, special, stats
from scipy.cluster import vq
from scipy.spatial.transform import Rotation

import onnxgrad as og

# m is any matrix, and p has entries between 0 and 1.
AT_ANY_SIZE = """
special.logsumexp(m, axis=1); special.logsumexp(m, b=p); special.softmax(m, axis=1); special.log_softmax(m, axis=0)
special.xlogy(m, p); special.xlog1py(m, p); special.rel_entr(p, p * p); special.entr(p); special.expit(m)
special.log_expit(m); special.logit(p); special.ndtr(m); special.log_ndtr(m); special.ndtri(p); special.erf(m)
special.erfc(m); special.erfinv(p); special.gamma(m); special.gammaln(m); special.digamma(p); special.betaln(p, p + 1)
special.polygamma(1, p); special.i0e(m); special.i1e(m)
stats.zscore(m); stats.gzscore(p); stats.zmap(m, p); stats.moment(m, 3); stats.gmean(p); stats.entropy(p)
stats.entropy(p, p * p); stats.tmean(m, (-1, 1)); stats.tmin(m); stats.tmax(m); stats.circmean(m); stats.circvar(m)
stats.circstd(m); stats.directional_stats(m).mean_direction
integrate.trapezoid(m, dx=0.1); integrate.trapezoid(m, p, axis=0); integrate.cumulative_trapezoid(m, p, initial=0)
optimize.rosen(m); optimize.rosen_der(m[:, 0]); vq.whiten(m); constants.convert_temperature(m, "C", "F")
Rotation.from_rotvec(m).as_matrix(); Rotation.from_euler("xyz", m).apply(p)
xpx.sinc(m); xpx.atleast_nd(m, ndim=4); xpx.create_diagonal(m[0]); xpx.nan_to_num(m); xpx.isclose(m, p)
xpx.at(m)[0].set(p[1], copy=True); xpx.at(m)[1:3].add(1.0, copy=True); xpx.at(m)[m > 0].multiply(2.0, copy=True)
xpx.apply_where(m > 0, m, xp.sqrt, fill_value=0.0); xpx.one_hot(xp.argmax(m, axis=1), 3)
einops.rearrange(m, "a b -> (b a)"); einops.reduce(m, "a b -> b", "max"); einops.repeat(m, "a b -> a b c", c=2)
einops.pack([m, p[:, 0]], "a *")[0]
"""
AT_STATIC_SIZES = """
stats.skew(m); stats.kurtosis(m); stats.sem(m); stats.variation(p); stats.gstd(p); stats.describe(m).variance
stats.tvar(m, (-1, 2)); stats.tstd(m); stats.tsem(m); stats.trim_mean(m, 0.2); stats.kstat(m, 3); stats.kstatvar(m)
stats.skewtest(m).pvalue; stats.kurtosistest(m).statistic; stats.boxcox_llf(0.3, p); stats.yeojohnson_llf(0.3, m)
stats.differential_entropy(m); stats.combine_pvalues(p, method="stouffer").pvalue
integrate.cumulative_simpson(m, axis=0); integrate.romb(m, axis=0)
xpx.cov(m); xpx.kron(m, p); xpx.pad(m, 1); xpx.isin(m, m[0]); xpx.nunique(m); xpx.partition(m[:, 0], 2)[2]
einops.reduce(m, "(a c) b -> a b", "mean", c=3)
"""
# These branch on a value, call np.asarray, or need a special function that we lack.
REFUSED = """
special.i0(m); stats.hmean(p); stats.pmean(p, 2); stats.iqr(m); stats.quantile(m, 0.3); stats.rankdata(m)
stats.median_abs_deviation(m); stats.pearsonr(m, p).statistic; stats.ttest_ind(m, p).statistic
stats.jarque_bera(m).statistic; integrate.simpson(m, axis=0)
"""
# JAX fails on these, or its gradient is NaN, so they are held to differences.
NOT_IN_JAX = "log_expit", "rosen_der", "cumulative_simpson", "apply_where", "tvar"
_random = np.random.default_rng(0)
FEEDS = {"m": _random.normal(size=(9, 3)), "p": _random.uniform(0.1, 0.9, (9, 3))}


def calls(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


def evaluated(call, arrays):
    return eval(call, {**globals(), **arrays, "xp": arrays["m"].__array_namespace__()})


def check(call, rows):
    """Our value against NumPy's, and our gradients against JAX's. Says whether it has any."""
    g = og.Graph()
    inputs = {name: g.input(name, "float64", [rows, 3]) for name in FEEDS}
    y, expected = evaluated(call, inputs), np.asarray(evaluated(call, FEEDS))
    weights = np.cos(np.arange(expected.size)).reshape(expected.shape)
    is_float = expected.dtype.kind == "f" and "one_hot" not in call
    found = og.Session({"y": y, **(og.grad(y, inputs, weights) if is_float else {})}).run(FEEDS)
    np.testing.assert_allclose(found["y"], expected, 1e-10, 1e-13, err_msg=call)
    if is_float and any(name in call for name in NOT_IN_JAX):
        step = {name: np.sin(99 * array) * 1e-6 for name, array in FEEDS.items()}
        up, down = (evaluated(call, {k: FEEDS[k] + t * step[k] for k in FEEDS}) for t in (1, -1))
        change = sum(np.vdot(found[name], step[name]) for name in FEEDS)
        np.testing.assert_allclose(change, np.vdot(up - down, weights) / 2, 1e-6, err_msg=call)
    elif is_float:
        theirs = jax.grad(lambda arrays: (evaluated(call, arrays) * weights).sum())(FEEDS)
        for name in FEEDS:
            np.testing.assert_allclose(found[name], theirs[name], 1e-7, 1e-10, err_msg=call)
    return is_float


def runs_on_ndonnx(call):
    inputs = {name: ndonnx.argument(shape=(9, 3), dtype=ndonnx.float64) for name in FEEDS}
    try:
        model = ndonnx.build(inputs, {"y": evaluated(call, inputs)})
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (y,) = session.run(None, {each.name: FEEDS[each.name] for each in session.get_inputs()})
    except Exception:
        return False
    return np.allclose(y, evaluated(call, FEEDS), 1e-6)


def is_refused(call):
    g = og.Graph()
    try:
        evaluated(call, {name: g.input(name, "float64", [9, 3]) for name in FEEDS})
    except og.DTypeError:
        return True
    return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    jax.config.update("jax_enable_x64", True)
    dynamic, static, refused = map(calls, (AT_ANY_SIZE, AT_STATIC_SIZES, REFUSED))
    gradients = sum(check(call, "n") for call in dynamic) + sum(check(call, 9) for call in static)
    assert all(map(is_refused, refused))
    ours, theirs = len(dynamic + static), sum(map(runs_on_ndonnx, dynamic + static + refused))
    print(f"Of {ours + len(refused)} calls, {ours} run on Tensors and {theirs} on ndonnx.")
    print(f"{len(dynamic)} run with a dynamic size, and {gradients} have gradients.")
    assert ours > theirs
