"""The command that shows a model in Netron.

Netron's own server hands out every file in the model's folder, and its page reports to Google
Analytics. This one serves the page and the model, and lets the page reach nothing else.
"""

import html
import re
import threading
import webbrowser
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..builder.errors import Error, ModelError
from ..builder.files.reading import read
from ..builder.files.structure import settle
from ..builder.files.text import declared_in, text_form
from ..export.emit.grouping import group_derivatives
from ..export.outline.drawing import outlined
from .derivatives import Group
from .options import Model
from .terminal import progress, say

_LOOPBACK = "127.0.0.1"
_MODEL_URL = "/data/model.onnx"
_ONLY_THIS_SERVER = "default-src 'self' 'unsafe-inline' data: blob:"
# Derivatives are mostly the same few operators, so colour tells the orders apart.
_ORDER_COLOURS = "".join(
    f'[id^="node-name-{prefix}"] .node-item-type:not(:hover) path {{ fill: {colour} !important }}'
    for prefix, colour in (
        ("grad", "#7b3fa0"),
        ("grad1/", "#1f66b5"),
        ("grad2/", "#b85c00"),
        ("optimizer", "#2b7a4b"),
    )
)


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, pages: dict[str, tuple[str, bytes]], *args: Any) -> None:
        self._pages = pages
        # Windows may list scripts as plain text, which browsers refuse to run as modules.
        self.extensions_map = {".js": "text/javascript"}
        super().__init__(*args, directory=str(files("netron")))

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        page = self._pages.get(self.path.partition("?")[0])
        # Another site can point its own name at this machine, and would then be let in.
        if self.headers.get("Host", "").partition(":")[0] not in (_LOOPBACK, "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif page is None:
            super().do_GET()
        else:
            content_type, content = page
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("Content-Security-Policy", _ONLY_THIS_SERVER)
            # With analytics off there is nothing to ask consent for.
            self.send_header("Set-Cookie", "consent=none; SameSite=Strict")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _front_page(title: str) -> bytes:
    # Netron keeps its analytics off in a build that has no version.
    settings = {"type": "Python", "version": "0.0.0", "file": _MODEL_URL, "name": title}
    tags = "".join(f'<meta name="{k}" content="{html.escape(v)}">' for k, v in settings.items())
    tags += f"<style>{_ORDER_COLOURS}</style>"
    page = files("netron").joinpath("index.html").read_text("utf-8")
    return re.sub(r'<meta name="version"[^>]*>', lambda _: tags, page).encode(errors="replace")


def _model_bytes(path: Path, flat: bool, group: bool) -> tuple[bytes, bool]:
    """What Netron is given, and whether it has boxes within boxes."""
    contents = read(path)
    if group:
        settle(contents.model.graph, contents.folder)
        group_derivatives(model := declared_in(path))
        return model.SerializeToString(), False
    if not flat:
        # A damaged file is worth a look too.
        with suppress(ModelError):
            settle(contents.model.graph, contents.folder)
            if (outline := outlined(declared_in(path))) is not None:
                return outline.SerializeToString(), True
    return declared_in(path).SerializeToString() if text_form(path) else path.read_bytes(), False


def view(
    model: Model,
    port: Annotated[
        int, Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 0,
    browser: Annotated[bool, Option(help="Open the page in a web browser.")] = True,
    flat: Annotated[bool, Option("--flat", help="Show all nodes at once, however many.")] = False,
    group: Group = False,
) -> None:
    """Show a model in Netron, served to this machine only.

    A large model opens as a few boxes: forward, backward and update. They hold the model's
    modules, and those hold the nodes.
    """
    with progress(f"Reading {model}"):
        data, is_nested = _model_bytes(model, flat, group)
    front = "text/html; charset=utf-8", _front_page(model.name)
    pages = {"/": front, "/index.html": front, _MODEL_URL: ("application/octet-stream", data)}
    try:
        server = ThreadingHTTPServer((_LOOPBACK, port), partial(_Handler, pages))
    except OSError as error:
        raise Error(
            f"cannot serve on port {port}: {error.strerror}. Choose another --port."
        ) from None
    address = f"http://{_LOOPBACK}:{server.server_port}"
    with server, suppress(KeyboardInterrupt):
        say(f"Showing {model} at {address}")
        if is_nested:
            say("Click the \u0192 of a box to open it. --flat shows all nodes at once.")
        say("Order 1 is blue, order 2 orange, higher orders purple. Press Ctrl-C to stop.")
        if browser:
            # A text browser would not return until it has been served.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        server.serve_forever()
