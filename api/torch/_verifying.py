"""Comparing an export with its module. Some of PyTorch's own translations change the values."""

from typing import Any

import torch
from torch.utils import _pytree

from ..builder import primitives as P
from ..builder.dtypes import is_float
from ..builder.errors import Error, ModelError
from ..builder.graph import Graph
from ..builder.ir.walk import ancestors
from ._module import Module

# Of the largest element of a result, by the size in bytes of the narrowest float in the model.
_TOLERANCES = {1: 0.5, 2: 0.2, 4: 0.01, 8: 0.01}
_WAY_OUT = "Write that part of the module in other operators, or pass verify=False."


def _tensors(tree: Any) -> list[torch.Tensor]:
    found = (x.detach().cpu() for x in _pytree.tree_leaves(tree) if torch.is_tensor(x))
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found]


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone()


def _is_open(node: Any) -> bool:
    """Whether it may rightly differ from PyTorch's: a random draw, or the sign of a vector."""
    is_random = node.op in (P.Onnx, P.Fused) and node.attrs["form"].op_type in P.RANDOM_OPERATORS
    return is_random or node.op in (P.Eigh, P.Svd)


def verify(module: torch.nn.Module, example: Any, graph: Graph) -> None:
    """Refuse a graph that does not give the module's results for its `(args, kwargs)`."""
    feeds = _tensors(example)
    # A dynamic integer is an input of the file too, and a dict may be in another order there.
    if [x.ndim for x in feeds] != [x.ndim for x in graph.inputs.values()]:
        return
    try:
        with torch.no_grad():
            actual = _tensors(Module(graph, provider="cpu")(*map(_copy, feeds)))
    except Error as error:
        raise ModelError(f"the exported model does not run: {error} {_WAY_OUT}") from None
    nodes = list(P.with_bodies(ancestors(graph.outputs.values())))
    if any(map(_is_open, nodes)):
        return
    # The call must not change the module's buffers, nor the caller's tensors.
    with torch.inference_mode(False), torch.enable_grad():
        state = {n: _copy(t) for n, t in (*module.named_parameters(), *module.named_buffers())}
        args, kwargs = _pytree.tree_map_only(torch.Tensor, _copy, example)
        expected = _tensors(torch.func.functional_call(module, state, args, kwargs))
    sizes = [y.dtype.itemsize for node in nodes for y in node.outputs if is_float(y.dtype)]
    tolerance = _TOLERANCES[min(sizes, default=4)]
    results = (
        zip(graph.outputs, actual, expected, strict=True) if len(actual) == len(expected) else ()
    )
    for name, ours, theirs in results:
        # Indices may differ at a tie.
        if theirs.is_floating_point() and (cause := _difference(ours, theirs, tolerance)):
            raise ModelError(
                f"the exported model is wrong for the example inputs: its output {name!r} {cause}. "
                f"PyTorch's exporter translates some options of operators wrongly. {_WAY_OUT}"
            )


def _difference(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> str:
    if ours.shape != theirs.shape:
        return f"has the shape {list(ours.shape)}, and the module's has {list(theirs.shape)}"
    counts = theirs.isfinite()
    ours, theirs = ours[counts].double(), theirs[counts].double()
    if (
        not theirs.numel()
        or (gap := (ours - theirs).abs().max()) <= tolerance * theirs.abs().max() + 1e-4
    ):
        return ""
    return f"is up to {gap:.3g} away from the module's"
