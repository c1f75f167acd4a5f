"""What a benchmark consists of. Peers are imported late, since a worker loads only its own."""

import os

import numpy as np

# What a Session chooses on the CPU. Set the variable to time the default, "portable".
TARGET = os.environ.get("BENCHMARK_TARGET", "cpu")


class Workload:
    """One computation, stated for each engine. Every engine returns the same one array."""

    name = ""
    # "main" rows count towards the geometric means.
    group = "main"
    peers = ("torch", "torch.compile", "onnx-ad")
    tolerance = 2e-4
    # What PyTorch's side imports and what ours does, which does not count as their memory.
    torch_imports = own_imports = ()
    # In a worker, where `write` has put the files.
    folder = None

    def feeds(self):
        """The input arrays by name."""
        raise NotImplementedError

    def derivative(self):
        """The Graph's (forward output, result) for onnxgrad."""
        raise NotImplementedError

    def write(self, folder):
        """Save the files that ONNX Runtime runs, one for each engine."""
        import onnxgrad as og

        y, result = self.derivative()
        og.save({"result": y}, folder / "forward.onnx")
        og.save({"result": result}, folder / "onnxgrad.onnx", target=TARGET)

    def onnx_runner(self, session, feeds, folder):
        """A function of no arguments that runs one of those files."""
        feeds = {each.name: feeds[each.name] for each in session.get_inputs()}
        return lambda: session.run(None, feeds)[0]

    def own_runner(self, feeds, folder, threads):
        """What to run instead of our file in a plain InferenceSession, if anything."""
        return None

    def onnx_ad(self):
        """The model that onnx-ad makes, and the seeds that it needs beside the feeds."""
        raise NotImplementedError

    def from_onnx_ad(self, output):
        return output[..., 0]

    def torch(self, compiled):
        """A function from the feeds, as keyword arguments, to the result."""
        raise NotImplementedError

    def jax(self):
        raise NotImplementedError


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_static_shapes(model, feeds):
    """A copy whose inputs have the sizes of the feeds, as onnx-ad needs."""
    import onnx

    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for info in fixed.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, feeds[info.name].shape, strict=True):
            dim.dim_value = size
    del fixed.graph.value_info[:]
    for info in fixed.graph.output:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return onnx.shape_inference.infer_shapes(fixed, data_prop=True)


def only_output(model, name):
    """The model without what its other outputs need, since ONNX Runtime would run that too."""
    needed, nodes = {name}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    outputs = [output for output in model.graph.output if output.name == name]
    for field, kept in ((model.graph.node, nodes[::-1]), (model.graph.output, outputs)):
        del field[:]
        field.extend(kept)
    return model


def onnx_ad_gradient(model, feeds, of, wrt, seed):
    import onnx_ad

    adjoint = onnx_ad.reverse(with_static_shapes(model, feeds), [wrt], [of], layout="onnx")
    return adjoint, {adjoint.graph.input[-1].name: seed[..., None]}


def torch_gradient(scalar, wrt, compiled):
    """The gradient of `scalar(**feeds)` in one feed, as each mode of PyTorch is usually written."""
    import torch

    scalar = torch.compile(scalar) if compiled else scalar

    def gradient(**feeds):
        x = feeds[wrt].detach().requires_grad_()
        return torch.autograd.grad(scalar(**{**feeds, wrt: x}), x)[0]

    return gradient
