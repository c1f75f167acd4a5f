"""Writing adapters under the modules that peft will find, or refusing where there are none.

peft finds a layer by its path in the PyTorch model, which an ONNX file keeps only in the names of
its weights and nodes. `peft_notes` works the paths out when the step is made, and notes why a layer
has none. onnxruntime-genai's builder also renames and packs layers. That is undone by the model's
type: an adapter of `qkv_proj` may become three that share one A.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ...builder.dtypes import Array
from ...builder.errors import ModelError
from ...export.atomic import replacing
from ...gradgen.analysis.parameters import (
    GENAI,
    Arrays,
    Layer,
    Product,
    module_path,
    parameter_name,
)
from .._files import Parts, PathLike, PeftNotes
from .adapters import Adapter, factor_names

_UNKNOWN_MODULE = "the file does not tell which module it was"
_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = re.compile(r"lm_head|.*\.(self_attn\.(qkv|[qkvo])|mlp\.(gate|up|down))_proj")
_LFM2 = {
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    r"self_attn\.o_proj": "self_attn.out_proj",
}
_QWEN3_5 = {
    r"^model\.": "model.language_model.",
    r"linear_attn\.(qkv|[abz])_proj": r"linear_attn.in_proj_\1",
}
_SHARED_EXPERT = {r"mlp\.": "mlp.shared_expert.", r"\.shared_expert_gate": r".mlp\g<0>"}
_LIKE_LLAMA = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gptoss granite smollm3 phi3"
# onnxruntime-genai's builder names all models as Llama. For each type, how transformers differs.
_RENAMED: dict[str, Mapping[str, str]] = {
    **{name: {} for name in _LIKE_LLAMA.split()},
    "phi": {r"self_attn\.o_proj": "self_attn.dense"},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED_EXPERT,
}
_JOINED_IN_PHI3 = {"qkv_proj": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}


class _Factors(NamedTuple):
    a: Array
    b: Array
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.a)


def _model_type(path: Path | None) -> str:
    """From the builder's configuration beside the file, or "" if that is not there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path is not None:
            config = json.loads(path.with_name("genai_config.json").read_bytes())
            return str(config["model"]["type"])
    return ""


def _obstacle(arrays: Arrays, product: Product) -> str:
    """Why peft cannot put the same adapter on this layer of a PyTorch model."""
    origin, window, name = product.origin, product.window or {}, parameter_name(product.weight)
    if product.is_inside:
        return "it is a part of a fused attention, which has lost the names of its modules"
    if product.y_grid:
        return "its adapter was trained on a result that is rounded to integers"
    is_padded = product.x.node.origin.op == "Pad" and module_path(product.x.node.origin)
    if window and is_padded == module_path(origin) != "":
        return "peft pads a convolution's adapter only with zeros"
    if max(window.get("group", 1), *window.get("dilations", ()), 1) > 1:
        return "peft has no such adapter for a convolution with groups or dilation"
    if arrays.has_module(origin):
        is_folded = str(product.weight.name).startswith("onnx::Conv")
        if is_folded or not arrays.is_plain_layer(origin):
            return "it is not a Linear or a Conv that is called as a module, with no norm folded in"
        return ""
    owner, _, end = name.rpartition(".")
    if end != "weight" or f"{owner.removesuffix('out_proj')}in_proj_bias" in arrays.by_name:
        return _UNKNOWN_MODULE
    return ""


def _true_paths(arrays: Arrays) -> dict[str, set[str]]:
    """For the paths in the legacy exporter's node names, those that the weights' names give.

    The first leave out a container that is never called, such as a ModuleDict.
    """
    paths = defaultdict(set)
    for array in arrays.names:
        owner = parameter_name(array).rpartition(".")[0]
        for module in arrays.modules(array) if owner else ():
            (parent, _, last), (true_parent, _, true_last) = (
                m.rpartition(".") for m in (module, owner)
            )
            if last == true_last:
                paths[module].add(owner)
                paths[parent].add(true_parent)
    return paths


def _true_path(module: str, paths: Mapping[str, set[str]]) -> str:
    """From the nearest module around it that has a named weight, or "" if that leaves a choice."""
    parts = module.split(".")
    for depth in reversed(range(len(parts) + 1)):
        if found := paths.get(".".join(parts[:depth])):
            return ".".join([*found, *parts[depth:]]).lstrip(".") if len(found) == 1 else ""
    return module


def peft_notes(
    arrays: Arrays, layers: Mapping[str, Layer], adapters: Mapping[str, Adapter]
) -> PeftNotes:
    """What `write_peft_folder` will need to know of the model."""
    firsts = {module: adapter.layer.products[0] for module, adapter in adapters.items()}
    files = [p.weight.graph._file for p in firsts.values() if p.weight.graph]
    dropout = float(max((adapter.lora.dropout for adapter in adapters.values()), default=0))
    if built := [file for file in files if file and file.producer == GENAI]:
        widths = {module: len(layer.columns) for module, layer in layers.items()}
        return PeftNotes({}, {}, dropout, _model_type(built[0].path), widths)
    obstacles = {module: _obstacle(arrays, product) for module, product in firsts.items()}
    paths, names = _true_paths(arrays) if adapters else {}, {}
    for module, product in firsts.items():
        if not parameter_name(product.weight):
            names[module] = _true_path(module, paths)
            obstacles[module] = obstacles[module] or _UNKNOWN_MODULE * (not names[module])
    return PeftNotes({m: why for m, why in obstacles.items() if why}, names, dropout)


def _refusal(module: str, why: str) -> ModelError:
    return ModelError(
        f"cannot write an adapter that gives peft the trained model. It would not fit {module!r}, "
        f"because {why}. Use write_model, or train without that layer."
    )


def _split(
    adapters: Mapping[str, _Factors], widths: Mapping[str, int]
) -> Iterator[tuple[str, _Factors]]:
    """An adapter of packed queries, keys and values is three that have the same A."""
    for module, factors in adapters.items():
        parent, _, last = module.rpartition(".")
        names = [f"{parent}.{part}" for part in _QKV]
        if last == "qkv_proj" and all(name in widths for name in names):
            parts = np.split(factors.b, np.cumsum([widths[name] for name in names[:2]]))
            yield from ((n, factors._replace(b=b)) for n, b in zip(names, parts, strict=True))
        else:
            yield module, factors


def _in_one(module: str, widths: Mapping[str, int]) -> tuple[str, int, int]:
    """The module of Phi-3 that has this one's outputs, and how many come before and after."""
    parent, _, last = module.rpartition(".")
    for whole, parts in _JOINED_IN_PHI3.items():
        if last in parts:
            sizes, place = [widths[f"{parent}.{part}"] for part in parts], parts.index(last)
            return f"{parent}.{whole}", sum(sizes[:place]), sum(sizes[place + 1 :])
    return module, 0, 0


def _known_type(notes: PeftNotes, given: str | None) -> str:
    model_type = given or notes.model_type
    advice = (
        "Give write_adapter the model_type that genai_config.json has, one of: "
        f"{', '.join(_RENAMED)}."
    )
    if not model_type and all(map(_LLAMA.fullmatch, notes.widths)):
        warnings.warn(
            "there was no genai_config.json beside the model, so the adapter has Llama's modules. "
            f"For Phi-3, whose files look the same, peft would load only a part of it. {advice}",
            stacklevel=5,
        )
        return "llama"
    if model_type not in _RENAMED:
        raise ModelError(
            "cannot write an adapter for peft: onnxruntime-genai's builder has renamed the modules"
            f", and their first names are not known for {model_type or 'a model without a type'}. "
            f"{advice} For any other model, use write_model."
        )
    return model_type


def _as_in_transformers(
    adapters: Mapping[str, _Factors], notes: PeftNotes, given: str | None
) -> dict[str, _Factors]:
    model_type, found = _known_type(notes, given), dict[str, _Factors]()
    is_phi3 = model_type == "phi3"
    for module, own in adapters.items() if is_phi3 else _split(adapters, notes.widths):
        if ".moe." in module:
            raise _refusal(module, "the router of the experts is no Linear in transformers")
        name, *margins = _in_one(module, notes.widths) if is_phi3 else (module, 0, 0)
        for pattern, replacement in _RENAMED[model_type].items():
            name = re.sub(pattern, replacement, name)
        own = own._replace(b=np.pad(own.b, [margins, [0, 0]]))
        if first := found.get(name):
            # Two adapters on one layer are one whose rank is the sum of theirs.
            a, b = (
                np.vstack([first.a, own.a]),
                np.hstack([first.b, own.b * (own.scale / first.scale)]),
            )
            own = _Factors(a, b, first.scale * len(a))
        found[name] = own
    return found


def _by_module(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The default, and if they differ each value. peft takes the first name that fits a module."""
    exact = {module: int(v) if v == int(v) else v for module, v in values.items()}
    longest_first = sorted(exact.items(), key=lambda item: -len(item[0]))
    return next(iter(exact.values())), dict(longest_first) if len({*exact.values()}) > 1 else {}


def write_peft_folder(
    folder: PathLike, weights: Mapping[str, Array], parts: Parts, model_type: str | None
) -> None:
    alphas, root, notes = parts.alphas, parts.root, parts.peft
    if not alphas:
        raise ModelError("this step trains no LoRA, so it has no adapter. Use write_model.")
    factors = {name for module in alphas for name in factor_names(module)}
    if others := [name for name in weights if name not in factors]:
        raise ModelError(
            f"this step also changes {others[0]!r}, which an adapter cannot hold. Use write_model."
        )
    for module, why in notes.obstacles.items():
        raise _refusal(module, why)
    adapters = {}
    for module, alpha in alphas.items():
        a, b = (weights[name] for name in factor_names(module))
        adapters[notes.names.get(module, module)] = _Factors(a, b, alpha)
    if notes.widths:
        adapters = _as_in_transformers(adapters, notes, model_type)
    prefix = f"{root}." if root else ""
    if outside := [module for module in adapters if not module.startswith(prefix)]:
        raise ModelError(
            f"cannot write the adapter, since the module {outside[0]!r} is not inside {root!r}. "
            "Give write_adapter a root that holds all the adapted modules."
        )
    adapters = {module.removeprefix(prefix): own for module, own in adapters.items()}
    rank, ranks = _by_module({module: len(own.a) for module, own in adapters.items()})
    alpha, alphas = _by_module({module: own.alpha for module, own in adapters.items()})
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": notes.dropout,
        "fan_in_fan_out": parts.fan_in_fan_out,
        "target_modules": list(adapters),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
    }
    tensors = {
        f"base_model.model.{name}": np.ascontiguousarray(array)
        for module, own in adapters.items()
        for name, array in zip(factor_names(module), (own.a, own.b), strict=True)
    }
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise ModelError(f"cannot make the folder {folder!r}: {error}. Choose another.") from None
    paths = Path(folder, "adapter_model.safetensors"), Path(folder, "adapter_config.json")
    with replacing(*paths) as (numbers, settings):
        numbers.write(safetensors.numpy.save(tensors, {"format": "pt"}))
        settings.write(json.dumps(config, indent=2).encode() + b"\n")
