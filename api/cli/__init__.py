"""The command line. Exit status: 0 success, 1 a check failed, 2 bad input."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..builder.errors import Error
from ..builder.files.in_use import protecting_reads
from . import (
    casadi,
    debugging,
    demo,
    derivatives,
    explaining,
    finetuning,
    inspection,
    running,
    train,
    viewing,
)
from .terminal import complain, say, warn

app = typer.Typer(
    help="Differentiate ONNX graphs to any order, and write the result as plain ONNX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _command in (
    derivatives.grad,
    derivatives.jvp,
    derivatives.hvp,
    derivatives.jacobian,
    derivatives.hessian,
    derivatives.laplacian,
    explaining.explain,
    casadi.casadi,
    finetuning.train,
    train.train_step,
    running.run,
    running.check,
    debugging.debug,
    inspection.inspect,
    viewing.view,
    demo.demo,
):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"onnxgrad {version('onnxgrad')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    warn(str(message))


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "memory ran out. Free some, or use smaller inputs, a lower order or --chunk-size."
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space."
    return (
        f"onnxgrad failed unexpectedly ({type(error).__name__}: {error}). If the model is sound, "
        "please report this; ONNXGRAD_DEBUG=1 shows where it happened."
    )


def main(args: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Leaving by an exception lets a write clear its drafts away.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings(), protecting_reads():
            warnings.showwarning = _show_warning
            app(args, prog_name="onnxgrad")
    except Exception as error:
        if os.environ.get("ONNXGRAD_DEBUG"):
            raise
        complain("error", _describe(error))
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, before)
