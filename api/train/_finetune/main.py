"""`finetune`: from a model's file and data to the tuned file."""

import functools
import hashlib
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ...builder.dtypes import is_float
from ...builder.errors import DTypeError, Error, suggestion
from ...builder.graph import Graph
from ...builder.importer.load import load
from ...builder.ir.node import Origin, originating
from ...builder.ir.tensor import Tensor
from ...export.target import TargetName
from ...gradgen.analysis.caches import results_of
from ...runtime.providers import choose_provider
from .._choices import chosen_adapters, chosen_optimizer
from .._files import PathLike, progress_in
from .._lora.adapters import LoRA
from .._objective import LOSSES, prediction_in
from .._obstacles import naming_unread_operators
from .._optimizers import SGD, Optimizer, check_count
from .._step import SavedStep, save_step
from .._trainer import Trainer
from .._update import Update
from .._weights.identity import computation_digest, weights_digest
from .batches import Reading
from .checking import checked_digest, require_causal
from .folder import RunFolder
from .head import write_new_head
from .history import Record
from .loop import Loop, Progress
from .plan import Plan, Wishes
from .task import Model

Names: TypeAlias = str | Sequence[str]

# These may change when a run is resumed. The data and the models are compared by their content.
_FREE = {
    *("model", "data", "path", "validation", "teacher", "tokenizer", "pixels", "alphabet"),
    *("epochs", "patience", "resume", "provider", "threads", "verbose", "lr", "learning_rate"),
}
# From this many trained numbers on, a model is taken to have learned something worth keeping.
_LARGE = 10**6


def _listed(names: Any) -> list[Any]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def _chooser(of: Any) -> Callable[[Graph], Tensor] | None:
    if of is None or callable(of):
        return of  # type: ignore[no-any-return]
    return lambda graph: graph[of]


def _prediction(graph: Graph, of: Callable[[Graph], Tensor] | None, has_teacher: bool) -> Tensor:
    if of is not None:
        return of(graph)
    results = results_of(graph)
    if "logits" in results or (has_teacher and results):
        return results.get("logits", next(iter(results.values())))
    return prediction_in(graph, None, "")


def _default_rate(optimizer: Optimizer, step: SavedStep, graph: Graph, has_teacher: bool) -> float:
    if isinstance(optimizer, SGD) or any(".lora_" in name for name in step.trained):
        return 1e-3
    stored = [graph[name] for name in step.trained if name in graph]
    if not has_teacher or all(is_float(weight.dtype) for weight in stored):
        return 1e-3 if step.size < _LARGE else 1e-4
    # A quantised model is close to its teacher already, and the more so with 8 bits.
    is_packed = step.size > sum(int(weight.size) for weight in stored)
    is_coarse = is_packed or any(w.dtype.name.endswith(("int4", "int2")) for w in stored)
    return 1e-4 if is_coarse else 2e-5


def _require_update(batches: int, epochs: int, update: Update) -> None:
    if not update.optimizer.learning_rate:
        raise Error("with a learning rate of 0 the run would make no update. Choose a higher --lr.")
    if update.warmup_steps and math.ceil(batches / update.accumulate) * epochs == 1:
        raise Error(
            "the run would make no update: it is only long enough for one, and --warmup-steps "
            "starts at a rate of 0. Leave that out, or choose more --epochs or a smaller "
            "--batch-size."
        )


def _progress(folder: RunFolder, inputs: str) -> Progress:
    if not folder.checkpoint.exists():
        return Progress(inputs)
    fields = json.loads(progress_in(folder.checkpoint) or "{}")
    if fields.get("inputs") != inputs:
        raise Error(
            f"cannot resume the run in {str(folder.path)!r}: it was made with another model or "
            "prediction, other data or another validation. Give the same again, or choose another "
            "output."
        )
    return Progress(**fields)._replace(history=tuple(fields["history"]))


def finetune(
    model: PathLike,
    data: Any,
    path: PathLike,
    *,
    validation: Any = None,
    epochs: int = 3,
    batch_size: int | None = None,
    patience: int | None = None,
    seed: int = 0,
    resume: bool = False,
    new_head: int | None = None,
    teacher: PathLike | None = None,
    columns: Mapping[str, Names] | None = None,
    tokenizer: PathLike | None = None,
    max_length: int | None = None,
    pixels: PathLike | None = None,
    size: str | int | tuple[int, int] | None = None,
    alphabet: PathLike | None = None,
    blank: int = 0,
    loss: str | None = None,
    of: str | Callable[[Graph], Tensor] | None = None,
    class_axis: int | None = None,
    trainable: str | LoRA | Sequence[str | LoRA] | None = None,
    frozen: Names = (),
    lora: Names | LoRA | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    lora_dropout: float | None = None,
    optimizer: str | Optimizer = "adam",
    learning_rate: float | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    warmup_steps: int = 0,
    total_steps: int | None = None,
    recompute: bool = False,
    straight_through: bool = True,
    target: TargetName | None = None,
    provider: str = "auto",
    threads: int | None = None,
    verbose: bool = True,
) -> list[Record]:
    """Train the model in a file on your data, and write the tuned model.

    The folder `path + ".run"` gets the step, the last checkpoint, `history.json` and `loss.svg`.
    No file is replaced but those of a run that is resumed. The arguments that are not listed here
    are those of `save_step`, of the optimizer, of `LoRA` and of `Trainer`.

    Args:
        model: The path of an ONNX file, which is not changed.
        data: A dict of arrays by input name, with `target` or `labels`; a `datasets.Dataset`; a
            PyTorch `Dataset`; or the path of arrays (.npz, .safetensors), a table (.csv, .parquet),
            texts or chats (.jsonl), or a folder with a folder of pictures for each class.
        path: The file to write. It gets the weights of the epoch with the best validation, or
            without validation those of the last.
        validation: The fraction of the rows to hold out, or other data.
        epochs: How often to go through the data.
        batch_size: Rows in a batch. The default is 32, or 8 for a language model.
        patience: Stop after this many epochs without a better validation loss.
        seed: Decides the held-out rows, the order of the others, and any new weights.
        resume: Go on from the last checkpoint, if there is one.
        new_head: Replace the last linear layer with a new one of so many outputs.
        teacher: A model whose outputs are to be matched. The data then needs no target.
        columns: The columns for an input, for "target" or for "text", where they have other names.
        tokenizer: A folder, or a name on Hugging Face. The default is the model's folder.
        max_length: Cut texts at so many tokens. The default is the tokenizer's limit.
        pixels: How pixels are scaled: "imagenet", "0..1", "-1..1", "0..255", or the path of a
            preprocessor_config.json. The default is such a file beside the model, or else "0..1".
        size: The height and the width of a picture, if the model leaves them open.
        alphabet: For "ctc": a file with a character on each line, or a vocab.json.
        blank: For "ctc": the class that stands for no character, counted from 0.
        loss: A name as in `save_step`, or "output" to minimise `of` itself. By default it follows
            from the prediction and the target.
        lora: The modules to adapt, or a `LoRA`. Only they and a new head are then trained, and
            what `trainable` adds.
        optimizer: "sgd", "adam", "adamw", or an optimizer.
        learning_rate: Also called `lr`. The default is 1e-3, or 1e-4 if Adam or AdamW trains more
            than a million of the model's own numbers. With a teacher, weights of 4 bits take 1e-4,
            and those of 8 bits 2e-5.
        target: Where the step file is meant to run. The default is the provider that trains.
        verbose: Whether to print the choices and each epoch, and show progress on a terminal.

    Returns:
        For each epoch a dict of `epoch`, `loss`, `validation_loss` and, for classes, the
        validation's `accuracy`. Without validation, `validation_loss` is None.

    Example:
        >>> g = og.Graph()
        >>> y = g.input("x", "float32", ["n"]) * g.weight("slope", np.float32([1]))
        >>> og.save({"y": y}, "line.onnx")
        >>> data, sgd = {"x": [1.0], "target": [3.0]}, og.train.SGD(0.25)
        >>> history = og.train.finetune("line.onnx", data, "fit.onnx", optimizer=sgd, verbose=False)
        >>> [record["loss"] for record in history]
        [4.0, 1.0, 0.25]
    """
    settings = {
        key: str(_listed(value) if key in ("trainable", "frozen", "lora") else value)
        for key, value in locals().items()
        if key not in _FREE
    }
    # A function prints its address, which is another in the process that resumes.
    settings["of"] = getattr(of, "__qualname__", settings["of"])
    if not isinstance(model, str | os.PathLike):
        raise DTypeError(
            f"finetune takes the model by its path, not as a {type(model).__name__}. Write it to a "
            "file with og.save, and pass that path."
        )
    counts = {"batch_size": batch_size, "new_head": new_head, "max_length": max_length}
    for name, count in {"epochs": epochs, **counts}.items():
        check_count(name, 1 if count is None and name in counts else count, 1)
    check_count("seed", seed, 0)
    check_count("blank", blank, 0)
    check_count("patience", patience or 0, 0)
    if isinstance(validation, numbers.Real) and validation == 0:
        validation = None
    if patience is not None and validation is None:
        raise Error(
            "--patience watches the validation loss, and this run has no validation. Add some, as "
            "in --validation 0.1."
        )
    loss = loss and loss.replace("-", "_")
    if loss not in (None, "output", *LOSSES):
        raise Error(f"there is no loss {loss!r}. {suggestion(str(loss), LOSSES)}")
    rate = lr if learning_rate is None else learning_rate
    has_rate = rate is not None or isinstance(optimizer, Optimizer)
    settings["learning_rate"] = str(rate)
    rule = chosen_optimizer(
        optimizer,
        learning_rate=rate,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov or None,
        betas=betas,
        eps=eps,
    )
    update = Update(rule, clip_norm, accumulate, warmup_steps, total_steps)
    adapters = (
        [lora]
        if isinstance(lora, LoRA)
        else chosen_adapters(lora, seed, rank=rank, alpha=alpha, dropout=lora_dropout)
    )
    chosen, choose = [*_listed(trainable), *adapters] or ["*"], _chooser(of)

    def say(text: str) -> None:
        if verbose:
            print(text, flush=True)

    source, folder = Path(model), RunFolder(path, resume, settings)
    graph = load(source, straight_through=straight_through)
    y = _prediction(graph, choose, teacher is not None)
    reading = Reading(
        source,
        {name: _listed(own) for name, own in (columns or {}).items()},
        None if tokenizer is None else os.fspath(tokenizer),
        max_length,
        None if pixels is None else os.fspath(pixels),
        size,
        blank,
    )
    wishes = Wishes(loss, class_axis, choose, teacher, alphabet, new_head, seed, provider, threads)
    with folder.opened():
        if new_head is not None:
            head = write_new_head(source, graph, y, new_head, seed, folder.start)
            source, graph = folder.start, load(folder.start, straight_through=straight_through)
            y = (
                graph[head.output]
                if head.output
                else _prediction(graph, choose, teacher is not None)
            )
            chosen += head.weights
            say(head.note + ".")
        with naming_unread_operators(graph), originating(Origin("Loss", "loss")):
            own = Model(graph, y)
        plan = Plan(own, data, validation, reading, wishes, folder.cache)
        batch_size = batch_size or (8 if own.predicts_tokens else 32)
        _require_update(math.ceil(len(plan.training.indices) / batch_size), epochs, update)
        digests = [
            graph._structure,
            weights_digest(graph),
            plan.teacher.digest if plan.teacher else "",
        ]
        if callable(of):
            digests.append(computation_digest(graph, y))
        for purpose, split in (("train on", plan.training), ("validate on", plan.validation)):
            if split is not None:
                digests.append(
                    checked_digest(split, purpose, plan.target, plan.loss, batch_size, verbose)
                )
        progress = _progress(folder, hashlib.sha256(" ".join(digests).encode()).hexdigest())
        for note in plan.notes():
            say(note + ".")
        if plan.classes:
            folder.write("classes.json", plan.classes)
        step = save_step(
            graph,
            folder.step,
            plan.objective,  # type: ignore[arg-type]
            chosen,
            rule,
            frozen=frozen,
            clip_norm=clip_norm,
            accumulate=accumulate,
            warmup_steps=warmup_steps,
            total_steps=total_steps,
            recompute=recompute,
            target=target or choose_provider(provider, 0),
        )
        training, held_out = plan.started()
        rate = rule.learning_rate if has_rate else _default_rate(rule, step, graph, bool(teacher))
        unproven = plan.unproven_causality()
        del graph, y, own, plan
        trainer = Trainer(
            step, folder.checkpoint if progress.steps else None, provider, threads=threads
        )
        trainer.learning_rate = rate
        if unproven and not progress.steps:
            require_causal(trainer, training, *unproven)
        say(
            f"Training {step.size:,} numbers with {type(rule).__name__} at a rate of "
            f"{trainer.learning_rate:g}, in batches of {batch_size}."
        )
        write = functools.partial(trainer.write_model, source, folder.output)
        options = batch_size, epochs, patience, seed, verbose
        return Loop(trainer, progress, folder, training, held_out, write, say, *options).run()
