"""`onnxgrad train-step`."""

from collections import defaultdict
from enum import StrEnum
from typing import Annotated

from typer import Option

from .. import train
from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..train._choices import chosen_adapters, chosen_optimizer
from ..train._files import check_step_path
from . import options
from .selection import chosen_outputs, listing
from .terminal import progress, say


class LossName(StrEnum):
    mse = "mse"
    l1 = "l1"
    cross_entropy = "cross-entropy"
    binary_cross_entropy = "binary-cross-entropy"
    causal_lm = "causal-lm"
    ctc = "ctc"
    output = "output"


class OptimizerName(StrEnum):
    sgd = "sgd"
    adam = "adam"
    adamw = "adamw"


# `train` takes these too.
Of = Annotated[
    str | None, Option(metavar="Y", help="The prediction. Default: the only float output.")
]
Trainable = Annotated[
    list[str] | None,
    Option(metavar="W", help="A weight or a glob. Repeats. Default without --lora: all."),
]
Lora = Annotated[
    list[str] | None,
    Option(metavar="MODULE", help="Train an adapter on these layers. Repeats."),
]
Rank = Annotated[int | None, Option(help="For --lora. Default: 8.")]
Alpha = Annotated[float | None, Option(help="For --lora. Default: 16.")]
LoraDropout = Annotated[
    float | None, Option(help="For --lora: the share of an adapter's inputs to drop. Default: 0.")
]
Frozen = Annotated[
    list[str] | None, Option(metavar="W", help="A weight or a glob not to train. Repeats.")
]
Rule = Annotated[OptimizerName, Option(help="The update rule.")]
WeightDecay = Annotated[float | None, Option(help="Default: 0.01 for adamw, else 0.")]
Momentum = Annotated[float | None, Option(help="For sgd. Default: 0.")]
Nesterov = Annotated[bool, Option("--nesterov", help="For sgd with momentum.")]
Betas = Annotated[
    tuple[float, float] | None, Option(help="For adam and adamw. Default: 0.9 0.999.")
]
Eps = Annotated[float | None, Option(help="For adam and adamw. Default: 1e-8.")]
ClipNorm = Annotated[float | None, Option(help="Limit the joint norm of the gradients.")]
Accumulate = Annotated[
    int, Option(metavar="N", help="Update every Nth step, as one large batch would.")
]
WarmupSteps = Annotated[int, Option(help="Updates over which the rate rises from 0.")]
TotalSteps = Annotated[int | None, Option(help="Updates until a cosine has brought the rate to 0.")]
Recompute = Annotated[
    bool, Option("--recompute", help="Save memory by computing activations twice.")
]


def prediction(graph: Graph, of: str | None) -> Tensor:
    chosen = chosen_outputs(graph, None if of is None else [of])
    if len(chosen) > 1:
        raise Error(f"--of {of!r} matches {listing(list(chosen))}. Choose one of them.")
    (value,) = chosen.values()
    return value


def train_step(
    model: options.Model,
    output: options.Output,
    loss: Annotated[
        LossName,
        Option(help="How to compare --of with a new input, `target`. `output`: --of is the loss."),
    ],
    of: Of = None,
    trainable: Trainable = None,
    lora: Lora = None,
    rank: Rank = None,
    alpha: Alpha = None,
    lora_dropout: LoraDropout = None,
    frozen: Frozen = None,
    optimizer: Rule = OptimizerName.adam,
    learning_rate: Annotated[
        float, Option("--learning-rate", "--lr", help="The default for the input of this name.")
    ] = 1e-3,
    weight_decay: WeightDecay = None,
    momentum: Momentum = None,
    nesterov: Nesterov = False,
    betas: Betas = None,
    eps: Eps = None,
    clip_norm: ClipNorm = None,
    accumulate: Accumulate = 1,
    warmup_steps: WarmupSteps = 0,
    total_steps: TotalSteps = None,
    recompute: Recompute = False,
    class_axis: Annotated[int, Option(help="The axis of the classes, for cross-entropy.")] = -1,
    target: options.Target = options.TargetName.portable,
    straight_through: options.StraightThrough = False,
) -> None:
    """Write one training step as an ONNX file, and its first state beside it."""
    rule = chosen_optimizer(
        optimizer.value,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov or None,
        betas=betas,
        eps=eps,
    )
    adapters = chosen_adapters(lora, rank=rank, alpha=alpha, dropout=lora_dropout)
    check_step_path(output, model)
    graph = options.read_graph(model, straight_through)
    value = None if of is None and loss is LossName.causal_lm else prediction(graph, of)
    is_loss = loss is LossName.output
    with progress(f"Writing {output}"):
        step = train.save_step(
            graph,
            output,
            value if is_loss and value is not None else loss.name,
            [*(trainable or ()), *adapters] or "*",
            rule,
            frozen=frozen or (),
            clip_norm=clip_norm,
            accumulate=accumulate,
            warmup_steps=warmup_steps,
            total_steps=total_steps,
            recompute=recompute,
            of=None if is_loss else value,
            class_axis=class_axis,
            target=target.value,
        )
    say(f"Wrote {step.path} and its first state, {step.state_path}.")
    say(f"Feed {listing([*step.batch, 'learning_rate'], 20)} and the state.")
    say(f"Trains {step.size:,} numbers in {listing(step.trained)}.")
    if step.statistics:
        say(f"Updates the running statistics {listing(step.statistics)}.")
    by_reason = defaultdict(list)
    for name, reason in step.skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        say(f"Not trained ({reason}): {listing(names, 3)}.")
    if step.skipped:
        say("To train a float weight that a glob leaves alone, give its full name to --trainable.")
