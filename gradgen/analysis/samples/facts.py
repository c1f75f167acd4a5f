"""Sizes as they are when there are two samples or more. Fewer cannot mix.

The proof that samples are independent compares symbolic sizes, so it needs them in their simplest
form. With n samples and n >= 2, the broadcast of n and m is n, and `min(n, 2)` is 2. Sizes that
must be equal for a run to succeed are learned on the way, and replaced by one another.
"""

import math

from ....builder import primitives as P
from ....builder.ir import sizes
from ....builder.ir.sizes import Atom, Derived, Dim, Leaf, Shape, Size
from ....builder.ir.tensor import Tensor
from ....builder.ir.values import elements
from ..indices import unaliased

# Exporters write "to the end" as a number from here up, and no batch is that long.
_ENDLESS = 10**9
_ARITHMETIC = (P.Add, P.Sub, P.Neg)
_DEEPEST_ARITHMETIC = 6


class Facts:
    """Simplifies sizes, and remembers those that operators show to be equal."""

    def __init__(self, count: Dim) -> None:
        self._given: dict[Atom, Dim] = {}
        self._values: dict[Atom, Dim] = {}
        # The counter of each loop that is being followed, and its number of steps.
        self._counters: dict[Tensor, Size] = {}
        self._trips: dict[Atom, Dim] = {}
        self._count = count
        if isinstance(simple := self.size(count), Size):
            self.learn(simple, Atom(2, math.inf).size())

    @property
    def count(self) -> Dim:
        """The number of samples."""
        return self.size(self._count)

    def size(self, size: Dim) -> Dim:
        if isinstance(size, int):
            return size
        for atom in sizes.atoms_of([size]):
            if atom not in self._values:
                self._values[atom] = self._simplified(atom)
        return self._evaluated(size)

    def _evaluated(self, size: Dim) -> Dim:
        terms = sizes.terms_of(size)
        return sum(n * sizes.product(self._values[atom] for atom in atoms) for atoms, n in terms)

    def _simplified(self, atom: Atom) -> Dim:
        if atom in self._given:
            return self.size(self._given[atom])
        if isinstance(atom, Leaf) and not atom.is_dim and atom.tensor in self._counters:
            return self._counters[atom.tensor]
        if not isinstance(atom, Derived):
            return atom.size()
        operands = list(map(self._evaluated, atom.args))
        if atom.kind == "broadcast":
            for operand in operands:
                if sizes.at_least(operand, 2) or operand == self._count:
                    return operand
        if atom.kind == "min" and sizes.at_least(operands[0], _ENDLESS):
            return operands[1]
        (value,) = sizes.replace_atoms(
            [atom.size()], {a: self._values[a] for a in sizes.atoms_of(atom.args)}
        )
        is_new = isinstance(value, Size) and value.atom not in (None, atom)
        return self.size(value) if is_new else value

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def learn(self, a: Dim, b: Dim) -> None:
        """Note that two sizes are equal in every run that succeeds."""
        a, b = self.size(a), self.size(b)
        for name, value in ((a, b), (b, a)):
            atom = name.atom if isinstance(name, Size) else None
            if isinstance(atom, Leaf | Derived) and atom not in sizes.atoms_of([value]):
                self._given[atom] = value
                self._values.clear()
                return

    def counter(self, step: Tensor, trips: Dim) -> Atom:
        """The symbol for the step that a loop is at."""
        atom = Atom(0, math.inf)
        self._counters[step], self._trips[atom] = atom.size(), trips
        self._values.clear()
        return atom

    def position(self, index: Tensor, length: Dim) -> Dim:
        """Where an index of one element points, counted from the front."""
        position = self.size(self._number(index, _DEEPEST_ARITHMETIC))
        counters = [atom for atom in sizes.atoms_of([position]) if atom in self._trips]
        ends: Shape = (position,)
        if len(counters) == 1 and (line := as_line(position, counters[0])):
            ends = line[0], line[0] + line[1] * (self.size(self._trips[counters[0]]) - 1)
        if sizes.at_least(position, 0) or all(sizes.at_least(end, 0) for end in ends):
            return position
        return position + length if sizes.at_least(-1, position) else position % length

    def _number(self, index: Tensor, depth: int) -> Dim:
        index = unaliased(index, reshaped=True)
        op, number = index.node.op, index.value
        if number is not None:
            known: Dim = number.item()
            return known
        if op in _ARITHMETIC and depth:
            *left, right = (self._number(operand, depth - 1) for operand in index.node.inputs)
            return sum(left) + (right if op is P.Add else -right)
        return elements(index)[0]


def as_line(size: Dim, atom: Atom) -> tuple[Dim, int] | None:
    """(a, b) such that size is a + b * atom."""
    slope = dict(sizes.terms_of(size)).get((atom,), 0)
    rest = size - slope * atom.size()
    return None if atom in sizes.atoms_of([rest]) else (rest, slope)


def divides(a: Dim, b: Dim) -> bool:
    return a == 1 or (a != 0 and b % a == 0)
