"""`x[key] = value`, on a graph whose nodes never change.

The nodes that have read x get a copy of it as it was, and the Python object x becomes the result
of the update. So only the user's names see the change, as in NumPy.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from .. import primitives as P
from ..dtypes import BOOL
from ..errors import Error
from ..ir.node import Node, scope
from ..ir.sizes import leaves_of
from ..ir.tensor import Tensor
from .arithmetic import identity, where
from .creation import iota
from .gather import overwrite_nd
from .operands import Operand, astype, distinct
from .shaping import broadcast_to, checked_shape, expand_dims, flatten, reshape, squeeze
from .subscript import getitem
from .weak import weakly_typed

# NumPy's results of these share their memory with the operand.
_VIEWS = """atleast_1d atleast_2d broadcast_to diagonal expand_dims flip fliplr flipud
matrix_transpose moveaxis permute_dims ravel real reshape split squeeze swapaxes transpose unstack
view"""
_IS_VIEW = frozenset(_VIEWS.split())
# Stands for the key of a view that is no subscript.
_NO_KEY = object()


class Writable:
    """What an assignment to `tensor` must update: the nodes that read it, and its views."""

    __slots__ = ("body", "key", "parent", "readers", "tensor", "views")

    def __init__(self, tensor: Tensor, parent: Writable | None, key: Any) -> None:
        self.tensor, self.parent, self.key, self.body = tensor, parent, key, _current_body()
        self.readers: list[weakref.ref[Node]] = []
        self.views: list[Writable] = []
        if parent is not None:
            parent.views.append(self)


def _current_body() -> object:
    return scope.traces[-1] if scope.traces else None


def make_writable(result: Tensor, function: str, args: tuple[Any, ...]) -> None:
    """Allow assignments to the new `result` of a public function, unless it views what has none."""
    key = args[1] if function == "getitem" else _NO_KEY
    is_view = function in _IS_VIEW or (key is not _NO_KEY and _is_view(result, key))
    if not (is_view and args and isinstance(args[0], Tensor)):
        result.writable = Writable(result, None, _NO_KEY)
    elif args[0].writable is not None:
        result.writable = Writable(result, args[0].writable, key)


def _is_view(result: Tensor, key: Any) -> bool:
    entries = key if isinstance(key, tuple) else (key,)
    return result.dims != () and not any(
        isinstance(entry, list | tuple | np.ndarray | Tensor) for entry in entries
    )


@weakly_typed
@distinct
def _updated(x: Tensor, key: Any, value: Operand) -> Tensor:
    value = astype(value, x.dtype)
    if isinstance(key, Tensor) and key.dtype == BOOL and key.ndim == x.ndim and value.ndim == 0:
        return where(checked_shape(key, x.shape, "the mask"), value, x)
    places = getitem(reshape(iota(x.size), x.shape), key)
    value = broadcast_to(squeeze(value, range(value.ndim - places.ndim)), places.shape)
    return identity(reshape(overwrite_nd(flatten(x), expand_dims(places, -1), value), x.shape))


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    own: Writable | None = x.writable
    if own is None or own.body is not _current_body():
        raise Error(
            f"cannot assign to {x!r}. Only an array that the same function or loop body has "
            "computed can be changed, and no input, weight, state or view of those. Assign to a "
            "copy, as in x = x.copy()."
        )
    new = _updated(x, key, value)
    _retire(x, own)
    _become(x, own, new)
    _outdate_views(own)
    if own.parent is not None and own.key is not _NO_KEY:
        setitem(own.parent.tensor, own.key, x)
    elif own.parent is not None:
        # Whether NumPy would have written through depends on its layout in memory.
        root = own.parent
        root.views.remove(own)
        own.parent = None
        while root.parent is not None:
            root = root.parent
        _outdate(root)


def _become(x: Tensor, own: Writable, new: Tensor) -> None:
    for slot in Tensor.__slots__:
        setattr(x, slot, getattr(new, slot))
    x.node.outputs, x.writable = (x,), own


def _retire(x: Tensor, own: Writable) -> None:
    """Hand all that refers to x in the graph over to a copy of it."""
    readers = [node for reference in own.readers if (node := reference()) is not None]
    if any(node.op is P.Custom for node in readers):
        raise Error(
            f"cannot assign to {x!r}, since a function with a custom gradient has used it. Assign "
            "to a copy, as in x = x.copy()."
        )
    old = object.__new__(Tensor)
    for slot in Tensor.__slots__:
        setattr(old, slot, getattr(x, slot))
    old.writable, old.node.outputs, own.readers = None, (old,), []

    def replaced(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(old if each is x else each for each in tensors)

    for node in readers:
        node.inputs = replaced(node.inputs)
        for body in P.bodies_of(node):
            body.captures, body.results = replaced(body.captures), replaced(body.results)
            vars(body).pop("useful", None)
    for leaf in leaves_of(x.elements or ()):
        leaf.tensor = old if leaf.tensor is x else leaf.tensor


def _outdate_views(own: Writable) -> None:
    views, own.views = own.views, []
    for view in views:
        _outdate(view)


def _outdate(own: Writable) -> None:
    if type(own.tensor) is Tensor:
        _retire(own.tensor, own)
        own.tensor.__class__ = _Outdated
    _outdate_views(own)


class _Outdated(Tensor):
    """A Tensor whose memory NumPy would have changed. A subscript is taken again when next used."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        own: Writable = object.__getattribute__(self, "writable")
        if own.parent is None or own.key is _NO_KEY or own.body is not _current_body():
            raise Error(
                "cannot use this Tensor after an assignment to another one that NumPy would share "
                "its memory with, such as its transpose. Use copy() on one of the two beforehand."
            )
        new = weakly_typed(distinct(getitem))(own.parent.tensor, own.key)
        object.__setattr__(self, "__class__", Tensor)
        _become(self, own, new)
        own.parent.views.append(own)
        return getattr(self, name)
