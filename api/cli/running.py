"""The commands that run a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Exit, Option

from ..builder.dtypes import Array
from ..runtime.check.check import check as check_orders
from ..runtime.check.report import CheckError
from ..runtime.session import Session
from .arrays import as_arrays, check_results_path, native, write_arrays
from .derivatives import warn_of_zeros
from .feeds import Inputs, read_feeds, slots_of
from .options import (
    Model,
    Of,
    Provider,
    ProviderName,
    StraightThrough,
    Wrt,
    read_graph,
    require_order,
)
from .selection import chosen_outputs, chosen_sources
from .terminal import complain, plain, progress, say, table


def show_arrays(arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        numbers = np.array2string(native(array), threshold=60, edgeitems=2, prefix="  ")
        say(f"{plain(name)}: {array.dtype} {list(array.shape)}\n  {numbers}")


def run(
    model: Model,
    inputs: Inputs = None,
    provider: Provider = ProviderName.auto,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="RESULTS",
            help="Save the outputs: .npz, .npy, .json, .pb or .safetensors.",
        ),
    ] = None,
) -> None:
    """Run a model, and print or save its outputs."""
    with progress(f"Loading {model}"):
        session = Session(model, provider.value)
    feeds = read_feeds(inputs or [], [session._slots[name] for name in session.input_names])
    if output is not None:
        check_results_path(output)
    with progress("Running"):
        arrays = as_arrays(session.run(feeds))
    if output is None:
        show_arrays(arrays)
    else:
        write_arrays(arrays, output)
        rows = [(name, f"{array.dtype} {list(array.shape)}") for name, array in arrays.items()]
        table(f"Ran on {session.provider} and wrote {output}", rows)


def check(
    model: Model,
    of: Of = None,
    wrt: Wrt = None,
    order: Annotated[int, Option("--order", metavar="N", help="Check up to this order.")] = 2,
    inputs: Inputs = None,
    provider: Provider = ProviderName.auto,
    straight_through: StraightThrough = False,
) -> None:
    """Compare the derivatives with finite differences.

    Without --inputs the feeds are random. The exit status is 1 if a derivative is wrong, or if
    the check cannot tell.
    """
    require_order(order)
    graph = read_graph(model, straight_through)
    ys, xs = chosen_outputs(graph, of), chosen_sources(graph, wrt)
    feeds = read_feeds(inputs, slots_of(graph)) if inputs else None
    warn_of_zeros(ys, xs)
    try:
        report = check_orders(list(ys.values()), list(xs.values()), feeds, order, provider.value)
    except CheckError as error:
        complain("check failed" if error.report.verdict == "wrong" else "no verdict", str(error))
        raise Exit(1) from None
    say(str(report))
