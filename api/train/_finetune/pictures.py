"""Pictures as a model's input."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._preprocessing import (
    PREPROCESSOR,
    Pixels,
    Scaling,
    beside,
    colour_axis,
    open_picture,
    pillow,
    scaling_of,
    settings_in,
)
from ...builder.dtypes import Array
from ...builder.errors import Error
from ...builder.ir.tensor import Tensor
from .rows import CellError

# Training fits the model to any scaling, so unlike an explanation it is right with a default.
_DEFAULT = Scaling(
    0,
    255,
    f"the default, as there is no --pixels and no {PREPROCESSOR}. Scale them alike when you run "
    "the tuned model. A pretrained model learns best with its own scaling, as in --pixels imagenet",
)


def is_picture(cell: Any) -> bool:
    """Whether it is a Pillow picture, the path of one, or one as `datasets` stores it."""
    if isinstance(cell, str):
        return bool(re.search(r"\.(png|jpe?g|bmp|gif|webp|tiff?|p[bgp]m)$", cell, re.IGNORECASE))
    is_stored = isinstance(cell, Mapping) and "bytes" in cell
    return is_stored or isinstance(cell, os.PathLike) or hasattr(cell, "getpixel")


def _sides(size: Any) -> list[int]:
    """The height and the width, from an option or from a preprocessor_config.json."""
    if isinstance(size, Mapping):
        size = [size.get(side, size.get("shortest_edge")) for side in ("height", "width")]
    sides = list(map(int, re.findall(r"\d+", str(size))))
    if len(sides) not in (1, 2) or not all(sides):
        raise Error(f"{size!r} is no size of a picture. Give --size HEIGHTxWIDTH, as in 224x224.")
    return [sides[0], sides[-1]]


class Pictures:
    """Resizes and scales pictures for the input `x`.

    Args:
        pixels: The name of a scaling, or the path of a preprocessor_config.json.
        are_lines: Whether they are lines of text, which keep their proportions and are padded.
    """

    def __init__(
        self,
        x: Tensor,
        ys: Sequence[Tensor],
        model: Path,
        pixels: str | None,
        size: Any,
        are_lines: bool,
    ) -> None:
        self._x, self._axis, self._are_lines = x, colour_axis(x, ys), are_lines
        path = beside(model, PREPROCESSOR)
        if pixels is not None and pixels not in list(Pixels):
            if not (path := Path(pixels)).is_file():
                raise Error(
                    f"--pixels {pixels} is no file, and names no scaling. Give the path of a "
                    f"{PREPROCESSOR}, or one of {', '.join(Pixels)}."
                )
        elif pixels is None and x.dtype == np.uint8:
            pixels = Pixels.raw
        self._scaling = _DEFAULT if pixels is None and path is None else scaling_of(pixels, path)
        config = settings_in(path)
        self._filter = config.get("resample", pillow().BICUBIC)
        own: list[Any] = [n for axis, n in enumerate(x.shape) if axis not in (0, self._axis)]
        if not all(isinstance(n, int) for n in own):
            cropped = config.get("crop_size") if config.get("do_center_crop", True) else None
            size = size or cropped or config.get("size")
            if size is None:
                raise Error(
                    f"{x!r} takes pictures of any size. Choose one, as in --size 224x224, with "
                    "the height first."
                )
        sides: list[int] = own if size is None else _sides(size)
        self._height, self._width = sides
        if any(isinstance(n, int) and n != side for n, side in zip(own, sides, strict=True)):
            raise Error(
                f"{x!r} takes no pictures of {sides[0]}x{sides[1]}, since the model fixes another "
                "size. Give --size the sizes in that shape, with the height first."
            )

    def __str__(self) -> str:
        mean, deviation = (np.round(each, 3).tolist() for each in self._scaling[:2])
        size = f"{self._height}x{self._width}"
        fitting = f"shrunk or padded to {size}" if self._are_lines else f"resized to {size}"
        return (
            f"pictures, {fitting} and scaled as (pixel - {mean}) / {deviation}, from "
            f"{self._scaling.source}"
        )

    def _scaled(self, cell: Any, folder: Path) -> Array:
        if isinstance(cell, Mapping):
            source = io.BytesIO(cell["bytes"]) if cell["bytes"] else folder / cell["path"]
            cell = open_picture(source, cell.get("path") or "")
        elif isinstance(cell, str | os.PathLike):
            cell = open_picture(folder / cell, str(cell))
        elif not is_picture(cell):
            raise Error(f"{cell!r:.60} is no picture. Give the path of one, or remove the row.")
        width = self._width
        if self._are_lines:
            width = min(-(-cell.width * self._height // cell.height), width)
        picture = cell.convert("RGB" if self._x.shape[self._axis] == 3 else "L")
        scaled = self._scaling.applied(picture.resize((width, self._height), self._filter), self._x)
        return np.pad(scaled, [(0, 0), (0, self._width - width), (0, 0)])

    def batch(self, cells: Any, column: str, folder: Path) -> Array:
        pictures = []
        for position, cell in enumerate(cells):
            try:
                pictures.append(np.moveaxis(self._scaled(cell, folder), 2, self._axis - 1))
            except Error as error:
                raise CellError(position, column, f"is of no use: {error}") from None
        return np.ascontiguousarray(np.stack(pictures), self._x.dtype)
