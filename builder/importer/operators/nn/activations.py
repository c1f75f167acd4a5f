"""Activation functions. At a kink each has the derivative that PyTorch gives it."""

import functools
from collections.abc import Callable, Iterable

from .... import ops
from .... import primitives as P
from ....dtypes import is_float
from ....ir.tensor import Tensor
from ...registry import Unsupported, importer
from .fitting import fitted


@importer("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.009999999776482582) -> Tensor:
    return ops.leaky_relu(x, alpha)


@importer("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.rectify(x, fitted(slope, x))


@importer("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@importer("Selu")
def _selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return ops.astype(ops.elu(ops.widened(x), alpha) * gamma, x.dtype)


@importer("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.exponential_linear(x, alpha, rate=1 / alpha)


@importer("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


@importer("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    return ops.hardsigmoid(x, alpha, beta)


@importer("HardSwish")
def _hard_swish(x: Tensor) -> Tensor:
    return ops.hardswish(x)


@importer("Mish")
def _mish(x: Tensor) -> Tensor:
    wide = ops.widened(x)
    return ops.astype(wide * ops.tanh(ops.softplus(wide)), x.dtype)


@importer("Softsign")
def _softsign(x: Tensor) -> Tensor:
    wide = ops.widened(x)
    return ops.astype(wide / (1 + ops.abs(wide)), x.dtype)


@importer("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor | None:
    if not is_float(x.dtype):
        return None
    wide = ops.widened(x)
    y = ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0))
    return ops.astype(y, x.dtype)


@importer("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(ops.widened(x) > alpha, x, 0)


# Keeping these two would raise the file's opset, and the runtime has no faster kernel for them.
@importer("Swish", keep=False)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.swish(x, alpha)


@importer("SwiGLU", keep=False)
def _swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * ops.assume_shape(value, gate.dims)


# Each function, with ONNX Runtime's defaults for the alpha and beta that it takes.
_BY_NAME: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    # A closed gate scales what passes it, so its relative error counts.
    "sigmoid": (P.Logistic, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (_softsign, ()),
    "hardswish": (_hard_swish, ()),
    "leakyrelu": (_leaky_relu, (0.01,)),
    "thresholdedrelu": (_thresholded_relu, (0.0,)),
    "elu": (_elu, (1.0,)),
    "hardsigmoid": (_hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (0.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (0.0, 0.0)),
}


def named_activations(
    names: Iterable[str], alphas: Iterable[float], betas: Iterable[float]
) -> list[Callable[[Tensor], Tensor]]:
    """The functions that an operator's attributes name. Each takes the next alpha and beta."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Callable[[Tensor], Tensor]] = []
    for name in names:
        if name.lower() not in _BY_NAME:
            raise Unsupported(f"there is no rule for its activation {name}.")
        function, defaults = _BY_NAME[name.lower()]
        options = {
            key: next(given[key], usual) for key, usual in zip(given, defaults, strict=False)
        }
        functions.append(functools.partial(function, **options))
    return functions
