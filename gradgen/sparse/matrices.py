"""sparse_jacobian and sparse_hessian.

The function is linearized, and the pattern of that linear graph is found while it is built. Columns
that share no row get one colour, and one JVP along their sum gives all their entries: a tridiagonal
Jacobian takes three, whatever its size. Rows are coloured likewise for reverse mode. A Hessian is
the Jacobian of the gradient, and its symmetry saves colours.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, overload

import numpy as np

from ...builder import ops
from ...builder import primitives as P
from ...builder.dtypes import Array, tangent_dtype
from ...builder.errors import ShapeError
from ...builder.ir.node import Node, Origin, originating
from ...builder.ir.tensor import Tensor
from ...builder.ir.values import recording_reads
from ...builder.ir.walk import ancestors
from ..derivatives import Many, differentiating, finished
from ..matrices import Mode, check_options, for_each_pair
from ..transforms.linearize import linearize, tangent_placeholder, zero_tangent
from ..transforms.masking import masked
from ..transforms.transpose import transpose
from .assembly import assembled
from .colouring import Part, colour_general, colour_symmetric
from .knowledge import Knowledge
from .patterns import Ints
from .products import Jacobian, linearized, narrow_ints, places_of, products_of
from .propagation import require_static


class SparseMatrix(NamedTuple):
    """A matrix by its entries, row after row and none twice.

    Once `values` has been computed, `scipy.sparse.csr_array((values, (rows, columns)), shape)` is
    the matrix.

    Attributes:
        values: A Tensor of rank 1, which can be exported and differentiated like any other.
        rows: For each value, its position in the flattened `y`.
        columns: For each value, its position in the flattened `x`.
        shape: The numbers of rows and of columns.
    """

    values: Tensor
    rows: Array
    columns: Array
    shape: tuple[int, int]


def _static_shape(known: Knowledge, tensor: Tensor) -> Ints:
    shape = known.numbers(tensor.shape)
    if shape is None:
        require_static(tensor)
        raise ShapeError(
            f"a sparse matrix needs static sizes, and those of {tensor!r} depend on values that "
            "come at run time. Make these constants, or reshape it to the sizes that it will have."
        )
    return shape


def _selections(nodes: Iterable[Node]) -> int:
    return sum(
        (node.op is P.Where) + sum(_selections(body.nodes) for body in P.bodies_of(node))
        for node in nodes
    )


def _matrix(
    plain: Jacobian,
    guarded: Callable[[], Jacobian],
    x: Tensor,
    known: Knowledge,
    mode: Mode,
    chunk_size: int | None,
    is_symmetric: bool = False,
) -> SparseMatrix:
    """`guarded` builds the Jacobian again, with any masks that its y needs."""
    entries = plain.entries(known, is_symmetric)
    entries = _symmetric_part(*entries) if is_symmetric else entries
    if not entries[0].size:
        return SparseMatrix(finished(ops.zeros([0], x.dtype), x), *entries, plain.shape)
    if is_symmetric:
        parts = [Part(True, colour_symmetric(*entries, plain.shape[0]))]
    else:
        parts = colour_general(*entries, plain.shape, mode)
    places = places_of(parts, plain.shape)

    def read(table: Tensor, places: Array) -> Tensor:
        # An origin of its own, which records the constants that the pattern holds for.
        with originating(Origin("SparseMatrix", order=plain.order)):
            return P.TakeAlong(table, narrow_ints(places), axis=0)

    def safe() -> Tensor:
        return read(products_of(guarded(), parts, chunk_size, is_masked=True), places)

    products = products_of(plain, parts, chunk_size)
    found = None
    if mode == "auto":
        found = assembled(plain, parts, entries, is_symmetric, known, chunk_size)
    table, located = found or (products, places)
    values = safe()
    # The middle of an assembly may run in the other mode, and then has other NaNs.
    if found or _selections(ancestors([products])) != _selections(ancestors([values])):
        # Masks would take most of the time, and change only what is NaN without them.
        with originating(Origin("SparseMatrix")):
            has_nan = ops.isnan(ops.sum(ops.stop_gradient(table)))
        (values,) = P.branch(has_nan, lambda: [safe()], lambda: [read(table, located)])
    return SparseMatrix(finished(values, x), *entries, plain.shape)


def _sparse_jacobian(y: Tensor, x: Tensor, mode: Mode, chunk_size: int | None) -> SparseMatrix:
    with differentiating([y], [x]) as order, recording_reads():
        known = Knowledge({x: None})
        jacobian = linearized(y, x, _static_shape(known, y), _static_shape(known, x), order)
        return _matrix(jacobian, lambda: jacobian, x, known, mode, chunk_size)


def _has_user_rules(nodes: Iterable[Node]) -> bool:
    return any(
        node.op is P.Custom
        or (node.op is P.Onnx and node.attrs["form"].user_rule is not None)
        or any(_has_user_rules(body.nodes) for body in P.bodies_of(node))
        for node in nodes
    )


def _symmetric_part(rows: Array, columns: Array) -> tuple[Array, Array]:
    """An entry whose mirror image is always zero is so itself."""
    keys, mirrored = rows << 32 | columns, np.sort(columns << 32 | rows)
    is_kept = keys == mirrored
    if not is_kept.all():
        is_kept = np.isin(keys, mirrored, assume_unique=True)
    return rows[is_kept], columns[is_kept]


def _sparse_hessian(y: Tensor, x: Tensor, chunk_size: int | None) -> SparseMatrix:
    with differentiating([y], [x], orders=2) as order, recording_reads():
        known = Knowledge({x: None})
        shape = _static_shape(known, x)
        dx, ones = tangent_placeholder(x), ops.ones_like(y, tangent_dtype(y.dtype))
        (gradient,) = transpose(linearize([y], {x: dx}, order=order - 1), [ones], [dx])

        def slopes_of(gradient: Tensor | None) -> Jacobian:
            gradient = zero_tangent(x) if gradient is None else gradient
            return linearized(gradient, x, shape, shape, order)

        def guarded() -> Jacobian:
            return slopes_of(masked([gradient], [ones])[0])

        # A derivative that a user states need not be that of any function.
        is_symmetric = not _has_user_rules(ancestors([y]))
        return _matrix(slopes_of(gradient), guarded, x, known, "auto", chunk_size, is_symmetric)


@overload
def sparse_jacobian(
    y: Tensor, x: Tensor, *, mode: Mode = ..., chunk_size: int | None = ...
) -> SparseMatrix: ...
@overload
def sparse_jacobian(y: Many, x: Many, *, mode: Mode = ..., chunk_size: int | None = ...) -> Any: ...
def sparse_jacobian(y: Many, x: Many, *, mode: Mode = "auto", chunk_size: int | None = None) -> Any:
    """Compute the Jacobian of `y` with respect to `x` as a sparse matrix.

    It holds the entries that can be other than zero for some inputs and weights.

    Args:
        y: A float Tensor of static sizes. A list gives a result for each entry.
        x: Any float value of the graph, of static sizes. A list gives a result for each entry.
        mode: "forward" colours the columns and "reverse" the rows. "auto" takes the one with fewer
            colours, or both where the matrix has dense rows and dense columns.
        chunk_size: Take that many colours at a time, to bound the memory.

    Returns:
        A `SparseMatrix` of the shape `(y.size, x.size)`.

    Example:
        >>> x = og.Graph().input("x", "float32", [3])
        >>> j = og.sparse_jacobian(x[1:] * x[:-1], x)
        >>> j.rows.tolist(), j.columns.tolist(), j.shape
        ([0, 0, 1, 1], [0, 1, 1, 2], (2, 3))
        >>> og.Session({"j": j.values}).run({"x": [1, 2, 3]})["j"].tolist()
        [2.0, 1.0, 3.0, 2.0]
    """
    check_options(mode, chunk_size)
    return for_each_pair(lambda y, x: _sparse_jacobian(y, x, mode, chunk_size), y, x)


@overload
def sparse_hessian(y: Tensor, x: Tensor, *, chunk_size: int | None = ...) -> SparseMatrix: ...
@overload
def sparse_hessian(y: Many, x: Many, *, chunk_size: int | None = ...) -> Any: ...
def sparse_hessian(y: Many, x: Many, *, chunk_size: int | None = None) -> Any:
    """Compute the Hessian of `sum(y)` with respect to `x` as a sparse matrix.

    It holds the entries of both triangles that can be other than zero for some inputs and weights.

    Args:
        y: A float Tensor of static sizes. A list gives a result for each entry.
        x: Any float value of the graph, of static sizes. A list gives a result for each entry, and
            no mixed blocks.
        chunk_size: Take that many colours at a time, to bound the memory.

    Returns:
        A `SparseMatrix` of the shape `(x.size, x.size)`.

    Example:
        >>> x = og.Graph().input("x", "float32", [3])
        >>> h = og.sparse_hessian(x[0] * x[1] + x[2] ** 2, x)
        >>> h.rows.tolist(), h.columns.tolist()
        ([0, 1, 2], [1, 0, 2])
        >>> og.Session({"h": h.values}).run({"x": [1, 2, 3]})["h"].tolist()
        [1.0, 1.0, 2.0]
    """
    check_options("auto", chunk_size)
    return for_each_pair(lambda y, x: _sparse_hessian(y, x, chunk_size), y, x)
