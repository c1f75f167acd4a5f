"""`finetune` against the same recipe in PyTorch, on the data of two examples in examples/tuning.

Both start from the same new head and see the rows in the same order. They take turns, an epoch
each, on one thread. Times are CPU seconds. onnxgrad's include its checkpoint and writing the model.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch

import onnxgrad as og
from onnxgrad.train._finetune.loop import Loop

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/tuning"))
import minilm
import resnet

BATCH, RATE = 32, 1e-4


def digits():
    resnet.export("model.onnx")
    resnet.write_pictures("digits")
    net = resnet.pretrained()
    net.fc = torch.nn.Linear(512, 10)

    def forward(paths):
        pixels = torch.from_numpy(np.stack([resnet.pixels_of(path) for path in paths]))
        return net(pixels), torch.tensor([int(path.parent.name) for path in paths])

    rows = [sorted(Path("digits", part).glob("*/*.png"), key=str) for part in ("train", "test")]
    options = {"validation": "digits/test", "new_head": 10, "pixels": "imagenet"}
    return ("model.onnx", "digits/train", options), (net, net.fc, "fc", forward, *rows)


def sentences():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    minilm.write_sentences()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoder = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    net = torch.nn.ModuleList([encoder, torch.nn.Linear(384, 4)]).eval()

    def forward(rows):
        inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        mask = inputs["attention_mask"][:, :, None]
        pooled = (encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        return net[1](pooled), torch.tensor([minilm.PACKAGES.index(row["label"]) for row in rows])

    files = "sentences.jsonl", "test.jsonl"
    rows = [list(map(json.loads, Path(file).read_text().splitlines())) for file in files]
    ours = minilm.download() / "onnx/model.onnx", files[0], {"validation": files[1], "new_head": 4}
    return ours, (net, net[1], "head", forward, *rows)


def torch_epochs(net, head, name, forward, training, held_out):
    """Yields the accuracy after each epoch."""
    for tensor in onnx.load("tuned.onnx.run/start.onnx").graph.initializer:
        if tensor.name in (f"{name}.weight", f"{name}.bias"):
            numbers = torch.tensor(onnx.numpy_helper.to_array(tensor))
            getattr(head, tensor.name.split(".")[1]).data = numbers
    optimizer, epoch = torch.optim.Adam(net.parameters(), RATE), 0
    yield
    while epoch := epoch + 1:
        order = np.random.default_rng([0, epoch]).permutation(len(training))
        for start in range(0, len(order), BATCH):
            optimizer.zero_grad()
            rows = [training[i] for i in order[start : start + BATCH]]
            torch.nn.functional.cross_entropy(*forward(rows)).backward()
            optimizer.step()
        with torch.no_grad():
            results = [forward(held_out[i : i + BATCH]) for i in range(0, len(held_out), BATCH)]
        yield sum(int((y.argmax(1) == labels).sum()) for y, labels in results) / len(held_out)


def timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


def evaluate_against_forward(loop):
    """The ratio of `evaluate` to the tuned model in a session of its own."""
    batch = loop.validation.batch(loop.validation.indices[:BATCH])
    session = og.Session("tuned.onnx", threads=1)
    feeds = {name: batch[name] for name in session.input_names}
    if "image" in feeds:
        # The file has a fixed batch of 1, which would flatter `evaluate`.
        model = onnx.load("tuned.onnx")
        for info in (*model.graph.input, *model.graph.output):
            info.type.tensor_type.shape.dim[0].dim_param = "n"
        session = og.Session(model, threads=1)
    pairs = [(timed(loop.trainer.evaluate, batch), timed(session.run, feeds)) for _ in range(7)]
    return statistics.median(ours[1] / plain[1] for ours, plain in pairs)


def compare(case, epochs):
    (model, data, options), theirs = case()
    peer, own_epoch = torch_epochs(*theirs), Loop._epoch

    def both(loop, epoch):
        if epoch == 1:
            next(peer)
        _, seconds = timed(own_epoch, loop, epoch)
        accuracy, their_seconds = timed(next, peer)
        own = loop.progress.history[-1]["accuracy"]
        cells = f"{own:.1%}, {seconds:.1f} s | {accuracy:.1%}, {their_seconds:.1f} s"
        print(f"| {case.__name__}, epoch {epoch} | {cells} |", flush=True)
        if epoch == epochs:
            print(f"evaluate takes {evaluate_against_forward(loop):.2f} times the forward pass.")

    Loop._epoch = both
    try:
        options |= {"epochs": epochs, "batch_size": BATCH, "lr": RATE, "threads": 1}
        og.train.finetune(model, data, "tuned.onnx", verbose=False, **options)
    finally:
        Loop._epoch = own_epoch


def main():
    cases = {case.__name__: case for case in (digits, sentences)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Case | onnxgrad: accuracy, time | PyTorch: accuracy, time |\n|---|---|---|")
    for name in [args.only] if args.only else cases:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            compare(cases[name], args.epochs)


if __name__ == "__main__":
    main()
