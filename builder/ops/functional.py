"""cond, while_loop and scan: control flow from the user's functions, on nested structures.

The functions are traced into the bodies of If and Loop. A state may start as a Python number, whose
dtype shows only once a step has been traced: in `scan(lambda s, x: (s + x, s), 0, xs)` the 0 must
take the dtype of `xs`. The loop is then traced again from the converted start, so a function may be
called more than once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as P
from ..dtypes import FLOAT64, is_float
from ..errors import DTypeError, ShapeError
from ..ir import sizes
from ..ir.sizes import Dim
from ..ir.tensor import Tensor
from ..ir.trees import entries_for, flat, map_leaves, with_leaves
from .control import UNLIMITED, as_condition, general_loop
from .gather import take
from .operands import Operand, as_size, as_tensor, common, constant, distinct
from .shaping import flip, reshape
from .weak import as_weak, has_float_dtype, is_weak, paired, weakly_typed, widest

_in_one_dtype = weakly_typed(distinct(common))
_row = weakly_typed(take)


def _is_typed(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_weak(value)


@distinct
def cond(
    pred: Operand, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """Compute `true_fn(*operands)` if `pred` holds at run time, and else `false_fn(*operands)`.

    Only the chosen branch runs. Both functions may use any Tensor from outside.

    Args:
        pred: A bool Tensor with one element.
        true_fn: Returns Tensors or numbers, nested in any lists, tuples and dicts.
        false_fn: Returns the same structure, with the same dtypes.
        operands: The arguments of both functions.

    Returns:
        Tensors in the structure that `true_fn` returns.

    Example:
        >>> x = og.Graph().input("x", "float32", [])
        >>> float(og.Session({"y": og.cond(x > 0, og.sqrt, og.negative, x)}).run({"x": -4})["y"])
        4.0
    """
    condition, returned = as_condition(pred, "cond"), []

    def start_of(function: Callable[..., Any]) -> int:
        def run() -> tuple[()]:
            returned.append(function(*operands))
            return ()

        return P.trace(run).start

    starts = start_of(true_fn), start_of(false_fn)
    otherwise = entries_for(returned[0], returned[1], "the result of false_fn")
    given = zip(flat(returned[0]), otherwise, strict=True)
    pairs = [pair if all(map(_is_typed, pair)) else _in_one_dtype(*pair) for pair in given]
    if not pairs:
        raise DTypeError(
            "the functions of cond must return at least one Tensor. Return the values that the "
            "branches compute."
        )
    weak = [i for i, pair in enumerate(pairs) if all(map(is_weak, pair))]
    sides = zip(*pairs, *(widest(pairs[i]) for i in weak), strict=True)
    bodies = tuple(P.Body(start, (), side) for start, side in zip(starts, sides, strict=True))
    captures = dict.fromkeys(bodies[0].captures + bodies[1].captures)
    outputs = P.If.bind((condition, *captures), {"branches": bodies})
    paired([outputs[i] for i in weak], outputs[len(pairs) :])
    return with_leaves(returned[0], outputs)


class _Retyped(Exception):
    """A step has shown that some of the state must start in another dtype."""


class _Loop:
    """A loop whose state may start as Python numbers, which take the dtypes that the step gives.

    Args:
        init: The first state.
        advance: Maps the index and a state to the next state and the step's rows.
        goes_on: Maps a state to the condition for another step.
    """

    def __init__(
        self,
        init: Any,
        advance: Callable[[Tensor, Any], tuple[Any, Any]],
        goes_on: Callable[[Any], Tensor],
    ) -> None:
        self._init, self._advance, self._goes_on = init, advance, goes_on
        self._starts = flat(init)
        # What the last step that was traced has returned.
        self._returned: list[Any] = []
        self._rows: Any = None

    def run(self, limit: Operand) -> tuple[Any, Any]:
        """The last state and the stacked rows."""
        results = self._settled(limit, is_wide=False)
        if any(map(has_float_dtype, self._returned)) or not any(map(is_weak, self._returned)):
            return results
        self._starts = widest(list(map(as_weak, self._starts)))
        return paired(results, self._settled(limit, is_wide=True))

    def _settled(self, limit: Operand, is_wide: bool) -> tuple[Any, Any]:
        while True:
            initial = list(map(as_weak, self._starts))
            go = self._goes_on(with_leaves(self._init, initial))
            try:
                final, stacked = general_loop(
                    limit, go, initial, lambda *args: self._step(is_wide, *args)
                )
            except _Retyped:
                continue
            return with_leaves(self._init, final), with_leaves(self._rows, stacked)

    def _step(self, is_wide: bool, index: Tensor, *state: Tensor) -> list[Tensor]:
        for start, own in zip(self._starts, state, strict=True):
            if own.node.op is P.Placeholder and is_weak(as_weak(start)):
                own.wide = P.Cast(own, dtype=FLOAT64)
        returned, rows = self._advance(index, with_leaves(self._init, state))
        given = entries_for(self._init, returned, "the state that a step returns")
        self._rows = map_leaves(as_weak, rows)
        self._returned = [*map(as_weak, given), *flat(self._rows)]
        is_wide = is_wide or any(t.dtype == FLOAT64 for t in self._returned)
        before = self._starts
        self._starts = [
            _start(*pair, is_wide) for pair in zip(before, self._returned, strict=False)
        ]
        if any(old is not new for old, new in zip(before, self._starts, strict=True)):
            raise _Retyped
        after = [as_tensor(new, old.dtype) for new, old in zip(given, state, strict=True)]
        go = self._goes_on(with_leaves(self._init, after))
        return [go, *after, *flat(widest(self._rows) if is_wide else self._rows)]


def _start(start: Any, after: Tensor, is_wide: bool) -> Any:
    """One part of the first state, in the dtype that it needs if a step makes it `after`."""
    if type(start) is not int and not is_weak(as_weak(start)):
        return start
    if type(start) is int and is_weak(after):
        return float(start)
    dtype = FLOAT64 if is_wide and is_weak(after) else after.dtype
    is_kept = dtype == as_weak(start).dtype or not (type(start) is int or is_float(dtype))
    return start if is_kept else as_tensor(start, dtype)


@distinct
def while_loop(
    cond_fn: Callable[[Any], Operand],
    body_fn: Callable[[Any], Any],
    init: Any,
    max_steps: Dim | Tensor | None = None,
) -> Any:
    """Apply `body_fn` to the state while `cond_fn(state)` holds, and return the last state.

    Both functions may use any Tensor from outside.

    Args:
        cond_fn: Maps a state to a bool Tensor with one element.
        body_fn: Maps a state to the next one, of the same structure and dtypes.
        init: The first state: Tensors or numbers, nested in any lists, tuples and dicts.
        max_steps: Stop after this many steps, whatever the condition.

    Returns:
        Tensors in the structure of `init`.

    Example:
        >>> x = og.Graph().input("x", "float32", [])
        >>> y = og.while_loop(lambda s: s < 10, lambda s: s * 2, x)
        >>> float(og.Session({"dx": og.grad(y, x)}).run({"x": 3})["dx"])
        4.0
    """
    if not flat(init):
        raise DTypeError(
            "while_loop needs a state of at least one Tensor. Pass the values that change in each "
            "step as init."
        )
    loop = _Loop(
        init,
        lambda index, state: (body_fn(state), None),
        lambda state: as_condition(cond_fn(state), "while_loop"),
    )
    return loop.run(UNLIMITED if max_steps is None else max_steps)[0]


@distinct
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Dim | Tensor | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `state, y = fn(state, x)` for each x along the first axis of `xs`.

    The state, x and y are each None, or Tensors nested in any lists, tuples and dicts.

    Args:
        fn: Maps a state and an x to the next state and a y. It may use any Tensor from outside.
        init: The first state. It may hold Python numbers.
        xs: Tensors with one length along their first axes.
        length: The number of steps, if there is no `xs`.
        reverse: Go from the last x to the first. Each y stays at the position of its x.

    Returns:
        The last state, and the values of y stacked along a new first axis.

    Example:
        >>> xs = og.Graph().input("xs", "float32", ["t"])
        >>> total, before = og.scan(lambda s, x: (s + x, s), 0.0, xs)
        >>> og.Session({"before": before}).run({"xs": [1, 2, 3]})["before"].tolist()
        [0.0, 1.0, 3.0]
    """
    sequences: Sequence[Tensor] = list(map(as_weak, flat(xs)))
    if any(sequence.ndim == 0 for sequence in sequences) or (not sequences and length is None):
        raise ShapeError(
            "scan needs xs with a first axis to run over, or a length. Pass xs=... or length=...."
        )
    count = as_size(sequences[0].shape[0] if length is None else length)
    for sequence in sequences:
        count = sizes.agree(count, sequence.shape[0], "the lengths in scan")
    # Reshaping fails at run time if dynamic lengths turn out to differ.
    sequences = [weakly_typed(reshape)(each, [count, *each.shape[1:]]) for each in sequences]

    def advance(index: Tensor, state: Any) -> tuple[Any, Any]:
        position = count - 1 - index if reverse else index
        returned = fn(state, with_leaves(xs, (_row(each, position, 0) for each in sequences)))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DTypeError(
                "the function of scan must return a pair (state, y). If a step has no result to "
                "stack, return (state, None)."
            )
        return returned[0], returned[1]

    final, stacked = _Loop(init, advance, lambda state: constant(True)).run(count)
    return final, map_leaves(lambda y: weakly_typed(flip)(y, 0), stacked) if reverse else stacked
