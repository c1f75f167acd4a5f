"""The functions behind the operators and methods of Tensor and Size, which cannot import them."""

from collections.abc import Callable
from typing import Any

from ..ir.node import scope
from ..ir.sizes import FLOAT_ARITHMETIC
from ..ir.tensor import METHODS, PROTOCOLS
from . import arithmetic, bits, operands, ordering, products, reductions, shaping, subscript
from .public import public
from .writing import setitem

_MODULES = arithmetic, bits, operands, ordering, products, reductions, shaping, subscript
_ALWAYS_NEW = """add subtract multiply divide negative identity abs bitwise_invert bitwise_and
bitwise_or bitwise_xor less greater less_equal greater_equal equal not_equal mod floor_divide"""
_OTHERS = """reshape flatten transpose astype swapaxes squeeze sum mean prod max min var std argmax
argmin cumsum clip dot getitem power matmul bitwise_left_shift bitwise_right_shift"""


def _method(name: str, is_always_new: bool) -> Callable[..., Any]:
    function = next(vars(module)[name] for module in _MODULES if name in vars(module))
    for_users, for_rules = (
        public(function),
        function if is_always_new else operands.distinct(function),
    )
    return lambda *args: (for_users if scope.origin is None else for_rules)(*args)


METHODS.update({name: _method(name, True) for name in _ALWAYS_NEW.split()})
METHODS.update({name: _method(name, False) for name in _OTHERS.split()})
PROTOCOLS["setitem"] = setitem
FLOAT_ARITHMETIC.update({n: _method(n, True) for n in ("add", "multiply", "divide", "sqrt", "log")})
