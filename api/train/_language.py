"""The inputs of a causal language model that serve generation, and that a step supplies itself."""

from ..builder import ops
from ..builder.dtypes import INT64, is_integer
from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..gradgen.analysis.caches import caches_of
from ..gradgen.analysis.parameters import all_nodes
from ._losses import IGNORED, shaped
from ._state import step_input


def token_input(graph: Graph) -> Tensor | None:
    """The input that has a batch and a sequence as its first axes."""
    for name in ("input_ids", "inputs_embeds"):
        if name in graph.inputs:
            return graph.inputs[name]
    for tensor in graph.inputs.values():
        if is_integer(tensor.dtype) and tensor.has_rank and tensor.ndim == 2:
            return tensor
    return None


def _needs_padding_on_the_right(logits: Tensor) -> bool:
    """GroupQueryAttention reads only how many tokens the mask has, not where they are."""
    return any(node.origin.op == "GroupQueryAttention" for node in all_nodes([logits]))


def language_inputs(graph: Graph, logits: Tensor, labels: Tensor) -> dict[Tensor, Tensor]:
    """What takes the place of each input, `labels` included, when whole sequences are fed."""
    if (tokens := token_input(graph)) is None:
        raise Error(
            "causal_lm needs an input of token ids, [batch, tokens], and the model's inputs are "
            f"{', '.join(map(repr, graph.inputs))}. Use the loss cross_entropy."
        )
    shape = tokens.shape[:2]
    supplied = {
        cache.past: ops.zeros(cache.empty_shape(shape[0]), cache.past.dtype)
        for cache in caches_of(graph).values()
    }
    if (switch := graph.inputs.get("use_cache_branch")) is not None:
        supplied[switch] = ops.zeros([1] * switch.ndim, switch.dtype)
    is_real = ops.ones(shape, INT64)
    if (mask := graph.inputs.get("attention_mask")) is not None and mask.dims and mask.ndim == 2:
        # The model's own mask also covers the past, so its length is a size of its own.
        fed = step_input(graph, "attention_mask", mask.dtype, [None, None])
        supplied[mask] = ops.checked_shape(fed, shape, "attention_mask")
        is_real = ops.astype(supplied[mask] != 0, INT64)
        if _needs_padding_on_the_right(logits):
            order = ops.argsort(ops.iota(shape[1], 1, 2) + (1 - is_real) * shape[1], 1)
            is_real = ops.take_along_axis(is_real, order, 1)
            for moved in (tokens, labels):
                own = moved if moved is tokens else shaped(moved, shape, "causal_lm")
                index = ops.reshape(order, [*shape, *[1] * (moved.ndim - 2)])
                supplied[moved] = ops.take_along_axis(own, index, 1)
            supplied[labels] = ops.where(is_real == 1, supplied[labels], IGNORED)
            supplied[mask] = ops.astype(is_real, mask.dtype)
    if (positions := graph.inputs.get("position_ids")) is not None:
        # As in generation, padding takes no position.
        counted = ops.maximum(ops.cumsum(is_real, 1) - 1, 0)
        if positions.has_rank and positions.ndim == 3:
            # A position in time, height and width, which for text are all the same.
            counted = ops.broadcast_to(counted, [positions.shape[0], *shape])
        supplied[positions] = ops.astype(counted, positions.dtype)
    if (places := graph.inputs.get("cache_position")) is not None:
        supplied[places] = ops.astype(ops.iota(shape[1]), places.dtype)
    return supplied
