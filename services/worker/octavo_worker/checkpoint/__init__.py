"""From a model's weight files to the kernels' matrices."""
