"""The table of importers, each of which decomposes an ONNX operator into primitives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from onnx import GraphProto, helper

from .. import primitives as P
from ..dtypes import DType, to_onnx_type
from ..errors import Error
from ..ir.node import Tensors
from ..ir.sizes import Shape
from ..ir.tensor import Tensor

if TYPE_CHECKING:
    from .nodes import Namespace
    from .upgrade import Call

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unsupported(Error):
    """Raised by an importer: the node is kept as it is, and has no derivative for this reason.

    `shape` is that of its first output, for an operator of which ONNX infers nothing. Without it,
    a complaint about the rank may come first and hide the reason.
    """

    def __init__(self, reason: str, shape: Shape | None = None) -> None:
        super().__init__(reason)
        self.shape = shape


class NodeInfo(NamedTuple):
    """Passed to an importer that has a keyword parameter `node`."""

    op_type: str
    # The version of the operator's domain, after the upgrade to opset 18.
    opset: int
    # Which outputs are present.
    outputs: tuple[bool, ...]
    # Builds a subgraph where we stand, on the given inputs, and returns its outputs.
    call: Callable[[GraphProto, Sequence[Tensor]], list[Tensor]]
    # The node itself, and the graph that it stands in.
    source: Call
    namespace: Namespace

    def decompose(self) -> None:
        """Have export write the importer's result, since the kernel may not take this node."""
        self.source.can_be_kept = False

    def as_it_is(self, *dtypes: DType, obstacle: str | None = None) -> Tensors:
        """The node in its ONNX form, by default with a derivative of zero.

        `dtypes` are those of the outputs that are present, for where ONNX cannot infer them.
        """
        hints = [helper.make_tensor_type_proto(to_onnx_type(dtype), None) for dtype in dtypes]
        form = self.source.form(self.opset, self.outputs, obstacle, tuple(hints))
        return P.Onnx.bind(self.source.present_inputs, {"form": form})


class Importer(NamedTuple):
    function: Callable[..., Any]
    keep: bool
    # The attributes that the function knows; None if it takes any.
    attributes: frozenset[str] | None
    wants_node: bool


IMPORTERS: dict[tuple[str, str], Importer] = {}
# Operators of the standard whose derivative is zero, by domain and name.
CONSTANT_OPS: set[tuple[str, str]] = set()


def importer(
    *op_types: str, domain: str = "", keep: bool = True
) -> Callable[[_Function], _Function]:
    """Register `function(*inputs, **attributes)`, which returns a Tensor or one for each output.

    Absent inputs are None. Attributes are Python values: str, tuple, array or GraphProto. Results
    are cast to nothing and checked against nothing, so they must have the operator's dtypes.

    With `keep`, export writes the node as it came unless a derivative needs its insides. That suits
    operators with a fused kernel. An importer that returns None leaves the node as it is, with a
    derivative of zero.
    """

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        names = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        entry = Importer(function, keep, None if takes_any else names - {"node"}, "node" in names)
        IMPORTERS.update({(domain, op_type): entry for op_type in op_types})
        return function

    return register


def constant_ops(op_types: str, domain: str = "") -> None:
    CONSTANT_OPS.update((domain, op_type) for op_type in op_types.split())
