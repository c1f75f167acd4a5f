"""Tensors nested in lists, tuples, named tuples and dicts. None is a structure with no leaves."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ..errors import DTypeError, ShapeError
from .tensor import Tensor

_Tree = TypeVar("_Tree")


def is_nested(tree: Any) -> bool:
    return isinstance(tree, list | tuple | Mapping)


def flat(tree: Any) -> list[Any]:
    """The leaves, whatever their types."""
    if isinstance(tree, Tensor) or not is_nested(tree):
        return [] if tree is None else [tree]
    children = tree.values() if isinstance(tree, Mapping) else tree
    return [leaf for child in children for leaf in flat(child)]


def leaves(tree: Any, role: str) -> list[Tensor]:
    found = flat(tree)
    for leaf in found:
        if not isinstance(leaf, Tensor):
            hint = f" Look the name up with g[{leaf!r}]." if isinstance(leaf, str) else ""
            raise DTypeError(
                f"{role} must be a Tensor, or a list or dict of them, not {leaf!r:.60}.{hint}"
            )
    return found


def with_leaves(tree: _Tree, new: Iterable[Any]) -> _Tree:
    """The structure of `tree` around other leaves."""
    remaining = iter(new)
    result: _Tree = map_leaves(lambda leaf: next(remaining), tree)
    return result


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_with_prefix(lambda entry, leaf: function(leaf), None, tree, "")


def map_with_prefix(function: Callable[[Any, Any], Any], prefix: Any, tree: Any, role: str) -> Any:
    """`function(entry, leaf)` for each leaf. An entry of `prefix` holds for all under it."""
    is_split = is_nested(prefix)
    if is_split and (not is_nested(tree) or _keys(prefix) != _keys(tree)):
        raise ShapeError(
            f"{role} has {prefix!r}, which does not fit the structure of {tree!r:.200}. Give one "
            "value for all, or one for each entry."
        )
    if isinstance(tree, Mapping):
        return (OrderedDict if isinstance(tree, OrderedDict) else dict)(
            (key, map_with_prefix(function, prefix[key] if is_split else prefix, child, role))
            for key, child in tree.items()
        )
    if is_nested(tree):
        pairs = zip(prefix if is_split else [prefix] * len(tree), tree, strict=True)
        children = (map_with_prefix(function, entry, child, role) for entry, child in pairs)
        return getattr(tree, "_make", type(tree))(children)
    return None if tree is None else function(prefix, tree)


def entries_for(template: Any, given: Any, role: str, may_stack: bool = False) -> list[Any]:
    """What `given` holds in the place of each leaf of `template`. Dicts are matched by key.

    With `may_stack`, a list may stand for one leaf, as in NumPy.
    """
    if is_nested(template) and is_nested(given) and _keys(given) == _keys(template):
        keys = template if isinstance(template, Mapping) else range(len(template))
        return [each for k in keys for each in entries_for(template[k], given[k], role, may_stack)]
    if template is None and given is None:
        return []
    is_leaf = template is not None and not is_nested(template)
    if is_leaf and (may_stack or (given is not None and not is_nested(given))):
        return [given]
    raise ShapeError(
        f"{role} must have one entry for each Tensor in {template!r:.200}, in the same structure, "
        f"but it is {given!r:.200}."
    )


def _keys(part: Any) -> set[Any] | int:
    return set(part) if isinstance(part, Mapping) else len(part)
