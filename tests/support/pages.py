"""Running the snippets of a page of the docs."""

import re
import shlex
from pathlib import Path

from support.files import cli

ROOT = Path(__file__).parents[2]


def snippets(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_commands(block):
    """Run the lines of a shell block that call onnxgrad or Python. `view` waits for a person."""
    for line in block.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["python", "-c", program]:
                exec(program, {})
            case ["onnxgrad", command, *arguments] if command != "view":
                done = cli(command, *arguments)
                assert done.status == 0, (line, done)


def run_snippets(page):
    """Run them in order in the current folder, and return the variables that they leave."""
    namespace = {"__name__": "__main__"}
    for language, block in snippets(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        else:
            run_commands(block)
    return namespace
