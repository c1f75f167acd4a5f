"""`onnxgrad casadi`: the files in which CasADi looks for the derivatives of an ONNX model.

CasADi sees every tensor as a matrix, and passes n directions as n such matrices side by side.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from typer import Option

from ..builder import ops
from ..builder.dtypes import CONTAINER, is_float
from ..builder.errors import Error
from ..builder.files.conventions import NOT_SIZE_NAMES
from ..builder.files.external import FileStorage
from ..builder.graph import Graph
from ..builder.ir.sizes import Dim
from ..builder.ir.tensor import Tensor
from ..export.atomic import writable_path, writing
from ..export.model import assemble
from ..export.write import add_model
from ..gradgen.derivatives import grad, jvp
from ..gradgen.matrices import jacobian
from ..gradgen.vmap import vmap
from .options import Model, StraightThrough, TargetName, read_graph
from .selection import Named, floats, select
from .terminal import byte_count, progress, table, warn


class _Function(NamedTuple):
    inputs: Named
    # The inputs that have derivatives.
    xs: Named
    outputs: Named


def _matrix_shape(x: Tensor) -> tuple[Dim, Dim]:
    return (x.shape[0], x.shape[1]) if x.ndim == 2 else (x.size, 1)


def _unpacked(seeds: Tensor, like: Tensor, count: Dim) -> Tensor:
    rows, columns = _matrix_shape(like)
    stacked = ops.swapaxes(ops.reshape(seeds, [rows, count, columns]), 0, 1)
    return ops.reshape(stacked, [count, *like.shape])


def _packed(stacked: Tensor, like: Tensor, count: Dim) -> Tensor:
    rows, columns = _matrix_shape(like)
    beside = ops.swapaxes(ops.reshape(stacked, [count, rows, columns]), 0, 1)
    return ops.reshape(beside, [rows, count * columns])


def _products(graph: Graph, f: _Function, mode: str) -> _Function:
    """The products of f's Jacobian ("fwd") or of its transpose ("adj") with new inputs."""
    xs, ys = f.xs, f.outputs
    seeded, found = (xs, ys) if mode == "fwd" else (ys, xs)
    product: Callable[..., list[Tensor]] = jvp if mode == "fwd" else grad
    seeds = {}
    for name, like in seeded.items():
        rows, columns = _matrix_shape(like)
        key = f"{mode}_{name}"
        # CasADi binds nfwd and nadj to the number of directions, and other names to what it feeds.
        width = f"n{mode}" if columns == 1 else f"{key}_columns"
        # The forward products of the model and of its adjoint take the same seeds.
        is_shared = key in graph.inputs and key not in f.inputs
        seeds[key] = graph[key] if is_shared else graph.input(key, like.dtype, [rows, width])
    pairs = list(zip(seeds.values(), seeded.values(), strict=True))
    count = pairs[0][0].shape[1] // _matrix_shape(pairs[0][1])[1]
    results = vmap(lambda *each: product(list(ys.values()), list(xs.values()), each))(
        *(_unpacked(seed, like, count) for seed, like in pairs)
    )
    outputs = {
        f"{mode}_{name}": _packed(result, like, count)
        for (name, like), result in zip(found.items(), results, strict=True)
    }
    return _Function({**f.inputs, **seeds}, {**xs, **seeds}, outputs)


def _jacobians(f: _Function) -> _Function:
    outputs = {}
    for y_name, y in f.outputs.items():
        for x_name, x in f.xs.items():
            matrix = ops.reshape(jacobian(y, x), [*_matrix_shape(y), *_matrix_shape(x)])
            by_columns = ops.transpose(matrix, [1, 0, 3, 2])
            outputs[f"jac_{y_name}_{x_name}"] = ops.reshape(by_columns, [y.size, x.size])
    return f._replace(outputs=outputs)


def _with_declared_sizes(model: Graph) -> Graph:
    """Inputs like the model's, on which a name is one size: CasADi binds sizes by their names."""
    assert model._description is not None
    declared = {info.name: info.type for info in model._description.graph.value_info}
    graph = Graph()
    for name, x in model.inputs.items():
        if not x.has_rank:
            raise Error(f"CasADi needs the shape of the input {name!r}. Declare it in the model.")
        dims = zip(x.shape, declared[name].tensor_type.shape.dim, strict=True)
        labels = [n if isinstance(n, int) else dim.dim_param for n, dim in dims]
        graph.input(name, x.dtype, [None if each in NOT_SIZE_NAMES else each for each in labels])
    return graph


def casadi(
    model: Model,
    of: Annotated[
        list[str] | None,
        Option("--of", metavar="Y", help="An output that the Function has. Repeats. Default: all."),
    ] = None,
    wrt: Annotated[
        list[str] | None,
        Option("--wrt", metavar="X", help="An input that varies. Repeats. Default: float inputs."),
    ] = None,
    straight_through: StraightThrough = False,
) -> None:
    """Write the files from which CasADi takes exact first and second derivatives, beside MODEL."""
    loaded = read_graph(model, straight_through)
    if not floats(loaded.inputs) or not floats(loaded.outputs):
        raise Error(
            "CasADi needs a model with a float input and a float output. Choose them with --wrt "
            "and --of."
        )
    graph = _with_declared_sizes(loaded)
    results = loaded(*graph.inputs.values())
    # CasADi asks for the derivative of an integer output too, which is zero.
    outputs = {
        name: y if is_float(y.dtype) else ops.zeros_like(y, "float32")
        for name, y in (select(of, "--of", results) if of else results).items()
        if y.dtype != CONTAINER
    }
    xs = select(wrt, "--wrt", graph.inputs) if wrt else floats(graph.inputs)
    f = _Function(dict(graph.inputs), xs, outputs)
    with progress("Differentiating"):
        forward, adjoint = _products(graph, f, "fwd"), _products(graph, f, "adj")
        functions = {
            "jac": _jacobians(f),
            "fwd": forward,
            "adj": adjoint,
            "fwd_adj": _products(graph, adjoint, "fwd"),
            "adj_fwd": _products(graph, forward, "adj"),
        }
        files = {
            writable_path(model.with_name(f"{kind}_{model.name}")): assemble(
                each.outputs, list(each.inputs.values()), TargetName.portable.value
            )
            for kind, each in functions.items()
        }
    with writing() as transaction:
        for path, (proto, initializers) in files.items():
            add_model(transaction, proto, initializers, path, external_data=False)
    table("Wrote", [(str(path), byte_count(path.stat().st_size)) for path in files])
    if any(isinstance(w.node.attrs["storage"], FileStorage) for w in loaded.weights.values()):
        warn(
            "CasADi cannot read the model itself, as it has external data. Make it one file with "
            f"onnx.save(onnx.load({str(model)!r}), {str(model)!r})."
        )
