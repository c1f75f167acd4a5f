"""Quantise the ResNet-18 of resnet.py to 4 bits, and let the float model teach it without labels.

python examples/tuning/resnet.py
python examples/tuning/quantised.py
"""

import os
from pathlib import Path

from onnxruntime import quantization
from resnet import accuracy, pixels_of

import onnxgrad as og


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._paths = iter(sorted(Path("digits/train").glob("*/*.png"))[::20])

    def get_next(self):
        path = next(self._paths, None)
        return path and {"image": pixels_of(path)[None]}


def quantise(source, path):
    """QDQ, with 4-bit weights and 8-bit activations."""
    quantization.quant_pre_process(source, "folded.onnx", skip_symbolic_shape=True)
    options = {"weight_type": quantization.QuantType.QInt4, "per_channel": True}
    quantization.quantize_static("folded.onnx", path, Calibration(), **options)


def main():
    quantise("digits.onnx", "int4.onnx")
    options = {"teacher": "digits.onnx", "pixels": "imagenet", "validation": 0.1, "epochs": 2}
    og.train.finetune("int4.onnx", "digits/train", "recovered.onnx", **options)
    found = {path: accuracy(path) for path in ("digits.onnx", "int4.onnx", "recovered.onnx")}
    for path, share in found.items():
        print(f"{path}: {os.path.getsize(path):,} bytes, {share:.1%} of unseen digits")
    return list(found.values())


if __name__ == "__main__":
    main()
