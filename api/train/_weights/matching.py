"""Finding the weights that a step trains in a model's file, or showing that it is another model.

Names prove nothing: exporters number weights anew in each file, and keep a name when they fold
other numbers into it. So a weight is found by its first numbers, and its place tells equal ones
apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...builder.files.storage import ArrayStorage, Storage
from ...builder.graph import Graph
from ...gradgen.analysis.parameters import Arrays, storage_of
from .identity import numbers_digest
from .record import Known, Record, described

# For each weight that `write_model` has put in a file: the digests of those numbers and of its
# first ones, and whether the file holds it transposed.
Written: TypeAlias = Mapping[str, tuple[str, str, bool]]


class MismatchError(Exception):
    """The file is not the model that was trained. The message says how it differs."""


class Found(NamedTuple):
    """A weight of the file that is a trained or adapted one of the step."""

    source: Known
    is_transposed: bool
    # Whether the file still holds its first numbers.
    is_fresh: bool


def _grouped(
    weights: Iterable[Known], keys: Callable[[Known], Iterable[object]]
) -> dict[object, list[Known]]:
    groups = defaultdict(list)
    for weight in weights:
        for key in keys(weight):
            groups[key].append(weight)
    return groups


def _places(weight: Known) -> list[object]:
    modules = [("module", module, weight.shape) for module in weight.modules]
    return [*modules, *(("label", label, weight.shape) for label in weight.labels)]


def _changes(weight: Known) -> bool:
    return weight.role in ("trained", "adapted")


def _require_same_numbers(sources: Sequence[Known], targets: Sequence[Known]) -> None:
    """A file may have more weights or fewer, but not others in the place of the model's."""
    ours, theirs = {each.digest for each in sources}, {each.digest for each in targets}
    missing = [each for each in sources if each.role != "unused" and each.digest not in theirs]
    others = [each for each in targets if each.digest not in ours]
    if missing and others:
        raise MismatchError(
            f"it lacks the numbers of {missing[0].name!r}, and has others in {others[0].name!r}"
        )


class Target:
    """A file that trained weights are to be written into."""

    def __init__(self, graph: Graph, written: Written) -> None:
        self.graph, self._written = graph, written
        self.arrays = Arrays(graph.weights, graph.outputs.values())
        self.weights = described(self.arrays)

    def _storage(self, name: str) -> Storage:
        return storage_of(self.arrays.by_name[name])

    def has_more_of(self, whole: Record, part: Record) -> bool:
        """Whether the file holds weights of the whole graph that are not of this called model."""
        rest = {each.digest for each in whole.weights if each.is_substantial}
        rest -= {each.digest for each in part.weights}
        return any(target.digest in rest for target in self.weights.values())

    def in_own_file(self, record: Record, is_only_model: bool) -> dict[str, Found]:
        """The weights of a file with the very nodes of the model, where a name is a place.

        With the same frozen weights it becomes the trained model, whatever the others hold now.
        But if the step trains several models, only the numbers tell which one this is.
        """
        found = {}
        for source in record.weights:
            target = self.weights.get(source.name)
            if target is None or target.shape != source.shape:
                if _changes(source):
                    raise MismatchError(f"it has no weight {source.name!r} of {list(source.shape)}")
                continue
            is_fresh = target.digest == source.digest
            was_written = self._written.get(source.name, ())[:2] == (target.digest, source.digest)
            may_differ = _changes(source) and (is_only_model or was_written)
            if not (is_fresh or may_differ or source.role == "unused"):
                raise MismatchError(f"its {source.name!r} holds other numbers")
            if _changes(source):
                found[source.name] = Found(source, False, is_fresh)
            for name, is_transposed in source.copies:
                shape = source.shape[::-1] if is_transposed else source.shape
                if name not in self.weights or self.weights[name].shape != shape:
                    raise MismatchError(f"it has no weight {name!r} of {list(shape)}")
                found[name] = Found(source, is_transposed, is_fresh)
        return found

    def _as_at_first(self, record: Record) -> tuple[list[Known], set[str]]:
        """The weights with the digests that they had, and the names of the transposed ones."""
        digests, shapes = {s.digest for s in record.weights}, {s.shape for s in record.weights}
        changing = {source.digest for source in record.weights if _changes(source)}
        targets, transposed = [], set()
        for name, target in self.weights.items():
            now, first, is_transposed = self._written.get(name, ("", "", False))
            if target.digest in digests:
                first, is_transposed = target.digest, False
            elif now != target.digest or first not in changing:
                first, is_transposed = target.digest, False
                if len(target.shape) == 2 and target.shape[::-1] in shapes:
                    turned = numbers_digest(ArrayStorage(self._storage(name).array().T))
                    first, is_transposed = (turned, True) if turned in digests else (first, False)
            shape = target.shape[::-1] if is_transposed else target.shape
            targets.append(target._replace(digest=first, shape=shape))
            if is_transposed:
                transposed.add(name)
        return targets, transposed

    def _is_distinctive(self, target: Known) -> bool:
        """Layers start out as zeros or ones, so such numbers do not say which layer this is."""
        # One that has been written was found before.
        array = self._storage(target.name).array()
        return bool(array.size > 1 and (array != array.flat[0]).any())

    def _pairs(self, sources: list[Known], targets: list[Known]) -> dict[str, Known]:
        """Which source each target is, among weights that all started with the same numbers."""
        pairs, trained = {}, next(filter(_changes, sources))
        at_place = _grouped(sources, _places)
        for target in targets:
            candidates = sources
            if len(sources) > 1 or not self._is_distinctive(target):
                own = [at_place.get(place, []) for place in _places(target)]
                votes = [source for sharing in own for source in sharing]
                most = max(map(votes.count, votes), default=0)
                candidates = [source for source in sources if 0 < most == votes.count(source)]
            if len(candidates) == 1:
                pairs[target.name] = candidates[0]
            elif not candidates or any(map(_changes, candidates)):
                raise MismatchError(
                    f"nothing tells whether its {target.name!r} is {trained.name!r}, which started "
                    "with the same numbers"
                )
        paired = list(pairs.values())
        for source in (source for source in sources if source not in paired):
            if _changes(source):
                cause = "has merged or moved" if targets else "has no weight with"
                raise MismatchError(f"it {cause} the first numbers of {source.name!r}")
            for target in (target for target in targets if target.name in pairs):
                if _changes(own_source := pairs[target.name]) and target.uses > own_source.uses > 0:
                    raise MismatchError(f"its {target.name!r} may also stand for {source.name!r}")
        return {name: source for name, source in pairs.items() if _changes(source)}

    def in_other_export(self, record: Record) -> dict[str, Found]:
        """The weights of a file with other nodes, which must hold the model's first numbers."""
        targets, transposed = self._as_at_first(record)
        equal_targets = _grouped(targets, lambda each: [each.digest])
        found = {}
        for digest, sources in _grouped(record.weights, lambda each: [each.digest]).items():
            if any(map(_changes, sources)):
                for name, source in self._pairs(sources, equal_targets.get(digest, [])).items():
                    is_fresh = self._written.get(name, ())[:1] != (self.weights[name].digest,)
                    is_fresh |= self.weights[name].digest == digest
                    found[name] = Found(source, name in transposed, is_fresh)
        for name, (source, _, is_fresh) in found.items():
            # An exporter renames a matrix that it transposes, which this one's numbers hide.
            if is_fresh and name != source.name and len(source.shape) == 2:
                array = self._storage(name).array()
                if array.size > 1 and np.array_equal(array, array.T):
                    raise MismatchError(f"its {name!r} may be {source.name!r} or the transpose")
        _require_same_numbers(
            *([each for each in side if each.is_substantial] for side in (record.weights, targets))
        )
        # A module that shares a weight may have a folded copy of it here, of another shape.
        in_module = _grouped((t for t in targets if t.is_substantial), lambda each: each.modules)
        for module, sources in _grouped(record.weights, lambda each: each.modules).items():
            if any(map(_changes, sources)):
                shared = [s._replace(role=s.role if _changes(s) else "unused") for s in sources]
                _require_same_numbers(shared, in_module.get(module, []))
        at_place = _grouped(targets, _places)
        for place, sources in _grouped(record.weights, _places).items():
            _require_same_numbers(sources, at_place.get(place, []))
        return found
