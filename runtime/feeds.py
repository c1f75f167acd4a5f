"""Checking feeds against a model's inputs, and converting those that convert without loss."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..builder.dtypes import BOOL, Array, DType, is_float
from ..builder.errors import suggestion
from ..builder.files.conventions import NOT_SIZE_NAMES
from .device import DeviceArray, from_dlpack, needs_dlpack
from .errors import FeedError


class Slot(NamedTuple):
    """An input or output of a model."""

    name: str
    # None for a sequence, a map or an optional.
    dtype: DType | None
    # A size is an int, a name, or None. The shape is None if the rank is not declared.
    shape: tuple[int | str | None, ...] | None

    def describe(self) -> str:
        if self.dtype is None:
            return "not a tensor"
        if self.shape is None:
            return f"{self.dtype} of any shape"
        sizes = ("?" if size is None else repr(size).strip("'") for size in self.shape)
        return f"{self.dtype} [{', '.join(sizes)}]"


def _as_array(value: Any, slot: Slot) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, TypeError) and hasattr(value, "__dlpack_device__"):
            # PyTorch gives NumPy no bfloat16.
            return from_dlpack(value, slot.name).numpy()
        raise FeedError(
            f"the feed {slot.name!r} is not a rectangular array ({error}). Give all its rows one "
            "length."
        ) from None
    if isinstance(value, list) and array.size == 0 and slot.shape:
        # An empty list cannot spell out the sizes of the axes after the empty one.
        rest = [size if isinstance(size, int) else 0 for size in slot.shape[array.ndim :]]
        return array.reshape(*array.shape, *rest)
    return array


def converted(value: Any, slot: Slot) -> Any:
    """`value` in the dtype of `slot`. Floats may round; nothing else may change."""
    dtype = slot.dtype
    if dtype is None:
        return value
    if needs_dlpack(value):
        value = from_dlpack(value, slot.name)
    if isinstance(value, DeviceArray) and value.dtype == dtype:
        return value
    array = _as_array(value, slot)
    if array.dtype == dtype:
        return array
    is_number = array.dtype.kind in "biuf" or is_float(array.dtype)
    if is_number == (dtype.kind == "O") and array.size:
        held = "text" if array.dtype.kind in "SU" else array.dtype
        given = f"holds {held}" if array.dtype.kind != "O" else f"is {value!r:.60}"
        raise FeedError(
            f"the feed {slot.name!r} {given}, and the model takes {slot.describe()}. Pass an array "
            "of that dtype and shape."
        )
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if dtype.kind in "iu" or dtype == BOOL:
            lost = result != array
        elif is_number and not np.isfinite(result).all():
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            return result
    if lost.any():
        raise FeedError(
            f"the feed {slot.name!r} holds {array[lost].flat[0]}, which the model's {dtype} cannot "
            f"hold. Convert it with astype if that loss is meant."
        )
    return result


class Signature:
    """What a model takes.

    Args:
        optional: inputs that have an initializer as their default.
        ignored: names that may be fed although nothing reads them.
        names_bind: sizes of one name must be equal. In other exporters' files that is only a hint.
    """

    def __init__(
        self,
        required: Sequence[Slot],
        optional: Sequence[Slot] = (),
        ignored: Collection[str] = (),
        names_bind: bool = True,
    ) -> None:
        self._names_bind = names_bind
        self._required = required
        self._slots = {slot.name: slot for slot in (*required, *optional)}
        self._ignored = frozenset(ignored)
        self._last: list[tuple[str, DType, tuple[int, ...]]] | None = None

    def is_like_last(self, feeds: Any) -> bool:
        """Whether `feeds` are plain arrays like the last that passed, and so need no check."""
        last = self._last
        if last is None or type(feeds) is not dict or len(feeds) != len(last):
            return False
        for name, dtype, shape in last:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
                return False
        return True

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds as arrays of the declared dtypes and shapes."""
        if not isinstance(feeds, Mapping):
            example = next(iter(self._slots), "x")
            raise FeedError(
                f"feeds must map input names to arrays, as in {{{example!r}: array}}, and cannot "
                f"be of type {type(feeds).__name__}."
            )
        self._check_names(feeds)
        given = [slot for name, slot in self._slots.items() if name in feeds]
        arrays = {slot.name: converted(feeds[slot.name], slot) for slot in given}
        for slot in given:
            if slot.dtype is not None:
                _check_shape(arrays[slot.name].shape, slot)
        if self._names_bind and (conflict := self.conflict(arrays)):
            raise FeedError(f"{conflict} They must be equal.")
        if all(slot.dtype is not None for slot in given):
            self._last = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        return arrays

    def conflict(self, arrays: Mapping[str, Any]) -> str | None:
        """A sentence on two sizes of one name that differ in checked feeds, if there are any."""
        firsts: dict[str, tuple[int, str, int]] = {}
        for name, array in arrays.items():
            slot = self._slots[name]
            for axis, declared in enumerate(slot.shape or () if slot.dtype is not None else ()):
                if isinstance(declared, str) and declared not in NOT_SIZE_NAMES:
                    size = array.shape[axis]
                    first, owner, first_axis = firsts.setdefault(declared, (size, name, axis))
                    if size != first:
                        return (
                            f"the dimension {declared!r} has two sizes: {first} on axis "
                            f"{first_axis} of {owner!r}, and {size} on axis {axis} of {name!r}."
                        )
        return None

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        missing = [slot for slot in self._required if slot.name not in feeds]
        for name in feeds:
            if not isinstance(name, str):
                raise FeedError(f"the keys of feeds must be input names, not {name!r:.60}.")
            if name not in self._slots and name not in self._ignored:
                hint = suggestion(name, [slot.name for slot in missing] or self._slots)
                raise FeedError(f"the model has no input named {name!r}. {hint}")
        if missing:
            listed = ", ".join(f"{slot.name!r} ({slot.describe()})" for slot in missing)
            raise FeedError(f"the feeds are missing {listed}. Give an array for each input.")


def _check_shape(shape: tuple[int, ...], slot: Slot) -> None:
    if slot.shape is None:
        return
    if len(shape) != len(slot.shape):
        raise FeedError(
            f"the feed {slot.name!r} has shape {list(shape)}, of rank {len(shape)}, and the model "
            f"takes {slot.describe()}, of rank {len(slot.shape)}. Reshape it."
        )
    for axis, (size, declared) in enumerate(zip(shape, slot.shape, strict=True)):
        if isinstance(declared, int) and declared >= 0 and size != declared:
            raise FeedError(
                f"the feed {slot.name!r} has shape {list(shape)}, and the model takes "
                f"{slot.describe()}: axis {axis} must have size {declared}. Resize or reshape the "
                "feed."
            )
