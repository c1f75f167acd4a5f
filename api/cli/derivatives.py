"""The commands that add derivatives to a model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..builder import ops
from ..builder.errors import Error
from ..builder.files.in_use import allow_extending
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..export.atomic import writable_path
from ..export.model import assemble
from ..export.write import write_model
from ..gradgen import derivatives, matrices
from ..gradgen.analysis.activity import active_nodes
from ..gradgen.laplacian import laplacian as hessian_trace
from ..gradgen.sparse.matrices import SparseMatrix, sparse_hessian, sparse_jacobian
from .options import (
    Model,
    Of,
    Output,
    Shapes,
    StraightThrough,
    Target,
    TargetName,
    Wrt,
    read_graph,
    require_order,
)
from .selection import Named, chosen_outputs, chosen_sources, listing
from .terminal import byte_count, progress, say, table, type_of, warn


class ModeName(StrEnum):
    auto = "auto"
    forward = "forward"
    reverse = "reverse"


Prefix = Annotated[
    str,
    Option("--prefix", metavar="TEXT", help="Put this before each new input's and output's name."),
]
Group = Annotated[
    bool, Option("--group", help="Group each forward node's derivative into one function.")
]
Batched = Annotated[bool, Option("--batched", help="Axis 0 holds independent samples.")]
Assumed = Annotated[
    bool, Option("--assume-independent", help="As --batched, also where that cannot be proven.")
]
Sparse = Annotated[
    bool,
    Option("--sparse", help="Add only the entries that can be non-zero, with rows and columns."),
]
ChunkSize = Annotated[
    int | None,
    Option("--chunk-size", metavar="N", min=1, help="Directions at a time, to bound memory."),
]

_MOST_LISTED = 12


def warn_of_zeros(ys: Named, xs: Named) -> None:
    outputs = list(ys.values())
    # One walk rules out most; a source that a node on the path reads may still not get through.
    nodes, _ = active_nodes(outputs, xs.values())
    read = {operand for node in nodes for operand in node.inputs}.union(outputs)
    idle = [name for name, x in xs.items() if x not in read]
    if len(xs) <= _MOST_LISTED:
        idle = [n for n, x in xs.items() if not any(derivatives.depends_on(y, x) for y in outputs)]
    if idle:
        warn(f"{listing(list(ys))} does not depend on {listing(idle)}: that derivative is zero.")


def _sparse_outputs(name: str, matrix: SparseMatrix) -> Named:
    return {
        f"{name}_values": matrix.values,
        f"{name}_rows": ops.constant(matrix.rows),
        f"{name}_columns": ops.constant(matrix.columns),
    }


def _samples(batched: bool, is_assumed: bool, sparse: bool = False) -> matrices.Batched:
    if sparse and (batched or is_assumed):
        raise Error(
            "--sparse finds independent samples by itself. Leave out --batched and "
            "--assume-independent."
        )
    return "assumed" if is_assumed else batched


class Request:
    """A model, the values that --of and --wrt chose, and what is added to it."""

    def __init__(self, graph: Graph, of: list[str] | None, wrt: list[str] | None, prefix: str):
        self.graph, self._prefix = graph, prefix
        self.named_ys, self.named_xs = chosen_outputs(graph, of), chosen_sources(graph, wrt)
        self.ys, self.xs = list(self.named_ys.values()), list(self.named_xs.values())
        self.new_inputs: dict[str, Tensor] = {}
        self.new_outputs: dict[str, Tensor] = {}

    def _free(self, name: str) -> str:
        name = self._prefix + name
        if name in self.graph or name in self.new_outputs:
            raise Error(
                f"the model already has a value named {name!r}. Give the new names a prefix, as in "
                "--prefix new_, or start from the original model."
            )
        return name

    def add_inputs(self, kind: str, likes: Named) -> list[Tensor]:
        names = [self._free(f"{kind}_{name}") for name in likes]
        made = list(map(self.graph.input_like, names, likes.values()))
        self.new_inputs.update(zip(names, made, strict=True))
        return made

    def add_outputs(self, kind: str, likes: Named, results: list[Tensor]) -> None:
        for name, result in zip(likes, results, strict=True):
            self.new_outputs[self._free(f"{kind}_{name}")] = result

    def add_matrices(
        self, kind: str, matrix: Callable[[Tensor, Tensor], Tensor | SparseMatrix]
    ) -> None:
        if len(self.ys) > 1:
            raise Error(f"{kind} takes one --of, not {listing(list(self.named_ys))}. Choose one.")
        for name, x in self.named_xs.items():
            found = matrix(self.ys[0], x)
            parts = {name: found} if isinstance(found, Tensor) else _sparse_outputs(name, found)
            self.add_outputs(kind, parts, list(parts.values()))

    def order_so_far(self, x: str) -> int:
        """The order of --of, if it is a gradient in `x` that this command has written before."""
        found = re.fullmatch(rf"grad(\d\d?)?_{re.escape(x)}", next(iter(self.named_ys)))
        return int(found[1] or 1) if found and len(self.ys) == 1 and not self._prefix else 0


@contextmanager
def extending(
    model: Path,
    output: Path,
    of: list[str] | None,
    wrt: list[str] | Callable[[Graph], list[str]] | None,
    target: TargetName,
    straight_through: bool,
    prefix: str,
    group: bool,
    shapes: list[str] | None = None,
) -> Iterator[Request]:
    """Write the model with what the block adds. `wrt` may be a function that finds the names."""
    graph = read_graph(model, straight_through, shapes)
    request = Request(graph, of, wrt(graph) if callable(wrt) else wrt, prefix)
    allow_extending(model, output)
    writable_path(output)
    with progress("Differentiating"):
        yield request
    warn_of_zeros(request.named_ys, request.named_xs)
    outputs = {**graph.outputs, **request.new_outputs}
    with progress("Simplifying"):
        proto, initializers = assemble(outputs, list(graph.inputs.values()), target.value)
    nodes = len(proto.graph.node)
    with progress(f"Writing {output}"):
        files = write_model(proto, initializers, output, group=group)
    sizes = " and ".join(f"{path} ({byte_count(path.stat().st_size)})" for path in files)
    say(f"Wrote {sizes}, with {nodes} nodes.")
    for title, added in (("New inputs", request.new_inputs), ("New outputs", request.new_outputs)):
        rows = [(name, type_of(tensor)) for name, tensor in list(added.items())[:_MOST_LISTED]]
        if len(added) > len(rows):
            rows.append((f"and {len(added) - len(rows)} more", ""))
        if rows:
            table(title, rows)


def grad(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    cotangent: Annotated[
        bool, Option("--cotangent", help="Weight Y by a new input cotangent_Y, not by ones.")
    ] = False,
    order: Annotated[
        int, Option("--order", metavar="N", help="Also add grad2_X and so on, up to this order.")
    ] = 1,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
) -> None:
    """Add grad_X, the gradient of the sum of Y.

    grad2_X is the gradient of the sum of grad_X with respect to the same X, and so on.
    """
    require_order(order)
    with extending(model, output, of, wrt, target, straight_through, prefix, group) as request:
        seeds = request.add_inputs("cotangent", request.named_ys) if cotangent else None
        gradients = derivatives.grad(request.ys, request.xs, seeds)
        for level in range(1, order + 1):
            if level > 1:
                pairs = zip(gradients, request.xs, strict=True)
                gradients = [derivatives.grad(y, x) for y, x in pairs]
            for (name, x), gradient in zip(request.named_xs.items(), gradients, strict=True):
                total = level + request.order_so_far(name)
                request.add_outputs(f"grad{total}" if total > 1 else "grad", {name: x}, [gradient])


def jvp(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
) -> None:
    """Add jvp_Y, the change in Y along new inputs tangent_X."""
    with extending(model, output, of, wrt, target, straight_through, prefix, group) as request:
        tangents = request.add_inputs("tangent", request.named_xs)
        results = derivatives.jvp(request.ys, request.xs, tangents)
        request.add_outputs("jvp", request.named_ys, results)


def hvp(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
) -> None:
    """Add hvp_X, the Hessian times new inputs tangent_X."""
    with extending(model, output, of, wrt, target, straight_through, prefix, group) as request:
        tangents = request.add_inputs("tangent", request.named_xs)
        results = derivatives.hvp(request.ys, request.xs, tangents)
        request.add_outputs("hvp", request.named_xs, results)


def jacobian(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    batched: Batched = False,
    assume_independent: Assumed = False,
    mode: Annotated[
        ModeName, Option("--mode", help="By default the sizes decide.")
    ] = ModeName.auto,
    chunk_size: ChunkSize = None,
    sparse: Sparse = False,
    shape: Shapes = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
) -> None:
    """Add jacobian_X, of shape Y + X.

    With --sparse, add jacobian_X_values, jacobian_X_rows and jacobian_X_columns.
    """
    samples = _samples(batched, assume_independent, sparse)
    with extending(
        model, output, of, wrt, target, straight_through, prefix, group, shape
    ) as request:
        matrix: Callable[..., Any] = (
            sparse_jacobian if sparse else partial(matrices.jacobian, batched=samples)
        )
        request.add_matrices("jacobian", partial(matrix, mode=mode.value, chunk_size=chunk_size))


def hessian(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    batched: Batched = False,
    assume_independent: Assumed = False,
    chunk_size: ChunkSize = None,
    sparse: Sparse = False,
    shape: Shapes = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
) -> None:
    """Add hessian_X, of shape Y + X + X.

    With --sparse, add hessian_X_values, hessian_X_rows and hessian_X_columns.
    """
    samples = _samples(batched, assume_independent, sparse)
    with extending(
        model, output, of, wrt, target, straight_through, prefix, group, shape
    ) as request:
        matrix: Callable[..., Any] = (
            sparse_hessian if sparse else partial(matrices.hessian, batched=samples)
        )
        request.add_matrices("hessian", partial(matrix, chunk_size=chunk_size))


def laplacian(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    batched: Batched = False,
    assume_independent: Assumed = False,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
    group: Group = False,
    coordinate: Annotated[
        list[int] | None,
        Option(
            "--coordinate",
            metavar="I",
            help="Sum over this element of X, or of each sample, and not over all. It repeats.",
        ),
    ] = None,
) -> None:
    """Add laplacian_X, the trace of the Hessian, of shape Y."""
    samples = _samples(batched, assume_independent)
    with extending(model, output, of, wrt, target, straight_through, prefix, group) as request:
        request.add_matrices(
            "laplacian", lambda y, x: hessian_trace(y, x, samples, coordinates=coordinate or None)
        )
