"""Gradients at their usual size and at ten times that, to show that cost follows the job.

To add a pair of rows, add a `Growth` for each size to `WORKLOADS`.
"""

import numpy as np
from workload import Workload, normal, torch_gradient


class Growth(Workload):
    """The gradient of `sum(y)` in the feed `wrt`.

    `arrays()` gives the feeds, and `ours(og, **feeds)` and `theirs(torch, **feeds)` each give y.
    The axes of a feed that `dynamic` names, as in {"x": [0, 2]}, have their sizes at run time.
    """

    group, peers = "other", ("torch",)

    def __init__(self, name, arrays, ours, theirs, wrt, dynamic):
        self.name, self.wrt, self.dynamic = name, wrt, dynamic
        self.arrays, self.ours, self.theirs = arrays, ours, theirs

    def feeds(self):
        return self.arrays()

    def derivative(self):
        import onnxgrad as og

        g = og.Graph()
        for name, array in self.feeds().items():
            free = self.dynamic.get(name, ())
            g.input(
                name, array.dtype, [None if i in free else n for i, n in enumerate(array.shape)]
            )
        y = self.ours(og, **g.inputs)
        return y, og.grad(y, g[self.wrt])

    def torch(self, compiled):
        import torch

        return torch_gradient(lambda **feeds: self.theirs(torch, **feeds).sum(), self.wrt, compiled)


def gaussian_process(points, by_cholesky):
    """The log-likelihood, in the logarithms of the kernel's length, height and noise."""

    def arrays():
        feeds = {"x": normal(points, 3), "y": normal(points, 1, seed=1), "logs": [0.1, 0.2, -2]}
        return {name: np.asarray(array, np.float64) for name, array in feeds.items()}

    def likelihood(lib, x, y, logs):
        length, height, noise = (lib.exp(logs[i]) for i in range(3))
        squares = ((x[:, None] - x[None]) ** 2).sum(-1)
        kernel = height * lib.exp(squares / (-2 * length**2))
        kernel = kernel + noise * lib.eye(x.shape[0], dtype=x.dtype)
        if not by_cholesky:
            return -0.5 * ((y * lib.linalg.solve(kernel, y)).sum() + lib.linalg.slogdet(kernel)[1])
        factor = lib.linalg.cholesky(kernel)
        if lib.__name__ == "torch":
            whitened = lib.linalg.solve_triangular(factor, y, upper=False)
        else:
            whitened = lib.linalg.solve(factor, y)
        return -0.5 * (whitened**2).sum() - lib.log(lib.diagonal(factor)).sum()

    name = (
        f"Gaussian process, {points} points, float64: by {'cholesky' if by_cholesky else 'solve'}"
    )
    return Growth(name, arrays, likelihood, likelihood, "logs", {"x": [0], "y": [0]})


def determinant(n):
    def det(lib, a):
        return lib.linalg.det(a)

    def arrays():
        # In float32 PyTorch's product of the pivots underflows.
        return {"a": np.linalg.qr(normal(n, n).astype(np.float64))[0]}

    return Growth(f"det, {n}x{n}, float64", arrays, det, det, "a", {"a": [0, 1]})


def depthwise(batch, side):
    pad = side // 2
    return Growth(
        f"Depthwise Conv {side}x{side}, {batch}x96x56x56: weights",
        lambda: {"x": normal(batch, 96, 56, 56), "w": normal(96, 1, side, side, seed=1) / side},
        lambda og, x, w: og.tanh(og.op("Conv", x, w, pads=[pad] * 4, group=96)),
        lambda torch, x, w: torch.tanh(torch.conv2d(x, w, padding=pad, groups=96)),
        "w",
        {"x": [0]},
    )


def dense_convolution(batch):
    return Growth(
        f"Conv 3x3, {batch}x64x56x56: weights",
        lambda: {"x": normal(batch, 64, 56, 56), "w": normal(64, 64, 3, 3, seed=1) / 24},
        lambda og, x, w: og.tanh(og.op("Conv", x, w, pads=[1] * 4)),
        lambda torch, x, w: torch.tanh(torch.conv2d(x, w, padding=1)),
        "w",
        {"x": [0]},
    )


LOOP_READS = {
    "xs[i, 0]": lambda choose, xs, i: xs[i, 0],
    "xs[i : i + 1]": lambda choose, xs, i: xs[i : i + 1].sum(),
    "xs[i] in a branch": lambda choose, xs, i: choose(
        i % 2 == 0, lambda: xs[i], lambda: -xs[i]
    ).sum(),
}


def loop(name, steps):
    read = LOOP_READS[name]

    def ours(og, xs):
        def step(total, i):
            return 0.99 * total + og.tanh(read(og.cond, xs, i)), None

        return og.scan(step, og.zeros([]), og.arange(xs.shape[0]))[0]

    def theirs(torch, xs):
        total = 0
        for i in range(steps):
            value = read(lambda holds, then, otherwise: then() if holds else otherwise(), xs, i)
            total = 0.99 * total + torch.tanh(value)
        return total

    def arrays():
        return {"xs": normal(steps, 16) / 4}

    return Growth(f"Loop that reads {name}, {steps}x16", arrays, ours, theirs, "xs", {"xs": [0]})


def spectrum(length):
    return Growth(
        f"DFT, 16x{length}",
        lambda: {"x": normal(16, length, 2)},
        lambda og, x: og.tanh(og.op("DFT", x, axis=1) / length**0.5),
        lambda torch, x: torch.tanh(
            torch.view_as_real(torch.fft.fft(torch.view_as_complex(x), norm="ortho"))
        ),
        "x",
        {"x": [0, 1]},
    )


def neural_operator(side, width=16, modes=12):
    """One Fourier layer between two pointwise ones, in the operators that PyTorch exports."""
    shapes = {"lift": (width, 1, 1, 1), "skip": (width, width, 1, 1), "out": (1, width, 1, 1)}
    shapes |= {"w": (width, width, modes, modes, 2), "x": (4, 1, side, side)}

    def ours(og, x, lift, skip, out, w):
        h = og.op("Conv", x, lift)
        rows, columns = h.shape[2:]
        z = og.op("DFT", og.op("DFT", h[..., None], axis=3, onesided=1), axis=2)
        a, b = og.unstack(z[:, :, :modes, :modes], -1)
        ac, ad, bc, bd = (
            og.einsum("bixy,ioxy->boxy", p, q) for p in (a, b) for q in og.unstack(w, -1)
        )
        margins = [(0, 0), (0, 0), (0, rows - modes), (0, columns // 2 + 1 - modes), (0, 0)]
        z = og.op("DFT", og.pad(og.stack([ac - bd, ad + bc], -1), margins), axis=2, inverse=1)
        mixed = og.op("DFT", z, og.astype(columns, "int64"), axis=3, inverse=1, onesided=1)[..., 0]
        return og.op("Conv", og.gelu(mixed + og.op("Conv", h, skip)), out) ** 2

    def theirs(torch, x, lift, skip, out, w):
        h = torch.conv2d(x, lift)
        z = torch.fft.rfft2(h)[:, :, :modes, :modes]
        z = torch.einsum("bixy,ioxy->boxy", z, torch.view_as_complex(w))
        mixed = torch.fft.irfft2(z, s=h.shape[2:])
        return torch.conv2d(torch.nn.functional.gelu(mixed + torch.conv2d(h, skip)), out) ** 2

    def arrays():
        return {name: normal(*shape, seed=i) / 4 for i, (name, shape) in enumerate(shapes.items())}

    name = f"Fourier neural operator, 4x{side}x{side}"
    return Growth(name, arrays, ours, theirs, "lift", {"x": [0, 2, 3]})


class ManySizes(Growth):
    """Each timed call differentiates and exports a concatenation, and then loads and runs it."""

    def __init__(self, count):
        self.name, self.count = f"Export of a gradient in {count} distinct sizes", count

    def feeds(self):
        return {f"x{i}": normal(1 + i % 7, seed=i) for i in range(self.count)}

    def derivative(self):
        import onnxgrad as og

        g = og.Graph()
        xs = [g.input(name, "float32", [None]) for name in self.feeds()]
        y = og.tanh(og.concatenate(xs))
        return y, og.concatenate(og.grad(y, xs))

    def own_runner(self, feeds, folder, threads):
        import onnxgrad as og

        return lambda: og.Session({"g": self.derivative()[1]}, threads=threads).run(feeds)["g"]

    def torch(self, compiled):
        import torch

        def gradient(**feeds):
            xs = [x.detach().requires_grad_() for x in feeds.values()]
            return torch.cat(torch.autograd.grad(torch.cat(xs).tanh().sum(), xs))

        return gradient


class ChunkedJacobian(Growth):
    """Its peak memory is to be a small multiple of the result."""

    torch_imports = ("torch._dynamo",)

    def __init__(self, size):
        self.name, self.size = f"Jacobian in chunks of 100, {4e-6 * size**2:.0f} MB", size

    def feeds(self):
        return {"u": normal(self.size)}

    def residual(self, u):
        return u[2:] - 2 * u[1:-1] ** 2 + u[:-2]

    def derivative(self):
        import onnxgrad as og

        u = og.Graph().input("u", "float32", [None])
        y = self.residual(u)
        return y, og.jacobian(y, u, mode="forward", chunk_size=100)

    def torch(self, compiled):
        import torch

        return lambda u: torch.func.jacrev(self.residual, chunk_size=100)(u)


WORKLOADS = [
    # The work on a matrix grows as the cube of its side, and that on a grid as the square.
    *(gaussian_process(points, way) for way in (False, True) for points in (200, 1000)),
    *(determinant(n) for n in (200, 430)),
    *(depthwise(batch, side) for batch, side in ((8, 7), (80, 7), (1, 31), (10, 31))),
    *(dense_convolution(batch) for batch in (8, 80)),
    *(loop(name, steps) for name in LOOP_READS for steps in (600, 6000)),
    *(spectrum(length) for length in (4096, 40960)),
    *(neural_operator(side) for side in (64, 200)),
    *map(ManySizes, (60, 600)),
    *map(ChunkedJacobian, (3163, 10_000)),
]
