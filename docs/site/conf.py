"""The settings of `make docs`. The site is the Markdown pages as they are, and the docstrings."""

import re
import shutil
from pathlib import Path

project = html_title = "onnxgrad"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/site/*.rst"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_mock_imports = ["torch", "onnxscript", "onnx_ir"]
autodoc_default_options = {"members": True, "imported-members": True}
napoleon_use_ivar = True


def add_navigation(app, name, source):
    """Give the sidebar the README's own list of pages, with a group for each of its headings."""
    if name != root_doc:
        return
    for group in source[0].partition("## Documentation")[2].split("\n### ")[1:]:
        caption = group.partition("\n")[0]
        pages = re.findall(r"\]\(([\w/-]+)\.md\)", group)
        pages += ["docs/site/api"] if caption == "Reference" else []
        source[0] += "\n".join(
            ["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"]
        )


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
