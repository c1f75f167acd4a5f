"""Putting trained weights into a model file, and changing nothing else."""

import os
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
from onnx import TensorProto, numpy_helper

from ..builder.dtypes import HALVES, Array, tangent_dtype
from ..builder.errors import ModelError
from ..builder.files.external import external_tensors, point_at
from ..builder.files.reading import read
from ..builder.files.storage import ArrayStorage, Storage
from ..builder.files.text import declared_in, serialized
from ..builder.graph import Graph
from ..builder.importer.load import load
from ..export.atomic import writable_path, writing
from ..export.write import append_data, refuse_own_data
from ._files import Parts, PathLike
from ._lora.adapters import factor_names
from ._lora.writing import Merging
from ._weights.identity import weights_digest

_NUMBERS = ("float_data", "int32_data", "double_data")


def _fitted(name: str, array: Array, old: Storage | None, model: PathLike) -> Array:
    if old is None or old.shape != array.shape or tangent_dtype(old.dtype) != array.dtype:
        found = "no" if old is None else f"a {old.dtype} {list(old.shape)}"
        raise ModelError(
            f"{os.fspath(model)!r} has {found} weight {name!r}, and the trained one is "
            f"{array.dtype} {list(array.shape)}. Give the model that the step was made from. If "
            "you added weights to its Graph, first write that model with og.save."
        )
    with np.errstate(over="ignore"):
        fitted = array.astype(old.dtype, copy=False)
    if old.dtype in HALVES and (np.isinf(fitted) & np.isfinite(array)).any():
        raise ModelError(f"{name!r} has outgrown {old.dtype}. Use a float32 export of the model.")
    return fitted


def _share(graph: Graph, weights: Mapping[str, Array], parts: Parts) -> dict[str, str]:
    """Which of the trained tensors are this model's, and under which names."""
    digest = weights_digest(graph)
    same = [model.names for model in parts.called if model.digest == digest]
    candidates = [names for names in same if names]
    if not same:
        # It is another export, or holds trained weights already. The whole graph is one such.
        adapters = {name for module in parts.alphas for name in factor_names(module)}
        everything = {name: name for name in weights}
        candidates = [
            names
            for names in (everything, *(model.names for model in parts.called))
            if names and all(own in graph.weights for n, own in names.items() if n not in adapters)
        ]
        if everything in candidates and not adapters:
            return everything
    if len(candidates) != 1:
        raise ModelError(
            f"{'several' if candidates else 'none'} of the models that the step trains may be this "
            "one. Give the very file that was loaded, or take the arrays from `weights()`."
        )
    return candidates[0]


def write_back(
    source: PathLike, weights: Mapping[str, Array], parts: Parts, path: PathLike
) -> None:
    target = writable_path(path)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"give the model by its path, not as a {type(source).__name__}.")
    _, stored, folder = read(source)
    model, alphas = declared_in(source), parts.alphas
    graph = load(source) if alphas or parts.called else Graph()
    if parts.called:
        names = _share(graph, weights, parts)
        weights = {own: weights[name] for name, own in names.items()}
        firsts = {factor_names(module)[0]: alpha for module, alpha in alphas.items()}
        suffix = factor_names("")[0]
        alphas = {own.removesuffix(suffix): firsts[n] for n, own in names.items() if n in firsts}
    if alphas:
        merged = Merging(model.graph, graph, weights, alphas).matrices
        factors = {name for module in alphas for name in factor_names(module)}
        weights = {name: array for name, array in weights.items() if name not in factors} | merged
    dense = {tensor.name: tensor for tensor in model.graph.initializer}
    # Holding on to each tensor keeps its Python object, and so its id, the same.
    replaced: dict[int, Storage] = {}
    for name, array in weights.items():
        new = _fitted(name, array, stored[name] if name in dense else None, source)
        tensor = dense[name]
        if tensor.data_location == TensorProto.EXTERNAL:
            replaced[id(tensor)] = ArrayStorage(new)
        else:
            for field in _NUMBERS:
                tensor.ClearField(field)
            tensor.raw_data = numpy_helper.from_array(new).raw_data

    external = [(tensor, folder.storage(tensor)) for tensor in external_tensors(model)]
    refuse_own_data(target, [storage for _, storage in external])
    offsets: list[int] = []

    def write(file: BinaryIO, location: str = "") -> None:
        for (tensor, old), offset in zip(external, offsets, strict=True):
            point_at(tensor, location, offset, old.nbytes)
        file.write(serialized(model, path))

    with writing() as transaction:
        if external:
            data = transaction.model_data(path, write)
            offsets += [append_data(data, replaced.get(id(t), old)) for t, old in external]
        else:
            write(transaction.file(path))
