"""Which arrays `trainable` and `frozen` choose, and what the user has to be told of that."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from ...builder.dtypes import is_float
from ...builder.errors import DTypeError, Error, UnknownNameError, suggestion
from ...builder.ir.node import differentiable_inputs
from ...builder.ir.tensor import Tensor
from ...builder.ir.walk import ancestors
from ...gradgen.analysis.parameters import NOT_FLOAT, Arrays, Parameter, parameters_of
from .._quantised import is_trainable

Patterns: TypeAlias = str | Tensor | Sequence[str | Tensor]

_NO_DERIVATIVE = "without effect on the loss"
_LOST = "not in the file, since the exporter has folded or dropped it"
_UNFOLDED = (
    " PyTorch folds nothing if you export with optimize=False, or with dynamo=False and "
    "do_constant_folding=False."
)


class Selection(NamedTuple):
    trained: dict[str, Parameter]
    # The weights that a glob matched and that are no parameters, each with the reason.
    skipped: dict[str, str]
    frozen: set[str]


def _texts(patterns: Patterns, arrays: Arrays, argument: str) -> list[str]:
    listed: list[Any] = list(patterns) if isinstance(patterns, list | tuple) else [patterns]
    texts: list[Any] = [arrays.names.get(p, p) if isinstance(p, Tensor) else p for p in listed]
    if others := [each for each in texts if not isinstance(each, str)]:
        raise DTypeError(
            f"{argument} takes names, globs or weights of the model, and {others[0]!r:.60} is none "
            "of these. `onnxgrad inspect` lists the names of the weights."
        )
    return texts


def _matches(
    parameters: Mapping[str, Parameter], patterns: Sequence[str], argument: str, lost: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    """Each matching parameter's name, and whether it was given in full."""
    owners = {own: name for name, each in parameters.items() for own in (name, *each.copies)}
    for pattern in patterns:
        if pattern in owners:
            yield owners[pattern], True
            continue
        names = [
            name
            for name, each in parameters.items()
            if any(fnmatchcase(own, pattern) for own in (name, *each.copies, *each.labels))
        ]
        gone = [name for name in lost if fnmatchcase(name, pattern)]
        if not names and not (gone and argument == "frozen"):
            hint = f"{gone[0]!r} is {_LOST}.{_UNFOLDED}" if gone else suggestion(pattern, owners)
            raise UnknownNameError(f"{argument} {pattern!r} matches no weight of the model. {hint}")
        yield from ((name, False) for name in names)


def _by_reason(reasons: Mapping[str, str], parameters: Mapping[str, Parameter]) -> str:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        title = parameters[name].title if name in parameters else name
        groups[reason].append(repr(name) + f" ({title})" * (title != name))
    return "".join(f"\n  {', '.join(names)}: {reason}." for reason, names in groups.items())


def _warn(
    parameters: Mapping[str, Parameter], unknown: Mapping[str, str], caveats: Mapping[str, str]
) -> None:
    if unknown:
        warnings.warn(
            "these weights stay frozen, because the file does not show that they are parameters:"
            f"{_by_reason(unknown, parameters)}\nTo train one, add its full name to trainable, as "
            f"in ['*', {next(iter(unknown))!r}]. To silence this warning, list it in frozen."
            + _UNFOLDED
            * any("exporter" in reason for reason in unknown.values()),
            stacklevel=4,
        )
    if caveats:
        warnings.warn(
            "these weights may not train as they did before the model was exported:"
            f"{_by_reason(caveats, parameters)}\nTo keep one as it is, list it in frozen. To train "
            "it without this warning, add its full name to trainable."
            + _UNFOLDED
            * any("exporter" in reason for reason in caveats.values()),
            stacklevel=4,
        )


def select(
    arrays: Arrays,
    loss: Tensor,
    trainable: Patterns,
    frozen: Patterns,
    may_be_empty: bool,
    trains_quantised: bool = False,
) -> Selection:
    wanted, unwanted = _texts(trainable, arrays, "trainable"), _texts(frozen, arrays, "frozen")
    parameters = parameters_of(arrays, apart={*wanted, *unwanted})
    matches = list(_matches(parameters, wanted, "trainable", arrays.lost))
    held = {name for name, _ in _matches(parameters, unwanted, "frozen", arrays.lost)}
    matched, named = {name for name, _ in matches}, {name for name, full in matches if full}
    reached = set(ancestors([loss], arrays.names, differentiable_inputs))
    used = {x for node in reached for x in differentiable_inputs(node)} | {loss}
    selection, unknown, caveats = Selection({}, {}, held), {}, {}
    for name, each in parameters.items():
        if name not in matched or name in held:
            continue
        has_effect = not used.isdisjoint([each.tensor, *(t for t, _ in each.copies.values())])
        if trains_quantised and is_trainable(each):
            selection.trained[name] = each
            continue
        if name in named:
            if not (is_float(each.tensor.dtype) and has_effect):
                reason = _NO_DERIVATIVE if is_float(each.tensor.dtype) else NOT_FLOAT
                raise Error(f"cannot train {name!r}, which is {reason}. Leave it out of trainable.")
        elif each.reason or not has_effect:
            is_open = each.kind == "unknown" or not each.reason
            selection.skipped[name] = _NO_DERIVATIVE if is_open and not has_effect else each.reason
            if each.kind == "unknown" and has_effect:
                unknown[name] = each.reason
            continue
        elif each.caveat:
            caveats[name] = each.caveat
        selection.trained[name] = each
    if not selection.trained and not may_be_empty:
        examples = [f"{name!r} is {why}" for name, why in (unknown or selection.skipped).items()]
        is_quantised = any(is_trainable(parameters[name]) for name in selection.skipped)
        cause = "; ".join(examples[:3]) or "trainable selects no weight that is not frozen"
        raise Error(
            f"there is nothing to train: {cause}. Choose other weights, or give a name in full to "
            "train what a glob leaves alone."
            + " `onnxgrad train` trains quantised weights."
            * (is_quantised and not trains_quantised)
        )
    for name in arrays.lost:
        if any(fnmatchcase(name, p) for p in wanted) and not any(
            fnmatchcase(name, p) for p in unwanted
        ):
            caveats[name] = selection.skipped[name] = _LOST
    _warn(parameters, unknown, caveats)
    return selection
