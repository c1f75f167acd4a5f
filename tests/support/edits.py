"""Edits that change no mathematics, and so must change no derivative.

Each takes y, the Tensors that a derivative will be taken with respect to, and a seed, and returns
the edited y.
"""

import itertools
import random

import numpy as np

import onnxgrad as og
from onnxgrad.builder import primitives as P
from onnxgrad.builder.ir.interpreter import Interpreter
from onnxgrad.builder.ir.node import reapply
from onnxgrad.builder.ir.walk import ancestors

_NUMBERS = itertools.count()


class _Editor(Interpreter):
    def __init__(self, edit):
        self._edit = edit

    def visit(self, node, env):
        y = node.outputs[0]
        is_plain = len(node.outputs) == 1 and y.has_rank and y.dtype.kind == "f"
        operands = [env.get(operand, operand) for operand in node.inputs]
        # Aliases carry notes on their operand itself, which users cannot separate from it.
        if is_plain and node.op.kind not in ("alias", "leaf") and node.op is not P.Fused:
            edited = self._edit(node, operands)
            if edited is not None:
                return [edited]
        return super().visit(node, env)


def _edited(y, xs, edit):
    kept, env = set(ancestors(xs)), {}
    _Editor(edit).run([node for node in ancestors([y]) if node not in kept], env)
    return env.get(y, y)


def round_trips(y, xs, seed):
    """Flatten values and give them their shape back, or transpose them twice."""
    choose = random.Random(seed)

    def edit(node, operands):
        if node.inputs and choose.random() < 0.5:
            (x,) = reapply(node, operands)
            return x.T.T if x.ndim == 2 and seed % 2 else x.reshape(x.size, 1, 1).reshape(x.shape)

    return _edited(y, xs, edit)


def steps_in_columns(y, xs, seed):
    """Do some elementwise steps on columns, so that a reshape stands between two steps."""
    choose = random.Random(seed)

    def edit(node, operands):
        dims = node.outputs[0].dims
        fits = all(x.dims in (dims, ()) for x in node.inputs) and node.op is not P.Clip
        if node.op.elementwise and dims and fits and choose.random() < 0.4:
            columns = [x.reshape(x.size, 1) if x.ndim else x for x in operands]
            (column,) = reapply(node, columns)
            return column.reshape(next(x.shape for x in operands if x.ndim))

    return _edited(y, xs, edit)


def stored_constants(y, xs, seed):
    """Store each scalar as a weight, as exporters do."""
    graph = xs[0].graph

    def edit(node, operands):
        if node.op is P.Constant and node.outputs[0].size == 1:
            return graph.weight(f"stored{next(_NUMBERS)}", node.outputs[0].value)

    return _edited(y, xs, edit)


def unrelated_derivative(y, xs, seed):
    """Add a second derivative that is 0, of a function of another weight."""
    graph = xs[0].graph
    z = graph.weight(f"z{next(_NUMBERS)}", np.zeros([], y.dtype))
    return y + og.grad(og.grad(z**3, z), z)


EDITS = [round_trips, steps_in_columns, stored_constants, unrelated_derivative]


def stripped(model):
    """The model without the metadata of its nodes, as some optimizers leave it."""
    pending = [model.graph]
    for graph in pending:
        for node in graph.node:
            del node.metadata_props[:]
            pending += (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return model
