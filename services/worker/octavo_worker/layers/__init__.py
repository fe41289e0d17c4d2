"""What model files are wired from. Layers know the kernels and the checkpoint, so that models need not."""
