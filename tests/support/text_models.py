"""Models written in ONNX's text form, and a check of their derivatives that covers all variants."""

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxgrad as og
from support.differences import verify
from support.running import assert_close, export, run_model

_DOMAINS = {"com.microsoft": 1, "ai.onnx.preview.training": 1, "ai.onnx.ml": 3, "mine": 1}


def parse(text, opset=18, dynamic=False):
    """With `dynamic`, every size of every input has a symbol of its own."""
    domains = {"": opset, **{name: v for name, v in _DOMAINS.items() if f"{name}." in text}}
    imports = ", ".join(f'"{name}": {version}' for name, version in domains.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for info in model.graph.input if dynamic else ():
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"{info.name}{axis}"
    return model


def random_feeds(model, seed=0, **given):
    """Normal numbers for each input of a static model that is not given."""
    rng, feeds = np.random.default_rng(seed), {}
    for info in model.graph.input:
        kind = info.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        value = given.get(info.name)
        shape = [dim.dim_value for dim in kind.shape.dim]
        feeds[info.name] = np.asarray(rng.normal(size=shape) if value is None else value, dtype)
    return feeds


def verify_everywhere(model, feeds, provider, order=3):
    """`verify`, and the same gradient with and without the runtime's optimizations."""
    verify(model, feeds, order, provider=provider)
    g = og.load(model)
    ys = [og.sin(y) for y in g.outputs.values() if y.dtype.kind == "f"]
    xs = [x for x in g.inputs.values() if x.dtype.kind == "f"]
    gradient = export(og.grad(ys, xs))
    plain, optimized = (run_model(gradient, feeds, provider, flag) for flag in (False, True))
    for a, b in zip(plain, optimized, strict=True):
        assert_close(a, b, 1e-5)


def variants_of(models):
    """Parametrize over name, dynamic and full. The full checks belong to the sweep."""
    cases = [
        pytest.param(
            name,
            dynamic,
            full,
            id=f"{name}-{'dynamic' if dynamic else 'static'}{'-full' * full}",
            marks=[pytest.mark.sweep] * full,
        )
        for name in models
        for dynamic in (False, True)
        for full in (False, True)
    ]
    return pytest.mark.parametrize(("name", "dynamic", "full"), cases)


def verify_text(text, variants, dynamic, full, provider, opset=18):
    """If `full`, order 3 on the first feeds and 2 on the others. Else a quick part of that."""
    model = parse(text, opset, dynamic)
    for position, given in enumerate(variants):
        feeds = random_feeds(parse(text), **given)
        if full:
            verify_everywhere(model, feeds, provider, 2 if position else 3)
        else:
            verify(model, feeds, 1 if dynamic or position else 2, provider=provider)
