"""The step file and the state file.

The step is an ONNX model that maps each input `X` of the state to an output `next/X`. The state is
a safetensors file with an array for each of those inputs. Both hold JSON under one metadata key,
with a fingerprint of the model by which a state of another model is refused.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from onnx import ModelProto

from ..builder.dtypes import Array, DType, from_onnx_type
from ..builder.errors import ModelError
from ..builder.files.references import searchable_model
from ..export.atomic import replacing, writable_path, writing
from ..export.model import Assembled
from ..export.write import add_model
from ._names import NEXT, RATE, STEP_COUNT
from ._weights.record import Adapted, Known, Record

PathLike: TypeAlias = str | os.PathLike[str]
Layout: TypeAlias = dict[str, tuple[DType, tuple[int, ...]]]

FORMAT_VERSION = 2
# One key that holds JSON, since safetensors writes several keys in a random order.
_KEY = "onnxgrad.train"


class Header(NamedTuple):
    """What both files say of themselves."""

    # The fingerprint of the model that is trained.
    model: str
    learning_rate: float
    format_version: int = FORMAT_VERSION
    # In the state of a step that draws random numbers: its runs that were no accepted steps.
    other_runs: int = 0


class PeftNotes(NamedTuple):
    """How the adapted modules relate to those of the model in PyTorch."""

    # For each that peft cannot adapt, why.
    obstacles: Mapping[str, str] = {}
    # The paths of those that the file may name otherwise.
    names: Mapping[str, str] = {}
    dropout: float = 0.0
    # For a file of onnxruntime-genai's builder: its type if known, and each layer's outputs.
    model_type: str = ""
    widths: Mapping[str, int] = {}


class Parts(NamedTuple):
    """What only the step file says: how the state goes back into models."""

    # For each module that has an adapter, its alpha.
    alphas: dict[str, float]
    # The module that peft will adapt.
    root: str
    # Whether the adapted modules are GPT-2's Conv1D, which peft wants to be told.
    fan_in_fan_out: bool
    # That of the whole graph, and then one for each called model that is trained.
    records: Sequence[Record]
    # Format 1 has this instead: each called model's digest, and its names for the state's tensors.
    called: Sequence[tuple[str, dict[str, str]]] = ()
    peft: PeftNotes = PeftNotes()


class Settings(NamedTuple):
    """What a step notes of its update, to work out how far a state of format 1 has come."""

    accumulate: int = 1
    has_schedule: bool = False
    beta2: float = 0.0


class Step(NamedTuple):
    """A step file, as its metadata describes it."""

    path: Path
    header: Header
    parts: Parts
    settings: Settings
    # The dtype and shape of each input that is part of the state, in the order of the outputs.
    layout: Layout

    @property
    def first_state(self) -> Path:
        is_old = self.header.format_version == 1
        return self.path.with_suffix(".safetensors") if is_old else state_path(self.path)


def metadata_of(model: ModelProto, key: str) -> str | None:
    return next((each.value for each in model.metadata_props if each.key == key), None)


def set_metadata(model: ModelProto, key: str, text: str) -> None:
    entry = next((each for each in model.metadata_props if each.key == key), None)
    (model.metadata_props.add(key=key) if entry is None else entry).value = text


def _encoded(header: Header, **more: Any) -> str:
    fields = header._asdict() | more
    return json.dumps({key: value for key, value in fields.items() if value or key == RATE})


def _decoded(text: str, path: PathLike) -> tuple[Header, dict[str, Any]]:
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        fields = json.loads(text)
        version, rate = fields["format_version"], float(fields["learning_rate"])
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{os.fspath(path)!r} has format version {version}, and this onnxgrad reads up to "
                f"{FORMAT_VERSION}. Upgrade onnxgrad."
            )
        if version in range(1, FORMAT_VERSION + 1) and 0 <= rate < math.inf:
            other_runs = int(fields.get("other_runs", 0))
            return Header(str(fields["model"]), rate, int(version), other_runs), fields
    raise _damaged(path, "its metadata cannot be read")


def _damaged(path: PathLike, cause: object) -> ModelError:
    return ModelError(f"{os.fspath(path)!r} is damaged ({cause}). Use an earlier copy of it.")


def _checksum(arrays: Mapping[str, Array]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _serialized(arrays: Mapping[str, Array], header: Header, progress: str = "") -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    notes = _encoded(header, crc32=_checksum(arrays), progress=progress)
    return safetensors.numpy.save(contiguous, {_KEY: notes})


def state_path(step: PathLike) -> Path:
    """Only `.onnx` counts as a suffix, so that `step_0.1` and `step_0.2` get a state each."""
    path = Path(step)
    return path.with_name(f"{path.stem if path.suffix == '.onnx' else path.name}.safetensors")


def _content_of(path: Path) -> str | None:
    """What the file holds, if it is something that training reads or writes."""
    if model := searchable_model(path):
        is_step = _KEY.encode() in model and (NEXT + STEP_COUNT).encode() in model
        return "a training step" if is_step else "a model"
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        if _KEY not in (file.metadata() or {}):
            return "trained weights"
        return (
            "trained weights and their sums"
            if file.get_tensor(STEP_COUNT).any()
            else "a first state"
        )
    return None


def refuse_replacing(path: Path, *replaceable: str) -> None:
    """Refuse to write a file over one of another kind, which can only be a slip."""
    if (content := _content_of(path)) not in (None, *replaceable):
        raise ModelError(
            f"cannot write {str(path)!r}: it holds {content}, which would be lost. Choose another "
            "name, or move that file first."
        )


def check_step_path(path: PathLike, model: object) -> None:
    """Refuse to write over what the user still needs."""
    step = writable_path(path)
    if step.suffix == ".safetensors":
        raise ModelError(f"{str(step)!r} is the name of a state. Give the step an .onnx suffix.")
    if isinstance(model, str | os.PathLike) and step.resolve() == Path(model).resolve():
        raise ModelError(
            f"{str(step)!r} is the model, which is needed again for the trained weights. Give the "
            "step another name."
        )
    refuse_replacing(step, "a training step")
    refuse_replacing(writable_path(state_path(step)), "a first state")


def write_step(
    step: Assembled,
    state: Mapping[str, Array],
    header: Header,
    parts: Parts,
    settings: Settings,
    path: PathLike,
) -> None:
    set_metadata(step.model, _KEY, _encoded(header, **parts._asdict(), **settings._asdict()))
    with writing() as transaction:
        add_model(transaction, *step, path)
        transaction.file(state_path(path)).write(_serialized(state, header))


def _record(structure: str, weights: Any, adapters: Any) -> Record:
    listed = (Known(*fields) for fields in weights)
    return Record(
        structure,
        [each._replace(shape=tuple(each.shape)) for each in listed],
        {module: Adapted(*fields) for module, fields in adapters.items()},
    )


def read_step(model: ModelProto, path: PathLike) -> Step:
    text = metadata_of(model, _KEY)
    outputs = {output.name for output in model.graph.output}
    types = {i.name: i.type.tensor_type for i in model.graph.input if NEXT + i.name in outputs}
    if text is None or STEP_COUNT not in types or "loss" not in outputs:
        raise ModelError(
            f"{os.fspath(path)!r} is not a training step. Make one from it with "
            "og.train.save_step or `onnxgrad train-step`."
        )
    layout = {
        name: (from_onnx_type(each.elem_type), tuple(dim.dim_value for dim in each.shape.dim))
        for name, each in types.items()
    }
    header, fields = _decoded(text, path)
    try:
        parts = Parts(
            {module: float(alpha) for module, alpha in fields.get("alphas", {}).items()},
            str(fields.get("root", "")),
            bool(fields.get("fan_in_fan_out")),
            [_record(*each) for each in (fields["records"] if header.format_version > 1 else ())],
            [(digest, dict(names)) for digest, names in fields.get("called", ())],
            PeftNotes(*fields.get("peft", ())),
        )
        settings = Settings(**{key: fields[key] for key in Settings._fields if key in fields})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(path, "its metadata cannot be read") from None
    return Step(Path(path).absolute(), header, parts, settings, layout)


def write_state(
    path: PathLike, arrays: Mapping[str, Array], header: Header, progress: str = ""
) -> None:
    refuse_replacing(writable_path(path), "trained weights and their sums", "a first state")
    with replacing(path) as (file,):
        file.write(_serialized(arrays, header, progress))


def progress_in(path: PathLike) -> str:
    """What `finetune` has noted in a state, of how far it has come."""
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            return str(_decoded((file.metadata() or {}).get(_KEY, ""), path)[1].get("progress", ""))
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None


def read_state(path: PathLike) -> tuple[Header, dict[str, Array]]:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(
            f"a state is given by its path, not as a {type(path).__name__}. Pass the name of the "
            "file that Trainer.save wrote."
        )
    shown = repr(os.fspath(path))
    if not os.path.isfile(path):
        raise ModelError(f"there is no state file {shown}. Check the path.")
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ModelError(
                    f"{shown} is a safetensors file, but no training state. Use one that "
                    "save_step or Trainer.save wrote."
                )
            header, fields = _decoded(text, path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise ModelError(f"cannot read {shown}: {error}. Check its permissions.") from None
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise _damaged(path, f"or it is no safetensors file: {error}") from None
    # A program in another language need not write the checksum.
    if "crc32" in fields and fields["crc32"] != _checksum(arrays):
        raise _damaged(path, "its numbers do not match its checksum")
    return header, arrays
