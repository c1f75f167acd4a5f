"""og.debug: where a NaN comes from, and how large a gradient is layer by layer."""
