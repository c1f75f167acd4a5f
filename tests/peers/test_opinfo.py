"""PyTorch's own samples of each of its operators, through both exporters and through ours."""

import functools

import pytest

from support.opinfo import assert_right, exported, operators, samples, torch_export
from support.peers import EXPORTERS

pytestmark = pytest.mark.peers

# The operators are known only once PyTorch is imported, so each test takes every so-manyth.
PARTS = 24
# The default exporter takes a second for each file.
SAMPLES = {"legacy": 24, "dynamo": 3}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_none_is_wrong_and_none_is_refused(exporter, part, tmp_path):
    export, right, faults = functools.partial(torch_export, exporter=exporter), 0, []
    for name in list(operators())[part::PARTS]:
        for sample in samples(name, SAMPLES[exporter]):
            if case := exported(sample, export, tmp_path / "model.onnx"):
                try:
                    assert_right(case)
                    right += 1
                except Exception as error:
                    faults.append(f"{case.label}: {error!r:.300}")
    assert not faults, "\n".join(faults)
    assert right >= 15, "too few samples were exported"


# Neither of PyTorch's exporters takes these. The samples of `eigh` and `svd` depend on the signs of
# vectors, so `test_torch_export.py` has those.
ONLY_OURS = """
cholesky_inverse cholesky_solve combinations copysign corrcoef cov cummax cummin cumprod
diagonal_scatter digamma erfinv fmax fmin frexp grid_sampler_3d hypot i0 index_reduce.amax
index_reduce.amin index_reduce.mean index_reduce.prod kthvalue lgamma linalg.cholesky
linalg.cholesky_ex linalg.cond linalg.eigvalsh linalg.householder_product linalg.inv linalg.inv_ex
linalg.lstsq linalg.lstsq.grad_oriented linalg.lu linalg.lu_factor linalg.lu_factor_ex
linalg.lu_solve linalg.matrix_sqrth linalg.pinv linalg.pinv.singular linalg.polar linalg.qr
linalg.slogdet linalg.solve linalg.solve_ex linalg.solve_triangular linalg.svdvals linalg.tensorinv
linalg.tensorsolve linalg.vander lu lu_solve lu_unpack masked.cumprod masked.median matrix_exp
median mode mvlgamma.mvlgamma_p_1 mvlgamma.mvlgamma_p_3 mvlgamma.mvlgamma_p_5 nanmedian
nn.functional.pdist norm.nuc ormqr pinverse polygamma.polygamma_n_0 polygamma.polygamma_n_1
polygamma.polygamma_n_2 polygamma.polygamma_n_3 polygamma.polygamma_n_4 put special.i0e special.i1
special.i1e special.ndtri special.polygamma.special_polygamma_n_0 triangular_solve
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ONLY_OURS)
def test_our_export_takes_what_pytorch_does_not(name, tmp_path):
    from onnxgrad.torch import export

    cases = [exported(sample, export, tmp_path / "model.onnx") for sample in samples(name, 2)]
    assert cases and all(cases)
    for case in cases:
        assert_right(case)
