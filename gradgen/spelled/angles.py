"""The angle of a point, spelled as Atan of a quotient, which is infinite on the vertical axis."""

from ...builder import ops
from ...builder import primitives as P
from ...builder.ir.tensor import Tensor
from ...builder.match import is_scalar
from .patterns import Scan, statement, widened_as

_DEEPEST_PRODUCT = 2


def _quotient(
    scan: Scan, y: Tensor, q: Tensor, depth: int = _DEEPEST_PRODUCT
) -> tuple[Tensor, Tensor] | None:
    """v and u, if q is v / u and may be infinite where they are not."""
    if found := scan.operands(q, P.Div):
        is_fixed = is_scalar(found[1]) and found[1] not in scan.active and not is_scalar(q)
        if not is_fixed or found[1].value is None:
            return widened_as(y, found[0]), widened_as(y, found[1])
    if found := scan.operands(q, P.Exp):
        x = widened_as(y, found[0])
        return P.Logistic(x), P.Logistic(-x)
    products = scan.either_way(q, P.Mul) if depth else []
    products += [(negated, ops.constant(-1, y.dtype)) for negated in scan.operands(q, P.Neg)]
    for inner, factor in products:
        if parts := _quotient(scan, y, inner, max(depth - 1, 0)):
            return parts[0] * widened_as(y, factor), parts[1]
    return None


@statement(P.Atan)
def _angle(scan: Scan, y: Tensor, q: Tensor) -> Tensor | None:
    parts = _quotient(scan, y, q)
    return None if parts is None else ops.arctan2(*parts)


@statement(P.Where, holding=[P.Atan])
def _fixed_on_the_axis(
    scan: Scan, y: Tensor, is_right: Tensor, right: Tensor, rest: Tensor
) -> Tensor | None:
    """jax2onnx: where(u > 0, t, where(u < 0, t turned by pi, a constant)), with t = atan(v / u)."""
    angle, inner = scan.operands(right, P.Atan), scan.operands(rest, P.Where)
    quotient = scan.operands(angle[0], P.Div) if angle and inner else ()
    if not quotient or (inner[2] in scan.active and not _is_choice_of_scalars(scan, inner[2])):
        return None
    above, below = scan.operands(is_right, P.Less), scan.operands(inner[0], P.Less)
    if not (above and below and all(scan.same(u, quotient[1]) for u in (above[1], below[0]))):
        return None
    on_axis = (quotient[1] == 0) & (above[0] == 0) & (below[1] == 0)
    return ops.where(is_right | on_axis, right, rest)


def _is_choice_of_scalars(scan: Scan, x: Tensor) -> bool:
    sides = scan.operands(x, P.Where)[1:]
    return is_scalar(x) or bool(sides and all(_is_choice_of_scalars(scan, s) for s in sides))


@statement(P.Mul, holding=[P.Atan])
def _masked_on_the_axis(scan: Scan, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """tf2onnx: m * atan(v / (u + (m - 1))), where m is sign(u) squared."""
    for mask, angle in ((a, b), (b, a)):
        signs, q = scan.operands(mask, P.Mul), scan.operands(angle, P.Atan)
        u = scan.operands(signs[0], P.Sign) if q and signs and scan.same(signs[0], signs[1]) else ()
        quotient = scan.operands(q[0], P.Div) if u else ()
        for same_u, offset in scan.either_way(quotient[1], P.Add) if quotient else ():
            terms = scan.operands(offset, P.Sub)
            if terms and scan.same(same_u, u[0]) and scan.same(terms[0], mask):
                v, u_off_axis = widened_as(y, quotient[0]), widened_as(y, same_u)
                return ops.arctan2(v, u_off_axis + (1 - widened_as(y, terms[1])))
    return None
