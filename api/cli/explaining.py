"""`onnxgrad explain`."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from .. import explain as methods
from ..builder import ops
from ..builder import primitives as P
from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..builder.ir.walk import ancestors
from .derivatives import Prefix, extending
from .options import Model, Of, Output, StraightThrough, Target, TargetName, Wrt
from .selection import all_values, floats, listing


class Method(StrEnum):
    integrated_gradients = "integrated-gradients"
    grad_cam = "grad-cam"
    smoothgrad = "smoothgrad"


_SETTINGS = {
    Method.integrated_gradients: ("baseline", "steps"),
    Method.grad_cam: (),
    Method.smoothgrad: ("noise", "samples"),
}
_DEFAULT_NOISE = 0.1
_LOOKUPS = ("Gather", "GatherBlockQuantized")


def _last_feature_map(graph: Graph) -> list[str]:
    """The last value in the shape of the last convolution that has more than one position."""
    values = {name: t for name, t in floats(all_values(graph)).items() if t.has_rank}
    shapes = [
        t.shape
        for t in values.values()
        if t.node.origin.op in ("Conv", "FusedConv") and any(size != 1 for size in t.shape[2:])
    ]
    if not shapes:
        raise Error(
            "the model has no convolution, so choose the layer with --wrt. "
            "`onnxgrad inspect --values` lists the names."
        )
    return [name for name, t in values.items() if t.shape == shapes[-1]][-1:]


def _embeddings_or_inputs(graph: Graph) -> list[str]:
    """The float inputs, or else the rows that the model looks up in its largest table."""
    if floats(graph.inputs):
        return []
    tables = {
        name: max(w.size for w in weights)
        for name, t in floats(all_values(graph)).items()
        if t.is_fed and t.node.origin.op in _LOOKUPS and (weights := _weights_read(t))
    }
    return [max(tables, key=tables.__getitem__)] if tables else []


def _weights_read(t: Tensor) -> list[Tensor]:
    """The weights that the ONNX node behind `t` reads."""
    own = ancestors([t], follow=lambda node: node.inputs if node.origin is t.node.origin else ())
    return [node.outputs[0] for node in own if node.op is P.Weight]


def _class_weights(y: Tensor, choice: str) -> Tensor:
    """One for the chosen class along the last axis of y, and zero for the others."""
    if y.ndim == 0:
        raise Error("--class needs an --of with classes along its last axis, and it is a scalar.")
    classes = ops.arange(y.shape[-1])
    if choice == "top":
        chosen = ops.expand_dims(ops.argmax(y, -1), -1)
    elif choice.isdecimal() and len(choice) < 19:
        if isinstance(y.shape[-1], int) and int(choice) >= y.shape[-1]:
            raise Error(f"--class {choice} is beyond the {y.shape[-1]} classes, counted from 0.")
        chosen = classes[int(choice)]
    else:
        raise Error(f"--class takes a number from 0, or `top`, not {choice!r}.")
    return ops.astype(ops.equal(classes, chosen), y.dtype)


def explain(
    model: Model,
    output: Output,
    method: Annotated[Method, Option("--method", help="How to attribute.", show_default=False)],
    of: Of = None,
    wrt: Wrt = None,
    chosen_class: Annotated[
        str | None,
        Option("--class", metavar="N|top", help="Explain one class, along the last axis of Y."),
    ] = None,
    baseline: Annotated[float | None, Option(help="For integrated-gradients. Default: 0.")] = None,
    steps: Annotated[int | None, Option(help="For integrated-gradients. Default: 32.")] = None,
    noise: Annotated[
        float | None,
        Option(help=f"For smoothgrad: the standard deviation. Default: {_DEFAULT_NOISE}."),
    ] = None,
    samples: Annotated[int | None, Option(help="For smoothgrad. Default: 32.")] = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
) -> None:
    """Add attribution_X, which says how much each element of X counts towards the sum of Y.

    For grad-cam, X is the layer, and by default the last feature map. For a model that takes
    tokens, it is by default their embeddings.
    """
    given = {"baseline": baseline, "steps": steps, "noise": noise, "samples": samples}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for key in sorted(settings.keys() - _SETTINGS[method]):
        raise Error(f"{method} has no --{key}. Leave it out, or choose another --method.")
    if method is Method.smoothgrad:
        settings.setdefault("noise", _DEFAULT_NOISE)
    sources = wrt or (_last_feature_map if method is Method.grad_cam else _embeddings_or_inputs)
    with extending(model, output, of, sources, target, straight_through, prefix, False) as request:
        if len(request.ys) > 1:
            raise Error(f"explain takes one --of, not {listing(list(request.named_ys))}.")
        (y,) = request.ys
        if chosen_class is not None:
            settings["cotangent"] = _class_weights(y, chosen_class)
        results = [getattr(methods, method.name)(y, x, **settings) for x in request.xs]
        request.add_outputs("attribution", request.named_xs, results)
