"""Gradients and Laplacians of tanh MLPs with four hidden layers and one output."""

import itertools

import numpy as np
from workload import TARGET, Workload, normal, only_output, onnx_ad_gradient, torch_gradient


class MlpGradient(Workload):
    peers = ("torch", "torch.compile", "jax", "onnx-ad")
    kind = "gradient"

    def __init__(self, inputs, width, rows):
        self.name = f"MLP {inputs}-4x{width}, {rows} row{'s' * (rows > 1)}: {self.kind}"
        self.inputs, self.rows = inputs, rows
        sizes = itertools.pairwise([inputs, *[width] * 4, 1])
        self.layers = [
            (normal(b, a, seed=i) / np.float32(a**0.5), normal(b, seed=9 + i) / 4)
            for i, (a, b) in enumerate(sizes)
        ]

    def feeds(self):
        return {"x": normal(self.rows, self.inputs, seed=20)}

    def model(self):
        import onnxgrad as og

        g = og.Graph()
        h = g.input("x", "float32", ["rows", self.inputs])
        for i, (w, b) in enumerate(self.layers):
            h = og.op(
                "Gemm", og.tanh(h) if i else h, g.weight(f"w{i}", w), g.weight(f"b{i}", b), transB=1
            )
        return og.to_onnx({"y": h})

    def derivative(self):
        import onnxgrad as og

        g = og.load(self.model())
        return g["y"], og.grad(g["y"], g["x"])

    def adjoint(self):
        return onnx_ad_gradient(self.model(), self.feeds(), "y", "x", np.ones((self.rows, 1), "f"))

    def onnx_ad(self):
        model, seeds = self.adjoint()
        return only_output(model, "adj_x"), seeds

    def torch_sum(self):
        import torch

        layers = [tuple(map(torch.from_numpy, layer)) for layer in self.layers]

        def total(x):
            for i, (w, b) in enumerate(layers):
                x = torch.nn.functional.linear(torch.tanh(x) if i else x, w, b)
            return x.sum()

        return total

    def torch(self, compiled):
        return torch_gradient(self.torch_sum(), "x", compiled)

    def jax_gradient(self):
        import jax

        def total(x):
            for i, (w, b) in enumerate(self.layers):
                x = (jax.numpy.tanh(x) if i else x) @ w.T + b
            return x.sum()

        return jax.grad(total)

    def jax(self):
        gradient = self.jax_gradient()
        return lambda x: gradient(x)


class MlpLaplacian(MlpGradient):
    kind = "Laplacian"

    def derivative(self):
        import onnxgrad as og

        g = og.load(self.model())
        return g["y"], og.laplacian(g["y"], g["x"], batched=True)[:, 0]

    def onnx_ad(self):
        import onnx_ad

        adjoint, seeds = self.adjoint()
        model = onnx_ad.forward(adjoint, ["x"], ["adj_x"], layout="onnx")
        seeds["fwd_x"] = np.tile(np.eye(self.inputs, dtype="f"), (self.rows, 1, 1))
        return only_output(model, "fwd_adj_x"), seeds

    def from_onnx_ad(self, output):
        return np.trace(output[:, :, 0], axis1=1, axis2=2)

    def torch(self, compiled):
        import torch

        total = self.torch_sum()

        def by_columns(x):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(total(x), x, create_graph=True)
            return sum(
                torch.autograd.grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i]
                for i in range(self.inputs)
            )

        def by_transforms(x):
            # torch.compile has no double backward.
            return torch.vmap(lambda row: torch.func.hessian(total)(row).diagonal().sum())(x)

        return torch.compile(by_transforms) if compiled else by_columns

    def jax(self):
        import jax

        hessian = jax.vmap(jax.jacfwd(self.jax_gradient()))
        return lambda x: jax.numpy.trace(hessian(x), axis1=1, axis2=2)


class MlpSampleGradients(MlpGradient):
    """The gradient of each sample's squared output in every weight. One of them is compared."""

    group, peers = "other", ("torch", "jax")
    kind = "weight gradients of each sample, by vmap"
    compared = 2

    def write(self, folder):
        import onnxgrad as og

        f = og.load(self.model())
        weights = list(f.weights.values())
        slopes = og.vmap(lambda row: og.grad(f(row[None])["y"] ** 2, weights))(f["x"])
        outputs = {f"slope{i}": slope for i, slope in enumerate(slopes)}
        og.save({"result": f["y"]}, folder / "forward.onnx")
        og.save(
            {"result": outputs.pop(f"slope{self.compared}"), **outputs},
            folder / "onnxgrad.onnx",
            target=TARGET,
        )

    def mapped(self, lib, transforms, convert):
        def loss(weights, x):
            for i, (w, b) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
                x = (lib.tanh(x) if i else x) @ w.T + b
            return (x**2).sum()

        weights = [convert(array) for layer in self.layers for array in layer]
        return lambda x: transforms.vmap(transforms.grad(loss), (None, 0))(weights, x)

    def torch(self, compiled):
        import torch

        slopes = self.mapped(torch, torch.func, torch.from_numpy)
        return lambda x: slopes(x)[self.compared]

    def jax(self):
        import jax

        slopes = self.mapped(jax.numpy, jax, jax.numpy.asarray)

        def all_of_them(x):
            found = slopes(x)
            return found.pop(self.compared), found

        return all_of_them


WORKLOADS = [
    kind(*size)
    for size in ((3, 64, 1), (3, 64, 4096), (16, 128, 1024))
    for kind in (MlpGradient, MlpLaplacian)
]
WORKLOADS.append(MlpSampleGradients(3, 64, 1024))
