"""Naming the operators that onnxgrad cannot read, where an error may only be their symptom."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..builder import primitives as P
from ..builder.errors import Error
from ..builder.graph import Graph
from ..gradgen.analysis.parameters import all_nodes


@contextmanager
def naming_unread_operators(graph: Graph) -> Iterator[None]:
    """Start an error of the block with those operators. After one, sizes and layers are unknown."""
    try:
        yield
    except Error as error:
        unread: dict[tuple[str, str], str] = {}
        for node in all_nodes(graph.outputs.values()):
            form = node.attrs["form"] if node.op is P.Onnx else None
            if form and form.obstacle and not form.awaits_types and not form.user_rule:
                unread.setdefault((form.op_type, form.obstacle), node.origin.name)
        lines = [
            f"  {op_type} (node {name!r}): {reason}\n"
            for (op_type, reason), name in unread.items()
            if reason not in str(error)
        ]
        if lines:
            error.args = (
                "onnxgrad cannot read these operators of the model, so it knows little of what "
                f"follows them:\n{''.join(lines)}That is the likely cause of this: {error}",
            )
        raise
