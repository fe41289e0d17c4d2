from typing import Protocol


class StreamKernels(Protocol):
    pass
