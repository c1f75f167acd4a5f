"""Running a model now and its derivative later, as a framework's autograd does.

The run of a stage saves residuals, from which the stage that is its derivative goes on. That one is
a stage like any other, which gives every order.
"""

import functools
import secrets
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import helper

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import is_float
from ..builder.errors import Error, NotDifferentiableError
from ..builder.ir.tensor import Tensor
from ..export.cutting import Cuttable, Key, Piece, is_random
from ..export.drafts import scratch_folder
from ..export.emit.sites import nested_nodes
from ..export.model import assemble, stored_bytes
from ..export.write import write_model
from ..gradgen.analysis.dependence import unrelated
from ..gradgen.derivatives import grad
from .device import Place
from .mapping import LEAST_FILE
from .providers import Provider
from .session import Session

Positions = tuple[int, ...]

# Several sessions and the framework take turns, so idle threads must not hold on to the cores.
_OPTIONS = {"session.force_spinning_stop": True}
# Most seeds are stored as float32, which holds whole numbers up to this.
_SEEDS = 2**24


class Run(NamedTuple):
    """A session for a stage, with the names that it has for its values."""

    session: Session
    inputs: list[str]
    outputs: list[str]
    # For each residual that it takes, its position among those that have been saved.
    takes: dict[str, int]
    gives: list[str]
    # The keys of the residuals that had been saved, and then of those that it gives.
    saved: tuple[Key, ...]
    is_random: bool


def _cotangent(y: Tensor) -> tuple[Tensor, Tensor]:
    """A new input, and that in the shape of y. No size of the forward pass can be taken from it."""
    dims = [size if isinstance(size, int) else None for size in y.shape] if y.has_rank else None
    fed = P.Input(dtype=y.dtype, dims=dims)
    fed.graph = y.graph
    return fed, ops.assume_shape(fed, y.dims)


def _session(piece: Piece, place: Place, threads: int | None) -> Session:
    model, stored = piece.assembled
    for node in nested_nodes(model.graph.node):
        # The runtime would seed it by its position, which two sessions or two bodies may share.
        if node.op_type in P.RANDOM_OPERATORS and all(a.name != "seed" for a in node.attribute):
            seed = secrets.randbelow(_SEEDS)
            number = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(helper.make_attribute("seed", number))
    with scratch_folder() as folder:
        path = folder / "model.onnx"
        write_model(model, stored, path, external_data=stored_bytes(stored) >= LEAST_FILE)
        return Session(path, *place, threads=threads, session_options=_OPTIONS)


class Stage:
    """A function from inputs to outputs: a model, or a derivative of another stage.

    Args:
        inputs: Inputs and weights, for which each run is given arrays.
        parent: The stage that this one is a derivative of. Its inputs come first in `inputs`.
    """

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], parent: "Stage | None" = None
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._earlier: list[Tensor] = [*parent._earlier, *parent.outputs] if parent else []
        self._keys: dict[Hashable, Key] = parent._keys if parent else {}
        self.derivative = functools.cache(self._derivative)
        self.run = functools.cache(self._run)
        self._exported = functools.cache(self._export)

    def _derivative(self, given: Positions, wanted: Positions) -> tuple["Stage", Positions]:
        """The stage from the cotangents of the `given` outputs to gradients, and whose those are.

        They are those of the `wanted` inputs that any of these outputs is computed from.
        """
        ys = [self.outputs[i] for i in given]
        # A gradient of 0 and no gradient differ to an optimizer, and matter only for the model.
        unused = set() if self._earlier else set(unrelated(ys, self.inputs))
        reached = tuple(i for i in wanted if self.inputs[i] not in unused)
        fed, cotangents = zip(*map(_cotangent, ys), strict=True)
        gradients = grad(ys, [self.inputs[i] for i in reached], cotangents) if reached else []
        return Stage([*self.inputs, *fed], gradients, self), reached

    def _likely_derivative(self, wanted: Positions) -> "Stage":
        """That of all outputs which have one. A refusal waits until that derivative is needed."""

        def attempt(*given: int) -> "Stage | None":
            with suppress(Error):
                return self.derivative(given, wanted)[0] if given else None
            return None

        floats = [i for i, y in enumerate(self.outputs) if wanted and is_float(y.dtype)]
        return attempt(*floats) or attempt(*filter(attempt, floats)) or self

    def _export(self, provider: Provider) -> Cuttable:
        # With the earlier outputs in it, the file computes their values as the earlier files did.
        outputs = {f"onnxgrad.result{i}": y for i, y in enumerate(self._earlier + self.outputs)}
        return Cuttable(assemble(outputs, self.inputs, provider), len(self.inputs), self._keys)

    def _run(
        self, wanted: Positions, saved: tuple[Key, ...], place: Place, threads: int | None
    ) -> Run:
        """What computes the outputs, and the residuals for the gradients of the `wanted` inputs."""
        file = self._likely_derivative(wanted)._exported(place.provider)
        start, end = len(self._earlier), len(self._earlier) + len(self.outputs)
        positions = {key: position for position, key in enumerate(saved)}
        later = file.outputs[end:] if wanted else None
        piece = file.piece(len(self.inputs), file.outputs[start:end], later, positions)
        draws = [node.op_type for node in piece.assembled.model.graph.node if is_random(node)]
        if draws and self._earlier:
            raise NotDifferentiableError(
                f"the derivative needs the random numbers of a {draws[0]}, which cannot be kept "
                "from the forward pass. Draw them outside the model, and make them an input."
            )
        return Run(
            _session(piece, place, threads),
            piece.inputs,
            piece.outputs,
            {name: positions[key] for name, key in piece.takes.items()},
            list(piece.gives),
            (*saved, *piece.gives.values()),
            bool(draws),
        )
