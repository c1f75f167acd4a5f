"""Training steps as plain ONNX."""
