"""From Tensors to an ONNX file: simplify, lower, name and write."""
