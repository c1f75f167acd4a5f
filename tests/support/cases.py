"""One record for each operator, from which every order, dtype and kind of size is checked."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import onnxgrad as og


class Case(NamedTuple):
    """`op` on Tensors must equal `reference` on arrays. Each of `inputs` makes one from a seed."""

    name: str
    op: Callable
    reference: Callable
    inputs: list

    def build(self, dtype, dynamic):
        """The input Tensors, and feeds whose floats are exact in every dtype."""
        rng, g = np.random.default_rng(zlib.crc32(self.name.encode())), og.Graph()
        feeds = {}
        for i, make in enumerate(self.inputs):
            array = np.asarray(make(rng))
            if array.dtype.kind == "f":
                array = np.asarray(np.round(array * 64) / 64, dtype)
            free = array.ndim - getattr(make, "static_axes", 0) if dynamic else 0
            g.input(f"x{i}", array.dtype, [None] * free + list(array.shape[free:]))
            feeds[f"x{i}"] = array
        return list(g.inputs.values()), feeds


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def positive(*shape):
    return uniform(0.5, 2, *shape)


def spread(*shape, offset=0):
    """Within (-2, 2): no ties, no multiple of 1/16, and none in common across offsets."""
    grid = (np.arange(-30, 30) * 4 + 1 + offset) / 64
    return lambda rng: rng.choice(grid, shape, replace=np.prod(shape) > grid.size)


def given(value, static_axes=0):
    def make(rng):
        return np.array(value)

    make.static_axes = static_axes
    return make
