"""PyTorch's OpInfo database as exported files, with the derivatives that PyTorch gives for them.

`samples(name)` lists the calls of one operator, `exported(sample, export)` makes a file of one with
any exporter, and `assert_right(case)` compares our derivatives of that file with PyTorch's.
"""

import contextlib
import functools
import io
import warnings
from typing import NamedTuple

import numpy as np
import onnx

import onnxgrad as og
from support.running import run_model

TOLERANCE = 1e-3
_FATAL_IF_EMPTY = {
    "take",
    *(f"nn.functional.{n}" for n in ("group_norm", "pixel_unshuffle", "unfold")),
}
# PyTorch's own second derivatives of these disagree with finite differences of its first.
_WRONG_PRODUCTS = {f"nn.functional.linear_cross_entropy.{n}" for n in ("chunked", "chunked_none")}
# PyTorch's own float32 gradients of these miss its float64 ones by more than the tolerance.
_REFERENCE_IN_FLOAT64 = {"native_layer_norm", "logcumsumexp"}
# Their samples repeat indices, and PyTorch gives a gradient to elements that are overwritten. The
# variants that end in ".grad" have the same calls without repeats.
_WRONG_GRADIENTS = {f"nn.functional.max_unpool{rank}d" for rank in (1, 2, 3)}


class Sample(NamedTuple):
    label: str
    # Takes the tensors by position, and returns a tuple of the float results.
    module: object
    tensors: tuple


class Case(NamedTuple):
    """A file whose values are right. The derivatives are by the name of an input."""

    label: str
    model: onnx.ModelProto
    feeds: dict
    cotangents: list
    gradients: dict
    directions: dict
    # The Hessian-vector products, if PyTorch has them.
    products: dict | None


@functools.cache
def operators():
    """The operators that PyTorch differentiates in float32, by name."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        op.full_name: op
        for op in op_db
        if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        if op.full_name not in _WRONG_GRADIENTS
    }


def _sample(op, given, label):
    import torch
    from torch.utils import _pytree

    leaves, structure = _pytree.tree_flatten((given.input, given.args, given.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    class Call(torch.nn.Module):
        name = op.full_name

        def forward(self, *tensors):
            replaced = dict(zip(places, tensors, strict=True))
            filled = [replaced.get(i, leaf) for i, leaf in enumerate(leaves)]
            first, args, kwargs = _pytree.tree_unflatten(filled, structure)
            results = _pytree.tree_leaves(op(first, *args, **kwargs))
            return tuple(y for y in results if torch.is_tensor(y) and y.is_floating_point())

    return Sample(label, Call().eval(), tuple(leaves[i] for i in places))


def samples(name, most):
    """Up to `most` samples of an operator, spread over all that the database has."""
    import torch

    op = operators()[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    chosen = sorted({round(i) for i in np.linspace(0, len(given) - 1, most)}) if given else []
    return [_sample(op, given[i], f"{name}, sample {i}") for i in chosen]


def torch_export(module, args, path, exporter, **options):
    """`torch.onnx.export` with the "legacy" or the "dynamo" exporter, as `exported` calls it."""
    import torch

    if exporter == "legacy" and not all(t.numel() for t in args) and module.name in _FATAL_IF_EMPTY:
        raise ValueError("the exporter would divide by zero, and end the process")
    if exporter == "dynamo":
        options.update(external_data=False, verbose=False)
    torch.onnx.export(module, args, path, dynamo=exporter == "dynamo", **options)


def _copies(tensors):
    """Some operators write into their arguments."""
    return tuple(t.detach().clone().requires_grad_(t.requires_grad) for t in tensors)


def _derivatives(ys, xs):
    """Cotangents, gradients, directions, and the Hessian-vector products or None."""
    import torch

    generator = torch.Generator().manual_seed(0)
    cotangents, directions = (
        [torch.randn(t.shape, dtype=t.dtype, generator=generator) for t in side]
        for side in (ys, xs)
    )

    # PyTorch gives some results no derivative, such as the statistics of a norm.
    cotangents = [ct * y.requires_grad for ct, y in zip(cotangents, ys, strict=True)]

    def pulled(outputs, factors):
        total = sum((y * factor).sum() for y, factor in zip(outputs, factors, strict=True))
        if not total.requires_grad:
            return list(map(torch.zeros_like, xs))
        return torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True)

    gradients = pulled(ys, cotangents)
    try:
        return cotangents, gradients, directions, pulled(gradients, directions)
    except RuntimeError:
        return cotangents, gradients, directions, None


def _arrays(tensors):
    import torch

    # A derivative that PyTorch knows to be zero has no memory, and does not convert.
    return [torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()).numpy() for t in tensors]


def _own(feeds):
    """ONNX Runtime's BatchNormalization writes over the statistics that it is fed."""
    return {name: array.copy() for name, array in feeds.items()}


def _is_close(actual, expected):
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    is_alike = actual.shape == expected.shape
    return is_alike and np.allclose(actual, expected, TOLERANCE, 1e-4 * largest, equal_nan=True)


def exported(sample, export, path):
    """The Case of `export(module, args, path, input_names=...)`; None if that is at fault.

    It is if it fails, or if ONNX Runtime does not compute PyTorch's values from its file.
    """
    names = [f"input{i}" for i in range(len(sample.tensors))]
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            is_wide = sample.module.name in _REFERENCE_IN_FLOAT64
            tensors = _copies([t.double() if is_wide else t for t in sample.tensors])
            xs = {name: t for name, t in zip(names, tensors, strict=True) if t.requires_grad}
            ys = sample.module(*tensors)
            cotangents, *groups = _derivatives(ys, list(xs.values()))
            if is_wide:
                cotangents, *groups = ([t.float() for t in g] for g in (cotangents, *groups))
            by_name = [g and dict(zip(xs, _arrays(g), strict=True)) for g in groups]
            if sample.module.name in _WRONG_PRODUCTS:
                by_name[-1] = None
            feeds = dict(zip(names, _arrays(sample.tensors), strict=True))
            export(sample.module, _copies(sample.tensors), str(path), input_names=names)
            model = onnx.load(path)
            values = run_model(model, _own(feeds))
        except Exception:
            return None
    is_right = xs and len(values) == len(ys) and all(map(_is_close, values, _arrays(ys)))
    return Case(sample.label, model, feeds, _arrays(cotangents), *by_name) if is_right else None


def assert_right(case):
    """Compare the gradient and a Hessian-vector product, wherever PyTorch's are finite."""
    g = og.load(case.model)
    # An exporter leaves out an input that it does not use.
    names = [name for name in case.gradients if name in g.inputs]
    xs, ys = [g[name] for name in names], list(g.outputs.values())
    if not xs:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", og.DerivativeWarning)
        seeds = [g.input_like(f"seed{i}", y) for i, y in enumerate(ys)]
        gradients = og.grad(ys, xs, seeds)
        products = og.jvp(gradients, xs, [case.directions[name] for name in names])
    model = og.to_onnx({f"result{i}": t for i, t in enumerate([*gradients, *products])})
    feeds = {**case.feeds, **{f"seed{i}": ct for i, ct in enumerate(case.cotangents)}}
    results = iter(run_model(model, _own(feeds)))
    for kind, expected in (("gradient", case.gradients), ("Hessian product", case.products)):
        for name in names if expected else ():
            ours, theirs = next(results), expected[name]
            assert ours.shape == theirs.shape, f"{case.label}: the {kind} of {name}"
            counts = np.isfinite(theirs)
            assert _is_close(ours[counts], theirs[counts]), (
                f"{case.label}: the {kind} of {name} is {ours}, and PyTorch's is {theirs}"
            )
