"""What a step file of format 1 does not note of its model, worked out from what it holds."""

from contextlib import suppress

from ..builder.errors import ModelError
from ..builder.files.conventions import CONSTANT_PREFIX
from ..builder.files.reading import read
from ..builder.files.storage import ArrayStorage
from ..builder.graph import Graph
from ._files import Step, read_state
from ._lora.adapters import factor_names
from ._names import STEP_COUNT, is_weight
from ._weights.identity import fingerprint, weights_digest
from ._weights.record import Adapted, Known, Record, known


def _trained(step: Step) -> dict[str, Known]:
    """Their first numbers are known only while the first state lies beside the step."""
    first = {}
    with suppress(ModelError):
        header, arrays = read_state(step.first_state)
        if header.model == step.header.model and not arrays[STEP_COUNT].any():
            first = arrays
    factors = {name for module in step.parts.alphas for name in factor_names(module)}
    return {
        name: known(name, ArrayStorage(first[name]), "trained")
        if name in first
        else Known(name, name, "trained", shape, "")
        for name, (_, shape) in step.layout.items()
        if is_weight(name) and name not in factors
    }


def records_of_format_1(step: Step) -> list[Record]:
    """That of the whole graph, and then one for each called model that is trained."""
    trained, stored = _trained(step), read(step.path).weights
    frozen = [known(n, s) for n, s in stored.items() if not n.startswith(CONSTANT_PREFIX)]
    adapters = {module: Adapted(module, "") for module in step.parts.alphas}
    weights = [each._replace(labels=[each.name]) for each in (*trained.values(), *frozen)]
    records = [Record(step.header.model, weights, adapters)]
    suffix = factor_names("")[0]
    for digest, names in step.parts.called:
        own = [
            trained[key]._replace(name=name, labels=[name])
            for key, name in names.items()
            if key in trained
        ]
        adapters = {
            names[module + suffix].removesuffix(suffix): Adapted(module, "")
            for module in step.parts.alphas
            if module + suffix in names
        }
        if names:
            records.append(Record(digest, own, adapters))
    return records


def structures_in_format_1(graph: Graph, step: Step) -> tuple[str, str]:
    """The structure that the record of `graph` has if it is the whole, and if it is called."""
    return fingerprint(graph, graph.weights, step.layout, step.parts.alphas), weights_digest(graph)
