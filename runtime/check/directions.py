"""The directions along which a check moves x.

Along one direction, a fault in an input that counts for little is lost among the others. So each
input also moves by itself, and so do the elements that count for far less than the rest.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...builder.dtypes import Array
from .rounding import norm

# More inputs than this are judged in as many groups, each of inputs that count about equally.
_MOST_GROUPS = 6
# An element that counts for less than this share of the largest is judged again without that one.
_SMALL_SHARE = 1e-3
_MOST_LEVELS = 4


class Direction(NamedTuple):
    # For each x, how it moves in a step of 1, as a multiple of `unit`.
    vectors: Sequence[Array]
    unit: float = 1
    # What moves, as in "'x' alone". It is empty if everything does.
    title: str = ""
    # Whether it moves whole inputs, and not only some of their elements.
    is_whole: bool = True

    def gap(
        self,
        cotangents: Sequence[Array],
        pushed: Sequence[Array],
        pulled: Sequence[Array],
        least_scale: float = 0,
    ) -> float:
        """How far forward and reverse mode differ on one inner product, as a share of its terms."""

        def inner_product(seeds: Sequence[Array], results: Sequence[Array]) -> tuple[float, float]:
            terms = (a.astype(np.float64) * b for a, b in zip(seeds, results, strict=True))
            sums, norms = np.array([(each.sum(), norm(each)) for each in terms]).T
            return float(sums.sum()), norm(norms)

        left, left_size = inner_product(cotangents, pushed)
        right, right_size = inner_product(self.vectors, pulled)
        scale = max(left_size, right_size, least_scale)
        return abs(left - right) / scale if scale else 0.0


def scales(x: Array, reach: float = 1e3) -> Array:
    """How far each element of x can move before the function is expected to change much."""
    sizes = np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0)
    typical = float(np.median(sizes[sizes > 0], overwrite_input=True)) if sizes.any() else 1.0
    # A step must not carry a tiny element across 0, which is the edge of many domains.
    return np.where(sizes > 0, np.minimum(typical, reach * sizes), typical)


def random_signs(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Numbers from -1 to 1, of which none is near 0, where it would hide a fault."""
    numbers = np.asarray(rng.uniform(-0.75, 0.75, shape))
    numbers += np.copysign(0.25, numbers)
    return numbers


def _own_scales(x: Array) -> Array:
    """Like `scales`, but a pressure of 1e6 among fractions moves in steps of its own size."""
    own: Array = np.maximum(
        scales(x, reach=10), np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0)
    )
    return own


def _elements(names: Sequence[str], chosen: Sequence[Array]) -> str:
    count = sum(map(np.count_nonzero, chosen))
    name, mask = next(pair for pair in zip(names, chosen, strict=True) if pair[1].any())
    index = list(map(int, np.unravel_index(np.argmax(mask), mask.shape)))
    return f"{name} at {index}" + (f" and {count - 1} more elements" if count > 1 else "")


def parts(
    xs: Sequence[Array], gradients: Sequence[Array], names: Sequence[str], rng: np.random.Generator
) -> Iterator[Direction]:
    """Directions that each move a part of the xs. `gradients` say how much each element counts."""
    sizes = list(map(_own_scales, xs))
    steps = [size * random_signs(rng, size.shape) for size in sizes]
    effects = [np.abs(step * each) for step, each in zip(steps, gradients, strict=True)]
    if len(xs) > 1 or not np.allclose(np.log10(sizes[0] / scales(xs[0])), 0, atol=1):
        ranked = np.argsort(list(map(norm, effects)))
        for group in np.array_split(ranked, min(len(xs), _MOST_GROUPS)):
            vectors = [s if i in group else np.zeros(s.shape) for i, s in enumerate(steps)]
            more = f" and {len(group) - 1} more" if len(group) > 1 else ""
            yield Direction(vectors, title=names[group[0]] + more)
    largest = max(each.max(initial=0) for each in effects)
    for level in range(_MOST_LEVELS, 0, -1):
        # The last level has only the elements that seem not to count at all.
        chosen = [each <= largest * _SMALL_SHARE * (level > 1) for each in effects]
        if not largest or not any(mask.any() for mask in chosen):
            return
        vectors = [np.where(mask, step, 0) for mask, step in zip(chosen, steps, strict=True)]
        yield Direction(vectors, title=_elements(names, chosen), is_whole=False)
        largest = max(np.max(e, where=m, initial=0) for e, m in zip(effects, chosen, strict=True))
