"""Colouring only the middle of a linear graph, as finite elements are assembled.

The graph often starts by gathering and ends by scattering, with coefficients that are whole numbers
whatever the feeds. Between those ends each spring or interval stands alone, and needs few colours.
Each entry is then a known sum of the middle's entries.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import Array, is_float
from ...builder.ir.node import Node
from ...builder.ir.tensor import Tensor
from ...builder.match import VIEWS
from ...builder.substitution import Substitution
from ..analysis.activity import active_nodes, value_inputs
from . import patterns
from .colouring import Part, colour_general
from .knowledge import Knowledge
from .patterns import TooManyEntries, offsets, ranges
from .products import Jacobian, LinearMap, narrow_ints, places_of, products_of
from .rules import passed_on

# The share of the whole graph's work below which assembling is chosen, and the work of one term.
_WORTHWHILE, _WORK_OF_A_TERM = 0.7, 2
# Terms are held for every node of the ends, so their number bounds the memory of the set-up.
_MOST_TERMS = 10_000_000


class _Terms(NamedTuple):
    """Each adds `factors` times the product's element `places` to the entry (elements, columns).

    The place -1 stands for the number 1.
    """

    elements: Array
    columns: Array
    places: Array
    factors: Array

    def at(self, index: Array) -> "_Terms":
        return _Terms(*(field[index] for field in self))


def _joined(parts: Iterable[_Terms]) -> _Terms:
    return _Terms(*map(np.concatenate, zip(*parts, strict=True)))


def _is_free(node: Node) -> bool:
    return node.op.linear and node.op.kind in ("alias", "reshape")


def _is_in_place(node: Node) -> bool:
    return _is_free(node) or node.op in (P.Add, P.Sub, P.Neg)


class _Stages:
    """The nodes of a linear graph: a fixed start, the middle, and a fixed end."""

    def __init__(self, result: Tensor, seed: Tensor, known: Knowledge) -> None:
        self._known = known
        nodes, self.tangents = active_nodes([result], [seed], {seed}, value_inputs)
        fixed = set(filter(self._is_fixed, nodes))
        self.start: list[Node] = []
        early = {seed}
        for node in nodes:
            if node in fixed and early.issuperset(self.operands(node)):
                self.start.append(node)
                early.update(node.outputs)
        rest = [node for node in nodes if node.outputs[0] not in early]
        before_middle: set[Tensor] = set()
        for node in reversed(rest):
            if node not in fixed or node.outputs[0] in before_middle:
                fixed.discard(node)
                before_middle.update(self.operands(node))
        self.middle: list[Node] = []
        self.end: list[Node] = []
        inner: set[Tensor] = set()
        for node in rest:
            # Adding two results of the middle in place saves terms.
            if node not in fixed or (_is_in_place(node) and inner.issuperset(self.operands(node))):
                self.middle.append(node)
                inner.update(node.outputs)
            else:
                self.end.append(node)
        self.inputs = [x for x in self._read_by(self.middle) if x in early]
        self.outputs = [x for x in self._read_by(self.end, result) if x in inner]

    def operands(self, node: Node) -> list[Tensor]:
        return [x for x in value_inputs(node) if x in self.tangents]

    def _read_by(self, nodes: Iterable[Node], *more: Tensor) -> Iterable[Tensor]:
        return dict.fromkeys([*(x for node in nodes for x in self.operands(node)), *more])

    def _is_fixed(self, node: Node) -> bool:
        moves = node.op.kind in (*VIEWS, "placement", "scatter", "sum") or node.op is P.ReduceSum
        return (moves or _is_in_place(node)) and all(
            (self._known.shape(x) if is_float(x.dtype) else self._known.value(x)) is not None
            for x in (*node.inputs, *node.outputs)
        )

    def size(self, tensor: Tensor) -> int:
        return math.prod(self._known.extent(tensor))

    def work(self, nodes: Iterable[Node]) -> int:
        """For one colour."""
        return sum(self.size(y) for node in nodes if not _is_free(node) for y in node.outputs)

    def moves(self, node: Node, position: int) -> tuple[Array, Array] | None:
        """The elements of the result and of an operand that are tied, unless they are alike."""
        x = node.inputs[position]
        if _is_in_place(node) and self.size(x) == self.size(node.outputs[0]):
            return None
        own = patterns.identity(self._known.extent(x))
        inputs = [own if i == position else None for i in range(len(node.inputs))]
        return passed_on(self._known, node, inputs)[0].coordinates()


def _matches(terms: _Terms, sources: Array, most: float) -> tuple[Array, Array]:
    """Each position in `sources` with each term of the element that it names."""
    counts = np.bincount(terms.elements, minlength=sources.max(initial=0) + 1)
    lengths = counts[sources]
    if lengths.sum() > most:
        raise TooManyEntries(int(lengths.sum()))
    found = np.argsort(terms.elements, kind="stable")[ranges(offsets(counts)[sources], lengths)]
    return np.repeat(np.arange(sources.size), lengths), found


def _pass(stages: _Stages, nodes: Sequence[Node], found: dict[Tensor, _Terms], most: float) -> None:
    def through(node: Node) -> Iterator[_Terms]:
        for position, x in enumerate(node.inputs):
            if x in found:
                terms, moves = found[x], stages.moves(node, position)
                if moves is not None:
                    pairs, matched = _matches(terms, moves[1], most)
                    terms = terms.at(matched)._replace(elements=moves[0][pairs])
                is_negated = node.op is P.Neg or (node.op is P.Sub and position == 1)
                yield terms._replace(factors=-terms.factors) if is_negated else terms

    for node in nodes:
        found[node.outputs[0]] = terms = _joined(through(node))
        # Counting all that has been made bounds the time too.
        most -= terms.places.size / 16
        if terms.places.size > most:
            raise TooManyEntries(terms.places.size)


def _middle(stages: _Stages, known: Knowledge, order: int) -> Jacobian:
    """The middle, from its inputs end to end to its outputs likewise."""
    lengths, first = list(map(stages.size, stages.inputs)), stages.inputs[0]
    seed = P.placeholder(first, dims=(sum(lengths),))
    pieces = zip(stages.inputs, ops.split_lengths(seed, lengths, 0), strict=True)
    cuts = {x: ops.assume_shape(ops.reshape(t, known.extent(x)), x.dims) for x, t in pieces}
    results = zip(Substitution(stages.outputs, cuts).outputs, stages.outputs, strict=True)
    result = ops.concatenate([ops.reshape(new, [stages.size(old)]) for new, old in results])
    return Jacobian(LinearMap(result, seed, known.extent(result), (sum(lengths),)), order)


def _merged(terms: _Terms, entries: Array) -> tuple[Array, Array, Array]:
    """The entries, places and factors of the terms, in order, with each place once in an entry."""
    keys = terms.elements << 32 | terms.columns
    positions = np.minimum(np.searchsorted(entries, keys), entries.size - 1)
    is_kept = entries[positions] == keys
    # A term of 0 for every entry gives one to those that have none.
    pairs = np.append(np.arange(entries.size) << 32, (positions << 32 | terms.places + 1)[is_kept])
    pairs, inverse = np.unique(pairs, return_inverse=True)
    factors = np.bincount(inverse[entries.size :], terms.factors[is_kept], pairs.size)
    positions, places = pairs >> 32, (pairs & 0xFFFFFFFF) - 1
    is_kept = (factors != 0) | (np.bincount(positions, factors != 0) == 0)[positions] & (places < 0)
    return positions[is_kept], places[is_kept], factors[is_kept]


def _sums(products: Tensor, entries: Array, places: Array, factors: Array) -> tuple[Tensor, Array]:
    """A table that holds each sum of terms, and where."""
    dtype, size, is_number = products.dtype, int(products.shape[0]), places < 0
    numbers, which = np.unique(np.append(factors[is_number], 0), return_inverse=True)
    places[is_number], factors[is_number] = size + which[:-1], 1
    table = ops.concatenate([products, ops.constant(numbers, dtype)])
    counts = np.bincount(entries)
    starts = offsets(counts)[:-1]
    located, pieces, end = places[starts], [table], size + numbers.size
    # Sums of about one length are gathered together, with zeros to fill them up.
    widths = np.where((counts == 1) & (factors[starts] == 1), 0, 2 ** np.ceil(np.log2(counts)))
    for width in np.unique(widths[widths > 0]):
        chosen = np.flatnonzero(widths == width)
        slots = np.arange(counts[chosen].max())[:, None]
        terms = starts[chosen] + np.minimum(slots, counts[chosen] - 1)
        index = np.where(slots < counts[chosen], places[terms], size + which[-1])
        rows = ops.reshape(P.TakeAlong(table, narrow_ints(index.ravel()), axis=0), index.shape)
        if (factors[terms] != 1).any():
            rows = rows * ops.constant(factors[terms], dtype)
        pieces.append(ops.sum(rows, 0))
        located[chosen], end = end + np.arange(chosen.size), end + chosen.size
    return ops.concatenate(pieces), located


def _terms(stages: _Stages, whole: LinearMap, middle: _Terms, most: float) -> _Terms:
    """Those of the whole graph. The columns of `middle` are the elements of its inputs."""
    size = math.prod(whole.seed_shape)
    own = np.arange(size)
    found = {whole.seed: _Terms(own, own, np.full(size, -1), np.ones(size))}
    _pass(stages, stages.start, found, most)
    starts = offsets(np.array([stages.size(x) for x in stages.inputs]))
    pairs = zip(map(found.__getitem__, stages.inputs), starts, strict=False)
    fed = _joined(terms._replace(elements=terms.elements + start) for terms, start in pairs)
    entries, matched = _matches(fed, middle.columns, most)
    made = fed.at(matched)._replace(
        elements=middle.elements[entries], places=middle.places[entries]
    )
    starts = offsets(np.array([stages.size(y) for y in stages.outputs]))
    cuts = np.searchsorted(made.elements, starts)
    for y, start, first, stop in zip(stages.outputs, starts, cuts, cuts[1:], strict=False):
        terms = made.at(np.arange(first, stop))
        found[y] = terms._replace(elements=terms.elements - start)
    _pass(stages, stages.end, found, most)
    assert whole.result is not None
    return found[whole.result]


def assembled(
    whole: Jacobian,
    parts: Sequence[Part],
    entries: tuple[Array, Array],
    is_symmetric: bool,
    known: Knowledge,
    chunk_size: int | None,
) -> tuple[Tensor, Array] | None:
    """A table and the entries' places in it, if that takes less work than the products `parts`."""
    linear = whole.direction(is_forward=True)
    assert linear.result is not None
    stages = _Stages(linear.result, linear.seed, known)
    cut = [*stages.inputs, *stages.outputs]
    if not stages.outputs or any(known.shape(x) is None for x in cut):
        return None
    # The runtime computes the start once, when it loads the file.
    budget = _WORTHWHILE * stages.work([*stages.middle, *stages.end])
    budget *= sum(part.colouring.size for part in parts)
    middle = _middle(stages, known, whole.order)
    try:
        rows, columns = middle.entries(known)
        if not rows.size:
            return None
        own_parts = colour_general(rows, columns, middle.shape, "auto")
        budget -= stages.work(stages.middle) * sum(part.colouring.size for part in own_parts)
        most = min(budget / _WORK_OF_A_TERM, _MOST_TERMS)
        if rows.size > most:
            return None
        places = places_of(own_parts, middle.shape)
        terms = _terms(stages, linear, _Terms(rows, columns, places, places), most)
    except TooManyEntries:
        return None
    rows, columns = entries
    if is_symmetric:
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
    keys, which = np.unique(rows << 32 | columns, return_inverse=True)
    table, located = _sums(products_of(middle, own_parts, chunk_size), *_merged(terms, keys))
    return table, located[which]
