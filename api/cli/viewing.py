"""The command that shows a model in Netron."""

import logging
import re
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from ..builder.errors import Error
from ..builder.reading import declared_model
from ..export.write import write_model
from .derivatives import Group
from .options import Model
from .terminal import progress, say

_LOOPBACK = "127.0.0.1"


def view(
    model: Model,
    port: Annotated[
        int, Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 0,
    browser: Annotated[bool, Option(help="Open the page in a web browser.")] = True,
    group: Group = False,
) -> None:
    """Show a model in Netron, served to this machine only."""
    import netron

    # Or Netron would set logging up itself, and print the path of the copy.
    logging.getLogger().addHandler(logging.NullHandler())
    # Netron serves every file in the model's folder, so it gets a folder with nothing else.
    with tempfile.TemporaryDirectory(prefix="onnxgrad-") as folder:
        copy = Path(folder, re.sub(r"[^\w-]", "_", model.stem[:60], flags=re.ASCII) + ".onnx")
        with progress(f"Reading {model}"):
            write_model(declared_model(model, with_data=True), {}, copy, group=group)
        try:
            host, port = netron.start(str(copy), (_LOOPBACK, port), browse=False)
        except OSError as error:
            raise Error(
                f"cannot serve on port {port}: {error.strerror}. Choose another --port."
            ) from None
        address = f"http://{host}:{port}"
        say(f"Showing {model} at {address}\nPress Ctrl-C to stop.")
        with suppress(KeyboardInterrupt):
            if browser:
                webbrowser.open(address)
            while netron.status():
                time.sleep(0.2)
        netron.stop()
