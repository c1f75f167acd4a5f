"""The derivatives that a check runs: each order, in its own dtypes and in float64.

Each order is a JVP and a gradient of the gradient below it, so finite differences are only ever of
first order. It is built on the model and on the model's float64 copy, the *twin*. Directions,
cotangents and the shift of `x` are inputs, so one export serves every step and every point. Since
`x` is moved by adding a shift, it may be a weight or an intermediate value too.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...builder import primitives as P
from ...builder.dtypes import FLOAT64, Array, DType
from ...builder.errors import Error
from ...builder.ir.tensor import Tensor, graph_of
from ...builder.ir.walk import ancestors
from ...builder.substitution import check_replaceable
from ...gradgen.derivatives import grad, jvp
from ..providers import Provider
from .made_up_feeds import Feeds
from .programs import PREFIX, Program, Weights
from .progress import Progress
from .rounding import Noise, with_rounding
from .twin import Twin


class Order(NamedTuple):
    """Each list holds the results of forward mode, then those of reverse mode."""

    own: list[Tensor]
    twin: list[Tensor]
    # Where reverse mode starts. The next order differentiates the results from there on.
    split: int
    cotangents: list[Tensor]


def random_draws(ys: Sequence[Tensor]) -> list[Tensor]:
    """Random numbers are drawn once and then fed, so that every run sees the same function."""
    return [
        output
        for node in ancestors(ys)
        if node.op is P.Onnx and node.attrs["form"].is_random and not node.attrs["form"].obstacle
        for output in node.outputs
    ]


def _titles(tensors: Sequence[Tensor], role: str) -> list[str]:
    places = [f"{role}[{i}]" for i in range(len(tensors))] if len(tensors) > 1 else [role]
    return [repr(t.name) if t.name else place for t, place in zip(tensors, places, strict=True)]


class Orders:
    """The derivatives of `ys` with respect to `xs`, built and exported as they are asked for.

    Order k differentiates the gradients of order k - 1, along `tangents` and from new cotangents.
    The float64 copy takes each x with its entry of `shifts` added.
    """

    def __init__(
        self, ys: list[Tensor], xs: list[Tensor], provider: Provider, progress: Progress
    ) -> None:
        self.ys, self.xs, self._provider, self.progress = ys, xs, provider, progress
        self.draws = random_draws(ys)
        # How messages call them.
        self.y_names, self.x_names = _titles(ys, "y"), _titles(xs, "x")
        graph = graph_of([*ys, *xs], "a check")
        self.declared = graph.inputs if graph else {}
        self.inputs: list[Tensor] = []
        self._probes: list[Tensor] = []
        self.shifts = [self._probe(FLOAT64, x.dims) for x in xs]
        self.tangents = [self._probe(x.dtype, x.dims) for x in xs]
        # Those of the twin, which may span more decades than a narrow dtype holds.
        self.wide_tangents = [self._probe(FLOAT64, x.dims) for x in xs]
        self.patience = self._probe(FLOAT64, (2,))
        self._noise = self._probe(FLOAT64, (len(Noise()),))
        self._weights = Weights()
        shifts = dict(zip(xs, self.shifts, strict=True))
        self.twin = Twin(ys, shifts, self._weights, self.patience, self.draws)
        # Two exports may round a float32 value differently, which would pass for a fault. So the
        # twin is fed those that it shares with the model, as it is the random numbers.
        self.held = self.draws
        with suppress(Error):
            check_replaceable(self.twin.borrowed, ancestors(ys), "be fed")
            if not self.twin.may_be_random:
                self.held = list(dict.fromkeys([*self.draws, *self.twin.borrowed]))
        self._orders = [Order(ys, self.twin.outputs, 0, [])]
        self._programs: dict[tuple[str, int], Program] = {}

    def _probe(self, dtype: DType, dims: Any) -> Tensor:
        # Not `Graph.input`: a check leaves the user's Graph as it was.
        probe = P.Input(dtype=dtype, dims=dims)
        probe.name = f"{PREFIX}input{len(self._probes)}"
        self._probes.append(probe)
        return probe

    def __getitem__(self, order: int) -> Order:
        while len(self._orders) <= order:
            self.progress.show("differentiating")
            last = self._orders[-1]
            own, twin = last.own[last.split :], last.twin[last.split :]
            cotangents = [self._probe(each.dtype, each.dims) for each in own]
            wide = list(map(self.twin.converted, cotangents))
            self._orders.append(
                Order(
                    _both_modes(own, self.xs, self.tangents, cotangents),
                    _both_modes(twin, self.shifts, self.wide_tangents, wide),
                    len(own),
                    cotangents,
                )
            )
        return self._orders[order]

    def _exported(
        self, outputs: Sequence[Tensor], weights: Weights | None, fed: Sequence[Tensor]
    ) -> Program:
        self.progress.show("loading")
        inputs = None
        if fed:
            read = {node.outputs[0] for node in ancestors(outputs)}
            inputs = [*self.inputs, *fed, *(t for t in self._probes if t in read)]
        return Program(outputs, self._provider, inputs, weights)

    def forward(self) -> Program:
        """The model that gives the ys, the xs and `held`. It also finds `inputs`."""
        self.progress.show("loading")
        program = Program([*self.ys, *self.xs, *self.held], self._provider)
        self.inputs = [self.declared[name] for name in program.input_names]
        return program

    def own(self, order: int) -> Program:
        """An order as a user would export it. Drop it before `run_twin`: it holds its weights."""
        self._weights.release()
        for key in [key for key in self._programs if key[1] < order - 1]:
            del self._programs[key]
        return self._exported(self[order].own, None, self.draws)

    def _run(
        self, kind: str, order: int, build: Callable[[], Sequence[Tensor]], feeds: Feeds
    ) -> list[Array]:
        if (kind, order) not in self._programs:
            fed = self.draws if kind == "rounding" else self.held
            self._programs[kind, order] = self._exported(build(), self._weights, fed)
        self.progress.show(kind, is_run=True)
        return self._programs[kind, order](feeds)

    def run_twin(self, order: int, feeds: Feeds) -> list[Array]:
        """Both modes of an order above 0, in float64."""
        return self._run("both modes", order, lambda: self[order].twin, feeds)

    def run_function(self, order: int, feeds: Feeds) -> list[Array]:
        """Only what the next order differentiates, in float64."""
        built = self[order]
        return self._run("finite differences", order, lambda: built.twin[built.split :], feeds)

    def run_rounded(self, order: int, feeds: Feeds, noise: Noise) -> list[Array]:
        """The model's own derivatives in float64, with errors at every step."""

        def build() -> list[Tensor]:
            cotangents = (each for built in self._orders for each in built.cotangents)
            sources: dict[Tensor, Tensor | None] = dict.fromkeys([*self.tangents, *cotangents])
            sources.update(zip(self.xs, self.shifts, strict=True))
            own, weights = self[order].own, self._weights
            return with_rounding(own, sources, weights, self.patience, self.draws, self._noise)

        fed = {**feeds, str(self._noise.name): np.array(noise, np.float64)}
        return self._run("rounding", order, build, fed)


def _both_modes(
    ys: list[Tensor], xs: list[Tensor], tangents: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor]:
    return [*jvp(ys, xs, tangents), *grad(ys, xs, cotangents)]
