"""Arguments and options that several commands share."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.importer.load import load
from ..builder.limits import MAX_ORDER
from .terminal import progress


class TargetName(StrEnum):
    portable = "portable"
    cpu = "cpu"
    cuda = "cuda"
    webgpu = "webgpu"


class ProviderName(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    webgpu = "webgpu"


Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
Output = Annotated[Path, Option("--output", "-o", metavar="OUT", help="The file to write.")]
Of = Annotated[
    list[str] | None,
    Option(
        "--of",
        metavar="Y",
        help="The value to differentiate, or a part such as 'y[0, 3]'. Default: the only float "
        "output.",
    ),
]
Wrt = Annotated[
    list[str] | None,
    Option(
        "--wrt",
        metavar="X",
        help="An input, weight or intermediate value, or a glob. Repeats. Default: float inputs.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=N,N", help="Fix the sizes of an input. Repeats."),
]
Target = Annotated[TargetName, Option("--target", help="Where the file is meant to run.")]
Provider = Annotated[ProviderName, Option("--provider", help="Where to run the model.")]
StraightThrough = Annotated[
    bool, Option("--straight-through", help="Pass derivatives through quantised activations.")
]


def require_order(order: int) -> None:
    if not 1 <= order <= MAX_ORDER:
        raise Error(f"--order {order} is outside the limits. Choose one from 1 to {MAX_ORDER}.")


def _parsed_shapes(arguments: list[str]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for argument in arguments:
        found = re.fullmatch(r"(.+)= *\[?((?: *[0-9]+ *[,x])* *[0-9]*) *]?", argument)
        if found is None:
            raise Error(
                f"cannot read --shape {argument!r}. Write the name of an input and its sizes in "
                "whole numbers, as in x=100,2."
            )
        shape = list(map(int, re.findall("[0-9]+", found[2])))
        if shapes.setdefault(found[1], shape) != shape:
            raise Error(f"--shape gives {found[1]!r} two shapes. Choose one.")
    return shapes


def read_graph(
    model: Path, straight_through: bool = False, shapes: list[str] | None = None
) -> Graph:
    with progress(f"Reading {model}"):
        return load(model, straight_through=straight_through, shapes=_parsed_shapes(shapes or []))
