"""ONNX Runtime sessions, providers and numerical checks."""
