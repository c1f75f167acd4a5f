"""The symbolic Tensor: one output of a node, with a dtype and a shape.

Its operators are implemented in `builder/ops`, which imports this module. So they are looked up in
tables that `ops` fills when it is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import TypeProto

from ..dtypes import Array, DType
from ..errors import DTypeError, Error, ShapeError, UnknownRankError
from .sizes import Dim, Shape, product

if TYPE_CHECKING:
    from ..graph import Graph
    from ..ops import Axes, Operand
    from .node import Node

# The operators are built on Tensor, so `ops` fills this table when it is imported.
METHODS: dict[str, Callable[..., Tensor]] = {}
# Likewise for assignment, conversion to numbers, and the protocols of NumPy and the array API.
PROTOCOLS: dict[str, Callable[..., Any]] = {}


class UnknownShape:
    """Stands for the shape of `tensor`, whose rank is unknown, in every Tensor that shares it.

    `declared` is the type that a file gives it: the whole type of a sequence or an optional, and
    for a tensor an unproven hint that only serves to declare it again. `first` is the tensor at
    which the rank was lost.
    """

    __slots__ = ("declared", "first", "tensor")

    def __init__(self, tensor: Tensor, declared: TypeProto | None = None) -> None:
        self.tensor, self.declared = tensor, declared
        earlier = (t.dims.first for t in tensor.node.inputs if isinstance(t.dims, UnknownShape))
        self.first: Tensor = next(earlier, tensor)

    def reason(self) -> str:
        """Why the rank is unknown, and what to do about it."""
        node, name = self.first.node, self.first.name or self.first.node.origin.op
        if node.op.is_feed:
            return f"the rank of {name!r} is not declared. Give that input a shape in the model."
        place = f"{node.origin.op} (node {node.origin.name or name!r})"
        if obstacle := getattr(node.attrs.get("form"), "obstacle", None):
            return f"the rank after {place} is not known, as onnxgrad cannot read it: {obstacle}"
        return (
            f"the rank after {place} is not known before run time. Give that operator explicit "
            "axes, or fix the sizes of the inputs with og.load(model, shapes=...)."
        )


class _NoLength(ShapeError, TypeError):
    """Also a TypeError, by which code such as `numpy.iterable` tells a scalar."""


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda self, *others: METHODS[name](self, *others)


def _reflected(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: METHODS[name](other, self)


def _protocol(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: PROTOCOLS[name](self, *args, **kwargs)


def _like_numpy(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = getattr(np, name)(self, *args, **kwargs)
        return result

    method.__doc__ = f"The same as `numpy.{name}(self, ...)`."
    return method


class Tensor:
    """A symbolic array, with NumPy's operators, indexing and broadcasting.

    A Tensor says how a value is computed from the inputs and weights of a Graph. It has no numbers
    until a `Session` runs it, unless it depends on no input. You get one from `Graph.input`, from a
    loaded model as `g[name]`, or from any function of other Tensors.

    Attributes:
        dtype: The NumPy dtype of its elements.
        name: Its name in the model, or None.
        graph: The Graph that it belongs to, or None for a constant.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n", 3])
        >>> (x[:, :2] ** 2).sum(axis=1)
        Tensor(float32 [n])
    """

    # fmt: off
    __slots__ = (
        "computed", "dims", "dtype", "elements", "graph", "is_fed", "name", "node", "range",
        "value", "wide", "writable",
    )
    # fmt: on
    __array_ufunc__ = _protocol("ufunc")
    __array_function__ = _protocol("function")
    __array__ = _protocol("array")
    # The array API's name for where the elements are. A Session chooses the real one.
    device = "cpu"

    def __init__(
        self,
        node: Node,
        graph: Graph | None,
        dtype: DType,
        dims: Shape | UnknownShape,
        is_fed: bool,
    ):
        self.node, self.graph, self.dtype, self.dims = node, graph, dtype, dims
        # Whether it depends on an input.
        self.is_fed = is_fed
        self.name: str | None = None
        # The elements where they are known and few; an object array if some are symbolic.
        self.value: Array | None = None
        # Caches of `values.elements` and `ranges.range_of`.
        self.elements: Shape | None = None
        self.range: Any = None
        # Its numbers, once a user has converted it to an array.
        self.computed: Array | None = None
        # If it is weakly typed, the same Tensor in float64. See `ops/weak.py`.
        self.wide: Tensor | None = None
        # If it can be assigned to, a record from `ops/writing.py`.
        self.writable: Any = None

    @property
    def has_rank(self) -> bool:
        return type(self.dims) is tuple

    @property
    def shape(self) -> Shape:
        """The size of each axis, as an int or, if it is dynamic, as a `Size`."""
        if isinstance(self.dims, UnknownShape):
            raise UnknownRankError(self.dims.reason())
        return self.dims

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @property
    def T(self) -> Tensor:
        """The Tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The Tensor with its last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        """Give the elements another shape, passed as a list or size by size."""
        return METHODS["reshape"](self, _gathered(shape))

    view = reshape

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes, passed as a list or one by one. The default reverses them."""
        return METHODS["transpose"](self, _gathered(axes) if axes else None)

    def flatten(self) -> Tensor:
        """Put all elements into a vector."""
        return METHODS["flatten"](self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The same as `og.astype(self, ...)`."""
        return METHODS["astype"](self, dtype)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The same as `og.swapaxes(self, ...)`."""
        return METHODS["swapaxes"](self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """The same as `og.squeeze(self, ...)`."""
        return METHODS["squeeze"](self, axis)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The same as `og.sum(self, ...)`."""
        return METHODS["sum"](self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The same as `og.mean(self, ...)`."""
        return METHODS["mean"](self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The same as `og.prod(self, ...)`."""
        return METHODS["prod"](self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The same as `og.max(self, ...)`."""
        return METHODS["max"](self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The same as `og.min(self, ...)`."""
        return METHODS["min"](self, axis, keepdims)

    def var(self, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """The same as `og.var(self, ...)`."""
        return METHODS["var"](self, axis, ddof, keepdims)

    def std(self, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """The same as `og.std(self, ...)`."""
        return METHODS["std"](self, axis, ddof, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The same as `og.argmax(self, ...)`."""
        return METHODS["argmax"](self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The same as `og.argmin(self, ...)`."""
        return METHODS["argmin"](self, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        """The same as `og.cumsum(self, ...)`."""
        return METHODS["cumsum"](self, axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """The same as `og.clip(self, ...)`."""
        return METHODS["clip"](self, min, max)

    def dot(self, y: Operand) -> Tensor:
        """The same as `og.dot(self, ...)`."""
        return METHODS["dot"](self, y)

    def copy(self) -> Tensor:
        """Make a Tensor with the same value, which you can assign to without changing this."""
        return METHODS["identity"](self)

    def item(self) -> Any:
        """Compute the only element as a Python number. It must depend on no input."""
        return self.__array__().item()

    def tolist(self) -> Any:
        """Compute the elements as nested lists. They must depend on no input."""
        return self.__array__().tolist()

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """Return this Tensor. The array API asks for this, but a Session chooses the device."""
        return self

    all, any, argsort, conj = map(_like_numpy, ("all", "any", "argsort", "conj"))
    cumprod, diagonal, nonzero = map(_like_numpy, ("cumprod", "diagonal", "nonzero"))
    ravel, repeat, round = map(_like_numpy, ("ravel", "repeat", "round"))
    take, trace = map(_like_numpy, ("take", "trace"))
    real, imag = property(_like_numpy("real")), property(_like_numpy("imag"))

    __getitem__, __setitem__ = _operator("getitem"), _protocol("setitem")
    __neg__ = _operator("negative")
    __pos__ = _operator("identity")
    __abs__ = _operator("abs")
    __invert__ = _operator("bitwise_invert")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __round__ = _like_numpy("round")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else METHODS["equal"](self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else METHODS["not_equal"](self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self._number("a truth value"))

    def __int__(self) -> int:
        return int(self._number("an int"))

    def __float__(self) -> float:
        return float(self._number("a float"))

    def __complex__(self) -> complex:
        return complex(float(self))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise DTypeError(
                f"cannot use {self!r} as an index or a size, as it is no integer. Convert it with "
                "astype('int64')."
            )
        return int(self._number("an int"))

    def _number(self, wanted: str) -> Any:
        array = PROTOCOLS["numbers"](self, wanted)
        if array.size != 1:
            raise ShapeError(
                f"cannot convert {self!r} to {wanted}, since it has {array.size} elements. Index "
                "it, or reduce it with a function such as og.any or og.sum."
            )
        return array.item()

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return PROTOCOLS["namespace"](api_version)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        return self.__array__().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __copy__(self) -> Tensor:
        return self.copy()

    def __len__(self) -> int:
        length = self.shape[0] if self.shape else None
        if not isinstance(length, int):
            raise _NoLength(
                f"cannot iterate over {self!r} or take its len, as it has no first axis of static "
                "size. For a dynamic size use x.shape[0], and og.scan or og.vmap to go over it."
            )
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        shape = list(self.shape) if self.has_rank else "of unknown rank"
        return f"Tensor({f'{self.name!r}, ' if self.name else ''}{self.dtype} {shape})"


def is_borrowable(tensor: Tensor) -> bool:
    """Whether any Graph may use it: a loaded model's weights go wherever the model is called."""
    return tensor.graph is None or (bool(tensor.graph.outputs) and not tensor.is_fed)


def graph_of(tensors: Iterable[Tensor], what: str) -> Graph | None:
    """The one Graph that the tensors belong to."""
    listed = [tensor for tensor in tensors if tensor.graph is not None]
    owners = {tensor.graph for tensor in listed if not is_borrowable(tensor)}
    if len(owners) > 1:
        raise Error(
            f"{what} is given Tensors of two different graphs. Take all of them from one Graph, "
            "or call a loaded one on the Tensors of the other."
        )
    return owners.pop() if owners else next((tensor.graph for tensor in listed), None)


def _gathered(args: Sequence[Any]) -> Any:
    rank: int = getattr(args[0], "ndim", 0) if args else 0
    return args[0] if len(args) == 1 and (rank or isinstance(args[0], Sequence)) else args
