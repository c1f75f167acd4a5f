"""Symbolic sizes: integer polynomials over opaque atoms.

Arithmetic returns a plain int whenever the result is one, so code that computes with sizes needs
no static and dynamic branches. `==` means "proven equal".
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, cast

import numpy as np

from ..errors import ShapeError

if TYPE_CHECKING:
    from .tensor import Tensor

_serials = itertools.count()
_PROOF_DEPTH = 3
# A size times 0.5 is a Tensor. `ops` fills this table when it is imported.
FLOAT_ARITHMETIC: dict[str, Callable[..., Any]] = {}


class Atom:
    """An integer known only at run time, within proven bounds."""

    __slots__ = ("derived", "high", "low", "serial")

    def __init__(self, low: float, high: float) -> None:
        self.serial = next(_serials)
        self.low, self.high = low, high
        # Interns the atoms whose newest operand is this one, so that they die with its graph.
        self.derived: dict[tuple[str, tuple[Dim, ...]], Derived] = {}

    def size(self) -> Size:
        return Size((((self,), 1),))


class Leaf(Atom):
    """A dimension of a tensor, or one element of an integer tensor."""

    __slots__ = ("index", "is_dim", "label", "tensor")

    def __init__(self, tensor: Tensor, index: int, *, is_dim: bool, label: str = "") -> None:
        super().__init__(0 if is_dim else -math.inf, math.inf)
        self.tensor, self.index, self.is_dim, self.label = tensor, index, is_dim, label

    def __str__(self) -> str:
        owner = self.tensor.name or self.tensor.node.op.name
        return self.label or f"{owner}{'.shape' if self.is_dim else ''}[{self.index}]"


Kind: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]


class Derived(Atom):
    """A function of sizes that is not a polynomial."""

    __slots__ = ("args", "depth", "kind", "operands")

    def __init__(self, kind: Kind, args: tuple[Dim, ...], low: float, high: float) -> None:
        super().__init__(low, high)
        self.kind, self.args = kind, args
        self.operands = [atom for arg in args for atom in _own_atoms(arg)]
        inner = [atom for atom in self.operands if isinstance(atom, Derived)]
        self.depth: int = 1 + max((atom.depth for atom in inner), default=0)

    def __str__(self) -> str:
        is_short = self.depth < 5 and len(self.operands) <= 16
        return f"{self.kind}({', '.join(map(str, self.args)) if is_short else '...'})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Size:
    """A size that is known only at run time. It can stand wherever an int size can.

    It takes `+`, `-`, `*`, `//` and `%`, and mixes with Tensors as a number. `==` means "proven
    equal", and `<` or `int()` raise an error, since they have no answer yet.

    Example:
        >>> x = og.Graph().input("x", "float32", ["n", 3])
        >>> n = x.shape[0]
        >>> og.flatten(x).shape == (3 * n,)
        True
    """

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom, if the size is nothing more."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # To answer no to `n % 2 == 0` would send the user's code down one branch for every n.
        is_doubtful = type(other) is int and len(self.terms) > 1 and self._is_remainder()
        if is_doubtful and not _caller().startswith("onnxgrad."):
            self._not_a_number()
        return isinstance(other, Size) and self.terms == other.terms

    def _is_remainder(self) -> bool:
        quotients = (atom for term, factor in self.terms if factor < 0 for atom in term)
        return any(isinstance(atom, Derived) and atom.kind == "floordiv" for atom in quotients)

    def __float__(self) -> float:
        # The libraries behind SciPy's array API support know an unknown size by its being NaN.
        if "array_api_compat" not in _caller() and "array_api_extra" not in _caller():
            self._not_a_number()
        return math.nan

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return cast(Dim, _as_floats("add", self, other))
        return _collect((*self.terms, *terms_of(other)))

    __radd__ = __add__

    def __neg__(self) -> Size:
        return Size(tuple((monomial, -factor) for monomial, factor in self.terms))

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other:
            return self if other == 1 else Size(tuple((m, n * other) for m, n in self.terms))
        if not _is_dim(other):
            return cast(Dim, _as_floats("multiply", self, other))
        return _collect(
            (tuple(sorted(left + right, key=_serial)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> Dim:
        if not isinstance(exponent, int) or exponent < 0:
            return cast(Dim, _as_floats("multiply", self, 1.0) ** exponent)
        return product([self] * exponent)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # NumPy computes np.sqrt(n) as n.sqrt().
            if name not in ("sqrt", "log"):
                raise AttributeError(f"a Size has no attribute {name!r}.")
            return lambda: _as_floats(name, self)

    def __truediv__(self, other: Any) -> Any:
        return _as_floats("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _as_floats("divide", other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if _is_dim(other) else self._foreign(other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self) if _is_dim(other) else self._foreign(other)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def _foreign(self, other: object) -> Any:
        if isinstance(other, int | float | Size | np.number):
            self._not_a_number()
        return NotImplemented

    def _not_a_number(self) -> NoReturn:
        raise ShapeError(
            f"the size {self} is known only at run time, so it has no Python value. Combine it "
            "with numbers or Tensors through arithmetic or a function such as og.sqrt, and choose "
            "by it with og.where or og.cond, as in og.less(n, 3)."
        )

    __lt__ = __le__ = __gt__ = __ge__ = _foreign
    __int__ = __index__ = __bool__ = _not_a_number

    def __repr__(self) -> str:
        def show(monomial: Monomial, factor: int) -> str:
            shown = [] if factor == 1 and monomial else [str(factor)]
            return "*".join([*shown, *map(str, monomial)]).replace("-1*", "-")

        return " + ".join(show(*term) for term in reversed(self.terms)).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _caller() -> str:
    """The module that has called the method which calls this."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def _as_floats(name: str, *operands: Any) -> Any:
    is_plain = all(isinstance(each, int | float | Size | np.number) for each in operands)
    return FLOAT_ARITHMETIC[name](*operands) if is_plain else NotImplemented


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Size | np.integer)


_serial = operator.attrgetter("serial")


def terms_of(size: Dim) -> Terms:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    kept.sort(key=lambda term: [atom.serial for atom in term[0]])
    return Size(tuple(kept))


def _own_atoms(size: Dim) -> list[Atom]:
    return [atom for monomial, _ in terms_of(size) for atom in monomial]


def _derive(kind: Kind, args: tuple[Dim, ...], low: float, high: float) -> Size:
    table = max((atom for arg in args for atom in _own_atoms(arg)), key=_serial).derived
    if (kind, args) not in table:
        table[kind, args] = Derived(kind, args, low, high)
    return table[kind, args].size()


def _sort_key(size: Dim) -> list[tuple[list[int], int]]:
    return [([atom.serial for atom in monomial], factor) for monomial, factor in terms_of(size)]


def _as(kind: Kind, size: Dim) -> Derived | None:
    atom = size.atom if isinstance(size, Size) else None
    return atom if isinstance(atom, Derived) and atom.kind == kind else None


def atoms_of(sizes: Iterable[Dim]) -> list[Atom]:
    """Every atom under `sizes`, operands before the atoms derived from them."""
    found: set[Atom] = set()
    pending = [atom for size in sizes if isinstance(size, Size) for atom in _own_atoms(size)]
    while pending:
        atom = pending.pop()
        if atom not in found:
            found.add(atom)
            if isinstance(atom, Derived):
                pending += atom.operands
    return sorted(found, key=_serial)


def leaves_of(sizes: Iterable[Dim]) -> list[Leaf]:
    return [atom for atom in atoms_of(sizes) if isinstance(atom, Leaf)]


def replace_atoms(sizes: Iterable[Dim], replacements: Mapping[Atom, Dim]) -> Shape:
    sizes = tuple(sizes)
    values = dict(replacements)

    def evaluate(size: Dim) -> Dim:
        terms = terms_of(size)
        return total(factor * product(map(values.__getitem__, atoms)) for atoms, factor in terms)

    for atom in atoms_of(sizes):
        if isinstance(atom, Derived) and atom not in values:
            first, *rest = map(evaluate, atom.args)
            for operand in rest:
                first = _FUNCTIONS[atom.kind](first, operand)
            values[atom] = first
        values.setdefault(atom, atom.size())
    return tuple(map(evaluate, sizes))


def bounds(size: Dim) -> tuple[float, float]:
    total_low: float = 0
    total_high: float = 0
    for monomial, factor in terms_of(size):
        low: float = factor
        high: float = factor
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def at_least(a: Dim, b: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Whether a >= b is proven."""
    difference = a - b
    if not isinstance(difference, Size):
        return difference >= 0
    low, high = bounds(difference)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for monomial, factor in reversed(difference.terms):
        atom = monomial[0] if len(monomial) == 1 else None
        if not isinstance(atom, Derived) or atom.kind == "broadcast":
            continue
        rest = difference - factor * atom.size()
        if atom.kind == "floordiv":
            top, bottom = atom.args
            if not isinstance(bottom, int) or bottom <= 0:
                continue
            slack = 0 if factor < 0 else bottom - 1
            return at_least(rest * bottom + factor * (top - slack), 0, depth - 1)
        one_is_enough = (atom.kind == "max") == (factor > 0)
        proofs = (at_least(rest + factor * arg, 0, depth - 1) for arg in atom.args)
        return any(proofs) if one_is_enough else all(proofs)
    return False


def differ(a: Dim, b: Dim) -> bool:
    """Whether a != b is proven."""
    return a != b and (at_least(a, b + 1) or at_least(b, a + 1))


def total(sizes: Iterable[Dim]) -> Dim:
    """The sum. Adding one by one would take time quadratic in the number of distinct sizes."""
    return _collect(term for size in sizes for term in terms_of(size))


def as_atom(size: Size) -> Size:
    """A length as one atom. What is computed from it stays short, and knows less about it."""
    return _derive("max", (0, size), max(bounds(size)[0], 0), math.inf)


def product(sizes: Iterable[Dim]) -> Dim:
    number: Dim = 1
    symbolic: Dim = 1
    for size in sizes:
        if isinstance(size, Size):
            symbolic = size * symbolic
        else:
            number *= size
    return symbolic * number


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b if it is a polynomial, by long division on the leading terms."""

    def leading(size: Dim) -> tuple[Monomial, int]:
        return max(terms_of(size), key=lambda term: (len(term[0]), [*map(_serial, term[0])][::-1]))

    divisor, divisor_factor = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, factor = leading(a)
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % divisor_factor:
            return None
        step = _collect([(tuple(left), factor // divisor_factor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ShapeError(f"the size {a} is divided by zero. Use a divisor other than 0.")
    if not isinstance(a, Size) and not isinstance(b, Size):
        return int(a) // int(b)
    exact = _exact_quotient(a, b)
    if exact is not None:
        return exact
    low, high = bounds(a)
    if isinstance(b, Size):
        natural = low >= 0 and at_least(b, 0)
        return _derive("floordiv", (a, b), 0 if natural else -math.inf, math.inf)
    b = int(b)
    if b < 0:
        return floordiv(-a, -b)
    whole = _collect((term, factor // b) for term, factor in terms_of(a) if term and not factor % b)
    if whole != 0:
        return whole + floordiv(a - whole * b, b)
    offset = dict(terms_of(a)).get((), 0)
    inner = _as("floordiv", a - offset)
    if inner is not None and isinstance(inner.args[1], int):
        return floordiv(inner.args[0] + offset * inner.args[1], inner.args[1] * b)
    low, high = (bound // b if math.isfinite(bound) else bound for bound in (low, high))
    return int(low) if low == high else _derive("floordiv", (a, b), low, high)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """For a positive b."""
    return floordiv(a + b - 1, b)


def _extreme(kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    if at_least(a, b):
        return a if kind == "max" else b
    if at_least(b, a):
        return b if kind == "max" else a
    for nested, other in ((a, b), (b, a)):
        # max(max(p, q) + c, r) is max(p + c, r) where r >= q + c: chains of slices stay flat.
        offset = dict(terms_of(nested)).get((), 0)
        inner = _as(kind, nested - offset)
        for kept, dropped in (inner.args, inner.args[::-1]) if inner else ():
            pair = (other, dropped + offset) if kind == "max" else (dropped + offset, other)
            if at_least(*pair):
                return _extreme(kind, kept + offset, other)
    pick = max if kind == "max" else min
    low, high = map(pick, bounds(a), bounds(b))
    return _derive(kind, tuple(sorted((a, b), key=_sort_key)), low, high)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that a and b broadcast to. Either symbol may turn out to be 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Size) and not isinstance(b, Size):
        raise ShapeError(
            f"sizes {a} and {b} do not broadcast. They must be equal, or one of them must be 1."
        )
    if not isinstance(a, Size) or not isinstance(b, Size):
        return b if isinstance(a, Size) else a
    operands = {part for size in (a, b) for part in _broadcast_operands(size)}
    return _derive("broadcast", tuple(sorted(operands, key=_sort_key)), 0, math.inf)


def _broadcast_operands(size: Dim) -> tuple[Dim, ...]:
    atom = _as("broadcast", size)
    return atom.args if atom else (size,)


def broadcast_shapes(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    rank = len(longest)
    if all(shape == longest[rank - len(shape) :] for shape in shapes):
        return longest
    result: Shape = (1,) * rank
    try:
        for shape in shapes:
            result = tuple(map(broadcast, result, (1,) * (rank - len(shape)) + shape))
    except ShapeError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(
            f"shapes {listed} do not broadcast together. Counted from the last axis, their sizes "
            "must be equal or 1. Add an axis, as in x[:, None], or reshape one of them."
        ) from None
    return result


def agree(a: Dim, b: Dim, what: str) -> Dim:
    """The better known of two sizes that an operator requires to be equal."""
    if differ(a, b):
        raise ShapeError(
            f"{what}: sizes {a} and {b} must be equal. Reshape or slice an operand so that they "
            "are."
        )
    return b if isinstance(b, int) else a


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


_FUNCTIONS = {"floordiv": floordiv, "min": minimum, "max": maximum, "broadcast": broadcast}
