"""ResNet-18 and MiniLM as PyTorch modules: forward, then backward with respect to the input."""

from networks import MiniLmGradient, ResNetGradient, minilm, minilm_path, resnet_onnx, tokens
from workload import normal, torch_gradient

EMBEDDED = "/embeddings/word_embeddings/Gather_output_0"


class AsModule:
    group, peers, own_imports = "other", ("torch",), ("onnxgrad.torch",)

    def gradient_of(self, module):
        def scalar(seed, **inputs):
            return (module(*inputs.values()) * seed).sum()

        return torch_gradient(scalar, next(iter(self.feeds())), compiled=False)

    def own_runner(self, feeds, folder, threads):
        import torch

        from onnxgrad.torch import Module

        gradient = self.gradient_of(Module(folder / "forward.onnx", threads=threads))
        tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
        return lambda: gradient(**tensors)


class ResNetModule(AsModule, ResNetGradient):
    name = "ResNet-18, 1x224x224: input gradient, as a Module"

    def write(self, folder):
        (folder / "forward.onnx").write_bytes(resnet_onnx(opset_version=17).SerializeToString())


class MiniLmModule(AsModule, MiniLmGradient):
    name = "MiniLM, 8x64 embedded tokens: input gradient, as a Module"

    def feeds(self):
        return {EMBEDDED: normal(8, 64, 384, seed=1) / 20, **tokens(), "seed": normal(8, 64, 384)}

    def write(self, folder):
        import onnx

        inputs, outputs = [EMBEDDED, *tokens()], ["last_hidden_state"]
        onnx.utils.extract_model(minilm_path(), folder / "forward.onnx", inputs, outputs)

    def torch(self, compiled):
        net = minilm().requires_grad_(False)
        return self.gradient_of(
            lambda x, _, mask, types: net(None, mask, types, inputs_embeds=x).last_hidden_state
        )


class AgainstOnnx2Torch:
    """PyTorch's side is the same file, converted by onnx2torch."""

    torch_imports = ("onnx2torch",)

    def __init__(self):
        self.name += ", against onnx2torch"

    def torch(self, compiled):
        import onnx
        import onnx2torch

        converted = onnx2torch.convert(onnx.load(self.folder / "forward.onnx"))
        return self.gradient_of(converted.eval().requires_grad_(False))


class ConvertedResNet(AgainstOnnx2Torch, ResNetModule):
    pass


class ConvertedMiniLm(AgainstOnnx2Torch, MiniLmModule):
    pass


WORKLOADS = [ResNetModule(), MiniLmModule(), ConvertedResNet(), ConvertedMiniLm()]
