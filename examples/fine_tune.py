"""Fine-tune a new head and the last layer of MiniLM, and run the result in plain ONNX Runtime.

python examples/fine_tune.py [--picture loss.png]

The texts in tickets.json are model-written and model-labelled.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxgrad as og

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TICKETS = json.loads(Path(__file__).with_name("tickets.json").read_text())
EPOCHS, BATCH = 6, 8


def encode(split):
    """The model's inputs for the texts of a split, and the index of each text's class."""
    groups = list(TICKETS[split].values())
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([text for group in groups for text in group])
    feeds = {
        "input_ids": np.int64([each.ids for each in encoded]),
        "attention_mask": np.int64([each.attention_mask for each in encoded]),
        "token_type_ids": np.int64([each.type_ids for each in encoded]),
    }
    return feeds, np.repeat(range(len(groups)), list(map(len, groups)))


def save_classifier(path, classes, rng):
    g = og.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    mask = g["attention_mask"].astype("float32")[:, :, None]
    pooled = og.sum(g["last_hidden_state"] * mask, axis=1) / og.sum(mask, axis=1)
    weight = g.weight("head.weight", np.float32(rng.normal(0, 0.02, (384, classes))))
    bias = g.weight("head.bias", np.zeros(classes, np.float32))
    og.save({"logits": pooled @ weight + bias}, path)


def train(classifier, path, rng):
    trainable, optimizer = ["head.*", "*layer.5*"], og.train.AdamW(5e-4)
    step = og.train.save_step(
        classifier, "classifier-step.onnx", "cross_entropy", trainable, optimizer, clip_norm=1
    )
    feeds, labels = encode("train")
    order = np.concatenate([rng.permutation(len(labels)) for _ in range(EPOCHS)])
    batches = [
        {"target": labels[rows], **{name: array[rows] for name, array in feeds.items()}}
        for rows in order.reshape(-1, BATCH)
    ]
    trainer = og.train.Trainer(step)
    losses = trainer.fit(batches)
    trainer.write_model(classifier, path)
    return np.reshape(losses, (EPOCHS, -1))


def count_right(path):
    feeds, labels = encode("test")
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], feeds)
    return f"{np.sum(logits.argmax(axis=1) == labels)} of {len(labels)}"


def draw(losses, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(5.5, 2.8), layout="constrained")
    axes.plot(range(1, losses.size + 1), losses.ravel(), marker=".")
    axes.set(title="Fine-tuning MiniLM", xlabel="Step", ylabel="Cross-entropy of the batch")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="draw the loss into this file")
    picture = parser.parse_args(args).picture

    rng = np.random.default_rng(0)
    save_classifier("classifier.onnx", len(TICKETS["train"]), rng)
    losses = train("classifier.onnx", "tuned.onnx", rng)
    print("Mean loss of each epoch:", *(f"{loss:.3f}" for loss in losses.mean(axis=1)))
    before, after = count_right("classifier.onnx"), count_right("tuned.onnx")
    print(f"Unseen texts that are sorted right: {before} before, {after} after.")
    if picture:
        draw(losses, picture)
    return losses


if __name__ == "__main__":
    main()
