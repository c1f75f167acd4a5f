"""What export writes into a file beyond the standard, and load reads back."""

# In a file with this producer_name, sizes of one name are equal. In others that is only a hint.
PRODUCER = "onnxgrad"

# Initializers with this prefix are constants of the graph, not weights.
CONSTANT_PREFIX = "onnxgrad.const/"

# Node metadata: the order of the derivative that a node belongs to, and its forward node.
ORDER_KEY = "onnxgrad.order"
FORWARD_KEY = "onnxgrad.forward"

# Node metadata: the function that the node gives the result of. See `marks.py`.
MARK_KEY = "onnxgrad.mark"

# The description of a weight that was made with `Graph.weight`, and so is no exporter's buffer.
DECLARED_WEIGHT = "onnxgrad.weight"

# Converters write these for sizes that have no name, so two of them need not be equal.
NOT_SIZE_NAMES = frozenset({"", "?", "None", "none", "null", "-1", "*", "unknown"})
