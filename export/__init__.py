"""From Tensors to an ONNX file.

Derivatives are built without regard for speed or for what a runtime has kernels for. `pipeline.py`
rewrites the graph for both, `emit` turns the result into named ONNX nodes, and `write.py` puts them
on the disk with the weights.
"""
