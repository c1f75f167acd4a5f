"""The public interface as text. Run this file to record it for a release."""

import inspect
import types

import typer.main

import onnxgrad as og
from onnxgrad.cli import app


def public_objects():
    found = {name: value for name, value in vars(og).items() if not name.startswith("_")}
    found = {n: value for n, value in found.items() if not isinstance(value, types.ModuleType)}
    return found | {f"train.{name}": getattr(og.train, name) for name in og.train.__all__}


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}{place})"


def promises():
    """One line for each name, parameter and flag that a program may rely on."""
    for name, value in public_objects().items():
        yield name
        if not isinstance(value, type):
            yield from _parameters(name, value)
        elif value is not og.Tensor and not issubclass(value, Exception):
            for member, attribute in vars(value).items():
                if inspect.isfunction(attribute) and (member == "__init__" or member[0] != "_"):
                    yield from _parameters(f"{name}.{member}", attribute)
                elif isinstance(attribute, property) and member[0] != "_":
                    yield f"{name}.{member}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"onnxgrad {name} {flag}" for option in command.params for flag in option.opts)


if __name__ == "__main__":
    print(*sorted(promises()), sep="\n")
