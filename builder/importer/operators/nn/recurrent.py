"""RNN, GRU and LSTM, as one scan for each direction.

Each operator defines only its cell, and its derivatives are those of the loop. The product with the
input weights is taken for all steps at once, before the loop. A sequence that is shorter than the
others keeps its state through the remaining steps, and gives zeros there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .... import ops
from ....errors import ShapeError
from ....ir.sizes import Dim
from ....ir.tensor import Tensor
from ...registry import importer
from .activations import named_activations

_Activation = Callable[[Tensor], Tensor]
# From the projected input of one step and the states before it, the states after it.
_Cell = Callable[..., list[Tensor]]
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass
class _Direction:
    """What one direction's cell is made of. Gates lie side by side along the last axis."""

    hidden: Dim
    # Ready to multiply the state from the right.
    recurrence: Tensor
    input_bias: Tensor | None
    recurrence_bias: Tensor | None
    activations: Sequence[_Activation]
    clip: float | None

    def gates(self, joined: Tensor, *widths: int) -> list[Tensor]:
        return ops.split_lengths(joined, [width * self.hidden for width in widths], -1)

    def activate(self, which: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else ops.clip(x, -self.clip, self.clip)
        return self.activations[which](clipped)

    @property
    def bias(self) -> Tensor | None:
        if self.input_bias is None or self.recurrence_bias is None:
            return None
        return self.input_bias + self.recurrence_bias


def _unrolled(
    cell: _Cell, projected: Tensor, states: list[Tensor], valid: Tensor | None, reverse: bool
) -> list[Tensor]:
    """The hidden state at every step, and then the last states."""

    def step(before: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        after = cell(current[0], *before)
        if valid is not None:
            after = [ops.where(current[1], *pair) for pair in zip(after, before, strict=True)]
        return after, after[0]

    if valid is None:
        last, y = ops.scan(step, states, [projected], reverse=reverse)
        return [y, *last]
    last, y = ops.scan(step, states, [projected, valid], reverse=reverse)
    # For a sequence of no steps ONNX Runtime gives zeros, not the initial state.
    has_steps = ops.any(valid, 0)
    return [ops.where(valid, y, 0), *(ops.where(has_steps, state, 0) for state in last)]


def _layer(
    make_cell: Callable[[_Direction, int], tuple[_Cell, Tensor | None]],
    gate_count: int,
    usual_activations: tuple[str, ...],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
) -> list[Tensor]:
    """`make_cell` gives a direction's cell, and the bias to add to its projected input."""
    if direction not in _IS_REVERSED:
        raise ShapeError(f"its direction is {direction!r}, not one of {list(_IS_REVERSED)}.")
    x, w, r, b, lengths = operands
    dtype, count = x.dtype, len(_IS_REVERSED[direction])
    x = ops.widened(ops.swapaxes(x, 0, 1) if layout else x)
    steps, batch, features = x.shape
    hidden = r.shape[-1] if hidden_size is None else hidden_size
    width = gate_count * hidden
    names = activations or usual_activations * count
    functions = named_activations(names, activation_alpha, activation_beta)
    valid = None
    if lengths is not None:
        valid = ops.iota(steps, 0, 3) < ops.reshape(lengths, [1, batch, 1])
        # The padding may hold anything, NaN included.
        x = ops.where(valid, x, 0)

    def own(weights: Tensor, index: int, *shape: Dim) -> Tensor:
        part = ops.narrow(ops.reshape(ops.widened(weights), [count, *shape]), 0, index, 1)
        return ops.reshape(part, shape)

    def start(state: Tensor | None, index: int) -> Tensor:
        if state is None:
            return ops.zeros([batch, hidden], x.dtype)
        return own(ops.swapaxes(state, 0, 1) if layout else state, index, batch, hidden)

    results = []
    for index, reverse in enumerate(_IS_REVERSED[direction]):
        first, second = (None, None) if b is None else ops.split(own(b, index, 2 * width), 2)
        chosen = functions[index * len(usual_activations) :]
        recurrence = own(r, index, width, hidden).T
        cell, bias = make_cell(_Direction(hidden, recurrence, first, second, chosen, clip), index)
        # One product for all steps is much faster than one in each.
        projected = x @ own(w, index, width, features).T
        projected = projected if bias is None else projected + bias
        states = [start(state, index) for state in initial]
        results.append(_unrolled(cell, projected, states, valid, reverse))
    ys, *finals = zip(*results, strict=True)
    y = ops.moveaxis(ops.stack(ys, 1), 2, 0) if layout else ops.stack(ys, 1)
    outputs = [y, *(ops.stack(states, 1 if layout else 0) for states in finals)]
    return [ops.astype(output, dtype) for output in outputs]


@importer("RNN")
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: _Direction, index: int) -> tuple[_Cell, Tensor | None]:
        return lambda projected, h: [d.activate(0, projected + h @ d.recurrence)], d.bias

    return _layer(make_cell, 1, ("Tanh",), (x, w, r, b, lengths), [initial_h], **attrs)


@importer("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: _Direction, index: int) -> tuple[_Cell, Tensor | None]:
        gate_weights, candidate_weights = d.gates(d.recurrence, 2, 1)

        def opened(gates: Tensor) -> list[Tensor]:
            return [d.activate(0, gate) for gate in d.gates(gates, 1, 1)]

        def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
            gates, candidate = d.gates(projected, 2, 1)
            if linear_before_reset:
                recurrent = h @ d.recurrence
                if d.recurrence_bias is not None:
                    recurrent = recurrent + d.recurrence_bias
                for_gates, for_candidate = d.gates(recurrent, 2, 1)
                update, reset = opened(gates + for_gates)
                candidate = d.activate(1, candidate + reset * for_candidate)
            else:
                update, reset = opened(gates + h @ gate_weights)
                candidate = d.activate(1, candidate + (reset * h) @ candidate_weights)
            return [update * h + (1 - update) * candidate]

        return cell, d.input_bias if linear_before_reset else d.bias

    return _layer(make_cell, 3, ("Sigmoid", "Tanh"), (x, w, r, b, lengths), [initial_h], **attrs)


@importer("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: _Direction, index: int) -> tuple[_Cell, Tensor | None]:
        peeps = None
        if peepholes is not None:
            peeps = ops.split(ops.reshape(ops.widened(peepholes)[index], [3 * d.hidden]), 3)

        def cell(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            # In ONNX's order: input, output, forget, candidate.
            parts = d.gates(projected + h @ d.recurrence, 1, 1, 1, 1)

            def gate(which: int, seen: Tensor) -> Tensor:
                part = parts[which]
                return d.activate(0, part if peeps is None else part + peeps[which] * seen)

            admit = gate(0, c)
            retain = 1 - admit if input_forget else gate(2, c)
            c = retain * c + admit * d.activate(1, parts[3])
            return [gate(1, c) * d.activations[2](c), c]

        return cell, d.bias

    usual = "Sigmoid", "Tanh", "Tanh"
    return _layer(make_cell, 4, usual, (x, w, r, b, lengths), [initial_h, initial_c], **attrs)
