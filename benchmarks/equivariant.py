"""Forces of MACE, in the layout of its small foundation model and with random weights.

It needs `pip install mace-torch`, and is left out without it.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
from workload import Workload, torch_gradient

CUTOFF, SPECIES = 4.0, 3


def mace():
    import e3nn
    import torch
    from e3nn import o3
    from mace import modules

    e3nn.set_optimization_defaults(jit_script_fx=False)
    torch.manual_seed(0)
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    return modules.MACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=SPECIES,
        hidden_irreps=o3.Irreps("32x0e + 32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(SPECIES),
        avg_num_neighbors=26,
        atomic_numbers=[1, 6, 8],
        correlation=3,
        gate=torch.nn.functional.silu,
    ).requires_grad_(False)


def energy_module():
    import torch

    class Energy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mace()

        def forward(self, pos, species, edges, shifts):
            net, vectors = self.net, pos[edges[1]] - pos[edges[0]] + shifts
            lengths = torch.linalg.norm(vectors, dim=-1, keepdim=True)
            angular = net.spherical_harmonics(vectors)
            radial, cutoff = net.radial_embedding(lengths, species, edges, net.atomic_numbers)
            h, total = net.node_embedding(species), 0
            for layer in zip(net.interactions, net.products, net.readouts, strict=True):
                h, skip = layer[0](species, h, angular, radial, edges, cutoff=cutoff)
                h = layer[1](h, skip, species)
                total = total + layer[2](h).sum()
            return total

    return Energy().eval()


class MaceForces(Workload):
    name = "MACE, 54 atoms, 1404 edges: forces"
    group, peers = "other", ("torch",)
    torch_imports = ("mace.modules",)

    def feeds(self):
        """A body-centred crystal of 3 x 3 x 3 cells, with each atom a little out of place."""
        rng, side = np.random.default_rng(0), 2.7
        corners = np.indices((3, 3, 3)).reshape(3, -1).T
        pos = side * np.concatenate([corners, corners + 0.5]) + rng.uniform(-0.04, 0.04, (54, 3))
        shifts = -3 * side * np.round((pos - pos[:, None]) / (3 * side))
        lengths = np.linalg.norm(pos - pos[:, None] + shifts, axis=-1)
        edges = np.nonzero((lengths > 0) & (lengths < CUTOFF))
        return {
            "pos": pos.astype(np.float32),
            "species": np.eye(SPECIES, dtype=np.float32)[rng.integers(SPECIES, size=54)],
            "edges": np.stack(edges),
            "shifts": shifts[edges].astype(np.float32),
        }

    def export(self, path):
        import torch

        atoms, edges = torch.export.Dim("atoms"), torch.export.Dim("pairs")
        torch.onnx.export(
            energy_module(),
            tuple(map(torch.from_numpy, self.feeds().values())),
            path,
            output_names=["energy"],
            dynamic_shapes=({0: atoms}, {0: atoms}, {1: edges}, {0: edges}),
            external_data=False,
            verbose=False,
        )

    def derivative(self):
        import onnxgrad as og

        with tempfile.TemporaryDirectory() as folder:
            self.export(path := Path(folder) / "mace.onnx")
            g = og.load(path.read_bytes())
        return g["energy"], og.grad(g["energy"], g["pos"])

    def torch(self, compiled):
        return torch_gradient(energy_module(), "pos", compiled)


WORKLOADS = [MaceForces()] if importlib.util.find_spec("mace") else []
