"""From options, as the commands and `finetune` take them, to an optimizer and to adapters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..builder.errors import Error
from ._lora.adapters import LoRA
from ._optimizers import SGD, Adam, AdamW, Optimizer

_OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def chosen_optimizer(optimizer: str | Optimizer, **given: Any) -> Optimizer:
    """The optimizer with those of its settings changed that are not None."""
    if not isinstance(optimizer, Optimizer):
        if str(optimizer).lower() not in _OPTIMIZERS:
            raise Error(f"there is no optimizer {optimizer!r:.60}. Choose sgd, adam or adamw.")
        optimizer = _OPTIMIZERS[optimizer.lower()]()
    settings = {key: value for key, value in given.items() if value is not None}
    for key in settings:
        if not hasattr(optimizer, key):
            name = type(optimizer).__name__.lower()
            raise Error(f"{name} has no --{key}. Leave it out, or choose another --optimizer.")
    return replace(optimizer, **settings)


def chosen_adapters(targets: str | Sequence[str] | None, seed: int = 0, **given: Any) -> list[LoRA]:
    settings = {key: value for key, value in given.items() if value is not None}
    if settings and not targets:
        option = next(iter(settings)).replace("dropout", "lora-dropout")
        raise Error(
            f"--{option} belongs to --lora, which is not given. Add --lora MODULE, or leave out "
            f"--{option}."
        )
    return [LoRA(targets, seed=seed, **settings)] if targets else []
