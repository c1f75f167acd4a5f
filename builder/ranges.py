"""Bounds on the elements of float Tensors, and whether they are safe from inf and NaN.

Weights count as finite, and sums and products of finite numbers do not overflow. What remains are
poles, roots and exponentials, and feeds that hold inf or NaN on purpose, such as missing labels.
There a mask must select rather than multiply. Once a feed has passed a sum or a matrix product it
counts as finite, since an inf would have spread anyway.
"""

import math
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from . import primitives as P
from .dtypes import BOOL, FLOAT16, is_float
from .ir.node import Node, Primitive, differentiable_inputs
from .ir.sizes import bounds
from .ir.tensor import Tensor
from .ir.walk import ancestors


class Doubt(Flag):
    """Why a value may not be finite, where it has no pole of its own."""

    NONE = 0
    # An exponent or a scale that is stored as a weight might be an unusual one.
    SETTING = auto()
    # A matrix product or a convolution was given such a value, or one with a pole.
    SPREAD_SETTING = auto()
    SPREAD_POLE = auto()


class Range(NamedTuple):
    low: float
    high: float
    # Whether it is finite if the feeds are.
    finite: bool
    # Whether an element of a feed reaches it without being summed with others.
    is_fed: bool = False
    doubt: Doubt = Doubt.NONE

    @property
    def is_safe(self) -> bool:
        return self.finite and not self.is_fed

    @property
    def is_inherited(self) -> bool:
        """Whether all its doubt has come through a contraction."""
        return bool(self.doubt) and Doubt.SETTING not in self.doubt


ANY = Range(-math.inf, math.inf, True)
UNSAFE = Range(-math.inf, math.inf, False)
_LOG_MAX, _LOG_MAX_FLOAT16 = 88, 11
_TINY = 1e-30


def _spanning(numbers: list[float], finite: bool) -> Range:
    return Range(min(numbers), max(numbers), True) if finite else UNSAFE


def _times(a: Range, b: Range) -> Range:
    corners = [p * q if p and q else 0 for p in a[:2] for q in b[:2]]
    return _spanning(corners, a.finite and b.finite)


def _within(low: float, high: float) -> Callable[..., Range]:
    return lambda node, x: Range(low, high, True) if x.finite else UNSAFE


def _union(node: Node, *operands: Range) -> Range:
    return _spanning([n for x in operands for n in x[:2]], all(x.finite for x in operands))


def _multiply(node: Node, a: Range, b: Range) -> Range:
    result = _times(a, b)
    return result._replace(low=0) if result.finite and node.inputs[0] is node.inputs[1] else result


def _divide(node: Node, a: Range, b: Range) -> Range:
    if b.low <= 0 <= b.high:
        return UNSAFE
    return _times(a, Range(1 / b.high, 1 / b.low, b.finite))


def _power(node: Node, base: Range, exponent: Range) -> Range:
    if base.finite and _is_setting(node.inputs[1]):
        return UNSAFE._replace(doubt=Doubt.SETTING)
    whole = exponent.low == exponent.high and exponent.low >= 0 and exponent.low % 1 == 0
    if not base.finite or not whole:
        return UNSAFE
    return ANY if exponent.low % 2 else Range(0, math.inf, True)


def _exp(node: Node, x: Range) -> Range:
    if x.finite and x.high < (_LOG_MAX_FLOAT16 if node.outputs[0].dtype == FLOAT16 else _LOG_MAX):
        return Range(0, math.exp(x.high), True)
    scaled = _source(node.inputs[0])
    is_scaled = scaled.op in (P.Mul, P.Div) and any(map(_is_setting, scaled.inputs))
    return UNSAFE._replace(doubt=Doubt.SETTING) if x.finite and is_scaled else UNSAFE


def _sum(node: Node, x: Range) -> Range:
    terms = _source(node.inputs[0])
    if terms.op is P.Pow and _is_setting(terms.inputs[1]) and range_of(terms.inputs[0]).finite:
        # A sum of squares whose exponent is stored as a weight.
        return ANY
    return Range(0 if x.low >= 0 else -math.inf, 0 if x.high <= 0 else math.inf, x.finite)


def _source(tensor: Tensor) -> Node:
    while tensor.node.op in (P.Identity, P.Residual, P.Reshape, P.Assume, P.Cast):
        tensor = tensor.node.inputs[0]
    return tensor.node


def _is_setting(tensor: Tensor) -> bool:
    return tensor.size == 1 and _source(tensor).op is P.Weight if tensor.has_rank else False


def _is_sum(tensor: Tensor) -> bool:
    node = _source(tensor)
    while node.op is P.Fused or node.op is P.Div:
        node = _source(node.inputs[-1 if node.op is P.Fused else 0])
    return node.op is P.ReduceSum or _operator(node) in ("ReduceMean", "ReduceSum")


def _operator(node: Node) -> str | None:
    return node.attrs["form"].op_type if "form" in node.attrs else None


def _root(node: Node, x: Range) -> Range:
    shifted = _source(node.inputs[0])
    terms = shifted.inputs if shifted.op is P.Add and x.finite and x.low <= 0 else ()
    if any(map(_is_setting, terms)) and any(map(_is_sum, terms)):
        # A normalisation whose epsilon is stored as a weight. It is as doubtful as a feed.
        return Range(_TINY, math.inf, True, is_fed=True)
    return Range(x.low**0.5, x.high**0.5, True) if x.finite and x.low >= 0 else UNSAFE


def _selection(node: Node, a: Range, b: Range) -> Range:
    test, _, otherwise = node.inputs
    # Attention puts zeros in the place of a softmax over only -inf.
    tested = _source(test)
    if tested.op is P.IsNaN and _source(tested.inputs[0]) is _source(otherwise):
        b = Range(0, 1, True) if _source(otherwise).op is P.Softmax else b
    return _union(node, a, b)


def _clipped(node: Node) -> Range:
    x, low, high = node.inputs
    if not x.range.finite:
        return UNSAFE
    least = x.range.low if low.value is None else max(x.range.low, float(low.value))
    most = x.range.high if high.value is None else min(x.range.high, float(high.value))
    known = low.value is not None and high.value is not None and least <= most
    return Range(least, most, True) if known else ANY


def _constant(node: Node) -> Range:
    array = node.attrs["storage"].array().astype(np.float64)
    if not array.size:
        return ANY
    return _spanning([float(array.min()), float(array.max())], bool(np.isfinite(array).all()))


_RULES: dict[Primitive, Callable[..., Range]] = {
    # A weight may be trained or replaced, so no rewrite may rest on its value.
    P.Weight: lambda n: ANY,
    P.Constant: _constant,
    P.Add: lambda n, a, b: _spanning([a.low + b.low, a.high + b.high], a.finite and b.finite),
    P.Sub: lambda n, a, b: _spanning([a.low - b.high, a.high - b.low], a.finite and b.finite),
    P.Neg: lambda n, x: Range(-x.high, -x.low, x.finite),
    P.Mul: _multiply,
    P.Div: _divide,
    P.Pow: _power,
    P.ReduceSum: _sum,
    P.Sqrt: _root,
    P.Where: _selection,
    P.Log: lambda n, x: ANY if x.low > 0 else UNSAFE,
    P.Exp: _exp,
    P.Max: lambda n, *xs: _union(n, *xs)._replace(low=max(x.low for x in xs)),
    P.Min: lambda n, *xs: _union(n, *xs)._replace(high=min(x.high for x in xs)),
    P.Clip: lambda n, x, low, high: _clipped(n),
    P.Finite: lambda n, x: ANY,
    **dict.fromkeys([P.Abs, P.Relu, P.Softplus], _within(0, math.inf)),
    **dict.fromkeys([P.Sin, P.Cos, P.Erf], _within(-1, 1)),
    # ONNX Runtime's Tanh and Sigmoid overshoot by a few units in the last place.
    P.Tanh: _within(-1.001, 1.001),
    P.Sigmoid: _within(-0.001, 1.001),
    P.Logistic: _within(0, 1),
    # A fed mask may leave a row of only -inf.
    P.Softmax: lambda n, x: Range(0, 1, True) if x.is_safe else UNSAFE,
    P.LogSoftmax: lambda n, x: Range(-math.inf, 0, True) if x.is_safe else UNSAFE,
    P.Bypass: lambda n: Range(1, 1, True),
    **dict.fromkeys(
        [
            P.Identity,
            P.Residual,
            P.Assume,
            P.Reshape,
            P.Transpose,
            P.Expand,
            P.Flip,
            P.Slice,
            P.Concat,
        ],
        _union,
    ),
    **dict.fromkeys([P.Take, P.TakeAlong, P.GatherND, P.Cast, P.Refined], _union),
}

_SPREADING = frozenset({P.MatMul, P.Conv, P.ConvInput, P.ConvKernel})
_SUMMING = _SPREADING | {P.ReduceSum, P.Normalize}
# These give finite results for finite operands.
_STAYING_FINITE = _SUMMING | {P.Input, P.Placeholder, P.Pad, P.CumSum, P.Atan, P.Fourier}
# These pass on no derivative, but they do pass on a NaN.
_STEPS = frozenset({P.Sign, P.Floor, P.Ceil, P.Round})
_STAYING_FINITE |= _STEPS | {P.TakeAdd, P.TakeAlongAdd, P.GatherNDAdd, P.Surrogate}
# Likewise, the ONNX operators that export keeps whole.
_SUMMING_OPERATORS = frozenset(
    {"Gemm", "Conv", "ConvTranspose", "ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool"}
    | {"BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"}
)
_STAYING_FINITE_OPERATORS = _SUMMING_OPERATORS | {
    "MaxPool",
    "Gelu",
    "HardSwish",
    "HardSigmoid",
    "LeakyRelu",
}


def _of_integers(tensor: Tensor) -> Range:
    value = tensor.value
    if value is None or value.size != 1:
        return Range(0, 1, True) if tensor.dtype == BOOL else ANY
    return Range(*bounds(value.item()), True)


def _of_bodies(node: Node, output: Tensor) -> Range:
    """Finite if all is that goes in, and what the bodies make of finite values."""
    results = [t for body in P.bodies_of(node) for t in body.results]
    if node.op is P.If:
        position = next(i for i, each in enumerate(node.outputs) if each is output)
        results = results[position :: len(node.outputs)]
    else:
        results += P.LoopParts(node).initial
    found = list(map(range_of, results))
    return Range(-math.inf, math.inf, all(r.finite for r in found), any(r.is_fed for r in found))


def _operands(node: Node) -> Sequence[Tensor]:
    return node.inputs if node.op in _STEPS else differentiable_inputs(node)


def _evaluate(node: Node, output: Tensor) -> Range:
    if not is_float(output.dtype):
        return _of_integers(output) if output.dtype.kind in "iub" else ANY
    op = node.op
    operands: list[Range] = [operand.range for operand in _operands(node)]
    if op is P.If or op is P.Loop:
        return _of_bodies(node, output)
    if op is P.Fused:
        return next(r for t, r in zip(node.outputs, operands, strict=True) if t is output)
    result = _applied(node, operands)
    if result.finite:
        return result
    doubt, trusted = Doubt.NONE, list(operands)
    for position, x in enumerate(operands):
        if x.finite or not (x.doubt or op in _SPREADING):
            continue
        trusted[position] = x._replace(finite=True)
        spread = (
            Doubt.SPREAD_SETTING
            if x.doubt and Doubt.SPREAD_POLE not in x.doubt
            else Doubt.SPREAD_POLE
        )
        doubt |= spread if op in _SPREADING else x.doubt
    supposed = _applied(node, trusted) if doubt else result
    if doubt and (supposed.finite or supposed.doubt):
        return supposed._replace(finite=False, doubt=doubt | supposed.doubt)
    return result


def _applied(node: Node, operands: list[Range]) -> Range:
    op, operator = node.op, _operator(node)
    if op in _RULES:
        result = _RULES[op](node, *operands)
    elif operator in ("ReduceMean", "ReduceSum"):
        result = _sum(node, operands[0])
    else:
        stays_finite = op in _STAYING_FINITE or operator in _STAYING_FINITE_OPERATORS
        result = ANY if stays_finite and all(operand.finite for operand in operands) else UNSAFE
    if op in _SUMMING or operator in _SUMMING_OPERATORS:
        is_fed = False
    else:
        is_fed = op is P.Input or op is P.Placeholder or any(each.is_fed for each in operands)
    return Range(result.low, result.high, result.finite, is_fed or result.is_fed, result.doubt)


class _Analysed:
    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor.range is not None


def range_of(tensor: Tensor) -> Range:
    if tensor.range is None:
        for node in ancestors([tensor], _Analysed(), _operands):
            for output in node.outputs:
                output.range = _evaluate(node, output)
    result: Range = tensor.range
    return result
