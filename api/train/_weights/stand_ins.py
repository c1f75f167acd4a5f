"""What takes the place of a model's stored arrays while some of them are trained."""

from collections.abc import Callable, Mapping, Set

from ...builder import match
from ...builder import primitives as P
from ...builder.dtypes import is_float
from ...builder.files.storage import Storage
from ...builder.graph import Graph
from ...builder.ir.tensor import Tensor
from ...gradgen.analysis.parameters import Arrays, Parameter, storage_of


def named_weight(graph: Graph, name: str, storage: Storage) -> Tensor:
    """A new weight that exports under this name, and leaves the Graph as it is."""
    weight = P.weight(storage)
    weight.name, weight.graph = name, graph
    return weight


def stand_ins_of(
    graph: Graph,
    arrays: Arrays,
    changing: Set[str],
    trained: Mapping[str, Parameter],
    carry: Callable[[str, Tensor, bool], Tensor],
) -> dict[Tensor, Tensor]:
    """The replacements that join tied arrays, and part those that an exporter has merged.

    Args:
        carry: Gives the Tensor for an array that changes, from its name, the array, and whether it
            is a plain weight of `graph`, which may stand for itself.
    """
    found = {}
    replaced = set(changing).union(*(parameter.copies for parameter in trained.values()))
    for name, array in arrays.by_name.items():
        storage, holder = storage_of(array), match.source(array)
        if name in changing:
            if (new := carry(name, array, array is holder and array.graph is graph)) is not array:
                found[array] = new
        elif array.size == 1 and is_float(array.dtype):
            # Exponents and epsilons are often stored so. Known, they make the derivative cheaper.
            found[array] = P.Constant(storage=storage)
        elif name != array.name or (array is not holder and arrays.names[holder] in replaced):
            # Export would give it the name or the numbers of another weight.
            found[array] = named_weight(graph, name, storage)
    for parameter in trained.values():
        whole = found.get(parameter.tensor, parameter.tensor)
        found |= {t: whole.T if turned else whole for t, turned in parameter.copies.values()}
    return found
