"""Exporting PyTorch modules, and comparing our derivatives of the file with PyTorch's own.

A module takes its inputs by position, in the order of a sample's keys, and returns one tensor.
"""

import copy
import io
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import onnxgrad as og
from support.running import plain_session, run_session

EXPORTERS = ["legacy", "dynamo"]
TOLERANCE = 2e-4


def perturbed(module, scale=0.02):
    """The module in eval mode, with noise on its parameters so that no two are equal or zero."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += scale * torch.randn(parameter.shape, generator=generator)
    return module.eval()


def export_module(module, sample, dynamic, exporter, opset=None, **options):
    """The exporter's ModelProto. `dynamic` maps an input's name to {axis: name of its size}."""
    import torch

    args = tuple(torch.from_numpy(array) for array in sample.values())
    names = {"input_names": list(sample), "output_names": ["output"], "opset_version": opset}
    names |= options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter == "legacy":
            file = io.BytesIO()
            torch.onnx.export(
                module.eval(), args, file, dynamo=False, dynamic_axes=dynamic, **names
            )
            return onnx.load_from_string(file.getvalue())
        shapes = tuple(dynamic.get(name) for name in sample)
        program = torch.onnx.export(
            module.eval(), args, dynamo=True, dynamic_shapes=shapes, verbose=False, **names
        )
        return program.model_proto


def _holds(initializer, parameter):
    if (
        initializer.size != parameter.size
        or initializer.squeeze().shape != parameter.squeeze().shape
    ):
        return False
    pairs = ((initializer.flat[:8], parameter.flat[:8]), (initializer.ravel(), parameter.ravel()))
    return all(np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def match_weights(model, module):
    """For each parameter, the initializers that hold it, as (name, whether it is transposed).

    Exporters rename, transpose and duplicate weights, so they are found by value. One that was
    folded into another is found only if `module` has been folded alike.
    """
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    arrays = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    found = {}
    for name, parameter in module.named_parameters():
        value = parameter.detach().numpy()
        for held, array in arrays.items():
            if _holds(array, value):
                found.setdefault(name, []).append((held, False))
            elif value.ndim == 2 and _holds(array, value.T):
                found.setdefault(name, []).append((held, True))
    holders = [held for places in found.values() for held, _ in places]
    assert len(holders) == len(set(holders)), "some parameters are equal: use perturbed(module)"
    return found


def _torch_derivatives(module, sample, names, rng):
    """In float64: y, a cotangent, the gradients, a direction, and the Hessian-vector products."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    inputs = {name: torch.from_numpy(array) for name, array in sample.items()}
    inputs = {
        n: t.double().requires_grad_() if t.is_floating_point() else t for n, t in inputs.items()
    }
    leaves = {**dict(module.named_parameters()), **inputs}
    xs = [leaves[name] for name in names]

    def draw(tensor):
        return torch.from_numpy(rng.standard_normal(tuple(tensor.shape), np.float32)).double()

    # The fused attention kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH):
        y = module(*inputs.values())
    seed = draw(y)
    gradients = torch.autograd.grad(y, xs, seed, create_graph=True, materialize_grads=True)
    directions = [draw(x) for x in xs]
    along = sum((a * b).sum() for a, b in zip(gradients, directions, strict=True))
    if along.requires_grad:
        products = torch.autograd.grad(along, xs, materialize_grads=True)
    else:
        products = [torch.zeros_like(x) for x in xs]
    groups = [y], [seed], gradients, directions, products
    return [[tensor.detach().numpy() for tensor in group] for group in groups]


def _compare(kind, names, actual, expected, tolerance):
    """The largest error as a share of its tensor's largest entry."""
    overall, errors = max(np.abs(each).max() for each in expected), {}
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        assert ours.shape == theirs.shape, f"{kind} of {name}"
        # Some are zero but for rounding, such as that of a key's bias in attention.
        scale = np.abs(theirs).max()
        scale = scale if scale > 1e-6 * overall else overall
        errors[name] = np.abs(ours - theirs).max() / (scale or 1)
    wrong = {name: float(error) for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{kind} differs from PyTorch's: {wrong}"
    return max(errors.values())


def assert_matches_torch(
    model, module, samples, weights=None, provider="cpu", tolerance=TOLERANCE, **load_options
):
    """Compare value, gradient and Hessian-vector product, from one exported file, at each sample.

    They are taken in every float input and in the parameters named in `weights`: by default all
    that the file holds, which must be at least half of them. Returns the largest error.
    """
    found = match_weights(model, module)
    if weights is None:
        weights = list(found)
        assert 2 * len(weights) >= len(list(module.parameters())), "too few weights were found"
    places = {name: [(name, False)] for name, a in samples[0].items() if a.dtype.kind == "f"}
    places.update({name: found[name] for name in weights})
    held = [each for group in places.values() for each, _ in group]

    g = og.load(model, **load_options)
    y, xs = next(iter(g.outputs.values())), [g[name] for name in held]
    gradients = og.grad(y, xs, g.input_like("seed", y))
    products = og.jvp(gradients, xs, [g.input_like(f"along_{x.name}", x) for x in xs])
    exported = og.to_onnx({f"result{i}": t for i, t in enumerate([y, *gradients, *products])})
    onnx.checker.check_model(exported, full_check=True)
    session = plain_session(exported, provider)

    reference, rng, errors = copy.deepcopy(module).double().eval(), np.random.default_rng(0), []
    for sample in samples:
        value, (seed,), slopes, directions, bends = _torch_derivatives(
            reference, sample, list(places), rng
        )
        feeds = {**sample, "seed": seed.astype(y.dtype)}
        for group, direction in zip(places.values(), directions, strict=True):
            for name, is_transposed in group:
                laid_out = (direction.T if is_transposed else direction).astype(g[name].dtype)
                shape = sample[name].shape if name in sample else g[name].shape
                feeds[f"along_{name}"] = np.ascontiguousarray(laid_out).reshape(shape)
        results = iter(run_session(session, feeds))
        errors.append(_compare("the value", ["output"], [next(results)], value, tolerance))
        for kind, expected in (("the gradient", slopes), ("the Hessian-vector product", bends)):
            # A parameter that the file holds twice has the sum of both derivatives.
            actual = [
                sum(
                    (next(results).T if flag else next(results)).reshape(e.shape)
                    for _, flag in group
                )
                for group, e in zip(places.values(), expected, strict=True)
            ]
            errors.append(_compare(kind, places, actual, expected, tolerance))
    return max(errors)
