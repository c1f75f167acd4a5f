"""`onnxgrad train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ..builder.errors import Error
from ..builder.graph import Graph
from ..builder.ir.tensor import Tensor
from ..train import finetune
from . import options
from . import train as step


@dataclass(frozen=True)
class _Prediction:
    of: str

    def __call__(self, graph: Graph) -> Tensor:
        return step.prediction(graph, self.of)

    def __str__(self) -> str:
        return self.of


def _columns(arguments: list[str] | None) -> dict[str, list[str]] | None:
    columns: dict[str, list[str]] = {}
    for argument in arguments or ():
        name, _, own = argument.partition("=")
        if not own:
            raise Error(
                f"cannot read --column {argument!r}, since it names no columns after an equals "
                "sign. Write the input and its columns, as in --column x=age,size."
            )
        columns.setdefault(name.strip(), []).extend(each.strip() for each in own.split(","))
    return columns or None


def _validation(text: str | None) -> float | str | None:
    if text is None or Path(text).exists():
        return text
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return text


def train(
    model: options.Model,
    data: Annotated[
        Path,
        Option(
            "--data",
            metavar="DATA",
            help="Arrays (.npz, .safetensors), a table (.csv, .parquet), texts or chats (.jsonl), "
            "or a folder with a folder of pictures for each class.",
        ),
    ],
    output: options.Output,
    validation: Annotated[
        str | None, Option(metavar="FRACTION|DATA", help="Rows to hold out, or other data.")
    ] = None,
    epochs: Annotated[int, Option(metavar="N", help="Passes over the data.")] = 3,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Default: 32, or 8 for a language model.")
    ] = None,
    patience: Annotated[
        int | None, Option(metavar="N", help="Stop after N epochs without a better validation.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="For the rows' order and new weights.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from OUT.run.")] = False,
    new_head: Annotated[
        int | None, Option(metavar="CLASSES", help="Replace the last linear layer.")
    ] = None,
    teacher: Annotated[
        Path | None, Option(metavar="MODEL", help="Match this model's outputs. Needs no target.")
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="INPUT=A,B", help="The columns for an input, `target` or `text`. Repeats."),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="FOLDER|NAME", help="Default: the model's folder.")
    ] = None,
    max_length: Annotated[
        int | None,
        Option(metavar="N", help="Cut texts at N tokens. Default: the tokenizer's limit."),
    ] = None,
    pixels: Annotated[
        str | None,
        Option(
            metavar="SCALING",
            help="imagenet, 0..1, -1..1, 0..255, or a preprocessor_config.json. Default: that file "
            "beside the model.",
        ),
    ] = None,
    size: Annotated[
        str | None, Option(metavar="HxW", help="The size of a picture, if the model has none.")
    ] = None,
    alphabet: Annotated[
        Path | None, Option(metavar="FILE", help="For ctc: the characters, one to a line.")
    ] = None,
    blank: Annotated[int, Option(metavar="N", help="For ctc: the class for no character.")] = 0,
    loss: Annotated[
        step.LossName | None, Option(help="Default: what fits the output and the target.")
    ] = None,
    of: step.Of = None,
    trainable: step.Trainable = None,
    lora: step.Lora = None,
    rank: step.Rank = None,
    alpha: step.Alpha = None,
    lora_dropout: step.LoraDropout = None,
    frozen: step.Frozen = None,
    optimizer: step.Rule = step.OptimizerName.adam,
    learning_rate: Annotated[
        float | None,
        Option("--learning-rate", "--lr", help="Default: 1e-3, and less for a large model."),
    ] = None,
    weight_decay: step.WeightDecay = None,
    momentum: step.Momentum = None,
    nesterov: step.Nesterov = False,
    betas: step.Betas = None,
    eps: step.Eps = None,
    clip_norm: step.ClipNorm = None,
    accumulate: step.Accumulate = 1,
    warmup_steps: step.WarmupSteps = 0,
    total_steps: step.TotalSteps = None,
    recompute: step.Recompute = False,
    class_axis: Annotated[
        int | None, Option(help="The axis of the classes. Default: as the last layer has it.")
    ] = None,
    straight_through: Annotated[bool, Option(hidden=True)] = True,
    target: Annotated[
        options.TargetName | None,
        Option(help="Where the step is meant to run. Default: the provider."),
    ] = None,
    provider: options.Provider = options.ProviderName.auto,
    threads: Annotated[int | None, Option(metavar="N", help="Default: one for each core.")] = None,
) -> None:
    """Fine-tune a model on your data, and write it with the best weights."""
    finetune(
        model,
        data,
        output,
        validation=_validation(validation),
        epochs=epochs,
        batch_size=batch_size,
        patience=patience,
        seed=seed,
        resume=resume,
        new_head=new_head,
        teacher=teacher,
        columns=_columns(column),
        tokenizer=tokenizer,
        max_length=max_length,
        pixels=pixels,
        size=size,
        alphabet=alphabet,
        blank=blank,
        loss=loss and loss.name,
        of=None if of is None else _Prediction(of),
        class_axis=class_axis,
        trainable=trainable,
        frozen=frozen or (),
        lora=lora,
        rank=rank,
        alpha=alpha,
        lora_dropout=lora_dropout,
        optimizer=optimizer.value,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov,
        betas=betas,
        eps=eps,
        clip_norm=clip_norm,
        accumulate=accumulate,
        warmup_steps=warmup_steps,
        total_steps=total_steps,
        recompute=recompute,
        straight_through=straight_through,
        target=None if target is None else target.value,
        provider=provider.value,
        threads=threads,
    )
