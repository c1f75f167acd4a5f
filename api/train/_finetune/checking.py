"""Reading all the data once, so that a bad row is found before any training."""

import hashlib
from typing import Any

import numpy as np

from ...builder.dtypes import Array
from ...builder.errors import Error
from .._losses import IGNORED
from .._trainer import Trainer, progress_bar
from .fields import Field
from .loop import Split


def held_out(count: int, share: float, seed: int) -> tuple[Array, Array]:
    """The indices of the rows to train on, and of those to validate on."""
    if not 0 < share < 1 or count < 2:
        raise Error(
            f"cannot split {count} rows by --validation {share}, which would leave no rows to "
            "train on or none to validate on. Give a fraction between 0 and 1, such as 0.1, or "
            "other data."
        )
    order = np.random.default_rng([seed, 0]).permutation(count)
    size = min(max(round(count * share), 1), count - 1)
    return np.sort(order[size:]), np.sort(order[:size])


def checked_digest(
    split: Split, purpose: str, labels: Field | None, loss: str, size: int, shows_bar: bool
) -> str:
    """Make every batch, and return a digest of them all."""
    digest: Any = hashlib.sha256(split.indices.tobytes())
    counts_labels = labels is not None and labels.kind == "label"
    has_label, batches = not counts_labels, -(-len(split.indices) // size)
    with progress_bar(f"Checking the rows to {purpose}", batches, shows_bar, 0, False) as advance:
        for indices in split.groups(size):
            batch = split.batch(indices)
            for array in batch.values() if split.rows.is_repeatable else ():
                digest.update(
                    repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
                )
            if labels is not None and not has_label:
                own = batch[labels.name]
                # Nothing predicts the first token.
                has_label = bool(((own[:, 1:] if loss == "causal_lm" else own) != IGNORED).any())
            advance(None)
    if not has_label:
        raise Error(
            f"no label counts in the rows of {split.rows.name} to {purpose}: each is -100, or lies "
            "beyond the length at which texts are cut. Check the labels and --max-length."
        )
    return str(digest.hexdigest())


def require_causal(trainer: Trainer, split: Split, tokens: str, target: str) -> None:
    """Refuse a masked language model, which could copy each next token and would learn nothing."""
    batch = {name: array.copy() for name, array in split.batch(split.indices[:1]).items()}
    ids = batch[tokens]
    batch[target][:] = IGNORED
    batch[target][:, 1:2] = ids[:, 1:2]
    if "attention_mask" in batch:
        batch["attention_mask"][:] = 1
    same_start = batch | {tokens: np.broadcast_to(ids[:, :1], ids.shape).copy()}
    own, other = (float(trainer.evaluate(each)["loss"]) for each in (batch, same_start))
    if abs(own - other) > 1e-3 * max(own, 1):
        raise Error(
            "the model's prediction at a token depends on later tokens, so it cannot learn to "
            "predict those. For a masked language model, give `input_ids` with masks, and "
            "`labels`. If it is causal and only its rounding differs, add --loss causal-lm."
        )
