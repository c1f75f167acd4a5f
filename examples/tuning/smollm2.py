"""Teach the 4-bit SmolLM2 to answer in a fixed form, with LoRA on a file of chats.

python examples/lora/export.py smollm2
python examples/tuning/smollm2.py smollm2/model_q4.onnx
"""

import json
import random
import sys
from pathlib import Path

import onnxgrad as og

ITEMS = ("apples", "lamps", "chairs", "pencils", "tickets", "towels", "candles", "plates")
TOWNS = ("Oslo", "Lima", "Cairo", "Paris", "Perth", "Quito", "Delhi", "Turin")
REQUESTS = (
    "Please send {count} {item} to {town}.",
    "We need {count} {item} in {town}.",
    "Our shop in {town} wants {count} {item}.",
)


def write_chats(path, rows):
    rng, lines = random.Random(0), []
    for _ in range(rows):
        order = {"item": rng.choice(ITEMS), "count": rng.randint(2, 9), "town": rng.choice(TOWNS)}
        messages = [
            {"role": "system", "content": "You take orders."},
            {"role": "user", "content": rng.choice(REQUESTS).format(**order)},
            {"role": "assistant", "content": "{town} | {item} | {count}".format(**order)},
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    Path(path).write_text("".join(lines))


def main(model):
    write_chats("orders.jsonl", 80)
    return og.train.finetune(
        model,
        "orders.jsonl",
        "orders.onnx",
        tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct",
        lora=["q_proj", "v_proj"],
        validation=0.2,
        batch_size=4,
        lr=3e-3,
        epochs=2,
    )


if __name__ == "__main__":
    main(sys.argv[1])
