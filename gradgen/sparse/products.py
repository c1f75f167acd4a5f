"""The entries of a sparse matrix, read from one product with the linear graph for each colour.

The seed of a colour is 1 at that colour's columns and 0 elsewhere. The linear graph is batched over
the seeds, or its transpose if rows were coloured, and the results are laid end to end. Each entry
of the matrix then lies at a place that is known in advance, so one gather gives them all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import Array
from ...builder.errors import Error
from ...builder.ir.sizes import Dim
from ...builder.ir.tensor import Tensor
from ...builder.limits import MAX_COMPRESSED_ELEMENTS, MAX_SPARSE_ENTRIES
from ..matrices import in_chunks
from ..rules.foreign import forward_mode
from ..transforms.batch import batch
from ..transforms.linearize import linearize, tangent_placeholder
from ..transforms.masking import masked
from ..transforms.transpose import transpose
from .colouring import Part
from .knowledge import Knowledge
from .patterns import Ints, TooManyEntries
from .propagation import pattern_of


class LinearMap(NamedTuple):
    """`result`, which is linear in `seed`. None is zero."""

    result: Tensor | None
    seed: Tensor
    result_shape: Ints
    seed_shape: Ints


def linearized(y: Tensor, x: Tensor, y_shape: Ints, x_shape: Ints, order: int) -> "Jacobian":
    dx = tangent_placeholder(x)
    # Also for reverse mode: a sum of seeds can be taken apart only if the graph is linear.
    with forward_mode():
        (dy,) = linearize([y], {x: dx}, order=order)
    return Jacobian(LinearMap(dy, dx, y_shape, x_shape), order)


class Jacobian:
    """A linear graph, in both directions."""

    def __init__(self, forward: LinearMap, order: int) -> None:
        self._forward, self.order = forward, order
        self.shape = math.prod(forward.result_shape), math.prod(forward.seed_shape)

    @functools.cached_property
    def _reverse(self) -> LinearMap:
        dy, dx, y_shape, x_shape = self._forward
        assert dy is not None
        ct = P.placeholder(dy)
        return LinearMap(transpose([dy], [ct], [dx])[0], ct, x_shape, y_shape)

    def direction(self, is_forward: bool) -> LinearMap:
        return self._forward if is_forward else self._reverse

    def entries(self, known: Knowledge, is_symmetric: bool = False) -> tuple[Array, Array]:
        """The rows and columns. What fills up on the way in one direction may not in the other."""
        height, width = self.shape
        counts, nothing = [], (np.zeros(0, np.int64), np.zeros(0, np.int64))
        if self._forward.result is None or not height * width:
            return nothing
        for is_forward in [True] if is_symmetric else [4 * height >= width, 4 * height < width]:
            result, seed, result_shape, seed_shape = self.direction(is_forward)
            if result is None:
                return nothing
            try:
                pattern = pattern_of(result, seed, seed_shape, known).broadcast(result_shape)
            except TooManyEntries as error:
                counts.append(error.count)
                continue
            if pattern.entries > MAX_SPARSE_ENTRIES:
                raise TooManyEntries(pattern.entries, is_exact=True)
            elements, members = pattern.coordinates()
            if is_forward:
                return elements, members
            order = np.argsort(members, kind="stable")
            return members[order], elements[order]
        raise TooManyEntries(min(counts))


def narrow_ints(array: Array) -> Tensor:
    return ops.constant(array.astype(np.int32) if array.max(initial=0) < 2**31 else array)


def _products(jacobian: Jacobian, part: Part, chunk_size: int | None, is_masked: bool) -> Tensor:
    """The product for each colour, end to end."""
    result, seed, result_shape, shape = jacobian.direction(part.is_forward)
    count, colours = part.colouring.size, narrow_ints(part.colouring.colours.reshape(shape))
    if count * max(jacobian.shape) > MAX_COMPRESSED_ELEMENTS:
        raise Error(
            f"this pattern needs {count:,} products of {max(jacobian.shape):,} elements, and the "
            f'limit is {MAX_COMPRESSED_ELEMENTS:,} in all. A dense row fills mode="forward", and a '
            'dense column mode="reverse". Leave the mode to onnxgrad, or take a smaller part.'
        )

    def applied(first: Any, number: Dim) -> Any:
        wanted = ops.astype(ops.iota(number, 0, len(shape) + 1) + first, colours.dtype)
        seeds = ops.assume_shape(ops.astype(wanted == colours, seed.dtype), (number, *seed.shape))
        stacked = batch([result], {seed: seeds}, number)
        return (masked(stacked, [seeds], part.is_forward) if is_masked else stacked)[0]

    (products,) = in_chunks(lambda *rows: [applied(*rows)], count, [result_shape], chunk_size)
    return ops.reshape(products, [count * math.prod(result_shape)])


def products_of(
    jacobian: Jacobian, parts: Sequence[Part], chunk_size: int | None, is_masked: bool = False
) -> Tensor:
    return ops.concatenate([_products(jacobian, part, chunk_size, is_masked) for part in parts])


def places_of(parts: Sequence[Part], shape: tuple[int, int]) -> Array:
    """Where each entry is in `products_of`."""
    places = np.empty(sum(part.colouring.places.size for part in parts), np.int64)
    start = 0
    for is_forward, colouring, chosen in parts:
        length = shape[not is_forward]
        places[chosen] = start + colouring.products * length + colouring.places
        start += colouring.size * length
    return places
