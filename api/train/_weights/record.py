"""What a step notes of each model's weights, so that it can find them in a file again."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ...builder.dtypes import is_float
from ...builder.files.storage import Storage
from ...gradgen.analysis.parameters import Arrays, module_path, parameter_name, storage_of
from .identity import numbers_digest

# An adapted weight is frozen, but `write_model` may merge an adapter into it.
Role: TypeAlias = Literal["trained", "adapted", "frozen", "unused"]


class Known(NamedTuple):
    """A weight, by its first numbers and its place."""

    # Its name in its model, and in the step.
    name: str
    key: str
    role: Role
    shape: tuple[int, ...]
    digest: str
    # The modules that use it, and what else names it in any export of the model.
    modules: Sequence[str] = ()
    labels: Sequence[str] = ()
    # How many nodes of its file use it, or 0 if it is from no file.
    uses: int = 0
    # Scalars, shapes and indices are not. Exports of one model differ in those.
    is_substantial: bool = True
    # If it is trained: the arrays that are tied to it, each with whether it is the transpose.
    copies: Sequence[tuple[str, bool]] = ()


class Adapted(NamedTuple):
    """A layer that has an adapter."""

    # The layer's name in the step, and the name of its matrix in the model if that is known.
    key: str
    weight: str


class Record(NamedTuple):
    """One model that a step was made from."""

    # A digest of the nodes of its file, or "" if it is from none.
    structure: str
    weights: Sequence[Known]
    # By the names that the layers have in the model.
    adapters: Mapping[str, Adapted]


def known(name: str, storage: Storage, role: Role = "frozen") -> Known:
    """What a weight's name and numbers alone say of it."""
    size = storage.nbytes // storage.dtype.itemsize
    is_substantial = size > 1 if is_float(storage.dtype) else storage.dtype.itemsize == 1 < size
    digest = numbers_digest(storage)
    return Known(name, name, role, storage.shape, digest, is_substantial=is_substantial)


def described(arrays: Arrays) -> dict[str, Known]:
    """Each array with its place among the nodes, under the name that it has in `arrays`."""
    found = {}
    for key, array in arrays.by_name.items():
        own, origins = str(array.name), [origin for origin in arrays.users(array) if origin.name]
        labels = [parameter_name(array), *(f"{own} at {origin.name}" for origin in origins)]
        found[key] = known(own, storage_of(array))._replace(
            key=key,
            modules=sorted(set(filter(None, map(module_path, origins)))),
            labels=list(filter(None, labels)) or [own],
            uses=len(origins),
        )
    return found
