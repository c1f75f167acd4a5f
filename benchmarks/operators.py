"""Orders 1 and 2 of tanh(operator(x)), at about a million elements."""

import numpy as np
from workload import Workload, normal


class Operator(Workload):
    group, peers = "other", ("torch",)

    def __init__(self, name, order, arrays, ours, theirs):
        self.name, self.order = f"{name}: order {order}", order
        self.arrays, self.ours, self.theirs = arrays, ours, theirs

    def feeds(self):
        return self.arrays()

    def derivative(self):
        import onnxgrad as og

        g = og.Graph()
        inputs = {}
        for name, array in self.feeds().items():
            shape = [f"{name}{axis}" for axis in range(array.ndim)]
            # The depth of an N-d index sets the rank of the result.
            shape[-1] = array.shape[-1] if name == "index" else shape[-1]
            inputs[name] = g.input(name, array.dtype, shape)
        result = y = og.tanh(self.ours(og, **inputs))
        for _ in range(self.order):
            result = og.grad(result, inputs["x"])
        return y, result

    def torch(self, compiled):
        import torch

        def derivative(x, **rest):
            x = x.detach().requires_grad_()
            result = torch.tanh(self.theirs(torch, x, **rest))
            for left in reversed(range(self.order)):
                (result,) = torch.autograd.grad(result.sum(), x, create_graph=left > 0)
            return result

        return derivative


def integers(high, *shape):
    return np.random.default_rng(1).integers(high, size=shape)


CASES = [
    (
        "kron, 32x32 by 32x32",
        lambda: {"x": normal(32, 32), "y": normal(32, 32, seed=1)},
        lambda og, x, y: og.kron(x, y),
        lambda torch, x, y: torch.kron(x, y),
    ),
    (
        "repeat_interleave, 500x500 by 4",
        lambda: {"x": normal(500, 500)},
        lambda og, x: og.repeat_interleave(x, 4, 1),
        lambda torch, x: torch.repeat_interleave(x, 4, 1),
    ),
    (
        "repeat_interleave, 4000x64 by counts 0 to 8",
        lambda: {"x": normal(4000, 64), "counts": integers(9, 4000)},
        lambda og, x, counts: og.repeat_interleave(x, counts, 0),
        lambda torch, x, counts: torch.repeat_interleave(x, counts, 0),
    ),
    (
        "gather_nd, 16384 rows of 1000x64",
        lambda: {"x": normal(1000, 64), "index": integers(1000, 16384, 1)},
        lambda og, x, index: og.gather_nd(x, index),
        lambda torch, x, index: x[index[:, 0]],
    ),
    (
        "gather_nd, 1M elements of 1000x1000",
        lambda: {"x": normal(1000, 1000), "index": integers(1000, 10**6, 2)},
        lambda og, x, index: og.gather_nd(x, index),
        lambda torch, x, index: x[index[:, 0], index[:, 1]],
    ),
    (
        "kthvalue, 1000x1000, k = 500",
        lambda: {"x": normal(1000, 1000)},
        lambda og, x: og.kthvalue(x, 500)[0],
        lambda torch, x: torch.kthvalue(x, 500)[0],
    ),
]

WORKLOADS = [Operator(name, order, *rest) for name, *rest in CASES for order in (1, 2)]
