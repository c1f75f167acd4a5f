"""LoRA steps on SmolLM2 against peft, in turns, each engine in a process of its own."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from worker import THREADS, clock, resident_mb
from workload import TARGET

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = Path(__file__).parents[1] / "examples/lora/export.py"
TARGETS, RANK, RATE = ["q_proj", "v_proj"], 8, 1e-3


class Row(NamedTuple):
    name: str
    file: str
    tokens: int
    recompute: bool = False


ROWS = [
    Row("float32, 128 tokens", "model.onnx", 128),
    Row("4 bits, 128 tokens (peft in float32)", "model_q4.onnx", 128),
    Row("4 bits, 1024 tokens (peft in float32)", "model_q4.onnx", 1024),
    Row("float32, 1024 tokens", "model.onnx", 1024),
    Row("float32, 1024 tokens, recomputed", "model.onnx", 1024, recompute=True),
]


def onnxgrad_engine(row, ids, step):
    import onnxruntime  # noqa: F401

    import onnxgrad as og

    yield
    trainer = og.train.Trainer(step, threads=THREADS)
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "target": ids}
    yield
    while True:
        yield float(trainer.step(batch)["loss"])


def peft_engine(row, ids, step):
    import peft
    import torch
    from transformers import LlamaForCausalLM

    torch.set_num_threads(THREADS)
    yield
    model = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if row.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=RANK, lora_alpha=16, target_modules=TARGETS)
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    ids = torch.from_numpy(ids)
    yield
    while True:
        optimizer.zero_grad()
        loss = model(ids, torch.ones_like(ids), labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


ENGINES = {"onnxgrad": onnxgrad_engine, "peft": peft_engine}


def work(engine, index, step):
    """Import, and then answer each line of input: first by loading, and then with a step."""
    row = ROWS[int(index)]
    stages = ENGINES[engine](
        row, np.random.default_rng(0).integers(0, 40000, (1, row.tokens)), step
    )
    next(stages)
    baseline = resident_mb("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    print("{}", flush=True)
    for _ in sys.stdin:
        start = clock()
        loss = next(stages)
        seconds, mb = clock() - start, resident_mb("VmHWM") - baseline
        print(json.dumps({"seconds": seconds, "mb": mb, "loss": loss}), flush=True)


def measure(index, models, folder, rounds):
    """For each engine, its answers: to loading, to a first step, and to the timed ones."""
    import onnxgrad as og

    row, step = ROWS[index], folder / "step.onnx"
    lora, optimizer = og.train.LoRA(TARGETS, RANK), og.train.AdamW(RATE)
    og.train.save_step(
        models / row.file,
        step,
        "causal_lm",
        lora,
        optimizer,
        recompute=row.recompute,
        target=TARGET,
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers = {
        engine: subprocess.Popen(
            [sys.executable, __file__, "--work", engine, str(index), step], **pipes
        )
        for engine in ENGINES
    }
    answers = {engine: [] for engine in workers}
    for worker in workers.values():
        worker.stdout.readline()
    for _ in range(rounds + 2):
        for engine, worker in workers.items():
            time.sleep(0.2)
            print(file=worker.stdin)
            answers[engine].append(json.loads(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    # B starts at 0, so the first loss is the model's own.
    ours, theirs = (each[1]["loss"] for each in answers.values())
    if abs(ours / theirs - 1) > (0.1 if "q4" in row.file else 1e-4):
        raise SystemExit(f"{row.name}: the loss is {ours}, and peft's is {theirs}")
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match it")
    parser.add_argument("--models", type=Path, help="a folder that examples/lora/export.py wrote")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(*options.work)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.models is None:
            subprocess.run([sys.executable, EXPORT, folder], check=True, capture_output=True)
        print("| Step | onnxgrad: s, MB | peft: s, MB | Speed | Memory | Loads in, s |")
        print("|---" * 6 + "|")
        for index, row in enumerate(ROWS):
            if re.search(options.pattern, row.name):
                answers = measure(index, options.models or folder, folder, options.rounds)
                (s, mb), (peer_s, peer_mb) = (
                    (statistics.median(answer["seconds"] for answer in each[2:]), each[-1]["mb"])
                    for each in answers.values()
                )
                print(
                    f"| {row.name} | {s:.2f}, {mb:.0f} | {peer_s:.2f}, {peer_mb:.0f} | "
                    f"{peer_s / s:.2f}x | {mb / peer_mb:.2f}x | "
                    f"{answers['onnxgrad'][0]['seconds']:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
