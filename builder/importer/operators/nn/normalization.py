"""The normalisations."""

from .... import ops
from .... import primitives as P
from ....dtypes import from_onnx_type
from ....errors import ShapeError
from ....ir import sizes
from ....ir.sizes import product
from ....ir.tensor import Tensor
from ....ir.values import shape_of
from ...registry import NodeInfo, importer
from ...unranked import as_channels
from .fitting import fitted, per_channel

# 1e-5, as an attribute holds it.
EPSILON = 9.999999747378752e-06


def _inverse_root(variance: Tensor, epsilon: float) -> Tensor:
    inverse = ops.rsqrt(variance + epsilon)
    return P.Finite(inverse) if epsilon > 0 else inverse


@importer("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.8999999761581421,
    training_mode: int = 0,
) -> list[Tensor]:
    weights = (scale, bias, mean, variance)
    if training_mode and not all(each.has_rank for each in (x, *weights)):
        # A node that waited for its ranks would be written as it is, and overwrite its statistics.
        y, *statistics = _batch_norm(
            x if x.has_rank else as_channels(x),
            *(ops.given_rank(each, 1) for each in weights),
            epsilon=epsilon,
            momentum=momentum,
            training_mode=training_mode,
        )
        return [y if x.has_rank else P.Reshape(y, shape_of(x)), *statistics]
    wide = ops.widened(x)
    # Opset 7, with spatial=0, has statistics for every position.
    is_spatial = scale.ndim <= 1

    def spread(values: Tensor) -> Tensor:
        if is_spatial:
            return per_channel(values, wide)
        return ops.reshape(ops.astype(values, wide.dtype), x.shape[1:])

    if not training_mode:
        slope = spread(scale) * _inverse_root(spread(variance), epsilon)
        return [ops.astype((wide - spread(mean)) * slope + spread(bias), x.dtype)]

    axes = [0, *range(2, x.ndim)] if is_spatial else [0]
    # An empty batch must leave the weights' gradients at 0, not NaN.
    count = sizes.maximum(product(x.shape[axis] for axis in axes), 1)
    batch_mean = ops.sum(wide, axes, keepdims=True) / count
    centred = wide - batch_mean
    batch_variance = ops.sum(centred * centred, axes, keepdims=True) / count
    inverse = _inverse_root(batch_variance, epsilon)
    y = centred * (spread(scale) * inverse) + spread(bias)

    def like(old: Tensor, statistic: Tensor) -> Tensor:
        return ops.astype(ops.reshape(statistic, old.shape), old.dtype)

    def running(old: Tensor, new: Tensor) -> Tensor:
        return like(old, spread(old) * momentum + new * (1 - momentum))

    updated = [running(mean, batch_mean), running(variance, batch_variance)]
    # Before opset 14 there were two more outputs. ONNX Runtime's last is the inverse deviation.
    return [ops.astype(y, x.dtype), *updated, like(mean, batch_mean), like(mean, inverse)]


def _scaled_and_shifted(y: Tensor, axis: int, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        # ONNX Runtime also takes the normalised axes flattened into one.
        is_flat = values.ndim == 1 and values.size == product(y.shape[axis:])
        return fitted(ops.reshape(values, y.shape[axis:]) if is_flat else values, y)

    y = y if scale is None else y * spread(scale)
    return y if bias is None else y + spread(bias)


def layer_norm(
    wide: Tensor, scale: Tensor | None, bias: Tensor | None, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse deviation, all in the dtype of `wide`."""
    axis = ops.as_axis(axis, wide.ndim)
    y, inverse = ops.standardize(wide, axis, epsilon)
    mean = ops.mean(wide, range(axis, wide.ndim), keepdims=True)
    return _scaled_and_shifted(y, axis, scale, bias), mean, inverse


def rms_norm(
    wide: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The result and the inverse root mean square, both in the dtype of `wide`."""
    axis = ops.as_axis(axis, wide.ndim)
    inverse = _inverse_root(ops.mean(wide * wide, range(axis, wide.ndim), keepdims=True), epsilon)
    return _scaled_and_shifted(wide * inverse, axis, scale, bias), inverse


@importer("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> list[Tensor]:
    y, *statistics = layer_norm(ops.widened(x), scale, bias, axis, epsilon)
    stashed = [ops.astype(each, from_onnx_type(stash_type)) for each in statistics]
    return [ops.astype(y, scale.dtype), *stashed]


@importer("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    return ops.astype(rms_norm(ops.widened(x), scale, None, axis, epsilon)[0], scale.dtype)


@importer("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    y, _ = ops.standardize(ops.widened(x), 2, epsilon)
    return ops.astype(y * per_channel(scale, y) + per_channel(bias, y), x.dtype)


# The runtime has no kernel for it, and its meaning changed at opset 21.
@importer("GroupNormalization", keep=False)
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    node: NodeInfo,
) -> Tensor:
    batch, channels, *positions = x.shape
    if sizes.differ(channels % num_groups, 0):
        raise ShapeError(f"{channels} channels do not divide into {num_groups} groups.")
    grouped = [batch, num_groups, channels // num_groups * product(positions)]
    y, _ = ops.standardize(ops.reshape(ops.widened(x), grouped), 2, epsilon)
    # Before opset 21 there is one scale for each group, and from then on one for each channel.
    y = y if node.opset < 21 else ops.reshape(y, x.shape)
    y = y * per_channel(scale, y) + per_channel(bias, y)
    return ops.astype(ops.reshape(y, x.shape), x.dtype)


@importer("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ShapeError(f"LpNormalization needs p of 1 or 2, not {p}.")
    wide = ops.widened(x)
    total = ops.sum(ops.abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    is_zero = total == 0
    safe = ops.where(is_zero, 1, total)
    inverse = ops.where(is_zero, 0, 1 / (safe if p == 1 else ops.sqrt(safe)))
    return ops.astype(wide * inverse, x.dtype)


@importer("MeanVarianceNormalization")
def _mean_variance_norm(
    x: Tensor, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 9.999999717180685e-10
) -> Tensor:
    wide = ops.widened(x)
    centred = wide - ops.mean(wide, axes or None, keepdims=True)
    return ops.astype(centred / (ops.std(wide, axes or None, keepdims=True) + epsilon), x.dtype)
