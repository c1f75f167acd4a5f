"""Teach MiniLM which package of Python's standard library a sentence of documentation is from.

python examples/tuning/minilm.py
"""

import ast
import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import onnxgrad as og

PACKAGES = ("asyncio", "email", "logging", "tkinter")
ROWS_OF_EACH = 250


def sentences_of(package):
    """The first sentence of each docstring."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found.add(" ".join((ast.get_docstring(node) or "").split()).split(". ")[0])
    return sorted(text for text in found if 4 <= len(text.split()) <= 20)


def write_sentences():
    rng, rows = random.Random(0), []
    for package in PACKAGES:
        texts = sentences_of(package)
        chosen = rng.sample(texts, min(len(texts), ROWS_OF_EACH))
        rows += [json.dumps({"text": text, "label": package}) + "\n" for text in chosen]
    rng.shuffle(rows)
    Path("test.jsonl").write_text("".join(rows[:300]))
    Path("sentences.jsonl").write_text("".join(rows[300:]))


def download():
    files = ["onnx/model.onnx", "tokenizer*.json"]
    return Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))


def accuracy(model, folder):
    """In plain ONNX Runtime."""
    rows = list(map(json.loads, Path("test.jsonl").read_text().splitlines()))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([row["text"] for row in rows])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.int64([getattr(e, own) for e in encoded]) for name, own in fields.items()}
    (logits,) = onnxruntime.InferenceSession(model).run(["logits"], feeds)
    return np.mean(np.array(PACKAGES)[logits.argmax(1)] == [row["label"] for row in rows])


def main():
    folder = download()
    write_sentences()
    options = {"new_head": len(PACKAGES), "validation": 0.1}
    og.train.finetune(folder / "onnx/model.onnx", "sentences.jsonl", "packages.onnx", **options)
    before, after = (accuracy(m, folder) for m in ("packages.onnx.run/start.onnx", "packages.onnx"))
    print(f"Unseen sentences that are sorted right: {before:.1%} before, {after:.1%} after.")
    return before, after


if __name__ == "__main__":
    main()
