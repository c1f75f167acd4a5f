"""Give ResNet-18 a new head, and teach it the handwritten digits that scikit-learn ships.

    python examples/tuning/resnet.py

Only the export needs PyTorch.
"""

import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from sklearn.datasets import load_digits

import onnxgrad as og

SIDE, TRAINING_ROWS = 64, 1200
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pretrained():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def export(path):
    """With a fixed batch of 1, as most files have it, and with BatchNormalization not folded."""
    import torch

    names = {"input_names": ["image"], "output_names": ["logits"]}
    with warnings.catch_warnings(action="ignore"):
        sample = (torch.zeros(1, 3, SIDE, SIDE),)
        torch.onnx.export(
            pretrained(), sample, path, dynamo=False, do_constant_folding=False, **names
        )


def write_pictures(folder):
    digits = load_digits()
    for row, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = Path(folder, "train" if row < TRAINING_ROWS else "test", str(label), f"{row}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels * 15)).save(path)


def pixels_of(path):
    picture = Image.open(path).convert("RGB").resize((SIDE, SIDE))
    return ((np.float32(picture) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def accuracy(model, folder="digits/test"):
    """In plain ONNX Runtime."""
    session = onnxruntime.InferenceSession(model)
    return np.mean(
        [
            session.run(None, {"image": pixels_of(path)[None]})[0].argmax() == int(path.parent.name)
            for path in Path(folder).glob("*/*.png")
        ]
    )


def main():
    export("resnet18.onnx")
    write_pictures("digits")
    options = {"pixels": "imagenet", "new_head": 10, "validation": 0.1, "epochs": 3}
    og.train.finetune("resnet18.onnx", "digits/train", "digits.onnx", **options)
    before, after = accuracy("digits.onnx.run/start.onnx"), accuracy("digits.onnx")
    print(f"Unseen digits that are read right: {before:.1%} before, {after:.1%} after.")
    return before, after


if __name__ == "__main__":
    main()
