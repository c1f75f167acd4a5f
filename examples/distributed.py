"""Fine-tune an ONNX file in several processes, with PyTorch's DistributedDataParallel.

torchrun --nproc-per-node 2 examples/distributed.py MODEL DATA -o tuned.onnx

DATA is an .npz file with an array for each input, and the class of each row as `labels`.
"""

import argparse

import numpy as np
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

from onnxgrad.torch import Module


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a classifier whose only output is its logits")
    parser.add_argument("data")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--trainable", default="*")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="for each process")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    rows = StackDataset(**{name: torch.from_numpy(a) for name, a in np.load(options.data).items()})
    sampler = DistributedSampler(rows)
    module = Module(options.model, trainable=options.trainable)
    parallel = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(parallel.parameters(), options.lr)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        losses = []
        for batch in DataLoader(rows, options.batch_size, sampler=sampler):
            labels = batch.pop("labels")
            loss = torch.nn.functional.cross_entropy(parallel(**batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        total = torch.stack(losses).mean()
        distributed.all_reduce(total)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {total / distributed.get_world_size():.4f}")

    if distributed.get_rank() == 0:
        module.write_model(options.output)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
