"""What the nodes that use an array make of it.

A file stores parameters and fixed numbers alike, and their use tells them apart. A factor of a
matrix product or a convolution is a "matrix", and a table whose rows are gathered an "embedding". A
"vector" is added after such a layer, or scales a normalised value. BatchNormalization's mean and
variance are each a "statistic". A "setting" is a number that configures an operator and is not
learned, such as the scales of a Resize.
"""

import re
from collections import defaultdict
from typing import Literal, TypeAlias

from ....builder import match
from ....builder import primitives as P
from ....builder.files.weight_names import is_layers_name
from ....builder.ir.node import Node
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import built_on
from .arrays import Arrays, form_of, parameter_name
from .quantisation import operands_of, rescalings

# A vector is a layer's bias, or the scale of its norm or activation.
Role: TypeAlias = Literal["matrix", "embedding", "vector", "statistic", "setting"]

# By position, the inputs of operators whose decomposition would not show what they are.
_POSITIONS: dict[str, dict[Role, tuple[int, ...]]] = {
    "BatchNormalization": {"vector": (1, 2), "statistic": (3, 4)},
    "LayerNormalization": {"vector": (1, 2)},
    "InstanceNormalization": {"vector": (1, 2)},
    "GroupNormalization": {"vector": (1, 2)},
    "SimplifiedLayerNormalization": {"vector": (1,)},
    "RMSNormalization": {"vector": (1,)},
    "GatedRMSNorm": {"vector": (1,)},
    "SkipLayerNormalization": {"vector": (2, 3, 4)},
    "SkipSimplifiedLayerNormalization": {"vector": (2, 3)},
    "EmbedLayerNormalization": {"embedding": (2, 3, 4), "vector": (5, 6)},
    "PRelu": {"vector": (1,)},
    "BiasGelu": {"vector": (1,)},
    "FastGelu": {"vector": (1,)},
    "Gemm": {"vector": (2,)},
    "Conv": {"vector": (2,)},
    "ConvTranspose": {"vector": (2,)},
    "LSTM": {"matrix": (1, 2), "vector": (3, 7)},
    "GRU": {"matrix": (1, 2), "vector": (3,)},
    "RNN": {"matrix": (1, 2), "vector": (3,)},
    "DynamicQuantizeLSTM": {"vector": (3, 7)},
    "QAttention": {"vector": (2,)},
    "MultiHeadAttention": {"vector": (3,)},
    "MatMulNBits": {"vector": (5,)},
    "DynamicQuantizeMatMul": {"vector": (4,)},
    "MatMulIntegerToFloat": {"vector": (6,)},
    "MoE": {"matrix": (2, 4), "vector": (3, 5)},
    "QMoE": {"vector": (4, 7)},
    "CausalConvWithState": {"matrix": (1,), "vector": (2,)},
    "LinearAttentionGate": {"vector": (1, 2)},
    "GroupQueryAttention": {"setting": (7, 8), "vector": (11, 14, 15)},
    "RotaryEmbedding": {"setting": (1, 2, 3)},
    "MRotaryEmbedding": {"setting": (2, 3)},
}
# All that these store beside their first input is a setting, unless the table says otherwise.
_HAS_SETTINGS = re.compile(
    r"\w*[Qq]uantize\w*|Q[A-Z]\w*|MatMul(Integer\w*|NBits|Bnb4)|Resize|Upsample|Dropout|Pad"
)
_PRODUCTS = (P.MatMul, P.Conv, P.ConvInput)
_STEPS = match.Matcher(ignores=lambda node: node.op in (P.Cast, P.Finite, P.Residual, P.Refined))


def _role_at(op_type: str, position: int) -> Role | None:
    listed = (role for role, own in _POSITIONS.get(op_type, {}).items() if position in own)
    return next(listed, "setting" if position and _HAS_SETTINGS.fullmatch(op_type) else None)


def _computing(x: Tensor) -> Node:
    """The node that does the last arithmetic on x. For a quantised kernel, it does so in floats."""
    node = _STEPS.source(x, "reshape", "selection", P.Rounding).node
    return _computing(node.inputs[1]) if node.op is P.Surrogate else node


def _is_variance(x: Tensor, is_scaled: bool = False) -> bool:
    """Whether x is a mean, perhaps with an epsilon. The root of a sum is a distance."""
    node = _computing(x)
    if node.op is P.ReduceSum:
        return is_scaled
    if node.op not in (P.Add, P.Sub, P.Max, P.Mul, P.Div, P.Relu, P.Clip):
        return False
    fed = [t for t in node.inputs if t.is_fed and not match.is_scalar(t)] or node.inputs[:1]
    is_short = node.serial > x.node.serial - 200
    return is_short and _is_variance(fed[0], is_scaled or node.op in (P.Mul, P.Div))


def _is_inverse_deviation(x: Tensor) -> bool:
    node = _computing(x)
    root = _computing(node.inputs[1]) if node.op is P.Div else node
    return (root.op is P.Pow or (root.op is P.Sqrt and root is not node)) and _is_variance(
        root.inputs[0]
    )


def _is_normalised(x: Tensor) -> bool:
    """Whether x is a value over its standard deviation, or the inverse of that deviation."""
    node = _computing(x)
    factors = node.inputs if node.op is P.Mul else ()
    return any(map(_is_inverse_deviation, (x, *factors)))


def _is_vector(x: Tensor) -> bool:
    x = match.source(x, P.Expand)
    return x.has_rank and sum(size != 1 for size in x.shape) <= 1


class _Finding:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.roles: dict[Tensor, set[Role]] = defaultdict(set)
        # The nodes after which a bias may come.
        self.layers: set[Node] = set()

    def give(self, x: Tensor | None, role: Role) -> bool:
        found = [] if x is None else self.arrays.behind(x)
        for array in found:
            self.roles[array].add(role)
        return bool(found)

    def _product(self, node: Node) -> None:
        a, b = node.inputs[:2]
        is_stored = [not x.is_fed or bool(self.arrays.behind(x)) for x in (a, b)]
        if a.is_fed or not is_stored[0] or _is_layers(self.arrays.behind(b)):
            self.give(b, "matrix")
        if node.op is P.MatMul and not is_stored[1]:
            self.give(a, "matrix")
        if any(is_stored):
            self.layers.add(node)

    def _norm_with_constant_scale(self, x: Tensor) -> bool:
        """PyTorch writes GroupNorm as an InstanceNormalization by ones, and its own scale next."""
        trail = _STEPS.trail(x, ["reshape"])
        return any(t.node.origin.op == "InstanceNormalization" for t in trail)

    def _elementwise(self, node: Node) -> None:
        a, b = node.inputs
        for value, stored in ((a, b), (b, a)):
            if not _is_vector(stored) or not self.arrays.behind(stored):
                continue
            if node.op is P.Mul:
                is_norm = _is_normalised(value) or self._norm_with_constant_scale(value)
                if is_norm and stored.has_rank and stored.ndim:
                    self.give(stored, "vector")
                    self.layers.add(node)
                continue
            before = _computing(value)
            # Keras and Flax multiply the inverse deviation by the scale first.
            factors = map(_computing, before.inputs) if before.op is P.Mul else ()
            follows_norm = any(each.op is P.Mul and each in self.layers for each in factors)
            is_embedded = before.origin.op.endswith("EmbedLayerNormalization")
            if (before in self.layers or follows_norm or is_embedded) and match.source(
                stored, P.Expand
            ).ndim:
                self.give(stored, "vector")

    def _operator(self, node: Node, op_type: str) -> None:
        for position, x in enumerate(operands_of(node)):
            if role := _role_at(op_type, position):
                self.give(x, role)

    def visit(self, node: Node) -> None:
        if form := form_of(node):
            self._operator(node, form.op_type)
        elif node.op in _PRODUCTS:
            self._product(node)
        elif node.op is P.Take and node.attrs["axis"] == 0 and node.inputs[0].ndim == 2:
            self.give(node.inputs[0], "embedding")
        elif node.op in (P.Mul, P.Add, P.Sub) and len(node.inputs) == 2:
            self._elementwise(node)
        elif node.op is P.Concat and node.origin.op == "MatMulNBits":
            self.layers.add(node)


def _is_layers(arrays: list[Tensor]) -> bool:
    """Whether a factor of a stored table is a layer's, as where a network encodes positions."""
    return all(not name or is_layers_name(name) for name in map(parameter_name, arrays))


def roles_of(arrays: Arrays) -> dict[Tensor, set[Role]]:
    finding, fixed = _Finding(arrays), built_on(arrays.nodes)
    for _, node, scale in rescalings(arrays):
        finding.layers.add(node)
        finding.give(scale, "setting")
    for node in arrays.nodes:
        finding.visit(node)
    for array in arrays.names:
        file = array.graph._file if array.graph else None
        uses = file.uses.get(str(array.name), ()) if file else ()
        finding.roles[array].update(filter(None, (_role_at(*use) for use in uses)))
        if array in fixed:
            finding.roles[array].add("setting")
    return finding.roles
