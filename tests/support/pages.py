"""Running the snippets of a page of the docs."""

import re
import shlex
from pathlib import Path

from support.files import cli

ROOT = Path(__file__).parents[2]


def snippets(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    """The onnxgrad commands of a shell block. `view` waits for a person; test-view covers it."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["onnxgrad"] and words[1] != "view"]


def run_snippets(page):
    """Run them in order in the current folder, and return the variables that they leave."""
    namespace = {"__name__": "__main__"}
    for language, block in snippets(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        for arguments in commands(block) if language == "sh" else ():
            done = cli(*arguments)
            assert done.status == 0, (arguments, done)
    return namespace
