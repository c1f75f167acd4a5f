"""Telling models apart, so that a state or a trained weight never goes to the wrong one."""

import hashlib
import json
from collections.abc import Container, Mapping

import numpy as np

from ...builder.dtypes import FLOAT32, FLOAT64, HALVES
from ...builder.files.description import structure_digest
from ...builder.files.storage import Storage
from ...builder.graph import Graph
from ...builder.ir.tensor import Tensor
from ...export.model import assemble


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


def _operators(graph: Graph) -> list[str]:
    """Of the graph's values, as the file lists them, whatever loading has moved or added."""
    lifted, added = (graph._file.lifted, graph._file.notes.added) if graph._file else ({}, {})
    operators = [graph[n].node.origin.op for n in graph if n not in lifted and n not in added]
    start = next(
        (i for i, op in enumerate(operators) if op not in ("Input", "Weight")), len(operators)
    )
    for position in sorted(p for _, p in lifted.values() if p is not None):
        operators.insert(start + position, "Constant")
    return operators


def _is_lifted(weight: Tensor) -> bool:
    return bool(weight.graph and weight.graph._file and weight.name in weight.graph._file.lifted)


def fingerprint(
    graph: Graph,
    weights: Mapping[str, Tensor],
    changing: Container[str],
    alphas: Mapping[str, float],
    adapted: Container[Tensor] = (),
) -> str:
    """Of the operators, the shapes of the weights and the numbers of the frozen ones.

    Stored states hold it, so it must not change. That is why the weights in Constant nodes and
    bodies count only if one of them is trained or adapted.
    """
    graphs = graph, *called_models(graph, weights)
    operators = " ".join(op for each in graphs for op in _operators(each))
    if not any(_is_lifted(w) and (name in changing or w in adapted) for name, w in weights.items()):
        weights = {name: weight for name, weight in weights.items() if not _is_lifted(weight)}
    return _digest(operators + (json.dumps(alphas) if alphas else ""), _storages(weights), changing)


def weights_digest(graph: Graph) -> str:
    """Of all the initializers, which alone tell two models of one architecture apart."""
    return _digest("", _storages({n: w for n, w in graph.weights.items() if not _is_lifted(w)}), ())


def computation_digest(graph: Graph, y: Tensor) -> str:
    """Of how `y` is computed from the graph's inputs and weights, with every axis and constant."""
    model, stored = assemble({"y": y})
    return _digest(structure_digest(model.graph, ()), stored, graph.weights)
