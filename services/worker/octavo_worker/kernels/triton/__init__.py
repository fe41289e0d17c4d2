"""GPU kernels, in Triton.

A model's shape is compiled in, and a batch's never is: sizes reach a kernel through its grid, through memory, or as
arguments that Triton is told not to specialize on. So nothing compiles while serving, and any step can be a CUDA graph.
A token at a negative position is padding, and touches no request's state.
"""
