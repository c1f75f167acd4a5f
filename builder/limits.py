"""The fixed limits that the docs list. Each is set above real use."""

# The last opset whose changes were read against the importers. A newer onnx package may know more.
NEWEST_OPSET = 29

# Graphs grow by a factor of two to three with each order.
MAX_ORDER = 12

# Nodes between x and y in one derivative. Its result has several times as many, at 1 kB each.
MAX_NODES = 500_000

# Subgraphs within subgraphs. Each level costs a few Python frames in every transform.
MAX_NESTING = 24

# Elements in a constant that is computed ahead of time; larger ones are left to the runtime.
MAX_FOLDED_ELEMENTS = 1024

# Integer tensors up to this length are followed element by element, as they may hold a shape.
MAX_SHAPE_LENGTH = 32

# Entries of a sparse matrix, and of each pattern on the way to it. Each takes about 100 bytes.
MAX_SPARSE_ENTRIES = 50_000_000

# Elements in the products from which the entries of a sparse matrix are read.
MAX_COMPRESSED_ELEMENTS = 1_000_000_000

# Steps over which the counters of a loop are followed. Beyond that they count as unknown.
MAX_FOLLOWED_STEPS = 100_000
