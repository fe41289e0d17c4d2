"""Tensor parallelism: which part of the model a rank holds, how ranks add up, and how they live and die together."""
