"""What the engines and providers that a file is meant for have, and lack."""

from typing import Literal, NamedTuple, TypeAlias

from ..builder.errors import Error

TargetName: TypeAlias = Literal["portable", "cpu", "cuda", "webgpu"]


class Target(NamedTuple):
    """Rules ask these questions, and never which engine or provider it is."""

    # Whether to choose the forms that are quickest in the CPU provider's kernels.
    is_tuned_for_cpu: bool
    has_float64_conv: bool = False
    # Whether MaxPool always writes its Indices. WebGPU has none, and CUDA none of an empty batch.
    has_pool_indices: bool = False
    # Whether the runtime may fuse an Add into what follows. On a GPU, LayerNormalization then
    # leaves InvStdDev unwritten, and Softmax fails on an empty input.
    may_fuse_adds: bool = False
    # Whether the operands of And may differ in shape. WebGPU then reads the wrong elements.
    broadcasts_bools: bool = False
    # Whether ConstantOfShape, and Expand in int64, stay on the device. WebGPU leaves both to the
    # CPU, and then copies the whole result.
    fills_on_device: bool = True
    # WebGPU takes a variance as the mean square less the squared mean, which cancels.
    has_stable_variance: bool = True
    # Whether MatMul may sum over an empty axis. On WebGPU that ends the process.
    has_empty_products: bool = True
    # Whether two nodes may run on different devices.
    spans_devices: bool = True
    # The highest rank that CUDA's kernels broadcast, transpose, slice and reduce.
    most_axes: int | None = 8
    # Whether Winograd's algorithm, behind an If, beats the Conv kernel for filters that are fed.
    tiles_convolutions: bool = False

    # ONNX Runtime has the rest with every provider. docs/engines.md says which engine lacks what.
    # Whether an If on a weight is settled as the file loads, and a Conv of constants computed.
    folds_constants: bool = True
    # Whether a dynamic size may be any number. An engine that keeps sizes as formulas cannot divide
    # or pad by them, nor sum a constant along them in a product.
    has_free_sizes: bool = True
    # Whether the filters of a Conv may have a dynamic shape.
    has_dynamic_filters: bool = True
    has_grouped_conv_transpose: bool = True
    # Whether ScatterElements takes any axis and reduction, negative indices, and more indices than
    # its result has rows.
    has_every_scatter: bool = True
    # Whether threads that meet at a repeated index of ScatterElements lose updates.
    has_racing_scatter: bool = False
    # Whether Loop can stack its rows, and the body of a Scan can use outer values.
    has_loops: bool = True
    # Whether Less orders two negative floats rightly.
    has_float_less: bool = True
    # Whether Slice takes a negative step.
    slices_backwards: bool = True
    # Whether two products may use one square weight, one of them transposed.
    shares_square_weights: bool = True


# A default is what all providers have, unless doing without would slow the CPU down.
_TARGETS: dict[TargetName, Target] = {
    "portable": Target(
        is_tuned_for_cpu=True,
        folds_constants=False,
        has_free_sizes=False,
        has_dynamic_filters=False,
        has_grouped_conv_transpose=False,
        has_every_scatter=False,
        has_racing_scatter=True,
        has_loops=False,
        has_float_less=False,
        slices_backwards=False,
        shares_square_weights=False,
    ),
    "cpu": Target(
        is_tuned_for_cpu=True,
        has_pool_indices=True,
        may_fuse_adds=True,
        broadcasts_bools=True,
        spans_devices=False,
        most_axes=None,
        tiles_convolutions=True,
    ),
    "cuda": Target(is_tuned_for_cpu=False, has_float64_conv=True, broadcasts_bools=True),
    "webgpu": Target(
        is_tuned_for_cpu=False,
        fills_on_device=False,
        has_stable_variance=False,
        has_empty_products=False,
    ),
}


def target_named(name: TargetName) -> Target:
    if not isinstance(name, str) or name not in _TARGETS:
        raise Error(f"there is no target {name!r}. Use one of {', '.join(map(repr, _TARGETS))}.")
    return _TARGETS[name]
