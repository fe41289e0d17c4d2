"""The worker: weights, the KV cache's tensors, the kernels and the sampler. Internal."""
