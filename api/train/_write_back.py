"""Putting trained weights into a model file, and changing nothing else.

The file may be the one that the step was made from, another export of the same weights, or one that
was written here before. The step records digests of its model's nodes and first weights, by which
each weight is found again. If the file does not match, nothing is written.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from ..builder.dtypes import HALVES, Array, is_float, tangent_dtype
from ..builder.errors import Error, ModelError
from ..builder.files.external import DataFolder, external_tensors, point_at
from ..builder.files.reading import read
from ..builder.files.storage import ArrayStorage, Storage
from ..builder.files.text import declared_in, serialized
from ..builder.importer.load import load
from ..export.atomic import writable_path, writing
from ..export.write import append_data, refuse_own_data
from ..gradgen.analysis.parameters import storage_of
from ._files import PathLike, Step, metadata_of, refuse_replacing, set_metadata
from ._format_1 import records_of_format_1, structures_in_format_1
from ._lora.adapters import factor_names
from ._lora.writing import Merging, earlier_adapters
from ._quantised import requantised
from ._weights.identity import numbers_digest
from ._weights.matching import Found, MismatchError, Target, Written
from ._weights.placing import separate, stored_tensor, stored_tensors
from ._weights.record import Record

_NUMBERS = ("float_data", "int32_data", "double_data")
# Notes which weights were written, where the file's nodes do not show that it is the step's model.
_WRITTEN_KEY = "onnxgrad.written"
_OLD_STEP = (
    " This step file has format 1, which notes less of its model. If the file is the right one, "
    "write the step again with save_step, and resume your state with that."
)


def _target(path: PathLike, model: ModelProto) -> Target:
    written: Written = {}
    with suppress(AttributeError, TypeError, ValueError):
        entries = json.loads(metadata_of(model, _WRITTEN_KEY) or "{}").items()
        written = {name: (str(now), str(first), bool(t)) for name, (now, first, t) in entries}
    return Target(load(path), written)


def _identified(target: Target, step: Step) -> tuple[Record, dict[str, Found], bool]:
    """Which of the step's models this is, its weights, and whether its nodes alone showed it."""
    is_old = step.header.format_version == 1
    whole, *called = records_of_format_1(step) if is_old else step.parts.records
    structures = [target.graph._structure] * 2
    if is_old:
        structures = list(structures_in_format_1(target.graph, step))
    is_proven = is_old or not called
    if whole.structure == structures[0]:
        return whole, target.in_own_file(whole, is_proven), is_proven
    matches = []
    for record in (record for record in called if record.structure == structures[1]):
        with suppress(MismatchError):
            matches.append((record, target.in_own_file(record, is_proven), is_proven))
    if not matches:
        try:
            return whole, target.in_other_export(whole), False
        except MismatchError:
            if not called:
                raise
    # Format 1 does not say which model a frozen weight is from.
    for record in () if matches or is_old else called:
        if not target.has_more_of(whole, record):
            with suppress(MismatchError):
                matches.append((record, target.in_other_export(record), False))
    if len(matches) != 1:
        raise MismatchError(
            f"{'several' if matches else 'none'} of the models that the step trains may be this one"
        )
    return matches[0]


def _is_untrained(target: Target, record: Record, found: Mapping[str, Found]) -> bool:
    has_adapters = earlier_adapters(target.weights, record)
    return all(each.is_fresh for each in found.values()) and not has_adapters


def _refuse_losing_model(path: Path, step: Step, kept: Record | None, structure: str) -> None:
    """Refuse to replace an untrained model, unless the one that is being read is the same.

    Args:
        kept: The record of the model that is being read, if that is untrained.
        structure: The digest of its nodes.
    """
    is_lost = False
    with suppress(Error, MismatchError):
        target = _target(path, read(path).model)
        record, found, _ = _identified(target, step)
        is_same = record == kept and target.graph._structure == structure
        is_lost = _is_untrained(target, record, found) and not is_same
    if is_lost:
        raise ModelError(
            f"cannot write {str(path)!r}: it holds the model before training, which would be "
            "lost. write_model takes the model first and the output second. To write in place, "
            "give the same path twice."
        )


def _first_numbers(found: Mapping[str, Found], step: Step) -> dict[str, Array]:
    """Of the matrices that an adapter has been merged into before. The step file has them."""
    changed = {name: each.source for name, each in found.items() if not each.is_fresh}
    merged = {name: source for name, source in changed.items() if source.role == "adapted"}
    stored = read(step.path).weights if merged else {}
    shapes = {source.shape for source in merged.values()}
    by_digest = {numbers_digest(each): each for each in stored.values() if each.shape in shapes}
    for name, source in merged.items():
        if source.digest not in by_digest:
            raise MismatchError(f"its {name!r} has changed, and so has the step's file")
    return {name: by_digest[source.digest].array() for name, source in merged.items()}


def _changing_aliases(aliases: Mapping[str, str], found: Mapping[str, Found]) -> list[str]:
    """Those that will no longer be equal to the weight that the exporter merged them with."""
    sources = {name: each.source for name, each in found.items()}
    return [
        alias
        for alias, weight in aliases.items()
        if sources.get(alias) != sources.get(weight)
        or (alias in found and sources[alias].role != "trained")
    ]


def _fitted(name: str, array: Array, old: Storage) -> Array:
    if "int" in old.dtype.name and is_float(array.dtype):
        return requantised(array, old.array())
    if array.dtype not in (old.dtype, tangent_dtype(old.dtype)):
        raise MismatchError(f"its {name!r} is {old.dtype}, and the trained one is {array.dtype}")
    with np.errstate(over="ignore"):
        fitted = array.astype(old.dtype, copy=False)
    if old.dtype in HALVES and (np.isinf(fitted) & np.isfinite(array)).any():
        raise ModelError(
            f"{name!r} has outgrown {old.dtype}. Train a float32 export of the model, or take the "
            "arrays from `weights()`."
        )
    return fitted


def _new_numbers(
    source: PathLike, path: Path, model: ModelProto, weights: Mapping[str, Array], step: Step
) -> list[tuple[TensorProto, Array]]:
    """For tensors of `model`, which is given any weights, nodes and notes that it needs."""
    target = _target(source, model)
    record, found, is_proven = _identified(target, step)
    kept = record if _is_untrained(target, record, found) else None
    # The step's own untrained file can give any other again.
    if not (kept and is_proven) and path.exists() and not path.samefile(source):
        _refuse_losing_model(path, step, kept, target.graph._structure)
    assert target.graph._file is not None
    tensors, notes = stored_tensors(model), target.graph._file.notes
    apart = _changing_aliases(notes.aliases, found)
    if step.header.format_version == 1:
        # Such a step has trained the weights that an exporter merged as one.
        found |= {alias: found[own] for alias, own in notes.aliases.items() if own in found}
        apart = list(notes.aliases) if record.adapters else []
    separate(model, tensors, notes, apart)
    numbers = {n: weights[f.source.key] for n, f in found.items() if f.source.role == "trained"}
    numbers |= _first_numbers(found, step)
    numbers = {name: a.T if found[name].is_transposed else a for name, a in numbers.items()}
    merging = Merging(model, target.arrays, numbers, earlier_adapters(target.weights, record))
    adapters = {}
    for module, (key, _) in record.adapters.items():
        a, b = (weights[name] for name in factor_names(key))
        adapters[module] = a, b * (step.parts.alphas[key] / len(a))
    for module, name in merging.add(adapters).items():
        wanted = record.adapters[module].weight
        if not wanted and name in map(notes.aliases.get, notes.added):
            raise ModelError(
                f"cannot write the adapter of {module!r}: the exporter has merged its matrix with "
                "an equal one, and this step of format 1 may have trained one adapter for both. "
                "Write the model with onnxgrad 0.1, or train again with a new step."
            )
        own = found[name].source if name in found else None
        if wanted and not (own and wanted in (own.name, *dict(own.copies))):
            raise MismatchError(f"its layer {module!r} has other numbers")
    stored = {name: storage_of(array) for name, array in target.arrays.by_name.items()}
    numbers = {name: _fitted(name, array, stored[name]) for name, array in numbers.items()}
    if not is_proven or merging.adds_nodes:
        written = {
            name: (
                numbers_digest(ArrayStorage(numbers[name])),
                each.source.digest,
                each.is_transposed,
            )
            for name, each in found.items()
            if name in numbers
        }
        set_metadata(model, _WRITTEN_KEY, json.dumps(written))
    # An alias that is still one follows its weight.
    own_numbers = (name for name in numbers if name in tensors or name not in notes.aliases)
    return [(stored_tensor(tensors, name), numbers[name]) for name in own_numbers]


def write_with_numbers(
    model: ModelProto, folder: DataFolder, numbers: list[tuple[TensorProto, Array]], path: Path
) -> None:
    # Holding on to each tensor keeps its Python object, and so its id, the same.
    replaced: dict[int, Storage] = {}
    for tensor, array in numbers:
        if tensor.data_location == TensorProto.EXTERNAL:
            replaced[id(tensor)] = ArrayStorage(array)
        else:
            for field in _NUMBERS:
                tensor.ClearField(field)
            tensor.raw_data = numpy_helper.from_array(array).raw_data
    external = [(tensor, folder.storage(tensor)) for tensor in external_tensors(model)]
    refuse_own_data(path, [storage for _, storage in external])
    offsets: list[int] = []

    def write(file: BinaryIO, location: str = "") -> None:
        for (tensor, old), offset in zip(external, offsets, strict=True):
            point_at(tensor, location, offset, old.nbytes)
        file.write(serialized(model, path))

    with writing() as transaction:
        if external:
            data = transaction.model_data(path, write)
            offsets += [append_data(data, replaced.get(id(t), old)) for t, old in external]
        else:
            write(transaction.file(path))


def write_back(source: PathLike, weights: Mapping[str, Array], step: Step, path: PathLike) -> None:
    output = writable_path(path)
    refuse_replacing(output, "a model")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"write_model takes the model by its path, not as a {type(source).__name__}. Pass the "
            "file that the step was made from."
        )
    folder = read(source).folder
    model = declared_in(source)
    try:
        numbers = _new_numbers(source, output, model, weights, step)
        # The file has been read more than once.
        assert folder.origin is not None
        folder.origin.require_in_place()
        write_with_numbers(model, folder, numbers, output)
    except MismatchError as cause:
        raise ModelError(
            f"cannot write the trained weights into {os.fspath(source)!r}: {cause}. Give the model "
            "that the step was made from. If you added weights to its Graph, first write that "
            "model with og.save." + _OLD_STEP * (step.header.format_version == 1)
        ) from None
