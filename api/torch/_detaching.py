"""Keeping `detach` and `no_grad` in a captured program, from which PyTorch would drop them.

Each becomes an operator of our own, which the exporter keeps and which loads as `stop_gradient`.
Writes in place are the hard case, since `x.detach()` shares its memory with `x`. After
`x.detach().add_(1)`, `x` has a new value and its old derivative. So such a write is followed by
`passing(new, old)`, which has the value of `new` and the derivatives of `old`.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree

from ._steering import own

aten = torch.ops.aten
_IN_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled


def is_float(value: Any) -> bool:
    value = value.meta.get("val") if isinstance(value, Node) else value
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _added(like: Node, target: Any, *args: Node) -> Node:
    node = like.graph.call_function(target, args)
    node.meta = {
        key: like.meta[key] for key in ("nn_module_stack", "stack_trace") if key in like.meta
    }
    node.meta["val"] = args[0].meta["val"]
    return node


def _storage(node: Node) -> object:
    """Equal for tensors that share their memory."""
    return node.meta["val"].untyped_storage()._cdata


def _written(node: Node) -> list[Node]:
    """The float tensors that an operator changes in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable or torch.Tag.inplace_view in node.target.tags:
        return []
    given = dict(zip((each.name for each in schema.arguments), node.args, strict=False))
    names = (a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    found = _pytree.tree_leaves([{**given, **node.kwargs}.get(name) for name in names])
    return list(filter(is_float, found))


def _hide_write(node: Node, target: Node) -> None:
    """Autograd does not see this write, so the tensor keeps the derivatives that it had."""
    with node.graph.inserting_before(node):
        old = _added(node, aten.clone.default, target)
    with node.graph.inserting_before(node.next):
        _added(node, aten.copy_.default, target, _added(node, own.passing.default, target, old))


def _keep_detach(node: Node) -> None:
    """Replace a `detach`, whose result shares its memory with a tensor that has a derivative."""
    graph, memory, views, writes = node.graph, _storage(node.args[0]), {node}, []
    is_shared, is_seen = False, any(n.op == "placeholder" for n in _sharing(node.args[0]))
    for later in (each for each in graph.nodes if each > node):
        operands = {x for x in later.all_input_nodes if is_float(x) and _storage(x) == memory}
        is_shared |= bool(operands - views)
        writes += [(later, x) for x in _written(later) if x in operands]
        results = filter(is_float, _pytree.tree_leaves(later.meta.get("val")))
        is_view = any(y.untyped_storage()._cdata == memory for y in results)
        if is_view and not views.isdisjoint(later.all_input_nodes[:1]):
            views.add(later)
    if not writes or not (is_shared or is_seen):
        node.target = own.detach.default
        return
    # A copy would miss the writes. So it stays a view, and is detached wherever it is used.
    node.target = aten.alias.default
    for view in list(views):
        for user in [user for user in view.users if user not in views]:
            with graph.inserting_before(user):
                user.replace_input_with(view, _added(user, own.detach.default, view))
    for write, target in writes:
        if target in views:
            _hide_write(write, target)


def _sharing(node: Node) -> list[Node]:
    return [n for n in node.graph.nodes if is_float(n) and _storage(n) == _storage(node)]


def _keep_no_grad(node: Node, body: GraphModule) -> None:
    outer = {_storage(n) for n in body.graph.find_nodes(op="placeholder") if is_float(n)}
    changed = set()
    for inner in list(body.graph.nodes):
        for target in (x for x in _written(inner) if _storage(x) in outer):
            _hide_write(inner, target)
            changed.add(_storage(target))
    for result in [n for n in node.users if n.target is operator.getitem and is_float(n)]:
        if _storage(result) not in changed:
            with node.graph.inserting_after(result):
                detached = _added(result, own.detach.default, result)
            result.replace_all_uses_with(detached, lambda user, new=detached: user is not new)


def keep_autograd(program: Any) -> Any:
    """Put our own operators in the places of `detach` and `no_grad`, which PyTorch would drop."""
    modules = [m for m in program.graph_module.modules() if isinstance(m, GraphModule)]
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for module in modules:
            for node in list(module.graph.nodes):
                if node.target is aten.detach_.default:
                    node.target = own.detach.default
                elif node.target is aten.detach.default and is_float(node):
                    _keep_detach(node)
                elif node.target is aten.item.default and is_float(node.args[0]):
                    with module.graph.inserting_before(node):
                        node.args = (_added(node, own.detach.default, node.args[0]),)
                elif node.target is _IN_GRAD_MODE and not node.args[0]:
                    _keep_no_grad(node, getattr(module, node.args[1].target))
    for module in modules:
        module.recompile()
    return program
