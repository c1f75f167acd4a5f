"""The Graph: the named inputs, weights and values that Tensors belong to.

A Graph holds no list of nodes. Each Tensor points to the node that made it, and a computation is
whatever can be reached from its results. The Graph only gives names to values and to dynamic sizes,
and keeps what a loaded file said of itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, TypeProto

from . import primitives as P
from .dtypes import DType, as_dtype
from .errors import DTypeError, Error, ShapeError, UnknownNameError, suggestion
from .files.conventions import DECLARED_WEIGHT
from .files.embedded import Lifted
from .files.provenance import Notes
from .files.reclaiming import count_weights, reclaim
from .files.storage import ArrayStorage, Storage
from .ir.sizes import Dim, Leaf, Size, leaves_of
from .ir.tensor import Tensor, UnknownShape, is_borrowable
from .ir.walk import ancestors
from .substitution import call


class File(NamedTuple):
    """What a loaded model's file tells of its weights."""

    producer: str
    path: Path | None
    # The weights that are no initializers of its main graph.
    lifted: Mapping[str, Lifted]
    notes: Notes
    # The operators that take each weight, and where. The Graph may hold only their decompositions.
    uses: Mapping[str, set[tuple[str, int]]]


class Graph:
    """Holds the inputs and weights that Tensors are computed from.

    One from `load` also has outputs, gives any of its values by name, and can be called.

    Example:
        >>> g = og.Graph()
        >>> x = g.input("x", "float32", ["n"])
        >>> f = og.load(og.to_onnx({"y": x * g.weight("w", np.float32(3))}))
        >>> og.Session(f(f(x)["y"])).run({"x": [1]})["y"].tolist()
        [9.0]
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}
        self._sizes: dict[str, Size] = {}
        # Groups of (input, axis) that loading made one size, which nobody has promised them to be.
        self._joined_axes: list[list[tuple[str, int]]] = []
        # For a Tensor that stands for an output, as the scores of a ZipMap do, the output itself.
        self._written_as: dict[Tensor, Tensor] = {}
        # What a loaded model says of itself, which export writes back.
        self._description: ModelProto | None = None
        # A digest of a loaded model's nodes, which two files share if they differ only in weights.
        self._structure = ""
        self._file: File | None = None

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The inputs by name, in declaration order."""
        return MappingProxyType(self._inputs)

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The initializers by name, and after them the weights of Constant nodes and bodies."""
        return MappingProxyType(self._weights)

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The outputs of a loaded model by name, in declaration order."""
        return MappingProxyType(self._outputs)

    def __getitem__(self, name: str) -> Tensor:
        """Any input, weight, intermediate value or output, by name."""
        if name not in self._values:
            hint = suggestion(str(name), self._values)
            raise UnknownNameError(f"the graph has no value named {name!r}. {hint}")
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Any:
        return iter(self._values)

    def __repr__(self) -> str:
        return (
            f"Graph(inputs={list(self._inputs)}, {len(self._weights)} weights, "
            f"outputs={list(self._outputs)})"
        )

    def __call__(self, /, *tensors: Any, **by_name: Any) -> dict[str, Tensor]:
        """Apply a loaded model to Tensors or arrays.

        Args:
            tensors: Values for the inputs, in the order of `inputs`.
            by_name: Values for the others.

        Returns:
            The outputs by name. Each call has its own sizes, and all calls share `weights`.
        """
        if not self._outputs:
            raise Error(
                "cannot call this Graph, since only a loaded Graph has outputs to compute. To "
                "compute a Tensor from other values, use og.substitute."
            )
        names = list(self._inputs)
        if len(tensors) > len(names):
            raise DTypeError(
                f"the model takes the inputs {names}, and is given {len(tensors)} values. Pass one "
                "for each."
            )
        given = dict(zip(names, tensors, strict=False))
        for name, value in by_name.items():
            if name not in self._inputs:
                raise UnknownNameError(
                    f"the model has no input {name!r}. {suggestion(name, names)}"
                )
            if name in given:
                raise DTypeError(
                    f"the input {name!r} is given both by position and by name. Pass it once."
                )
            given[name] = value
        outputs = list(self._outputs.values())
        # An input that was added after loading, such as a cotangent, is none of the model's.
        read = {node.outputs[0] for node in ancestors(outputs)}
        if missing := [n for n, t in self._inputs.items() if n not in given and t in read]:
            raise DTypeError(
                f"the model also needs the inputs {missing}. Pass them by position or by name."
            )
        arguments = {self._inputs[name]: value for name, value in given.items()}
        return dict(zip(self._outputs, call(outputs, arguments), strict=True))

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dim | str | None]) -> Tensor:
        """Add an input.

        Args:
            name: Its name in the exported model, and in feeds.
            dtype: A NumPy dtype or its name, such as "float32".
            shape: For each axis an int, a name for a dynamic size, None for an unnamed dynamic
                size, or a size of another Tensor. Sizes with the same name must be equal at run
                time.

        Returns:
            The input as a Tensor.
        """
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise ShapeError(
                f"the shape of {name!r} must be a list of sizes, not {shape!r}. Write it as in "
                "['n', 3], or as [] for a scalar."
            )
        return self._add_input(name, as_dtype(dtype), shape)

    def input_like(self, name: str, t: Tensor) -> Tensor:
        """Add an input called `name` with the dtype and shape of `t`, and return it."""
        if not isinstance(t, Tensor):
            raise DTypeError(
                f"input_like needs a Tensor, not {type(t).__name__}. To give a dtype and a shape "
                "yourself, use Graph.input."
            )
        if t.graph is not self and not is_borrowable(t):
            raise Error(f"{t!r} belongs to another graph. Call input_like on its own Graph.")
        return self._add_input(name, t.dtype, t.dims)

    def weight(self, name: str, array: ArrayLike) -> Tensor:
        """Add a weight, which files store as the initializer `name`, and return it.

        It holds a copy of `array`, and has its dtype.
        """
        if not self._weights:
            reclaim()
        try:
            copy = np.array(array, order="C")
        except ValueError as error:
            raise ShapeError(
                f"cannot make the weight {name!r}, since its value is not a rectangular array "
                f"({error}). Give all its rows one length."
            ) from None
        if copy.dtype.kind in "OSUM":
            raise DTypeError(
                f"weight {name!r} must hold numbers, not {copy.dtype}. Convert it with astype."
            )
        as_dtype(copy.dtype)
        count_weights(copy.nbytes)
        weight = self._add_weight(name, ArrayStorage(copy))
        self._description = self._description or ModelProto()
        self._description.graph.value_info.add(name=name, doc_string=DECLARED_WEIGHT)
        return weight

    def _add_weight(self, name: str, storage: Storage) -> Tensor:
        self._weights[name] = self._register(name, P.weight(storage))
        return self._weights[name]

    def _add_input(
        self, name: str, dtype: DType, dims: Sequence[Any] | UnknownShape | TypeProto | None
    ) -> Tensor:
        if isinstance(dims, Sequence):
            sizes = [self._declared_size(name, size) for size in dims]
            tensor = self._register(name, P.Input(dtype=dtype, dims=sizes))
            for size, leaf in zip(dims, tensor.shape, strict=True):
                if isinstance(size, str) and size not in self._sizes:
                    assert isinstance(leaf, Size) and isinstance(leaf.atom, Leaf)
                    leaf.atom.label = size
                    self._sizes[size] = leaf
            named = zip(dims, tensor.shape, strict=True)
            tensor.dims = tuple(self._sizes[a] if isinstance(a, str) else b for a, b in named)
        else:
            tensor = self._register(name, P.Input(dtype=dtype, dims=dims))
        self._inputs[name] = tensor
        return tensor

    def _declared_size(self, name: str, size: object) -> Dim | None:
        if size is None or (isinstance(size, str) and size):
            return None
        if isinstance(size, Size):
            if any(leaf.tensor.graph not in (self, None) for leaf in leaves_of([size])):
                raise Error(
                    f"the size {size} of {name!r} belongs to another graph. Take the size from a "
                    "Tensor of this Graph, or give it a name."
                )
            return size
        if isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 0:
            return int(size)
        raise ShapeError(
            f"{size!r} is not a size of input {name!r}. Use an int of 0 or more, a name for a "
            "dynamic size, or None."
        )

    def _register(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(name, str) or not name:
            raise Error(f"a name must be a string that is not empty, not {name!r}.")
        if name in self._values:
            raise Error(f"the graph already has a value named {name!r}. Choose another name.")
        tensor.name, tensor.graph = name, self
        self._values[name] = tensor
        return tensor


def weights_by_name(graph: Graph | None, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The graph's weights, and those of the called models that `tensors` read, as files name them.

    A name that is taken, by the graph or by a model loaded earlier, gets a suffix.
    """
    weights = dict(graph.weights) if graph else {}
    leaves = (node.outputs[0] for node in ancestors(tensors) if node.op is P.Weight)
    borrowed = [leaf for leaf in leaves if leaf.graph is not graph and leaf.name]
    taken = {*weights, *(graph.inputs if graph else ())}
    wanted = {leaf.name for leaf in borrowed}
    for leaf in borrowed:
        name, repeats = str(leaf.name), 0
        while name in taken or (repeats and name in wanted):
            repeats += 1
            name = f"{leaf.name}_{repeats}"
        taken.add(name)
        weights[name] = leaf
    return weights
