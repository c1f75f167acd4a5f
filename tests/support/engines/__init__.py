"""Running exported files on engines other than ONNX Runtime."""
