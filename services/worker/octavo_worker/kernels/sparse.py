from typing import Protocol


class SparseKernels(Protocol):
    pass
