"""Convolutions of 3 x 3 in training, by Winograd's algorithm with tiles of 4 x 4.

ONNX Runtime has its quick Conv kernels only for constant filters. Here each tile of the image
and each filter is evaluated at 36 points, where the convolution is a plain matrix product over the
channels. That takes a quarter of the multiplications.

A NaN would spread over its whole tile. So an If chooses the plain form for any operand that is
not finite, and also for a small one. Loading the file keeps the plain form.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ....builder import match, ops
from ....builder import primitives as P
from ....builder.dtypes import FLOAT32, Array
from ....builder.ir.sizes import Dim, Shape, at_least, ceildiv, product
from ....builder.ir.tensor import Tensor
from ..kernel import Kernel, kernel_inputs
from ..rewriter import current
from ..tables import tuning
from .settings import either

_TILE, _TAPS = 4, 3
_SIDE = _TILE + _TAPS - 1
# These and infinity. They give a quarter of the rounding error of 0, 1, -1, 2 and -2.
_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])
# With fewer channels or pixels, the transforms cost more than the products save.
_LEAST_CHANNELS, _LEAST_PIXELS = 64, 384
_WINDOW = P.Window((1, 1), (1, 1), (1, 1), (1, 1))


@functools.cache
def _transform(side: int) -> Array:
    """From a square of pixels, of results or of taps to the 36 points."""
    powers = np.vstack([np.vander(_POINTS, side, increasing=True), np.eye(side)[-1]])
    along_one_axis = np.linalg.inv(powers).T if side == _SIDE else powers
    return np.kron(along_one_axis, along_one_axis).astype(FLOAT32)


def _tile_counts(shape: Shape) -> tuple[Dim, Dim]:
    return ceildiv(shape[2], _TILE), ceildiv(shape[3], _TILE)


def _at_points(x: Tensor, side: int) -> Tensor:
    """`[point, tile and sample, channel]`, of tiles with or without their margins."""
    (batch, channels, height, width), (down, across) = x.shape, _tile_counts(x.shape)
    first = (_TILE - side) // 2
    row = ops.iota(side, 0, 4) + first + ops.iota(down, 2, 4) * _TILE
    column = ops.iota(side, 1, 4) + first + ops.iota(across, 3, 4) * _TILE
    # With the pixels first, Gather copies long runs. A margin reads one more pixel, of zeros.
    pixels = ops.reshape(x, [batch * channels, height * width]).T
    pixels = ops.embed_axes(pixels, {0: (0, height * width + 1, 1)})
    starts = ops.where((row >= 0) & (row < height), row * width, height * width)
    offsets = ops.where((column >= 0) & (column < width), column, height * width)
    tiles = ops.take(pixels, ops.minimum(starts + offsets, height * width), 0)
    found = _transform(side) @ ops.reshape(tiles, [side**2, down * across * batch * channels])
    return ops.reshape(found, [_SIDE**2, down * across * batch, channels])


def _convolved(x: Tensor, w: Tensor, is_adjoint: bool) -> Tensor:
    (batch, _, height, width), (down, across) = x.shape, _tile_counts(x.shape)
    taps = _transform(_TAPS)[:, ::-1].copy() if is_adjoint else _transform(_TAPS)
    flat = ops.matmul(taps, ops.reshape(w, [product(w.shape[:2]), _TAPS**2]).T)
    filters = ops.reshape(flat, [_SIDE**2, *w.shape[:2]])
    products = _at_points(x, _SIDE) @ (filters if is_adjoint else filters.mT)
    channels = products.shape[-1]
    tiles = _transform(_TILE).T @ ops.reshape(products, [_SIDE**2, product(products.shape[1:])])
    row, column = ops.iota(height, 0, 2), ops.iota(width, 1, 2)
    place = (row % _TILE * _TILE + column % _TILE) * (down * across)
    place = ops.flatten(place + row // _TILE * across + column // _TILE)
    pixels = ops.take(ops.reshape(tiles, [_TILE**2 * down * across, batch * channels]), place, 0)
    return ops.reshape(pixels.T, [batch, channels, height, width])


def _is_dequantised(x: Tensor) -> bool:
    """ONNX Runtime aborts as it loads a file in which a branch uses a reshape of such a value."""
    form = match.source(x, *match.VIEWS).node.attrs.get("form")
    return form is not None and form.op_type == "DequantizeLinear"


def _suits(x: Tensor, w: Tensor, window: P.Window) -> bool:
    if not current().target.tiles_convolutions or _is_dequantised(x) or _is_dequantised(w):
        return False
    is_wide = all(isinstance(n, int) and n >= _LEAST_CHANNELS for n in w.shape[:2])
    if not (is_wide and window == _WINDOW and w.shape[2:] == (_TAPS, _TAPS) and x.dtype == FLOAT32):
        return False
    return not at_least(_LEAST_PIXELS - 1, x.shape[0] * product(x.shape[2:]))


def _tiled_or_plain(y: Tensor, tiled: Callable[[], Tensor], *images: Tensor) -> Tensor:
    batch, _, height, width = images[0].shape
    total = functools.reduce(P.Add, (ops.sum(ops.sum(x, (2, 3))) for x in images))
    is_large = ops.greater_equal(batch * height * width, _LEAST_PIXELS)
    # A tile that is mostly margin saves nothing.
    is_large &= ops.greater(ops.minimum(height, width), _TILE + 1)
    holds = is_large & (ops.abs(total) < np.inf)
    return either(holds, tiled, lambda: y.node.op.bind(y.node.inputs, y.node.attrs)[0])


def _is_trained(w: Tensor) -> bool:
    """Whether the filters are fed and a gradient passes them. Other forward passes stay plain."""
    return w.is_fed and any(reader.op is P.ConvInput for reader in current().readers(w))


@tuning(P.Conv, P.ConvInput)
def _images(y: Tensor, x: Tensor, w: Tensor, *shape: Tensor, window: P.Window) -> Tensor | None:
    if not _suits(x, w, window) or not _is_trained(w):
        return None
    return _tiled_or_plain(y, lambda: _convolved(x, w, is_adjoint=bool(shape)), x)


@tuning(Kernel)
def _kept_conv(y: Tensor, *operands: Tensor, form: P.Form, dtypes: Any) -> Tensor | None:
    if (form.domain, form.op_type) != ("", "Conv") or not y.has_rank or y.ndim != 4:
        return None
    (x, w, *bias), attrs = kernel_inputs(y.node), form.attribute_values()
    strides, dilations = (attrs.get(name) or (1, 1) for name in ("strides", "dilations"))
    pads = attrs.get("pads") or (0,) * 4
    window = P.Window(strides, dilations, pads[:2], pads[2:], attrs.get("group", 1))
    if not _suits(x, w, window) or not _is_trained(w):
        return None

    def tiled() -> Tensor:
        found = _convolved(x, w, is_adjoint=False)
        return found + ops.reshape(bias[0], [w.shape[0], 1, 1]) if bias else found

    return _tiled_or_plain(y, tiled, x) if y.shape[2:] == x.shape[2:] else None


@tuning(P.ConvKernel)
def _filters(w: Tensor, x: Tensor, y: Tensor, shape: Tensor, window: P.Window) -> Tensor | None:
    def tiled() -> Tensor:
        cotangents = _at_points(ops.assume_shape(y, (x.shape[0], w.shape[0], *x.shape[2:])), _TILE)
        products = ops.reshape(
            cotangents.mT @ _at_points(x, _SIDE), [_SIDE**2, product(w.shape[:2])]
        )
        return ops.reshape(products.T @ _transform(_TAPS), w.shape)

    # Both images are transformed, which takes twice the channels to pay.
    pays = _suits(x, w, window) and at_least(w.shape[1], 2 * _LEAST_CHANNELS)
    return _tiled_or_plain(w, tiled, x, y) if pays else None
