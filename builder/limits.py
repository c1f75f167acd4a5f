"""Stated limits, each set above real use."""

# Graphs grow by a factor of two to three with each order.
MAX_ORDER = 12

# Subgraphs within subgraphs. Each level costs a few Python frames in every transform.
MAX_NESTING = 24

# Elements in a constant that is computed ahead of time; larger ones are left to the runtime.
MAX_FOLDED_ELEMENTS = 1024

# Integer tensors up to this length are followed element by element, as they may hold a shape.
MAX_SHAPE_LENGTH = 32
