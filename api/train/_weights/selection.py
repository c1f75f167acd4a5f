"""Which weights to train. ONNX stores parameters, statistics and settings alike."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.errors import DTypeError, Error, UnknownNameError, suggestion
from ...builder.ir.node import Node, differentiable_inputs
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import built_on
from ...builder.ir.walk import ancestors
from .names import all_nodes, module_path, parameter_name
from .tables import is_table, possible_tables

Patterns: TypeAlias = str | Tensor | Sequence[str | Tensor]

_STATISTIC = "a running statistic"
_SETTING = "a setting of an operator"
_NO_DERIVATIVE = "without effect on the loss"
_NOT_FLOAT = "not a float tensor"
# The float inputs of operators that hold no parameter, by position.
_NO_PARAMETERS = {
    "BatchNormalization": (3, 4),
    "Resize": (1, 2),
    "Upsample": (1,),
    "Dropout": (1,),
    "Pad": (2,),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "MatMulNBits": (2, 3),
    "MatMulBnb4": (2,),
    "GatherBlockQuantized": (2,),
    "RotaryEmbedding": (1, 2, 3),
    "GroupQueryAttention": (7, 8),
}
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)\b")
_CONSTANT_NAME = re.compile(r"^\d+$|^val_\d+$|^scalar_tensor|(^|[/_:])const", re.IGNORECASE)
# Exporters write -inf or the lowest finite number where attention is masked.
_MASK_LEVEL = 1e9


class Selection(NamedTuple):
    trained: dict[str, Tensor]
    # The weights that a glob matched and that are no parameters, each with the reason.
    skipped: dict[str, str]
    frozen: set[str]


def _source(tensor: Tensor) -> Tensor:
    while tensor.node.op in (P.Identity, P.Cast):
        tensor = tensor.node.inputs[0]
    return tensor


def _operators(nodes: Sequence[Node]) -> Iterator[tuple[Node, list[Any]]]:
    """The nodes that have an ONNX form, with their inputs by position."""
    for node in nodes:
        if node.op is P.Fused or node.op is P.Onnx:
            form = node.attrs["form"]
            yield node, form.spread(node.inputs, form.inputs, None)


def _roles(nodes: list[Node]) -> dict[Tensor, str]:
    roles = {}
    for node, inputs in _operators(nodes):
        op_type = node.attrs["form"].op_type
        for position in _NO_PARAMETERS.get(op_type, ()):
            if position < len(inputs) and inputs[position] is not None:
                role = _STATISTIC if op_type == "BatchNormalization" else _SETTING
                roles[_source(inputs[position])] = role
    return roles


def _is_mask(weight: Tensor) -> bool:
    array = weight.node.attrs["storage"].array()
    level = _MASK_LEVEL if weight.dtype != np.float16 else np.finfo(np.float16).max
    return bool(array.size and array.min() <= -level)


def _objection(name: str, weight: Tensor, role: str | None, reached: bool) -> str | None:
    """Why a glob leaves this weight alone, if it does."""
    if not is_float(weight.dtype):
        return _NOT_FLOAT
    if role or _STATISTIC_NAME.search(name):
        return role or _STATISTIC
    if weight.ndim == 0 or (weight.size == 1 and _CONSTANT_NAME.search(name)):
        return "a scalar constant"
    if not reached:
        return _NO_DERIVATIVE
    if _is_mask(weight):
        return "a mask"
    return "a fixed table" if is_table(weight) else None


def _aliases(weights: Mapping[str, Tensor], nodes: list[Node]) -> dict[str, list[str]]:
    """What a glob may match: a weight's name and, if that says nothing, what reads it."""
    aliases = {weight: [name] for name, weight in weights.items()}
    renamed = {weight for weight in aliases if parameter_name(weight) != weight.name}
    for weight in renamed:
        aliases[weight].append(parameter_name(weight))
    for node in nodes:
        for operand in renamed.intersection(node.inputs):
            module = module_path(node.origin)
            aliases[operand] += [node.origin.name, f"{module}.weight" if module else ""]
    return {names[0]: names for names in aliases.values()}


def _matches(
    weights: Mapping[str, Tensor], aliases: dict[str, list[str]], patterns: Patterns, role: str
) -> Iterator[tuple[str, bool]]:
    """Each matching weight's name, and whether it was given in full."""
    listed: list[Any] = list(patterns) if isinstance(patterns, list | tuple) else [patterns]
    own_names = {weight: name for name, weight in weights.items()}
    for pattern in listed:
        if isinstance(pattern, Tensor):
            pattern = own_names.get(pattern, pattern)
        if not isinstance(pattern, str):
            raise DTypeError(
                f"{role} takes names, globs or weights of the model, and {pattern!r:.60} is none."
            )
        if pattern in weights:
            yield pattern, True
            continue
        names = [name for name, own in aliases.items() if any(fnmatchcase(n, pattern) for n in own)]
        if not names:
            hint = suggestion(pattern, weights)
            raise UnknownNameError(f"{role} {pattern!r} matches no weight of the model. {hint}")
        yield from ((name, False) for name in names)


def _warn_of_tables(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"training {', '.join(map(repr, names))}, which may hold fixed tables or folded "
            "constants, not parameters. List those in `frozen`, or name them in `trainable`.",
            stacklevel=4,
        )


def select(
    weights: Mapping[str, Tensor],
    loss: Tensor,
    trainable: Patterns,
    frozen: Patterns,
    may_be_empty: bool,
) -> Selection:
    nodes = all_nodes([loss])
    aliases = _aliases(weights, nodes)
    matches = list(_matches(weights, aliases, trainable, "trainable"))
    held = {name for name, _ in _matches(weights, aliases, frozen, "frozen")}
    matched, named = {name for name, _ in matches}, {name for name, full in matches if full}
    reached, roles = set(ancestors([loss], follow=differentiable_inputs)), _roles(nodes)
    settings, selection = built_on(nodes), Selection({}, {}, held)
    for name, weight in weights.items():
        if name not in matched or name in held:
            continue
        if name not in named:
            role = _SETTING if weight in settings else roles.get(weight)
            if reason := _objection(name, weight, role, weight.node in reached):
                selection.skipped[name] = reason
                continue
        elif not is_float(weight.dtype) or weight.node not in reached:
            reason = _NO_DERIVATIVE if is_float(weight.dtype) else _NOT_FLOAT
            raise Error(f"cannot train {name!r}, which is {reason}. Leave it out of trainable.")
        selection.trained[name] = weight
    if not selection.trained and not may_be_empty:
        examples = [f"{name!r} is {why}" for name, why in selection.skipped.items()][:3]
        cause = "; ".join(examples) or "trainable selects no weight that is not frozen"
        raise Error(
            f"there is nothing to train: {cause}. Choose other weights, or give a name in full to "
            "train what a glob leaves alone."
        )
    by_glob = {name: weight for name, weight in selection.trained.items() if name not in named}
    _warn_of_tables(list(possible_tables(by_glob, nodes)))
    return selection
