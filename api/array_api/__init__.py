"""The array API standard, version 2024.12, for real dtypes. `t.__array_namespace__()` gives this.

Most names are those of `onnxgrad`, or other spellings of them. The private modules hold the
functions that `onnxgrad` lacks, or that take other arguments in the standard.
"""

import sys
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from types import ModuleType
from typing import Any

from ..builder import ops as _ops
from ..builder.errors import DTypeError, Error
from ..builder.ir.tensor import PROTOCOLS
from . import _creation, _elementwise, _manipulation, _searching, _statistics
from . import linalg as linalg
from . import special as special
from ._creation import asarray as asarray
from ._creation import astype as astype
from ._creation import from_dlpack as from_dlpack
from ._dtypes import DTYPES
from ._dtypes import Info as __array_namespace_info__  # noqa: F401
from ._dtypes import can_cast as can_cast
from ._dtypes import finfo as finfo
from ._dtypes import iinfo as iinfo
from ._dtypes import isdtype as isdtype
from ._dtypes import result_type as result_type

__array_api_version__ = "2024.12"
newaxis = None

_VERSIONS = (None, "2021.12", "2022.12", "2023.12", __array_api_version__)
_AS_THEY_ARE = """abs add bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor broadcast_to ceil clip cos cosh diff divide equal exp expm1 flip
floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log1p
logaddexp matmul maximum meshgrid minimum moveaxis
multiply negative not_equal reciprocal roll round sign sin sinh sqrt square squeeze subtract take
tan tanh tensordot tile tril triu trunc"""
_SPELLINGS = {name: name for name in _AS_THEY_ARE.split()}
_SPELLINGS |= {f"a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_SPELLINGS |= {"atan2": "arctan2", "pow": "power", "remainder": "mod", "permute_dims": "transpose"}
_SPELLINGS |= {"conj": "identity", "positive": "identity", "real": "identity"}

globals().update(DTYPES)
globals().update({name: getattr(_ops, ours) for name, ours in _SPELLINGS.items()})
_ops.publish(globals(), _SPELLINGS)
for _module in _creation, _elementwise, _manipulation, _searching, _statistics:
    globals().update({name: getattr(_module, name) for name in _module.__all__})
    _ops.publish(globals(), _module.__all__)


class _NotSupported(DTypeError, AttributeError):
    """Also an AttributeError, so that `hasattr` says no."""


def __getattr__(name: str) -> Any:
    if name in ("fft", "complex64", "complex128"):
        raise _NotSupported(f"cannot use {name}: {_ops.NO_COMPLEX}")
    raise AttributeError(f"onnxgrad's array API namespace has no {name!r}.")


def _namespace(api_version: str | None) -> ModuleType:
    if api_version not in _VERSIONS:
        raise Error(f"there is no array API version {api_version!r} here. Use '{_VERSIONS[-1]}'.")
    return sys.modules[__name__]


PROTOCOLS["namespace"] = _namespace
