"""Putting into words where a NaN or an infinity comes from, and what usually mends it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto

from ...builder import primitives as P
from ...builder.dtypes import Array, is_float
from ...builder.files.conventions import CONSTANT_PREFIX
from ...export.emit.sites import Sites, nested_nodes, reads
from .tracing import Birth, Culprit

_DIVISION = "A divisor is 0 or nearly so. Add a small number to it, as in a / (b + 1e-8)."
_EXPONENTIAL = (
    "The exponential overflows, from 88.7 in float32 and 11.1 in float16. Subtract the largest "
    "operand first, as softmax and logsumexp do, use softplus or sigmoid, or clip the operand."
)
_ARC = (
    "The function is defined only from -1 to 1, and is infinitely steep at both ends. Clip its "
    "operand to a little less, as in clip(x, -1 + 1e-6, 1 - 1e-6), or find the angle with arctan2."
)
_LOGARITHM = (
    "The logarithm needs a positive operand. Use log_softmax or softplus in place of the logarithm "
    "of a probability, or keep the operand away from 0, as in log(maximum(x, 1e-8))."
)
_MASKED_ROW = (
    "A row whose scores are all -inf, or that holds +inf, has no softmax. Leave one position of "
    "each row unmasked, or mask with a large finite number such as -1e4."
)
_ROOT_OF_ZERO = (
    "A square root is infinitely steep at 0, and so is a norm or a standard deviation that is "
    "computed with one. Add a small number under the root, as in sqrt(x + 1e-12)."
)
# By the operator of the model's own node.
_MENDS = {
    "Log": _LOGARITHM,
    "Sqrt": "A negative number has no root. Clip the operand, as in sqrt(maximum(x, 1e-12)).",
    "Pow": "A negative base needs a whole exponent, and a base of 0 one that is not negative. Keep "
    "the base positive, as in maximum(x, 1e-8) ** p, and scale it down if the power overflows.",
    "Acosh": "The function is defined only from 1, and is infinitely steep there. Clip its "
    "operand, as in maximum(x, 1 + 1e-6).",
    **dict.fromkeys(["Div", "Reciprocal", "Mod"], _DIVISION),
    **dict.fromkeys(["Exp", "Sinh", "Cosh"], _EXPONENTIAL),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], _ARC),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _MASKED_ROW),
}
_BACKWARD_MENDS = {
    **_MENDS,
    "Sqrt": _ROOT_OF_ZERO,
    "Pow": "A power below 1 is infinitely steep at 0, and the derivative with respect to an "
    "exponent needs a positive base. Keep the base positive, as in (x + 1e-8) ** p.",
}


@dataclass(frozen=True)
class Cause:
    """The first NaN or infinity that reaches a result."""

    # The node that makes it, as `onnxgrad view` names it, or the input or weight that holds it.
    node: str
    # The model's own node that it stands for or is a derivative of, and that node's module.
    forward: str
    module: str
    is_backward: bool
    # In the node's result.
    index: tuple[int, ...]
    value: float
    # The step of each loop around the node, from the outermost.
    steps: tuple[int, ...]
    advice: str
    # The headline, and then the rows of a table.
    summary: str
    details: tuple[tuple[str, str], ...]


def _span(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"from {low:.4g} to {high:.4g}"


def _described(array: Array) -> str:
    parts = [f"{array.dtype} {list(array.shape)}"]
    if array.dtype.kind in "iu" or is_float(array.dtype):
        finite = array[np.isfinite(array)]
        if finite.size:
            parts.append(_span(float(finite.min()), float(finite.max())))
        kinds = {"NaN": np.isnan(array), "+inf": array == np.inf, "-inf": array == -np.inf}
        parts += [f"{found.sum()} of them {kind}" for kind, found in kinds.items() if found.any()]
    return ", ".join(parts)


def _shown(name: str) -> str:
    return "a constant" if name.startswith(CONSTANT_PREFIX) else repr(name)


def _advice(node: NodeProto, operator: str, is_derivative: bool, birth: Birth) -> str:
    known = (_BACKWARD_MENDS if is_derivative else _MENDS).get(operator)
    floats = [array for array in birth.operands.values() if is_float(array.dtype)]
    if any(np.isinf(array).any() for array in floats) and known != _MASKED_ROW:
        return (
            "An infinity times 0, or minus another, is NaN. Apply a mask with where, or mask with "
            "a large finite number such as -1e4."
        )
    # A derivative's own products overflow because of the gradient that comes in.
    if node.op_type in _MENDS or (known and not is_derivative):
        return known or _MENDS[node.op_type]
    dtype = birth.numbers.dtype
    wider = "float64" if dtype.itemsize >= 4 else "float32"
    fault = "The gradient explodes and overflows" if is_derivative else "The result overflows"
    advice = f"{fault} {dtype}. Scale the inputs or the weights down, or train at a lower rate."
    return advice + f" og.load(model, dtype={wider!r}) gives more range." * (dtype != wider)


def _element(culprit: Culprit) -> tuple[tuple[int, ...], float, tuple[str, str]]:
    """The index and the value of the culprit, and the row that shows them."""
    numbers, count = culprit.birth.numbers, len(culprit.birth.made)
    index = tuple(map(int, np.unravel_index(culprit.element, numbers.shape)))
    text = f"{list(index)} in {numbers.dtype} {list(numbers.shape)}"
    share = f"{count} of {numbers.size} elements go bad here"
    return index, float(numbers[index]), ("first bad index", f"{text}; {share}")


def _kind(value: float) -> str:
    return "NaN" if np.isnan(value) else f"{value:+}"


def stored_cause(culprit: Culprit, sites: Sites, is_input: bool, target: str) -> Cause:
    """Describe a bad element of an input, a weight or a constant, which reaches `target`."""
    name, (index, value, row) = culprit.birth.name, _element(culprit)
    user = next(node for node in nested_nodes(sites.graph.node) if name in reads(node))
    site = sites.of(user)
    holder = f"The {'input' if is_input else 'weight'} {name!r}"
    holder = "A constant" if name.startswith(CONSTANT_PREFIX) else holder
    advice = (
        "Clean the data, for example with numpy.nan_to_num, or leave such samples out."
        if is_input
        else "If it is a mask, use a large finite number such as -1e4, or leave the masked "
        "elements out of y. If training made it, go back to an earlier checkpoint."
    )
    summary = f"{holder} holds {_kind(value)}, which reaches {target}."
    details = ("first used by", repr(site.forward)), ("module", site.module), row
    return Cause(name, site.forward, site.module, False, index, value, (), advice, summary, details)


def computed_cause(
    culprit: Culprit, node: NodeProto, sites: Sites, operators: Mapping[str, str], target: str
) -> Cause:
    """Describe a bad element that `node` makes, which reaches `target`.

    Args:
        operators: The operator of each named node of the model. Export may write it as others.
    """
    birth, site, (index, value, row) = culprit.birth, sites.of(node), _element(culprit)
    forward = sites.nodes.get(site.forward, node)
    # A node without a name is called after its operator.
    title = re.sub(r"_\d+$", "", site.forward)
    operator = operators.get(site.forward) or (title if onnx.defs.has(title) else forward.op_type)
    details = [("forward node", f"{site.forward!r} ({operator})"), ("module", site.module)]
    loops = [(loop, step) for loop, step in birth.within if loop.op_type != "If"]
    for loop, step in loops:
        way = ", which starts at the last forward step" if sites.of(loop).order else ""
        details.append(("inside", f"step {step}, counted from 0, of the loop {loop.name!r}{way}"))
    details.append(row)
    is_elementwise = getattr(getattr(P, node.op_type, None), "elementwise", False)
    for name, array in birth.operands.items():
        text = f"{_shown(name)}: {_described(array)}"
        if is_elementwise and array.size > 1:
            there = np.broadcast_to(array, birth.numbers.shape)[index]
            text += f"; {float(there):.4g} at that index"
        details.append(("operand", text))
    for name in forward.input if site.order and forward.op_type == operator else ():
        if span := culprit.ranges.get(name):
            details.append(("forward operand", f"{_shown(name)}: {_span(*span)}"))
    is_backward = any(sites.of(each).order for each in (node, *(n for n, _ in birth.within)))
    summary = (
        f"In the {'backward' if is_backward else 'forward'} pass, the node {node.name!r} "
        f"({node.op_type}) makes {_kind(value)}, which reaches {target}."
    )
    advice, steps = _advice(node, operator, site.order > 0, birth), tuple(s for _, s in loops)
    where = node.name, site.forward, site.module, is_backward
    return Cause(*where, index, value, steps, advice, summary, tuple(details))
