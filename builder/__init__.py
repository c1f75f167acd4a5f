"""The graph that everything else works on, and the two ways to get one.

A graph is made of a few dozen `primitives`. Users build one with the functions in `ops`, or the
`importer` decomposes each operator of an ONNX model into those same functions. Nothing here knows
how to differentiate.
"""
