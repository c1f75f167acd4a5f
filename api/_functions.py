"""The public functions on Tensors. Type checkers see them as `builder.ops` defines them."""

from .builder import ops as _ops
from .builder.ops import *  # noqa: F403

# ruff: noqa: F405
# fmt: off
__all__ = [
    "abs", "add", "all", "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "argmax", "argmin", "argsort", "astype", "broadcast_to", "ceil", "clip",
    "concatenate", "cond", "constant", "cos", "cosh", "cross", "cumprod", "cumsum", "det", "diag",
    "diagonal", "diff", "divide", "dot", "einsum", "elu", "equal", "erf", "erfc", "exp",
    "expand_dims", "expm1", "eye", "flatten", "flip", "floor", "floor_divide", "fmax", "fmin",
    "full", "full_like", "gather_nd", "gelu", "greater", "greater_equal", "hardsigmoid",
    "hardswish", "hypot", "identity", "index_add", "index_put", "interp", "isfinite", "isinf",
    "isnan", "kron", "kthvalue", "layer_norm", "leaky_relu", "less", "less_equal", "linspace",
    "log", "log1p", "log_softmax", "logaddexp", "logcumsumexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logsumexp", "matmul", "max", "maximum", "mean", "meshgrid", "min",
    "minimum", "mod", "moveaxis", "multiply", "negative", "norm", "not_equal", "one_hot", "ones",
    "ones_like", "outer", "pad", "power", "prod", "put_along_axis", "reciprocal", "relu",
    "repeat_interleave", "reshape", "roll", "round", "rsqrt", "scan", "scatter_nd_add", "sigmoid",
    "sign", "silu", "sin", "sinh", "softmax", "softplus", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "topk", "trace", "transpose", "tril",
    "triu", "trunc", "unstack", "var", "view", "where", "while_loop", "zeros", "zeros_like",
]
# fmt: on

# These call the user's functions, so they settle their own dtypes.
_CONTROL_FLOW = ("cond", "scan", "while_loop")
_ops.publish(globals(), [name for name in __all__ if name not in _CONTROL_FLOW])
