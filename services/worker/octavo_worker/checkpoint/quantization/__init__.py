"""Quantized weights: a reader for each format, rounding for dense checkpoints, and the one layout that all end in."""
