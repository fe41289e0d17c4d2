"""CPU kernels, in Python: Numba compiles them, with LLVM's vectors, for the host's own instruction set."""
