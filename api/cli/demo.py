"""The command that shows the whole path on a small graph."""

import shlex
import sys
from pathlib import Path
from shutil import which
from typing import Annotated

import numpy as np
from typer import Exit, Option

import onnxgrad as og

from .options import Provider, ProviderName
from .running import show_arrays
from .terminal import complain, say, type_of

_WEIGHTS = np.array([[0.5, -1.0, 0.25], [1.5, 0.75, -0.5]], np.float32)
_TOLERANCE = 1e-5


def _by_hand(x: np.ndarray) -> dict[str, np.ndarray]:
    y = np.tanh(x.astype(np.float64) @ _WEIGHTS)
    slope = 1 - y * y
    bend = -2 * y * slope * _WEIGHTS.sum(axis=0)
    return {"y": y, "dx": slope @ _WEIGHTS.T, "ddx": bend @ _WEIGHTS.T}


def demo(
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The file to write.")
    ] = Path("onnxgrad-demo.onnx"),
    provider: Provider = ProviderName.auto,
) -> None:
    """Build, differentiate twice, export, run and check a graph."""
    g = og.Graph()
    x = g.input("x", "float32", ["n", 2])
    y = og.tanh(x @ g.weight("w", _WEIGHTS))
    say(f"1. Built y = tanh(x @ w), where x is {type_of(x)} for any n.")

    dx = og.grad(y, x)
    ddx = og.grad(dx, x)
    og.save({"y": y, "dx": dx, "ddx": ddx}, output)
    say(f"2. Wrote {output}, with the outputs y, dx = grad(y, x) and ddx = grad(dx, x).")

    session = og.Session(output, provider.value)
    say(
        f"3. Ran that file on ONNX Runtime ({session.provider}) and compared with the closed forms."
    )
    batches = [np.linspace(-1, 1, 2 * n, dtype=np.float32).reshape(n, 2) for n in (2, 1000)]
    show_arrays(session.run({"x": batches[0]}))
    for batch in batches:
        results = session.run({"x": batch})
        error = max(np.abs(results[name] - value).max() for name, value in _by_hand(batch).items())
        say(f"Largest difference for n = {len(batch)}: {error:.1e}")
        if not error < _TOLERANCE:
            complain("check failed", "the results differ from the closed forms.")
            raise Exit(1)

    say("4. Checked both orders against finite differences.")
    try:
        say(str(og.check(y, x, order=2, provider=provider.value)))
    except og.CheckError as mismatch:
        complain("check failed", str(mismatch))
        raise Exit(1) from None

    # `make demo` runs in a virtual environment that the user's shell has not activated.
    command = ["onnxgrad"] if which("onnxgrad") else [sys.executable, "-m", "onnxgrad"]
    say(f"\nOpen the graph in Netron with:\n  {shlex.join([*command, 'view', str(output)])}")
