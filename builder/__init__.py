"""Tensors, graphs, symbolic sizes, the primitives, the operators on them, and ONNX import."""
