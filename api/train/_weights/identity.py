"""Telling models apart, so that a state or a trained weight never goes to the wrong one."""

import hashlib
import json
from collections.abc import Container, Mapping

import numpy as np

from ...builder.dtypes import FLOAT32, FLOAT64, HALVES
from ...builder.files.storage import Storage
from ...builder.graph import Graph
from ...builder.ir.tensor import Tensor


def _digest(text: str, weights: Mapping[str, Storage], without: Container[str]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, storage in weights.items():
        digest.update(json.dumps([name, storage.dtype.name, storage.shape]).encode())
        for chunk in storage.chunks() if name not in without and storage.has_raw_form else ():
            digest.update(chunk)
    return digest.hexdigest()[:32]


def numbers_digest(storage: Storage) -> str:
    """Of a weight's shape and numbers. Floats count as float32, so a cast copy has the same."""
    is_cast = storage.dtype in (*HALVES, FLOAT64)
    digest = hashlib.sha256(f"{FLOAT32 if is_cast else storage.dtype} {storage.shape}".encode())
    for chunk in storage.chunks() if storage.has_raw_form else ():
        with np.errstate(all="ignore"):
            cast = np.frombuffer(chunk, storage.dtype).astype(FLOAT32).data if is_cast else chunk
        digest.update(cast)
    return digest.hexdigest()[:24]


def _storages(weights: Mapping[str, Tensor]) -> dict[str, Storage]:
    return {name: weight.node.attrs["storage"] for name, weight in weights.items()}


def called_models(graph: Graph, weights: Mapping[str, Tensor]) -> list[Graph]:
    owners = dict.fromkeys(weight.graph for weight in weights.values())
    return [owner for owner in owners if owner is not None and owner is not graph]


def fingerprint(
    graph: Graph,
    weights: Mapping[str, Tensor],
    changing: Container[str],
    alphas: Mapping[str, float],
) -> str:
    """Of the operators, the shapes of the weights and the numbers of the frozen ones."""
    graphs = graph, *called_models(graph, weights)
    operators = " ".join(each[name].node.origin.op for each in graphs for name in each)
    return _digest(operators + (json.dumps(alphas) if alphas else ""), _storages(weights), changing)


def weights_digest(graph: Graph) -> str:
    """Of all the numbers, which alone tell two models of one architecture apart."""
    return _digest("", _storages(graph.weights), ())
