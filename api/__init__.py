"""Differentiate ONNX graphs to any order, and write the result as plain ONNX.

There is one concept, the symbolic `Tensor`. Derivatives are Tensors too, so they nest.

    Get Tensors      `Graph`, `load`; NumPy's functions, as in `og.tanh`; `op` for any ONNX operator
    Differentiate    `grad`, `jvp`, `hvp`, `jacobian`, `hessian`, `laplacian`
    Sparse matrices  `sparse_jacobian`, `sparse_hessian`
    Transform        `vmap`, `substitute`, `stop_gradient`, `jvp_rule`, `custom_gradient`
    Write            `save`, `to_onnx`
    Run and check    `Session`, `check`, `debug`
    Explain          `explain.integrated_gradients`, `explain.grad_cam`, `explain.smoothgrad`
    Train            `train.save_step`, `train.Trainer`

Every error that a user can cause is an `Error`.

Example:
    >>> x = og.Graph().input("x", "float32", ["n"])
    >>> slope = og.grad(x**3, x)
    >>> og.Session({"slope": slope, "curvature": og.grad(slope, x)}).run({"x": [2]})
    {'slope': array([12.], dtype=float32), 'curvature': array([12.], dtype=float32)}
"""

from . import explain, linalg, train
from ._derivatives import (
    grad,
    hessian,
    hvp,
    jacobian,
    jvp,
    laplacian,
    sparse_hessian,
    sparse_jacobian,
)
from ._functions import *  # noqa: F403
from .builder.errors import (
    DerivativeWarning,
    DTypeError,
    Error,
    ModelError,
    NotDifferentiableError,
    ShapeError,
    UnknownNameError,
    UnknownRankError,
)
from .builder.graph import Graph
from .builder.importer.load import load
from .builder.importer.single import op
from .builder.ir.sizes import Size
from .builder.ir.tensor import Tensor
from .builder.substitution import substitute
from .export.model import to_onnx
from .export.write import save
from .gradgen import gradient_op as _gradient_op  # noqa: F401  (registers its importer)
from .gradgen.custom import custom_gradient, jvp_rule
from .gradgen.sparse.matrices import SparseMatrix
from .gradgen.vmap import vmap
from .runtime.check.check import check
from .runtime.check.report import CheckError, Report
from .runtime.debug.debug import debug
from .runtime.device import DeviceArray
from .runtime.errors import FeedError, ProviderError, ProviderWarning, RunError
from .runtime.session import Session

# fmt: off
__all__ = [  # noqa: RUF022
    "DerivativeWarning",
    "CheckError", "DTypeError", "DeviceArray", "Error", "FeedError", "Graph", "ModelError",
    "NotDifferentiableError", "ProviderError", "ProviderWarning", "Report", "RunError", "Session",
    "ShapeError", "Size", "Tensor", "UnknownNameError", "UnknownRankError", "check",
    "custom_gradient", "debug", "explain", "grad", "hessian", "hvp", "jacobian", "jvp", "jvp_rule",
    "laplacian", "linalg", "load", "op", "save", "substitute", "to_onnx", "train", "vmap",
    "SparseMatrix", "sparse_hessian", "sparse_jacobian",
    # The functions on Tensors.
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
