"""Functions of PyTorch that it fails to capture or to translate, written in other ones."""

from typing import Any

import torch
from torch.utils import _pytree

from ..builder.errors import ModelError
from ._detaching import is_float
from ._steering import own


def _gradients(
    outputs: Any, inputs: Any, grad_outputs: Any = None, create_graph: bool = False, **options: Any
) -> tuple[torch.Tensor, ...]:
    """`torch.autograd.grad` inside a module, such as the forces of a potential."""
    if options.get("is_grads_batched"):
        raise ModelError(
            "cannot export autograd.grad with is_grads_batched, which has no translation. Call it "
            "once for each cotangent, in a loop."
        )
    ys = _pytree.tree_leaves(outputs)
    given = [None] * len(ys) if grad_outputs is None else _pytree.tree_leaves(grad_outputs)
    cts = [torch.ones_like(y) if ct is None else ct for y, ct in zip(ys, given, strict=True)]
    found = tuple(own.gradient(x, ys, cts) for x in inputs)
    return found if create_graph else tuple(map(own.detach, found))


def _cov(input: Any, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    """PyTorch's own checks the values of its arguments, which capture cannot follow."""
    x = torch.atleast_2d(input if is_float(input) else input.float())
    ones = x.new_ones(x.shape[1])
    a = ones if aweights is None else aweights
    w = (ones if fweights is None else fweights) * a
    centred = x - (x * w).sum(1, keepdim=True) / w.sum()
    count = (w.sum() - correction * (w * a).sum() / w.sum()).clamp(min=0) if correction else w.sum()
    return (centred @ (centred * w).mH / count).squeeze()


def _corrcoef(input: Any) -> Any:
    c = _cov(input)
    if c.ndim == 0:
        return c / c
    deviations = c.diagonal().sqrt()
    return (c / deviations[:, None] / deviations).clamp(-1, 1)


def _set_item(x: Any, key: Any, value: Any) -> None:
    """`x[mask] = 0` as a selection, and not as a scatter, which would not count as linear."""
    is_mask = torch.is_tensor(key) and key.dtype == torch.bool and 0 < key.ndim <= x.ndim
    if is_mask and isinstance(value, int | float):
        x.masked_fill_(key[(..., *[None] * (x.ndim - key.ndim))], value)
    else:
        x[key] = value


def _lstsq(input: Any, b: Any, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """In PyTorch's own, the shapes of the results depend on the rank."""
    is_vector = b.ndim == 1 or (b.ndim == input.ndim - 1 and b.shape == input.shape[:-1])
    columns, driver = b[..., None] if is_vector else b, driver or "gelsy"
    rcond = torch.finfo(input.dtype).eps if rcond is not None and rcond < 0 else rcond
    x, empty = torch.linalg.pinv(input, rtol=rcond) @ columns, input.new_zeros(0)
    values = torch.linalg.svdvals(input.detach())
    largest = torch.sym_max(*input.shape[-2:])
    cutoff = values[..., :1] * (torch.finfo(input.dtype).eps * largest if rcond is None else rcond)
    # Each of LAPACK's drivers leaves some results out.
    has_residuals = driver != "gelsy" and input.shape[-2] > input.shape[-1]
    return torch.return_types.linalg_lstsq(
        [
            x[..., 0] if is_vector else x,
            (input @ x - columns).square().sum(-2) if has_residuals else empty,
            empty.long() if driver == "gels" else (values > cutoff).sum(-1),
            values if driver in ("gelsd", "gelss") else empty,
        ]
    )


def _scatter_reduce(
    input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    """The exporter writes a mean as a plain scatter."""
    if reduce != "mean" or not is_float(input):
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    start = input if include_self else input.masked_fill(counts > 0, 0)
    return start.scatter_add(dim, index, src) / (counts + int(include_self)).clamp(min=1)


REPLACEMENTS = {
    **dict.fromkeys([torch.scatter_reduce, torch.Tensor.scatter_reduce], _scatter_reduce),
    torch.linalg.lstsq: _lstsq,
    torch.Tensor.__setitem__: _set_item,
    torch.autograd.grad: _gradients,
    torch.Tensor.data.__get__: torch.Tensor.detach,
    **dict.fromkeys([torch.cov, torch.Tensor.cov], _cov),
    **dict.fromkeys([torch.corrcoef, torch.Tensor.corrcoef], _corrcoef),
}
