"""The sizes from which export chooses another form, so low that small tests reach those forms."""

LOW = {
    "builder.importer.contrib.packed._MOST_UNPACKED": 64,
    "export.emit.steps._SHORT": 0,
    "export.passes.lower.broadcasting._SHORT_ROW": 2,
    "export.passes.lower.convolution._WIDEST_BUNDLE": 2,
    "export.passes.lower.fourier._LONGEST_FACTOR": 4,
    "export.passes.lower.linalg._LARGEST_FOR_DET": 1,
    "export.passes.lower.patches._COPIES_IN_PART": 1,
    "export.passes.lower.patches._MOST_COPIES": 1,
    "export.passes.lower.patches._MOST_UNROLLED": 2,
    "export.passes.lower.races._LEAST_SHARED": 4,
    "export.passes.lower.scatter._LEAST_UPDATES": 1,
    "export.passes.lower.slots._LEAST_WIDTH": 1,
    "export.passes.lower.square_weights._LEAST_ROWS_TO_SWAP": 2,
    "export.passes.lower.sums._LONGEST_RUN": 4,
    "export.passes.lower.sums._SHORTEST_RUN": 2,
    "export.passes.lower.triangular._MOST_UNROLLED": 1,
    "export.passes.lower.triangular._WIDEST_BLOCK": 2,
    "export.passes.memory.unpacking._LEAST_BYTES": 0,
    "export.passes.tables._LEAST_ELEMENTS": 2,
    "export.passes.unrolling._MOST_STEPS": 1,
    "export.passes.tune.winograd._LEAST_CHANNELS": 1,
    "export.passes.tune.winograd._LEAST_PIXELS": 1,
    "gradgen.rules.batching.convolution._MOST_COPIES": 1,
    "gradgen.rules.updates._LEAST_SAVING": 1,
}


def lower_thresholds(monkeypatch):
    for name, value in LOW.items():
        monkeypatch.setattr(f"onnxgrad.{name}", value)
