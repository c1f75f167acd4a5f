"""Differentiate ONNX graphs to any order, and write the result as plain ONNX.

There is one concept, the symbolic `Tensor`. Derivatives are Tensors too, so they nest.

    Get Tensors      `Graph`, `load`; NumPy's functions, as in `og.tanh`; `op` for any ONNX operator
    Differentiate    `grad`, `value_and_grad`, `jvp`, `hvp`, `jacobian`, `hessian`, `laplacian`
    Sparse matrices  `sparse_jacobian`, `sparse_hessian`
    Transform        `vmap`, `substitute`, `stop_gradient`, `jvp_rule`, `custom_gradient`
    Compute          `linalg`, `special`, `custom_root`; NumPy's own functions take Tensors too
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

import types as _types
import typing as _typing

from . import _numpy  # noqa: F401  (lets NumPy's functions take Tensors)
from . import explain as explain
from . import linalg as linalg
from . import special as special
from . import train as train
from ._derivatives import grad as grad
from ._derivatives import hessian as hessian
from ._derivatives import hvp as hvp
from ._derivatives import jacobian as jacobian
from ._derivatives import jvp as jvp
from ._derivatives import laplacian as laplacian
from ._derivatives import sparse_hessian as sparse_hessian
from ._derivatives import sparse_jacobian as sparse_jacobian
from ._derivatives import value_and_grad as value_and_grad
from ._functions import *  # noqa: F403
from .builder.errors import DerivativeWarning as DerivativeWarning
from .builder.errors import DTypeError as DTypeError
from .builder.errors import Error as Error
from .builder.errors import ModelError as ModelError
from .builder.errors import NotDifferentiableError as NotDifferentiableError
from .builder.errors import ShapeError as ShapeError
from .builder.errors import UnknownNameError as UnknownNameError
from .builder.errors import UnknownRankError as UnknownRankError
from .builder.graph import Graph as Graph
from .builder.importer.load import load as load
from .builder.importer.single import op as op
from .builder.ir.sizes import Size as Size
from .builder.ir.tensor import Tensor as Tensor
from .builder.substitution import substitute as substitute
from .export.model import to_onnx as to_onnx
from .export.write import save as save
from .gradgen import gradient_op as _gradient_op  # noqa: F401  (registers its importer)
from .gradgen.custom import custom_gradient as custom_gradient
from .gradgen.custom import jvp_rule as jvp_rule
from .gradgen.roots import custom_root as custom_root
from .gradgen.sparse.matrices import SparseMatrix as SparseMatrix
from .gradgen.vmap import vmap as vmap
from .runtime.check.check import check as check
from .runtime.check.report import CheckError as CheckError
from .runtime.check.report import Report as Report
from .runtime.debug.debug import debug as debug
from .runtime.device import DeviceArray as DeviceArray
from .runtime.errors import FeedError as FeedError
from .runtime.errors import ProviderError as ProviderError
from .runtime.errors import ProviderWarning as ProviderWarning
from .runtime.errors import RunError as RunError
from .runtime.session import Session as Session

# Type checkers take the names above as they stand, and could not follow this list.
if not _typing.TYPE_CHECKING:
    __all__ = ["explain", "linalg", "special", "train"]
    __all__ += [
        name
        for name, value in list(globals().items())
        if name[0] != "_" and not isinstance(value, _types.ModuleType)
    ]
