"""The names that a step file and a state use for their own tensors."""

import re

RATE = "learning_rate"
NEXT = "next/"
# Whether the next state is a new one, and for each of its tensors whether that would be finite.
ACCEPTED, FINITE = "step/accepted", "step/finite"

OPTIMIZER = "optimizer/"
STEP_COUNT, UPDATE_COUNT = OPTIMIZER + "steps", OPTIMIZER + "updates"
# With `accumulate`: the number of steps since the last update, and the sums of their gradients.
PENDING, GRADIENT = OPTIMIZER + "pending", OPTIMIZER + "gradient"
# For each mean in the loss: what those steps weigh together, and the count that weighs 1.
SHARES, UNITS = OPTIMIZER + "shares", OPTIMIZER + "units"

_COUNTER = re.compile(OPTIMIZER + "(steps|updates|pending|shares|units|count[12])")
_SUM = re.compile(OPTIMIZER + r"(gradient\d*|momentum|sum[12])/(.+)", re.DOTALL)


def weight_of_sum(name: str) -> str | None:
    """The weight for which the optimizer keeps this tensor, if it is such a sum."""
    found = _SUM.fullmatch(name)
    return found[2] if found else None


def is_weight(name: str) -> bool:
    """Whether this tensor of a state belongs to the model, and not to the optimizer."""
    return not (_COUNTER.fullmatch(name) or _SUM.fullmatch(name))


def is_unapplied(name: str) -> bool:
    """Whether this tensor of a state holds only what has accumulated since the last update."""
    return name in (PENDING, SHARES, UNITS) or (name.startswith(GRADIENT) and not is_weight(name))
