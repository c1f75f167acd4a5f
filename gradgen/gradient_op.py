"""The standard's Gradient operator, which loading expands. Importing the module registers it.

The operator names a value `y` of the graph and the values `xs` to differentiate with respect to,
and its inputs give the point. If those are the model's own inputs and weights, it is `grad` of the
`y` that is already loaded. Otherwise the nodes before `y` are imported again, on its inputs.
"""

from collections import ChainMap
from collections.abc import Container, Sequence
from contextvars import ContextVar

from onnx import NodeProto

from ..builder import primitives as P
from ..builder.errors import Error, ModelError
from ..builder.importer.nodes import Namespace, outer_names, subgraphs_of
from ..builder.importer.registry import NodeInfo, importer
from ..builder.ir.tensor import Tensor
from ..builder.limits import MAX_ORDER
from .derivatives import grad

_depth = ContextVar("depth", default=0)


def _nodes_before(name: str, cuts: Container[str], namespace: Namespace) -> list[NodeProto]:
    """The nodes between the cuts and the value `name`, in the file's order."""
    needed, found = {name}, []
    # The innermost graph comes last, and its names hide those of the others.
    for node in reversed([node for nodes in namespace.protos for node in nodes]):
        wanted = needed.intersection(node.output)
        if any(output not in cuts for output in wanted):
            found.append(node)
            needed -= wanted
            needed.update(filter(None, node.input), *map(outer_names, subgraphs_of(node)))
    return found[::-1]


def _evaluated(y: str, given: dict[str, Tensor], outer: Namespace) -> Tensor:
    """The value `y` if the named values were these, each independent of all others."""
    inside = Namespace(ChainMap(dict(given), outer.values), outer.opsets, outer.hints)
    inside.protos = outer.protos
    for node in _nodes_before(y, given, outer):
        inside.build([node])
        # A node may have one of the named values among its other outputs.
        inside.values.update(given)
    return inside.lookup(y)


def _is_own_leaf(name: str, value: Tensor, namespace: Namespace) -> bool:
    return namespace.values.get(name) is value and value.node.op in (P.Input, P.Weight)


@importer("Gradient", domain="ai.onnx.preview.training", keep=False)
def _gradient(
    *inputs: Tensor, xs: Sequence[str], y: str, zs: Sequence[str] = (), node: NodeInfo
) -> list[Tensor | None]:
    names, namespace = [*xs, *zs], node.namespace
    if len(inputs) != len(names) or len(node.outputs) > len(xs):
        raise ModelError(
            f"the Gradient of {y!r} needs an input for each of {names} and at most an output for "
            f"each of {list(xs)}. The file is damaged: export it again."
        )
    if _depth.get() >= MAX_ORDER:
        raise ModelError(
            f"the Gradient of {y!r} depends on itself, or on too many others. Remove those nodes "
            "from the model, and take the derivative with og.grad."
        )
    given = dict(zip(names, inputs, strict=True))
    token = _depth.set(_depth.get() + 1)
    try:
        # Sharing the model's own forward pass also shares the random numbers that it draws.
        if y in namespace.values and all(_is_own_leaf(*each, namespace) for each in given.items()):
            target = namespace.values[y]
        else:
            given = {name: P.Identity(value) for name, value in given.items()}
            target = _evaluated(y, given, namespace)
        wanted = [given[name] for name, flag in zip(xs, node.outputs, strict=False) if flag]
        gradients = iter(grad(target, wanted))
    except ModelError:
        raise
    except Error as error:
        raise ModelError(f"cannot expand the Gradient of {y!r}: {error}") from None
    finally:
        _depth.reset(token)
    return [next(gradients) if flag else None for flag in node.outputs]
