"""Nodes of every operator, with random attributes, optional inputs and opsets."""

from support.random_nodes import classical, fusions, hybrids, images, layers, quantised, tensors  # noqa: F401
