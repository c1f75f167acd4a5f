"""The figures of each epoch, as a line of text and as a chart."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]

_CURVES = {"loss": ("training", "#2563eb"), "validation_loss": ("validation", "#ea580c")}
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 620, 40, 310


def best_of(history: Sequence[Record]) -> Record:
    """The first epoch with the lowest validation loss. Without validation, the last."""
    if history[-1]["validation_loss"] is None:
        return history[-1]
    return min(history, key=lambda record: record["validation_loss"])


def described(record: Mapping[str, Any]) -> str:
    formats = {"loss": ".4g", "validation_loss": ".4g", "accuracy": ".1%"}
    return ", ".join(
        f"{key.replace('_', ' ')} {record[key]:{form}}"
        for key, form in formats.items()
        if record.get(key) is not None
    )


def _spacing(span: float) -> float:
    """A round distance between about five ticks."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 6)


def chart(history: Sequence[Record]) -> str:
    """Draw the losses as SVG, with a ring around the best validation."""
    losses = [r[key] for r in history for key in _CURVES if r[key] is not None]
    step = _spacing((max(*losses, 0) - min(*losses, 0)) or 1)
    low, high = math.floor(min(*losses, 0) / step), math.floor(max(*losses, 0) / step) + 1

    def x(epoch: int) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * (epoch - 0.5) / len(history):.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (loss / step - low) / (high - low):.1f}"

    parts = ['<title>Loss by epoch</title><rect width="640" height="360" fill="white"/>']
    for loss in (tick * step for tick in range(low, high + 1)):
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:.4g}</text>'
        )
    every = max(round(_spacing(len(history))), 1)
    for epoch in range(every, len(history) + 1, every):
        parts.append(f'<text x="{x(epoch)}" y="{_BOTTOM + 18}" text-anchor="middle">{epoch}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="350" text-anchor="middle">epoch</text>')
    for place, (key, (name, colour)) in enumerate(_CURVES.items()):
        if history[0][key] is None:
            continue
        points = [(x(record["epoch"]), y(record[key])) for record in history]
        line = " ".join(map(",".join, points))
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="2.5" fill="{colour}"/>' for a, b in points]
        parts.append(f'<text x="{_LEFT + 110 * place}" y="24" fill="{colour}">{name} loss</text>')
        if key == "validation_loss":
            a, b = points[best_of(history)["epoch"] - 1]
            parts.append(f'<circle cx="{a}" cy="{b}" r="7" fill="none" stroke="{colour}"/>')
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" '
        'font-size="13" fill="#374151">\n' + "\n".join(parts) + "\n</svg>\n"
    )
