"""From the arguments of --inputs to a feed for each of a model's inputs."""

import os
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from ..builder.dtypes import is_float
from ..builder.graph import Graph
from ..runtime.errors import FeedError
from ..runtime.feeds import Slot
from .arrays import NOT_FINITE, read_arrays, without_repeats
from .selection import listing
from .tables import Table

Inputs = Annotated[
    list[str] | None,
    Option(
        "--inputs",
        "-i",
        metavar="FEEDS",
        help="Arrays by name in .npz, .json, .pb or .safetensors, or NAME=FILE for one array, "
        "also in .npy, .csv or .tsv. Repeats.",
    ),
]


def slots_of(graph: Graph) -> list[Slot]:
    return [
        Slot(name, x.dtype, (None,) * x.ndim if x.has_rank else None)
        for name, x in graph.inputs.items()
    ]


def _split(argument: str) -> tuple[str | None, str]:
    """NAME=FILE, where both may hold an equals sign of their own."""
    cuts = [i for i, character in enumerate(argument) if character == "="]
    if not cuts or os.path.exists(argument):
        return None, argument
    cut = next((i for i in cuts if os.path.exists(argument[i + 1 :])), cuts[0])
    return argument[:cut], argument[cut + 1 :]


def _named(argument: str, input_names: Sequence[str]) -> list[tuple[str, Any]]:
    name, path = _split(argument)
    found = read_arrays(path)
    if isinstance(found, dict):
        # NumPy's name for an array that was saved without one.
        is_nameless = list(found) == ["arr_0"] and "arr_0" not in input_names
        if name is None and not is_nameless:
            return list(found.items())
        if len(found) != 1:
            raise FeedError(f"{path!r} names its own arrays. Leave out {f'{name}='!r}.")
        (found,) = found.values()
    if name is None and len(input_names) != 1:
        raise FeedError(
            f"{path!r} holds one array without a name, and the model's inputs are "
            f"{listing(input_names) or 'none'}. Give each as --inputs NAME=FILE."
        )
    return [(input_names[0] if name is None else name, found)]


def _with_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [each if type(each) is float else _with_numbers(each) for each in value]
    return float(value) if isinstance(value, str) and value in NOT_FINITE else value


def _fitted(value: Any, slot: Slot | None) -> Any:
    """Supply from the input's type what a text file cannot say."""
    if isinstance(value, Table):
        rank = 2 if slot is None or slot.shape is None else len(slot.shape)
        vector = np.squeeze(value.cells)
        return np.array(vector, ndmin=rank) if vector.ndim <= rank < 2 else value.cells
    takes_floats = slot is not None and slot.dtype is not None and is_float(slot.dtype)
    return _with_numbers(value) if takes_floats else value


def read_feeds(arguments: Sequence[str], inputs: Sequence[Slot]) -> dict[str, Any]:
    """The feeds in the files that --inputs names."""
    slots = {slot.name: slot for slot in inputs}
    # Editors and keyboards differ in how they encode an accented letter.
    spellings = {unicodedata.normalize("NFC", name): name for name in slots}
    pairs = [
        (name if name in slots else spellings.get(unicodedata.normalize("NFC", name), name), value)
        for argument in arguments
        for name, value in _named(argument, list(slots))
    ]
    return {name: _fitted(value, slots.get(name)) for name, value in without_repeats(pairs).items()}
