"""Names that let a person find their way: `grad2/conv1/Mul` is order 2, from the node `conv1`."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx

from ...builder.files.conventions import CONSTANT_PREFIX
from ...builder.ir.node import Origin
from .steps import Step, Value


class UniqueNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, preferred_name: str) -> str:
        name = preferred_name
        while name in self._taken:
            self._repeats[preferred_name] += 1
            name = f"{preferred_name}_{self._repeats[preferred_name]}"
        self._taken.add(name)
        return name


def derivative_name(order: int | str, forward: str) -> str:
    # PyTorch starts its names with a slash.
    return f"grad{order}/{forward.removeprefix('/')}"


def name_steps(steps: Sequence[Step]) -> dict[Origin, str]:
    """Name every step, and return the name of the forward node behind each origin."""
    names = UniqueNames()
    # Of the steps that a forward node became, the last of its own kind stands for it.
    main: dict[Origin, Step] = {}
    for step in steps:
        origin = step.origin
        if origin.order == 0 and (
            step.op_type == origin.op or origin not in main or main[origin].op_type != origin.op
        ):
            main[origin] = step
    labels: dict[Origin, str] = {}
    for origin, step in sorted(main.items(), key=lambda item: not item[0].name):
        # A node that export writes as other operators, such as Acos in float64, keeps its title.
        title = origin.op if onnx.defs.has(origin.op) else step.op_type
        labels[origin] = step.name = names.claim(origin.name or title)
    for step in steps:
        origin = step.origin
        if origin not in labels:
            site = origin.forward or origin
            if site not in labels:
                labels[site] = site.name or names.claim(site.op)
            labels[origin] = labels[site]
        if not step.name:
            label = labels[origin]
            label = derivative_name(origin.order, label) if origin.order else label
            step.name = names.claim(f"{label}/{step.op_type}")
    return labels


def name_values(steps: Sequence[Step], constants: Iterable[Value], taken: Iterable[str]) -> None:
    """Name the values that have no name yet. Forward values keep theirs where they are free."""
    names = UniqueNames(taken)
    for step in steps:
        for value in step.outputs:
            if (
                value is not None
                and not value.name
                and value.preferred_name
                and value.preferred_name not in names
            ):
                value.name = names.claim(value.preferred_name)
    for step in steps:
        for value in step.outputs:
            if value is not None and not value.name:
                value.name = names.claim(step.name + ":0")
        if step.attrs:
            for block in step.blocks():
                for position, value in enumerate(block.inputs):
                    role = ("step", "go_on", "state")[min(position, 2)]
                    value.name = names.claim(f"{step.name}/{role}")
    for value in constants:
        assert value.storage is not None
        array = value.storage.array()
        is_short = array.size <= 6 and array.ndim < 2 and array.dtype.kind in "fiub"
        shown = ",".join(map(str, array.flat)) if is_short else "x".join(map(str, array.shape))
        shown = f"[{shown}]" if is_short and array.ndim else shown
        value.name = names.claim(f"{CONSTANT_PREFIX}{shown}")
