"""What a step does with its gradients: average, clip, update, and keep only a finite result.

All of it is built into the graph. A step whose loss or next state is not finite returns the old
state. Testing every new number would cost as much as the update, so the step first bounds the
change by norms. An If takes the branch with the tests only where that bound is too large, or the
loss or the reported norm is not finite.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..builder import ops
from ..builder import primitives as P
from ..builder.dtypes import BOOL, FLOAT32, FLOAT64, is_float
from ..builder.errors import DTypeError, Error
from ..builder.ir.node import Origin, originating
from ..builder.ir.tensor import Tensor
from ._accumulation import Gradients, accumulated
from ._files import Settings
from ._names import (
    ACCEPTED,
    FINITE,
    NEXT,
    OPTIMIZER,
    PENDING,
    SHARES,
    STEP_COUNT,
    UNITS,
    UPDATE_COUNT,
)
from ._optimizers import HARMLESS, Adam, Named, Optimizer, check_count, check_range, joint_norm
from ._state import State


def _choose(
    state: State, condition: Tensor, then: Callable[[], Named], otherwise: Named
) -> dict[str, Tensor]:
    """The next state from one of two sets of changes. Only the chosen one is computed."""

    def whole(changes: Named) -> list[Tensor]:
        return [changes.get(name, old) for name, old in state.inputs.items()]

    outputs = P.branch(condition, lambda: whole(then()), lambda: whole(otherwise))
    return dict(zip(state.inputs, outputs, strict=True))


def _is_finite(x: Tensor) -> Tensor:
    # Not by way of Abs, which MNN gives as 0 for NaN.
    return ops.all((-math.inf < x) & (x < math.inf)) if is_float(x.dtype) else ops.constant(True)


@dataclass(frozen=True)
class Update:
    """The arguments are those of `save_step`."""

    optimizer: Optimizer
    clip_norm: float | None
    accumulate: int
    warmup_steps: int
    total_steps: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise DTypeError(
                f"optimizer must be an SGD, an Adam or an AdamW, not {self.optimizer!r:.60}. Pass "
                "one, as in og.train.Adam(1e-3)."
            )
        if self.clip_norm is not None:
            check_range("clip_norm", self.clip_norm)
            if not self.clip_norm:
                raise Error(
                    "a clip_norm of 0 would stop all training. For no clipping, leave it out."
                )
        check_count("accumulate", self.accumulate, 1)
        check_count("warmup_steps", self.warmup_steps, 0)
        if self.total_steps is not None:
            check_count("total_steps", self.total_steps, self.warmup_steps + 1)

    @property
    def settings(self) -> Settings:
        beta2 = float(self.optimizer.betas[1]) if isinstance(self.optimizer, Adam) else 0.0
        return Settings(int(self.accumulate), bool(self.warmup_steps or self.total_steps), beta2)

    def _scheduled(self, rate: Tensor, updates: Tensor) -> Tensor:
        """The rate after `updates`, as transformers' get_cosine_schedule_with_warmup has it."""
        updates, warmup = ops.astype(updates, rate.dtype), int(self.warmup_steps)
        if warmup:
            rate = rate * ops.minimum(updates / warmup, 1)
        if self.total_steps is not None:
            progress = ops.clip((updates - warmup) / int(self.total_steps - warmup), 0, 1)
            rate = rate * (1 + ops.cos(progress * math.pi)) / 2
        return rate

    def _updated(self, state: State, gradients: Named, norm: Tensor, rate: Tensor) -> Named:
        """The weights and the optimizer's sums after an update."""
        sums = {UPDATE_COUNT: state.inputs[UPDATE_COUNT] + 1}

        def accumulate(slot: str, decay: float, term: Tensor) -> Tensor:
            sums[OPTIMIZER + slot] = state.slot(OPTIMIZER + slot, term) * decay + term
            return sums[OPTIMIZER + slot]

        if self.clip_norm is not None:
            scale = ops.minimum(self.clip_norm / (norm + 1e-6), 1)
            gradients = {name: g * ops.astype(scale, g.dtype) for name, g in gradients.items()}
        weights = {name: state.inputs[name] for name in gradients}
        return {**self.optimizer._update(weights, gradients, rate, accumulate), **sums}

    def apply(
        self,
        state: State,
        loss: Tensor,
        terms: Sequence[Gradients],
        statistics: Named,
        rate: Tensor,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns what the step reports of the gradients, and the next state with its flags."""
        listed = [name for name in state.inputs if any(name in term.by_weight for term in terms)]
        widest = FLOAT64 if any(state.inputs[n].dtype == FLOAT64 for n in listed) else FLOAT32
        # ONNX Runtime works from the last node. With the gradients taken in the order of the
        # layers, it frees each layer's values as the backward pass leaves it.
        terms = [
            Gradients(dict(sorted(found.items(), key=lambda pair: -pair[1].node.serial)), count)
            for found, count in terms
        ]
        with originating(Origin(type(self.optimizer).__name__, "optimizer")):
            zero = ops.constant(0)
            always = {**statistics, STEP_COUNT: state.slot(STEP_COUNT, zero) + 1}
            rate = self._scheduled(ops.astype(rate, widest), state.slot(UPDATE_COUNT, zero))
            gradients: Mapping[str, Tensor] = terms[0].by_weight
            held: dict[str, Tensor] = {}
            if self.accumulate > 1:
                pending = state.slot(PENDING, zero) + 1
                gradients, held = accumulated(state, terms, widest)
                held[PENDING] = pending
            norm = joint_norm(gradients.values(), widest, is_exact=self.clip_norm is not None)
            reported = {} if self.clip_norm is None else {"gradient_norm": norm}

            def updated() -> Named:
                return {**always, **self._updated(state, gradients, norm, rate)}

            def advanced() -> Named:
                if not held:
                    return updated()
                is_due = held[PENDING] >= int(self.accumulate)
                return _choose(
                    state,
                    is_due,
                    lambda: {**updated(), **{n: ops.zeros_like(state.inputs[n]) for n in held}},
                    always | held,
                )

            # This first update only declares the optimizer's sums.
            updated()
            state.list_sums_in_order_of(listed)

            def norm_of(slot: str) -> Tensor:
                prefix = slot and f"{OPTIMIZER}{slot}/"
                return joint_norm((state.inputs[prefix + name] for name in gradients), widest)

            change = self.optimizer._largest_change(norm, ops.abs(rate), norm_of)
            if small := [*statistics.values(), *(held[n] for n in (SHARES, UNITS) if held)]:
                change = change + joint_norm(small, widest)

            is_sound = functools.reduce(P.And, map(_is_finite, (loss, *reported.values())))

            def unchecked() -> list[Tensor]:
                new = {**state.inputs, **advanced()}
                return [ops.ones([len(new)], BOOL), *new.values()]

            def checked() -> list[Tensor]:
                # Also between updates, or a sum that no update can use would stop the run for good.
                tried = {**held, **updated()}
                finite = ops.stack([_is_finite(tried[name]) for name in state.inputs])
                new, accepted = advanced() if held else tried, ops.all(finite) & is_sound
                return [finite, *(ops.where(accepted, new[n], x) for n, x in state.inputs.items())]

            # Looking at every new number would cost as much as the update. A bound nearly always
            # shows that all are finite. It is one If, since tract takes no second beside it.
            finite, *outputs = P.branch((change < HARMLESS) & is_sound, unchecked, checked)
            accepted, carried = (
                ops.all(finite) & is_sound,
                dict(zip(state.inputs, outputs, strict=True)),
            )
            # As numbers, so that a driver can compare and log all outputs alike.
            flags = {ACCEPTED: ops.astype(accepted, FLOAT32), FINITE: ops.astype(finite, FLOAT32)}
        return reported, {NEXT + name: tensor for name, tensor in carried.items()} | flags
