"""For `onnxgrad explain`: a picture or a text as feeds, and its attributions as a heat map."""

import html
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._preprocessing import (
    PREPROCESSOR,
    Pixels,
    beside,
    colour_axis,
    load_tokenizer,
    open_picture,
    pillow,
    scaling_of,
)
from ..builder import primitives as P
from ..builder.dtypes import Array, is_integer
from ..builder.errors import Error
from ..builder.files.in_use import note_read
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from ..export.atomic import replacing, writable_path
from ..gradgen.analysis.activity import value_inputs
from ..gradgen.analysis.caches import caches_of
from ..gradgen.analysis.features import channel_axis
from .derivatives import Request
from .selection import listing

# From no heat to most.
_COLOURS = np.array([(0, 0, 40), (90, 20, 120), (210, 50, 60), (250, 160, 20), (255, 255, 190)])
_LONGEST_SIDE, _DYNAMIC_SIDE = 800, 224


def _inputs_of(value: Tensor) -> list[Tensor]:
    return [n.outputs[0] for n in ancestors([value], follow=value_inputs) if n.op is P.Input]


def _require_fed(request: Request, feeds: Mapping[str, Any]) -> None:
    if missing := [name for name in request.graph.inputs if name not in feeds]:
        raise Error(f"the model also takes {listing(missing)}. Give that with --inputs.")


class _Subject:
    def __init__(self, heat_map: Path) -> None:
        self._path = writable_path(heat_map)

    def _check(self, output: Path) -> None:
        if self._path.resolve() == output.resolve():
            raise Error("--heat-map and --output name the same file. Choose two names.")
        # The model's files are known by now.
        writable_path(self._path)


def _batch_of_one(x: Tensor, sample: Array) -> Array:
    """A model with a fixed batch gets copies."""
    return np.repeat(sample[None], x.shape[0] if isinstance(x.shape[0], int) else 1, 0)


class Picture(_Subject):
    def __init__(self, path: Path, pixels: Pixels | None, model: Path, heat_map: Path) -> None:
        note_read(path, "the picture")
        super().__init__(heat_map)
        self._pil = pillow()
        self._format = self._pil.registered_extensions().get(heat_map.suffix.lower())
        if self._format not in self._pil.SAVE:
            raise Error(
                f"a picture's heat map is a picture, so {heat_map.name!r} must end in .png."
            )
        self._photo = open_picture(path, str(path))
        self._scaling = scaling_of(pixels, beside(model, PREPROCESSOR))
        self._channels: int | None = None
        self._attribution = 0

    def feeds(
        self, request: Request, output: Path, is_layer: bool, given: Mapping[str, Any]
    ) -> dict[str, Array]:
        self._check(output)
        pairs = ((i, x) for i, value in enumerate(request.xs) for x in _inputs_of(value))
        images = {x: i for i, x in pairs if x.has_rank and x.ndim == 4 and x.name not in given}
        if len(images) != 1:
            raise Error(
                "--picture needs a model with one input of rank 4 that X is computed from, and its "
                f"inputs are {listing(list(map(repr, request.graph.inputs.values())))}. Choose a "
                "value that comes from the image with --wrt, and feed other inputs with --inputs."
            )
        ((x, self._attribution),) = images.items()
        axis = colour_axis(x, request.ys)
        if not is_layer:
            explained = request.xs[self._attribution]
            self._channels = axis if explained is x else channel_axis(explained, request.ys)
        sides = [size for i, size in enumerate(x.shape) if i not in (0, axis)]
        height, width = (n if isinstance(n, int) else _DYNAMIC_SIDE for n in sides)
        self._aspect = width / height
        resized = self._photo.convert("RGB" if x.shape[axis] == 3 else "L").resize((width, height))
        scaled = self._scaling.applied(resized, x)
        feeds = {str(x.name): _batch_of_one(x, np.moveaxis(scaled, 2, axis - 1))}
        _require_fed(request, {**feeds, **given})
        return feeds

    def _grid(self, attribution: Array) -> Array:
        if self._channels is not None:
            attribution = np.abs(attribution).sum(self._channels)
        if attribution.ndim == 3:
            return np.asarray(attribution[0])
        if attribution.ndim == 2:
            # A transformer's patches come after its class token and any registers.
            tokens = (
                attribution[0] if attribution.shape[0] < attribution.shape[1] else attribution[:, 0]
            )
            height = max(int(math.sqrt(len(tokens) / self._aspect) + 1e-9), 1)
            width = round(height * self._aspect)
            if 0 <= len(tokens) - height * width <= 8:
                return np.asarray(tokens[len(tokens) - height * width :].reshape(height, width))
        raise Error(
            f"an attribution of shape {list(attribution.shape)} does not lie on the picture, so "
            "there is no heat map. Choose a feature map or the input with --wrt."
        )

    def draw(self, attributions: Sequence[Array], is_signed: bool) -> None:
        """The picture, and beside it the picture under its heat."""
        heat = self._grid(attributions[self._attribution].astype(np.float32))
        # A few pixels far above the others would leave those dark.
        heat = heat / (np.quantile(heat, 0.995) or heat.max() or 1)
        photo = self._photo.convert("RGB")
        scale = min(max(1, _DYNAMIC_SIDE / max(photo.size)), _LONGEST_SIDE / max(photo.size))
        photo = photo.resize([max(round(side * scale), 1) for side in photo.size])
        spread = self._pil.fromarray(heat.astype(np.float32)).resize(photo.size, self._pil.BICUBIC)
        stops = np.linspace(0, 1, len(_COLOURS))
        colours = np.stack([np.interp(np.asarray(spread), stops, each) for each in _COLOURS.T], 2)
        blend = 0.7 * colours + 0.3 * np.asarray(photo.convert("L"))[..., None]
        both = np.concatenate([np.asarray(photo), blend.astype(np.uint8)], 1)
        with replacing(self._path) as (file,):
            self._pil.fromarray(both).save(file, self._format)


class Text(_Subject):
    def __init__(self, text: str, tokenizer: str | None, model: Path, heat_map: Path) -> None:
        super().__init__(heat_map)
        if heat_map.suffix.lower() not in (".html", ".htm"):
            raise Error(
                f"the heat map of a text is a web page, so {heat_map.name!r} must end in .html."
            )
        own = load_tokenizer(tokenizer, model)
        own.no_padding()
        own.no_truncation()
        self._text, self._encoded = text, own.encode(text)
        if not self._encoded.ids:
            raise Error("--text has no tokens. Give a text.")

    def feeds(
        self, request: Request, output: Path, is_layer: bool, given: Mapping[str, Any]
    ) -> dict[str, Array]:
        self._check(output)
        graph, ids = request.graph, np.array(self._encoded.ids)
        pairs = ((i, x) for i, value in enumerate(request.xs) for x in _inputs_of(value))
        found = {x: i for i, x in pairs if is_integer(x.dtype) and x.has_rank and x.ndim == 2}
        tokens = next((x for x in found if x.name == "input_ids" or len(found) == 1), None)
        if tokens is None:
            raise Error(
                "--text needs a model with an input of token ids, [batch, tokens], that X is "
                "computed from. Choose the embedded tokens with --wrt."
            )
        self._attribution, length = found[tokens], tokens.shape[1]
        padding = length - len(ids) if isinstance(length, int) else 0
        if padding < 0 or (padding and "attention_mask" not in graph.inputs):
            raise Error(
                f"the text has {len(ids)} tokens, and the model takes {length}. Give a text of "
                "that length, or export the model with a dynamic length."
            )
        rows = {
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.array(self._encoded.type_ids),
            "position_ids": np.arange(len(ids)),
            str(tokens.name): ids,
        }
        feeds = {
            n: _batch_of_one(tokens, np.pad(r, (0, padding)))
            for n, r in rows.items()
            if n in graph.inputs
        }
        for name, cache in caches_of(graph).items():
            sizes = cache.empty_shape(tokens.shape[0])
            feeds[name] = np.zeros([n if isinstance(n, int) else 1 for n in sizes])
        _require_fed(request, {**feeds, **given})
        return feeds

    def draw(self, attributions: Sequence[Array], is_signed: bool) -> None:
        """The text, with each token in red if it counts for the result and in blue if against."""
        sample = attributions[self._attribution][0].astype(np.float64)
        if len(sample) < len(self._encoded.ids):
            raise Error(
                "cannot draw a heat map of the text, since the value of --wrt has no row for each "
                "token. Leave out --wrt."
            )
        rows = sample.reshape(len(sample), -1)[: len(self._encoded.ids)]
        scores = rows.sum(1) if is_signed else np.abs(rows).sum(1)
        # Several tokens may share a character, and special ones have none.
        pieces: list[tuple[str, str, float]] = []
        done = 0
        for token, (start, end), score in zip(
            self._encoded.tokens, self._encoded.offsets, scores, strict=True
        ):
            if start < end <= done:
                pieces[-1] = (*pieces[-1][:2], pieces[-1][2] + score)
            else:
                word = self._text[max(start, done) : end] if start < end else f" {token} "
                pieces.append((self._text[done:start], word, score))
                done = max(done, end)
        largest = max(abs(score) for *_, score in pieces) or 1
        spans = "".join(
            f'{html.escape(gap)}<span title="{score:.4g}" style="background: rgba('
            f'{"230, 60, 40" if score > 0 else "40, 110, 230"}, {0.8 * abs(score) / largest:.2f})">'
            f"{html.escape(word)}</span>"
            for gap, word, score in pieces
        )
        legend = (
            "Red counts for the result, and blue against it."
            if is_signed
            else "The redder a word, the more it counts."
        )
        page = (
            '<!doctype html><meta charset="utf-8"><title>Attributions</title>'
            '<body style="font: 20px/1.8 sans-serif; max-width: 40em; margin: 2em auto">'
            f'<p style="white-space: pre-wrap">{spans}{html.escape(self._text[done:])}</p>'
            f"<p><small>{legend} Point at a word for its number.</small></p>"
        )
        with replacing(self._path) as (file,):
            file.write(page.encode(errors="replace"))
