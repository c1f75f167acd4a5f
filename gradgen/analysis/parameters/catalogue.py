"""Saying what each stored array is. ONNX stores parameters, statistics and fixed numbers alike.

The exporter's notes count first, and then the array's role. Its name and the look of its numbers
come last, and can only speak against it.
"""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ....builder import match
from ....builder.dtypes import FLOAT64, is_float
from ....builder.files.embedded import is_mask
from ....builder.files.provenance import Noted
from ....builder.files.weight_names import (
    folded_operator,
    is_generated,
    is_layers_name,
    is_paddle_parameter,
)
from ....builder.ir.tensor import Tensor
from .arrays import (
    GENAI,
    Arrays,
    call_behind,
    first_call,
    first_rows,
    module_path,
    noted_of,
    parameter_name,
    storage_of,
)
from .quantisation import Quantisation, quantisations
from .roles import Role, roles_of
from .ties import Tie, is_distinctive, overlaps_among, ties_among

Kind: TypeAlias = Literal["parameter", "statistic", "setting", "unknown"]

NOT_FLOAT = "not a float tensor"
FOLDED_NORM = "a convolution into which the exporter has folded a BatchNorm or a weight norm"
_SETTING, _TABLE = "a setting of an operator", "a fixed table"
_COMPUTED = "computed from a parameter by operations that the exporter has folded"
_MOVES = re.compile("Transpose|Reshape|Slice|Split|Gather|Concat|Cast|Identity|(Uns|S)queeze")
_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)\b")
_TABLE_NAME = re.compile(r"inv_freq|(cos|sin)_cache|_w3j_")
_CONSTANT_NAME = re.compile(
    r"^scalar_tensor|(^|[/_:])const|(add|sub|mul|div|pow|mum)\w*/[xy](:0)?$", re.IGNORECASE
)
_PYTORCH_NAME = re.compile(r"(.*\.)?((\w+_proj_)?(weight|bias)(_[ih]h\w*)?|gamma|beta)")


class Parameter(NamedTuple):
    """One array of the model as it was before export, be it learned or not."""

    name: str
    # The weight that holds it, or its alias if the exporter merged it with an equal one.
    tensor: Tensor
    kind: Kind
    # What it is, in words, unless it is a float parameter.
    reason: str
    # Why a parameter may not train as it did before export.
    caveat: str
    # Its other names: that in the framework, and those of the nodes and modules that use it.
    labels: Sequence[str]
    # The arrays that are tied to it, by name, each with whether it is the transpose.
    copies: Mapping[str, tuple[Tensor, bool]]
    quantisation: Quantisation | None

    @property
    def title(self) -> str:
        """Its name in the framework, as far as the file tells."""
        modules = (label for label in self.labels if label.endswith((".weight", ".bias")))
        return parameter_name(self.tensor) or next(modules, self.name)

    @property
    def place(self) -> Literal["initializer", "Constant node", "body", "merged"]:
        """Where the file stores it."""
        file = self.tensor.graph._file if self.tensor.graph else None
        if match.source(self.tensor) is not self.tensor:
            return "merged"
        if file is None or (lifted := file.lifted.get(str(self.tensor.name))) is None:
            return "initializer"
        return "Constant node" if lifted.is_constant_node else "body"


def _looks_fixed(array: Tensor, roles: set[Role]) -> bool:
    """Learned numbers are not sparse or symmetric, and the rows of sinusoids have one length."""
    numbers = first_rows(array)
    if numbers.size < 9 or not is_distinctive(numbers):
        return False
    if np.count_nonzero(numbers) <= 0.75 * numbers.size:
        return True
    if numbers.ndim == 2 and np.array_equal(abs(numbers), abs(numbers.T)):
        return True
    if not parameter_name(array):
        return False
    lengths = np.linalg.norm(numbers[:16].astype(FLOAT64), axis=-1)
    if "embedding" in roles and len(lengths) > 2 and np.allclose(lengths, lengths[0], 1e-4):
        return True
    return bool(re.search("buffer|basis|filterbank|window", parameter_name(array)))


def _repeats_rows(array: Tensor) -> bool:
    numbers = first_rows(array)
    rows = [
        row.tobytes() for row in numbers.reshape(-1, *numbers.shape[-1:]) if is_distinctive(row)
    ]
    return len(set(rows)) < len(rows)


def _by_notes(array: Tensor, noted: Noted) -> tuple[Kind, str]:
    if not noted.parameters:
        return "setting", _TABLE
    if noted.tables:
        return "unknown", "folded from a parameter and a fixed table"
    if noted.is_computed:
        return "unknown", _COMPUTED
    if array.name not in noted.parameters and array.ndim > 1 and _repeats_rows(array):
        return "unknown", "a parameter whose rows the exporter has repeated"
    return "parameter", ""


def _legacy_doubt(arrays: Arrays, array: Tensor, roles: set[Role]) -> str:
    """Why a layer's weight to which PyTorch's legacy exporter gave no name may be no parameter."""
    users, operator = arrays.users(array), folded_operator(str(array.name))
    file = array.graph._file if array.graph else None
    if operator == "Constant":
        is_frozen_script = file is not None and array.name in file.lifted
        return "" if is_frozen_script else "a constant of the model's code, as its name says"
    if operator and not _MOVES.fullmatch(operator):
        return _COMPUTED
    scoped = [user for user in users if user.name.startswith("/") and user.op in _PRODUCTS]
    if parameter_name(array) or "matrix" not in roles or not scoped:
        return ""
    # A Linear has a bias beside its matrix, and nn.MultiheadAttention has an out_proj.
    modules = [module_path(user) for user in scoped if user.op != "Einsum"]
    beside = (f"{m}.{end}".lstrip(".") for m in modules for end in ("bias", "out_proj.weight"))
    if any(map(arrays.is_plain_layer, scoped)) or any(name in arrays.by_name for name in beside):
        return ""
    return "computed by the exporter outside a Linear, perhaps from a parameter and a fixed table"


def _kind(arrays: Arrays, array: Tensor, roles: set[Role]) -> tuple[Kind, str]:
    name, noted = parameter_name(array), noted_of(array)
    if not is_float(array.dtype):
        return "setting", NOT_FLOAT
    if "statistic" in roles or _STATISTIC_NAME.search(name):
        return "statistic", "a running statistic"
    if "setting" in roles:
        return "setting", _SETTING
    if noted is not None:
        is_scalar = array.size == 1 and not any(noted[:2])
        return ("setting", "a scalar constant") if is_scalar else _by_notes(array, noted)
    if is_paddle_parameter(name):
        return "parameter", ""
    # The legacy exporter names so only what it has computed from a parameter or a buffer.
    is_nameless = is_generated(str(array.name)) and not str(array.name).startswith("onnx::")
    if array.size == 1 and not roles and (is_nameless or _CONSTANT_NAME.search(name)):
        return "setting", "a scalar constant"
    if is_mask(first_rows(array)):
        return "setting", "a mask"
    if _TABLE_NAME.search(name):
        return "setting", _TABLE
    if array.ndim == 0 and not roles:
        return "unknown", "a scalar, which may be a constant"
    if array in arrays.declared:
        return "parameter", ""
    if not roles:
        return "unknown", "in no layer, so it may be a fixed table"
    if roles != {"vector"} and not is_layers_name(name) and _looks_fixed(array, roles):
        return "unknown", "with numbers that look like a fixed table"
    doubt = _legacy_doubt(arrays, array, roles)
    return "unknown" if doubt else "parameter", doubt


def _legacy_caveat(arrays: Arrays, array: Tensor, roles: set[Role]) -> str:
    """What PyTorch's legacy exporter leaves open."""
    users, name = arrays.users(array), parameter_name(array)
    if str(array.name).startswith("onnx::Conv"):
        return FOLDED_NORM
    if not any(user.name.startswith("/") for user in users):
        return ""
    numbers, modules = first_rows(array), arrays.modules(array)
    if name and not _PYTORCH_NAME.fullmatch(name):
        return "used as a layer uses its weights, though it may be a buffer"
    if "embedding" in roles and not storage_of(array).array().any(-1).all():
        return "an embedding with a row of zeros, which PyTorch keeps if that is its padding_idx"
    if len({first_call(module, modules) for module in modules}) > 1 and not is_distinctive(numbers):
        return "one array for several modules, which may have been separate and only equal"
    return ""


def _caveat(arrays: Arrays, array: Tensor, roles: set[Role]) -> str:
    calls = list(filter(None, map(call_behind, arrays.users(array))))
    if any(call.absorbs_norm for call in calls):
        return FOLDED_NORM
    if any(call.has_padding_row for call in calls):
        return "an embedding whose row at padding_idx is trained too"
    file = array.graph._file if array.graph else None
    is_legacy = file is not None and not calls and not noted_of(array) and file.producer != GENAI
    return _legacy_caveat(arrays, array, roles) if is_legacy else ""


def _labels(arrays: Arrays, array: Tensor) -> list[str]:
    name = parameter_name(array)
    if name == array.name:
        return []
    nodes = [user.name for user in arrays.users(array)]
    stem = str(array.name).rpartition("_")[0]
    end = "bias" if stem == "onnx::Add" or (stem, array.ndim) == ("onnx::Conv", 1) else "weight"
    modules = [] if name.endswith("bias") else [f"{each}.{end}" for each in arrays.modules(array)]
    return list(filter(None, (name, *nodes, *modules)))


def parameters_of(arrays: Arrays, apart: Container[str] = ()) -> dict[str, Parameter]:
    """Say what each array is. One that is tied to another is listed only among its copies.

    Args:
        arrays: The arrays, and the nodes that use them.
        apart: Names that the user has given. Two of them are tied only where that is sure.
    """
    roles, quantised = roles_of(arrays), quantisations(arrays)
    kinds = {array: _kind(arrays, array, roles.get(array, set())) for array in arrays.names}
    learned = [array for array, (kind, _) in kinds.items() if kind in ("parameter", "unknown")]
    copies: dict[Tensor, dict[Tensor, Tie]] = {array: {} for array in kinds}
    for array, tie in ties_among(arrays, learned, roles).items():
        if tie.is_sure or not all(arrays.names[t] in apart for t in (array, tie.original)):
            copies[tie.original][array] = tie
            del copies[array]
    overlaps = overlaps_among(arrays, [array for array in learned if array in copies])
    found = {}
    for array, ties in copies.items():
        whole, name = [array, *ties], arrays.names[array]
        # A matrix may have its role only as a transposed copy.
        kind, reason = next((kinds[t] for t in whole if kinds[t][0] == "parameter"), kinds[array])
        if array in quantised and array.ndim > 1:
            kind, reason = "parameter", "quantised"
        caveat = _caveat(arrays, array, roles.get(array, set())) if not reason else ""
        if doubtful := [arrays.names[t] for t, tie in ties.items() if not tie.is_sure]:
            caveat = f"tied to the equal {doubtful[0]!r}. Name both in full if they are separate"
        elif array in overlaps:
            other = arrays.names[overlaps[array]]
            caveat = f"trained apart from {other!r}, though the two share numbers"
        labels = [label for each in whole for label in _labels(arrays, each)]
        tied = {arrays.names[t]: (t, tie.is_transposed) for t, tie in ties.items()}
        found[name] = Parameter(
            name, array, kind, reason, caveat, labels, tied, quantised.get(array)
        )
    return found
