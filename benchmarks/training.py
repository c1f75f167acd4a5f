"""Full training steps. The result is the loss after one update, so it checks the update too."""

import numpy as np
from networks import MiniLmGradient, minilm, minilm_path, resnet, resnet_onnx, tokens
from workload import TARGET, Workload, normal


class Training(Workload):
    group, peers = "other", ("torch",)
    tolerance = 1e-3

    def __init__(self, in_trainer):
        self.in_trainer = in_trainer
        self.name += ", in a Trainer" * in_trainer

    def own_runner(self, feeds, folder, threads):
        if not self.in_trainer:
            return None
        import onnxgrad as og

        trainer = og.train.Trainer(folder / "onnxgrad.onnx", threads=threads, in_place=True)
        trainer.step(feeds)
        return lambda: trainer.step(feeds)["loss"]

    def write(self, folder):
        import onnxgrad as og

        g = og.load(self.model())
        og.save(g.outputs, folder / "forward.onnx")
        og.train.save_step(
            g, folder / "onnxgrad.onnx", self.loss, "*", self.optimizer(og.train), target=TARGET
        )

    def onnx_runner(self, session, feeds, folder):
        from safetensors.numpy import load_file

        names = [output.name for output in session.get_outputs()]
        if "loss" not in names:
            return super().onnx_runner(session, feeds, folder)
        feeds = {**feeds, **load_file(folder / "onnxgrad.safetensors")}
        state = [name for name in feeds if f"next/{name}" in names]
        feeds["learning_rate"] = np.array(self.rate, np.float32)

        def step():
            results = dict(zip(names, session.run(None, feeds), strict=True))
            loss = results.pop("loss")
            feeds.update((name, results[f"next/{name}"]) for name in state)
            return loss

        step()
        return step

    def torch(self, compiled):
        import torch

        net, optimizer = self.torch_parts(torch)

        def step(**feeds):
            optimizer.zero_grad()
            loss = self.torch_loss(torch.nn.functional, net, **feeds)
            loss.backward()
            optimizer.step()
            return loss.detach()

        step(**{name: torch.from_numpy(array) for name, array in self.feeds().items()})
        return step


class ResNetTraining(Training):
    name = "ResNet-18, 8x224x224: SGD step"
    loss, rate, torch_imports = "cross_entropy", 1e-2, ("timm",)

    def feeds(self):
        return {"image": normal(8, 3, 224, 224), "target": np.arange(8) * 100}

    def model(self):
        import torch

        return resnet_onnx(training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)

    def optimizer(self, train):
        return train.SGD(self.rate, momentum=0.9)

    def torch_parts(self, torch):
        net = resnet().train()
        return net, torch.optim.SGD(net.parameters(), self.rate, momentum=0.9)

    def torch_loss(self, functional, net, image, target):
        return functional.cross_entropy(net(image), target)


class MiniLmTraining(Training):
    name = "MiniLM, 8x64 tokens: AdamW step"
    loss, rate, torch_imports = "mse", 1e-4, MiniLmGradient.torch_imports

    def feeds(self):
        return {**tokens(), "target": normal(8, 64, 384) / 10}

    def model(self):
        return minilm_path()

    def optimizer(self, train):
        return train.AdamW(self.rate)

    def torch_parts(self, torch):
        net = minilm()
        return net, torch.optim.AdamW(net.parameters(), self.rate)

    def torch_loss(self, functional, net, target, **inputs):
        return functional.mse_loss(net(**inputs).last_hidden_state, target)


WORKLOADS = [ResNetTraining(False), MiniLmTraining(False), MiniLmTraining(True)]
