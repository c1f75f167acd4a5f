"""The standard's operators, each decomposed into primitives."""
