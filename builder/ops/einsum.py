"""Einstein summation, as diagonals, sums and matrix products.

So it needs no derivative of its own. A letter that repeats in one operand is a diagonal. Then two
operands at a time become one batched MatMul, or a plain product if they sum over no common letter.
The pair with the smallest result goes first, and for that choice a dynamic size counts as 64.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import ShapeError
from ..ir import sizes
from ..ir.sizes import product
from ..ir.tensor import Tensor
from . import reductions
from .arithmetic import widened
from .operands import Operand, astype, common
from .products import diagonal, matmul
from .shaping import broadcast_to, reshape, transpose

__all__ = ["einsum"]

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# Stands in for a dynamic size when the order of products is chosen.
_TYPICAL_SIZE = 64


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def size(self, label: str) -> sizes.Dim:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """The axes in this order, with a size of 1 for each label that the term lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(transpose(self.tensor, order), [self.size(label) for label in labels])


def _labels(subscripts: str, rank: int | None, covered: int = 0) -> list[str]:
    """One label for each axis. Those under an ellipsis count from its end, as they broadcast."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise ShapeError(
            f"einsum needs letters and at most one '...', not {subscripts!r}. Write one letter for "
            "each axis, as in '...ij,...j->...i'."
        )
    first, ellipsis, last = match.groups()
    if rank is not None:
        covered = rank - len(first + last)
        if covered < 0 or (covered and not ellipsis):
            raise ShapeError(
                f"the subscripts {subscripts!r} do not fit a Tensor of rank {rank}. Write one "
                "letter for each axis, or '...' for the leading ones."
            )
    return [*first, *(f".{i}" for i in range(covered if ellipsis else 0, 0, -1)), *last]


def _output_labels(subscripts: str | None, terms: Sequence[_Term]) -> list[str]:
    counts = Counter(label for term in terms for label in term.labels)
    if subscripts is None:
        subscripts = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    labels = _labels(subscripts, None, sum(not label.isalpha() for label in counts))
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise ShapeError(
            f"each letter of einsum's output {subscripts!r} must occur in an operand, and only "
            "once in the output."
        )
    return labels


def _without_repeats(term: _Term) -> _Term:
    x, labels = term
    for i, j in itertools.combinations(range(x.ndim), 2):
        if labels[i] == labels[j]:
            shape = list(x.shape)
            shape[i] = shape[j] = sizes.agree(shape[i], shape[j], f"einsum's {labels[i]!r}")
            others = [label for axis, label in enumerate(labels) if axis not in (i, j)]
            return _without_repeats(_Term(diagonal(reshape(x, shape), i, j), [*others, labels[i]]))
    return term


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    if not axes:
        return term
    return _Term(reductions.sum(term.tensor, axes), [k for k in term.labels if k in kept])


def _contracted(a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    a, b = _summed(a, {*kept, *b.labels}), _summed(b, {*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    depths = [sizes.broadcast(a.size(label), b.size(label)) for label in inner]

    def matrices(term: _Term, free: list[str]) -> Tensor:
        leading, own = [*map(term.size, batch)], [*map(term.size, free)]
        full = broadcast_to(term.arranged(batch + free + inner), leading + own + depths)
        return reshape(full, [*leading, product(own), product(depths)])

    y = matmul(matrices(a, rows), matrices(b, columns).mT)
    return _Term(reshape(y, [*y.shape[:-2], *map(a.size, rows), *map(b.size, columns)]), labels)


def _after_one_product(terms: list[_Term], output: list[str]) -> list[_Term]:
    """Greedily, of the two terms whose product is smallest."""
    guesses = {
        label: size if isinstance(size, int) else _TYPICAL_SIZE
        for term in terms
        for label, size in zip(term.labels, term.tensor.shape, strict=True)
    }

    def others(pair: tuple[int, int]) -> list[_Term]:
        return [term for i, term in enumerate(terms) if i not in pair]

    def kept(pair: tuple[int, int]) -> set[str]:
        needed = set(output).union(*(term.labels for term in others(pair)))
        return needed.intersection(terms[pair[0]].labels + terms[pair[1]].labels)

    pairs = itertools.combinations(range(len(terms)), 2)
    best = min(pairs, key=lambda pair: math.prod(guesses[label] for label in kept(pair)))
    return [_contracted(terms[best[0]], terms[best[1]], kept(best)), *others(best)]


def einsum(equation: str, *operands: Operand) -> Tensor:
    """Sum products of `operands` as `equation` says, like `numpy.einsum`.

    Diagonals, ellipses, an implicit output and broadcasting all work.
    """
    if not isinstance(equation, str):
        raise ShapeError(f"einsum needs an equation such as 'ij,jk->ik' first, not {equation!r}.")
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(operands):
        raise ShapeError(
            f"{equation!r} needs {len(subscripts)} operands, not {len(operands)}. Pass one for "
            "each group of letters."
        )
    tensors = common(*operands)
    terms = [
        _Term(x if len(tensors) < 3 else widened(x), _labels(each, x.ndim))
        for each, x in zip(subscripts, tensors, strict=True)
    ]
    output = _output_labels(result if arrow else None, terms)
    terms = [_without_repeats(term) for term in terms]
    while len(terms) > 1:
        terms = _after_one_product(terms, output)
    return astype(_summed(terms[0], output).arranged(output), tensors[0].dtype)
