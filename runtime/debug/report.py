"""What og.debug found."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from .causes import Cause
from .layers import Layer

_MOST_GRADIENTS = 12
_BAR = 24


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _sizes(title: str, layers: Sequence[Layer]) -> list[str]:
    """A table whose bars show the norms on a logarithmic scale."""
    decades = [math.log10(layer.norm) for layer in layers if 0 < layer.norm < math.inf]
    low, high = min(decades, default=0), max(decades, default=0)
    rows = [(title, "norm", "largest", "zeros", "")]
    for name, norm, largest, zeros in layers:
        share = (math.log10(norm) - low) / max(high - low, 4) if 0 < norm < math.inf else -1
        bar = "#" * (1 + round(share * _BAR))
        rows.append((name, f"{norm:.1e}", f"{largest:.1e}", f"{zeros:.0%}", bar))
    return ["", *_table(rows)] if layers else []


@dataclass(frozen=True)
class DebugReport:
    """The result of `og.debug`. It prints, and is true if y and its gradient are finite."""

    finite: bool
    cause: Cause | None = None
    # If all is finite: the gradient at each layer's result, and with respect to each of x.
    layers: tuple[Layer, ...] = ()
    gradients: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.finite

    def __str__(self) -> str:
        if self.cause is not None:
            lines = [self.cause.summary, *_table([row for row in self.cause.details if row[1]]), ""]
            lines.append(textwrap.fill(f"What usually mends it: {self.cause.advice}", 100))
        elif not self.finite:
            lines = ["The result or its gradient is not finite."]
        else:
            lines = ["The result and its gradient are finite."]
            lines += _sizes("Gradient at the layer", self.layers)
            shown, half = self.gradients, _MOST_GRADIENTS // 2
            title = "Gradient with respect to"
            if len(shown) > _MOST_GRADIENTS:
                ranked = sorted(shown, key=lambda layer: -layer.norm)
                title += f" (the largest and smallest of {len(shown)})"
                shown = (*ranked[:half], *ranked[-half:])
            lines += [*_sizes(title, shown), ""]
        return "\n".join([*lines, *(textwrap.fill(note, 100) for note in self.notes)]).rstrip()

    __repr__ = __str__
