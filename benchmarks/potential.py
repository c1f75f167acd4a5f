"""Forces and the Hessian of the interatomic potential in the test data."""

import math
from pathlib import Path

import numpy as np
from workload import Workload, only_output, onnx_ad_gradient, torch_gradient

MODEL = Path(__file__).parent.parent / "tests/data/models/mlip/model.onnx"


class Forces(Workload):
    name = "Potential, 300 atoms, 12000 edges: forces"
    atoms, edges = 300, 12000
    torch_imports = ("onnx",)

    def feeds(self):
        rng = np.random.default_rng(0)
        source = rng.integers(self.atoms, size=self.edges)
        target = (source + rng.integers(1, self.atoms, size=self.edges)) % self.atoms
        return {
            "pos": rng.uniform(0, 5, (self.atoms, 3)).astype(np.float32),
            "species": rng.integers(10, size=self.atoms),
            "edges": np.stack([source, target]),
        }

    def derivative(self):
        import onnxgrad as og

        g = og.load(MODEL)
        return g["energy"], og.grad(g["energy"], g["pos"])

    def onnx_ad(self):
        import onnx

        model, seeds = onnx_ad_gradient(
            onnx.load(MODEL), self.feeds(), "energy", "pos", np.ones(1, "f")
        )
        return only_output(model, "adj_pos"), seeds

    def torch_energy(self):
        import onnx
        import torch
        from torch.nn.functional import linear, softplus

        stored = onnx.load(MODEL).graph.initializer
        weights = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in stored}

        def mlp(name, x):
            first, last = (
                [weights[f"net.{name}.{i}.{p}"] for p in ("weight", "bias")] for i in (0, 2)
            )
            return linear(softplus(linear(x, *first)), *last)

        def energy(pos, species, edges):
            source, target = edges
            distance = (pos[source] - pos[target]).norm(dim=-1, keepdim=True)
            basis = torch.exp(-4 * (distance - weights["net.centres"]) ** 2)
            cutoff = 0.5 * (torch.cos(distance * (math.pi / 5)) + 1) * (distance < 5)
            h = weights["net.embed.weight"][species]
            for layer in range(2):
                messages = h[source] * mlp(f"filters.{layer}", basis) * cutoff
                h = h + mlp(f"updates.{layer}", torch.zeros_like(h).index_add(0, target, messages))
            return mlp("readout", h).sum()

        return energy

    def torch(self, compiled):
        return torch_gradient(self.torch_energy(), "pos", compiled)


class Hessian(Forces):
    name = "Potential, 30 atoms, 870 edges: Hessian"
    group, peers = "other", ("torch",)
    atoms = 30

    def feeds(self):
        pairs = np.stack(np.nonzero(1 - np.eye(self.atoms)))
        return {**super().feeds(), "edges": pairs}

    def derivative(self):
        import onnxgrad as og

        g = og.load(MODEL)
        return g["energy"], og.hessian(g["energy"], g["pos"])[0]

    def torch(self, compiled):
        import torch

        energy = self.torch_energy()
        return lambda pos, **rest: torch.func.hessian(lambda p: energy(p, **rest))(pos)


WORKLOADS = [Forces(), Hessian()]
