"""The forms in plain XLA, for one chunk. They are the specification of the Mosaic kernels."""
