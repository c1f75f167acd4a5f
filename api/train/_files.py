"""The step file and the state file."""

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
from ..builder.ir.tensor import Tensor
from ..export.atomic import replacing, writable_path, writing
from ..export.model import assemble
from ..export.target import TargetName
from ..export.write import add_model

PathLike: TypeAlias = str | os.PathLike[str]
Layout: TypeAlias = dict[str, tuple[DType, tuple[int, ...]]]

FORMAT_VERSION = 1
RATE = "learning_rate"
NEXT = "next/"
OPTIMIZER = "optimizer/"
STEP_COUNT = OPTIMIZER + "steps"
# With `accumulate`: the number of steps since the last update, and the sums of their gradients.
PENDING = OPTIMIZER + "pending"
GRADIENT = OPTIMIZER + "gradient/"
# One key that holds JSON, since safetensors writes several keys in a random order.
_KEY = "onnxgrad.train"


class Header(NamedTuple):
    """What both files say of themselves."""

    # The fingerprint of the model that is trained.
    model: str
    learning_rate: float


class Called(NamedTuple):
    """A model that the trained graph calls."""

    digest: str
    # For each of its tensors in the state, the name that it has in the model.
    names: dict[str, str]


class Parts(NamedTuple):
    """What only the step file says: how the state goes back into models."""

    # For each module that has an adapter, its alpha.
    alphas: dict[str, float]
    # The module that peft will adapt.
    root: str
    called: list[Called]
    # Whether the adapted modules are GPT-2's Conv1D, which peft wants to be told.
    fan_in_fan_out: bool


def _encoded(header: Header, **more: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **header._asdict(), **more})


def _decoded(text: str, path: PathLike) -> tuple[Header, dict[str, Any]]:
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{os.fspath(path)!r} has format version {fields['format_version']}, and this "
                f"onnxgrad reads up to {FORMAT_VERSION}. Upgrade onnxgrad."
            )
        header = Header(str(fields["model"]), float(fields["learning_rate"]))
        if fields["format_version"] == FORMAT_VERSION and 0 <= header.learning_rate < math.inf:
            return header, fields
    raise _damaged(path, "its metadata cannot be read")


def _damaged(path: PathLike, cause: object) -> ModelError:
    return ModelError(f"{os.fspath(path)!r} is damaged ({cause}). Use an earlier copy of it.")


def _checksum(arrays: Mapping[str, Array]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _serialized(arrays: Mapping[str, Array], header: Header) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {_KEY: _encoded(header, crc32=_checksum(arrays))})


def state_path(step: PathLike) -> Path:
    return Path(step).with_suffix(".safetensors")


def check_step_path(path: PathLike, model: object) -> None:
    """Refuse to write over what the user still needs."""
    step = writable_path(path)
    state = writable_path(state_path(step))
    if state == step:
        raise ModelError(f"{str(step)!r} is the name of a state. Give the step an .onnx suffix.")
    if isinstance(model, str | os.PathLike) and step.resolve() == Path(model).resolve():
        raise ModelError(
            f"{str(step)!r} is the model, which is needed again for the trained weights. Give the "
            "step another name."
        )
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(state, "np") as file:
        if _KEY not in (file.metadata() or {}) or file.get_tensor(STEP_COUNT).any():
            raise ModelError(
                f"the step's first state would replace {str(state)!r}, which holds trained "
                "weights. Move that file, or give the step another name."
            )


def write_step(
    outputs: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    state: Mapping[str, Array],
    header: Header,
    parts: Parts,
    path: PathLike,
    target: TargetName,
) -> None:
    model, initializers = assemble(outputs, inputs, target)
    entry = next((each for each in model.metadata_props if each.key == _KEY), None)
    text = _encoded(header, **{key: value for key, value in parts._asdict().items() if value})
    (model.metadata_props.add(key=_KEY) if entry is None else entry).value = text
    with writing() as transaction:
        add_model(transaction, model, initializers, path)
        transaction.file(state_path(path)).write(_serialized(state, header))


def read_step(model: ModelProto, path: PathLike) -> tuple[Header, Parts, Layout]:
    """A step file's header, and the dtype and shape of each input that is part of the state."""
    text = next((each.value for each in model.metadata_props if each.key == _KEY), None)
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
        alphas = {module: float(alpha) for module, alpha in fields.get("alphas", {}).items()}
        called = [Called(digest, dict(names)) for digest, names in fields.get("called", ())]
    except (AttributeError, TypeError, ValueError):
        raise _damaged(path, "its metadata cannot be read") from None
    return (
        header,
        Parts(alphas, str(fields.get("root", "")), called, bool(fields.get("fan_in_fan_out"))),
        layout,
    )


def write_state(path: PathLike, arrays: Mapping[str, Array], header: Header) -> None:
    with replacing(path) as (file,):
        file.write(_serialized(arrays, header))


def read_state(path: PathLike) -> tuple[Header, dict[str, Array]]:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a state is given by its path, not as a {type(path).__name__}.")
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
        raise _damaged(path, f"or no safetensors file: {error}") from None
    # A program in another language need not write the checksum.
    if "crc32" in fields and fields["crc32"] != _checksum(arrays):
        raise _damaged(path, "its numbers do not match its checksum")
    return header, arrays
