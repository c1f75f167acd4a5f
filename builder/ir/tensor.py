"""The symbolic Tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike
from onnx import TypeProto

from ..dtypes import Array, DType
from ..errors import Error, ShapeError, UnknownRankError
from .sizes import Dim, Shape, product

if TYPE_CHECKING:
    from ..graph import Graph
    from ..ops import Axes, Operand
    from .node import Node

# The operators are built on Tensor, so `ops` fills this table when it is imported.
METHODS: dict[str, Callable[..., Tensor]] = {}


class UnknownShape:
    """Stands for the shape of `tensor`, whose rank is unknown, in every Tensor that shares it.

    `declared` is the type that a file gives it: the whole type of a sequence or an optional, and
    for a tensor an unproven hint that only serves to declare it again.
    """

    __slots__ = ("declared", "tensor")

    def __init__(self, tensor: Tensor, declared: TypeProto | None = None) -> None:
        self.tensor, self.declared = tensor, declared


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda self, *others: METHODS[name](self, *others)


def _reflected(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: METHODS[name](other, self)


class Tensor:
    """A symbolic array in a Graph, with NumPy's operators, indexing and broadcasting.

    `dtype`, `shape`, `ndim`, `size`, `name` and `graph` are public; other attributes are not.
    """

    __slots__ = ("dims", "dtype", "elements", "graph", "is_fed", "name", "node", "range", "value")
    # Makes NumPy hand `array * tensor` to our reflected operators.
    __array_ufunc__ = None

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

    @property
    def has_rank(self) -> bool:
        return type(self.dims) is tuple

    @property
    def shape(self) -> Shape:
        """Ints and symbolic sizes."""
        if isinstance(self.dims, UnknownShape):
            source = self.dims.tensor
            raise UnknownRankError(
                f"the rank of {source.name or source.node.origin.op!r} is not known before run "
                "time. Declare its shape, or give the operator that makes it explicit axes."
            )
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        """Takes a shape or, as in NumPy, its sizes one by one."""
        return METHODS["reshape"](self, _gathered(shape))

    view = reshape

    def transpose(self, *axes: Any) -> Tensor:
        """Takes a permutation or its axes one by one. The default reverses the axes."""
        return METHODS["transpose"](self, _gathered(axes) if axes else None)

    def flatten(self) -> Tensor:
        """All elements as a vector."""
        return self.reshape(-1)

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

    __getitem__ = _operator("getitem")
    __neg__ = _operator("negative")
    __pos__ = _operator("identity")
    __abs__ = _operator("abs")
    __invert__ = _operator("logical_not")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _operator("logical_or"), _reflected("logical_or")
    __xor__, __rxor__ = _operator("logical_xor"), _reflected("logical_xor")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else METHODS["equal"](self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else METHODS["not_equal"](self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise Error(
            "a Tensor has no truth value until the graph runs. Choose with og.where or og.cond."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise Error("a Tensor is symbolic and holds no numbers. Compute it with og.Session.")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise Error("a Tensor cannot be changed in place. Use og.index_put or og.where.")

    def __iter__(self) -> Iterator[Tensor]:
        length = self.shape[0] if self.shape else None
        if not isinstance(length, int):
            raise ShapeError(f"cannot iterate over {self!r}: it has no first axis of static size.")
        return (self[row] for row in range(length))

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
