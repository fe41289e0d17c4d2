"""`SparseKernels` in Triton. Each token has entries of its own, so a tile holds one token's heads in every step."""
