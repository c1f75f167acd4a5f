"""Which arrays are one parameter, and which are only equal.

An exporter stores a parameter again where it transposes it, and stores equal ones once. Its notes
settle which is which. Without them, numbers that were learned or drawn are equal for a reason.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....builder import match
from ....builder.dtypes import Array
from ....builder.ir.tensor import Tensor
from .arrays import Arrays, first_call, first_rows, noted_of, parameter_name, storage_of
from .roles import Role

_MOST_COMPARED, _RUN = 16, 8


class Tie(NamedTuple):
    """An array that holds the same parameter as another."""

    original: Tensor
    is_transposed: bool
    # False if the two may also be separate parameters that started out equal.
    is_sure: bool


def is_distinctive(array: Array) -> bool:
    """Layers start out as zeros, ones or the identity, so such numbers do not identify one."""
    others = array[array != 0] if array.size < 4096 or not array.flat[1] else array
    return bool(others.size and (others != others.flat[0]).any())


def _turned(array: Tensor, original: Tensor) -> bool | None:
    """Whether the array is the transpose of the original, or None if they differ."""
    if match.source(array) is match.source(original):
        return False
    a, b = storage_of(array).array(), storage_of(original).array()
    if np.array_equal(a, b):
        return False
    return True if a.ndim == 2 and np.array_equal(a, b.T) else None


def _equal_groups(candidates: Sequence[Tensor]) -> Iterator[dict[Tensor, bool]]:
    """Arrays with the same numbers, each with whether it is the transpose of the first."""
    alike = defaultdict(list)
    for array in candidates:
        storage = storage_of(array)
        if storage.nbytes:
            corner = bytes(next(storage.chunks())[: storage.dtype.itemsize])
            alike[array.graph, storage.dtype, *sorted(storage.shape), corner].append(array)
    for similar in (each for each in alike.values() if len(each) > 1):
        # A transpose has the same diagonal, which keeps the comparisons few.
        groups: dict[bytes, list[dict[Tensor, bool]]] = defaultdict(list)
        for array in similar:
            numbers = storage_of(array).array()
            own = groups[(numbers.diagonal() if numbers.ndim == 2 else numbers.flat[:64]).tobytes()]
            for group in own:
                if (is_turned := _turned(array, next(iter(group)))) is not None:
                    group[array] = is_turned
                    break
            else:
                own.append({array: False})
        yield from (group for own in groups.values() for group in own if len(group) > 1)


class _Tying:
    def __init__(self, arrays: Arrays, roles: Mapping[Tensor, set[Role]]) -> None:
        self.arrays, self.roles = arrays, roles
        # The legacy exporter gives a tied parameter one name. So if it has merged two names whose
        # numbers were drawn, the model has copies of a layer, as nn.TransformerEncoder makes them.
        self.has_copied_layers = any(
            array is not match.source(array)
            and parameter_name(array)
            and is_distinctive(first_rows(array))
            for array in arrays.names
        )

    def _places(self, group: Sequence[Tensor]) -> dict[Tensor, tuple[str, str]]:
        """The module and the node that use each array, whichever call of the module it is."""
        modules = {array: "".join(self.arrays.modules(array)[:1]) for array in group}
        known = set(modules.values())
        nodes = {
            a: "".join(u.name.rpartition("/")[2] for u in self.arrays.users(a)[:1]) for a in group
        }
        return {array: (first_call(modules[array], known), nodes[array]) for array in group}

    def _judged(self, a: Tensor, b: Tensor, is_turned: bool, in_one_module: bool) -> bool | None:
        """For two arrays of the same drawn numbers: None if they are apart, else whether sure."""
        if (noted_of(a) and noted_of(b)) or not self.arrays.users(a):
            return None
        roles = [self.roles.get(each, set()) for each in (a, b)]
        if ("embedding" in roles[0]) != ("embedding" in roles[1]):
            return True
        if parameter_name(a) and parameter_name(b) and not is_turned:
            return None
        if in_one_module:
            return True
        return None if self.has_copied_layers else is_turned

    def ties(self, group: dict[Tensor, bool]) -> Iterator[tuple[Tensor, Tie]]:
        # The original is one that has kept its name, and with it PyTorch's layout.
        ordered = sorted(group, key=lambda array: parameter_name(array) != array.name)
        places, is_drawn = self._places(ordered), is_distinctive(first_rows(ordered[0]))
        originals: dict[object, Tensor] = {}
        for array in ordered:
            name, noted, (module, _) = parameter_name(array), noted_of(array), places[array]
            key = (name, noted and noted.is_computed) if name else places[array]
            original = originals.get(key)
            is_sure: bool | None = True
            for other in originals.values() if is_drawn and original is None else ():
                is_near = bool(module) and module == places[other][0]
                is_sure = self._judged(array, other, group[array] != group[other], is_near)
                if is_sure is not None:
                    original = other
                    break
            if original is None:
                originals[key] = array
                continue
            is_turned = group[array] != group[original]
            numbers = storage_of(array).array()
            if noted and name == original.name and numbers.ndim == 2 and not is_drawn:
                # Such numbers do not show it, but this is why the exporter made a copy.
                is_turned = numbers.shape == storage_of(original).shape[::-1]
            yield array, Tie(original, is_turned, bool(is_sure))


def ties_among(
    arrays: Arrays, candidates: Sequence[Tensor], roles: Mapping[Tensor, set[Role]]
) -> dict[Tensor, Tie]:
    """For each of the candidates that holds the same parameter as another."""
    tying = _Tying(arrays, roles)
    return dict(tie for group in _equal_groups(candidates) for tie in tying.ties(group))


def _shares_numbers(a: Array, b: Array) -> bool:
    small, large = sorted((a, b), key=np.size)
    runs = [each.flat[:_RUN][: each.shape[-1]] for each in (small, small.T) if each.ndim]
    runs = [run for run in runs if len(np.unique(run)) == len(run) > 2]
    return any(run.tobytes() in each.tobytes() for run in runs for each in (large, large.T))


def overlaps_among(arrays: Arrays, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """For each that holds a slice or a reshaped copy of another's numbers, that other one."""
    modules = {module for array in parameters for module in arrays.modules(array)}
    related = defaultdict(list)
    for array in parameters:
        noted = noted_of(array)
        for key in noted.parameters if noted else arrays.modules(array)[:1]:
            related[array.graph, key if noted else first_call(key, modules)].append(array)
    found: dict[Tensor, Tensor] = {}
    for group in (each for each in related.values() if 1 < len(each) <= _MOST_COMPARED):
        for a, b in ((a, b) for i, a in enumerate(group) for b in group[:i]):
            is_folded = any(parameter_name(each) != each.name for each in (a, b))
            is_merged = match.source(a) is match.source(b)
            if (
                is_folded
                and not is_merged
                and _shares_numbers(*(storage_of(t).array() for t in (a, b)))
            ):
                found |= {a: b, b: a}
    return found
