"""Fourier transforms. A last axis holds the real and imaginary parts."""

from onnx import TensorProto

from ... import ops
from ... import primitives as P
from ...dtypes import FLOAT32, FLOAT64, from_onnx_type, to_onnx_type
from ...errors import ShapeError
from ...ir import sizes
from ...ir.sizes import Dim
from ...ir.tensor import Tensor
from ...ir.values import sizes_tensor
from ..registry import NodeInfo, importer
from .image.sampling import size_of
from .image.spatial import written_as


@importer("HannWindow", "BlackmanWindow", keep=False)
def _window(size: Tensor, *, node: NodeInfo, **attrs: int) -> Tensor:
    (window,) = ops.constant_op(node.op_type, size, outputs=1, **attrs)
    return ops.assume_shape(window, (size_of(size),))


@importer("HammingWindow", keep=False)
def _hamming_window(
    size: Tensor,
    *,
    alpha: float = 0.5400000214576721,
    beta: float = 0.46000000834465027,
    output_datatype: int = TensorProto.FLOAT,
    periodic: int = 1,
    node: NodeInfo,
) -> Tensor:
    if node.opset < 29:
        return _window(size, node=node, output_datatype=output_datatype, periodic=periodic)
    # Before, the coefficients were 25 / 46 and 21 / 46. Hann's window is (1 - cos) / 2.
    dtype = from_onnx_type(output_datatype)
    wide = to_onnx_type(dtype if dtype == FLOAT64 else FLOAT32)
    options = {"output_datatype": wide, "periodic": periodic}
    hann = _window(size, node=node._replace(op_type="HannWindow"), **options)
    return ops.astype(hann * (2 * beta) + (alpha - beta), dtype)


@importer("MelWeightMatrix", keep=False)
def _mel_weight_matrix(bins: Tensor, length: Tensor, *others: Tensor, **attrs: int) -> Tensor:
    # The edges are rounded to whole bins, so the derivative in them is 0.
    (matrix,) = ops.constant_op("MelWeightMatrix", bins, length, *others, outputs=1, **attrs)
    return ops.assume_shape(matrix, (size_of(length) // 2 + 1, size_of(bins)))


def _transform(x: Tensor, length: Dim, inverse: int, onesided: int) -> Tensor:
    """Along the second to last axis."""
    if sizes.at_least(0, length) or sizes.at_least(x.shape[-1], 3):
        raise ShapeError(f"cannot transform {x!r} at length {length}.")
    half, is_real_inverse = length // 2 + 1, inverse and onesided
    read = sizes.minimum(x.shape[-2], half if is_real_inverse else length)
    wide = ops.narrow(ops.widened(x), -2, 0, read)
    if not isinstance(x.shape[-1], int):
        wide = ops.embed_axes(wide, {x.ndim - 1: (0, 2, 1)})
    if is_real_inverse:
        # Each frequency also stands for its mirror image, unless that is itself.
        # A weight for each part makes the product ten times as quick as a broadcast one.
        frequencies = ops.reshape(
            ops.iota(wide.shape[-1] * read) // wide.shape[-1], wide.shape[-2:]
        )
        has_mirror = ops.not_equal(2 * frequencies % length, 0)
        wide = wide * ((ops.astype(has_mirror, wide.dtype) + 1) / length)
    lengths = sizes_tensor([length, half if onesided and not inverse else length])
    y = P.Fourier(wide, lengths, sign=1 if inverse else -1, parts=1 if is_real_inverse else 2)
    return ops.astype(y / length if inverse and not onesided else y, x.dtype)


def _along(
    x: Tensor, chosen: Dim, dft_length: Tensor | None, inverse: int, onesided: int
) -> Tensor:
    def along_last(signal: Tensor) -> Tensor:
        length = 2 * (signal.shape[-2] - 1) if inverse and onesided else signal.shape[-2]
        return _transform(
            signal, length if dft_length is None else size_of(dft_length), inverse, onesided
        )

    if isinstance(chosen, int):
        if ops.as_axis(chosen, x.ndim) == x.ndim - 1:
            raise ShapeError("the last axis of a DFT holds the real and imaginary parts.")
        return ops.moveaxis(along_last(ops.moveaxis(x, chosen, -2)), -2, chosen)
    # Whichever axis it turns out to be, x is [before, signal, after, parts].
    shape, side = sizes_tensor(x.shape[:-1]), ops.sign(ops.iota(x.ndim - 1) - chosen % x.ndim)
    split = [size_of(ops.prod(ops.where(ops.equal(side, i), shape, 1))) for i in (-1, 0, 1)]
    y = ops.swapaxes(along_last(ops.swapaxes(ops.reshape(x, [*split, x.shape[-1]]), 1, 2)), 1, 2)
    changed = ops.as_shape(ops.where(ops.equal(side, 0), y.shape[1], shape))
    return ops.reshape(y, [*(sizes.maximum(n, 0) for n in changed), y.shape[-1]])


@importer("DFT", keep=False)
def _dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis_input: Tensor | None = None,
    *,
    node: NodeInfo,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    is_old = node.opset < 20
    chosen = axis if is_old else -2 if axis_input is None else ops.as_size(axis_input)
    y = _along(x, chosen, dft_length, inverse, onesided)
    if inverse and onesided and dft_length is not None:
        # ONNX Runtime's kernel is wrong where this length pads or cuts the spectrum.
        return y
    inputs = [x, dft_length, axis_input]
    while inputs[-1] is None:
        inputs.pop()
    return written_as(
        "DFT",
        inputs,
        y,
        node.opset,
        axis=axis if is_old else None,
        inverse=inverse,
        onesided=onesided,
    )


@importer("STFT")
def _stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    wide = ops.widened(signal if signal.ndim == 3 else ops.expand_dims(signal, -1))
    step, length = size_of(frame_step), wide.shape[1] if window is None else window.size
    if frame_length is not None:
        given = size_of(frame_length)
        length = given if window is None else sizes.agree(length, given, "the window of STFT")
    count = sizes.maximum((wide.shape[1] - length) // step + 1, 0)
    frames = ops.take(wide, ops.iota(count, 0, 2) * step + ops.iota(length), 1)
    if window is not None:
        frames = frames * ops.reshape(ops.widened(window), [length, 1])
    return ops.astype(_transform(frames, length, 0, onesided), signal.dtype)
