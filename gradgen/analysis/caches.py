"""Which inputs of a model are a cache: those that an output continues, to be fed again."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.errors import Error
from ...builder.graph import Graph
from ...builder.ir.sizes import Dim
from ...builder.ir.tensor import Tensor
from ...builder.match import VIEWS, Matcher, converts_floats
from .activity import active_nodes, value_inputs

_match = Matcher(ignores=converts_floats)
_PAST = re.compile(r"^past(_key_values)?")
_DEEPEST_JOIN = 3


class Cache(NamedTuple):
    past: Tensor
    # The name of the output that continues it, and that output.
    present_name: str
    present: Tensor

    def empty_shape(self, batch: Dim) -> list[Dim]:
        """Its shape before the first token."""
        shape = list(self.past.shape)
        if self.present.has_rank and self.present.ndim == self.past.ndim:
            # onnxruntime-genai's builder does not declare the size of a head.
            pairs = zip(shape, self.present.shape, strict=True)
            shape = [b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs]
        dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if len(dynamic) > 2:
            raise Error(
                f"cannot tell which axis of the cache {self.past!r} counts the past tokens. Export "
                "the model with only that axis and the batch dynamic, or without a cache."
            )
        for axis in dynamic:
            shape[axis] = batch if shape[axis] == batch or axis != dynamic[-1] else 0
        return shape


def _joined(y: Tensor, depth: int = 0) -> Iterable[Tensor]:
    """The inputs to which `y` adds new elements, and which it otherwise only moves."""
    x = _match.source(y, *VIEWS)
    node = x.node
    if node.op is P.Input and depth:
        yield x
    elif node.op is P.If:
        for branch in node.attrs["branches"]:
            (result,) = (r for r, own in zip(branch.results, node.outputs, strict=True) if own is x)
            yield from _joined(result, depth)
    elif node.op is P.Concat and depth < _DEEPEST_JOIN:
        for part in node.inputs:
            yield from _joined(part, depth + (len(node.inputs) > 1))


def results_of(graph: Graph) -> dict[str, Tensor]:
    """The float outputs, but for those that continue a cache."""
    presents = {cache.present_name for cache in caches_of(graph).values()}
    return {n: y for n, y in graph.outputs.items() if is_float(y.dtype) and n not in presents}


def caches_of(graph: Graph) -> dict[str, Cache]:
    """By the name of the input.

    An output continues an input if it is that input with new rows. A recurrent state is not, so it
    also counts where the output is computed from the input and is named after it: `present_ssm.0`
    after `past_ssm.0`. What the audio is to Whisper's decoder, no output continues.
    """
    found: dict[Tensor, str] = {}
    # The first output is the model's result, whatever it joins.
    for name, y in list(graph.outputs.items())[1:]:
        for x in _joined(y) if y.has_rank else ():
            if x.has_rank and x.ndim == y.ndim:
                found.setdefault(x, name)
    for name, x in graph.inputs.items():
        later = _PAST.sub("present", name)
        present = graph.outputs.get(later) if later != name else None
        if x in found or present is None or _match.source(present, *VIEWS) is x:
            continue
        if present in active_nodes([present], [x], follow=value_inputs)[1]:
            found[x] = later
    return {
        name: Cache(x, found[x], graph.outputs[found[x]])
        for name, x in graph.inputs.items()
        if x in found and is_float(x.dtype) and x.has_rank
    }
