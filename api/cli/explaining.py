"""`onnxgrad explain`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import explain as methods
from .._preprocessing import Pixels
from ..builder import ops
from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..gradgen.analysis import features
from ..gradgen.analysis.caches import caches_of
from ..gradgen.analysis.landmarks import embedded_tokens, last_feature_map
from ..gradgen.analysis.outputs import head_of, prediction_of
from ..runtime.session import Session
from .derivatives import Prefix, Request, extending
from .feeds import Inputs, read_feeds, slots_of
from .heat_maps import Picture, Text
from .options import Model, Of, Output, StraightThrough, Target, TargetName, Wrt
from .selection import chosen_outputs, floats, listing
from .terminal import progress, say, warn


class Method(StrEnum):
    integrated_gradients = "integrated-gradients"
    grad_cam = "grad-cam"
    smoothgrad = "smoothgrad"


_SETTINGS = {
    Method.integrated_gradients: ("baseline", "steps"),
    Method.grad_cam: ("channel_axis",),
    Method.smoothgrad: ("noise", "samples"),
}
_DEFAULT_NOISE = 0.1
# The share of the total by which integrated gradients may miss it without a warning.
_TOLERATED_MISS = 0.05


def _default_sources(graph: Graph, of: list[str] | None, method: Method) -> list[str]:
    y = next(iter(chosen_outputs(graph, of).values()))
    if method is Method.grad_cam:
        layer = last_feature_map(y)
        if layer is None:
            raise Error(
                "the model has no feature map that Grad-CAM can find, so choose the layer with "
                "--wrt. `onnxgrad inspect --values` lists the names."
            )
        return [str(layer.name)]
    caches = caches_of(graph)
    inputs = [name for name in floats(graph.inputs) if name not in caches]
    tokens = None if inputs else embedded_tokens(y)
    return inputs if tokens is None else [str(tokens.name)]


def _class_weights(name: str, y: Tensor, choice: str | None, axis: int | None) -> Tensor | None:
    """One for the chosen class and zero for the others, or None for the sum of y."""
    found = prediction_of(y)
    is_one = y.has_rank and (
        y.size == 1 or (found.class_axis is not None and y.shape[found.class_axis] == 1)
    )
    if choice is None:
        has_classes = found.meaning == "logits" or found.is_exclusive or axis is not None
        choice = "top" if has_classes and not is_one else "sum"
        # Whoever gives an index in --of has chosen the elements.
        may_be_scores = y.name and not is_one and (found.meaning != "values" or head_of(y))
        if choice == "sum" and may_be_scores:
            warn(
                f"this explains the sum of all elements of {name!r}. If they score classes, choose "
                "one with --class top or --class N. --class sum says that the sum is meant."
            )
    if choice == "sum":
        if found.meaning == "probabilities" and found.is_exclusive:
            raise Error(
                f"the probabilities in {name!r} add up to 1 whatever the input, so their sum has "
                "nothing to explain. Choose --class top or --class N."
            )
        return None
    if choice != "top" and not (choice.isdecimal() and len(choice) < 19):
        raise Error(f"--class takes a number from 0, `top` or `sum`, not {choice!r}.")
    if y.ndim == 0:
        raise Error(
            f"--class needs an --of with classes, and {name!r} is a single number. Leave --class "
            "out, or choose another --of."
        )
    if axis is None and (axis := found.class_axis) is None:
        raise Error(
            f"the model does not tell which axis of {name!r}, of shape {list(y.shape)}, holds the "
            "classes. Say it with --class-axis N, or choose elements with an index in --of."
        )
    axis = ops.as_axis(axis, y.ndim)
    count, classes = y.shape[axis], ops.arange(y.shape[axis])
    if choice != "top" and isinstance(count, int) and int(choice) >= count:
        raise Error(
            f"--class {choice} is beyond the {count} classes on axis {axis}, counted from 0. "
            "Choose a smaller number."
        )
    chosen = ops.argmax(y, axis, keepdims=True) if choice == "top" else classes[int(choice)]
    title = "the top class" if choice == "top" else f"class {choice}"
    say(f"Explains {title} of {name!r}, along axis {axis}.")
    lined_up = ops.reshape(classes, [count, *[1] * (y.ndim - 1 - axis)])
    return ops.astype(ops.equal(lined_up, chosen), y.dtype)


def _grad_cam(y: Tensor, name: str, layer: Tensor, settings: dict[str, Any]) -> Tensor:
    axis = settings.get("channel_axis")
    if axis is None and layer.ndim > 1 and (axis := features.channel_axis(layer, [y])) is None:
        raise Error(
            f"the model does not tell which axis of {name!r}, of shape {list(layer.shape)}, holds "
            "the channels. Say it with --channel-axis N."
        )
    return methods.grad_cam(y, layer, **{**settings, "channel_axis": axis})


def _add_attributions(request: Request, method: Method, settings: dict[str, Any]) -> None:
    (y,), xs = request.ys, request.named_xs
    if method is Method.grad_cam:
        results = [_grad_cam(y, name, layer, settings) for name, layer in xs.items()]
    elif method is Method.smoothgrad:
        results = methods.smoothgrad(y, request.xs, **{"noise": _DEFAULT_NOISE, **settings})
    else:
        results, error = methods.integrated_gradients(y, request.xs, **settings, with_error=True)
        request.add_outputs("completeness", {"error": y}, [error])
    request.add_outputs("attribution", xs, results)


def _report_miss(error: float, total: float) -> None:
    change = total - error
    say(f"The shares add up to {total:.4g}, and the result changes by {change:.4g}.")
    if abs(error) > _TOLERATED_MISS * abs(change):
        miss = f"by {abs(error / change):.0%}" if change else "although nothing changes"
        warn(f"the shares miss their total {miss}. Take more --steps, or another --baseline.")


def explain(
    model: Model,
    output: Output,
    method: Annotated[Method, Option("--method", help="How to attribute.", show_default=False)],
    of: Of = None,
    wrt: Wrt = None,
    chosen_class: Annotated[
        str | None,
        Option(
            "--class",
            metavar="N|top|sum",
            help="Default: top for logits and for a softmax, and else the sum of Y.",
        ),
    ] = None,
    class_axis: Annotated[
        int | None, Option(metavar="N", help="The axis of Y's classes, if the model does not tell.")
    ] = None,
    channel_axis: Annotated[
        int | None, Option(metavar="N", help="For grad-cam: likewise, that of X's channels.")
    ] = None,
    baseline: Annotated[float | None, Option(help="For integrated-gradients. Default: 0.")] = None,
    steps: Annotated[int | None, Option(help="For integrated-gradients. Default: 32.")] = None,
    noise: Annotated[
        float | None,
        Option(help=f"For smoothgrad: the standard deviation. Default: {_DEFAULT_NOISE}."),
    ] = None,
    samples: Annotated[int | None, Option(help="For smoothgrad. Default: 32.")] = None,
    picture: Annotated[Path | None, Option(metavar="FILE", help="Explain this picture.")] = None,
    pixels: Annotated[
        Pixels | None,
        Option(help="How the model scales pixels. Default: as its preprocessor_config.json says."),
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="Explain this text.")] = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="FILE|FOLDER|NAME", help="For --text. Default: the one beside the model."),
    ] = None,
    heat_map: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the result: a .png of a picture, an .html of a text."),
    ] = None,
    inputs: Inputs = None,
    target: Target = TargetName.portable,
    straight_through: StraightThrough = False,
    prefix: Prefix = "",
) -> None:
    """Add attribution_X, which says how much each element of X counts towards Y.

    X is by default the float inputs or, for a model that takes tokens, their embeddings. For
    grad-cam it is the last feature map. Given a picture or a text, also draw a heat map of it.
    """
    given = {
        "baseline": baseline,
        "steps": steps,
        "noise": noise,
        "samples": samples,
        "channel_axis": channel_axis,
    }
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for key in sorted(settings.keys() - _SETTINGS[method]):
        option = key.replace("_", "-")
        raise Error(f"{method} has no --{option}. Leave it out, or choose another --method.")
    subject: Picture | Text | None = None
    if (picture is not None) + (text is not None) != (heat_map is not None):
        raise Error(
            "a heat map needs one picture or one text, and a file to draw it in. Give --heat-map "
            "FILE together with either --picture FILE or --text TEXT."
        )
    if heat_map is not None:
        subject = (
            Picture(picture, pixels, model, heat_map)
            if picture
            else Text(str(text), tokenizer, model, heat_map)
        )

    def sources(graph: Graph) -> list[str]:
        return wrt or _default_sources(graph, of, method)

    with extending(model, output, of, sources, target, straight_through, prefix, False) as request:
        if len(request.ys) > 1:
            raise Error(
                f"explain takes one --of, not {listing(list(request.named_ys))}. Choose one of "
                "them."
            )
        ((name, y),) = request.named_ys.items()
        settings["cotangent"] = _class_weights(name, y, chosen_class, class_axis)
        _add_attributions(request, method, settings)
        feeds = read_feeds(inputs or [], slots_of(request.graph))
        if subject is not None:
            feeds = {**subject.feeds(request, output, method is Method.grad_cam, feeds), **feeds}
    names = list(request.new_outputs)
    has_error = method is Method.integrated_gradients
    if not feeds:
        if has_error:
            say(f"{names[0]} is how far the shares miss their total. More --steps lessen it.")
        return
    with progress("Running"):
        found = Session(output).run(feeds)
    results = [found[each] for each in names]
    if name in found and found[name].ndim == 2 and settings["cotangent"] is not None:
        say(f"The top class of the first sample is {found[name][0].argmax()}.")
    if has_error:
        error = float(results.pop(0))
        _report_miss(error, sum(float(each.sum(dtype=float)) for each in results))
    if subject is not None:
        subject.draw(results, is_signed=has_error)
        say(f"Wrote {heat_map}.")
