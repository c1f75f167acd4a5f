"""What an ONNX file does not say about its pictures and texts, and where to find it.

A model takes arrays, and its file records neither how pixels were scaled nor how a text was cut
into tokens. Both come from the user's options, or else from Hugging Face's files beside the model:
`preprocessor_config.json` and `tokenizer.json`.
"""

import importlib
import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .builder.dtypes import Array
from .builder.errors import Error
from .builder.ir.tensor import Tensor
from .gradgen.analysis.features import channel_axis

PREPROCESSOR = "preprocessor_config.json"
_TOKENIZERS = "'tokenizers<1'"


class Pixels(StrEnum):
    imagenet = "imagenet"
    unit = "0..1"
    signed = "-1..1"
    raw = "0..255"


class Scaling(NamedTuple):
    """The mean and the standard deviation of pixels from 0 to 255, and where they come from."""

    mean: Any
    deviation: Any
    source: str

    def applied(self, picture: Any, x: Tensor) -> Array:
        """Scale a Pillow picture for the input `x`. The result is [height, width, channels]."""
        pixels = np.asarray(picture, np.float32).reshape(picture.height, picture.width, -1)
        scaled: Array = (pixels - np.float32(self.mean)) / np.float32(self.deviation)
        if scaled.shape != pixels.shape:
            raise Error(
                f"{x!r} has one channel, and its pixels are scaled as three. Choose other --pixels."
            )
        return scaled


_SCALINGS: dict[str, tuple[Any, Any]] = {
    Pixels.imagenet: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    Pixels.unit: (0, 255),
    Pixels.signed: (127.5, 127.5),
    Pixels.raw: (0, 1),
}


def library(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"{purpose} needs {package}. Install it: pip install {package}") from None


def pillow(module: str = "Image") -> Any:
    return library(f"PIL.{module}", "pillow", "reading a picture")


def beside(model: Path, name: str) -> Path | None:
    """Hugging Face keeps ONNX files in a folder below the one with their settings."""
    folders = [model.parent, *([model.parent.parent] if model.parent.name == "onnx" else [])]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def settings_in(path: Path | None) -> dict[str, Any]:
    """Read a JSON file of settings. Without a file there are none."""
    try:
        return {} if path is None else dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot read the settings in {str(path)!r}: {error}.") from None


def scaling_of(pixels: str | None, config: Path | None) -> Scaling:
    """The scaling of this name, or else the one in a preprocessor_config.json."""
    if pixels in _SCALINGS:
        return Scaling(*_SCALINGS[pixels], f"--pixels {pixels}")
    choices = f"Choose --pixels from {', '.join(Pixels)}."
    if config is None:
        raise Error(
            f"an ONNX file does not say how its pixels are scaled, and no {PREPROCESSOR} lies "
            f"beside it. {choices} Models of torchvision and most of timm take imagenet."
        )
    own = settings_in(config)
    try:
        unit = 1 / own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1
        if not own.get("do_normalize", True):
            return Scaling(0, unit, repr(str(config)))
        mean, deviation = (np.multiply(own[key], unit) for key in ("image_mean", "image_std"))
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise Error(f"{str(config)!r} gives no image_mean and image_std. {choices}") from None
    return Scaling(mean, deviation, repr(str(config)))


def open_picture(source: Any, name: str) -> Any:
    """Read a path or a file, and turn the picture upright."""
    pil = pillow()
    try:
        with pil.open(source) as opened:
            picture = pillow("ImageOps").exif_transpose(opened)
            picture.load()
    except (OSError, ValueError, SyntaxError, pil.DecompressionBombError) as error:
        raise Error(f"cannot read the picture {name!r}: {error}.") from None
    if picture.mode.startswith(("I", "F")):
        raise Error(f"{name!r} has more than 8 bits for each pixel. Convert it to 8 bits.")
    return picture


def colour_axis(x: Tensor, ys: Sequence[Tensor]) -> int:
    """The axis of the channels, in an input of rank 4."""
    fitting = [axis for axis in (1, 3) if x.shape[axis] in (1, 3)]
    axis = fitting[0] if len(fitting) == 1 else channel_axis(x, ys)
    if axis is None or axis not in fitting:
        raise Error(f"a picture needs an input with 1 or 3 channels, and {x!r} is none.")
    return axis


def tokenizer_file(tokenizer: str | None, model: Path, name: str) -> Path | None:
    """Find a file of the tokenizer: in its folder, on Hugging Face, or else beside the model."""
    if tokenizer is None:
        return beside(model, name)
    if (path := Path(tokenizer)).exists():
        if path.is_file() and name == "tokenizer.json":
            return path
        found = (path if path.is_dir() else path.parent) / name
        return found if found.is_file() else None
    hub = library("huggingface_hub", "huggingface_hub", "a tokenizer that is given by name")
    try:
        return Path(hub.hf_hub_download(tokenizer, name))
    except Exception as error:  # Its classes differ between versions.
        if name != "tokenizer.json" and "EntryNotFound" in type(error).__name__:
            return None
        raise Error(
            f"cannot load the tokenizer {tokenizer!r}. It is no folder, and Hugging Face does not "
            f"give it: {error}"
        ) from None


def load_tokenizer(tokenizer: str | None, model: Path) -> Any:
    kind = library("tokenizers", _TOKENIZERS, "reading a text").Tokenizer
    if not hasattr(kind, "encode"):
        raise Error(
            "cannot read a text with tokenizers 1, which does not tell where each token lies. "
            f"Install an earlier one: pip install {_TOKENIZERS}"
        )
    path = tokenizer_file(tokenizer, model, "tokenizer.json")
    if path is None:
        place = "beside the model" if tokenizer is None else f"in {tokenizer!r}"
        raise Error(f"no tokenizer.json lies {place}. Give --tokenizer FOLDER or NAME.")
    try:
        return kind.from_file(str(path))
    except Exception as error:  # The library raises no class of its own.
        raise Error(f"cannot load the tokenizer {str(path)!r}: {error}") from None
