"""ONNX Runtime's session options, from Session's defaults and the user's wishes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ..builder.errors import DTypeError, Error, UnknownNameError, suggestion
from .providers import import_onnxruntime

# An onnxruntime.SessionOptions, or a mapping of its attributes and of dotted configuration keys.
SessionOptions: TypeAlias = Any


def check_threads(threads: int | None) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise Error(f"threads must be an int of 1 or more, or None, not {threads!r:.60}.")


def _from_mapping(wishes: Mapping[str, Any]) -> Any:
    kind = import_onnxruntime().SessionOptions
    attributes = [name for name, member in vars(kind).items() if isinstance(member, property)]
    options = kind()
    for key, value in wishes.items():
        if isinstance(key, str) and "." in key:
            options.add_session_config_entry(key, str(int(value) if type(value) is bool else value))
        elif key not in attributes:
            hint = suggestion(str(key), attributes)
            raise UnknownNameError(f"ONNX Runtime has no session option {key!r}. {hint}")
        else:
            try:
                setattr(options, key, value)
            except TypeError:
                raise DTypeError(
                    f"the session option {key!r} takes a {type(getattr(options, key)).__name__}, "
                    f"not {value!r:.60}."
                ) from None
    return options


@contextlib.contextmanager
def session_options(
    given: SessionOptions | None, defaults: Mapping[str, Any], threads: int | None
) -> Iterator[Any]:
    """A mapping is laid over the defaults. A SessionOptions replaces them, and stays as it is."""
    if given is None or isinstance(given, Mapping):
        options = _from_mapping({**defaults, **(given or {})})
    elif isinstance(given, import_onnxruntime().SessionOptions):
        options = given
    else:
        raise DTypeError(
            "session_options must be an onnxruntime.SessionOptions or a mapping such as "
            f"{{'enable_mem_pattern': False}}, not {given!r:.60}."
        )
    own_threads = options.intra_op_num_threads
    options.intra_op_num_threads = threads or own_threads
    try:
        yield options
    finally:
        options.intra_op_num_threads = own_threads
