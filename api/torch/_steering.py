"""Operators that change a derivative and no value. They stand for what autograd does.

Each is registered with PyTorch as a copy of its first argument, so that capture keeps it, and gets
its meaning when the draft is loaded. A custom `backward` is kept if it is linear in the cotangents
and its factors have no derivative, as in gradient reversal. Its transpose is then the JVP. Any
other gives a warning, and a file that refuses a derivative there.
"""

import warnings

import torch

from ..builder import match, ops
from ..builder import primitives as P
from ..builder.dtypes import is_float
from ..builder.errors import DerivativeWarning
from ..builder.importer.marks import _causes
from ..builder.ir.node import differentiable_inputs
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..builder.substitution import Substitution
from ..gradgen.analysis.linearity import nonlinear_nodes
from ..gradgen.derivatives import grad
from ._placeholders import translates

_LIBRARY = torch.library.Library("onnxgrad", "DEF")
for _schema in (
    "detach_real(Tensor x) -> Tensor",
    "passing(Tensor value, Tensor carrier) -> Tensor",
    "gradient(Tensor x, Tensor[] ys, Tensor[] cts) -> Tensor",
    "cotangent(Tensor y) -> Tensor",
    "custom(Tensor y, Tensor ct, Tensor[] cts, Tensor[] xs, Tensor[] pulled, str name) -> Tensor",
):
    _name = _LIBRARY.define(_schema)
    _LIBRARY.impl(_name, lambda first, *_: first.clone(), "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
own = torch.ops.onnxgrad


def _by_parts(x: torch.Tensor) -> torch.Tensor:
    """The exporter takes no translation for complex numbers."""
    if x.is_complex():
        return torch.view_as_complex(own.detach_real(torch.view_as_real(x)))
    return own.detach_real(x)


_LIBRARY.impl(_LIBRARY.define("detach(Tensor x) -> Tensor"), _by_parts, "CompositeImplicitAutograd")


@translates("onnxgrad::detach_real", "detach_copy")
def _detach(x: Tensor) -> Tensor:
    return ops.stop_gradient(x) if is_float(x.dtype) and x.value is None else x


def _change(x: Tensor) -> Tensor:
    """Zero, with the derivatives of x."""
    return ops.where(ops.isfinite(x), x - ops.stop_gradient(x), 0)


@translates("onnxgrad::passing")
def passing(value: Tensor, carrier: Tensor) -> Tensor:
    """`value`, with the derivatives of `carrier`."""
    return ops.stop_gradient(value) + _change(carrier)


@translates("onnxgrad::gradient")
def _gradient(x: Tensor, ys: list[Tensor], cts: list[Tensor]) -> Tensor:
    return grad(ys, x, cts)


@translates("onnxgrad::cotangent")
def _cotangent(y: Tensor) -> Tensor:
    return P.placeholder(y)


def _is_fixed_map(gradients: list[Tensor], cts: list[Tensor]) -> bool:
    """Whether the gradients are linear in the cotangents, with factors that have no derivative."""
    leaves = (node.op for node in ancestors(gradients, set(cts), differentiable_inputs))
    is_fixed = not any(op in (P.Input, P.Weight) for op in leaves)
    return bool(gradients) and is_fixed and not nonlinear_nodes(gradients, cts, set(cts))


@translates("onnxgrad::custom")
def _custom(
    y: Tensor, ct: Tensor, cts: list[Tensor], xs: list[Tensor], gradients: list[Tensor], name: str
) -> Tensor:
    """A result of an autograd.Function, whose `backward` takes `cts` to `gradients` for `xs`."""
    if not _is_fixed_map(gradients, cts):
        warnings.warn(
            f"a file cannot hold the backward method of {name}, so onnxgrad will refuse a "
            "derivative through it. If that method is the true derivative of forward, load the "
            "file with marks=False, or export the module with plain operators in its place.",
            DerivativeWarning,
            stacklevel=2,
        )
        # Loading finds the arguments among the values that y is computed from.
        ignores = not set(_causes(y)).issuperset(map(match.source, xs))
        return P.Surrogate(y, P.LostGradient(y, *xs, reason=name, ignores_arguments=ignores))
    changes = [ops.reshape(_change(x), g.shape) for x, g in zip(xs, gradients, strict=True)]
    typed = [ops.astype(change, g.dtype) for change, g in zip(changes, gradients, strict=True)]
    # The transpose of a linear map does not depend on where it is taken.
    (change,) = Substitution(
        [grad(gradients, ct, typed)], {t: ops.zeros_like(t) for t in cts}
    ).outputs
    return ops.stop_gradient(y) + change
