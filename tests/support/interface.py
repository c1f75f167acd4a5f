"""The public interface as text. Run this file to record it for a release."""

import inspect
import types

import typer.main

import onnxgrad as og
from onnxgrad.cli import app

PRIVATE = {"Tensor.has_rank", "Size.atom"}


def public_objects():
    found = {}
    for name in og.__all__:
        value = getattr(og, name)
        if isinstance(value, types.ModuleType):
            found |= {f"{name}.{inner}": getattr(value, inner) for inner in value.__all__}
        else:
            found[name] = value
    return found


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
        elif not issubclass(value, Exception):
            # Users get these from the library, and never make one.
            is_made = value not in (
                og.Tensor,
                og.Size,
                og.DeviceArray,
                og.Report,
                og.train.SavedStep,
            )
            for member, attribute in vars(value).items():
                is_public = member[0] != "_" or (member == "__init__" and is_made)
                if not is_public or f"{name}.{member}" in PRIVATE:
                    continue
                if inspect.isfunction(attribute):
                    yield from _parameters(f"{name}.{member}", attribute)
                elif isinstance(attribute, property):
                    yield f"{name}.{member}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"onnxgrad {name} {flag}" for option in command.params for flag in option.opts)


if __name__ == "__main__":
    print(*sorted(promises()), sep="\n")
