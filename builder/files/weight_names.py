"""What the name of a stored array tells, by the habits of exporters and quantisers."""

import re

# What ONNX Runtime's quantisers add to the name of a weight.
_PACKED_SUFFIX = re.compile(r"_(Q\d|Bnb4|DQ_Q\d|quantized)$")
# Exporters forget the name of a weight that they transpose or fold, and a constant never had one.
_GENERATED = re.compile(
    r"(onnx::\w+_|val_|_v_)?\d+|.*_output_\d+|const_fold_opt__\d+"
    r"|(p2o\.)?helper\.constant\.\d+"
)
_RESULT = re.compile(r".*/([A-Za-z]+)(_\d+)?_output_\d+")
_PADDLE = re.compile(r".+\.[wb]_\d+")
_LAYERS = re.compile(
    r"((.*[./_])?(q?weights?|bias(es)?|kernel|gamma|beta)(_\w+)?|.*\.running_(mean|var))(:0)?"
)


def unpacked_name(name: str) -> str:
    """The name of the float weight from which a quantiser made this one."""
    return _PACKED_SUFFIX.sub("", name)


def is_generated(name: str) -> bool:
    return bool(_GENERATED.fullmatch(name))


def folded_operator(name: str) -> str:
    """The operator whose result an optimiser has stored, as PyTorch's legacy names tell, or ""."""
    found = _RESULT.fullmatch(name)
    return found[1] if found else ""


def is_paddle_parameter(name: str) -> bool:
    """Paddle numbers what a layer creates as a parameter: `conv2d_3.w_0`, `conv2d_3.b_0`."""
    return bool(_PADDLE.fullmatch(name))


def is_layers_name(name: str) -> bool:
    """Whether it is named as frameworks name the arrays of their layers, such as `fc.bias`."""
    return is_paddle_parameter(name) or bool(_LAYERS.fullmatch(name))
