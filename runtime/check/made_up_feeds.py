"""Feeds for a check: made up where there are none, and at a second size where sizes are dynamic.

A file does not say which feeds are valid: a logarithm needs positive numbers, an index small ones,
and a network that halves its image a large one. So sizes and ranges are tried in turn, until a
trial run accepts them. The second size shows a derivative that is right at one size only.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import BOOL, Array, is_float, is_integer
from ...builder.errors import Error
from ...builder.ir.sizes import Dim, Leaf, Size
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import sizes_tensor
from ...builder.ir.walk import ancestors
from ..errors import FeedError
from ..session import Session

Feeds: TypeAlias = dict[str, Array]
# Why the model cannot be checked at these feeds, or None if it can.
Trial: TypeAlias = Callable[[Feeds], str | None]
_Fill: TypeAlias = Callable[[Tensor, tuple[int, ...]], Array]

# Logarithms and roots need positive numbers, and the inverse functions a side of 1.
_FLOAT_RANGES = ((-1.5, 1.5), (0.1, 0.9), (1.1, 2.0))
# Indices need to be small, masks 0 or 1, and counts and lengths more than 0.
_INTEGER_RANGES = ((0, 3), (0, 2), (1, 2), (0, 1))
_MOST_ELEMENTS = 2**27
# From this many elements, feeds are costly, and the second size is a smaller one.
_LARGE = 2**15
_LONG_LENGTHS, _MOST_CANDIDATES = (64, 256, 512, 1024, 4096, 16000), 8


def _free_sizes(inputs: Sequence[Tensor]) -> dict[Dim, int]:
    """The sizes that feeds can choose, each with the first axis on which it appears."""
    free: dict[Dim, int] = {}
    for tensor in inputs:
        for axis, size in enumerate(tensor.shape if tensor.has_rank else ()):
            atom = size.atom if isinstance(size, Size) else None
            if isinstance(atom, Leaf) and atom.is_dim and atom.tensor.node.op is P.Input:
                free.setdefault(size, axis)
    return free


def _filled(inputs: Sequence[Tensor], chosen: Mapping[Dim, int], fill: _Fill) -> Feeds:
    feeds: Feeds = {}
    for tensor in inputs:
        shape: list[Any] = [chosen.get(size, size) for size in tensor.shape]
        if any(isinstance(size, Size) for size in shape):
            # It follows from earlier inputs, as the shape of a cotangent does.
            session = Session({"shape": sizes_tensor(tensor.shape)}, "cpu", threads=1)
            shape = session.run(feeds)["shape"].tolist()
        if not 0 <= math.prod(shape) <= _MOST_ELEMENTS:
            raise FeedError(f"{tensor!r} would have the shape {shape}.")
        feeds[str(tensor.name)] = fill(tensor, tuple(map(int, shape)))
    return feeds


def _elements(inputs: Sequence[Tensor], chosen: Mapping[Dim, int]) -> int:
    shapes = ([chosen.get(size, size) for size in tensor.shape] for tensor in inputs)
    return sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)


def _size_choices(
    inputs: Sequence[Tensor], free: Mapping[Dim, int], variant: int
) -> Iterator[dict[Dim, int]]:
    if _elements(inputs, dict.fromkeys(free, 1)) >= _LARGE:
        # Each sample is costly. The first size is not 1, which would hide a faulty broadcast.
        yield dict.fromkeys(free, 2 - variant)
    # Distinct sizes show mixed-up axes, but a model may need equal ones without declaring it.
    yield {size: 3 + variant + 2 * (i % 4) for i, size in enumerate(free)}
    # Networks that halve an image several times need more.
    for length in (4 + variant, 16 * (1 + variant), 64 + 32 * variant):
        if length < 16 or any(free.values()):
            yield {
                size: length if axis or length < 16 else 2 + variant for size, axis in free.items()
            }
            yield {
                size: 3 if axis == 1 else length if axis else 2 + variant
                for size, axis in free.items()
            }
    yield dict.fromkeys(free, 48 * (1 + variant))
    # One size stands out: a mask over the cache and the new tokens, or the samples of a sound.
    others = 2 + variant
    for length in (2 * others, *_LONG_LENGTHS):
        for size in [size for size, axis in free.items() if axis][:_MOST_CANDIDATES]:
            yield {**dict.fromkeys(free, others), size: length}


def _settings(inputs: Sequence[Tensor], ys: Sequence[Tensor]) -> Feeds:
    """The numbers with which the model compares its integer scalars, such as a sample rate."""
    scalars = {tensor for tensor in inputs if is_integer(tensor.dtype) and tensor.size == 1}
    found: Feeds = {}
    for node in ancestors(ys) if scalars else ():
        for a, b in (node.inputs, node.inputs[::-1]) if node.op is P.Equal else ():
            number = b.value
            if a in scalars and b.size == 1 and number is not None and number.dtype != object:
                found.setdefault(str(a.name), number.reshape((1,) * a.ndim).astype(a.dtype))
    return found


def _invented(
    inputs: Sequence[Tensor], floats: tuple[float, float], integers: tuple[int, int], variant: int
) -> _Fill:
    rng = np.random.default_rng(variant)
    places = {
        tensor: place for place, tensor in enumerate(t for t in inputs if not is_float(t.dtype))
    }

    def fill(tensor: Tensor, shape: tuple[int, ...]) -> Array:
        if is_float(tensor.dtype):
            return np.asarray(rng.uniform(*floats, shape)).astype(tensor.dtype)
        low, high = (0, 2) if tensor.dtype == BOOL else integers
        # Neighbours differ along every axis and from one input to the next, so that the edges of
        # a graph join different nodes.
        counter = sum(np.indices(shape, sparse=True)) + places[tensor] + variant
        return np.asarray(high - 1 - counter % (high - low)).astype(tensor.dtype)

    return fill


def _first_usable(attempts: Iterator[Callable[[], Feeds]], trial: Trial) -> Feeds | str:
    """The feeds of the first attempt that passes, or why the very first did not."""
    problems = []
    for attempt in attempts:
        try:
            feeds = attempt()
            problem = trial(feeds)
        except Error as error:
            problem = str(error)
        if problem is None:
            return feeds
        problems.append(problem)
    return problems[0] if problems else "there is no other size."


def made_up(inputs: Sequence[Tensor], ys: Sequence[Tensor], trial: Trial) -> Iterator[Feeds]:
    """Feeds that pass `trial`: one set, and one more at another size if there is any."""
    for tensor in inputs:
        is_plain = is_float(tensor.dtype) or is_integer(tensor.dtype) or tensor.dtype == BOOL
        if not is_plain or not tensor.has_rank:
            raise FeedError(
                f"cannot make up values for the input {tensor!r}. Give feeds (--inputs on the "
                "command line)."
            )
    free = _free_sizes(inputs)
    has_integers = any(is_integer(tensor.dtype) for tensor in inputs)
    settings = _settings(inputs, ys)

    def attempt(chosen: Mapping[Dim, int], fill: _Fill, given: Feeds) -> Feeds:
        return _filled(inputs, chosen, lambda t, shape: given.get(str(t.name), fill(t, shape)))

    def attempts(variant: int, given: Feeds) -> Iterator[Callable[[], Feeds]]:
        choices = {tuple(each.values()): each for each in _size_choices(inputs, free, variant)}
        for chosen in choices.values():
            for integers in _INTEGER_RANGES[: None if has_integers else 1]:
                for floats in _FLOAT_RANGES:
                    fill = _invented(inputs, floats, integers, variant)
                    yield functools.partial(attempt, chosen, fill, given)

    first = _first_usable(attempts(0, settings), trial)
    if isinstance(first, str) and settings:
        settings = {}
        first = _first_usable(attempts(0, settings), trial)
    if isinstance(first, str):
        raise FeedError(
            f"cannot make up feeds that suit this model; the first try ended with: {first} Give "
            "feeds (--inputs on the command line)."
        )
    yield first
    second = _first_usable(attempts(1, settings), trial) if free else ""
    if not isinstance(second, str):
        yield second


def resized(inputs: Sequence[Tensor], feeds: Feeds, trial: Trial) -> list[Feeds]:
    """`feeds`, and the same data stretched or cut to another size that passes `trial`, if any."""
    if not all(tensor.has_rank for tensor in inputs):
        return [feeds]
    free, rng = _free_sizes(inputs), np.random.default_rng(0)
    given = {
        size: length
        for tensor in inputs
        for size, length in zip(tensor.shape, feeds[str(tensor.name)].shape, strict=True)
        if size in free
    }

    def fill(tensor: Tensor, shape: tuple[int, ...]) -> Array:
        # Repeating what was given keeps indices and domains valid.
        array = feeds[str(tensor.name)]
        if array.shape == shape:
            return array
        if not array.size:
            return _invented(inputs, _FLOAT_RANGES[1], _INTEGER_RANGES[0], 0)(tensor, shape)
        array = array[
            np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))
        ]
        # Exact copies would be ties, or points that coincide.
        is_real = is_float(array.dtype) and (array != np.round(array)).any()
        return (array * rng.uniform(0.9, 1, shape)).astype(array.dtype) if is_real else array

    choices = [
        {size: length + 1 for size, length in given.items()},
        {size: length + (free[size] == 0) for size, length in given.items()},
        # A size of 1 may be there to broadcast.
        {size: length * 2 if length > 1 else length for size, length in given.items()},
        {size: length - (length > 2) for size, length in given.items()},
    ]
    if sum(array.size for array in feeds.values()) >= _LARGE:
        choices[:0] = [
            {size: length // 2 + 1 if length > 2 else 3 - length for size, length in given.items()},
            {size: length // 2 or length for size, length in given.items()},
        ]
    attempts = (functools.partial(_filled, inputs, each, fill) for each in choices if each != given)
    second = _first_usable(attempts, trial)
    return [feeds] if isinstance(second, str) else [feeds, second]


def has_dynamic_sizes(inputs: Sequence[Tensor]) -> bool:
    return bool(_free_sizes(inputs))


def describe_sizes(inputs: Sequence[Tensor], feeds: Feeds) -> str:
    """The shapes of the dynamic inputs, as in "x [3, 5]"."""
    shapes: dict[object, str] = {}
    for tensor in inputs:
        if _free_sizes([tensor]):
            name = str(tensor.name)
            shapes.setdefault(tensor.dims, f"{repr(name)[1:-1]} {list(feeds[name].shape)}")
    listed = list(shapes.values())
    return ", ".join(listed[:3] + ["..."] * (len(listed) > 3)) or "static"
