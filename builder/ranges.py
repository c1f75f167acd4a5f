"""Bounds on the elements of Tensors, and the ways in which they may come to hold inf or NaN.

Weights count as finite, and sums and products of finite numbers as not overflowing. That leaves
two sources: operators with a *pole*, such as a root, a quotient or an exponential that overflows,
and feeds that hold inf or NaN on purpose, such as missing labels or rows of padding.

Exporters store constants such as an exponent of 2 as scalar weights, so `range_of` reads those.
That is safe only for deciding whether to guard against 0 * inf: if the weight is changed later,
a missing guard can give NaN, and never a wrong number. Code that changes a value must use
`Ranges`, which can leave weights unknown.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import match
from . import primitives as P
from .dtypes import BOOL, FLOAT16, is_float
from .ir.node import Node, Primitive, differentiable_inputs
from .ir.sizes import bounds
from .ir.tensor import Tensor
from .ir.walk import ancestors


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    # Whether it is finite if the feeds are.
    finite: bool = True
    # Whether a pole reaches it without passing a matrix product or a convolution.
    has_pole: bool = False
    # Whether a float feed reaches it at all, and whether one does so without passing a sum.
    reads_feed: bool = False
    is_fed: bool = False

    @property
    def is_clean(self) -> bool:
        """Whether it is finite for any feeds."""
        return self.finite and not self.reads_feed


ANY = Range()
_LOG_MAX, _LOG_MAX_FLOAT16 = 88, 11
# What a rule gives for finite operands: the bounds, or None if the result may be inf or NaN.
_Bounds: TypeAlias = tuple[float, float] | None
_UNBOUNDED = -math.inf, math.inf


def _union(node: Node, *operands: Range) -> _Bounds:
    return min(x.low for x in operands), max(x.high for x in operands)


def _multiply(node: Node, a: Range, b: Range) -> _Bounds:
    corners = [p * q if p and q else 0 for p in a[:2] for q in b[:2]]
    left, right = node.inputs
    is_square = left is right or (a == b and match.source(left) is match.source(right))
    return 0 if is_square and node.op is P.Mul else min(corners), max(corners)


def _divide(node: Node, a: Range, b: Range) -> _Bounds:
    return None if b.low <= 0 <= b.high else _multiply(node, a, Range(1 / b.high, 1 / b.low))


def _power(node: Node, base: Range, exponent: Range) -> _Bounds:
    if exponent.low != exponent.high or exponent.low < 0:
        return None
    if exponent.low % 2 == 0 or base.low >= 0:
        return 0, math.inf
    return None if exponent.low % 1 else _UNBOUNDED


def _exp(node: Node, x: Range) -> _Bounds:
    limit = _LOG_MAX_FLOAT16 if node.outputs[0].dtype == FLOAT16 else _LOG_MAX
    return (0, math.exp(x.high)) if x.high < limit else None


def _sum(node: Node, x: Range, *others: Range) -> _Bounds:
    return 0 if x.low >= 0 else -math.inf, 0 if x.high <= 0 else math.inf


def _clip(node: Node, x: Range, low: Range, high: Range) -> _Bounds:
    return min(max(x.low, low.low), high.low), min(max(x.high, low.high), high.high)


def _within(low: float, high: float) -> Callable[..., _Bounds]:
    return lambda node, *operands: (low, high)


# By primitive, by kind, or by the name of an ONNX operator.
_RULES: dict[Primitive | str | None, Callable[..., _Bounds]] = {
    **dict.fromkeys(["alias", *match.VIEWS, P.Cast, P.Concat, P.Where], _union),
    **dict.fromkeys(["leaf", "product", "step"], _within(*_UNBOUNDED)),
    **dict.fromkeys(["placement", "scatter", "reduction"], _sum),
    P.Fourier: _within(*_UNBOUNDED),
    P.Normalize: _within(*_UNBOUNDED),
    P.Surrogate: _within(*_UNBOUNDED),
    P.Add: lambda n, a, b: (a.low + b.low, a.high + b.high),
    P.Sub: lambda n, a, b: (a.low - b.high, a.high - b.low),
    P.Neg: lambda n, x: (-x.high, -x.low),
    P.Mul: _multiply,
    P.Div: _divide,
    P.Pow: _power,
    P.Sqrt: lambda n, x: (x.low**0.5, x.high**0.5) if x.low >= 0 else None,
    P.Log: lambda n, x: _UNBOUNDED if x.low > 0 else None,
    P.Exp: _exp,
    P.Max: lambda n, *xs: (max(x.low for x in xs), max(x.high for x in xs)),
    P.Min: lambda n, *xs: (min(x.low for x in xs), min(x.high for x in xs)),
    P.Clip: _clip,
    P.Abs: _within(0, math.inf),
    P.Relu: _within(0, math.inf),
    P.Softplus: _within(0, math.inf),
    P.Sin: _within(-1, 1),
    P.Cos: _within(-1, 1),
    P.Erf: _within(-1, 1),
    P.Atan: _within(-2, 2),
    # ONNX Runtime's Tanh and Sigmoid overshoot by a few units in the last place.
    P.Tanh: _within(-1.001, 1.001),
    P.Sigmoid: _within(-0.001, 1.001),
    P.Logistic: _within(0, 1),
    # A fed mask may leave a row of only -inf.
    P.Softmax: lambda n, x: None if x.is_fed else (0, 1),
    P.LogSoftmax: lambda n, x: None if x.is_fed else (-math.inf, 0),
    P.Bypass: _within(1, 1),
}
# Likewise, the ONNX operators that export keeps whole.
_SUMMING_OPERATORS = frozenset(
    {"Gemm", "Conv", "ConvTranspose", "ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool"}
    | {"BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"}
)
for _name in (*_SUMMING_OPERATORS, "MaxPool", "Gelu", "HardSwish", "HardSigmoid", "LeakyRelu"):
    _RULES[_name] = _sum if _name.startswith("Reduce") else _within(*_UNBOUNDED)


def _of_numbers(node: Node) -> Range:
    array = node.attrs["storage"].array().astype(np.float64)
    if not np.isfinite(array).all():
        return Range(finite=False, has_pole=True)
    return Range(float(array.min()), float(array.max())) if array.size else ANY


def _of_integers(tensor: Tensor) -> Range:
    value = tensor.value
    if value is None or value.size != 1:
        return Range(0, 1) if tensor.dtype == BOOL else ANY
    return Range(*bounds(value.item()))


def _derived(found: _Bounds, operands: Sequence[Range], is_sum: bool, spreads: bool) -> Range:
    finite, has_pole, reads_feed, is_fed = found is not None, False, False, False
    for x in operands:
        finite, has_pole = finite and x.finite, has_pole or x.has_pole
        reads_feed, is_fed = reads_feed or x.reads_feed, is_fed or x.is_fed
    has_pole = found is None or (has_pole and not spreads)
    low, high = _UNBOUNDED if found is None or has_pole else found
    return Range(low, high, finite, has_pole, reads_feed, is_fed and not is_sum)


def _operands(node: Node) -> Sequence[Tensor]:
    # These pass on no derivative, but they do pass on a NaN.
    is_blind = node.op.kind == "step" or node.op is P.StopGradient
    return node.inputs if is_blind else differentiable_inputs(node)


class Ranges:
    """Gives the Range of a Tensor when called.

    Args:
        may_read: Says of a scalar weight whether its stored value counts.
        known: Where the results are kept.
    """

    def __init__(self, may_read: Callable[[Tensor], bool], known: Any = None) -> None:
        self._may_read, self._known = may_read, {} if known is None else known

    def __call__(self, tensor: Tensor) -> Range:
        known = self._known
        if tensor not in known:
            for node in ancestors([tensor], known, _operands):
                for output in node.outputs:
                    known[output] = self._evaluate(node, output)
        found: Range = known[tensor]
        return found

    def _never_holds(self, condition: Tensor) -> bool:
        """This settles the test for an exponent of 0 in the derivative of Pow."""
        if equal := match.operands(condition, P.Equal):
            a, b = map(self, equal)
            return a.high < b.low or b.high < a.low
        parts = match.operands(condition, P.And)
        return any(self._never_holds(part) for part in parts if part.node.op is P.Equal)

    def _evaluate(self, node: Node, output: Tensor) -> Range:
        op = node.op
        if not is_float(output.dtype):
            return _of_integers(output) if output.dtype.kind in "iub" else ANY
        if op is P.Constant or (op is P.Weight and output.size == 1 and self._may_read(output)):
            return _of_numbers(node)
        if op is P.Input or op is P.Placeholder:
            return Range(reads_feed=True, is_fed=True)
        if op is P.Fused:
            return self(P.fused_result(output))
        operands = [self._known[operand] for operand in _operands(node)]
        if op is P.If or op is P.Loop:
            # A loop's parameters count as finite, so all that goes into any state matters.
            loop = P.LoopParts(node) if op is P.Loop else None
            found = [*P.results_for(output), *([*loop.initial, *loop.next_state] if loop else ())]
            return _derived(_UNBOUNDED, list(map(self, found)), False, False)
        if op is P.Finite:
            return Range(reads_feed=operands[0].reads_feed, is_fed=operands[0].is_fed)
        if op is P.Where and match.guarded_softmax(node):
            operands[1] = Range(0, 1)
        elif op is P.Where and self._never_holds(node.inputs[0]):
            del operands[0]
        operator = node.attrs["form"].op_type if "form" in node.attrs else op
        rule = _RULES.get(operator) or _RULES.get(op.kind)
        is_sum = operator in _SUMMING_OPERATORS or op in (P.ReduceSum, P.Normalize)
        spreads = op.summing and op.kind == "product"
        return _derived(rule and rule(node, *operands), operands, is_sum or spreads, spreads)


class _OnTensors:
    """Keeps each Range on its Tensor, where it lives exactly as long."""

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.range is not None

    def __getitem__(self, tensor: Tensor) -> Any:
        return tensor.range

    def __setitem__(self, tensor: Tensor, found: Range) -> None:
        tensor.range = found


range_of = Ranges(lambda weight: True, _OnTensors())
